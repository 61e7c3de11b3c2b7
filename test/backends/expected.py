"""What each program of `cases.py` gives in NumPy or PyTorch, result by result."""

import functools

import numpy as np
import torch
import torch.nn.functional as F

from minitensor import dtypes
from minitensor.dtype import to_numpy
from test.backends.cases import array_of
from test.common import normal


def _shifted(a, b, left):
    """A count that is negative, or no less than the width, shifts every bit out."""
    width = 8 * a.itemsize
    counts = [int(n) if 0 <= int(n) < width else width for n in b]
    exact = [int(x) << n if left else int(x) >> n for x, n in zip(a, counts, strict=True)]
    return np.array([x % 2**width for x in exact], f"u{a.itemsize}").view(a.dtype)


def elementwise(dtype):
    a, b = array_of(dtype, 0), array_of(dtype, 1)
    arithmetic = [a + b, a * b, np.maximum(a, b), np.minimum(a, b)]
    if dtype.kind == "float":
        arithmetic += [
            a - b,
            a / b,
            a % b,
            np.fmod(a, b),
            a // b,
            -abs(a),
            np.floor(a) + np.rint(b),
        ]
    else:
        arithmetic += [a & b, a | b, a ^ b]
    if dtypes.is_int(dtype):
        arithmetic += [a - b, a % b, np.fmod(a, b), a // b]
        arithmetic += [_shifted(a, b, left=True), _shifted(a, b, left=False), -a]
    small = np.where(abs(a) < 100, abs(a), np.ones_like(a)) if dtype.kind == "float" else a
    casts = [small.astype(to_numpy(to)).astype(a.dtype) for to in dtypes.all]
    if dtype is dtypes.float16 or dtype.kind != "float":
        casts[-4:] = [(small.astype(to_numpy(to)) > 2).astype(a.dtype) for to in dtypes.floats]
    tables = map(np.stack, (arithmetic, [a == b, a != b, a < b, a <= b, a != 0], casts))
    return [x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in tables]


def maths(dtype):
    a, b = (torch.tensor(array_of(dtype, seed)) for seed in (0, 1))
    names = ["sqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "atan", "erf"]
    bits = a.numpy().view(f"i{dtype.itemsize}")
    return [*(getattr(a, name)() for name in names), a.pow(b).log().tanh(), bits]


def tensors(*shapes, **options):
    return [torch.tensor(normal(*shape, seed=n), **options) for n, shape in enumerate(shapes)]


def with_gradients(result, *inputs):
    return [result, *torch.autograd.grad(result, inputs, torch.tensor(normal(*result.shape)))]


def movement():
    x, y = tensors((37, 45), (45, 37))
    written = x.clone()
    written[3:20:2, 5:] = y.T[:9, :40]
    return [
        x + y.T,
        (x > 0).T,
        F.pad(x.flip(1), (3, 4, 1, 2))[:, ::2] + F.pad(x[1].flip(0), (7, 0))[::2],
        torch.cat([x, y.T * 2], 1)[:, ::7],
        written,
        None,  # random numbers, whose stream is our own
    ]


def rows():
    x, y, z, long = tensors((37, 45), (70, 3, 131), (301, 3), (70001,))
    return [
        x.softmax(1),
        x.softmax(0),
        F.layer_norm(x, (45,)),
        x.argmax(1),
        y.sum(0),
        y.amax((0, 2)),
        (z > -2).all(1),
        (z * 0.1 + 1).prod(0),
        long.square().sum(),
        x.to(torch.int8).amin(1),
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
    pooled = F.max_pool2d(F.conv2d(x, w, padding=1), 2)
    return [*with_gradients(pooled, x, w), F.conv2d(x, each, groups=5, stride=2, padding=1)]


def attention():
    q, k, v = tensors((2, 19, 7), (2, 19, 7), (2, 19, 5), requires_grad=True)
    masked = F.scaled_dot_product_attention(q, k, v, torch.tensor(normal(19, 19) > 0))
    causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return [*with_gradients(causal, q, k, v), masked]


def indexing():
    table, x = tensors((11, 21), (5, 37), requires_grad=True)
    rows, columns = (
        torch.tensor(np.random.default_rng(0).integers(0, 11, n)) for n in (29, (5, 23))
    )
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
    return [x[:21].softmax(0), x[:21].T @ y[:21], x[20] * 2, x[:21] @ x.T]


def custom_kernels():
    a, b = tensors((13, 9), (9, 5))
    return [a @ b, a.flip(1)]


def expected(name):
    if name.removeprefix("maths_") in {dtype.name for dtype in dtypes.all}:
        dtype = getattr(dtypes, name.removeprefix("maths_"))
        program = functools.partial(maths if name.startswith("maths") else elementwise, dtype)
    else:
        program = globals()[name]
    with np.errstate(all="ignore"):
        return [x.detach().numpy() if torch.is_tensor(x) else x for x in program()]
