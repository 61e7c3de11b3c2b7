"""Layout assignment: chooses the order in memory of each intermediate's axes.

A convolution puts its channels last, because its vectors run along them. Anything else, a 1 x 1
convolution too, follows its largest input, so no kernel transposes unless a result must be
row-major:

    before:  h = conv(x, w);  a = relu(h);  y = conv(a, v), all as (N, C, H, W)
    after:   h and a lie as (N, H, W, C), and only y as (N, C, H, W)
"""

from __future__ import annotations

from minitensor.schedule.canonicalize import is_unset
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
        self._orders: dict[UOp, list[int]] = {}
        self.transposing: set[Stage] = set()  # must be row-major, though their input is not

    def strides(self, value: UOp) -> tuple[Dim, ...]:
        return self._strides.get(value) or strides_of(value.shape)

    def steps(self, read: Read) -> dict[UOp, int]:
        """At most how far a read moves when each counter steps."""
        strides = strides_in(offset_of(read.at, self.strides(read.source)))
        return {term: max(-as_index(k).vmin, as_index(k).vmax) for term, k in strides.items()}

    def is_row_major(self, value: UOp) -> bool:
        return self.strides(value) == strides_of(value.shape)

    def order(self, value: UOp) -> list[int]:
        """The axes, from the outermost in memory."""
        return self._orders.get(value) or list(range(len(value.shape)))

    def set_order(self, value: UOp, order: list[int]) -> None:
        self._orders[value] = order
        strides = strides_of(tuple(value.shape[axis] for axis in order))
        self._strides[value] = tuple(strides[position] for position in tensors.inverse(order))


def choose_layouts(stages: Stages) -> Layouts:
    layouts = Layouts()
    for stage in stages.work:
        if not isinstance(stage, Stage) or not stage.node.shape:
            continue
        is_dot = stage.node.op is Ops.DOT
        if stage.node.op is Ops.UPDATE and stage.node not in stages.row_major:
            _lay_out_join(stage, layouts)
        elif stage.node not in stages.row_major:
            order = _channels_last(stage, layouts) if is_dot else _like_input(stage, layouts)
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
        if read.source.op is Ops.DOT and not layouts.is_row_major(read.source)
    )


def _is_windowed(node: UOp) -> bool:
    while node.op in VIEWS and node.op is not Ops.WINDOW:
        node = node.src[0]
    return node.op is Ops.WINDOW and any(window.span > 1 for window in node.arg)


def _channels_last(stage: Stage, layouts: Layouts) -> list[int] | None:
    """The other operand's axes go last, after windows or an image whose channels are last."""
    dot, labels = stage.node, stage.node.arg
    images = {
        read.source
        for read in stage.reads
        if any(layouts.steps(read).get(column) == 1 for column in stage.columns)
        and sum(row in layouts.steps(read) for row in stage.rows) > 1
    }
    for operand, own in zip(map(unwidened, dot.src), labels, strict=False):
        if _is_windowed(operand) or tensors.behind_strides(operand) in images:
            return sorted(range(len(labels.out)), key=lambda axis: labels.out[axis] not in own)
    return None


def _like_input(stage: Stage, layouts: Layouts) -> list[int] | None:
    index = stage.own_index(stage.counters)
    for read in sorted(stage.reads, key=lambda read: -capacity(read.source.shape)):
        strides = layouts.steps(read)
        # An axis that is looked up lies where the source has the axis that the lookup moves along.
        looked_up = [step for term, step in strides.items() if term.op is Ops.CAST]
        missing = [at for at in index if at is not ZERO and at not in strides]
        if len(missing) == len(looked_up) == 1 and not layouts.is_row_major(read.source):
            strides[missing.pop()] = looked_up[0]
        if not missing:
            return sorted(range(len(index)), key=lambda axis: -strides.get(index[axis], 0))
    return None


def _lay_out_join(stage: Stage, layouts: Layouts) -> None:
    """The first write follows an input that is not row-major, and the others follow that write."""
    write, (seed, part) = stage.node, stage.node.src
    if not is_unset(seed):
        layouts.set_order(write, layouts.order(seed))
    elif all(size != 1 or whole == 1 for size, whole in zip(part.shape, write.shape, strict=True)):
        is_turned = not all(layouts.is_row_major(read.source) for read in stage.reads)
        if is_turned and (order := _like_input(stage, layouts)) is not None:
            layouts.set_order(write, order)
