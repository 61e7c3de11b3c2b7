"""Finds out which index was out of range, after a kernel has reported that one was.

A kernel reports only a size, so that checking costs it next to nothing. Checks run before any input
is overwritten, so the indices can be computed again and looked at.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.origins import NOWHERE
from minitensor.engine.compile import compile_probe
from minitensor.engine.executable import Blocks, LaunchSequence
from minitensor.engine.graph import Graph, build
from minitensor.engine.probes import Finding, after_loops
from minitensor.errors import IndexingError, LinAlgError
from minitensor.uop import tensors
from minitensor.uop.loops import open_counters
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import map_graph, toposort


class IndexChecks:
    """The CHECK nodes of a graph. It holds none of the graph's data."""

    def __init__(self, graph: Graph) -> None:
        (self._entries, self._outputs), self._origins = graph.structure, graph.checks
        self._inputs = [node.memory.spec for node in graph.inputs]

    def explained(
        self, error: IndexingError, memory: Sequence[Blocks], variables: Sequence[int]
    ) -> IndexingError:
        """An error with the index and the user's line; or `error`, if a custom kernel made it."""
        nodes = build((self._entries, (*self._origins, *self._outputs)), {}).src
        in_loops = open_counters(toposort(nodes))

        def passing(node: UOp, sources: tuple[UOp, ...]) -> UOp:
            """A loop has to get past a bad index to bring it out."""
            if node.op is Ops.CHECK and node in in_loops:
                return _is_bad(*sources).where(0, sources[0])
            return node.with_src(*sources)

        new, checks = map_graph(nodes, passing, lambda x: not x.src), nodes[: len(self._origins)]
        findings = [_finding(check.with_src(*map(new.__getitem__, check.src))) for check in checks]
        findings = after_loops([new[node] for node in nodes], findings)
        for check, roots, origin in zip(checks, findings, self._origins.values(), strict=True):
            try:
                found, index, limit = compile_probe(UOp.sink(*roots), self._inputs)(
                    memory, variables
                )
            except IndexingError:
                break
            if found.item():
                op, place = (origin or NOWHERE).op, (origin or NOWHERE).where
                what = check.arg or f"index {index.item()} is out of range for size {limit.item()}"
                kind = LinAlgError if check.arg else IndexingError
                return kind(": ".join(filter(None, (place, op, what))))
        return error


def _is_bad(position: UOp, size: UOp) -> UOp:
    return (position < 0) | (position >= size)


def _finding(check: UOp) -> Finding:
    """Whether an index is out of range, the greatest that is, and the size."""
    position, size = check.src
    is_bad = _is_bad(position, size)
    if position.op is Ops.WHERE and tensors.is_zero(position.src[2]):
        position = position.src[1]  # as it is before a loop that may not run
    # A negative index has had the size added, and the user knows it as it was.
    wraps = position.op is Ops.WHERE and position.src[1] is position.src[2] + size
    bad = is_bad.where(position.src[2] if wraps else position, position.dtype.min)
    return tuple(tensors.greatest(x, check.device) for x in (is_bad, bad, size))


def run_checked(
    launches: LaunchSequence, graph: Graph, memory: Sequence[Blocks], variables: Sequence[int]
) -> None:
    """Runs some of a graph's launches. An error names the index that is out of range."""
    try:
        launches.run(memory, variables)
    except IndexingError as error:
        raise IndexChecks(graph).explained(error, memory, variables) from None
