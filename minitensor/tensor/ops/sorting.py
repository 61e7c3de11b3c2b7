"""Sorting, searching, sampling, and the ops whose size depends on the data.

The latter read a count from the device, so under `TinyJit` they need `size=`.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Generic, NamedTuple, Self, TypeVar

from minitensor.autodiff.rules import sum_to
from minitensor.dtype import DTypeLike, accumulator_dtype, as_scalar, dtypes, integer_of, to_dtype
from minitensor.errors import DTypeError, ShapeError
from minitensor.tensor.arguments import as_axes, as_shape, broadcast_shape, static_size
from minitensor.tensor.core import check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.random import new_key, unit_doubles, unit_interval
from minitensor.tensor.options import FLAG, require, require_choice
from minitensor.tensor.scalars import comparison_dtype, converted, require_held
from minitensor.tensor.spellings import same_as
from minitensor.tensor.subscripts import bounds_checked
from minitensor.uop import tensors
from minitensor.uop.composites import composite
from minitensor.uop.node import UOp, as_index, upper, volume
from minitensor.uop.opcodes import Ops

_T = TypeVar("_T")


class Ranked(NamedTuple, Generic[_T]):
    values: _T
    indices: _T


def _sort_keys(x: UOp) -> UOp:
    """Integers in the order of the values. NaN is the largest, and the two zeros are equal."""
    if x.dtype.kind != "float":
        return x.cast(dtypes.int32) if x.dtype is dtypes.bool else x
    whole = integer_of(x.dtype.itemsize)
    bits = x.bitcast(whole)
    return x.ne(x).where(whole.max, (bits < 0).where(whole.min - bits, bits))


def _count_before(ascending: UOp, values: UOp, equals_too: bool) -> UOp:
    """For each value, how many of its row of `ascending` are below it, by binary search."""
    axis, size = len(ascending.shape) - 1, ascending.shape[-1]
    length = upper(size)
    count = tensors.full(values.shape, 0, tensors.position_dtype(length))
    # The answer is from `count` to `count + length`, and that range halves whatever is found.
    while length:
        step = (length + 1) // 2
        middle, exists = count + (step - 1), None
        if isinstance(size, UOp):  # the range was made for its bound
            exists = middle < size.cast(middle.dtype)
            middle = exists.where(middle, 0)
        found = tensors.gather(ascending, middle, axis)
        is_past = found <= values if equals_too else found < values
        is_past = is_past if exists is None else is_past & exists
        count, length = is_past.where(count + step, count), length - step
    return count


@composite
def _drawn(chances: UOp, draws: UOp, *keys: UOp) -> UOp:
    """Positions along the last axis, with replacement: one for each element of `draws`."""
    (samples,) = draws.shape
    weights, axis = tensors.stop_gradient(chances).cast(dtypes.float64), len(chances.shape) - 1
    shape, most = (*weights.shape[:-1], samples), tensors.reduce(weights, Ops.MAX, [axis])
    totals = tensors.scan(weights / most.expand(weights.shape), Ops.ADD, axis)
    whole = tensors.narrow(totals, axis, weights.shape[-1] - 1, 1).expand(shape)
    marks = unit_doubles(shape, *keys) * whole
    # Short of the whole even where float32 stands in, or a last weight of 0 could be drawn.
    marks = (marks < whole).where(marks, 0.0)
    if samples == 1:
        drawn = _count(totals <= marks.expand(weights.shape), axis)
    else:
        drawn = _count_before(totals, marks, equals_too=True)
    return _if_valid(drawn, weights, most > 0.0)


def _if_valid(drawn: UOp, weights: UOp, are_enough: UOp) -> UOp:
    """A position past the end, in a row whose weights are no chances."""
    axis, end = len(weights.shape) - 1, as_index(weights.shape[-1]).cast(drawn.dtype)
    least, most = (tensors.reduce(weights, op, [axis]) for op in (Ops.MIN, Ops.MAX))
    return ((least >= 0.0) & (most < math.inf) & are_enough).expand(drawn.shape).where(drawn, end)


def _key_of_rank(keys: UOp, rank: UOp, axis: int) -> UOp:
    """The key that sorting would put at `rank`. Each count of smaller keys decides a bit."""
    found = tensors.full(tensors.replaced(keys.shape, axis, 1), keys.dtype.min, keys.dtype)
    for bit in reversed(range(8 * keys.dtype.itemsize)):
        guess = found ^ 1 << bit
        found = (_count(keys < guess.expand(keys.shape), axis) <= rank).where(guess, found)
    return found


def _count(mask: UOp, axis: int) -> UOp:
    return tensors.reduce(mask.cast(tensors.position_dtype(mask.shape[axis])), Ops.ADD, [axis])


def _median_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    """It is shared among the elements that are marked."""
    marked = y.src[2]
    count = sum_to(marked.cast(accumulator_dtype(g.dtype)), g.shape)
    return marked.where((g / count).cast(g.dtype).expand(marked.shape), 0.0), None


class Sorting(OpsMixin):
    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Self:
        """The positions that would sort an axis. Equal values keep their order; NaN is largest."""
        x, axis = self._along("argsort", dim)
        keys = _sort_keys(x.detach())
        return self._result(tensors.sort(~keys if descending else keys, axis).reshape(self.shape))

    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Ranked[Self]:
        """The values sorted along an axis, and their positions before. It is always stable.

        >>> [x.tolist() for x in Tensor([3, 1, 2]).sort()]
        [[1, 2, 3], [1, 2, 0]]
        """
        x, axis = self._along("sort", dim)
        order = self.argsort(dim, descending)
        values = tensors.gather(x, order.uop.reshape(x.shape), axis)
        return Ranked(self._result(values.reshape(self.shape)), order)

    def topk(
        self,
        k: int,
        dim: int = -1,
        largest: bool = True,
        sorted_: bool = True,
        *,
        sorted: bool = same_as("sorted_"),
    ) -> Ranked[Self]:
        """The `k` largest or smallest values along an axis, always sorted, and their positions."""
        x, axis = self._along("topk", dim)
        if not 0 <= (k := operator.index(k)) <= static_size("topk", x.shape[axis]):
            raise ShapeError(f"topk: cannot take k={k} along axis {dim} of shape {self.shape}")
        order = tensors.narrow(self.argsort(dim, largest).uop.reshape(x.shape), axis, 0, k)
        shape = order.shape if self.shape else ()
        values = tensors.gather(x, order, axis)
        return Ranked(self._result(values.reshape(shape)), self._result(order.reshape(shape)))

    def median(self, dim: int | None = None, keepdim: bool = False) -> Self:
        """The middle value, or the lower of the two; NaN if there is one. It does not sort.

        Along `dim`, the gradient goes where a stable sort takes it from. Without, equals share it.

        >>> Tensor([7, 1, 4, 9]).median().item()
        4
        """
        x, axis = self.flatten()._along("median", 0) if dim is None else self._along("median", dim)
        kept = as_axes("median", dim, self.shape)
        shape = [
            1 if at in kept else n for at, n in enumerate(self.shape) if keepdim or at not in kept
        ]
        if x.shape[axis] < 1:
            if dim is not None or not self.is_floating_point():
                raise ShapeError(
                    f"median: shape {self.shape} has no elements along the axes {kept}"
                )
            return self.mean().reshape(shape)
        plain, is_nan = tensors.stop_gradient(x), x.ne(x)
        keys, counts = _sort_keys(plain), tensors.position_dtype(x.shape[axis])
        rank = as_index((x.shape[axis] - 1) // 2).cast(counts)
        has_nan = tensors.reduce(is_nan, Ops.MAX, [axis])
        middle = has_nan.where(keys.dtype.max, _key_of_rank(keys, rank, axis)).expand(x.shape)
        marked = keys.eq(middle)
        value = tensors.reduce(marked.where(plain, x.dtype.min), Ops.MAX, [axis])
        if dim is not None:
            earlier = has_nan.where(0, rank - _count(keys < middle, axis)).expand(x.shape)
            marked &= tensors.scan(marked.cast(counts), Ops.ADD, axis).eq(earlier + 1)
        return self._result(
            tensors.with_gradient(value, [x, marked], _median_gradient).reshape(shape)
        )

    def searchsorted(self, values: Any, right: bool = False, *, side: str | None = None) -> Self:
        """Where each value would go in this sorted last axis: left of its equals, or `right`.

        With more axes, each row has its own row of values. NaN is the largest, as for `sort`.

        >>> Tensor([1, 3, 3, 7]).searchsorted(Tensor([3, 8])).tolist()
        [1, 4]
        """
        require("searchsorted", FLAG, right=right)
        require_choice(
            "searchsorted", (None, "right") if right else (None, "left", "right"), side=side
        )
        pair = [self.uop, self._operand("searchsorted", values)]
        rows, keys = (converted("searchsorted", x, comparison_dtype(pair)) for x in pair)
        if not self.shape or (self.ndim > 1 and keys.shape[:-1] != self.shape[:-1]):
            raise ShapeError(f"searchsorted: values of shape {keys.shape} do not fit {self.shape}")
        check_devices("searchsorted", rows, keys)
        flat = keys.flatten() if self.ndim == 1 else keys
        count = _count_before(_sort_keys(rows), _sort_keys(flat), right or side == "right")
        return self._result(count.reshape(keys.shape), values)

    def _true_positions(self, name: str, size: int | None) -> tuple[UOp, UOp]:
        """The first `size` flat positions that are not zero, and which entries there are."""
        mask = self.bool().flatten()
        wide = tensors.position_dtype(mask.shape[0])
        count = mask.sum(dtype=wide)
        (room,) = as_shape(name, [count.item() if size is None else size])
        # Everything that is not wanted goes to one more slot at the end.
        slots = mask.where(mask.cast(wide).cumsum() - 1, room).minimum(room).uop
        found = tensors.full((room + 1,), 0, wide)
        found = tensors.scatter(found, slots, tensors.iota(mask.shape[0], wide), 0, None)
        return tensors.narrow(found, 0, 0, room), tensors.iota(room, wide) < count.uop

    def nonzero(self, size: int | None = None, fill_value: int = 0) -> Self:
        """A row with the index of each element that is not zero; with `size`, just so many rows.

        >>> Tensor([[0, 5], [7, 0]]).nonzero().tolist()
        [[0, 1], [1, 0]]
        """
        flat, exists = self._true_positions("nonzero", size)
        require_held("nonzero", fill_value, flat.dtype)
        sizes = [static_size("nonzero", n) for n in self.shape]
        columns = [
            exists.where(
                flat // max(1, upper(volume(sizes[axis + 1 :]))) % max(1, n), fill_value
            ).reshape(flat.shape[0], 1)
            for axis, n in enumerate(sizes)
        ]
        return self._result(
            tensors.cat([tensors.full((flat.shape[0], 0), 0, flat.dtype), *columns], 1)
        )

    def masked_select(self, mask: Self, size: int | None = None, fill_value: float = 0) -> Self:
        """The elements where `mask` is true, along one axis; with `size`, just so many."""
        mask = self._as_tensor("masked_select", mask)
        if mask.dtype is not dtypes.bool:
            raise DTypeError(f"masked_select: the mask must be bool, not {mask.dtype}")
        check_devices("masked_select", self.uop, mask.uop)
        shape = broadcast_shape("masked_select", self.shape, mask.shape)
        flat, exists = mask.expand(shape)._true_positions("masked_select", size)
        values = tensors.gather(self.expand(shape).flatten().uop, flat, 0)
        return self._result(
            exists.where(values, converted("masked_select", fill_value, self.dtype))
        )

    def unique(
        self, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
    ) -> Any:
        """The distinct values, always sorted.

        On request also each element's position among them, and how often each occurs.
        """
        values, order = self.flatten().sort()
        total = static_size("unique", values.shape[0])
        starts = values.ne(values.roll(1)) | self.arange(total).eq(0)
        results = [values.masked_select(starts)]
        groups = (starts.cumsum() - 1).uop
        if return_inverse:
            inverse = tensors.scatter(tensors.zeros_like(groups), order.uop, groups, 0, None)
            results.append(self._result(inverse.reshape(self.shape)))
        if return_counts:
            zeros = tensors.full(results[0].shape, 0, dtypes.int32)
            ones = tensors.full(values.shape, 1, dtypes.int32)
            results.append(self._result(tensors.scatter(zeros, groups, ones, 0, Ops.ADD)))
        return tuple(results) if len(results) > 1 else results[0]

    @classmethod
    def randperm(
        cls, n: int, device: Any = None, dtype: DTypeLike = dtypes.int32, **kwargs: Any
    ) -> Self:
        """The integers below `n` in a random order."""
        shape, wanted = as_shape("randperm", [n]), to_dtype(dtype)
        ends = [max(upper(shape[0]) - back, 0) for back in (1, 2)]  # one of them is odd
        if any(as_scalar(end, wanted) != end for end in ends):
            raise DTypeError(f"randperm: {wanted} does not hold every integer below {n}")
        keys = cls.randint(shape, high=1 << 62, dtype=dtypes.int64)
        return cls(keys.argsort().uop, device, dtype, **kwargs)

    def multinomial(self, num_samples: int = 1, replacement: bool = False) -> Self:
        """Positions drawn along the last axis, with chances in proportion to these weights.

        If a weight is negative, infinite or NaN, or too few are above zero, there is no position
        to draw. That raises `IndexingError` no later than the next read, as one out of range does.
        """
        choices = static_size("multinomial", self.shape[-1]) if self.ndim in (1, 2) else 0
        if not choices or operator.index(num_samples) < 1:
            raise ShapeError(f"multinomial: cannot draw {num_samples} from shape {self.shape}")
        if num_samples > choices and not replacement:
            raise ShapeError(f"multinomial: {num_samples} of {choices} needs replacement=True")
        if replacement or num_samples == 1:
            draws = tensors.iota(operator.index(num_samples), dtypes.int32)
            drawn = _drawn(self.uop, draws, new_key(), new_key())
        else:
            # Each choice waits an exponential time at its own rate; the first to come are drawn.
            weights = tensors.stop_gradient(self.uop).cast(dtypes.float64)
            waits = -(1.0 - unit_interval("multinomial", self.shape, dtypes.float64)).log()
            haste = (weights > 0.0).where(weights.log() - waits.log(), -math.inf)
            first = self._result(haste).float().topk(num_samples)[1].uop
            drawn = _if_valid(first, weights, _count(weights > 0.0, self.ndim - 1) >= num_samples)
        why = "multinomial: a weight is negative or not finite, or too few are positive"
        return self._result(bounds_checked(why, drawn, choices))
