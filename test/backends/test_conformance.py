"""One suite for every back end. Its reference, plain loops on LLVM, is checked here too."""

import functools
import inspect
from unittest import mock

import numpy as np
import pytest

from minitensor import (
    Context,
    Device,
    GlobalCounters,
    Mesh,
    Partial,
    Shard,
    Tensor,
    TinyJit,
    dtypes,
    nn,
    registry,
    while_loop,
)
from minitensor.errors import DeviceError, IndexingError
from test.backends import outside
from test.backends.cases import CASES, FAMILIES, built, computed, gemm
from test.backends.expected import expected as independent
from test.backends.looping import PYTHONS, bad_index_in_a_loop, looping
from test.common import BACKENDS, close, devices, float64_inside, has_float64, normal
from test.programs import LOOPS

SETTINGS = BACKENDS | {"outside": {"DEV": "OUTSIDE"}}


@pytest.fixture(params=SETTINGS)
def backend(request):
    with Context(**SETTINGS[request.param]):
        yield


@functools.cache
def reference(name):
    with Context(DEV="LLVM", NOOPT=1):
        return computed(name)


def agree(name, actual, expected):
    if actual.dtype.kind == "f" and (name in FAMILIES or name.startswith("maths")):
        close(actual, expected, {2: 1e-3, 4: 1e-5}.get(actual.itemsize, 1e-13))
    else:
        np.testing.assert_array_equal(actual, expected)


def check(name):
    """A device without float64 must refuse the results that have it, and give all the others."""
    wanted = []
    for result, expected in zip(built(name), reference(name), strict=True):
        if has_float64() or not (name.endswith("float64") or result.dtype is dtypes.float64):
            wanted.append((result, expected))
        else:
            with pytest.raises(DeviceError, match="has no float64"):
                result.realize()
    if wanted:
        with float64_inside():
            Tensor.realize(*(result for result, _ in wanted))
    for result, expected in wanted:
        actual = result.numpy()
        assert actual.dtype == expected.dtype
        agree(name, actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_what_numpy_or_pytorch_gives(name):
    for actual, expected in zip(reference(name), independent(name), strict=True):
        if expected is not None:
            assert actual.dtype.kind == expected.dtype.kind
            agree(name, actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_the_reference(backend, name):
    check(name)


def test_plain_loops(backend):
    with Context(NOOPT=1):
        check("variables")


def resized(n):
    """A kernel of each family. Each size, the offset and the number follow from `n`."""
    x, w = Tensor(normal(2, n, 8), requires_grad=True), Tensor(normal(8, 8))
    y = (x @ w / n).scaled_dot_product_attention(x, x, is_causal=True)
    rows = y[:, n // 2 : n // 2 + 3].softmax(-1).sum(0)
    results = rows, y.cumsum(1), x.sort(1)[1], *y.square().sum().gradient(x)
    Tensor.realize(*results)
    return [result.numpy() for result in results]


@functools.cache
def resized_reference(n):
    with Context(DEV="LLVM", NOOPT=1):
        return resized(n)


@pytest.mark.parametrize("name", BACKENDS)
def test_changing_sizes_share_kernels(name):
    with Context(**BACKENDS[name]), float64_inside():
        for n in (12, 40, 20):
            resized(n)
        before = GlobalCounters.compile_count
        found = {n: resized(n) for n in (7, 37, 64)}
        assert GlobalCounters.compile_count == before
    for n, results in found.items():
        for actual, expected in zip(results, resized_reference(n), strict=True):
            close(actual, expected)


def losses(where):
    Tensor.manual_seed(0)
    first, last = nn.Embedding(17, 12), nn.Linear(12, 5)
    weights = [weight.to_(where) for weight in nn.state.get_parameters([first, last])]
    optimizer = nn.optim.AdamW(weights, lr=0.05)

    @TinyJit
    @Tensor.train()
    def step(tokens):
        optimizer.zero_grad()
        loss = last(first(tokens).dropout(0.2).gelu()).cross_entropy(tokens % 5).backward()
        optimizer.step()
        return loss

    found = [step(Tensor((np.arange(14) + n) % 17).shard(where, axis=0)) for n in range(6)]
    before = [weight.numpy() for weight in weights]
    with pytest.raises(IndexingError, match="size 17"):
        step(Tensor(np.arange(4, 18)).shard(where, axis=0))
    assert all(map(np.array_equal, before, (weight.numpy() for weight in weights)))
    found.append(step(Tensor(np.arange(14)).shard(where, axis=0)))
    return [loss.item() for loss in found]


@pytest.mark.parametrize("count", [1, 2])
def test_a_jitted_step_trains_and_survives_a_bad_batch(backend, count):
    with Context(DEV="LLVM", NOOPT=1, JIT=0):
        expected = losses(devices(1))
    close(losses(devices(count)), expected)


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.long), 2])
def test_loops(backend, count):
    with Context(DEV="LLVM", NOOPT=1), mock.patch.dict(LOOPS, PYTHONS):
        expected = looping(devices(1))
    for actual, wanted in zip(looping(devices(count)), expected, strict=True):
        close(actual, wanted)
    assert "index 7 is out of range" in bad_index_in_a_loop(devices(count))


def test_a_loop_over_two_back_ends(backend):
    here, there = devices(1)[0], devices(2, "OUTSIDE")[1]
    init = Tensor([1.0], device=here), Tensor([2.0], device=there)
    last = while_loop(lambda x: x[1] < 40, lambda x: (x[1].to(here) * 2, x[0].to(there) + 1), init)
    assert [x.item() for x in last] == [46, 47]


def test_every_collective(backend):
    a, b, mesh = normal(7, 10), normal(10, 5), Mesh(devices(4), dp=2, tp=2)
    x, w = Tensor(a).shard(mesh, dp=0, tp=1), Tensor(b).shard(mesh, tp=0)
    line = Tensor(a).shard(devices(3), axis=0)
    rules = [(Partial(), Shard(1), Shard(0))]
    out, right = Tensor.empty(7, 5).to(devices(3)), Tensor(b).to(devices(3))
    results = [
        (x @ w, a @ b),
        ((x @ w).shard(mesh, dp=0, tp=1), a @ b),
        (line.shard(devices(3), axis=1), a),
        (line.shard(devices(3), axis=1).to(devices(3)), a),
        (Tensor.custom_kernel(out, line, right, fxn=gemm, rules=rules)[0], a @ b),
        (Tensor(a[:1]).shard(devices(3), axis=0).max(0), a[0]),
    ]
    Tensor.realize(*(actual for actual, _ in results))
    Device[devices(2)[1]].synchronize()
    for actual, expected in results:
        close(actual, expected)


def test_values_pass_through_the_host_between_two_other_back_ends(backend):
    """Columns on one side and rows on the other, so that the copies have gaps."""
    values, here, there = normal(7, 10), devices(2), devices(3, "OUTSIDE")

    @TinyJit
    def there_and_back(x):
        away = (x + 1).shard(there, axis=0) * 2
        return away, away.shard(here, axis=1) - 1

    for n in range(3):
        away, back = there_and_back(Tensor(values + n).shard(here, axis=1))
        np.testing.assert_array_equal(away.numpy(), (values + n + 1) * 2)
        np.testing.assert_array_equal(back.numpy(), (values + n + 1) * 2 - 1)


def test_a_back_end_takes_under_150_lines_and_a_name_of_its_own():
    assert len(inspect.getsource(outside).splitlines()) < 150
    for kind, reason in (("OUTSIDE", "already"), ("npu2", "capital letters")):
        with pytest.raises(DeviceError, match=reason):
            registry.register(kind, outside.OutsideBackend())
