"""Errors for the PyTorch names that we lack or spell otherwise, which say what to write instead.

Each such name is a descriptor that raises. A `__getattr__` would do too, but its mere presence
slows down every other attribute, and hides all misspellings from type checkers.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

Hints = Mapping[str, str]  # what to use, by PyTorch's names with spaces between them


def _refusal(owner: str, name: str, instead: str) -> AttributeError:
    # With a name, Python would add a guess of its own.
    return AttributeError(f"{owner} has no attribute {name!r}; use {instead}", name=None)


class _Missing:
    def __init__(self, name: str, instead: str) -> None:
        self._name, self.instead = name, instead

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise _refusal(owner.__name__, self._name, self.instead)


def by_name(hints: Hints) -> dict[str, str]:
    """In a hint, `$` stands for the name without a final underscore."""
    return {
        name: instead.replace("$", name.removesuffix("_"))
        for names, instead in hints.items()
        for name in names.split()
    }


def without_hints(owner: type, names: Any) -> list[str]:
    """For `dir`: the names that are more than a hint."""
    members = {name: x for base in reversed(owner.__mro__) for name, x in vars(base).items()}
    return [name for name in names if not isinstance(members.get(name), _Missing)]


class HintedType(type):
    """The type of a class that has hints."""

    def __dir__(cls) -> list[str]:
        return without_hints(cls, super().__dir__())


def hint_class(owner: type, hints: Hints) -> None:
    def listed(self: object) -> list[str]:
        return sorted({*without_hints(type(self), object.__dir__(self)), *vars(self)})

    owner.__dir__ = listed  # type: ignore[method-assign,assignment]
    for name, instead in by_name(hints).items():
        if not hasattr(owner, name):
            setattr(owner, name, _Missing(name, instead))


def hint_module(module: str, hints: Hints, methods_of: type | None = None) -> None:
    """With `methods_of`, it also proposes that class's methods, and gives its hints."""
    known = by_name(hints)

    def missing(name: str) -> NoReturn:
        if name in known:
            raise _refusal(module, name, known[name])
        if methods_of is not None and name[:1] != "_":
            member = inspect.getattr_static(methods_of, name, None)
            if isinstance(member, _Missing):
                raise _refusal(module, name, member.instead)
            if member is not None:
                raise _refusal(module, name, f"{methods_of.__name__}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    vars(sys.modules[module])["__getattr__"] = missing


PACKAGE: Hints = {
    "bool uint8 int8 int16 int32 int64 int long float16 bfloat16 float32 float64 half float double "
    "finfo": "dtypes.$",
    "iinfo": "dtypes.min(dtype) and dtypes.max(dtype)",
    "FloatTensor LongTensor IntTensor BoolTensor DoubleTensor": "Tensor(data, dtype=dtype)",
    "optim": "nn.optim",
    "save": "nn.state.safe_save",
    "load": "nn.state.safe_load or nn.state.torch_load",
    "compile": "TinyJit",
    "autograd": "y.gradient(x), or @function(grad_fxn=...)",
    "linalg special": "the methods of Tensor, such as a.solve(b)",
    "cuda": "Device.DEFAULT, or the name of a device",
    "distributed": "x.shard(devices, axis) and parallel",
    "distributions": "Tensor.randn or x.multinomial(count) to sample, and x.log_softmax(dim)",
}

TENSOR: Hints = {
    # Making and inspecting.
    "tensor as_tensor from_numpy asarray new_tensor new": "Tensor(data)",
    "new_zeros": "Tensor.zeros(*shape, dtype=x.dtype)",
    "new_ones": "Tensor.ones(*shape, dtype=x.dtype)",
    "new_empty": "Tensor.empty(*shape, dtype=x.dtype)",
    "new_full": "Tensor.full(shape, value, dtype=x.dtype)",
    "randint_like": "Tensor.randint(x.shape, low=low, high=high)",
    "bernoulli": "(x.rand_like() < x).cast(x.dtype)",
    "logspace": "10 ** Tensor.linspace(start, stop, steps)",
    "dim ndimension": "x.ndim",
    "nelement": "x.numel()",
    "itemsize": "x.element_size()",
    "is_cuda is_cpu get_device": "x.device",
    "is_contiguous stride storage data_ptr": "x.shape: the compiler chooses the layout",
    "values": "x itself: max, min and median return only values",
    "indices": "argmax or argmin: max, min and median return only values",
    # Devices, dtypes and gradients.
    "cpu": "x.numpy(), which reads from any device, or x.to(device)",
    "cuda": "x.to(device)",
    "pin_memory share_memory_ real conj to_dense to_sparse coalesce": "x itself",
    "is_complex is_sparse": "False: no tensor is",
    "type astype": "x.cast(dtype)",
    "type_as": "x.cast(y.dtype)",
    "byte": "x.cast(dtypes.uint8)",
    "char": "x.cast(dtypes.int8)",
    "retain_grad retains_grad": "x.requires_grad_() before x is used, or y.gradient(x)",
    "grad_fn is_leaf": "x.requires_grad",
    "register_hook": "@function(grad_fxn=...)",
    "detach_": "x = x.detach()",
    "eval": "Tensor.train(False)",
    "inference_mode set_grad_enabled": "Tensor.no_grad()",
    # Writing.
    "copy_": "x.assign(y)",
    "set_": "x.replace(y)",
    "zero_": "x.assign(0)",
    "fill_": "x.assign(value)",
    "fill_diagonal_": "x.assign(Tensor.eye(n).where(value, x))",
    "normal_": "x.assign(Tensor.normal(x.shape, mean=mean, std=std))",
    "uniform_": "x.assign(Tensor.uniform(x.shape, low=low, high=high))",
    "random_": "x.assign(Tensor.randint(x.shape, low=low, high=high))",
    "bernoulli_": "x.assign(x.rand_like() < p)",
    "exponential_": "x.assign(-(1 - x.rand_like()).log())",
    "add_": "x += y",
    "sub_": "x -= y",
    "mul_": "x *= y",
    "div_": "x /= y",
    "abs_ ceil_ clamp_ clip_ cos_ cumsum_ erf_ exp_ expm1_ floor_ index_add_ lerp_ log_ log1p_ "
    "masked_fill_ nan_to_num_ neg_ pow_ reciprocal_ relu_ round_ rsqrt_ scatter_ scatter_reduce_ "
    "sigmoid_ sign_ sin_ sqrt_ square_ squeeze_ tanh_ transpose_ tril_ triu_ trunc_ "
    "unsqueeze_ acos_ asin_ atan_ atan2_ cosh_ sinh_ tan_ log2_ log10_ exp2_ cumprod_ fmod_ eq_ "
    "ne_ logical_not_ bitwise_and_ bitwise_or_ bitwise_xor_ bitwise_not_ elu_ leaky_relu_ selu_ "
    "hardtanh_": "x = x.$(...)",
    "index_put index_put_ index_copy index_copy_ index_fill index_fill_ put put_": "x[index] = y",
    "masked_scatter masked_scatter_": "x[mask] = y",
    "scatter_add scatter_add_": "x.scatter_reduce(dim, index, y, 'sum')",
    "index_reduce index_reduce_": "x.scatter_reduce(dim, index, y, reduce)",
    # Moving.
    "t t_ H": "x.T",
    "mT mH adjoint": "x.transpose(-2, -1)",
    "swapaxes swapdims": "x.transpose(a, b)",
    "movedim moveaxis": "x.permute(*order)",
    "view_as reshape_as": "x.reshape(y.shape)",
    "resize resize_ resize_as_": "x.reshape(shape)",
    "expand_as": "x.expand(y.shape)",
    "broadcast_to": "x.expand(shape)",
    "ravel": "x.flatten()",
    "tile": "x.repeat(*counts)",
    "concat concatenate hstack vstack": "Tensor.cat(tensors, dim=dim)",
    "tensor_split split_with_sizes hsplit vsplit": "x.split(sizes, dim) or x.chunk(count, dim)",
    "fliplr flipud rot90": "x.flip(dim)",
    "select": "x[..., index] or x.narrow(dim, index, 1)",
    "take": "x.flatten()[index]",
    "take_along_dim": "x.gather(dim, index)",
    "embedding": "weight[index]",
    "nonzero_static": "x.nonzero(size)",
    "argwhere": "x.nonzero()",
    "embedding_bag": "weight[index].sum(dim)",
    "slice_scatter select_scatter": "x[index] = y, on x.clone()",
    "as_strided": "x.unfold(dim, size, step)",
    "diag_embed diagflat": "x.diag(), or x.unsqueeze(-1) * Tensor.eye(n)",
    "pixel_unshuffle": "x.rearrange('b c (h i) (w j) -> b (c i j) h w', i=r, j=r)",
    # Arithmetic.
    "absolute": "x.abs()",
    "negative": "x.neg()",
    "sgn": "x.sign()",
    "fix": "x.trunc()",
    "frac": "x - x.trunc()",
    "subtract": "x.sub(y)",
    "multiply": "x.mul(y)",
    "divide true_divide": "x.div(y)",
    "floor_divide": "x // y",
    "remainder remainder_": "x.mod(y)",
    "float_power": "x.double().pow(y)",
    "addcmul addcmul_": "x + value * a * b",
    "addcdiv addcdiv_": "x + value * a / b",
    "clamp_min clamp_min_": "x.clamp(min=value)",
    "clamp_max clamp_max_": "x.clamp(max=value)",
    "fmax": "x.maximum(y)",
    "fmin": "x.minimum(y)",
    "hypot": "x.stack(y).norm(dim=0)",
    "deg2rad": "x * (math.pi / 180)",
    "rad2deg": "x * (180 / math.pi)",
    "ldexp": "x * 2**y",
    "sinc": "(x == 0).where(1, (x * math.pi).sin() / (x * math.pi))",
    "heaviside": "(x == 0).where(y, x > 0)",
    "signbit": "Tensor(1.0).copysign(x) < 0",
    "erfc": "1 - x.erf()",
    "logit": "(x / (1 - x)).log()",
    "xlogy": "(x == 0).where(0, x * y.log())",
    **{f"arc{x}": f"x.a{x}()" for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": "y.atan2(x)",
    "lt lt_ less": "x < y",
    "le le_ less_equal": "x <= y",
    "gt gt_ greater": "x > y",
    "ge ge_ greater_equal": "x >= y",
    "not_equal": "x.ne(y)",
    "equal": "(x == y).all()",
    "isin": "(x.unsqueeze(-1) == y).any(-1)",
    "isposinf": "x.isinf(detect_negative=False)",
    "isneginf": "x.isinf(detect_positive=False)",
    "logical_and logical_and_": "x.bool() & y.bool()",
    "logical_or logical_or_": "x.bool() | y.bool()",
    "logical_xor": "x.bool() ^ y.bool()",
    "bitwise_left_shift": "x.lshift(y)",
    "bitwise_right_shift": "x.rshift(y)",
    # Reductions and sorting.
    "amax": "x.max(dim)",
    "amin": "x.min(dim)",
    "aminmax": "x.min(dim), x.max(dim)",
    "nansum": "x.isnan().where(0, x).sum(dim)",
    "nanmean": "x.isnan().where(0, x).sum(dim) / (x == x).sum(dim)",
    "count_nonzero": "(x != 0).sum(dim)",
    "diff": "x[..., 1:] - x[..., :-1]",
    "vector_norm matrix_norm": "x.norm(p, dim)",
    "dist pairwise_distance": "(x - y).norm(p, dim)",
    "cdist": "(x.unsqueeze(-2) - y.unsqueeze(-3)).norm(p, -1)",
    "pdist": "(x.unsqueeze(1) - x).norm(p, -1)",
    "renorm renorm_": "x * (limit / x.norm(p, dim, keepdim=True)).clamp(max=1)",
    "cov": "c @ c.T / (c.shape[1] - 1), for c = x - x.mean(1, keepdim=True)",
    "corrcoef": "c @ c.T, for c = (x - x.mean(1, keepdim=True)).normalize()",
    "cosine_similarity": "(x.normalize(dim=dim) * y.normalize(dim=dim)).sum(dim)",
    "kthvalue quantile nanquantile nanmedian msort": "x.sort(dim) or x.median(dim)",
    "mode histc histogram": "x.bincount()",
    "bucketize": "boundaries.searchsorted(x)",
    "unique_consecutive": "x.unique()",
    # Linear algebra.
    "mm bmm mv": "x @ y, or x.matmul(y)",
    "addmm baddbmm addmv": "x + a @ b",
    "inner vdot tensordot kron": "Tensor.einsum(formula, x, y)",
    "ger": "x.outer(y)",
    "cross": "(x * y.roll(-1, dim) - x.roll(-1, dim) * y).roll(-1, dim)",
    "matrix_power": "x @ x, as often as needed",
    "trace": "x.diagonal().sum()",
    "inv cholesky_inverse": "x.inverse()",
    "pinverse pinv lstsq svdvals eig eigh": "x.svd()",
    "lu lu_solve cholesky_solve triangular_solve solve_triangular": "a.solve(b)",
    "det logdet slogdet": "x.qr()[1].diagonal(0, -2, -1).abs().log().sum(-1) for log |det|",
    # Layers and losses.
    "conv1d conv3d": "x.conv2d(...), which takes any number of axes",
    "conv_transpose1d conv_transpose3d": "x.conv_transpose2d(...), which takes any number of axes",
    "max_pool1d max_pool3d": "x.max_pool2d(sizes), with a size for each axis",
    "avg_pool1d avg_pool3d": "x.avg_pool2d(sizes), with a size for each axis",
    "adaptive_avg_pool1d adaptive_avg_pool3d": "x.adaptive_avg_pool2d(sizes), one for each axis",
    "adaptive_max_pool1d adaptive_max_pool3d": "x.adaptive_max_pool2d(sizes), one for each axis",
    "upsample upsample_bilinear upsample_nearest": "x.interpolate(...)",
    "layer_norm": "x.layernorm()",
    "batch_norm": "x.batchnorm(...) or nn.BatchNorm",
    "group_norm": "nn.GroupNorm",
    "instance_norm": "nn.InstanceNorm",
    "rms_norm": "nn.RMSNorm",
    "dropout1d dropout2d dropout3d": "x * Tensor.ones(*x.shape[:2], 1, 1).dropout(p)",
    "log_sigmoid": "x.logsigmoid()",
    "threshold": "(x > threshold).where(x, value)",
    "hardshrink": "(x.abs() > limit).where(x, 0)",
    "softshrink": "x - x.clamp(-limit, limit)",
    "tanhshrink": "x - x.tanh()",
    "gumbel_softmax": "((x - (-x.rand_like().log()).log()) / tau).softmax(dim)",
    "multi_head_attention_forward": "nn.MultiheadAttention",
    "margin_ranking_loss": "(margin - y * (a - b)).relu().mean()",
    "triplet_margin_loss": "((x - p).norm(2, -1) - (x - n).norm(2, -1) + margin).relu().mean()",
    "gaussian_nll_loss": "(var.log() + (x - y).square() / var).mean() / 2",
    "poisson_nll_loss": "(x.exp() - y * x).mean()",
    "prelu": "x.leaky_relu(slope)",
    "glu": "a * b.sigmoid(), for a, b = x.chunk(2, dim)",
    "binary_cross_entropy": "x.binary_crossentropy(y)",
    "binary_cross_entropy_with_logits": "x.binary_crossentropy_logits(y)",
    "smooth_l1_loss": "x.huber_loss(y, delta=beta) / beta",
}
