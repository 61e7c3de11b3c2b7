"""`predict`: the time, memory and communication of a training step, without running it.

The step is traced, partitioned and scheduled as for a real run, and the cost model costs each
kernel and exchange of that schedule. An exchange runs beside the kernels that the schedule has
between its start and its wait. Nothing is compiled or allocated.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minitensor.base.mesh import DeviceLike, Mesh, to_mesh
from minitensor.base.observers import without_observers
from minitensor.codegen.loops.axes import operations
from minitensor.engine.compile import schedule_graph
from minitensor.engine.executable import keeps_arenas
from minitensor.engine.graph import Graph, build
from minitensor.engine.link import traffic, usable_donors
from minitensor.engine.transfers import routes
from minitensor.engine.values import storage_of
from minitensor.helpers import without_collections
from minitensor.jit.capture import roots_of
from minitensor.nn.optim import Optimizer
from minitensor.nn.state import get_parameters
from minitensor.planner.dry_run import checked_loss, dry_run
from minitensor.planner.machine import Machine
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.storage import TensorSpec, parts_of
from minitensor.schedule.steps import LoopEdge, Step, nbytes
from minitensor.sharding.costs import CostModel
from minitensor.tensor import Tensor
from minitensor.trace.tracer import Traced
from minitensor.uop.node import upper
from minitensor.uop.records import Copies, Exchange


@dataclass(frozen=True)
class Prediction:
    """For the loss, its backward pass and the optimizer's step, on the busiest device."""

    step_seconds: float
    peak_bytes: int
    bytes_moved: int  # by all devices
    collectives: Mapping[str, tuple[int, int]]  # by name: how many there are, and their bytes

    def __str__(self) -> str:
        lines = [
            f"{name}: {n} in a step, {format_bytes(size)}"
            for name, (n, size) in self.collectives.items()
        ]
        lines.append(
            f"predicted: {self.step_seconds * 1e3:.4g} ms a step, {format_bytes(self.peak_bytes)} "
            f"a device at the peak, {format_bytes(self.bytes_moved)} moved"
        )
        return "\n".join(lines)


def format_bytes(size: float) -> str:
    power = min(4, int(math.log(max(size, 1), 1000)))
    return f"{size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def predict(
    model: Any,
    loss_fn: Callable[..., Tensor],
    *example_inputs: Any,
    optimizer: Optimizer | None = None,
    machine: Machine | None = None,
) -> Prediction:
    """The cost of a step of a model that is sharded by hand, in the planner's terms.

    >>> devices = ("NULL:0", "NULL:1")
    >>> layer = parallel.fully_shard(nn.Linear(8, 8, bias=False), devices)
    >>> batch = Tensor.empty(4, 8).shard(devices, 0)
    >>> predict(layer, lambda x: layer(x).sum(), batch).collectives["reduce_scatter"]
    (2, 260)
    """
    return predict_step(model, lambda: loss_fn, example_inputs, optimizer, machine or Machine())


@without_collections()
def predict_step(
    model: Any,
    prepare: Callable[[], Callable[..., Tensor]],
    inputs: Sequence[Any],
    optimizer: Optimizer | None,
    machine: Machine,
    devices: DeviceLike = None,
) -> Prediction:
    """`prepare` may shard the model, which is undone, and gives the loss function."""
    with dry_run(model, inputs) as tracer:
        loss_fn, held = prepare(), get_parameters([model, optimizer, inputs])
        # A tensor that was given its mesh knows the names of the axes, so those come first.
        meshes = [x._sharding().mesh for x in sorted(held, key=lambda x: x._mesh is None)]
        if optimizer is not None:
            optimizer._follow_parameters()
        tracer.start_step()
        loss = checked_loss("predict", loss_fn(*inputs))
        loss._eval_op = None  # nothing is trained, so the optimizer has nothing to warn of
        if loss.requires_grad:
            loss.backward()
        if optimizer is not None:
            optimizer.step()
        result = Traced.of(loss._cell)
    # The order of the roots shapes the schedule. A step first meets what `zero_grad` clears.
    trained = [] if optimizer is None else [x._own for x in optimizer.params]
    externals = [tracer.externals[x] for x in dict.fromkeys([*trained, *tracer.externals])]
    roots, _ = roots_of(externals, [result])
    graph = Graph(roots)
    replaced = {storage_of(x.stand_in) for x in externals if x.new_value}
    resident = {storage_of(x.stand_in) for x in externals}

    with LOCK, without_observers():
        schedule, outputs = schedule_graph(build(graph.structure, {}))
    storages = [node.memory for node in graph.inputs]
    donors = usable_donors(schedule, [storage.spec for storage in storages], outputs)
    specs = [storage.spec for storage in {*storages, *resident} if storage is not None]
    specs += [
        x
        for at, x in enumerate(outputs)
        if at not in donors or storages[donors[at]] not in replaced
    ]
    # A step that may yet fail its checks of indices leaves the last step's gradients whole.
    gradients = {x.new_grad.node for x in externals if isinstance(x.new_grad, Traced)}
    places = (place for x, place in zip(roots, graph.results, strict=True) if x in gradients)
    specs += [outputs[at] for is_input, at in places if not is_input and at in schedule.early]
    mesh = max(meshes, key=len, default=to_mesh(None)) if devices is None else to_mesh(devices)
    return _priced(schedule.steps, _peak(specs, schedule.arena_bytes), machine._cost_model(mesh))


def _peak(specs: Sequence[TensorSpec], arenas: Mapping[tuple[str, int], int]) -> int:
    held: Counter[str] = Counter()
    for spec, count in Counter(specs).items():
        held.update({device: size * count for device, size in parts_of(spec)})
    for (device, _), size in () if keeps_arenas(arenas.values()) else arenas.items():
        held[device] += size
    return max(held.values())


def _exchange_cost(costs: CostModel, exchange: Exchange, itemsize: int) -> tuple[float, int]:
    """Its seconds on the busiest device, and the bytes that all devices send."""
    found, mesh = routes(exchange), costs.mesh
    sizes, axes = found.sizes.prod(1) * itemsize, len(mesh.shape)
    rank_of = {name: rank for rank, name in enumerate(mesh.devices)}
    ranks = np.array([rank_of.get(end.part.device, -1) for end in found.ends])
    is_outside = (ranks[found.sources] < 0) | (ranks[found.targets] < 0)
    # A transfer takes the slowest of the axes between its ends. The last column is for no link.
    columns = np.full(len(sizes), axes)
    for axis in sorted(range(axes), key=costs.links.__getitem__, reverse=True):
        along = np.unravel_index(ranks % len(mesh), mesh.shape)[axis]
        crosses = is_outside | (along[found.sources] != along[found.targets])
        columns[crosses & found.is_remote] = axis
    filled = np.zeros((len(ranks), axes + 1))
    np.add.at(filled, (found.targets, columns), sizes)
    seconds = (
        costs.exchange(sum(row), {axis: size for axis, size in enumerate(row[:-1]) if size})
        for row in set(map(tuple, filled.tolist()))
    )
    return max(seconds), int(sizes[found.is_remote].sum())


class _Timeline:
    """When each group of devices is done with its kernels so far, and when with its exchanges."""

    def __init__(self) -> None:
        self._computed: dict[Mesh | None, float] = defaultdict(float)
        self._sent: dict[Mesh | None, float] = defaultdict(float)
        self._waits: dict[int, list[tuple[Mesh | None, float]]] = defaultdict(list)
        self._start = 0.0  # of the times above

    def compute(self, group: Mesh | None, seconds: float) -> None:
        self._computed[group] += seconds

    def exchange(self, waits: Collection[tuple[Mesh | None, int]], seconds: float) -> None:
        """It starts once all its groups are there. Each waits for it before some position."""
        end = max(max(self._computed[x], self._sent[x]) for x, _ in waits) + seconds
        for group, position in waits:
            self._sent[group] = end
            self._waits[position].append((group, end))

    def reach(self, position: int) -> None:
        for group, end in self._waits.pop(position, ()):
            self._computed[group] = max(self._computed[group], end)

    def join(self) -> float:
        """Waits for all that has been started, and gives the time."""
        self._start += max((*self._computed.values(), *self._sent.values()), default=0)
        for table in (self._computed, self._sent, self._waits):
            table.clear()
        return self._start


def _priced(steps: Sequence[Step], peak: int, costs: CostModel) -> Prediction:
    exchange_cost = functools.cache(functools.partial(_exchange_cost, costs))
    work = functools.cache(lambda kernel: upper(operations(kernel)))
    timeline = _Timeline()
    collectives: dict[str, tuple[int, int]] = {}
    runs = [1]  # of a step in each of the loops that are open. One with a condition counts once
    for at, step in enumerate(steps):
        timeline.reach(at)
        if isinstance(step.call, LoopEdge):
            length = step.call.loop.counter.arg.name.length
            times = 1 if length is None else upper(length)
            runs = runs[:-1] if step.call.is_end else [*runs, runs[-1] * times]
            timeline.join()
        elif isinstance(step.call, Exchange):
            seconds, sent = exchange_cost(step.call, step.writes[0].dtype.itemsize)
            count, size = collectives.get(step.call.name, (0, 0))
            collectives[step.call.name] = count + runs[-1], size + runs[-1] * sent
            until = step.until if costs.overlaps else {}
            waits = [(x.device, max(until.get(x, 0), at + 1)) for x in step.arguments]
            timeline.exchange(waits, runs[-1] * seconds)
        elif isinstance(step.call, Copies):
            seconds = costs.kernel(0, 2 * sum(map(nbytes, step.writes)))
            timeline.compute(step.writes[0].device, runs[-1] * seconds)
        else:
            seeds = 2 * sum(nbytes(x) for x in step.seeds if x not in step.may_overwrite)
            arithmetic = work(step.call) * step.instances
            seconds = costs.kernel(arithmetic, traffic(step, step.call) + seeds)
            timeline.compute(step.writes[0].device, runs[-1] * seconds)
    moved = sum(size for _, size in collectives.values())
    return Prediction(timeline.join(), peak, moved, collectives)
