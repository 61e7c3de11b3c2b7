"""Programs that cover every primitive, dtype and kernel family, on small odd sizes.

Each gives tensors that are computed together, because an OpenCL driver is slow to start a build.
`expected.py` has the same programs in NumPy or PyTorch.
"""

import functools

import numpy as np

from minitensor import Tensor, UOp, Variable, dtypes
from minitensor.dtype import AddrSpace, to_numpy
from minitensor.uop.opcodes import AxisType
from minitensor.uop.records import KernelInfo
from test.common import normal

LENGTH = 77  # whole vectors and a tail, for every width
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, np.inf, -np.inf, np.nan, 3.5, 100.0]


def array_of(dtype, seed):
    rng = np.random.default_rng(seed)
    if dtype.kind == "float":
        values = np.concatenate(
            [rng.permutation(EDGES), 3 * normal(LENGTH - len(EDGES), seed=seed)]
        )
    elif dtype is dtypes.bool:
        values = rng.integers(0, 2, LENGTH)
    else:
        values = rng.integers(dtype.min, dtype.max, LENGTH, to_numpy(dtype), endpoint=True)
        values[:40] = rng.integers(-3 if dtype.min else 0, 9, 40)
        values[40:42] = dtype.min, dtype.max if seed or not dtype.min else -1
    return values.astype(to_numpy(dtype))


def values_of(dtype, seed):
    return Tensor(array_of(dtype, seed))


def side_by_side(functions, *operands):
    """A row for each function's result, out of one kernel or a few."""
    shape = (len(functions), LENGTH)
    row = Tensor.arange(len(functions)).reshape(-1, 1).expand(shape)
    results = [function(*(x.expand(shape) for x in operands)) for function in functions]
    return functools.reduce(
        lambda rest, n: (row == n).where(results[n], rest), range(1, shape[0]), results[0]
    )


def methods(names):
    return [getattr(Tensor, name) for name in names.split()]


def elementwise(dtype):
    a, b = values_of(dtype, 0), values_of(dtype, 1)
    arithmetic = methods("add mul maximum minimum")
    if dtype.kind == "float":
        arithmetic += methods("sub div mod fmod __floordiv__")
        arithmetic += [lambda a, b: -a.abs(), lambda a, b: a.floor() + b.round()]
    else:
        arithmetic += methods("bitwise_and bitwise_or bitwise_xor")
    if dtypes.is_int(dtype):
        arithmetic += [*methods("sub mod fmod __floordiv__ lshift rshift"), lambda a, b: -a]
    tests = [*methods("eq ne __lt__ __le__"), lambda a, b: a.bool()]
    # What a float out of range becomes as an integer is left to the processor.
    small = (a.abs() < 100).where(a.abs(), 1) if dtype.kind == "float" else a
    casts = [lambda x, to=to: x.cast(to).cast(dtype) for to in dtypes.all]
    if dtype is dtypes.float16 or dtype.kind != "float":
        casts[-4:] = [lambda x, to=to: (x.cast(to) > 2).cast(dtype) for to in dtypes.floats]
    return [side_by_side(arithmetic, a, b), side_by_side(tests, a, b), side_by_side(casts, small)]


def maths(dtype):
    a, b = values_of(dtype, 0), values_of(dtype, 1)
    functions = methods("sqrt exp exp2 log log2 sin cos tanh atan erf")
    return [
        *side_by_side(functions, a),
        a.pow(b).log().tanh(),
        a.bitcast(f"int{8 * dtype.itemsize}"),
    ]


def tensors(*shapes, **options):
    return [Tensor(normal(*shape, seed=n), **options) for n, shape in enumerate(shapes)]


def with_gradients(result, *inputs):
    return [result, *(result * Tensor(normal(*result.shape))).sum().gradient(*inputs)]


def movement():
    x, y = tensors((37, 45), (45, 37))
    written = x.clone()
    written[3:20:2, 5:] = y.T[:9, :40]
    return [
        x + y.T,
        (x > 0).T.contiguous(),
        x.flip(1).pad(((1, 2), (3, 4)))[:, ::2] + x[1, ::-1].pad((7, 0))[::2],
        x.cat(y.T * 2, dim=1)[:, ::7],
        written,
        Tensor.rand(7, 13) + Tensor.randn(7, 13),
    ]


def rows():
    x, y, z, long = tensors((37, 45), (70, 3, 131), (301, 3), (70001,))
    return [
        x.softmax(1),
        x.softmax(0),
        x.layernorm(),
        x.argmax(1),
        y.sum(0),
        y.max(axis=(0, 2)),
        (z > -2).all(1),
        (z * 0.1 + 1).prod(0),
        long.square().sum(),
        x.cast(dtypes.int8).min(1),
        x.half().sum(1),
    ]


def contractions():
    a, b, c, d = tensors((37, 45), (45, 71), (3, 5, 1100), (3, 7, 1100), requires_grad=True)
    (deep,) = tensors((4100, 5))
    return [
        *with_gradients((a @ b + b[0]).relu(), a, b),
        c @ d.transpose(1, 2),
        deep.T @ deep,
        a @ b[:, 0],
        a.double() @ b.double(),
        (a * 3).int() @ (b * 3).int(),
    ]


def convolutions():
    x, w, each = tensors((2, 5, 9, 11), (19, 5, 3, 3), (5, 1, 3, 3), requires_grad=True)
    pooled = x.conv2d(w, padding=1).max_pool2d()
    return [*with_gradients(pooled, x, w), x.conv2d(each, groups=5, stride=2, padding=1)]


def attention():
    q, k, v = tensors((2, 19, 7), (2, 19, 7), (2, 19, 5), requires_grad=True)
    masked = q.scaled_dot_product_attention(k, v, Tensor(normal(19, 19) > 0))
    return [*with_gradients(q.scaled_dot_product_attention(k, v, is_causal=True), q, k, v), masked]


def indexing():
    table, x = tensors((11, 21), (5, 37), requires_grad=True)
    rows, columns = (Tensor(np.random.default_rng(0).integers(0, 11, n)) for n in (29, (5, 23)))
    return [
        *with_gradients(table[rows], table),
        x.gather(1, columns),
        x.scatter_reduce(1, columns, x[:, :23], "amax"),
        x.cumsum(1),
        x.cumprod(0),
        *x.sort(1),
    ]


def variables():
    x, y = tensors((40, 23), (40, 19))
    length = Variable("length", 1, 40).bind(21)
    return [x[:length].softmax(0), x[:length].T @ y[:length], x[length - 1] * 2, x[:length] @ x.T]


def gemm(C, A, B):
    i, j = UOp.range(C.shape[0], 0, AxisType.GLOBAL), UOp.range(C.shape[1], 1)
    k = UOp.range(A.shape[1], 2, axis_type=AxisType.REDUCE)
    total = UOp.placeholder((1,), C.dtype, 3, AddrSpace.REG).after(i, j)[0].set(0.0)
    total = total[0].set(total.after(k)[0] + A[i, k] * B[k, j], end=k)
    return C[i, j].store(total[0]).end(i, j).sink(arg=KernelInfo(name="gemm"))


def reversed_rows(out, x):
    i, j, k = (
        UOp.range(x.shape[n > 0], n, AxisType.LOOP if n else AxisType.GLOBAL) for n in range(3)
    )
    line = UOp.placeholder(x.shape[1:], x.dtype, 2, AddrSpace.LOCAL)[j].set(x[i, j], end=j)
    return out[i, k].store(line[x.shape[1] - 1 - k]).end(i, k).sink()


def custom_kernels():
    a, b = tensors((13, 9), (9, 5))
    return [
        Tensor.custom_kernel(Tensor.empty(13, 5), a, b, fxn=gemm)[0],
        Tensor.custom_kernel(Tensor.empty(13, 9), a, fxn=reversed_rows)[0],
    ]


FAMILIES = {
    case.__name__: case
    for case in (
        movement,
        rows,
        contractions,
        convolutions,
        attention,
        indexing,
        variables,
        custom_kernels,
    )
}
CASES = {
    **{dtype.name: functools.partial(elementwise, dtype) for dtype in dtypes.all},
    **{f"maths_{x.name}": functools.partial(maths, x) for x in (dtypes.float32, dtypes.float64)},
    **FAMILIES,
}


def built(name):
    Tensor.manual_seed(0)
    return CASES[name]()


def computed(name):
    Tensor.realize(*(results := built(name)))
    return [result.numpy() for result in results]
