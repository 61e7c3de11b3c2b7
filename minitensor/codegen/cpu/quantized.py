"""The family for products with a quantized weight.

With many rows on the other side it is the contraction family, whose packing of a panel unpacks the
blocks. With a few, as in decoding a token, memory is the limit: `streaming.py` and
`streaming_rows.py` then multiply each code as it is read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.cpu.blocks import Blocks
from minitensor.codegen.cpu.contraction import PanelBlock, PanelWriter
from minitensor.codegen.cpu.streaming import Streaming, choose_streaming
from minitensor.codegen.cpu.streaming_rows import StreamingRows, choose_streaming_rows
from minitensor.codegen.cpu.tiles import transposed
from minitensor.codegen.cpu.tiling import Tiling, tiling_for
from minitensor.codegen.loops.axes import counters_in, merged
from minitensor.codegen.loops.builder import Loops
from minitensor.codegen.loops.contraction_axes import ContractionAxes, product_of
from minitensor.codegen.loops.point import Point
from minitensor.codegen.loops.unpacking import with_blocks_decoded
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp


@dataclass(frozen=True)
class Unpacking:
    tiling: Tiling

    def lower(self, kernel: Kernel) -> Loops:
        _, blocks = Blocks.in_product(kernel, self.tiling.vector_axis, self.tiling.lanes)
        return _Writer(kernel, self.tiling, blocks).loops()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[Unpacking]:
        others = self.tiling.neighbours(kernel, target)
        return (Unpacking(x) for x in others if x.vector_axis == self.tiling.vector_axis)


def choose_quantized(
    kernel: Kernel, target: Target
) -> tuple[Kernel, Streaming | StreamingRows | Unpacking] | None:
    """The kernel with only its weight left packed, and its config. None if a view cuts blocks."""
    kernel, lanes = merged(kernel), target.lanes(dtypes.float32)
    if (product := product_of(kernel)) is None or len(kernel.columns) > 1:
        return None
    for weight, other in (product.src[::-1], product.src):
        if (blocks := Blocks.of(weight, lanes)) is None or weight is other:
            continue
        free = {blocks.row, blocks.column} - set(kernel.columns)
        if len(free) > 1 or (axis := free.pop()) in counters_in(other):
            continue
        if axis is blocks.column and blocks.run % lanes:
            continue
        kernel = with_blocks_decoded(kernel, kept=weight)
        roles = next(x for x in ContractionAxes.options(kernel) if x.axis is axis)
        if axis is blocks.row and (streaming := choose_streaming(kernel, roles, blocks, target)):
            return kernel, streaming
        if axis is blocks.column and (by_rows := choose_streaming_rows(kernel, roles, blocks)):
            return kernel, by_rows
        tiling = tiling_for(kernel, roles, target)[1]
        return kernel, Unpacking(dataclasses.replace(tiling, transposes=False))
    return None


class _Writer(PanelWriter):
    def __init__(self, kernel: Kernel, tiling: Tiling, blocks: Blocks) -> None:
        self._blocks, self._sums_rows = blocks, blocks.row in kernel.columns
        super().__init__(kernel, tiling, depth_unit=tiling.lanes if self._sums_rows else blocks.run)

    def pack_vectors(self, block: PanelBlock, deep: UOp) -> None:
        builder, tiling, blocks = self.builder, self.tiling, self._blocks
        first, length = self.depth.span(deep, self.roles.summed[0])
        for slot in builder.loop(block.panels * tiling.vectors):
            number = (block.first_panel * tiling.vectors + slot).minimum(self.vectors.count - 1)
            start = self.vectors.start(block.point, number)
            vector = start.known[self.roles.axis] // tiling.lanes
            at = slot // tiling.vectors * self.panel_size + slot % tiling.vectors * tiling.lanes
            if self._sums_rows:
                self._pack_squares(start, vector, first, length, at)
                continue
            for run in builder.loop(length // blocks.run):
                point = blocks.at(start, vector, first // blocks.run + run)
                for position, value in enumerate(point.values([x.value for x in blocks.parts])):
                    line = run * blocks.run + position
                    builder.store(self.panels, at + line * self.width, value)

    def _pack_squares(self, start: Point, vector: UOp, first: UOp, length: UOp, at: UOp) -> None:
        """The sum runs down the weight's rows, as for the gradient of a layer's input."""
        builder, lanes, blocks = self.builder, self.tiling.lanes, self._blocks
        for step in builder.loop(ceildiv(length, lanes)):
            rows = first // lanes + step
            for n, value in enumerate(transposed(blocks.square(start, rows, vector))):
                line = step * lanes + n
                line = (line < length).where(line, self.depth.size)  # the spare line
                builder.store(self.panels, at + line * self.width, value)
