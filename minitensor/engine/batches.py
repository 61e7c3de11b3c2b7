"""Splits a list of commands into batches: runs of commands that one back end's executor takes.

    CPU kernel, CPU kernel, copy from CPU to GPU, GPU kernel
    becomes    [CPU kernel, CPU kernel]  [copy from CPU to GPU, GPU kernel]

A copy between two back ends that cannot reach each other's memory is staged in the host's.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from minitensor import registry
from minitensor.runtime.backend import Backend, backend_of, remote_of
from minitensor.runtime.block import Block
from minitensor.runtime.commands import (
    Batch,
    Command,
    Copy,
    Library,
    Parts,
    Repeat,
    Reserving,
    devices_in,
    self_contained,
)


def batches(
    commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts] = ()
) -> list[Batch]:
    """A remote back end gets all the commands, since its processes have to agree on their order."""
    commands = self_contained(commands)
    names = {name for command in commands for name in devices_in(command)}
    if remote := next(filter(None, map(remote_of, names)), None):
        return [remote.executor(commands, libraries, layout)]
    found: list[Batch] = []
    for backend, run in itertools.groupby(commands, _backend_for):
        if backend is not None:
            if own := self_contained(run):
                found.append(backend.executor(own, libraries, layout))
            continue
        for command in run:
            if isinstance(command, Repeat):
                found.append(HostLoop(command, batches(command.body, libraries, layout), layout))
            elif isinstance(command, list):
                found.append(_StagedCopy(command))
    return found


def _backend_for(command: Command) -> Backend | None:
    """A copy is made by the end that is not the host. None if those are two back ends."""
    if isinstance(command, Repeat):
        inner = {*map(_backend_for, command.body), *map(backend_of, devices_in(command))}
        is_native = all(backend is not None and backend.runs_loops for backend in inner)
        return inner.pop() if is_native and len(inner) == 1 else None
    if not isinstance(command, list):
        return backend_of(next(iter(devices_in(command))))
    ends = list(dict.fromkeys(map(backend_of, command[0][:2])))
    apart = [end for end in ends if not end.in_host_memory]
    return None if len(apart) > 1 else (apart or ends)[0]


class Action(NamedTuple):
    """A function that stands in a loop's body as a batch does."""

    run: Callable[[Sequence[int]], int | None]


class HostLoop(Reserving):
    """A loop that the host drives, for any back end and for bodies that span several.

    Where processes run it together, `agree` gives each the condition that one of them has read.
    """

    def __init__(
        self,
        loop: Repeat,
        body: Sequence[Batch | Action],
        layout: Sequence[Parts] = (),
        agree: Callable[[int], int] | None = None,
    ) -> None:
        self._loop, self._body, self._agree = loop, body, agree
        self._fetch, self._flag = list[Batch](), bytearray(1)
        if loop.condition is not None:  # the counter's slot lends itself to the host's copy of it
            device, word = loop.condition
            move = Copy(registry.HOST, device, (loop.counter, 0), word, 1)
            self._fetch = batches([[move]], {}, layout)

    def reserve(self, addresses: Iterable[int]) -> None:
        addresses = list(addresses)
        for batch in (*self._body, *self._fetch):
            if isinstance(batch, Reserving):
                batch.reserve(addresses)

    def _goes_on(self, table: list[int]) -> bool:
        table[self._loop.counter] = ctypes.addressof(ctypes.c_char.from_buffer(self._flag))
        for batch in self._fetch:
            batch.timed(table)
        return bool(self._flag[0] if self._agree is None else self._agree(self._flag[0]))

    def _is_idle(self) -> bool:
        """Whether it has nothing to do, as on a device that only counts."""
        is_empty = all(isinstance(x, HostLoop) and x._is_idle() for x in self._body)
        return is_empty and not self._fetch and not self._agree

    def _skip(self, table: list[int], times: int) -> None:
        table[self._loop.iterations] += (times := times * table[self._loop.length])
        for inner in self._body:
            cast(HostLoop, inner)._skip(table, times)

    def run(self, table: Any) -> int:
        loop, length = self._loop, table[self._loop.length]
        is_tested = bool(self._fetch or self._agree)
        if self._is_idle():
            self._skip(table, 1)
            return 0
        for position in reversed(range(length)) if loop.reverse else range(length):
            if is_tested and not self._goes_on(table):
                break
            table[loop.counter] = position
            table[loop.iterations] += 1
            for batch in self._body:
                if status := batch.run(table):
                    return status
        return 0

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        return self.run(table), {}  # observers time each launch of the body by itself


class _StagedCopy:
    """Copies between two back ends that cannot reach each other's memory."""

    def __init__(self, moves: Sequence[Copy]) -> None:
        self._slots = 1 + max(slot for move in moves for slot, _ in (move.to, move.start))
        self._bytes, out, back = 0, [], []
        for move in moves:
            staged, step = (self._slots, self._bytes), move.length
            out.append(move._replace(to_device=registry.HOST, to=staged, to_step=step))
            back.append(move._replace(from_device=registry.HOST, start=staged, from_step=step))
            self._bytes += move.length * move.rows
        self._halves = batches([out, back], {})

    def run(self, table: Sequence[int]) -> int:
        return self.timed(table)[0]

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        staging, seconds = Block(None, self._bytes), dict[str, float]()
        for half in self._halves:
            seconds |= half.timed([*table[: self._slots], staging.address])[1]
        return 0, seconds
