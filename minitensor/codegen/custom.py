"""The family of custom kernels. A user's loops run as written, but threads share a GLOBAL loop.

before:  for i < n (GLOBAL): body(i)
after:   for k < end - first: body(first + k), where each thread has its own first and end
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.loops.builder import MOST_PARTS, Loops, share
from minitensor.dtype import AddrSpace
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, upper
from minitensor.uop.opcodes import AxisType, Ops
from minitensor.uop.rewrite import substitute, toposort


@dataclass(frozen=True)
class AsWritten:
    threads: bool

    def lower(self, kernel: Kernel) -> Loops:
        return _lower(kernel, self.threads)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[AsWritten]:
        return ()


def _lower(kernel: Kernel, threads: bool) -> Loops:
    sink = one_end_per_loop(kernel.stores[0])
    loop = _shareable(sink) if threads else None
    if loop is None:
        return Loops(sink)
    body, counter = loop.src
    first, end = share(counter.src[0])
    own = counter.with_src(end - first)
    shared = _with_counter(body, counter, own, first + own).end(own)
    parts = max(1, min(MOST_PARTS, upper(counter.src[0])))
    return Loops(substitute([sink], {loop: shared})[0], parts)


def _with_counter(body: UOp, old: UOp, new: UOp, value: UOp) -> UOp:
    """`body` in the loop `new`: orderings follow the loop, and arithmetic uses `value`."""
    done = {old: value}
    for node in toposort([body], lambda node: node is old):
        if node is not old:
            orders = node.op in (Ops.AFTER, Ops.GROUP, Ops.END)
            done[node] = node.with_src(*(new if orders and x is old else done[x] for x in node.src))
    return done[body]


def one_end_per_loop(sink: UOp) -> UOp:
    """Two ENDs of one counter become one loop, or two if one of them follows the other."""
    while True:
        ends: dict[UOp, list[UOp]] = defaultdict(list)
        for node in toposort([sink]):
            if node.op is Ops.END:
                ends[node.src[1]].append(node)
        twice = next((found for found in ends.values() if len(found) > 1), None)
        if twice is None:
            return sink
        first, second = twice[:2]
        counter = first.src[1]
        if first in toposort([second]):
            unused = max(c.arg.id for c in ends) + 1
            other = counter.rebuilt(counter.src, counter.arg._replace(id=unused))
            changes = {first: substitute([first], {counter: other})[0]}
        else:
            changes = dict.fromkeys(twice[:2], UOp.group(first.src[0], second.src[0]).end(counter))
        (sink,) = substitute([sink], changes)


def _shareable(sink: UOp) -> UOp | None:
    """The END of an outermost GLOBAL loop, if nothing outside it touches an output.

    Each thread runs what is outside the loop again, perhaps after another has begun to write.
    """
    loop = sink
    while loop.op in (Ops.SINK, Ops.GROUP) and len(loop.src) == 1:
        loop = loop.src[0]
    if loop.op is not Ops.END or loop.src[1].arg.kind is not AxisType.GLOBAL:
        return None
    accesses = [node for node in toposort([loop]) if node.op in (Ops.LOAD, Ops.STORE)]
    written = {node.src[0].pointer for node in accesses if node.op is Ops.STORE}
    outputs = {pointer for pointer in written if pointer.arg.space is AddrSpace.GLOBAL}
    touching = (node for node in accesses if node.src[0].pointer in outputs)
    return loop if all(loop.src[1] in toposort([node]) for node in touching) else None
