"""Elementwise arithmetic, with broadcasting and type promotion."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from minitensor.dtype import DType, DTypeLike, dtypes, integer_of, promote, scalar_dtype, to_dtype
from minitensor.errors import DTypeError, ShapeError
from minitensor.tensor.arguments import broadcast_shape, from_numpy_scalar, static_size
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.options import require_choice
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS

_RANK = {"bool": 0, "uint": 1, "int": 1, "float": 2}
# On bools, as in NumPy and PyTorch.
_LOGICAL = {Ops.ADD: Ops.OR, Ops.MUL: Ops.AND, Ops.MAX: Ops.OR, Ops.MIN: Ops.AND}
_ARITHMETIC = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.DIV, Ops.POW)
_BITWISE = (Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR)


def floating(dtype: DType) -> DType:
    return dtype if dtype.kind == "float" else dtypes.default_float


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, x: getattr(self, name)(x, reverse=True)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def apply(self: Elementwise, x: Any) -> Elementwise:
        result = getattr(self, name)(x).uop
        if result.shape != self.shape:
            raise ShapeError(f"{name}: cannot write shape {result.shape} into shape {self.shape}")
        if _RANK[result.dtype.kind] > _RANK[self.dtype.kind]:
            raise DTypeError(f"{name}: cannot write {result.dtype} into {self.dtype} in place")
        self._write_in_place(result.cast(self.dtype), x)
        return self

    return apply


class Elementwise(OpsMixin):
    def _operands(
        self, name: str, *values: Any, at_least: Callable[[DType], DType] | None = None
    ) -> list[UOp]:
        """The values as nodes of one dtype. A number takes the tensors', unless it outranks it."""
        operands = [self._operand(name, value) for value in values]
        strong = [x.dtype for x in operands if isinstance(x, UOp) and x.dtype is not dtypes.index]
        dtype = functools.reduce(promote, strong, dtypes.bool)
        for x in operands:
            if not isinstance(x, UOp) or x.dtype is dtypes.index:
                weak = dtypes.default_int if isinstance(x, UOp) else scalar_dtype(x)
                dtype = weak if _RANK[weak.kind] > _RANK[dtype.kind] else dtype
        dtype = dtype if at_least is None else at_least(dtype)
        return [x.cast(dtype) if isinstance(x, UOp) else UOp.const(x, dtype) for x in operands]

    def _operand(self, name: str, value: Any) -> Any:
        if isinstance(value, Core):
            return value.uop
        if isinstance(value, np.generic):
            return value.item()
        is_scalar = isinstance(value, builtins.int | builtins.float | UOp)
        return value if is_scalar else self._as_tensor(name, value).uop

    def _binary(self, name: str, op: Ops, x: Any, reverse: builtins.bool = False) -> Self:
        a = self.uop
        if a.dtype is dtypes.float32 and op in _ARITHMETIC:  # most calls, with nothing to promote
            b = (
                UOp.const(x, a.dtype)
                if type(x) is builtins.float
                else type(x) is type(self) and x.uop
            )
            if b is not False and b.dtype is a.dtype:
                if b.shape not in ((), a.shape) or b.device not in (None, a.device):
                    a, b = aligned(name, a, b)
                return self._result(UOp(op, a.dtype, (b, a) if reverse else (a, b)), x)
        x = from_numpy_scalar(x)
        is_number = isinstance(x, builtins.int | builtins.float)
        if is_number and op in _ARITHMETIC and self.is_floating_point() and self.dtype.itemsize < 4:
            # The number may not fit 16 bits, though the result does.
            return self.float()._binary(name, op, x, reverse).cast(self.dtype)
        if isinstance(x, builtins.int) and op in (Ops.MAX, Ops.MIN) and dtypes.is_int(self.dtype):
            x = builtins.min(builtins.max(x, self.dtype.min), self.dtype.max)

        def at_least(dtype: DType) -> DType:
            if op in _BITWISE and dtype.kind == "float":
                raise DTypeError(f"{name}: needs integers or bools, got {dtype}")
            if op in (Ops.DIV, Ops.POW):
                return floating(dtype)
            if op in COMPARISONS:  # a number must not wrap round
                fits = not isinstance(x, builtins.int) or dtype.min <= x <= dtype.max
                return dtype if fits else dtypes.int64 if dtype.itemsize < 8 else dtypes.float64
            logical = op in _LOGICAL or op in _BITWISE[:3]
            return dtypes.default_int if dtype is dtypes.bool and not logical else dtype

        a, b = aligned(name, *self._operands(name, self, x, at_least=at_least))
        op = _LOGICAL.get(op, op) if a.dtype is dtypes.bool else op
        return self._result(b.alu(op, a) if reverse else a.alu(op, b), x)

    def _unary(self, op: Ops) -> Self:
        return self._result(self.uop.cast(floating(self.dtype)).alu(op))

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
        return self.sqrt().reciprocal()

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
        floored = self._binary("div", Ops.FLOORDIV, x, reverse)
        if rounding_mode == "floor":
            return floored
        if floored.is_floating_point():
            return self.div(x, reverse).trunc()
        return floored + ((floored < 0) & self.mod(x, reverse).ne(0))

    def idiv(self, x: Any, reverse: builtins.bool = False) -> Self:
        """The quotient rounded towards zero."""
        return self.div(x, reverse, "trunc")

    def mod(self, x: Any, reverse: builtins.bool = False) -> Self:
        """The remainder, with the sign of the divisor as in Python."""
        return self._binary("mod", Ops.MOD, x, reverse)

    def pow(self, x: Any, reverse: builtins.bool = False) -> Self:
        """A power. Small whole exponents are multiplied out."""
        is_number = isinstance(x, builtins.int | builtins.float) and not reverse
        base = self._result(self._operands("pow", self, x)[0]) if is_number else self
        if is_number and x == 0.5:
            return base.sqrt()
        if is_number and x in range(-8, 0) and base.is_floating_point():
            return base.reciprocal().pow(-x)
        if is_number and x in range(1, 9):
            return functools.reduce(Elementwise.mul, [base] * builtins.int(x)).clone()
        a, b = aligned("pow", *self._operands("pow", self, x))
        if a.dtype.kind == "float":
            return self._binary("pow", Ops.POW, x, reverse)
        return self._result(_integer_power(*((b, a) if reverse else (a, b))), x)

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
        mask, yes, no = aligned("where", self.uop.cast(dtypes.bool), *self._operands("where", x, y))
        return self._result(mask.where(yes, no), x, y)

    def masked_fill(self, mask: Self, value: Any) -> Self:
        """`value` where `mask` is true, and this tensor elsewhere."""
        return self._as_tensor("masked_fill", mask).where(value, self)

    def clamp(self, min_: Any = None, max_: Any = None) -> Self:
        """Limits the values. At a limit itself the gradient passes, and NaN stays NaN."""
        if min_ is None and max_ is None:
            raise ShapeError("clamp: needs min_ or max_")
        raised = self if min_ is None else ((self >= min_) | self.isnan()).where(self, min_)
        return raised if max_ is None else ((raised <= max_) | raised.isnan()).where(raised, max_)

    clip = clamp

    def lerp(self, end: Any, weight: Any) -> Self:
        """`self + (end - self) * weight`."""
        a, b, w = aligned("lerp", *self._operands("lerp", self, end, weight, at_least=floating))
        # From the nearer end, so that both ends come out exactly.
        value = (w < 0.5).where(a + (b - a) * w, b - (b - a) * (1.0 - w))
        return self._result(value, end, weight)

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


def _integer_power(base: UOp, exponent: UOp) -> UOp:
    """By squaring. Past the dtype's width only 0, 1 and -1 have powers that fit."""
    if base.dtype is dtypes.bool:
        return base | ~exponent
    result, factor = UOp.const(1, base.dtype), base
    for bit in range((8 * base.dtype.itemsize).bit_length()):
        result = (exponent >> bit & 1).ne(0).where(result * factor, result)
        factor = factor * factor
    vanishes = (exponent < 0) & base.ne(1) & base.ne(-1) | (exponent > 0) & base.eq(0)
    return vanishes.where(0, result)
