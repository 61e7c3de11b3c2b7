"""A team is the work-items that multiply two tiles together: a warp, or four of them.

Whatever does the arithmetic, the sums lie in the items' registers as tensor cores leave them. Each
warp has blocks of 16 rows. Item `4 * g + t` has rows `g` and `g + 8` of a block, and in each 8
columns the two from `2 * t` on. So one kernel serves tensor cores and plain multiply-adds alike.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import NamedTuple

from minitensor.base.target import DotInstruction
from minitensor.codegen.gpu.items import VECTOR_BYTES
from minitensor.codegen.gpu.tiles import Arena, Tile
from minitensor.codegen.loops.builder import Builder, shuffle, stack, unstack
from minitensor.dtype import DType, dtypes
from minitensor.uop.index import ZERO
from minitensor.uop.node import Dim, UOp
from minitensor.uop.opcodes import Fence, Ops

WARP = 32
Sums = list[list[UOp]]  # for each block of rows, an item's elements


def multiply_adds(dtype: DType) -> DotInstruction:
    """What stands for a dot instruction where the target has none for a dtype."""
    return DotInstruction(16, 8, VECTOR_BYTES // dtype.itemsize, dtype, dtype, WARP)


def is_on_tensor_cores(dot: DotInstruction) -> bool:
    return dot.operand is not dot.accumulator


class Operand(NamedTuple):
    """One factor of a product. Its lines are the left one's rows, or the right one's columns."""

    tile: Tile
    transposed: bool = False  # whether the summed axis runs down the tile
    first: UOp = ZERO  # the team's first line

    def at(self, line: Dim, depth: Dim, permuted: bool = True) -> UOp:
        row, column = (depth, self.first + line) if self.transposed else (self.first + line, depth)
        return self.tile.at(row, column, permuted)

    @property
    def depth(self) -> int:
        return self.tile.rows if self.transposed else self.tile.columns


class Registers:
    """Values that a loop carries from one iteration to the next."""

    def __init__(self, builder: Builder, values: Sums) -> None:
        self._builder, self._length = builder, len(values[0])
        self._blocks = [builder.registers(block[0].dtype, (len(block),)) for block in values]
        self.set(values)

    def get(self) -> Sums:
        return [[self._builder.load(x, n) for n in range(self._length)] for x in self._blocks]

    def set(self, values: Sums) -> None:
        for memory, block in zip(self._blocks, values, strict=True):
            for number, value in enumerate(block):
                self._builder.store(memory, number, value)


class Team(abc.ABC):
    def __init__(self, builder: Builder, item: UOp, dot: DotInstruction, blocks: int) -> None:
        self.builder, self.item, self.dot, self.blocks = builder, item, dot, blocks
        self.number, self.height = item // dot.items, blocks * dot.m

    def row(self, block: int, element: int) -> UOp:
        """Of an item's element, among the team's rows."""
        warp = self.item % self.dot.items // WARP
        return block * self.dot.m + warp * 16 + self.item % WARP // 4 + element // 2 % 2 * 8

    def column(self, element: int) -> UOp:
        return element // 4 * 8 + self.item % 4 * 2 + element % 2

    def zeros(self, width: int) -> Sums:
        return [[UOp.const(0, self.dot.accumulator)] * (width // 2)] * self.blocks

    def each(self, sums: Sums, function: Callable[[UOp, int, int], UOp]) -> Sums:
        """`function` gets each value with its block and its number."""
        return [[function(x, b, n) for n, x in enumerate(block)] for b, block in enumerate(sums)]

    def spill(self, sums: Sums, tile: Tile, row: Dim, column: Dim) -> None:
        """Stores the sums in a tile, from that row and column on."""
        for number, block in enumerate(sums):
            for n in range(0, len(block), 2):
                at = tile.at(row + self.row(number, n), column + self.column(n))
                self.builder.store(tile.memory, at, stack(block[n : n + 2]))

    @abc.abstractmethod
    def multiply(self, sums: Sums, a: Operand | Sums, b: Operand) -> Sums:
        """`sums + a @ b`, which may be read only after `wait`. `a` may come from `as_factor`."""

    def wait(self, *products: Sums, unfinished: int = 0) -> list[Sums]:
        """With `unfinished`, so many of the latest go on, and can only be multiplied into again."""
        return list(products)

    def as_factor(self, sums: Sums, arena: Arena) -> Operand | Sums:
        """Sums as the left factor of another product: a vector for each step along its depth."""
        steps = range(0, len(sums[0]), self.dot.k // 2)
        return [[stack(x[n : n + steps.step]).cast(self.dot.operand) for n in steps] for x in sums]


class _MultiplyAdds(Team):
    """Each item reads the rows and columns of its own sums from shared memory."""

    def multiply(self, sums: Sums, a: Operand | Sums, b: Operand) -> Sums:
        held, k = Registers(self.builder, sums), self.dot.k
        for step in self.builder.loop(b.depth // k):
            rows = [self.row(block, n) for block in range(self.blocks) for n in (0, 2)]
            left = [line for row in rows for line in self._lines(a, row, 1, step * k)]  # type: ignore[arg-type]
            columns = map(self.column, range(0, len(sums[0]), 4))
            right = [line for column in columns for line in self._lines(b, column, 2, step * k)]
            totals = held.get()
            for deep in range(k):
                for block, values in enumerate(totals):
                    for n, total in enumerate(values):
                        x, y = left[2 * block + n // 2 % 2], right[n // 4 * 2 + n % 2]
                        values[n] = x[deep].fma(y[deep], total)
                    self.builder.finish(*values)
            held.set(totals)
        return held.get()

    def _lines(self, operand: Operand, first: UOp, lines: int, depth: UOp) -> list[list[UOp]]:
        """A few neighbouring lines, each for one step along the depth."""

        def vector(line: Dim, deep: Dim, width: int) -> list[UOp]:
            shape = (width,) * (width > 1)
            value = self.builder.load(operand.tile.memory, operand.at(line, deep), shape)
            return unstack(value) if shape else [value]

        if not operand.transposed:
            return [vector(first + n, depth, self.dot.k) for n in range(lines)]
        steps = [vector(first, depth + n, lines) for n in range(self.dot.k)]
        return [list(line) for line in zip(*steps, strict=True)]

    def as_factor(self, sums: Sums, arena: Arena) -> Operand:
        teams = (self.item.vmax + 1) // self.dot.items
        tile = arena.place(Tile(self.dot.operand, teams * self.height, 2 * len(sums[0])))
        self.spill(sums, tile, self.number * self.height, 0)
        self.builder.barrier(self.item)
        return Operand(tile, first=self.number * self.height)


class _Warp(Team):
    """The warp loads fragments of both factors into registers, and multiplies those."""

    def multiply(self, sums: Sums, a: Operand | Sums, b: Operand) -> Sums:
        parts = [[stack(block[n : n + 4]) for n in range(0, len(block), 4)] for block in sums]
        low, high = self.item // 8 % 2 * 8, self.item // 16 % 2 * 8
        for step, depth in enumerate(range(0, b.depth, self.dot.k)):
            if isinstance(a, Operand):
                left = [self._load(a, 16 * n + low, depth + high) for n in range(self.blocks)]
            else:
                left = [block[step] for block in a]
            for pair in range(0, len(parts[0]), 2):
                both = self._load(b, 8 * pair + high, depth + low)
                for half in (0, 1):
                    right = shuffle(both, both, range(4 * half, 4 * half + 4))
                    for block, factor in zip(parts, left, strict=True):
                        block[pair + half] = self.builder.ordered(
                            Ops.MMA,
                            self.dot.accumulator,
                            factor,
                            right,
                            block[pair + half],
                            arg=self.dot,
                        )
        return [[value for part in block for value in unstack(part)] for block in parts]

    def _load(self, operand: Operand, line: UOp, depth: UOp) -> UOp:
        """Each item names one row of one of four matrices."""
        own = self.item % 8
        at = operand.at(line, depth + own) if operand.transposed else operand.at(line + own, depth)
        memory = operand.tile.memory
        return self.builder.ordered(
            Ops.LOAD_MATRICES, memory.dtype, memory, at, arg=operand.transposed
        )


class _Warpgroup(Team):
    """Four warps start products that read shared memory in the background."""

    def multiply(self, sums: Sums, a: Operand | Sums, b: Operand) -> Sums:
        builder, dot = self.builder, self.dot
        totals = [self._pinned(stack(block)) for block in sums]
        a = a if isinstance(a, Operand) else [list(map(self._pinned, block)) for block in a]
        builder.fence(self.item, Fence.BEGIN_PRODUCTS)
        for step, depth in enumerate(range(0, b.depth, dot.k)):
            right = self._matrix(b, 0, depth)
            for n, total in enumerate(totals):
                left = self._matrix(a, n * dot.m, depth) if isinstance(a, Operand) else a[n][step]
                totals[n] = builder.ordered(Ops.MMA, total.dtype, left, right, total, arg=dot)
        builder.fence(self.item, Fence.COMMIT_PRODUCTS)
        return list(map(unstack, totals))

    def wait(self, *products: Sums, unfinished: int = 0) -> list[Sums]:
        self.builder.fence(self.item, Fence.AWAIT_PRODUCTS, unfinished)
        return [[unstack(self._pinned(stack(block))) for block in sums] for sums in products]

    def _pinned(self, vector: UOp) -> UOp:
        return self.builder.ordered(Ops.PINNED, vector.dtype, vector)

    def _matrix(self, operand: Operand, line: int, depth: int) -> UOp:
        sources = operand.tile.memory, operand.at(line, depth, permuted=False)
        return UOp(Ops.MATRIX, dtypes.uint64, sources, operand.tile.layout(operand.transposed))


def team_for(builder: Builder, item: UOp, dot: DotInstruction, blocks: int) -> Team:
    if not is_on_tensor_cores(dot):
        return _MultiplyAdds(builder, item, dot, blocks)
    return (_Warpgroup if dot.reads_shared else _Warp)(builder, item, dot, blocks)
