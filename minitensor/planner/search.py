"""Searches for a `ShardingPlan`: solves, predicts, and solves again until a plan fits the memory.

The solver only estimates memory. The prediction has the real schedule's, and their ratio corrects
the solver's next budget. Where recomputation is allowed, the solver weighs it against sharding and
says how many bytes it is to save. `checkpoints.py` picks the segments that do so, and the step with
those in it is solved once more.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from minitensor.base.mesh import Mesh, Shard, Sharding, to_mesh
from minitensor.dtype import accumulator_dtype
from minitensor.errors import ShardingError
from minitensor.helpers import without_collections
from minitensor.nn.optim import Optimizer
from minitensor.nn.state import get_parameters, get_state_dict
from minitensor.planner.checkpoints import Checkpoints
from minitensor.planner.dry_run import dry_run
from minitensor.planner.machine import Machine
from minitensor.planner.planned_loss import (
    LossCall,
    LossFunction,
    Workload,
    converted_inputs,
    input_sharder,
    planned_loss,
)
from minitensor.planner.prediction import Prediction, predict_step
from minitensor.planner.segments import ForwardPass, Segment
from minitensor.planner.solver import Budget, Recomputable, Solution, Solver
from minitensor.planner.strategies import Clusters, Sources
from minitensor.sharding.costs import Placements
from minitensor.sharding.rules import R
from minitensor.tensor import Tensor
from minitensor.tensor.cell import realize
from minitensor.uop import tensors
from minitensor.uop.node import UOp

_ROUNDS = 5  # of correcting the budget until a plan fits
_REFINEMENTS = 2  # further rounds, in which a plan that fits may recompute less
_FULL = 0.95  # of the limit: a plan with such a peak is not refined
_SLACK = 1.02  # of the solver's estimates, between a step with its segments and one without


@dataclass(frozen=True)
class ShardingPlan:
    """What `auto_shard` found. Print it, then `apply()` it."""

    mesh: Mesh
    placements: Mapping[str, Placements]  # by state-dict key
    input_placements: tuple[Placements, ...]
    prediction: Prediction
    method: str  # "solver", or the simple plan that was fallen back on
    _apply: Callable[[], LossFunction] = field(repr=False)
    recomputed: float = 0.0  # the share of the forward pass's time that is spent a second time

    @property
    def step_seconds(self) -> float:
        """The predicted time of the loss, its backward pass and the optimizer's step."""
        return self.prediction.step_seconds

    @property
    def peak_bytes(self) -> int:
        """The most memory that a device will hold."""
        return self.prediction.peak_bytes

    @property
    def bytes_moved(self) -> int:
        """The bytes that all devices will send in a step."""
        return self.prediction.bytes_moved

    def apply(self) -> LossFunction:
        """Shards the model in place. Returns the loss function, for the same plain inputs."""
        return self._apply()

    def __str__(self) -> str:
        named = {f"input {at}": placed for at, placed in enumerate(self.input_placements)}
        alike: dict[tuple[str, Placements], list[str]] = {}
        for key, placed in (named | dict(self.placements)).items():
            alike.setdefault((re.sub(r"\.\d+\.", ".*.", key), placed), []).append(key)
        names = {
            kind: keys[0] if len(keys) == 1 else f"{kind[0]} ({len(keys)})"
            for kind, keys in alike.items()
        }
        width, sizes = max(map(len, names.values()), default=0), map(str, self.mesh.shape)
        axes = ", ".join(map("=".join, zip(self.mesh.names, sizes, strict=False)))
        lines = [
            f"plan for {len(self.mesh)} devices{f' ({axes})' * bool(axes)}, by the {self.method}"
        ]
        lines += [
            f"  {name:<{width}}  {', '.join(map(str, kind[1]))}" for kind, name in names.items()
        ]
        if self.recomputed:
            lines.append(f"recomputed: {self.recomputed:.0%} of the forward pass")
        return "\n".join([*lines, str(self.prediction)])


class _Attempt(NamedTuple):
    plan: ShardingPlan
    solution: Solution  # for the step without segments
    memory: float  # by the solver's estimate

    @property
    def peak(self) -> int:
        return self.plan.peak_bytes


def _place(model: Any, mesh: Mesh, placements: Mapping[Tensor, Placements]) -> None:
    for tensor in get_parameters(model):
        tensor._move(Sharding.even(mesh, placements.get(tensor, ()), tensor.shape))
        tensor._own.gathered = None
    # Until they are computed, tensors with equal first values are one node, unlike in the plan.
    realize([tensor._cell for tensor in get_parameters(model)])


class Planner:
    """Makes plans. Their functions do not refer to it, since it holds the example inputs."""

    @without_collections()
    def __init__(
        self,
        model: Any,
        loss_fn: LossFunction,
        inputs: Sequence[Any],
        mesh: Mesh,
        optimizer: Optimizer | None,
        machine: Machine,
        segments: Sequence[Segment] = (),
    ) -> None:
        self._model, self._inputs, self._mesh = model, inputs, mesh
        self._optimizer, self._machine = optimizer, machine
        homes = (x.uop.device for x in get_parameters([model, inputs]))
        home = Sharding.replicated(to_mesh(next(filter(None, homes), None)))
        self._workload = Workload(model, loss_fn, home, mesh, segments)
        with dry_run(model, inputs) as tracer:
            _place(model, mesh, {})
            tracer.start_step()
            self._call = call = LossCall(self._workload, (inputs, {}), ())
            step, leaves = call.step(tensors.full(call.loss.shape, 1, call.loss.dtype))
            gradients = dict.fromkeys(leaves)
            states = {} if optimizer is None else optimizer._states_of()
            copies: dict[UOp, float] = {}
            for x, node in call.weights.items():
                state = states.get(x, 0) * accumulator_dtype(x.dtype).itemsize / x.dtype.itemsize
                copies[node] = 2 + state if node in gradients else 1
        if not step.order:
            raise ShardingError("auto_shard: the loss depends on no weight and on no input")
        owners = [*(call.weights[x] for x in call.written), *gradients]
        known = Sources(copies, call.inputs, list(zip(owners, step.roots[1:], strict=True)))
        forward = step.order.index(step.roots[0]) + 1 if step.roots[0] in step.order else 0
        self._step, self._costs = step, (costs := machine._cost_model(mesh))
        self._clusters = Clusters(step, forward, known, costs)
        self.solver = Solver(self._clusters.all, costs)

    def _plan(
        self, method: str, apply: Callable[[], LossFunction], inputs: Sequence[Placements]
    ) -> ShardingPlan:
        placements = {}

        def noting() -> LossFunction:
            loss_fn = apply()
            placements.update({key: x.placement for key, x in get_state_dict(self._model).items()})
            return loss_fn

        cost = predict_step(
            self._model, noting, self._inputs, self._optimizer, self._machine, self._mesh
        )
        return ShardingPlan(self._mesh, placements, tuple(inputs), cost, method, apply)

    def _solved(self, solution: Solution) -> ShardingPlan:
        def placed(node: UOp) -> Placements:
            if node not in self._clusters.of:
                return (R,) * len(self._mesh.shape)
            cluster, _ = self._clusters.of[node]
            return solution.chosen[cluster].gives[0]

        weights = {tensor: placed(node) for tensor, node in self._call.weights.items()}
        inputs = list(map(placed, self._call.inputs))
        decisions, workload = self._clusters.decisions(solution.chosen), self._workload

        @functools.wraps(workload.loss_fn, updated=())
        def planned(*args: Any, **kwargs: Any) -> Tensor:
            return planned_loss(LossCall(workload, (args, kwargs), inputs), decisions)

        def apply() -> LossFunction:
            _place(workload.model, workload.mesh, weights)
            return planned

        return self._plan("solver", apply, inputs)

    @functools.cached_property
    def _forward(self) -> ForwardPass:
        return self._call.forward()

    def _checkpoints(self, solution: Solution) -> Checkpoints:
        return Checkpoints(self._forward, self._step, self._clusters, solution.chosen, self._costs)

    @without_collections()
    def _attempt(self, budget: Budget | None, time_limit: float) -> _Attempt | None:
        """None if the solver's time runs out."""
        if (solution := self.solver.solve(budget, time_limit)) is None:
            return None
        memory = solution.memory - solution.recomputed
        if budget is not None and solution.recomputed >= 1:
            choice = self._checkpoints(solution).saving(
                solution.recomputed if budget.size else math.inf
            )
            if choice.segments:
                model, loss_fn, _, mesh, _ = self._workload
                options = mesh, self._optimizer, self._machine, choice.segments
                planner = Planner(model, loss_fn, self._inputs, *options)
                rest = Budget(budget.size and (solution.memory - choice.dropped) * _SLACK)
                if (again := planner.solver.solve(rest, time_limit)) is None:
                    return None
                plan = replace(planner._solved(again), recomputed=choice.share)
                return _Attempt(plan, solution, memory)
        return _Attempt(self._solved(solution), solution, memory)

    def search(self, limit: float, time_limit: float, recompute: bool) -> list[ShardingPlan]:
        """The plans that fit into `limit` bytes a device. If none does, those for any limit."""
        if (fastest := self._attempt(None, time_limit)) is None:
            return []
        if fastest.peak <= limit:
            return [fastest.plan]
        recomputable = self._checkpoints(fastest.solution).offer() if recompute else None
        over, size = fastest, math.inf
        for turn in range(_ROUNDS - 1):
            is_last = turn == _ROUNDS - 2 or over.memory > 1.01 * size
            # The last turn asks for the smallest plan there is.
            size = 0 if is_last else over.memory * limit / over.peak * (0.99 - 0.03 * turn)
            if (found := self._attempt(Budget(size, recomputable), time_limit)) is None:
                return [fastest.plan]
            if found.peak <= limit:
                return self._refined(found, over, limit, recomputable, time_limit)
            over = found
            if is_last:
                break
        plain = self._attempt(Budget(0), time_limit) if over.plan.recomputed else None
        return [x.plan for x in (fastest, over, plain) if x is not None]

    def _refined(
        self,
        under: _Attempt,
        over: _Attempt,
        limit: float,
        recomputable: Recomputable | None,
        time_limit: float,
    ) -> list[ShardingPlan]:
        """Plans that fit, from budgets between those of one that does and one that does not."""
        plans = [under.plan]
        for _ in range(_REFINEMENTS):
            if not under.plan.recomputed or under.peak >= _FULL * limit:
                break
            share = ((1 + _FULL) / 2 * limit - under.peak) / (over.peak - under.peak)
            size = under.memory + share * (over.memory - under.memory)
            found = self._attempt(Budget(size, recomputable), time_limit)
            if found is None or found.peak in (under.peak, over.peak):
                break
            under, over = (found, over) if found.peak <= limit else (under, found)
            plans.append(under.plan)
        return plans

    def split_by_batch(
        self, method: str, shard_model: Callable[[Any, Mesh], object] | None = None
    ) -> ShardingPlan:
        """A plan without the solver: the model is replicated, and then given to `shard_model`."""
        model, loss_fn, _, mesh, _ = self._workload
        inputs = [
            (Shard(0) if x.shape and len(mesh) > 1 else R,) * len(mesh.shape)
            for x in self._call.inputs
        ]

        def by_batch(*args: Any, **kwargs: Any) -> Tensor:
            weights = set(get_parameters(model))
            with converted_inputs((args, kwargs), weights, input_sharder(mesh, inputs)) as (
                args,
                kwargs,
            ):
                return loss_fn(*args, **kwargs)

        def apply() -> LossFunction:
            _place(model, mesh, {})
            if shard_model is not None:
                shard_model(model, mesh)
            return by_batch

        return self._plan(method, apply, inputs)
