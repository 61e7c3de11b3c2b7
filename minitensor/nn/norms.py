"""Normalization layers: `BatchNorm`, `LayerNorm`, `GroupNorm`, `InstanceNorm` and `RMSNorm`."""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.mesh import DeviceLike
from minitensor.base.origins import warn_user
from minitensor.base.settings import TRAINING
from minitensor.dtype import DTypeLike, dtypes
from minitensor.errors import ShapeError
from minitensor.nn.layer import Layer, tensor_options
from minitensor.tensor import Tensor
from minitensor.tensor.arguments import as_shape, has_value
from minitensor.tensor.autocast import call_casting
from minitensor.tensor.ops.conv import Sizes
from minitensor.tensor.ops.reduce import wide_float
from minitensor.tensor.options import COUNT, FLAG, FRACTION, FROM_ZERO, POSITIVE_COUNT, require
from minitensor.tensor.spellings import same_as


def _scale_and_shift(
    layer: object,
    shape: Sizes,
    eps: float,
    affine: bool,
    device: DeviceLike,
    dtype: DTypeLike | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The weight and the bias. It checks the options that all these layers have."""
    as_shape(type(layer).__name__, [shape])
    require(layer, FROM_ZERO, eps=eps)
    require(layer, FLAG, affine=affine)
    options = tensor_options(layer, device, dtype)
    if not affine:
        return None, None
    weight = Tensor.ones(shape, requires_grad=True, **options)
    return weight, Tensor.zeros(shape, requires_grad=True, **options)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """`x * weight + bias`, where those leave out `trailing` axes at the end."""
    x = x if weight is None else x * weight.reshape(weight.shape + (1,) * trailing)
    return x if bias is None else x + bias.reshape(bias.shape + (1,) * trailing)


def _require_channels(layer: object, x: Tensor, channels: int) -> None:
    if x.ndim < 2 or x.shape[1] != channels:
        raise ShapeError(
            f"{type(layer).__name__}: needs {channels} channels on axis 1, got {x.shape}"
        )


class BatchNorm(Layer):
    """Normalises each channel (axis 1) over all other axes, and over all devices.

    In training mode it uses the batch's statistics and updates the running ones. With
    `momentum=None`, those are the plain average over all batches.
    """

    def __init__(
        self,
        sz: int,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float | None = 0.1,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        num_features: int = same_as("sz"),
    ) -> None:
        require(self, FLAG, track_running_stats=track_running_stats)
        if momentum is not None:
            require(self, FRACTION, momentum=momentum)
        self.sz, self.num_features, self.eps, self.momentum = sz, sz, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight, self.bias = _scale_and_shift(self, sz, eps, affine, device, dtype)
        self.num_batches_tracked = Tensor.zeros(
            (), device=device, dtype=dtypes.int64, requires_grad=False
        )
        if track_running_stats:
            options = tensor_options(self, device, dtype)
            self.running_mean = Tensor.zeros(sz, requires_grad=False, **options)
            self.running_var = Tensor.ones(sz, requires_grad=False, **options)

    def __call__(self, x: Tensor) -> Tensor:
        _require_channels(self, x, self.sz)
        training = bool(TRAINING)
        if vars(self).get("training", training) != training:
            warn_user("BatchNorm: a layer's own `training` is ignored; use `Tensor.train(mode)`")
        if self.track_running_stats and not training:
            scale = (self.running_var + self.eps).rsqrt()
            y = x.batchnorm(self.weight, self.bias, self.running_mean, scale)
            return y._in_eval_mode("BatchNorm")
        count = x.numel() // self.sz
        if has_value(count, 1):
            raise ShapeError(f"BatchNorm: shape {x.shape} has only one value per channel")
        y, mean, variance = call_casting(
            "batchnorm", Tensor._standardize, x, [0, *range(2, x.ndim)], self.eps
        )
        if self.track_running_stats and count > 0:
            unbiased = variance.flatten() * (count / (count - 1))
            self.num_batches_tracked += 1
            share = (
                self.num_batches_tracked.reciprocal() if self.momentum is None else self.momentum
            )
            self.running_mean.assign(self.running_mean.lerp(mean.flatten(), share))
            self.running_var.assign(self.running_var.lerp(unbiased, share))
        return _affine(y, self.weight, self.bias, x.ndim - 2)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm


class LayerNorm(Layer):
    """Normalises over the last axes, which have the shape `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        shape = (
            tuple(normalized_shape)
            if isinstance(normalized_shape, Sequence)
            else (normalized_shape,)
        )
        self.normalized_shape, self.eps = shape, eps
        require(self, FLAG, bias=bias)
        self.weight, shift = _scale_and_shift(self, shape, eps, elementwise_affine, device, dtype)
        self.bias = shift if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        count = len(self.normalized_shape)
        if x.shape[-count:] != self.normalized_shape:
            raise ShapeError(f"LayerNorm: shape {x.shape} does not end in {self.normalized_shape}")
        return _affine(x.layernorm(tuple(range(-count, 0)), self.eps), self.weight, self.bias)


class LayerNorm2d(LayerNorm):
    """`LayerNorm` over the channels of (batch, channels, height, width)."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GroupNorm(Layer):
    """Normalises each example's groups of channels, over those and all later axes."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        require(self, COUNT, num_channels=num_channels)
        require(self, POSITIVE_COUNT, num_groups=num_groups)
        if num_channels % num_groups:
            raise ShapeError(
                f"GroupNorm: {num_groups} groups do not divide {num_channels} channels"
            )
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _scale_and_shift(self, num_channels, eps, affine, device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        _require_channels(self, x, self.num_channels)
        groups = x.unflatten(1, (self.num_groups, self.num_channels // self.num_groups))
        y = groups.layernorm(tuple(range(2, groups.ndim)), self.eps).reshape(x.shape)
        return _affine(y, self.weight, self.bias, x.ndim - 2)


class InstanceNorm(GroupNorm):
    """Normalises each channel of each example."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(num_features, num_features, eps, affine, device=device, dtype=dtype)


class RMSNorm(Layer):
    """Divides the last axis by its root mean square."""

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.eps = eps
        self.weight = _scale_and_shift(self, dim, eps, elementwise_affine, device, dtype)[0]

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight is not None and x.shape[-1:] != self.weight.shape[-1:]:
            raise ShapeError(f"RMSNorm: shape {x.shape} does not end in {self.weight.shape}")
        return _affine(call_casting("layernorm", self._normalised, x), self.weight, None)

    def _normalised(self, x: Tensor) -> Tensor:
        wide = x.cast(wide_float(x.dtype))
        y = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return y.cast(x.dtype) if x.is_floating_point() else y
