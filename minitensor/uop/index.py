"""Index algebra: integer arithmetic on sizes and positions, kept in a normal form.

An index is a constant, a term, or an AFFINE sum of terms times constants. A term is anything
else: a loop counter, a variable, a quotient. Because nodes are interned, two ways of writing
the same sum give the same node. Division rounds down, as in Python, and every rule holds for
all values within the bounds, negative ones too.

A *dense* size is an expression of variables that the engine has put in for sizes that change.
Memory follows its value, so it also appears in strides, and the rules for constant factors have
their like for products of such sizes:

    (i * T + j) // T  is  i, if j counts to T;    (x // T) * T + x % T  is  x
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from minitensor.dtype import dtypes
from minitensor.helpers import partition
from minitensor.uop.node import SIMPLIFYING, Dim, UOp, as_dim, as_index, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import AffineArg

Terms = dict[UOp, int]

ZERO = as_index(0)
TRUE, FALSE = UOp.const(True), UOp.const(False)

_remembered = functools.lru_cache(maxsize=4096)  # a model's layers ask the same questions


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
    if (merged := _merge_digits(terms) or _merge_dense_digits(terms)) is not None:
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


@_remembered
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


@_remembered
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
    a, b = as_factor(a), as_factor(b)
    (a_terms, a_constant), (b_terms, b_constant) = terms_of(a), terms_of(b)
    parts = [(_product(x, y), j * k) for x, j in a_terms.items() for y, k in b_terms.items()]
    return weighted_sum([*parts, (a, b_constant), (b, a_constant)], -a_constant * b_constant)


def _factors(term: UOp) -> list[UOp]:
    return [*_factors(term.src[0]), term.src[1]] if term.op is Ops.MUL else [term]


def _product(*terms: UOp) -> UOp:
    """A product of terms, with its factors in one order: dense sizes first, to be hoisted."""
    factors = (factor for term in terms for factor in _factors(term))
    first, *rest = sorted(factors, key=lambda factor: (not is_dense(factor), factor.serial))
    for factor in rest:
        first = UOp(Ops.MUL, dtypes.index, (first, factor))
    return first


def _divide(op: Ops, x: UOp, divisor: UOp) -> UOp:
    if divisor.op is Ops.CONST and divisor.arg > 0:
        return (_floordiv if op is Ops.FLOORDIV else _mod)(x, divisor.arg)
    if divisor.op is Ops.CONST and divisor.arg < 0:
        return _floordiv(-x, -divisor.arg) if op is Ops.FLOORDIV else -_mod(-x, -divisor.arg)
    if is_dense(divisor):
        return _divide_dense(x, as_factor(divisor))[op is Ops.MOD]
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


def is_dense(size: Dim) -> bool:
    """Whether it is made of dense variables, and otherwise only of constants."""
    if isinstance(size, int):
        return False
    left, seen = [size], {size}  # an index shares its parts, so each is looked at once
    while left:
        node = left.pop()
        if not (node.arg.is_dense if node.op is Ops.VAR else node.op in SIMPLIFYING):
            return False
        if fresh := {x for x in node.src if x.op is not Ops.CONST} - seen:
            seen |= fresh
            left += fresh
    return True


def as_factor(size: UOp) -> UOp:
    """A dense size as a constant times a product of terms. Any other index stays as it is."""
    if size.op is not Ops.AFFINE or (len(size.src), size.arg.constant) == (1, 0):
        return size
    if not is_dense(size):
        return size
    common = math.gcd(size.arg.constant, *size.arg.coefficients)
    return UOp(Ops.FACTOR, dtypes.index, (_split(size, common)[0],)) * common


def footprint(shape: Iterable[Dim]) -> Dim:
    """The elements that memory has room for. Equal footprints of dense shapes are one node."""
    total = math.prod(size if is_dense(size) else upper(size) for size in shape)
    return total if isinstance(total, int) else as_dim(as_factor(total))


def strides_in(index: UOp) -> dict[UOp, Dim]:
    """Each term with its coefficient, which takes in the term's dense factors."""
    strides: dict[UOp, Dim] = {}
    for term, coefficient in terms_of(index)[0].items():
        stride: Dim = coefficient
        if term.op is Ops.MUL:
            sizes, others = partition(_factors(term), is_dense)
            if sizes and others:
                term, stride = _product(*others), _product(*sizes) * coefficient
        strides[term] = as_dim(strides[term] + stride) if term in strides else stride
    return strides


def _monomial(size: Dim) -> tuple[int, Counter[UOp]]:
    if isinstance(size := as_dim(size), int):
        return size, Counter()
    terms, constant = terms_of(as_factor(size))
    if constant or len(terms) > 1:
        return 1, Counter([size])
    ((term, coefficient),) = terms.items()
    return coefficient, Counter(_factors(term))


def _from_monomial(coefficient: int, factors: Counter[UOp]) -> Dim:
    return _product(*factors.elements()) * coefficient if factors else coefficient


def exact_quotient(size: Dim, divisor: Dim) -> Dim | None:
    """The quotient of two sizes, if it leaves nothing over whatever the variables are."""
    (a, ours), (b, theirs) = _monomial(size), _monomial(divisor)
    return _from_monomial(a // b, ours - theirs) if b and a % b == 0 and theirs <= ours else None


def _split_dense(x: UOp, divisor: Dim) -> tuple[UOp, UOp]:
    """`x` as `whole * divisor + rest`, where `whole` takes every term that it can."""
    terms, constant = terms_of(x)
    whole, rest = [], []
    for term, coefficient in terms.items():
        if (quotient := exact_quotient(term * coefficient, divisor)) is None:
            rest.append((term, coefficient))
        else:
            whole.append((as_index(quotient), 1))
    return weighted_sum(whole), weighted_sum(rest, constant)


def _end_of(x: UOp) -> UOp:
    """What `x` stays below, in terms of dense sizes where its bounds would say less."""
    if x.op in (Ops.RANGE, Ops.MOD) and is_dense(x.src[-1]):
        return as_factor(x.src[-1])
    if x.op is Ops.FLOORDIV and (x.src[1].op is Ops.CONST or is_dense(x.src[1])):
        quotient = exact_quotient(_end_of(x.src[0]), x.src[1])
        return as_index(x.vmax + 1 if quotient is None else quotient)
    if x.op is not Ops.AFFINE and not (x.op is Ops.MUL and is_dense(x.src[0])):
        return x + 1 if is_dense(x) else as_index(x.vmax + 1)
    end = as_index(terms_of(x)[1] + 1)
    for term, stride in strides_in(x).items():
        if is_dense(term):
            end += term * stride
        elif as_index(stride).vmin >= 0:
            end += _end_of(term) * stride - as_factor(as_index(stride))
        else:
            end += (term * stride).vmax
    return end


def _is_below(x: UOp, size: Dim) -> bool:
    return x.vmin >= 0 and (size - _end_of(x)).vmin >= 0


def _divide_dense(x: UOp, divisor: UOp) -> tuple[UOp, UOp]:
    """Quotient and remainder by a product of dense sizes."""
    whole, rest = _split_dense(as_factor(x), divisor)
    if rest is ZERO or _is_below(rest, divisor):
        return whole, rest
    coefficient, factors = _monomial(divisor)
    for stride in strides_in(rest).values():  # as in `_coarser`
        its_coefficient, its_factors = _monomial(stride)
        common = _from_monomial(math.gcd(coefficient, its_coefficient), factors & its_factors)
        high, low = _split_dense(rest, common)
        if common != 1 and high is not ZERO and _is_below(low, common):
            left = _split_dense(divisor, common)[0]
            return whole + high // left, high % left * common + low
    quotient, remainder = (UOp(op, dtypes.index, (rest, divisor)) for op in (Ops.FLOORDIV, Ops.MOD))
    return whole + quotient, remainder


def _merge_dense_digits(terms: Terms) -> list[tuple[UOp, int]] | None:
    """`_merge_digits`, where the base or the digits' strides are dense."""
    for term, coefficient in terms.items() if len(terms) > 1 else ():
        low = term.src[1] if term.op is Ops.MUL and is_dense(term.src[0]) else term
        if low.op is not Ops.MOD or (low is term and not is_dense(low.src[1])) or is_dense(low):
            continue
        (x, base), stride = low.src, as_index(1) if low is term else term.src[0]
        high = x // base * base * stride
        if (inside := terms_of(high)[0]).keys() - {term} and all(
            terms.get(other) == k * coefficient for other, k in inside.items()
        ):
            changes = [(term, -1), (x * stride, 1), (high, -1)]
            return [*terms.items(), *((index, k * coefficient) for index, k in changes)]
    return None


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
        Ops.FACTOR: lambda src, arg: as_factor(src[0]),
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


def offset_of(indices: Sequence[UOp], strides: Sequence[Dim]) -> UOp:
    return _offset_of(tuple(indices), tuple(strides))


@_remembered
def _offset_of(indices: tuple[UOp, ...], strides: tuple[Dim, ...]) -> UOp:
    pairs = zip(indices, strides, strict=True)
    return weighted_sum((at, k) if isinstance(k, int) else (at * k, 1) for at, k in pairs)


@_remembered
def strides_of(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Those of row-major memory, in elements."""
    return tuple(footprint(shape[axis + 1 :]) for axis in range(len(shape)))


def position_of(indices: Sequence[UOp], shape: Sequence[Dim]) -> UOp:
    """The offset of an element in row-major memory."""
    return _offset_of(tuple(indices), strides_of(tuple(shape)))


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
