"""The driver of `CUDA_EMULATE`: memory is the host's, and kernels run in the PTX emulator.

A stream runs as late as it can: only when the host waits for it, or for a stream that waits for it.
So work that is not ordered as it should be gives a wrong result here, and not just on a busy GPU.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.backends.cuda import emulator
from minitensor.backends.cuda.driver import Extent, KernelNode, Node, Properties
from minitensor.base import system
from minitensor.base.settings import CUDA_EMULATE, CUDA_EMULATE_ARCH
from minitensor.base.target import GPU_TARGETS, Target
from minitensor.errors import DeviceError
from minitensor.runtime.allocator import host_array

_ALIGNMENT = 256  # what NVIDIA's driver promises
_JUNK_BYTES = 1 << 24  # so much of new memory is filled with a pattern, which is NaN as a float

Work = Callable[[], object]


class EmulatedDriver:
    name = "an emulator on the CPU"
    is_emulated = True

    def count(self) -> int:
        return int(CUDA_EMULATE.value)

    def properties(self, ordinal: int) -> Properties:
        if (target := GPU_TARGETS.get(name := CUDA_EMULATE_ARCH.value)) is None:
            raise DeviceError(f"CUDA_EMULATE_ARCH={name}: it must be {' or '.join(GPU_TARGETS)}")
        capability = int(name.removeprefix("sm_"))
        return Properties(
            f"emulated {name}", capability, target.units, target.shared_bytes, system.memory_bytes()
        )

    def open(self, ordinal: int, name: str) -> EmulatedContext:
        return EmulatedContext(name)


class _Stream:
    def __init__(self) -> None:
        self._waiting: deque[Work] = deque()
        self.given = 0  # how many pieces of work, ever

    def give(self, work: Work) -> None:
        self._waiting.append(work)
        self.given += 1

    def run_until(self, count: int) -> None:
        try:
            while self.given - len(self._waiting) < count:
                self._waiting.popleft()()
        except DeviceError:
            while self._waiting:  # what goes wrong in the wake of a fault is no news
                with contextlib.suppress(DeviceError):
                    self._waiting.popleft()()
            raise


class _Event:
    def __init__(self) -> None:
        self.reach: Work = lambda: None  # runs all that came before its latest record
        self.time = 0.0

    def stamp(self) -> None:
        self.time = time.perf_counter()


class EmulatedContext:
    def __init__(self, name: str) -> None:
        self._name = name
        self._allocations: dict[int, NDArray[np.uint8]] = {}  # pinned ones too
        self._starts: list[int] = []  # sorted
        self._streams: list[_Stream] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def allocate(self, size: int) -> int:
        padded = np.empty(size + _ALIGNMENT, np.uint8)
        memory = padded[-padded.ctypes.data % _ALIGNMENT :][:size]
        memory[:_JUNK_BYTES] = 0xFF
        self._allocations[address := memory.ctypes.data] = memory
        bisect.insort(self._starts, address)
        return address

    allocate_pinned = allocate

    def free(self, address: int) -> None:
        del self._allocations[address], self._starts[bisect.bisect_left(self._starts, address)]

    def _around(self, address: int) -> tuple[int, int] | None:
        """The start and the size of the allocation that an address is in."""
        if at := bisect.bisect_right(self._starts, address):
            start = self._starts[at - 1]
            if address < start + (size := self._allocations[start].size):
                return start, size
        return None

    def _rows(self, address: int, extent: Extent, step: int) -> NDArray[np.uint8]:
        span, found = (extent.rows - 1) * step + extent.length, self._around(address)
        if found is None or address + span > sum(found):
            raise DeviceError(f"{self._name}: a copy of {span} bytes is outside its memory")
        shape = extent.rows, extent.length
        return np.ndarray(shape, np.uint8, host_array(address, (span,)), strides=(step, 1))

    def stream(self) -> _Stream:
        self._streams.append(_Stream())
        return self._streams[-1]

    def foreign_stream(self, handle: int) -> _Stream:
        raise DeviceError(f"{self._name} is emulated, and cannot reach another library's streams")

    def synchronize(self, stream: _Stream) -> None:
        stream.run_until(stream.given)

    def synchronize_all(self) -> None:
        for stream in self._streams:
            self.synchronize(stream)

    def event(self, timed: bool = False) -> _Event:
        return _Event()

    def record(self, event: _Event, stream: _Stream) -> None:
        stream.give(event.stamp)
        event.reach = functools.partial(stream.run_until, stream.given)

    def stream_wait(self, stream: _Stream, event: _Event) -> None:
        stream.give(event.reach)

    def host_wait(self, event: _Event) -> None:
        event.reach()

    def seconds_between(self, start: _Event, end: _Event) -> float:
        return end.time - start.time

    def compile(self, ptx: str, target: Target) -> bytes:
        return ptx.encode()

    def load(self, binary: bytes) -> emulator.Module:
        return _module(binary)

    def unload(self, module: emulator.Module) -> None:
        pass

    def function(self, module: emulator.Module, symbol: str, shared_bytes: int) -> Any:
        return module, symbol

    def work_of(self, node: Node) -> Work:
        """What a node does, with the arguments that it has now."""
        arguments = node.arguments.tolist()
        if isinstance(node, KernelNode):
            return functools.partial(self._run, node, arguments)
        to, start = arguments
        return functools.partial(self._move, self, to, start, Extent(node.length))

    def _run(self, kernel: KernelNode, arguments: list[int]) -> None:
        module, symbol = kernel.function
        if module.parameters(symbol) != [8] * len(arguments):
            raise DeviceError(f"{self._name}: {symbol} does not take {len(arguments)} words")
        module.launch(
            symbol,
            grid=(kernel.blocks, 1, 1),
            block=(kernel.threads, 1, 1),
            shared_bytes=kernel.shared_bytes,
            arguments=arguments,
            memory=sorted({found for x in arguments if (found := self._around(x))}),
        )

    def _move(self, source: EmulatedContext, to: int, start: int, extent: Extent) -> None:
        self._rows(to, extent, extent.to_step)[:] = source._rows(start, extent, extent.from_step)

    def launch(self, kernel: KernelNode, stream: _Stream) -> None:
        stream.give(self.work_of(kernel))

    def copy(self, to: int, start: int, extent: Extent, stream: _Stream) -> None:
        self.copy_from(self, to, start, extent, stream)

    def enable_peer(self, peer: EmulatedContext) -> None:
        pass

    def copy_from(
        self, peer: EmulatedContext, to: int, start: int, extent: Extent, stream: _Stream
    ) -> None:
        stream.give(functools.partial(self._move, peer, to, start, extent))

    def graph(self, nodes: Sequence[Node], between: tuple[_Event, _Event] | None = None) -> _Graph:
        return _Graph(self, nodes, between)


@functools.lru_cache(maxsize=16)  # so that the GPUs of a mesh share it
def _module(ptx: bytes) -> emulator.Module:
    return emulator.Module(ptx.decode())


class _Graph:
    def __init__(
        self, context: EmulatedContext, nodes: Sequence[Node], between: tuple[_Event, _Event] | None
    ) -> None:
        self._context, self._nodes, self._between = context, nodes, between
        self._work = [context.work_of(node) for node in nodes]

    def update(self, position: int) -> None:
        self._work[position] = self._context.work_of(self._nodes[position])

    def launch(self, stream: _Stream) -> None:
        if self._between:
            self._context.record(self._between[0], stream)
        for work in self._work:
            stream.give(work)
        if self._between:
            self._context.record(self._between[1], stream)

    def destroy(self) -> None:
        self._work.clear()
