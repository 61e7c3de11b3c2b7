"""Pooling and unpooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

from minitensor.dtype import dtypes
from minitensor.errors import ShapeError
from minitensor.helpers import ceildiv
from minitensor.tensor.arguments import as_shape, per_axis, static_size
from minitensor.tensor.ops.conv import Sizes, require_fit, windows_over
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import first_position, positions, wide_float
from minitensor.uop import tensors
from minitensor.uop.node import Dim, Shape, UOp, as_index, upper, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Window


def _max_pool_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    """All of it goes to each window's first maximum, as in PyTorch."""
    windows, first = y.src[1:]
    inside = [axis for axis, size in enumerate(y.shape) if size != windows.shape[axis]]
    chosen = positions(windows, inside).eq(first.expand(windows.shape))
    return chosen.where(g.expand(windows.shape), 0.0), None


def _first_maxima(windows: UOp, rank: int) -> tuple[UOp, UOp]:
    """The maximum over the axes from `rank` on, and which elements equal it."""
    inside, plain = range(rank, len(windows.shape)), tensors.stop_gradient(windows)
    best = tensors.reduce(plain, Ops.MAX, inside)
    is_best = plain.eq(best.expand(plain.shape)) | plain.ne(plain)
    operands = [windows, first_position(is_best, inside)]
    pooled = tensors.with_gradient(best, operands, _max_pool_gradient)
    return pooled.reshape(pooled.shape[:rank]), is_best


def _tiles(x: UOp, sizes: Sequence[int]) -> UOp:
    """Windows that tile the last axes. Unlike a WINDOW's, their sizes can change in a template."""
    first, end = len(x.shape) - len(sizes), len(x.shape) + len(sizes)
    pairs = ((length // size, size) for length, size in zip(x.shape[first:], sizes, strict=True))
    cut = x.reshape((*x.shape[:first], *itertools.chain(*pairs)))
    return tensors.permute(cut, [*range(first), *range(first, end, 2), *range(first + 1, end, 2)])


def _windowed(x: UOp, windows: Sequence[Window]) -> UOp:
    """A window that is as large as the image changes its size with that, so it is a tile."""
    is_whole = all(w.size == x.shape[w.axis] and w.before == w.after == 0 for w in windows)
    return _tiles(x, [w.size for w in windows]) if is_whole else tensors.window(x, windows)


def _even_windows(shape: Shape, counts: dict[int, int]) -> list[int] | None:
    """The size of the windows along each of the last axes, if they tile them."""
    sizes = []
    for axis in range(min(counts, default=len(shape) - 1), len(shape)):
        size, count = shape[axis], counts.get(axis)
        if count is not None and (isinstance(size, UOp) or not count or size % count):
            return None
        sizes.append(1 if count is None else upper(size) // count)
    return sizes


def _window_ends(size: Dim, count: int) -> tuple[UOp, UOp]:
    """Window `i` covers each element that the `i`-th of `count` equal parts touches."""
    at, length = tensors.iota(count, dtypes.int64), as_index(size).cast(dtypes.int64)
    return at * length // max(count, 1), ((at + 1) * length + (count - 1)) // max(count, 1)


def _adaptive_windows(x: UOp, axis: int, count: int) -> tuple[UOp, UOp, UOp]:
    """The windows' elements on a new axis after `axis`, which of them exist, and their positions.

    A window that is shorter than the longest repeats its last element.
    """
    size = x.shape[axis]
    longest = ceildiv(upper(size), max(count, 1)) + 1
    if isinstance(size, int):
        lengths = (ceildiv((n + 1) * size, count) - n * size // count for n in range(count))
        longest = max(lengths, default=1)
    start, end = (n.reshape((count, 1)).expand((count, longest)) for n in _window_ends(size, count))
    at = start + tensors.iota_along(start.shape, 1, start.dtype)
    before, after = x.shape[:axis], x.shape[axis + 1 :]

    def spread(table: UOp, *sizes: int) -> UOp:
        line = table.reshape((*(1 for _ in before), *sizes, *(1 for _ in after)))
        return line.expand((*before, *sizes, *after))

    places = at.minimum(end - 1).cast(tensors.position_dtype(size))
    inside = spread(at < end, count, longest)
    windows = tensors.gather(x, spread(places, count * longest), axis).reshape(inside.shape)
    return windows, inside, spread(places, count, longest)


def _without_axis(x: UOp, axis: int) -> UOp:
    return x.reshape(x.shape[:axis] + x.shape[axis + 1 :])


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
        windows = _windowed(padded, [w._replace(before=0, after=0) for w in slid])
        pooled, is_best = _first_maxima(windows, self.ndim)
        if not return_indices:
            return self._result(pooled)
        # Counted down from the end, so that the zeros of the padding are never the first.
        total = volume(self.shape[slid[0].axis :])
        left = _windowed(total - positions(self.uop, [w.axis for w in slid]), slid)
        inside = range(self.ndim, len(windows.shape))
        places = total - tensors.reduce(is_best.where(left, 0), Ops.MAX, inside)
        return self._result(pooled), self._result(places.reshape(pooled.shape))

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
        windows = self._result(_windowed(self.uop.cast(wide_float(self.dtype)), slid))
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

    def _adaptive_sizes(self, name: str, output_size: Any) -> dict[int, int]:
        """By axis, from the last to the first. Those that None leaves as they are are left out."""
        given = tuple(output_size) if isinstance(output_size, tuple | list) else (output_size,) * 2
        first = self.ndim - len(given)
        if not 0 <= first < self.ndim or 0 in self.shape[first:]:
            raise ShapeError(f"{name}: cannot pool shape {self.shape} to {output_size}")
        pairs = reversed(list(enumerate(given, first)))
        return {axis: per_axis(name, n, 1, least=0)[0] for axis, n in pairs if n is not None}

    def adaptive_avg_pool2d(self, output_size: int | Sequence[int | None]) -> Self:
        """The means of evenly spread windows, so many along each of the last axes.

        >>> Tensor([[1.0, 2.0, 6.0]]).adaptive_avg_pool2d((1, 2)).tolist()
        [[1.5, 4.0]]
        """
        sizes = self._adaptive_sizes("adaptive_avg_pool2d", output_size)
        x, lengths = self.uop.cast(wide_float(self.dtype)), []
        if (even := _even_windows(x.shape, sizes)) is not None:
            totals = self._result(_tiles(x, even)).sum(list(range(-len(even), 0)))
            return (totals / math.prod(even)).cast(floating(self.dtype))
        for axis, count in reversed(sizes.items()):  # the last axis is the dearest to look up along
            windows, inside, _ = _adaptive_windows(x, axis, count)
            x = _without_axis(
                tensors.reduce(inside.where(windows, 0.0), Ops.ADD, [axis + 1]), axis + 1
            )
            start, end = _window_ends(self.shape[axis], count)
            lengths.append((end - start).reshape(tensors.replaced([1] * self.ndim, axis, count)))
        for length in lengths:
            x = x / length.cast(x.dtype).expand(x.shape)
        return self._result(x.cast(floating(self.dtype)))

    def adaptive_max_pool2d(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> Any:
        """The maxima of `adaptive_avg_pool2d`'s windows; on request also their flat positions."""
        sizes = self._adaptive_sizes("adaptive_max_pool2d", output_size)
        first = self.ndim - (len(output_size) if isinstance(output_size, tuple | list) else 2)
        if not return_indices and (even := _even_windows(self.shape, sizes)) is not None:
            return self._result(_first_maxima(_tiles(self.uop, even), self.ndim)[0])
        # The first maximum of each row, then the first of those rows: the first in row-major order.
        x, places = self.uop, positions(self.uop, range(first, self.ndim))
        for axis, count in sizes.items():
            windows, _, at = _adaptive_windows(tensors.stop_gradient(x), axis, count)
            best = tensors.reduce(windows, Ops.MAX, [axis + 1]).expand(windows.shape)
            hits = (windows.eq(best) | windows.ne(windows)).where(at, at.dtype.max)
            chosen = _without_axis(tensors.reduce(hits, Ops.MIN, [axis + 1]), axis + 1)
            x, places = tensors.gather(x, chosen, axis), tensors.gather(places, chosen, axis)
        return (self._result(x), self._result(places)) if return_indices else self._result(x)
