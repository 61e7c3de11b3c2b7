"""The nodes of a loop over tensors, and which other nodes lie inside it.

    total, ys = scan(lambda c, x: (c + x * w, c), zero, xs)

    i = COUNTER                 c = CARRY(zero, i)               x = SLICE(xs, i)
    loop = LOOP(i, c, c + x * w, c)          total = RESULT(loop, 0)     ys = RESULT(loop, 1)

The body is inline. A node is inside the loop exactly if it depends on the counter, so `w` needs no
parameter, and what is computed from it alone is computed once. A LOOP binds its counter as a lambda
binds its argument: a copy of a loop may have the same counter, until `distinct_loops.py` has run.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from minitensor.base.mesh import Mesh, Sharding, to_mesh
from minitensor.dtype import dtypes
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import CarryArg, Collect, CounterArg, LoopArg, ResultArg
from minitensor.uop.rewrite import map_graph, toposort

Output = tuple[Collect, UOp]

_identities = itertools.count()


def new_counter(length: Dim | None, reverse: bool = False, stages: tuple[Mesh, ...] = ()) -> UOp:
    """The counter of a new loop. Without a length, that runs while its first carry is true."""
    return UOp(
        Ops.COUNTER, dtypes.index, (), CounterArg(next(_identities), length, reverse, stages)
    )


def carry(initial: UOp, counter: UOp, position: int, sharding: Sharding) -> UOp:
    return UOp(Ops.CARRY, initial.dtype, (initial, counter), CarryArg(position, sharding))


def slice_at(stack: UOp, counter: UOp) -> UOp:
    return UOp(Ops.SLICE, stack.dtype, (stack, counter))


def is_own(node: UOp, op: Ops, counter: UOp) -> bool:
    """Whether it is a CARRY, or a SLICE, of the loop that has this counter."""
    return node.op is op and node.src[1] is counter


class Loop(NamedTuple):
    """The sources of a LOOP, by name."""

    counter: UOp
    carries: tuple[UOp, ...]
    nexts: tuple[UOp, ...]  # what each carry is in the following iteration
    outputs: tuple[Output, ...] = ()
    recomputes: bool = False  # whether its backward pass keeps only the carries

    @staticmethod
    def of(node: UOp) -> Loop:
        (counter, *rest), (count, collects, recomputes) = node.src, node.arg
        outputs = tuple(zip(collects, rest[2 * count :], strict=True))
        return Loop(
            counter, tuple(rest[:count]), tuple(rest[count : 2 * count]), outputs, recomputes
        )

    @property
    def length(self) -> Dim | None:
        length: Dim | None = self.counter.arg.length
        return length

    @property
    def roots(self) -> tuple[UOp, ...]:
        """All that one iteration computes."""
        return *self.nexts, *(value for _, value in self.outputs)

    @property
    def mesh(self) -> Mesh:
        """The most devices that any of its values is on."""
        meshes = (x.device for x in (*self.carries, *self.roots) if x.device is not None)
        return to_mesh(max(meshes, key=len, default=None))

    def with_roots(self, roots: Sequence[UOp]) -> Loop:
        collects, count = [collect for collect, _ in self.outputs], len(self.nexts)
        outputs = tuple(zip(collects, roots[count:], strict=True))
        return self._replace(nexts=tuple(roots[:count]), outputs=outputs)

    def node(self) -> UOp:
        outputs = (
            x if x.device is not None else tensors.reshard(x, Sharding.replicated(self.mesh))
            for _, x in self.outputs
        )
        arg = LoopArg(len(self.carries), tuple(x for x, _ in self.outputs), self.recomputes)
        return UOp(Ops.LOOP, dtypes.void, (self.counter, *self.carries, *self.nexts, *outputs), arg)

    def results(self) -> list[UOp]:
        """Each carry after the last iteration, then each output, collected."""
        node = self.node()
        forms = [(x, x.shape) for x in self.carries] + [
            (x, x.shape if collect is Collect.SUM else (self.length, *x.shape))
            for collect, x in Loop.of(node).outputs
        ]
        return [
            UOp(Ops.RESULT, x.dtype, (node,), ResultArg(position, shape, x.device))
            for position, (x, shape) in enumerate(forms)
        ]


def inside(counter: UOp, roots: Iterable[UOp]) -> dict[UOp, None]:
    """The nodes under `roots` that change with a counter, sources first."""

    def is_outside(node: UOp) -> bool:
        is_finished = node.op is Ops.LOOP and node.src[0] is counter
        return is_finished or node.serial < counter.serial

    found = {counter: None}
    for node in toposort(roots, is_outside):
        if not is_outside(node) and not found.keys().isdisjoint(node.src):
            found[node] = None
    return found


def in_inner_loops(body: Iterable[UOp]) -> set[UOp]:
    """The nodes of the loops that are nested in a body."""
    return {x for node in body if node.op is Ops.LOOP for x in inside(node.src[0], node.src)}


def substitute_inside(
    roots: Sequence[UOp], replacements: Mapping[UOp, UOp], body: Container[UOp]
) -> list[UOp]:
    """Like `substitute`, but it looks no further than a loop's body."""

    def rebuilt(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if node in replacements:
            return replacements[node]
        copy = node.with_src(*sources)
        copy.origin = copy.origin or node.origin  # a CHECK has one even if nothing inspects
        return copy

    new = map_graph(roots, rebuilt, lambda node: node in replacements or node not in body)
    return [new[root] for root in roots]


def open_counters(order: Iterable[UOp]) -> dict[UOp, frozenset[UOp]]:
    """For each node that is inside any loop, the counters that it changes with."""
    found: dict[UOp, frozenset[UOp]] = {}
    for node in order:
        if node.op is Ops.COUNTER:
            found[node] = frozenset([node])
        elif found and (inherited := [found[source] for source in node.src if source in found]):
            counters = frozenset().union(*inherited)
            if counters := counters - {node.src[0]} if node.op is Ops.LOOP else counters:
                found[node] = counters
    return found
