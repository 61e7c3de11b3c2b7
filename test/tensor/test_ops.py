"""Each op against PyTorch: values and gradients, on optimised kernels and on plain loops."""

import contextlib
import itertools
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, Tensor, TinyJit, function
from minitensor.errors import JitError
from minitensor.uop.tensors import anywhere
from test.common import close, devices, normal

CASES = {}


def case(name, shapes, ours, theirs=None, positive=False):
    for shape in shapes:
        inputs = shape if isinstance(shape, list) else [shape]
        CASES[f"{name}{inputs}"] = (inputs, ours, theirs or ours, positive)


def given(values):
    """Data that goes to whichever devices it meets."""
    return Tensor(anywhere(Tensor(values).uop))


def method(name, *args):
    return lambda x: getattr(x, name)(*args)


def tied(x):
    """Rounded, so that many are equal, with the gradient of `x`."""
    return x - x.detach() + x.detach().round()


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
case("masked_fill", ODD, lambda x: x.masked_fill(x > 0, 2.0).clip(-1).unsqueeze(0).squeeze())
case("unflatten", [(4, 6)], lambda x: x.unflatten(1, (2, -1)).transpose(0, 2).flatten(1).view(6, 4))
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
    lambda x: x.gather(1, given([[0, 5, 5]] * 3)),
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
    lambda x: tied(x).max_pool2d(),
    lambda x: F.max_pool2d(tied(x), 2),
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
            lambda x, name=name, options=options: getattr(x, name)(given(LABELS), **options),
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
    lambda x: x.nll_loss(given(LABELS), Tensor.arange(10.0) + 1),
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

for name in ("tan", "atan", "sinh", "cosh", "asinh"):
    case(name, ODD, method(name))
for name in ("asin", "acos", "atanh"):
    case(name, ODD[:1], lambda x, name=name: getattr(x.tanh() * 0.95, name)())
case("acosh", ODD[:1], lambda x: (x + 0.6).acosh() + x.log10(), positive=True)
for name in (
    "relu6",
    "elu",
    "celu",
    "selu",
    "mish",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "softsign",
):
    case(
        name,
        ODD[:1],
        lambda x, name=name: getattr(x * 4, name)(),
        lambda x, name=name: getattr(F, name)(x * 4),
    )
for name in ("fmod", "copysign", "logaddexp"):
    case(name, PAIRS[:2], lambda a, b, name=name: getattr(a, name)(b))
case("softmin", [(5, 7)], method("softmin"), lambda x: F.softmin(x, -1))
case(
    "moments",
    [(5, 7)],
    lambda x: sum(x.std_mean(1) + x.var_mean(1)),
    lambda x: sum(torch.std_mean(x, 1) + torch.var_mean(x, 1)),
)
for p in (1, 2, 3, math.inf):
    case(f"normalize{p}", [(5, 7)], method("normalize", p), lambda x, p=p: F.normalize(x, p))
case(
    "contiguous_backward",
    [(5,)],
    lambda x: x.exp().contiguous_backward() * x,
    lambda x: x.exp() * x,
)

SCANNED = [(37, 19), (1, 3), (0, 2), ()]
for axis in (0, -1):
    for name in ("cumsum", "cumprod", "logcumsumexp"):
        case(f"{name}{axis}", SCANNED, method(name, axis))
    for name in ("cummax", "cummin"):
        case(
            f"{name}{axis}",
            SCANNED,
            lambda x, name=name, axis=axis: sum(
                getattr(x + x.round().detach() - x.detach(), name)(axis)
            ),
        )
    case(
        f"sort{axis}",
        [*SCANNED, (3, 1031)],
        lambda x, axis=axis: x.sort(axis, axis == 0)[0] * (x.argsort(axis) + 1),
    )
case("cumprod_zeros", [(9, 7)], lambda x: (x * (x.abs() > 0.3)).cumprod(1))
case("topk", [(5, 37)], lambda x: sum(x.topk(3)) + x.topk(3, 0, False)[0][:1, :3])
case(
    "masks",
    [(5, 7), (0, 3)],
    lambda x: x[x > 0].sum() + x.masked_select(x < -1).square().sum() + x[x[:, 0] > 0, 1:].sum(0),
)

PLACES = [[0, 2, 2, 1], [3, 0, 2, 3]]
case(
    "scatter",
    [[(3, 5), (3, 6)]],
    lambda x, y: x.scatter(1, given([[4, 0], [1, 2]]), y[:2, :2]),
    lambda x, y: x.scatter(1, torch.tensor([[4, 0], [1, 2]]), y[:2, :2]),
)
for how in ("sum", "prod", "mean", "amax", "amin"):
    for own in (True, False):
        case(
            f"scatter_{how}_{own}",
            [[(3, 5), (2, 4)]],
            lambda x, y, how=how, own=own: x.scatter_reduce(1, given(PLACES), y, how, own),
            lambda x, y, how=how, own=own: x.scatter_reduce(
                1, torch.tensor(PLACES), y, how, include_self=own
            ),
        )

case(
    "diagonal",
    [(4, 5, 6), (1, 2, 0)],
    lambda x: x.diagonal(1, 2, 0).sum(-1) + x.diagonal(-2, 0, 2).sum(-1),
)
case("diag", [(4,), (3, 5)], method("diag"))
case(
    "meshgrid",
    [[(3,), (4,)]],
    lambda a, b: sum(a.meshgrid(b.exp(), indexing="xy")),
    lambda a, b: sum(torch.meshgrid(a, b.exp(), indexing="xy")),
)
case(
    "pad_to",
    [(3, 4)],
    lambda x: x.pad_to(5, None).shrink_to(None, 2),
    lambda x: F.pad(x, (0, -2, 0, 5 - len(x))),
)
case(
    "rearrange",
    [(2, 3, 12)],
    lambda x: x.rearrange("... c (h w) -> w (... h) 1 c", h=3),
    lambda x: x.reshape(2, 3, 3, 4).permute(3, 0, 2, 1).reshape(4, 6, 1, 3),
)
for formula, shapes in [
    ("bij,bjk->bki", [(2, 3, 5), (2, 5, 7)]),
    ("ii", [(4, 4)]),
    ("iji,k", [(3, 2, 3), (5,)]),
    ("...ij,...j->...i", [(2, 1, 3, 4), (5, 4)]),
    ("ab,bc,cd,e->da", [(2, 3), (3, 4), (4, 5), (2,)]),
    ("ij,ij->", [(3, 0), (3, 0)]),
]:
    case(
        formula,
        [shapes],
        lambda *x, f=formula: Tensor.einsum(f, *x),
        lambda *x, f=formula: torch.einsum(f, *x),
    )

for image, weight, options in [
    ((2, 4, 5, 6), (4, 3, 3, 2), {"stride": 2, "padding": 1, "output_padding": 1}),
    ((2, 4, 7), (4, 3, 3), {"stride": 2, "dilation": 3, "groups": 2, "output_padding": 2}),
    ((1, 2, 3, 2, 4), (2, 5, 2, 2, 2), {"stride": 2}),
]:
    convolve = getattr(F, f"conv_transpose{len(image) - 2}d")
    case(
        f"conv_transpose{options}",
        [[image, weight, (weight[1] * options.get("groups", 1),)]],
        lambda x, w, b, options=options: x.conv_transpose2d(w, b, **options),
        lambda x, w, b, options=options, convolve=convolve: convolve(x, w, b, **options),
    )
case(
    "patches",
    [[(1, 2, 40, 40), (3, 2, 9, 9)]],
    lambda x, w: x.conv2d(w, stride=8),
    lambda x, w: F.conv2d(x, w, stride=8),
)
case(
    "pool_indices",
    [(2, 2, 7, 9)],
    lambda x: sum(x.max_pool2d(3, 2, padding=1, return_indices=True)),
    lambda x: sum(F.max_pool2d(x, 3, 2, 1, return_indices=True)),
)
case(
    "unpool",
    [(2, 2, 7, 9)],
    lambda x: Tensor.max_unpool2d(*x.max_pool2d(return_indices=True), output_size=(7, 9)),
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(7, 9)),
)
for mode, corners in [
    ("bilinear", False),
    ("bilinear", True),
    ("nearest", None),
    ("nearest-exact", None),
]:
    case(
        f"{mode}{corners}",
        [(1, 2, 5, 11)],
        method("interpolate", (13, 4), mode, bool(corners)),
        lambda x, m=mode, c=corners: F.interpolate(x, (13, 4), mode=m, align_corners=c),
    )
for mode, corners, amount in [
    ("bicubic", False, {"size": (13, 4)}),
    ("bicubic", True, {"size": (3, 14)}),
    ("bicubic", False, {"scale_factor": 1.7}),
    ("bilinear", False, {"scale_factor": (0.6, 2.5)}),
    ("bilinear", True, {"scale_factor": 1.7}),
    ("nearest", None, {"scale_factor": 2}),
    ("nearest", None, {"scale_factor": (1.1, 2.05)}),
    ("nearest", None, {"scale_factor": (1.7, 0.3)}),
    ("nearest-exact", None, {"scale_factor": (3, 1.3)}),
]:
    options = {"mode": mode, "align_corners": corners, **amount}
    case(
        f"interpolate[{options}]",
        [(2, 2, 5, 11)],
        lambda x, options=options: x.interpolate(**options),
        lambda x, options=options: F.interpolate(x, **options),
    )
for n, (mode, padding) in enumerate(
    itertools.product(("bilinear", "bicubic", "nearest"), ("zeros", "border", "reflection"))
):
    case(
        f"grid_sample[{mode}, {padding}]",
        [[(2, 3, 5, 7), (2, 4, 6, 2)]],
        lambda x, grid, options=(mode, padding, n % 2 == 1): x.grid_sample(grid * 1.5, *options),
        lambda x, grid, options=(mode, padding, n % 2 == 1): F.grid_sample(x, grid * 1.5, *options),
    )
case(
    "grid_sample_volume",
    [[(2, 2, 1, 4, 3), (2, 2, 3, 2, 3)]],
    lambda x, grid: x.grid_sample(grid, padding_mode="reflection", align_corners=True),
    lambda x, grid: F.grid_sample(x, grid, padding_mode="reflection", align_corners=True),
)
case("pixel_shuffle", [(2, 18, 2, 3)], method("pixel_shuffle", 3), lambda x: F.pixel_shuffle(x, 3))
case("log1p", ODD, lambda x: (x - 1.4).log1p(), positive=True)
case("expm1", ODD, method("expm1"))
case("atan2", PAIRS, lambda a, b: a.atan2(b))
case("nan_to_num", ODD, lambda x: (x + (x * 3).round().detach().log()).nan_to_num(2.0, neginf=-5.0))


def turned(x, positions, frequencies):
    """Each pair of halves as a complex number, multiplied by one of length 1."""
    angles = positions[..., None] * frequencies
    z = torch.complex(*x.chunk(2, -1)) * torch.complex(angles.cos(), angles.sin())
    return torch.cat([z.real, z.imag], -1)


case(
    "rotary",
    [(2, 3, 5, 8)],
    method("rotary", 7, 100.0),
    lambda x: turned(x, torch.arange(7, 12), 100 ** -(torch.arange(4) / 4)),
)
case(
    "rotary_interleaved",
    [[(2, 2, 5, 6), (2, 1, 5, 1), (3,)]],
    lambda x, at, speeds: x.rotary(at[:, 0, :, 0], interleaved=True, frequencies=speeds),
    lambda x, at, speeds: turned(x[..., [0, 2, 4, 1, 3, 5]], at[..., 0], speeds)[
        ..., [0, 3, 1, 4, 2, 5]
    ],
)
for p in (2, 1, 0, 3, 0.5, -1, math.inf, -math.inf):
    case(f"norm[{p}]", [(5, 7)], lambda x, p=p: x.norm(p, dim=-1, keepdim=True) + x.norm(p))
case("norm_of_zeros", [(5, 7, 2), ()], lambda x: x.relu().norm(dim=-1) + x.relu().norm(1.5, -1))
case("matrix_norms", [(3, 2, 4)], lambda x: x.norm("nuc", (0, 2)) * x.norm("fro", (-1, 0)))
case("median", [(5, 38), (1,), ()], lambda x: tied(x).median())
case(
    "median_along",
    [(7, 2, 4)],
    lambda x: tied(x).median(-3, True),
    lambda x: tied(x).median(-3, True).values,
)
case("outer", [[(5,), (19,)]], lambda a, b: a.outer(b))
case("unbind", CUBE, lambda x: x.unbind(-2)[1] * x.unbind(1)[3])
case("narrow", CUBE, lambda x: x.narrow(-1, -4, 3) * x.narrow(2, 0, 3) + x.narrow(1, 4, 0).sum())
case(
    "index_select",
    CUBE,
    lambda x: x.index_select(-2, given([3, 0, 3])),
    lambda x: x.index_select(-2, torch.tensor([3, 0, 3])),
)
case(
    "index_add",
    [[(3, 4, 5), (3, 3, 5)]],
    lambda x, y: x.index_add(-2, given([3, 0, 3]), y, alpha=0.5),
    lambda x, y: x.index_add(-2, torch.tensor([3, 0, 3]), y, alpha=0.5),
)
for right in (False, True):
    case(
        f"searchsorted{right}",
        [[(3, 37), (3, 9)], [(5,), (2, 3)], [(0,), (3,)], [(1,), ()]],
        lambda a, b, r=right: a.round().sort()[0].searchsorted(b.round(), r) + b,
        lambda a, b, r=right: torch.searchsorted(a.round().sort()[0], b.round(), right=r) + b,
    )
for size in [(3, 4), 1, (None, 5), (2, 3), (9, 20)]:
    case(
        f"adaptive_avg_pool2d[{size}]",
        [(2, 3, 8, 15)],
        method("adaptive_avg_pool2d", size),
        lambda x, size=size: F.adaptive_avg_pool2d(x, size),
    )
    case(
        f"adaptive_max_pool2d[{size}]",
        [(2, 3, 8, 15)],
        lambda x, n=size: tied(x).adaptive_max_pool2d(n) * sum(x.adaptive_max_pool2d(n, True)),
        lambda x, n=size: (
            F.adaptive_max_pool2d(tied(x), n) * sum(F.adaptive_max_pool2d(x, n, True))
        ),
    )
for name, options in [
    ("mse_loss", {}),
    ("l1_loss", {"reduction": "sum"}),
    ("huber_loss", {"reduction": "none", "delta": 0.7}),
    ("kl_div", {"reduction": "batchmean", "log_target": True}),
]:
    case(
        name,
        [PAIRS[0], [(), ()]],
        lambda x, y, name=name, options=options: getattr(x, name)(y, **options),
        lambda x, y, name=name, options=options: getattr(F, name)(x, y, **options),
    )
case(
    "kl_div_with_zeros",
    [[(5, 19), (19,)]],
    lambda x, y: x.kl_div(y.detach().relu(), "sum") + x.kl_div(y.exp(), "sum"),
    lambda x, y: sum(F.kl_div(x, p, reduction="sum") for p in (y.detach().relu(), y.exp())),
)
for options in [{"ignore_index": 9}, {"label_smoothing": 0.2}]:
    case(
        f"class_weights{options}",
        [(5, 10)],
        lambda x, o=options: x.cross_entropy(given(LABELS), weight=Tensor.arange(10.0), **o),
        lambda x, o=options: F.cross_entropy(x, torch.tensor(LABELS), torch.arange(10.0), **o),
    )
case(
    "class_weights_of_probabilities",
    [[(2, 4, 3), (2, 4, 3)]],
    lambda x, y: x.cross_entropy(y.softmax(dim=1), label_smoothing=0.1, weight=Tensor.arange(4.0)),
    lambda x, y: F.cross_entropy(x, y.softmax(dim=1), torch.arange(4.0), label_smoothing=0.1),
)


def positive_definite(x):
    identity = (Tensor if isinstance(x, Tensor) else torch).eye(x.shape[-1])
    return x @ x.transpose(-2, -1) / 8 + identity


MATRICES = [(2, 5, 5), (37, 37), (2, 0, 0)]
case(
    "cholesky",
    MATRICES,
    lambda x: positive_definite(x).cholesky(),
    lambda x: torch.linalg.cholesky(positive_definite(x)),
)
case("inverse", MATRICES, lambda x: (positive_definite(x) + x / 8).flip(-1).inverse())
case(
    "solve",
    [[(2, 1, 5, 5), (4, 5, 2)], [(2, 37, 37), (37,)], [(2, 3, 3), (2, 3)], [(3, 3), (3, 0)]],
    lambda a, b: (positive_definite(a) + a / 8).flip(-2).solve(b),
    lambda a, b: torch.linalg.solve((positive_definite(a) + a / 8).flip(-2), b),
)
for targets, options in [
    ([[1, 1, 2, 3], [3, 2, -1, -1], [0, 0, 0, 0], [2, 2, 2, 0]], {"zero_infinity": True}),
    ([0, 0, 2, 3, 3, 2, 0, 3, 2], {"blank": 1, "reduction": "none"}),
]:
    lengths = [11, 7, 3, 4], [4, 2, 0, 3]
    case(
        f"ctc_loss{options}",
        [(11, 4, 5)],
        lambda x, given_=(targets, *lengths), o=options: x.ctc_loss(*map(given, given_), **o),
        lambda x, given_=(targets, *lengths), o=options: F.ctc_loss(
            x, *map(torch.tensor, given_), **o
        ),
    )
case("qr", [(2, 4, 4)], lambda x: x.qr()[0] + x.qr()[1], lambda x: sum(torch.linalg.qr(x)))
case("singular_values", [(4, 3)], lambda x: x.svd()[1], torch.linalg.svdvals)


def reference(name, shapes):
    """The inputs, the result's gradient, and PyTorch's result and input gradients."""
    _, _, theirs, positive = CASES[name]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays = [np.asarray(abs(array) + 0.5) if positive else array for array in arrays]
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = theirs(*inputs)
    weights = normal(*result.shape, seed=9)
    return (
        arrays,
        weights,
        result,
        torch.autograd.grad(result, inputs, torch.tensor(weights), materialize_grads=True),
    )


def check(name, arrays, weights, expected, gradients, place=lambda x: x, wrap=lambda f: f):
    def forward_and_backward(weights, *inputs):
        result = CASES[name][1](*inputs)
        return result, result.gradient(*inputs, gradient=weights)

    function = wrap(forward_and_backward)
    inputs = [place(Tensor(array, requires_grad=True)) for array in arrays]
    for _ in range(1 if function is forward_and_backward else 3):
        result, ours = function(place(Tensor(weights)), *inputs)
    result.realize(*ours)
    close(result, expected)
    for actual, wanted in zip(ours, gradients, strict=True):
        close(actual, wanted, 2e-5)


@pytest.mark.parametrize("noopt", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name, noopt):
    with Context(NOOPT=noopt):
        check(name, *reference(name, CASES[name][0]))


FIRST_OF_EACH_OP = list({name.partition("[")[0]: name for name in reversed(CASES)}.values())


@pytest.mark.parametrize("name", FIRST_OF_EACH_OP)
def test_sharded_and_jitted(name):
    def place(x):
        return x.shard_(devices(2), -1 if x.shape else None)

    wrap = (lambda f: f) if name.startswith("masks") else TinyJit  # whose size depends on the data
    check(name, *reference(name, CASES[name][0]), place, wrap)


# The cases from `interpolate` on are of the names that PyTorch has and tinygrad lacks.
PYTORCHS = list(CASES)[[name.startswith("interpolate") for name in CASES].index(True) :]


@pytest.mark.parametrize(
    "name",
    [x if x in FIRST_OF_EACH_OP else pytest.param(x, marks=pytest.mark.long) for x in PYTORCHS],
)
def test_three_uneven_shards(name):
    def place(x):
        uneven = [axis for axis, size in enumerate(x.shape) if size % 3]
        return x.shard_(devices(3), uneven[0] if uneven else None)

    check(name, *reference(name, CASES[name][0]), place)


def with_first_axis(size):
    """Each op with that size for its inputs' first axis, where PyTorch takes it."""
    for name in FIRST_OF_EACH_OP:
        first, *_ = shapes = CASES[name][0]
        resized = [
            (size, *s[1:]) if s[:1] == first[:1] and len(s) == len(first) else s for s in shapes
        ]
        with (
            contextlib.suppress(RuntimeError, ValueError, IndexError),
            warnings.catch_warnings(action="ignore"),
        ):
            yield pytest.param(name, reference(name, resized), id=f"{name}-{size}")


@pytest.mark.parametrize(("name", "expected"), [*with_first_axis(0), *with_first_axis(1)])
def test_empty_and_size_1_inputs(name, expected):
    for noopt in (0, 1):
        with Context(NOOPT=noopt):
            check(name, *expected)


@pytest.mark.parametrize(
    "name",
    [
        "sqrt",
        "sigmoid",
        "softmax",
        "log_softmax",
        "layernorm",
        "gelu",
        "softplus",
        "asinh",
        "mish",
        "cumprod0",
        "logcumsumexp0",
    ],
)
def test_second_derivatives_match_pytorch(name):
    _, ours, theirs, _ = next(value for key, value in CASES.items() if key.startswith(f"{name}["))
    array, weights = abs(normal(3, 7)) + 0.5, normal(3, 7, seed=1)
    twin, x = torch.tensor(array, requires_grad=True), Tensor(array, requires_grad=True)
    (first,) = torch.autograd.grad(
        (theirs(twin) * torch.tensor(weights)).sum(), twin, create_graph=True
    )
    (expected,) = torch.autograd.grad(first.square().sum(), twin)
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
    *(normal(4, 5) > 0, (..., normal(6) > 0), ([True, False, True, False], slice(None), [1, 3])),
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
    close(Tensor.linspace(-1, 2, 7), np.linspace(-1, 2, 7))


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint64", "bool"])
def test_sorting_is_stable_with_nan_last(make, dtype):
    array = (abs(normal(3, 50)) * 3).round().astype(dtype)
    if dtype.startswith("float"):
        array[:, ::3] *= -1
        array[:, 7:9] = [math.nan, -math.inf]
    for axis in (0, 1):
        assert make(array).argsort(axis).tolist() == array.argsort(axis, kind="stable").tolist()


def test_ops_whose_size_depends_on_data(make):
    array = (normal(6, 7) * 2).astype(np.int32)
    x = make(array)
    close(x.nonzero(), np.argwhere(array))
    close(x.nonzero(size=50, fill_value=-1)[-1], [-1, -1])
    for ours, theirs in zip(
        x.unique(True, True, True), np.unique(array, False, True, True), strict=True
    ):
        close(ours, theirs.reshape(ours.shape))
    for op in (Tensor.nonzero, Tensor.unique, lambda x: x[x > 0]):
        with pytest.raises(JitError):
            TinyJit(op)(x)
    TinyJit(lambda x: x.__setitem__(x > 0, 0))(x)
    close(x, np.minimum(array, 0))


def test_sampling():
    assert sorted(order := Tensor.randperm(50).tolist()) == list(range(50)) != order
    weights = Tensor([[0.0, 1.0, 3.0]]).expand(4000, 3)
    for draws in (
        weights.multinomial(),
        weights[0].multinomial(4000, True),
        weights.multinomial(2)[:, 0],
    ):
        close(np.bincount(draws.numpy().flatten()) / 4000, [0, 0.25, 0.75], 0.04)
    state = Tensor.get_rng_state()
    first = Tensor.rand(3).tolist()
    Tensor.set_rng_state(state)
    assert Tensor.rand(3).tolist() == first


@pytest.mark.parametrize("shape", [(1, 1), (2, 7, 4), (3, 6), (12, 12)])
def test_decompositions_rebuild_the_matrix(shape):
    array = normal(*shape)
    array[..., -1] = array[..., 0]  # a rank short
    q, r = (x.numpy() for x in Tensor(array).qr())
    u, values, v = (x.numpy() for x in Tensor(array).svd())
    rank = values.shape[-1]
    close(q @ np.triu(r), array)
    close(u[..., :rank] * values[..., None, :] @ v[..., :rank, :], array, 3e-5)
    close(values, np.linalg.svd(array)[1], 3e-5)
    for x in (q, u, v):
        close(x @ x.swapaxes(-1, -2), np.broadcast_to(np.eye(x.shape[-1]), x.shape), 3e-5)


def test_bitcast_isclose_and_fmod_match_numpy():
    array = normal(3, 4)
    for dtype in ("uint8", "int16", "int32", "uint64"):
        assert Tensor(array).bitcast(dtype).tolist() == array.view(dtype).tolist()
    a, b = (
        np.array([1, 1, math.nan, math.inf, 1]),
        np.array([1 + 1e-6, 1.1, math.nan, math.inf, math.inf]),
    )
    for equal_nan in (False, True):
        assert (
            Tensor(a).isclose(Tensor(b), equal_nan=equal_nan).tolist()
            == np.isclose(a, b, equal_nan=equal_nan).tolist()
        )
    assert Tensor(a[:1]).allclose(Tensor(b[:1])) and not Tensor(a).allclose(Tensor(b))
    assert Tensor([-7, 7, 6]).fmod(Tensor([2, -2, -3])).tolist() == [-1, 1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
def test_dlpack_both_ways(dtype):
    original = torch.tensor(normal(3, 4) * 3).to(dtype).T
    ours = Tensor.from_dlpack(original)
    assert (ours.dtype.name, ours.tolist()) == (
        str(dtype).removeprefix("torch."),
        original.tolist(),
    )
    # A PyTorch that has no GPU cannot take a GPU's memory, so it asks for a copy on the host.
    is_reachable = ours.__dlpack_device__() == (1, 0) or torch.cuda.is_available()
    offered = ours if is_reachable else ours.__dlpack__(dl_device=(1, 0))
    assert torch.equal(torch.from_dlpack(offered).cpu(), original)
    assert ours.data().nbytes == ours.nbytes()


def test_a_function_with_its_own_gradient(make):
    @function(grad_fxn=lambda g, h, call: (g * 7 + h, (Tensor(call.src[1]) * Tensor(g)).uop))
    def pair(x, y):
        return x * y, x + y

    x, y = make([1.0, 2.0], requires_grad=True), make([3.0, 4.0], requires_grad=True)
    product, total = TinyJit(function(pair))(x, y)
    assert (product.tolist(), total.tolist()) == ([3, 8], [4, 6])
    assert [g.tolist() for g in sum(pair(x, y)).sum().gradient(x, y)] == [[8, 8], [1, 2]]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-12), ("float16", 4e-3), ("bfloat16", 3e-2)]
)
@pytest.mark.parametrize(
    "op",
    [
        "gelu",
        "asinh",
        "mul",
        "softmax",
        "layernorm",
        "batched",
        "conv{'padding': 1}",
        "cumsum0",
        "causal",
    ],
)
def test_other_float_types_keep_their_dtype_and_their_accuracy(op, dtype, tolerance):
    shapes, ours, theirs, _ = next(
        value for key, value in CASES.items() if key.startswith(f"{op}[")
    )
    inputs = [
        Tensor(normal(*shape, seed=n), dtype=dtype, requires_grad=True)
        for n, shape in enumerate(shapes)
    ]
    exact = [torch.tensor(x.double().numpy(), requires_grad=True) for x in inputs]
    result, expected = ours(*inputs), theirs(*exact)
    weights = Tensor(normal(*result.shape, seed=9), dtype=dtype)
    result.backward(weights), expected.backward(torch.tensor(weights.double().numpy()))
    assert result.dtype.name == inputs[0].grad.dtype.name == dtype
    close(result, expected, tolerance), close(inputs[0].grad, exact[0].grad, tolerance)


def test_comparisons_and_tests_of_special_values():
    values = np.array([-math.inf, -1.0, 0.0, 2.0, math.inf, math.nan], np.float32)
    for name in ("isnan", "isinf", "isfinite", "logical_not"):
        assert getattr(Tensor(values), name)().tolist() == getattr(np, name)(values).tolist()
    for name in ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"):
        expected = getattr(values[:, None], name)(values)
        assert getattr(Tensor(values[:, None]), name)(Tensor(values)).tolist() == expected.tolist()
    a, b = np.array([5, -3, 0]), np.array([6, 1, -1])
    assert (~Tensor(a) & Tensor(b) | 8).tolist() == (~a & b | 8).tolist()


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("scaled_uniform", 1 / 3 / 60_000),
        ("glorot_uniform", 2 / 500),
        ("kaiming_uniform", 2 / 300),
        ("kaiming_normal", 2 / 300),
    ],
)
def test_initialisers_have_their_variance(name, variance):
    assert getattr(Tensor, name)(200, 300).numpy().var() == pytest.approx(variance, rel=0.03)
