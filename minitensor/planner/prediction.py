"""What a training step would cost, from its real schedule. Nothing is compiled or allocated."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minitensor.base.mesh import DeviceLike, Mesh, to_mesh
from minitensor.base.observers import unwatched
from minitensor.codegen.loops.axes import operations
from minitensor.engine.compile import scheduled
from minitensor.engine.graph import Graph, build
from minitensor.engine.link import traffic, usable_donors
from minitensor.engine.transfers import elements_sent, transfers
from minitensor.engine.values import bare, storage_of
from minitensor.errors import ShardingError
from minitensor.nn.optim import Optimizer
from minitensor.nn.state import get_parameters
from minitensor.planner.dry_run import Rehearsal
from minitensor.planner.machine import Machine
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.storage import Spec, parts_of
from minitensor.schedule.steps import Step, nbytes
from minitensor.tensor import Tensor
from minitensor.uop.records import Exchange


@dataclass(frozen=True)
class Prediction:
    """For the loss, its backward pass and the optimizer's step, on the busiest device."""

    step_seconds: float
    peak_bytes: int
    bytes_moved: int  # by all devices
    collectives: Mapping[str, tuple[int, int]]  # by name: how many there are, and their bytes

    def __str__(self) -> str:
        lines = [
            f"{name}: {n} in a step, {amount(size)}" for name, (n, size) in self.collectives.items()
        ]
        lines.append(
            f"predicted: {self.step_seconds * 1e3:.4g} ms a step, {amount(self.peak_bytes)} a "
            f"device at the peak, {amount(self.bytes_moved)} moved"
        )
        return "\n".join(lines)


def amount(size: float) -> str:
    power = min(4, int(math.log(max(size, 1), 1000)))
    return f"{size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def checked_loss(name: str, loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ShardingError(
            f"{name}: loss_fn must return a tensor of one element, not {loss!r:.80}"
        )
    return loss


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
    return rehearse(model, lambda: loss_fn, example_inputs, optimizer, machine or Machine())


def rehearse(
    model: Any,
    prepare: Callable[[], Callable[..., Tensor]],
    inputs: Sequence[Any],
    optimizer: Optimizer | None,
    machine: Machine,
    devices: DeviceLike = None,
) -> Prediction:
    """`prepare` may shard the model, which is undone, and gives the loss function."""
    with Rehearsal(model) as rehearsal:
        loss_fn, held = prepare(), get_parameters([model, optimizer, inputs])
        meshes = [to_mesh(tensor.uop.device) for tensor in held]
        if optimizer is not None:
            optimizer._follow_parameters()
        rehearsal.settle()
        loss = checked_loss("predict", loss_fn(*inputs))
        if loss.requires_grad:
            loss.backward()
        if optimizer is not None:
            optimizer.step()
        cells = rehearsal.values
        changed = [cell for cell, value in cells.items() if cell.uop is not value]
        grads = [cell.grad._own for cell in cells if cell.grad is not None]
        graph = Graph([bare(cell.uop) for cell in (loss._own, *grads, *changed)])
        replaced = {storage_of(cells[cell]) for cell in changed}
        resident = {storage_of(value) for value in cells.values()}

    with LOCK, unwatched():
        schedule, outputs = scheduled(build(graph.structure, {}))
    storages = [node.memory for node in graph.inputs]
    donors = usable_donors(schedule, [storage.spec for storage in storages], outputs)
    specs = [storage.spec for storage in {*storages, *resident} if storage is not None]
    specs += [
        x
        for at, x in enumerate(outputs)
        if at not in donors or storages[donors[at]] not in replaced
    ]
    mesh = max(meshes, key=len, default=to_mesh(None)) if devices is None else to_mesh(devices)
    return _priced(schedule.steps, _peak(specs, schedule.arena_bytes), machine, mesh)


def _peak(specs: Sequence[Spec], arenas: Mapping[tuple[str, int], int]) -> int:
    held: Counter[str] = Counter()
    for spec, count in Counter(specs).items():
        held.update({device: size * count for device, size in parts_of(spec)})
    for (device, _), size in arenas.items():
        held[device] += size
    return max(held.values())


def _priced(steps: Sequence[Step], peak: int, machine: Machine, mesh: Mesh) -> Prediction:
    links = machine._links(mesh)
    places = {name: mesh.coordinates(rank) for rank, name in enumerate(mesh.devices)}

    @functools.cache
    def link(a: str, b: str) -> tuple[float, float]:
        """The slowest that lies between two devices."""
        if a not in places or b not in places:
            return min(links)
        return min(x for x, i, j in zip(links, places[a], places[b], strict=True) if i != j)

    @functools.cache
    def exchange_seconds(exchange: Exchange, itemsize: int) -> float:
        taken: dict[str, float] = defaultdict(float)
        latency = 0.0
        for source, target, box in transfers(exchange):
            size, here = math.prod(n for _, n in box) * itemsize, target.part.device
            taken[here] += 2 * size / machine.memory_bandwidth
            if source.part.device != here:
                bandwidth, delay = link(source.part.device, here)
                taken[here] += size / bandwidth
                latency = max(latency, delay)
        return latency + max(taken.values(), default=0)

    work = functools.cache(operations)
    waited = 0.0
    busy: dict[Mesh | None, float] = defaultdict(float)  # groups of devices compute side by side
    collectives: dict[str, tuple[int, int]] = {}
    for step in steps:
        if isinstance(step.call, Exchange):
            itemsize = step.writes[0].dtype.itemsize
            count, size = collectives.get(step.call.name, (0, 0))
            collectives[step.call.name] = count + 1, size + elements_sent(step.call) * itemsize
            waited += max(busy.values(), default=0) + exchange_seconds(step.call, itemsize)
            busy.clear()
        else:
            seeds = 2 * sum(nbytes(x) for x in step.seeds if x not in step.may_overwrite)
            seconds = machine._kernel_seconds(work(step.call), traffic(step, step.call) + seeds)
            busy[step.writes[0].device] += seconds
    moved = sum(size for _, size in collectives.values())
    return Prediction(waited + max(busy.values(), default=0), peak, moved, collectives)
