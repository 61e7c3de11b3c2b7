"""A plan is a graph's structure, compiled: it runs on any inputs of the right shapes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from time import perf_counter

from minitensor.config import DEBUG
from minitensor.counters import GlobalCounters, log
from minitensor.engine.backends import Library
from minitensor.engine.batches import batches
from minitensor.engine.commands import Batch
from minitensor.engine.link import Launch, Linked
from minitensor.engine.worker_batch import WorkerBatch, devices_in, is_worker
from minitensor.errors import IndexingError
from minitensor.runtime.block import Block
from minitensor.runtime.storage import Parts, allocate

Blocks = tuple[Block, ...]

_KEPT_BYTES = 4096  # a plan this small would spend much of its time allocating


class Span:
    """Launches that follow each other, and are given to the devices together."""

    def __init__(
        self, launches: Sequence[Launch], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> None:
        self._launches, self._libraries, self._layout = launches, libraries, layout
        commands = [command for launch in launches for command in launch.commands]
        is_remote = any(
            map(is_worker, {name for command in commands for name in devices_in(command)})
        )
        self._batches: Sequence[Batch] = (
            [WorkerBatch(commands, libraries, layout)]
            if is_remote
            else batches(commands, libraries)
        )
        counts = ((x.kernels, x.operations, x.memory, x.sent) for x in launches)
        self._counts = [sum(column) for column in zip((0,) * 4, *counts, strict=True)]

    def run(self, memory: Sequence[Blocks], variables: Sequence[int]) -> None:
        """`memory` is the inputs, the outputs and the arenas."""
        table = [0, *[block.address for blocks in memory for block in blocks], *variables]
        if DEBUG.value < 2:
            self._run(table)
            return
        for launch, alone in zip(self._launches, self._one_by_one, strict=True):
            seconds, size = alone._run(table, waits=True), launch.sent or launch.memory
            log(
                f"{names(launch.devices):<12} {launch.name:<48} {seconds * 1e6:9.1f} us "
                f"{launch.operations / seconds / 1e9:7.1f} GFLOP/s {size / seconds / 1e9:7.1f} GB/s"
                + (f" {launch.sent} bytes sent" if not launch.kernels else "")
            )

    @functools.cached_property
    def _one_by_one(self) -> list[Span]:
        return [Span([launch], self._libraries, self._layout) for launch in self._launches]

    def _run(self, table: Sequence[int], waits: bool = False) -> float:
        status, seconds, started = 0, 1e-9, perf_counter()
        for batch in self._batches:
            status, took = batch.timed(table) if waits else (batch.run(table), 0.0)
            seconds += took
            if status:
                break
        seconds += 0 if waits else perf_counter() - started
        kernels, operations, memory, sent = self._counts
        GlobalCounters.kernel_count += kernels
        GlobalCounters.global_ops += operations
        GlobalCounters.global_mem += memory
        GlobalCounters.bytes_moved += sent
        GlobalCounters.time_sum_s += seconds
        if status:
            raise IndexingError(
                f"an index or a label in a tensor is out of range for size {status}"
            )
        return seconds


class Plan:
    def __init__(self, linked: Linked, libraries: Mapping[str, Library]) -> None:
        self.outputs, self.donors, self.early = linked.outputs, linked.donors, linked.early
        self._linked, self._libraries = linked, libraries
        is_small = sum(size for _, size in linked.arenas) <= _KEPT_BYTES
        self._kept = allocate(linked.arenas, counted=False) if is_small else None

    def arenas(self) -> Blocks:
        """Memory for the temporaries. It is taken for each run: an idle plan holds little."""
        return allocate(self._linked.arenas) if self._kept is None else self._kept

    @functools.cached_property
    def whole(self) -> Span:
        return self._span(0, None)

    @functools.cached_property
    def halves(self) -> tuple[Span, Span]:
        """The checks and the rest. Checks overwrite no input, so a caller can still turn back."""
        return self._span(0, self._linked.checking), self._span(self._linked.checking, None)

    def _span(self, start: int, end: int | None) -> Span:
        return Span(self._linked.launches[start:end], self._libraries, self._linked.layout)


def names(devices: Sequence[str]) -> str:
    return ",".join(devices) if len(devices) <= 2 else f"{devices[0]}+{len(devices) - 1}"
