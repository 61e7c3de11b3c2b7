"""Links a schedule into the tables that the native runner walks.

Every argument of every call is a slot of the run's table plus a constant. The table holds zero,
the addresses of the inputs, outputs and arenas, and the variables' values.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from minitensor.codegen.axes import count, operations
from minitensor.engine import programs
from minitensor.engine.transfers import Copy, copies, elements_sent, transfers
from minitensor.errors import DeviceError
from minitensor.mesh import device_kind
from minitensor.runtime import pool
from minitensor.runtime.storage import Spec
from minitensor.schedule.steps import Region, Schedule, Step, devices_of, nbytes
from minitensor.uop.node import UOp
from minitensor.uop.records import Coordinate, Exchange, Family, Fixed, Kernel

Word = tuple[int, int]  # a slot and a constant

_COPY_BYTES_PER_PART = 1 << 17


@dataclass
class Launch:
    """One step on all its devices, with what it adds to the counters."""

    name: str
    devices: tuple[str, ...]
    stages: range
    kernels: int = 0
    operations: int = 0
    memory: int = 0
    sent: int = 0


@dataclass
class Linked:
    # Per stage: function, first word, instances, words of each, most parts, parts per thread.
    stages: list[tuple[int, ...]] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    checking: int = 0  # how many launches it takes until all indices have been checked
    programs: list[programs.Loaded] = field(default_factory=list)


def link(schedule: Schedule, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Linked:
    linker = _Linker(schedule, inputs, outputs)
    for step in schedule.steps:
        first = len(linker.linked.stages)
        if isinstance(step.call, Exchange):
            launch = linker.exchange(step, step.call)
        else:
            launch = linker.kernel(step, step.call)
        launch.stages = range(first, len(linker.linked.stages))
        linker.linked.launches.append(launch)
        if step.checks:
            linker.linked.checking = len(linker.linked.launches)
    return linker.linked


def _runs(device: str) -> bool:
    return device_kind(device) != "NULL"


class _Linker:
    def __init__(self, schedule: Schedule, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        self.linked, self._places = Linked(), schedule.places
        self._operations: dict[Kernel, int] = {}
        self._loaded: dict[Kernel, programs.Loaded] = {}
        slots = itertools.count(1)
        self._slots = {
            (region, position, device): next(slots)
            for region, specs in ((Region.INPUT, inputs), (Region.OUTPUT, outputs))
            for position, spec in enumerate(specs)
            for device in spec.sharding.mesh.devices
        }
        self._arenas = {device: next(slots) for device in schedule.arena_bytes}
        self._first_variable = next(slots)

    def _address(self, value: UOp, device: str, offset: int = 0) -> Word:
        region, at = self._places[value]
        if region is Region.ARENA:
            return self._arenas[device], at + offset
        return self._slots[region, at, device], offset

    def _variable(self, variable: UOp, device: str) -> Word:
        name = variable.arg.name
        if isinstance(name, Coordinate):
            return 0, dict(name.by_device)[device]
        if isinstance(name, Fixed):
            return 0, name.value
        return self._first_variable + name, 0

    def _stage(self, function: int, instances: Sequence[Sequence[Word]], *parts: int) -> None:
        first, words = len(self.linked.words), len(instances[0])
        self.linked.stages.append((function, first, len(instances), words, *parts))
        self.linked.words.extend(word for instance in instances for word in instance)

    def _copy(self, moves: Sequence[tuple[UOp, str, UOp, str, Copy]]) -> None:
        """A stage of copies, each given as: target, its device, source, its device, bytes."""
        instances = [
            [self._address(target, to, copy.to), self._address(source, origin, copy.start)]
            + [(0, number) for number in copy[2:]]
            for target, to, source, origin, copy in moves
        ]
        if instances := [words for words in instances if words[0] != words[1]]:
            largest = max(copy.length * copy.rows for *_, copy in moves)
            self._stage(
                pool.library().address("copy"), instances, 1 + largest // _COPY_BYTES_PER_PART, 1
            )

    def kernel(self, step: Step, kernel: Kernel) -> Launch:
        devices = devices_of(step.writes[0])
        if kernel not in self._operations:
            self._operations[kernel] = operations(kernel)
        if _runs(devices[0]):
            if kernel not in self._loaded:
                self._loaded[kernel] = programs.load(kernel)
                self.linked.programs.append(self._loaded[kernel])
            program, function, _ = self._loaded[kernel]
            seeds = itertools.product(step.seeds.items(), devices)
            self._copy([(out, on, seed, on, Copy(0, 0, nbytes(out))) for (out, seed), on in seeds])
            instances = [
                [self._address(value, device) for value in step.arguments]
                + [self._variable(variable, device) for variable in step.variables]
                for device in devices
            ]
            self._stage(function, instances, program.max_parts, program.parts_per_thread)
        copies_of = len(devices)
        work = self._operations[kernel] * copies_of
        return Launch(
            kernel.name, devices, range(0), copies_of, work, _traffic(step, kernel) * copies_of
        )

    def exchange(self, step: Step, exchange: Exchange) -> Launch:
        itemsize = step.writes[0].dtype.itemsize
        devices = tuple(part.device for parts in exchange.targets for part in parts)
        if _runs(devices[0]):
            if not _runs(exchange.sources[0][0].device):
                raise DeviceError(f"a NULL device holds no values to copy to {devices[0]}")
            self._copy(
                [
                    (
                        *(step.arguments[transfer.target.argument], transfer.target.part.device),
                        *(step.arguments[transfer.source.argument], transfer.source.part.device),
                        copy,
                    )
                    for transfer in transfers(exchange)
                    for copy in copies(transfer, itemsize)
                ]
            )
        sent = elements_sent(exchange) * itemsize
        return Launch(exchange.name, devices, range(0), sent=sent)


def _traffic(step: Step, kernel: Kernel) -> int:
    """The bytes that a kernel touches: of each buffer, at most an element per iteration."""
    if kernel.family is Family.CUSTOM:
        return sum(map(nbytes, step.arguments))
    iterations = count(kernel.rows + kernel.columns)
    return sum(min(nbytes(value), iterations * value.dtype.itemsize) for value in step.arguments)
