"""Interval analysis: every index node knows, from when it is made, a range that holds its value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from minitensor.dtype import DType, dtypes
from minitensor.uop.opcodes import Ops

ENDLESS = 1 << 62  # more iterations than any loop will run


class Bounded(Protocol):
    """What these rules read of a `UOp`, which is built on them."""

    dtype: DType
    vmin: int
    vmax: int


def bounds_of(op: Ops, src: Sequence[Bounded], arg: Any) -> tuple[int, int]:
    """The least and greatest value of an index node. They may be wider than the truth."""
    if op is Ops.AFFINE:
        low = high = arg.constant
        for term, factor in zip(src, arg.coefficients, strict=True):
            low += factor * (term.vmin if factor > 0 else term.vmax)
            high += factor * (term.vmax if factor > 0 else term.vmin)
        return low, high
    if op is Ops.CONST:
        return arg, arg
    if op is Ops.VAR:
        return arg.low, arg.high
    if op is Ops.RANGE:
        return 0, src[0].vmax - 1
    if op is Ops.COUNTER:
        return 0, (ENDLESS if arg.length is None else getattr(arg.length, "vmax", arg.length)) - 1
    if op is Ops.CHECK:
        return 0, src[1].vmax - 1
    if op is Ops.BIND or op is Ops.FACTOR:
        return src[0].vmin, src[0].vmax
    if op is Ops.WHERE:
        return min(src[1].vmin, src[2].vmin), max(src[1].vmax, src[2].vmax)
    if len(src) == 2 and src[0].dtype is src[1].dtype is dtypes.index:
        a, b = src
        if op is Ops.ADD:
            return a.vmin + b.vmin, a.vmax + b.vmax
        if op in (Ops.MAX, Ops.MIN):
            pick = max if op is Ops.MAX else min
            return pick(a.vmin, b.vmin), pick(a.vmax, b.vmax)
        if op is Ops.XOR and a.vmin >= 0 and b.vmin >= 0:
            return 0, (1 << max(a.vmax, b.vmax).bit_length()) - 1
        if op in (Ops.MOD, Ops.REM) and b.vmin > 0 and (op is Ops.MOD or a.vmin >= 0):
            return 0, b.vmax - 1
        divides = b.vmin > 0 and (op is Ops.FLOORDIV or (op is Ops.TRUNCDIV and a.vmin >= 0))
        if op is Ops.MUL or divides:
            pairs = [(x, y) for x in (a.vmin, a.vmax) for y in (b.vmin, b.vmax)]
            corners = [x // y if divides else x * y for x, y in pairs]
            return min(corners), max(corners)
    return -(1 << 63), (1 << 63) - 1
