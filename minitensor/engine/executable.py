"""`Executable`: a compiled graph, which runs on any inputs of the right shapes and shardings.

A run fills a table with the addresses of the inputs, outputs and arenas, hands it to the back ends'
executors, and adds to `GlobalCounters`. It is the same for eager code and for a JIT's replay.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from minitensor.base.counters import GlobalCounters
from minitensor.base.observers import Run, observers
from minitensor.base.settings import Switch
from minitensor.engine.batches import Action, HostLoop, batches
from minitensor.engine.link import Launch, Linked
from minitensor.engine.loops import iteration_slots, loop_words, nested
from minitensor.errors import IndexingError
from minitensor.runtime.backend import backend_of
from minitensor.runtime.block import Block
from minitensor.runtime.commands import Batch, Library, Parts, Reserving
from minitensor.runtime.storage import Storage, allocate, host_view, parts_of
from minitensor.uop.bounds import ENDLESS
from minitensor.uop.node import Dim

Blocks = tuple[Block, ...]
# It gets what a run gets, and may raise.
PreRunHook = Callable[[Sequence[Blocks], Sequence[int]], None]

_KEPT_BYTES = 4096  # an executable this small would spend much of its time allocating
_address, _flattened = operator.attrgetter("address"), itertools.chain.from_iterable


def keeps_arenas(sizes: Iterable[int]) -> bool:
    """Whether an executable holds them for good. They then count towards no device's memory."""
    return sum(sizes) <= _KEPT_BYTES


class LaunchSequence:
    """Launches that follow each other, and are given to the devices together."""

    def __init__(
        self,
        launches: Sequence[Launch],
        libraries: Mapping[str, Library],
        layout: Sequence[Parts],
        hook: PreRunHook | None = None,
        lengths: Sequence[Dim] = (),
    ) -> None:
        self._launches, self._libraries, self._layout = launches, libraries, layout
        self._hook, self._lengths = hook, lengths
        self._reserving: list[Reserving] = []
        # By the slot that says how often they ran, or 0 for the launches that are in no loop.
        self._counts = {0: [0] * 4}
        for x, slot in zip(launches, iteration_slots(launches), strict=True):
            own, total = (
                (x.kernels, x.operations, x.memory, x.sent),
                self._counts.get(slot, [0] * 4),
            )
            self._counts[slot] = list(map(operator.add, total, own))

    @functools.cached_property
    def _batches(self) -> Sequence[Batch]:
        own = (launch.commands for launch in self._launches)
        commands = nested(self._launches, own, lambda loop, body: loop._replace(body=body))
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

    @functools.cached_property
    def is_indivisible(self) -> bool:
        """Whether a run writes all or nothing, in one call that no signal's handler can cut."""
        each = [isinstance(x, Reserving) and x.is_indivisible for x in self._batches]
        return each == [True] and not Switch.on

    def reserve(self, memory: Sequence[Blocks]) -> None:
        """Takes all else that `run` needs, so that only a device can make it fail."""
        for batch in self._reserving:
            batch.reserve(map(_address, _flattened(memory)))

    def run(self, memory: Sequence[Blocks], variables: Sequence[int]) -> None:
        """`memory` is the inputs, the outputs and the arenas."""
        given = variables
        if self._lengths:
            variables = [*loop_words(self._lengths, variables), *variables]
        table = [0, *map(_address, _flattened(memory)), *variables]
        if not Switch.on:
            status, started = 0, perf_counter()
            for batch in self._batches:
                if status := batch.run(table):
                    break
            self._count(status, perf_counter() - started, table)
            return
        if self._hook is not None:
            self._hook(memory, given)
        for observer in observers():
            observer.on_start(self._launches, memory)
        for action in self._observed:
            action.run(table)

    @functools.cached_property
    def _observed(self) -> list[Action | HostLoop]:
        """A batch for each launch that does something. The host drives every loop."""
        own: Iterable[list[Action | HostLoop]] = (
            [Action(functools.partial(alone._run_observed, launch))]
            if launch.commands or not (launch.opens or launch.closes)
            else []
            for launch, alone in zip(self._launches, self._one_by_one, strict=True)
        )
        return nested(self._launches, own, functools.partial(HostLoop, layout=self._layout))

    def _run_observed(self, launch: Launch, table: Sequence[int]) -> None:
        status, start, seconds = 0, perf_counter(), dict.fromkeys(launch.devices, 1e-9)
        for batch in self._batches:
            status, took = batch.timed(table)
            seconds |= {device: seconds[device] + took.get(device, 0) for device in seconds}
        for observer in observers():
            observer.on_run(Run(launch, start, seconds, backend_of(launch.devices[0]).is_emulated))
        self._count(status, max(seconds.values()), table)

    @functools.cached_property
    def _one_by_one(self) -> list[LaunchSequence]:
        alone = (replace(launch, opens=None, closes=False) for launch in self._launches)
        return [LaunchSequence([launch], self._libraries, self._layout) for launch in alone]

    def _count(self, status: int, seconds: float, table: Sequence[int]) -> None:
        kernels, operations, memory, sent = self._counts[0]
        if len(self._counts) > 1:
            each = ([n * (table[at] if at else 1) for n in x] for at, x in self._counts.items())
            kernels, operations, memory, sent = map(sum, zip(*each, strict=True))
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
        self.may_not_end = ENDLESS in linked.lengths  # whether it has a `while_loop`
        self._linked, self._libraries, self._hook = linked, libraries, hook
        is_small = keeps_arenas(size for _, size in linked.arenas)
        self._kept = allocate(linked.arenas, counted=False) if is_small else None

    def arenas(self) -> Blocks:
        """Memory for the temporaries. It is taken for each run: an idle one holds little."""
        return allocate(self._linked.arenas) if self._kept is None else self._kept

    @functools.cached_property
    def is_small(self) -> bool:
        """Whether it has one result, so small that reusing an input's memory would gain nothing."""
        return len(self.outputs) == 1 and parts_of(self.outputs[0])[0][1] <= _KEPT_BYTES

    @functools.cached_property
    def scratch_result(self) -> tuple[Blocks, NDArray[Any]] | None:
        """Memory that each run may use for its one small result, if the host can read that."""
        if not self.is_small or len((spec := self.outputs[0]).sharding.mesh) > 1:
            return None
        storage = Storage(spec, allocate(parts_of(spec), counted=False))
        return None if (view := host_view(storage)) is None else (storage.blocks, view)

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
        layout, lengths = self._linked.layout, self._linked.lengths
        return LaunchSequence(launches, self._libraries, layout, hook, lengths).prepared()
