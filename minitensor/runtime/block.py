"""A piece of one device's memory."""

from __future__ import annotations

import functools

from minitensor.counters import count_memory
from minitensor.mesh import device_kind
from minitensor.runtime import opencl
from minitensor.runtime.allocator import HOST, LOCK, Allocator
from minitensor.runtime.world import world


@functools.cache
def allocator_for(device: str | None) -> Allocator | None:
    """None if the device's memory is not in this process."""
    kind = device_kind(device or "LLVM")
    if device is not None and kind == "WORKER":
        world().check(device)
    if kind in ("NULL", "WORKER"):
        return None
    return opencl.queue_for(device) if kind == "CL" else HOST


class Block:
    """Aligned memory that returns to its allocator when the last reference goes.

    It counts towards a device's use from when it has one. A block on `NULL` only counts.
    """

    __slots__ = ("_reserved", "address", "allocator", "device", "lease", "nbytes")
    lease: object  # of a WORKER device's block: it keeps the memory there

    def __init__(self, device: str | None, nbytes: int, counted: bool = True) -> None:
        self.address, self.nbytes, self._reserved = 0, nbytes, 0
        self.device: str | None = None
        self.allocator = allocator = allocator_for(device)
        if allocator is not None:
            size = allocator.room_for(nbytes)
            with LOCK:
                address = allocator.take(size)
            if address is None:
                limit = f", which takes at most {allocator.largest:,}" * (size > allocator.largest)
                raise MemoryError(
                    f"cannot allocate {nbytes:,} bytes on {device or 'the host'}{limit}"
                )
            self.address, self._reserved = address, size
        if counted and device is not None:
            self.count_on(device)

    def count_on(self, device: str) -> None:
        self.device = device
        count_memory(device, self.nbytes)

    def __del__(self) -> None:
        try:
            if self._reserved:
                self.allocator.returned.append((self.address, self._reserved))  # type: ignore[union-attr]
            if self.device is not None:
                count_memory(self.device, -self.nbytes)
        except (AttributeError, TypeError):  # the interpreter is shutting down
            pass
