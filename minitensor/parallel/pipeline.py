"""`pipeline`: runs the stages of a model on slices of a mesh, with microbatches passing through.

It has no runtime of its own. A call builds a loop over microbatches (`microbatches.py`), and gives
the sums of that loop to `backward()` as the gradient of the loss. Like any graph, all of that runs
when something is read, or is recorded by `TinyJit`.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitensor.base.mesh import DeviceLike, Mesh, Sharding, to_mesh
from minitensor.base.origins import user_line
from minitensor.base.settings import NO_GRAD, this_thread
from minitensor.engine.last_carries import note_last_carries
from minitensor.errors import DTypeError, ShapeError, ShardingError
from minitensor.nn.state import get_parameters
from minitensor.parallel.microbatches import Microbatch, Rows, Totals
from minitensor.parallel.stages import Slices, beside
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, with_sharding
from minitensor.tensor.options import POSITIVE_COUNT, require
from minitensor.trace.tree import tensors_in
from minitensor.uop import tensors
from minitensor.uop.node import UOp


def pipeline(
    stages: Sequence[Callable[..., Any]],
    loss_fn: Callable[..., Any],
    mesh: DeviceLike,
    axis: str | None = None,
    microbatches: int | None = None,
    batch_axis: str | None = None,
) -> Pipeline:
    """Moves stage `i` to slice `i` of the mesh along `axis`, and gives a function for a batch.

    `run(x, *rest)` cuts axis 0 of its arguments into microbatches, by default four for each stage,
    and splits those along the mesh axis `batch_axis`. It adds the whole batch's gradients to
    `.grad`, and returns its loss. A stage hands the next a tensor or a tuple of them, and
    `loss_fn(output, *rest)` gives a microbatch's mean, or `(sum, count)`.

    >>> first, second = nn.Linear(4, 8), nn.Linear(8, 2)
    >>> optimizer = nn.optim.SGD(nn.state.get_parameters([first, second]))
    >>> run = pipeline([first, second], Tensor.mse_loss, ("LLVM:0", "LLVM:1"), microbatches=3)
    >>> loss = run(Tensor.ones(6, 4), Tensor.zeros(6, 2))
    >>> first.weight.grad.device, second.weight.grad.device, loss.device
    ('LLVM', 'LLVM:1', 'LLVM:1')
    """
    if not isinstance(stages, Sequence) or not stages or not all(map(callable, stages)):
        raise DTypeError(f"pipeline: needs a list of functions or layers, got {stages!r:.80}")
    if not callable(loss_fn):
        raise DTypeError(f"pipeline: loss_fn must be a function, got {loss_fn!r:.60}")
    microbatches = 4 * len(stages) if microbatches is None else microbatches
    require("pipeline", POSITIVE_COUNT, microbatches=microbatches)
    whole = to_mesh(mesh)
    if axis is None and len(whole.shape) > 1 and "pp" not in whole.names:
        raise ShardingError(f"pipeline: say with axis= along which axis of {whole} the stages lie")
    if whole.names and (axis is not None or len(whole.shape) > 1):
        along = _position(whole, "pp" if axis is None else axis)
    else:
        along = 0
    if whole.shape[along] != len(stages):
        raise ShardingError(
            f"pipeline: {len(stages)} stages do not fit the {whole.shape[along]} slices of {whole}"
        )
    if batch_axis is not None and _position(whole, batch_axis) == along:
        raise ShardingError(f"pipeline: the stages lie along {batch_axis!r}, so no batch can")
    return Pipeline(stages, loss_fn, Slices(whole, along), int(microbatches), batch_axis)


def _position(mesh: Mesh, name: str) -> int:
    if name not in mesh.names:
        raise ShardingError(f"pipeline: {mesh} has no axis named {name!r}")
    return mesh.names.index(name)


class Pipeline:
    """What `pipeline` returns. Its state dict is that of its `stages` and its `loss_fn`."""

    def __init__(
        self,
        stages: Sequence[Callable[..., Any]],
        loss_fn: Callable[..., Any],
        slices: Slices,
        microbatches: int,
        batch_axis: str | None,
    ) -> None:
        self.stages, self.loss_fn = list(stages), loss_fn
        self._slices, self._microbatches = slices, microbatches
        self._batch_axis = None if batch_axis is None else _position(self.meshes[0], batch_axis)
        self._written: weakref.WeakSet[Cell] = (
            weakref.WeakSet()
        )  # by the stages, as far as is known
        owners: dict[Tensor, int] = {}
        for at, stage in enumerate([*stages[:-1], [stages[-1], loss_fn]]):
            owners = dict.fromkeys(get_parameters(stage), at) | owners
        for tensor, at in owners.items():  # a refusal must come before anything has moved
            slices.sharding(tensor._sharding(), tensor.shape, at)
        for tensor, at in owners.items():
            slices.move(tensor, at)
        self._held = weakref.WeakSet(tensor._own for tensor in owners)

    @property
    def meshes(self) -> tuple[Mesh, ...]:
        """Each stage's slice, for a `shard` inside it."""
        return self._slices.meshes

    def __call__(self, x: Any, *rest: Any) -> Tensor:
        """The loss of a batch. Its gradients are added to `.grad`, except under `no_grad`."""
        arguments = [Tensor(a) if isinstance(a, np.ndarray) else a for a in (x, *rest)]
        batch = _batch_size(arguments)
        state: dict[Cell, UOp] = {}
        used: dict[Cell, Tensor] = {}
        totals = []
        for rows in _cut(batch, self._microbatches):
            trace = self._traced(rows, arguments, state)
            totals.append(trace.totals(batch))
            state |= totals[-1].state
            used |= trace.tensors

        first, *others = *tensors_in(arguments, objects=False), *used.values()
        loss = first._result(_loss(totals).cast(trace.loss_dtype), *others)
        loss._mesh, loss._eval_op = self.meshes[-1], trace.eval_op
        if not NO_GRAD:
            loss.backward()
        if this_thread.tracer is None:
            note_last_carries([x.src[0] for x in state.values()])
        for cell, value in state.items():
            used[cell].assign(Tensor(value))
        return loss.detach()

    def _traced(self, rows: Rows, arguments: list[Any], state: dict[Cell, UOp]) -> Microbatch:
        """Only a trace shows what a function uses and writes. If that is news, there is another."""
        while True:
            trace = Microbatch(self._slices, self._batch_axis, rows, self._written, state)
            trace.trace(self.stages, self.loss_fn, arguments)
            is_news = any(cell not in self._written for cell in trace.written)
            self._written.update(trace.written)
            for cell, readers in trace.readers.items():
                is_owned = cell.is_leaf or cell in self._held or cell in self._written
                if is_owned and all(cell.uop.device != self.meshes[at] for at in readers):
                    self._slices.move(trace.tensors[cell], readers[0])
                    is_news = True
            if not is_news:
                return trace


def _batch_size(arguments: list[Any]) -> int:
    shapes = [x.shape for x in tensors_in(arguments, objects=False)]
    if not tensors_in(arguments[:1], objects=False):
        raise DTypeError(f"{user_line()}: pipeline: needs a tensor, got {arguments[0]!r:.60}")
    rows = {shape[0] if shape else None for shape in shapes}
    if len(rows) > 1 or not isinstance(batch := rows.pop(), int):
        raise ShapeError(
            f"{user_line()}: pipeline: axis 0 of each argument is cut into microbatches, so all "
            f"need the same fixed size there; got the shapes {shapes}"
        )
    return batch


def _cut(batch: int, microbatches: int) -> list[Rows]:
    """The first microbatches may have one row more than the others. Empty ones are left out."""
    size, longer = divmod(batch, microbatches)
    both = Rows(0, longer, size + 1), Rows(longer * (size + 1), microbatches - longer, size)
    return [x for x in both if x.microbatches and x.size] or [Rows(0, 1, 0)]


def _loss(totals: Sequence[Totals]) -> UOp:
    """The whole batch's, with the gradients that the loops have added up."""
    if len({x.divisor is None for x in totals}) > 1:
        raise DTypeError(f"{user_line()}: pipeline: loss_fn returns now a mean and now a pair")
    loss = functools.reduce(operator.add, (x.loss for x in totals))
    flows: dict[UOp, dict[Mesh | None, UOp]] = {}  # parts are added up before they are reduced
    for source, flow in (pair for x in totals for pair in x.gradients):
        earlier = flows.setdefault(source, {}).get(flow.device)
        flows[source][flow.device] = flow if earlier is None else earlier + flow
    gradients = [
        functools.reduce(operator.add, (beside(flow, source) for flow in by_mesh.values()))
        for source, by_mesh in flows.items()
    ]
    if counts := [x.divisor.cast(loss.dtype) for x in totals if x.divisor is not None]:
        count = functools.reduce(operator.add, counts)
        loss, divisor = loss / count, count.eq(0.0).where(1.0, count)
        gradients = [
            x / with_sharding(divisor, Sharding.replicated(to_mesh(x.device))).cast(x.dtype)
            for x in gradients
        ]
    # `backward()` starts from a gradient of one, and nobody else sees this node.
    return tensors.with_gradient(loss, list(flows), lambda *_: gradients)
