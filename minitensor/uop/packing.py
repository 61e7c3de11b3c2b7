"""Quantized weights, which stay packed in memory: block formats, their layout, and UNPACK.

A `BlockFormat` packs a run of a row's values into a few fields, and has one expression that gives
a value back. In memory, the blocks of several rows are interleaved into a tile, a word at a time.
One vector load then has the same word of neighbouring rows, and the format's expression runs on
whole vectors, whatever it does with the bits:

    blocks:  row 0: [d][w0][w1]    row 1: [d][w0][w1]
    tile:    [w0 of rows 0, 1][w1 of rows 0, 1][d of rows 0, 1]

A tensor's memory holds such tiles if its dtype is a `Packing`. To the user and to autodiff it is a
float tensor. A graph that is compiled reads it as UNPACK(bytes), which is never stored.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minitensor.base.mesh import Shard, Sharding
from minitensor.dtype import DType, dtypes, integer_of
from minitensor.helpers import ceildiv
from minitensor.uop.node import Dim, UOp, as_index, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS

TILE_ROWS = 16  # of 32-bit words, they fill the widest vector
_MOST_PADDING = 1 / 16  # of a matrix's rows; one that would need more gets lower tiles


class Bits(NamedTuple):
    """An unsigned integer of `width` bits, `shift` bits up in a uint32."""

    word: UOp
    shift: int
    width: int

    @property
    def value(self) -> UOp:
        word = self.word >> self.shift if self.shift else self.word
        return word if self.shift + self.width == 32 else word & (1 << self.width) - 1


def as_float(integer: UOp) -> UOp:
    """A small integer of 32 bits. Processors convert signed ones fastest."""
    return integer.bitcast(dtypes.int32).cast(dtypes.float32)


class Affine(NamedTuple):
    """A value as `(code - zero) * scale + offset`, all but the code shared by a group of values."""

    code: tuple[Bits, ...]  # the pieces of at most 8 bits in all, the lowest first
    scale: UOp
    zero: UOp | int = 0
    offset: UOp | None = None

    @property
    def width(self) -> int:
        return sum(piece.width for piece in self.code)

    @property
    def value(self) -> UOp:
        code, filled = self.code[0].value, self.code[0].width
        for piece in self.code[1:]:
            code, filled = code | piece.value << filled, filled + piece.width
        is_centred = isinstance(self.zero, UOp) or self.zero != 0
        scaled = (as_float(code) - self.zero if is_centred else as_float(code)) * self.scale
        return scaled if self.offset is None else scaled + self.offset


@dataclass(frozen=True)
class BlockFormat:
    """One type of quantized weight. `decode` gives the value at a position in a block."""

    name: str
    size: int  # the values in a block
    group: int  # how many neighbours among them share a scale
    fields: tuple[tuple[str, int], ...]  # names and bytes, in the order of a file
    decode: Callable[[Block, UOp], Affine] = field(compare=False, repr=False)

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self.fields)


class Plane(NamedTuple):
    """Where a field lies. In a tile, the rows take turns after every `unit` bytes."""

    in_block: int
    in_tile: int
    nbytes: int
    unit: int


@dataclass(frozen=True)
class Tiles:
    """The layout of a format's blocks in memory, `rows` of them to a tile."""

    format: BlockFormat
    rows: int

    @staticmethod
    def of(format: BlockFormat, shape: tuple[int, ...]) -> Tiles:
        rows = shape[-2] if len(shape) > 1 else 1
        pads_little = -rows % TILE_ROWS <= rows * _MOST_PADDING
        return Tiles(format, TILE_ROWS if pads_little else math.gcd(rows, TILE_ROWS))

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.nbytes

    @functools.cached_property
    def planes(self) -> dict[str, Plane]:
        """By field. Those with the widest units come first, so that all are aligned."""
        planes, at = {}, 0
        for name, size in self.format.fields:
            planes[name], at = Plane(at, 0, size, math.gcd(4, size, self.nbytes)), at + size
        at = 0
        for name, plane in sorted(planes.items(), key=lambda item: -item[1].unit):
            planes[name], at = plane._replace(in_tile=at), at + plane.nbytes * self.rows
        return planes

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiles, (self.format, self.rows)

    def units(self, rank: int) -> tuple[int, ...]:
        """How far a tile reaches along each axis of a tensor."""
        return (*(1,) * rank, self.rows, self.format.size)[-rank:]

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a tensor's bytes: its tiles along each axis, then the bytes of one."""
        return (*map(ceildiv, shape, self.units(len(shape))), self.nbytes)

    def sharding_of_bytes(self, sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
        """The nearest sharding of a tensor's bytes: chunks are rounded up to whole tiles."""
        found, units = Sharding.replicated(sharding.mesh), self.units(len(shape))
        for axis, placement in enumerate(sharding.placements):
            unit = units[placement.dim] if isinstance(placement, Shard) else 1
            chunk = ceildiv(sharding.chunks[axis], unit)
            found = found.placed(axis, placement, self.grid(shape), chunk)
        return found

    def sharding_of_values(self, sharding: Sharding, rank: int) -> Sharding:
        units = (
            self.units(rank)[p.dim] if isinstance(p, Shard) else 1 for p in sharding.placements
        )
        chunks = tuple(chunk * unit for chunk, unit in zip(sharding.chunks, units, strict=True))
        return Sharding(sharding.mesh, sharding.placements, chunks)


@dataclass(frozen=True, eq=False, repr=False)
class Packing(DType):
    """The dtype of memory that holds tiles. It is a byte that knows which tensor they make."""

    tiles: Tiles
    shape: tuple[int, ...]
    dtype: DType  # the float that the user sees

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return packing, (self.tiles, self.shape, self.dtype)

    def aligned(self, sharding: Sharding) -> Sharding:
        """The nearest sharding of the tensor that cuts no tile."""
        of_bytes = self.tiles.sharding_of_bytes(sharding, self.shape)
        return self.tiles.sharding_of_values(of_bytes, len(self.shape))


@functools.cache
def packing(tiles: Tiles, shape: tuple[int, ...], dtype: DType) -> Packing:
    """The one instance, since dtypes are compared by identity."""
    return Packing(
        f"{tiles.format.name}{list(shape)} as {dtype.name}", 1, "uint", tiles, shape, dtype
    )


class Block:
    """Reads the fields of one row's block in a kernel. `first` is the LOAD of its tile's start."""

    def __init__(self, tiles: Tiles, first: UOp, row: UOp) -> None:
        self._tiles, self._first, self._row = tiles, first, row

    def _unit(self, name: str, byte: Dim) -> UOp:
        """The word or half word that holds a byte of a field."""
        (pointer, start, *gate), plane = self._first.src, self._tiles.planes[name]
        dtype = integer_of(plane.unit, signed=False)
        memory = UOp.placeholder((capacity(pointer.shape) // plane.unit,), dtype, pointer.arg.slot)
        at = (start + plane.in_tile) // plane.unit + byte // plane.unit * self._tiles.rows
        return UOp(Ops.LOAD, dtype, (memory, at + self._row, *gate), ()).cast(dtypes.uint32)

    def bits(self, name: str, byte: Dim, shift: Dim = 0, width: int = 8, flipped: int = 0) -> Bits:
        """The `width` bits that are `shift` bits up in a byte of a field, with some `flipped`."""
        word, lowest = (
            self._unit(name, byte),
            as_index(byte % self._tiles.planes[name].unit * 8 + shift),
        )
        word, fixed = word ^ flipped * 0x01010101 if flipped else word, lowest.vmin
        if lowest.vmax > fixed:  # neighbours that differ by a constant share this shift
            word >>= (lowest - fixed).cast(dtypes.uint32) & 31  # the mask shows that it is in range
        return Bits(word, fixed, width)

    def number(self, name: str, dtype: DType = dtypes.float16) -> UOp:
        """A field that is one float, as float32."""
        first, *others = (
            self._unit(name, at) << 8 * at if at else self._unit(name, at)
            for at in range(0, dtype.itemsize, self._tiles.planes[name].unit)
        )
        bits: UOp = functools.reduce(operator.or_, others, first)
        return bits.cast(integer_of(dtype.itemsize, False)).bitcast(dtype).cast(dtypes.float32)


def decoded(element: UOp) -> Affine:
    """The parts of an UNPACK in a kernel, whose sources are its tile, its row and its column."""
    (first, row, column), tiles = element.src, element.arg.tiles
    parts: Affine = tiles.format.decode(
        Block(tiles, first, row % tiles.rows), column % tiles.format.size
    )
    return parts


def is_unpacked(node: UOp) -> bool:
    """Whether a tensor is a packed one, behind any views and conversions to other floats."""
    while node.op in VIEWS or (node.op is Ops.CAST and node.dtype.kind == "float"):
        node = node.src[0]
    return node.op is Ops.UNPACK
