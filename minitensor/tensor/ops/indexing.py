"""Basic and advanced indexing as in NumPy, for reading and writing; `gather` and `one_hot`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from minitensor.dtype import dtypes
from minitensor.errors import DTypeError, IndexingError, ShapeError
from minitensor.tensor.arguments import (
    as_axis,
    at_most,
    broadcast_shape,
    require_within,
    static_size,
)
from minitensor.tensor.chained_assignment import CallStack, call_stack, is_chained
from minitensor.tensor.core import check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.uop import tensors
from minitensor.uop.node import Dim, Shape, UOp, as_dim, as_index, upper, volume
from minitensor.uop.opcodes import Ops

_PLAIN_ITEMS = (int, np.integer, slice, UOp, type(None), type(...))


def bounds_checked(name: str, index: UOp, size: Dim, wraps: bool = False) -> UOp:
    """An index that the kernel tests against `size`. With `wraps`, -1 is the last position."""
    if index.op is Ops.EXPAND:  # test each value once
        return bounds_checked(name, index.src[0], size, wraps).expand(index.shape)
    if not dtypes.is_int(index.dtype):
        raise DTypeError(f"{name}: positions must be integers, got {index.dtype}")
    if size == 0 and index.size != 0:
        raise IndexingError(f"{name}: an axis of size 0 has no position to take")
    index = index.cast(tensors.position_dtype(max(upper(size), int(index.dtype.max))))
    limit = size.cast(index.dtype) if isinstance(size, UOp) else UOp.const(size, index.dtype)
    return ((index < 0).where(index + limit, index) if wraps else index).alu(Ops.CHECK, limit)


@dataclass
class _ParsedIndex:
    """An index, taken apart: first a strided box, then tensors of positions within that."""

    starts: list[Dim] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    sizes: list[Dim] = field(default_factory=list)
    flipped: list[int] = field(default_factory=list)
    shape: list[Dim] = field(default_factory=list)  # of the box, with axes added and dropped
    picks: dict[int, UOp] = field(default_factory=dict)  # by axis of that shape
    picked_at: int = 0  # where the axes of the positions go in the result

    def take(self, start: Dim, size: Dim, step: int = 1) -> None:
        self.starts.append(start)
        self.sizes.append(size)
        self.steps.append(step)

    def box(self, x: UOp) -> UOp:
        box = tensors.strided(x, self.starts, self.steps, tuple(self.sizes))
        return tensors.flip(box, self.flipped).reshape(tuple(self.shape))

    def with_box(self, x: UOp, box: UOp) -> UOp:
        box = tensors.flip(box.reshape(tuple(self.sizes)), self.flipped)
        return box if box.shape == x.shape else tensors.update(x, box, self.starts, self.steps)


class _AdvancedIndex:
    """A box as a table with a row per combination of picked positions, and the rows to take."""

    def __init__(self, parsed: _ParsedIndex) -> None:
        picks, shape = parsed.picks, parsed.shape
        self.order = [*picks, *(axis for axis in range(len(shape)) if axis not in picks)]
        self.permuted = tuple(shape[axis] for axis in self.order)
        rest = self.permuted[len(picks) :]
        self.table = (volume(self.permuted[: len(picks)]), *rest)
        try:
            lead = broadcast_shape("index", *(index.shape for index in picks.values()))
        except ShapeError as error:
            raise IndexingError(str(error)) from None
        wide = tensors.position_dtype(self.table[0])
        row, *inner = (
            tensors.broadcast(
                bounds_checked("index", index, shape[axis], wraps=True).cast(wide), lead
            )
            for axis, index in picks.items()
        )
        for position, size in zip(inner, self.permuted[1:], strict=False):
            row = row * (size.cast(wide) if isinstance(size, UOp) else size) + position
        count = volume(lead)
        self.rows = row.reshape((count,) + (1,) * len(rest)).expand((count, *rest))
        self.taken = (*lead, *rest)
        others, at = list(range(len(lead), len(self.taken))), parsed.picked_at
        self.result_order = [*others[:at], *range(len(lead)), *others[at:]]

    def as_table(self, box: UOp) -> UOp:
        return tensors.permute(box, self.order).reshape(self.table)


def _is_integer_tensor(value: Any) -> bool:
    return isinstance(value, OpsMixin) and not value.shape and dtypes.is_int(value.dtype)


def _slice(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The lowest position, the count and the step."""
    bounds = (item.start, item.stop, item.step)
    if (
        not all(n is None or isinstance(n, int | np.integer | UOp) for n in bounds)
        or item.step == 0
    ):
        if any(map(_is_integer_tensor, bounds)):  # it decides the shape, so it is read
            return _slice(slice(*(int(n) if _is_integer_tensor(n) else n for n in bounds)), size)
        raise IndexingError(f"index: {item} needs integers, and a step that is not zero")
    if isinstance(size, int) and not any(isinstance(n, UOp) for n in bounds):
        taken = range(*item.indices(size))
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


class Indexing(OpsMixin):
    _made_at: CallStack = ()  # of the view `x[i]`

    def _index_items(self, key: Any) -> list[Any]:
        """The items of an index, with `...` written out, and arrays and masks as positions."""
        items: list[Any] = []
        masks: dict[int, Shape] = {}  # by the first of the items that each became
        for item in key if isinstance(key, tuple) else [key]:
            if isinstance(item, list | tuple | range | np.ndarray):
                item = self._as_tensor("index", item)
                item = item if item.numel() != 0 or item.dtype is dtypes.bool else item.int()
            if isinstance(item, OpsMixin) and not item.is_floating_point():
                check_devices("index", self.uop, item.uop)
                if item.dtype is not dtypes.bool:
                    items.append(item.uop)
                elif item.shape:
                    masks[len(items)], found = item.shape, item.nonzero()
                    items += [found[:, axis].uop for axis in range(item.ndim)]
                else:
                    raise IndexingError("index: a mask needs at least one axis")
            elif type(item) is not bool and isinstance(item, _PLAIN_ITEMS):
                items.append(item)
            else:
                raise IndexingError(f"index: cannot index with {item!r:.80}")
        used = sum(item is not None and item is not ... for item in items)
        dots = [at for at, item in enumerate(items) if item is ...]
        if used > self.ndim or len(dots) > 1:
            raise IndexingError(f"index: too many indices for shape {self.shape}")
        at = dots[0] if dots else len(items)
        for first, shape in masks.items():
            axis = sum(x is not None and x is not ... for x in items[:first])
            axis += self.ndim - used if first > at else 0
            if shape != self.shape[axis : axis + len(shape)]:
                raise IndexingError(
                    f"index: a mask of shape {shape} does not fit axis {axis} of {self.shape}"
                )
        return [*items[:at], *[slice(None)] * (self.ndim - used), *items[at + 1 :]]

    def _select(self, key: Any) -> _ParsedIndex:
        parsed, sizes, pickers = _ParsedIndex(), iter(self.shape), []
        for at, item in enumerate(self._index_items(key)):
            if item is None:
                parsed.shape.append(1)
                continue
            size = next(sizes)
            if isinstance(item, slice):
                start, count, step = _slice(item, size)
                parsed.flipped += [len(parsed.starts)] if step < 0 else []
                parsed.take(start, count, abs(step))
                parsed.shape.append(count)
                continue
            pickers.append((at, len(parsed.shape)))
            if isinstance(item, UOp) and item.dtype is not dtypes.index:
                parsed.take(0, size)
                parsed.picks[len(parsed.shape)] = item
                parsed.shape.append(size)
                continue
            position = item if isinstance(item, UOp) else int(item) + (size if item < 0 else 0)
            if isinstance(position, int) and not 0 <= position < upper(size):
                raise IndexingError(f"index: {item} is out of range for an axis of size {size}")
            require_within("index", position, position + 1, size)
            parsed.take(position, 1)
        # As in NumPy: the picked axes stay in place if they are neighbours, else they come first.
        if pickers and pickers[-1][0] - pickers[0][0] == len(pickers) - 1:
            parsed.picked_at = pickers[0][1]
        return parsed

    def __getitem__(self, key: Any) -> Self:
        """Integers, slices, None, `...`, and tensors or lists of integers or bools, as in NumPy.

        >>> Tensor.arange(12).reshape(3, 4)[[2, 0], ::-2].tolist()
        [[11, 9], [3, 1]]
        """
        parsed = self._select(key)
        value = parsed.box(self.uop)
        if parsed.picks:
            advanced = _AdvancedIndex(parsed)
            taken = tensors.gather(advanced.as_table(value), advanced.rows, 0)
            value = tensors.permute(taken.reshape(advanced.taken), advanced.result_order)
        view = self._result(value)
        view._write_back = functools.partial(self._assign_at, key)
        view._made_at = call_stack(type(self).__getitem__)
        return view

    def _written(self, key: Any, value: Any) -> UOp:
        is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
        is_mask = isinstance(key, OpsMixin) and key.dtype is dtypes.bool
        if is_mask and key.shape == self.shape[: key.ndim] and is_scalar:
            # How many elements the mask picks does not matter, so this works under TinyJit.
            mask: OpsMixin = key.reshape(key.shape + (1,) * (self.ndim - key.ndim))
            return mask.where(self._conformed("index", value, self.shape), self.uop).uop
        parsed = self._select(key)
        if not parsed.picks:
            return parsed.with_box(self.uop, self._conformed("index", value, tuple(parsed.shape)))
        advanced = _AdvancedIndex(parsed)
        given = self._conformed(
            "index", value, tuple(advanced.taken[a] for a in advanced.result_order)
        )
        given = tensors.permute(given, tensors.inverse(advanced.result_order))
        rows = given.reshape(advanced.rows.shape)
        table = tensors.scatter(
            advanced.as_table(parsed.box(self.uop)), advanced.rows, rows, 0, None
        )
        box = tensors.permute(table.reshape(advanced.permuted), tensors.inverse(advanced.order))
        return parsed.with_box(self.uop, box)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Writes into this tensor. Tensors that were made from it before keep their values."""
        write_back = self._write_back
        if write_back is not None and not is_chained(self._made_at, type(self).__setitem__):
            write_back = None
        self._write_in_place(self._written(key, value), value)
        if write_back is not None:  # as in x[i][j] = v, which would otherwise be lost
            write_back(self, keep_history=True)

    def _assign_at(self, key: Any, value: Self, keep_history: bool = False) -> None:
        write_back = self._write_back
        self._write_in_place(self._written(key, value if keep_history else value.detach()), value)
        if write_back is not None:
            write_back(self, keep_history=True)

    def __iter__(self) -> Iterator[Self]:
        return (self[at] for at in range(len(self)))

    def gather(self, dim: int, index: Self) -> Self:
        """Along `dim`, the elements at the positions in `index`, whose shape the result has."""
        axis, picks = as_axis("gather", dim, self.shape), self._as_tensor("gather", index).uop
        wanted = tensors.replaced(picks.shape, axis, self.shape[axis]) if self.shape else ()
        pairs = zip(wanted, self.shape, strict=False)
        if (
            not self.shape
            or len(picks.shape) != self.ndim
            or not all(at_most(a, b) for a, b in pairs)
        ):
            raise ShapeError(f"gather: an index of shape {picks.shape} does not fit {self.shape}")
        check_devices("gather", self.uop, picks)
        source = tensors.shrink(self.uop, (0,) * self.ndim, wanted)
        return self._result(
            tensors.gather(source, bounds_checked("gather", picks, self.shape[axis]), axis)
        )

    def one_hot(self, num_classes: int) -> Self:
        """A new last axis that is 1 at each element's value and 0 elsewhere."""
        shape = (*self.shape, static_size("one_hot", num_classes))
        labels = (
            bounds_checked("one_hot", self.uop, num_classes).reshape((*self.shape, 1)).expand(shape)
        )
        return self._result(
            labels.eq(tensors.iota_along(shape, self.ndim, labels.dtype)).cast(dtypes.int32)
        )
