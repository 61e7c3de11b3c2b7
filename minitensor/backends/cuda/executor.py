"""Gives a plan's commands to the GPUs, as chains of launches with copies between them.

The host waits for a plan's checks of indices, which come first, and for copies to itself.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from minitensor.backends.cuda.chain import Chain, Draft, Table, constant
from minitensor.backends.cuda.copies import Copies, Join
from minitensor.backends.cuda.driver import CopyNode, KernelNode
from minitensor.backends.cuda.gpu import Gpu, gpu_for, properties_of
from minitensor.runtime.commands import (
    Command,
    Copy,
    KernelCall,
    Library,
    Start,
    Wait,
    Word,
    self_contained,
)
from minitensor.uop.kernel import Program

_MOST_SCRATCH = 256 << 20  # bytes for all parts of a kernel together, where we choose how many
_LONGEST_COPY = 1 << 30  # in a graph, a copy is a row, and a row is shorter than 2 GB
_WARP = 32
_WARPS_PER_BLOCK = 4


_Step = Chain | Copies | Join


def _parts(program: Program) -> int:
    if program.interface.group_size or not program.scratch_bytes:
        return program.max_parts
    return min(program.max_parts, max(1, _MOST_SCRATCH // program.scratch_bytes))


def _grid(program: Program, device: str) -> tuple[int, int]:
    """How many blocks, and the threads in each."""
    parts = _parts(program)
    if program.interface.group_size:
        return parts, program.interface.group_size
    # A thread is a part. Where those are few, small blocks spread them over the multiprocessors.
    warps = math.ceil(parts / _WARP / properties_of(device).units)
    threads = _WARP * min(warps, _WARPS_PER_BLOCK)
    return math.ceil(parts / threads), threads


def _copy(move: Copy, offset: int) -> Draft:
    ends = [(slot, start + offset) for slot, start in (move.to, move.start)]
    length = min(move.length - offset, _LONGEST_COPY)
    return ends, lambda arguments, _: CopyNode(arguments, length)


def _abandon(steps: Sequence[_Step]) -> None:
    """The memory of what is in flight is about to be given back."""
    for copies in (x for x in steps if isinstance(x, Copies)):
        copies.abandon()


def _enqueue(steps: Sequence[_Step], table: Table) -> None:
    try:
        for step in steps:
            step.enqueue(table)
    except BaseException:
        _abandon(steps)
        raise


class CudaBatch:
    """It takes all that its kernels need when it is made, so that a run lacks no memory."""

    def __init__(self, commands: Sequence[Command], libraries: Mapping[str, Library]) -> None:
        self._libraries, self._table = libraries, Table()
        calls = {
            at: command for at, command in enumerate(commands) if isinstance(command, KernelCall)
        }
        sizes = Counter[str]()
        for call in calls.values():
            size = _parts(call.program) * call.program.scratch_bytes
            sizes |= Counter(dict.fromkeys(call.devices, size))
        self._scratch = {device: gpu_for(device).scratch(size) for device, size in sizes.items()}
        checking = {at: call for at, call in calls.items() if call.checks}
        self._checking = {gpu_for(device) for call in checking.values() for device in call.devices}
        middle = max(checking, default=-1) + 1
        self._checks = list(self._steps(self_contained(commands[:middle])))
        self._rest = list(self._steps(self_contained(commands[middle:])))
        self._gpus = {gpu for step in self._checks + self._rest for gpu in step.gpus}

    def _steps(self, commands: Sequence[Command]) -> Iterator[_Step]:
        drafts: dict[Gpu, list[Draft]] = defaultdict(list)
        started: dict[int, Copies] = {}
        for command in commands:
            if isinstance(command, KernelCall):
                for device, words in zip(command.devices, command.arguments, strict=True):
                    drafts[gpu_for(device)].append(self._kernel(command.program, device, words))
                continue
            if isinstance(command, Wait):
                if command.number in started:
                    gpus = tuple(map(gpu_for, command.devices))
                    yield from (Chain(gpu, drafts.pop(gpu)) for gpu in gpus if gpu in drafts)
                    yield Join(started[command.number], gpus)
                continue
            given = command.moves if isinstance(command, Start) else cast(list[Copy], command)
            moves = [move for move in given if move.length and move.rows]
            if all(move.to_device == move.from_device and move.rows == 1 for move in moves):
                for move in moves:
                    offsets = range(0, move.length, _LONGEST_COPY)
                    drafts[gpu_for(move.to_device)] += (_copy(move, at) for at in offsets)
            else:
                copies = Copies(moves)
                yield from (Chain(gpu, drafts.pop(gpu)) for gpu in copies.gpus if gpu in drafts)
                yield copies
                if isinstance(command, Start):
                    started[command.number] = copies
                else:
                    yield Join(copies, copies.gpus)
        yield from (Chain(*chain) for chain in drafts.items())

    def _kernel(self, program: Program, device: str, given: Sequence[Word]) -> Draft:
        gpu, interface = gpu_for(device), program.interface
        function = self._libraries[program.module].function(gpu, program)
        scratch = self._scratch[device].address if program.scratch_bytes else 0
        words = [given[at] for at in interface.buffers + interface.variables]
        words += map(constant, (scratch, gpu.status_address, _parts(program)))
        details = function, *_grid(program, device), interface.shared_bytes
        return words, lambda arguments, pointers: KernelNode(arguments, pointers, *details)

    def _status(self) -> int:
        return max([gpu.take_status() for gpu in self._checking], default=0)

    def run(self, table: Sequence[int]) -> int:
        (bound := self._table).load(table)
        try:
            for step in self._checks:
                step.prepare(bound)
            _enqueue(self._checks, bound)
            for step in self._rest:  # while the GPUs check
                step.prepare(bound)
        finally:  # even after Ctrl-C, or a later batch would be blamed for this one's index
            status = self._status() if self._checking else 0
        if not status and self._rest:
            _enqueue(self._rest, bound)
            for gpu in self._gpus:
                gpu.end_batch()
        return status

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        self._table.load(table)
        seconds = dict.fromkeys((gpu.name for gpu in self._gpus), 0.0)
        for steps in (self._checks, self._rest):
            try:
                for step in steps:
                    for device, took in step.timed(self._table).items():
                        seconds[device] += took
            except BaseException:
                _abandon(steps)
                raise
            finally:
                status = self._status()
            if status:
                break
        return status, seconds
