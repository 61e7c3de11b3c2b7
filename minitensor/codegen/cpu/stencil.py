"""The family for reductions over small windows that overlap: depthwise convolutions and pooling.

A register tile holds several neighbouring results. The taps along that direction are written out,
so an element that several of them use is loaded, and tested against the padding, once:

    y[i + n] += x[i + n + k] * w[k], for n < 7 and k < 3, loads x 9 times instead of 21
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.cpu.rows import choose_rows
from minitensor.codegen.loops.axes import accesses, by_stride, count, extent, stride
from minitensor.codegen.loops.builder import Builder, Loops, share
from minitensor.codegen.loops.nest import Nest
from minitensor.codegen.loops.passes import Totals, passes_of
from minitensor.codegen.loops.point import Point, store_all
from minitensor.helpers import ceildiv
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, upper
from minitensor.uop.rewrite import toposort

_MOST_TAPS, _MOST_UNROLLED, _MOST_NODES = 128, 9, 96
_MOST_RESULTS, _FEWEST_ROWS = 8, 1024
_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class Stencil:
    vector_axis: int  # among the kernel's rows
    lanes: int
    tiled_axis: int  # likewise
    taps: int  # among the columns, the one that slides along the tiled axis
    results: int  # in a tile
    parts: int

    def lower(self, kernel: Kernel) -> Loops:
        builder = Builder(kernel.stores)
        axis, tiled = kernel.rows[self.vector_axis], kernel.rows[self.tiled_axis]
        tiles = UOp.range(ceildiv(extent(tiled), self.results), -1)
        rows = sorted(by_stride(kernel.rows, kernel.stores), key=lambda row: row is axis)
        nest = Nest([tiles if row is tiled else row for row in rows], _BLOCK_ROWS, axis, self.lanes)
        first, end = share(nest.blocks)
        for block in builder.loop(end - first):
            for corner, _ in nest.visit(Point(builder), first + block):
                self._tile(kernel, corner, corner.known[tiles] * self.results)
        return Loops(builder.sink(), min(self.parts, upper(nest.blocks)))

    def _tile(self, kernel: Kernel, corner: Point, start: UOp) -> None:
        """The results from `start` on. Past the end the last one is repeated."""
        tiled, places = kernel.rows[self.tiled_axis], [start + n for n in range(self.results)]
        if not isinstance(extent(tiled), int) or count([tiled]) % self.results:
            places = [place.minimum(tiled.src[0] - 1) for place in places]
        (one,), stores = passes_of(kernel, corner.builder, None)
        totals = [(place, Totals(corner.builder, one.sums, corner.shape)) for place in places]
        for tap in self._taps(kernel, corner):
            for place, total in totals:
                total.add([tap.knowing({tiled: place}).values(one.terms[0])])
        ends = ({tiled: place, one.sums[0]: total.values()[0]} for place, total in totals)
        store_all([corner.knowing(end) for end in ends], stores)

    def _taps(self, kernel: Kernel, corner: Point) -> Iterator[Point]:
        sliding = kernel.columns[self.taps]
        others = Nest([x for x in kernel.columns if x is not sliding], _MOST_TAPS)
        for point, _ in others.visit(corner, ZERO):
            for tap in corner.builder.loop(extent(sliding), unroll=True):
                yield point.knowing({sliding: tap})

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[Stencil]:
        yield dataclasses.replace(self, results=ceildiv(self.results, 2))


def choose_stencil(kernel: Kernel, target: Target) -> Stencil | None:
    has_taps = all(isinstance(extent(column), int) for column in kernel.columns)
    if not has_taps or not 1 < count(kernel.columns) <= _MOST_TAPS:
        return None
    if count(kernel.rows) < _FEWEST_ROWS or len(toposort(kernel.stores)) > _MOST_NODES:
        return None
    plain, (passes, _) = choose_rows(kernel, target), passes_of(kernel, Builder(()), None)
    if len(passes) > 1 or passes[0].stores or len(passes[0].sums) > 1:
        return None
    if plain.vector_axis is None or plain.vector_axis >= len(kernel.rows):
        return None
    axis = kernel.rows[plain.vector_axis]
    rows = [row for row in reversed(by_stride(kernel.rows, kernel.stores)) if row is not axis]
    for row, tap, load in itertools.product(rows, kernel.columns, accesses(*passes[0].terms[0])):
        step, gap, size = stride(load, row), stride(load, tap), count([tap])
        if step and gap and step % gap == 0 and 0 < step // gap < size <= _MOST_UNROLLED:
            lanes = min(plain.lanes, target.lanes(passes[0].sums[0].dtype))
            results = ceildiv(count([row]), ceildiv(count([row]), _MOST_RESULTS))
            places = kernel.rows.index(row), kernel.columns.index(tap)
            return Stencil(plain.vector_axis, lanes, *places, results, plain.parts)
    return None
