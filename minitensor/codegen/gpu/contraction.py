"""The contraction family on a GPU: matrix products, convolutions and their gradients.

A work-group computes a tile of results. Slabs of both operands pass through shared memory, each
lying the way that it is contiguous, and the group's teams multiply them into registers. The sums
then pass through shared memory too, so that the epilogue is a small loop over whole vectors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minitensor.base.target import DotInstruction, Target
from minitensor.codegen.gpu.items import VECTOR_BYTES, largest_accesses, locate, vector_width
from minitensor.codegen.gpu.teams import (
    WARP,
    Operand,
    Registers,
    is_on_tensor_cores,
    multiply_adds,
    team_for,
)
from minitensor.codegen.gpu.tiles import (
    Arena,
    Fill,
    Pipeline,
    Stretch,
    Tile,
    copy_width,
    load_width,
)
from minitensor.codegen.loops.axes import accesses, by_stride, count, instructions, stride
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.contraction_axes import ContractionAxes
from minitensor.codegen.loops.nest import positions
from minitensor.codegen.loops.point import Point, store_all
from minitensor.dtype import DType
from minitensor.helpers import ceildiv, power_of_two, round_up
from minitensor.uop.index import both, unflatten
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_TERMS_PER_LEVEL = 2048  # more in one register would lose float32's accuracy
_BAND = 16  # rows of tiles that run together, so that they share both operands in the cache
_EPILOGUE_INSTRUCTIONS = 512  # that are written out, so that their loads are under way together
_FEWEST_LINES = 8  # on either side, for tensor cores to pay

# For each unit of the GPU, in a cycle.
_LOADED_BYTES, _SHARED_BYTES, _RESULTS = 44, 128, 8
_MULTIPLY_ADDS, _BY_WARPS, _BY_WARPGROUPS = 128, 1024, 2048

# The teams down and across a group, each one's blocks of rows, and its columns.
_WARPGROUP_SHAPES = [(2, 1, 1, n) for n in (256, 192, 128, 64)] + [(1, 1, 1, n) for n in (128, 64)]
_WARP_SHAPES = [(2, 2, 4, 64), (2, 2, 4, 32), (2, 2, 2, 32), (2, 2, 1, 16), (4, 1, 1, 16)]
_WARP_SHAPES += [(1, 4, 1, 16), (1, 1, 1, 16)]
_PLAIN_SHAPES = [(2, 4, 4, 32), (2, 2, 4, 32), (2, 2, 2, 32), (2, 2, 2, 16), (2, 2, 1, 16)]
_PLAIN_SHAPES += [(4, 1, 2, 16), (4, 1, 1, 8), (1, 4, 1, 16), (1, 1, 1, 16), (1, 1, 1, 8)]


@dataclass(frozen=True)
class GroupTiling:
    vector_axis: int  # among the kernel's rows: the epilogue's vectors run along it
    leader: int  # the operand whose strides give the order of the summed counters
    dot: DotInstruction
    teams: tuple[int, int]  # down and across a work-group
    blocks: int  # of rows, for each team
    width: int  # a team's columns
    depth: int  # the summed positions in a slab
    stages: int  # slabs in shared memory
    copies: bool  # whether the target copies to shared memory in the background

    @property
    def tile(self) -> tuple[int, int]:
        return self.teams[0] * self.blocks * self.dot.m, self.teams[1] * self.width

    @property
    def size(self) -> int:
        return math.prod(self.teams) * self.dot.items

    def lower(self, kernel: Kernel) -> Loops:
        return _Writer(kernel, self).write()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[GroupTiling]:
        return iter(_by_cost(_Product(kernel, self.vector_axis, self.leader), target)[:8])


def _narrow(operand: UOp, dtype: DType) -> UOp:
    """What a widened operand is made of, if that has the dtype."""
    return operand.src[0] if operand.op is Ops.CAST and operand.src[0].dtype is dtype else operand


def _nearest(operand: UOp, counters: Sequence[UOp]) -> int:
    """The shortest stride of the operand along the innermost of the counters."""
    steps = (stride(load, counter) for load in accesses(operand) for counter in counters[-1:])
    return min((abs(step) for step in steps if step), default=1 << 62)


class _Product:
    """A contraction as a product of two matrices. A pair has the left one's entry first."""

    def __init__(self, kernel: Kernel, vector_axis: int, leader: int) -> None:
        self.kernel, self.vector_axis, self.leader = kernel, vector_axis, leader
        roles = next(
            x for x in ContractionAxes.options(kernel) if x.axis is kernel.rows[vector_axis]
        )
        self.node, self.batch = roles.product, roles.batch
        self.operands, self.sides = (
            (roles.scalar_operand, roles.vector_operand),
            (roles.down, roles.across),
        )
        self.summed = by_stride(roles.summed, accesses(self.operands[leader]))
        self.transposed = [
            _nearest(operand, side) < _nearest(operand, self.summed)
            for operand, side in zip(self.operands, self.sides, strict=True)
        ]

    def merit(self) -> tuple[int, int]:
        """Whole vectors of the operands matter most, and then the result's."""
        widths = []
        for operand, side, turned in zip(self.operands, self.sides, self.transposed, strict=True):
            way = (
                operand.src[0] if operand.op is Ops.CAST else operand,
                side if turned else self.summed,
            )
            widths.append(copy_width(*way) or load_width(*way))
        return math.prod(widths), -abs(stride(self.kernel.stores[0], self.sides[1][-1]) or 1 << 62)

    def dots(self, target: Target) -> list[DotInstruction]:
        """Products of 16-bit floats are exact in float32, so tensor cores may take just those."""
        is_large = min(map(count, (*self.sides, self.summed))) >= _FEWEST_LINES
        return [
            dot
            for dot in target.dots
            if is_large and dot.accumulator is self.node.dtype
            if all(_narrow(x, dot.operand) is not x for x in self.operands)
        ] or [multiply_adds(self.node.dtype)]

    def grid(self, tiling: GroupTiling) -> tuple[int, int, int]:
        down, across = (ceildiv(count(x), n) for x, n in zip(self.sides, tiling.tile, strict=True))
        return count(self.batch), down, across

    def slabs(self, tiling: GroupTiling) -> list[Tile]:
        return [
            Tile(tiling.dot.operand, *((tiling.depth, n) if turned else (n, tiling.depth)))
            for n, turned in zip(tiling.tile, self.transposed, strict=True)
        ]

    def results(self, tiling: GroupTiling) -> Tile:
        """With a second spare piece in each row, since a warp stores eight columns of each."""
        (height, width), dtype = tiling.tile, self.node.dtype
        return Tile(dtype, height, width + VECTOR_BYTES // dtype.itemsize)

    def shared_bytes(self, tiling: GroupTiling) -> int:
        slabs = tiling.stages * sum(slab.nbytes for slab in self.slabs(tiling))
        return round_up(max(slabs, self.results(tiling).nbytes), 1024)

    def has_levels(self, dot: DotInstruction) -> bool:
        is_rounded = dot.accumulator.kind == "float" and not is_on_tensor_cores(dot)
        return is_rounded and count(self.summed) > _TERMS_PER_LEVEL

    def cycles(self, tiling: GroupTiling, target: Target) -> float:
        (height, width), dot, size = tiling.tile, tiling.dot, tiling.dot.operand.itemsize
        rate = _BY_WARPS if is_on_tensor_cores(dot) else _MULTIPLY_ADDS
        read = math.prod(tiling.teams) * (tiling.blocks * dot.m + tiling.width) * size
        per_term = max(
            height * width / (_BY_WARPGROUPS if dot.reads_shared else rate),
            (height + width) * size / _LOADED_BYTES,
            read * (1 if is_on_tensor_cores(dot) else 4) / _SHARED_BYTES,
        )
        rounds: int = ceildiv(math.prod(self.grid(tiling)), target.units)
        resident = min(rounds, max(1, target.shared_bytes // self.shared_bytes(tiling)))
        stalls = 1 + (1 if dot.reads_shared else 4) / min(16, resident * tiling.size / WARP)
        terms = round_up(count(self.summed), tiling.depth)
        return rounds * (terms * per_term * stalls + height * width / _RESULTS / min(resident, 2))


def _by_cost(product: _Product, target: Target) -> list[GroupTiling]:
    """For each shape of a group, the deepest pipeline that fits."""
    found, terms = [], count(product.summed)
    for dot in product.dots(target):
        shapes = _WARP_SHAPES if is_on_tensor_cores(dot) else _PLAIN_SHAPES
        depth = dot.k * min(4, power_of_two(ceildiv(terms, dot.k)))
        for down, across, blocks, width in _WARPGROUP_SHAPES if dot.reads_shared else shapes:
            words = blocks * width // 2 * dot.accumulator.itemsize // 4
            if words * (1 + product.has_levels(dot)) > (128 if is_on_tensor_cores(dot) else 64):
                continue
            for stages in (4, 3, 2)[0 if dot.reads_shared else 1 if target.dots else 2 :]:
                tiling = GroupTiling(
                    *(product.vector_axis, product.leader, dot, (down, across), blocks, width),
                    *(depth, stages, bool(target.dots)),
                )
                if (
                    tiling.size <= target.group_size
                    and product.shared_bytes(tiling) <= target.shared_bytes
                ):
                    found.append(tiling)
                    break
    return sorted(found, key=lambda tiling: product.cycles(tiling, target))


def choose_group_tiling(kernel: Kernel, target: Target) -> GroupTiling | None:
    """None if the kernel is no contraction, reuses neither operand, or has no room for a slab."""
    axes = [kernel.rows.index(roles.axis) for roles in ContractionAxes.options(kernel)]
    if not axes:
        return None
    products = (_Product(kernel, *choice) for choice in itertools.product(axes, (0, 1)))
    return next(iter(_by_cost(max(products, key=_Product.merit), target)), None)


class _Writer:
    def __init__(self, kernel: Kernel, tiling: GroupTiling) -> None:
        self.kernel, self.tiling, self.builder = kernel, tiling, Builder(kernel.stores)
        self.product = product = _Product(kernel, tiling.vector_axis, tiling.leader)
        entries, down, across = product.grid(tiling)
        self.groups = entries * down * across
        group, self.item = work_item(self.groups, tiling.size)
        band = max(n for n in range(1, _BAND + 1) if down % n == 0)
        band = down if band < _BAND // 4 and down < across else band
        entry, top, left, below = unflatten(group, (entries, down // band, across, band))
        self.corner = [(top * band + below) * tiling.tile[0], left * tiling.tile[1]]
        batch, self.exists = locate(product.batch, entry)
        for side, at in zip(product.sides, self.corner, strict=True):
            self.exists = both(self.exists, at < positions(side))
        self.point = Point(self.builder, batch)
        self.team = team_for(self.builder, self.item, tiling.dot, tiling.blocks)
        row, column = unflatten(self.team.number, tiling.teams)
        self.own = row * self.team.height, column * tiling.width
        self.arena = Arena(self.builder, product.shared_bytes(tiling))

    def write(self) -> Loops:
        for _ in self.builder.when(self.exists):
            sums = self._multiply()
            self.arena.clear()
            results = self.arena.place(self.product.results(self.tiling))
            self.team.spill(sums, results, *self.own)
            self.builder.barrier(self.item)
            self._epilogue(results)
        return Loops(self.builder.sink(), self.groups)

    def _multiply(self) -> list[list[UOp]]:
        builder, tiling, product, team = self.builder, self.tiling, self.product, self.team
        slabs = [self.arena.place(slab, tiling.stages) for slab in product.slabs(tiling)]
        # Tensor cores that work in the background go on with one slab while the next is awaited.
        lag = int(tiling.dot.reads_shared and tiling.stages > 2)

        def fills(step: UOp) -> list[Fill]:
            found, summed = [], Stretch(product.summed, step * tiling.depth)
            for side, slab in enumerate(slabs):
                lines = Stretch(product.sides[side], self.corner[side])
                ways = (summed, lines) if product.transposed[side] else (lines, summed)
                found.append(Fill(slab, _narrow(product.operands[side], slab.dtype), *ways))
            return found

        def level(first: UOp, steps: UOp, most: int) -> list[list[UOp]]:
            """The sum of so many slabs. With more than `per_level`, it is a sum of sums."""
            sums, inner = Registers(builder, team.zeros(tiling.width)), 1
            while inner * per_level < most:
                inner *= per_level
            for n in builder.loop(ceildiv(steps, inner)):
                if inner > 1:
                    part = level(first + n * inner, (steps - n * inner).minimum(inner), inner)
                    sums.set(team.each(sums.get(), lambda x, b, e, part=part: x + part[b][e]))  # type: ignore[misc]
                    continue
                for stage in pipeline.step(first + n):
                    a, b = (
                        Operand(slab.staged(stage), turned, own)
                        for slab, turned, own in zip(
                            slabs, product.transposed, self.own, strict=True
                        )
                    )
                    sums.set(*team.wait(team.multiply(sums.get(), a, b), unfinished=lag))
            return sums.get()

        steps = ceildiv(positions(product.summed), tiling.depth)
        per_level = (
            _TERMS_PER_LEVEL // tiling.depth if product.has_levels(tiling.dot) else steps.vmax
        )
        pipeline = Pipeline(
            self.point, self.item, tiling.stages, tiling.copies, tiling.dot.reads_shared
        )
        pipeline.start(steps, fills, lag=lag)
        (sums,) = team.wait(level(steps * 0, steps, steps.vmax))
        pipeline.drain()
        return sums

    def _epilogue(self, results: Tile) -> None:
        (height, columns), (down, across) = self.tiling.tile, self.product.sides
        stores, node, size = self.kernel.stores, self.product.node, self.tiling.size
        outside = toposort(stores, lambda x: x is node)
        loads = (x for x in largest_accesses(self.kernel) if x in outside)
        width = vector_width([*stores, *loads], across[-1])
        width = math.gcd(width, height * columns // size)
        steps, vectors = height * columns // width // size, columns // width
        is_light = 4 * width * instructions(outside) <= _EPILOGUE_INSTRUCTIONS
        batch = math.gcd(steps, 4 if is_light else 2)
        for outer in self.builder.loop(steps // batch):
            points = []
            for step in range(batch):
                flat, point = (outer * batch + step) * size + self.item, self.point
                row, column = flat // vectors, flat % vectors
                for values, exists in (
                    locate(down, self.corner[0] + row),
                    locate(across, self.corner[1] // width + column, width),
                ):
                    point = point.knowing(values).gated(exists)
                point = point.across(across[-1], width) if width > 1 else point
                total = self.builder.load(
                    results.memory, results.at(row, column * width), point.shape
                )
                points.append(point.knowing({node: total}))
            store_all(points, stores)
