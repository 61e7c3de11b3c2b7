"""The sort family: a stable, bottom-up merge sort of each row's integer keys, with no branches.

Where only the first few positions are wanted, it selects: keys below the worst of the best so far
go into a small buffer, which is sorted and cut back whenever it is full.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.loops.axes import count
from minitensor.codegen.loops.builder import MOST_PARTS, Builder, Loops, across_lanes, share
from minitensor.codegen.loops.nest import Nest, vector_at
from minitensor.codegen.loops.point import Point
from minitensor.dtype import DType, dtypes
from minitensor.helpers import ceildiv
from minitensor.uop.index import TRUE, ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, as_index, upper
from minitensor.uop.opcodes import Ops

_CHUNK = 16  # keys that a selection looks at together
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
    key, *wanted = ranked.src
    room = 2 * wanted[0].arg + _CHUNK if wanted else count([column])
    buffer = _Buffer(builder, key.dtype, ranked.dtype, room)

    rows = Nest(kernel.rows, 1)
    worth = upper(rows.blocks) * count([column]) // _PART_ELEMENTS if threads else 1
    first, end = share(rows.blocks)
    for block in builder.loop(end - first):
        for row, _ in rows.visit(Point(builder), first + block):
            if wanted:
                _select(buffer, row, key, column, wanted[0].arg)
                length = column.src[0].minimum(wanted[0].arg)
            else:
                for at in builder.loop(length := column.src[0]):
                    buffer.put(at, row.knowing({column: at}).values([key])[0], at)
                buffer.sort(length)
            for at in builder.loop(length):
                origin = builder.load(buffer.origins, buffer.sorted + at)
                row.knowing({column: at, ranked: origin}).store([store])
    return Loops(builder.sink(), max(1, min(worth, upper(rows.blocks), MOST_PARTS)))


class _Buffer:
    """Keys and their first positions. Each has two halves, which take turns as a level's source."""

    def __init__(self, builder: Builder, key: DType, origin: DType, room: int) -> None:
        self.builder, self._room, self._levels = builder, room, (room - 1).bit_length()
        # One more element may be read.
        self.keys, self.origins = (builder.scratch(x, 2 * room + 1) for x in (key, origin))
        self.sorted = self._levels % 2 * room  # where the result starts

    def put(self, at: UOp, key: UOp, origin: UOp) -> None:
        self.builder.store(self.keys, at, key)
        self.builder.store(self.origins, at, origin.cast(self.origins.dtype))

    def sort(self, length: UOp) -> None:
        for level in self.builder.loop(self._levels):
            width = (UOp.const(1, dtypes.int64) << level.cast(dtypes.int64)).cast(dtypes.index)
            source, target = level % 2 * self._room, (level + 1) % 2 * self._room
            _merge(self.builder, self.keys, self.origins, length, width, source, target)


def _select(buffer: _Buffer, row: Point, key: UOp, column: UOp, wanted: int) -> None:
    """Leaves the first `wanted` sorted. Most chunks of keys are passed over by one comparison."""
    builder, length = buffer.builder, column.src[0]
    chunk, worst = builder.scratch(key.dtype, _CHUNK), builder.registers(key.dtype, ())
    held, cuts = (builder.registers(dtypes.index, ()) for _ in range(2))
    for register in (worst, held, cuts):
        builder.store(register, 0, UOp.const(0, register.dtype))
    for step in builder.loop(steps := ceildiv(length, _CHUNK)):
        for point in vector_at(row.knowing({column: step * _CHUNK}), column, _CHUNK):
            keys = point.values([key])[0].expand(point.shape)
            builder.store(
                chunk, 0, keys if point.mask is TRUE else point.mask.where(keys, key.dtype.max)
            )
        least = across_lanes(builder.load(chunk, 0, (_CHUNK,)), Ops.MIN)
        limit, takes_all = builder.load(worst, 0), builder.load(cuts, 0) < 1
        for _ in builder.when(takes_all | (least < limit)):
            for at in builder.loop((length - step * _CHUNK).minimum(_CHUNK)):
                one, place = builder.load(chunk, at), builder.load(held, 0)
                buffer.put(place, one, step * _CHUNK + at)
                builder.store(held, 0, place + (takes_all | (one < limit)).cast(dtypes.index))
        filled = builder.load(held, 0)
        for _ in builder.when((filled >= 2 * wanted) | (step >= steps - 1)):
            buffer.sort(filled)
            for at in builder.loop(filled.minimum(wanted)):
                one = builder.load(buffer.keys, buffer.sorted + at)
                buffer.put(at, one, builder.load(buffer.origins, buffer.sorted + at))
                builder.store(worst, 0, one)
            builder.store(held, 0, as_index(wanted))
            builder.store(cuts, 0, as_index(1))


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
