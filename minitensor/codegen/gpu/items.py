"""How a kernel's loops are dealt out to work-items, and how wide a vector each can take."""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.target import Target
from minitensor.codegen.loops.axes import accesses, count, extent, stride
from minitensor.codegen.loops.linearize import alignment
from minitensor.uop.index import TRUE, both, unflatten
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp

VECTOR_BYTES = 16  # the most that an item moves with one instruction
_MOST_LANES = 8
_ITEMS_PER_UNIT = 1024


def enough_items(target: Target) -> int:
    """How many it takes to hide the memory's latency."""
    return target.units * _ITEMS_PER_UNIT


def largest_accesses(kernel: Kernel) -> list[UOp]:
    """The loads and stores, those of the largest buffers first."""
    return sorted(accesses(*kernel.stores), key=lambda access: -access.src[0].shape[0])


def starts_aligned(access: UOp, counter: UOp, width: int) -> bool:
    """Whether an access runs along a counter, from a multiple of `width` on."""
    return stride(access, counter) == 1 and alignment(access.src[1] - counter) % width == 0


def is_aligned(access: UOp, counter: UOp, width: int) -> bool:
    """Whether each `width` values of the counter are one aligned vector of an access."""
    is_even = isinstance(size := extent(counter), int) and size % width == 0
    return is_even and starts_aligned(access, counter, width)


def vector_width(among: Sequence[UOp], counter: UOp, allows_tail: bool = False) -> int:
    """The most values of a counter that the first access along it moves with one instruction."""
    along = [access for access in among if stride(access, counter) == 1]
    if not along:
        return 1
    large = (x for x in along if 2 * x.src[0].shape[0] >= along[0].src[0].shape[0])
    width = min(_MOST_LANES, VECTOR_BYTES // max(x.src[0].dtype.itemsize for x in large))
    fits = starts_aligned if allows_tail else is_aligned
    while width > 1 and not fits(along[0], counter, width):
        width //= 2
    return width


def locate(counters: Sequence[UOp], flat: UOp, width: int = 1) -> tuple[dict[UOp, UOp], UOp]:
    """The counters' values at a position in their flattened loops, and whether that exists.

    A position is `width` values of the last counter. Where it does not exist, nothing may be read.
    """
    if not counters:
        return {}, flat < 1
    sizes = [count([counter]) for counter in counters]
    *outer, inner = unflatten(flat, [*sizes[:-1], sizes[-1] // width])
    exists, values = TRUE, dict(zip(counters, (*outer, inner * width), strict=True))
    for counter, at in values.items():
        exists = both(exists, at < counter.src[0])
    return values, exists
