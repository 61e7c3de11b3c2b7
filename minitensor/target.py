"""What the code generator needs to know about a processor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from minitensor.dtype import DType


@dataclass(frozen=True)
class Target:
    """An instruction set and the sizes that schedules are fitted to."""

    name: str
    vector_bytes: int
    vector_registers: int
    l2_bytes: int = 512 << 10
    group_size: int = 0  # the most work-items in a group; 0 where threads run vector code
    shared_bytes: int = 0  # for one work-group
    bfloat16_dot: bool = False  # whether it has DOT2, and that beats two multiply-adds
    float64: bool = True
    most_arguments: int = 1 << 20
    has_addresses: bool = True  # whether an argument can start anywhere in a buffer

    def lanes(self, dtype: DType) -> int:
        """Elements in one vector register. Narrow types are computed on in 32-bit lanes."""
        return self.vector_bytes // max(4, dtype.itemsize)


TargetOf = Callable[[str], Target]  # by the name of a device

TARGETS = {
    target.name: target
    for target in (
        Target("avx512", vector_bytes=64, vector_registers=32),
        Target("avx2", vector_bytes=32, vector_registers=16),
        Target("neon", vector_bytes=16, vector_registers=32),
        Target("generic", vector_bytes=16, vector_registers=16),
    )
}
