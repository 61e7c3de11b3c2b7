"""The sort family: a stable, bottom-up merge sort of each row's integer keys, with no branches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.loops.axes import count
from minitensor.codegen.loops.builder import MOST_PARTS, Builder, Loops, share
from minitensor.codegen.loops.nest import Nest
from minitensor.codegen.loops.point import Point
from minitensor.dtype import dtypes
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, upper

_PART_ELEMENTS = 1 << 10  # less than this is not worth waking a thread for


@dataclass(frozen=True)
class MergeSort:
    threads: bool

    def lower(self, kernel: Kernel) -> Loops:
        return _lower(kernel, self.threads)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[MergeSort]:
        return ()


def _lower(kernel: Kernel, threads: bool) -> Loops:
    (column,), (store,) = kernel.columns, kernel.stores
    ranked, builder = store.src[2], Builder(kernel.stores)
    key, length, room = ranked.src[0], column.src[0], count([column])
    # Each has two halves, which take turns as a level's source. One more element may be read.
    keys, origins = (builder.scratch(x.dtype, 2 * room + 1) for x in (key, ranked))
    levels = (room - 1).bit_length()

    rows = Nest(kernel.rows, 1)
    worth = upper(rows.blocks) * room // _PART_ELEMENTS if threads else 1
    first, end = share(rows.blocks)
    for block in builder.loop(end - first):
        for row, _ in rows.visit(Point(builder), first + block):
            for at in builder.loop(length):
                builder.store(keys, at, row.knowing({column: at}).values([key])[0])
                builder.store(origins, at, at.cast(ranked.dtype))
            for level in builder.loop(levels):
                width = (UOp.const(1, dtypes.int64) << level.cast(dtypes.int64)).cast(dtypes.index)
                source, target = level % 2 * room, (level + 1) % 2 * room
                _merge(builder, keys, origins, length, width, source, target)
            for at in builder.loop(length):
                origin = builder.load(origins, levels % 2 * room + at)
                row.knowing({column: at, ranked: origin}).store([store])
    return Loops(builder.sink(), max(1, min(worth, upper(rows.blocks), MOST_PARTS)))


def _merge(
    builder: Builder, keys: UOp, origins: UOp, length: UOp, width: UOp, source: UOp, target: UOp
) -> None:
    """Merges each two neighbouring runs of `width`."""
    width = width.maximum(1)
    taken = builder.registers(dtypes.index, ())  # how many have come from the left run
    for pair in builder.loop((length - 1).maximum(0) // (2 * width) + 1):
        start = pair * 2 * width
        middle, end = (start + width).minimum(length), (start + 2 * width).minimum(length)
        builder.store(taken, 0, ZERO)
        for step in builder.loop(end - start):
            so_far = builder.load(taken, 0)
            left, right = start + so_far, middle + step - so_far
            a, b = builder.load(keys, source + left), builder.load(keys, source + right)
            from_left = (left < middle) & ((right >= end) | (a <= b))
            origin = builder.load(origins, source + from_left.where(left, right))
            builder.store(keys, target + start + step, from_left.where(a, b))
            builder.store(origins, target + start + step, origin)
            builder.store(taken, 0, so_far + from_left.cast(dtypes.index))
