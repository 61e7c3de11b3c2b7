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
    erf_terms: tuple[int, int]


_FORMATS = {
    dtypes.float32: _Format(dtypes.int32, 23, 127, 7, 4, 6, 9, (7, 8)),
    dtypes.float64: _Format(dtypes.int64, 52, 1023, 13, 11, 12, 21, (13, 22)),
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


def _nearest(x: UOp) -> tuple[UOp, UOp]:
    """A small `x` rounded, as a float and as an integer. Adding a huge number does the rounding."""
    form = _FORMATS[x.dtype]
    huge = 1.5 * 2.0**form.mantissa
    shifted = x + huge
    huge_bits = (form.bias + form.mantissa << form.mantissa) + (1 << form.mantissa - 1)
    return shifted - huge, shifted.bitcast(form.bits) - huge_bits


def _power_of_two(exponent: UOp, dtype: DType) -> UOp:
    form = _FORMATS[dtype]
    return ((exponent + form.bias) << form.mantissa).bitcast(dtype)


def _expm1_near_zero(r: UOp) -> UOp:
    """For `|r| <= ln(2) / 2`."""
    terms = _FORMATS[r.dtype].exp_terms
    return (r * r).fma(_polynomial(r, [1 / math.factorial(k) for k in range(2, terms + 1)]), r)


def _split_exponent(x: UOp) -> tuple[UOp, UOp]:
    """`n` and `r` with `x = n * ln(2) + r`."""
    whole, exponent = _nearest(x * math.log2(math.e))
    return exponent, whole.fma(-_LN2_LOW, whole.fma(-_LN2_HIGH, x))


def _exponential(x: UOp, per_bit: float, split: Callable[[UOp], tuple[UOp, UOp]]) -> UOp:
    form = _FORMATS[x.dtype]
    highest = (form.bias + 2) * per_bit
    # Computing a result that underflows is slow on some processors, so 0 stands in for it.
    vanishes = x < -(form.bias + form.mantissa + 1) * per_bit
    exponent, rest = split(vanishes.where(0.0, (x > highest).where(highest, x)))
    # Two factors, because the exponents of the tiniest and the infinite results do not fit one.
    half = exponent >> 1
    first = _power_of_two(half, x.dtype)
    value = _expm1_near_zero(rest).fma(first, first) * _power_of_two(exponent - half, x.dtype)
    return vanishes.where(0.0, value)


def exp(x: UOp) -> UOp:
    return _exponential(x, math.log(2), _split_exponent)


def exp2(x: UOp) -> UOp:
    def split(x: UOp) -> tuple[UOp, UOp]:
        whole, exponent = _nearest(x)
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
    exponent, rest = _split_exponent((size > 20.0).where(20.0, size) * 2.0)
    scale = _power_of_two(exponent, x.dtype)
    expm1 = _expm1_near_zero(rest).fma(scale, scale - 1.0)
    return _with_sign_of(expm1 / (expm1 + 2.0), x)


def _logarithm(x: UOp, combine: Callable[[UOp, UOp], UOp]) -> UOp:
    """`combine(n, log(m))` where `x = m * 2**n` and `m` is within a factor sqrt(2) of 1."""
    form = _FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - form.bias)
    bits = tiny.where(x * 2.0**form.mantissa, x).bitcast(form.bits)
    lowest = (form.bias - 1 << form.mantissa) + int((math.sqrt(2) - 1) * 2**form.mantissa)
    exponent = (bits - lowest) >> form.mantissa
    f = (bits - (exponent << form.mantissa)).bitcast(x.dtype) - 1.0
    # log(1 + f) = 2 atanh(s) = 2s + 2s^3/3 + ..., and 2s = f - s f.
    s = f / (f + 2.0)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    count = exponent.cast(dtypes.int32).cast(x.dtype)
    value = combine(tiny.where(count - form.mantissa, count), s.fma(series - f, f))
    special = x.eq(0.0).where(-math.inf, (x < 0.0).where(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).where(value, special)


def log(x: UOp) -> UOp:
    return _logarithm(x, lambda n, rest: n.fma(_LN2_HIGH, n.fma(_LN2_LOW, rest)))


def log2(x: UOp) -> UOp:
    return _logarithm(x, lambda n, rest: rest.fma(math.log2(math.e), n))


def power(base: UOp, exponent: UOp) -> UOp:
    """In float64, because the logarithm's error is multiplied by the exponent."""
    x, y = base.cast(dtypes.float64), exponent.cast(dtypes.float64)
    size = x.abs().eq(1.0).where(1.0, exp2(y * log2(x.abs())))
    size = y.ne(y).where(x.eq(1.0).where(1.0, y), size)
    whole = y.alu(Ops.FLOOR).eq(y)
    odd = whole & (y * 0.5).alu(Ops.FLOOR).ne(y * 0.5)
    undefined = (x < 0.0) & (x > -math.inf) & ~whole
    value = undefined.where(math.nan, odd.where(_with_sign_of(size, x), size))
    return y.eq(0.0).where(1.0, value).cast(base.dtype)


@functools.cache
def _turns_per_radian() -> list[float]:
    """1 / (2 pi) as a sum of pieces of 26 bits, whose products with 27 bits are exact."""

    def arctan_of_inverse(n: int) -> Fraction:
        terms = (Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(70))
        return sum(terms, Fraction())

    rest, pieces = 1 / (32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239)), []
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


def sin(x: UOp) -> UOp:
    return _sine(x, 0.0)


def cos(x: UOp) -> UOp:
    return _sine(x, 0.25)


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
    return _polynomial(x - (low + high) / 2, _interpolant(function, low, high, degree))


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_erfc(inverse: float) -> float:
    return math.erfc(1 / inverse) * math.exp((1 / inverse) ** 2)


def erf(x: UOp) -> UOp:
    near_terms, far_terms = _FORMATS[x.dtype].erf_terms
    near = x * _fitted(x * x, _erf_over_x, 0, 1, near_terms)
    size = (x.abs() > 6.0).where(6.0, x.abs())
    scaled = _fitted(1.0 / size, _scaled_erfc, 1 / 6, 1, far_terms)
    return (size < 1.0).where(near, _with_sign_of(1.0 - exp(-size * size) * scaled, x))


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
