"""The loss function that a plan returns: the user's own, with the plan written into its graph.

Each call runs the user's code with every tensor seemingly on its first device, its "home". That
graph only shows what to compute. It is stripped of placements (`step_graph.py`) and given the
planned ones (`apply.py`). A custom gradient does the same for the backward pass.

    as traced:   DOT(RESHARD(x, home), RESHARD(w, home))
    as planned:  DOT(x: S(0), w: R)
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from minitensor.autodiff.backward import gradients_at_leaves
from minitensor.base.mesh import Mesh, Shard, Sharding, to_mesh
from minitensor.engine.values import unannotated
from minitensor.errors import MinitensorError
from minitensor.nn.state import get_parameters
from minitensor.planner.apply import Decisions, apply_decisions
from minitensor.planner.dry_run import checked_loss
from minitensor.planner.segments import ForwardPass, Segment
from minitensor.planner.step_graph import StepGraph
from minitensor.sharding.costs import Placements
from minitensor.sharding.placement import sharding_of
from minitensor.tensor import Tensor
from minitensor.tensor.gathered_param import GatheredParam
from minitensor.trace.tree import map_tensors
from minitensor.uop import tensors
from minitensor.uop.composites import in_primitives
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

LossFunction = Callable[..., Tensor]


@contextlib.contextmanager
def _read_as(weights: Sequence[Tensor], use: GatheredParam) -> Iterator[None]:
    before = [weight._cell.gathered for weight in weights]
    try:
        for weight in weights:
            weight._own.gathered = use
        yield
    finally:
        for weight, earlier in zip(weights, before, strict=True):
            weight._own.gathered = earlier


def _resharded(x: Tensor, sharding: Sharding) -> Tensor:
    """Unlike `shard`, it always makes a node, so that every call has the same graph."""
    return x._result(UOp(Ops.RESHARD, x.dtype, (x.uop,), sharding))


def input_sharder(mesh: Mesh, placed: Sequence[Placements]) -> Callable[[Tensor], Tensor]:
    """Puts one input after another on the mesh. One that its placements do not fit is copied."""
    each = itertools.chain(placed, itertools.repeat(()))

    def shard_input(x: Tensor) -> Tensor:
        wanted = next(each)
        dims = [p.dim for p in wanted if isinstance(p, Shard)]
        fits = all(dim < x.ndim and isinstance(x.shape[dim], int) for dim in dims)
        return _resharded(x, Sharding.even(mesh, wanted if fits else (), x.shape))

    return shard_input


@contextlib.contextmanager
def converted_inputs(
    arguments: Any, weights: Collection[Tensor], convert: Callable[[Tensor], Tensor]
) -> Iterator[Any]:
    """The arguments with each tensor converted, but for the weights. Writes reach the originals."""
    copies: list[tuple[Tensor, Tensor, UOp]] = []

    def change(x: Tensor) -> Tensor:
        if x in weights:
            return x
        copies.append((x, copy := convert(x), copy._stored))
        return copy

    with contextlib.ExitStack() as undo:
        yield map_tensors(change, arguments, undo)
    for original, copy, node in copies:
        if unannotated(copy._stored) is not node:
            original._cell.write(copy.shard_like(original)._stored)


class Workload(NamedTuple):
    """What is planned."""

    model: Any
    loss_fn: LossFunction
    home: Sharding  # where the model was, and so where the function expects its tensors
    mesh: Mesh
    segments: Sequence[Segment] = ()  # of the forward pass, that are computed again


class LossCall:
    """The graph of one call of the user's function.

    This keeps nodes, not tensors, because the engine would compute a tensor that stayed alive.
    """

    def __init__(self, workload: Workload, arguments: Any, placed: Sequence[Placements]) -> None:
        model, loss_fn, home, self.mesh, segments = workload
        self.weights = {weight: weight._stored for weight in get_parameters(model)}
        self.inputs: list[UOp] = []
        shard_input = input_sharder(self.mesh, placed)

        def on_default_device(x: Tensor) -> Tensor:
            self.inputs.append((x := shard_input(x)).uop)
            return _resharded(x, home)

        with (
            converted_inputs(arguments, self.weights, on_default_device) as (args, kwargs),
            _read_as(list(self.weights), GatheredParam(home)),
            in_primitives(),  # as it was planned
        ):
            self.loss = checked_loss("auto_shard", loss_fn(*args, **kwargs)).uop
        # Such as running statistics.
        self.written = {
            x: x._stored for x, before in self.weights.items() if x._stored is not before
        }
        if segments and self.loss.needs_grad:
            self.loss, *values = self.forward().marked(
                [self.loss, *self.written.values()], segments
            )
            self.written = dict(zip(self.written, values, strict=True))
        under = toposort([self.loss], lambda x: not x.needs_grad or x.op is Ops.LEAF)
        self.leaves = [node for node in under if node.op is Ops.LEAF]

    def forward(self) -> ForwardPass:
        step = StepGraph([self.loss], {*self.inputs, *self.weights.values()}, self.mesh)
        return ForwardPass(self.loss, step, self.weights.values())

    def step(self, seed: UOp | None = None) -> tuple[StepGraph, list[UOp]]:
        """Its roots are the loss, what was written, and with a `seed` these leaves' gradients."""
        given, gradients = {*self.inputs, *self.weights.values()}, {}
        if seed is not None and self.leaves:
            given.add(seed := UOp(Ops.RESHARD, seed.dtype, (seed,), Sharding.replicated(self.mesh)))
            there = UOp(
                Ops.RESHARD, seed.dtype, (seed,), Sharding.replicated(to_mesh(self.loss.device))
            )
            gradients = gradients_at_leaves(self.loss, there, outermost=True)
        roots = [self.loss, *self.written.values(), *gradients.values()]
        return StepGraph(roots, given, self.mesh), list(gradients)

    def roots(
        self, decisions: Decisions, seed: UOp | None = None
    ) -> tuple[list[UOp], dict[UOp, UOp]]:
        step, leaves = self.step(seed)
        if seed is not None and step.fingerprint() != decisions.fingerprint:
            warnings.warn(
                "this step is not the one that auto_shard planned, so it may be slower and larger. "
                "Plan in the same mode, with the same weights frozen.",
                stacklevel=1,
            )
        ends = {at: sharding_of(x) for at, x in enumerate([*self.written.values(), *leaves], 1)}
        roots = apply_decisions(step, decisions, ends)
        return roots, dict(zip(leaves, roots[1 + len(self.written) :], strict=True))


def _no_second_derivative(gradient: UOp, node: UOp) -> Any:
    raise MinitensorError("a planned loss can be differentiated only once")


def planned_loss(call: LossCall, decisions: Decisions) -> Tensor:
    """The call's loss under the plan. Its writes to the model are made, likewise planned."""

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
