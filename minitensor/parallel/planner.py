"""`auto_shard`: the public entry to `minitensor/planner/`."""

from __future__ import annotations

import math
import warnings
from typing import Any

from minitensor.base.mesh import DeviceLike, to_mesh
from minitensor.errors import ShardingError
from minitensor.nn.optim import Optimizer
from minitensor.parallel.memory import fully_shard
from minitensor.planner.machine import Machine
from minitensor.planner.planned_loss import LossFunction
from minitensor.planner.prediction import format_bytes
from minitensor.planner.search import Planner, ShardingPlan


def auto_shard(
    model: Any,
    loss_fn: LossFunction,
    *example_inputs: Any,
    mesh: DeviceLike,
    optimizer: Optimizer | None = None,
    memory_limit: float | None = None,
    machine: Machine | None = None,
    time_limit: float = 20.0,
    recompute: bool = False,
) -> ShardingPlan:
    """Plans where each tensor of a training step lies. Nothing is changed or computed.

    It finds the fastest step on `machine` within `memory_limit` bytes a device. `time_limit` is the
    seconds for each run of the solver, after which it takes the best plan so far or a simple one.
    With `recompute`, the backward pass may compute activations again in order to meet the limit.

    >>> layer = nn.Linear(8, 8)
    >>> batch = Tensor.randn(1 << 16, 8)
    >>> plan = auto_shard(layer, lambda x: layer(x).tanh().mean(), batch, mesh=("LLVM:0", "LLVM:1"))
    >>> plan.input_placements, plan.placements["weight"]
    (((Shard(dim=0),),), (Replicate(),))
    >>> plan.apply()(batch).backward().shape
    ()
    """
    if not callable(loss_fn) or not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise ShardingError(
            "auto_shard: needs a model, its loss function, and an optimizer or None"
        )
    if memory_limit is not None and not (
        isinstance(memory_limit, int | float) and memory_limit > 0
    ):
        raise ShardingError(
            f"auto_shard: memory_limit is bytes for each device, not {memory_limit!r}"
        )
    if not isinstance(recompute, bool):
        raise ShardingError(f"auto_shard: recompute is True or False, not {recompute!r:.60}")
    if not (isinstance(time_limit, int | float) and time_limit >= 0):
        raise ShardingError(f"auto_shard: time_limit is seconds, not {time_limit!r:.60}")
    planner = Planner(
        model, loss_fn, example_inputs, to_mesh(mesh), optimizer, machine or Machine()
    )
    limit = memory_limit or math.inf
    tried = planner.search(limit, time_limit, recompute)
    if not any(plan.peak_bytes <= limit for plan in tried):
        tried.append(planner.split_by_batch("data-parallel fallback"))
        tried.append(planner.split_by_batch("fully sharded fallback", fully_shard))
    if not (fitting := [plan for plan in tried if plan.peak_bytes <= limit]):
        least = min(plan.peak_bytes for plan in tried)
        raise ShardingError(
            f"auto_shard: no plan fits {format_bytes(limit)} a device. The least that will do is "
            f"memory_limit={least} ({format_bytes(least)}). More devices or a smaller batch "
            f"need less{'' if recompute else ', and so may recompute=True'}."
        )
    best = min(fitting, key=lambda plan: plan.step_seconds)
    if best.method != "solver":
        warnings.warn(
            f"auto_shard: the solver found no plan that fits, so this is the {best.method}",
            stacklevel=2,
        )
    return best
