"""Gathers the few rows of a lookup's gradient, where an all-reduce would send the whole table.

before:  RESHARD(SCATTER(zeros, i: S(0), rows: S(0)): P, R)
after:   SCATTER(zeros, RESHARD(i, R), RESHARD(rows, R))

An embedding's gradient is the last of a backward pass, so no kernel is left to hide its journey.
"""

from __future__ import annotations

from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.sharding.placement import sharding_of
from minitensor.sharding.rules import SUM, R
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.pattern import PatternMatcher
from minitensor.uop.rewrite import graph_rewrite, toposort
from minitensor.uop.sparse import sparse_form


def _from_gathered_rows(node: UOp) -> UOp | None:
    source, mesh = node.src[0], node.arg.mesh
    if source.device != mesh:
        return None
    changes = enumerate(zip(sharding_of(source).placements, node.arg.placements, strict=True))
    axes = [axis for axis, change in changes if change == (SUM, R)]
    if not axes or (sparse := sparse_form(source)) is None:
        return None
    parts = []
    for part in sparse.parts:
        if part.device == mesh:
            sharding = sharding_of(part)
            for axis in axes:
                sharding = sharding.placed(axis, R, part.shape)
            part = tensors.reshard(part, sharding)
        parts.append(part)
    return tensors.reshard(sparse.formula.dense(parts, source.shape), node.arg)


def gather_sparse_rows(sink: UOp) -> UOp:
    order, replacements = toposort([sink]), {}
    for node in order if any(node.op is Ops.SCATTER for node in order) else ():
        if node.op is Ops.RESHARD:
            with origin_scope(node.origin or NOWHERE):
                if (gathered := _from_gathered_rows(node)) is not None:
                    replacements[node] = gathered
    return graph_rewrite(sink, PatternMatcher([]), None, replacements) if replacements else sink
