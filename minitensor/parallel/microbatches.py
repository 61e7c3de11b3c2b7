"""Traces one microbatch through all stages and back, as the body of a loop over microbatches.

    for x, labels in microbatches:        a LOOP, whose counter names the stages
        loss = loss_fn(second(RESHARD(first(x))), labels)
        yield loss, its gradients         which the loop adds up

What a stage writes, such as BatchNorm's statistics, is a carry. The loop means the same in any
order of its iterations' steps, and `schedule/pipelining.py` finds the one that fills the stages.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.autodiff.backward import gradients_at_leaves
from minitensor.base.mesh import Shard, Sharding
from minitensor.base.origins import user_line
from minitensor.base.settings import NO_GRAD
from minitensor.dtype import accumulator_dtype
from minitensor.engine.values import unannotated
from minitensor.errors import DTypeError, ShapeError, ShardingError
from minitensor.parallel.stages import Slices
from minitensor.sharding.placement import sharding_of
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, on_default_device, with_sharding
from minitensor.trace.loops import BodyTracer
from minitensor.trace.tree import map_tensors, tensors_in
from minitensor.uop import loops, tensors
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Collect


class Rows(NamedTuple):
    """Microbatches of one size that follow each other in the batch."""

    start: int
    microbatches: int
    size: int


class Totals(NamedTuple):
    """What the microbatches of one loop add up to."""

    loss: UOp
    divisor: UOp | None  # the count, if the loss is a sum
    gradients: list[tuple[UOp, UOp]]  # a value from outside the loop, and the loss's gradient
    state: dict[Cell, UOp]  # the last values of what is written


class Microbatch(BodyTracer):
    """One trace. A stage reads each tensor from outside through a stand-in on its own slice."""

    def __init__(
        self,
        slices: Slices,
        batch_axis: int | None,
        rows: Rows,
        carried: Container[Cell],
        state: Mapping[Cell, UOp],
    ) -> None:
        """The `carried` tensors are known to be written. An earlier loop has left some `state`."""
        self.counter = loops.new_counter(rows.microbatches, stages=slices.meshes)
        super().__init__("pipeline", self.counter)
        self._carried = carried
        self._slices, self._batch_axis, self._rows, self._state = slices, batch_axis, rows, state
        self.tensors: dict[Cell, Tensor] = {}
        self.readers: dict[Cell, list[int]] = {}  # the stages that use each
        self.written: dict[Cell, UOp] = {}
        self.eval_op: str | None = None
        self._stage = 0
        self._arrived: tuple[UOp, ...] = ()  # something that the stage has received
        self._stand_ins: dict[Cell, UOp] = {}  # of the present stage
        self._carries: dict[Cell, UOp] = {}
        # By a LEAF's token: the value that its gradient is for, and how that is collected.
        self._sources: dict[object, tuple[UOp, Collect]] = {}

    def trace(
        self, stages: Sequence[Callable[..., Any]], loss_fn: Callable[..., Any], arguments: Any
    ) -> None:
        nodes = {x._own: x.uop for x in tensors_in(arguments, objects=False)}

        def cut(argument: Any) -> Any:
            return map_tensors(lambda x: self._cut(x, nodes[x._own]), argument, objects=False)

        with self:
            value = cut(arguments[0])
            for self._stage, stage in enumerate(stages):
                value = self._received(value)
                value = stage(*value) if self._stage and _unpacks(stage, value) else stage(value)
                if self._stage < len(stages) - 1:
                    self._end_stage()
            self._loss, self._count = self._checked(loss_fn(value, *map(cut, arguments[1:])))
            self._end_stage()

    def _cut(self, argument: Tensor, whole: UOp) -> Tensor:
        """This microbatch's rows, on the slice of the present stage."""
        (start, count, size), slices = self._rows, self._slices
        shape = (size, *whole.shape[1:])
        held = sharding_of(whole) if whole.device else Sharding.replicated(slices.whole)
        names = argument._mesh or held.mesh
        placements = list(slices.sharding(held.named_as(names), shape, self._stage).placements)
        if self._batch_axis is not None:
            placements[self._batch_axis] = Shard(0)
        mesh = slices.meshes[self._stage]
        stack = tensors.narrow(whole, 0, start, count * size).reshape((count, *shape))
        # Floats may be large, so they travel when they are needed if they come the same way as
        # activations. Labels and tokens travel at once, so that all are checked beforehand.
        is_on_the_way = held.mesh in (slices.whole, slices.meshes[0]) or held.mesh.devices == (
            slices.whole.devices[0],
        )
        is_late = whole.dtype.kind == "float" and is_on_the_way and whole.device is not None
        if not is_late or Shard(0) in held.placements:
            shifted = [Shard(p.dim + 1) if isinstance(p, Shard) else p for p in placements]
            stack = slices.sent(stack, self._stage, Sharding.even(mesh, shifted, stack.shape))
        part = Tensor._from_cell(Cell(loops.slice_at(stack.detach(), self.counter)))
        part._own.as_leaf()
        if stack.needs_grad:
            part._own.set_requires_grad(True)
            self._sources[weakref.ref(part._own)] = stack, Collect.STACK
        wanted = Sharding.even(mesh, placements, shape)
        return part._result(slices.sent(part.uop, self._stage, wanted))._keeping(mesh)

    def _received(self, value: Any) -> Any:
        mesh = self._slices.meshes[self._stage]
        if self._stage and not tensors_in(value, objects=False):
            raise DTypeError(
                f"{user_line()}: pipeline: stage {self._stage - 1} must return a tensor or a "
                f"tuple of them, got {value!r:.60}"
            )

        def received(x: Tensor) -> Tensor:
            return x._result(self._slices.sent(x.uop, self._stage))._keeping(mesh)

        value = map_tensors(received, value, objects=False)
        nodes = (x.uop for x in tensors_in(value, objects=False) if x.uop.device is not None)
        self._arrived = tuple(x if self._stage else x.contiguous() for x in nodes)[:1]
        return value

    def touched(self, tensor: Any, cell: Cell) -> None:
        super().touched(tensor, cell)
        if cell in self._stand_ins or cell not in self.externals:
            return
        self.tensors[cell] = tensor
        self.readers.setdefault(cell, []).append(self._stage)
        value = self._state.get(cell, cell.uop)
        if cell in self._carried and cell not in self._carries:
            value = on_default_device(value.detach())
            held = sharding_of(value).without_partial()
            self._carries[cell] = loops.carry(value, self.counter, len(self._carries), held)
        value = self.written.get(cell, self._carries.get(cell, value))
        value = self._slices.sent(value.detach(), self._stage)
        if cell.uop.needs_grad:
            self._sources[token := weakref.ref(cell)] = cell.uop, Collect.SUM
            value = UOp(Ops.LEAF, value.dtype, (value,), token)
        if (gathered := cell.gathered) is not None:
            used = self._slices.sharding(gathered.sharding, value.shape, self._stage)
            cell.gathered = gathered._replace(sharding=used, triggers=self._arrived)
        cell.uop = self._stand_ins[cell] = value

    def _end_stage(self) -> None:
        for cell, stand_in in self._stand_ins.items():
            if unannotated(cell.uop) is not unannotated(stand_in):
                self.written[cell] = tensors.stop_gradient(unannotated(cell.uop))
            cell.state = self.externals[cell].before
        self._stand_ins, self._arrived = {}, ()

    def _checked(self, result: Any) -> tuple[UOp, UOp | None]:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        loss, count = result if is_pair else (result, 1)
        count = Tensor.full((), count) if isinstance(count, int | float) else count
        start = f"{user_line()}: pipeline: loss_fn must return a mean or a pair (sum, count)"
        if not (
            isinstance(loss, Tensor) and loss.is_floating_point() and isinstance(count, Tensor)
        ):
            raise DTypeError(f"{start}, got {result!r:.120}")
        if loss.numel() != 1 or count.numel() != 1:
            raise ShapeError(f"{start} of one element each, got {result!r:.120}")
        if count.uop.needs_grad:
            raise ShardingError(f"{start} whose count needs no gradient; detach() it")
        self.eval_op, self.loss_dtype = loss._eval_op, loss.dtype
        home = Sharding.replicated(self._slices.meshes[-1])

        def scalar(x: Tensor) -> UOp:
            node = x.uop.reshape(()).cast(accumulator_dtype(x.dtype))
            return node if node.device == home.mesh else tensors.reshard(node, home)

        return scalar(loss), scalar(count) if is_pair else None

    def totals(self, batch: int) -> Totals:
        """Over the loop's microbatches, which are some of a batch of so many rows."""
        self.keep()
        is_mean = self._count is None
        loss = self._loss * (self._rows.size / batch) if is_mean and batch else self._loss
        found = {}
        if loss.needs_grad and not NO_GRAD:
            found = gradients_at_leaves(loss, UOp.const(1, loss.dtype), self._sources)
        sources = [self._sources[leaf.arg] for leaf in found if leaf.arg in self._sources]
        flows = [x for leaf, x in found.items() if leaf.arg in self._sources]
        outputs = [(Collect.SUM, loss), (Collect.SUM, loss if self._count is None else self._count)]
        for (source, collect), flow in zip(sources, flows, strict=True):
            flow = flow.cast(accumulator_dtype(flow.dtype))
            if flow.device is None:
                flow = tensors.reshard(
                    flow, Sharding.replicated(source.device or self._slices.meshes[-1])
                )
            outputs.append((collect, flow))
        nexts = [
            with_sharding(self.written.get(cell, carry), carry.arg.sharding)
            for cell, carry in self._carries.items()
        ]
        loop = Loop(self.counter, tuple(self._carries.values()), tuple(nexts), tuple(outputs))
        results = list(map(tensors.stop_gradient, loop.results()))
        total, count, *gradients = results[len(nexts) :]
        return Totals(
            total,
            None if is_mean else count,
            [(source, x) for (source, _), x in zip(sources, gradients, strict=True)],
            dict(zip(self._carries, results, strict=False)),
        )


def _unpacks(stage: Callable[..., Any], value: Any) -> bool:
    """Whether a stage wants the items of a tuple, since it cannot be called with one argument."""
    if not isinstance(value, tuple):
        return False
    try:
        inspect.signature(stage).bind(value)
    except TypeError:
        return True
    except ValueError:  # it has no signature
        pass
    return False
