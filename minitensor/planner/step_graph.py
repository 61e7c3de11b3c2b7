"""A training step as the planner sees it: the forward and backward graph, with no placements.

    before:  DOT(RESHARD(x, home), DETACH(RESHARD(w, home)))
    after:   DOT(x, w), with x and w on the planned mesh

Its nodes are numbered in an order that depends only on the program, so that what was planned for
one call fits the next. `rows` gives the ways to shard each node.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from minitensor.base.mesh import Mesh, Partial, Shard, Sharding
from minitensor.sharding.costs import Placements
from minitensor.sharding.rules import SUM, R, Row, rows_of
from minitensor.uop import tensors
from minitensor.uop.loops import Loop, open_counters
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import PRIMITIVES
from minitensor.uop.rewrite import map_graph, toposort
from minitensor.uop.tensors import is_annotation


def operands(node: UOp) -> tuple[UOp, ...]:
    """The sources that are planned: not a call's body, nor a delay's trigger."""
    if node.op is Ops.CALL:
        return node.src[1:]
    return node.src[:1] if node.op is Ops.DELAY else node.src


def rows(node: UOp) -> list[Row]:
    """Its rules along one mesh axis. A custom kernel's output stands for all of its arguments."""
    if node.op is Ops.CARRY or is_loop_output(node):
        return _rows_across_iterations(node)
    count = len(operands(node))
    found = [Row((R,) * count, R)]
    if node.op is Ops.CUSTOM_KERNEL:
        found += [Row(rule, R) for rule in node.arg.rules]
    elif node.op is Ops.CALL:
        batch = (a for a, size in enumerate(node.shape[:-2]) if isinstance(size, int))
        found += [Row((Shard(axis),) * count, Shard(axis)) for axis in batch]
    elif node.op is Ops.DELAY:
        found += [Row((Shard(axis),), Shard(axis)) for axis in range(len(node.shape))]
    elif node.op in PRIMITIVES:
        found += [row for row in rows_of(node) if row.exact]

    def splits_nothing(row: Row) -> bool:
        pairs = zip(operands(node), row.inputs, strict=True)
        return any(isinstance(p, Shard) and x.shape[p.dim] == 1 for x, p in pairs)

    return [row for row in found if not splits_nothing(row)]


def is_loop_output(node: UOp) -> bool:
    """Whether it is the stack or the sum of a value in a loop, and not a carry's last value."""
    is_result = node.op is Ops.RESULT and node.src[0].op is Ops.LOOP
    return is_result and node.arg.position >= node.src[0].arg.carries


def _collected(output: UOp) -> UOp:
    return Loop.of(output.src[0]).roots[int(output.arg.position)]


def _rows_across_iterations(node: UOp) -> list[Row]:
    """For the operands that `StepGraph.reads` gives."""
    each = node if node.op is Ops.CARRY else _collected(node)
    count, added = 1 + (node.op is Ops.CARRY), len(node.shape) - len(each.shape)
    axes = (axis for axis, size in enumerate(each.shape) if isinstance(size, int) and size > 1)
    found = [Row((R,) * count, R), *(Row((Shard(x),) * count, Shard(x + added)) for x in axes)]
    return found if added or node.op is Ops.CARRY else [*found, Row((SUM,), SUM)]


def operand_placements(table: Sequence[Row], wanted: Placements) -> tuple[Placements, ...] | None:
    """Each operand's placements under which a node gives `wanted`, or a copy to take it from."""
    chosen = [next((row for row in table if row.output == p), None) for p in wanted]
    if any(row is None and isinstance(p, Partial) for row, p in zip(chosen, wanted, strict=True)):
        return None
    return tuple(zip(*((row or table[0]).inputs for row in chosen), strict=True))


def _unplaced(node: UOp, sources: tuple[UOp, ...], mesh: Mesh) -> UOp:
    if is_annotation(node) or node.op is Ops.RESHARD:
        return sources[0]
    if node.op is Ops.PART:
        return tensors.shrink(sources[0], [start for start, _ in node.arg.box], node.shape)
    if node.op is Ops.RESULT:
        return tensors.result(sources[0], node.arg.position, node, mesh)
    if node.op is Ops.CARRY:
        return node.rebuilt(sources, node.arg._replace(sharding=Sharding.replicated(mesh)))
    if node.op is Ops.LOOP:
        copied = Sharding.replicated(mesh)
        sources = (
            sources[0],
            *(x if x.device else tensors.reshard(x, copied) for x in sources[1:]),
        )
    return node.with_src(*sources)


class StepGraph:
    """`roots` without annotations and placements, and on the mesh wherever they were written for.

    It reaches down to `given`, and to whatever else holds a value.
    """

    def __init__(self, roots: Sequence[UOp], given: Collection[UOp], mesh: Mesh) -> None:
        self.mesh, self._given, self._sources = mesh, given, set[UOp]()

        def stripped(node: UOp, sources: tuple[UOp, ...]) -> UOp:
            if not self.holds_value(node):
                return _unplaced(node, sources, mesh)
            if node.device not in (None, mesh):
                node = tensors.reshard(node, Sharding.replicated(mesh))
            self._sources.add(node)
            return node

        self.plain = map_graph(roots, stripped, self.holds_value)  # for each node as it was traced
        self.roots = [self.plain[root] for root in roots]

        self.order: list[UOp] = []
        seen: set[UOp] = set()
        pending = [(root, False) for root in reversed(self.roots)]
        while pending:
            node, is_done = pending.pop()
            if is_done:
                self.order.append(node)
            elif node not in seen and (node.device == mesh or node.op is Ops.CUSTOM_KERNEL):
                seen.add(node)
                under = () if self.is_source(node) else operands(node)
                pending += [(node, True), *((source, False) for source in reversed(under))]

        self._counters = open_counters(toposort(self.roots, self.is_source))
        every_loop = (Loop.of(node) for node in self.order if node.op is Ops.LOOP)
        self._nexts = {
            c: x for loop in every_loop for c, x in zip(loop.carries, loop.nexts, strict=True)
        }

    def holds_value(self, traced: UOp) -> bool:
        return traced in self._given or traced.op in (Ops.LEAF, Ops.BUFFER, Ops.ANYWHERE)

    def is_in_loop(self, node: UOp) -> bool:
        return node in self._counters

    def reads(self, node: UOp) -> tuple[UOp, ...]:
        """Its operands, seen through the LOOP that brings a value from one iteration to another."""
        if node.op is Ops.CARRY:
            return node.src[0], self._nexts.get(node, node.src[0])
        return (_collected(node),) if is_loop_output(node) else operands(node)

    def runs(self, node: UOp) -> int:
        """How often a step computes it. A loop with a condition counts as one iteration."""
        lengths = (counter.arg.length for counter in self._counters.get(node, ()))
        return capacity([length for length in lengths if length is not None])

    def is_source(self, node: UOp) -> bool:
        return node in self._sources

    def fingerprint(self) -> list[object]:
        """Equal for as long as two steps are one program, whatever their sizes."""
        number = {node: at for at, node in enumerate(self.order)}
        return [
            None if self.is_source(x) else (x.op, len(x.shape), *map(number.get, operands(x)))
            for x in self.order
        ]
