"""Scans: cumulative sums, products and extremes. Each takes time in proportion to the elements."""

from __future__ import annotations

from typing import Self

import numpy as np

from minitensor.dtype import accumulator_dtype, dtypes, to_numpy
from minitensor.tensor.arguments import as_axis
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import positions
from minitensor.tensor.ops.sorting import Ranked
from minitensor.tensor.spellings import same_as
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops


class Scans(OpsMixin):
    def _along(self, name: str, axis: int) -> tuple[UOp, int]:
        """This tensor with at least one axis, and that axis counted from the front."""
        return self.uop.reshape(self.shape or (1,)), as_axis(name, axis, self.shape)

    def _scanned(self, value: UOp) -> Self:
        dtype = floating(self.dtype) if self.is_floating_point() else value.dtype
        return self._result(value.cast(dtype).reshape(self.shape))

    def cumsum(self, axis: int = 0, *, dim: int = same_as("axis")) -> Self:
        """The running sum along an axis.

        >>> Tensor([1, 2, 3]).cumsum().tolist()
        [1, 3, 6]
        """
        x, axis = self._along("cumsum", axis)
        return self._scanned(tensors.scan(x.cast(accumulator_dtype(x.dtype)), Ops.ADD, axis))

    def cumprod(self, axis: int = 0, *, dim: int = same_as("axis")) -> Self:
        """The running product along an axis."""
        x, axis = self._along("cumprod", axis)
        # Every factor's rounding stays in a product, in whatever order they are multiplied.
        wide = dtypes.float64 if self.is_floating_point() else accumulator_dtype(x.dtype)
        return self._scanned(tensors.scan(x.cast(wide), Ops.MUL, axis))

    def _running(self, name: str, op: Ops, axis: int) -> Ranked[Self]:
        x, axis = self._along(name, axis)
        plain = tensors.stop_gradient(x)
        leads = plain.eq(tensors.scan(plain, op, axis)) | plain.ne(plain)
        latest = leads.where(positions(x, [axis]), 0)
        places = tensors.scan(latest, Ops.MAX, axis)
        values = tensors.gather(x, places, axis)
        return Ranked(*(self._result(x.reshape(self.shape)) for x in (values, places)))

    def cummax(self, axis: int = 0, *, dim: int = same_as("axis")) -> Ranked[Self]:
        """The running maximum along an axis, and where it last stood."""
        return self._running("cummax", Ops.MAX, axis)

    def cummin(self, axis: int = 0, *, dim: int = same_as("axis")) -> Ranked[Self]:
        """The running minimum along an axis, and where it last stood."""
        return self._running("cummin", Ops.MIN, axis)

    def logcumsumexp(self, axis: int = 0, *, dim: int = same_as("axis")) -> Self:
        """`log(cumsum(exp(x)))`, without overflow."""
        x, axis = self._along("logcumsumexp", axis)
        x = x.cast(accumulator_dtype(floating(x.dtype)))
        largest = float(np.finfo(to_numpy(x.dtype)).max)
        top = tensors.scan(tensors.stop_gradient(x), Ops.MAX, axis)
        top = top.maximum(-largest).minimum(largest)
        # The sum is kept relative to the running maximum, and rescaled when that rises. It does so
        # only in whole steps, or the roundings of many factors near 1 would add up.
        level = top.alu(Ops.FLOOR)
        rescale = (tensors.shifted(level, axis, 1) - level).minimum(0.0).exp()
        total = tensors.recurrence((x - level).exp(), rescale, axis) / (top - level).exp()
        return self._result((top + total.log()).cast(floating(self.dtype)).reshape(self.shape))
