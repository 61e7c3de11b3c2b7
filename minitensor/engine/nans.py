"""`CHECK_NAN=1`: asks of each op's result whether it has a NaN, before the real work begins.

Values inside an op are not asked. They may be NaN on a branch that is not taken.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.base.origins import NOWHERE
from minitensor.errors import NanError
from minitensor.runtime.backend import backend_of
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS
from minitensor.uop.rewrite import toposort

_MOVES = VIEWS | {Ops.RESHARD, Ops.CONTIGUOUS, Ops.DELAY, Ops.ANYWHERE, Ops.PART}
_GIVEN = (Ops.BUFFER, Ops.CONST, Ops.EMPTY)


def _unmoved(node: UOp) -> UOp:
    while node.op in _MOVES:
        node = node.src[0]
    return node


def _is_result(value: UOp, user: UOp) -> bool:
    """A gradient rule may read any value inside the forward op."""
    ours, theirs = value.origin or NOWHERE, user.origin or NOWHERE
    return ours != theirs and ours.is_backward >= theirs.is_backward


def _holds_values(node: UOp) -> bool:
    return node.dtype.kind == "float" and backend_of(to_mesh(node.device).devices[0]).holds_values


class NanCheck:
    def __init__(self, sink: UOp) -> None:
        order = toposort(sink.src)
        asked = {x for x in order if x.op in (Ops.BUFFER, Ops.CONST)} | set(map(_unmoved, sink.src))
        for node in (x for x in order if x.op not in _MOVES):
            asked.update(x for x in map(_unmoved, node.src) if _is_result(x, node))
        asked = {x for x in asked if _holds_values(x) and (x.op is not Ops.CONST or x.arg != x.arg)}

        # For each, the nearest that it is computed from.
        self._suspects: list[tuple[UOp, frozenset[int]]] = []
        nearest: dict[UOp, frozenset[int]] = {}
        for node in order:
            nearest[node] = frozenset().union(*(nearest[source] for source in node.src))
            if node in asked and node.op is not Ops.EMPTY:
                self._suspects.append((node, nearest[node]))
                nearest[node] = frozenset([len(self._suspects) - 1])
        self.questions = UOp.sink(*(_has_nan(node) for node, _ in self._suspects))

    def judge(self, answers: Sequence[bool]) -> None:
        for (node, sources), has_nan in zip(self._suspects, answers, strict=True):
            if has_nan and node.op not in _GIVEN and not any(answers[at] for at in sources):
                op, place, is_backward = node.origin or NOWHERE
                what = f"{'the gradient of ' * is_backward}{op or node.op.name.lower()}"
                where = place or "a line that ran before CHECK_NAN was set"
                raise NanError(f"{where}: {what} made a NaN, in a result of shape {node.shape}")


def _has_nan(node: UOp) -> UOp:
    found = tensors.reduce(node.ne(node), Ops.MAX, range(len(node.shape)))
    return UOp(Ops.RESHARD, found.dtype, (found,), Sharding.replicated(to_mesh(node.device)))
