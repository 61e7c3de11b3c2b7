"""Cuts a forward pass into segments, and marks some for rematerialization as `recompute` does.

A segment is a run of nodes in the order of `step_graph.py`. Each value that it hands on is wrapped
in a CALL of the values that it takes, so the backward pass keeps only those:

    before:  a = relu(x @ u);  b = relu(a @ v);  y = b @ w
    after:   a = relu(x @ u);  b = CALL(relu(a @ v), x);  y = b @ w
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from minitensor.planner.step_graph import StepGraph, operands
from minitensor.uop import tensors
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS
from minitensor.uop.records import Callee, Remat
from minitensor.uop.rewrite import map_graph, toposort


class Segment(NamedTuple):
    """The nodes from position `start` to before `end`, which the backward pass computes again."""

    start: int
    end: int
    in_loops: bool = False  # whether that is only the bodies of its loops, from their carries


class ForwardPass:
    """The activations of a loss, and the positions at which its nodes can be cut apart.

    An activation is floating data, or is computed from that or from a weight. A view of one counts
    as its source. All other values, such as checked indices and weights, are read as they are.
    """

    def __init__(self, loss: UOp, step: StepGraph, weights: Collection[UOp]) -> None:
        """`step` has the loss as its only root."""
        self._step, self.order = step, _with_loops_together(step)
        self.position = {node: at for at, node in enumerate(self.order)}
        self._reads: dict[UOp, list[UOp]] = {}  # for each activation, those that it is made of
        self._last_read: dict[UOp, int] = {}
        # All that a check needs is scheduled first, so a second one would reorder the whole step.
        self._checks: list[UOp] = []
        under_view: dict[UOp, UOp] = {}
        weight_forms = set(weights)
        for at, node in enumerate(self.order):
            sources = () if step.is_source(node) else operands(node)
            reads = [x for x in map(under_view.get, sources, sources) if x in self._reads]
            has_weight = not weight_forms.isdisjoint(sources)
            is_data = not sources and node not in weight_forms and node.dtype.kind == "float"
            if has_weight and (node.op in VIEWS or node.op is Ops.CAST):
                weight_forms.add(node)
            elif reads and node.op in VIEWS:
                under_view[node] = reads[0]
            elif node.op is Ops.CHECK and not step.is_in_loop(node):
                self._last_read.update(dict.fromkeys(reads, at))
                self._checks.append(node)
            elif reads or has_weight or is_data or node.op is Ops.CARRY:
                self._reads[node] = reads
                self._last_read.update(dict.fromkeys(reads, at))

        self._forms: dict[UOp, list[UOp]] = defaultdict(list)  # as traced, with annotations
        for node in toposort([loss], step.holds_value):
            self._forms[step.plain[node]].append(node)
        outside = _outside_composites(loss, step)
        self._wrappable = {
            plain: next((x for x in forms if x in outside), None)
            for plain, forms in self._forms.items()
        }

    def is_droppable(self, node: UOp) -> bool:
        """Whether a segment can compute it again. Data and what is first made of it are kept."""
        return node in self._reads and bool(self._reads[node] or self._step.is_in_loop(node))

    def inputs_of_loops(self) -> set[UOp]:
        """The activations that the bodies of loops take from outside."""
        inside = self._step.is_in_loop
        reads = (x for node, reads in self._reads.items() if inside(node) for x in reads)
        return {x for x in reads if not inside(x) and self.is_droppable(x)}

    def cuts(self) -> dict[int, list[UOp]]:
        """Each position before which there can be a cut, with the activations that cross it."""
        found: dict[int, list[UOp]] = {0: []}
        alive: dict[UOp, None] = {}
        blocking: set[UOp] = set()
        ending: dict[int, list[UOp]] = defaultdict(list)
        for node, at in self._last_read.items():
            ending[at].append(node)
        for at, node in enumerate(self.order):
            for source in ending[at]:
                alive.pop(source, None)
                blocking.discard(source)
            if node in self._last_read and self.is_droppable(node):
                alive[node] = None
                is_value = node.op not in (Ops.LOOP, Ops.CUSTOM_KERNEL)
                if not is_value or self._step.is_in_loop(node) or self._wrappable[node] is None:
                    blocking.add(node)
            if not blocking:
                found[at + 1] = list(alive)
        return found

    def marked(self, roots: Sequence[UOp], segments: Sequence[Segment]) -> list[UOp]:
        """The traced roots with the segments written in, as far as those fit this pass."""
        cuts = self.cuts()
        taken: dict[UOp, list[UOp]] = {}  # for each result of a segment, its CALL's operands
        loops: set[UOp] = set()
        for start, end, in_loops in (x for x in segments if x.start in cuts and x.end in cuts):
            nodes = self.order[start:end]
            if in_loops:
                loops.update(x for node in nodes if node.op is Ops.LOOP for x in self._forms[node])
                continue
            reads = itertools.chain.from_iterable(self._reads.get(node, ()) for node in nodes)
            inputs = [
                x
                for x in dict.fromkeys(reads)
                if self.position[x] < start or not self.is_droppable(x)
            ]
            for result in (x for x in cuts[end] if self.position[x] >= start):
                if inputs and (form := self._wrappable[result]) is not None and form.needs_grad:
                    taken[form] = [x for plain in inputs for x in self._forms[plain]]
                    inputs.append(result)

        sources = (x for x in self.order if self._step.is_source(x) and x not in self._reads)
        given = [self._forms[x][0] for x in (*sources, *self._checks)]
        made: dict[UOp, UOp] = {}

        def rebuild(node: UOp, sources: tuple[UOp, ...]) -> UOp:
            new = node.with_src(*sources)
            if node in loops:
                return Loop.of(new)._replace(recomputes=True).node()
            if node not in taken:
                return new
            # What has not been made yet is nothing that this result is computed from.
            inputs, kept = ([made[x] for x in xs if x in made] for xs in (taken[node], given))
            return tensors.call(new, inputs + kept, Callee(remat=Remat.INSIDE, kept=len(kept)))

        map_graph(roots, rebuild, self._step.holds_value, made)
        return [made[root] for root in roots]


def _with_loops_together(step: StepGraph) -> list[UOp]:
    """The step's order, with each body just before its loop, and so after all that it reads."""
    place: dict[UOp, int] = {}
    for at, node in reversed(list(enumerate(step.order))):
        place[node] = place[node] if step.is_in_loop(node) else at
        for source in () if step.is_source(node) else filter(step.is_in_loop, operands(node)):
            place[source] = place[node]
    return sorted(step.order, key=place.__getitem__)


def _outside_composites(loss: UOp, step: StepGraph) -> set[UOp]:
    """The traced nodes that are not in the body of a CALL, whose gradient rule may look there."""
    found, pending = {loss}, [loss]
    while pending:
        if not step.holds_value(node := pending.pop()):
            new = set(node.src[1:] if node.op is Ops.CALL else node.src) - found
            found |= new
            pending += new
    return {node for node in found if node.op is not Ops.CALL or node.arg.fused is None}
