"""The caching allocator, which keeps freed memory for reuse, and the one for the host's memory.

Fresh pages cost more than most kernels, and so does a driver's call. A back end subclasses
`Allocator` with its own `raw_alloc`, `raw_free`, `read` and `write`.
"""

from __future__ import annotations

import abc
import ctypes
import functools
import os
import threading
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.base import system
from minitensor.helpers import round_up

# Held while a plan is built or run, and by whatever else touches the runtime's tables.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_ALWAYS_KEPT = 64 << 20  # bytes that may wait for reuse however little has been in use

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_libc.free.argtypes = (ctypes.c_void_p,)
_ALL_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(_ALIGNMENT))


@functools.lru_cache(maxsize=4096)
def size_class(size: int) -> int:
    """Eight sizes per doubling, so that nearby sizes share memory and little is wasted."""
    return round_up(max(size, 1), max(_ALIGNMENT, 1 << max(size.bit_length() - 4, 0)))


def host_array(address: int, shape: tuple[int, ...], dtype: Any = np.uint8) -> NDArray[Any]:
    """A view of the host's memory."""
    return np.ndarray(shape, dtype, _ALL_MEMORY, address - _ALIGNMENT)


class Allocator(abc.ABC):
    """Holds at most half as much again as the most that has been in use at once.

    An address is any number but zero that names memory to its back end.
    """

    def __init__(self, largest: int) -> None:
        # Finalizers run at any moment and in any thread, so they only append here.
        self.returned: deque[tuple[int, int]] = deque()
        self.largest = largest
        self._idle: dict[int, list[int]] = {}  # by size, the longest unused size first
        self._in_use = self._peak = self.held = 0

    @abc.abstractmethod
    def raw_alloc(self, size: int) -> int | None: ...

    @abc.abstractmethod
    def raw_free(self, address: int) -> None: ...

    @abc.abstractmethod
    def write(self, address: int, values: NDArray[Any], dtype: np.dtype[Any]) -> None:
        """Stores the values row-major, converted to `dtype`."""

    @abc.abstractmethod
    def read(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The values, once the device's work is done. They may be a view."""

    def rounded_size(self, size: int) -> int:
        return size_class(size)

    def empty_cache(self) -> None:
        """Frees all the memory that waits for reuse."""
        self._collect()
        self._trim(0)

    def _collect(self) -> None:
        while self.returned:
            address, its_size = self.returned.popleft()
            self._in_use -= its_size
            self._idle[its_size] = addresses = self._idle.pop(its_size, [])
            addresses.append(address)

    def alloc(self, size: int) -> int | None:
        self._collect()
        if waiting := self._idle.get(size):
            taken: int | None = waiting.pop()
        elif size > self.largest:
            return None
        else:
            self._trim(max(self._peak, self._in_use + size) * 3 // 2 + _ALWAYS_KEPT - size)
            if (taken := self.raw_alloc(size)) is None:
                self._trim(0)
                taken = self.raw_alloc(size)
            self.held += 0 if taken is None else size
        if taken is not None:
            self._in_use += size
            self._peak = max(self._peak, self._in_use)
        return taken

    def _trim(self, limit: int) -> None:
        while self.held > limit and self._idle:
            size = next(iter(self._idle))
            for address in self._idle.pop(size):
                self.raw_free(address)
                self.held -= size


class _Host(Allocator):
    def raw_alloc(self, size: int) -> int | None:
        address, huge = ctypes.c_void_p(), size >= _HUGE_PAGE
        if _libc.posix_memalign(ctypes.byref(address), _HUGE_PAGE if huge else _ALIGNMENT, size):
            return None
        if huge and address.value:
            system.ask_for_huge_pages(address.value, size)
        return address.value

    def raw_free(self, address: int) -> None:
        _libc.free(address)

    def write(self, address: int, values: NDArray[Any], dtype: np.dtype[Any]) -> None:
        np.copyto(host_array(address, values.shape, dtype), values, casting="unsafe")

    def read(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return host_array(address, shape, dtype)


HOST = _Host(system.memory_bytes())
