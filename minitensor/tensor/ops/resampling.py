"""Resampling: `interpolate` reads an image at evenly spaced positions, and `grid_sample` at any.

Both look up the few elements around each position, and add them up with weights.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, Self

from minitensor.dtype import DType, dtypes, promote
from minitensor.errors import DTypeError, OptionError, ShapeError
from minitensor.tensor.arguments import as_shape, has_value, unpack_varargs
from minitensor.tensor.core import check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import wide_float
from minitensor.tensor.options import FLAG, POSITIVE, require, require_choice
from minitensor.uop import tensors
from minitensor.uop.node import Dim, Shape, UOp, as_dim, as_index, upper, volume
from minitensor.uop.opcodes import Ops

# How many neighbours along each axis a mode reads.
_TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}
_MOST_READERS = 16  # of one element, for which its gradient is written out as a sum
_CUBIC = -0.75  # the slope of Keys's kernel at a distance of 1, as in PyTorch and OpenCV


def scaled_size(size: Dim, factor: float) -> Dim:
    """`floor(size * factor)` in doubles, which for a symbolic size must be found in integers."""
    if isinstance(size, int):
        return math.floor(size * factor)
    # No other fraction is near enough to the factor for a size within the bounds to tell.
    near = Fraction(factor).limit_denominator(max(size.vmax, 1))
    scaled = size * near.numerator
    whole = scaled // near.denominator
    if near <= Fraction(factor):
        return as_dim(whole)
    # The true product is short of `whole`, and rounds up to it from within half a double's step.
    reach = near / (near - Fraction(factor)) / 2**54
    short = (scaled - 1).maximum(0) // near.denominator
    if not 0.5 < reach < 1:
        return as_dim(whole if reach >= 1 else short)
    power = next(1 << n for n in range(63) if whole <= 1 << n)
    return as_dim(whole if whole <= math.floor(reach * power) else short)


def _number(size: Dim, dtype: DType) -> UOp:
    return size.cast(dtype) if isinstance(size, UOp) else UOp.const(size, dtype)


def _weights(fraction: UOp, taps: int) -> list[UOp]:
    """Of the 2 or 4 neighbours of a position that is `fraction` past the middle-left one."""
    rest = 1.0 - fraction
    if taps == 2:
        return [rest, fraction]
    near = [(x * (_CUBIC + 2) - (_CUBIC + 3)) * x * x + 1.0 for x in (fraction, rest)]
    return [fraction * rest * rest * _CUBIC, *near, rest * fraction * fraction * _CUBIC]


class _Resize(NamedTuple):
    """What `interpolate` does to one axis."""

    axis: int
    old: Dim
    new: Dim
    factor: float | None  # if given, it spaces the positions, and not the ratio of the sizes

    def _line(self, mode: str, align_corners: bool) -> tuple[UOp, UOp, UOp]:
        """`a`, `b` and `c`, where new element `j` lies at `(a * j + b) / c` among the old."""
        one = UOp.const(1, dtypes.int64)
        old, new = _number(self.old, one.dtype), _number(self.new, one.dtype)
        if align_corners:
            return old - 1, one * 0, (new - 1).maximum(1)
        if self.factor is not None:
            old, new = one * self._step.numerator, one * self._step.denominator
        if mode == "nearest":
            return old, one * 0, new
        return old * 2, (old - new if _TAPS[mode] > 1 else old), new * 2

    @property
    def _step(self) -> Fraction:
        assert self.factor is not None
        return Fraction(1 / self.factor).limit_denominator(1 << 24)

    def _taps(self, at: UOp, mode: str, align_corners: bool, dtype: DType) -> tuple[list[UOp], UOp]:
        """For new elements: the old ones that each reads, and how far it is past the middle-left.

        Positions are fractions, so that they are rounded once.
        """
        taps, (slope, start, bottom) = _TAPS[mode], self._line(mode, align_corners)
        top = at * slope + start if mode == "bicubic" else (at * slope + start).maximum(0)
        if self.factor is not None and taps == 1:
            # A factor is inexact already, so borders are decided in float32, as in PyTorch.
            centre = at.cast(dtypes.float32) + (0.0 if mode == "nearest" else 0.5)
            top, bottom = (centre * (1 / self.factor)).cast(at.dtype), UOp.const(1, at.dtype)
        first, last = top // bottom - (taps - 1) // 2, _number(self.old - 1, top.dtype)
        narrow = tensors.position_dtype(self.old)
        places = [(first + n).maximum(0).minimum(last).cast(narrow) for n in range(taps)]
        return places, (top % bottom).cast(dtype) / bottom.cast(dtype)

    def _spread(self, line: UOp, shape: Shape) -> UOp:
        along = tensors.replaced([1] * len(shape), self.axis, shape[self.axis])
        return line.reshape(along).expand(shape)

    def of(self, x: UOp, mode: str, align_corners: bool) -> UOp:
        taps, shape = _TAPS[mode], tensors.replaced(x.shape, self.axis, self.new)
        if taps == 1 and (times := self._repeats()):
            before, after = x.shape[: self.axis + 1], x.shape[self.axis + 1 :]
            return x.reshape((*before, 1, *after)).expand((*before, times, *after)).reshape(shape)
        at, real = tensors.iota(self.new, dtypes.int64), wide_float(x.dtype)
        places, fraction = self._taps(at, mode, align_corners, real)
        values = [tensors.gather(x, self._spread(place, shape), self.axis) for place in places]
        if taps == 1:
            return values[0]
        if taps == 2:
            total = tensors.lerp(values[0], values[1], self._spread(fraction, shape))
        else:
            weights = (self._spread(weight, shape) for weight in _weights(fraction, taps))
            total = functools.reduce(operator.add, map(operator.mul, values, weights))
        if not 0 < (readers := self._most_readers(taps, align_corners)) <= _MOST_READERS:
            return total
        return tensors.with_gradient(
            total, [x], _ResizeGradient(self, mode, align_corners, readers)
        )

    def _most_readers(self, taps: int, align_corners: bool) -> int:
        """How many new elements read one old one; 0 if that is not known."""
        if not isinstance(self.old, int) or not isinstance(self.new, int) or self.old < 2:
            return 0
        if align_corners:
            return math.ceil(taps * Fraction(max(self.new - 1, 1), self.old - 1))
        step = Fraction(self.old, max(self.new, 1)) if self.factor is None else self._step
        return math.ceil(taps / step) if step and self.new else 0

    def gathered_gradient(self, g: UOp, mode: str, align_corners: bool, readers: int) -> UOp:
        """Each old element adds up its readers, which are neighbours. That needs no scatter."""
        taps, (slope, start, bottom) = _TAPS[mode], self._line(mode, align_corners)
        old, shape = (
            tensors.iota(self.old, dtypes.int64),
            tensors.replaced(g.shape, self.axis, self.old),
        )
        first = (((old - taps // 2) * bottom - start + slope - 1) // slope).maximum(0)
        last, terms = _number(self.new - 1, old.dtype), []
        for at in (first + n for n in range(readers)):
            places, fraction = self._taps(at, mode, align_corners, g.dtype)
            pairs = zip(places, _weights(fraction, taps), strict=True)
            own = (place.cast(old.dtype).eq(old).where(weight, 0.0) for place, weight in pairs)
            weight = self._spread(
                (at <= last).where(functools.reduce(operator.add, own), 0.0), shape
            )
            reader = self._spread(at.minimum(last).cast(tensors.position_dtype(self.new)), shape)
            terms.append(weight.eq(0.0).where(0.0, tensors.gather(g, reader, self.axis) * weight))
        total: UOp = functools.reduce(operator.add, terms)
        return total

    def _repeats(self) -> int:
        """How often the nearest modes repeat each element, or 0 if that is no whole number."""
        if self.factor is not None:
            return int(self.factor) if self.factor == int(self.factor) else 0
        if isinstance(self.old, int) and isinstance(self.new, int) and self.new % self.old == 0:
            return self.new // self.old
        return 0


@dataclass(frozen=True)
class _ResizeGradient:
    """A gradient rule. It is a record, so that equal calls are equal nodes."""

    resize: _Resize
    mode: str
    align_corners: bool
    readers: int

    def __call__(self, g: UOp, y: UOp) -> tuple[UOp]:
        return (self.resize.gathered_gradient(g, self.mode, self.align_corners, self.readers),)


def _padded(position: UOp, size: UOp, padding_mode: str, align_corners: bool) -> UOp:
    """A position outside the image, moved to the one inside that stands for it."""
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        edge, span = (0.0, size - 1.0) if align_corners else (-0.5, size)
        distance = (position - edge).abs()
        past = distance.alu(Ops.REM, span * 2.0)
        position = span.eq(0.0).where(0.0, (past < span).where(past, span * 2.0 - past) + edge)
    return (position > 0.0).where((position >= size - 1.0).where(size - 1.0, position), 0.0)


class _Taps(NamedTuple):
    """The elements that `grid_sample` reads, as (batch, taps, points)."""

    places: UOp
    exist: UOp
    weights: UOp

    @staticmethod
    def along(grid: UOp, length: Dim, taps: int, padding_mode: str, align_corners: bool) -> _Taps:
        """For one axis of the image. `grid` is (batch, 1, points), from -1 to 1."""
        size, shape = _number(length, grid.dtype), tensors.replaced(grid.shape, 1, taps)
        position = (grid + 1.0) * ((size - 1.0 if align_corners else size) * 0.5)
        position = position if align_corners else position - 0.5
        if taps < 4:
            position = _padded(position, size, padding_mode, align_corners)
        whole = position.alu(Ops.ROUND if taps == 1 else Ops.FLOOR)
        tap = tensors.iota_along(shape, 1, dtypes.int32)
        places = tensors.stop_gradient(whole).expand(shape) + (tap - (taps - 1) // 2)
        if taps == 4:
            places = _padded(places, size, padding_mode, align_corners)
        exist = (places >= 0.0) & (places < size)
        # The weight of the nearest is 1. It goes through `whole`, to give the grid a zero gradient.
        one = whole.eq(1.0).where(whole, 1.0)
        *others, weights = _weights(position - whole, taps) if taps > 1 else [one]
        weights = weights.expand(shape)
        for n, weight in enumerate(others):
            weights = tap.eq(n).where(weight.expand(shape), weights)
        return _Taps(exist.where(places, 0.0).cast(dtypes.int32), exist, weights)

    def crossed(self, inner: _Taps, length: Dim, dtype: DType) -> _Taps:
        """Each of these with each of those along the next axis, which has this length."""
        (batch, ours, points), theirs = self.places.shape, inner.places.shape[1]
        shape = (batch, ours, theirs, points)
        a = _Taps(*(x.reshape((batch, ours, 1, points)).expand(shape) for x in self))
        b = _Taps(*(x.reshape((batch, 1, theirs, points)).expand(shape) for x in inner))
        places = a.places.cast(dtype) * _number(length, dtype) + b.places.cast(dtype)
        pairs = places, a.exist & b.exist, a.weights * b.weights
        return _Taps(*(x.reshape((batch, ours * theirs, points)) for x in pairs))


class Resampling(OpsMixin):
    def interpolate(
        self,
        size: Sequence[Dim] | int | None = None,
        mode: str = "linear",
        align_corners: bool | None = False,
        scale_factor: float | Sequence[float] | None = None,
    ) -> Self:
        """Resizes the last axes to `size`, or by `scale_factor`.

        The modes are "linear", "bicubic", "nearest" and "nearest-exact". A single factor is for
        all axes after the batch and the channels. Integers stay integers, rounded to the nearest.

        >>> Tensor([[[0.0, 4.0]]]).interpolate(scale_factor=2).tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
        """
        require_choice("interpolate", list(_TAPS), mode=mode)
        blends = _TAPS[mode] > 1
        if align_corners and not blends:
            raise OptionError(f"interpolate: the mode {mode!r} takes no align_corners")
        is_long = dtypes.is_int(self.dtype) and self.dtype.itemsize >= 4
        wide = dtypes.float64 if is_long else wide_float(self.dtype)
        x = self.uop.cast(wide) if blends else self.uop
        # The last axis is the dearest to look up along, so it goes while the image is smallest.
        resizes = self._resizes(size, scale_factor, mode)
        grows = upper(resizes[-1].new) > upper(resizes[-1].old)
        for resize in reversed(resizes) if grows else resizes:
            x = resize.of(x, mode, bool(align_corners))
        if blends and not self.is_floating_point():  # halves go up, as for PyTorch's uint8
            whole = x.alu(Ops.FLOOR)
            x = (x - whole >= 0.5).where(whole + 1.0, whole)
            if mode == "bicubic":  # which overshoots
                x = x.maximum(float(self.dtype.min)).minimum(float(self.dtype.max))
        return self._result(x.cast(self.dtype))

    def _resizes(self, size: Any, scale_factor: Any, mode: str) -> list[_Resize]:
        if (size is None) == (scale_factor is None):
            raise DTypeError("interpolate: give either size or scale_factor")
        given = scale_factor if size is None else size
        count = max(self.ndim - 2, 1) if size is None else 2 if mode == "bicubic" else 1
        amounts = unpack_varargs([given]) if isinstance(given, tuple | list) else (given,) * count
        first = self.ndim - len(amounts)
        if not 0 <= first < self.ndim or 0 in self.shape[first:]:
            raise ShapeError(
                f"interpolate: cannot resize {len(amounts)} axes of shape {self.shape}"
            )
        old: Shape = self.shape[first:]
        if size is not None:
            new = as_shape("interpolate", [amounts])
            return [_Resize(first + n, old[n], new[n], None) for n in range(len(old))]
        for factor in amounts:
            require("interpolate", POSITIVE, scale_factor=factor)
        resizes = []
        for n, factor in enumerate(map(float, amounts)):
            length = scaled_size(old[n], factor)
            # As in PyTorch, some modes forget the factor if the size stays or doubles.
            multiples = (1, 2) if mode == "nearest" else (1,) if _TAPS[mode] == 2 else ()
            is_plain = factor % 1 and any(
                has_value(as_dim(length - k * old[n]), 0) for k in multiples
            )
            resizes.append(_Resize(first + n, old[n], length, None if is_plain else factor))
        return resizes

    def grid_sample(
        self,
        grid: Self,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool | None = None,
    ) -> Self:
        """Reads (batch, channels, height, width) at the (x, y) in a (batch, rows, columns, 2) grid.

        Positions run from -1 to 1. Volumes take (x, y, z). The modes are "bilinear", "bicubic" and
        "nearest"; what lies outside is "zeros", the "border" or a "reflection".

        >>> Tensor([[[[0.0, 8.0]]]]).grid_sample(Tensor([[[[0.25, 0.0]]]])).item()
        6.0
        """
        name, grid = "grid_sample", self._as_tensor("grid_sample", grid)
        require_choice(name, ("bilinear", "bicubic", "nearest"), mode=mode)
        require_choice(name, ("zeros", "border", "reflection"), padding_mode=padding_mode)
        require(name, FLAG, align_corners=align_corners)
        space = self.shape[2:]
        fits = space and grid.ndim == self.ndim and grid.shape[-1] == len(space)
        if not fits or grid.shape[0] != self.shape[0] or 0 in space:
            raise ShapeError(f"{name}: a grid of shape {grid.shape} does not fit {self.shape}")
        check_devices(name, self.uop, grid.uop)
        (batch, channels), points = self.shape[:2], volume(grid.shape[1:-1])
        dtype = self.dtype if self.is_floating_point() else dtypes.default_float
        wide = promote(wide_float(dtype), wide_float(grid.dtype))
        table = grid.uop.cast(wide).reshape((batch, points, len(space)))

        def along(axis: int) -> _Taps:
            line = tensors.narrow(table, 2, len(space) - 1 - axis, 1).reshape((batch, 1, points))
            return _Taps.along(line, space[axis], _TAPS[mode], padding_mode, bool(align_corners))

        taps = along(0)
        for axis in range(1, len(space)):
            taps = taps.crossed(along(axis), space[axis], tensors.position_dtype(volume(space)))
        return self._result(
            self._sampled(taps, wide).reshape((batch, channels, *grid.shape[1:-1])).cast(dtype),
            grid,
        )

    def _sampled(self, taps: _Taps, dtype: DType) -> UOp:
        """With the channels last, each tap reads one run of memory and its gradient adds to one."""
        (batch, count, points), channels = taps.places.shape, self.shape[1]
        shape, flat = (batch, count, points, channels), (batch, count * points, channels)
        exist, weights = (x.reshape((*shape[:3], 1)).expand(shape) for x in taps[1:])
        image = self.uop.cast(dtype).reshape((batch, channels, volume(self.shape[2:])))
        index = taps.places.reshape((*flat[:2], 1)).expand(flat)
        values = tensors.gather(tensors.permute(image, (0, 2, 1)).contiguous(), index, 1)
        total = tensors.reduce(exist.where(values.reshape(shape), 0.0) * weights, Ops.ADD, [1])
        return tensors.permute(total.reshape((batch, points, channels)), (0, 2, 1))

    def pixel_shuffle(self, upscale_factor: int) -> Self:
        """Spreads channels over squares: (..., c * r * r, h, w) becomes (..., c, h * r, w * r).

        >>> Tensor.arange(4).reshape(4, 1, 1).pixel_shuffle(2).tolist()
        [[[0, 1], [2, 3]]]
        """
        side = operator.index(upscale_factor)
        if self.ndim < 3 or side < 1 or as_dim(as_index(self.shape[-3]) % side**2) != 0:
            raise ShapeError(f"pixel_shuffle: shape {self.shape} has no groups of {side} x {side}")
        *batch, channels, height, width = self.shape
        x = self.reshape(*batch, channels // side**2, side, side, height, width)
        x = x.permute(*range(len(batch) + 1), -2, -4, -1, -3)
        return x.reshape(*batch, channels // side**2, height * side, width * side)
