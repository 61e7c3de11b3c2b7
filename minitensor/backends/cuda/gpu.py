"""An open GPU: its pooled memory, its streams, and the way to and from the host.

All of a GPU's work is in the order of its main stream, which also waits for any copy on another
stream that touches its memory, within that copy's batch. So memory is reused without waiting.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from minitensor.backends.cuda.driver import Driver, Event, Extent, Properties
from minitensor.backends.cuda.nvidia import NvidiaDriver
from minitensor.base.mesh import device_ordinal
from minitensor.base.settings import CUDA_EMULATE
from minitensor.errors import DeviceError
from minitensor.helpers import round_up
from minitensor.runtime.allocator import LOCK, Allocator, host_array, size_class
from minitensor.runtime.block import Block

T = TypeVar("T")

_OLDEST_CAPABILITY = 80
_BATCHES_AHEAD = 8  # of the GPU, so that errors and Ctrl-C are not far behind the script
_EXCHANGES_APART = 32  # with more in flight, a wait for one is also a wait for a later one
_PAGE_BYTES = 4 << 20  # of pinned staging memory
_PAGES = 8


@functools.cache
def _driver(is_emulated: bool) -> Driver:
    if not is_emulated:
        return NvidiaDriver()
    from minitensor.backends.cuda.emulated import EmulatedDriver  # a GPU's user needs none of it

    return EmulatedDriver()


def driver() -> Driver:
    """For the present settings."""
    return _driver(CUDA_EMULATE.value > 0)


def properties_of(device: str) -> Properties:
    """Those of a GPU that we can use."""
    ordinal, count = device_ordinal(device), driver().count()
    if ordinal >= count:
        cause = f"CUDA_EMULATE={count}" if driver().is_emulated else "see CUDA_VISIBLE_DEVICES"
        raise DeviceError(f"there is no {device}: the number of GPUs is {count} ({cause})")
    found = driver().properties(ordinal)
    if found.capability < _OLDEST_CAPABILITY:
        raise DeviceError(
            f"{device} is a {found.name}, of compute capability {found.capability / 10}, and "
            f"{_OLDEST_CAPABILITY / 10} (Ampere) is needed. DEV=CL can use older GPUs."
        )
    return found


class Gpu(Allocator):
    def __init__(self, its_driver: Driver, name: str) -> None:
        super().__init__(properties_of(name).memory_bytes)
        self.name, self._is_exact = name, its_driver.is_emulated
        self.context = context = its_driver.open(device_ordinal(name), name)
        with context:
            self.stream, self.peer_stream = context.stream(), context.stream()
            self.ready = context.event()  # of the main stream
            self._copied = itertools.cycle([context.event() for _ in range(_EXCHANGES_APART)])
            self.stopwatch = context.event(timed=True), context.event(timed=True)
            self._batch_ends = deque(context.event() for _ in range(_BATCHES_AHEAD))
            # Kernels write it only when they fail, so it can lie where the host reads it for free.
            self.status_address = context.allocate_pinned(8)
        self._status = host_array(self.status_address, (1,), np.int64)
        self._status[0] = 0
        self._staging = _Staging(self)
        self._scratch: Callable[[], Scratch | None] = lambda: None
        self._peers: set[Gpu] = set()
        # Finalizers run at any moment and in any thread, so they only append here.
        self.unused: deque[Callable[[], None]] = deque()
        self.given_back: deque[Block] = deque()  # by other libraries, which may still be reading

    def alloc(self, size: int) -> int | None:
        if count := len(self.given_back):
            with self.context:
                self.context.synchronize_all()
            for _ in range(count):
                self.given_back.popleft()
        return super().alloc(size)

    def rounded_size(self, size: int) -> int:
        return max(size, 1) if self._is_exact else size_class(size)  # the emulator sees overruns

    def raw_alloc(self, size: int) -> int | None:
        try:
            with self.context:
                return self.context.allocate(size)
        except MemoryError:
            return None

    def raw_free(self, address: int) -> None:
        with self.context:
            self.context.synchronize(self.stream)
            self.context.free(address)

    def making_room(self, call: Callable[..., T], *arguments: Any) -> T:
        """Calls the driver, and if that has no memory, again after freeing what is cached."""
        try:
            return call(*arguments)
        except MemoryError:
            self.empty_cache()
            return call(*arguments)

    def destroy_unused(self) -> None:
        """Gives the driver back the graphs and modules that nothing uses. Needs the context."""
        if self.unused:
            self.context.synchronize(self.stream)
        while self.unused:
            self.unused.popleft()()

    def scratch(self, size: int) -> Scratch:
        """Kernels run one at a time, so batches share it. It lives while one of them does."""
        if (shared := self._scratch()) is None or shared.nbytes < size:
            self._scratch = weakref.ref(shared := Scratch(self.name, size, counted=False))
        return shared

    def reach(self, peer: Gpu) -> None:
        """Prepares for copies from another GPU."""
        if peer not in self._peers:
            with self.context:
                self.making_room(self.context.enable_peer, peer.context)
            self._peers.add(peer)

    def mark_copies(self) -> Event:
        """An event behind what the peer stream has been given. Needs the context."""
        self.context.record(event := next(self._copied), self.peer_stream)
        return event

    def write(self, address: int, values: NDArray[Any], dtype: np.dtype[Any]) -> None:
        plain = np.ascontiguousarray(values.astype(dtype, copy=False))
        self.upload(address, 0, plain.reshape(1, -1).view(np.uint8))

    def read(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        values = np.empty(shape, dtype)
        self.download(address, 0, values.reshape(1, -1).view(np.uint8))
        return values

    def upload(self, address: int, step: int, rows: NDArray[np.uint8]) -> None:
        """Stores rows of bytes `step` apart. It takes a copy of them, and does not wait."""
        with LOCK, self.context:
            for offset, piece in _pieces(rows, step):
                staged, view = self._staging.take(*piece.shape)
                view[:] = piece
                count, length = piece.shape
                extent = Extent(length, count, step, length)
                self.context.copy(address + offset, staged, extent, self.stream)

    def download(self, address: int, step: int, rows: NDArray[np.uint8]) -> None:
        """Fills rows of bytes from those that lie `step` apart."""
        with LOCK, self.context:
            for offset, piece in _pieces(rows, step):
                staged, view = self._staging.take(*piece.shape)
                count, length = piece.shape
                extent = Extent(length, count, length, step)
                self.context.copy(staged, address + offset, extent, self.stream)
                self.context.synchronize(self.stream)
                piece[:] = view

    def finish(self) -> None:
        with self.context:
            self.context.synchronize(self.stream)

    def take_status(self) -> int:
        """Waits for the GPU. Zero, or the size that an index was out of range for."""
        self.finish()
        status, self._status[0] = int(self._status[0]), 0
        return status

    def end_batch(self) -> None:
        """Waits if the host is too many batches ahead."""
        with self.context:
            self.context.host_wait(oldest := self._batch_ends[0])
            self.context.record(oldest, self.stream)
        self._batch_ends.rotate(-1)


class Scratch(Block):
    __slots__ = ("__weakref__",)


def _pieces(rows: NDArray[np.uint8], step: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Cuts rows into boxes that fit a page, each with its offset in the GPU's memory."""
    count, length = rows.shape
    together = max(1, _PAGE_BYTES // max(length, 1))
    for row in range(0, count, together):
        for column in range(0, length, _PAGE_BYTES):
            yield row * step + column, rows[row : row + together, column : column + _PAGE_BYTES]


class _Staging:
    """A ring of pinned pages. The host waits only if a whole ring of copies is still to be made."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._used = gpu, _PAGE_BYTES  # of the last page
        self._pages: deque[tuple[int, Event]] = deque()  # each with the end of its last copy

    def take(self, rows: int, length: int) -> tuple[int, NDArray[np.uint8]]:
        """Room for one copy on the main stream: its address, and a view of it."""
        if self._used + rows * length > _PAGE_BYTES:
            self._turn_page()
        address = self._pages[-1][0] + self._used
        self._used += round_up(rows * length, 256)
        return address, host_array(address, (rows, length))

    def _turn_page(self) -> None:
        context, pages = self._gpu.context, self._pages
        if pages:
            context.record(pages[-1][1], self._gpu.stream)
        if len(pages) < _PAGES:
            page = self._gpu.making_room(context.allocate_pinned, _PAGE_BYTES)
            pages.append((page, context.event()))
        else:
            context.host_wait(pages[0][1])
            pages.rotate(-1)
        self._used = 0


_opened: dict[tuple[Driver, str], Gpu] = {}


def gpu_for(device: str) -> Gpu:
    its_driver = driver()
    gpu = _opened.get((its_driver, device))
    if gpu is None or its_driver.is_emulated:  # the settings may have taken an emulated one away
        properties_of(device)
        with LOCK:
            if (gpu := _opened.get((its_driver, device))) is None:
                gpu = _opened[its_driver, device] = Gpu(its_driver, device)
    return gpu
