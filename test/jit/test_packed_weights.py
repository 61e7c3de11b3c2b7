"""A jitted function packs the weights that it only reads. Their copies must never be stale."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, GlobalCounters, Tensor, TinyJit, UOp, Variable, dtypes, nn, scan
from minitensor.engine import packed_weights
from minitensor.runtime.allocator import HOST
from test.common import close, devices, normal

WEIGHT_BYTES = 64 * 48 * 4


@pytest.fixture(autouse=True)
def on_a_processor():
    with Context(DEV="LLVM"):
        yield


def held():
    gc.collect()
    return GlobalCounters.mem_used


def warm(function, *arguments):
    """The memory that stays after a few calls."""
    before = held()
    for _ in range(3):
        function(*arguments)
    return held() - before


def by_optimizer(layer, wrap=lambda step: step):
    optimizer = nn.optim.SGD([layer.weight], 0.1)

    @wrap
    def step():
        optimizer.zero_grad()
        layer.weight.square().sum().backward()
        optimizer.step()

    for _ in range(3):
        step()


def by_replay(layer):
    weight = layer.weight.requires_grad_(False)
    double = TinyJit(lambda: weight.assign(weight * 2).sum())
    for _ in range(3):
        double()


def by_kernel(layer):
    def kernel(out):
        flat = out.flatten()
        at = UOp.range(flat.size, 0)
        return flat[at].store(flat[at] + 1).end(at).sink()

    layer.weight.replace(Tensor.custom_kernel(layer.weight.detach(), fxn=kernel)[0])


def by_reading(layer):
    layer.weight.numpy()[:] = 9
    np.from_dlpack(layer.weight.detach(), copy=None)[:] = 9


def in_place(layer):
    layer.weight *= 3


WRITES = {
    "assign": lambda layer: layer.weight.assign(layer.weight + 1).realize(),
    "lazy": lambda layer: layer.weight.assign(layer.weight.flip(0)),
    "operator": in_place,
    "element": lambda layer: layer.weight.__setitem__((3, 5), 7.0),
    "rows": lambda layer: layer.weight.__setitem__(Tensor([1, 9]), 2.0),
    "view": lambda layer: layer.weight[2].assign(Tensor.ones(48)),
    "replace": lambda layer: layer.weight.replace(Tensor(normal(64, 48, seed=5))),
    "load": lambda layer: nn.state.load_state_dict(layer, {"weight": Tensor.ones(64, 48)}),
    "quantize": lambda layer: nn.quantize(layer, 8, 16),
    "cast": lambda layer: nn.state.cast(layer, dtypes.bfloat16),
    "kernel": by_kernel,
    "exports": by_reading,
}


@pytest.mark.parametrize("name", [*WRITES, "optimizer", "jitted optimizer", "replay"])
def test_every_kind_of_write_is_seen(name):
    layer, x = nn.Linear(48, 64, bias=False), Tensor(normal(5, 48)).realize()
    layer.weight.realize()
    forward = TinyJit(Tensor.no_grad()(lambda x: layer(x)))
    assert warm(forward, x) == WEIGHT_BYTES
    for _ in range(2):
        if name in WRITES:
            with Tensor.no_grad():
                WRITES[name](layer)
        elif name == "replay":
            by_replay(layer)
        else:
            by_optimizer(layer, *[TinyJit] * name.startswith("jitted"))
        close(forward(x), x.numpy() @ layer.weight.float().numpy().T)


def test_functions_share_one_copy_and_take_it_with_them():
    w, start = Tensor(normal(64, 48)).realize(), held()
    forward, again = TinyJit(lambda x: x @ w.T), TinyJit(lambda x: (x @ w.T).relu())
    backward = TinyJit(lambda x: x @ w)
    for function, shape in ((forward, (5, 48)), (again, (9, 48)), (backward, (5, 64))):
        warm(function, Tensor(normal(*shape)))
    assert held() - start == WEIGHT_BYTES
    close(backward(Tensor(normal(5, 64))), normal(5, 64) @ normal(64, 48))
    forward.reset()
    del again, function
    assert held() == start


def test_two_layouts_do_not_take_turns():
    w, x, y = (Tensor(normal(*shape)).realize() for shape in ((64, 48), (5, 48), (5, 64)))
    forward, backward = TinyJit(lambda x: x @ w.T), TinyJit(lambda y: y @ w)
    warm(forward, x)
    w.assign(w + 1).realize()
    assert warm(backward, y) == WEIGHT_BYTES and warm(forward, x) == 0
    before = GlobalCounters.kernel_count
    results = forward(x), backward(y)
    assert GlobalCounters.kernel_count - before == 2
    close(results[0], x.numpy() @ w.numpy().T)
    close(results[1], y.numpy() @ w.numpy())


def test_a_weight_counts_once_however_often_it_is_used(monkeypatch):
    monkeypatch.setattr(packed_weights, "_SHARE_OF_MEMORY", HOST.largest // (2 * WEIGHT_BYTES))
    v, w = (Tensor(normal(64, 48, seed=n)).realize() for n in range(2))
    function = TinyJit(lambda x: (x @ v.T + x.sin() @ v.T + x.cos() @ v.T)[:, :48] @ w.T)
    assert warm(function, Tensor(normal(5, 48)).realize()) == 2 * WEIGHT_BYTES


def test_only_what_stays_is_packed():
    w, x = Tensor(normal(64, 48)).realize(), Tensor(normal(5, 48)).realize()
    takes = TinyJit(lambda x, w: x @ w.T)
    assert warm(takes, x, w) == 0
    writes, function = TinyJit(lambda x: (x @ w.T, w.assign(w * 0.5))), TinyJit(lambda x: x @ w.T)
    assert warm(writes, x) == 0
    with Context(PREPACK=0):
        assert warm(function, x) == 0

    def changes_between_calls():
        function(x)
        w.assign(w + 1).realize()

    assert warm(changes_between_calls) == 0
    assert warm(function, x) == 0


def test_copies_of_a_model_hold_only_its_values():
    layer, x = nn.Linear(48, 64), Tensor(normal(5, 48))
    size = len(pickle.dumps(layer))
    warm(forward := TinyJit(layer.__call__), x)
    assert len(pickle.dumps(layer)) == size
    close(copy.deepcopy(layer)(x), forward(x))


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16])
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(3, 53, 40), (70, 96, 1100)])
def test_products(dtype, rows, outputs, depth):
    w, x = Tensor(normal(outputs, depth)).cast(dtype).realize(), normal(rows, depth)
    function = TinyJit(lambda x: (x @ w.T + 1).relu())
    assert warm(function, Tensor(x)) > 0
    close(function(Tensor(x)), np.maximum(x @ w.float().numpy().T + 1, 0))


def test_slices_loops_lengths_and_shards():
    names, array, x = devices(2), normal(96, 48) / 7, normal(9, 48)
    w = Tensor(array).to(names).realize()

    @TinyJit
    def function(x, length):
        return scan(lambda h, _: ((h @ w[:48].T).tanh(), None), x @ w[48:].T, length=length)[0]

    for length in (1, 3, 2):
        expected = x @ array[48:].T
        for _ in range(length):
            expected = np.tanh(expected @ array[:48].T)
        close(function(Tensor(x).shard(names, 0), Variable("n", 1, 9).bind(length)), expected)


def test_convolutions():
    shapes = (32, 3, 7, 7), (32, 32, 3, 3), (40, 32, 1, 1), (64, 20, 3, 3)
    options = {"stride": 2}, {"padding": 1}, {}, {"stride": 2, "groups": 2}
    arrays, x = [normal(*shape) / 9 for shape in shapes], normal(2, 3, 25, 23)

    def network(f, weights, x):
        for weight, option in zip(weights, options, strict=True):
            x = f.conv2d(x, weight, **option).relu()
        return x

    weights = [Tensor(array).realize() for array in arrays]
    function = TinyJit(lambda x: network(Tensor, weights, x))
    assert 0 < warm(function, Tensor(x).realize()) <= 1.1 * sum(a.nbytes for a in arrays)
    close(function(Tensor(x)), network(F, map(torch.tensor, arrays), torch.tensor(x)))
