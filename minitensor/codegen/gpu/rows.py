"""The map, row and serial families on a GPU.

A work-group takes a few rows. The items that share a row take its columns in turn, and combine
their totals in a tree. Neighbouring items go to neighbouring memory, along rows or along columns.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.codegen.loops.axes import accesses, by_stride, count, stride
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.nest import place, positions
from minitensor.codegen.loops.passes import Pass, Totals, in_levels, passes_of
from minitensor.codegen.loops.point import Point
from minitensor.helpers import ceildiv, power_of_two
from minitensor.target import Target
from minitensor.uop.index import both
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Family, Kernel
from minitensor.uop.rewrite import toposort

_WAVE = 32  # items whose accesses the memory serves together
_ENOUGH_ITEMS = 1 << 16  # to keep a large GPU busy
_FEWEST_COLUMNS = 4  # for each item, or the tree costs more than the pass


@dataclass(frozen=True)
class GroupRows:
    rows: int  # in a work-group
    lanes: int  # the items that share a row
    lanes_adjoin: bool  # whether neighbouring items are in one row

    def lower(self, kernel: Kernel) -> Loops:
        return _Writer(kernel, self).write()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[GroupRows]:
        if self.rows > 1:
            yield dataclasses.replace(self, rows=self.rows // 2)
        if kernel.family is Family.ROW and self.lanes > 1:
            yield dataclasses.replace(self, rows=self.rows * 2, lanes=self.lanes // 2)
            if self.rows > 1:
                yield dataclasses.replace(self, rows=self.rows // 2, lanes=self.lanes * 2)


def _largest(kernel: Kernel) -> list[UOp]:
    return sorted(accesses(*kernel.stores), key=lambda access: -access.src[0].shape[0])


def choose_group_rows(kernel: Kernel, target: Target) -> GroupRows:
    rows, size, lanes, adjoin = count(kernel.rows), target.group_size, 1, False
    if kernel.columns and kernel.family is not Family.SERIAL:
        sums = [node for node in toposort(kernel.stores) if node.op is Ops.ACCUMULATE]
        while size > 1 and size * sum(node.dtype.itemsize for node in sums) > target.shared_bytes:
            size //= 2
        adjoin = any(stride(_largest(kernel)[0], column) in (1, -1) for column in kernel.columns)
        # Rows that run along memory must leave room for a wave of them.
        most = size if adjoin else max(1, size // min(_WAVE, power_of_two(rows)))
        wanted = max(_WAVE if adjoin else 1, power_of_two(ceildiv(_ENOUGH_ITEMS, rows)))
        lanes = min(most, wanted, power_of_two(count(kernel.columns) // _FEWEST_COLUMNS))
    return GroupRows(min(size // lanes, power_of_two(rows)), lanes, adjoin)


class _Writer:
    def __init__(self, kernel: Kernel, schedule: GroupRows) -> None:
        self.kernel, self.schedule, self.builder = kernel, schedule, Builder(kernel.stores)
        # A map's stores decide, since a cache helps scattered loads more.
        deciding = [*kernel.stores * (not kernel.columns), *_largest(kernel)]
        rows, in_order = by_stride(kernel.rows, deciding), kernel.family is Family.SERIAL
        self.columns = kernel.columns if in_order else by_stride(kernel.columns, deciding)
        self.groups = ceildiv(count(rows), schedule.rows)
        group, self.item = work_item(self.groups, schedule.rows * schedule.lanes)
        if schedule.lanes_adjoin:
            row, self.lane = self.item // schedule.lanes, self.item % schedule.lanes
        else:
            row, self.lane = self.item % schedule.rows, self.item // schedule.rows
        self.row, self.exists = place(rows, group * schedule.rows + row)

    def write(self) -> Loops:
        point = Point(self.builder, self.row)
        passes, last_stores = passes_of(self.kernel, self.builder, None)
        for one in passes:
            totals = self._over_columns(one, point).values()
            if self.schedule.lanes > 1 and totals:
                totals = self._over_lanes(one, totals)
            point = point.knowing(dict(zip(one.sums, totals, strict=True)))
        if last_stores:
            for _ in self.builder.when(both(self.exists, self.lane < 1)):
                point.store(last_stores)
        return Loops(self.builder.sink(), self.groups)

    def _over_columns(self, one: Pass, point: Point) -> Totals:
        def add(totals: Totals, below: Totals | UOp) -> None:
            if isinstance(below, Totals):
                totals.add([[value] for value in below.values()])
                return
            column, exists = place(self.columns, below * self.schedule.lanes + self.lane)
            for _ in self.builder.when(both(self.exists, exists)):
                inner = point.knowing(column)
                totals.add([inner.values(term) for term in one.terms])
                inner.store(one.stores)

        steps = ceildiv(positions(self.columns), self.schedule.lanes)
        fresh = functools.partial(Totals, self.builder, one.sums, ())
        return in_levels(self.builder, steps, fresh, add)

    def _over_lanes(self, one: Pass, totals: list[UOp]) -> list[UOp]:
        builder, item = self.builder, self.item
        rows, lanes = self.schedule.rows, self.schedule.lanes
        apart = 1 if self.schedule.lanes_adjoin else rows
        shared = [builder.shared(total.dtype, rows * lanes) for total in totals]
        for memory, total in zip(shared, totals, strict=True):
            builder.store(memory, item, total)
        # An output may take the place of an input that the other items have just read.
        builder.barrier(item, for_buffers=True)
        for half in (lanes >> level for level in range(1, lanes.bit_length())):
            for _ in builder.when(self.lane < half):
                for node, memory in zip(one.sums, shared, strict=True):
                    own, other = (builder.load(memory, at) for at in (item, item + half * apart))
                    builder.store(memory, item, own.alu(node.arg, other))
            builder.barrier(item)
        return [builder.load(memory, item - self.lane * apart) for memory in shared]
