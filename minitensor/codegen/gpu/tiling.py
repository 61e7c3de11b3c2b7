"""The contraction family on a GPU.

A work-group computes a tile of results. Its items copy a slab of each operand into shared memory,
reading along whichever axis is contiguous, and each then adds to a few sums in registers. An
item's rows and columns are spread over the tile, so that neighbours store next to each other.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minitensor.codegen.loops.axes import accesses, count, stride
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.contraction_axes import Roles
from minitensor.codegen.loops.nest import place, positions
from minitensor.codegen.loops.passes import Totals, in_levels
from minitensor.codegen.loops.point import Point
from minitensor.helpers import ceildiv, power_of_two
from minitensor.target import Target
from minitensor.uop.index import TRUE, both, unflatten
from minitensor.uop.node import UOp
from minitensor.uop.records import Kernel

_ENOUGH_GROUPS = 128  # larger tiles read less, but not if they leave the GPU's units idle
_SLAB = 16
_SLABS_PER_LEVEL = 64  # more terms in one register would lose accuracy


@dataclass(frozen=True)
class GroupTiling:
    vector_axis: int  # among the kernel's rows: neighbouring items run along it
    items: tuple[int, int]  # down and across a work-group
    registers: tuple[int, int]  # the sums of each item
    depth: int  # the summed positions in a slab

    @property
    def tile(self) -> tuple[int, int]:
        return self.items[0] * self.registers[0], self.items[1] * self.registers[1]

    def roles(self, kernel: Kernel) -> Roles:
        return next(x for x in Roles.options(kernel) if x.axis is kernel.rows[self.vector_axis])

    def grid(self, roles: Roles) -> tuple[int, int, int]:
        height, width = self.tile
        down, across = ceildiv(count(roles.down), height), ceildiv(count(roles.across), width)
        return count(roles.batch), down, across

    def fits(self, roles: Roles, target: Target) -> bool:
        needed = (sum(self.tile) + 2) * self.depth * roles.product.dtype.itemsize
        return needed <= target.shared_bytes

    def lower(self, kernel: Kernel) -> Loops:
        return _Writer(kernel, self).write()

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[GroupTiling]:
        others = [dataclasses.replace(self, depth=depth) for depth in (8, 16, 32)]
        shapes = [(8, 4), (8, 8), (4, 8), (4, 4), (2, 4), (2, 2)]
        others += [dataclasses.replace(self, registers=shape) for shape in shapes]
        return (other for other in others if other.fits(self.roles(kernel), target))


def choose_group_tiling(kernel: Kernel, target: Target) -> GroupTiling | None:
    """None if the kernel is no contraction, reuses neither operand, or has no room for a slab."""
    if not (options := Roles.options(kernel)):
        return None
    roles = min(options, key=lambda x: abs(stride(kernel.stores[0], x.axis) or 1 << 62))
    height, width = (power_of_two(count(side)) for side in (roles.down, roles.across))
    across = min(width, target.group_size, max(16, target.group_size // height))
    down = min(height, target.group_size // across)
    for most in (4, 2, 1):
        tiling = GroupTiling(
            kernel.rows.index(roles.axis),
            (down, across),
            (min(most, height // down), min(most, width // across)),
            min(_SLAB, power_of_two(count(roles.summed))),
        )
        is_enough = math.prod(tiling.grid(roles)) >= _ENOUGH_GROUPS
        if (is_enough or most == 1) and tiling.fits(roles, target):
            return tiling
    return None


class _Writer:
    def __init__(self, kernel: Kernel, tiling: GroupTiling) -> None:
        self.kernel, self.tiling, self.roles = kernel, tiling, tiling.roles(kernel)
        self.builder, grid = Builder(kernel.stores), tiling.grid(self.roles)
        self.groups, self.size = math.prod(grid), math.prod(tiling.items)
        group, self.item = work_item(self.groups, self.size)
        entry, *cell = unflatten(group, grid)
        batch, self.exists = place(self.roles.batch, entry)
        self.point = Point(self.builder, batch)
        # Each of these has the side that runs down the tile, then the one across.
        self.counters = self.roles.down, self.roles.across
        self.corner = [at * side for at, side in zip(cell, tiling.tile, strict=True)]
        self.own = unflatten(self.item, tiling.items)
        # The spare element puts a column of a slab into different banks.
        dtype = self.roles.product.dtype
        self.slabs = [self.builder.shared(dtype, tiling.depth * (n + 1)) for n in tiling.tile]

    def write(self) -> Loops:
        builder, tiling, product = self.builder, self.tiling, self.roles.product
        sums = [product] * (tiling.registers[0] * tiling.registers[1])
        slabs = ceildiv(positions(self.roles.summed), tiling.depth)
        fresh = functools.partial(Totals, builder, sums, ())
        totals = in_levels(builder, slabs, fresh, self._add, _SLABS_PER_LEVEL).values()

        # An array, so that the epilogue is compiled once.
        results = builder.registers(product.dtype, (len(sums),))
        for number, total in enumerate(totals):
            builder.store(results, number, total)
        for step in builder.loop(len(sums)):
            point, exists = self.point, self.exists
            for side, nth in enumerate(unflatten(step, tiling.registers)):
                at = self.corner[side] + nth * tiling.items[side] + self.own[side]
                values, inside = place(self.counters[side], at)
                point, exists = point.knowing(values), both(exists, inside)
            for _ in builder.when(exists):
                point.knowing({product: builder.load(results, step)}).store(self.kernel.stores)
        return Loops(builder.sink(), self.groups)

    def _add(self, totals: Totals, below: Totals | UOp) -> None:
        builder, tiling = self.builder, self.tiling
        if isinstance(below, Totals):
            totals.add([[value] for value in below.values()])
            return
        for side, operand in enumerate((self.roles.scalar_operand, self.roles.vector_operand)):
            self._fill(side, operand, below * tiling.depth)
        builder.barrier(self.item)
        for deep in builder.loop(tiling.depth):
            totals.add(list(itertools.product(self._factors(0, deep), self._factors(1, deep))))
        builder.barrier(self.item)

    def _factors(self, side: int, deep: UOp) -> list[UOp]:
        """This item's elements of one line of a slab."""
        length, items = self.tiling.tile[side], self.tiling.items[side]
        first = deep * (length + 1) + self.own[side]
        return [self.builder.load(self.slabs[side], first + at) for at in range(0, length, items)]

    def _fill(self, side: int, operand: UOp, first: UOp) -> None:
        """Past the end of the sum, a slab holds zeros."""
        builder, length, depth = self.builder, self.tiling.tile[side], self.tiling.depth
        along_sum = _nearest(operand, self.roles.summed) < _nearest(operand, self.counters[side])
        for step in builder.loop(ceildiv(length * depth, self.size)):
            flat = step * self.size + self.item
            if along_sum:
                own, deep = flat // depth, flat % depth
            else:
                own, deep = flat % length, flat // length
            for _ in builder.when(flat < length * depth):
                summed, exists = place(self.roles.summed, first + deep)
                point = self.point.knowing(place(self.counters[side], self.corner[side] + own)[0])
                (value,) = point.knowing(summed).values([operand])
                value = value if exists is TRUE else exists.where(value, 0)
                builder.store(self.slabs[side], deep * (length + 1) + own, value)


def _nearest(operand: UOp, counters: Sequence[UOp]) -> int:
    """The shortest stride of the operand along the innermost of the counters."""
    steps = (stride(load, counter) for load in accesses(operand) for counter in counters[-1:])
    return min((abs(step) for step in steps if step), default=1 << 62)
