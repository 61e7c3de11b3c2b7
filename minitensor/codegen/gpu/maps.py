"""The map family on a GPU. Neighbouring items take neighbouring vectors of the result.

An item takes a few, and loads all before it stores any, so that enough bytes are under way. If a
large operand runs along another axis, an item's vectors follow each other along that one: it then
has a small square, and both sides use whole sectors of memory. A map with one loop may end in
less than a vector, and the first few items then take an element of that each.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.gpu.items import (
    VECTOR_BYTES,
    enough_items,
    largest_accesses,
    locate,
    vector_width,
)
from minitensor.codegen.loops.axes import by_stride, count, extent, instructions, stride
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.point import Point, store_all
from minitensor.helpers import ceildiv, power_of_two
from minitensor.uop.index import ZERO, both, unflatten
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_BYTES_UNDER_WAY = 2 * VECTOR_BYTES  # for each item
_MOST_INSTRUCTIONS = 512  # for each item. With more, the loads are not what it waits for
_SQUARE = 4
_RUN = 32  # elements along the result's last axis that a group's squares cover

Places = list[tuple[dict[UOp, UOp], UOp]]  # an item's points, and whether each exists


@dataclass(frozen=True)
class GroupMap:
    size: int  # items in a work-group
    width: int  # of a vector
    repeats: int  # an item's vectors
    crossing: int | None = None  # among the kernel's rows, the one that they follow

    def lower(self, kernel: Kernel) -> Loops:
        builder, rows = Builder(kernel.stores), _ordered(kernel)
        if self.crossing is None:
            groups, places = self._in_line(rows)
        else:
            groups, places = self._in_squares(rows, kernel.rows[self.crossing])
        point = Point(builder).across(rows[-1], self.width) if self.width > 1 else Point(builder)
        if len({exists for _, exists in places}) > 1:
            store_all([point.knowing(at).gated(exists) for at, exists in places], kernel.stores)
        else:
            for _ in builder.when(places[0][1]):
                store_all([point.knowing(at) for at, _ in places], kernel.stores)
        if len(rows) == 1 and (left := rows[0].src[0] % self.width) is not ZERO:
            group, item = work_item(groups, self.size)
            for _ in builder.when(group * self.size + item < left):
                tail = {rows[0]: rows[0].src[0] - left + item}
                store_all([Point(builder).knowing(tail)], kernel.stores)
        return Loops(builder.sink(), groups)

    def _in_line(self, rows: list[UOp]) -> tuple[int, Places]:
        groups = ceildiv(count(rows) // self.width, self.size * self.repeats)
        group, item = work_item(groups, self.size)
        first = group * self.size * self.repeats + item
        places = [locate(rows, first + n * self.size, self.width) for n in range(self.repeats)]
        if rows and rows[-1].src[0] % self.width is not ZERO:  # the tail is no vector's
            last = rows[-1]
            places = [(at, both(x, at[last] + self.width <= last.src[0])) for at, x in places]
        return groups, places

    def _in_squares(self, rows: list[UOp], down: UOp) -> tuple[int, Places]:
        *others, across = (row for row in rows if row is not down)
        wide = min(self.size, _RUN // self.width)
        high = self.size // wide
        grid = count(others), ceildiv(count([down]), high * self.repeats)
        sizes = *grid, ceildiv(count([across]), wide * self.width)
        group, item = work_item(math.prod(sizes), self.size)
        entry, y, x = unflatten(group, sizes)
        top, left = (y * high + item // wide) * self.repeats, (x * wide + item % wide) * self.width
        values, exists = locate(others, entry)
        is_even = isinstance(extent(down), int) and count([down]) % self.repeats == 0
        return math.prod(sizes), [
            (
                {**values, down: top + n, across: left},
                both(both(exists, left < across.src[0]), top + n * (not is_even) < down.src[0]),
            )
            for n in range(self.repeats)
        ]

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[GroupMap]:
        yield from (dataclasses.replace(self, repeats=n) for n in (1, 2, 4))
        if self.size > _RUN:
            yield dataclasses.replace(self, size=self.size // 2)


def _ordered(kernel: Kernel) -> list[UOp]:
    """The stores decide, since a cache helps scattered loads more."""
    return by_stride(kernel.rows, [*kernel.stores, *largest_accesses(kernel)])


def choose_group_map(kernel: Kernel, target: Target) -> GroupMap:
    if not (rows := _ordered(kernel)):
        return GroupMap(1, 1, 1)
    among, work = largest_accesses(kernel), instructions(toposort(kernel.stores))
    loads = [x for x in among if x.op is Ops.LOAD and 2 * x.src[0].shape[0] >= count(rows)]
    width = vector_width([*kernel.stores, *among], rows[-1], allows_tail=len(rows) == 1)
    while width > 1 and (width * work > 2 * _MOST_INSTRUCTIONS or count(rows) < width * 1024):
        width //= 2
    crossed = (x for x in loads if stride(x, rows[-1]) not in (-1, 0, 1))
    for down in (row for load in crossed for row in rows if stride(load, row) == 1):
        if (
            min(count([down]), count(rows[-1:])) >= _RUN // 2
            and work * _SQUARE < _MOST_INSTRUCTIONS
        ):
            width = min(width, _SQUARE)
            size = min(target.group_size, _RUN // width * power_of_two(count([down]) // _SQUARE))
            return GroupMap(size, width, _SQUARE, kernel.rows.index(down))
    each = width * sum(x.dtype.itemsize for x in loads)
    repeats = power_of_two(_BYTES_UNDER_WAY // max(each, 4))
    vectors = count(rows) // width
    while repeats > 1 and (
        repeats * width * work > _MOST_INSTRUCTIONS or vectors < repeats * 2 * enough_items(target)
    ):
        repeats //= 2
    return GroupMap(min(target.group_size, power_of_two(vectors)), width, repeats)
