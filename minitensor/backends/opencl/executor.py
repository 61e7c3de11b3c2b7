"""Runs an executable's kernel launches and copies, by putting them into OpenCL queues.

Each device has a queue for its kernels and one for its exchanges. Both run in order, with events
between them. The host waits only for the kernels that check indices, which come first, for copies
to or from itself, and when it is several batches ahead.
"""

from __future__ import annotations

import contextlib
import struct
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from minitensor.backends.opencl.driver import (
    Queue,
    api,
    buffers,
    driver,
    making_room,
    queue_for,
    reporting,
    take_status,
)
from minitensor.runtime.allocator import host_array
from minitensor.runtime.backend import backend_of, target_of
from minitensor.runtime.commands import (
    Command,
    Copy,
    KernelCall,
    Library,
    Start,
    Wait,
    Word,
    devices_in,
)
from minitensor.uop.kernel import Program

_MOST_SCRATCH = 128 << 20  # bytes for all parts of a kernel together
_PARTS_PER_UNIT = 8
_BATCHES_AHEAD = 4  # of the devices, so that a loop which reads nothing cannot fill the memory

_long = struct.Struct("q").pack
_unfinished: deque[Any] = deque()  # the last event of each recent batch


def _parts(program: Program, device: str) -> int:
    if program.interface.group_size:
        return program.max_parts
    most = min(program.max_parts, max(1, _MOST_SCRATCH // max(program.scratch_bytes, 1)))
    if target_of(device).group_size:
        return most
    # Scratch memory belongs to a part here, not to a thread, so more parts would find it cold.
    units: int = driver().devices[0].max_compute_units
    each = 1 if program.scratch_bytes else min(_PARTS_PER_UNIT, program.cheap_parts // units)
    return min(most, units * max(each, 1))


class _Launch:
    def __init__(self, program: Program, kernel: Any, device: str, words: Sequence[Word]) -> None:
        self._kernel, self._queue, interface = kernel, queue_for(device), program.interface
        self._buffers = [words[at][0] for at in interface.buffers]
        self._variables = [words[at] for at in interface.variables]
        parts, size = _parts(program, device), interface.group_size
        self._scratch_bytes = parts * program.scratch_bytes
        is_free = not size and target_of(device).group_size  # the driver groups the parts itself
        self._sizes = (parts * (size or 1),), None if is_free else (size or 1,)

    def enqueue(self, table: Sequence[int]) -> list[Any]:
        queue, kernel = self._queue, self._kernel
        arguments = [buffers[table[slot]] for slot in self._buffers]
        arguments += [_long(table[slot] + constant) for slot, constant in self._variables]
        arguments += [queue.scratch(self._scratch_bytes), queue.status]
        for position, argument in enumerate(arguments):
            kernel.set_arg(position, argument)
        return [api().enqueue_nd_range_kernel(queue.commands, kernel, *self._sizes)]


def _queue(device: str) -> Queue | None:
    return None if backend_of(device).in_host_memory else queue_for(device)


class _Copies:
    """Copies that one device's queue makes in its order: its own, and to or from the host."""

    def __init__(self, moves: Sequence[Copy]) -> None:
        self._moves = [(move, _queue(move.to_device), _queue(move.from_device)) for move in moves]

    def enqueue(self, table: Sequence[int]) -> list[Any]:
        return [
            _copy(move, table, to, source)
            for move, to, source in self._moves
            if to is not source or not _is_idle(move, table)
        ]


def _is_idle(move: Copy, table: Sequence[int]) -> bool:
    """Whether the output has been given its seed's memory."""
    return (table[move.to[0]], move.to[1]) == (table[move.start[0]], move.start[1])


class _Exchange:
    """Copies between devices. Each target's second queue makes them, while kernels go on.

    Both ends then wait: one is about to read the bytes, and the other might overwrite them.
    """

    def __init__(self, moves: Sequence[Copy]) -> None:
        self._moves = [(x, queue_for(x.to_device), queue_for(x.from_device)) for x in moves]
        self.queues = tuple(dict.fromkeys(end for _, *ends in self._moves for end in ends))
        self._last: dict[Queue, dict[Queue, Any]] = defaultdict(dict)  # by an end, and its maker

    def enqueue(self, table: Sequence[int]) -> list[Any]:
        ready, events = {queue: api().enqueue_marker(queue.commands) for queue in self.queues}, []
        self._last.clear()
        for queue in self.queues:
            queue.commands.flush()  # or another queue could wait for it for ever
        for move, to, source in self._moves:
            if to is not source or not _is_idle(move, table):
                events.append(_copy(move, table, to, source, [ready[to], ready[source]]))
                self._last[to][to] = self._last[source][to] = events[-1]
        for queue in self.queues:
            queue.transfers.flush()
        return events

    def join(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if copies := self._last.pop(queue, None):
                api().enqueue_barrier(queue.commands, list(copies.values()))


class _Join(NamedTuple):
    exchange: _Exchange
    queues: Sequence[Queue]

    def enqueue(self, table: Sequence[int]) -> list[Any]:
        self.exchange.join(self.queues)
        return []


_Work = _Launch | _Copies | _Exchange | _Join


def _copy(
    move: Copy, table: Sequence[int], to: Queue | None, source: Queue | None, after: Any = None
) -> Any:
    """With events to come after, it goes into the second queue."""
    ends, options = [], {"wait_for": after}
    for queue, (slot, offset), step, name in (
        (to, move.to, move.to_step, "dst"),
        (source, move.start, move.from_step, "src"),
    ):
        if queue is None:
            ends.append(host_array(table[slot] + offset, ((move.rows - 1) * step + move.length,)))
            name, offset = "host", 0
        else:
            ends.append(buffers[table[slot]])
        if move.rows > 1:
            name = name if queue is None or (to and source) else "buffer"
            options |= {
                f"{name}_origin": (offset % step, offset // step),
                f"{name}_pitches": (step,),
            }
        elif queue is not None:
            options[f"{name}_offset"] = offset
    if move.rows > 1:
        options["region"] = (move.length, move.rows)
    elif to and source:
        options["byte_count"] = move.length
    maker = cast(Queue, to or source)
    return api().enqueue_copy(maker.transfers if after else maker.commands, *ends, **options)


class OpenCLBatch:
    def __init__(self, commands: Sequence[Command], libraries: Mapping[str, Library]) -> None:
        self._work: list[_Work] = []
        self._checking: set[Queue] = set()
        self._checked = 0
        self._exchanges: dict[int, _Exchange] = {}
        for command in commands:
            if not isinstance(command, KernelCall):
                self._work += self._copying(command)
                continue
            program = command.program
            with reporting(command.devices[0]):
                kernel = libraries[program.module].kernel(program.symbol)
            for device, words in zip(command.devices, command.arguments, strict=True):
                self._work.append(_Launch(program, kernel, device, words))
            if command.checks:
                self._checked = len(self._work)
                self._checking.update(map(queue_for, command.devices))
        devices = {name for command in commands for name in devices_in(command)}
        self._queues = [queue for queue in map(_queue, sorted(devices)) if queue is not None]
        self._cutting = [queue for queue in self._queues if queue.cuts_loops]

    def _copying(self, command: Command) -> list[_Work]:
        if isinstance(command, Wait):
            return [_Join(self._exchanges[command.number], list(map(queue_for, command.devices)))]
        if isinstance(command, Start):
            self._exchanges[command.number] = _Exchange([x for x in command.moves if x.length])
            return [self._exchanges[command.number]]
        moves = [x for x in cast(list[Copy], command) if x.length]
        ends = [(_queue(x.to_device), _queue(x.from_device)) for x in moves]
        if any(to and source and to is not source for to, source in ends):
            return [exchange := _Exchange(moves), _Join(exchange, exchange.queues)]
        return [_Copies(moves)]

    def _abandon(self) -> None:
        """After an early end at any point, when the run's memory is about to be given back.

        Later work then waits for whatever copies have begun, and is not blamed for a bad index.
        """
        cl = api()
        with contextlib.suppress(cl.Error):  # the first error is the one to report
            copied = [cl.enqueue_marker(queue.transfers) for queue in self._queues]
            for queue in self._queues:
                queue.transfers.flush()
                cl.enqueue_barrier(queue.commands, copied)
            for queue in self._queues:
                queue.commands.flush()
            for queue in {*self._checking, *self._cutting}:
                queue.clear_status()

    def _enqueue(self, table: Sequence[int]) -> tuple[int, list[Any]]:
        def enqueued(works: Sequence[_Work]) -> list[Any]:
            return [event for work in works for event in making_room(work.enqueue, table)]

        with reporting(self._queues[0].name):
            try:
                events = enqueued(self._work[: self._checked])
                if status := take_status(self._checking):
                    self._abandon()
                    return status, events
                events += enqueued(self._work[self._checked :])
                for queue in self._queues:
                    queue.commands.flush()
                take_status(self._cutting)
            except BaseException:
                self._abandon()
                raise
            _unfinished.extend(events[-1:])
            if len(_unfinished) > _BATCHES_AHEAD:
                _unfinished.popleft().wait()
        return 0, events

    def run(self, table: Sequence[int]) -> int:
        return self._enqueue(table)[0]

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        status, events = self._enqueue(table)
        busy: dict[Any, int] = defaultdict(int)  # nanoseconds, by queue
        with reporting(self._queues[0].name):
            for event in events:
                event.wait()
                busy[event.command_queue] += event.profile.end - event.profile.start
        return status, {x.name: (busy[x.commands] + busy[x.transfers]) / 1e9 for x in self._queues}
