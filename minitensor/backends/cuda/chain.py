"""Launches that follow each other on one GPU. From their second run on, they are one CUDA graph."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from minitensor.backends.cuda.driver import CopyNode, Extent, KernelNode, Node
from minitensor.backends.cuda.gpu import Gpu
from minitensor.runtime.commands import Word

_GRAPHS_KEPT = 4  # for one chain: each has another choice of its copies
_SLOTS_COMPARED = 128  # at a time. Comparing integers costs a tenth of converting them

# A node still without memory for its arguments: their words, and what makes it from that memory.
Draft = tuple[Sequence[Word], Callable[[NDArray[np.int64], int], Node]]


class Table:
    """The run's table as an array, which is replaced only when the table has changed.

    The array ends with one more zero, for words that are plain constants.
    """

    def __init__(self) -> None:
        self.given: list[int] = []
        self.array = np.zeros(1, np.int64)

    def load(self, table: Sequence[int]) -> None:
        if table == (given := self.given):
            return
        array, self.given = self.array.copy(), []  # after Ctrl-C here, all is converted again
        if len(table) != len(given):
            array, given = np.zeros(len(table) + 1, np.int64), [0] * len(table)
        for at in range(0, len(table), _SLOTS_COMPARED):
            if (part := table[at : at + _SLOTS_COMPARED]) != given[at : at + _SLOTS_COMPARED]:
                array[at : at + len(part)] = given[at : at + len(part)] = part
        self.array, self.given = array, given


def constant(value: int) -> Word:
    return -1, value


class _Replay:
    """A graph of some of a chain's nodes, and the arguments that it was last given."""

    def __init__(self, gpu: Gpu, nodes: dict[int, Node], arguments: NDArray[np.int64]) -> None:
        gpu.destroy_unused()
        self.graph = gpu.making_room(gpu.context.graph, list(nodes.values()))
        weakref.finalize(self, gpu.unused.append, self.graph.destroy)
        self._positions = {number: position for position, number in enumerate(nodes)}
        self._arguments = arguments.copy()

    def update(self, arguments: NDArray[np.int64], owners: NDArray[np.intp]) -> None:
        """`owners` has the number of each argument's node."""
        changed = np.flatnonzero(arguments != self._arguments)
        for number in self._positions.keys() & owners[changed].tolist():
            self.graph.update(self._positions[number])
        self._arguments[changed] = arguments[changed]


class Chain:
    """Kernels and plain copies. A copy is left out when its two ends have the same address."""

    def __init__(self, gpu: Gpu, drafts: Sequence[Draft]) -> None:
        self.gpus, self._gpu = (gpu,), gpu
        words = np.array([word for its_words, _ in drafts for word in its_words], np.int64)
        self._slots, self._constants = words.T.copy()
        self._arguments = np.zeros(len(words), np.int64)
        self._pointers = self._arguments.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
        counts = [len(its_words) for its_words, _ in drafts]
        starts, pointers = np.cumsum([0, *counts[:-1]]), self._pointers.ctypes.data
        self._owners = np.repeat(np.arange(len(drafts)), counts)
        self._nodes = [
            make(self._arguments[start : start + count], pointers + 8 * start)
            for (_, make), start, count in zip(drafts, starts.tolist(), counts, strict=True)
        ]
        self._copies = np.flatnonzero([isinstance(node, CopyNode) for node in self._nodes])
        self._copy_ends = starts[self._copies], starts[self._copies] + 1
        self._needed, self._idle_copies = dict(enumerate(self._nodes)), b""
        self._bound: object = None  # the array that all is ready for
        self._has_run = False
        self._replay: _Replay | None = None
        self._replays: dict[bytes, _Replay] = {}  # by the idle copies, the last used last

    def _bind(self, table: Table) -> None:
        self._bound = None
        np.add(table.array.take(self._slots), self._constants, out=self._arguments)
        if self._copies.size:
            is_idle = np.equal(*map(self._arguments.take, self._copy_ends))
            if (key := is_idle.tobytes()) != self._idle_copies:
                idle = set(self._copies[is_idle].tolist())
                self._needed = {at: node for at, node in enumerate(self._nodes) if at not in idle}
                self._idle_copies = key

    def prepare(self, table: Table) -> None:
        if table.array is self._bound:
            return
        self._bind(table)
        self._replay = None
        if self._has_run and len(self._needed) > 1:
            # Without memory for a graph, plain launches still finish a step that has begun.
            with self._gpu.context, contextlib.suppress(MemoryError):
                self._replay = self._updated_replay()
        self._bound = table.array if self._has_run else None

    def _updated_replay(self) -> _Replay:
        # It is out of the cache while it is updated, so that an interrupted update is not kept.
        if (replay := self._replays.pop(self._idle_copies, None)) is None:
            replay = _Replay(self._gpu, self._needed, self._arguments)
        else:
            replay.update(self._arguments, self._owners)
        self._replays[self._idle_copies] = replay
        if len(self._replays) > _GRAPHS_KEPT:
            del self._replays[next(iter(self._replays))]
        return replay

    def enqueue(self, table: Table) -> None:
        """Comes after `prepare`."""
        gpu, context = self._gpu, self._gpu.context
        with context:
            if self._replay is not None:
                gpu.making_room(self._replay.graph.launch, gpu.stream)
                return
            for node in self._needed.values():
                if isinstance(node, KernelNode):
                    gpu.making_room(context.launch, node, gpu.stream)
                else:
                    to, start = node.arguments.tolist()
                    context.copy(to, start, Extent(node.length), gpu.stream)
        self._has_run = True

    def timed(self, table: Table) -> dict[str, float]:
        """The events are nodes of a graph, so that no time of Python's lies between them."""
        gpu, context = self._gpu, self._gpu.context
        self._bind(table)
        if not self._needed:
            return {}
        with context:
            graph = gpu.making_room(context.graph, list(self._needed.values()), gpu.stopwatch)
            gpu.unused.append(graph.destroy)
            gpu.making_room(graph.launch, gpu.stream)
            gpu.destroy_unused()  # which waits for the GPU
            return {gpu.name: context.seconds_between(*gpu.stopwatch)}
