"""A rule for GPUs: rewrites a long scatter so that it writes no position twice.

Writes to one position must be made in order, which would leave a scatter to one work-item. So the
indices are sorted, stably, and a segmented scan combines the values of each run of equal indices.
Only the run's last element is written; the others get the index -1. For a sum:

    index  [2 0 2]  ->  [0 2 2]  ->  [0 -1  2]
    value  [a b c]  ->  [b a c]  ->  [b  a  a+c]

That needs no atomics, so results are reproducible. An index that is the same along other axes, as
an embedding's is, is sorted once.
"""

from __future__ import annotations

from minitensor.schedule.split import Splits, positions_along, unexpanded
from minitensor.uop import tensors
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import ScanArg

_LONGEST_IN_ORDER = 64  # writes that one work-item makes in less time than the sort takes
_ROWS_PER_UNIT = 1024  # with more, a work-item for each row keeps the GPU busy


def sort_scatter(ctx: Splits, node: UOp) -> UOp | None:
    if (gpu := ctx.gpu(node)) is None or tensors.is_distinct(node):
        return None
    (base, index, value), (axis, op, _) = node.src, node.arg
    shape, length = index.shape, upper(index.shape[axis])
    if length <= _LONGEST_IN_ORDER or capacity(shape) // length >= _ROWS_PER_UNIT * gpu.units:
        return None
    keys = unexpanded(index, axis).cast(tensors.position_dtype(base.shape[axis]))
    order = tensors.sort(keys, axis)
    keys = tensors.gather(keys, order, axis).contiguous()
    repeats = keys.eq(tensors.shifted(keys, axis, 1)) & (positions_along(keys, axis) > 0)
    value = tensors.gather(value, order.expand(shape), axis)
    if op is not None:
        value = UOp(Ops.SCAN, value.dtype, (value, repeats.expand(shape)), ScanArg(op, axis))
    targets = tensors.shifted(repeats, axis, -1).expand(shape).where(-1, keys.expand(shape))
    return tensors.scatter(base, targets, value, axis, op, distinct=True)
