"""`auto_shard`: plans the placements of a training step, and applies them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minitensor.autodiff.backward import gradients_at_leaves
from minitensor.base.mesh import DeviceLike, Mesh, Shard, Sharding, to_mesh
from minitensor.dtype import accumulator_dtype
from minitensor.errors import MinitensorError, ShardingError
from minitensor.nn.optim import Optimizer
from minitensor.nn.state import get_parameters, get_state_dict
from minitensor.parallel.memory import fully_shard
from minitensor.planner.dry_run import Rehearsal
from minitensor.planner.machine import Machine
from minitensor.planner.prediction import Prediction, amount, checked_loss, rehearse
from minitensor.planner.solver import Solution, Solver
from minitensor.planner.step_graph import Decisions, Placements, Step, constrained
from minitensor.planner.strategies import Prices, Tensors, Units
from minitensor.sharding.placement import sharding_of
from minitensor.sharding.rules import R
from minitensor.tensor import Tensor
from minitensor.tensor.cell import realize
from minitensor.tensor.function import map_tensors, tensors_in
from minitensor.tensor.gathered_param import GatheredParam
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

LossFunction = Callable[..., Tensor]

_ROUNDS = 5  # of correcting the estimate of memory by a real schedule


@contextlib.contextmanager
def _read_as(weights: Sequence[Tensor], use: GatheredParam) -> Iterator[None]:
    before = [weight._cell.use for weight in weights]
    try:
        for weight in weights:
            weight._own.use = use
        yield
    finally:
        for weight, earlier in zip(weights, before, strict=True):
            weight._own.use = earlier


def _constrained(x: Tensor, sharding: Sharding) -> Tensor:
    """Unlike `shard`, it always makes a node, so that every call has the same graph."""
    return x._result(UOp(Ops.RESHARD, x.dtype, (x.uop,), sharding))


def _scattered(args: Any, mesh: Mesh, placed: Sequence[Placements]) -> Any:
    """The arguments with their tensors on the mesh."""
    each = itertools.chain(placed, itertools.repeat(()))

    def scatter(x: Tensor) -> Tensor:
        wanted = next(each)
        dims = [p.dim for p in wanted if isinstance(p, Shard)]
        fits = all(dim < x.ndim and isinstance(x.shape[dim], int) for dim in dims)
        return _constrained(x, Sharding.even(mesh, wanted if fits else (), x.shape))

    return map_tensors(scatter, args)


class _Function(NamedTuple):
    model: Any
    loss_fn: LossFunction
    home: Sharding  # where the model was, and so where the function expects its tensors
    mesh: Mesh


class _Call:
    """One call of the user's function. It sees its tensors at home, as it was written for.

    That graph only shows what to compute. This keeps nodes, not tensors, because the engine would
    compute a tensor that stayed alive.
    """

    def __init__(self, function: _Function, arguments: Any, placed: Sequence[Placements]) -> None:
        model, loss_fn, home, self.mesh = function
        arguments = _scattered(arguments, self.mesh, placed)
        self.inputs = [x.uop for x in tensors_in(arguments)]
        args, kwargs = map_tensors(lambda x: _constrained(x, home), arguments)
        self.weights = {weight: weight._stored for weight in get_parameters(model)}
        with _read_as(list(self.weights), GatheredParam(home)):
            self.loss = checked_loss("auto_shard", loss_fn(*args, **kwargs)).uop
        # Such as running statistics.
        self.written = {
            x: x._stored for x, before in self.weights.items() if x._stored is not before
        }
        under = toposort([self.loss], lambda x: not x.needs_grad or x.op is Ops.LEAF)
        self.leaves = [node for node in under if node.op is Ops.LEAF]

    def step(self, seed: UOp | None = None) -> tuple[Step, list[UOp]]:
        """Its roots are the loss, what was written, and with a `seed` these leaves' gradients."""
        given, gradients = {*self.inputs, *self.weights.values()}, {}
        if seed is not None and self.leaves:
            given.add(seed := UOp(Ops.RESHARD, seed.dtype, (seed,), Sharding.replicated(self.mesh)))
            there = UOp(
                Ops.RESHARD, seed.dtype, (seed,), Sharding.replicated(to_mesh(self.loss.device))
            )
            gradients = gradients_at_leaves(self.loss, there, outermost=True)
        roots = [self.loss, *self.written.values(), *gradients.values()]
        return Step(roots, given, self.mesh), list(gradients)

    def roots(
        self, decisions: Decisions, seed: UOp | None = None
    ) -> tuple[list[UOp], dict[UOp, UOp]]:
        step, leaves = self.step(seed)
        if seed is not None and step.outline() != decisions.outline:
            warnings.warn(
                "this step is not the one that auto_shard planned, so it may be slower and larger. "
                "Plan in the same mode, with the same weights frozen.",
                stacklevel=1,
            )
        ends = {at: sharding_of(x) for at, x in enumerate([*self.written.values(), *leaves], 1)}
        roots = constrained(step, decisions, ends)
        return roots, dict(zip(leaves, roots[1 + len(self.written) :], strict=True))


def _no_second_derivative(gradient: UOp, node: UOp) -> Any:
    raise MinitensorError("a planned loss can be differentiated only once")


def _planned_loss(call: _Call, decisions: Decisions) -> Tensor:
    def backward(gradient: UOp, node: UOp) -> list[UOp | None]:
        found = call.roots(decisions, gradient.detach())[1]
        return [
            tensors.with_gradient(found[leaf], [leaf], _no_second_derivative)
            if leaf in found
            else None
            for leaf in call.leaves
        ]

    (loss, *values), _ = call.roots(decisions)
    for tensor, value in zip(call.written, values, strict=True):
        tensor._cell.write(value)
    return Tensor(tensors.with_gradient(loss, call.leaves, backward))


@dataclass(frozen=True)
class ShardingPlan:
    """What `auto_shard` found. Print it, then `apply()` it."""

    mesh: Mesh
    placements: Mapping[str, Placements]  # by state-dict key
    input_placements: tuple[Placements, ...]
    prediction: Prediction
    method: str  # "solver", or the simple plan that was fallen back on
    _apply: Callable[[], LossFunction] = field(repr=False)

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
        return "\n".join([*lines, str(self.prediction)])


def _place(model: Any, mesh: Mesh, placements: Mapping[Tensor, Placements]) -> None:
    for tensor in get_parameters(model):
        tensor._move(Sharding.even(mesh, placements.get(tensor, ()), tensor.shape))
        tensor._own.use = None
    # Until they are computed, tensors with equal first values are one node, unlike in the plan.
    realize([tensor._cell for tensor in get_parameters(model)])


class _Planner:
    """A plan's functions do not refer to it, since it holds the example inputs and their graph."""

    def __init__(
        self,
        model: Any,
        loss_fn: LossFunction,
        inputs: Sequence[Any],
        mesh: Mesh,
        optimizer: Optimizer | None,
        machine: Machine,
    ) -> None:
        self._model, self._inputs, self._mesh = model, inputs, mesh
        self._optimizer, self._machine = optimizer, machine
        homes = (x.uop.device for x in get_parameters([model, inputs]))
        home = Sharding.replicated(to_mesh(next(filter(None, homes), None)))
        self._function = _Function(model, loss_fn, home, mesh)
        with Rehearsal(model) as rehearsal:
            _place(model, mesh, {})
            rehearsal.settle()
            self._call = call = _Call(self._function, (inputs, {}), ())
            step, leaves = call.step(tensors.full(call.loss.shape, 1, call.loss.dtype))
            gradients = dict.fromkeys(leaves)
            states = {} if optimizer is None else optimizer._states_of()
            copies: dict[UOp, float] = {}
            for x, node in call.weights.items():
                state = states.get(x, 0) * accumulator_dtype(x.dtype).itemsize / x.dtype.itemsize
                copies[node] = 2 + state if node in gradients else 1
        owners = [*(call.weights[x] for x in call.written), *gradients]
        known = Tensors(copies, call.inputs, list(zip(owners, step.roots[1:], strict=True)))
        forward = step.order.index(step.roots[0]) + 1 if step.roots[0] in step.order else 0
        prices = Prices(mesh, machine)
        self._units = Units(step, forward, known, prices)
        self.solver = Solver(self._units.all, prices)

    def _plan(
        self, method: str, apply: Callable[[], LossFunction], inputs: Sequence[Placements]
    ) -> ShardingPlan:
        placements = {}

        def noting() -> LossFunction:
            loss_fn = apply()
            placements.update({key: x.placement for key, x in get_state_dict(self._model).items()})
            return loss_fn

        cost = rehearse(
            self._model, noting, self._inputs, self._optimizer, self._machine, self._mesh
        )
        return ShardingPlan(self._mesh, placements, tuple(inputs), cost, method, apply)

    def plan(self, solution: Solution) -> ShardingPlan:
        def placed(node: UOp) -> Placements:
            if node not in self._units.of:
                return (R,) * len(self._mesh.shape)
            unit, _ = self._units.of[node]
            return solution.chosen[unit].gives[0]

        weights = {tensor: placed(node) for tensor, node in self._call.weights.items()}
        inputs = list(map(placed, self._call.inputs))
        decisions, function = self._units.decisions(solution.chosen), self._function

        @functools.wraps(function.loss_fn, updated=())
        def planned(*args: Any, **kwargs: Any) -> Tensor:
            return _planned_loss(_Call(function, (args, kwargs), inputs), decisions)

        def apply() -> LossFunction:
            _place(function.model, function.mesh, weights)
            return planned

        return self._plan("solver", apply, inputs)

    def simple_plans(self) -> Iterator[ShardingPlan]:
        inputs = [
            (Shard(0) if x.shape and len(self._mesh) > 1 else R,) * len(self._mesh.shape)
            for x in self._call.inputs
        ]

        model, loss_fn, _, mesh = self._function

        def by_batch(*args: Any, **kwargs: Any) -> Tensor:
            args, kwargs = _scattered((args, kwargs), mesh, inputs)
            return loss_fn(*args, **kwargs)

        def apply(is_split: bool) -> LossFunction:
            _place(model, mesh, {})
            if is_split:
                fully_shard(model, mesh)
            return by_batch

        for method, is_split in (
            ("data-parallel fallback", False),
            ("fully sharded fallback", True),
        ):
            yield self._plan(method, functools.partial(apply, is_split), inputs)


def auto_shard(
    model: Any,
    loss_fn: LossFunction,
    *example_inputs: Any,
    mesh: DeviceLike,
    optimizer: Optimizer | None = None,
    memory_limit: float | None = None,
    machine: Machine | None = None,
    time_limit: float = 20.0,
) -> ShardingPlan:
    """Plans where each tensor of a training step lies. Nothing is changed or computed.

    It finds the fastest step on `machine` within `memory_limit` bytes a device. `time_limit` is the
    seconds for each run of the solver, after which it takes the best plan so far or a simple one.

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
    planner = _Planner(
        model, loss_fn, example_inputs, to_mesh(mesh), optimizer, machine or Machine()
    )
    limit = memory_limit or math.inf
    budget: float | None = None
    tried: list[ShardingPlan] = []
    for turn in range(_ROUNDS):
        if (solution := planner.solver.solve(budget, time_limit)) is None:
            break
        tried.append(plan := planner.plan(solution))
        if plan.peak_bytes <= limit or budget == 0:
            break
        if turn == _ROUNDS - 2 or (budget is not None and solution.memory > 1.01 * budget):
            budget = 0  # the last turn asks for the smallest plan there is
        else:
            budget = solution.memory * limit / plan.peak_bytes * (0.99 - 0.03 * turn)
    if not any(plan.peak_bytes <= limit for plan in tried):
        tried += planner.simple_plans()
    if not (fitting := [plan for plan in tried if plan.peak_bytes <= limit]):
        least = min(plan.peak_bytes for plan in tried)
        raise ShardingError(
            f"auto_shard: no plan fits {amount(limit)} a device. The least that will do is "
            f"memory_limit={least} ({amount(least)}). More devices or a smaller batch need less."
        )
    best = min(fitting, key=lambda plan: plan.step_seconds)
    if best.method != "solver":
        warnings.warn(
            f"auto_shard: the solver found no plan that fits, so this is the {best.method}",
            stacklevel=2,
        )
    return best
