"""Adds up the gradients that reach one value, at a cost that follows their own sizes.

The gradient of a slice or a lookup is zeros with a few elements set. A few of those are added as
they are, which fuses into one kernel. Many are written into one buffer instead:

    before:  PAD(a) + PAD(b) + SCATTER(zeros, i, c) + ...
    after:   SCATTER(UPDATE(UPDATE(zeros, a), b), i, c) ...

Very many slices along one axis are joined with CAT, which takes one step however many they are.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from minitensor.helpers import partition
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, as_index, upper
from minitensor.uop.opcodes import Ops

_MOST_ADDED = 4
_MOST_WRITTEN = 16  # one by one, with a kernel for each

_Bounds = list[tuple[int, int]]  # of a box, along each axis


def _is_sparse(flow: UOp) -> bool:
    if flow.op is Ops.SCATTER and flow.arg.op is Ops.ADD:
        return tensors.is_zero(flow.src[0])
    return flow.op is Ops.PAD


def _joined(slices: Sequence[UOp]) -> list[UOp]:
    """Many slices along one axis as a few CATs, each of some that do not overlap. Else nothing."""
    if len(slices) <= _MOST_WRITTEN:
        return []
    shape = slices[0].shape
    axes = {axis for x in slices for axis, n in enumerate(x.src[0].shape) if n != shape[axis]}
    axis = min(axes)
    spans = [(x.arg.starts[axis], x.src[0].shape[axis], x.src[0]) for x in slices]
    if len(axes) > 1 or not all(isinstance(n, int) for x in spans for n in (*x[:2], shape[axis])):
        return []
    layers: list[list[UOp]] = []
    ends: list[int] = []

    def zeros(size: Dim) -> list[UOp]:
        gap = tensors.full(tensors.replaced(shape, axis, size), 0, slices[0].dtype)
        return [gap] if size != 0 else []

    for start, size, part in sorted(spans, key=lambda span: span[0]):
        at = next((at for at, end in enumerate(ends) if end <= start), len(ends))
        if at == len(ends):
            layers.append([])
            ends.append(0)
        layers[at] += [*zeros(start - ends[at]), part]
        ends[at] = start + size
    if len(layers) * upper(shape[axis]) > _MOST_ADDED * (
        upper(shape[axis]) + sum(n for _, n, _ in spans)
    ):
        return []  # they would be mostly zeros
    return [
        tensors.cat([*x, *zeros(shape[axis] - end)], axis)
        for x, end in zip(layers, ends, strict=True)
    ]


def accumulate(flows: Sequence[UOp]) -> UOp:
    if len(flows) == 1:
        return flows[0]
    sparse, dense = partition(flows, _is_sparse) if len(flows) > _MOST_ADDED else ([], flows)
    if len(sparse) <= _MOST_ADDED:
        return functools.reduce(operator.add, flows)
    slices, lookups = partition(sparse, lambda flow: flow.op is Ops.PAD)
    if joins := _joined(slices):
        dense, slices = [*dense, *joins], []
    zeros = lookups[0].src[0] if lookups else tensors.zeros_like(flows[0])  # with their placement
    total = functools.reduce(operator.add, dense) if dense else zeros
    written: _Bounds | None = None  # holds all slices so far
    for flow in slices:
        (part,), starts = flow.src, flow.arg.starts
        ends = zip(map(as_index, starts), map(as_index, part.shape), strict=True)
        box = [(start.vmin, (start + size).vmax) for start, size in ends]
        pairs = list(zip(box, written or box, strict=True))
        if dense or (written and all(a < d and c < b for (a, b), (c, d) in pairs)):
            part = tensors.shrink(total, starts, part.shape) + part
        written = [(min(a, c), max(b, d)) for (a, b), (c, d) in pairs]
        total = tensors.update(total, part, starts, (1,) * len(starts))
    for flow in lookups:
        total = flow.with_src(total, *flow.src[1:])
    return total
