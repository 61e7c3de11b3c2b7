"""The family for row and serial kernels on a GPU.

A work-group takes a few rows. The items that share a row take its columns in turn, and then combine
their totals. Neighbouring items go to neighbouring vectors of memory, along rows or along columns.

If an item's few columns are written out, every pass over them is made of the same nodes. So a row
is loaded once, and what two passes both need, such as a softmax's powers, stays in registers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.gpu.items import enough_items, largest_accesses, locate, vector_width
from minitensor.codegen.loops.axes import by_stride, count, instructions, stride
from minitensor.codegen.loops.builder import Builder, Loops, tree_reduce, unstack, work_item
from minitensor.codegen.loops.nest import positions
from minitensor.codegen.loops.passes import (
    TERMS_PER_LEVEL,
    Pass,
    Totals,
    in_levels,
    pass_count,
    passes_of,
    per_column,
)
from minitensor.codegen.loops.point import Point, store_all
from minitensor.helpers import ceildiv, power_of_two
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_LINE_BYTES = 128  # that the memory serves to neighbouring items together
_MOST_HELD = 48  # elements that an item keeps in registers
_MOST_STEPS = 16  # that are written out
_MOST_INSTRUCTIONS = 2048  # likewise
_LIGHT = 128  # instructions for an element, up to which few registers will do
_FEWEST_COLUMNS = 4  # for each item, or combining costs more than the pass


@dataclass(frozen=True)
class GroupRows:
    rows: int  # the items of a work-group that are in different rows
    lanes: int  # the items that share a row
    lanes_adjoin: bool  # whether neighbouring items, and a vector's lanes, are in one row
    width: int = 1  # of a vector
    unrolled: int = 1  # steps along a row that are written out
    warp: int = 0  # see Target.warp_size

    def lower(self, kernel: Kernel) -> Loops:
        return _Writer(kernel, self).write()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[GroupRows]:
        if self.rows * self.lanes > max(self.lanes, self.warp):
            yield dataclasses.replace(self, rows=self.rows // 2)
        if kernel.kind is KernelKind.ROW and self.lanes > 1:
            yield dataclasses.replace(self, rows=self.rows * 2, lanes=self.lanes // 2)
            if self.rows > 1:
                yield dataclasses.replace(self, rows=self.rows // 2, lanes=self.lanes * 2)
        if kernel.kind is KernelKind.ROW:
            yield from (dataclasses.replace(self, unrolled=n) for n in (1, 2, 4, 8))


def choose_group_rows(kernel: Kernel, target: Target) -> GroupRows:
    rows, size, among = count(kernel.rows), target.group_size, largest_accesses(kernel)
    if not kernel.columns or kernel.kind is KernelKind.SERIAL:
        return GroupRows(min(size, power_of_two(rows)), 1, False)
    adjoin = any(stride(among[0], column) in (1, -1) for column in kernel.columns)
    along = by_stride(kernel.columns if adjoin else kernel.rows, among)
    nodes, varying = toposort(kernel.stores), per_column(kernel)
    work = max(1, instructions(nodes))
    width = vector_width(among, along[-1]) if along and work < _MOST_INSTRUCTIONS // 8 else 1
    each = sum(x.dtype.itemsize for x in nodes if x.op is Ops.ACCUMULATE) * (1 if adjoin else width)
    while size > 1 and size * each > target.shared_bytes // 2:
        size //= 2
    loads = sum(ceildiv(x.dtype.itemsize, 4) for x in varying if x.op is Ops.LOAD)
    most = min(_MOST_HELD // max(loads, 1), 2 * _MOST_STEPS, _MOST_INSTRUCTIONS // work)
    held = max(1, min(_MOST_STEPS, most // width))
    line = min(32, _LINE_BYTES // (width * among[0].src[0].dtype.itemsize))

    if adjoin:
        steps = count(kernel.columns) // width
        busy = min(ceildiv(enough_items(target), rows), steps)
        lanes = power_of_two(max(ceildiv(steps, held), busy, min(line, ceildiv(steps, 2))))
        # Few long rows at a time stay in the cache from pass to pass.
        if lanes > size and work <= _LIGHT and (pass_count(kernel) > 1 or busy > size):
            size = max(size, min(lanes, target.largest_group))
            held = min(held, max(1, _MOST_STEPS // (width * max(loads, 1)))) if size > 512 else held
        lanes = min(lanes, size)
    else:
        rows, steps = rows // width, count(kernel.columns)
        wanted = power_of_two(min(ceildiv(enough_items(target), rows), steps // _FEWEST_COLUMNS))
        lanes = min(wanted, max(1, size // min(line, power_of_two(rows))))
    steps = ceildiv(steps, lanes)
    unrolled = steps if steps <= held else min(held, 4 if width > 1 else 8)
    rows = max(min(size // lanes, power_of_two(rows)), target.warp_size // lanes, 1)
    return GroupRows(rows, lanes, adjoin, width, unrolled, target.warp_size)


class _Writer:
    def __init__(self, kernel: Kernel, config: GroupRows) -> None:
        self.kernel, self.config, self.builder = kernel, config, Builder(kernel.stores)
        among, in_order = largest_accesses(kernel), kernel.kind is KernelKind.SERIAL
        rows = by_stride(kernel.rows, among)
        self.columns = kernel.columns if in_order else by_stride(kernel.columns, among)
        self.column_width = config.width if config.lanes_adjoin else 1
        row_width = config.width // self.column_width
        self.groups = ceildiv(count(rows) // row_width, config.rows)
        group, self.item = work_item(self.groups, config.rows * config.lanes)
        if config.lanes_adjoin:
            self.row, self.lane = self.item // config.lanes, self.item % config.lanes
        else:
            self.row, self.lane = self.item % config.rows, self.item // config.rows
        values, exists = locate(rows, group * config.rows + self.row, row_width)
        self.point = Point(self.builder, values).gated(exists)
        if row_width > 1:
            self.point = self.point.across(rows[-1], row_width)

    def write(self) -> Loops:
        point = self.point
        passes, last_stores = passes_of(self.kernel, self.builder, None)
        for one in passes:
            totals = self._over_columns(one, point).values()
            if self.column_width > 1:
                totals = [
                    tree_reduce(unstack(x), node.arg)
                    for x, node in zip(totals, one.sums, strict=True)
                ]
            if self.config.lanes > 1 and totals:
                has_warps = self.config.warp and self.config.lanes_adjoin
                totals = (self._in_warps if has_warps else self._in_a_tree)(one, totals)
            point = point.knowing(dict(zip(one.sums, totals, strict=True)))
        if last_stores:
            store_all([point.gated(self.lane < 1)], last_stores)
        return Loops(self.builder.sink(), self.groups)

    def _over_columns(self, one: Pass, point: Point) -> Totals:
        lanes, unrolled, width = self.config.lanes, self.config.unrolled, self.column_width
        point = point.across(self.columns[-1], width) if width > 1 else point

        def add(totals: Totals, below: Totals | UOp, steps: int = unrolled) -> None:
            if isinstance(below, Totals):
                totals.add([[value] for value in below.values()])
                return
            flats = ((below * unrolled + step) * lanes + self.lane for step in range(steps))
            places = [locate(self.columns, flat, width) for flat in flats]
            points = [point.knowing(values).gated(exists) for values, exists in places]
            for inner, (_, exists) in zip(points, places, strict=True):
                totals.add([inner.values(term) for term in one.terms], exists)
            store_all(points, one.stores)

        # The whole rounds need no gates. What is left of a known length follows them.
        vectors, rest = positions(self.columns) // width, 0
        rounds = ceildiv(vectors, lanes * unrolled)
        if vectors.op is Ops.CONST:
            rounds, rest = vectors // (lanes * unrolled), vectors.arg % (lanes * unrolled)
        fresh = functools.partial(Totals, self.builder, one.sums, point.shape)
        totals = in_levels(self.builder, rounds, fresh, add, TERMS_PER_LEVEL // unrolled)
        add(totals, rounds, ceildiv(rest, lanes))
        return totals

    def _in_warps(self, one: Pass, totals: list[UOp]) -> list[UOp]:
        """Each warp combines its own, and then those of the row's other warps."""
        builder, lanes, warp = self.builder, self.config.lanes, self.config.warp

        def combined(values: list[UOp], items: int) -> list[UOp]:
            pairs = zip(values, one.sums, strict=True)
            return [builder.all_reduce(value, node.arg, items) for value, node in pairs]

        totals = combined(totals, min(lanes, warp))
        if (warps := lanes // warp) < 2:
            return totals
        shared = [builder.shared(total.dtype, self.config.rows * warps) for total in totals]
        for _ in builder.when(self.item % warp < 1):
            for memory, total in zip(shared, totals, strict=True):
                builder.store(memory, self.item // warp, total)
        builder.barrier(self.item, for_buffers=True)
        at = self.row * warps + self.item % warps
        return combined([builder.load(memory, at) for memory in shared], warps)

    def _in_a_tree(self, one: Pass, totals: list[UOp]) -> list[UOp]:
        builder, shape = self.builder, self.point.shape
        rows, lanes, width = self.config.rows, self.config.lanes, capacity(shape)
        own, apart = self.item * width, (1 if self.config.lanes_adjoin else rows) * width
        shared = [builder.shared(total.dtype, rows * lanes * width) for total in totals]
        for memory, total in zip(shared, totals, strict=True):
            builder.store(memory, own, total)
        # An output may take the place of an input that the other items have just read.
        builder.barrier(self.item, for_buffers=True)
        for half in (lanes >> level for level in range(1, lanes.bit_length())):
            for _ in builder.when(self.lane < half):
                for node, memory in zip(one.sums, shared, strict=True):
                    a, b = (builder.load(memory, at, shape) for at in (own, own + half * apart))
                    builder.store(memory, own, a.alu(node.arg, b))
            builder.barrier(self.item)
        return [builder.load(memory, own - self.lane * apart, shape) for memory in shared]
