"""`Executable`: a compiled graph, which runs on any inputs of the right shapes and shardings.

A run fills a table with the addresses of the inputs, outputs and arenas, hands it to the back ends'
executors, and adds to `GlobalCounters`. It is the same for eager code and for a JIT's replay.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

from minitensor.base.counters import GlobalCounters
from minitensor.base.observers import Run, observers
from minitensor.base.settings import Switch
from minitensor.engine.batches import batches
from minitensor.engine.link import Launch, Linked
from minitensor.errors import IndexingError
from minitensor.runtime.backend import backend_of
from minitensor.runtime.block import Block
from minitensor.runtime.commands import Batch, Library, Parts, Reserving
from minitensor.runtime.storage import allocate

Blocks = tuple[Block, ...]
# It gets what a run gets, and may raise.
PreRunHook = Callable[[Sequence[Blocks], Sequence[int]], None]

_KEPT_BYTES = 4096  # an executable this small would spend much of its time allocating


class LaunchSequence:
    """Launches that follow each other, and are given to the devices together."""

    def __init__(
        self,
        launches: Sequence[Launch],
        libraries: Mapping[str, Library],
        layout: Sequence[Parts],
        hook: PreRunHook | None = None,
    ) -> None:
        self._launches, self._libraries, self._layout = launches, libraries, layout
        self._hook = hook
        self._reserving: list[Reserving] = []
        counts = ((x.kernels, x.operations, x.memory, x.sent) for x in launches)
        self._counts = [sum(column) for column in zip((0,) * 4, *counts, strict=True)]

    @functools.cached_property
    def _batches(self) -> Sequence[Batch]:
        commands = [command for launch in self._launches for command in launch.commands]
        return batches(commands, self._libraries, self._layout)

    def prepared(self) -> LaunchSequence:
        """Does now what may fail, such as compiling on the workers."""
        for sequence in self._one_by_one if Switch.on else [self]:
            self._reserving += (x for x in sequence._batches if isinstance(x, Reserving))
        return self

    @functools.cached_property
    def is_atomic(self) -> bool:
        """Whether a run that raises has written nothing. Then `reserve` is a needless message."""
        return [isinstance(x, Reserving) and x.is_atomic for x in self._batches] == [True]

    def reserve(self, memory: Sequence[Blocks]) -> None:
        """Takes all else that `run` needs, so that only a device can make it fail."""
        for batch in self._reserving:
            batch.reserve(block.address for blocks in memory for block in blocks)

    def run(self, memory: Sequence[Blocks], variables: Sequence[int]) -> None:
        """`memory` is the inputs, the outputs and the arenas."""
        table = [0, *[block.address for blocks in memory for block in blocks], *variables]
        if not Switch.on:
            status, started = 0, perf_counter()
            for batch in self._batches:
                if status := batch.run(table):
                    break
            self._count(status, perf_counter() - started)
            return
        if self._hook is not None:
            self._hook(memory, variables)
        for launch, alone in zip(self._launches, self._one_by_one, strict=True):
            alone._run_observed(launch, table)

    def _run_observed(self, launch: Launch, table: Sequence[int]) -> None:
        status, start, seconds = 0, perf_counter(), dict.fromkeys(launch.devices, 1e-9)
        for batch in self._batches:
            status, took = batch.timed(table)
            seconds |= {device: seconds[device] + took.get(device, 0) for device in seconds}
        for observer in observers():
            observer.on_run(Run(launch, start, seconds, backend_of(launch.devices[0]).is_emulated))
        self._count(status, max(seconds.values()))

    @functools.cached_property
    def _one_by_one(self) -> list[LaunchSequence]:
        return [
            LaunchSequence([launch], self._libraries, self._layout) for launch in self._launches
        ]

    def _count(self, status: int, seconds: float) -> None:
        kernels, operations, memory, sent = self._counts
        GlobalCounters.kernel_count += kernels
        GlobalCounters.global_ops += operations
        GlobalCounters.global_mem += memory
        GlobalCounters.time_sum_s += seconds
        if sent:  # setting an attribute of a class is slow
            GlobalCounters.bytes_moved += sent
        if status:
            raise IndexingError(f"an index in a kernel is out of range for size {status}")


class Executable:
    def __init__(
        self, linked: Linked, libraries: Mapping[str, Library], hook: PreRunHook | None = None
    ) -> None:
        self.outputs, self.donors, self.early = linked.outputs, linked.donors, linked.early
        self._linked, self._libraries, self._hook = linked, libraries, hook
        is_small = sum(size for _, size in linked.arenas) <= _KEPT_BYTES
        self._kept = allocate(linked.arenas, counted=False) if is_small else None

    def arenas(self) -> Blocks:
        """Memory for the temporaries. It is taken for each run: an idle one holds little."""
        return allocate(self._linked.arenas) if self._kept is None else self._kept

    @functools.cached_property
    def whole(self) -> LaunchSequence:
        return self._sequence(self._linked.launches, self._hook)

    @functools.cached_property
    def checks_and_rest(self) -> tuple[LaunchSequence | None, LaunchSequence]:
        """The checks, if there are any, overwrite no input. So a caller can still turn back."""
        launches, middle = self._linked.launches, self._linked.checking
        if not middle and self._hook is None:
            return None, self.whole
        return self._sequence(launches[:middle], self._hook), self._sequence(launches[middle:])

    def _sequence(
        self, launches: Sequence[Launch], hook: PreRunHook | None = None
    ) -> LaunchSequence:
        return LaunchSequence(launches, self._libraries, self._linked.layout, hook).prepared()
