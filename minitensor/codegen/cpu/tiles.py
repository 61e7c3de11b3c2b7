"""Register tiles for products, and squares of vectors that are transposed in registers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from minitensor.base.target import Target
from minitensor.codegen.loops.builder import Builder, shuffle
from minitensor.dtype import DType, dtypes
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_MOST_ROWS = 8  # each needs a register for its address


def tile_shapes(target: Target) -> list[tuple[int, int]]:
    """Rows and vectors. Registers hold the sums, one line of vectors and one broadcast scalar."""
    shapes = ((rows, vectors) for rows in range(1, _MOST_ROWS + 1) for vectors in range(1, 5))
    return [(r, v) for r, v in shapes if r * v + v + 1 <= target.vector_registers]


def tile_cycles(rows: int, vectors: int) -> float:
    """Cycles per summed position: two multiply-adds or two loads a cycle, four deep."""
    return max(rows * vectors / 2, (rows + vectors) / 2, 4) + (rows + vectors) / 8


class Tile:
    """Sums of products that build up in registers, from zero."""

    def __init__(self, builder: Builder, dtype: DType, rows: int, vectors: int, lanes: int) -> None:
        self._builder, self._shape = builder, (lanes,)
        self._sums = [
            [builder.registers(dtype, self._shape) for _ in range(vectors)] for _ in range(rows)
        ]
        for line in self._sums:
            for register in line:
                builder.store(register, 0, UOp.const(0, dtype).expand(self._shape))

    def add(self, scalars: Iterable[UOp], vectors: Sequence[UOp]) -> None:
        """Adds each row's scalar times each vector."""
        for line, scalar in zip(self._sums, scalars, strict=True):
            for register, vector in zip(line, vectors, strict=True):
                total = self._builder.load(register, 0, self._shape)
                if vector.dtype is total.dtype:
                    total = vector.fma(scalar, total)
                else:  # see packed_dot.py
                    total = UOp(Ops.DOT2, total.dtype, (vector, scalar.expand(self._shape), total))
                self._builder.store(register, 0, total)

    def totals(self) -> Iterator[tuple[int, int, UOp]]:
        """Each sum, after its row and the number of its vector."""
        for row, line in enumerate(self._sums):
            for number, register in enumerate(line):
                yield row, number, self._builder.load(register, 0, self._shape)


def transposed(square: list[UOp]) -> list[UOp]:
    """Interleaving the two halves, as many times as the side has bits, transposes a square."""
    side, half = len(square), len(square) // 2
    orders = [[start + n // 2 + n % 2 * side for n in range(side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        square = [
            shuffle(square[n], square[n + half], order) for n in range(half) for order in orders
        ]
    return square


class Square:
    """As many vectors as each has lanes, in scratch memory, so that loops can fill and read it."""

    def __init__(self, builder: Builder, dtype: DType, lanes: int) -> None:
        self._builder, self._dtype, self._lanes = builder, dtype, lanes
        stored = dtypes.uint8 if dtype is dtypes.bool else dtype  # masks shuffle badly
        self._memory = builder.scratch(stored, lanes * lanes)

    def put(self, line: UOp | int, vector: UOp) -> None:
        value = vector.cast(self._memory.dtype).expand((self._lanes,))
        self._builder.store(self._memory, line * self._lanes, value)

    def get(self, line: UOp | int) -> UOp:
        return self._line(line).cast(self._dtype)

    def _line(self, line: UOp | int) -> UOp:
        return self._builder.load(self._memory, line * self._lanes, (self._lanes,))

    def transpose(self) -> None:
        for line, vector in enumerate(transposed([self._line(n) for n in range(self._lanes)])):
            self.put(line, vector)
