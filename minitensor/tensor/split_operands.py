"""Placements that an op chooses for itself, where choosing node by node would cost too much.

    attention split along the sequence    would store its scores
    a lookup in a split table             would make the table's whole gradient on each device
    a loss over split classes             would do the same for the logits

Each is written as RESHARD nodes around the op's usual graph, so the sharding pass does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minitensor.base.mesh import Mesh, Placement, Replicate, Shard, Sharding
from minitensor.dtype import DType, accumulator_dtype
from minitensor.sharding.placement import sharding_of
from minitensor.sharding.rules import is_lookup
from minitensor.tensor.gathered_param import GatheredParam, moved_both_ways
from minitensor.uop import tensors
from minitensor.uop.node import UOp, upper
from minitensor.uop.opcodes import Ops

_SAME_VALUES = (Ops.CAST, Ops.RESHARD, Ops.RESHAPE, Ops.PERMUTE)


def _held(x: UOp, mesh: Mesh) -> Sharding:
    return sharding_of(x).without_partial() if x.device == mesh else Sharding.replicated(mesh)


def splitting(x: UOp, dim: int) -> list[int]:
    """The mesh axes along which one of a value's axes is split."""
    if x.device is None or len(x.device) == 1:
        return []
    return [at for at, p in enumerate(sharding_of(x).placements) if p == Shard(dim % len(x.shape))]


def _changed(x: UOp, mesh: Mesh, dims: Mapping[int, int | None]) -> Sharding:
    """The value's sharding, except that these mesh axes split these of its axes, or none."""
    held, new = _held(x, mesh), Sharding.replicated(mesh)
    for at, (placement, chunk) in enumerate(zip(held.placements, held.chunks, strict=True)):
        wanted: Placement = placement
        if at in dims:
            wanted = Replicate() if (dim := dims[at]) is None else Shard(dim % len(x.shape))
        new = new.placed(at, wanted, x.shape, chunk if wanted == placement else 0)
    return new


class SequenceSplit(NamedTuple):
    """How attention works along the mesh axes that split its sequence.

    If the heads or the batch divide evenly, an all-to-all gives each device some of those, whole.
    Otherwise it keeps its queries, and gathers the keys and values for each of the two passes.
    """

    mesh: Mesh
    dims: dict[int, int]  # by mesh axis, what it splits meanwhile: counted from the end
    result: Sharding  # that of the queries

    @staticmethod
    def of(query: UOp, key: UOp, value: UOp, is_masked: bool) -> SequenceSplit | None:
        """None if the sequence is not split, or if only the keys are and there are few queries."""
        operands = query, key, value
        if not any(splitting(x, -2) for x in operands):
            return None
        mesh = max((x.device for x in operands if x.device), key=lambda mesh: len(mesh.shape))
        axes = splitting(query, -2) if query.device == mesh else []
        if isinstance(length := query.shape[-2], int) and length > upper(query.shape[-1]):
            free = (at for at, p in enumerate(_held(query, mesh).placements) if p == Replicate())
            theirs = [at for x in (key, value) if x.device == mesh for at in splitting(x, -2)]
            axes = sorted({*axes, *(at for at in free if at in theirs)})
        if not (axes := [at for at in axes if mesh.shape[at] > 1]):
            return None
        dims = dict.fromkeys(axes, -2)
        result = _changed(query, mesh, dims)

        def divides(x: UOp, dim: int, at: int) -> bool:
            placements = _changed(x, mesh, {**dims, at: dim}).placements
            pairs = zip(mesh.shape, placements, strict=True)
            return x.shape[dim] % math.prod(n for n, p in pairs if p == placements[at]) == 0

        rank = min(len(x.shape) for x in operands)
        leading = [d for d in range(-3, -rank - 1, -1) if _are_fixed(operands, d) and not is_masked]
        for at in axes:
            dims[at] = next((d for d in leading if all(divides(x, d, at) for x in operands)), -2)
        return SequenceSplit(mesh, dims, result)

    def queries(self, x: UOp) -> UOp:
        return moved_both_ways(x, _changed(x, self.mesh, self.dims))

    def keys(self, x: UOp) -> UOp:
        """Or values. Gathered ones are widened, so that their gradient is added up in 32 bits."""
        whole = {at: None if dim == -2 else dim for at, dim in self.dims.items()}
        wanted = _changed(x, self.mesh, dict.fromkeys(splitting(x, -2)) | whole)
        if None not in whole.values() or x.device != self.mesh or x.dtype.kind != "float":
            return moved_both_ways(x, wanted)
        return GatheredParam(wanted, x.dtype).of(x.cast(accumulator_dtype(x.dtype)))

    def mask(self, x: UOp) -> UOp:
        if x.device is None or not x.shape:
            return x
        rows = -2 if len(x.shape) > 1 and x.shape[-2] != 1 else None
        dims = dict.fromkeys(splitting(x, -1)) | dict.fromkeys(self.dims, rows)
        return moved_both_ways(x, _changed(x, self.mesh, dims))

    def output(self, x: UOp) -> UOp:
        """Split like the queries. That also holds for its gradient, which the kernel needs."""
        used = _changed(x, self.mesh, self.dims)
        final = _changed(x, self.mesh, dict.fromkeys(self.dims, -2))
        for at in self.dims:
            final = final.placed(at, final.placements[at], x.shape, self.result.chunks[at])
        return moved_both_ways(tensors.reshard(x, used), final)


def _are_fixed(operands: Sequence[UOp], dim: int) -> bool:
    return all(isinstance(size := x.shape[dim], int) and size > 0 for x in operands)


def _is_parameter(table: UOp) -> bool:
    while table.op is not Ops.LEAF and (table.op in _SAME_VALUES or tensors.is_annotation(table)):
        table = table.src[0]
    return table.op is Ops.LEAF


def lookup(table: UOp, index: UOp, axis: int) -> UOp:
    """A GATHER. Where the table is split along that axis, the indices travel and not the table."""
    found = tensors.gather(table, index, axis)
    if (mesh := table.device) is None or not (axes := splitting(table, axis)):
        return found
    if found.device != mesh or not is_lookup(found):
        return found
    line = index.src[0] if index.op is Ops.EXPAND else index
    everywhere, asked = dict.fromkeys(axes), _held(index, mesh)
    if line.device is not None:
        index = moved_both_ways(line, _changed(line, mesh, everywhere)).expand(index.shape)

    def gradient(g: UOp, node: UOp) -> tuple[UOp, None]:
        _, source, picks = node.src
        wide = accumulator_dtype(g.dtype)
        zeros = tensors.reshard(tensors.full(source.shape, 0, wide), _held(source, mesh))
        rows = g if g.device is None else tensors.reshard(g, _changed(g, mesh, everywhere))
        return tensors.scatter(zeros, picks, rows.cast(wide), axis, Ops.ADD).cast(g.dtype), None

    found = tensors.gather(table, index, axis)
    # Each device gets the rows that it asked for. A batch from split data is split in any case.
    is_batch = isinstance(found.shape[axis], int) and not _is_parameter(table)
    splits = dict.fromkeys(axes if is_batch else (), axis)
    splits |= {at: p.dim for at in axes if isinstance(p := asked.placements[at], Shard)}
    if splits:
        found = tensors.reshard(found, _changed(found, mesh, splits))
    return tensors.with_gradient(found, [table, index], gradient)


def like_rows(x: UOp, scores: UOp, axis: int) -> UOp:
    """A value for each row. If the classes are split, it is with each part of its row."""
    if scores.device is None or not (axes := splitting(scores, axis)):
        return x
    column = x.reshape(tensors.replaced(scores.shape, axis, 1))
    wanted = _changed(scores, scores.device, dict.fromkeys(axes))
    return tensors.reshard(column, wanted).reshape(x.shape)


def classes_of(scores: UOp, axis: int, dtype: DType) -> UOp:
    """Each score's class, split as it is. What is compared with that stays split too."""
    classes = tensors.iota_along(scores.shape, axis, dtype)
    if scores.device is None or not splitting(scores, axis):
        return classes
    return tensors.reshard(classes, _held(scores, scores.device))
