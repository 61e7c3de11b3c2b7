"""Convolution and transposed convolution. Each is one DOT node over sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from minitensor.dtype import DTypeLike
from minitensor.errors import ShapeError
from minitensor.tensor.arguments import at_most, per_axis
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, upper
from minitensor.uop.records import Labels, Window

Sizes = int | Sequence[int]


def windows_over(
    name: str, rank: int, sizes: Sequence[int], stride: Sizes, dilation: Sizes, padding: Sizes
) -> list[Window]:
    """Windows over the last axes. `padding` is per axis, or flat as in `Tensor.pad`."""
    count = len(sizes)
    if isinstance(padding, tuple | list) and len(padding) == 2 * count:
        flat = per_axis(f"{name}: padding", padding, 2 * count, least=-(1 << 62))
        pairs = list(zip(flat[::2], flat[1::2], strict=True))[::-1]
    else:
        pairs = [(n, n) for n in per_axis(f"{name}: padding", padding, count, least=-(1 << 62))]
    steps = per_axis(f"{name}: stride", stride, count)
    gaps = per_axis(f"{name}: dilation", dilation, count)
    return [Window(rank - count + n, sizes[n], steps[n], gaps[n], *pairs[n]) for n in range(count)]


def require_fit(name: str, shape: Shape, windows: Sequence[Window]) -> None:
    """Checks that there is at least one window along each of the last axes."""
    pairs = zip(reversed(windows), reversed(shape), strict=False)
    if len(windows) > len(shape) or any(
        w.size < 1 or not at_most(w.span, w.before + n + w.after) for w, n in pairs
    ):
        sizes = tuple(window.size for window in windows)
        raise ShapeError(f"{name}: a window of {sizes} does not fit shape {shape}")


class Convolution(OpsMixin):
    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Convolution of (batch, channels, ...) with (outputs, channels / groups, ...) weights.

        It takes any number of spatial axes.

        >>> Tensor.ones(1, 1, 3, 3).conv2d(Tensor.ones(1, 1, 2, 2), stride=2, padding=1).tolist()
        [[[[1.0, 2.0], [2.0, 4.0]]]]
        """
        weight, labels = self._convolution("conv2d", weight, bias, groups, transposed=False)
        (batch, _, *space), (outputs, inputs, *kernel) = self.shape, map(upper, weight.shape)
        slid = windows_over("conv2d", self.ndim + 1, kernel, stride, dilation, padding)
        require_fit("conv2d", self.shape, slid)

        def build(x: UOp, w: UOp) -> UOp:
            windows = tensors.window(x.reshape((batch, groups, inputs, *space)), slid)
            product = tensors.dot(
                windows, w.reshape((groups, outputs // groups, inputs, *kernel)), *labels
            )
            return product.reshape((batch, outputs, *product.shape[3:]))

        return self._contract("conv2d", weight, dtype, build, self._per_channel(bias))

    def conv_transpose2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
    ) -> Self:
        """The adjoint of `conv2d`, with (channels, outputs / groups, ...) weights."""
        name = "conv_transpose2d"
        weight, labels = self._convolution(name, weight, bias, groups, transposed=True)
        (batch, _, *space), (channels, outputs, *kernel) = self.shape, map(upper, weight.shape)
        extras = per_axis(f"{name}: output_padding", output_padding, len(space), least=0)
        slid = windows_over(name, self.ndim + 1, kernel, stride, dilation, padding)
        slid = [w._replace(after=w.after - extra) for w, extra in zip(slid, extras, strict=True)]
        sizes = [
            (n - 1) * w.stride + w.span - w.before - w.after
            for n, w in zip(space, slid, strict=True)
        ]
        if any(upper(size) < 1 for size in sizes):
            raise ShapeError(f"{name}: padding={padding} leaves nothing of input {self.shape}")

        def build(x: UOp, w: UOp) -> UOp:
            windows = tensors.dot(
                x.reshape((batch, groups, channels // groups, *space)),
                w.reshape((groups, channels // groups, outputs, *kernel)),
                *(labels.out, labels.b, labels.a),
            )
            folded = tensors.fold(windows, slid, (batch, groups, outputs, *sizes))
            return folded.reshape((batch, groups * outputs, *sizes))

        return self._contract(name, weight, None, build, self._per_channel(bias))

    def _convolution(
        self, name: str, weight: Self, bias: Self | None, groups: int, transposed: bool
    ) -> tuple[Self, Labels]:
        """Checks the operands. The labels are those of the windows, the weight and the result."""
        weight = self._as_tensor(name, weight)
        asked = f"{name}: input {self.shape}, weight {weight.shape}"
        if self.ndim != weight.ndim or self.ndim < 3:
            raise ShapeError(f"{asked}: both need the same number of axes, three or more")
        whole, each = map(upper, weight.shape[:2])
        channels, outputs = (whole, each * groups) if transposed else (each * groups, whole)
        if groups < 1 or self.shape[1] != channels or whole % groups:
            raise ShapeError(f"{asked}: the channels do not fit groups={groups}")
        if bias is not None and (shape := self._as_tensor(name, bias).shape) != (outputs,):
            raise ShapeError(f"{asked}: the bias has shape {shape}, not {(outputs,)}")
        image, group, channel, output = range(4)
        places, taps = range(4, 2 + self.ndim), range(2 + self.ndim, 2 * self.ndim)
        windows, result = (image, group, channel, *places, *taps), (image, group, output, *places)
        return weight, Labels(windows, (group, output, channel, *taps), result)

    def _per_channel(self, bias: Self | None) -> Self | None:
        if bias is None:
            return None
        return self._as_tensor("bias", bias).reshape(-1, *[1] * (self.ndim - 2))
