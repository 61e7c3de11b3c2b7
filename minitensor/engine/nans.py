"""`CHECK_NAN=1`: finds the op that first makes a NaN, by a second graph that runs before the first.

    before:  y = log(x) * 2
    after:   any(x != x), any(log(x) != log(x)), any(y != y)

An op is reported if its result has a NaN and its operands have none. Values inside a composite op
are not tested, since they may be NaN on a branch that is not taken. A loop's values are tested in
the first iteration that has a NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.mesh import to_mesh
from minitensor.base.origins import NOWHERE, Origin
from minitensor.engine.probes import after_loops
from minitensor.errors import NanError
from minitensor.runtime.backend import backend_of
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS
from minitensor.uop.rewrite import toposort

_MOVES = VIEWS | {Ops.RESHARD, Ops.CONTIGUOUS, Ops.DELAY, Ops.ANYWHERE, Ops.PART, Ops.SLICE}
_GIVEN = (Ops.BUFFER, Ops.CONST, Ops.EMPTY, Ops.CARRY)


def _behind_moves(node: UOp) -> UOp:
    while node.op in _MOVES:
        node = node.src[0]
    return node


def _is_result(value: UOp, user: UOp) -> bool:
    """A gradient rule may read any value inside the forward op."""
    ours, theirs = value.origin or NOWHERE, user.origin or NOWHERE
    return ours != theirs and ours.is_backward >= theirs.is_backward


def _is_given(node: UOp) -> bool:
    return node.op in _GIVEN or (node.op is Ops.RESULT and node.src[0].op is Ops.LOOP)


def _holds_values(node: UOp) -> bool:
    return node.dtype.kind == "float" and backend_of(to_mesh(node.device).devices[0]).holds_values


class NanCheck:
    def __init__(self, sink: UOp) -> None:
        order = toposort(sink.src)
        tested = {x for x in order if x.op in (Ops.BUFFER, Ops.CONST, Ops.CARRY)} | set(
            map(_behind_moves, sink.src)
        )
        for node in (x for x in order if x.op not in _MOVES):
            tested.update(x for x in map(_behind_moves, node.src) if _is_result(x, node))
        tested = {
            x for x in tested if _holds_values(x) and (x.op is not Ops.CONST or x.arg != x.arg)
        }

        # For each, the nearest that it is computed from.
        self._tested: list[tuple[UOp, frozenset[int]]] = []
        nearest: dict[UOp, frozenset[int]] = {}
        for node in order:
            nearest[node] = frozenset().union(*(nearest[source] for source in node.src))
            if node in tested and node.op is not Ops.EMPTY:
                self._tested.append((node, nearest[node]))
                nearest[node] = frozenset([len(self._tested) - 1])
        # Nodes that read no input are shared, and a later graph may give them its own lines.
        self._origins = {node: node.origin or NOWHERE for node in tested}
        flags = after_loops(sink.src, [(_has_nan(node),) for node, _ in self._tested])
        self.flags = UOp.sink(*(flag for (flag,) in flags))

    def raise_first(self, flags: Sequence[bool]) -> None:
        for (node, sources), has_nan in zip(self._tested, flags, strict=True):
            if has_nan and not _is_given(node) and not any(flags[at] for at in sources):
                raise NanError(_message(self._origins[node], node))


def _message(origin: Origin, node: UOp) -> str:
    what = f"{'the gradient of ' * origin.is_backward}{origin.op or node.op.name.lower()}"
    where = origin.where or "a line that ran before CHECK_NAN was set"
    callers = "".join(f"\n  called from {place}" for place in reversed(origin.callers))
    return f"{where}: {what} made a NaN, in a result of shape {node.shape}{callers}"


def _has_nan(node: UOp) -> UOp:
    return tensors.greatest(node.ne(node), node.device)
