"""Finds out which index was out of range, after a kernel has reported that one was.

A kernel reports only a size, so that checking costs it next to nothing. Checks run before any input
is overwritten, so the indices can be computed again and looked at.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.origins import NOWHERE
from minitensor.engine.compile import compile_probe
from minitensor.engine.executable import Blocks
from minitensor.engine.graph import Graph, build
from minitensor.errors import IndexingError
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops


class IndexChecks:
    """The CHECK nodes of a graph. It holds none of the graph's data."""

    def __init__(self, graph: Graph) -> None:
        self._entries, self._origins = graph.structure[0], graph.checks
        self._inputs = [node.memory.spec for node in graph.inputs]

    def explained(
        self, error: IndexingError, memory: Sequence[Blocks], variables: Sequence[int]
    ) -> IndexingError:
        """An error with the index and the user's line; or `error`, if a custom kernel made it."""
        checks = build((self._entries, tuple(self._origins)), {}).src
        for check, origin in zip(checks, self._origins.values(), strict=True):
            position, size = check.src
            is_bad = (position < 0) | (position >= size)
            # A negative index has had the size added, and the user knows it as it was.
            wraps = position.op is Ops.WHERE and position.src[1] is position.src[2] + size
            bad = is_bad.where(position.src[2] if wraps else position, position.dtype.min)
            roots = (tensors.greatest(x, check.device) for x in (is_bad, bad, size))
            try:
                found, index, limit = compile_probe(UOp.sink(*roots), self._inputs)(
                    memory, variables
                )
            except IndexingError:
                break
            if found.item():
                op, place, _ = origin or NOWHERE
                what = f"index {index.item()} is out of range for size {limit.item()}"
                return IndexingError(": ".join(filter(None, (place, op, what))))
        return error
