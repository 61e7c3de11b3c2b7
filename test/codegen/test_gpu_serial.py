"""Sorts, scans and scatters under the GPU schedules, against NumPy."""

import numpy as np
import pytest

from minitensor import Context, Tensor, Variable, codegen, dtypes
from minitensor.codegen.gpu.scan import GroupScan
from minitensor.codegen.gpu.scatter import GroupScatter
from minitensor.codegen.gpu.sort import GroupMerge, GroupSort
from minitensor.dtype import to_numpy
from minitensor.errors import IndexingError
from minitensor.runtime.backend import target_of
from minitensor.uop.kernel import KernelKind
from test.common import BACKENDS, close, devices, float64_inside, kernels_of, normal

GPUS = {name: x for name, x in BACKENDS.items() if name == "CL-gpu" or x["DEV"] == "CUDA"}
UFUNCS = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}


@pytest.fixture(params=GPUS, autouse=True)
def gpu(request):
    with Context(**GPUS[request.param]):
        yield


def integers(shape, low, high, dtype=np.int32):
    return np.random.default_rng([*shape, high]).integers(low, high, shape).astype(dtype)


def agree(pairs, tolerance=None):
    """Computes all the tensors together, because an OpenCL driver is slow to start a build."""
    with float64_inside():
        Tensor.realize(*(actual for actual, _ in pairs))
    for actual, expected in pairs:
        if tolerance is None:
            np.testing.assert_array_equal(actual.numpy(), expected)
        else:
            close(actual, expected, tolerance)


def scattered(base, axis, index, values, how):
    """With `how` None, the last write wins."""
    result, where = base.copy(), list(np.indices(index.shape))
    where[axis] = index
    if how is not None:
        UFUNCS[how].at(result, tuple(where), values)
        return result
    for at in np.ndindex(index.shape):
        result[tuple(part[at] for part in where)] = values[at]
    return result


def scatter(base, axis, index, values, how):
    base, index, values = (x if isinstance(x, Tensor) else Tensor(x) for x in (base, index, values))
    if how is None:
        return base.scatter(axis, index, values)
    return base.scatter_reduce(axis, index, values, how)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((70, 2), 1), ((37, 45), 1), ((2, 301, 5), 1), ((2048,), 0), ((2049, 3), 0), ((70001,), 0)],
)
def test_a_sort_is_stable(shape, axis):
    keys = integers(shape, -20, 20)
    keys[keys > 17] = np.iinfo(np.int32).max  # which padding has too
    agree([(Tensor(keys).argsort(axis), np.argsort(keys, axis, kind="stable"))])


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.uint8, dtypes.float16, dtypes.int64])
def test_sorts_of_every_width(dtype):
    values = integers((2100,), 0, 2 if dtype is dtypes.bool else 256, to_numpy(dtype))
    order = np.argsort(-values.astype(np.int64), kind="stable")
    agree(list(zip(Tensor(values).sort(descending=True), (values[order], order), strict=True)))


def test_a_sort_may_reuse_the_memory_of_its_keys():
    keys = integers((3, 2500), -1000, 1000)
    order = Tensor(keys).argsort(1).argsort(1)
    agree([(order, keys.argsort(1, kind="stable").argsort(1))])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300, 3), 1), ((5, 77), 1), ((2, 5003), 1), ((700, 45), 0), ((2, 4500, 3), 1), ((40001,), 0)],
)
def test_running_sums_and_maxima(shape, axis):
    values = integers(shape, -1000, 1000)
    rising = values + np.indices(shape)[axis].astype(np.int32)
    agree(
        [
            (Tensor(values).cumsum(axis), values.cumsum(axis)),
            (Tensor(rising).cummax(axis)[0], np.maximum.accumulate(rising, axis)),
        ]
    )


@pytest.mark.parametrize(("shape", "axis"), [((3, 333), 1), ((600, 33), 0), ((17001,), 0)])
def test_float_scans(shape, axis):
    x = normal(*shape)
    wide, near_one = x.astype(np.float64), 1 + x / 100
    pairs = [
        (Tensor(x).cumsum(axis), wide.cumsum(axis)),
        (Tensor(near_one).cumprod(axis), near_one.astype(np.float64).cumprod(axis)),
        (Tensor(x).logcumsumexp(axis), np.logaddexp.accumulate(wide, axis)),
    ]
    agree(pairs, 2e-6)


def test_a_scan_carries_infinity_and_nan_forward_only():
    x = np.ones((2, 17001), np.float32)
    x[0, 9000], x[1, 16000] = np.inf, np.nan
    agree([(Tensor(x).cumsum(1), x.cumsum(1)), (Tensor(x).cumprod(1), x.cumprod(1))])


@pytest.mark.parametrize("how", [None, *UFUNCS])
@pytest.mark.parametrize(("shape", "axis"), [((3, 131), 1), ((2, 70, 5), 1), ((17001,), 0)])
def test_a_scatter_with_repeats(shape, axis, how):
    index, values = integers(shape, 0, 23), integers(shape, -500, 500) | 1
    base = integers((*shape[:axis], 29, *shape[axis + 1 :]), -9, 9)
    agree([(scatter(base, axis, index, values, how), scattered(base, axis, index, values, how))])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.int64])
def test_scatters_of_every_width(dtype):
    index, values = integers((99,), 0, 40, np.uint8), integers((99,), 0, 7, dtype)
    arguments = np.zeros(41, dtype), 0, index, values
    agree([(scatter(*arguments, how), scattered(*arguments, how)) for how in (None, "amax")])


def embedding_gradient(rows, tokens, upstream, where=None):
    table = Tensor.zeros(rows, upstream.shape[-1]).contiguous().requires_grad_()
    tokens, upstream = Tensor(tokens), Tensor(upstream)
    if where is not None:
        table.to_(where)
        tokens, upstream = tokens.shard(where, axis=0), upstream.shard(where, axis=0)
    return (table[tokens] * upstream).sum().gradient(table)[0]


@pytest.mark.parametrize(("rows", "count"), [(3, 1), (1500, 1), (65, 2)])
def test_an_embeddings_gradient(rows, count):
    tokens, upstream = integers((3, 700), 0, rows), normal(3, 700, 37)
    upstream[1, 5, 0] = np.inf  # which must stay in its own row
    expected = np.zeros((rows, 37))
    np.add.at(expected, tokens, upstream)
    where = devices(count) if count > 1 else None
    agree([(embedding_gradient(rows, tokens, upstream, where), expected)], 1e-6)


def test_symbolic_sizes():
    values, index = integers((2500, 33), -99, 99), integers((2500, 33), 0, 50)
    x, picks, base = Tensor(values), Tensor(index), np.zeros((50, 33), np.int32)
    for length, width in ((2500, 33), (1301, 7), (1, 33), (0, 2)):
        n, m = Variable("n", 0, 2500).bind(length), Variable("m", 1, 33).bind(width)
        part, target = values[:length, :width], base[:, :width]
        added = scattered(target, 0, index[:length, :width], part, "sum")
        pairs = [
            (x[:n, :m].cumsum(0), part.cumsum(0)),
            (x[:n, :m].cumsum(1), part.cumsum(1)),
            (x[:n, :m].argsort(0), part.argsort(0, kind="stable")),
            (x[:n, :m].argsort(1), part.argsort(1, kind="stable")),
            (scatter(Tensor(base)[:, :m], 0, picks[:n, :m], x[:n, :m], "sum"), added),
        ]
        agree(pairs)


def test_an_index_out_of_range_is_reported():
    index = integers((200,), 0, 11)
    with pytest.raises(IndexingError, match="size 10"):
        scatter(np.zeros(10, np.int32), 0, index, index, "sum").realize()


def test_no_long_row_is_left_to_one_item():
    tokens, upstream = integers((3, 700), 0, 65), normal(3, 700, 37)
    kernels = kernels_of(lambda: embedding_gradient(65, tokens, upstream).realize())
    target = target_of(devices(1)[0])
    chosen = {kernel: type(codegen.choose(kernel, target, True)[1]) for kernel in kernels}
    in_order = {
        x for kernel, x in chosen.items() if kernel.kind in (KernelKind.SERIAL, KernelKind.SORT)
    }
    assert in_order == {GroupScan, GroupSort, GroupMerge} and GroupScatter in chosen.values()
