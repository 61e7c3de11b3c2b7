"""Bucketing: merges small all-reduces that do not depend on each other, to pay one latency for all.

before:  RESHARD(a: P, R), RESHARD(b: P, R)
after:   c[:n], c[n:]      where c = RESHARD(CAT(a, b): P, R), and a has n elements

A bucket takes values in the order in which they are computed, and is closed when it is full. So the
first buckets of gradients can travel while the backward pass computes the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from minitensor.base.mesh import Sharding
from minitensor.base.origins import BUCKET, NOWHERE, origin_scope
from minitensor.sharding.costs import SMALL_BYTES
from minitensor.sharding.placement import sharding_of
from minitensor.uop import tensors
from minitensor.uop.loops import open_counters
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.pattern import PatternMatcher
from minitensor.uop.rewrite import graph_rewrite, toposort

_BUCKET_BYTES = 1 << 20


def _is_small_all_reduce(node: UOp) -> bool:
    if node.op is not Ops.RESHARD or node.src[0].device is None:
        return False
    held, size = sharding_of(node.src[0]), node.size
    return (
        isinstance(size, int)
        and 0 < size * node.dtype.itemsize <= SMALL_BYTES
        and node.arg == held.without_partial() == Sharding.replicated(held.mesh)
    )


def _filled(members: Sequence[UOp], depths: Mapping[UOp, int]) -> Iterator[list[UOp]]:
    bucket: list[UOp] = []
    held = 0
    for member in sorted(members, key=depths.__getitem__):
        if held + (size := capacity(member.shape) * member.dtype.itemsize) > _BUCKET_BYTES:
            yield bucket
            bucket, held = [], 0
        bucket.append(member)
        held += size
    yield bucket


def bucket_all_reduces(sink: UOp) -> UOp:
    # Two all-reduces with equally many others between them and the roots are independent.
    # Counting from the roots puts all of a step's gradients on one level.
    levels: dict[UOp, int] = defaultdict(int)
    buckets: dict[object, list[UOp]] = defaultdict(list)
    counters = open_counters(order := toposort([sink]))
    for node in reversed(order):
        level = levels[node]
        if _is_small_all_reduce(node):
            buckets[level, node.dtype, sharding_of(node.src[0]), counters.get(node)].append(node)
            level += 1
        for source in node.src:
            levels[source] = max(levels[source], level)

    depths: dict[UOp, int] = {}
    for node in order if buckets else ():
        depths[node] = 1 + max(map(depths.__getitem__, node.src), default=0)
    replacements = {}
    for members in (x for alike in buckets.values() for x in _filled(alike, depths)):
        if len(members) > 1:
            largest = max(members, key=lambda member: capacity(member.shape))
            with origin_scope((largest.origin or NOWHERE)._replace(op=BUCKET)):
                joined = tensors.cat([member.src[0].flatten() for member in members], 0)
                reduced, start = tensors.reshard(joined, members[0].arg), 0
            for member in members:
                with origin_scope(member.origin or NOWHERE):
                    piece = tensors.narrow(reduced, 0, start, member.size)
                    replacements[member] = piece.reshape(member.shape)
                start += capacity(member.shape)
    if not replacements:
        return sink
    return graph_rewrite(sink, PatternMatcher([]), None, replacements)
