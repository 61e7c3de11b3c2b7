"""Each op against PyTorch: values and gradients, on optimised kernels and on plain loops."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, Tensor
from test.common import close, normal

CASES = {}


def case(name, shapes, ours, theirs=None, positive=False):
    for shape in shapes:
        inputs = shape if isinstance(shape, list) else [shape]
        CASES[f"{name}{inputs}"] = (inputs, ours, theirs or ours, positive)


def method(name, *args):
    return lambda x: getattr(x, name)(*args)


ODD = [(3, 37), (), (0, 2)]
for (
    name
) in "neg abs exp exp2 sin cos tanh erf floor ceil round trunc sign square relu sigmoid".split():  # noqa: SIM905
    case(name, ODD, method(name))
for name in ("sqrt", "rsqrt", "log", "log2", "reciprocal"):
    case(name, ODD[:1], method(name), positive=True)
for name in ("silu", "softplus", "logsigmoid", "leaky_relu"):
    case(name, ODD[:1], method(name), getattr(F, name))
case("gelu", ODD, method("gelu"), lambda x: F.gelu(x, approximate="tanh"))
case("gelu_exact", ODD[:1], method("gelu", "none"), F.gelu)
case("quick_gelu", ODD[:1], method("quick_gelu"), lambda x: x * (1.702 * x).sigmoid())
case("clamp", ODD[:1], method("clamp", -0.5, 0.25))

PAIRS = [[(5, 19), (5, 19)], [(4, 1, 7), (3, 1)], [(), (33,)], [(0, 3), (3,)]]
case("add", PAIRS, lambda a, b: a + b)
case("sub", PAIRS[:2], lambda a, b: 1 - a - b)
case("mul", PAIRS, lambda a, b: a * b * 3)
case("div", PAIRS[:3], lambda a, b: a / b + 2 / b, positive=True)
case("pow", PAIRS[:2], lambda a, b: a**b + a**3 + a**-2 + 2**b + a**0.5, positive=True)
case("mod", PAIRS[:1], lambda a, b: a % b)
case("maximum", PAIRS[:2], lambda a, b: a.maximum(b) * a.minimum(b).exp())
case(
    "where",
    PAIRS[:2],
    lambda a, b: (a > b).where(a, b * 2),
    lambda a, b: torch.where(a > b, a, b * 2),
)
case("lerp", PAIRS[:1], lambda a, b: a.lerp(b, 0.3))

REDUCED = [(7, 5, 33), (1, 300, 1), (67, 17, 64)]
for axis in (0, 1, -1, (0, 2), (0, 1, 2)):
    case(f"sum{axis}", REDUCED, method("sum", axis))
    case(f"max{axis}", REDUCED[::2], method("max", axis), method("amax", axis))
    case(f"var{axis}", REDUCED[:1], method("var", axis))
case("mean", REDUCED, method("mean", 1, True))
case("min", REDUCED[:1], method("min", 1), method("amin", 1))
case("prod", [(4, 5)], method("prod", 1))
case("std", REDUCED[:1], method("std", 1))
case("empty_sum", [(0, 3), (3, 0)], method("sum", 0))
case("prime_sum", [(40_009,), (1031, 37)], lambda x: (x + 1).sum(0))
case("prime_max", [(40_009,)], lambda x: (x - 9).max())
for name in ("softmax", "log_softmax", "logsumexp"):
    case(name, [(5, 131), (3, 1), (2, 20_000)], method(name, -1))
    case(f"{name}0", [(37, 40)], method(name, 0))
case(
    "layernorm",
    [(5, 131), (2, 3, 64)],
    method("layernorm"),
    lambda x: F.layer_norm(x, x.shape[-1:]),
)

CUBE = [(3, 4, 5)]
case("reshape", [*CUBE, (0, 4, 5)], lambda x: x.permute(2, 0, 1).reshape(10, 2, x.shape[0]).exp())
case("transpose", [(37, 50), (64, 128)], lambda x: x.T * 2)
case("expand", [(3, 1, 5)], lambda x: x.expand(2, 3, 4, -1))
case("flip", [(3, 40)], lambda x: x.flip((0, 1)))
case(
    "pad",
    CUBE,
    lambda x: x.pad((1, 20, -1, 2), value=3.0),
    lambda x: F.pad(x, (1, 20, -1, 2), value=3.0),
)
for mode in ("reflect", "replicate", "circular"):
    case(
        mode,
        CUBE,
        method("pad", (1, 2, 3, 0), mode),
        lambda x, mode=mode: F.pad(x, (1, 2, 3, 0), mode),
    )
case(
    "cat",
    [[(2, 3), (2, 0), (2, 17)]],
    lambda a, b, c: a.cat(b, c * 2, a, dim=1),
    lambda a, b, c: torch.cat([a, b, c * 2, a], 1),
)
case("stack", PAIRS[:1], lambda a, b: a.stack(b, dim=1), lambda a, b: torch.stack([a, b], 1))
case("chunk", [(4, 7)], lambda x: x.chunk(3, 1)[0] * x.split([3, 4], 1)[0] + x.chunk(3, 1)[2])
case("repeat", [(2, 3)], lambda x: x.repeat(2, 1, 3).repeat_interleave(2, 1))
case("roll", CUBE, method("roll", (1, -2), (0, 2)))
case("unfold", [(3, 23)], lambda x: x.unfold(1, 5, 2) + x.unfold(1, 5, 2).sum(-1, True))
case("triangles", [(2, 5, 19)], lambda x: x.tril(1) + 2 * x.triu(-2))
case("slices", [(6, 40)], lambda x: x[1:5:2, None, 3::3] + x[-1, :13] + x[2, 0])
case("picks", CUBE, lambda x: x[[2, 0, 2], :, [[1], [-1]]])
case(
    "gather",
    [(4, 6)],
    lambda x: x.gather(1, Tensor([[0, 5, 5]] * 3)),
    lambda x: x.gather(1, torch.tensor([[0, 5, 5]] * 3)),
)

SIZES = [
    (1, 1, 1),
    (1, 37, 50),
    (50, 37, 1),
    (7, 1, 9),
    (2, 3, 2),
    (13, 131, 67),
    (70, 1100, 33),
    (6, 4200, 20),
]
case("matmul", [[(m, k), (k, n)] for m, k, n in SIZES], lambda a, b: a @ b)
case("matmul_nt", [[(m, k), (n, k)] for m, k, n in SIZES[4:]], lambda a, b: a @ b.T)
case(
    "matmul_tn", [[(70, 301), (70, 150)], [(1500, 160), (1500, 90)]], lambda a, b: (a.T @ b).relu()
)
case(
    "batched",
    [
        [(3, 1, 5, 8), (2, 8, 19)],
        [(8,), (2, 8, 3)],
        [(9,), (9,)],
        [(3, 0), (0, 2)],
        [(0, 3), (3, 2)],
    ],
    lambda a, b: a @ b,
)
case(
    "linear",
    [[(2, 9, 20), (20, 48), (48,)]],
    lambda x, w, b: x.linear(w, b).tanh(),
    lambda x, w, b: (x @ w + b).tanh(),
)

for image, weight, options in [
    ((2, 3, 9, 11), (5, 3, 3, 3), {"padding": 1}),
    ((3, 17, 8, 8), (33, 17, 1, 1), {}),
    ((2, 4, 13, 10), (20, 4, 3, 2), {"stride": 2, "padding": (2, 1)}),
    ((2, 4, 13, 14), (6, 2, 3, 3), {"stride": (3, 2), "dilation": 2, "groups": 2}),
    ((2, 6, 9, 9), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
    ((1, 2, 7, 7), (3, 2, 1, 1), {"stride": 3}),
    ((2, 3, 40), (4, 3, 5), {"stride": 2, "padding": 6}),
    ((1, 2, 5, 6, 7), (3, 2, 2, 3, 2), {}),
]:
    convolve = getattr(F, f"conv{len(image) - 2}d")
    case(
        f"conv{options}",
        [[image, weight, weight[:1]]],
        lambda x, w, b, options=options: x.conv2d(w, b, **options),
        lambda x, w, b, options=options, convolve=convolve: convolve(x, w, b, **options),
    )
case(
    "two_convs",
    [[(2, 3, 6, 6), (4, 3, 3, 3), (4, 3, 3, 3)]],
    lambda x, a, b: x.conv2d(a) * x.conv2d(b),
    lambda x, a, b: F.conv2d(x, a) * F.conv2d(x, b),
)
for options in [
    {},
    {"stride": 2, "padding": 1},
    {"stride": (2, 3), "padding": 1, "ceil_mode": True},
]:
    for name in ("max_pool2d", "avg_pool2d"):
        case(
            f"{name}{options}",
            [(2, 3, 10, 35)],
            lambda x, name=name, options=options: getattr(x, name)(3, **options),
            lambda x, name=name, options=options: getattr(F, name)(x, 3, **options),
        )
case(
    "avg_pool2d_inside",
    [(1, 2, 6, 7)],
    lambda x: x.avg_pool2d(3, 2, padding=1, count_include_pad=False),
    lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
)
case(
    "max_pool2d_ties",
    [(2, 3, 8, 8)],
    lambda x: (x - x.detach() + x.detach().round()).max_pool2d(),
    lambda x: F.max_pool2d(x - x.detach() + x.detach().round(), 2),
)
case(
    "max_pool2d_dilated",
    [(1, 2, 9, 9)],
    lambda x: x.max_pool2d(2, 1, 3),
    lambda x: F.max_pool2d(x, 2, 1, 0, 3),
)

QKV = [[(2, 3, 19, 8), (2, 3, 23, 8), (2, 3, 23, 5)]]
case("attention", QKV, Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention)
case(
    "causal",
    QKV,
    lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
    lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
)
case(
    "attention_bias",
    [[*QKV[0], (19, 23)]],
    Tensor.scaled_dot_product_attention,
    F.scaled_dot_product_attention,
)
case(
    "grouped_query",
    [[(1, 6, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)]],
    lambda q, k, v: q.scaled_dot_product_attention(k, v, enable_gqa=True),
    lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True),
)

LABELS = [3, 0, 9, 9, 1]
for options in [
    {},
    {"reduction": "none", "label_smoothing": 0.1},
    {"ignore_index": 9},
    {"reduction": "sum"},
]:
    for name in ("cross_entropy", "sparse_categorical_crossentropy"):
        case(
            f"{name}{options}",
            [(5, 10)],
            lambda x, name=name, options=options: getattr(x, name)(Tensor(LABELS), **options),
            lambda x, options=options: F.cross_entropy(x, torch.tensor(LABELS), **options),
        )
case(
    "soft_targets",
    PAIRS[:1],
    lambda x, y: x.cross_entropy(y.softmax(1)),
    lambda x, y: F.cross_entropy(x, y.softmax(1)),
)
case(
    "nll_loss",
    [(5, 10)],
    lambda x: x.nll_loss(Tensor(LABELS), Tensor.arange(10.0) + 1),
    lambda x: F.nll_loss(x, torch.tensor(LABELS), torch.arange(10.0) + 1),
)
case(
    "bce",
    PAIRS[:1],
    lambda x, y: x.sigmoid().binary_crossentropy(y.sigmoid()),
    lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
)
case(
    "bce_logits",
    PAIRS[:1],
    lambda x, y: x.binary_crossentropy_logits(y.sigmoid()),
    lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
)


@pytest.mark.parametrize("noopt", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name, noopt):
    shapes, ours, theirs, positive = CASES[name]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays = [np.asarray(abs(array) + 0.5) if positive else array for array in arrays]
    references = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(*references)
    weights = normal(*expected.shape, seed=9)
    expected.backward(torch.tensor(weights))

    with Context(NOOPT=noopt):
        inputs = [Tensor(array, requires_grad=True) for array in arrays]
        result = ours(*inputs)
        close(result, expected)
        result.backward(Tensor(weights))
        for tensor, reference in zip(inputs, references, strict=True):
            if tensor.grad is None:
                assert not reference.grad.any()
            else:
                close(tensor.grad, reference.grad, 2e-5)


@pytest.mark.parametrize(
    "name", ["sqrt", "sigmoid", "softmax", "log_softmax", "layernorm", "gelu", "softplus"]
)
def test_second_derivatives_match_pytorch(name):
    _, ours, theirs, _ = next(value for key, value in CASES.items() if key.startswith(f"{name}["))
    array, weights = abs(normal(3, 7)) + 0.5, normal(3, 7, seed=1)
    reference, x = torch.tensor(array, requires_grad=True), Tensor(array, requires_grad=True)
    (first,) = torch.autograd.grad(
        (theirs(reference) * torch.tensor(weights)).sum(), reference, create_graph=True
    )
    (expected,) = torch.autograd.grad(first.square().sum(), reference)
    (gradient,) = (ours(x) * Tensor(weights)).sum().gradient(x)
    close(gradient.square().sum().gradient(x)[0], expected, 1e-4)


def test_argmax_takes_the_first_and_lets_nan_win():
    values = np.round(normal(9, 40))
    values[3, 7] = math.nan
    for axis in (None, 0, 1):
        assert Tensor(values).argmax(axis).tolist() == values.argmax(axis).tolist()
        assert Tensor(values).argmin(axis).tolist() == values.argmin(axis).tolist()


KEYS = [
    *(2, -1, slice(None, None, -2), (slice(1, 3), ..., 0), (None, 1, slice(4, 1, -1)), slice(3, 1)),
    *(
        [0, 3],
        (slice(None), [[0, 1], [4, 2]]),
        (1, slice(None), [0, 2]),
        ([1, 2], [0, -1], slice(1, None)),
    ),
    (..., None, [5, 0]),
    [],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_reads_and_writes_as_numpy_does(key):
    array = normal(4, 5, 6)
    tensor = Tensor(array)
    close(tensor[key], array[key])
    for value in (7.0, normal(*array[key].shape, seed=1)):
        tensor[key] = array[key] = value
        close(tensor, array)


def test_creation_matches_numpy():
    close(Tensor.arange(2, 9, 3), np.arange(2, 9, 3))
    close(Tensor.arange(0.5, -1, -0.4), np.arange(0.5, -1, -0.4))
    close(Tensor.arange(5, 2), np.zeros(0))
    close(Tensor.eye(3, 4), np.eye(3, 4))
    close(Tensor.full((2, 3), 7).ones_like(), np.ones((2, 3)))
    close(Tensor([2, 0]).one_hot(3), np.eye(3)[[2, 0]])
    assert (Tensor([[1, 0], [1, 1]]).all(1).tolist(), Tensor([0, 2]).any().item()) == (
        [False, True],
        True,
    )
