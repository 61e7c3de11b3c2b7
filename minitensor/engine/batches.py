"""Splits a list of commands into batches: runs of commands that one back end's executor takes.

    CPU kernel, CPU kernel, copy from CPU to GPU, GPU kernel
    becomes    [CPU kernel, CPU kernel]  [copy from CPU to GPU, GPU kernel]

A copy between two back ends that cannot reach each other's memory is staged in the host's.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from minitensor import registry
from minitensor.runtime.backend import Backend, backend_of, remote_of
from minitensor.runtime.block import Block
from minitensor.runtime.commands import Batch, Command, Copy, KernelCall, Library, Parts, devices_in


def batches(
    commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts] = ()
) -> list[Batch]:
    """A remote back end gets all the commands, since its processes have to agree on their order."""
    names = {name for command in commands for name in devices_in(command)}
    if remote := next(filter(None, map(remote_of, names)), None):
        return [remote.executor(commands, libraries, layout)]
    found: list[Batch] = []
    for backend, run in itertools.groupby(commands, _backend_for):
        if backend is None:
            found += (_StagedCopy(moves) for moves in run if not isinstance(moves, KernelCall))
        else:
            found.append(backend.executor(list(run), libraries, layout))
    return found


def _backend_for(command: Command) -> Backend | None:
    """A copy is made by the end that is not the host. None if those are two back ends."""
    devices = command.devices[:1] if isinstance(command, KernelCall) else command[0][:2]
    ends = list(dict.fromkeys(map(backend_of, devices)))
    apart = [end for end in ends if not end.in_host_memory]
    return None if len(apart) > 1 else (apart or ends)[0]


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
