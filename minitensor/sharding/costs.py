"""The cost model: what a kernel, an exchange between devices and a resharding cost.

The placement pass knows no machine, and compares its options by `bytes_sent`. `CostModel` turns
those bytes into seconds. The planner's solver prices its strategies with it, and the prediction
prices a finished schedule.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from minitensor.base.mesh import Mesh, Partial, Placement, Replicate, Shard
from minitensor.sharding.rules import SUM, R

Placements: TypeAlias = tuple[Placement, ...]  # along each mesh axis
Sizes: TypeAlias = tuple[int, ...]

# Above this, a collective's fixed cost is less than that of copying into and out of a bucket.
SMALL_BYTES = 64 << 10
_SAVED_BY_BUCKET = 0.9  # of a small all-reduce's latency
_NEVER_HIDDEN = 0.25  # of an exchange: some find the link busy, or no kernel to run beside
_MOST_UNEVEN = 1.34  # of the largest part over an equal share


def bytes_sent(before: Placement, after: Placement, devices: int) -> float:
    """By all devices along one mesh axis to change a placement, for each byte of the tensor."""
    if isinstance(before, Replicate):
        return 0
    if isinstance(before, Shard):  # an all-to-all or an all-gather
        return (devices - 1) / (devices if isinstance(after, Shard) else 1)
    return (devices - 1) * (1 if isinstance(after, Shard) else 2)  # reduce-scatter or all-reduce


def is_swapped(partial: Placement, devices: int, whole_bytes: int) -> bool:
    """Whether an all-reduce is one exchange, in which two devices swap their whole parts."""
    return devices == 2 and partial == SUM and whole_bytes > SMALL_BYTES


def next_reduction(held: Placements, wanted: Placements) -> tuple[int, Placement] | None:
    """A resharding first reduces partial values: the next mesh axis, and its placement after."""
    for axis, (before, after) in enumerate(zip(held, wanted, strict=True)):
        if isinstance(before, Partial) and before != after:
            return axis, after if isinstance(after, Shard) and after not in held[axis + 1 :] else R
    return None


class Link(NamedTuple):
    bandwidth: float  # bytes that a device receives in a second
    latency: float  # seconds


class CostModel:
    """Seconds on the busiest device of a mesh that has a link for each axis.

    Where devices copy while they compute, which `overlaps` says, kernels can hide an exchange.
    """

    def __init__(
        self,
        mesh: Mesh,
        flops: float,
        memory_bandwidth: float,
        links: Sequence[Link],
        overlaps: bool = False,
    ) -> None:
        self.mesh, self.links, self.overlaps = mesh, links, overlaps
        self._flops, self._memory_bandwidth = flops, memory_bandwidth
        self.local, self.reshard = functools.cache(self._local), functools.cache(self._reshard)

    def kernel(self, operations: float, traffic: float) -> float:
        """By the roofline: the slower of its arithmetic and the bytes that it reads and writes."""
        return max(operations / self._flops, traffic / self._memory_bandwidth)

    def exchange(self, written: float, received: Mapping[int, float]) -> float:
        """A device fills `written` bytes, of which so many arrive along each mesh axis."""
        sending = sum(size / self.links[axis].bandwidth for axis, size in received.items())
        latency = max((self.links[axis].latency for axis in received), default=0)
        return self.kernel(0, 2 * written) + latency + sending

    def _exposed(self, seconds: float, cover: float) -> float:
        """How long devices wait for an exchange, with `cover` seconds of kernels beside it."""
        return max(seconds - cover, _NEVER_HIDDEN * seconds) if self.overlaps else seconds

    def _local(self, sizes: Sizes, placements: Placements) -> float:
        """The elements of the largest part; infinite if the parts would be too uneven."""
        total = 1.0
        for dim, size in enumerate(sizes):
            parts = math.prod(
                n for n, p in zip(self.mesh.shape, placements, strict=True) if p == Shard(dim)
            )
            if parts > 1 and (size < parts or -(-size // parts) * parts > _MOST_UNEVEN * size):
                return math.inf
            total *= -(-size // parts)
        return total

    def _gather(self, size: float, axes: Sequence[int]) -> float:
        """Each device fills `size` bytes from those along some axes, the slowest link first."""
        received, rest = {}, size
        for axis in sorted(axes, key=self.links.__getitem__):
            rest /= self.mesh.shape[axis]
            received[axis] = rest * bytes_sent(Shard(0), R, self.mesh.shape[axis])
        return self.exchange(size, received)

    def _reshard(
        self,
        sizes: Sizes,
        itemsize: int,
        held: Placements,
        wanted: Placements,
        cover: float = 0,
        density: float = 1,
    ) -> float:
        """Seconds for the steps that `reshard.py` takes; infinite if there are none.

        Each of their exchanges has `cover` seconds of kernels that do not depend on it. A `density`
        under 1 is the share of its rows that a lookup's gradient fills; see `sparse_sums.py`.
        """
        begun = [
            (p, q) for p, q in zip(held, wanted, strict=True) if isinstance(q, Partial) and p != q
        ]
        if any(change != (R, SUM) for change in begun):
            return math.inf
        final = self.local(sizes, wanted) * itemsize
        seconds = self.kernel(0, 2 * final) if begun else 0.0
        while (step := next_reduction(held, wanted)) is not None:
            (axis, after), size = step, self.local(sizes, held) * itemsize
            whole_bytes = math.prod(sizes) * itemsize
            if density < 1 and (held[axis], wanted[axis]) == (SUM, R):
                # The indices travel too, in an exchange of their own.
                rows = self._gather(density * size, [axis]) + self.links[axis].latency
                seconds += self._exposed(rows, cover) + self.kernel(0, 2 * density * size)
            elif after == R and is_swapped(held[axis], self.mesh.shape[axis], whole_bytes):
                swap = self.exchange(size, {axis: size})
                seconds += self._exposed(swap, cover) + self.kernel(0, size)
            else:
                once = self._gather(size, [axis])
                if size <= SMALL_BYTES and set(wanted) == {R}:
                    once -= self.links[axis].latency * _SAVED_BY_BUCKET
                # A reduce-scatter moves as much as a gather, and an all-reduce is one of each.
                phases = 2 if after == R else 1
                seconds += self._exposed(once, cover) * phases + self.kernel(0, size)
            held = (*held[:axis], after, *held[axis + 1 :])
        changed = [axis for axis, (p, q) in enumerate(zip(held, wanted, strict=True)) if p != q]
        # Axes that split one dimension nest, so a change in an outer one moves the inner too.
        moving = [
            axis
            for axis, p in enumerate(held)
            if isinstance(p, Shard)
            and any(a <= axis and p in (held[a], wanted[a]) for a in changed)
        ]
        return seconds + self._exposed(self._gather(final, moving), cover) if moving else seconds
