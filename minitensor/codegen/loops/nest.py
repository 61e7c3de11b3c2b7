"""Loop blocking: cuts a nest into blocks, for threads, for a cache or for an accurate sum."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from minitensor.codegen.loops.axes import count, extent
from minitensor.codegen.loops.point import Point, lanes_below
from minitensor.helpers import ceildiv, round_up
from minitensor.uop.index import ZERO, both, unflatten
from minitensor.uop.node import Dim, UOp, as_dim, as_index, volume

_UNROLLED = 4  # inner loops are written out while they make at most this many iterations in all


class Nest:
    """Loops from outermost to innermost, in blocks of at most about `limit` iterations.

    A block has all of some inner loops, a chunk of the next, and one value of each outer one.
    A chunk of `vector_axis` is a multiple of `lanes`.
    """

    def __init__(
        self, counters: Sequence[UOp], limit: int, vector_axis: UOp | None = None, lanes: int = 1
    ) -> None:
        self._axis, self._lanes = vector_axis, lanes
        self.chunks: dict[UOp, int] = {}  # how much of each loop a block has
        self.size = 1
        whole = True
        for counter in reversed(counters):
            size, unit = count([counter]), lanes if counter is vector_axis else 1
            fits = max(unit, limit // self.size // unit * unit) if whole else unit
            chunk = min(size, round_up(ceildiv(size, ceildiv(size, fits)), unit))
            whole = whole and chunk == size
            self.chunks = {counter: chunk, **self.chunks}
            self.size *= chunk
        self._grid = [pieces(extent(counter), chunk) for counter, chunk in self.chunks.items()]
        self.blocks: Dim = volume(self._grid)

    def span(self, block: UOp, counter: UOp) -> tuple[UOp, UOp]:
        """A counter's first value in a block, and how many it has there."""
        chunk, depth = self.chunks[counter], list(self.chunks).index(counter)
        start = unflatten(block, self._grid)[depth] * chunk if self._grid[depth] != 1 else ZERO
        # Where chunks divide the loop evenly, the length is plainly the chunk.
        even = counter.src[0].vmin > 0 and counter.src[0] % chunk is ZERO
        return start, as_index(chunk) if even else (counter.src[0] - start).minimum(chunk)

    def visit(
        self,
        point: Point,
        block: UOp,
        order: Sequence[UOp] | None = None,
        vectors: bool = True,
        unroll: bool = False,
    ) -> Iterator[tuple[Point, UOp]]:
        """Each point of one block, and its position in the block. `order` rearranges the loops."""

        def descend(point: Point, left: list[UOp], position: UOp) -> Iterator[tuple[Point, UOp]]:
            if not left:
                yield point, position
                return
            counter, (start, length) = left[0], self.span(block, left[0])
            if vectors and counter is self._axis:
                steps = sweep(point, counter, length, self._lanes)
            else:
                inside = math.prod(self.chunks[inner] for inner in left)
                loop = point.builder.loop(length, unroll and inside <= _UNROLLED)
                steps = ((point, at) for at in loop)
            for inner, at in steps:
                here = inner.knowing({counter: start + at})
                yield from descend(here, left[1:], position * self.chunks[counter] + at)

        return descend(point, list(self.chunks if order is None else order), ZERO)


def pieces(size: Dim, chunk: int) -> Dim:
    """How many chunks cover a size. There is at least one, so that it can be a divisor."""
    return as_dim(as_index(ceildiv(size, chunk)).maximum(1))


def sweep(point: Point, axis: UOp, length: Dim, lanes: int) -> Iterator[tuple[Point, UOp]]:
    """Covers `length` values of a counter with whole vectors, then with one that is masked."""
    total = as_index(length).maximum(0)
    for step in point.builder.loop(total // lanes):
        yield point.across(axis, lanes), step * lanes
    for _ in point.builder.when(total % lanes > 0):
        yield point.across(axis, lanes, lanes_below(total % lanes, lanes)), total // lanes * lanes


def vector_at(point: Point, axis: UOp, lanes: int, aligned: bool = True) -> Iterator[Point]:
    """The vector from the counter's value on, masked only when it passes the counter's end.

    `aligned` promises that this value is a multiple of `lanes`.
    """
    left = axis.src[0] - point.known[axis]
    is_known = aligned and isinstance(extent(axis), int)
    tail = as_index(count([axis]) % lanes) if is_known else left
    if is_known and tail is ZERO:
        yield point.across(axis, lanes)
        return
    for _ in point.builder.when(left >= lanes):
        yield point.across(axis, lanes)
    for _ in point.builder.when(both(left < lanes, left > 0)):
        yield point.across(axis, lanes, lanes_below(tail, lanes))


def positions(counters: Sequence[UOp]) -> UOp:
    """How far a count through the flattened loops has to go."""
    return counters[0].src[0] * count(counters[1:]) if counters else as_index(1)
