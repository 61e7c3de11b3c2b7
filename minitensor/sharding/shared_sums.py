"""Reduces a partial value once, if one of its readers needs it whole anyway.

Placement looks at one node at a time, so one reader may finish a sum while another carries it on:

    before:  p = a @ b, partial;  where(all_reduce(p) > 0, p, 0), which is partial again
    after:   r = all_reduce(p);   where(r > 0, r, 0)
"""

from __future__ import annotations

from collections import Counter

from minitensor.sharding.placement import choice_of, is_partial, sharding_of
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import map_graph, toposort


def finish_shared_sums(sink: UOp) -> UOp:
    order = toposort(sink.src)
    if not (partial := set(filter(is_partial, order))):
        return sink
    readers, finished = Counter(set(sink.src)), partial.intersection(sink.src)
    for node in reversed(order):
        if partial.isdisjoint(node.src) or node.op in (Ops.CALL, Ops.DELAY, Ops.PART):
            continue
        readers.update(set(node.src))
        wanted = (node.arg,) if node.op is Ops.RESHARD else choice_of(node).inputs
        passes_on = node in finished and node.op in (Ops.RESHAPE, Ops.PERMUTE)
        for source, sharding in zip(node.src, wanted, strict=True):
            if source in partial and (passes_on or sharding == _whole(source).arg):
                finished.add(source)
    if not (shared := {node for node in finished if readers[node] > 1}):
        return sink

    def rebuild(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        return _whole(node.with_src(*sources)) if node in shared else node.with_src(*sources)

    # The user has been told how each root is laid out.
    new = map_graph(sink.src, rebuild, lambda node: not node.src)
    return sink.with_src(*(tensors.reshard(new[root], _whole(root).arg) for root in sink.src))


def _whole(node: UOp) -> UOp:
    return UOp(Ops.RESHARD, node.dtype, (node,), sharding_of(node).without_partial())
