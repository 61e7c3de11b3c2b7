"""A training step as the planner sees it: a forward and a backward graph with no placements.

Its nodes are numbered in an order that depends only on the program, so that what was planned for
one call fits the next. A decision is the placements that a node's operands are brought to.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from minitensor.base.mesh import Mesh, Partial, Placement, Shard, Sharding
from minitensor.base.origins import NOWHERE, coming_from
from minitensor.sharding.placement import sharding_of
from minitensor.sharding.rules import R, Row, rows_of
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import PRIMITIVES, VIEWS
from minitensor.uop.rewrite import substitute, toposort
from minitensor.uop.tensors import is_annotation

Placements: TypeAlias = tuple[Placement, ...]  # along each mesh axis


def operands(node: UOp) -> tuple[UOp, ...]:
    if node.op is Ops.CALL:
        return node.src[1:]
    return node.src[:1] if node.op is Ops.DELAY else node.src


def rows(node: UOp) -> list[Row]:
    """Along one mesh axis. A custom kernel's output stands for all of its arguments."""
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


def pulled_back(table: Sequence[Row], wanted: Placements) -> tuple[Placements, ...] | None:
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
    return node.with_src(*sources)


class Step:
    """`roots` without notes and placements, and on the mesh wherever they were written for.

    It reaches down to `given`, and to whatever else holds a value.
    """

    def __init__(self, roots: Sequence[UOp], given: Collection[UOp], mesh: Mesh) -> None:
        self.mesh, self._sources = mesh, set[UOp]()
        plain: dict[UOp, UOp] = {}

        def holds_value(node: UOp) -> bool:
            return node in given or node.op in (Ops.LEAF, Ops.BUFFER, Ops.ANYWHERE)

        for node in toposort(roots, holds_value):
            with coming_from(node.origin or NOWHERE):
                if holds_value(node):
                    is_there = node.device in (None, mesh)
                    plain[node] = (
                        node if is_there else tensors.reshard(node, Sharding.replicated(mesh))
                    )
                    self._sources.add(plain[node])
                else:
                    plain[node] = _unplaced(node, tuple(plain[x] for x in node.src), mesh)
        self.roots = [plain[root] for root in roots]

        # A composite's definition and a delay's triggers are no part of the plan.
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

    def is_source(self, node: UOp) -> bool:
        return node in self._sources

    def outline(self) -> list[object]:
        """Equal for as long as two steps are one program, whatever their sizes."""
        number = {node: at for at, node in enumerate(self.order)}
        return [
            None if self.is_source(x) else (x.op, len(x.shape), *map(number.get, operands(x)))
            for x in self.order
        ]


class Decisions(NamedTuple):
    outline: list[object]
    # By position. A node that has None is computed for each of its users, as that one needs it.
    wanted: list[tuple[Placements, ...] | None]


def constrained(step: Step, decisions: Decisions, ends: Mapping[int, Sharding]) -> list[UOp]:
    """The roots with the decisions written in, as far as the step is the one that was planned.

    `ends` gives the sharding of some roots, by position.
    """
    planned: dict[UOp, tuple[Placements, ...] | None] = {}
    for node, ours, theirs, wanted in zip(step.order, step.outline(), *decisions, strict=False):
        if ours != theirs:
            break
        if not step.is_source(node) and node.op is not Ops.RESULT:
            planned[node] = wanted
    writer = _Writer(step, planned)
    for node in toposort(step.roots, step.is_source):
        with coming_from(node.origin or NOWHERE):
            writer.visit(node)
    roots = [
        writer.placed(root, ends[at].placements)
        if at in ends and ends[at].mesh == step.mesh
        else writer.made(root)
        for at, root in enumerate(step.roots)
    ]
    roots = [
        tensors.reshard(x, ends[at]) if at in ends and x.device != ends[at].mesh else x
        for at, x in enumerate(roots)
    ]
    return _without_idle_delays(roots, step)


class _Writer:
    def __init__(self, step: Step, planned: Mapping[UOp, tuple[Placements, ...] | None]) -> None:
        self._step, self._planned = step, planned
        self._made: dict[UOp, UOp] = {}
        self._placed: dict[tuple[UOp, Placements], UOp] = {}

    def visit(self, node: UOp) -> None:
        if (wanted := self._planned.get(node)) is not None:
            self._made[node] = self._rebuilt(node, wanted)
        elif self._step.is_source(node):
            self._made[node] = node
        else:  # in case a user that was not planned for reads it
            self._made[node] = self._from(node, [self._made[x] for x in operands(node)], None)

    def made(self, node: UOp) -> UOp:
        return self._made[node]

    def placed(self, node: UOp, wanted: Placements) -> UOp:
        if (node, wanted) not in self._placed:
            value = self._made[node]
            if node in self._planned and self._planned[node] is None and node.op is not Ops.DELAY:
                value = self._rebuilt(node, pulled_back(rows(node), wanted) or ())
            held = (R,) * len(wanted) if value.device is None else sharding_of(value).placements
            if held != wanted:
                value = tensors.reshard(value, Sharding.even(self._step.mesh, wanted, node.shape))
            self._placed[node, wanted] = value
        return self._placed[node, wanted]

    def _rebuilt(self, node: UOp, wanted: Sequence[Placements]) -> UOp:
        pairs = list(zip(operands(node), wanted, strict=True))
        shardings = None
        if node.op is Ops.CUSTOM_KERNEL:
            shardings = [
                Sharding.even(self._step.mesh, placements, x.shape) for x, placements in pairs
            ]
        return self._from(node, [self.placed(*pair) for pair in pairs], shardings)

    def _from(self, node: UOp, new: Sequence[UOp], shardings: Sequence[Sharding] | None) -> UOp:
        if node.op is Ops.CUSTOM_KERNEL:
            if all(x.device is None for x in new):
                shardings = shardings or [Sharding.replicated(self._step.mesh)] * len(new)
            return node.arg.remake(new, shardings)  # type: ignore[no-any-return]
        if node.op is Ops.CALL:
            changes = dict(zip(operands(node), new, strict=True))
            return node.with_src(*substitute(node.src[:1], changes), *new)
        return node.with_src(*new, *(self._made[x] for x in node.src[len(new) :]))


def _without_idle_delays(roots: Sequence[UOp], step: Step) -> list[UOp]:
    """A weight that is not sent anywhere in the backward pass needs no second copy."""
    order, sent = toposort(roots, step.is_source), set[UOp]()
    for node in order:
        if node.op is Ops.RESHARD and not step.is_source(node) and _is_split(node.src[0]):
            while node.op in VIEWS or node.op in (Ops.RESHARD, Ops.CAST):
                node = node.src[0]
            sent.add(node)
    idle = {x: x.src[0] for x in order if x.op is Ops.DELAY and x.arg and x not in sent}
    kept: dict[UOp, UOp] = {}
    for node in order:
        sources = node.src if step.is_source(node) else [kept[source] for source in node.src]
        with coming_from(node.origin or NOWHERE):
            kept[node] = kept[idle[node]] if node in idle else node.with_src(*sources)
    return [kept[root] for root in roots]


def _is_split(node: UOp) -> bool:
    return node.device is not None and any(
        isinstance(p, Shard) for p in sharding_of(node).placements
    )
