"""Linking: turns a schedule's steps into commands, which are kernel calls and copies.

An argument is a slot of the run's table plus an offset, never an address, so that commands can be
stored and used again. The table holds zero, then the addresses of the inputs, outputs and arenas,
then the variables. With two inputs and one output on one device:

    before:  t = kernel(input 0, input 1), with t at byte 64 of the arena
    after:   KernelCall(program, [(slot 4, 64), (slot 1, 0), (slot 2, 0)])

An exchange becomes a `Start` and `Wait`s where its back end overlaps. Where devices share the
host's memory, a kernel reads a peer's whole part in place, and nothing is copied.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from minitensor.base.origins import NOWHERE, Origin
from minitensor.codegen.loops.axes import count, extent, operations
from minitensor.engine import programs
from minitensor.engine.loops import SLOTS_PER_LOOP
from minitensor.engine.transfers import Transfer, copies, elements_sent, rows_of, transfers
from minitensor.errors import DeviceError
from minitensor.runtime.backend import backend_of
from minitensor.runtime.commands import (
    Command,
    Copy,
    KernelCall,
    Library,
    Loaded,
    Parts,
    Repeat,
    Start,
    Wait,
    Word,
)
from minitensor.runtime.storage import TensorSpec, parts_of
from minitensor.schedule.steps import (
    BOUNDS,
    LoopEdge,
    Region,
    Schedule,
    Sizes,
    Step,
    devices_of,
)
from minitensor.uop.bounds import ENDLESS
from minitensor.uop.index import footprint, is_dense
from minitensor.uop.kernel import Kernel, KernelKind, Program
from minitensor.uop.node import Dim, UOp, as_dim, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Coordinate, Copies, CounterArg, Exchange, Fixed
from minitensor.uop.rewrite import substitute, toposort


@dataclass(eq=False)
class Launch:
    """One step on all its devices, with what it adds to the counters."""

    name: str
    devices: tuple[str, ...]
    commands: list[Command] = field(default_factory=list)
    kernels: int = 0
    operations: int = 0
    memory: int = 0
    sent: int = 0
    origin: Origin = NOWHERE  # see Step
    opens: Repeat | None = None  # the loop that follows it, without its body
    closes: bool = False  # whether it is the last of a loop's body


@dataclass(frozen=True)
class Linked:
    launches: list[Launch]
    checking: int  # how many launches it takes until all indices have been checked
    outputs: Sequence[TensorSpec]
    donors: dict[int, int]  # see Schedule
    early: frozenset[int]
    arenas: Parts
    layout: tuple[Parts, ...]  # of the table: each input, each output, and the arenas
    lengths: tuple[Dim, ...] = ()  # of the loops


class _Call(NamedTuple):
    """What linking needs of a kernel's step, whatever its sizes."""

    program: Program | Kernel
    devices: tuple[str, ...]
    instances: list[tuple[tuple[UOp, ...], tuple[UOp, ...]]]  # their arguments and variables
    dense: frozenset[UOp]  # those variables that are sizes
    operations: Dim
    iterations: Dim


class Kernels:
    """The code and the work of the steps' kernels."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._loaded = _load_all(steps)
        self.libraries: dict[str, Library] = {x.module: code for x, code in self._loaded.values()}
        self._work: dict[object, tuple[Dim, Dim]] = {}
        self._calls = {x: self._call(x, x.call) for x in steps if isinstance(x.call, Kernel)}

    def call(self, step: Step, kernel: Kernel) -> _Call:
        return self._calls.get(step) or self._call(step, kernel)

    def _call(self, step: Step, kernel: Kernel) -> _Call:
        devices, instances = devices_of(step.writes[0]), list(step.by_instance())
        values, variables = instances[0]
        dense = {at: x for at, x in enumerate(variables, len(values)) if is_dense(x)}
        if (key := (kernel, *dense.items())) not in self._work:
            loops = map(extent, kernel.rows + kernel.columns)
            counts = [as_index(n) for n in (operations(kernel), footprint(loops))]
            given = {x: dense[x.arg.name] for x in toposort(counts) if x.op is Ops.VAR}
            work, rounds = map(as_dim, substitute(counts, given))
            self._work[key] = work, rounds
        loaded = self._loaded.get((kernel, devices[0]))
        program, sizes = loaded.program if loaded else kernel, filter(is_dense, step.variables)
        return _Call(program, devices, instances, frozenset(sizes), *self._work[key])


def link(
    schedule: Schedule,
    kernels: Kernels,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> Linked:
    linker = _Linker(schedule, kernels, inputs, outputs)
    launches = list(map(linker.launch, schedule.steps, itertools.count()))
    for launch, step in zip(launches, schedule.steps, strict=True):
        launch.origin = step.origin
    checking = max((at + 1 for at, step in enumerate(schedule.steps) if step.checks), default=0)
    donors = usable_donors(schedule, inputs, outputs)
    arenas = tuple((device, size) for (device, _), size in schedule.arena_bytes.items())
    layout = (*map(parts_of, (*inputs, *outputs)), arenas)
    lengths = tuple(linker.lengths)
    return Linked(launches, checking, outputs, donors, schedule.early, arenas, layout, lengths)


def usable_donors(
    schedule: Schedule, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[int, int]:
    offers = schedule.donors.items()
    return {at: donor for at, donor in offers if parts_of(outputs[at]) == parts_of(inputs[donor])}


def _load_all(steps: Sequence[Step]) -> dict[tuple[Kernel, str], Loaded]:
    """Each kernel's program, by the first device of its group."""
    wanted: dict[str, list[Kernel]] = defaultdict(list)
    for step in steps:
        if isinstance(step.call, Kernel):
            wanted[devices_of(step.writes[0])[0]].append(step.call)
    return {
        (kernel, device): loaded
        for device, kernels in wanted.items()
        if backend_of(device).runs_here
        for kernel, loaded in programs.load(kernels, device).items()
    }


class _Linker:
    def __init__(
        self,
        schedule: Schedule,
        kernels: Kernels,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
    ) -> None:
        self._places, self._sizes, self._kernels = schedule.places, schedule.sizes, kernels
        slots = itertools.count(1)
        self._slots = {
            (region, position, device): next(slots)
            for region, specs in ((Region.INPUT, inputs), (Region.OUTPUT, outputs))
            for position, spec in enumerate(specs)
            for device in spec.sharding.mesh.devices
        }
        for device, number in schedule.arena_bytes:
            self._slots[Region.ARENA, number, device] = next(slots)
        self._counters: dict[CounterArg, int] = {}  # the first of each loop's slots
        self.lengths: list[Dim] = []
        for edge in (x.call for x in schedule.steps if isinstance(x.call, LoopEdge)):
            if not edge.is_end:
                self._counters[edge.loop.counter.arg.name], *_ = itertools.islice(
                    slots, SLOTS_PER_LOOP
                )
                length = _most_iterations(edge)
                self.lengths.append(self._sizes(length) if is_dense(length) else length)
        self._first_variable = next(slots)
        self._schedule = schedule
        self._waits: dict[int, list[Wait]] = defaultdict(list)  # by the step that they come before
        self._in_place: dict[tuple[UOp, str], Word] = {}  # targets that are read at their source

    def _address(self, value: UOp, device: str, offset: int = 0) -> Word:
        if self._in_place and (word := self._in_place.get((value, device))):
            return word[0], word[1] + offset
        region, number, start = self._places[value]
        return self._slots[region, number, device], start + offset

    def _variable(self, variable: UOp, device: str) -> Word:
        name = variable.arg.name
        if isinstance(name, Coordinate):
            return 0, dict(name.by_device)[device]
        if isinstance(name, CounterArg):
            return self._counters[name], 0
        if isinstance(name, Fixed):
            return 0, name.value
        return self._first_variable + name, 0

    def _seeding(self, step: Step) -> list[Command]:
        nbytes = self._sizes.nbytes
        return _copying(
            [
                Copy(on, on, self._address(output, on), self._address(seed, on), nbytes(output))
                for output, seed in step.seeds.items()
                for on in devices_of(output)
            ]
        )

    def launch(self, step: Step, at: int) -> Launch:
        if isinstance(step.call, LoopEdge):
            launch = self.loop_edge(step, step.call)
        elif isinstance(step.call, Exchange):
            launch = self.exchange(step, step.call, at)
        elif isinstance(step.call, Copies):
            launch = self.local_copies(step, step.call)
        else:
            launch = self.kernel(step, step.call)
        launch.commands[:0] = self._waits.pop(at, ())
        return launch

    def loop_edge(self, step: Step, edge: LoopEdge) -> Launch:
        devices = tuple(dict.fromkeys(name for x in step.writes for name in devices_of(x)))
        launch = Launch("loop_end" if edge.is_end else "loop_start", devices, closes=edge.is_end)
        # The copies of one command are made by one back end.
        for backend in dict.fromkeys(map(backend_of, devices)):
            own = {
                x: seed for x, seed in step.seeds.items() if backend_of(devices_of(x)[0]) is backend
            }
            launch.commands += (
                self._seeding(replace(step, seeds=own)) if backend.holds_values else []
            )
        if not edge.is_end:
            slot, condition = self._counters[counter := edge.loop.counter.arg.name], None
            if counter.length is None:
                flag = next(x for x in edge.loop.carries if x.arg.position == 0)
                if backend_of(device := devices_of(flag)[0]).holds_values:
                    condition = device, self._address(flag, device)
            launch.opens = Repeat([], slot, slot + 1, slot + 2, counter.reverse, condition)
        return launch

    def kernel(self, step: Step, kernel: Kernel) -> Launch:
        program, devices, instances, dense, *counts = self._kernels.call(step, kernel)
        commands, sizes = list[Command](), self._sizes
        if backend_of(devices[0]).holds_values:
            commands += self._seeding(step) if step.seeds else ()
            arguments = [
                [self._address(value, device) for value in values]
                + [(0, sizes(x)) if x in dense else self._variable(x, device) for x in variables]
                for values, variables in instances
                for device in devices
            ]
            commands.append(KernelCall(program, devices * step.instances, arguments, step.checks))
        arithmetic, rounds = map(sizes, counts)
        each = (1, arithmetic * step.instances, _traffic(step, kernel, rounds, sizes))
        kernels, work, memory = (figure * len(devices) for figure in each)
        return Launch(kernel.name, devices, commands, kernels, work, memory)

    def local_copies(self, step: Step, call: Copies) -> Launch:
        devices, itemsize = devices_of(step.writes[0]), step.writes[0].dtype.itemsize
        moves, size = [], 0
        for move in call.moves:
            target, source = step.writes[move.target], step.arguments[move.source]
            for to, start, *extents in rows_of(move, itemsize, self._sizes):
                size += extents[0] * extents[1]
                for on in devices if backend_of(devices[0]).holds_values else ():
                    ends = self._address(target, on, to), self._address(source, on, start)
                    moves.append(Copy(on, on, *ends, *extents))
        count = len(devices)
        return Launch(call.name, devices, _copying(moves), count, memory=2 * size * count)

    def exchange(self, step: Step, exchange: Exchange, at: int) -> Launch:
        itemsize = step.writes[0].dtype.itemsize
        devices = tuple(part.device for parts in exchange.targets for part in parts)
        launch = Launch(exchange.name, devices, sent=elements_sent(exchange) * itemsize)
        if not (backend := backend_of(devices[0])).holds_values:
            return launch
        if not (sender := backend_of(first := exchange.sources[0][0].device)).holds_values:
            raise DeviceError(f"{first} holds no values to copy to {devices[0]}")
        moves = []
        for transfer in transfers(exchange):
            source, target = (step.arguments[end.argument] for end in transfer[:2])
            origin, goal = transfer.source.part.device, transfer.target.part.device
            if 0 in target.shape:  # nothing reads it; see `per_device.py`
                continue
            if backend.in_host_memory and sender.in_host_memory and self._can_lend(step, transfer):
                self._in_place[target, goal] = self._address(source, origin)
                continue
            for to, start, *extents in copies(transfer, itemsize):
                ends = self._address(target, goal, to), self._address(source, origin, start)
                moves.append(Copy(goal, origin, *ends, *extents))
        launch.commands = _copying(moves)
        if launch.commands and step.until and backend.overlaps and backend is sender:
            launch.commands = [Start(at, cast(list[Copy], launch.commands[0]))]
            for until, group in dict.fromkeys((n, devices_of(x)) for x, n in step.until.items()):
                if until == at:
                    launch.commands.append(Wait(at, group))
                else:
                    self._waits[until].append(Wait(at, group))
        return launch

    def _can_lend(self, step: Step, transfer: Transfer) -> bool:
        """Whether a target is all of one source, which outlasts the kernels that read it."""
        source, target = (step.arguments[end.argument] for end in transfer[:2])
        return (
            transfer.source.part.box == transfer.target.part.box
            and target in self._last_kernels
            and self._last_kernels[target] <= step.until.get(source, -1)
        )

    @functools.cached_property
    def _last_kernels(self) -> dict[UOp, int]:
        """For each value that only kernels read, the position of the last."""
        last, others = {}, {part for root in self._schedule.roots for part in root}
        for at, step in enumerate(self._schedule.steps):
            last.update(dict.fromkeys(step.reads, at))
            others.update(() if isinstance(step.call, Kernel) else step.reads)
        return {value: at for value, at in last.items() if value not in others}


def _most_iterations(edge: LoopEdge) -> Dim:
    """A device that holds no values cannot test a condition, and counts one iteration."""
    if (length := edge.loop.counter.arg.name.length) is not None:
        return cast(Dim, length)
    return ENDLESS if backend_of(devices_of(edge.loop.carries[0])[0]).holds_values else 1


def _copying(moves: list[Copy]) -> list[Command]:
    needed = [move for move in moves if move.to != move.start]
    return [needed] if needed else []


def traffic(step: Step, kernel: Kernel) -> int:
    """The bytes that a kernel touches: of each buffer, at most an element per iteration."""
    return _traffic(step, kernel, count(kernel.rows + kernel.columns), BOUNDS)


def _traffic(step: Step, kernel: Kernel, rounds: int, sizes: Sizes) -> int:
    if kernel.kind is KernelKind.CUSTOM:
        return 0 if kernel.is_rare else sum(map(sizes.nbytes, step.arguments))
    return sum(min(sizes.nbytes(x), rounds * x.dtype.itemsize) for x in step.arguments)
