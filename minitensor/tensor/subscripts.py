"""What stands between the brackets of `x[...]`, taken apart, and the graph to read or write it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from minitensor.base.origins import Origin, user_line
from minitensor.base.settings import this_thread
from minitensor.dtype import dtypes
from minitensor.errors import DTypeError, IndexingError, ShapeError
from minitensor.tensor.arguments import broadcast_shape, require_within
from minitensor.tensor.split_operands import lookup
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, as_dim, as_index, upper, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import SliceArg

_RESHAPE, _SHRINK = Ops.RESHAPE, Ops.SHRINK


def bounds_checked(name: str, index: UOp, size: Dim, wraps: bool = False) -> UOp:
    """An index that the kernel tests against `size`. With `wraps`, -1 is the last position."""
    if index.op is Ops.EXPAND:  # test each value once
        return bounds_checked(name, index.src[0], size, wraps).expand(index.shape)
    if not dtypes.is_int(index.dtype):
        raise DTypeError(f"{name}: positions must be integers, got {index.dtype}")
    if size < 1 and index.size > 0:
        raise IndexingError(f"{name}: an axis of size 0 has no position to take")
    wraps = wraps and index.dtype.kind == "int"  # the top half of uint64 is not negative
    index = index.cast(tensors.position_dtype(max(upper(size), int(index.dtype.max))))
    limit = _scalar(size, index)
    position = (index < 0).where(index + limit, index) if wraps else index
    return located(name, position.alu(Ops.CHECK, limit))


def located(name: str, check: UOp) -> UOp:
    """A CHECK that knows the op and the user's line."""
    if check.origin is None:  # for the error, which comes later
        check.origin = Origin(name, user_line(), labels=this_thread.labelled[1])
    return check


def at_integers(x: UOp, key: object) -> UOp | None:
    """`x[key]` for plain integers that are in range, as in a Python loop. None for other keys."""
    items, shape, starts = key if type(key) is tuple else (key,), x.shape, []
    if len(items) > len(shape):
        return None
    for item, size in zip(items, shape):  # noqa: B905  # `strict` would double its time
        if type(item) is not int or type(size) is not int or not -size <= item < size:
            return None
        starts.append(item % size)
    rest = shape[len(starts) :]
    if (box := (1,) * len(starts) + rest) == shape:
        return x.reshape(rest)
    arg = tuple.__new__(SliceArg, ((*starts, *(0,) * len(rest)), box))
    return UOp(_RESHAPE, x.dtype, (UOp(_SHRINK, x.dtype, (x,), arg),), rest)


@dataclass
class ParsedIndex:
    """An index, taken apart: first a strided box, then tensors of positions within that."""

    starts: list[Dim] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    sizes: list[Dim] = field(default_factory=list)
    flipped: list[int] = field(default_factory=list)
    shape: list[Dim] = field(default_factory=list)  # of the box, with axes added and dropped
    axes: list[int | None] = field(default_factory=list)  # the tensor's, for each of that shape
    picks: dict[int, UOp] = field(default_factory=dict)  # by axis of that shape
    picked_at: int = 0  # where the axes of the positions go in the result

    def take(self, start: Dim, size: Dim, step: int = 1) -> None:
        self.starts.append(start)
        self.sizes.append(size)
        self.steps.append(step)

    def keep(self, size: Dim, is_new: bool = False) -> None:
        """Gives the box the axis that was taken last, or a new one."""
        self.shape.append(size)
        self.axes.append(None if is_new else len(self.starts) - 1)

    def inside(self, outer: ParsedIndex) -> ParsedIndex | None:
        """For an index into `x[outer]`, the same into `x`, if there is a plain one."""
        kept = [axis for axis in outer.axes if axis is not None]
        if outer.picks or outer.flipped or len(kept) < len(outer.axes):
            return None
        starts, steps, sizes = list(outer.starts), list(outer.steps), list(outer.sizes)
        for axis, start, step, size in zip(kept, self.starts, self.steps, self.sizes, strict=True):
            starts[axis] = as_dim(starts[axis] + start * steps[axis])
            steps[axis], sizes[axis] = steps[axis] * step, size
        axes = [None if axis is None else kept[axis] for axis in self.axes]
        flipped = [kept[axis] for axis in self.flipped]
        return replace(self, starts=starts, steps=steps, sizes=sizes, flipped=flipped, axes=axes)

    def picked_axes(self) -> list[int]:
        return [axis for at, axis in enumerate(self.axes) if at in self.picks and axis is not None]

    def box(self, x: UOp) -> UOp:
        box = tensors.strided(x, self.starts, self.steps, tuple(self.sizes))
        return tensors.flip(box, self.flipped).reshape(tuple(self.shape))

    def with_box(self, x: UOp, box: UOp) -> UOp:
        box = tensors.flip(box.reshape(tuple(self.sizes)), self.flipped)
        return box if box.shape == x.shape else tensors.update(x, box, self.starts, self.steps)


class AdvancedIndex:
    """An index with tensors of positions in it."""

    def __init__(self, parsed: ParsedIndex) -> None:
        self._parsed, picks, shape = parsed, parsed.picks, parsed.shape
        try:
            self._lead = broadcast_shape("index", *(index.shape for index in picks.values()))
        except ShapeError as error:
            raise IndexingError(str(error)) from None
        self._checked = [bounds_checked("index", x, shape[at], True) for at, x in picks.items()]
        self._others = [axis for axis in range(len(shape)) if axis not in picks]
        # Both ways work with the axes of the positions first, and the box's others after them.
        self._taken = (*self._lead, *(shape[axis] for axis in self._others))
        rest, at = list(range(len(self._lead), len(self._taken))), parsed.picked_at
        self._order = [*rest[:at], *range(len(self._lead)), *rest[at:]]
        self.shape = tuple(self._taken[axis] for axis in self._order)

    def _offsets(self, strides: list[Dim], size: Dim) -> UOp:
        """For each combination of positions, their sum with these weights."""
        wide, total = tensors.position_dtype(size), []
        for position, stride in zip(self._checked, strides, strict=True):
            total.append(_times(tensors.broadcast(position.cast(wide), self._lead), stride))
        return sum(total[1:], total[0]).reshape((volume(self._lead),))

    def read(self, x: UOp) -> UOp:
        """The box becomes a table with a row for each combination of positions."""
        parsed, rest = self._parsed, self._taken[len(self._lead) :]
        sizes = [parsed.shape[axis] for axis in parsed.picks]
        box = tensors.permute(parsed.box(x), [*parsed.picks, *self._others])
        strides = [volume(sizes[at + 1 :]) for at in range(len(sizes))]
        rows = self._offsets(strides, volume(sizes))
        rows = rows.reshape(rows.shape + (1,) * len(rest)).expand(rows.shape + rest)
        taken = lookup(box.reshape((volume(sizes), *rest)), rows, 0)
        return tensors.permute(taken.reshape(self._taken), self._order)

    def write(self, x: UOp, value: UOp) -> UOp:
        """One scatter into all of `x`, so that no element moves but those that are written.

        It runs along one axis, into which those from the first that is indexed to the last merge.
        """
        parsed, picked = self._parsed, self._parsed.picked_axes()
        cut = [a for a, n in enumerate(x.shape) if parsed.sizes[a] != n or a in parsed.flipped]
        first, end = min(cut + picked), max(cut + picked) + 1
        before, merged, after = x.shape[:first], volume(x.shape[first:end]), x.shape[end:]
        strides = {axis: volume(x.shape[axis + 1 : end]) for axis in range(first, end)}
        offsets = self._offsets([strides[axis] * parsed.steps[axis] for axis in picked], merged)
        count, wide = offsets.size, offsets.dtype
        for axis, stride in strides.items():
            line = tensors.iota(1 if axis in picked else parsed.sizes[axis], wide)
            line = tensors.flip(line, [0] if axis in parsed.flipped else [])
            start = _scalar(parsed.starts[axis], line)
            line, pairs = (
                _times(line * parsed.steps[axis] + start, stride),
                (offsets.size, line.size),
            )
            if line.size != 1 or parsed.starts[axis] != 0:
                offsets = offsets.reshape((pairs[0], 1)).expand(pairs) + tensors.broadcast(
                    line, pairs
                )
                offsets = offsets.flatten()
        inner = volume(parsed.sizes[axis] for axis in strides if axis not in picked)
        value = tensors.permute(value, tensors.inverse(self._order))
        value = value.reshape((count, *before, inner, *after))
        value = tensors.permute(
            value, [*range(1, first + 1), 0, *range(first + 1, len(value.shape))]
        )
        shape = (*before, offsets.size, *after)
        index = offsets.reshape((1,) * first + offsets.shape + (1,) * len(after)).expand(shape)
        table = x.reshape((*before, merged, *after))
        return tensors.scatter(table, index, value.reshape(shape), first, None).reshape(x.shape)


def _times(positions: UOp, factor: Dim) -> UOp:
    return positions if factor == 1 else positions * _scalar(factor, positions)


def _scalar(value: Dim, like: UOp) -> UOp:
    return value.cast(like.dtype) if isinstance(value, UOp) else UOp.const(value, like.dtype)


def slice_of(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The lowest position, the count and the step."""
    bounds = (item.start, item.stop, item.step)
    if (
        not all(n is None or isinstance(n, int | np.integer | UOp) for n in bounds)
        or item.step == 0
    ):
        raise IndexingError(f"index: {item} needs integers, and a step that is not zero")
    if not any(isinstance(n, UOp) for n in bounds):
        least = size if isinstance(size, int) else max(size.vmin, 0)
        if (taken := range(*item.indices(least))) == range(*item.indices(upper(size))):
            return (min(taken[0], taken[-1]) if taken else 0), len(taken), taken.step
    if item.step not in (None, 1):
        raise IndexingError(f"index: the symbolic slice {item} must have a step of 1")
    start, stop = (
        default if n is None else size + n if not isinstance(n, UOp) and n < 0 else n
        for n, default in ((item.start, 0), (item.stop, size))
    )
    if not isinstance(stop, UOp):
        stop = as_index(size).minimum(stop)
    if not isinstance(start, UOp):
        start = as_index(stop).minimum(start)
    require_within("index", start, stop, size)
    return as_dim(start), as_dim(stop - start), 1
