"""A plan is a graph's structure, compiled: it runs on any inputs of the right shapes."""

from __future__ import annotations

import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minitensor.config import CPU_TARGET, DEBUG, NOOPT
from minitensor.counters import GlobalCounters, log
from minitensor.engine.graph import Graph, build
from minitensor.engine.link import Launch, link
from minitensor.engine.values import computed
from minitensor.errors import IndexingError
from minitensor.helpers import LruCache, round_up
from minitensor.runtime import pool
from minitensor.runtime.allocator import Block
from minitensor.runtime.storage import Spec, part_bytes
from minitensor.schedule import create_schedule
from minitensor.sharding import partition
from minitensor.uop.node import UOp, upper
from minitensor.uop.verify import verify

Blocks = tuple[Block, ...]

_plans: LruCache[object, Plan] = LruCache(64)


def settings() -> tuple[Any, ...]:
    """The settings that a plan depends on. DEBUG is one, because making a plan prints."""
    return bool(NOOPT), CPU_TARGET.value, DEBUG.value if DEBUG >= 3 else bool(DEBUG)


def plan_for(graph: Graph) -> Plan:
    inputs = [computed[node].spec for node in graph.inputs]
    return _plans.get(
        _Key((graph.structure, settings())), lambda: Plan(build(graph.structure), inputs)
    )


class _Key:
    """A key that is hashed once, however large."""

    def __init__(self, value: object) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._value == other._value


class Plan:
    def __init__(self, sink: UOp, inputs: Sequence[Spec]) -> None:
        started, compiled = time.perf_counter(), GlobalCounters.compile_count
        verify([sink], "global")
        local = partition(sink)
        verify([local], "local")
        schedule = create_schedule(local)
        scheduled = time.perf_counter()
        self.outputs = [Spec(tuple(map(upper, m.shape)), m.dtype, m.arg[1]) for m in local.src]
        self.donors = {
            output: donor
            for output, donor in schedule.donors.items()
            if _same_memory(self.outputs[output], inputs[donor])
        }
        self._arena_bytes = schedule.arena_bytes
        linked = link(schedule, inputs, self.outputs)
        self._launches, self._programs = linked.launches, linked.programs
        self._scratch_bytes = round_up(
            max([0, *(p.program.scratch_bytes for p in self._programs)]), 4096
        )
        self._links = np.array(linked.words, np.int64).reshape(-1, 2)
        self._arguments = np.zeros(len(self._links), np.int64)
        self._stages = np.array(linked.stages, np.int64).reshape(-1, pool.STAGE_WORDS)
        self._stages[:, 1] = self._arguments.ctypes.data + 8 * self._stages[:, 1]
        self._addresses = [
            array.ctypes.data for array in (self._stages, self._arguments, self._links)
        ]
        # The checks overwrite no input, so a caller can still turn back after them.
        self.checks = _merged(self._launches[: linked.checking])
        self.rest = _merged(self._launches[linked.checking :])
        self.whole = _merged(self._launches)
        if DEBUG >= 1:
            log(
                f"plan: {len(self._launches)} steps on {_names(self.whole.devices)}, "
                f"{sum(self._arena_bytes.values()) / 1e6:.1f} MB of temporaries; scheduled in "
                f"{(scheduled - started) * 1e3:.0f} ms, {GlobalCounters.compile_count - compiled} "
                f"kernels compiled in {(time.perf_counter() - scheduled) * 1e3:.0f} ms"
            )

    def arenas(self) -> Blocks:
        """Memory for the temporaries. It is taken for each run, so an idle plan holds none."""
        return tuple([Block(device, size) for device, size in self._arena_bytes.items()])

    def run(self, span: Span, memory: Sequence[Blocks], variables: Sequence[int]) -> None:
        """Runs some launches in one native call. `memory` is inputs, outputs and arenas."""
        words = [0, *[block.address for blocks in memory for block in blocks], *variables]
        table = struct.pack(f"{len(words)}q", *words)
        if DEBUG < 2:
            self._call(span, table)
            return
        for launch in span.launches:
            seconds = self._call(launch, table)
            size = launch.sent or launch.memory
            log(
                f"{_names(launch.devices):<12} {launch.name:<48} {seconds * 1e6:9.1f} us "
                f"{launch.operations / seconds / 1e9:7.1f} GFLOP/s {size / seconds / 1e9:7.1f} GB/s"
                + (f" {launch.sent} bytes sent" if not launch.kernels else "")
            )

    def _call(self, launch: Launch, table: bytes) -> float:
        status, seconds = 0, 1e-9
        if launch.stages:
            threads = pool.current()
            threads.reserve_scratch(self._scratch_bytes)
            stages, arguments, links = self._addresses
            first = stages + 8 * pool.STAGE_WORDS * launch.stages.start
            started = time.perf_counter()
            status = threads.run(
                first, len(launch.stages), arguments, links, len(self._links), table
            )
            seconds += time.perf_counter() - started
        GlobalCounters.kernel_count += launch.kernels
        GlobalCounters.global_ops += launch.operations
        GlobalCounters.global_mem += launch.memory
        GlobalCounters.bytes_moved += launch.sent
        GlobalCounters.time_sum_s += seconds
        if status:
            raise IndexingError(
                f"an index or a label in a tensor is out of range for size {status}"
            )
        return seconds


@dataclass
class Span(Launch):
    """Launches that follow each other, with their counts added up."""

    launches: Sequence[Launch] = ()


def _merged(launches: Sequence[Launch]) -> Span:
    stages = range(launches[0].stages.start, launches[-1].stages.stop) if launches else range(0)
    devices = tuple(dict.fromkeys(device for launch in launches for device in launch.devices))
    counts = ((x.kernels, x.operations, x.memory, x.sent) for x in launches)
    kernels, operations, memory, sent = (
        sum(column) for column in zip((0,) * 4, *counts, strict=True)
    )
    return Span("", devices, stages, kernels, operations, memory, sent, launches)


def _same_memory(a: Spec, b: Spec) -> bool:
    return a.sharding.mesh.devices == b.sharding.mesh.devices and part_bytes(a) == part_bytes(b)


def _names(devices: Sequence[str]) -> str:
    return ",".join(devices) if len(devices) <= 2 else f"{devices[0]}+{len(devices) - 1}"
