"""Running sums, products and extremes. Each takes time in proportion to the elements."""

from __future__ import annotations

from typing import Self

from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.tensor.data import as_axis
from minitensor.tensor.elementwise import floating
from minitensor.tensor.reduce import Reductions, positions
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops


class Scans(Reductions):
    def _along(self, name: str, axis: int) -> tuple[UOp, int]:
        """This tensor with at least one axis, and that axis counted from the front."""
        return self.uop.reshape(self.shape or (1,)), as_axis(name, axis, self.shape)

    def _wide_along(self, name: str, axis: int) -> tuple[UOp, int]:
        """A scan has one accumulator, so as in PyTorch floats run in float64."""
        x, axis = self._along(name, axis)
        wide = dtypes.float64 if self.is_floating_point() else accumulator_dtype(x.dtype)
        return x.cast(wide), axis

    def _scanned(self, value: UOp) -> Self:
        return self._result(
            value.cast(self.dtype if self.is_floating_point() else value.dtype).reshape(self.shape)
        )

    def cumsum(self, axis: int = 0) -> Self:
        """The running sum along an axis.

        >>> Tensor([1, 2, 3]).cumsum().tolist()
        [1, 3, 6]
        """
        x, axis = self._wide_along("cumsum", axis)
        return self._scanned(tensors.scan(x, Ops.ADD, axis))

    def cumprod(self, axis: int = 0) -> Self:
        """The running product along an axis."""
        x, axis = self._wide_along("cumprod", axis)
        return self._scanned(tensors.scan(x, Ops.MUL, axis))

    def _running(self, name: str, op: Ops, axis: int) -> tuple[Self, Self]:
        x, axis = self._along(name, axis)
        plain = x.detach()
        leads = plain.eq(tensors.scan(plain, op, axis)) | plain.ne(plain)
        latest = leads.where(positions(x, [axis]), 0)
        places = tensors.scan(latest, Ops.MAX, axis)
        values = tensors.gather(x, places, axis)
        return self._result(values.reshape(self.shape)), self._result(places.reshape(self.shape))

    def cummax(self, axis: int = 0) -> tuple[Self, Self]:
        """The running maximum along an axis, and where it last stood."""
        return self._running("cummax", Ops.MAX, axis)

    def cummin(self, axis: int = 0) -> tuple[Self, Self]:
        """The running minimum along an axis, and where it last stood."""
        return self._running("cummin", Ops.MIN, axis)

    def logcumsumexp(self, axis: int = 0) -> Self:
        """`log(cumsum(exp(x)))`, without overflow."""
        x, axis = self._along("logcumsumexp", axis)
        x = x.cast(dtypes.float64)
        # The sum is kept relative to the running maximum, and rescaled when that rises.
        top = tensors.scan(x.detach(), Ops.MAX, axis).maximum(-1e300).minimum(1e300)
        rescale = (tensors.shifted(top, axis, 1) - top).minimum(0.0).exp()
        total = tensors.recurrence((x - top).exp(), rescale, axis)
        return self._result((top + total.log()).cast(floating(self.dtype)).reshape(self.shape))
