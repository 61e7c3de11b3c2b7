"""Reads a product's quantized operand as vectors, each lane from another row of its tiles.

The position in a block is then the same in all lanes. A run of positions that share a scale is
written out, so that the format's expression becomes a few shifts and masks by constants.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from minitensor.codegen.loops.axes import count, counters_in, extent
from minitensor.codegen.loops.contraction_axes import ContractionAxes
from minitensor.codegen.loops.point import LINE_BYTES, Point
from minitensor.helpers import ceildiv
from minitensor.uop.index import ZERO, terms_of
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import Affine, Bits, as_float, decoded
from minitensor.uop.rewrite import substitute

_LONGEST_RUN = 32
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Blocks:
    """An UNPACK whose row and column each follow a counter, from the start of a vector and run."""

    element: UOp
    row: UOp
    column: UOp
    lanes: int
    run: int

    @staticmethod
    def of(element: UOp, lanes: int) -> Blocks | None:
        if element.op is not Ops.UNPACK or len(element.src[0].src) > 2:  # a gate means padding
            return None
        row, column = map(_innermost, element.src[1:])
        tiles = element.arg.tiles
        if row is None or column is None or not isinstance(length := extent(column), int):
            return None
        starts = element.src[1] - row, element.src[2] - column
        run = math.gcd(_LONGEST_RUN, tiles.format.group, length)
        is_aligned = starts[0] % lanes is ZERO and starts[1] % run is ZERO
        is_plain = row is not column and counters_in(*starts).isdisjoint((row, column))
        fits = is_plain and is_aligned and tiles.rows % lanes == 0 and run % 4 == 0
        return Blocks(element, row, column, lanes, run) if fits else None

    @staticmethod
    def in_product(kernel: Kernel, axis: int, lanes: int) -> tuple[ContractionAxes, Blocks]:
        """For a kernel and a vector axis that a config has been chosen for."""
        roles = next(x for x in ContractionAxes.options(kernel) if x.axis is kernel.rows[axis])
        return roles, cast(Blocks, Blocks.of(roles.vector_operand, lanes))

    @functools.cached_property
    def _counters(self) -> tuple[UOp, UOp, UOp]:
        """Of vectors, of their lanes, and of runs. Their ids are clear of any kernel's."""
        extents = (
            ceildiv(count([self.row]), self.lanes),
            self.lanes,
            count([self.column]) // self.run,
        )
        vector, lane, run = (UOp.range(size, -2 - at) for at, size in enumerate(extents))
        return vector, lane, run

    @functools.cached_property
    def parts(self) -> list[Affine]:
        """For each position of a run, as expressions for the point that `at` gives."""
        vector, lane, run = self._counters
        places = (
            {self.row: vector * self.lanes + lane, self.column: run * self.run + position}
            for position in range(self.run)
        )
        return [decoded(substitute([self.element], place)[0]) for place in places]

    def at(self, point: Point, vector: UOp, run: UOp) -> Point:
        """The rows of a vector, at the columns of a run. Tiles are padded, so it needs no mask."""
        counters = self._counters
        known = dict(zip(counters, (vector, ZERO, run), strict=True))
        return point.knowing(known).across(counters[1], self.lanes)

    def square(self, point: Point, rows: UOp, columns: UOp) -> list[UOp]:
        """The values of a vector of rows, for each column of a vector of columns."""
        vector, lane, _ = self._counters
        across = UOp.range(count([self.column]) // self.lanes, -5)
        places = (
            {self.row: vector * self.lanes + lane, self.column: across * self.lanes + position}
            for position in range(self.lanes)
        )
        values = [decoded(substitute([self.element], place)[0]).value for place in places]
        return self.at(point, rows, ZERO).knowing({across: columns}).values(values)

    def prefetch(self, point: Point, run: UOp, ahead: int = 0) -> None:
        """A run's share of the tile at a point from `at`, or the bytes so far after that."""
        (vector, _, counter), tiles = self._counters, self.element.arg.tiles
        place = {self.row: vector * self.lanes, self.column: counter * self.run}
        pointer, first = substitute(self.element.src[:1], place)[0].src
        runs = tiles.format.size // self.run
        (start,), nbytes = point.values([first]), ceildiv(tiles.nbytes, runs)
        for at in range(ahead, ahead + nbytes, LINE_BYTES):
            point.builder.prefetch(pointer, start + run % runs * nbytes + at, False)

    @functools.cached_property
    def scale_and_shift(self) -> list[UOp]:
        """Each value of a run is its code times the first, plus the second if there is one."""
        _, scale, zero, offset = self.parts[0]
        terms = [] if isinstance(zero, int) and not zero else [scale * -zero]
        terms += [] if offset is None else [offset]
        return [scale, functools.reduce(operator.add, terms)] if terms else [scale]

    @functools.cached_property
    def _codes(self) -> list[Bits]:
        """Each position's code, in one piece. Those that have several are joined four at a time."""
        if len(self.parts[0].code) == 1:
            return [part.code[0] for part in self.parts]
        width = self.parts[0].width
        return [Bits(word, 8 * n, width) for word in self.quads() for n in range(4)]

    @functools.cached_property
    def multiples(self) -> list[tuple[UOp, float]]:
        """Each code as a float, masked but not shifted down; and the factor that undoes that."""
        return list(map(_in_place, self._codes))

    @functools.cached_property
    def by_word(self) -> list[int]:
        """The positions of a run, with those of one word together so that it can be dropped."""
        words = [code.word for code in self._codes]
        return sorted(range(self.run), key=lambda at: words.index(words[at]))

    def quads(self) -> list[UOp]:
        """Words with the codes of four positions, one in each byte."""
        fours = (self.parts[at : at + 4] for at in range(0, self.run, 4))
        return [_quad([part.code for part in four]) for four in fours]


def _innermost(index: UOp) -> UOp | None:
    terms = terms_of(index)[0].items()
    return next((term for term, step in terms if step == 1 and term.op is Ops.RANGE), None)


def _in_place(code: Bits) -> tuple[UOp, float]:
    word, shift, width = code
    if shift + width == 32:
        return as_float(code.value), 1.0
    if shift >= 16:  # fewer masks to keep in registers, and factors that stay far from underflow
        word, shift = word >> 16, shift - 16
    return as_float(word & (1 << width) - 1 << shift), 2.0**-shift


def _quad(codes: Sequence[Sequence[Bits]]) -> UOp:
    words, filled = [], 0
    for pieces in zip(*codes, strict=True):
        word, shift, width = pieces[0]
        steps = [piece.shift - shift if piece.word is word else None for piece in pieces]
        if steps == [0, 8, 16, 24]:
            moved = word >> shift - filled if shift > filled else word
            moved = moved << filled - shift if shift < filled else moved
            words.append(moved if width == 8 else moved & ((1 << width) - 1 << filled) * _EACH_BYTE)
        elif steps == [0, 1, 2, 3]:  # the product has a copy of the four bits at every seventh
            words.append(Bits(word, shift, 4).value * (0x204081 << filled) & _EACH_BYTE << filled)
        else:
            words += (piece.value << 8 * n + filled for n, piece in enumerate(pieces))
        filled += width
    joined: UOp = functools.reduce(operator.or_, words)
    return joined
