"""The family of transposing maps, which read along one axis and write along another.

A square of vectors is loaded along the one, transposed in registers and stored along the other.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.cpu.tiles import Square
from minitensor.codegen.loops.axes import accesses, by_stride, count, extent, stride
from minitensor.codegen.loops.builder import MOST_PARTS, Builder, Loops, share
from minitensor.codegen.loops.nest import Nest, pieces, vector_at
from minitensor.codegen.loops.point import Point, lane_cost
from minitensor.helpers import ceildiv
from minitensor.uop.index import unflatten
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp, upper, volume
from minitensor.uop.opcodes import Ops

_PART_ELEMENTS = 1 << 15  # less than this is not worth waking a thread for
_AHEAD = 32  # elements. A block has more lines than a cache follows by itself
_MOST_SQUARES = 4  # each is some hundred instructions


@dataclass(frozen=True)
class Transposition:
    written_axis: int  # among the kernel's rows
    read_axis: int
    lanes: int
    written: int = 32  # elements of each axis in a block: runs that the memory streams well
    read: int = 128

    def lower(self, kernel: Kernel) -> Loops:
        builder, lanes = Builder(kernel.stores), self.lanes
        written, read = kernel.rows[self.written_axis], kernel.rows[self.read_axis]
        squares = {x: Square(builder, x.dtype, lanes) for x in _crossing(kernel, written, read)}
        others = [counter for counter in kernel.rows if counter not in (written, read)]
        outer = Nest(by_stride(others, kernel.stores), 1)
        grid = outer.blocks, pieces(extent(read), self.read), pieces(extent(written), self.written)

        def starts(counter: UOp, cell: UOp, chunk: int) -> Iterator[UOp]:
            length = (counter.src[0] - cell * chunk).minimum(chunk)
            return (cell * chunk + n * lanes for n in builder.loop(ceildiv(length, lanes)))

        def lines(corner: Point, across: UOp, along: UOp) -> Iterator[tuple[UOp, Point]]:
            first = corner.known[across]
            for line in builder.loop((across.src[0] - first).minimum(lanes)):
                for point in vector_at(corner.knowing({across: first + line}), along, lanes):
                    yield line, point

        blocks = volume(grid)
        first, end = share(blocks)
        for block in builder.loop(end - first):
            entry, read_cell, written_cell = unflatten(first + block, grid)
            for start, _ in outer.visit(Point(builder), entry):
                for at_read in starts(read, read_cell, self.read):
                    for at_written in starts(written, written_cell, self.written):
                        corner = start.knowing({read: at_read, written: at_written})
                        for load, square in squares.items():
                            for line, point in lines(corner, written, read):
                                point.prefetch([load], read, _AHEAD)
                                square.put(line, point.values([load])[0])
                            square.transpose()
                        for line, point in lines(corner, read, written):
                            values = {load: square.get(line) for load, square in squares.items()}
                            point.prefetch(kernel.stores, written, _AHEAD)
                            point.knowing(values).store(kernel.stores)
        parts = max(1, min(upper(blocks), MOST_PARTS, count(kernel.rows) // _PART_ELEMENTS))
        return Loops(builder.sink(), parts)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[Transposition]:
        for written, read in itertools.product((32, 64, 128, 256, 1024), repeat=2):
            yield dataclasses.replace(self, written=written, read=read)


def _crossing(kernel: Kernel, written: UOp, read: UOp) -> list[UOp]:
    """The loads that run along `read`, and that would go lane by lane along `written`."""
    return [
        load
        for load in accesses(*kernel.stores)
        if load.op is Ops.LOAD
        and stride(load, read) == 1
        and lane_cost(stride(load, written), 16) == 16
    ]


def choose_transposition(kernel: Kernel, target: Target) -> Transposition | None:
    """None unless a map's stores run along one long axis and some of its loads along another."""
    if kernel.kind is not KernelKind.MAP:
        return None
    lanes = min(target.lanes(access.dtype) for access in accesses(*kernel.stores))
    long = [counter for counter in kernel.rows if 2 * count([counter]) >= lanes]
    for written, read in itertools.permutations(long, 2):
        along = all(stride(store, written) == 1 for store in kernel.stores)
        if along and 0 < len(_crossing(kernel, written, read)) <= _MOST_SQUARES:
            return Transposition(kernel.rows.index(written), kernel.rows.index(read), lanes)
    return None
