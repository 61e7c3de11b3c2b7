"""Gives each row of a GPU scan or sort to a team of work-items, and reads and writes it for them.

A work-group holds several teams, and an item's lane is its number in its team. With two rows of
four lanes:

    item    0 1 2 3 4 5 6 7
    team    0 0 0 0 1 1 1 1      or, where the rows interleave in memory,      0 1 0 1 0 1 0 1
    lane    0 1 2 3 0 1 2 3                                                    0 0 1 1 2 2 3 3

Accesses past the end of a row, or past the last row, are masked.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.codegen.gpu.items import locate
from minitensor.codegen.loops.axes import accesses, by_stride, count
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.point import Point
from minitensor.helpers import ceildiv
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp


class RowGroup:
    """A work-group of `rows` teams, each of `lanes` items."""

    def __init__(self, kernel: Kernel, rows: int, lanes: int, lanes_adjoin: bool = True) -> None:
        self.builder, self._columns = Builder(kernel.stores), kernel.columns
        (self._store,), self._groups = kernel.stores, ceildiv(count(kernel.rows), rows)
        group, self.item = work_item(self._groups, rows * lanes)
        if lanes_adjoin:
            self.team, self.lane = self.item // lanes, self.item % lanes
        else:
            self.team, self.lane = self.item % rows, self.item // rows
        counters = by_stride(kernel.rows, [self._store, *accesses(self._store)])
        row, exists = locate(counters, group * rows + self.team)
        self._row = Point(self.builder, row).gated(exists)

    def _at(self, position: UOp) -> Point:
        column, exists = locate(self._columns, position)
        return self._row.knowing(column).gated(exists)

    def read(self, nodes: Sequence[UOp], position: UOp) -> list[UOp]:
        """The nodes' values at a position in the team's row, which may lie past its end."""
        return self._at(position).values(nodes)

    def write(self, position: UOp, value: UOp) -> None:
        """Stores a result, if the team's row has such a position."""
        point = self._at(position)
        (offset,) = point.values([self._store.src[1]])
        self.builder.store(self._store.src[0], offset, value, point.gate)

    def exchange(
        self, memory: UOp, values: Sequence[UOp], to: Sequence[UOp], wanted: Sequence[UOp]
    ) -> list[UOp]:
        """Puts values into shared memory and, once all items have, takes others out."""
        self.builder.finish(*values)
        for at, value in zip(to, values, strict=True):
            self.builder.store(memory, at, value)
        self.builder.barrier(self.item)
        return [self.builder.load(memory, at) for at in wanted]

    def loops(self) -> Loops:
        return Loops(self.builder.sink(), self._groups)
