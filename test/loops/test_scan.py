"""`scan`, against the same function unrolled in Python."""

import dataclasses

import numpy as np
import pytest

from minitensor import (
    Context,
    GlobalCounters,
    Tensor,
    TinyJit,
    Variable,
    autocast,
    dtypes,
    function,
    nn,
    parallel,
    scan,
)
from minitensor.errors import DeviceError, DTypeError, IndexingError, JitError, NanError, ShapeError
from minitensor.trace.tree import tensors_in
from test.backends.cases import gemm
from test.common import close, counted, devices, forgetting_everything, kernels_of, normal
from test.programs import unrolled


def leaves(*shapes, scale=0.5):
    return [Tensor(scale * normal(*x, seed=n), requires_grad=True) for n, x in enumerate(shapes)]


def loss_of(results):
    floats = [x for x in tensors_in(results) if x.is_floating_point()]
    return sum((x.float() * (n + 1)).sin().sum() for n, x in enumerate(floats))


def agree(program, inputs, order=1, tolerance=2e-5, loop=scan):
    """`program(loop, *inputs)` has the values and the gradients that it has when unrolled."""
    found = []
    for each in (loop, unrolled):
        values = last = tensors_in(program(each, *inputs))
        for _ in range(order):
            last = loss_of(last).gradient(*(x for x in inputs if x.requires_grad))
            values = [*values, *last]
        Tensor.realize(*values)
        found.append([x.numpy() for x in values])
    for actual, expected in zip(*found, strict=True):
        close(actual, expected, tolerance)


def rnn(loop, h, xs, u, w, b, reverse=False):
    def step(h, x):
        h = (x @ u + h @ w + b).tanh()
        return h, h * 2

    return loop(step, h, xs, reverse=reverse)


RNN = (5, 6), (3, 5, 4), (4, 6), (6, 6), (6,)


def test_gradient_flows_through_a_carry_whose_start_needs_none():
    a = Tensor(2.0, requires_grad=True)
    result, nothing = scan(lambda c, _: (c * a, None), Tensor(1.0), length=3)
    assert (result.item(), result.gradient(a)[0].item(), nothing) == (8, 12, None)


def test_gradients_of_any_order():
    a = Tensor(2.0, requires_grad=True)
    value, found = scan(lambda c, _: (c * a, None), 1.0, length=4)[0], []
    for _ in range(4):
        found.append(value := value.gradient(a)[0])
    assert [x.item() for x in found] == [32, 48, 48, 24]


def test_gradient_for_an_unmarked_leaf():
    a, xs = Tensor([2.0]), Tensor([[1.0], [3.0]])
    last = scan(lambda c, x: ((c * a + x) * (c + 1 > 0), None), Tensor.ones(1), xs)[0].sum()
    by_a, by_xs = last.gradient(a, xs)
    assert (by_a.gradient(a)[0].item(), by_a.item(), by_xs.tolist()) == (2, 5, [[2], [1]])


@pytest.mark.parametrize("reverse", [False, True])
def test_recurrent_network(reverse):
    agree(lambda *given: rnn(*given, reverse=reverse), leaves(*RNN), order=2 - reverse)


def test_without_optimizations():
    with Context(NOOPT=1):
        agree(rnn, leaves(*RNN))


@dataclasses.dataclass
class State:
    position: Tensor
    rest: dict


def test_trees():
    def step(state, x):
        position = state.position + x["a"] * state.rest["speed"]
        rest = {"count": state.rest["count"] + 1, "speed": x["b"][0].cos(), "none": None}
        return State(position, rest), {"y": (position, state.rest["count"]), "z": None}

    a, b = leaves((4, 2), (4, 2))
    init = State(Tensor.zeros(2), {"speed": Tensor.ones(2), "count": 0, "none": None})
    last, ys = scan(step, init, {"a": a, "b": [b]})
    speeds = np.concatenate([np.ones((1, 2)), np.cos(b.numpy())[:-1]])
    close(ys["y"][0], np.cumsum(a.numpy() * speeds, 0))
    assert (ys["y"][1].tolist(), ys["z"], last.rest["count"].item()) == ([0, 1, 2, 3], None, 4)


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, c, x: (b, a, c),
        lambda a, b, c, x: (b, c, a + x),
        lambda a, b, c, x: (a + b, a, a),
        lambda a, b, c, x: (x, x, x * c),
        lambda a, b, c, x: (b * 2, a * x, a.flip(0) + c.T),
        lambda a, b, c, x: (a @ a * 0.3, Tensor.ones(3, 3), (a @ a * 0.3).T),
        lambda a, b, c, x: (a[1:].cat(b[:1]), b[:, 1:].cat(x[:, :1], dim=1), c - a.sum(0)),
    ],
)
def test_carries_that_read_each_other(step):
    def program(loop, a, b, xs):
        return loop(lambda carry, x: (step(*carry, x), carry[0]), (a, b, a), xs)

    agree(program, leaves((3, 3), (3, 3), (3, 3, 3)))


def test_inputs_keep_their_values():
    start = Tensor([1.0, 2.0]).realize()
    doubled = start * 2
    last, _ = scan(lambda c, _: ((c[0] + doubled, c[1] + 1), None), (doubled, start), length=3)
    assert [x.tolist() for x in (*last, start)] == [[8, 16], [4, 5], [1, 2]]


def test_a_slice_of_a_carry_is_written_in_place():
    def step(carry, x):
        table, at = carry
        table[at] = x
        return (table, at + 1), None

    xs = Tensor(normal(50, 64)).realize()
    (table, _), _ = scan(step, (Tensor.zeros(4096, 64), 0), xs)
    assert counted("global_mem", table) < 3 * table.nbytes()
    close(table[:50], xs)


def test_nested_loops():
    def program(loop, h, xs, w, ks):
        def outer(h, row):
            h, ys = loop(lambda c, x: ((c @ w + x * h).tanh(), c.sum()), h * 0.5, row, reverse=True)
            fixed, _ = loop(lambda c, k: (c * k + 1, None), w, ks)  # needs no outer value
            return h @ fixed, ys

        return loop(outer, h, xs)

    agree(program, leaves((2, 3), (2, 2, 2, 3), (3, 3), (2,)), order=2, tolerance=1e-4)


def test_two_loops_in_a_row_with_one_function():
    def program(loop, h, xs, w):
        def step(h, x):
            return (h := (h @ w + x).tanh()), h

        return loop(step, *loop(step, h, xs), reverse=True)

    agree(program, leaves((2, 3), (3, 2, 3), (3, 3)))


def test_lookups_convolutions_and_attention_inside():
    def program(loop, h, table, kernel, ids):
        def step(h, at):
            rows = table[(at + h.sum(1).argmax()) % 7] + table[at]
            mixed = h.reshape(1, 2, 4, 4).conv2d(kernel, padding=1).reshape(8, 4)
            h = (mixed + rows).layernorm()[None]
            return h.scaled_dot_product_attention(h, h, is_causal=True)[0], h.softmax().max(-1)

        return loop(step, h, ids)

    ids = Tensor(np.random.default_rng(0).integers(0, 7, (2, 8)))
    agree(program, [*leaves((8, 4), (7, 4), (2, 2, 3, 3)), ids], tolerance=1e-4)


def test_what_leads_to_a_product_before_the_loop_keeps_its_axes():
    def program(loop, xs, w):
        def step(_, x):
            views = x.flip(0), x.T, x[1:].pad(((0, 1), (0, 0))), x.unfold(1, 2, 1).sum(1)
            return None, Tensor.cat(*views, dim=1) @ w

        return loop(step, None, xs)

    agree(program, leaves((3, 3, 3), (11, 2)), order=0)


def test_the_gradient_of_a_lookup_along_a_later_axis():
    def program(loop, h, table, ids):
        return loop(lambda h, at: (h * table.gather(1, at), None), h, ids)

    ids = Tensor(np.random.default_rng(0).integers(0, 5, (3, 2, 4)))
    agree(program, [*leaves((2, 4), (2, 5), scale=1), ids])


def test_a_gradient_is_summed_over_the_iterations_in_float32():
    bias = Tensor([1.0], dtype=dtypes.bfloat16, requires_grad=True)
    last, _ = scan(lambda c, _: (c + bias, None), bias * 0, length=600)
    assert last.sum().gradient(bias)[0].item() == 600  # bfloat16 stops counting at 256


def test_gradients_taken_inside():
    target = Tensor([1.0, -2.0])

    def descend(x, _):
        loss = (x - target).square().sum()
        return x - 0.25 * loss.gradient(x)[0], loss

    last, losses = scan(descend, Tensor.zeros(2), length=3)
    assert (last.tolist(), losses.tolist()) == ([0.875, -1.75], [5, 1.25, 0.3125])


def test_a_gradient_through_gradients_taken_inside():
    def descend(w, x):
        loss = ((w * x).sum() - 1).square()
        return w - 0.1 * loss.gradient(w)[0], loss

    def by_hand(w, x):
        error = (w * x).sum() - 1
        return w - 0.2 * error * x, error.square()

    agree(
        lambda loop, *given: loop(descend if loop is scan else by_hand, *given),
        leaves((3,), (4, 3)),
    )


def test_a_custom_kernel_inside():
    def backward(gradient, call):
        g, a, b = map(Tensor, (gradient, *call.src[1:]))
        return None, (g @ b.T).uop, (a.T @ g).uop

    def program(loop, h, w):
        def step(h, _):
            y = Tensor.empty(2, 3).custom_kernel(h, w, fxn=gemm, grad_fxn=backward)[0]
            return y.tanh(), y

        return loop(step, h, length=3)

    agree(program, leaves((2, 3), (3, 3)))


def test_a_batch_of_weights_with_an_odd_width():
    def program(loop, h, w):
        return loop(lambda h, _: ((h @ w).tanh(), None), h, length=2)

    agree(program, leaves((2, 4, 35), (2, 35, 35), scale=0.2))


def test_reads_before_backward_change_no_gradient():
    def program(loop, h, *rest):
        results = rnn(loop, start := h * 2, *rest)
        start.numpy(), results[1].numpy()
        return results

    agree(program, leaves(*RNN))


def test_custom_gradient_and_detach_inside():
    rounded = function(grad_fxn=lambda gradient, call: (gradient * 2,))(lambda x: x.round())

    def program(loop, h, xs):
        return loop(lambda c, x: (rounded(c * 3) * x + c.detach() * c, x.detach()), h, xs)

    agree(program, leaves((3,), (3, 3)))


def test_a_carry_that_no_gradient_reaches_adds_no_nan():
    (a,) = leaves((2,))
    (good, _), _ = scan(lambda c, _: ((c[0] * a, c[1] * a), None), (a, a * np.inf), length=2)
    close(good.sum().gradient(a)[0], 3 * a.numpy() ** 2)


@pytest.mark.parametrize("length", [0, 1])
def test_short_loops(length):
    h, xs, w = leaves((2, 3), (length, 2, 3), (3, 3))
    last, ys = scan(lambda h, x: (h @ w + x, h), h, xs)
    by_h, by_xs, by_w = (last.sum() + ys.sum()).gradient(h, xs, w)
    close(last, (h @ w + xs[0]) if length else h)
    close(ys, h.numpy()[None][:length])
    close(by_h, 1 + length * np.ones((2, 3)) @ w.numpy().T)
    close(by_xs, np.ones(xs.shape))
    close(by_w, length * h.numpy().T @ np.ones((2, 3)))


def test_empty_tensors_in_a_loop():
    init = (Tensor.zeros(0, 2), Tensor([1.0]))
    (empty, last), ys = scan(lambda c, x: ((c[0] + x, c[1] * 2), x), init, Tensor.ones(3, 0, 2))
    assert (empty.numpy().shape, last.item(), ys.numpy().shape) == ((0, 2), 8, (3, 0, 2))


def test_symbolic_lengths_share_their_kernels():
    h, xs, u, w, b = leaves((5, 6), (9, 5, 4), *RNN[2:])
    compiled = []
    for length in (4, 8, 0, 1):
        size, before = Variable("length", 0, 8).bind(length), GlobalCounters.compile_count
        last, ys = rnn(scan, h, xs[: size + 1][:size], u, w, b, reverse=True)
        found = [ys, *(last.sum() + ys.sum()).gradient(xs, w)]
        Tensor.realize(*found)
        compiled.append(GlobalCounters.compile_count - before)
        if length in (1, 4):
            last, ys = rnn(unrolled, h, xs[:length], u, w, b, reverse=True)
            for pair in zip(found, [ys, *(last.sum() + ys.sum()).gradient(xs, w)], strict=True):
                close(*pair)
        assert length or not found[2].numpy().any()
    assert compiled[1:] == [0, 0, 0]


def test_a_carry_with_a_symbolic_size():
    def program(loop, h, xs, w):
        rows = Variable("rows", 1, 8).bind(3) if loop is scan else 3
        return loop(lambda c, x: ((c @ w + x).tanh(), c.sum(0)), h[:rows], xs[:, :rows])

    agree(program, leaves((8, 32), (3, 8, 32), (32, 32), scale=0.2))


def test_a_length_that_is_an_expression_under_the_jit():
    count = TinyJit(lambda x, n: scan(lambda c, _: (c + 1, None), x, length=2 * n + 1)[0])
    sizes = [Variable("n", 0, 9).bind(n) for n in (3, 0, 9)]
    assert [count(Tensor([0]), n).item() for n in sizes] == [7, 1, 19]


def test_kernels_do_not_depend_on_the_length_and_counters_do():
    def step(length):
        inputs = leaves((5, 6), (length, 5, 4), *RNN[2:])
        return counted("kernel_count", *rnn(scan, *inputs)[0].sum().gradient(*inputs))

    assert len(kernels_of(lambda: step(10))) == len(kernels_of(lambda: step(40))) < 16
    ten, twenty, forty = map(step, (10, 20, 40))
    assert forty - twenty == 2 * (twenty - ten) and 20 <= twenty - ten <= 60


def test_a_device_that_only_counts_counts_each_iteration():
    def work(x):
        inner = lambda c, _: (scan(lambda d, _: (d @ x, None), c, length=10**6)[0], None)  # noqa: E731
        return counted("global_ops", scan(inner, x, length=10**6)[0])

    assert work(Tensor.empty(8, 8, device="NULL").realize()) == 10**12 * 2 * 8**3


def test_a_jitted_training_step():
    def losses(loop, wrap):
        h, _, *weights = leaves(*RNN)
        optimizer = nn.optim.SGD(weights, lr=0.01)

        @wrap
        def step(xs):
            optimizer.zero_grad()
            loss = rnn(loop, h, xs, *weights)[1].square().sum().backward()
            optimizer.step()
            return loss

        with Tensor.train():
            return [step(Tensor(normal(3, 5, 4, seed=n))).item() for n in range(4)]

    close(losses(scan, TinyJit), losses(unrolled, lambda step: step))


def noisy(x):
    def inner(c, _):
        noise = Tensor.rand(4)
        return c * noise, noise

    return scan(lambda c, _: scan(inner, c, length=2), x, length=3)


def test_random_numbers_are_new_each_time_and_the_same_backwards():
    x = Tensor.ones(4, requires_grad=True)
    last, noise = noisy(x)
    close(last.sum().gradient(x)[0], noise.numpy().prod((0, 1)))
    drawn = np.concatenate([noise.numpy().ravel(), noisy(x)[1].numpy().ravel()])
    assert len(set(drawn)) == 48


def test_random_numbers_are_the_same_jitted_and_sharded():
    def draws(function, x):
        Tensor.manual_seed(1)
        return [function(x)[1].tolist() for _ in range(3)], Tensor.rand(1).item()

    x = Tensor([1.0] * 4)
    assert draws(noisy, x) == draws(TinyJit(noisy), x) == draws(noisy, x.shard(devices(2), 0))


def test_recompute_keeps_only_the_carries():
    def peak(wrap):
        Tensor.manual_seed(0)
        h, u, w = leaves((16, 8), (8, 512), (512, 8), scale=0.1)
        step = wrap(lambda h, _: (h + (h @ u).tanh().dropout(0.5) @ w * 0.1, None))
        with Tensor.train():
            gradients = scan(step, h, length=64)[0].sum().gradient(h, u, w)
        GlobalCounters.reset()
        before = GlobalCounters.mem_used_per_device[h.device]
        Tensor.realize(*gradients)
        return GlobalCounters.mem_peak_per_device[h.device] - before, gradients

    def in_a_lambda(step):
        return lambda h, x: parallel.recompute(step)(h, x)

    kept, expected = peak(lambda step: step)
    for recomputed, found in map(peak, (parallel.recompute, in_a_lambda)):
        assert recomputed < kept / 10
        for pair in zip(found, expected, strict=True):
            close(*pair)


def test_a_weight_in_the_carry_is_not_kept_for_each_iteration():
    def program(loop, h, w, length=3):
        return loop(lambda c, _: (((c[0] @ c[1]).tanh(), c[1]), None), (h, w), length=length)

    agree(program, inputs := leaves((2, 64), (64, 64), scale=0.1))
    gradient = program(scan, *inputs, length=100)[0][0].sum().gradient(inputs[1])[0]
    GlobalCounters.reset()
    before = GlobalCounters.mem_used_per_device[gradient.device]
    gradient.realize()
    assert GlobalCounters.mem_peak_per_device[gradient.device] - before < 20 * gradient.nbytes()


def test_recompute_around_a_loop_and_inside_it():
    def program(loop, h, xs, w):
        layer = parallel.recompute(lambda h, w: (h @ w).sin() @ w)
        whole = parallel.recompute(lambda h, xs: loop(lambda c, x: (layer(c + x, w), c), h, xs))
        return whole(h * 2, xs.cos())

    agree(program, leaves((2, 3), (3, 2, 3), (3, 3)))


def test_a_loop_over_chunks_keeps_no_product_of_all_chunks():
    xs, w = Tensor(normal(64, 4, 4)).realize(), Tensor(normal(4, 1024)).realize()
    total, _ = scan(lambda c, x: (c + (x @ w).logsumexp(1).sum(), None), 0.0, xs)
    GlobalCounters.reset()
    before = GlobalCounters.mem_used_per_device[w.device]
    close(total, np.log(np.exp(xs.numpy() @ w.numpy()).sum(2)).sum())
    assert GlobalCounters.mem_peak_per_device[w.device] - before < 4 * 4 * 1024 * 4


def test_autocast_casts_a_carry_back():
    h, xs, u, w, _ = leaves(*RNN)

    def run(cast):
        with autocast(enabled=cast):
            last, ys = scan(lambda h, x: ((h := x @ u + h @ w), h), h, xs)
        return [last, ys, *last.sum().gradient(u, w)]

    found = run(True)
    assert [x.dtype for x in found] == [dtypes.float32, dtypes.bfloat16, *[dtypes.float32] * 2]
    for pair in zip(found, run(False), strict=True):
        close(*pair, 0.03)


def test_a_python_number_takes_the_dtype_of_its_next_value():
    total, _ = scan(lambda c, x: (c + x, None), 0, Tensor([0.5, 1.0], dtype=dtypes.float16))
    assert (total.dtype, total.item()) == (dtypes.float16, 1.5)
    (last, before), _ = scan(lambda c, x: ((c[0] + x, c[0]), None), (0, 0), Tensor([0.5, 1.0]))
    assert (last.item(), before.item()) == (1.5, 0.5)


@pytest.mark.parametrize(
    ("count", "axes"),
    [
        (2, (0, 1, None, None, None)),  # the batch
        (3, (None, 0, 1, 1, 0)),  # time, and the weights' columns
        (4, (0, 2, 0, 0, None)),  # what is summed; one device has no rows of the batch
    ],
)
def test_sharded(count, axes):
    plain = leaves(*RNN)
    split = [
        x.detach().shard(devices(count), at).requires_grad_()
        for x, at in zip(plain, axes, strict=True)
    ]
    found = [[*(x := rnn(scan, *given)), *loss_of(x).gradient(*given)] for given in (split, plain)]
    Tensor.realize(*found[0], *found[1])
    for pair in zip(*found, strict=True):
        close(*pair)
    assert [x.placement for x in found[0][2:]] == [x.placement for x in split]


def test_a_split_batch_sends_the_same_bytes_for_any_length():
    def moved(length):
        xs = Tensor(normal(length, 4, 4)).shard(devices(2), 1).realize()
        weights = [
            x.detach().shard(devices(2)).realize().requires_grad_() for x in leaves(*RNN[2:])
        ]
        last, ys = rnn(scan, Tensor.zeros(4, 6), xs, *weights)
        assert last.placement[0].dim + 1 == ys.placement[0].dim == 1
        return counted("bytes_moved", *ys.sum().gradient(*weights))

    assert 0 < moved(3) == moved(9)


def test_a_fully_sharded_weight_is_gathered_outside_the_loop():
    def step(length):
        Tensor.manual_seed(0)
        layer = parallel.fully_shard(nn.Linear(4, 4), devices(2))
        x = Tensor(normal(4, 4)).shard(devices(2), 0).realize(layer.weight, layer.bias)
        agree(
            lambda loop, _: loop(lambda h, _: (layer(h).tanh(), None), x, length=length),
            [layer.weight],
        )
        last, _ = scan(lambda h, _: (layer(h).tanh(), None), x, length=length)
        return counted("bytes_moved", *last.sum().gradient(layer.weight))

    assert step(2) == step(3)


def test_a_result_without_devices_works_beside_sharded_data():
    last, ys = scan(lambda c, x: (c + x, c), Tensor.zeros(2), Tensor.arange(3.0))
    data = Tensor([1.0, 2.0]).shard(devices(2), 0)
    assert ((last + data).tolist(), (ys + data).tolist()) == ([4, 5], [[1, 2], [1, 2], [2, 3]])


def test_carries_that_meet_sharded_data_only_after_many_iterations():
    def program(loop, x):
        return loop(lambda c, _: ([x * c[-1] + x, *c[:-1]], c[-1]), [Tensor.ones(2)] * 5, length=7)

    agree(program, [Tensor([0.5, 0.2]).shard(devices(2), 0).detach().requires_grad_()])


def test_carries_on_two_devices():
    here, there = devices(2)
    init = Tensor([1.0], device=here), Tensor([2.0], device=there)
    (a, b), _ = scan(lambda c, _: ((c[1].to(here) * 2, c[0].to(there) + 1), None), init, length=3)
    assert (a.item(), b.item(), a.device != b.device) == (10, 5, True)


def test_a_stored_plan_runs_its_loop(tmp_path):
    found = []
    for _ in range(2):
        with forgetting_everything(tmp_path):
            inputs, before = leaves(*RNN), GlobalCounters.compile_count
            gradient = rnn(scan, *inputs)[1].sum().gradient(inputs[3])[0].tolist()
            found.append((gradient, GlobalCounters.compile_count > before))
    assert found[1] == (found[0][0], False)


@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit])
def test_an_index_out_of_range_is_named_and_loses_nothing(wrap):
    table = Tensor([1.0, 2.0, 3.0]).realize()

    @wrap
    def step(start):
        (total, _), _ = scan(
            lambda c, _: ((c[0] + table[c[1]], c[1] + 7), None), (0.0, start), length=2
        )
        return table.assign(table + total).realize()

    with pytest.raises(
        IndexingError, match=r"test_scan.py:\d+.*index 8 is out of range for size 3"
    ):
        step(Tensor(1))
    assert table.tolist() == [1, 2, 3]


def test_observers_see_every_iteration(capsys):
    xs = Tensor([1.0, 2.0, 3.0]).realize()
    with Context(DEBUG=2):
        total = scan(lambda c, x: (c + x.exp(), None), xs[0], xs)[0]
        kernels = counted("kernel_count", total)
    assert (capsys.readouterr().err.count("exp"), kernels) == (3, 4)
    close(total, 1 + np.exp([1, 2, 3]).sum())


def test_the_viewer_and_the_profile_take_loops(tmp_path):
    inputs = [x.detach().to(devices(2)).requires_grad_() for x in leaves(*RNN)]
    with Context(VIZ=str(tmp_path / "page.html"), PROFILE=str(tmp_path / "trace.json")):
        Tensor.realize(*rnn(scan, *inputs)[1].sum().gradient(*inputs))
    assert "loop_start" in (tmp_path / "page.html").read_text()
    assert "scan" in (tmp_path / "trace.json").read_text()


def test_check_nan_names_the_op_inside():
    with Context(CHECK_NAN=1), pytest.raises(NanError, match="log made a NaN"):
        scan(lambda c, _: ((c * 1.5).log(), None), Tensor([1.0]), length=9)[0].numpy()


X = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("fn", "init", "options", "error", "message"),
    [
        (lambda c, x: ({"h": x}, None), {"h": 0.0}, {}, ShapeError, r"carry\['h'\] has shape \(\)"),
        (lambda c, x: ([x.int()], None), [X[0]], {}, DTypeError, r"carry\[0\] is .*float32"),
        (lambda c, x: ((c,), None), X[0], {}, DTypeError, "carry must be a tensor"),
        (lambda c, x: (c[:1], None), (0, 0), {}, DTypeError, "carry has 2 items"),
        (lambda c, x: c, X[0], {}, DTypeError, "must return a pair"),
        (lambda c, x: (c, "y"), 0, {}, DTypeError, "y must be a tensor"),
        (lambda c, x: (c, None), 0, {"length": 2}, ShapeError, "2 by length, but 3 by xs"),
        (lambda c, x: (c, None), 0, {"length": -1}, ShapeError, "negative"),
        (lambda c, x: (c, None), 0, {"length": 1.5}, DTypeError, "length must be an int"),
        (lambda c, x: (c, None), 0, {"xs": None}, ShapeError, "give xs, or a length"),
        (lambda c, x: (c, None), 0, {"xs": [1.0]}, ShapeError, r"xs\[0\] is a scalar"),
        (lambda c, x: (c + x[0].item(), None), 0, {}, JitError, "test_scan.py.*value is read"),
        (lambda c, x: (c.to(devices(2)[1]), None), X, {}, DeviceError, "its next value is on"),
        (None, 0, {}, DTypeError, "fn must be a function"),
    ],
)
def test_misuse(fn, init, options, error, message):
    with pytest.raises(error, match=message):
        scan(fn, init, **{"xs": X, **options})


@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit])
def test_a_write_to_a_tensor_from_outside_is_refused_and_undone(wrap):
    outside = Tensor([1.0])
    with pytest.raises(JitError, match="writes to a tensor from outside"):
        wrap(lambda: scan(lambda c, x: (c, outside.assign(x[:1])), 0, X))()
    assert outside.tolist() == [1]


def test_a_value_that_escapes_from_the_body_is_refused():
    escaped = []
    scan(lambda c, x: (c, escaped.append(x * 2)), 0, X)
    with pytest.raises(JitError, match="is used outside"):
        escaped[0].numpy()
