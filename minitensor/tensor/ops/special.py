"""Mathematical functions that are composed of elementwise primitives, such as `asin` and `sinh`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

from minitensor.autodiff.rules import chain
from minitensor.dtype import accumulator_dtype, dtypes, integer_of, largest_finite
from minitensor.tensor.ops.elementwise import aligned, floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.scalars import comparison_dtype, converted
from minitensor.uop import tensors
from minitensor.uop.composites import composite
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops


def _given_derivative(g: UOp, y: UOp) -> tuple[UOp, None]:
    return chain(g, y.src[2]), None


def with_derivative(x: UOp, value: UOp, derivative: UOp) -> UOp:
    """For a value whose accurate form has branches or kinks that the function itself has not."""
    return tensors.with_gradient(value, [x, derivative], _given_derivative)


@composite
def log1p(x: UOp) -> UOp:
    """`log(1 + x)`, with the rounding of that sum divided out again (Kahan)."""
    rounded = x + 1.0
    value = (rounded.eq(1.0) | x.eq(math.inf)).where(x, rounded.log() * (x / (rounded - 1.0)))
    return with_derivative(x, value, 1.0 / rounded)


@composite
def expm1(x: UOp) -> UOp:
    """`exp(x) - 1`, which near zero is `tanh(x / 2) * (exp(x) + 1)` without cancelling."""
    return with_derivative(x, (x * 0.5).alu(Ops.TANH) * (x.exp() + 1.0), x.exp())


def _is_negative(x: UOp) -> UOp:
    """By the sign bit, so -0.0 is."""
    return x.bitcast(integer_of(x.dtype.itemsize)) < 0


def _hyperbolic(x: UOp) -> tuple[UOp, UOp]:
    """sinh and cosh, each the other's derivative."""
    root = (x * 0.5).exp()  # exp(x) itself overflows before they do
    cosh = root * 0.5 * root + 0.5 / root / root
    sinh = x.alu(Ops.TANH) * cosh
    return with_derivative(x, sinh, cosh), with_derivative(x, cosh, sinh)


def _asinh(x: UOp) -> UOp:
    size = x.abs()
    hypotenuse = (size > 1e9).where(size, (x * x + 1.0).sqrt())
    value = (size > 1e9).where(size.log() + math.log(2), log1p(size + x * x / (hypotenuse + 1.0)))
    return with_derivative(x, _is_negative(x).where(-value, value), 1.0 / hypotenuse)


def _acosh(x: UOp) -> UOp:
    root = (x - 1.0).sqrt() * (x + 1.0).sqrt()
    value = (x > 1e9).where(x.log() + math.log(2), log1p(x - 1.0 + root))
    return with_derivative(x, value, 1.0 / (x > 1e9).where(x, (x * x - 1.0).sqrt()))


def _asin(x: UOp) -> UOp:
    cosine = ((1.0 - x) * (1.0 + x)).sqrt()
    return with_derivative(x, (x / cosine).alu(Ops.ATAN), 1.0 / cosine)


def _acos(x: UOp) -> UOp:
    value = ((1.0 - x) / (1.0 + x)).sqrt().alu(Ops.ATAN) * 2.0
    return with_derivative(x, value, -1.0 / ((1.0 - x) * (1.0 + x)).sqrt())


def _atan2_gradient(g: UOp, angle: UOp) -> tuple[UOp, UOp]:
    y, x = angle.src[1:]
    square = x * x + y * y
    inverse = square.eq(0.0).where(0.0, 1.0 / square)
    return chain(g, x * inverse), chain(g, -y * inverse)


def _atan2(y: UOp, x: UOp) -> UOp:
    # Two zeros or two infinities have no quotient, and still have an angle.
    slope = y.abs().eq(x.abs()).where(y.ne(0.0).cast(y.dtype), y.abs() / x.abs())
    angle = slope.alu(Ops.ATAN)
    angle = _is_negative(x).where(math.pi - angle, angle)
    return tensors.with_gradient(_is_negative(y).where(-angle, angle), [y, x], _atan2_gradient)


class Special(OpsMixin):
    def _function(self, function: Callable[[UOp], UOp]) -> Self:
        """Applies a composite in at least float32, and rounds once."""
        dtype = floating(self.dtype)
        return self._result(function(self.uop.cast(accumulator_dtype(dtype))).cast(dtype))

    def log10(self) -> Self:
        """The logarithm to base 10."""
        return self._function(lambda x: x.log() / math.log(10))

    def log1p(self) -> Self:
        """`log(1 + self)`, which is accurate near zero."""
        return self._function(log1p)

    def expm1(self) -> Self:
        """`exp(self) - 1`, which is accurate near zero."""
        return self._function(expm1)

    def tan(self) -> Self:
        """The tangent."""
        return self._function(lambda x: x.alu(Ops.SIN) / x.alu(Ops.COS))

    def asin(self) -> Self:
        """The inverse sine."""
        return self._function(_asin)

    def acos(self) -> Self:
        """The inverse cosine."""
        return self._function(_acos)

    def atan(self) -> Self:
        """The inverse tangent."""
        return self._unary(Ops.ATAN)

    def atan2(self, other: Any) -> Self:
        """The angle of the point `(other, self)`, from minus pi to pi."""
        dtype, (y, x) = self._operands("atan2", self, other, as_float=True)
        return self._result(_atan2(y, x).cast(dtype), other)

    def sinh(self) -> Self:
        """The hyperbolic sine."""
        return self._function(lambda x: _hyperbolic(x)[0])

    def cosh(self) -> Self:
        """The hyperbolic cosine."""
        return self._function(lambda x: _hyperbolic(x)[1])

    def asinh(self) -> Self:
        """The inverse hyperbolic sine."""
        return self._function(_asinh)

    def acosh(self) -> Self:
        """The inverse hyperbolic cosine."""
        return self._function(_acosh)

    def atanh(self) -> Self:
        """The inverse hyperbolic tangent."""
        return self._function(lambda x: (log1p(x) - log1p(-x)) * 0.5)

    def fmod(self, x: Any) -> Self:
        """The remainder, with the sign of the dividend as in C."""
        dtype, (a, b) = self._operands("fmod", self, x)
        if dtype.kind == "float":
            return self._result(a.alu(Ops.REM, b).cast(dtype), x)
        if dtype is dtypes.bool:
            dtype, a, b = dtypes.default_int, a.cast(dtypes.default_int), b.cast(dtypes.default_int)
        rest = a % b
        return self._result(
            (rest.ne(0) & (rest < 0).ne(a < 0)).where(rest - b, rest).cast(dtype), x
        )

    def copysign(self, other: Any) -> Self:
        """These magnitudes with the signs of `other`."""
        dtype, (a, b) = self._operands("copysign", self, other, as_float=True)
        return self._result(_is_negative(b).where(-a.abs(), a.abs()).cast(dtype), other)

    def logaddexp(self, other: Any) -> Self:
        """`log(exp(self) + exp(other))`, without overflow."""
        dtype, (a, b) = self._operands("logaddexp", self, other, as_float=True)
        high, low = (a < b).where(b, a), (a < b).where(a, b)
        gap = (a.eq(b) & a.abs().eq(math.inf)).where(0.0, low - high)
        return self._result((high + log1p(gap.exp())).cast(dtype), other)

    def nan_to_num(
        self, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
    ) -> Self:
        """Replaces NaN and the infinities; these by the largest finite values, unless given."""
        if not self.is_floating_point():
            return self.clone()
        x, largest = self.uop, largest_finite(self.dtype)
        high = x.eq(math.inf).where(largest if posinf is None else float(posinf), x)
        low = x.eq(-math.inf).where(-largest if neginf is None else float(neginf), high)
        return self._result(x.ne(x).where(0.0 if nan is None else float(nan), low))

    def isclose(
        self, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Self:
        """Whether `|self - other| <= atol + rtol * |other|`, or they are the same infinity."""
        pair = [self.uop, self._operand("isclose", other)]
        a, b = aligned("isclose", *(converted("isclose", x, comparison_dtype(pair)) for x in pair))
        wide = accumulator_dtype(a.dtype) if a.dtype.kind == "float" else dtypes.float64
        if dtypes.is_int(a.dtype):  # a float64 cannot tell large neighbours apart
            gap = (a.maximum(b) - a.minimum(b)).cast(integer_of(a.dtype.itemsize, False)).cast(wide)
        else:
            gap = (a.cast(wide) - b.cast(wide)).abs()
        near = a.eq(b) | ((gap <= b.cast(wide).abs() * rtol + atol) & (gap < math.inf))
        return self._result(near | (a.ne(a) & b.ne(b)) if equal_nan else near, other)
