"""The family for map, row and serial kernels, which share one shape of loop nest.

Threads share the rows. Within a row, a pass over the columns computes every reduction whose
inputs are ready, so a softmax makes three passes while its row stays in cache. A map is a row
with no columns. A serial kernel has one pass, which stores in order.

Vectors run along whichever counter makes the accesses cheapest. Along a column, the lanes are
partial results that are combined at the end; along a row, each lane is a row of its own.
Many such rows are summed as a strip, so that memory is read in long runs. Rows that are only
reduced are read in a few streams at once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minitensor.base.target import Target
from minitensor.codegen.loops.axes import accesses, by_stride, count, extent, instructions, stride
from minitensor.codegen.loops.builder import MOST_PARTS, Builder, Loops, across_lanes, share
from minitensor.codegen.loops.nest import Nest
from minitensor.codegen.loops.passes import (
    TERMS_PER_LEVEL,
    Ahead,
    Pass,
    Totals,
    in_levels,
    pass_count,
    passes_of,
    per_column,
)
from minitensor.codegen.loops.point import Point, lane_cost
from minitensor.helpers import ceildiv, partition, round_up
from minitensor.uop.index import TRUE, ZERO, both
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import Shape, UOp, as_index, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute, toposort

_BLOCK_ELEMENTS = 2048  # enough that finding a block's place costs nothing
_PART_INSTRUCTIONS = 1 << 13  # less than this is not worth waking a thread for
_KEPT_ELEMENTS = 1 << 16  # the longest row that is kept between passes
_STRIP_ROWS, _STRIP_COLUMNS = 4096, 4  # the sums fit the first cache; so many streams at a time
_STREAMS, _FEWEST_STREAMED, _FEWEST_STREAMED_ROWS = 4, 1 << 16, 128
_LONG = 12  # iterations
_AHEAD_BYTES = 8192
_LARGE_TABLE_BYTES, _ROWS_AHEAD = 8 << 20, 16

_Lookup = tuple[UOp, UOp]  # a load, and the innermost counter that picks its row


@dataclass(frozen=True)
class RowConfig:
    vector_axis: int | None  # among the rows, then the columns
    lanes: int  # may fill several registers, which gives independent chains of instructions
    parts: int
    strip: int = 0  # rows that are summed together, a few columns at a time
    prefetches: bool = False
    plain: bool = False
    streams: int = 1  # stretches of rows that are reduced side by side

    def lower(self, kernel: Kernel) -> Loops:
        return _lower(_in_streams(kernel, self.streams), self)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[RowConfig]:
        changes: list[dict[str, Any]] = [{"parts": 1 if self.parts > 1 else 64}]
        if self.vector_axis is not None:
            lanes = (n for n in (self.lanes // 2, self.lanes * 2) if 2 <= n <= 128)
            changes += [{"lanes": n} for n in lanes]
            changes += [{"prefetches": not self.prefetches}] * bool(kernel.columns)
            if self.vector_axis < len(kernel.rows) and _has_strips(kernel):
                changes += [{"strip": size} for size in (0, 512, 2048, 8192)]
        return (dataclasses.replace(self, **change) for change in changes)


PLAIN = RowConfig(None, 1, 1, plain=True)


def _has_strips(kernel: Kernel) -> bool:
    """Whether strips can serve: a second pass would find its columns gone from the cache."""
    return kernel.kind is KernelKind.ROW and bool(kernel.columns) and pass_count(kernel) == 1


def _streams(kernel: Kernel) -> int:
    """One stream of reads leaves a core waiting for memory, as in a matrix times a vector."""
    size, varying = count(kernel.rows + kernel.columns), per_column(kernel)
    if len(kernel.rows) != 1 or not isinstance(rows := extent(kernel.rows[0]), int):
        return 1
    if rows < _FEWEST_STREAMED_ROWS or size < _FEWEST_STREAMED or not _has_strips(kernel):
        return 1
    steps = {x: stride(x, kernel.rows[0]) for x in accesses(*kernel.stores)}
    if None in steps.values():  # a row that is repeated could look up an index that is overwritten
        return 1
    moving = [x for x, step in steps.items() if step and x in varying]
    only_reads = moving and all(x.op is Ops.LOAD for x in moving)
    return max(1, _STREAMS // len(moving)) if only_reads else 1


def _in_streams(kernel: Kernel, streams: int) -> Kernel:
    """Unrolls and jams the loop of rows: an iteration takes one from each of several stretches.

    Past the end, the last row is repeated and not stored.
    """
    if streams == 1:
        return kernel
    (row,), rows, stores = kernel.rows, count(kernel.rows), []
    step = row.with_src(as_index(length := ceildiv(rows, streams)))
    for at in (step + stream * length for stream in range(streams)):
        for store in substitute(kernel.stores, {row: at.minimum(rows - 1)}):
            gate = functools.reduce(both, store.src[3:], at < rows)
            stores.append(store.with_src(*store.src[:3], *(() if gate is TRUE else (gate,))))
    return dataclasses.replace(kernel, rows=(step,), stores=tuple(stores))


def choose_rows(kernel: Kernel, target: Target) -> RowConfig:
    nodes = toposort(kernel.stores)
    in_passes, per_row = partition(nodes, per_column(kernel).__contains__)
    sums = sum(node.op is Ops.ACCUMULATE for node in nodes)
    native = min(target.lanes(node.dtype) for node in accesses(*kernel.stores))
    rows, columns = count(kernel.rows), count(kernel.columns)

    def body(nodes: Sequence[UOp], axis: UOp | None) -> float:
        """Instructions per element."""
        memory = [node for node in nodes if node.op in (Ops.LOAD, Ops.STORE)]
        if axis is None:
            return instructions(nodes) + len(memory) + 1
        vectors = ceildiv(count([axis]), native)
        moves = sum(lane_cost(stride(access, axis), native) for access in memory)
        return (instructions(nodes) + moves + 1) * vectors / count([axis])  # type: ignore[no-any-return]

    def cost(axis: UOp | None) -> float:
        along_columns = axis in kernel.columns
        ends = body(per_row, None if along_columns else axis) + 10 * sums * along_columns
        return rows * (ends + (columns * body(in_passes, axis) if kernel.columns else 0))

    counters = kernel.rows + kernel.columns
    allowed = kernel.rows if kernel.kind is KernelKind.SERIAL else counters
    axis = min([None, *reversed(allowed)], key=cost)
    parts = max(1, min(MOST_PARTS, int(cost(axis)) // _PART_INSTRUCTIONS))
    if axis is None:
        return RowConfig(None, 1, parts)

    size = count([axis])
    contiguous = all(stride(access, axis) in (0, 1) for access in accesses(*kernel.stores))
    streams = _streams(kernel) if axis in kernel.columns and len(nodes) < 100 else 1
    registers = 4 if kernel.columns and sums * streams <= 3 else 2
    lanes = native * (registers if contiguous and len(nodes) < 200 else 1)
    while lanes > 2 and round_up(size, lanes) > (1.125 * size if lanes > native else 2 * size - 1):
        lanes //= 2
    if axis in kernel.columns:
        # Between passes the memory would stand idle.
        prefetches = columns <= _KEPT_ELEMENTS and pass_count(kernel) > 1
        return RowConfig(counters.index(axis), lanes, parts, prefetches=prefetches, streams=streams)
    strips = size > lanes and columns >= _LONG and _has_strips(kernel)
    # Processors do not foresee short runs that are masked or that interleave.
    prefetches = size < 512 and columns > 1 and 4 * rows * columns > target.l2_bytes
    return RowConfig(counters.index(axis), lanes, parts, _STRIP_ROWS * strips, prefetches)


def _prefetched(kernel: Kernel, rows: list[UOp], columns: list[UOp], axis: UOp | None) -> Ahead:
    """The next row of a pass that works in cache; else some way down the innermost long loop."""
    varying = per_column(kernel)
    memory = [node for node in accesses(*kernel.stores) if node in varying]
    if axis in columns:
        return [(access, rows[-1], 1) for access in memory] if rows else []
    counter = next(
        (c for c in reversed(rows + columns) if c is not axis and count([c]) >= _LONG), None
    )
    if counter is None:
        return []
    steps = ((x, abs(stride(x, counter) or 0) * x.src[0].dtype.itemsize) for x in memory)
    return [(access, counter, ceildiv(_AHEAD_BYTES, step)) for access, step in steps if step]


def _lookups(kernel: Kernel, order: list[UOp], axis: UOp) -> list[_Lookup]:
    """The loads of rows of a large table, whose places can be read ahead with no effect."""
    found, varying = [], per_column(kernel)
    for load in accesses(*kernel.stores):
        table, place = load.src[:2]
        is_large = table.shape[0] * table.dtype.itemsize >= _LARGE_TABLE_BYTES
        is_innermost = load in varying or not kernel.columns
        if load.op is Ops.LOAD and is_large and is_innermost and stride(load, axis) == 1:
            is_plain = not any(x.op in (Ops.ACCUMULATE, Ops.CHECK) for x in toposort([place]))
            if is_plain and len(indices := accesses(place)) == 1:
                picking = set(toposort(indices))
                found += [(load, counter) for counter in order if counter in picking][-1:]
    return found


def _prefetch_rows(point: Point, lookups: Iterable[_Lookup]) -> None:
    """No cache foresees where an index leads."""
    for load, counter in lookups:
        if point.axis is not None:
            later = (point.known[counter] + _ROWS_AHEAD).minimum(counter.src[0] - 1)
            point.knowing({counter: later}).prefetch([load], point.axis, 0)


def _lower(kernel: Kernel, config: RowConfig) -> Loops:
    builder = Builder(kernel.stores)
    rows, columns = list(kernel.rows), list(kernel.columns)
    axis = None if config.vector_axis is None else (rows + columns)[config.vector_axis]
    if not config.plain:
        largest = sorted(accesses(*kernel.stores), key=lambda access: -access.src[0].shape[0])
        rows = sorted(by_stride(rows, largest), key=lambda counter: counter is axis)
        if kernel.kind is not KernelKind.SERIAL:
            columns = sorted(by_stride(columns, largest), key=lambda counter: counter is axis)

    per_block = min(_BLOCK_ELEMENTS // count(columns), count(rows) // config.parts)
    terms = TERMS_PER_LEVEL * (config.lanes if axis in columns else 1)
    if config.strip:
        per_block = min(config.strip, count(rows[-1:]), max(count(rows) // 8, 256))
        terms = _STRIP_COLUMNS
    row_nest = Nest(rows, per_block, axis, config.lanes)
    keeps = axis in columns and count(columns) <= _KEPT_ELEMENTS
    passes, last_stores = passes_of(kernel, builder, columns if keeps else None)
    if config.prefetches and passes:
        max(passes, key=Pass.cost).prefetched = _prefetched(kernel, rows, columns, axis)
    lookups = [] if axis is None else _lookups(kernel, rows + columns, axis)
    column_nest = Nest(columns, terms, axis, config.lanes)
    runner = _Runner(builder, column_nest, () if axis is None else (config.lanes,), config, lookups)

    parts = min(config.parts, upper(row_nest.blocks))
    first, end = share(row_nest.blocks) if parts > 1 else (ZERO, as_index(row_nest.blocks))
    for block in builder.loop(end - first):
        strip = functools.partial(row_nest.visit, Point(builder), first + block)
        if config.strip:
            (one,) = passes
            totals = runner.over_strip(one, strip, round_up(row_nest.size, config.lanes))
            for point, at in strip():
                sums = dict(zip(one.sums, totals.values(at), strict=True))
                point.knowing(sums).store(last_stores)
            continue
        for point, _ in strip():
            for one in passes:
                values = runner.over_row(one, point)
                if axis in columns:
                    values = list(map(across_lanes, values, (node.arg for node in one.sums)))
                point = point.knowing(dict(zip(one.sums, values, strict=True)))
            _prefetch_rows(point, () if columns else lookups)
            point.store(last_stores)
    return Loops(builder.sink(), parts)


# Visits the vectors of some rows, each with its position among them.
_Strip = Callable[[], Iterable[tuple[Point, UOp]]]


@dataclass(frozen=True)
class _Runner:
    """Runs passes over the columns. Long sums go in levels."""

    builder: Builder
    columns: Nest
    lanes: Shape
    config: RowConfig
    lookups: Sequence[_Lookup]

    def over_row(self, one: Pass, point: Point) -> list[UOp]:
        if self.columns.blocks == 1:
            return self._over_block(one, point, ZERO)
        return self.over_strip(one, lambda: [(point, ZERO)], room=0).values()

    def over_strip(self, one: Pass, strip: _Strip, room: int) -> Totals:
        def add(totals: Totals, below: Totals | UOp) -> None:
            for point, at in strip():
                terms = (
                    self._over_block(one, point, below)
                    if isinstance(below, UOp)
                    else below.values(at)
                )
                totals.add([[term] for term in terms], at=at)

        fresh = functools.partial(Totals, self.builder, one.sums, self.lanes, room)
        return in_levels(self.builder, as_index(self.columns.blocks), fresh, add)

    def _over_block(self, one: Pass, point: Point, block: UOp) -> list[UOp]:
        totals = Totals(self.builder, one.sums, self.lanes)
        for inner, _ in self.columns.visit(point, block, unroll=not self.config.plain):
            for access, counter, ahead in one.prefetched:
                inner.prefetch([access], counter, ahead)
            _prefetch_rows(inner, self.lookups)
            mask = inner.mask if point.axis is None else TRUE
            totals.add([inner.values(term) for term in one.terms], mask)
            inner.store(one.stores)
        return totals.values()
