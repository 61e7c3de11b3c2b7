"""A few rows times a quantized weight, where the sum runs down the weight's rows: `x @ w`.

Here the lanes of a vector are terms of one sum, and `x` takes the scales:

    sum(x * (code * scale + shift)) = sum((x * scale) * code) + sum(x * shift)

A thread takes a strip of columns through all the tiles, with a vector of partial sums for each
column in the first cache. The lanes are added up once, at the end.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from minitensor.base.target import Target
from minitensor.codegen.cpu.blocks import Blocks
from minitensor.codegen.cpu.contraction import counters_at
from minitensor.codegen.cpu.tiles import transposed
from minitensor.codegen.loops.axes import count, iterations
from minitensor.codegen.loops.builder import MOST_PARTS, Builder, Loops, share, tree_reduce
from minitensor.codegen.loops.contraction_axes import ContractionAxes
from minitensor.codegen.loops.point import Point
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, as_index
from minitensor.uop.opcodes import Ops

_MOST_ROWS = 4  # with more, it pays to transpose a panel once for all of them
_SUMS_BYTES = 16 << 10
_PART_MULTIPLIES = 1 << 14


@dataclass(frozen=True)
class StreamingRows:
    vector_axis: int  # among the kernel's rows: the weight's columns
    lanes: int
    strip: int  # runs of columns

    def lower(self, kernel: Kernel) -> Loops:
        return _Writer(kernel, self).loops()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[StreamingRows]:
        return (replace(self, strip=n) for n in (self.strip // 2, self.strip * 2) if n)


def choose_streaming_rows(
    kernel: Kernel, roles: ContractionAxes, blocks: Blocks
) -> StreamingRows | None:
    rows, tile_rows = count(roles.down), blocks.element.arg.tiles.rows
    fills_tiles = blocks.row.src[0] % tile_rows is ZERO
    if roles.batch or len(roles.across) > 1 or rows > _MOST_ROWS or not fills_tiles:
        return None
    most = _SUMS_BYTES // (rows * blocks.run * blocks.lanes * dtypes.float32.itemsize)
    runs = count([blocks.column]) // blocks.run
    return StreamingRows(kernel.rows.index(roles.axis), blocks.lanes, max(1, min(most, runs // 4)))


class _Writer:
    def __init__(self, kernel: Kernel, config: StreamingRows) -> None:
        self.kernel, self.config, self.builder = kernel, config, Builder(kernel.stores)
        self.roles, self.blocks = Blocks.in_product(kernel, config.vector_axis, config.lanes)
        self.rows, self.shape = as_index(iterations(self.roles.down)), (config.lanes,)
        # For each run and row, a vector for each column, and one for what all of them share.
        self.pitch = (self.blocks.run + 1) * config.lanes
        self.size = config.strip * count(self.roles.down) * self.pitch
        self.sums = self.builder.scratch(dtypes.float32, self.size)

    def loops(self) -> Loops:
        builder, blocks, strip = self.builder, self.blocks, self.config.strip
        runs, tile_rows = count([blocks.column]) // blocks.run, blocks.element.arg.tiles.rows
        first, end = share(strips := ceildiv(runs, strip))
        for step in builder.loop(end - first):
            start = (first + step) * strip
            width, zero = (runs - start).minimum(strip), UOp.const(0, dtypes.float32)
            for at in builder.loop(self.size // self.config.lanes):
                builder.store(self.sums, at * self.config.lanes, zero.expand(self.shape))
            for tile in builder.loop(blocks.row.src[0] // tile_rows):
                for run in builder.loop(width):
                    self._add(tile, start + run, run)
            for run in builder.loop(width):
                for row in builder.loop(self.rows):
                    self._epilogue(start + run, row, self._place(run, row))
        worth = count(self.kernel.rows + self.kernel.columns) // _PART_MULTIPLIES
        return Loops(builder.sink(), max(1, min(worth, strips, MOST_PARTS)))

    def _place(self, run_in_strip: UOp, row: UOp) -> UOp:
        return (run_in_strip * count(self.roles.down) + row) * self.pitch

    def _add(self, tile: UOp, run: UOp, run_in_strip: UOp) -> None:
        builder, blocks, lanes = self.builder, self.blocks, self.config.lanes
        vectors = blocks.element.arg.tiles.rows // lanes
        numbers = [tile * vectors + n for n in range(vectors)]
        points = [blocks.at(Point(builder), number, run) for number in numbers]
        blocks.prefetch(blocks.at(Point(builder), numbers[0] + 2 * vectors, run), run)
        codes = [point.values([x for x, _ in blocks.multiples]) for point in points]
        shared = [point.values(blocks.scale_and_shift) for point in points]
        for row in builder.loop(self.rows):
            line, at = (
                Point(builder, counters_at(self.roles.down, row)),
                self._place(run_in_strip, row),
            )
            starts = (line.knowing({blocks.row: number * lanes}) for number in numbers)
            values = [
                x.across(blocks.row, lanes).values([self.roles.scalar_operand])[0] for x in starts
            ]
            scaled = [own[0] * x for own, x in zip(shared, values, strict=True)]
            for column in blocks.by_word:
                self._accumulate(at + column * lanes, [own[column] for own in codes], scaled)
            if len(shared[0]) > 1:
                self._accumulate(at + blocks.run * lanes, [own[1] for own in shared], values)

    def _accumulate(self, at: UOp, vectors: list[UOp], factors: list[UOp]) -> None:
        total = self.builder.load(self.sums, at, self.shape)
        for vector, factor in zip(vectors, factors, strict=True):
            total = vector.fma(factor, total)
        self.builder.store(self.sums, at, total)

    def _epilogue(self, run: UOp, row: UOp, at: UOp) -> None:
        builder, blocks, lanes = self.builder, self.blocks, self.config.lanes
        shift = builder.load(self.sums, at + blocks.run * lanes, self.shape)
        for first in range(0, blocks.run, lanes):
            square = [
                builder.load(self.sums, at + column * lanes, self.shape).fma(
                    blocks.multiples[column][1], shift
                )
                for column in range(first, first + lanes)
            ]
            builder.store(self.sums, at + first, tree_reduce(transposed(square), Ops.ADD))
        line = Point(builder, counters_at(self.roles.down, row))
        for step in builder.loop(blocks.run // lanes):
            point = line.knowing({blocks.column: run * blocks.run + step * lanes})
            total = builder.load(self.sums, at + step * lanes, self.shape)
            point.across(blocks.column, lanes).knowing({self.roles.product: total}).store(
                self.kernel.stores
            )
