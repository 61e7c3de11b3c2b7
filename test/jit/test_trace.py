"""What the JIT and the planner share: the tracer, the tree walker and the donation rule."""

import collections
import contextlib
import dataclasses
import types

import numpy as np
import pytest

from minitensor import GlobalCounters, Tensor, TinyJit, nn, parallel
from minitensor.base.settings import TRAINING
from minitensor.engine.donation import donatable
from minitensor.engine.values import node_for, storage_of
from minitensor.trace.tracer import Tracer
from minitensor.trace.tree import map_tensors, restoring, tensors_in
from test.common import close, counted, devices, normal

Pair = collections.namedtuple("Pair", "x other")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: Tensor
    scale: float = 2.0


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


# How to put a tensor into each container, and how to get it out.
CONTAINERS = {
    "list": (lambda x: [0, x], lambda c: c[1]),
    "dict": (lambda x: {"k": (x,)}, lambda c: c["k"][0]),
    "defaultdict": (lambda x: collections.defaultdict(list, k=x), lambda c: c["k"]),
    "named_tuple": (lambda x: Pair(x, None), lambda c: c.x),
    "deque": (lambda x: collections.deque([x], 3), lambda c: c[0]),
    "dataclass": (Frozen, lambda c: c.x),
    "slots": (Slotted, lambda c: c.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda c: c.x),
}
each_container = pytest.mark.parametrize(("put", "get"), CONTAINERS.values(), ids=CONTAINERS)


@each_container
def test_the_walker_finds_replaces_and_puts_back(put, get):
    x, y = Tensor([1.0]), Tensor([2.0])
    tree = put(x)
    assert [found is x for found in nn.state.get_parameters({"a": tree})] == [True]
    with contextlib.ExitStack() as undo:
        changed = map_tensors(lambda _: y, tree, undo)
        assert type(changed) is type(tree) and get(changed) is y
    assert get(tree) is x


@each_container
def test_a_jitted_function_takes_and_returns_any_container(put, get):
    double = TinyJit(lambda given: put(get(given) * 2))
    results = [double(put(Tensor([float(n)]))) for n in range(5)]
    assert [get(result).item() for result in results] == [0, 2, 4, 6, 8]

    x, fixed = Tensor([0.0]), TinyJit(lambda x: put(x + 1))
    results = [fixed(x.assign(x + 10)) for _ in range(5)]
    assert [get(result).item() for result in results] == [11, 21, 31, 41, 51]
    assert type(results[-1]) is type(put(x))


@each_container
def test_a_plan_shards_an_input_in_any_container(put, get):
    layer, values = nn.Linear(8, 8), normal(1 << 14, 8)
    expected = np.tanh(values @ layer.weight.numpy().T + layer.bias.numpy()).mean()
    batch = put(x := Tensor(values))
    plan = parallel.auto_shard(layer, lambda b: layer(get(b)).tanh().mean(), batch, mesh=devices(2))
    assert len(plan.input_placements) == 1
    close(plan.apply()(batch).numpy(), expected)
    assert get(batch) is x


def test_a_new_dataclass_of_tensors_is_replayed_and_its_scalars_count():
    calls = []

    @TinyJit
    def scaled(batch):
        calls.append(batch.scale)
        return batch.x * batch.scale

    assert [scaled(Frozen(Tensor([float(n)]))).item() for n in range(5)] == [0, 2, 4, 6, 8]
    assert scaled(Frozen(Tensor([1.0]), 3.0)).item() == 3
    assert calls == [2, 2, 3]


def test_the_walker_ends_at_a_cycle_and_restoring_undoes_rebinding():
    model = types.SimpleNamespace(state=(state := Tensor([1.0])), layers=[w := Tensor([2.0])])
    model.itself = model
    assert list(map(id, tensors_in(model))) == [id(state), id(w)]
    with restoring(model):
        model.state, model.layers[0] = state + 1, w + 1
    assert model.state is state and model.layers[0] is w


@pytest.mark.parametrize("fails", [False, True])
def test_a_trace_logs_its_effects_computes_nothing_and_leaves_no_mark(fails):
    w, x = Tensor([1.0, 2.0], requires_grad=True).realize(), Tensor([3.0, 4.0]).realize()
    Tensor.manual_seed(5)
    expected = Tensor.rand(2).numpy()
    Tensor.manual_seed(5)
    kernels = GlobalCounters.kernel_count
    with contextlib.suppress(ZeroDivisionError), Tracer() as tracer:
        TRAINING.value = 1
        (w * x).sum().backward()
        x.assign(x * Tensor.rand(2)).realize()
        if fails:
            raise ZeroDivisionError
    assert GlobalCounters.kernel_count == kernels
    of_w, of_x = tracer.externals[w._own], tracer.externals[x._own]
    assert of_w.new_grad and not of_w.new_value and of_x.new_value and not of_x.new_grad
    assert len(tracer.draws) == 1 and tracer.training and not TRAINING.value
    assert w.grad is None and x.tolist() == [3, 4]
    assert Tensor.rand(2).tolist() == expected.tolist()


@pytest.mark.parametrize("hold", [lambda x: x.uop, lambda x: x + 1, lambda x: storage_of(x.uop)])
def test_memory_is_donated_only_while_nothing_else_reaches_it(hold):
    x = Tensor([1.0, 2.0]).realize()
    held = hold(x)
    assert donatable(x._own, ("uop",)) is None
    del held
    assert donatable(x._own, ("uop",)) is storage_of(x.uop)


def test_memory_that_is_read_as_two_inputs_is_not_donated():
    values = normal(64)
    x = Tensor(values).realize()
    twin = Tensor(node_for(storage_of(x.uop)))
    x.assign(x + twin.flip(0))
    del twin
    assert counted("kernel_count", x) == 1
    close(x.numpy(), values + values[::-1])
