"""Pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from minitensor.errors import ShapeError
from minitensor.tensor.arguments import as_shape, per_axis, static_size
from minitensor.tensor.ops.conv import Sizes, require_fit, windows_over
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import first_position, positions, wide_float
from minitensor.uop import tensors
from minitensor.uop.node import UOp, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Window


def _max_pool_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    """All of it goes to each window's first maximum, as in PyTorch."""
    windows, first = y.src[1:]
    inside = [axis for axis, size in enumerate(y.shape) if size != windows.shape[axis]]
    chosen = positions(windows, inside).eq(first.expand(windows.shape))
    return chosen.where(g.expand(windows.shape), 0.0), None


class Pooling(OpsMixin):
    def _windows(
        self, name: str, kernel_size: Sizes, stride: Sizes | None, dilation: Sizes, padding: Sizes
    ) -> list[Window]:
        count = max(len(kernel_size), 1) if isinstance(kernel_size, tuple | list) else 2
        sizes = per_axis(f"{name}: kernel_size", kernel_size, count)
        return windows_over(
            name, self.ndim, sizes, sizes if stride is None else stride, dilation, padding
        )

    def _pool_windows(
        self,
        name: str,
        kernel_size: Sizes,
        stride: Sizes | None,
        dilation: Sizes,
        padding: Sizes,
        ceil_mode: bool,
    ) -> tuple[list[Window], list[Window]]:
        """The windows as asked for, and with the room at the end that `ceil_mode` adds."""
        asked = self._windows(name, kernel_size, stride, dilation, padding)

        def rounded_up(window: Window) -> Window:
            inside = window.before + static_size(name, self.shape[window.axis])
            last = math.ceil((inside + window.after - window.span) / window.stride) * window.stride
            # A window must start before the padding at the end.
            return window if last >= inside else window._replace(after=last + window.span - inside)

        slid = (
            [rounded_up(window) for window in asked] if ceil_mode and asked[0].axis >= 0 else asked
        )
        require_fit(name, self.shape, slid)
        return asked, slid

    def max_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The maximum of each window over the last axes; on request also its flat position."""
        _, slid = self._pool_windows(
            "max_pool2d", kernel_size, stride, dilation, padding, ceil_mode
        )
        amounts = [None] * slid[0].axis + [(window.before, window.after) for window in slid]
        padded = self.pad(amounts, value=self.dtype.min).uop
        windows = tensors.window(padded, (w._replace(before=0, after=0) for w in slid))
        inside, plain = range(self.ndim, len(windows.shape)), tensors.stop_gradient(windows)
        best = tensors.reduce(plain, Ops.MAX, inside)
        is_best = plain.eq(best.expand(plain.shape)) | plain.ne(plain)
        first = first_position(is_best, inside)
        pooled = tensors.with_gradient(best, [windows, first], _max_pool_gradient)
        shape = pooled.shape[: self.ndim]
        if not return_indices:
            return self._result(pooled.reshape(shape))
        # Counted down from the end, so that the zeros of the padding are never the first.
        total = volume(self.shape[slid[0].axis :])
        left = tensors.window(total - positions(self.uop, [w.axis for w in slid]), slid)
        places = total - tensors.reduce(is_best.where(left, 0), Ops.MAX, inside)
        return self._result(pooled.reshape(shape)), self._result(places.reshape(shape))

    def max_unpool2d(
        self,
        indices: Self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Self:
        """Zeros, with each value at the position that `max_pool2d` returned for it."""
        name, indices = "max_unpool2d", self._as_tensor("max_unpool2d", indices)
        slid = self._windows(name, kernel_size, stride, dilation, padding)
        if indices.shape != self.shape or len(slid) > self.ndim:
            raise ShapeError(f"{name}: indices of shape {indices.shape} do not fit {self.shape}")
        sizes = [(self.shape[w.axis] - 1) * w.stride + w.span - w.before - w.after for w in slid]
        shape = as_shape(name, [sizes if output_size is None else output_size[-len(slid) :]])
        first = slid[0].axis
        flat = self.zeros(*self.shape[:first], volume(shape), dtype=self.dtype)
        flat = flat.scatter(-1, indices.flatten(first), self.flatten(first))
        return flat.reshape(*self.shape[:first], *shape)

    def avg_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        """The mean of each window over the last axes."""
        asked, slid = self._pool_windows(
            "avg_pool2d", kernel_size, stride, dilation, padding, ceil_mode
        )
        inside = list(range(-len(slid), 0))
        windows = self._result(tensors.window(self.uop.cast(wide_float(self.dtype)), slid))
        totals = windows.sum(inside)
        if all(w.before == w.after == 0 for w in slid) or (count_include_pad and asked == slid):
            return (totals / math.prod(w.size for w in slid)).cast(floating(self.dtype))
        # Count what each window covers of the tensor and, if wished, of the padding asked for.
        counted = [w if count_include_pad else w._replace(before=0, after=0) for w in asked]
        ones = tensors.full(
            tuple(c.before + self.shape[c.axis] + c.after for c in counted), 1, totals.dtype
        )
        rest = (
            w._replace(axis=n, before=w.before - c.before, after=w.after - c.after)
            for n, (w, c) in enumerate(zip(slid, counted, strict=True))
        )
        counts = type(self)(tensors.window(ones, rest)).sum(inside)
        return (totals / counts).cast(floating(self.dtype))
