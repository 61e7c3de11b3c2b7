"""Laziness is invisible: a program gives what it would if every line ran at once."""

import copy
import gc
import pickle

import numpy as np
import pytest

from minitensor import GlobalCounters, Tensor, nn
from minitensor.errors import DeviceError, MinitensorError, ShapeError
from minitensor.uop.rewrite import toposort
from test.common import close, counted, normal


@pytest.mark.parametrize("written_first", [False, True])
def test_a_write_does_not_reach_an_earlier_result(make, written_first):
    w = make([3.0, 4.0])
    y = w * 2
    w[:1] = 50
    if written_first:
        assert w.tolist() == [50, 4]
    assert (y.tolist(), w.tolist()) == ([6, 8], [50, 4])


def test_numpy_arrays_are_copied_both_ways(make):
    array = np.ones(2)
    t = make(array)
    array[0] = 9
    t.numpy()[1] = 9
    assert t.tolist() == [1, 1]


def test_the_right_side_is_computed_before_the_write(make):
    array = normal(40, 40)
    x, y = make(array).realize(), make(array).realize()
    close(x.assign(x.flip(0)), array[::-1])
    close(y.assign(y + y.T), array + array.T)
    x[1:] = x[:-1]
    close(x[1:], array[::-1][:-1])
    a, b = make([1.0, 2.0]).realize(), make([3.0, 4.0]).realize()
    p, q = b + 0, a + 0
    a.assign(p)
    b.assign(q)
    del p, q
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


def test_three_forms_write_through_an_index(make):
    x = make([0.0, 0.0, 0.0])
    x[0] = 1
    x[1] += 2
    x[2].assign(3)
    assert x.tolist() == [1, 2, 3]


def test_slice_writes_are_differentiable_unless_into_a_leaf(make):
    w, v = make([1.0, 2.0, 3.0]).requires_grad_(), make([5.0]).requires_grad_()
    x = w * 2
    x[:1] = v * v
    x[1:2] += v
    x.tolist()
    (x * make([1.0, 10.0, 100.0])).sum().backward()
    assert (w.grad.tolist(), v.grad.tolist()) == ([0, 20, 200], [20])
    w.grad = v.grad = None
    w[:1] = v
    w.sum().backward()
    assert (w.tolist(), w.grad.tolist(), v.grad) == ([5, 2, 3], [1, 1, 1], None)


def test_a_view_is_a_value(make):
    x = make([1.0, 2.0, 3.0])
    early, added, replaced, moved = x[:2], x[:2], x[:2], x[:2]
    added += 10
    replaced.replace(make([7.0, 8.0]))
    moved.shard_(("LLVM:3", "LLVM:4"), 0)
    assert (x.tolist(), x.device) == ([1, 2, 3], early.device)
    x[0] = 9
    assert [t.tolist() for t in (early, added, replaced, moved)] == [
        [1, 2],
        [11, 12],
        [7, 8],
        [1, 2],
    ]


def test_equal_weights_have_separate_gradients_that_add_up(make):
    a, b = (Tensor.ones(4).to(make([0.0]).device).requires_grad_() for _ in range(2))
    trunk = a * make([1.0, 2.0, 3.0, 4.0]) + b * 5
    first, second = trunk.sum(), (trunk * 2).sum()
    first.backward()
    assert a.grad.tolist() == [1, 2, 3, 4]
    second.backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([3, 6, 9, 12], [15] * 4)


def test_reading_before_backward_changes_no_gradient(make):
    array = normal(5, 3)
    w = make(array).requires_grad_()
    hidden = w.tanh()
    loss = hidden.square().sum()
    hidden.numpy(), loss.item()
    loss.backward()
    close(w.grad, 2 * np.tanh(array) * (1 - np.tanh(array) ** 2))


def test_random_values_do_not_depend_on_what_is_read(make):
    def draw():
        Tensor.manual_seed(3)
        return make([0.0] * 5).rand_like(), make([0.0] * 5).randn_like()

    a, b = draw()
    in_order = a.tolist(), b.tolist()
    a, b = draw()
    assert (b.tolist(), a.tolist()) == in_order[::-1]
    assert draw()[1].tolist() == in_order[1]


def test_unread_values_do_not_pile_up(make):
    norm, layer = nn.BatchNorm(4), nn.Linear(4, 2000)
    x = make(normal(6, 4)).realize()
    for weight in nn.state.get_parameters([norm, layer]):
        weight.to_(x.device)
    optimizer = nn.optim.SGD(nn.state.get_parameters([norm, layer]), 1e-3)
    assigned, rebound = layer.weight.detach(), layer.weight.detach()
    losses, memory, nodes = [], [], []
    with Tensor.train():
        for _ in range(200):
            optimizer.zero_grad()
            losses.append(layer(norm(x)).square().mean().backward())
            optimizer.step()
            assigned.assign(assigned * 0.9 + layer.weight * 0.1)
            rebound = rebound * 0.9 + layer.weight.detach() * 0.1
            memory.append(GlobalCounters.mem_used)
            nodes.append(
                len(toposort(t.uop for t in (assigned, rebound, norm.running_mean, losses[0])))
            )
    # Each loss is a few bytes. One old weight would be 32,000.
    assert max(memory[100:]) - max(memory[:100]) < 2000
    assert max(nodes[100:]) <= max(nodes[:100])
    close(assigned, rebound)


def test_a_chain_of_50_000_ops(make):
    x = make([0.0, 1.0])
    for _ in range(50_000):
        x = x + 1
    assert x.tolist() == [50_000, 50_001]


def test_the_sum_of_1000_tensors(make):
    assert sum(make([float(n), 1.0]) for n in range(1000)).tolist() == [499_500, 1000]


def test_mistakes_raise_at_their_line(make):
    with pytest.raises(ShapeError, match=r"matmul: \(32, 784\) @ \(512, 10\): 784 != 512"):
        make(normal(32, 784)) @ make(normal(512, 10))
    with pytest.raises(ValueError, match=r"add: .*\(2,\) and \(3,\)"):
        make([1, 2]) + make([1, 2, 3])
    with pytest.raises(DeviceError, match=r"mul: .*'[A-Z]+[':].*'LLVM:7'.*\.to\("):
        make([1]) * Tensor([1], device="LLVM:7")
    with pytest.raises(MinitensorError, match="requires_grad=True"):
        make([1.0]).sum().backward()


def test_a_write_reuses_memory_only_when_nothing_can_read_the_old_value(make):
    x = make(np.zeros(1 << 16, np.float32)).realize()
    gc.collect()
    GlobalCounters.reset()
    before = dict(GlobalCounters.mem_peak_per_device)
    x.assign(x + 1).realize()
    assert GlobalCounters.mem_peak_per_device == before
    snapshot = x.detach()
    x.assign(x + 1).realize()
    assert (snapshot.max().item(), x.min().item()) == (1, 2)


def test_a_slice_write_costs_the_slice():
    x = Tensor(np.zeros((1000, 1000), np.float32))
    x[3] = x[4] + 1
    assert counted("global_mem", x) <= 4 * 4000


def test_weights_are_initialised_once():
    layer = nn.Linear(64, 64)
    x = Tensor(normal(2, 64))
    layer(x).realize()
    assert counted("kernel_count", layer(x + 0)) <= 2


def test_requires_grad_propagates_and_no_grad_stops_it():
    yes, no, undecided = (Tensor([1.0], requires_grad=flag) for flag in (True, False, None))
    assert [t.requires_grad for t in (yes + no, no * no, no + undecided)] == [True, False, None]
    with Tensor.no_grad():
        assert not (yes * 2).requires_grad
    assert yes.assign(no).requires_grad
    yes -= 0.5
    assert (yes * yes).sum().backward().item() == 0.25
    assert yes.grad.tolist() == [1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(make, duplicate):
    x = make([1.0, 2.0, 3.0]).requires_grad_()
    twin = duplicate(x)
    (twin * 2).sum().backward()
    twin.assign(twin + 1)
    assert (x.tolist(), x.grad, twin.tolist()) == ([1, 2, 3], None, [2, 3, 4])
    assert (twin.device, twin.placement) == (x.device, x.placement)


def grows(step, steps=24):
    """Whether memory, or the work of a step, is greater in the second half of a run."""
    memory, work = [], []
    for _ in range(steps):
        GlobalCounters.reset()
        step()
        memory.append(GlobalCounters.mem_used), work.append(GlobalCounters.kernel_count)
    half = steps // 2
    return max(memory[half:]) > max(memory[:half]) + 2000 or max(work[half:]) > max(work[:half])


@pytest.mark.parametrize("habit", ["detached", "scaled", "total", "recurrent", "by_hand"])
def test_common_training_loops_stay_flat(habit):
    layer, log = nn.Linear(64, 64), []
    optimizer = nn.optim.SGD(nn.state.get_parameters(layer), 1e-3)
    state = {"total": Tensor(0.0), "hidden": Tensor(normal(8, 64))}

    def step():
        optimizer.zero_grad()
        state["hidden"] = layer(
            state["hidden"].detach() if habit == "recurrent" else Tensor(normal(8, 64))
        ).tanh()
        loss = state["hidden"].square().mean()
        (loss / 2 if habit == "scaled" else loss).backward()
        log.append(loss.detach() if habit == "detached" else loss)
        if habit == "total":
            state["total"] += loss
        if habit != "by_hand":
            return optimizer.step()
        for weight in optimizer.params:
            weight -= 1e-3 * weight.grad

    assert not grows(step, 48)


def test_writes_in_place_into_intermediates():
    w = Tensor([2.0], requires_grad=True)
    marked = (w * 3).requires_grad_()
    marked *= 2
    assert marked.sum().gradient(marked)[0].tolist() == [1]
    y = w * 2
    with Tensor.no_grad():
        y += 1
    assert (y * w).sum().gradient(w)[0].tolist() == [9]
    frozen = Tensor.zeros(2, requires_grad=False)
    frozen[:1] = w
    assert frozen.assign(0).requires_grad is False


def test_a_bad_batch_does_not_stay_in_running_statistics():
    model = [nn.Embedding(4, 2), nn.BatchNorm(2)]
    with Tensor.train():
        with pytest.raises(IndexError):
            Tensor([9, 0]).sequential(model).numpy()
        Tensor([1, 0]).sequential(model).numpy()
    close(model[1].running_mean, model[0].weight[:2].mean(0) * 0.1)


def test_a_chain_of_indices_writes_through_and_a_named_view_does_not():
    w, x = Tensor(3.0, requires_grad=True), Tensor.zeros(2, 2)
    row = x[0]
    row[0] = 9
    x[0][1] = w * 2
    x[1][0] += 1
    x[1][1].assign(w)
    assert (x.tolist(), row.tolist()) == ([[0, 6], [1, 3]], [9, 0])
    assert x.sum().gradient(w)[0].item() == 2


def test_an_element_in_memory_is_read_without_a_kernel():
    values = normal(3, 4)
    x, _unused_layer = Tensor(values, device="LLVM"), nn.Linear(2, 2)
    before = GlobalCounters.kernel_count
    read = [x[i, j].item() for i in (0, -1) for j in (2, -4)], x[1].numpy(), x[1:, 2:].numpy()
    assert read[0] == [values[i, j] for i in (0, -1) for j in (2, -4)]
    assert (read[1] == values[1]).all() and (read[2] == values[1:, 2:]).all()
    assert GlobalCounters.kernel_count == before
    read[1][:] = 0
    close(x, values, 0)


def test_small_results_that_are_read_once_do_not_share_memory():
    x = Tensor([1.0, 2.0])
    first, second = (x + x).numpy(), (x.replace(Tensor([5.0, 6.0])) + x).numpy()
    assert (first.tolist(), second.tolist()) == ([2, 4], [10, 12])


def test_a_tensor_that_is_kept_is_computed_once():
    y = Tensor([1.0, 2.0]) * 3
    same = y.float().numpy()
    before = GlobalCounters.kernel_count
    assert (y.numpy() == same).all() and (y.numpy() == [3, 6]).all()
    assert GlobalCounters.kernel_count == before
