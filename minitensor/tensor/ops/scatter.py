"""Scatter: writes values at the positions that an index tensor gives.

It takes time in proportion to those values.
"""

from __future__ import annotations

from typing import Any, Self

from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.errors import DTypeError, IndexingError, ShapeError
from minitensor.tensor.arguments import as_axis, as_number, as_shape, at_most, has_value
from minitensor.tensor.core import check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.options import COUNT, require, require_choice
from minitensor.tensor.scalars import converted, is_number
from minitensor.tensor.subscripts import bounds_checked
from minitensor.uop import tensors
from minitensor.uop.opcodes import Ops

_REDUCTIONS = {"sum": Ops.ADD, "mean": Ops.ADD, "prod": Ops.MUL, "amax": Ops.MAX, "amin": Ops.MIN}


class Scatter(OpsMixin):
    def _scatter(
        self, name: str, dim: int, index: Any, src: Any, how: str | None, include_self: bool
    ) -> Self:
        axis, picks = as_axis(name, dim, self.shape), self._as_tensor(name, index).uop
        op = None if how is None else _REDUCTIONS[how]
        wide = accumulator_dtype(self.dtype) if op in (Ops.ADD, Ops.MUL) else self.dtype
        wide = dtypes.int64 if how == "mean" and dtypes.is_int(wide) and wide.itemsize < 8 else wide
        value = self._operand(name, src)
        if is_number(value):
            value = converted(name, value, wide).expand(picks.shape)
        else:
            value = value.cast(self.dtype).cast(wide)
        box = tensors.replaced(picks.shape, axis, self.shape[axis]) if self.shape else ()
        fits = len(picks.shape) == len(value.shape) == self.ndim > 0 and all(
            at_most(a, b) for a, b in zip(box + picks.shape, self.shape + value.shape, strict=True)
        )
        if not fits:
            raise ShapeError(
                f"{name}: an index of shape {picks.shape} does not fit values of shape "
                f"{value.shape} and a tensor of shape {self.shape}"
            )
        check_devices(name, self.uop, picks, value)
        corner = (0,) * self.ndim
        picks = bounds_checked(name, picks, self.shape[axis])
        value = tensors.shrink(value, corner, picks.shape)
        base = tensors.shrink(self.uop, corner, box).cast(wide)
        ones = tensors.full(picks.shape, 1, dtypes.int32)
        hits = tensors.scatter(tensors.full(box, 0, dtypes.int32), picks, ones, axis, Ops.ADD)
        if op is not None and not include_self:
            base = (hits > 0).where(tensors.identity_of(op, wide), base)
        total = tensors.scatter(base, picks, value, axis, op)
        if how == "mean":
            count = (hits + int(include_self)).maximum(1).cast(wide)
            total = total / count if self.is_floating_point() else total // count
        total = total.cast(self.dtype)
        if box != self.shape:
            total = tensors.update(self.uop, total, corner, (1,) * self.ndim)
        return self._result(total, src)

    def scatter(self, dim: int, index: Self, src: Self | float, reduce: str | None = None) -> Self:
        """A copy with `src` put at the positions in `index` along `dim`. Of repeats, the last wins.

        With `reduce` "add" or "multiply", the values are combined with what is there.

        >>> Tensor([0, 0, 0]).scatter(0, Tensor([2, 0]), Tensor([5, 7])).tolist()
        [7, 0, 5]
        """
        names = {None: None, "add": "sum", "multiply": "prod"}
        require_choice("scatter", list(names), reduce=reduce)
        return self._scatter("scatter", dim, index, src, names[reduce], include_self=True)

    def scatter_reduce(
        self, dim: int, index: Self, src: Self, reduce: str, include_self: bool = True
    ) -> Self:
        """Like `scatter`, but combines values by "sum", "prod", "mean", "amax" or "amin"."""
        require_choice("scatter_reduce", list(_REDUCTIONS), reduce=reduce)
        return self._scatter("scatter_reduce", dim, index, src, reduce, include_self)

    def index_add(self, dim: int, index: Self, source: Self, alpha: float = 1) -> Self:
        """A copy with `alpha` times slice `i` of `source` added to slice `index[i]` along `dim`.

        >>> Tensor([0, 0, 0]).index_add(0, Tensor([2, 0, 2]), Tensor([5, 7, 1])).tolist()
        [7, 0, 6]
        """
        axis, source = self._existing_axis("index_add", dim), self._as_tensor("index_add", source)
        picks = self._positions("index_add", axis, index)
        if source.shape != picks.shape:
            raise ShapeError(f"index_add: the source has shape {source.shape}, not {picks.shape}")
        check_devices("index_add", self.uop, picks, source.uop)
        wide = accumulator_dtype(self.dtype)
        value = source.uop.cast(wide)
        if as_number("index_add", alpha) != 1:
            value = value * converted("index_add", alpha, wide)
        total = tensors.scatter(self.uop.cast(wide), picks, value, axis, Ops.ADD)
        return self._result(total.cast(self.dtype), source)

    def bincount(self, weights: Self | None = None, minlength: int = 0) -> Self:
        """How often each integer from 0 up occurs in this vector, or the sum of its weights.

        The largest is read, since it gives the length. So under `TinyJit`, use `index_add`.

        >>> Tensor([1, 3, 1]).bincount().tolist()
        [0, 2, 0, 1]
        """
        if self.ndim != 1:
            raise ShapeError(f"bincount: needs a vector, got shape {self.shape}")
        if not dtypes.is_int(self.dtype):
            raise DTypeError(f"bincount: needs integers, got {self.dtype}")
        require("bincount", COUNT, minlength=minlength)
        if weights is None:
            weights = self.full(self.shape, 1, dtype=tensors.position_dtype(self.shape[0]))
        weights = self._as_tensor("bincount", weights)
        if weights.shape != self.shape:
            raise ShapeError(f"bincount: weights of shape {weights.shape} do not fit {self.shape}")
        least, most = (0, -1) if has_value(self.shape[0], 0) else self._extent()
        if least < 0:
            raise IndexingError(f"bincount: index {least} is negative")
        check_devices("bincount", self.uop, weights.uop)
        wide, length = accumulator_dtype(weights.dtype), max(most + 1, minlength)
        bins = self.uop if self.dtype.itemsize >= 4 else self.uop.cast(dtypes.int32)
        totals = tensors.full(as_shape("bincount", [length]), 0, wide)
        totals = tensors.scatter(totals, bins, weights.uop.cast(wide), 0, Ops.ADD)
        return weights._result(
            totals.cast(weights.dtype if weights.is_floating_point() else wide), self
        )

    def _extent(self) -> tuple[int, int]:
        least, most = self.min(), self.max()
        least._realize_for_read(most)
        return least.item(), most.item()
