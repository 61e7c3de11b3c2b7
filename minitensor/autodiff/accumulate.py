"""Adds up the gradients that reach one value, at a cost that follows their own sizes.

The gradient of a slice or a lookup is zeros with a few elements set. A few of those are added as
they are, which fuses into one kernel. Many are written into one buffer instead:

    before:  PAD(a) + PAD(b) + SCATTER(zeros, i, c) + ...
    after:   SCATTER(UPDATE(UPDATE(zeros, a), b), i, c) ...
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from minitensor.helpers import partition
from minitensor.uop import tensors
from minitensor.uop.node import UOp, as_index
from minitensor.uop.opcodes import Ops

_MOST_ADDED = 4

_Bounds = list[tuple[int, int]]  # of a box, along each axis


def _is_sparse(flow: UOp) -> bool:
    if flow.op is Ops.SCATTER and flow.arg.op is Ops.ADD:
        return tensors.is_zero(flow.src[0])
    return flow.op is Ops.PAD


def accumulate(flows: Sequence[UOp]) -> UOp:
    sparse, dense = partition(flows, _is_sparse) if len(flows) > _MOST_ADDED else ([], flows)
    if len(sparse) <= _MOST_ADDED:
        return functools.reduce(operator.add, flows)
    total = functools.reduce(operator.add, dense) if dense else tensors.zeros_like(flows[0])
    slices, lookups = partition(sparse, lambda flow: flow.op is Ops.PAD)
    written: _Bounds | None = None  # holds all slices so far
    for flow in slices:
        (part,), starts = flow.src, flow.arg.starts
        ends = zip(map(as_index, starts), map(as_index, part.shape), strict=True)
        box = [(start.vmin, (start + size).vmax) for start, size in ends]
        pairs = list(zip(box, written or box, strict=True))
        if dense or (written and all(a < d and c < b for (a, b), (c, d) in pairs)):
            part = tensors.shrink(total, starts, part.shape) + part
        written = [(min(a, c), max(b, d)) for (a, b), (c, d) in pairs]
        total = tensors.update(total, part, starts, (1,) * len(starts))
    for flow in lookups:
        total = flow.with_src(total, *flow.src[1:])
    return total
