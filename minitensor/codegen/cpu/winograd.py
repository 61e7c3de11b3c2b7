"""Winograd's minimal filtering, for convolutions of width 3 and for their weights' gradients.

Along an axis, two outputs of three taps take 4 multiplications instead of 6. Along two axes it is
16 instead of 36. Both operands are transformed by additions, each of the 16 planes is then a matrix
product of its own, and the results are transformed back:

    y[i] = sum_j d[i + j] * g[j]    becomes    y = out(image(d) * filter(g))

A weight's gradient is the same sum with three outputs, and its many taps are taken two at a time.
Larger tiles would save more, but would round a result by pixels from outside its window. An
infinity would turn into NaN, so a result that is not finite is computed again directly.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minitensor.base.target import Target
from minitensor.codegen.cpu.contraction import Vectors, counters_at
from minitensor.codegen.cpu.tiles import Tile, tile_cycles, tile_shapes
from minitensor.codegen.loops.axes import accesses, count, exact_stride, extent, stride
from minitensor.codegen.loops.builder import (
    MOST_PARTS,
    Builder,
    Loops,
    across_lanes,
    share,
    tree_reduce,
)
from minitensor.codegen.loops.contraction_axes import ContractionAxes, steps_by
from minitensor.codegen.loops.nest import pieces, vector_at
from minitensor.codegen.loops.point import LINE_BYTES, Point, lanes_below
from minitensor.helpers import ceildiv, round_up
from minitensor.uop.index import TRUE, ZERO, both, unflatten
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import Dim, UOp, as_index, upper, volume
from minitensor.uop.opcodes import Ops

_Transform = Callable[..., list[UOp]]

_PLANES = 4  # along one axis
_LEAST_GAIN = 1.3  # in multiplications, that pays for the transforms
_FEWEST_CHANNELS, _FEWEST_TILES = 16, 4
_MOST_ROWS, _MOST_DEPTH, _MOST_COLUMNS = 64, 64, 256  # in a block, whose planes fill the cache


def _image(d0: UOp, d1: UOp, d2: UOp, d3: UOp) -> list[UOp]:
    return [d0 - d2, d1 + d2, d2 - d1, d1 - d3]


def _three_taps(g0: UOp, g1: UOp, g2: UOp) -> list[UOp]:
    ends = (g0 + g2) * 0.5
    return [g0, g1.fma(0.5, ends), g1.fma(-0.5, ends), g2]


def _two_outputs(m0: UOp, m1: UOp, m2: UOp, m3: UOp) -> list[UOp]:
    return [m0 + m1 + m2, m1 - m2 - m3]


def _two_taps(g0: UOp, g1: UOp) -> list[UOp]:
    return [g0, g0 + g1, g0 - g1, g1]


def _three_outputs(m0: UOp, m1: UOp, m2: UOp, m3: UOp) -> list[UOp]:
    middle = (m1 + m2) * 0.5
    return [m0 + middle, (m1 - m2) * 0.5, middle - m3]


def _along_each(values: Sequence[UOp], transforms: Sequence[tuple[int, _Transform]]) -> list[UOp]:
    """Applies a transform of so many values along each axis of a row-major array."""
    for size, transform in transforms:  # the first axis becomes the last
        rest = len(values) // size
        values = [x for line in range(rest) for x in transform(*values[line::rest])]
    return list(values)


class _Slide(NamedTuple):
    """Two counters on whose sum alone the image depends, and how many of each a tile has."""

    out: UOp
    tap: UOp
    outputs: int
    taps: int

    @property
    def gain(self) -> float:
        tiles = ceildiv(count([self.out]), self.outputs) * ceildiv(count([self.tap]), self.taps)
        return float(count([self.out, self.tap]) / (tiles * _PLANES))


def _slides(roles: ContractionAxes, image: UOp) -> list[_Slide]:
    found: list[_Slide] = []
    for out, tap in itertools.product(roles.down, roles.summed):
        step, is_new = (
            exact_stride(image, out),
            all(out is not x.out and tap is not x.tap for x in found),
        )
        if is_new and step is not None and step == exact_stride(image, tap):
            if extent(tap) == 3:
                found.append(_Slide(out, tap, 2, 3))
            elif extent(out) == 3:
                found.append(_Slide(out, tap, 3, 2))
    return sorted(found, key=lambda slide: -slide.gain)[:2]


class _Side:
    """The rows or the depth of the planes' products: some counters, a tile at a time, flattened.

    If the image's channel is among them, it comes last, and is padded to whole vectors.
    """

    def __init__(
        self, counters: Sequence[UOp], tiles: dict[UOp, int], channel: UOp, lanes: int
    ) -> None:
        self.unit = lanes if channel in counters else 1
        self._steps = {x: tiles.get(x, 1) for x in sorted(counters, key=lambda x: x is channel)}
        sizes: list[Dim] = [
            round_up(extent(x), lanes) if x is channel else ceildiv(extent(x), step)
            for x, step in self._steps.items()
        ]
        self.size, self._grid = as_index(volume(sizes)), [pieces(size, 1) for size in sizes]

    def at(self, position: UOp) -> dict[UOp, UOp]:
        """Each counter's first value there."""
        places = zip(self._steps.items(), unflatten(position, self._grid), strict=True)
        return {counter: place * step for (counter, step), place in places}


class _Problem(NamedTuple):
    roles: ContractionAxes
    slides: list[_Slide]
    channel: UOp  # along which the image is read as vectors
    rows: _Side
    depth: _Side

    @staticmethod
    def of(roles: ContractionAxes, lanes: int) -> _Problem | None:
        loads = accesses(roles.scalar_operand)
        if (
            len(loads) != 1
            or len(loads[0].src) > 2
            or not steps_by(roles.vector_operand, roles.axis)
        ):
            return None
        slides = _slides(roles, loads[0])
        tiles = {x.out: x.outputs for x in slides} | {x.tap: x.taps for x in slides}
        others = (x for x in roles.down + roles.summed if x not in tiles)
        channel = next((x for x in others if stride(loads[0], x) == 1), None)
        if channel is None or math.prod(slide.gain for slide in slides) < _LEAST_GAIN:
            return None
        sides = (_Side(x, tiles, channel, lanes) for x in (roles.down, roles.summed))
        return _Problem(roles, slides, channel, *sides)


@dataclass(frozen=True)
class Winograd:
    vector_axis: int  # among the kernel's rows
    lanes: int
    rows: int  # of the register tile
    vectors: int
    block_rows: int  # that share one transform of the filter
    depth: int
    block_panels: int  # that share one transform of the image

    def lower(self, kernel: Kernel) -> Loops:
        return _Writer(kernel, self).loops()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[Winograd]:
        yield dataclasses.replace(self, block_rows=2 * self.block_rows)
        for depth in (2 * self.depth, round_up(self.depth // 2, self.lanes)):
            yield dataclasses.replace(self, depth=depth)


def _even_blocks(size: int, most: int, unit: int) -> int:
    return int(round_up(ceildiv(size, ceildiv(size, max(unit, most // unit * unit))), unit))


def choose_winograd(kernel: Kernel, target: Target) -> Winograd | None:
    for roles in ContractionAxes.options(kernel):
        lanes = target.lanes(roles.product.dtype)
        if roles.product.dtype.kind != "float" or (problem := _Problem.of(roles, lanes)) is None:
            continue
        height, depth = upper(problem.rows.size), upper(problem.depth.size)
        if min(count([problem.channel]), count(roles.across)) < _FEWEST_CHANNELS:
            continue
        if min(height, depth) < _FEWEST_TILES or 2 * count([roles.axis]) <= lanes:
            continue
        width, unit = upper(Vectors(roles, lanes).count), problem.rows.unit
        rows, vectors = min(
            tile_shapes(target),
            key=lambda x: ceildiv(height, x[0]) * ceildiv(width, x[1]) * tile_cycles(*x),
        )
        # A depth that is in one piece needs no room for sums that wait.
        most_depth = depth if depth <= 2 * _MOST_DEPTH else _MOST_DEPTH
        return Winograd(
            kernel.rows.index(roles.axis),
            lanes,
            rows,
            vectors,
            _even_blocks(height, _MOST_ROWS * (1 if unit == 1 else 2), math.lcm(rows, unit)),
            _even_blocks(depth, round_up(most_depth, lanes), problem.depth.unit),
            _even_blocks(ceildiv(width, vectors), _MOST_COLUMNS // (vectors * lanes), 1),
        )
    return None


class _Planes:
    """Scratch memory for a matrix in each plane. The planes fall into different cache sets."""

    def __init__(self, builder: Builder, like: UOp, planes: int, size: int) -> None:
        line = LINE_BYTES // like.dtype.itemsize
        self._builder, self._pitch = builder, (ceildiv(size, line) | 1) * line
        self._memory = builder.scratch(like.dtype, planes * self._pitch)

    def load(self, plane: Dim, at: UOp, lanes: tuple[int, ...] = ()) -> UOp:
        return self._builder.load(self._memory, plane * self._pitch + at, lanes)

    def store(self, plane: Dim, at: UOp, value: UOp) -> None:
        self._builder.store(self._memory, plane * self._pitch + at, value)


class _Span(NamedTuple):
    first: UOp
    length: UOp


class _Writer:
    def __init__(self, kernel: Kernel, config: Winograd) -> None:
        roles = ContractionAxes.along(kernel, config.vector_axis)
        problem = _Problem.of(roles, config.lanes)
        assert problem is not None
        self.kernel, self.config, self.builder = kernel, config, Builder(kernel.stores)
        self.roles, self.slides, self.channel, self.rows, self.depth = problem
        self.vectors, self.shape = Vectors(roles, config.lanes), (config.lanes,)
        self.planes, self.width = _PLANES ** len(self.slides), config.vectors * config.lanes
        self.deeps = pieces(self.depth.size, config.depth)
        # With several blocks of depth, every panel of a block keeps its sums until the last.
        self.panel_size = config.block_rows * self.width
        waiting = 1 if self.deeps == 1 else config.block_panels
        sizes = (
            config.block_rows * config.depth,
            config.depth * self.width,
            waiting * self.panel_size,
        )
        self.image, self.filter, self.sums = (
            _Planes(self.builder, roles.product, self.planes, size) for size in sizes
        )
        outputs = math.prod(slide.outputs for slide in self.slides)
        self.results = _Planes(self.builder, roles.product, outputs, config.lanes)
        self.steps = (config.depth, 1) if self.rows.unit == 1 else (1, config.block_rows)

    def loops(self) -> Loops:
        builder, config, batch = self.builder, self.config, self.roles.batch
        panels, each = ceildiv(self.vectors.count, config.vectors), config.block_panels
        grid = [pieces(extent(counter), 1) for counter in batch]
        grid += [pieces(self.rows.size, config.block_rows), pieces(panels, each)]
        low, high = share((blocks := volume(grid)) * each)
        for step in builder.loop(ceildiv(high, each) - low // each):
            *entry, row_block, column = unflatten(block := low // each + step, grid)
            point = Point(builder, dict(zip(batch, entry, strict=True)))
            start = (low - block * each).maximum(0)
            end = (high - block * each).minimum(panels - column * each).minimum(each)
            exists = start < end
            for counter in self.kernel.rows:
                exists = both(exists, point.known.get(counter, ZERO) < counter.src[0])
            rows = self._span(self.rows, row_block, config.block_rows)
            for _ in builder.when(exists):
                self._block(point, rows, _Span(column * each + start, end - start))
        parts = min(upper(blocks) * each, MOST_PARTS)
        return Loops(builder.sink(), parts, max(1, as_index(blocks).vmin))

    @staticmethod
    def _span(side: _Side, block: UOp, size: int) -> _Span:
        is_even = side.size % size is ZERO
        return _Span(
            block * size, as_index(size) if is_even else (side.size - block * size).minimum(size)
        )

    def _block(self, point: Point, rows: _Span, panels: _Span) -> None:
        for deep in self.builder.loop(self.deeps):
            depth = self._span(self.depth, deep, self.config.depth)
            self._transform_image(point, rows, depth)
            for step in self.builder.loop(panels.length):
                sums_at = ZERO if self.deeps == 1 else step * self.panel_size
                self._transform_filter(point, depth, panels.first + step)
                self._multiply(rows, depth, deep, sums_at)
                for _ in self.builder.when(deep >= self.deeps - 1):
                    self._finish(point, rows, panels.first + step, sums_at)

    def _read(self, point: Point, operand: UOp, exists: UOp) -> UOp:
        """A vector, with zeros for what does not exist."""
        value = point.gated(exists).values([operand])[0].expand(self.shape)
        exists = both(exists, point.mask)
        return value if exists is TRUE else exists.where(value, 0)

    def _masked(self, point: Point, axis: UOp) -> Point:
        lanes = self.config.lanes
        is_whole = axis.src[0] % lanes is ZERO
        mask = TRUE if is_whole else lanes_below(axis.src[0] - point.known[axis], lanes)
        return point.across(axis, lanes, mask)

    def _transform_image(self, start: Point, rows: _Span, depth: _Span) -> None:
        """Past the last row that one is repeated, so that no register tile reads stale memory."""
        builder, (row_step, depth_step) = self.builder, self.steps
        filled = ceildiv(rows.length, self.config.rows) * self.config.rows
        sides = [(self.rows, _Span(rows.first, filled), row_step), (self.depth, depth, depth_step)]

        def visit(point: Point, side: _Side, span: _Span, step: int) -> Iterator[tuple[Point, UOp]]:
            for n in builder.loop(ceildiv(span.length, side.unit)):
                number = (span.first // side.unit + n).minimum(side.size // side.unit - 1)
                yield point.knowing(side.at(number * side.unit)), n * side.unit * step

        outer, inner = sorted(sides, key=lambda side: side[0].unit)
        for line, line_at in visit(start, *outer):
            for point, at in visit(line, *inner):
                corner, patch = self._masked(point, self.channel), []
                for offsets in itertools.product(range(_PLANES), repeat=len(self.slides)):
                    moved, exists = {}, TRUE
                    for (out, tap, *_), offset in zip(self.slides, offsets, strict=True):
                        moved[out] = corner.known[out] + offset
                        if offset == _PLANES - 1:  # the last tile may be half empty
                            reach = moved[out] + corner.known[tap] + 1
                            exists = both(exists, reach < out.src[0] + tap.src[0])
                    patch.append(
                        self._read(corner.knowing(moved), self.roles.scalar_operand, exists)
                    )
                transforms = [(_PLANES, _image)] * len(self.slides)
                for plane, value in enumerate(_along_each(patch, transforms)):
                    self.image.store(plane, line_at + at, value)

    def _transform_filter(self, start: Point, depth: _Span, panel: UOp) -> None:
        builder, config, operand = self.builder, self.config, self.roles.vector_operand
        transforms = [(x.taps, _three_taps if x.taps == 3 else _two_taps) for x in self.slides]
        for position in builder.loop(depth.length):
            place = self.depth.at(depth.first + position)
            if self.channel in place and self.channel.src[0] % config.lanes is not ZERO:
                place[self.channel] = place[self.channel].minimum(self.channel.src[0] - 1)
            for n in builder.loop(config.vectors):
                number = (panel * config.vectors + n).minimum(self.vectors.count - 1)
                corner = self.vectors.start(start.knowing(place), number)
                corner, taps = self._masked(corner, self.roles.axis), []
                for offsets in itertools.product(*(range(x.taps) for x in self.slides)):
                    moved = {
                        x.tap: place[x.tap] + k for x, k in zip(self.slides, offsets, strict=True)
                    }
                    exists = TRUE
                    for tap, value in moved.items():
                        exists = exists if value is place[tap] else both(exists, value < tap.src[0])
                    taps.append(self._read(corner.knowing(moved), operand, exists))
                for plane, value in enumerate(_along_each(taps, transforms)):
                    self.filter.store(plane, position * self.width + n * config.lanes, value)

    def _multiply(self, rows: _Span, depth: _Span, deep: UOp, sums_at: UOp) -> None:
        builder, config, (row_step, depth_step) = self.builder, self.config, self.steps
        for plane in builder.loop(self.planes):
            for tile in builder.loop(ceildiv(rows.length, config.rows)):
                first = tile * config.rows
                sums = Tile(
                    builder, self.roles.product.dtype, config.rows, config.vectors, config.lanes
                )
                for position in builder.loop(depth.length):
                    vectors = [
                        self.filter.load(
                            plane, position * self.width + n * config.lanes, self.shape
                        )
                        for n in range(config.vectors)
                    ]
                    scalars = (
                        self.image.load(plane, (first + row) * row_step + position * depth_step)
                        for row in range(config.rows)
                    )
                    sums.add(scalars, vectors)
                for row, n, total in sums.totals():
                    at = sums_at + (first + row) * self.width + n * config.lanes
                    if self.deeps != 1:
                        total = total + (deep > 0).where(self.sums.load(plane, at, self.shape), 0)
                    self.sums.store(plane, at, total)

    def _finish(self, start: Point, rows: _Span, panel: UOp, sums_at: UOp) -> None:
        builder, config, lanes = self.builder, self.config, self.config.lanes
        transforms = [
            (_PLANES, _two_outputs if x.outputs == 2 else _three_outputs) for x in self.slides
        ]
        vectors = (self.vectors.count - panel * config.vectors).minimum(config.vectors)
        for row in builder.loop(rows.length):
            place = self.rows.at(rows.first + row)
            for n in builder.loop(vectors):
                at = sums_at + row * self.width + n * lanes
                planes = [self.sums.load(plane, at, self.shape) for plane in range(self.planes)]
                for number, value in enumerate(results := _along_each(planes, transforms)):
                    self.results.store(number, ZERO, value)
                is_suspect = ~(
                    across_lanes(tree_reduce(results, Ops.ADD), Ops.ADD).abs() < math.inf
                )
                corner = self.vectors.start(start.knowing(place), panel * config.vectors + n)
                for _ in builder.when(is_suspect):
                    for point, output in self._outputs(corner):
                        self._recompute(self._masked(point, self.roles.axis), output)
                for line, output in self._outputs(corner):
                    for point in vector_at(line, self.roles.axis, lanes):
                        total = self.results.load(output, ZERO, self.shape)
                        point.knowing({self.roles.product: total}).store(self.kernel.stores)

    def _outputs(self, corner: Point) -> Iterator[tuple[Point, UOp]]:
        """The results of one tile that exist, each with its number."""

        def descend(
            point: Point, slides: Sequence[_Slide], number: UOp
        ) -> Iterator[tuple[Point, UOp]]:
            if not slides:
                yield point, number
                return
            (out, _, size, _), first = slides[0], corner.known[slides[0].out]
            for n in self.builder.loop((out.src[0] - first).minimum(size)):
                yield from descend(point.knowing({out: first + n}), slides[1:], number * size + n)

        is_padded = self.rows.unit > 1 and self.channel.src[0] % self.rows.unit is not ZERO
        for _ in self.builder.when(
            corner.known[self.channel] < self.channel.src[0] if is_padded else TRUE
        ):
            yield from descend(corner, self.slides, ZERO)

    def _recompute(self, point: Point, output: UOp) -> None:
        """Replaces the lanes of a result that are not finite by the plain sum."""
        roles = self.roles
        sums = Tile(self.builder, roles.product.dtype, 1, 1, self.config.lanes)
        for term in self.builder.loop(volume(map(extent, roles.summed))):
            here = point.knowing(counters_at(roles.summed, term))
            scalar, vector = here.values([roles.scalar_operand, roles.vector_operand])
            sums.add([scalar], [vector.expand(self.shape)])
        fast, ((_, _, plain),) = self.results.load(output, ZERO, self.shape), sums.totals()
        self.results.store(output, ZERO, (fast.abs() < math.inf).where(fast, plain))
