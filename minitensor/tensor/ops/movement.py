"""Views and other ops that rearrange elements, such as `reshape`, `permute`, `pad` and `cat`.

Most cost nothing: they only change how a kernel indexes.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from minitensor.dtype import Scalar, dtypes, promote
from minitensor.errors import AxisError, DTypeError, ShapeError
from minitensor.helpers import ceildiv
from minitensor.tensor.arguments import (
    as_axes,
    as_axis,
    as_shape,
    as_size,
    at_most,
    require_within,
    static_size,
    unpack_varargs,
)
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.scalars import converted
from minitensor.tensor.spellings import same_as
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, as_dim, as_index, upper, volume
from minitensor.uop.records import Window

_PLAIN_SIZES = (int, np.integer, type(None))  # comparing these gives a bool


class Movement(OpsMixin):
    def reshape(self, shape: Any = (), *args: Any) -> Self:
        """The same elements in another shape. One size may be -1, and None keeps an axis's size.

        >>> Tensor.arange(6).reshape(2, -1).tolist()
        [[0, 1, 2], [3, 4, 5]]
        """
        sizes = self._sizes("reshape", unpack_varargs([shape, *args]), keep=(None,))
        if sizes.count(-1) > 1:
            raise ShapeError(f"reshape: only one size of {sizes} can be -1")
        as_shape("reshape", [[size for size in sizes if size != -1]])
        return self._result(self.uop.reshape(sizes))

    view = reshape

    def _sizes(
        self, name: str, sizes: Sequence[Any], keep: tuple[Any, ...], new: int = 0
    ) -> tuple[Dim, ...]:
        """Sizes, in which those in `keep` stand for this tensor's, after `new` leading axes."""
        own = dict(enumerate(self.shape, new))
        return tuple(
            own[axis]
            if isinstance(size, _PLAIN_SIZES) and size in keep and axis in own
            else as_size(name, size)
            for axis, size in enumerate(sizes)
        )

    def expand(self, shape: Any = (), *args: Any) -> Self:
        """Repeats axes of size 1, and new leading ones, without a copy. -1 keeps a size."""
        given = unpack_varargs([shape, *args])
        new = len(given) - self.ndim
        sizes = as_shape("expand", [self._sizes("expand", given, (None, -1), new)])
        if new < 0 or any(
            old not in (1, n) for old, n in zip(self.shape, sizes[new:], strict=True)
        ):
            raise ShapeError(f"expand: cannot make {self.shape} into {sizes}")
        return self._result(tensors.broadcast(self.uop, sizes))

    def permute(self, order: Any = (), *args: Any, dims: Any = same_as("order")) -> Self:
        """The axes in the given order."""
        axes = as_axes("permute", unpack_varargs([order, *args]), self.shape)
        if len(axes) != self.ndim:
            raise ShapeError(
                f"permute: {unpack_varargs([order, *args])} is no order of the axes of {self.shape}"
            )
        return self._result(tensors.permute(self.uop, axes))

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        """Swaps two axes."""
        x = self.uop
        a, b = as_axis("transpose", dim0, x.shape), as_axis("transpose", dim1, x.shape)
        order = list(range(len(x.shape)))
        if a != b:
            order[a], order[b] = b, a
        return self._result(tensors.permute(x, order))

    @property
    def T(self) -> Self:
        """The first two axes swapped."""
        return self.transpose() if self.ndim > 1 else self.clone()

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merges the axes from `start_dim` to `end_dim`, both included."""
        first, last = (as_axis("flatten", dim, self.shape) for dim in (start_dim, end_dim))
        if first > last:
            raise ShapeError(f"flatten: axis {start_dim} comes after axis {end_dim}")
        merged = volume(self.shape[first : last + 1])
        return self.reshape((*self.shape[:first], merged, *self.shape[last + 1 :]))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """Splits one axis into several. One size may be -1."""
        axis = as_axis("unflatten", dim, self.shape)
        parts = [as_size("unflatten", size) for size in sizes]
        known = volume([size for size in parts if size != -1])
        if parts.count(-1) == 1 and known != 0:  # from this axis alone, as others may be empty
            parts[parts.index(-1)] = as_dim(self.shape[axis] // known)
        return self.reshape((*self.shape[:axis], *parts, *self.shape[axis + 1 :]))

    def squeeze(self, dim: int | None = None) -> Self:
        """Drops the axes of size 1, or axis `dim` if it has size 1."""
        axes = as_axes("squeeze", dim, self.shape)
        return self.reshape([n for axis, n in enumerate(self.shape) if axis not in axes or n != 1])

    def unsqueeze(self, dim: int) -> Self:
        """Inserts an axis of size 1."""
        axis = as_axis("unsqueeze", dim, self.shape, extra=1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def flip(
        self, axis: Any = None, *args: Any, dim: Any = same_as("axis"), dims: Any = same_as("axis")
    ) -> Self:
        """Reverses the order along the axes."""
        if axis is None:
            raise DTypeError("flip: needs one or more axes")
        return self._result(
            tensors.flip(self.uop, as_axes("flip", unpack_varargs([axis, *args]), self.shape))
        )

    def _narrow(self, axis: int, start: Dim, size: Dim) -> Self:
        return self._result(tensors.narrow(self.uop, axis, start, size))

    def narrow(self, dim: int, start: Dim | Self, length: Dim) -> Self:
        """`length` elements along an axis, from `start`, which if negative counts from the end.

        A `start` that is a tensor is not read, so it may change inside a loop or a jitted function.
        """
        axis = self._existing_axis("narrow", dim)
        if isinstance(start, Core):
            return self._narrow_at(axis, start.uop, as_size("narrow", length))
        first, count = as_size("narrow", start), as_size("narrow", length)
        first = self.shape[axis] + first if isinstance(first, int) and first < 0 else first
        require_within("narrow", first, first + count, self.shape[axis])
        return self._narrow(axis, first, count)

    def _narrow_at(self, axis: int, start: UOp, count: Dim) -> Self:
        if start.shape or not dtypes.is_int(start.dtype):
            raise DTypeError(
                f"narrow: start must be an integer with no axes, not {start.dtype} of shape "
                f"{start.shape}"
            )
        require_within("narrow", 0, count, self.shape[axis])
        start = start.cast(dtypes.int64)
        first = (start < 0).where(start + as_index(self.shape[axis]).cast(start.dtype), start)
        places = self._result(tensors.iota(count, first.dtype) + first)
        return self._result(tensors.gather(self.uop, self._positions("narrow", axis, places), axis))

    def _existing_axis(self, name: str, dim: int) -> int:
        if not self.shape:
            raise AxisError(f"{name}: a scalar has no axis {dim}")
        return as_axis(name, dim, self.shape)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """The slices along an axis, each without that axis."""
        axis = self._existing_axis("unbind", dim)
        size, rest = self.shape[axis], self.shape[:axis] + self.shape[axis + 1 :]
        # Comparing, unlike reading its value, lets a jitted function take a symbolic size.
        places = itertools.takewhile(lambda at: at < size, itertools.count())
        return tuple(
            self._result(tensors.narrow(self.uop, axis, n, 1).reshape(rest)) for n in places
        )

    def shrink(self, arg: Sequence[tuple[Dim, Dim] | None]) -> Self:
        """The box from `start` to `end` along each axis. None keeps an axis whole."""
        if len(arg) != self.ndim or any(bounds is not None and len(bounds) != 2 for bounds in arg):
            raise ShapeError(f"shrink: {arg} is no (start, end) for each axis of {self.shape}")
        starts, sizes = [], []
        for bounds, size in zip(arg, self.shape, strict=True):
            start, end = (0, size) if bounds is None else (as_size("shrink", n) for n in bounds)
            require_within("shrink", start, end, size)
            starts.append(start)
            sizes.append(end - start)
        return self._result(tensors.shrink(self.uop, starts, sizes))

    def pad(self, padding: Sequence[Any], mode: str = "constant", value: Scalar = 0.0) -> Self:
        """Pads with `value`, or by `"reflect"`, `"replicate"` or `"circular"`.

        `padding` is a (before, after) pair or None per axis, or flat as in PyTorch: before and
        after for the last axis, then for the one before it. A negative amount cuts off.

        >>> Tensor([1, 2, 3]).pad((2, -1), value=9).tolist()
        [9, 9, 1, 2]
        """
        pairs = self._pad_pairs(padding)
        if mode != "constant":
            return functools.reduce(
                lambda x, axis: x._pad_from_self(axis, *pairs[axis], mode), range(self.ndim), self
            )
        shape = [
            as_dim(before + n + after) for n, (before, after) in zip(self.shape, pairs, strict=True)
        ]
        if any(as_index(size).vmin < 0 for size in shape):
            raise ShapeError(f"pad: {tuple(padding)} cuts off more than shape {self.shape} has")

        def padded(x: UOp) -> UOp:
            return tensors.reframe(x, [-before for before, _ in pairs], shape)

        if value == 0 or (tuple(shape) == self.shape and not any(before for before, _ in pairs)):
            return self._result(padded(self.uop))
        whole = (
            value
            if self.is_floating_point() or not float(value).is_integer()
            else converted("pad", value, self.dtype)
        )
        inside = padded(tensors.full(self.shape, True, dtypes.bool))
        return self._result(inside.where(padded(self.uop), whole))

    def pad_to(self, shape: Any, *args: Any, value: Scalar = 0) -> Self:
        """Pads at the end of each axis, up to a shape. None keeps an axis's size."""
        sizes = self._sizes("pad_to", unpack_varargs([shape, *args]), keep=(None,))
        if len(sizes) != self.ndim or any(
            not at_most(b, a) for a, b in zip(sizes, self.shape, strict=True)
        ):
            raise ShapeError(f"pad_to: cannot pad {self.shape} to {sizes}")
        return self.pad([(0, a - b) for a, b in zip(sizes, self.shape, strict=True)], value=value)

    def shrink_to(self, shape: Any, *args: Any) -> Self:
        """The start of each axis, up to a shape. None keeps an axis's size."""
        return self.shrink(
            [None if size is None else (0, size) for size in unpack_varargs([shape, *args])]
        )

    def _pad_pairs(self, padding: Sequence[Any]) -> list[tuple[Any, Any]]:
        if any(pair is None or isinstance(pair, tuple | list) for pair in padding):
            pairs = [(0, 0) if pair is None else tuple(pair) for pair in padding]
        else:
            pairs = [tuple(padding[at : at + 2]) for at in range(0, len(padding), 2)][::-1]
            pairs = [(0, 0)] * (self.ndim - len(pairs)) + pairs
        if len(pairs) != self.ndim or any(len(pair) != 2 for pair in pairs):
            raise ShapeError(f"pad: {tuple(padding)} does not fit shape {self.shape}")
        return [(as_size("pad", before), as_size("pad", after)) for before, after in pairs]

    def _pad_from_self(self, axis: int, before: int, after: int, mode: str) -> Self:
        size = static_size("pad", self.shape[axis]) if before or after else 0
        most = {
            "reflect": size - 1,
            "circular": size,
            "replicate": max(before, after) if size else 0,
        }
        if mode not in most:
            raise ShapeError(f"pad: the modes are constant, {', '.join(most)}, not {mode!r}")
        if min(before, after) < 0:
            cut = tensors.replaced([None] * self.ndim, axis, (min(before, 0), min(after, 0)))
            amounts = (axis, max(before, 0), max(after, 0), mode)
            if mode == "circular":  # as in PyTorch, what is cut off does not come round
                return self.pad(cut)._pad_from_self(*amounts)
            return self._pad_from_self(*amounts).pad(cut)
        if (before or after) and max(before, after) > most[mode]:
            raise ShapeError(f"pad: cannot pad size {size} by {(before, after)} in mode {mode!r}")

        def edge(amount: int, at_end: bool) -> Any:
            if mode == "circular":
                return self._narrow(axis, 0 if at_end else size - amount, amount)
            if mode == "reflect":
                return self._narrow(axis, size - 1 - amount if at_end else 1, amount).flip(axis)
            last = self._narrow(axis, size - 1 if at_end else 0, 1)
            return last.expand(tensors.replaced(self.shape, axis, amount))

        parts = [
            *([edge(before, False)] if before else []),
            self,
            *([edge(after, True)] if after else []),
        ]
        return parts[0].cat(*parts[1:], dim=axis)

    def cat(self, *args: Self, dim: int = 0) -> Self:
        """This tensor and the others, joined along an axis that they have."""
        args, dim = _without_axis("cat", self, args, dim)
        parts: list[Self] = _all_tensors(self, args)
        first = parts[0]
        axis = as_axis("cat", dim, first.shape)
        rest = {tensors.replaced(part.shape, axis, part.ndim) for part in parts}
        if len(rest) > 1 or not first.shape:
            shapes = ", ".join(str(part.shape) for part in parts)
            raise ShapeError(f"cat: the shapes {shapes} do not join along axis {dim}")
        return first._result(_joined("cat", [part.uop for part in parts], axis), *parts)

    def stack(self, *args: Self, dim: int = 0) -> Self:
        """This tensor and the others, joined along a new axis."""
        args, dim = _without_axis("stack", self, args, dim)
        parts: list[Self] = _all_tensors(self, args)
        if len({part.shape for part in parts}) > 1:
            raise ShapeError(f"stack: the shapes {', '.join(str(p.shape) for p in parts)} differ")
        shape = parts[0].shape
        axis = as_axis("stack", dim, shape, extra=1)
        nodes = [part.uop.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts]
        return parts[0]._result(_joined("stack", nodes, axis), *parts)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Pieces of the given sizes, or of one size, of which the last may be shorter."""
        axis = as_axis("split", dim, self.shape)
        total = static_size("split", self.shape[axis]) if self.shape else -1
        sizes = sizes if isinstance(sizes, Sequence) else operator.index(sizes)
        if isinstance(sizes, int) and sizes > 0:
            sizes = [min(sizes, total - start) for start in range(0, max(total, 1), sizes)]
        if isinstance(sizes, int) or sum(sizes) != total or min(sizes, default=0) < 0:
            raise ShapeError(f"split: cannot cut axis {dim} of {self.shape} into {sizes}")
        starts = itertools.accumulate(sizes, initial=0)
        return tuple(self._narrow(axis, start, n) for start, n in zip(starts, sizes, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> list[Self]:
        """At most `chunks` pieces of equal size, of which the last may be shorter."""
        if chunks < 1:
            raise ShapeError(f"chunk: needs at least one chunk, got {chunks}")
        return list(self.split(max(1, ceildiv(self.size(dim), chunks)), dim))

    def repeat(self, repeats: Any, *args: Any) -> Self:
        """The whole tensor, tiled so many times along each axis."""
        counts = as_shape("repeat", [repeats, *args])
        if len(counts) < self.ndim:
            raise ShapeError(f"repeat: {len(counts)} counts for shape {self.shape}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        spread = self.reshape([n for _, size in pairs for n in (1, size)])
        return spread.expand([n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Self:
        """Each element along an axis, `repeats` times in a row."""
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        axis = as_axis("repeat_interleave", dim, self.shape)
        spread = self.unsqueeze(axis + 1)
        shape = as_shape("repeat_interleave", tensors.replaced(spread.shape, axis + 1, repeats))
        return spread.expand(shape).flatten(axis, axis + 1)

    def roll(self, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Self:
        """Shifts elements along axes. Those that fall off the end come back at the start."""
        if dims is None:
            return self.flatten().roll(shifts, 0).reshape(self.shape)
        amounts = unpack_varargs([shifts])
        axes = [as_axis("roll", dim, self.shape) for dim in unpack_varargs([dims])]
        if len(amounts) != len(axes):
            raise ShapeError(f"roll: {len(amounts)} shifts for {len(axes)} axes")
        rolled = self.clone()
        for amount, axis in zip(amounts, axes, strict=True):
            size = static_size("roll", (*self.shape, 1)[axis])
            if size and amount % size:
                head, tail = rolled.split([size - amount % size, amount % size], axis)
                rolled = tail.cat(head, dim=axis)
        return rolled

    def unfold(self, dim: int, size: int, step: int) -> Self:
        """Windows of `size` along an axis, every `step`. Their insides are a new last axis."""
        axis = as_axis("unfold", dim, self.shape)
        if not self.shape or step < 1 or not 1 <= size <= static_size("unfold", self.shape[axis]):
            raise ShapeError(
                f"unfold: no windows of {size} every {step} on axis {dim} of {self.shape}"
            )
        return self._result(tensors.window(self.uop, [Window(axis, size, step)]))

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A diagonal of two axes, as a new last axis. A positive offset is above the main one."""
        axes = as_axes("diagonal", (dim1, dim2), self.shape)
        x = self.permute([*(axis for axis in range(self.ndim) if axis not in axes), *axes])
        rows, columns = (static_size("diagonal", size) for size in x.shape[-2:])
        length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
        start = 0 if not length else offset if offset >= 0 else -offset * columns
        lead, flat = x.shape[:-2], x.flatten(-2).uop
        # In rows that are one longer, it is the first column. A step could not vary in a template.
        run = tensors.reframe(flat, (*(0 for _ in lead), start), (*lead, length * (columns + 1)))
        first = tensors.narrow(run.reshape((*lead, length, columns + 1)), len(lead) + 1, 0, 1)
        return self._result(first.reshape((*lead, length)))

    def diag(self) -> Self:
        """A square matrix with this vector as its diagonal, or the diagonal of this matrix."""
        if self.ndim not in (1, 2):
            raise ShapeError(f"diag: needs a vector or a matrix, got shape {self.shape}")
        return self.diagonal() if self.ndim == 2 else self.expand(self.shape * 2).tril().triu()

    def meshgrid(self, *args: Self, indexing: str = "ij") -> tuple[Self, ...]:
        """Each vector spread over the grid of them all. "xy" swaps the grid's first two axes."""
        parts: list[Self] = _all_tensors(self, args)
        if indexing not in ("ij", "xy") or any(part.ndim > 1 for part in parts):
            raise ShapeError(
                f"meshgrid: needs vectors, and indexing 'ij' or 'xy', not {indexing!r}"
            )
        shape = [part.numel() for part in parts]
        grids = (
            part.reshape(tensors.replaced([1] * len(parts), axis, shape[axis])).expand(shape)
            for axis, part in enumerate(parts)
        )
        return tuple(grid.T if indexing == "xy" else grid for grid in grids)

    def _triangle(self, name: str, diagonal: Dim, above: bool) -> Self:
        if self.ndim < 2:
            raise ShapeError(f"{name}: needs at least two axes, got shape {self.shape}")
        reach = max(upper(diagonal), upper(-diagonal))
        wide = tensors.position_dtype(self.shape[-2] + self.shape[-1] + reach)
        row, column = (tensors.iota_along(self.shape, self.ndim - n, wide) for n in (2, 1))
        edge = row + (diagonal.cast(wide) if isinstance(diagonal, UOp) else diagonal)
        kept = column >= edge if above else column <= edge
        return self._result(kept.where(self.uop, UOp.const(0, self.dtype)))

    def tril(self, diagonal: Dim = 0) -> Self:
        """Zeroes everything above a diagonal of the last two axes."""
        return self._triangle("tril", diagonal, above=False)

    def triu(self, diagonal: Dim = 0) -> Self:
        """Zeroes everything below a diagonal of the last two axes."""
        return self._triangle("triu", diagonal, above=True)


def _joined(name: str, parts: Sequence[UOp], axis: int) -> UOp:
    check_devices(name, *parts)
    dtype = functools.reduce(promote, dict.fromkeys(part.dtype for part in parts))
    return tensors.cat([part.cast(dtype) for part in parts], axis)


def _without_axis(name: str, first: Any, rest: tuple[Any, ...], dim: int) -> tuple[Any, int]:
    """Accepts PyTorch's `Tensor.cat([a, b], 1)`."""
    if not (isinstance(first, tuple | list) and len(rest) == 1 and type(rest[0]) is int):
        return rest, dim
    if dim:
        raise DTypeError(f"{name}: {rest[0]} and dim={dim} both give the axis")
    return (), rest[0]


def _all_tensors(first: Any, rest: Sequence[Any]) -> list[Any]:
    """Accepts `a.cat(b)`, `Tensor.cat(a, b)` and `Tensor.cat([a, b])`."""
    parts = [*unpack_varargs([first]), *unpack_varargs(rest)]
    if not parts or not all(isinstance(part, Core) for part in parts):
        raise ShapeError("cat, stack and meshgrid need one or more tensors; an axis goes in dim=")
    return parts
