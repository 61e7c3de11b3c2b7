"""A rule for GPUs: cuts a few long scans into many short ones, which can run side by side.

One work-group scans a row, so a `cumsum` of one long row would leave most of the GPU idle. Each
chunk of the row is therefore scanned by itself. A scan of the chunks' last elements then gives the
carry that each later chunk is combined with:

    [1 2 3 4 5 6]  ->  [1 3] [3 7] [5 11]  ->  carries 3, 10  ->  [1 3] [6 10] [15 21]
"""

from __future__ import annotations

from minitensor.helpers import ceildiv, power_of_two
from minitensor.schedule.split import Splits, positions_along, unexpanded
from minitensor.uop import tensors
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import ScanArg

_PER_ITEM = 8  # elements of one tile of a work-group
_SIDE_BY_SIDE = 32  # rows in a work-group, where their elements interleave in memory
_FEWEST_TILES = 8  # in a row: fewer take less time than two more kernels
_GROUPS_PER_UNIT = 16


def split_scan(ctx: Splits, node: UOp) -> UOp | None:
    if (gpu := ctx.gpu(node)) is None:
        return None
    (op, axis), shape = node.arg, node.shape
    length = upper(shape[axis])
    together = min(_SIDE_BY_SIDE, gpu.group_size, power_of_two(capacity(shape[axis + 1 :])))
    tile = _PER_ITEM * gpu.group_size // together
    groups = ceildiv(capacity(shape) // length, together)
    if length <= _FEWEST_TILES * tile or groups >= 2 * gpu.units:
        return None
    chunk = tile * ceildiv(length, tile * ceildiv(_GROUPS_PER_UNIT * gpu.units, groups))
    chunks, inside = ceildiv(length, chunk), axis + 1

    def cut(x: UOp) -> UOp:
        before, after = x.shape[:axis], x.shape[inside:]
        padded = tensors.pad(x, (0,) * len(shape), (*before, chunks * chunk, *after))
        return padded.reshape((*before, chunks, chunk, *after))

    def last(x: UOp) -> UOp:
        return tensors.narrow(x, inside, chunk - 1, 1)

    values = cut(node.src[0])
    factors = [cut(unexpanded(factor, axis)) for factor in node.src[1:]]
    local = _scan(op, inside, values, *factors)
    # A carry is scaled by all the factors since its chunk began, or cut off by any of them.
    products = [tensors.scan(factor, Ops.MUL, inside) for factor in factors]
    totals = _scan(op, axis, last(local), *map(last, products))
    carry = tensors.shifted(totals, axis, 1).expand(local.shape)
    carried = tensors.scan_step(op, carry, local, *(x.expand(local.shape) for x in products))
    whole = (positions_along(local, axis) > 0).where(carried, local)
    return tensors.narrow(
        whole.reshape(tensors.replaced(shape, axis, chunks * chunk)), axis, 0, shape[axis]
    )


def _scan(op: Ops, axis: int, x: UOp, *factors: UOp) -> UOp:
    return UOp(Ops.SCAN, x.dtype, (x, *(f.expand(x.shape) for f in factors)), ScanArg(op, axis))
