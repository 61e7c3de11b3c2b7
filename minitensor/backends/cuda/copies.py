"""The copies that are no part of a graph: between GPUs, to and from the host, and of many rows."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitensor.backends.cuda.chain import Table
from minitensor.backends.cuda.driver import Event, Extent
from minitensor.backends.cuda.gpu import Gpu, gpu_for
from minitensor.errors import DeviceError
from minitensor.runtime.allocator import host_array
from minitensor.runtime.backend import backend_of
from minitensor.runtime.commands import Copy


def _gpu(device: str) -> Gpu | None:
    return None if backend_of(device).in_host_memory else gpu_for(device)


def _ends(move: Copy, table: Table) -> tuple[int, int]:
    return table.given[move.to[0]] + move.to[1], table.given[move.start[0]] + move.start[1]


def _extent(move: Copy) -> Extent:
    return Extent(move.length, move.rows, move.to_step, move.from_step)


def _host_rows(address: int, move: Copy, step: int) -> NDArray[np.uint8]:
    memory = host_array(address, ((move.rows - 1) * step + move.length,))
    return np.ndarray((move.rows, move.length), np.uint8, memory, strides=(step, 1))


class Copies:
    """The moves of one command. Each GPU fetches what it needs of the others on its peer stream.

    That stream first waits for the main streams of both ends. They wait for it in turn, in `join`:
    one is about to read the bytes, and the other might overwrite them.
    """

    def __init__(self, moves: Sequence[Copy]) -> None:
        self._local: list[tuple[Copy, Gpu | None, Gpu | None]] = []
        self._fetches: dict[Gpu, dict[Gpu, list[Copy]]] = defaultdict(lambda: defaultdict(list))
        ends = [(move, _gpu(move.to_device), _gpu(move.from_device)) for move in moves]
        for move, to, source in ends:
            if to and source and to is not source:
                to.reach(source)
                self._fetches[to][source].append(move)
            else:
                self._local.append((move, to, source))
        self.gpus = tuple(dict.fromkeys(gpu for _, *pair in ends for gpu in pair if gpu))
        self._awaited: dict[Gpu, list[Event]] = defaultdict(list)

    def prepare(self, table: Table) -> None:
        pass

    def enqueue(self, table: Table) -> None:
        self._awaited.clear()
        for gpu in self.gpus if self._fetches else ():
            with gpu.context:
                gpu.context.record(gpu.ready, gpu.stream)
        for gpu, sources in self._fetches.items():
            self._fetch(gpu, sources, table)
        for move, to, source in self._local:
            into, out_of = _ends(move, table)
            if to and source:
                with to.context:
                    to.context.copy(into, out_of, _extent(move), to.stream)
            elif to:
                to.upload(into, move.to_step, _host_rows(out_of, move, move.from_step))
            elif source:
                source.download(out_of, move.from_step, _host_rows(into, move, move.to_step))

    def join(self, gpus: Iterable[Gpu]) -> None:
        for gpu in gpus:
            for event in self._awaited.pop(gpu, ()):
                with gpu.context:
                    gpu.context.stream_wait(gpu.stream, event)

    def abandon(self) -> None:
        """After an error or Ctrl-C at any point: joins whatever has begun, with an event or not."""
        for gpu, sources in self._fetches.items():
            with contextlib.suppress(DeviceError):  # the first error is the one to report
                with gpu.context:
                    copied = gpu.mark_copies()
                for end in (gpu, *sources):
                    with end.context:
                        end.context.stream_wait(end.stream, copied)

    def _fetch(self, gpu: Gpu, sources: dict[Gpu, list[Copy]], table: Table) -> None:
        context, stream = gpu.context, gpu.peer_stream
        with context:
            context.stream_wait(stream, gpu.ready)
            for source, moves in sources.items():
                context.stream_wait(stream, source.ready)
                for move in moves:
                    context.copy_from(source.context, *_ends(move, table), _extent(move), stream)
            copied = gpu.mark_copies()
        for end in (gpu, *sources):
            self._awaited[end].append(copied)

    def timed(self, table: Table) -> dict[str, float]:
        for gpu in self.gpus:
            with gpu.context:
                gpu.context.record(gpu.stopwatch[0], gpu.stream)
        self.enqueue(table)
        self.join(self.gpus)
        for gpu in self.gpus:
            with gpu.context:
                gpu.context.record(gpu.stopwatch[1], gpu.stream)
        seconds = {}
        for gpu in self.gpus:
            with gpu.context:
                gpu.context.synchronize(gpu.stream)
                seconds[gpu.name] = gpu.context.seconds_between(*gpu.stopwatch)
        return seconds


class Join(NamedTuple):
    """Has some GPUs wait for copies that began earlier."""

    copies: Copies
    gpus: tuple[Gpu, ...]

    def prepare(self, table: Table) -> None:
        pass

    def enqueue(self, table: Table) -> None:
        self.copies.join(self.gpus)

    def timed(self, table: Table) -> dict[str, float]:
        return {}  # the copies' own time includes it
