"""Products that multiply a quantized weight's codes as they are read, without unpacking them.

A vector holds the sums of neighbouring rows of the weight, so nothing is added across lanes. What a
run of positions shares is taken out of its sum:

    sum(((code - zero) * scale + offset) * x)
        = scale * sum(code * x) + (offset - zero * scale) * sum(x)

In floats a code then costs a mask, a conversion and a multiply-add, which suits a few rows of `x`.
If `x` has been rounded to 8 bits, a dot instruction takes four codes at once, for any number of
rows.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import DotInstruction, Target
from minitensor.codegen.cpu.blocks import Blocks
from minitensor.codegen.cpu.contraction import counters_at
from minitensor.codegen.loops.axes import count, counters_in, extent, iterations
from minitensor.codegen.loops.builder import (
    MOST_PARTS,
    Builder,
    Loops,
    share,
    stack,
    tree_reduce,
    unstack,
)
from minitensor.codegen.loops.contraction_axes import ContractionAxes
from minitensor.codegen.loops.nest import vector_at
from minitensor.codegen.loops.point import Point
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, as_index, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import as_float
from minitensor.uop.rewrite import substitute

_MOST_FLOAT_ROWS = 12  # with more, it pays to unpack a panel once for all of them
_MOST_ROWS = 8  # in a register tile
_PART_MULTIPLIES = 1 << 14  # fewer are not worth waking a thread for
_TILES_PER_PART = 16  # each part prepares the rows for itself
_AHEAD_BYTES = 4096

_Sums = dict[tuple[int, int], UOp]  # by row and vector


@dataclass(frozen=True)
class Streaming:
    vector_axis: int  # among the kernel's rows
    lanes: int
    rows: int  # of the other operand, that share a reading of the codes
    chains: int  # of multiply-adds for each sum, so that one need not wait for the last
    ahead: int  # the bytes that are prefetched
    dot: DotInstruction | None = None

    def lower(self, kernel: Kernel) -> Loops:
        return (_InFloats if self.dot is None else _InIntegers)(kernel, self).loops()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[Streaming]:
        yield from (dataclasses.replace(self, chains=chains) for chains in (1, 2, 4))
        yield from (dataclasses.replace(self, ahead=ahead) for ahead in (1024, 2048, 8192))


def choose_streaming(
    kernel: Kernel, roles: ContractionAxes, blocks: Blocks, target: Target
) -> Streaming | None:
    dots = (dot for dot in target.dots if dot.operand is dtypes.int8 and _terms(dot, blocks))
    dot = next(dots, None) if _rounded(roles, blocks) else None
    if roles.batch or (dot is None and count(roles.down) > _MOST_FLOAT_ROWS):
        return None
    vectors = blocks.element.arg.tiles.rows // blocks.lanes
    most = min(_MOST_ROWS, target.vector_registers // 2 // vectors)
    rows = ceildiv(count(roles.down), ceildiv(count(roles.down), most))
    axis, chains = kernel.rows.index(roles.axis), max(1, 4 // (rows * vectors))
    return Streaming(axis, blocks.lanes, rows, chains, _AHEAD_BYTES, dot)


def _terms(dot: DotInstruction, blocks: Blocks) -> int:
    """How many words of codes one DOT4 may take, so that no sum of pairs overflows."""
    return int(dot.accumulator.max) // (2 * 128 * ((1 << blocks.parts[0].width) - 1))


def _rounded(roles: ContractionAxes, blocks: Blocks) -> tuple[UOp, UOp] | None:
    """The LOAD and the scale, if the other operand is whole words of int8 with a scale a run."""
    x, summed = roles.scalar_operand, blocks.column
    if x.op is not Ops.MUL or x.src[0].op is not Ops.CAST:
        return None
    load, scale = x.src[0].src[0], x.src[1]
    if load.op is not Ops.LOAD or load.dtype is not dtypes.int8 or len(load.src) > 2:
        return None
    run, within = UOp.range(count([summed]) // blocks.run, -6), UOp.range(blocks.run, -7)
    index, shared = substitute([load.src[1], scale], {summed: run * blocks.run + within})
    fits = within not in counters_in(index - within, shared) and (index - within) % 4 is ZERO
    return (load, scale) if fits else None


class _Writer(abc.ABC):
    """Threads share the weight's tiles. A tile meets all rows while it is in the first cache."""

    def __init__(self, kernel: Kernel, config: Streaming) -> None:
        roles, blocks = Blocks.in_product(kernel, config.vector_axis, config.lanes)
        self.kernel, self.config, self.roles, self.blocks = kernel, config, roles, blocks
        self.builder = builder = Builder(kernel.stores)
        self.rows, self.runs = as_index(iterations(roles.down)), count(roles.summed) // blocks.run
        self.tile_rows = blocks.element.arg.tiles.rows
        self.vectors = self.tile_rows // config.lanes
        self.run_sums = builder.scratch(dtypes.float32, count(roles.down) * self.runs)
        self.results = builder.scratch(dtypes.float32, config.rows * self.tile_rows)

    @abc.abstractmethod
    def keep(self, row: UOp, run: UOp, at: int, values: UOp) -> None:
        """Gets a vector of the other operand, `at` positions into a run, before the products."""

    @abc.abstractmethod
    def sums(self, points: list[Point], rows: list[UOp], run: UOp) -> _Sums:
        """Of the codes at these points times the values in these rows, over one run."""

    def loops(self) -> Loops:
        builder, (*outer, axis), height = self.builder, self.roles.across, self.config.rows
        per_line = as_index(ceildiv(extent(axis), self.tile_rows))
        first, end = share(tiles := per_line * iterations(outer))
        for _ in builder.when(first < end):
            self._prepare_rows()
            for step in builder.loop(end - first):
                point = Point(builder, counters_at(outer, (first + step) // per_line))
                tile = (first + step) % per_line if outer else first + step
                for group in builder.loop(ceildiv(self.rows, height)):
                    rows = [(group * height + n).minimum(self.rows - 1) for n in range(height)]
                    self._multiply(point, tile, rows)
                    self._epilogue(point, tile, group * height)
        worth = count(self.kernel.rows + self.kernel.columns) // _PART_MULTIPLIES
        parts = max(1, min(worth, tiles.vmax, MOST_PARTS))
        return Loops(builder.sink(), parts, max(1, tiles.vmin // _TILES_PER_PART))

    def at_row(self, row: UOp, position: UOp) -> Point:
        return Point(
            self.builder, {**counters_at(self.roles.down, row), self.blocks.column: position}
        )

    def _prepare_rows(self) -> None:
        builder, length = self.builder, self.blocks.run
        lanes = min(self.config.lanes, length)
        for row in builder.loop(self.rows):
            for run in builder.loop(self.runs):
                pieces = []
                for at in range(0, length, lanes):
                    point = self.at_row(row, run * length + at).across(self.blocks.column, lanes)
                    pieces.append(point.values([self.roles.scalar_operand])[0].expand((lanes,)))
                    self.keep(row, run, at, pieces[-1])
                total = tree_reduce(unstack(tree_reduce(pieces, Ops.ADD)), Ops.ADD)
                builder.store(self.run_sums, row * self.runs + run, total)

    def _multiply(self, point: Point, tile: UOp, rows: list[UOp]) -> None:
        builder, blocks, shape = self.builder, self.blocks, (self.config.lanes,)
        places = [(row, n) for row in range(len(rows)) for n in range(self.vectors)]
        totals = {place: builder.registers(dtypes.float32, shape) for place in places}
        for total in totals.values():
            builder.store(total, 0, UOp.const(0, dtypes.float32).expand(shape))
        numbers = [tile * self.vectors + n for n in range(self.vectors)]
        if (blocks.element.src[1] - blocks.row) % self.tile_rows is not ZERO:
            # It is a slice that starts inside a tile, so its last vectors may lie past the end.
            last = ceildiv(blocks.row.src[0], self.config.lanes) - 1
            numbers = [number.minimum(last) for number in numbers]
        for run in builder.loop(self.runs):
            points = [blocks.at(point, number, run) for number in numbers]
            blocks.prefetch(points[0], run, self.config.ahead)
            sums, found = (
                self.sums(points, rows, run),
                [x.values(blocks.scale_and_shift) for x in points],
            )
            for (row, n), total in totals.items():
                scale, *shift = found[n]
                value = sums[row, n].fma(scale, builder.load(total, 0, shape))
                if shift:
                    of_run = builder.load(self.run_sums, rows[row] * self.runs + run)
                    value = shift[0].fma(of_run, value)
                builder.store(total, 0, value)
        for (row, n), total in totals.items():
            at = row * self.tile_rows + n * self.config.lanes
            builder.store(self.results, at, builder.load(total, 0, shape))

    def _epilogue(self, start: Point, tile: UOp, first_row: UOp) -> None:
        builder, roles, lanes = self.builder, self.roles, self.config.lanes
        left = ceildiv(roles.axis.src[0] - tile * self.tile_rows, lanes)
        for row in builder.loop((self.rows - first_row).minimum(self.config.rows)):
            line = start.knowing(counters_at(roles.down, first_row + row))
            for n in builder.loop(left.minimum(self.vectors)):
                here = line.knowing({roles.axis: tile * self.tile_rows + n * lanes})
                for point in vector_at(here, roles.axis, lanes):
                    total = builder.load(self.results, row * self.tile_rows + n * lanes, (lanes,))
                    point.knowing({roles.product: total}).store(self.kernel.stores)


class _InFloats(_Writer):
    """A code is not even shifted down: what it multiplies is divided by that power of two."""

    def __init__(self, kernel: Kernel, config: Streaming) -> None:
        super().__init__(kernel, config)
        size = count(self.roles.down + self.roles.summed)
        self._scaled = self.builder.scratch(dtypes.float32, size)

    def keep(self, row: UOp, run: UOp, at: int, values: UOp) -> None:
        multiples = self.blocks.multiples[at : at + capacity(values.shape)]
        scaled = values * stack([UOp.const(factor, dtypes.float32) for _, factor in multiples])
        self.builder.store(self._scaled, (row * self.runs + run) * self.blocks.run + at, scaled)

    def sums(self, points: list[Point], rows: list[UOp], run: UOp) -> _Sums:
        codes = [point.values([x for x, _ in self.blocks.multiples]) for point in points]
        chains: dict[tuple[int, int], dict[int, UOp]] = {}
        for turn, at in enumerate(self.blocks.by_word):
            for number, row in enumerate(rows):
                x = self.builder.load(self._scaled, (row * self.runs + run) * self.blocks.run + at)
                for n, own in enumerate(codes):
                    sums, chain = chains.setdefault((number, n), {}), turn % self.config.chains
                    sums[chain] = own[at].fma(x, sums[chain]) if chain in sums else own[at] * x
                    self.builder.finish(sums[chain])
        return {place: tree_reduce([*sums.values()], Ops.ADD) for place, sums in chains.items()}


class _InIntegers(_Writer):
    def keep(self, row: UOp, run: UOp, at: int, values: UOp) -> None:
        """The integers are read where they lie."""

    def sums(self, points: list[Point], rows: list[UOp], run: UOp) -> _Sums:
        builder, blocks, dot = self.builder, self.blocks, self.config.dot
        rounded, shape = _rounded(self.roles, blocks), (self.config.lanes,)
        assert rounded is not None and dot is not None
        (pointer, index), scale = rounded[0].src, rounded[1]
        words = UOp.placeholder((capacity(pointer.shape) // 4,), dtypes.uint32, pointer.arg.slot)
        # A code of 8 bits fits a signed byte only as `code - 128`, which is its top bit flipped.
        flips = dot.is_signed and blocks.parts[0].width == 8
        quads = [quad ^ 0x80808080 if flips else quad for quad in blocks.quads()]
        codes = [point.values(quads) for point in points]
        starts = [self.at_row(row, run * blocks.run).values([index, scale]) for row in rows]
        # With several rows, more words at a time would not fit the registers.
        terms = min(
            _terms(dot, blocks), 2 if len(rows) > 1 else 4 if dot.accumulator.itemsize < 4 else 1
        )
        chains: dict[tuple[int, int], dict[int, UOp]] = {}
        for turn, first in enumerate(range(0, blocks.run // 4, terms)):
            taken = range(first, min(first + terms, blocks.run // 4))
            for number, (start, _) in enumerate(starts):
                values = [builder.load(words, start // 4 + at) for at in taken]
                for n, own in enumerate(codes):
                    sums, chain = chains.setdefault((number, n), {}), turn % self.config.chains
                    before = sums.get(chain, UOp.const(0, dtypes.int32).expand(shape))
                    pairs = (x for at in taken for x in (own[at], values[at - first]))
                    sums[chain] = UOp(Ops.DOT4, dtypes.int32, (before, *pairs), dot)
                    builder.finish(sums[chain])
        totals = {
            (number, n): as_float(tree_reduce([*sums.values()], Ops.ADD)) * starts[number][1]
            for (number, n), sums in chains.items()
        }
        for number, n in totals if flips else ():
            totals[number, n] += builder.load(self.run_sums, rows[number] * self.runs + run) * 128
        return totals
