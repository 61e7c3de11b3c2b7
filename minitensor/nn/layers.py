"""Layers: plain objects that hold weights and are called on a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

from minitensor.dtype import dtypes
from minitensor.errors import ShapeError
from minitensor.tensor import Tensor
from minitensor.tensor.data import per_axis

Sizes = int | Sequence[int]


def _uniform_weights(*shape: int, fan_in: int) -> Tensor:
    bound = max(fan_in, 1) ** -0.5
    return Tensor.uniform(*shape, low=-bound, high=bound, requires_grad=True)


class Linear:
    """`x @ weight.T + bias`.

    >>> Linear(3, 5)(Tensor.ones(2, 3)).shape
    (2, 5)
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = _uniform_weights(out_features, in_features, fan_in=in_features)
        self.bias = _uniform_weights(out_features, fan_in=in_features) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.transpose(), self.bias)


class Conv2d:
    """A convolution over as many axes as `kernel_size` has. `padding` may be "same".

    >>> Conv2d(1, 4, 3, padding="same")(Tensor.ones(1, 1, 8, 8)).shape
    (1, 4, 8, 8)
    """

    _axes = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        name = type(self).__name__
        axes = len(kernel_size) if isinstance(kernel_size, Sequence) else self._axes
        self.kernel_size = per_axis(f"{name}: kernel_size", kernel_size, axes)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"{name}: {groups} groups do not divide {in_channels} and {out_channels} channels"
            )
        if isinstance(padding, str):
            if padding.lower() != "same" or set(per_axis(f"{name}: stride", stride, axes)) != {1}:
                raise ShapeError(f"{name}: the only named padding is 'same', which needs stride 1")
            gaps = per_axis(f"{name}: dilation", dilation, axes)
            totals = [gap * (size - 1) for gap, size in zip(gaps, self.kernel_size, strict=True)]
            padding = tuple(
                n for total in reversed(totals) for n in (total // 2, total - total // 2)
            )
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = _uniform_weights(*shape, fan_in=math.prod(shape[1:]))
        self.bias = _uniform_weights(out_channels, fan_in=math.prod(shape[1:])) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding
        )


class Conv1d(Conv2d):
    """A convolution over one axis."""

    _axes = 1


class BatchNorm:
    """Normalises each channel (axis 1) over all other axes, and over all devices.

    In training mode it uses the batch's statistics and updates the running ones.
    """

    def __init__(
        self,
        sz: int,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float = 0.1,
    ) -> None:
        self.sz, self.eps, self.momentum = sz, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight = Tensor.ones(sz, requires_grad=True) if affine else None
        self.bias = Tensor.zeros(sz, requires_grad=True) if affine else None
        self.num_batches_tracked = Tensor.zeros((), dtype=dtypes.int64, requires_grad=False)
        if track_running_stats:
            self.running_mean = Tensor.zeros(sz, requires_grad=False)
            self.running_var = Tensor.ones(sz, requires_grad=False)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[1] != self.sz:
            raise ShapeError(f"BatchNorm: needs {self.sz} channels on axis 1, got shape {x.shape}")
        if self.track_running_stats and not Tensor.training:
            scale = (self.running_var + self.eps).rsqrt()
            return x.batchnorm(self.weight, self.bias, self.running_mean, scale)
        count = x.numel() // self.sz
        if count == 1:
            raise ShapeError(f"BatchNorm: shape {x.shape} has only one value per channel")
        y, mean, variance = x._standardize([0, *range(2, x.ndim)], self.eps)
        if self.track_running_stats:
            unbiased = variance.flatten() * (count / (count - 1))
            self.running_mean.assign(self.running_mean.lerp(mean.flatten(), self.momentum))
            self.running_var.assign(self.running_var.lerp(unbiased, self.momentum))
            self.num_batches_tracked += 1
        shape = (self.sz,) + (1,) * (x.ndim - 2)
        y = y if self.weight is None else y * self.weight.reshape(shape)
        return y if self.bias is None else y + self.bias.reshape(shape)


BatchNorm2d = BatchNorm3d = BatchNorm


class LayerNorm:
    """Normalises over the last axes, which have the shape `normalized_shape`."""

    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True
    ) -> None:
        shape = (
            tuple(normalized_shape)
            if isinstance(normalized_shape, Sequence)
            else (normalized_shape,)
        )
        self.normalized_shape, self.eps = shape, eps
        self.weight = Tensor.ones(shape, requires_grad=True) if elementwise_affine else None
        self.bias = Tensor.zeros(shape, requires_grad=True) if elementwise_affine else None

    def __call__(self, x: Tensor) -> Tensor:
        count = len(self.normalized_shape)
        if x.shape[-count:] != self.normalized_shape:
            raise ShapeError(f"LayerNorm: shape {x.shape} does not end in {self.normalized_shape}")
        y = x.layernorm(tuple(range(-count, 0)), self.eps)
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias


class Embedding:
    """A row of `weight` for each index.

    >>> Embedding(10, 4)(Tensor([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    def __init__(self, vocab_size: int, embed_size: int) -> None:
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size, requires_grad=True)

    def __call__(self, idx: Tensor) -> Tensor:
        width = self.weight.shape[1]
        rows = idx.flatten().unsqueeze(1).expand(idx.numel(), width)
        return self.weight.gather(0, rows).reshape(*idx.shape, width)
