"""Layout assignment: chooses the order in memory of each intermediate's axes.

A convolution puts its channels last, because its vectors run along them. Anything else follows
its largest input, so no kernel transposes unless a result has to be row-major:

    before:  h = conv(x, w);  a = relu(h);  y = conv(a, v), all as (N, C, H, W)
    after:   h and a lie as (N, H, W, C), and only y as (N, C, H, W)
"""

from __future__ import annotations

from minitensor.schedule.materialize import SEEDED, unwidened
from minitensor.schedule.stages import Read, Stage, Stages
from minitensor.uop import tensors
from minitensor.uop.index import ZERO, offset_of, strides_in, strides_of
from minitensor.uop.node import Dim, UOp, as_index, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS

_FEWEST_CHANNELS = 8  # that are worth transposing in squares


class Layouts:
    """Strides in elements. A value is row-major unless it was given another order."""

    def __init__(self) -> None:
        self._strides: dict[UOp, tuple[Dim, ...]] = {}
        self.transposing: set[Stage] = set()  # must be row-major, though their input is not

    def strides(self, value: UOp) -> tuple[Dim, ...]:
        return self._strides.get(value) or strides_of(value.shape)

    def steps(self, read: Read) -> dict[UOp, int]:
        """At most how far a read moves when each counter steps."""
        strides = strides_in(offset_of(read.at, self.strides(read.source)))
        return {term: max(-as_index(k).vmin, as_index(k).vmax) for term, k in strides.items()}

    def set_order(self, value: UOp, order: list[int]) -> None:
        strides = strides_of(tuple(value.shape[axis] for axis in order))
        self._strides[value] = tuple(strides[position] for position in tensors.inverse(order))


def choose_layouts(stages: Stages) -> Layouts:
    layouts = Layouts()
    for stage in stages.work:
        if not isinstance(stage, Stage) or not stage.node.shape:
            continue
        is_dot = stage.node.op is Ops.DOT
        if stage.node not in stages.row_major:
            order = _channels_last(stage.node) if is_dot else _like_input(stage, layouts)
            if order is not None:
                layouts.set_order(stage.node, order)
        elif stage.node.op not in SEEDED and _is_across_input(stage, layouts):
            layouts.transposing.add(stage)
    return layouts


def _is_across_input(stage: Stage, layouts: Layouts) -> bool:
    """Whether the stage's last axis is not the one along which a convolution gives its input."""
    last = next((at for at in reversed(stage.own_index(stage.counters)) if at is not ZERO), None)
    return last is not None and any(
        layouts.steps(read).get(last, 0) >= _FEWEST_CHANNELS
        for read in stage.reads
        if read.source.op is Ops.DOT
        and layouts.strides(read.source) != strides_of(read.source.shape)
    )


def _is_windowed(node: UOp) -> bool:
    while node.op in VIEWS and node.op is not Ops.WINDOW:
        node = node.src[0]
    return node.op is Ops.WINDOW and any(window.span > 1 for window in node.arg)


def _channels_last(dot: UOp) -> list[int] | None:
    labels = dot.arg
    for operand, own in zip(dot.src, labels, strict=False):
        if _is_windowed(unwidened(operand)):
            return sorted(range(len(labels.out)), key=lambda axis: labels.out[axis] not in own)
    return None


def _like_input(stage: Stage, layouts: Layouts) -> list[int] | None:
    index = stage.own_index(stage.counters)
    for read in sorted(stage.reads, key=lambda read: -capacity(read.source.shape)):
        strides = layouts.steps(read)
        if all(at is ZERO or at in strides for at in index):
            return sorted(range(len(index)), key=lambda axis: -strides.get(index[axis], 0))
    return None
