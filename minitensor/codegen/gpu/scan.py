"""The GPU kernel family for scans, such as `cumsum`: a team of work-items scans each row together.

The team takes its row a tile at a time. Each item scans a few consecutive elements in registers.
The team scans the items' totals through shared memory, and each item then combines its elements
with all that came before them. For a sum, with three items of two elements:

    [1 2] [3 4] [5 6]  ->  [1 3] [3 7] [5 11]  ->  before: 0, 3, 10  ->  [1 3] [6 10] [15 21]

The tile's total is carried into the next tile. `schedule/parallel_scan.py` has already cut rows
that are too long and too few to keep the GPU busy.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.gpu.items import enough_items
from minitensor.codegen.gpu.row_groups import RowGroup
from minitensor.codegen.loops.axes import count, stride
from minitensor.codegen.loops.builder import Loops
from minitensor.codegen.loops.nest import positions
from minitensor.helpers import ceildiv, power_of_two
from minitensor.uop import tensors
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_PER_ITEM = 8  # elements of a tile
_WAVE = 32  # items whose accesses the memory serves together

# What a stretch of a row comes to by itself. If the scan has factors, then their product too.
Stretch = Sequence[UOp]


def _definition(kernel: Kernel) -> tuple[Ops, Stretch] | None:
    """A scan's op and one element, read back from `Stage.define`. None for any other kernel."""
    pointer, _, result = kernel.stores[0].src[:3]
    if kernel.kind is not KernelKind.SERIAL or result.op is not Ops.WHERE:
        return None
    _, step, value = result.src
    factors = step.src[1:2] if step.op is Ops.FMA else ()
    if step.op is Ops.WHERE:
        factors, step = step.src[:1], step.src[1]
    last = step.src[0] if step.src else step
    return (step.op, (value, *factors)) if last.op is Ops.LOAD and last.src[0] is pointer else None


@dataclass(frozen=True)
class GroupScan:
    rows: int  # in a work-group
    lanes: int  # the items that share a row
    each: int  # the elements of a tile that one item scans
    lanes_adjoin: bool  # whether neighbouring items are in one row

    def lower(self, kernel: Kernel) -> Loops:
        definition = _definition(kernel)
        assert definition is not None
        return _Writer(kernel, self, *definition).write()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[GroupScan]:
        if self.lanes > 1:
            yield dataclasses.replace(self, rows=self.rows * 2, lanes=self.lanes // 2)
        if self.each > 1:
            yield dataclasses.replace(self, each=self.each // 2)


def choose_group_scan(kernel: Kernel, target: Target) -> GroupScan | None:
    if (definition := _definition(kernel)) is None:
        return None
    rows, length, size = count(kernel.rows), count(kernel.columns), target.group_size
    each = min(_PER_ITEM, length)
    bytes_per_item = sum(node.dtype.itemsize for node in definition[1]) * ((each | 1) + 2)
    while size > 1 and size * bytes_per_item > target.shared_bytes:
        size //= 2
    apart = stride(kernel.stores[0], kernel.columns[-1]) or 1
    lanes = min(size, power_of_two(ceildiv(length, each)))
    if apart > 1:  # the rows run along memory, and must leave room for a wave of them
        side_by_side = min(_WAVE, power_of_two(apart))
        wanted = power_of_two(ceildiv(2 * enough_items(target), rows))
        lanes = min(lanes, wanted, max(1, size // side_by_side))
    return GroupScan(min(size // lanes, power_of_two(rows)), lanes, each, apart == 1)


class _Writer:
    def __init__(self, kernel: Kernel, config: GroupScan, op: Ops, element: Stretch) -> None:
        self.config, self.op, self.element = config, op, element
        self.group = RowGroup(kernel, config.rows, config.lanes, config.lanes_adjoin)
        self.length = positions(kernel.columns)

    def _after(self, last: UOp, stretch: Stretch) -> UOp:
        return tensors.scan_step(self.op, last, *stretch)

    def _joined(self, first: Stretch, second: Stretch) -> Stretch:
        products = (a * b for a, b in zip(first[1:], second[1:], strict=True))
        return self._after(first[0], second), *products

    def write(self) -> Loops:
        group, builder, lane = self.group, self.group.builder, self.group.lane
        rows, lanes, each = self.config.rows, self.config.lanes, self.config.each
        own = [lane * each + n for n in range(each)]
        # Neighbouring items go to neighbouring memory, and trade elements to get their own.
        trades = self.config.lanes_adjoin and lanes > 1 and each > 1
        accessed = [n * lanes + lane for n in range(each)] if trades else own
        pitch = each | 1  # odd, so that the items' own elements start in different banks
        tiles = [builder.shared(x.dtype, rows * lanes * pitch) for x in self.element]

        def traded(memory: UOp, values: Sequence[UOp], *ways: Sequence[UOp]) -> Sequence[UOp]:
            start = group.team * lanes * pitch
            to, wanted = ([start + at // each * pitch + at % each for at in way] for way in ways)
            return group.exchange(memory, values, to, wanted) if trades else values

        carry = builder.registers(self.element[0].dtype, ())
        builder.store(carry, 0, UOp.const(0, carry.dtype))
        for tile in builder.loop(ceildiv(self.length, lanes * each)):
            first = tile * lanes * each
            read = zip(*(group.read(self.element, first + at) for at in accessed), strict=True)
            parts = [traded(*pair, accessed, own) for pair in zip(tiles, read, strict=True)]
            elements: Iterator[Stretch] = zip(*parts, strict=True)
            prefixes = list(itertools.accumulate(elements, self._joined))
            before, whole = self._over_lanes(prefixes[-1], barrier_follows=trades)
            last = builder.load(carry, 0)
            start, total = ((tile > 0).where(self._after(last, x), x[0]) for x in (before, whole))
            start = (lane > 0).where(start, last)
            results = [(tile + lane > 0).where(self._after(start, x), x[0]) for x in prefixes]
            builder.finish(*results)
            builder.store(carry, 0, total)
            for at, result in zip(accessed, traded(tiles[0], results, own, accessed), strict=True):
                group.write(first + at, result)
        return group.loops()

    def _over_lanes(self, total: Stretch, barrier_follows: bool) -> tuple[Stretch, Stretch]:
        """What the team's earlier items hold together, and what all of its items do."""
        group, builder, lane = self.group, self.group.builder, self.group.lane
        rows, lanes = self.config.rows, self.config.lanes
        if lanes == 1:
            return total, total
        apart = 1 if self.config.lanes_adjoin else rows
        # Two halves take turns, so one barrier a step is enough.
        shared = [builder.shared(x.dtype, 2 * rows * lanes) for x in total]
        halves = itertools.cycle((group.item, group.item + rows * lanes))

        def from_lanes(stretch: Stretch, *others: UOp) -> list[Stretch]:
            slot = next(halves)
            for memory, value in zip(shared, stretch, strict=True):
                builder.store(memory, slot, value)
            builder.barrier(group.item)
            slots = [slot + (other.maximum(0) - lane) * apart for other in others]
            return [[builder.load(memory, at) for memory in shared] for at in slots]

        for distance in (1 << level for level in range(lanes.bit_length() - 1)):
            joined = self._joined(from_lanes(total, lane - distance)[0], total)
            total = [(lane >= distance).where(*pair) for pair in zip(joined, total, strict=True)]
        before, whole = from_lanes(total, lane - 1, ZERO + (lanes - 1))
        if not barrier_follows:
            builder.barrier(group.item)
        return before, whole
