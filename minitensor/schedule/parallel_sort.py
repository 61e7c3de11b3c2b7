"""A rule for GPUs: sorts a row that is too long for one work-group as runs, which it then merges.

One kernel sorts each run. Each further kernel merges several runs into one, until one is left:

    [5 2 4 1 3]  ->  [5 2 4] [1 3 max]  ->  [2 4 5] [1 3 max]  ->  [1 2 3 4 5 max]

The row is padded with the greatest key. Every step is stable, so the padding stays at the end,
where it is cut off. The keys' first positions go along with them, and are the result.
"""

from __future__ import annotations

import itertools
import math

from minitensor.helpers import ceildiv
from minitensor.schedule.split import Splits, positions_along
from minitensor.uop import tensors
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops

_PER_ITEM = 8  # keys that a work-item of the first kernel holds
# A merge searches every other run for each key. That is cheaper than another merge only while the
# GPU has idle processors.
_SEARCHES_PER_UNIT = 1 << 14
_FEWEST_WAYS, _MOST_WAYS = 4, 32


def _ways(runs: int, most: int) -> list[int]:
    """How many runs each merge joins: as few merges as can be, and then as little padding."""
    merges = next(n for n in itertools.count(1) if most**n >= runs)
    ways = [most] * merges
    for at in itertools.cycle(range(merges)):
        if math.prod(ways) // ways[at] * (ways[at] - 1) < runs:
            break
        ways[at] -= 1
    return ways


def split_sort(ctx: Splits, node: UOp) -> UOp | None:
    gpu, axis = ctx.gpu(node), node.arg
    length = upper(node.shape[axis])
    if gpu is None or len(node.src) > 1 or length <= _PER_ITEM * gpu.group_size:
        return None
    affordable = _SEARCHES_PER_UNIT * gpu.units // capacity(node.shape)
    runs = ceildiv(length, _PER_ITEM * gpu.group_size)
    ways = _ways(runs, min(_MOST_WAYS, max(_FEWEST_WAYS, affordable)))
    run = ceildiv(length, math.prod(ways))

    order = [*(other for other in range(len(node.shape)) if other != axis), axis]
    keys, last = tensors.permute(node.src[0], order), len(order) - 1
    rows, size, room = keys.shape[:last], node.shape[axis], run * math.prod(ways)
    keys = tensors.pad(keys, (0,) * len(order), (*rows, room))
    positions = positions_along(keys, last)
    limit = size.cast(positions.dtype) if isinstance(size, UOp) else size
    keys = (positions < limit).where(keys, keys.dtype.max) if size != room else keys

    def in_runs(x: UOp, run: int) -> UOp:
        return x.reshape((*rows, room // run, run))

    within = tensors.sort(in_runs(keys, run), last + 1).cast(positions.dtype)
    origins = within + positions_along(within, last).cast(positions.dtype) * run
    for way in ways:
        origins = origins.reshape(keys.shape)
        ordered = tensors.gather(keys, origins, last).contiguous()
        sources = in_runs(ordered, run * way), in_runs(origins, run * way), UOp.const(run)
        origins, run = UOp(Ops.SORT, origins.dtype, sources, last + 1), run * way
    found = tensors.narrow(origins.reshape(keys.shape), last, 0, size).cast(node.dtype)
    return tensors.permute(found, tensors.inverse(order))
