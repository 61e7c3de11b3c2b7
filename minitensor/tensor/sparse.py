"""Keeps the gradient of a lookup as rows and indices, until something needs it dense.

A gradient that nobody has read is computed with the next read, so that its graph does not keep the
old weights alive. For a sparse one (`uop/sparse.py`) it is enough to compute the parts:

    before:  SCATTER(zeros, CHECK(ids), g * GATHER(w, CHECK(ids)))
    after:   SCATTER(zeros, indices in memory, rows in memory)
"""

from __future__ import annotations

from collections.abc import Mapping

from minitensor.engine.values import node_for, storage_of
from minitensor.runtime.storage import Storage
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.sparse import Sparse, sparse_form

# Each backward() that adds to a gradient makes its formula longer, and the next update a new plan.
_MOST_EARLIER_PARTS = 64


def kept_sparse(node: UOp) -> Sparse | None:
    """The form in which to keep a value that nobody has asked for. None if that is dense."""
    if (sparse := sparse_form(node)) is None or node.device is None:
        return None
    earlier = sum(part.op is Ops.BUFFER for part in sparse.parts)
    return sparse if earlier <= _MOST_EARLIER_PARTS else None


def is_constant(part: UOp) -> bool:
    """Whether it is one number throughout, as the gradient of a sum is. That needs no memory."""
    while part.op in (Ops.EXPAND, Ops.RESHAPE) and UOp not in map(type, part.shape):
        part = part.src[0]
    return part.op is Ops.CONST


def missing_parts(sparse: Sparse) -> list[UOp]:
    return [x for x in sparse.parts if not is_constant(x) and storage_of(x) is None]


def on_computed_parts(node: UOp, sparse: Sparse, computed: Mapping[UOp, Storage]) -> UOp:
    """The value of `node`, with none of the graph that gave its parts."""

    def in_memory(part: UOp) -> UOp:
        storage = computed.get(part) or storage_of(part)
        if storage is None or part.op is Ops.BUFFER:
            return part
        return node_for(storage, part.shape, anywhere=part.device is None)

    return sparse.formula.dense([in_memory(part) for part in sparse.parts], node.shape)
