"""Elementwise arithmetic, with broadcasting and type promotion."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from minitensor.dtype import (
    DType,
    DTypeLike,
    accumulator_dtype,
    arithmetic_dtype,
    dtypes,
    integer_of,
    to_dtype,
)
from minitensor.errors import DTypeError, ShapeError
from minitensor.tensor.arguments import broadcast_shape, static_size
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.options import require_choice
from minitensor.tensor.scalars import (
    RANK,
    as_limit,
    comparison_dtype,
    converted,
    extent,
    holds,
    is_number,
    is_ordinary,
    require_held,
    result_dtype,
    working_dtype,
)
from minitensor.tensor.spellings import same_as
from minitensor.uop import tensors
from minitensor.uop.node import Operand, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS

# On bools, as in NumPy and PyTorch.
_LOGICAL = {Ops.ADD: Ops.OR, Ops.MUL: Ops.AND, Ops.MAX: Ops.OR, Ops.MIN: Ops.AND}
_BITWISE = (Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR)
# On integers, the low bits of their result depend only on the low bits of their operands.
_MODULAR = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.AND, Ops.OR, Ops.XOR)


def floating(dtype: DType) -> DType:
    return arithmetic_dtype(dtype) if dtype.kind == "float" else dtypes.default_float


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, x: getattr(self, name)(x, reverse=True)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def apply(self: Elementwise, x: Any) -> Elementwise:
        result = getattr(self, name)(x).uop
        if result.shape != self.shape:
            raise ShapeError(f"{name}: cannot write shape {result.shape} into shape {self.shape}")
        if RANK[result.dtype.kind] > RANK[self.dtype.kind]:
            raise DTypeError(f"{name}: cannot write {result.dtype} into {self.dtype} in place")
        self._write_in_place(result.cast(self.dtype), x)
        return self

    return apply


class Elementwise(OpsMixin):
    def _operands(
        self, name: str, *values: Any, as_float: builtins.bool = False
    ) -> tuple[DType, list[UOp]]:
        """The dtype of the result, and the values as aligned nodes of the dtype to compute in."""
        operands = [self._operand(name, value) for value in values]
        dtype = floating(result_dtype(operands)) if as_float else result_dtype(operands)
        wide = working_dtype(dtype, operands)
        wide = accumulator_dtype(wide) if as_float else wide
        return dtype, aligned(name, *(converted(name, x, wide) for x in operands))

    def _operand(self, name: str, value: Any) -> Any:
        if isinstance(value, Core):
            return value.uop
        if isinstance(value, np.generic):
            return value.item()
        is_scalar = isinstance(value, builtins.int | builtins.float | UOp)
        return value if is_scalar else self._as_tensor(name, value).uop

    def _binary(self, name: str, op: Ops, x: Any, reverse: builtins.bool = False) -> Self:
        a = self.uop
        if a.dtype is dtypes.float32 and op not in _BITWISE:  # most calls, with nothing to promote
            b = UOp.const(x, a.dtype) if is_ordinary(x) else type(x) is type(self) and x.uop
            if b is not False and b.dtype is a.dtype:
                if b.shape not in (a.shape, ()) or b.device not in (a.device, None):
                    a, b = aligned(name, a, b)
                return self._result(b.alu(op, a) if reverse else a.alu(op, b), x)
        other = self._operand(name, x)
        if op in COMPARISONS:
            return self._result(_compare(name, op, *((other, a) if reverse else (a, other))), x)
        dtype, a, b = _arithmetic_operands(name, op, *((other, a) if reverse else (a, other)))
        op = _LOGICAL.get(op, op) if dtype is dtypes.bool else op
        return self._result(a.alu(op, b).cast(dtype), x)

    def _unary(self, op: Ops) -> Self:
        x, dtype = self.uop, floating(self.dtype)
        x = x if x.dtype is dtype else x.cast(accumulator_dtype(dtype))
        return self._result(x.alu(op).cast(dtype))

    # Casts.

    def cast(self, dtype: DTypeLike) -> Self:
        """Converts the values. Floats become integers by dropping the fraction."""
        return self._result(self.uop.cast(to_dtype(dtype)))

    def bitcast(self, dtype: DTypeLike) -> Self:
        """The same bits as another dtype. If its size differs, so does that of the last axis."""
        wanted = to_dtype(dtype)
        old, new = self.dtype.itemsize, wanted.itemsize
        fits = old == new or (
            self.shape and static_size("bitcast", self.shape[-1]) * old % new == 0
        )
        if not fits or (dtypes.bool in (wanted, self.dtype) and wanted is not self.dtype):
            raise DTypeError(f"bitcast: cannot read {self.dtype} of shape {self.shape} as {wanted}")
        if old == new:
            return self._result(self.uop.bitcast(wanted))
        # Little-endian: the first narrow element is the low end of a wide one.
        ratio, wide = max(old, new) // min(old, new), integer_of(max(old, new), signed=False)
        shape = (*self.shape[:-1], self.shape[-1] * old // max(old, new), ratio)
        shifts = tensors.iota_along(shape, self.ndim, wide) * (8 * min(old, new))
        bits = self.uop.bitcast(integer_of(old, signed=False)).cast(wide)
        if old < new:
            bits = tensors.reduce(bits.reshape(shape) << shifts, Ops.ADD, [self.ndim])
        else:
            bits = bits.reshape((*self.shape, 1)).expand(shape) >> shifts
        bits = bits.cast(integer_of(new, signed=False))
        return self._result(
            bits.bitcast(wanted).reshape((*self.shape[:-1], self.shape[-1] * old // new))
        )

    def bool(self) -> Self:
        """Cast to bool: whether each element is not zero."""
        return self.cast(dtypes.bool)

    def short(self) -> Self:
        """Cast to int16."""
        return self.cast(dtypes.int16)

    def int(self) -> Self:
        """Cast to int32."""
        return self.cast(dtypes.int32)

    def long(self) -> Self:
        """Cast to int64."""
        return self.cast(dtypes.int64)

    def half(self) -> Self:
        """Cast to float16."""
        return self.cast(dtypes.float16)

    def bfloat16(self) -> Self:
        """Cast to bfloat16."""
        return self.cast(dtypes.bfloat16)

    def float(self) -> Self:
        """Cast to float32."""
        return self.cast(dtypes.float32)

    def double(self) -> Self:
        """Cast to float64."""
        return self.cast(dtypes.float64)

    # One operand.

    def neg(self) -> Self:
        """`-self`; for bools, the opposite."""
        return self.logical_not() if self.dtype is dtypes.bool else self._result(-self.uop)

    def logical_not(self) -> Self:
        """Whether each element is zero."""
        return self.eq(False)

    def bitwise_not(self) -> Self:
        """`~self`."""
        return self._binary("bitwise_not", Ops.XOR, True if self.dtype is dtypes.bool else -1)

    def abs(self) -> Self:
        """The absolute value."""
        if self.is_floating_point():
            return self._unary(Ops.ABS)
        return self.maximum(-self) if self.dtype.kind == "int" else self.clone()

    def sign(self) -> Self:
        """-1, 0 or 1, in this tensor's dtype; NaN for NaN."""
        direction = (self > 0).cast(self.dtype) - (self < 0).cast(self.dtype)
        # Through floor, whose gradient is zero, so that the result keeps a history.
        return self.isnan().where(self.floor(), direction.cast(self.dtype))

    def reciprocal(self) -> Self:
        """`1 / self`."""
        return self.div(1, reverse=True)

    def square(self) -> Self:
        """`self * self`."""
        return self.mul(self)

    def sqrt(self) -> Self:
        """The square root."""
        return self._unary(Ops.SQRT)

    def rsqrt(self) -> Self:
        """`1 / sqrt(self)`."""
        return self._function(lambda x: 1.0 / x.sqrt())

    def exp(self) -> Self:
        """`e ** self`."""
        return self._unary(Ops.EXP)

    def exp2(self) -> Self:
        """`2 ** self`."""
        return self._unary(Ops.EXP2)

    def log(self) -> Self:
        """The natural logarithm."""
        return self._unary(Ops.LOG)

    def log2(self) -> Self:
        """The logarithm to base 2."""
        return self._unary(Ops.LOG2)

    def sin(self) -> Self:
        """The sine."""
        return self._unary(Ops.SIN)

    def cos(self) -> Self:
        """The cosine."""
        return self._unary(Ops.COS)

    def tanh(self) -> Self:
        """The hyperbolic tangent."""
        return self._unary(Ops.TANH)

    def erf(self) -> Self:
        """The error function."""
        return self._unary(Ops.ERF)

    def floor(self) -> Self:
        """Rounded down."""
        return self._unary(Ops.FLOOR) if self.is_floating_point() else self.clone()

    def ceil(self) -> Self:
        """Rounded up."""
        return self.neg().floor().neg()

    def round(self) -> Self:
        """To the nearest integer; halves go to the even one."""
        return self._unary(Ops.ROUND) if self.is_floating_point() else self.clone()

    def trunc(self) -> Self:
        """Rounded towards zero."""
        return (self < 0).where(self.ceil(), self.floor())

    def isnan(self) -> Self:
        """Whether each element is NaN."""
        return self.ne(self)

    def isinf(
        self, detect_positive: builtins.bool = True, detect_negative: builtins.bool = True
    ) -> Self:
        """Whether each element is infinite, with one of the chosen signs."""
        return (self.eq(math.inf) & detect_positive) | (self.eq(-math.inf) & detect_negative)

    def isfinite(self) -> Self:
        """Whether each element is neither infinite nor NaN."""
        return self.abs() < math.inf

    # Two operands. With `reverse`, this tensor is the second.

    def add(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self + x`."""
        return self._binary("add", Ops.ADD, x, reverse)

    def sub(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self - x`."""
        return self._binary("sub", Ops.SUB, x, reverse)

    def mul(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self * x`."""
        return self._binary("mul", Ops.MUL, x, reverse)

    def div(self, x: Any, reverse: builtins.bool = False, rounding_mode: str | None = None) -> Self:
        """True division, or with `rounding_mode` "floor" or "trunc" a whole quotient.

        >>> (Tensor([-7, 7]) // Tensor([2, 0])).tolist()
        [-4, 0]
        """
        if rounding_mode is None:
            return self._binary("div", Ops.DIV, x, reverse)
        require_choice("div", (None, "floor", "trunc"), rounding_mode=rounding_mode)
        if rounding_mode == "floor":
            return self._binary("div", Ops.FLOORDIV, x, reverse)
        pair = (self.uop, self._operand("div", x))
        dtype, a, b = _arithmetic_operands("div", Ops.FLOORDIV, *(pair[::-1] if reverse else pair))
        if dtype.kind == "float":
            wide = accumulator_dtype(a.dtype)
            return self._result(a.cast(wide) / b.cast(wide), x).trunc().cast(dtype)
        floored = a // b
        return self._result((floored + ((floored < 0) & (a % b).ne(0))).cast(dtype), x)

    def idiv(self, x: Any, reverse: builtins.bool = False) -> Self:
        """The quotient rounded towards zero."""
        return self.div(x, reverse, "trunc")

    def mod(self, x: Any, reverse: builtins.bool = False) -> Self:
        """The remainder, with the sign of the divisor as in Python."""
        return self._binary("mod", Ops.MOD, x, reverse)

    def pow(self, x: Any, reverse: builtins.bool = False) -> Self:
        """A power. Small whole exponents are multiplied out."""
        other = self._operand("pow", x)
        dtype = result_dtype([self.uop, other])
        if not reverse and not isinstance(other, UOp):
            if other == 0.5:
                return self.sqrt()
            if other in range(-8, 0) and dtype.kind == "float":
                return self.reciprocal().pow(-other)
            if other in range(1, 9):
                factors = [self.cast(dtype)] * builtins.int(other)
                return functools.reduce(Elementwise.mul, factors).clone()
        if dtype.kind == "float":
            if not reverse and isinstance(other, builtins.int) and builtins.abs(other) > 1 << 24:
                # In float32 it would be even, and a negative base would lose its sign.
                return self.double()._binary("pow", Ops.POW, x).cast(dtype)
            return self._binary("pow", Ops.POW, x, reverse)
        base, exponent = (other, self.uop) if reverse else (self.uop, other)
        return self._result(_integer_power(converted("pow", base, dtype), exponent), x)

    def maximum(self, x: Any) -> Self:
        """The larger of each pair; NaN if either is."""
        return self._binary("maximum", Ops.MAX, x)

    def minimum(self, x: Any) -> Self:
        """The smaller of each pair; NaN if either is."""
        return self._binary("minimum", Ops.MIN, x)

    def bitwise_and(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self & x`."""
        return self._binary("bitwise_and", Ops.AND, x, reverse)

    def bitwise_or(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self | x`."""
        return self._binary("bitwise_or", Ops.OR, x, reverse)

    def bitwise_xor(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self ^ x`."""
        return self._binary("bitwise_xor", Ops.XOR, x, reverse)

    def lshift(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self << x`. A shift by the dtype's width or more gives zero."""
        return self._binary("lshift", Ops.SHL, x, reverse)

    def rshift(self, x: Any, reverse: builtins.bool = False) -> Self:
        """`self >> x`, which keeps the sign."""
        return self._binary("rshift", Ops.SHR, x, reverse)

    def eq(self, x: Any) -> Self:
        """`self == x`, element by element."""
        return self._binary("eq", Ops.CMPEQ, x)

    def ne(self, x: Any) -> Self:
        """`self != x`, element by element."""
        return self._binary("ne", Ops.CMPNE, x)

    def _floordiv(self, x: Any, reverse: builtins.bool = False) -> Self:
        return self.div(x, reverse, "floor")

    # Three operands.

    def where(self, x: Any, y: Any) -> Self:
        """`x` where this tensor is true, and `y` elsewhere."""
        choices = [self._operand("where", value) for value in (x, y)]
        dtype = result_dtype(choices)
        nodes = (converted("where", choice, dtype) for choice in choices)
        mask, yes, no = aligned("where", self.uop.cast(dtypes.bool), *nodes)
        return self._result(mask.where(yes, no), x, y)

    def masked_fill(self, mask: Self, value: Any) -> Self:
        """`value` where `mask` is true, and this tensor elsewhere."""
        return self._as_tensor("masked_fill", mask).where(value, self)

    def clamp(
        self,
        min_: Any = None,
        max_: Any = None,
        *,
        min: Any = same_as("min_"),
        max: Any = same_as("max_"),
    ) -> Self:
        """Limits the values. At a limit itself the gradient passes, and NaN stays NaN."""
        if min_ is None and max_ is None:
            raise ShapeError("clamp: needs min or max")
        limits = [None if x is None else self._operand("clamp", x) for x in (min_, max_)]
        dtype = result_dtype([self.uop, *(x for x in limits if x is not None)])
        value = self.uop.cast(dtype)
        for limit, is_upper in zip(limits, (False, True), strict=True):
            if limit is not None:
                edge = converted("clamp", as_limit(limit, dtype, is_upper), dtype)
                value, edge = aligned("clamp", value, edge)
                is_within = value <= edge if is_upper else value >= edge
                value = (is_within | value.ne(value)).where(value, edge)
        return self._result(value, min_, max_)

    clip = clamp

    def lerp(self, end: Any, weight: Any) -> Self:
        """`self + (end - self) * weight`."""
        dtype, (a, b, w) = self._operands("lerp", self, end, weight, as_float=True)
        return self._result(tensors.lerp(a, b, w).cast(dtype), end, weight)

    # Operators.

    def __eq__(self, x: object) -> Self:  # type: ignore[override]
        return NotImplemented if x is None or isinstance(x, str) else self.eq(x)

    def __ne__(self, x: object) -> Self:  # type: ignore[override]
        return NotImplemented if x is None or isinstance(x, str) else self.ne(x)

    def __lt__(self, x: Any) -> Self:
        return self._binary("lt", Ops.CMPLT, x)

    def __le__(self, x: Any) -> Self:
        return self._binary("le", Ops.CMPLE, x)

    def __gt__(self, x: Any) -> Self:
        return self._binary("gt", Ops.CMPLT, x, reverse=True)

    def __ge__(self, x: Any) -> Self:
        return self._binary("ge", Ops.CMPLE, x, reverse=True)

    __hash__ = Core.__hash__
    __neg__, __pos__, __invert__, __abs__ = neg, Core.clone, bitwise_not, abs
    __add__ = add
    __sub__ = sub
    __mul__ = mul
    __truediv__ = div
    __floordiv__ = _floordiv
    __mod__ = mod
    __pow__ = pow
    __and__ = bitwise_and
    __or__ = bitwise_or
    __xor__ = bitwise_xor
    __lshift__ = lshift
    __rshift__ = rshift
    __radd__, __iadd__ = _reflected("add"), _in_place("add")
    __rsub__, __isub__ = _reflected("sub"), _in_place("sub")
    __rmul__, __imul__ = _reflected("mul"), _in_place("mul")
    __rtruediv__, __itruediv__ = _reflected("div"), _in_place("div")
    __rfloordiv__, __ifloordiv__ = _reflected("_floordiv"), _in_place("_floordiv")
    __rmod__, __imod__ = _reflected("mod"), _in_place("mod")
    __rpow__, __ipow__ = _reflected("pow"), _in_place("pow")
    __rand__, __iand__ = _reflected("bitwise_and"), _in_place("bitwise_and")
    __ror__, __ior__ = _reflected("bitwise_or"), _in_place("bitwise_or")
    __rxor__, __ixor__ = _reflected("bitwise_xor"), _in_place("bitwise_xor")
    __rlshift__, __ilshift__ = _reflected("lshift"), _in_place("lshift")
    __rrshift__, __irshift__ = _reflected("rshift"), _in_place("rshift")
    __rmatmul__, __imatmul__ = _reflected("matmul"), _in_place("matmul")


def aligned(name: str, *nodes: UOp) -> list[UOp]:
    """Operands in one shape, except for scalars, which every elementwise op takes as they are."""
    check_devices(name, *nodes)
    shape = broadcast_shape(name, *(node.shape for node in nodes))
    return [tensors.broadcast(node, shape) if node.shape else node for node in nodes]


def _arithmetic_operands(name: str, op: Ops, a: Operand, b: Operand) -> tuple[DType, UOp, UOp]:
    """The dtype of `a op b`, and both as aligned nodes of the dtype to compute it in."""
    dtype = result_dtype([a, b])
    if op in _BITWISE and dtype.kind == "float":
        raise DTypeError(f"{name}: needs integers or bools, got {dtype}")
    if op in (Ops.DIV, Ops.POW):
        dtype = floating(dtype)
    elif dtype is dtypes.bool and op not in _LOGICAL and op not in _BITWISE[:3]:
        dtype = dtypes.default_int
    if op in (Ops.MAX, Ops.MIN):
        wide, (a, b) = dtype, (as_limit(x, dtype, is_upper=op is Ops.MIN) for x in (a, b))
    elif op in _MODULAR and dtype.kind != "float":
        wide = dtype
        if any(isinstance(x, UOp) and x.dtype is dtypes.bool for x in (a, b)):
            for x in (a, b):  # as in `mask * n`, where it is the number that gives the dtype
                require_held(name, x, dtype)
        a, b = (x.cast(dtype) if isinstance(x, UOp) else UOp.const(x, dtype) for x in (a, b))
    else:
        # Refused: a number beyond an integer dtype that can carry the result beyond it too.
        if op is not Ops.MOD:
            require_held(name, a, dtype)
        if op in (Ops.FLOORDIV, Ops.MOD) and (
            extent(b)[0] < 0 if dtype.kind == "uint" else op is Ops.MOD
        ):
            require_held(name, b, dtype)
        wide = working_dtype(dtype, [a, b])
    a, b = aligned(name, converted(name, a, wide), converted(name, b, wide))
    return dtype, a, b


def _compare(name: str, op: Ops, a: Operand, b: Operand) -> UOp:
    """Compares by value, also where no integer dtype holds both operands."""
    dtype = comparison_dtype([a, b])
    if not dtypes.is_int(dtype) or (holds(dtype, a) and holds(dtype, b)):
        x, y = aligned(name, converted(name, a, dtype), converted(name, b, dtype))
        return x.alu(op, y)
    # One of them can be below or above the dtype's range, and where it is, that decides.
    bits = (x.cast(dtype) if isinstance(x, UOp) else UOp.const(x, dtype) for x in (a, b))
    x, y, side_x, side_y = aligned(name, *bits, _side_of(a, dtype), _side_of(b, dtype))
    return side_x.eq(side_y).where(x.alu(op, y), side_x.alu(op, side_y))


def _side_of(x: Operand, dtype: DType) -> UOp:
    """-1 where `x` is below the range of a 64-bit dtype, 1 where it is above, and 0 within it."""
    if not isinstance(x, UOp):
        return UOp.const((x > dtype.max) - (x < dtype.min), dtypes.int32)
    return UOp.const(0, dtypes.int32) if holds(dtype, x) else (x < 0).where(-1, 0)


def _integer_power(base: UOp, exponent: Operand) -> UOp:
    """By squaring, once for each bit that the exponent can have. It keeps its own dtype."""
    low, high = map(int, extent(exponent))
    places = range(max(high, 1).bit_length())
    if isinstance(exponent, UOp):
        is_plain = dtypes.is_int(exponent.dtype) and not is_number(exponent)
        base, whole = aligned("pow", base, exponent if is_plain else exponent.cast(dtypes.int64))
        bits, is_negative = [(whole >> at & 1).ne(0) for at in places], whole < 0
    else:
        bits, is_negative = [UOp.const(bool(high >> at & 1)) for at in places], UOp.const(high < 0)
    if base.dtype is dtypes.bool:
        return base | ~bits[0]
    result, factor = UOp.const(1, base.dtype), base
    for bit in bits:
        result, factor = bit.where(result * factor, result), factor * factor
    if low >= 0:
        return result
    # As in PyTorch, a negative power drops its fraction, which leaves only those of 1 and -1.
    is_unit = base.eq(1) | base.eq(-1) if base.dtype.kind == "int" else base.eq(1)
    return (is_negative & ~is_unit).where(0, result)
