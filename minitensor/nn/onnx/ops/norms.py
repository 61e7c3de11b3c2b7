"""Normalizations. Statistics are computed in at least float32, whatever `stash_type` asks for."""

from __future__ import annotations

from typing import Literal

from minitensor.nn.onnx.registry import MICROSOFT, operator
from minitensor.nn.onnx.values import along, axis_of, widened
from minitensor.tensor import Tensor


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return x * scale if bias is None else x * scale + bias


def _per_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return _affine(x, along(scale, 1, x.ndim), along(bias, 1, x.ndim))


@operator("BatchNormalization", frozen=(3, 4))
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: bool = False,
    outputs: list[bool],
) -> tuple[Tensor, ...]:
    """Before opset 14, only its further outputs show that it trains."""
    shape, x = x.shape, x.unsqueeze(1) if x.ndim < 2 else x  # a vector is of one channel
    if not training_mode and not any(outputs[1:]):
        y = x.batchnorm(scale, bias, mean, (widened(variance) + epsilon).rsqrt())
        return (y.reshape(shape).cast(x.dtype),)
    y, *found = widened(x)._standardize([0, *range(2, x.ndim)], epsilon)
    running = (
        (old * momentum + new.detach().flatten() * (1 - momentum)).cast(old.dtype)
        for old, new in zip((mean, variance), found, strict=True)
    )
    return _per_channel(y, scale, bias).reshape(shape).cast(x.dtype), *running


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y = widened(x).layernorm(list(range(2, x.ndim)), epsilon)
    return _per_channel(y, scale, bias).cast(x.dtype)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """The scale and the bias are per channel, or per group before opset 21."""
    groups = widened(x).unflatten(1, (num_groups, -1))
    y = groups.layernorm(list(range(2, groups.ndim)), epsilon)
    scale, bias = (v.reshape(num_groups, -1, *[1] * (x.ndim - 2)) for v in (scale, bias))
    return _affine(y, scale, bias).reshape(x.shape).cast(x.dtype)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, variance = widened(x)._standardize(list(range(axis_of(axis, x.ndim), x.ndim)), epsilon)
    return _affine(y, scale, bias).cast(x.dtype), mean.float(), (variance + epsilon).rsqrt().float()


@operator("RMSNormalization", since=23)
@operator("SimplifiedLayerNormalization")  # ONNX Runtime's, though in the standard's domain
@operator("SimplifiedLayerNormalization", domain=MICROSOFT)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide, axes = widened(x), list(range(axis_of(axis, x.ndim), x.ndim))
    inverse = (wide.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (wide * inverse * scale).cast(scale.dtype), inverse.float()


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    return *layer_norm(total, gamma, beta, epsilon=epsilon), total


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    y, inverse = rms_norm(total, gamma, epsilon=epsilon)
    return y, inverse.zeros_like(), inverse, total


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = widened(x).norm(p, axis, keepdim=True)
    return (x / norm.eq(0).where(1, norm)).cast(x.dtype)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = widened(x).square().pad([None, ((size - 1) // 2, size // 2), *[None] * (x.ndim - 2)])
    return (x * (squares.unfold(1, size, 1).mean(-1) * alpha + bias).pow(-beta)).cast(x.dtype)
