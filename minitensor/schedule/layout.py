"""Chooses the order in memory of each intermediate's axes.

A convolution puts its channels last, because its vectors run along them. Anything else follows
its largest input, so no kernel transposes unless a result has to be row-major.
"""

from __future__ import annotations

from minitensor.schedule.stages import Stage, Stages
from minitensor.uop import tensors
from minitensor.uop.index import ZERO, offset_of, terms_of
from minitensor.uop.node import UOp, capacity, row_major
from minitensor.uop.opcodes import VIEWS, Ops


class Layouts:
    """Strides in elements. A value is row-major unless it was given another order."""

    def __init__(self) -> None:
        self._strides: dict[UOp, tuple[int, ...]] = {}

    def strides(self, value: UOp) -> tuple[int, ...]:
        return self._strides.get(value) or row_major(value.shape)

    def set_order(self, value: UOp, order: list[int]) -> None:
        strides = row_major([value.shape[axis] for axis in order])
        self._strides[value] = tuple(strides[position] for position in tensors.inverse(order))


def choose_layouts(stages: Stages) -> Layouts:
    layouts = Layouts()
    for stage in stages.work:
        if isinstance(stage, Stage) and stage.node not in stages.row_major:
            is_dot = stage.node.op is Ops.DOT
            order = _channels_last(stage.node) if is_dot else _like_input(stage, layouts)
            if order is not None:
                layouts.set_order(stage.node, order)
    return layouts


def _is_windowed(node: UOp) -> bool:
    while node.op in VIEWS and node.op is not Ops.WINDOW:
        node = node.src[0]
    return node.op is Ops.WINDOW


def _channels_last(dot: UOp) -> list[int] | None:
    labels = dot.arg
    for operand, own in zip(dot.src, labels, strict=False):
        if _is_windowed(operand):
            return sorted(range(len(labels.out)), key=lambda axis: labels.out[axis] not in own)
    return None


def _like_input(stage: Stage, layouts: Layouts) -> list[int] | None:
    index = stage.own_index(stage.counters)
    for read in sorted(stage.reads, key=lambda read: -capacity(read.source.shape)):
        strides = terms_of(offset_of(read.at, layouts.strides(read.source)))[0]
        if all(at is ZERO or at in strides for at in index):
            return sorted(range(len(index)), key=lambda axis: -abs(strides.get(index[axis], 0)))
    return None
