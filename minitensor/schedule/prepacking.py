"""Packs a weight once, before a loop, for a product inside that would pack it in every iteration.

A processor's contraction reads one operand as vectors, one after the other along the summed axis.
With few rows, copying a weight into that order costs as much as multiplying. For vectors of 8:

    before:  h @ w.T, with w: (1024, 256) from outside the loop
    after:   (h @ p).reshape(-1, 1024), with p: (128, 256, 8) stored, and read in place
"""

from __future__ import annotations

from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.base.settings import NOOPT
from minitensor.base.target import Target, TargetOf
from minitensor.helpers import round_up
from minitensor.schedule.steps import devices_of
from minitensor.uop import tensors
from minitensor.uop.loops import open_counters
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import is_unpacked
from minitensor.uop.rewrite import map_graph, toposort

_MOST_ROWS = 256  # with more, packing is a few percent of the work
_MOST_BYTES = 16 << 20  # a second copy of a larger weight would cost more than it saves


def prepack_weights(sink: UOp, target_of: TargetOf) -> UOp:
    if NOOPT or not (counters := open_counters(toposort([sink]))):
        return sink

    def rebuild(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        new = node.with_src(*sources)
        # A pipeline is there because the weights do not fit, so it gets no second copy of them.
        if (
            node.op is Ops.DOT
            and node in counters
            and not any(x.arg.stages for x in counters[node])
        ):
            for side, source in enumerate(node.src):
                if counters.get(source, frozenset()) < counters[node]:
                    return _with_packed(new, side, target_of(devices_of(node)[0]))
        return new

    return map_graph([sink], rebuild, lambda node: not node.src)[sink]


def _with_packed(dot: UOp, side: int, target: Target) -> UOp:
    """The same product. It is rewritten if the weight gives the result's last axis and no other."""
    weight, other, out = dot.src[side], dot.src[1 - side], dot.arg.out
    own, others = dot.arg[side], dot.arg[1 - side]
    summed = [label for label in own if label not in out]
    if len(summed) != 1 or [label for label in own if label not in others] != list(out[-1:]):
        return dot
    width, lanes = dot.shape[-1], target.lanes(dot.dtype)
    rows = capacity([n for n, label in zip(dot.shape, out, strict=True) if label not in own])
    narrow = tensors.before_cast(weight)
    has_own_way = narrow is not None and any(x.operand is narrow.dtype for x in target.dots)
    if target.group_size or has_own_way or is_unpacked(weight) or dot.dtype.kind != "float":
        return dot
    is_small = 0 < capacity(weight.shape) * dot.dtype.itemsize <= _MOST_BYTES
    if not (is_small and isinstance(width, int) and width >= 2 * lanes and 1 < rows <= _MOST_ROWS):
        return dot

    batch = [label for label in own if label in others and label in out]
    padded = round_up(width, lanes)
    with origin_scope((dot.origin or NOWHERE)._replace(op="pack")):
        weight = tensors.permute(weight, map(own.index, [*batch, *summed, out[-1]]))
        *outer, depth, _ = weight.shape
        weight = tensors.pad(weight, [0] * len(own), (*outer, depth, padded))
        strips, at = weight.reshape((*outer, depth, padded // lanes, lanes)), len(outer)
        packed = tensors.permute(strips, (*range(at), at + 1, at, at + 2)).contiguous()
    lane = max(own + others) + 1
    product = tensors.dot(other, packed, others, (*batch, out[-1], *summed, lane), (*out, lane))
    return tensors.narrow(product.reshape((*dot.shape[:-1], padded)), len(out) - 1, 0, width)
