"""What the scan, sort and scatter kernels share: teams of work-items that each hold a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from minitensor.codegen.loops.axes import accesses, by_stride, count
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.nest import place
from minitensor.codegen.loops.point import Point
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv
from minitensor.uop.index import TRUE, both
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Kernel
from minitensor.uop.rewrite import toposort

_GATE = UOp.variable("gate", 0, 1).cast(dtypes.bool)  # stands for a condition until it is known


def gated_values(
    builder: Builder, nodes: Sequence[UOp], known: Mapping[UOp, UOp], gate: UOp
) -> list[UOp]:
    """The nodes' values, which mean nothing where `gate` is false. No memory is read there.

    Unlike a branch, this lets the loads of several elements be in flight together.
    """
    gated: dict[UOp, UOp] = {}
    for node in toposort(nodes):
        sources = [gated[source] for source in node.src]
        if node.op is Ops.LOAD and gate is not TRUE:
            sources[2:] = [both(sources[2], _GATE) if sources[2:] else _GATE]
        gated[node] = node if node in known else node.with_src(*sources)
    return Point(builder, {**known, _GATE: gate}).values([gated[node] for node in nodes])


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
        self._row, self._exists = place(counters, group * rows + self.team)

    def _at(self, position: UOp) -> tuple[dict[UOp, UOp], UOp]:
        column, exists = place(self._columns, position)
        return self._row | column, both(self._exists, exists)

    def read(self, nodes: Sequence[UOp], position: UOp) -> list[UOp]:
        """The nodes' values at a position in the team's row, which may lie past its end."""
        return gated_values(self.builder, nodes, *self._at(position))

    def write(self, position: UOp, value: UOp) -> None:
        """Stores a result, if the team's row has such a position."""
        known, exists = self._at(position)
        (offset,) = Point(self.builder, known).values([self._store.src[1]])
        self.builder.store(self._store.src[0], offset, value, exists)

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
