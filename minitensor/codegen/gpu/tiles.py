"""Tiles of matrices in shared memory, and the pipeline that fills them ahead of their use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from minitensor.codegen.gpu.items import (
    VECTOR_BYTES,
    is_aligned,
    locate,
    starts_aligned,
    vector_width,
)
from minitensor.codegen.loops.axes import accesses
from minitensor.codegen.loops.builder import Builder
from minitensor.codegen.loops.point import Point
from minitensor.dtype import AddrSpace, DType, dtypes
from minitensor.helpers import ceildiv, round_up
from minitensor.uop.index import TRUE, ZERO
from minitensor.uop.node import Dim, UOp, as_index
from minitensor.uop.opcodes import Fence, Ops
from minitensor.uop.records import SharedLayout
from minitensor.uop.rewrite import toposort

_BANK_BYTES = 128  # shared memory serves this many at once
_SWIZZLE_BYTES = 1024  # the pattern repeats after so many
_COPY_BYTES = (16, 8, 4)
_MOST_STEPS = 16  # of a fill, that are written out


@dataclass(frozen=True)
class Tile:
    """A matrix whose rows are laid out so that neither they nor its columns share banks.

    16-bit floats lie as tensor cores want them: in panels of at most 64 columns, with the 16-byte
    pieces of each row permuted by the row's number. Any other dtype has a spare piece in each row.
    """

    dtype: DType
    rows: int
    columns: int
    memory: UOp = ZERO  # see `Arena.place`
    start: UOp = ZERO

    @property
    def _piece(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def _is_swizzled(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def _pitch(self) -> int:
        if self._is_swizzled:
            return math.gcd(self.columns, _BANK_BYTES // 2)
        return self.columns + self._piece

    @property
    def nbytes(self) -> int:
        if self._is_swizzled:
            return round_up(self.rows * self.columns * 2, _SWIZZLE_BYTES)
        return self.rows * self._pitch * self.dtype.itemsize

    def staged(self, stage: Dim) -> Tile:
        """One of the copies that follow each other in memory."""
        return replace(self, start=self.start + stage * (self.nbytes // self.dtype.itemsize))

    def at(self, row: Dim, column: Dim, permuted: bool = True) -> UOp:
        """Where an element lies. An instruction that undoes the swizzle itself wants it without."""
        row, column, pitch, piece = as_index(row), as_index(column), self._pitch, self._piece
        if not self._is_swizzled:
            return self.start + row * pitch + column
        within = column % pitch
        if permuted:
            turn = row // (_BANK_BYTES // 2 // pitch) % (pitch // piece)
            within = (within // piece ^ turn) * piece + column % piece
        return self.start + (column // pitch * self.rows + row) * pitch + within

    def layout(self, transposed: bool) -> SharedLayout:
        return SharedLayout(2 * self._pitch, 2 * self._pitch * self.rows, transposed)


class Arena:
    """Shared memory that is handed out from its start, and again after each `clear`."""

    def __init__(self, builder: Builder, nbytes: int) -> None:
        self._slot = builder.shared(dtypes.uint8, nbytes).arg.slot
        self._bytes, self._used = round_up(nbytes, _SWIZZLE_BYTES), 0

    def clear(self) -> None:
        self._used = 0

    def place(self, tile: Tile, copies: int = 1) -> Tile:
        """Swizzled tiles must come first, to keep their alignment."""
        size = tile.dtype.itemsize
        memory = UOp.placeholder((self._bytes // size,), tile.dtype, self._slot, AddrSpace.SHARED)
        start, self._used = self._used // size, self._used + copies * tile.nbytes
        return replace(tile, memory=memory, start=as_index(start))


class Stretch(NamedTuple):
    """What one side of a tile covers: some counters' flattened loops, from a position on."""

    counters: Sequence[UOp]
    first: Dim = 0


class Fill(NamedTuple):
    """A tile that is to get the values of an expression. Past the counters' ends it gets zeros."""

    tile: Tile
    value: UOp
    down: Stretch
    across: Stretch


def copy_width(value: UOp, across: Sequence[UOp]) -> int:
    """The elements of a row that an item can have copied at once; 0 if it has to load them."""
    if value.op is not Ops.LOAD or len(value.src) > 2 or not across:
        return 0
    # A copy can stop short, so a row's last piece need not be whole.
    fits = starts_aligned if len(across) == 1 else is_aligned
    widths = (size // value.dtype.itemsize for size in _COPY_BYTES if size >= value.dtype.itemsize)
    return next((n for n in widths if n == 1 or fits(value, across[-1], n)), 0)


def load_width(value: UOp, across: Sequence[UOp]) -> int:
    width = vector_width(accesses(value), across[-1]) if across else 1
    return min(width, VECTOR_BYTES // value.dtype.itemsize)


class Pipeline:
    """A loop over tiles, of which the next few are on their way while one is used.

    Where the target copies in the background, plain operands go straight to shared memory. Others
    are loaded into registers before the work of a step, and stored after it.
    """

    def __init__(self, point: Point, item: UOp, stages: int, copies: bool, publishes: bool) -> None:
        """`publishes` says that tensor cores read the tiles by themselves."""
        self._point, self._builder, self._item = point, point.builder, item
        self._stages, self._copies, self._publishes = stages, copies, publishes

    def start(
        self,
        steps: UOp,
        fills: Callable[[UOp], list[Fill]],
        once: Sequence[Fill] = (),
        lag: int = 0,
    ) -> None:
        """`lag` is for how many steps after its own a tile is still being read."""
        self._steps, self._fills, self._ahead = steps, fills, self._stages - 1 - lag
        self._deposit([x for fill in once for x in self._fetch(fill, self._point)])
        for step in self._builder.loop(self._ahead):
            self._deposit(self._fetch_step(step))

    def step(self, number: UOp) -> Iterator[UOp]:
        """Gives, once, the stage that holds this step's tiles."""
        self._meet(self._ahead - 1)
        pending = self._fetch_step(number + self._ahead)
        yield number % self._stages
        self._deposit(pending)

    def drain(self) -> None:
        """After this the tiles' memory is free."""
        self._meet(0)

    def _meet(self, unfinished: int) -> None:
        if self._copies:
            self._builder.fence(self._item, Fence.AWAIT_COPIES, unfinished)
        if self._publishes:
            self._builder.fence(self._item, Fence.PUBLISH)
        self._builder.barrier(self._item)

    def _fetch_step(self, step: UOp) -> list[_Pending]:
        point, stage = self._point.gated(step < self._steps), step % self._stages
        fills = (fill._replace(tile=fill.tile.staged(stage)) for fill in self._fills(step))
        pending = [x for fill in fills for x in self._fetch(fill, point)]
        if self._copies:
            self._builder.fence(self._item, Fence.COMMIT_COPIES)
        return pending

    def _fetch(self, fill: Fill, point: Point) -> list[_Pending]:
        tile, size = fill.tile, self._item.vmax + 1
        copied = copy_width(fill.value, fill.across.counters) if self._copies else 0
        width = copied or load_width(fill.value, fill.across.counters)
        move = functools.partial(self._move, fill, point, width, bool(copied))
        steps = ceildiv(tile.rows * tile.columns // width, size)
        if steps <= _MOST_STEPS:
            return [x for n in range(steps) for x in move(n)]
        for outer in self._builder.loop(ceildiv(steps, batch := _MOST_STEPS // 2)):
            numbers = (outer * batch + n for n in range(batch))
            self._deposit([x for n in numbers for x in move(n)])
        return []

    def _move(
        self, fill: Fill, point: Point, width: int, copies: bool, step: Dim
    ) -> Iterator[_Pending]:
        tile, value, down, across = fill
        flat, vectors = step * (self._item.vmax + 1) + self._item, tile.columns // width
        row, column, is_inside = flat // vectors, flat % vectors, flat < tile.rows * vectors
        # A row's last piece exists if its first element does, since a copy can stop short.
        is_short = copies and across.counters[-1].src[0] % width is not ZERO
        piece = across.first // width + column
        for values, exists in (
            locate(down.counters, down.first + row),
            locate(across.counters, *((piece * width, 1) if is_short else (piece, width))),
        ):
            point = point.knowing(values).gated(exists)
        at = tile.at(row, column * width)
        if copies:
            last, count = across.counters[-1], as_index(width)
            if is_short:
                count = (last.src[0] - point.known[last]).minimum(width).maximum(0)
            for _ in self._builder.when(is_inside):
                (first,) = point.values([value])
                self._builder.copy(tile.memory, at, first, point.gate.where(count, ZERO), width)
            return
        point = point.across(across.counters[-1], width) if width > 1 else point
        (found,) = point.gated(is_inside).values([value])
        if value.op is not Ops.LOAD and point.gate is not TRUE:
            found = point.gate.where(found, 0)
        reads = toposort([found], lambda node: node.op is Ops.LOAD)
        self._builder.finish(*(node for node in reads if node.op is Ops.LOAD))
        yield _Pending(tile.memory, at, found.expand(point.shape), is_inside)

    def _deposit(self, pending: Sequence[_Pending]) -> None:
        for memory, at, value, is_inside in pending:
            for _ in self._builder.when(is_inside):
                self._builder.store(memory, at, value)


class _Pending(NamedTuple):
    memory: UOp
    at: UOp
    value: UOp
    is_inside: UOp
