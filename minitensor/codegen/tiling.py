"""Chooses a contraction's schedule: vector axis, register tile and cache blocks."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.codegen.axes import accesses, by_stride, count, counters_in, stride
from minitensor.codegen.point import lane_cost
from minitensor.helpers import ceildiv, round_up
from minitensor.target import Target
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Family, Kernel
from minitensor.uop.rewrite import toposort

PACKED_ROWS = 8  # the most rows in a tile: each needs an address register, or a packed slot
PACKED_TILES = 8  # tiles whose scalars are packed together, so that whole cache lines are used
_MOST_DEPTH = 1024
_FAR_BYTES = 512  # a stride from which on the scalars of one tile crowd each other out of cache


@dataclass(frozen=True)
class Tiling:
    vector_axis: int  # among the kernel's rows
    lanes: int
    rows: int  # of the register tile
    vectors: int
    depth: int  # the summed positions in one packed block
    block_panels: int
    run_tiles: int  # tiles that share one packing, when there are several blocks of depth
    transposes: bool
    packs_scalars: bool
    stores_vectors: bool


@dataclass(frozen=True)
class Roles:
    """What each counter and operand does, once the vector axis is chosen."""

    product: UOp
    vector_operand: UOp
    scalar_operand: UOp
    batch: list[UOp]  # in both operands
    down: list[UOp]  # not in the vector operand
    across: list[UOp]  # only in the vector operand; the last is the vector axis
    summed: list[UOp]

    @property
    def axis(self) -> UOp:
        return self.across[-1]

    @staticmethod
    def of(kernel: Kernel, vector_axis: int) -> Roles:
        product, axis = _product(kernel), kernel.rows[vector_axis]
        vector, scalar = product.src if axis in counters_in(product.src[0]) else product.src[::-1]
        in_vector, in_scalar = counters_in(vector), counters_in(scalar)
        rows = by_stride(kernel.rows, kernel.stores)
        down = [row for row in rows if row not in in_vector]
        across = [row for row in rows if row in in_vector - in_scalar and row is not axis]
        return Roles(
            product,
            vector,
            scalar,
            batch=[row for row in rows if row in in_vector & in_scalar],
            down=by_stride(down, accesses(scalar)),
            across=[*across, axis],
            summed=by_stride(kernel.columns, accesses(scalar, vector)),
        )


def _product(kernel: Kernel) -> UOp:
    return next(node for node in toposort(kernel.stores) if node.op is Ops.ACCUMULATE)


def choose_tiling(kernel: Kernel, target: Target) -> Tiling | None:
    """The cheapest tiling; None if the kernel is no contraction, or reuses neither operand."""
    if kernel.family is not Family.CONTRACTION or not kernel.columns:
        return None
    if not any(node.op is Ops.ACCUMULATE for node in toposort(kernel.stores)):
        return None
    a, b = (counters_in(operand) for operand in _product(kernel).src)
    options = [
        _tiling_along(kernel, position, target)
        for position, row in enumerate(kernel.rows)
        if (row in a) != (row in b)
    ]
    return min(options, key=lambda option: option[0])[1] if options else None


def _steps_by_one(expression: UOp, counter: UOp) -> bool:
    return {stride(access, counter) for access in accesses(expression)} == {1}


def _tile_cycles(rows: int, vectors: int) -> float:
    """Cycles per summed position: two multiply-adds or two loads a cycle, four deep."""
    return max(rows * vectors / 2, (rows + vectors) / 2, 4) + (rows + vectors) / 8


def _tiling_along(kernel: Kernel, vector_axis: int, target: Target) -> tuple[float, Tiling]:
    """The best tiling for one vector axis, and roughly its cycles per batch entry."""
    roles = Roles.of(kernel, vector_axis)
    itemsize, lanes = roles.product.dtype.itemsize, target.lanes(roles.product.dtype)
    height, depth, inner = count(roles.down), count(roles.summed), roles.summed[-1]
    width = count(roles.across[:-1]) * ceildiv(count([roles.axis]), lanes)

    def cycles(tile: tuple[int, int]) -> float:
        return ceildiv(height, tile[0]) * ceildiv(width, tile[1]) * _tile_cycles(*tile)  # type: ignore[no-any-return]

    # Registers hold the sums, one line of the panel, and one broadcast scalar.
    tiles = [(rows, vectors) for rows in range(1, PACKED_ROWS + 1) for vectors in range(1, 5)]
    fitting = [(r, v) for r, v in tiles if r * v + v + 1 <= target.vector_registers]
    rows, vectors = min(fitting, key=cycles)

    transposes = _steps_by_one(roles.vector_operand, inner) and 2 * count([inner]) >= lanes
    transposes = transposes and not _steps_by_one(roles.vector_operand, roles.axis)
    far = any(
        abs(stride(load, inner) or 0) * itemsize >= _FAR_BYTES
        for load in accesses(roles.scalar_operand)
    )
    packs = far and len(roles.down) == 1 and _steps_by_one(roles.scalar_operand, roles.down[0])
    packs = packs and width > vectors

    block_depth = depth if depth <= _MOST_DEPTH else _MOST_DEPTH // 2
    panels = ceildiv(width, vectors)
    panel_bytes = vectors * lanes * itemsize
    most = max(1, min(target.l2_bytes // 2 // (block_depth * panel_bytes), 4096 // panel_bytes))
    if count(roles.batch) == 1 and height < 512:
        # Threads that shared a block would each pack all of it, for few rows.
        most = min(most, ceildiv(panels, 2))
    block_panels = min(range(ceildiv(most, 2), most + 1), key=lambda n: (round_up(panels, n), -n))
    run_tiles = max(1, target.l2_bytes // 2 // (rows * block_panels * panel_bytes))

    def moves(memory: list[UOp]) -> int:
        return sum(lane_cost(stride(access, roles.axis), lanes) for access in memory)

    operands = accesses(roles.product)
    epilogue = [access for access in accesses(*kernel.stores) if access not in operands]
    packing = 4 if transposes else 1 + moves(accesses(roles.vector_operand))
    estimate = depth * (cycles((rows, vectors)) + width * packing) + height * width * moves(
        epilogue
    )
    stores_vectors = all(stride(access, roles.axis) in (0, 1) for access in epilogue)
    return estimate * count(roles.batch), Tiling(
        vector_axis,
        lanes,
        rows,
        vectors,
        block_depth,
        block_panels,
        min(run_tiles, ceildiv(height, rows)),
        transposes,
        packs,
        stores_vectors,
    )
