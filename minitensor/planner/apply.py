"""Writes the solver's decisions into a step's graph, as RESHARD nodes for the sharding pass.

A decision is the placements that a node's operands are brought to. With S(0), R for a product:

    before:  DOT(x: R, w: R)
    after:   DOT(RESHARD(x, S(0)), w)
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minitensor.base.mesh import Shard, Sharding
from minitensor.planner.step_graph import StepGraph, operand_placements, operands, rows
from minitensor.sharding.costs import Placements
from minitensor.sharding.placement import sharding_of, signature
from minitensor.sharding.rules import R
from minitensor.uop import tensors
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS
from minitensor.uop.rewrite import map_graph, substitute, toposort


class Decisions(NamedTuple):
    fingerprint: list[object]
    # By position. A node that has None is computed for each of its users, as that one needs it.
    wanted: list[tuple[Placements, ...] | None]


def apply_decisions(
    step: StepGraph, decisions: Decisions, ends: Mapping[int, Sharding]
) -> list[UOp]:
    """The roots with the decisions written in, as far as the step is the one that was planned.

    `ends` gives the sharding of some roots, by position.
    """
    planned: dict[UOp, tuple[Placements, ...] | None] = {}
    for node, ours, theirs, wanted in zip(step.order, step.fingerprint(), *decisions, strict=False):
        if ours != theirs:
            break
        if not step.is_source(node) and node.op is not Ops.RESULT:
            planned[node] = wanted
    writer = _Writer(step, planned)
    map_graph(step.roots, writer.rebuild, step.is_source, writer.made)
    roots = [
        writer.placed(root, ends[at].placements)
        if at in ends and ends[at].mesh == step.mesh
        else writer.made[root]
        for at, root in enumerate(step.roots)
    ]
    roots = [
        tensors.reshard(x, ends[at]) if at in ends and x.device != ends[at].mesh else x
        for at, x in enumerate(roots)
    ]
    return _without_idle_delays(roots, step)


class _Writer:
    """Makes each node's copy, and each resharding of that copy, once."""

    def __init__(
        self, step: StepGraph, planned: Mapping[UOp, tuple[Placements, ...] | None]
    ) -> None:
        self._step, self._planned = step, planned
        self.made: dict[UOp, UOp] = {}
        self._placed: dict[tuple[UOp, Placements], UOp] = {}
        self._by_signature: dict[object, Sequence[Placements]] = {}  # layers repeat
        self._even = functools.cache(functools.partial(Sharding.even, step.mesh))

    def rebuild(self, node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if (wanted := self._planned.get(node)) is not None:
            return self._rebuilt(node, wanted)
        if self._step.is_source(node):
            return node
        if node.op is Ops.LOOP:
            old, new = Loop.of(node), Loop.of(node.with_src(*sources))
            pairs = zip(old.nexts, new.carries, strict=True)
            nexts = tuple(self.placed(x, carry.arg.sharding.placements) for x, carry in pairs)
            return new._replace(nexts=nexts).node()
        # In case a user that was not planned for reads it.
        return self._with_operands(node, [self.made[x] for x in operands(node)], None)

    def placed(self, node: UOp, wanted: Placements) -> UOp:
        if (node, wanted) not in self._placed:
            value = self.made[node]
            if node in self._planned and self._planned[node] is None and node.op is not Ops.DELAY:
                value = self._rebuilt(node, self._operand_placements(node, wanted))
            held = (R,) * len(wanted) if value.device is None else sharding_of(value).placements
            if held != wanted:
                value = tensors.reshard(value, self._even(wanted, node.shape))
            self._placed[node, wanted] = value
        return self._placed[node, wanted]

    def _operand_placements(self, node: UOp, wanted: Placements) -> Sequence[Placements]:
        if (key := (signature(node), wanted)) not in self._by_signature:
            self._by_signature[key] = operand_placements(rows(node), wanted) or ()
        return self._by_signature[key]

    def _rebuilt(self, node: UOp, wanted: Sequence[Placements]) -> UOp:
        if node.op is Ops.CARRY:
            sharding = self._even(wanted[0], node.shape)
            initial = self.placed(node.src[0], wanted[0])
            return node.rebuilt((initial, node.src[1]), node.arg._replace(sharding=sharding))
        pairs = list(zip(operands(node), wanted, strict=True))
        shardings = None
        if node.op is Ops.CUSTOM_KERNEL:
            shardings = [self._even(placements, x.shape) for x, placements in pairs]
        return self._with_operands(node, [self.placed(*pair) for pair in pairs], shardings)

    def _with_operands(
        self, node: UOp, new: Sequence[UOp], shardings: Sequence[Sharding] | None
    ) -> UOp:
        if node.op is Ops.CUSTOM_KERNEL:
            if all(x.device is None for x in new):
                shardings = shardings or [Sharding.replicated(self._step.mesh)] * len(new)
            return node.arg.remake(new, shardings)  # type: ignore[no-any-return]
        if node.op is Ops.CALL:
            changes = dict(zip(operands(node), new, strict=True))
            return node.with_src(*substitute(node.src[:1], changes), *new)
        return node.with_src(*new, *self._triggers(node.src[len(new) :]))

    def _triggers(self, given: Sequence[UOp]) -> list[UOp]:
        """What is computed for each user is no trigger, since it might be resharded for that."""

        def is_made_once(node: UOp) -> bool:
            return self._planned.get(node, ()) is not None

        under = toposort(given, is_made_once)
        return [self.made[x] for x in under if is_made_once(x) and x.device is not None]


def _without_idle_delays(roots: Sequence[UOp], step: StepGraph) -> list[UOp]:
    """A weight that is not sent anywhere in the backward pass needs no second copy."""
    sent: set[UOp] = set()
    for node in toposort(roots, step.is_source):
        if node.op is Ops.RESHARD and not step.is_source(node) and _is_split(node.src[0]):
            while node.op in VIEWS or node.op in (Ops.RESHARD, Ops.CAST):
                node = node.src[0]
            sent.add(node)

    def without_delay(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        is_idle = node.op is Ops.DELAY and node.arg and node not in sent
        return sources[0] if is_idle else node.with_src(*sources)

    kept = map_graph(roots, without_delay, step.is_source)
    return [kept[root] for root in roots]


def _is_split(node: UOp) -> bool:
    return node.device is not None and any(
        isinstance(p, Shard) for p in sharding_of(node).placements
    )
