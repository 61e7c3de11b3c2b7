"""TinyJit gives the unjitted result or raises."""

import collections
import dataclasses
import gc
import signal
import types
import weakref

import numpy as np
import pytest

from minitensor import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, nn
from minitensor.backends.cpu.pool import Pool
from minitensor.errors import IndexingError, JitError
from minitensor.runtime.backend import backend_of
from test.common import close, normal


def as_unjitted(program):
    """Runs `program(jit)` with the real decorator and with none, and compares what they return."""
    results = []
    for jit in (lambda function: function, TinyJit):
        Tensor.manual_seed(1)
        results.append([tensor.numpy() for tensor in program(jit)])
    assert results[0]
    for expected, actual in zip(*results, strict=True):
        close(actual, expected)


def placed(model, like):
    for weight in nn.state.get_parameters(model):
        weight.to_(like.device)
    return model


def runner():
    """The class whose `run` gives the default device a whole step."""
    backend = backend_of(Device.DEFAULT)
    return Pool if backend.in_host_memory else type(backend.executor([], {}, ()))


def test_a_replay_skips_python_and_is_one_native_call(make, monkeypatch):
    calls, runs, run = [], [], runner().run
    f = TinyJit(lambda x: calls.append(1) or (x @ x.T).softmax().sum(0))
    x = make(normal(9, 5)).realize()
    for _ in range(2):
        f(x)
    monkeypatch.setattr(runner(), "run", lambda *args: runs.append(1) or run(*args))
    for _ in range(5):
        f(x)
    assert (len(calls), len(runs)) == (2, 5)
    f.reset()
    f(x)
    with Context(JIT=0):
        f(x)
    assert len(calls) == 4


def test_each_output_keeps_its_value(make):
    f = TinyJit(lambda x: x * 2)
    outputs = [f(make([float(n), 1.0])) for n in range(5)]
    assert [out.tolist() for out in outputs] == [[2 * n, 2] for n in range(5)]


def test_feeding_back_and_passing_twice(make):
    def program(jit):
        f, h, other = (
            jit(lambda a, b: a.flip(0) + 2 * b),
            make([1.0, 2.0, 3.0]),
            make([5.0, 0.0, 1.0]),
        )
        for step in range(8):
            h = f(h, h if step < 4 or step == 7 else other)
            yield h

    as_unjitted(program)


def test_new_arguments_shapes_dtypes_and_modes_get_their_own_recording(make):
    def program(jit):
        f = jit(lambda x, scale: x * scale + Tensor.training)
        for _ in range(3):
            for x, scale in [
                ([1, 2], 1),
                ([1, 2], 1.0),
                ([1.0, 2.0], 0.1),
                ([1.0, 2.0], 0.2),
                ([1.0], 0.2),
            ]:
                for _ in range(3):
                    yield f(make(x), scale)
            with Tensor.train():
                yield f(make([1.0]), 0.2)

    as_unjitted(program)


def test_a_changing_argument_is_named_and_the_cache_is_bounded():
    @TinyJit
    def f(x, rate):
        return x + 1

    with pytest.warns(UserWarning, match="argument rate keeps changing"):
        for rate in range(100):
            f(Tensor([1.0]), rate)
    assert len(f._recordings._entries) <= 32


def test_tensors_in_containers(make):
    Pair = collections.namedtuple("Pair", "first second")

    def program(jit):
        f = jit(lambda xs, *, named: {"sum": [xs[0] + named["a"].first], "both": Pair(xs[1][0], 3)})
        for n in range(4):
            out = f([make([1.0 * n]), (make([2.0 * n]),)], named={"a": Pair(make([3.0 * n]), None)})
            assert out["both"].second == 3
            yield from (out["sum"][0], out["both"].first)

    as_unjitted(program)


def test_a_method_uses_its_own_instance_and_does_not_keep_it_alive(make):
    class Scale:
        def __init__(self, factor):
            self.factor = make([factor])

        @TinyJit
        def __call__(self, x):
            return x * self.factor

    two, three = Scale(2.0), Scale(3.0)
    for _ in range(4):
        assert (two(make([1.0])).item(), three(make([1.0])).item()) == (2, 3)
    reference = weakref.ref(two)
    del two
    assert reference() is None


def test_state_changed_between_calls_is_seen_and_snapshots_last(make):
    def program(jit):
        x = make(normal(5, 3))
        model = placed(nn.Linear(3, 2), x)
        optimizer = nn.optim.Adam(nn.state.get_parameters(model), 0.1)

        @jit
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean().backward()
            optimizer.step()
            return loss

        kept = []
        for n in range(14):
            kept += [step(x), model.weight.detach(), model.weight.grad] if n % 2 else [step(x)]
            if n == 4:
                optimizer.lr.assign(Tensor([0.5]))
            if n == 6:
                nn.state.load_state_dict(model, {"weight": normal(2, 3), "bias": normal(2)})
            if n in (8, 11):
                model.bias.requires_grad = n == 11
        return [*kept, model.bias]

    as_unjitted(program)


def test_one_function_accumulates_and_another_applies(make):
    def program(jit):
        model = placed([nn.Linear(3, 4), nn.BatchNorm(4)], make([0.0]))
        optimizer = nn.optim.SGD(nn.state.get_parameters(model), 0.1, momentum=0.9)

        @jit
        def accumulate(x):
            Tensor.training = True
            return x.sequential(model).tanh().square().mean().backward()

        @jit
        def apply():
            for weight in optimizer.params:
                weight.grad.assign(weight.grad.clamp(-0.02, 0.02))
            optimizer.step()
            optimizer.zero_grad()

        for n in range(16):
            with Tensor.train(False):
                yield accumulate(make(normal(6, 3, seed=n)))
                assert Tensor.training
            if n % 3 == 2:
                apply()
                assert model[0].weight.grad is None
        yield from (model[0].weight, model[1].running_var)

    as_unjitted(program)


def test_a_cache_made_in_the_first_call(make):
    def program(jit):
        held = {}

        @jit
        def f(x):
            if not held:
                held["total"] = x.zeros_like().contiguous().realize()
            return held["total"].assign(held["total"] + x) * 2

        return [f(make([1.0, float(n)])) for n in range(6)]

    as_unjitted(program)


def test_rebinding_a_tensor_inside_gives_the_unjitted_result_and_warns(make):
    held = {"n": make([0.0])}

    @TinyJit
    def f():
        held["n"] = held["n"] + 1
        return held["n"]

    with pytest.warns(UserWarning, match="stores a new tensor"):
        assert [f().item() for _ in range(10)] == list(range(1, 11))


def test_a_tensor_that_is_both_captured_and_passed(make):
    def program(jit):
        w, other = make([1.0, 2.0]), make([10.0, 20.0])
        f = jit(lambda x: w.assign(w + 1) + x)
        return [f(x) for x in (w, w, w, other, other, other, w)]

    as_unjitted(program)


def test_state_is_swapped_shared_and_written_through_arguments(make):
    def program(jit):
        a, b, c = make([1.0, 2.0]), make([3.0, 4.0]), make([0.0, 0.0])

        @jit
        def f(x):
            old = a.detach()
            a.assign(b)
            b.assign(old + x)
            c.assign(b)
            x += 1
            return old

        x = make([1.0, 1.0])
        return [*(f(x) for _ in range(6)), a, b, c, x]

    as_unjitted(program)


def test_random_numbers_are_new_each_call(make):
    def program(jit):
        f = jit(lambda x: x.dropout(0.5) + Tensor.randint(64, high=1000))
        with Tensor.train():
            outputs = [f(make(np.ones(64, np.float32))) for _ in range(5)]
        assert len({tuple(out.tolist()) for out in outputs}) == 5
        return [*outputs, Tensor.rand(3)]

    as_unjitted(program)


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, bool])
def test_reading_inside_names_the_line(make, read):
    w = make([1.0])

    @TinyJit
    def f(x):
        w.assign(w + 1)
        return read(x.sum())

    with pytest.raises(JitError, match=rf"test_jit.py:{f.fxn.__code__.co_firstlineno + 3}"):
        f(make([1.0]))
    assert w.item() == 1


def test_what_a_replay_could_not_repeat_raises():
    w = Tensor([1.0], requires_grad=True)
    with pytest.raises(JitError, match="history lies outside"):
        TinyJit(lambda x: x.sum().backward())(w * 2)
    with pytest.raises(JitError, match="container"):
        TinyJit(lambda xs: xs.append(xs[0] + 1))([w])
    with pytest.raises(JitError, match=r"Tensor\(array\)"):
        TinyJit(Tensor)(np.ones(2))
    with pytest.raises(JitError, match="val"):
        TinyJit(lambda n: w * n.val)(Variable("n", 0, 9).bind(3))
    with pytest.raises(JitError, match="history lies outside"):
        TinyJit(lambda h: (h * w).sum().gradient(w)[0])(w * 3)
    with pytest.raises(JitError, match="cut that history"):
        TinyJit(lambda h: h.__imul__(2))(w * 3)
    with pytest.raises(JitError, match="Pass x itself"):
        TinyJit(lambda row: row.assign(1))(Tensor.zeros(2, 2)[0])
    assert not TinyJit(lambda x: x * w)(w).requires_grad


def test_decoding_with_a_variable_compiles_once():
    cache, table = Tensor.zeros(12, 20).contiguous().realize(), normal(12, 20)

    @TinyJit
    def step(row, position):
        cache[position] = row
        seen = cache[: position + 1]
        return (seen @ row).softmax(0) @ seen, seen @ seen.T

    for n, row in enumerate(table):
        GlobalCounters.reset()
        mixed, gram = step(Tensor(row), Variable("position", 0, 11).bind(n))
        weights = np.exp(table[: n + 1] @ row)
        close(mixed, weights / weights.sum() @ table[: n + 1])
        close(gram, table[: n + 1] @ table[: n + 1].T)
        assert n == 0 or GlobalCounters.compile_count == 0


@pytest.fixture(params=[False, True], ids=["eager", "jitted"])
def trainer(request):
    model = nn.Linear(300, 3)
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), 0.1)

    def step(labels):
        optimizer.zero_grad()
        loss = model(Tensor.ones(2, 300)).cross_entropy(labels).backward()
        optimizer.step()
        return loss

    step = TinyJit(step) if request.param else step
    for _ in range(3):
        step(Tensor([0, 1]))
    return step, optimizer


def test_a_bad_label_raises_and_leaves_the_model_whole(trainer):
    step, optimizer = trainer
    before = [x.numpy() for x in nn.state.get_parameters(optimizer)]
    with pytest.raises(IndexingError, match="size 3"):
        step(Tensor([0, 3]))
    for x, expected in zip(nn.state.get_parameters(optimizer), before, strict=True):
        np.testing.assert_array_equal(x.numpy(), expected)
    assert np.isfinite(step(Tensor([0, 2])).item())


def test_a_step_updates_the_weights_in_place(trainer):
    step, optimizer = trainer
    labels = Tensor([0, 1])
    optimizer.zero_grad()
    gc.collect()
    GlobalCounters.reset()
    before = GlobalCounters.mem_used_per_device[Device.DEFAULT]
    step(labels)
    # The gradient is new. A second weight, m or v would each be as much again.
    assert GlobalCounters.mem_peak_per_device[Device.DEFAULT] - before < 2 * 3600


def test_ctrl_c_leaves_a_whole_step(trainer, monkeypatch):
    step, optimizer = trainer
    weight, run = optimizer.params[0].numpy(), runner().run

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        return run(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner(), "run", interrupted)
        step(Tensor([0, 1]))
    moved = not np.array_equal(optimizer.params[0].numpy(), weight)
    assert optimizer.steps.tolist() == [3 + moved] * 2


@dataclasses.dataclass
class Box:
    a: Tensor
    b: Tensor


def test_objects_whose_tensors_are_bound_anew():
    def swap(box):
        box.b.assign(box.a + 1)
        box.a, box.b = box.b, box.a
        return Box(box.a * 2, box.b)

    def program(jit):
        box, f, kept = Box(Tensor([1.0]), Tensor([0.0])), jit(swap), []
        double = jit(lambda box: Box(box.a * 2, box.b))
        for _ in range(5):
            kept += [f(box).a, double(box).a, double(box).a, double(box).a]
        return kept

    as_unjitted(program)


def test_a_captured_variable_is_not_the_argument_and_symbolic_shapes_replay():
    x, variable, calls = Tensor.arange(10).realize(), Variable("n", 1, 9), []
    fixed = variable.bind(2)
    f = TinyJit(lambda n, part: calls.append(1) or x[n] * 100 + x[fixed] * 10 + part.max())
    assert [f(n := variable.bind(k), x[:n]).item() for k in range(1, 6)] == [
        120,
        221,
        322,
        423,
        524,
    ]
    assert len(calls) == 2


def test_a_gradient_that_is_held_in_any_way_keeps_its_value(make):
    w = make([1.0, 2.0]).requires_grad_()

    @TinyJit
    def step(x):
        w.grad = None
        (w * x).sum().backward()

    holds = [lambda: w.grad, lambda: w.grad.detach(), lambda: w.grad * 1, lambda: w.grad[:]]
    held = []
    for n in range(16):
        step(make([float(n), 1.0]))
        if n % 2 and n > 7:
            held.append(holds[n // 2 - 4]())
    assert [x.tolist()[0] for x in held] == [9, 11, 13, 15]


def test_a_failed_replay_leaves_the_last_gradient_whole():
    w = Tensor([1.0, 2.0], requires_grad=True)

    @TinyJit
    def step(x, index):
        w.grad = None
        (w * x).sum().backward()
        return x[(w.grad * 0).int() + index]

    for _ in range(4):
        step(Tensor([3.0, 4.0]), Tensor([0, 1]))
    with pytest.raises(IndexError):
        step(Tensor([5.0, 6.0]), Tensor([0, 2]))
    assert w.grad.tolist() == [3, 4]


class Holding:
    pass


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: [x], lambda held: held[0]),
        (lambda x: {"a": (0, x)}, lambda held: held["a"][1]),
        (lambda x: types.SimpleNamespace(x=[x]), lambda held: held.x[0]),
        (lambda x: collections.deque([x]), lambda held: held[0]),
    ],
)
def test_a_tensor_deep_inside_an_object_is_never_an_old_one(wrap, unwrap):
    box, batches = Holding(), [Tensor([n]) for n in range(5)]
    double = TinyJit(lambda box: unwrap(box.held) * 2)
    for n in (0, 0, 0, 1, 2, 2, 3, 0, 4):
        box.held = wrap(batches[n])
        assert double(box).item() == 2 * n


def test_lists_aliases_and_variables_inside_an_object_may_change():
    box, traces = Holding(), []
    box.items, box.log, box.layers = [Tensor([1])], [], [Holding(), Holding()]
    box.layers[0].w, box.layers[1].w = Tensor([10]), Tensor([20])
    box.current, box.at = box.layers[0], Variable("at", 0, 9).bind(0)

    @TinyJit
    def total(box):
        traces.append(None)
        return box.items[-1] + box.current.w + box.at * 100

    for _ in range(5):
        box.log.append(total(box))
    assert box.log[-1].item() == 11 and len(traces) == 2
    box.items.append(Tensor([2]))
    assert total(box).item() == 12
    box.current = box.layers[1]
    assert total(box).item() == 22
    box.at = Variable("at", 0, 9).bind(3)
    assert total(box).item() == 322


def test_an_iterator_is_refused_as_an_argument():
    with pytest.raises(JitError, match="iterator"):
        TinyJit(lambda batches: next(batches) * 2)(iter([Tensor([1])]))


def test_a_new_group_of_the_same_optimizers_replays():
    weights, traces = [Tensor([8.0]), Tensor([8.0])], []
    optimizers = [nn.optim.SGD([w], lr=n + 1) for n, w in enumerate(weights)]

    @TinyJit
    def step(group):
        traces.append(group.zero_grad())
        sum(weights).sum().backward()
        group.step()

    for _ in range(6):
        step(nn.optim.OptimizerGroup(*optimizers))
    assert [w.item() for w in weights] == [2, -4] and len(traces) <= 3


def test_objects_that_all_know_each_other_are_searched_once():
    class Peer:
        pass

    peers = [Peer() for _ in range(40)]
    for at, peer in enumerate(peers):
        peer.others, peer.value = list(peers), Tensor([float(at)])
    last = TinyJit(lambda peer: peer.others[1].others[-1].value * 2)
    assert [last(peers[0]).item() for _ in range(3)] == [78] * 3
    peers[1].others[-1] = peers[5]
    assert last(peers[0]).item() == 10


def test_a_tensor_that_appears_inside_an_argument_is_seen():
    def program(jit):
        inner = types.SimpleNamespace(x=Tensor([2.0]), mask=None)
        batch, extras = types.SimpleNamespace(inner=inner), types.SimpleNamespace(terms=[])

        @jit
        def total(batch, extras):
            mask = batch.inner.mask
            return sum(extras.terms, batch.inner.x * (1 if mask is None else mask))

        results = [total(batch, extras) for _ in range(3)]
        inner.mask = Tensor([5.0])
        results += [total(batch, extras) for _ in range(3)]
        extras.terms.append(Tensor([7.0]))
        return [*results, total(batch, extras)]

    as_unjitted(program)


def test_a_copy_that_moves_nothing_becomes_a_plain_buffer():
    x = Tensor([1.0, 2.0]).to(Device.DEFAULT)
    before = x * x
    assert not x.realize().uop.src  # which is what a replay finds fastest
    assert (before + x).sum().gradient(x)[0].tolist() == [3, 5]
