"""`Block`: one allocation on one device, which goes back to its allocator when it is dropped."""

from __future__ import annotations

from minitensor.base.counters import count_memory
from minitensor.runtime.allocator import HOST, LOCK
from minitensor.runtime.backend import Lease, backend_of


class Block:
    """Aligned memory that returns to its allocator when the last reference goes.

    It counts towards a device's use from when it has one. A block on `NULL` only counts.
    """

    __slots__ = ("_reserved", "address", "allocator", "device", "lease", "nbytes")
    lease: Lease  # of a remote device's block: it keeps the memory there

    def __init__(self, device: str | None, nbytes: int, counted: bool = True) -> None:
        self.address, self.nbytes, self._reserved = 0, nbytes, 0
        self.device: str | None = None
        allocator = HOST if device is None else backend_of(device).allocator(device)
        self.allocator = allocator
        if allocator is not None:
            size = allocator.rounded_size(nbytes)
            with LOCK:
                address = allocator.alloc(size)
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
