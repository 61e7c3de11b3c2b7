"""Constructors such as `zeros`, `arange` and `eye`.

Without `device=`, the result goes to whichever device it is used on.
"""

from __future__ import annotations

import math
from typing import Any, Self

from minitensor.base.mesh import DeviceLike
from minitensor.dtype import DType, DTypeLike, Scalar, dtypes, scalar_dtype, to_dtype
from minitensor.errors import DTypeError, ShapeError
from minitensor.tensor.arguments import as_number, as_shape, as_size, from_numpy_scalar
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.scalars import holds, require_held
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, upper


def float_or(dtype: DTypeLike | None) -> DType:
    return dtypes.default_float if dtype is None else to_dtype(dtype)


class Creation(OpsMixin):
    @classmethod
    def empty(
        cls,
        *shape: Any,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """A tensor whose values are unspecified."""
        uop = tensors.empty(as_shape("empty", shape), float_or(dtype))
        return cls(uop, device, requires_grad=requires_grad)

    @classmethod
    def full(
        cls,
        shape: Any,
        fill_value: Scalar,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
        buffer: bool = True,
    ) -> Self:
        """One value everywhere. Any tensor can be written, so `buffer` changes nothing."""
        value = from_numpy_scalar(fill_value)
        if not isinstance(value, int | float):
            raise DTypeError(f"full: the value must be a number, got {value!r:.60}")
        wanted = scalar_dtype(value) if dtype is None else to_dtype(dtype)
        require_held("full", value, wanted)
        return cls(
            tensors.full(as_shape("full", [shape]), value, wanted), device, None, requires_grad
        )

    @classmethod
    def zeros(cls, *shape: Any, **kwargs: Any) -> Self:
        """A tensor of zeros. It takes the options of `full`."""
        return cls.full(as_shape("zeros", shape), 0.0, **kwargs)

    @classmethod
    def ones(cls, *shape: Any, **kwargs: Any) -> Self:
        """A tensor of ones. It takes the options of `full`."""
        return cls.full(as_shape("ones", shape), 1.0, **kwargs)

    def _like(self, make: Any, *args: Any, **kwargs: Any) -> Self:
        """`make(shape, ...)` with this tensor's dtype and placement, unless others are given."""
        requires_grad = kwargs.pop("requires_grad", None)
        made: Self = make(
            self.shape, *args, **{**kwargs, "dtype": kwargs.get("dtype") or self.dtype}
        )
        uop = self._placed_like_self(made.uop) if kwargs.get("device") is None else made.uop
        return type(self)(uop, requires_grad=requires_grad)

    def empty_like(self, dtype: DTypeLike | None = None, **kwargs: Any) -> Self:
        """`empty` with this tensor's shape, dtype and placement."""
        return self._like(self.empty, dtype=dtype, **kwargs)

    def full_like(self, fill_value: Scalar, dtype: DTypeLike | None = None, **kwargs: Any) -> Self:
        """`full` with this tensor's shape, dtype and placement."""
        return self._like(self.full, fill_value, dtype=dtype, **kwargs)

    def zeros_like(self, **kwargs: Any) -> Self:
        """`zeros` with this tensor's shape, dtype and placement."""
        return self.full_like(0, **kwargs)

    def ones_like(self, **kwargs: Any) -> Self:
        """`ones` with this tensor's shape, dtype and placement."""
        return self.full_like(1, **kwargs)

    @classmethod
    def arange(
        cls,
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """Values from `start`, `step` apart, that stay short of `stop`.

        >>> Tensor.arange(5, 0, -2).tolist()
        [5, 3, 1]
        """
        start, stop = (0, start) if stop is None else (start, stop)
        start, stop, step = (as_number("arange", x) for x in (start, stop, step))
        fractional = any(isinstance(x, float) for x in (start, stop, step))
        if step == 0 or (fractional and not math.isfinite((stop - start) / step)):
            raise ShapeError(f"arange: cannot count from {start} to {stop} in steps of {step}")
        steps: Dim = math.ceil((stop - start) / step) if fractional else -((start - stop) // step)
        length = as_size("arange", steps.maximum(0) if isinstance(steps, UOp) else max(steps, 0))
        wanted = to_dtype(dtype) if dtype is not None else scalar_dtype(0.0 if fractional else 0)
        # Counted in a wide type, so that each value is rounded once.
        is_huge = wanted.kind == "float" and not all(holds(dtypes.int64, x) for x in (start, stop))
        wide = dtypes.float64 if fractional or is_huge else dtypes.int64
        offset = start.cast(wide) if isinstance(start, UOp) else start
        plain = start == 0 and step == 1
        uop = tensors.iota(length, wanted) if plain else tensors.iota(length, wide) * step + offset
        if upper(length):
            require_held("arange", start, wanted)
            # Of a range that may be empty, the last value is taken to be its start.
            last = (length - 1).maximum(0) if isinstance(length, UOp) else length - 1
            require_held("arange", start + last * step, wanted)
        return cls(uop.cast(wanted), device, requires_grad=requires_grad)

    @classmethod
    def eye(
        cls, n: int, m: int | None = None, dtype: DTypeLike | None = None, **kwargs: Any
    ) -> Self:
        """An `n` by `m` matrix with ones on its diagonal."""
        shape = as_shape("eye", [n, n if m is None else m])
        row, column = (tensors.iota_along(shape, axis, dtypes.int32) for axis in (0, 1))
        return cls(row.eq(column).cast(float_or(dtype)), **kwargs)

    @classmethod
    def linspace(
        cls, start: float, stop: float, steps: int, dtype: DTypeLike | None = None, **kwargs: Any
    ) -> Self:
        """`steps` evenly spaced values from `start` to `stop`, both included."""
        (count,) = as_shape("linspace", [steps])
        at, last = tensors.iota(count, dtypes.float64), max(steps - 1, 1)
        wanted, first, span = float_or(dtype), float(start), float(stop) - float(start)
        for end in (start, stop):
            require_held("linspace", end, wanted)
        # An integer dtype drops fractions, so a whole value must not come out a little short.
        values = at * span / last if dtypes.is_int(wanted) else at * (span / last)
        return cls(at.eq(last).where(float(stop), values + first).cast(wanted), **kwargs)
