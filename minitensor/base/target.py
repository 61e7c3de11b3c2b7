"""`Target`: what the code generator knows of a CPU or GPU, such as vector and cache sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from minitensor.dtype import DType, dtypes


@dataclass(frozen=True)
class DotInstruction:
    """One hardware step of `accumulator += a @ b`, on tiles of m x k and k x n."""

    m: int
    n: int  # the most, if it reads shared memory: any multiple of 8 up to that will do
    k: int
    operand: DType
    accumulator: DType
    items: int  # the work-items that execute it together
    reads_shared: bool = False  # whether it takes operands from shared memory, in the background
    is_signed: bool = False  # whether the bytes of both operands are, and not the second's alone


# AVX-512's and Arm's, which are the op DOT2: each lane adds the products of two pairs.
VDPBF16PS = DotInstruction(1, 16, 2, dtypes.bfloat16, dtypes.float32, items=1)
BFDOT = DotInstruction(1, 4, 2, dtypes.bfloat16, dtypes.float32, items=1)
# These are the op DOT4: each lane adds the products of four unsigned and four signed bytes. Without
# VNNI it takes two instructions, and the sums of pairs have only 16 bits.
VPDPBUSD = DotInstruction(1, 8, 4, dtypes.int8, dtypes.int32, items=1)
VPMADDUBSW = DotInstruction(1, 8, 4, dtypes.int8, dtypes.int16, items=1)
SDOT = DotInstruction(1, 4, 4, dtypes.int8, dtypes.int32, items=1, is_signed=True)  # Arm's


@dataclass(frozen=True)
class Target:
    """An instruction set and the sizes that kernels are fitted to."""

    name: str
    vector_bytes: int
    vector_registers: int
    l2_bytes: int = 512 << 10
    group_size: int = 0  # the most work-items in a group; 0 where threads run vector code
    shared_bytes: int = 0  # for one work-group
    float64: bool = True
    fuses_attention: bool = True
    most_arguments: int = 1 << 20
    has_addresses: bool = True  # whether an argument can start anywhere in a buffer
    largest_group: int = 0  # if a kernel with few registers may have more than `group_size`
    units: int = 64  # of a GPU: how many groups it takes to give each of its processors one
    warp_size: int = 0  # the work-items that can read each other's registers
    native_maths: bool = False  # has 16-bit conversions, a max that keeps NaN, EXP2_FAST; no fmod
    widens_float16: bool = False  # in one instruction, though it has no other 16-bit conversion
    dots: tuple[DotInstruction, ...] = ()  # those that beat multiply-adds, the fastest first

    def lanes(self, dtype: DType) -> int:
        """Elements in one vector register. Narrow types are computed on in 32-bit lanes."""
        return self.vector_bytes // max(4, dtype.itemsize)

    def with_groups_up_to(self, items: int) -> Target:
        """This GPU with work-groups of at most so many work-items, and still a power of two."""
        most = 1 << (items.bit_length() - 1)
        return replace(self, group_size=min(most, self.group_size), largest_group=most)


TargetOf = Callable[[str], Target]  # by the name of a device


def nvidia_target(capability: int, units: int, shared_bytes: int) -> Target:
    """A GPU of compute capability 8.0 (given as 80) or later."""
    halves = dtypes.bfloat16, dtypes.float16
    dots = [DotInstruction(16, 8, 16, dtype, dtypes.float32, items=32) for dtype in halves]
    if capability == 90:  # no later GPU has wgmma
        dots[:0] = (DotInstruction(64, 256, 16, x, dtypes.float32, 128, True) for x in halves)
    return Target(
        "sm_90a" if capability == 90 else f"sm_{min(capability, 90)}",
        vector_bytes=16,
        vector_registers=64,
        group_size=256,
        largest_group=1024,
        shared_bytes=shared_bytes,
        most_arguments=4096 // 8 - 3,  # scratch, status and the number of parts are three more
        units=units,
        warp_size=32,
        native_maths=True,
        dots=tuple(dots),
    )


TARGETS = {
    target.name: target
    for target in (
        Target("avx512", vector_bytes=64, vector_registers=32),
        Target("avx2", vector_bytes=32, vector_registers=16),
        Target("neon", vector_bytes=16, vector_registers=32),
        Target("generic", vector_bytes=16, vector_registers=16),
    )
}

GPU_TARGETS = {  # an A100 and an H100
    "sm_80": nvidia_target(80, units=108, shared_bytes=163 << 10),
    "sm_90": nvidia_target(90, units=132, shared_bytes=227 << 10),
}
