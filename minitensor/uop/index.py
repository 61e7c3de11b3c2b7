"""Index algebra: integer arithmetic on sizes and positions, kept in a normal form.

An index is a constant, a term, or an AFFINE sum of terms times constants. A term is anything
else: a loop counter, a variable, a quotient. Because nodes are interned, two ways of writing
the same sum give the same node. Division rounds down, as in Python, and every rule holds for
all values within the bounds, negative ones too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from minitensor.dtype import dtypes
from minitensor.uop.node import SIMPLIFYING, Dim, UOp, as_index, row_major
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import AffineArg

Terms = dict[UOp, int]

ZERO = as_index(0)
TRUE, FALSE = UOp.const(True), UOp.const(False)


def terms_of(index: UOp) -> tuple[Terms, int]:
    """The coefficient of each term, and the constant."""
    if index.op is Ops.AFFINE:
        return dict(zip(index.src, index.arg.coefficients, strict=True)), index.arg.constant
    if index.op is Ops.CONST:
        return {}, index.arg
    return {index: 1}, 0


def weighted_sum(parts: Iterable[tuple[UOp, int]], constant: int = 0) -> UOp:
    """`constant + sum(index * factor)` in normal form."""
    terms: Terms = {}
    for index, factor in parts:
        if index.op is Ops.AFFINE:
            constant += factor * index.arg.constant
            for term, coefficient in zip(index.src, index.arg.coefficients, strict=True):
                terms[term] = terms.get(term, 0) + factor * coefficient
        elif index.vmin == index.vmax:
            constant += factor * index.vmin
        else:
            terms[index] = terms.get(index, 0) + factor
    terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
    if (merged := _merge_digits(terms)) is not None:
        return weighted_sum(merged, constant)
    if not terms:
        return as_index(constant)
    ordered = sorted(terms, key=lambda term: term.serial)
    if constant == 0 and list(terms.values()) == [1]:
        return ordered[0]
    coefficients = tuple(terms[term] for term in ordered)
    return UOp(Ops.AFFINE, dtypes.index, tuple(ordered), AffineArg(coefficients, constant))


def _merge_digits(terms: Terms) -> list[tuple[UOp, int]] | None:
    """Undoes one split into digits, as a reshape and its inverse leave behind."""
    for low, factor in terms.items():
        if len(terms) < 2 or not _by_constant(low, Ops.MOD):
            continue
        x, base = low.src[0], low.src[1].arg
        quotient = _floordiv(x, base)
        inside, _ = terms_of(quotient)
        if inside and all(terms.get(term) == k * factor * base for term, k in inside.items()):
            # x % base is x - (x // base) * base, whose last part cancels.
            return [*terms.items(), (low, -factor), (x, factor), (quotient, -factor * base)]
        for high, weight in terms.items():
            if weight == factor * base and _by_constant(high, Ops.MOD):
                modulus = high.src[1].arg
                if _mod(quotient, modulus) is high:
                    both = _mod(x, base * modulus)
                    if both.op is Ops.MOD or low not in terms_of(both)[0]:
                        return [*terms.items(), (low, -factor), (high, -weight), (both, factor)]
    return None


def _by_constant(node: UOp, op: Ops) -> bool:
    return node.op is op and node.src[1].op is Ops.CONST and node.src[1].arg > 0


def _split(x: UOp, divisor: int) -> tuple[UOp, UOp]:
    """`x` as `whole * divisor + rest`, where `whole` takes every term that it can."""
    terms, constant = terms_of(x)
    whole = [(term, k // divisor) for term, k in terms.items() if k % divisor == 0]
    rest = [(term, k) for term, k in terms.items() if k % divisor]
    return weighted_sum(whole, constant // divisor), weighted_sum(rest, constant % divisor)


def _coarser(x: UOp, divisor: int) -> tuple[int, UOp, UOp] | None:
    """A factor of `divisor` such that `x` is `high * factor + low` with `0 <= low < factor`."""
    for factor in sorted({math.gcd(k, divisor) for k in terms_of(x)[0].values()}, reverse=True):
        if factor > 1:
            high, low = _split(x, factor)
            carry = low.vmin // factor
            if carry == low.vmax // factor:
                return factor, high + carry, low - carry * factor
    return None


def _floordiv(x: UOp, divisor: int) -> UOp:
    if x.vmin // divisor == x.vmax // divisor:
        return as_index(x.vmin // divisor)
    whole, rest = _split(x, divisor)
    if rest.vmin // divisor == rest.vmax // divisor:
        return whole + rest.vmin // divisor
    if _by_constant(rest, Ops.FLOORDIV):
        return whole + _floordiv(rest.src[0], rest.src[1].arg * divisor)
    if _by_constant(rest, Ops.MOD) and rest.src[1].arg % divisor == 0:
        return whole + _mod(_floordiv(rest.src[0], divisor), rest.src[1].arg // divisor)
    if (coarser := _coarser(rest, divisor)) is not None:
        return whole + _floordiv(coarser[1], divisor // coarser[0])
    return whole + UOp(Ops.FLOORDIV, dtypes.index, (rest, as_index(divisor)))


def _mod(x: UOp, divisor: int) -> UOp:
    if x.vmin // divisor == x.vmax // divisor:
        return x - x.vmin // divisor * divisor
    rest = _split(x, divisor)[1]
    if rest.vmin // divisor == rest.vmax // divisor:
        return rest - rest.vmin // divisor * divisor
    if _by_constant(rest, Ops.MOD) and rest.src[1].arg % divisor == 0:
        return _mod(rest.src[0], divisor)
    if (coarser := _coarser(rest, divisor)) is not None:
        factor, high, low = coarser
        # Built directly: weighted_sum could merge these two digits back into this remainder.
        upper_digit = _mod(high, divisor // factor)
        if not any(_by_constant(term, Ops.MOD) for term in terms_of(low)[0]):
            return weighted_sum([(upper_digit, factor), (low, 1)])
    return UOp(Ops.MOD, dtypes.index, (rest, as_index(divisor)))


def _multiply(a: UOp, b: UOp) -> UOp:
    if a.op is Ops.CONST or b.op is Ops.CONST:
        return weighted_sum([(b, a.arg) if a.op is Ops.CONST else (a, b.arg)])
    (a_terms, a_constant), (b_terms, b_constant) = terms_of(a), terms_of(b)
    parts = [(_product(x, y), j * k) for x, j in a_terms.items() for y, k in b_terms.items()]
    return weighted_sum([*parts, (a, b_constant), (b, a_constant)], -a_constant * b_constant)


def _factors(term: UOp) -> list[UOp]:
    return [*_factors(term.src[0]), term.src[1]] if term.op is Ops.MUL else [term]


def _product(*terms: UOp) -> UOp:
    """A product of terms, with its factors in one order."""
    first, *rest = sorted((f for term in terms for f in _factors(term)), key=lambda f: f.serial)
    for factor in rest:
        first = UOp(Ops.MUL, dtypes.index, (first, factor))
    return first


def _divide(op: Ops, x: UOp, divisor: UOp) -> UOp:
    if divisor.op is Ops.CONST and divisor.arg > 0:
        return (_floordiv if op is Ops.FLOORDIV else _mod)(x, divisor.arg)
    if divisor.op is Ops.CONST and divisor.arg < 0:
        return _floordiv(-x, -divisor.arg) if op is Ops.FLOORDIV else -_mod(-x, -divisor.arg)
    if (parts := _split_symbolic(x, divisor)) is not None:
        return parts[op is Ops.MOD]
    return UOp(op, dtypes.index, (x, divisor))


def _split_symbolic(x: UOp, divisor: UOp) -> tuple[UOp, UOp] | None:
    """Quotient and remainder by a symbolic size, where `x` was built as `q * size + r`."""
    if divisor.vmin < 1 or not (divisor_terms := terms_of(divisor)[0]):
        return None
    lead, lead_coefficient = max(divisor_terms.items(), key=lambda item: item[0].serial)
    quotient = ZERO
    for term, coefficient in terms_of(x)[0].items():
        factors = _factors(term)
        if lead in factors and coefficient % lead_coefficient == 0:
            factors.remove(lead)
            cofactor = _product(*factors) if factors else as_index(1)
            quotient = quotient + cofactor * (coefficient // lead_coefficient)
    rest = x - quotient * divisor
    below = rest.vmax < divisor.vmin or (rest.op is Ops.RANGE and rest.src[0] is divisor)
    return (quotient, rest) if rest.vmin >= 0 and below else None


def _compare(op: Ops, a: UOp, b: UOp) -> UOp:
    gap = a - b
    if op in (Ops.CMPLT, Ops.CMPLE):
        limit = 0 if op is Ops.CMPLT else 1
        if gap.vmax < limit or gap.vmin >= limit:
            return TRUE if gap.vmax < limit else FALSE
    elif gap is ZERO or gap.vmin > 0 or gap.vmax < 0:
        return TRUE if (gap is ZERO) == (op is Ops.CMPEQ) else FALSE
    return UOp(op, dtypes.bool, (a, b))


def _extreme(op: Ops, a: UOp, b: UOp) -> UOp:
    gap = a - b
    if gap.vmin >= 0 or gap.vmax <= 0:
        return a if (gap.vmin >= 0) == (op is Ops.MAX) else b
    return UOp(op, dtypes.index, (a, b))


def _choose(src: tuple[UOp, ...], arg: Any) -> UOp:
    condition, yes, no = src
    if condition.op is Ops.CONST or yes is no:
        return yes if condition is TRUE else no
    return UOp(Ops.WHERE, dtypes.index, src)


def _register(function: Any, *ops: Ops) -> None:
    for op in ops:
        SIMPLIFYING[op] = lambda src, arg, op=op: function(op, *src)  # type: ignore[misc]


SIMPLIFYING.update(
    {
        Ops.AFFINE: lambda src, arg: weighted_sum(
            zip(src, arg.coefficients, strict=True), arg.constant
        ),
        Ops.ADD: lambda src, arg: weighted_sum([(src[0], 1), (src[1], 1)]),
        Ops.SUB: lambda src, arg: weighted_sum([(src[0], 1), (src[1], -1)]),
        Ops.NEG: lambda src, arg: weighted_sum([(src[0], -1)]),
        Ops.MUL: lambda src, arg: _multiply(*src),
        Ops.WHERE: _choose,
    }
)
_register(_divide, Ops.FLOORDIV, Ops.MOD)
_register(_compare, Ops.CMPLT, Ops.CMPLE, Ops.CMPEQ, Ops.CMPNE)
_register(_extreme, Ops.MAX, Ops.MIN)


def both(a: UOp, b: UOp) -> UOp:
    """The conjunction of two conditions, either of which may be a constant."""
    if a is FALSE or b is TRUE or a is b:
        return a
    return b if a is TRUE or b is FALSE else a & b


def offset_of(indices: Sequence[UOp], strides: Sequence[int]) -> UOp:
    return weighted_sum(zip(indices, strides, strict=True))


def position_of(indices: Sequence[UOp], shape: Sequence[Dim]) -> UOp:
    """The offset of an element in row-major memory."""
    return offset_of(indices, row_major(shape))


def flatten(indices: Sequence[UOp], shape: Sequence[Dim]) -> UOp:
    """How many elements come before this one in row-major order."""
    flat = ZERO
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def unflatten(flat: UOp, shape: Sequence[Dim]) -> tuple[UOp, ...]:
    """The inverse of `flatten`."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(flat % size)
        flat = flat // size
    return (flat, *reversed(indices)) if shape else ()
