"""`GlobalCounters`, which counts the work done and the memory held, and `log` for DEBUG output."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import ClassVar


class GlobalCounters:
    """Totals since the last `reset()`, summed over all devices."""

    kernel_count: ClassVar[int] = 0
    global_ops: ClassVar[int] = 0  # arithmetic operations; a multiply-add is two
    global_mem: ClassVar[int] = 0  # bytes that kernels read and wrote
    time_sum_s: ClassVar[float] = 0.0  # seconds in native code
    compile_count: ClassVar[int] = 0  # kernels compiled, not found in a cache
    bytes_moved: ClassVar[int] = 0  # bytes sent from one device to another
    messages_sent: ClassVar[int] = 0  # commands that the script's process sent to workers
    mem_used: ClassVar[int] = 0
    mem_used_per_device: ClassVar[dict[str, int]] = {}
    mem_peak_per_device: ClassVar[dict[str, int]] = {}

    @classmethod
    def reset(cls) -> None:
        """Zeroes the counts and sets the peaks to current use."""
        cls.kernel_count = cls.global_ops = cls.global_mem = 0
        cls.compile_count = cls.bytes_moved = cls.messages_sent = 0
        cls.time_sum_s = 0.0
        cls.mem_peak_per_device.update(cls.mem_used_per_device.copy())


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For work that is not the user's, and that frees its memory. Totals and peaks stay."""
    names = [name for name in GlobalCounters.__annotations__ if not name.startswith("mem_used")]
    before = {name: copy.copy(getattr(GlobalCounters, name)) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(GlobalCounters, name, value)


def count_memory(device: str, change: int) -> None:
    """Notes that `device` now holds `change` more bytes."""
    GlobalCounters.mem_used += change
    used = GlobalCounters.mem_used_per_device.get(device, 0) + change
    GlobalCounters.mem_used_per_device[device] = used
    if used >= GlobalCounters.mem_peak_per_device.get(device, 0):
        GlobalCounters.mem_peak_per_device[device] = used


def log(message: str) -> None:
    """Writes one DEBUG message. It goes to stderr so that a program's own output stays clean."""
    print(message, file=sys.stderr)
