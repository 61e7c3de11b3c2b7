"""Rematerialization: the backward pass computes a forward value again, so that it need not be kept.

It applies inside each CALL whose `Callee` asks for it, as `recompute` and `fully_shard` do. Nodes
are interned, so computing `h` a second time would give the same node. The second copy therefore
reads its operands through a DELAY, which also keeps it from running before the gradient `g` does:

    before:  h = x @ w;  y = CALL(sin(h), x);  dx = (g * cos(h)) @ w.T
    after:   h = x @ w;  y = CALL(sin(h), x);  dx = (g * cos(DELAY(x, g) @ w)) @ w.T
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter

from minitensor.base.mesh import Sharding
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS
from minitensor.uop.records import Remat
from minitensor.uop.rewrite import toposort

# If a value is not kept, neither are these forms of it.
_CONVERSIONS = VIEWS | {Ops.CAST, Ops.DETACH, Ops.UNMARKED}
# Their gradient rules read no forward value.
_READS_NOTHING = _CONVERSIONS | {Ops.ADD, Ops.SUB, Ops.LEAF, Ops.RESHARD}
_KEPT = set(Ops) - _CONVERSIONS - {Ops.CALL}  # no form of a value that is dropped
_CALL, _op = Ops.CALL, attrgetter("op")


def remat_of(node: UOp) -> Remat:
    remat: Remat = node.arg.remat if node.op is _CALL else Remat.NOTHING
    return remat


def _delayed(value: UOp, gradient: UOp, is_weight: bool) -> UOp:
    if value.device is None:
        return value
    if is_weight and gradient.device not in (None, value.device):  # as while a step is planned
        gradient = UOp(Ops.RESHARD, gradient.dtype, (gradient,), Sharding.replicated(value.device))
    trigger = (gradient,) if gradient.device == value.device else ()
    return UOp(Ops.DELAY, value.dtype, (value, *trigger), is_weight)


def _is_dropped(node: UOp) -> bool:
    """Whether the forward pass does not keep it, as with a gathered weight."""
    return remat_of(node) is Remat.RESULT


def _is_weight(node: UOp) -> bool:
    """Whether it is dropped, and not made of an activation, as attention's gathered keys are."""
    return _is_dropped(node) and (node.src[1].op is Ops.LEAF or not node.needs_grad)


def _is_conversion(node: UOp) -> bool:
    """Whether it is its first source again, in another shape or dtype."""
    if node.op is _CALL and node.arg.remat is Remat.NOTHING:  # a cast as autocast makes it
        return node.src[0].op is Ops.CAST and node.src[0].src == node.src[1:]
    return node.op in _CONVERSIONS


def _copy(node: UOp, sources: Sequence[UOp]) -> UOp:
    copy = node.with_src(*sources)
    copy.origin = node.origin
    return copy


class Rematerializer:
    """The second copies of one backward pass."""

    def __init__(self) -> None:
        self._copies: dict[UOp, UOp] = {}
        self._results: dict[UOp, UOp] = {}  # all rules that read a dropped result share one copy

    def seen_by_rule(self, node: UOp, gradient: UOp) -> UOp:
        """The node as its gradient rule should see it."""
        may_change = node.op is _CALL or node in self._copies
        if not may_change and (node.op in _READS_NOTHING or _KEPT.issuperset(map(_op, node.src))):
            return node
        remat = remat_of(node)
        if remat is Remat.INSIDE:
            self._copies.update(self._copied_body(node, gradient))
        if node in self._copies:
            return self._copies[node]
        if remat is not Remat.NOTHING or node.op in _READS_NOTHING or _is_conversion(node):
            return node
        return node.with_src(*[self._operand(source, gradient) for source in node.src])

    def copy_of(self, node: UOp) -> UOp:
        return self._copies.get(node, node)

    def for_loop(self, captured: Iterable[UOp], gradient: UOp) -> Rematerializer:
        """For the rules of a loop's body, whose copies must stay in it.

        A weight that the body captures is gathered again once, before the backward loop.
        """
        for value in captured:
            self._operand(value, gradient)
        inner = Rematerializer()
        inner._copies, inner._results = dict(self._copies), dict(self._results)
        return inner

    def _operand(self, value: UOp, gradient: UOp) -> UOp:
        conversions, base = [], value
        while _is_conversion(base):
            conversions.append(base)
            base = base.src[0]
        if not _is_dropped(base):
            return value
        copies = {base: self._result(base, gradient)}
        for node in reversed(conversions):
            copies[node] = node.with_src(*(copies.get(source, source) for source in node.src))
        return copies[value]

    def _result(self, call: UOp, gradient: UOp) -> UOp:
        if call not in self._results:
            self._results[call] = self._copied_body(call, gradient)[call.src[0]]
        return self._results[call]

    def _copied_body(self, call: UOp, gradient: UOp) -> dict[UOp, UOp]:
        """A copy of each node between a CALL's operands and its result."""
        (body, *operands), is_weight = call.src, _is_dropped(call)
        copies = {x: self._copies.get(x, x) for x in operands}
        for x in dict.fromkeys(operands[: len(operands) - call.arg.kept]):
            copies[x] = _delayed(copies[x], gradient, is_weight)
        # No older node can depend on them. If some are kept, they mark all of the body's edge.
        oldest = 0 if call.arg.kept else min(x.serial for x in operands)

        def is_outside(node: UOp) -> bool:
            return node in copies or node.serial < oldest or _is_weight(node)

        made = {body: copies[body]} if body in copies and is_weight else {}
        for node in toposort([body], is_outside):
            is_given = _is_dropped(node) and copies.get(node.src[1], node.src[1]) is node.src[1]
            if is_given and node not in copies:
                copies[node] = self._result(node, gradient)
            elif not is_outside(node):
                sources = [copies.get(source, source) for source in node.src]
                if node.op is Ops.THREEFRY:  # the same numbers, from another node
                    sources[1] = sources[1] ^ 0
                copies[node] = made[node] = _copy(node, sources)
        return made
