"""Chooses a contraction's config: vector axis, register tile and cache blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.cpu.contraction import Blocking
from minitensor.codegen.cpu.tiles import tile_cycles, tile_shapes
from minitensor.codegen.loops.axes import accesses, by_stride, count, extent, stride
from minitensor.codegen.loops.contraction_axes import ContractionAxes, steps_by
from minitensor.codegen.loops.point import LINE_BYTES, lane_cost
from minitensor.helpers import ceildiv, round_up
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_MOST_DEPTH = 1024  # more terms in one register would lose accuracy
_SHORT_DEPTH = 512  # a cache's own prefetching takes about so long to find a row
_COLD_BYTES = 8 << 20  # of an operand that will not be in any cache
_PACKED_TILES = 8
_CONVERTED_ROWS = 16  # with more, 16-bit vectors are converted once, into a panel
_MOST_RUNS = 48  # of scalars in a block of depth. Each takes a line or two of the first-level cache
_FAR_BYTES, _FAR_DEPTH, _FAR_CYCLES = 512, 192, 10


@dataclass(frozen=True)
class Tiling(Blocking):
    """A contraction's sizes, with the other sizes that are worth timing beside them."""

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[Tiling]:
        roles, changed = self.roles(kernel), dataclasses.replace
        depth, panels = min(self.depth, count(roles.summed)), self.block_panels
        deepest = min(_MOST_DEPTH, 2 * count(roles.summed) - 1)
        for new_depth, new_panels in [
            *((depth // 2, panels * 2), (depth * 2, panels // 2), (depth // 4, panels * 4)),
            *((depth, panels // 2), (depth, panels * 2), (depth // 2, panels), (depth * 2, panels)),
        ]:
            fits = new_panels * self.vectors < 2 * _width(roles, self.lanes)
            if 16 <= new_depth <= deepest and new_panels and fits:
                yield changed(self, depth=new_depth, block_panels=new_panels)
        yield from (
            tiling_for(kernel, other, target)[1] for other in ContractionAxes.options(kernel)
        )
        for tile in _tiles_by_cost(roles, target)[:4]:
            yield changed(self, rows=tile[0], vectors=tile[1])


def choose_tiling(kernel: Kernel, target: Target) -> Tiling | None:
    """The cheapest tiling; None if the kernel is no contraction, or reuses neither operand."""
    options = [tiling_for(kernel, roles, target) for roles in ContractionAxes.options(kernel)]
    return min(options, key=lambda option: option[0])[1] if options else None


def _width(roles: ContractionAxes, lanes: int) -> int:
    """In vectors."""
    return int(count(roles.across[:-1]) * ceildiv(count([roles.axis]), lanes))


def _cycles(roles: ContractionAxes, target: Target, tile: tuple[int, int]) -> float:
    """For one summed position."""
    width = _width(roles, target.lanes(roles.product.dtype))
    return float(ceildiv(count(roles.down), tile[0]) * ceildiv(width, tile[1]) * tile_cycles(*tile))


def _tiles_by_cost(roles: ContractionAxes, target: Target) -> list[tuple[int, int]]:
    return sorted(tile_shapes(target), key=lambda tile: _cycles(roles, target, tile))


def _is_far(operand: UOp, roles: ContractionAxes) -> bool:
    """Whether each summed position lies in another stretch of memory, which no cache foresees."""
    steps = (abs(stride(load, roles.summed[-1]) or 0) for load in accesses(operand))
    return any(step * operand.dtype.itemsize >= _FAR_BYTES for step in steps)


def _short_run(roles: ContractionAxes) -> int | None:
    """How many scalars are summed in a row, if that is part of a cache line and the sum then jumps.

    So it is for the taps of a window, where each of the image's channels is a plane.
    """
    (*outer, last), operand = roles.summed, roles.scalar_operand
    line = LINE_BYTES // operand.dtype.itemsize
    if not outer or count([last]) >= line or not steps_by(operand, last):
        return None
    jumps = any(abs(stride(load, outer[-1]) or 0) >= line for load in accesses(operand))
    return count([last]) if jumps else None


def _access_cost(access: UOp, axis: UOp, lanes: int) -> int:
    """The cycles for one vector. Lanes that are far apart each miss the cache."""
    step = stride(access, axis)
    is_far = abs(step or 0) * access.src[0].dtype.itemsize >= _FAR_BYTES
    return lane_cost(step, lanes) * (_FAR_CYCLES if is_far else 1)


def _is_packed(roles: ContractionAxes, lanes: int) -> bool:
    """Whether the vector operand is stored as strips: a whole vector for each summed position."""
    load = roles.vector_operand
    load = load.src[0] if load.op is Ops.CAST else load
    if load.op is not Ops.LOAD or len(load.src) > 2 or extent(roles.axis) != lanes:
        return False
    counters = [roles.axis, *reversed(by_stride(roles.summed, [load]))]
    return all(steps_by(load, x, count(counters[:at])) for at, x in enumerate(counters))


def tiling_for(kernel: Kernel, roles: ContractionAxes, target: Target) -> tuple[float, Tiling]:
    """The best tiling for one vector axis, and roughly its cycles."""
    itemsize, lanes = roles.product.dtype.itemsize, target.lanes(roles.product.dtype)
    height, width, depth = count(roles.down), _width(roles, lanes), count(roles.summed)
    rows, vectors = _tiles_by_cost(roles, target)[0]

    is_packed, is_narrow = _is_packed(roles, lanes), roles.vector_operand.op is Ops.CAST
    direct = steps_by(roles.vector_operand, roles.axis)
    transposes = not direct and count(roles.summed_run()) >= max(2, lanes // 2)
    far_vectors = _is_far(roles.vector_operand, roles)
    runs_down = bool(roles.down) and steps_by(roles.scalar_operand, roles.down[-1])
    far_scalars = runs_down and _is_far(roles.scalar_operand, roles)
    converts = roles.scalar_operand.op is not Ops.LOAD
    packs = runs_down and len(roles.down) == 1 and (far_scalars or converts)

    # A tile's far scalars must stay cached for its next panel. With few rows, packing is most of
    # the work, and wide and shallow blocks read memory in the longest runs.
    block_depth = min(depth, _FAR_DEPTH if far_scalars else _MOST_DEPTH)
    if run := _short_run(roles):
        block_depth = min(block_depth, run * _MOST_RUNS)
    if direct and far_vectors and not is_packed:
        block_depth = min(block_depth, max(64, 4 * height))
    panels = ceildiv(width, vectors)
    panel_bytes = vectors * lanes * itemsize
    most = max(1, min(target.l2_bytes // 2 // (block_depth * panel_bytes), 4096 // panel_bytes))
    if is_packed and height * block_depth * itemsize <= target.l2_bytes:
        # The scalars then stay in cache too. Nothing prefetches a thread's first block.
        most = max(1, most // 2)
    if count(roles.batch) == 1 and height < 512:
        # Threads that shared a block would each pack all of it, for few rows.
        most = min(most, ceildiv(panels, 2))
    block_panels = min(range(ceildiv(most, 2), most + 1), key=lambda n: (round_up(panels, n), -n))
    run_tiles = max(1, 2 * target.l2_bytes // (rows * block_panels * panel_bytes))

    is_short = block_depth <= _SHORT_DEPTH and steps_by(roles.scalar_operand, roles.summed[-1])
    has_cold_rows = is_short and height * depth * itemsize >= _COLD_BYTES

    operands = accesses(roles.product)
    epilogue = [access for access in accesses(*kernel.stores) if access not in operands]
    packing = sum(lane_cost(stride(x, roles.axis), lanes) for x in accesses(roles.vector_operand))
    packing = 0 if is_packed else 4 if transposes else 1 + packing
    finishing = sum(_access_cost(access, roles.axis, lanes) for access in epilogue)
    estimate = depth * (_cycles(roles, target, (rows, vectors)) + width * packing)
    if packs:
        estimate += 3 * depth * ceildiv(height, lanes) * ceildiv(panels, block_panels)
    return (estimate + height * width * finishing) * count(roles.batch), Tiling(
        kernel.rows.index(roles.axis),
        lanes,
        rows,
        vectors,
        block_depth,
        block_panels,
        min(run_tiles, ceildiv(height, rows)),
        transposes,
        packed_tiles=_PACKED_TILES if packs else 0,
        prefetches_scalars=far_scalars and not packs,
        prefetches_vectors=direct and far_vectors and not is_packed,
        stores_vectors=all(stride(access, roles.axis) in (0, 1) for access in epilogue),
        prefetches_epilogue=bool(roles.down)
        and height * width * lanes * itemsize > target.l2_bytes,
        prefetches_rows=not converts and (run is not None or has_cold_rows),
        reads_strips=is_packed,
        packs_vectors=not is_packed or (is_narrow and height > _CONVERTED_ROWS),
    )
