"""Host memory, recycled: page faults on fresh memory cost more than most kernels."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import threading
from collections import deque

from minitensor.counters import count_memory
from minitensor.helpers import round_up

# Held while a plan is built or run, and by whatever else touches the runtime's tables.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_ALWAYS_KEPT = 64 << 20  # bytes that may wait for reuse however little has been in use

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.free.argtypes = (ctypes.c_void_p,)


@functools.lru_cache(maxsize=4096)
def _size_class(size: int) -> int:
    """Eight sizes per doubling, so that nearby sizes share memory and little is wasted."""
    return round_up(max(size, 1), max(_ALIGNMENT, 1 << max(size.bit_length() - 4, 0)))


class _Allocator:
    """Holds at most half as much again as the most that has been in use at once."""

    def __init__(self) -> None:
        # Finalizers run at any moment and in any thread, so they only append here.
        self.returned: deque[tuple[int, int]] = deque()
        self._idle: dict[int, list[int]] = {}  # by size, the longest unused size first
        self._in_use = self._peak = self.held = 0
        self._physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def take(self, size: int) -> int | None:
        while self.returned:
            address, its_size = self.returned.popleft()
            self._in_use -= its_size
            self._idle[its_size] = addresses = self._idle.pop(its_size, [])
            addresses.append(address)
        if waiting := self._idle.get(size):
            taken: int | None = waiting.pop()
        elif size > self._physical:
            return None
        else:
            self._trim(max(self._peak, self._in_use + size) * 3 // 2 + _ALWAYS_KEPT - size)
            if (taken := self._fresh(size)) is None:
                self._trim(0)
                taken = self._fresh(size)
        if taken is not None:
            self._in_use += size
            self._peak = max(self._peak, self._in_use)
        return taken

    def _fresh(self, size: int) -> int | None:
        address, huge = ctypes.c_void_p(), size >= _HUGE_PAGE
        if _libc.posix_memalign(ctypes.byref(address), _HUGE_PAGE if huge else _ALIGNMENT, size):
            return None
        if huge and hasattr(mmap, "MADV_HUGEPAGE"):
            _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
        self.held += size
        return address.value

    def _trim(self, limit: int) -> None:
        while self.held > limit and self._idle:
            size = next(iter(self._idle))
            for address in self._idle.pop(size):
                _libc.free(address)
                self.held -= size


_allocator = _Allocator()


class Block:
    """Aligned memory that returns to the allocator when the last reference goes.

    It counts towards a device's use from when it has one. A block on `NULL` only counts.
    """

    __slots__ = ("_reserved", "address", "device", "nbytes")

    def __init__(self, device: str | None, nbytes: int, counted: bool = True) -> None:
        self.address, self.nbytes, self._reserved = 0, nbytes, 0
        self.device: str | None = None
        if device is None or not device.startswith("NULL"):
            size = _size_class(nbytes)
            with LOCK:
                address = _allocator.take(size)
            if address is None:
                raise MemoryError(f"cannot allocate {nbytes:,} bytes on {device or 'the host'}")
            self.address, self._reserved = address, size
        if counted and device is not None:
            self.count_on(device)

    def count_on(self, device: str) -> None:
        self.device = device
        count_memory(device, self.nbytes)

    def __del__(self) -> None:
        try:
            if self._reserved:
                _allocator.returned.append((self.address, self._reserved))
            if self.device is not None:
                count_memory(self.device, -self.nbytes)
        except (AttributeError, TypeError):  # the interpreter is shutting down
            pass
