"""Legalization: rewrites loops until only ops remain that the target's renderer can print.

    before:  exp(x);  a + b in bfloat16;  a // b
    after:   a polynomial;  round(widen(a) + widen(b));  a truncating division, corrected

This is also where a dtype that processors cannot compute in gets its conversions.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from minitensor.base.target import Target
from minitensor.codegen.loops import maths
from minitensor.codegen.loops.builder import lane, shuffle
from minitensor.dtype import FP8E4M3_MAX, DType, dtypes
from minitensor.uop.node import UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.rewrite import graph_rewrite, toposort

_HALVES = (dtypes.float16, dtypes.bfloat16)
# The bits of the fraction, and the exponent's bias.
_FP8_LAYOUTS = {dtypes.fp8e4m3: (3, 7), dtypes.fp8e5m2: (2, 15)}
_FUNCTIONS: dict[Ops, Callable[..., UOp]] = {
    Ops.EXP: maths.exp,
    Ops.EXP2: maths.exp2,
    Ops.LOG: maths.log,
    Ops.LOG2: maths.log2,
    Ops.SIN: maths.sin,
    Ops.COS: maths.cos,
    Ops.TANH: maths.tanh,
    Ops.ATAN: maths.atan,
    Ops.ERF: maths.erf,
    Ops.POW: maths.power,
    Ops.THREEFRY: maths.threefry,
}


class _Context(NamedTuple):
    target: Target
    depths: dict[UOp, int]  # the id of the innermost loop that each index depends on


def _widened(x: UOp) -> UOp:
    """A 16-bit float as float32. Integer ops do it, because not every processor can."""
    if x.dtype not in _HALVES:
        return x
    if x.op is Ops.CONST:
        return UOp.const(x.arg, dtypes.float32)
    bits = x.bitcast(dtypes.uint16).cast(dtypes.uint32)
    if x.dtype is dtypes.bfloat16:
        return (bits << 16).bitcast(dtypes.float32)
    size = bits & 0x7FFF
    tiny = (size.cast(dtypes.int32).cast(dtypes.float32) * 2.0**-24).bitcast(dtypes.uint32)
    rebiased = (size << 13) + (size >= 0x7C00).where(UOp.const(224 << 23, dtypes.uint32), 112 << 23)
    return ((size < 0x400).where(tiny, rebiased) | (bits & 0x8000) << 16).bitcast(dtypes.float32)


def _narrowed(x: UOp, half: UOp) -> UOp:
    """A float32 rounded to the dtype of `half`, ties to even."""
    bits = x.bitcast(dtypes.uint32)
    if half.dtype is dtypes.bfloat16:
        short = x.ne(x).where(0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    else:
        size = bits & 0x7FFFFFFF
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
        # Next to 0.5, float32's last place is the smallest float16.
        tiny = (x.abs() + 0.5).bitcast(dtypes.uint32) - (126 << 23)
        finite = (size < 113 << 23).where(tiny, normal.minimum(0x7C00))
        short = x.ne(x).where(0x7E00, finite) | (bits >> 16 & 0x8000)
    return short.cast(dtypes.uint16).bitcast(half.dtype)


def _from_fp8(x: UOp) -> UOp:
    if x.dtype not in _FP8_LAYOUTS:
        return x
    if x.op is Ops.CONST:
        return UOp.const(x.arg, dtypes.float32)
    bits = x.bitcast(dtypes.uint8).cast(dtypes.uint16)
    if x.dtype is dtypes.fp8e5m2:  # the upper half of a float16
        return (bits << 8).bitcast(dtypes.float16).cast(dtypes.float32)
    scaled = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).bitcast(dtypes.float16).cast(dtypes.float32)
    return (bits & 0x7F).eq(0x7F).where(math.nan, scaled * 256.0)


def _to_fp8(x: UOp, dtype: DType) -> UOp:
    """A float32 rounded to 8 bits, ties to even. What is too large becomes `dtype`'s greatest."""
    (fraction, bias), bits = _FP8_LAYOUTS[dtype], x.bitcast(dtypes.uint32)
    dropped, greatest = 23 - fraction, FP8E4M3_MAX if dtype is dtypes.fp8e4m3 else 2.0**16
    size = (x.abs() < greatest).where(x.abs(), greatest)
    wide = size.bitcast(dtypes.uint32)
    rounded = wide - (127 - bias << 23) + (1 << dropped - 1) - 1 + (wide >> dropped & 1)
    tiny = (size * 2.0 ** (bias - 1 + fraction)).alu(Ops.ROUND).cast(dtypes.int32)
    finite = (size < 2.0 ** (1 - bias)).where(tiny.bitcast(dtypes.uint32), rounded >> dropped)
    return (x.ne(x).where(0x7F, finite) | bits >> 24 & 0x80).cast(dtypes.uint8).bitcast(dtype)


def fp8_in_float32(node: UOp) -> UOp | None:
    """8-bit floats are only stored and moved, on every target."""
    if not any(x.dtype in _FP8_LAYOUTS for x in (node, *node.src)):
        return None
    dtype = dtypes.float32 if node.dtype in _FP8_LAYOUTS else node.dtype
    sources = tuple(map(_from_fp8, node.src))
    wide = sources[0].cast(dtype) if node.op is Ops.CAST else UOp(node.op, dtype, sources)
    return _to_fp8(wide, node.dtype) if node.dtype in _FP8_LAYOUTS else wide


def in_float32(ctx: _Context, node: UOp) -> UOp | None:
    """16-bit floats are only stored and moved. Each op on them is computed wide, then rounded."""
    if node.dtype not in _HALVES and not any(source.dtype in _HALVES for source in node.src):
        return None
    dtype = dtypes.float32 if node.dtype in _HALVES else node.dtype
    is_widening = (
        node.op is Ops.CAST and node.dtype is dtypes.float32 and _is_converted(node.src[0])
    )
    if is_widening and node.src[0].dtype is dtypes.float16 and ctx.target.widens_float16:
        return None
    if is_native := ctx.target.native_maths:
        if node.op is Ops.CAST and dtypes.float32 in (node.dtype, node.src[0].dtype):
            return None
        sources = tuple(
            x.cast(dtypes.float32) if _is_converted(x) else _widened(x) for x in node.src
        )
    else:
        sources = tuple(map(_widened, node.src))
    wide = sources[0].cast(dtype) if node.op is Ops.CAST else UOp(node.op, dtype, sources)
    if node.dtype not in _HALVES:
        return wide
    return wide.cast(node.dtype) if is_native else _narrowed(wide, node)


def _is_converted(x: UOp) -> bool:
    return x.dtype in _HALVES and x.op is not Ops.CONST


def sum_outer_loops_first(ctx: _Context, node: UOp) -> UOp:
    """Adds the terms in the order of their loops, so that each partial sum can be hoisted."""
    depths = ctx.depths
    for inner in toposort(node.src, depths.__contains__):
        own = inner.arg.id if inner.op is Ops.RANGE else -1
        depths.setdefault(inner, max([own, *(depths.get(source, -1) for source in inner.src)]))
    terms = sorted(
        zip(node.src, node.arg.coefficients, strict=True), key=lambda term: depths[term[0]]
    )
    parts = [x if k == 1 else UOp(Ops.MUL, x.dtype, (x, as_index(k))) for x, k in terms]
    # The constant comes last, where it folds into an address.
    parts += [as_index(node.arg.constant)] if node.arg.constant else []
    return functools.reduce(lambda a, b: UOp(Ops.ADD, dtypes.index, (a, b)), parts)


def fold_integers(node: UOp) -> UOp | None:
    """LLVM 22 can divide wrongly if it finds only late that a vector is constant."""
    if node.op is Ops.WHERE and node.src[0].op is Ops.CONST:
        return node.src[1 if node.src[0].arg else 2].expand(node.shape)
    is_whole = all(
        x.dtype.kind != "float" and x.dtype is not dtypes.index for x in (node, *node.src)
    )
    if node.op is Ops.WHERE or not is_whole or any(x.op is not Ops.CONST for x in node.src):
        return None
    value = _FOLDS[node.op](*(x.arg for x in node.src))
    return UOp.const(value, node.dtype) if node.dtype.min <= value <= node.dtype.max else None


def rounding_down(node: UOp, a: UOp, b: UOp) -> UOp:
    """Python's `//` and `%`. Integer division by zero gives zero, and nothing traps."""
    divides = node.op is Ops.FLOORDIV
    if node.dtype is dtypes.index:
        if a.vmin >= 0 and b.vmin > 0:
            return UOp(Ops.TRUNCDIV if divides else Ops.REM, node.dtype, node.src)
        return a.cast(dtypes.int64).alu(node.op, b.cast(dtypes.int64)).cast(dtypes.index)
    if node.dtype.kind == "float":
        rest = a.alu(Ops.REM, b)
        overshot = rest.ne(0) & (rest < 0).ne(b < 0)
        quotient = ((a - rest) / b).alu(Ops.ROUND) - overshot.cast(a.dtype)
        return b.eq(0).where(a / b, quotient) if divides else overshot.where(rest + b, rest)
    if b.op is Ops.CONST and b.arg > 0 and b.arg.bit_count() == 1:
        return a >> int(b.arg).bit_length() - 1 if divides else a & int(b.arg - 1)
    negates = b.eq(-1) if node.dtype.kind == "int" else UOp.const(False)
    safe = (b.eq(0) | negates).where(1, b)
    rest = a.alu(Ops.REM, safe)
    overshot = rest.ne(0) & (rest < 0).ne(safe < 0)
    if not divides:
        return overshot.where(rest + safe, rest)
    quotient = a.alu(Ops.TRUNCDIV, safe) - overshot.cast(a.dtype)
    return b.eq(0).where(0, negates.where(-a, quotient))


def exact_remainder(ctx: _Context, a: UOp, b: UOp) -> UOp | None:
    """LLVM's own for a GPU is `a - trunc(a / b) * b`, which is wrong for large quotients."""
    return maths.remainder(a, b) if ctx.target.native_maths else None


def nan_wins(ctx: _Context, node: UOp, a: UOp, b: UOp) -> UOp | None:
    if ctx.target.native_maths and node.dtype is dtypes.float32:
        return None
    return a.ne(a).where(a, ((a > b) if node.op is Ops.MAX else (a < b)).where(a, b))


def shift_within_width(node: UOp, a: UOp, b: UOp) -> UOp | None:
    """Processors disagree on shifts by the whole width or more. We shift everything out."""
    width = 8 * node.dtype.itemsize
    masked = b.op is Ops.AND and b.src[1].op is Ops.CONST and b.src[1].arg == width - 1
    if masked or (b.op is Ops.CONST and 0 <= b.arg < width):
        return None
    emptied = a >> (width - 1) if node.op is Ops.SHR and node.dtype.kind == "int" else 0
    return (b & -width).eq(0).where(a.alu(node.op, b & (width - 1)), emptied)


def through_wider_integer(node: UOp, x: UOp) -> UOp:
    """So that a float that is out of range wraps round."""
    return x.cast(dtypes.int64 if node.dtype is dtypes.uint32 else dtypes.int32).cast(node.dtype)


def as_logic(node: UOp, a: UOp, b: UOp) -> UOp:
    return _LOGIC[node.op](a, b)


def with_fast_exp2(ctx: _Context, node: UOp, x: UOp) -> UOp | None:
    if not ctx.target.native_maths:
        return None
    return maths.fast_power(x, math.log2(math.e) if node.op is Ops.EXP else 1.0)


def as_polynomial(ctx: _Context, node: UOp) -> UOp:
    """Three functions need more than float32 inside. Most GPUs are slow at float64, or lack it."""
    avoids_float64 = ctx.target.group_size or not ctx.target.float64
    if node.op in (Ops.SIN, Ops.COS, Ops.POW) and node.dtype is dtypes.float32 and avoids_float64:
        return _FUNCTIONS[node.op](*node.src, in_pairs=True)
    return _FUNCTIONS[node.op](*node.src)


def in_plain_stores(ctx: _Context, node: UOp, value: UOp, count: UOp) -> UOp | None:
    """A store of a vector's first few lanes, as one for each bit of their number.

    Before AVX-512 a masked store can take twenty cycles, and NEON has a branch for each lane.
    """
    (memory, index, *_), first = node.src, 0
    if index.shape or ctx.target.group_size or ctx.target.vector_bytes >= 64:
        return None
    while first < count.arg:
        size = 1 << (count.arg - first).bit_length() - 1
        piece = (
            shuffle(value, value, range(first, first + size)) if size > 1 else lane(value, first)
        )
        node = UOp(Ops.STORE, node.dtype, (memory, index + first, piece))
        memory = (memory.src[0] if memory.op is Ops.AFTER else memory).after(node)
        first += size
    return node if first else None


_LOGIC: dict[Ops, Callable[[UOp, UOp], UOp]] = {
    **dict.fromkeys((Ops.ADD, Ops.MAX), operator.or_),
    **dict.fromkeys((Ops.MUL, Ops.MIN), operator.and_),
    Ops.SUB: operator.xor,
    Ops.CMPLT: lambda a, b: ~a & b,
    Ops.CMPLE: lambda a, b: ~a | b,
}
_FOLDS: dict[Ops, Callable[..., int]] = {
    **{Ops.ADD: operator.add, Ops.SUB: operator.sub, Ops.MUL: operator.mul, Ops.CAST: int},
    **{Ops.MAX: max, Ops.MIN: min, Ops.AND: operator.and_, Ops.OR: operator.or_},
    **{Ops.CMPEQ: operator.eq, Ops.CMPNE: operator.ne, Ops.CMPLT: operator.lt},
}
_SHORT = (dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16, dtypes.uint32)
_float = UPat(dtype=dtypes.floats, name="x")
_bools = (UPat(dtype=dtypes.bool, name="a"), UPat(name="b"))
_pair = (UPat(name="a"), UPat(name="b"))
_first_lanes = UPat(Ops.CMPLT, src=(UPat(Ops.IOTA), UPat(Ops.CONST, name="count")))
_partial_store = UPat(
    Ops.STORE, src=(UPat(), UPat(), UPat(name="value"), _first_lanes), name="node"
)
_rules = PatternMatcher(
    [
        (UPat(ELEMENTWISE - {Ops.BITCAST, Ops.WHERE}, name="node"), fp8_in_float32),
        (UPat(ELEMENTWISE - {Ops.BITCAST, Ops.WHERE}, name="node"), in_float32),
        (UPat({*_FOLDS, Ops.WHERE}, name="node"), fold_integers),
        (UPat(Ops.AFFINE, name="node"), sum_outer_loops_first),
        (UPat((Ops.EXP, Ops.EXP2), dtypes.float32, (_float,), name="node"), with_fast_exp2),
        (UPat(Ops.REM, dtypes.floats, _pair), exact_remainder),
        (UPat(_FUNCTIONS, name="node"), as_polynomial),
        (UPat(Ops.CAST, _SHORT, (_float,), name="node"), through_wider_integer),
        (UPat(_LOGIC, src=_bools, name="node"), as_logic),
        (UPat((Ops.FLOORDIV, Ops.MOD), src=_pair, name="node"), rounding_down),
        (UPat((Ops.MAX, Ops.MIN), dtypes.floats, _pair, name="node"), nan_wins),
        (UPat((Ops.SHL, Ops.SHR), src=_pair, name="node"), shift_within_width),
        (_partial_store, in_plain_stores),
    ]
)


def legalize(sink: UOp, target: Target) -> UOp:
    return graph_rewrite(sink, _rules, _Context(target, {}))
