"""Transcendental functions and the random generator, as plain arithmetic on scalars or vectors.

Each serves float32 and float64, with as many terms as the type needs. The tests bound their
errors in units of the last place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from minitensor.dtype import DType, dtypes
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops


class _Format(NamedTuple):
    bits: DType
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    sin_terms: int
    atan_terms: int
    erf_terms: tuple[int, int, int]  # below 1, above it, and from where on erf rounds to 1


_FORMATS = {
    dtypes.float32: _Format(dtypes.int32, 23, 127, 7, 4, 6, 9, (6, 8, 4)),
    dtypes.float64: _Format(dtypes.int64, 52, 1023, 13, 11, 12, 21, (13, 24, 6)),
}

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = float(sum(Fraction(1, k << k) for k in range(1, 100)) - Fraction(_LN2_HIGH))


def _polynomial(x: UOp, coefficients: Sequence[float]) -> UOp:
    """`coefficients[0] + coefficients[1] * x + ...` by Horner's rule."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _with_sign_of(magnitude: UOp, source: UOp) -> UOp:
    bits = _FORMATS[source.dtype].bits
    return (magnitude.bitcast(bits) ^ (source.bitcast(bits) & bits.min)).bitcast(source.dtype)


def _nearest(x: UOp, factor: float = 1.0, offset: int = 0) -> tuple[UOp, UOp]:
    """A small `x * factor` rounded, by adding a huge number: as a float, and as an integer.

    The integer has `offset` added. Only its last bits are right, as many as an exponent has and a
    few more.
    """
    form = _FORMATS[x.dtype]
    huge = 1.5 * 2.0**form.mantissa + offset
    shifted = x + huge if factor == 1 else x.fma(factor, huge)
    return shifted - huge, shifted.bitcast(form.bits)


def _as_exponent(biased: UOp, dtype: DType) -> UOp:
    """The power of two whose exponent field has the last bits of an integer."""
    return (biased << _FORMATS[dtype].mantissa).bitcast(dtype)


def _power_of_two(exponent: UOp, dtype: DType) -> UOp:
    return _as_exponent(exponent + _FORMATS[dtype].bias, dtype)


def _exp_curve(r: float) -> float:
    """`(exp(r) - 1 - r) / r**2`."""
    return math.fsum(r ** (k - 2) / math.factorial(k) for k in range(2, 20))


def _expm1_near_zero(r: UOp) -> UOp:
    """For `|r| <= ln(2) / 2`."""
    reach, degree = math.log(2) / 2, _FORMATS[r.dtype].exp_terms - 3
    return (r * r).fma(_fitted(r, _exp_curve, -reach, reach, degree), r)


def _split_exponent(x: UOp, offset: int) -> tuple[UOp, UOp]:
    """`n + offset`, as `_nearest` gives it, and `r`, with `x = n * ln(2) + r`."""
    whole, exponent = _nearest(x, math.log2(math.e), offset)
    return exponent, whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))


def _exponential(x: UOp, per_bit: float, split: Callable[[UOp, int], tuple[UOp, UOp]]) -> UOp:
    form = _FORMATS[x.dtype]
    highest = (form.bias + 2) * per_bit
    # Computing a result that underflows is slow on some processors, so 0 stands in for it.
    vanishes = x < -(form.bias + form.mantissa + 1) * per_bit
    # Two factors, because the exponents of the tiniest and the infinite results do not fit one.
    both, rest = split(vanishes.where(0.0, (x > highest).where(highest, x)), 2 * form.bias)
    first = _as_exponent(half := both >> 1, x.dtype)
    value = _expm1_near_zero(rest).fma(first, first) * _as_exponent(both - half, x.dtype)
    return vanishes.where(0.0, value)


def exp(x: UOp) -> UOp:
    return _exponential(x, math.log(2), _split_exponent)


def exp_of_negative(x: UOp) -> UOp:
    """For `x <= 0`, in half the work. The error is small beside 1, but not beside a tiny result.

    What would be far below the normal numbers is zero, since some processors multiply those slowly.
    """
    form, per_unit = _FORMATS[x.dtype], math.log2(math.e)
    lowest = -form.bias / per_unit
    x = (x < lowest).where(lowest, x)
    whole, exponent = _nearest(x, per_unit, form.bias)
    rest = x.fma(per_unit, -whole)
    slope = _fitted(rest, _exp2_slope, -0.5, 0.5, form.exp_terms - 2)
    return slope.fma(rest, 1.0) * _as_exponent(exponent, x.dtype)


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x if x else math.log(2)


def exp2(x: UOp) -> UOp:
    def split(x: UOp, offset: int) -> tuple[UOp, UOp]:
        whole, exponent = _nearest(x, 1.0, offset)
        return exponent, (x - whole) * math.log(2)

    return _exponential(x, 1.0, split)


def fast_power(x: UOp, bits_per_unit: float) -> UOp:
    """`2 ** (x * bits_per_unit)` in float32. The hardware does the exponent's fraction."""
    form, high = _FORMATS[x.dtype], float(np.float32(bits_per_unit))
    # What the limit cuts off stays in the fraction, which then overflows or vanishes.
    limit = form.bias - 1.0
    whole, exponent = _nearest((x * high).maximum(-limit).minimum(limit))
    fraction = x.fma(high, -whole)
    if high != bits_per_unit:
        fraction = x.fma(bits_per_unit - high, fraction)
    return fraction.alu(Ops.EXP2_FAST) * _power_of_two(exponent, x.dtype)


def tanh(x: UOp) -> UOp:
    size = x.abs()
    exponent, rest = _split_exponent((size > 20.0).where(20.0, size) * 2.0, _FORMATS[x.dtype].bias)
    scale = _as_exponent(exponent, x.dtype)
    expm1 = _expm1_near_zero(rest).fma(scale, scale - 1.0)
    return _with_sign_of(expm1 / (expm1 + 2.0), x)


def _split_mantissa(x: UOp) -> tuple[UOp, UOp]:
    """`n` and `f` with `x = (1 + f) * 2**n`, where `1 + f` is within a factor sqrt(2) of 1."""
    form = _FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - form.bias)
    bits = tiny.where(x * 2.0**form.mantissa, x).bitcast(form.bits)
    lowest = (form.bias - 1 << form.mantissa) + int((math.sqrt(2) - 1) * 2**form.mantissa)
    exponent = (bits - lowest) >> form.mantissa
    f = (bits - (exponent << form.mantissa)).bitcast(x.dtype) - 1.0
    count = exponent.cast(dtypes.int32).cast(x.dtype)
    return tiny.where(count - form.mantissa, count), f


def _logarithm(x: UOp, combine: Callable[[UOp, UOp], UOp]) -> UOp:
    """`combine(n, log(1 + f))`, for the parts of `x`."""
    form, (count, f) = _FORMATS[x.dtype], _split_mantissa(x)
    # log(1 + f) = 2 atanh(s) = 2s + 2s^3/3 + ..., and 2s = f - s f.
    s = f / (f + 2.0)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    return _where_positive(x, combine(count, s.fma(series - f, f)))


def _where_positive(x: UOp, value: UOp) -> UOp:
    """`value` if `x` is positive and finite, or else the logarithm of `x`."""
    special = x.eq(0.0).where(-math.inf, (x < 0.0).where(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).where(value, special)


def log(x: UOp) -> UOp:
    return _logarithm(x, lambda n, rest: n.fma(_LN2_HIGH, n.fma(_LN2_LOW, rest)))


def log2(x: UOp) -> UOp:
    return _logarithm(x, lambda n, rest: rest.fma(math.log2(math.e), n))


class _Pair(NamedTuple):
    """About 35 bits in two float32, for GPUs. `high` has 12 bits, so its products are exact."""

    high: UOp
    low: UOp

    @staticmethod
    def of(*terms: UOp) -> _Pair:
        """The sum of terms that come largest first."""
        rough = sum(terms[1:], terms[0]).bitcast(dtypes.int32)
        high = ((rough + 0x800) & -0x1000).bitcast(dtypes.float32)
        return _Pair(high, sum(terms[1:], terms[0] - high))

    @staticmethod
    def constant(value: float) -> _Pair:
        unit = 2.0 ** (math.frexp(value)[1] - 12)
        high = round(value / unit) * unit
        return _Pair(UOp.const(high, dtypes.float32), UOp.const(value - high, dtypes.float32))

    def rounded(self) -> UOp:
        return self.high + self.low

    def times(self, other: _Pair) -> _Pair:
        return _Pair.of(
            self.high * other.high, self.high.fma(other.low, self.low * other.rounded())
        )


def _one_plus(exact: UOp, small: UOp) -> UOp:
    """`1 + exact + small`, in which only the last sum rounds noticeably."""
    first = exact + 1.0
    return first + ((1.0 - first) + exact + small)


def _positive_power_in_pairs(x: UOp, y: UOp) -> UOp:
    count, f = _split_mantissa(x)
    divisor = _Pair.of(UOp.const(2.0, x.dtype), f)
    rough = _Pair.of(f / (f + 2.0)).high
    s = _Pair(rough, (f - rough * divisor.high - rough * divisor.low) / (f + 2.0))
    square, third = s.times(s), _Pair.constant(1 / 3)
    tail = _polynomial(square.rounded(), [1 / k for k in range(5, 17, 2)])
    series = square.times(_Pair.of(third.high, tail.fma(square.rounded(), third.low)))
    atanh = s.times(_Pair.of(UOp.const(1.0, x.dtype), *series))
    logarithm = _Pair.of(count, *atanh.times(_Pair.constant(2 / math.log(2))))

    bits, estimate = logarithm.times(_Pair.of(y)), y * _where_positive(x, logarithm.rounded())
    whole, exponent = _nearest(bits.rounded())
    r = _Pair.of(bits.high - whole, bits.low).times(_Pair.constant(math.log(2)))
    curve = _polynomial(r.rounded(), [1 / math.factorial(k) for k in range(2, 9)])
    value = _one_plus(r.high, (r.rounded() * r.rounded()).fma(curve, r.low))
    half = exponent >> 1
    value = value * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)
    beyond = (estimate < 0.0).where(0.0, estimate * math.inf)
    return (estimate.abs() < 200.0).where(value, beyond)


def power(base: UOp, exponent: UOp, in_pairs: bool = False) -> UOp:
    """In float64 or in pairs, because the logarithm's error is multiplied by the exponent."""
    x, y = (z if in_pairs else z.cast(dtypes.float64) for z in (base, exponent))
    size = _positive_power_in_pairs(x.abs(), y) if in_pairs else exp2(y * log2(x.abs()))
    size = x.abs().eq(1.0).where(1.0, size)
    size = y.ne(y).where(x.eq(1.0).where(1.0, y), size)
    whole = y.alu(Ops.FLOOR).eq(y)
    odd = whole & (y * 0.5).alu(Ops.FLOOR).ne(y * 0.5)
    undefined = (x < 0.0) & (x > -math.inf) & ~whole
    value = undefined.where(math.nan, odd.where(_with_sign_of(size, x), size))
    return y.eq(0.0).where(1.0, value).cast(base.dtype)


@functools.cache
def _pi() -> Fraction:
    """By Machin's formula, to over 300 bits."""

    def arctan_of_inverse(n: int) -> Fraction:
        terms = (Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(70))
        return sum(terms, Fraction())

    return 16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239)


@functools.cache
def _turns_per_radian() -> list[float]:
    """1 / (2 pi) as a sum of pieces of 26 bits, whose products with 27 bits are exact."""
    rest, pieces = 1 / (2 * _pi()), []
    for position in range(1, 9):
        scale = 1 << (26 * position + 2)
        pieces.append(math.floor(rest * scale) / scale)
        rest -= Fraction(pieces[-1])
    return pieces


def _sine(x: UOp, phase: float) -> UOp:
    """The sine, `phase` turns ahead. Whole turns drop out exactly, for any `|x| < 2**150`."""
    wide = x.cast(dtypes.float64)
    halves = [wide]
    if x.dtype is dtypes.float64:
        high = (wide.bitcast(dtypes.int64) & -(1 << 26)).bitcast(dtypes.float64)
        halves = [high, wide - high]
    # Counted in half turns, so that the angle ends up near the closest zero of the sine.
    angle, flips = UOp.const(2 * phase, dtypes.float64), UOp.const(0.0, dtypes.float64)
    for piece in _turns_per_radian():
        for half in halves:
            turns = half * piece
            angle = angle + (turns - turns.alu(Ops.ROUND)) * 2.0
            whole = angle.alu(Ops.ROUND)
            angle, flips = angle - whole, flips + whole
    r = angle * math.pi
    terms = range(_FORMATS[x.dtype].sin_terms + 1)
    value = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    return (flips * 0.5).alu(Ops.FLOOR).ne(flips * 0.5).where(-value, value).cast(x.dtype)


def _turns(size: UOp) -> UOp:
    """The fraction of a turn in a float32 angle of 0.5 or more, in 64 bits (Payne and Hanek).

    The exponent picks 96 bits of 1 / (2 pi). Earlier ones give only whole turns.
    """
    bits, digits = size.bitcast(dtypes.int32), math.floor(2**199 / _pi())
    mantissa, shift = (bits & 0x7FFFFF | 0x800000).cast(dtypes.uint64), 254 - (bits >> 23)

    def word(nth: int) -> UOp:
        first, *others = (digits >> 32 * (nth + skip) & 0xFFFFFFFF for skip in range(5))
        picked = UOp.const(first, dtypes.uint32)
        for skip, other in enumerate(others, 1):
            picked = (shift >= 32 * skip).where(other, picked)
        return picked.cast(dtypes.uint64)

    within = (shift & 31).cast(dtypes.uint64) & 63
    windows = ((word(n + 1) << 32 | word(n)) >> within for n in range(3))
    low, middle, high = (mantissa * (window & 0xFFFFFFFF) for window in windows)
    return (high << 32) + middle + (low >> 32)


def _sine_in_pairs(size: UOp, quarters: int) -> UOp:
    """The sine of an angle that is not negative, so many quarter turns ahead."""
    turns, is_small = _turns(size), size < math.pi / 4
    nearest = is_small.where(0, ((turns + (1 << 61)) >> 62).cast(dtypes.int32)) + quarters
    left = (turns << 2).bitcast(dtypes.int64)  # from that quarter turn on
    digits = (((left ^ left >> 63) >> at & 0x1FFFFF).cast(dtypes.int32) for at in (42, 21, 0))
    parts = (
        x.cast(size.dtype) * 2.0 ** (at - 64) for x, at in zip(digits, (42, 21, 0), strict=True)
    )
    reduced = _Pair.of(*parts).times(_Pair.constant(math.pi / 2))
    r = _Pair(*map(is_small.where, _Pair.of(size), reduced))
    square = r.rounded() * r.rounded()
    odd = _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5)])
    even = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(2, 6)])
    sine = r.high + (square * r.rounded()).fma(odd, r.low)
    small = (square * square).fma(even, -r.low * r.low.fma(0.5, r.high))
    value = (
        (nearest & 1)
        .ne(0)
        .where(
            _one_plus(r.high * r.high * -0.5, small), ((left < 0) & ~is_small).where(-sine, sine)
        )
    )
    return (size < math.inf).where((nearest & 2).ne(0).where(-value, value), math.nan)


def sin(x: UOp, in_pairs: bool = False) -> UOp:
    return _with_sign_of(_sine_in_pairs(x.abs(), 0), x) if in_pairs else _sine(x, 0.0)


def cos(x: UOp, in_pairs: bool = False) -> UOp:
    return _sine_in_pairs(x.abs(), 1) if in_pairs else _sine(x, 0.25)


@functools.cache
def _interpolant(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    """The polynomial that meets `function` at the Chebyshev points, in powers of `x - middle`."""
    middle, radius = (low + high) / 2, (high - low) / 2
    angles = (math.pi * (k + 0.5) / (degree + 1) for k in range(degree + 1))
    points = [middle + radius * math.cos(angle) for angle in angles]
    # Newton's divided differences, in exact arithmetic.
    offsets = [Fraction(point) - Fraction(middle) for point in points]
    table = [Fraction(function(point)) for point in points]
    for order in range(1, degree + 1):
        for k in range(degree, order - 1, -1):
            table[k] = (table[k] - table[k - 1]) / (offsets[k] - offsets[k - order])
    powers = [table[-1]]
    for offset, difference in zip(offsets[-2::-1], table[-2::-1], strict=True):
        pairs = zip([difference, *powers], [*powers, Fraction()], strict=True)
        powers = [a - offset * b for a, b in pairs]
    return [float(coefficient) for coefficient in powers]


def _fitted(
    x: UOp, function: Callable[[float], float], low: float, high: float, degree: int
) -> UOp:
    return _polynomial(
        x - (low + high) / 2 if low + high else x, _interpolant(function, low, high, degree)
    )


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_of_scaled_erfc(x: float) -> float:
    return math.log(math.erfc(x) * math.exp(x * x))


def erf(x: UOp) -> UOp:
    near_terms, far_terms, limit = _FORMATS[x.dtype].erf_terms
    near = x * _fitted(x * x, _erf_over_x, 0, 1, near_terms)
    size = (x.abs() > limit).where(float(limit), x.abs())
    logarithm = (-size).fma(size, _fitted(size, _log_of_scaled_erfc, 1, limit, far_terms))
    return (size < 1.0).where(near, _with_sign_of(1.0 - exp_of_negative(logarithm), x))


def _atan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan(x: UOp) -> UOp:
    size = x.abs()
    small = (size > 1.0).where(1.0 / size, size)
    angle = small * _fitted(small * small, _atan_over_x, 0, 1, _FORMATS[x.dtype].atan_terms)
    return _with_sign_of((size > 1.0).where(math.pi / 2 - angle, angle), x)


def remainder(a: UOp, b: UOp) -> UOp:
    """C's `fmod`, exactly and with no loop: `m * 2**gap % n` on the mantissas, by squaring."""
    form = _FORMATS[a.dtype]

    def split(x: UOp) -> tuple[UOp, UOp]:
        bits = x.abs().bitcast(form.bits).cast(dtypes.int64)
        exponent = (bits >> form.mantissa).maximum(1)
        return bits - ((exponent - 1) << form.mantissa), exponent

    (mantissa, high), (modulus, low) = split(a), split(b)
    real, gap = modulus.cast(dtypes.float64), high - low

    def reduced(x: UOp, y: UOp) -> UOp:
        """`x * y` less a multiple of the modulus, and about as small. Only the products wrap."""
        quotient = x.cast(dtypes.float64) * y.cast(dtypes.float64) / real
        return x * y - quotient.alu(Ops.ROUND).cast(dtypes.int64) * modulus

    one = UOp.const(1, dtypes.int64)
    power = one
    for bit in reversed(range((2 * form.bias).bit_length())):
        power = reduced(reduced(power, power), (gap >> bit & 1) + 1)
    rest = reduced(reduced(mantissa, one), power) % modulus
    scale = _power_of_two(low.cast(form.bits) - form.bias, a.dtype)
    value = _with_sign_of(rest.cast(a.dtype) * 2.0**-form.mantissa * scale, a)
    is_defined = (a.abs() < math.inf) & (b.abs() > 0.0)
    return is_defined.where((a.abs() < b.abs()).where(a, value), math.nan)


def threefry(counter: UOp, key: UOp) -> UOp:
    """The first word of Threefry-2x32 with 20 rounds (Salmon et al., SC 2011)."""
    a, b = counter.cast(dtypes.uint32), (counter >> 32).cast(dtypes.uint32)
    k0, k1 = key.cast(dtypes.uint32), (key >> 32).cast(dtypes.uint32)
    keys = (k0, k1, k0 ^ k1 ^ 0x1BD11BDA)
    a, b = a + k0, b + k1
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a
