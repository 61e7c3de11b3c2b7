"""Basic and advanced indexing as in NumPy, for reading and writing; `gather` and `one_hot`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from minitensor.dtype import dtypes
from minitensor.errors import IndexingError, ShapeError
from minitensor.tensor.arguments import (
    as_axis,
    at_most,
    require_within,
    static_size,
)
from minitensor.tensor.chained_assignment import CallStack, call_stack, is_chained
from minitensor.tensor.core import check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.split_operands import lookup
from minitensor.tensor.subscripts import (
    AdvancedIndex,
    ParsedIndex,
    at_integers,
    bounds_checked,
    slice_of,
)
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, upper

_PLAIN_ITEMS = (int, np.integer, slice, UOp, type(None), type(...))
_set = object.__setattr__  # it skips the checks of `Core.__setattr__`


def _with_integers(item: slice) -> slice:
    """A bound that is a tensor decides the shape, so it is read."""

    def plain(n: Any) -> Any:
        is_integer = isinstance(n, OpsMixin) and not n.shape and dtypes.is_int(n.dtype)
        return n.__index__() if is_integer else n

    return slice(plain(item.start), plain(item.stop), plain(item.step))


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

    def _select(self, key: Any) -> ParsedIndex:
        parsed, sizes, pickers = ParsedIndex(), iter(self.shape), []
        for at, item in enumerate(self._index_items(key)):
            if item is None:
                parsed.keep(1, is_new=True)
                continue
            size = next(sizes)
            if isinstance(item, slice):
                start, count, step = slice_of(_with_integers(item), size)
                parsed.flipped += [len(parsed.starts)] if step < 0 else []
                parsed.take(start, count, abs(step))
                parsed.keep(count)
                continue
            pickers.append((at, len(parsed.shape)))
            if isinstance(item, UOp) and item.dtype is not dtypes.index:
                parsed.take(0, size)
                parsed.picks[len(parsed.shape)] = item
                parsed.keep(size)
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
        if (value := at_integers(self.uop, key)) is None:
            key = parsed = self._select(key)
            value = AdvancedIndex(parsed).read(self.uop) if parsed.picks else parsed.box(self.uop)
            if parsed.picks:
                self._own.looked_up(value)
        view = self._result(value)
        _set(view, "_write_back", functools.partial(self._write_view, key))
        _set(view, "_made_at", call_stack(type(self).__getitem__))
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        """Writes into this tensor. Tensors that were made from it before keep their values."""
        if self._write_back and not is_chained(self._made_at, type(self).__setitem__):
            self._write_back = None
        is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
        is_mask = isinstance(key, OpsMixin) and key.dtype is dtypes.bool
        if is_mask and key.shape == self.shape[: key.ndim] and is_scalar:
            # How many elements the mask picks does not matter, so this works under TinyJit.
            mask: OpsMixin = key.reshape(key.shape + (1,) * (self.ndim - key.ndim))
            filled = mask.where(self._conformed("index", value, self.shape), self.uop)
            self._write_through(filled.uop.cast(self.dtype), value, None)
        else:
            self._write_at(self._select(key), value)

    def _write_at(self, parsed: ParsedIndex, value: Any) -> None:
        if parsed.picks:
            advanced = AdvancedIndex(parsed)
            written = advanced.write(self.uop, self._conformed("index", value, advanced.shape))
        else:
            given = self._conformed("index", value, tuple(parsed.shape))
            written = parsed.with_box(self.uop, given)
        self._write_through(written, value, parsed)

    def _write_through(self, written: UOp, value: Any, at: ParsedIndex | None) -> None:
        """Takes `written`, which has `value` at a place. As in `x[i][j] = v`, so does `x`."""
        write_back = self._write_back
        self._write_in_place(written, value)
        if write_back is not None:
            write_back(self, at, value)

    def _write_view(
        self, key: Any, view: Self, at: ParsedIndex | None = None, value: Any = None
    ) -> None:
        """The view `self[key]` has changed: all of it, or just where `value` was written."""
        parsed = key if isinstance(key, ParsedIndex) else self._select(key)
        if at is not None and (inner := at.inside(parsed)) is not None:
            self._write_at(inner, value)
        else:
            self._write_at(parsed, view)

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
        found = lookup(source, bounds_checked("gather", picks, self.shape[axis]), axis)
        self._own.looked_up(found)
        return self._result(found)

    def _positions(self, name: str, axis: int, index: Self) -> UOp:
        """A vector of checked positions along an axis, spread over this tensor's other axes."""
        picks = self._as_tensor(name, index).uop
        if len(picks.shape) > 1:
            raise ShapeError(f"{name}: the index needs one axis, got shape {picks.shape}")
        check_devices(name, self.uop, picks)
        line = bounds_checked(name, picks, self.shape[axis])
        line = line.reshape(tensors.replaced([1] * self.ndim, axis, picks.size))
        return line.expand(tensors.replaced(self.shape, axis, picks.size))

    def index_select(self, dim: int, index: Self) -> Self:
        """The slices along `dim` at the positions in the vector `index`."""
        axis = self._existing_axis("index_select", dim)
        picks = self._positions("index_select", axis, index)
        found = lookup(self.uop, picks, axis)
        self._own.looked_up(found)
        return self._result(found)

    def one_hot(self, num_classes: int) -> Self:
        """A new last axis that is 1 at each element's value and 0 elsewhere."""
        shape = (*self.shape, static_size("one_hot", num_classes))
        labels = (
            bounds_checked("one_hot", self.uop, num_classes).reshape((*self.shape, 1)).expand(shape)
        )
        return self._result(
            labels.eq(tensors.iota_along(shape, self.ndim, labels.dtype)).cast(dtypes.int32)
        )
