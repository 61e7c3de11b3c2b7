"""Second copies of forward values, for gradient rules to read in place of the first.

A copy starts from a DELAY, which keeps it apart from the first and holds it back until the gradient
that needs it has been computed. The first can then be freed in the forward pass.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.mesh import Sharding
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import VIEWS, Ops
from minitensor.uop.rewrite import toposort

# What a dropped value stays dropped through. No rule of these reads a value.
_THROUGH = VIEWS | {Ops.CAST, Ops.DETACH}
_READS_NOTHING = _THROUGH | {Ops.ADD, Ops.SUB, Ops.LEAF, Ops.RESHARD, Ops.RECOMPUTE}


def _delayed(value: UOp, gradient: UOp, is_weight: bool) -> UOp:
    if value.device is None:
        return value
    if is_weight and gradient.device not in (None, value.device):  # see planner/step_graph.py
        gradient = UOp(Ops.RESHARD, gradient.dtype, (gradient,), Sharding.replicated(value.device))
    trigger = (gradient,) if gradient.device == value.device else ()
    return UOp(Ops.DELAY, value.dtype, (value, *trigger), is_weight)


def _is_dropped(node: UOp) -> bool:
    return node.op is Ops.RECOMPUTE and node.arg


def _passes_on(node: UOp) -> bool:
    """Whether it is its first source again, in another form."""
    if node.op is Ops.CUSTOM_GRADIENT:  # as autocast makes it
        return node.src[0].op is Ops.CAST and node.src[0].src == node.src[1:]
    return node.op in _THROUGH


def _copy(node: UOp, sources: Sequence[UOp]) -> UOp:
    copy = node.with_src(*sources)
    copy.origin = node.origin
    return copy


class Again:
    """The second copies of one backward pass."""

    def __init__(self) -> None:
        self._copies: dict[UOp, UOp] = {}
        self._weights: dict[UOp, UOp] = {}  # all uses of a weight share one copy

    def seen_by_rule(self, node: UOp, gradient: UOp) -> UOp:
        """The node as its gradient rule should see it."""
        if node.op is Ops.RECOMPUTE and not node.arg:
            self._copies.update(self._copied(node, gradient))
        if node in self._copies:
            return self._copies[node]
        if node.op in _READS_NOTHING or _passes_on(node):
            return node
        return node.with_src(*[self._refreshed(source, gradient) for source in node.src])

    def _refreshed(self, value: UOp, gradient: UOp) -> UOp:
        forms, base = [], value
        while _passes_on(base):
            forms.append(base)
            base = base.src[0]
        if not _is_dropped(base):
            return value
        copies = {base: self._weight(base, gradient)}
        for form in reversed(forms):
            copies[form] = form.with_src(*(copies.get(source, source) for source in form.src))
        return copies[value]

    def _weight(self, note: UOp, gradient: UOp) -> UOp:
        if note not in self._weights:
            self._weights[note] = self._copied(note, gradient)[note.src[0]]
        return self._weights[note]

    def _copied(self, note: UOp, gradient: UOp) -> dict[UOp, UOp]:
        """A copy of each node between a RECOMPUTE's inputs and its value."""
        value, *inputs = note.src
        copies = {x: _delayed(self._copies.get(x, x), gradient, note.arg) for x in inputs}
        oldest = min(x.serial for x in inputs)  # no older node can depend on them

        def is_outside(node: UOp) -> bool:
            return node in copies or node.serial < oldest or _is_dropped(node)

        made = {value: copies[value]} if value in copies and note.arg else {}
        for node in toposort([value], is_outside):
            if _is_dropped(node) and node not in copies:
                copies[node] = self._weight(node, gradient)
            elif not is_outside(node):
                sources = [copies.get(source, source) for source in node.src]
                if node.op is Ops.THREEFRY:  # the same numbers, from another node
                    sources[1] = sources[1] ^ 0
                copies[node] = made[node] = _copy(node, sources)
        return made
