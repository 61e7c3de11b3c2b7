"""The contraction family: matrix products, convolutions and all their gradients.

Vectors run along an axis that belongs to one operand. That operand is packed into panels that
stay in cache. Scalars of the other are broadcast through its own index expression, which is why
a convolution needs no buffer of windows. A tile of results builds up in registers, and the
epilogue runs over it while it is still in the first-level cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from minitensor.codegen.cpu.tiles import Tile, transposed
from minitensor.codegen.loops.axes import accesses, count, extent, iterations, stride
from minitensor.codegen.loops.builder import MOST_PARTS, Builder, Loops, share
from minitensor.codegen.loops.contraction_axes import ContractionAxes
from minitensor.codegen.loops.nest import Nest, pieces, sweep, vector_at
from minitensor.codegen.loops.point import LINE_BYTES, Point
from minitensor.helpers import ceildiv
from minitensor.uop.index import TRUE, ZERO, offset_of, unflatten
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, as_index, row_major, upper, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute

_Scalars = Callable[[Point, UOp, int], UOp]  # by point, position in the block of depth, and row

_PREFETCHED_LINES = 8  # how far ahead of the packing
_TILES_PER_PACKING = 64  # enough to make its cost a few percent
_PART_MULTIPLIES = 1 << 17  # less than this is not worth waking a thread for


@dataclass(frozen=True)
class Blocking:
    """The sizes of the register tile and the cache blocks. `tiling.py` chooses them."""

    vector_axis: int  # among the kernel's rows
    lanes: int
    rows: int  # of the register tile
    vectors: int
    depth: int  # the summed positions in one packed block
    block_panels: int
    run_tiles: int  # tiles that share one packing, when there are several blocks of depth
    transposes: bool
    packed_tiles: int  # whose scalars are packed together, if those run down the rows; else 0
    prefetches_scalars: bool
    prefetches_vectors: bool
    stores_vectors: bool
    prefetches_epilogue: bool = False
    prefetches_rows: bool = False  # those of the next tile's scalars, one with each panel
    reads_strips: bool = False  # whether the operand already lies as vectors along the depth
    packs_vectors: bool = True  # such strips are read in place, unless they have to be converted

    def roles(self, kernel: Kernel) -> ContractionAxes:
        return ContractionAxes.along(kernel, self.vector_axis)

    def lower(self, kernel: Kernel) -> Loops:
        return PanelWriter(kernel, self).loops()


def counters_at(counters: Sequence[UOp], flat: UOp) -> dict[UOp, UOp]:
    """The counters' values at a position in their flattened loops."""
    return dict(zip(counters, unflatten(flat, [extent(c) for c in counters]), strict=True))


class Vectors:
    """Counts whole or partial vectors through all of the vector operand's own axes."""

    def __init__(self, roles: ContractionAxes, lanes: int) -> None:
        self._roles, self._lanes = roles, lanes
        self.per_line = ceildiv(extent(roles.axis), lanes)  # along the vector axis itself
        self.count = as_index(self.per_line * iterations(roles.across[:-1]))

    def start(self, point: Point, number: UOp) -> Point:
        """The point at which the vector with this number starts."""
        *outer, axis = self._roles.across
        if not outer:
            return point.knowing({axis: number * self._lanes})
        line = counters_at(outer, number // self.per_line)
        return point.knowing({**line, axis: number % self.per_line * self._lanes})


@dataclass(frozen=True)
class PanelBlock:
    """One batch entry and a run of panels, which are packed together."""

    point: Point
    first_panel: UOp
    panels: UOp


class PanelWriter:
    """Rows are counted through all of the scalar operand's own axes, `tiling.rows` to a tile.

    Vectors are counted through the vector operand's own axes, `tiling.vectors` to a panel. Past
    the end, the last row or vector is repeated, so the inner loop is the same for every tile.
    """

    def __init__(self, kernel: Kernel, tiling: Blocking, depth_unit: int = 1) -> None:
        self.kernel, self.tiling, self.roles = kernel, tiling, tiling.roles(kernel)
        self.builder = builder = Builder(kernel.stores)
        roles, dtype, lanes = self.roles, self.roles.product.dtype, tiling.lanes
        # Blocks of depth follow the memory that is packed; within one, loops follow the scalars'.
        self.run_counters = roles.summed_run() if tiling.transposes else []
        order = [c for c in roles.summed if c not in self.run_counters] + self.run_counters
        converts = roles.scalar_operand.op is not Ops.LOAD
        unit = max(depth_unit, lanes if tiling.transposes or converts else 1)
        self.depth = Nest(order, tiling.depth, roles.summed[-1], unit)
        self.width = tiling.vectors * lanes
        self.vectors = Vectors(roles, lanes)
        self.rows = as_index(iterations(roles.down))
        self.tiles = pieces(self.rows, tiling.rows)
        self.blocks = pieces(self.vectors.count, tiling.vectors * tiling.block_panels)
        self.entries = [pieces(extent(counter), 1) for counter in roles.batch]
        self.all_blocks = volume([*self.entries, self.blocks])

        self.panel_size = (self.depth.size + 1) * self.width  # a spare line takes what is masked
        self.panels = builder.scratch(
            roles.vector_operand.dtype, tiling.block_panels * self.panel_size
        )
        # With several blocks of depth, every tile of a run keeps its sums until the last.
        self.is_deep = self.depth.blocks != 1
        self.run = tiling.run_tiles if self.is_deep else upper(self.tiles)
        self.line_size = tiling.block_panels * self.width
        waiting = self.run if self.is_deep else 1
        self.sums = builder.scratch(dtype, waiting * tiling.rows * self.line_size)

    def loops(self) -> Loops:
        self._write()
        worth = count(self.kernel.rows + self.kernel.columns) // _PART_MULTIPLIES
        # Parts that share a block each pack it.
        tiles, blocks = (as_index(n).vmin for n in (self.tiles, self.all_blocks))
        cheap = blocks * max(1, tiles // _TILES_PER_PACKING)
        parts = max(1, min(worth, MOST_PARTS, upper(self.all_blocks * self.tiles)))
        return Loops(self.builder.sink(), parts, cheap)

    def _write(self) -> None:
        for block, first, end in self._runs():
            for deep in self.builder.loop(self.depth.blocks):
                if self.tiling.packs_vectors:
                    self.pack_vectors(block, deep)
                for step in self.builder.loop(end - first):
                    tile, at = first + step, step * self.tiling.rows * self.line_size
                    at = at if self.is_deep else ZERO
                    read = self._scalars(block, deep, tile, step, end)
                    for panel in self.builder.loop(block.panels):
                        if self.tiling.prefetches_epilogue:
                            self._prefetch_epilogue(block, tile, panel)
                        ahead = self._prefetcher(block, deep, tile, panel)
                        self._multiply(block, deep, tile, read, panel, at, ahead)
                    for _ in self.builder.when(deep >= self.depth.blocks - 1):
                        self._epilogue(block, tile, at)

    def _runs(self) -> Iterator[tuple[PanelBlock, UOp, UOp]]:
        """This part's tiles, as runs within one block. Any number of parts gets equal shares."""
        builder, tiling, batch = self.builder, self.tiling, self.roles.batch
        low, high = share(self.all_blocks * self.tiles)
        per_block = pieces(self.tiles, self.run)
        first, last = (
            tile // self.tiles * per_block + tile % self.tiles // self.run
            for tile in (low, (high - 1).maximum(0))
        )
        for step in builder.loop(last + 1 - first):
            column, run = (first + step) // per_block, (first + step) % per_block
            entry, block = column // self.blocks, column % self.blocks
            where = unflatten(entry, self.entries)
            point = Point(builder, dict(zip(batch, where, strict=True)))
            left = ceildiv(self.vectors.count, tiling.vectors) - block * tiling.block_panels
            start = (low - column * self.tiles).maximum(run * self.run)
            end = (high - column * self.tiles).minimum((run + 1) * self.run)
            end = end.minimum(ceildiv(self.rows, tiling.rows))
            exists = start < end
            for counter, at in zip(batch, where, strict=True):
                if not isinstance(extent(counter), int):
                    exists &= at < extent(counter)
            for _ in builder.when(exists):
                panels = left.minimum(tiling.block_panels)
                yield PanelBlock(point, block * tiling.block_panels, panels), start, end

    def _vectors_at(self, point: Point, number: UOp, at_once: int) -> Iterator[Point]:
        start, lanes = self.vectors.start(point, number), self.tiling.lanes * at_once
        if self.vectors.per_line == 1 and at_once > 1:
            return iter([start.across(self.roles.axis, lanes)])
        return vector_at(start, self.roles.axis, lanes)

    def _positions(
        self, point: Point, deep: UOp, unroll: bool = False
    ) -> Iterator[tuple[Point, UOp]]:
        return self.depth.visit(point, deep, self.roles.summed, vectors=False, unroll=unroll)

    def _at_once(self) -> int:
        """How many vectors in a row are always neighbours, both in a panel and in the tensor."""
        per_line = self.vectors.per_line
        return math.gcd(per_line, self.tiling.vectors, 2) if isinstance(per_line, int) else 1

    def _stored_at_once(self) -> int:
        """Strips cut an axis in two, which to the epilogue may still be one."""
        (*outer, axis), tiling = self.roles.across, self.tiling
        if not tiling.reads_strips or not outer or not isinstance(strips := extent(outer[-1]), int):
            return self._at_once()
        rest = substitute(self.kernel.stores, {self.roles.product: ZERO.cast(self.sums.dtype)})
        joined = substitute(rest, {outer[-1]: ZERO, axis: outer[-1] * tiling.lanes + axis})
        return math.gcd(strips, tiling.vectors * tiling.block_panels, 2) if joined == rest else 1

    def pack_vectors(self, block: PanelBlock, deep: UOp) -> None:
        builder, tiling, operand = self.builder, self.tiling, self.roles.vector_operand
        at_once = 1 if tiling.transposes else self._at_once()
        per_panel = tiling.vectors // at_once

        def slots() -> Iterator[tuple[UOp, UOp]]:
            for slot in builder.loop(block.panels * per_panel):
                number = block.first_panel * tiling.vectors + slot * at_once
                at = slot // per_panel * self.panel_size + slot % per_panel * at_once * tiling.lanes
                yield number.minimum(self.vectors.count - at_once), at

        if tiling.transposes:
            for number, at in slots():
                self._pack_transposed(self.vectors.start(block.point, number), deep, at)
            return
        for point, position in self._positions(block.point, deep):
            for number, at in slots():
                for vector in self._vectors_at(point, number, at_once):
                    if tiling.prefetches_vectors:
                        vector.prefetch(accesses(operand), self.roles.summed[-1], _PREFETCHED_LINES)
                    value = vector.values([operand])[0].expand(vector.shape)
                    builder.store(self.panels, at + position * self.width, value)

    def _pack_transposed(self, start: Point, deep: UOp, at: UOp) -> None:
        """The operand runs along summed axes: loads squares that way, and transposes them."""
        roles, lanes, chunks = self.roles, self.tiling.lanes, self.depth.chunks
        run = self.run_counters
        while any(chunks[inner] < count([inner]) for inner in run[1:]):
            run = run[1:]
        outer = [counter for counter in roles.summed if counter not in run]
        flat = UOp.range(iterations(run), -1)
        (operand,) = substitute([roles.vector_operand], counters_at(run, flat))
        first, length = (n * count(run[1:]) for n in self.depth.span(deep, run[0]))
        strides = row_major([chunks[counter] for counter in roles.summed])
        lines = [
            (start.known[roles.axis] + n).minimum(extent(roles.axis) - 1) for n in range(lanes)
        ]
        for point, _ in self.depth.visit(start, deep, outer, vectors=False):
            within = {c: point.known[c] - self.depth.span(deep, c)[0] for c in outer}
            for vector, offset in sweep(point, flat, length, lanes):
                places = ({flat: first + offset, roles.axis: line} for line in lines)
                square = [vector.knowing(place).values([operand])[0] for place in places]
                for n, value in enumerate(transposed(square)):
                    index = within | counters_at(run, offset + n)
                    position = offset_of([index[counter] for counter in roles.summed], strides)
                    if vector.mask is not TRUE:
                        position = (offset + n < length).where(position, self.depth.size)
                    self.builder.store(self.panels, at + position * self.width, value)

    def _places(self, tile: UOp) -> list[dict[UOp, UOp]]:
        rows = [tile * self.tiling.rows + row for row in range(self.tiling.rows)]
        if (self.rows % self.tiling.rows).vmax > 0:
            rows = [row.minimum(self.rows - 1) for row in rows]
        return [counters_at(self.roles.down, row) for row in rows]

    def _scalars(self, block: PanelBlock, deep: UOp, tile: UOp, step: UOp, end: UOp) -> _Scalars:
        """How a tile reads its scalars, after any packing. It is at `step` of a run up to `end`."""
        operand = self.roles.scalar_operand
        if self.tiling.packed_tiles:
            return self._pack_columns(block, deep, tile, step, end)
        if operand.op is not Ops.LOAD:
            return self._pack_rows(block, deep, tile)
        places = self._places(tile)
        return lambda point, position, row: point.knowing(places[row]).values([operand])[0]

    def _pack_columns(
        self, block: PanelBlock, deep: UOp, tile: UOp, step: UOp, end: UOp
    ) -> _Scalars:
        """The operand runs down the rows: copies several tiles' worth, in whole cache lines."""
        builder, tiling, operand = self.builder, self.tiling, self.roles.scalar_operand
        (down,), lanes, group = self.roles.down, tiling.lanes, tiling.packed_tiles
        pitch = (ceildiv(group * tiling.rows, lanes) | 1) * lanes  # odd, to use all cache sets
        packed = builder.scratch(operand.dtype, self.depth.size * pitch)
        first = tile * tiling.rows
        length = ((tile + group).minimum(end) * tiling.rows).minimum(self.rows) - first
        for _ in builder.when(step % group < 1):
            for point, position in self._positions(block.point, deep):
                for vector, at in sweep(point, down, length, lanes):
                    here = vector.knowing({down: first + at})
                    here.prefetch(accesses(operand), self.roles.summed[-1], _PREFETCHED_LINES)
                    value = here.values([operand])[0].expand(here.shape)
                    builder.store(packed, position * pitch + at, value)
        within = step % group * tiling.rows
        return lambda point, position, row: builder.load(packed, position * pitch + within + row)

    def _pack_rows(self, block: PanelBlock, deep: UOp, tile: UOp) -> _Scalars:
        """Converts a tile's scalars, a vector at a time if they run along the depth."""
        builder, roles, rows = self.builder, self.roles, self.tiling.rows
        operand, pitch = roles.scalar_operand, self.depth.size + self.tiling.lanes
        packed = builder.scratch(operand.dtype, rows * pitch)
        is_along = any(stride(load, roles.summed[-1]) == 1 for load in accesses(operand))
        for row in builder.loop(rows):
            start = block.point.knowing(
                counters_at(roles.down, (tile * rows + row).minimum(self.rows - 1))
            )
            for point, position in self.depth.visit(start, deep, roles.summed, vectors=is_along):
                value = point.values([operand])[0].expand(point.shape)
                builder.store(packed, row * pitch + position, value)
        return lambda point, position, row: builder.load(packed, row * pitch + position)

    def _vector(self, block: PanelBlock, point: Point, position: UOp, panel: UOp, n: int) -> UOp:
        """A panel's nth vector, at a position in the block of depth."""
        tiling = self.tiling
        if tiling.packs_vectors:
            at = panel * self.panel_size + position * self.width + n * tiling.lanes
            return self.builder.load(self.panels, at, (tiling.lanes,))
        number = ((block.first_panel + panel) * tiling.vectors + n).minimum(self.vectors.count - 1)
        vector = self.vectors.start(point, number).across(self.roles.axis, tiling.lanes)
        return vector.values([self.roles.vector_operand])[0]

    def _prefetch_epilogue(self, block: PanelBlock, tile: UOp, panel: UOp) -> None:
        """What it will read and write for this register tile, which no cache foresees."""
        roles, tiling, operands = self.roles, self.tiling, accesses(self.roles.product)
        memory = [x for x in accesses(*self.kernel.stores) if x not in operands]
        memory = [x for x in memory if stride(x, roles.axis) == 1 and stride(x, roles.down[-1])]
        first = (block.first_panel + panel) * tiling.vectors
        start = self.vectors.start(block.point, first).across(roles.axis, self.width)
        for place in self._places(tile):
            start.knowing(place).prefetch(memory, roles.axis, 0)

    def _prefetcher(
        self, block: PanelBlock, deep: UOp, tile: UOp, panel: UOp
    ) -> Callable[[UOp], None] | None:
        """Strips that were packed before come from memory. So each tile fetches a little of the
        next block, at each position of the depth, and the block is there when its turn comes."""
        tiling, roles, loads = self.tiling, self.roles, accesses(self.roles.vector_operand)
        if not tiling.reads_strips or len(roles.across) < 2:
            return None
        origin = dict.fromkeys(roles.across + roles.summed, ZERO)
        (pointer, index), tiles = loads[0].src, upper(self.tiles)
        panel_size = count(roles.summed) * self.width
        start = block.point.knowing(origin).values([index])[0]
        start += (block.first_panel + tiling.block_panels) * panel_size
        turn = (deep * tiles + tile) * tiling.block_panels + panel
        start += turn * ceildiv(panel_size, tiles * upper(self.depth.blocks))
        step, line = ceildiv(self.width, tiles), LINE_BYTES // pointer.dtype.itemsize

        def prefetch(position: UOp) -> None:
            for offset in range(0, step, line):
                self.builder.prefetch(pointer, start + position * step + offset, False)

        return prefetch

    def _multiply(
        self,
        block: PanelBlock,
        deep: UOp,
        tile: UOp,
        read: _Scalars,
        panel: UOp,
        sums_at: UOp,
        ahead: Callable[[UOp], None] | None,
    ) -> None:
        """One register tile, over one block of depth."""
        builder, tiling, roles = self.builder, self.tiling, self.roles
        shape, operand = (tiling.lanes,), roles.scalar_operand
        sums = Tile(builder, roles.product.dtype, tiling.rows, tiling.vectors, tiling.lanes)
        for point, position in self._positions(block.point, deep, unroll=True):
            vectors = [
                self._vector(block, point, position, panel, n) for n in range(tiling.vectors)
            ]
            if tiling.prefetches_scalars and operand.op is Ops.LOAD:
                next_line = LINE_BYTES // operand.dtype.itemsize  # where a later tile begins
                first_row = point.knowing(self._places(tile)[0]).across(roles.down[-1], 1)
                first_row.prefetch(accesses(operand), roles.down[-1], next_line)
            if tiling.prefetches_rows:
                later_row = ((tile + 1) * tiling.rows + panel % tiling.rows).minimum(self.rows - 1)
                later = point.knowing(counters_at(roles.down, later_row)).across(
                    roles.summed[-1], 1
                )
                later.prefetch(accesses(operand), roles.summed[-1], 0)
            if ahead is not None:
                ahead(position)
            sums.add((read(point, position, row) for row in range(tiling.rows)), vectors)

        for row, n, total in sums.totals():
            at = sums_at + row * self.line_size + panel * self.width + n * tiling.lanes
            if self.is_deep:
                total = total + (deep > 0).where(builder.load(self.sums, at, shape), 0)
            builder.store(self.sums, at, total)

    def _epilogue(self, block: PanelBlock, tile: UOp, sums_at: UOp) -> None:
        builder, tiling = self.builder, self.tiling
        at_once = self._stored_at_once() if tiling.stores_vectors else 1
        first = block.first_panel * tiling.vectors
        vectors = (self.vectors.count - first).minimum(tiling.block_panels * tiling.vectors)
        for row in builder.loop((self.rows - tile * tiling.rows).minimum(tiling.rows)):
            start = block.point.knowing(counters_at(self.roles.down, tile * tiling.rows + row))
            for step in builder.loop(vectors // at_once):
                at = sums_at + row * self.line_size + step * at_once * tiling.lanes
                for point in self._vectors_at(start, first + step * at_once, at_once):
                    total = builder.load(self.sums, at, point.shape)
                    point.knowing({self.roles.product: total}).store(self.kernel.stores)
