"""The executor for MPI workers. Commands are sent once, and then a run is one small message.

Each rank compiles and keeps its own share. Bytes go from worker to worker, and a device that is no
worker counts as rank 0's. A rank starts its messages without blocking, goes on with its kernels,
and stops only at the waits that name it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

from minitensor import registry
from minitensor.backends.mpi import remote
from minitensor.backends.mpi.remote import is_worker
from minitensor.backends.mpi.transport import Tag, Transfer
from minitensor.backends.mpi.world import world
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
    Start,
    Wait,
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
    """Whether it involves another rank, or may."""
    if isinstance(command, Repeat | Start | Wait):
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


def _reserve(rank: int, lease: int, words: Sequence[int]) -> None:
    remote.held[lease].memory_for(words)


def _run(rank: int, lease: int, words: Sequence[int], variables: Sequence[int]) -> _Answer:
    return remote.held[lease].run(words, variables)  # type: ignore[no-any-return]


class _Message(NamedTuple):
    sends: bool
    peer: int
    word: Word
    size: int


class _Started(NamedTuple):
    """An exchange that a rank has yet to wait for."""

    staged: range  # the bytes of staging memory that it holds
    unpacking: list[Copy]


Stage = Callable[[Sequence[int]], int]
_STAGING = 1  # the slot of host memory for bytes that do not lie in one piece of it
_AT_ONCE = -1  # the number of an exchange that is awaited as soon as it has started


def _in_one_piece(moves: Sequence[Copy], sends: bool) -> Word | None:
    """Where the bytes of a message lie, if MPI can take them as they are."""
    move, *others = moves
    device, word = (move.from_device, move.start) if sends else (move.to_device, move.to)
    return word if not others and move.rows == 1 and backend_of(device).in_host_memory else None


class _Share:
    """What one rank does for a batch. Its table has zero, the staging memory, and what it uses."""

    def __init__(
        self, commands: Sequence[Command], layout: Sequence[Parts], ranks: tuple[int, ...]
    ) -> None:
        self._rank, self._ranks, self._staged = world().rank, ranks, 0
        self._slots = {0: 0, -1: _STAGING}  # its own, by the script's, which has none for staging
        self._started: dict[int, _Started] = {}  # by number, while the stages are made
        self._in_flight: dict[int, list[Transfer]] = {}  # and while they run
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
            elif isinstance(command, Start):
                self._start(*command)
            elif isinstance(command, Wait) and self._rank in map(_rank, command.devices):
                self._wait(command.number)
            elif isinstance(command, list):
                self._start(_AT_ONCE, command)
                self._wait(_AT_ONCE)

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

    def _start(self, number: int, moves: Sequence[Copy]) -> None:
        """One message goes to each peer, and one comes from it."""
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

        direct = {key: _in_one_piece(parts, sends=key[0]) for key, parts in crossing.items()}
        sizes = {key: sum(x.length * x.rows for x in parts) for key, parts in crossing.items()}
        room = self._staging_room(sum(size for key, size in sizes.items() if not direct[key]))
        messages, packing, unpacking, used = [], [], [], room.start
        for key, parts in crossing.items():
            messages.append(_Message(*key, direct[key] or (_STAGING, used), sizes[key]))
            for move in () if direct[key] else parts:
                at, step = (_STAGING, used), move.length
                if messages[-1].sends:
                    packing.append(move._replace(to_device=registry.HOST, to=at, to_step=step))
                else:
                    unpacking.append(
                        move._replace(from_device=registry.HOST, start=at, from_step=step)
                    )
                used += move.length * move.rows
        if messages:
            self._local(packing)
            self._flush()
            self._stages.append(functools.partial(self._begin, number, sorted(messages)))
            self._started[number] = _Started(room, unpacking)
        self._local(local)

    def _staging_room(self, size: int) -> range:
        """The first gap between what the exchanges in flight hold."""
        start = 0
        for held in sorted((x.staged for x in self._started.values()), key=lambda x: x.start):
            start = start if start + size <= held.start else max(start, held.stop)
        self._staged = max(self._staged, start + size)
        return range(start, start + size)

    def _wait(self, number: int) -> None:
        if (started := self._started.pop(number, None)) is not None:
            self._flush()
            self._stages.append(functools.partial(self._finish, number))
            self._local(started.unpacking)

    def _begin(self, number: int, messages: Sequence[_Message], table: Sequence[int]) -> int:
        transport = world().transport
        self._in_flight[number] = []
        for sends, peer, (slot, offset), size in messages:
            memory = transport.mpi.buffer.fromaddress(table[slot] + offset, size)
            begin = transport.send if sends else transport.receive
            self._in_flight[number] += begin(memory, peer, Tag.DATA)
        return 0

    def _finish(self, number: int, table: Sequence[int]) -> int:
        world().transport.finish(self._in_flight.pop(number))
        return 0

    def _flush(self, agrees: bool = False) -> None:
        """Makes a stage of what is pending. If it `agrees`, all ranks then get the same status."""
        own: list[Batch] = batches(self._pending, self._libraries)
        self._pending = []

        def stage(table: Sequence[int]) -> int:
            if self._in_flight:
                world().transport.keep_moving(itertools.chain(*self._in_flight.values()))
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
        try:
            table, staging = self.memory_for(words)
        except BaseException:
            with self._with_the_others():
                _greatest(self._ranks, 1)
            raise
        with self._with_the_others():
            if _greatest(self._ranks, 0):  # another rank is out of memory, and says so
                return 0, 0.0, {}
            started = perf_counter()  # only now, since another rank may have been slow to wake
            for own, at in self._variables:
                table[own] = variables[at]
            status = next(filter(None, (stage(table) for stage in self._stages)), 0)
            for number in list(self._in_flight):  # only after a check that failed
                self._finish(number, table)
            Device[world().device].synchronize()
        del staging
        counts = {at: table[own] for own, at in self._variables if own in self._iterations}
        return status, perf_counter() - started, counts

    @contextlib.contextmanager
    def _with_the_others(self) -> Iterator[None]:
        """A rank that left would keep the others waiting, and free memory that messages point to.

        So any exception ends the job. On rank 0, one may also come from a signal's handler.
        """
        try:
            yield
        except KeyboardInterrupt:  # which ends the job in any command
            raise
        except BaseException as error:
            reason = f"{type(error).__name__}: {error}"
            world().transport.abort(f"WORKER:{self._rank} failed in the middle of a step: {reason}")


def _greatest(ranks: tuple[int, ...], value: int) -> int:
    return world().transport.greatest(ranks, value)
