"""The executor for MPI workers. Commands are sent once, and then a run is one small message.

Each rank compiles and keeps its own share. Bytes go from worker to worker, and a device that is no
worker counts as rank 0's.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from minitensor import registry
from minitensor.backends.mpi import remote
from minitensor.backends.mpi.remote import is_worker
from minitensor.backends.mpi.world import names, world
from minitensor.base.mesh import device_kind, device_ordinal
from minitensor.base.selection import Selection
from minitensor.base.settings import BEAM, NOOPT, Context
from minitensor.engine import programs
from minitensor.engine.batches import Action, HostLoop, batches
from minitensor.runtime.backend import backend_of, toolchain_of, workers
from minitensor.runtime.block import Block
from minitensor.runtime.commands import (
    Batch,
    Command,
    Copy,
    KernelCall,
    Library,
    Parts,
    Repeat,
    Reserving,
    Word,
    devices_in,
    without_loops,
)
from minitensor.runtime.device import Device
from minitensor.runtime.storage import leased_block
from minitensor.uop.kernel import Kernel

# A rank's status and seconds, and for each loop the variable that counts its iterations.
_Answer = tuple[int, float, dict[int, int]]


def _rank(device: str) -> int:
    return device_ordinal(device) if is_worker(device) else 0


def _here(device: str) -> str:
    return world().device if is_worker(device) else device


def _crosses(command: Command) -> bool:
    """Whether it sends bytes from one rank to another, or may."""
    if isinstance(command, Repeat):
        return True
    moves = () if isinstance(command, KernelCall) else command
    return any(_rank(move.to_device) != _rank(move.from_device) for move in moves)


class WorkerBatch(Reserving):
    """The script's side. `layout` has the parts of each group of slots in the table."""

    is_atomic = True  # the ranks agree that all have their memory; a later failure ends the job

    def __init__(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> None:
        ranks = tuple(sorted({_rank(name) for command in commands for name in devices_in(command)}))
        self._chosen = Selection(ranks)
        self._alive = libraries  # rank 0 looks the script's own kernels up by their digest
        self._lease = remote.Lease(self._chosen)
        # One slot stands for all the workers' blocks of a group.
        self._sent = list(dict.fromkeys(slot for _, slot in _sources(layout)))
        self._first_variable = 1 + sum(map(len, layout))
        settings = {"NOOPT": NOOPT.value, "BEAM": BEAM.value}
        remote.command(self._chosen, _load, self._lease.number, commands, layout, ranks, settings)
        remote.command(self._chosen, _connect, self._lease.number)

    def reserve(self, addresses: Iterable[int]) -> None:
        table = [0, *addresses]
        words = [table[slot] for slot in self._sent]
        remote.command(self._chosen, _reserve, self._lease.number, words)

    def run(self, table: Sequence[int]) -> int:
        return self.timed(table)[0]

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        words = [table[slot] for slot in self._sent], table[self._first_variable :]
        answers = remote.command(self._chosen, _run, self._lease.number, *words)
        seconds = {
            f"WORKER:{rank}" if rank else "WORKER": took for rank, (_, took, _) in answers.items()
        }
        for variable, count in (x for *_, counts in answers.values() for x in counts.items()):
            cast(list[int], table)[self._first_variable + variable] = count
        return max(status for status, *_ in answers.values()), seconds


class _Slot(NamedTuple):
    device: str
    position: int  # in its group
    size: int


def _sources(layout: Sequence[Parts]) -> Iterable[tuple[_Slot, int]]:
    """Each slot of the table, and the one whose word is sent for it."""
    first = 1
    for parts in layout:
        lease = first + next((at for at, (name, _) in enumerate(parts) if is_worker(name)), 0)
        for at, (name, size) in enumerate(parts):
            yield _Slot(name, at, size), lease if is_worker(name) else first + at
        first += len(parts)


def _load(
    rank: int,
    lease: int,
    commands: Sequence[Command],
    layout: Sequence[Parts],
    ranks: tuple[int, ...],
    settings: Any,
) -> None:
    with Context(**settings):
        remote.held[lease] = _Share(commands, layout, ranks)


def _connect(rank: int, lease: int) -> None:
    """Apart from loading, which may fail on one rank while the others wait here."""
    for ranks in remote.held[lease].groups:
        world().communicator(ranks)


def _reserve(rank: int, lease: int, words: Sequence[int]) -> None:
    remote.held[lease].memory_for(words)


def _run(rank: int, lease: int, words: Sequence[int], variables: Sequence[int]) -> _Answer:
    return remote.held[lease].run(words, variables)  # type: ignore[no-any-return]


def _line_of(rank: int, moves: Sequence[Copy]) -> tuple[int, ...]:
    """The ranks that an exchange connects this one with: for a collective, its line of the mesh."""
    neighbours = defaultdict(set)
    for a, b in {(_rank(move.to_device), _rank(move.from_device)) for move in moves}:
        neighbours[a].add(b)
        neighbours[b].add(a)
    line, pending = {rank}, [rank]
    while pending:
        pending += (new := neighbours[pending.pop()] - line)
        line |= new
    return tuple(sorted(line))


class _Transfer(NamedTuple):
    sends: bool
    peer: int
    word: Word
    size: int


Stage = Callable[[Sequence[int]], int]
_STAGING = 1  # the slot of host memory for bytes that do not lie in one piece of it


class _Share:
    """What one rank does for a batch. Its table has zero, the staging memory, and what it uses."""

    def __init__(
        self, commands: Sequence[Command], layout: Sequence[Parts], ranks: tuple[int, ...]
    ) -> None:
        self._rank, self._ranks, self._staged = world().rank, ranks, 0
        self._slots = {0: 0, -1: _STAGING}  # its own, by the script's, which has none for staging
        self.groups = {ranks: None}  # in the order in which all ranks meet them
        self._stages: list[Stage] = []
        self._libraries: dict[str, Library] = {}
        self._pending: list[Command] = []
        own = [
            x
            for x in without_loops(commands)
            if isinstance(x, KernelCall) and self._rank in map(_rank, x.devices)
        ]
        self._loaded = programs.load(
            [x.program for x in own if isinstance(x.program, Kernel)], world().device
        )

        self._iterations: set[int] = set()  # of its own slots, those in which loops count
        self._add(commands)
        self._flush()

        sources = list(_sources(layout))
        sent = {slot: at for at, slot in enumerate(dict.fromkeys(slot for _, slot in sources))}
        # Each slot of its own, with the position of what fills it among the words or variables.
        self._memory: list[tuple[int, _Slot, int]] = []
        self._variables: list[tuple[int, int]] = []
        for slot, own_slot in self._slots.items():
            if slot > len(sources):
                self._variables.append((own_slot, slot - 1 - len(sources)))
            elif slot > 0:
                part, source = sources[slot - 1]
                self._memory.append((own_slot, part, sent[source]))

    def _add(self, commands: Sequence[Command]) -> None:
        checks = [at for at, x in enumerate(commands) if isinstance(x, KernelCall) and x.checks]
        is_unsure = False  # whether a rank may have failed a check without the others knowing
        for at, command in enumerate(commands):
            if isinstance(command, KernelCall):
                self._call(command)
                is_unsure |= command.checks
            if is_unsure and (_crosses(command) or at == checks[-1]):
                self._flush(agrees=True)
                is_unsure = False
            if isinstance(command, Repeat):
                self._repeat(command)
            elif isinstance(command, list):
                self._moves(command)

    def _repeat(self, loop: Repeat) -> None:
        """A loop that needs no other rank goes whole to this one's executor."""
        slots = loop.counter, loop.iterations, loop.length
        counter, iterations, length = (self._word((slot, 0))[0] for slot in slots)
        own = Repeat([], counter, iterations, length, loop.reverse)
        if loop.condition is not None and _rank(device := loop.condition[0]) == self._rank:
            own = own._replace(condition=(_here(device), self._word(loop.condition[1])))
        self._iterations.add(own.iterations)
        self._flush()
        outer, self._stages = self._stages, []
        self._add(loop.body)
        is_shared = loop.condition is not None and len(self._ranks) > 1
        if self._stages or is_shared:
            self._flush()
            agree = functools.partial(_greatest, self._ranks) if is_shared else None
            outer.append(HostLoop(own, list(map(Action, self._stages)), agree=agree).run)
        else:
            self._pending = [own._replace(body=self._pending)]
        self._stages = outer

    def _word(self, word: Word) -> Word:
        return self._slots.setdefault(word[0], len(self._slots)), word[1]

    def _call(self, call: KernelCall) -> None:
        own = [
            (_here(name), list(map(self._word, words)))
            for name, words in zip(call.devices, call.arguments, strict=True)
            if _rank(name) == self._rank
        ]
        if own:
            devices, program = tuple(name for name, _ in own), call.program
            if isinstance(program, Kernel):
                program, library = self._loaded[program]
            else:
                library = programs.library_of(program.module, toolchain_of(devices[0]))
            self._libraries[program.module] = library
            self._pending.append(
                KernelCall(program, devices, [words for _, words in own], call.checks)
            )

    def _local(self, moves: Iterable[Copy]) -> None:
        by_ends = defaultdict(list)
        for move in moves:
            by_ends[device_kind(move.to_device), device_kind(move.from_device)].append(move)
        self._pending += by_ends.values()

    def _moves(self, moves: Sequence[Copy]) -> None:
        local: list[Copy] = []
        crossing: dict[tuple[bool, int], list[Copy]] = defaultdict(list)  # by `sends` and `peer`
        for move in moves:
            to, source = _rank(move.to_device), _rank(move.from_device)
            if self._rank in (to, source):
                own = move._replace(
                    to_device=_here(move.to_device),
                    from_device=_here(move.from_device),
                    to=self._word(move.to) if to == self._rank else move.to,
                    start=self._word(move.start) if source == self._rank else move.start,
                )
                if to == source:
                    local.append(own)
                elif source == self._rank:
                    crossing[True, to].append(own)
                else:
                    crossing[False, source].append(own)

        transfers, unpacking, used = [], [], 0
        for (sends, peer), parts in crossing.items():
            size, first = sum(move.length * move.rows for move in parts), parts[0]
            device, word = (
                (first.from_device, first.start) if sends else (first.to_device, first.to)
            )
            if size == first.length and backend_of(device).in_host_memory:
                transfers.append(_Transfer(sends, peer, word, size))
                continue
            transfers.append(_Transfer(sends, peer, (_STAGING, used), size))
            for move in parts:
                staged, step = (_STAGING, used), move.length
                if sends:
                    local.append(move._replace(to_device=registry.HOST, to=staged, to_step=step))
                else:
                    unpacked = move._replace(
                        from_device=registry.HOST, start=staged, from_step=step
                    )
                    unpacking.append(unpacked)
                used += move.length * move.rows
        self._staged = max(self._staged, used)
        self._local(local)
        if transfers:
            self._flush()
            self.groups[line := _line_of(self._rank, moves)] = None
            self._stages.append(lambda table: _exchange(line, transfers, table))
            self._local(unpacking)

    def _flush(self, agrees: bool = False) -> None:
        """Makes a stage of what is pending. If it `agrees`, all ranks then get the same status."""
        own: list[Batch] = batches(self._pending, self._libraries)
        self._pending = []

        def stage(table: Sequence[int]) -> int:
            status = next(filter(None, (batch.run(table) for batch in own)), 0)
            return _greatest(self._ranks, status) if agrees else status

        if own or agrees:
            self._stages.append(stage)

    def memory_for(self, words: Sequence[int]) -> tuple[list[int], Block]:
        """A table with all but the variables, and the staging memory that it points to."""
        table, staging = [0] * len(self._slots), Block(None, self._staged)
        table[_STAGING] = staging.address
        for own, slot, at in self._memory:
            if is_worker(slot.device):
                table[own] = leased_block(workers(), words[at], slot.position, slot.size).address
            else:
                table[own] = words[at]
        return table, staging

    def run(self, words: Sequence[int], variables: Sequence[int]) -> _Answer:
        started = perf_counter()
        try:
            table, staging = self.memory_for(words)
        except Exception:
            _greatest(self._ranks, 1)
            raise
        if _greatest(self._ranks, 0):  # another rank is out of memory, and says so
            return 0, 0.0, {}
        for own, at in self._variables:
            table[own] = variables[at]
        try:
            status = next(filter(None, (stage(table) for stage in self._stages)), 0)
            Device[world().device].synchronize()
        except Exception as error:  # the others are waiting for this rank's data
            world().abort(f"WORKER:{self._rank} failed in the middle of a step: {error}")
        del staging
        counts = {at: table[own] for own, at in self._variables if own in self._iterations}
        return status, perf_counter() - started, counts


def _greatest(ranks: tuple[int, ...], value: int) -> int:
    if len(ranks) == 1:
        return value
    job, values = world(), np.array([value], np.int64)
    request = job.communicator(ranks).Iallreduce(job.mpi.IN_PLACE, values, job.mpi.MAX)
    job.wait(request.Test, lambda: f"one of {names([x for x in ranks if x != job.rank])}")
    return int(values[0])


def _exchange(line: tuple[int, ...], transfers: Sequence[_Transfer], table: Sequence[int]) -> int:
    job, requests = world(), []
    communicator, memory = job.communicator(line), job.mpi.buffer.fromaddress
    for sends, peer, (slot, offset), size in transfers:
        start = communicator.Isend if sends else communicator.Irecv
        data = [memory(table[slot] + offset, size), job.mpi.BYTE]
        requests.append((peer, start(data, line.index(peer))))
    job.finish(requests)
    return 0
