"""Groups of devices that hold parts of the same shapes, and so run the same kernels.

Ten rows over four devices are parts of 3, 3, 3 and 1, so there are two groups. Even shards make
one group however many devices there are, which keeps compile time flat.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from minitensor.base.mesh import Mesh, Shard, Sharding, to_mesh
from minitensor.dtype import dtypes
from minitensor.sharding.placement import sharding_of
from minitensor.uop.node import Shape, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Coordinate, MultiArg, Symbol
from minitensor.uop.rewrite import toposort

T = TypeVar("T")


class Group(NamedTuple):
    devices: Mesh
    ranks: tuple[int, ...]


class Groups:
    """The groups of each mesh in one graph. A MULTI has a source per group, in this order."""

    def __init__(self, sink: UOp) -> None:
        forms: dict[Mesh, set[tuple[Sharding, Shape]]] = defaultdict(set)
        for node in toposort([sink]):
            if node.device is not None and node.op is not Ops.CUSTOM_KERNEL:
                found = forms[node.device]
                if len(node.device) > 1:
                    found.add((sharding_of(node), node.shape))
        self._groups = {
            mesh: _group(mesh, list({_split_of(*form) for form in found}))
            for mesh, found in forms.items()
        }
        self._local_shape = functools.cache(Sharding.local_shape)
        self._made: dict[object, Any] = {}

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Keeps what is slow to make, such as an exchange, which lists every device."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def __getitem__(self, mesh: Mesh) -> tuple[Group, ...]:
        return self._groups[mesh]

    def multi(self, like: UOp, sharding: Sharding, part: Callable[[int, Group, Shape], UOp]) -> UOp:
        """The MULTI whose nth source is `part(n, group, local shape)`."""
        parts = tuple(
            part(position, group, self._local_shape(sharding, like.shape, group.ranks[0]))
            for position, group in enumerate(self[sharding.mesh])
        )
        return UOp(Ops.MULTI, like.dtype, parts, MultiArg(like.shape, sharding))


def _split_of(sharding: Sharding, shape: Shape) -> tuple[Sharding, Shape]:
    """The sharding, and of the shape only the sizes that it splits."""
    split = (size if Shard(axis) in sharding.placements else 0 for axis, size in enumerate(shape))
    return sharding.without_partial(), tuple(split)


def _group(mesh: Mesh, splits: Sequence[tuple[Sharding, Shape]]) -> tuple[Group, ...]:
    uneven = [split for split in splits if not _is_even(*split)]
    ranks: dict[object, list[int]] = defaultdict(list)
    for rank in range(len(mesh)):
        ranks[tuple(sharding.local_shape(shape, rank) for sharding, shape in uneven)].append(rank)
    return tuple(
        Group(to_mesh([mesh.devices[rank] for rank in members]), tuple(members))
        for members in ranks.values()
    )


def _is_even(sharding: Sharding, shape: Shape) -> bool:
    # The first device holds the most and the last the least.
    return sharding.local_shape(shape, 0) == sharding.local_shape(shape, len(sharding.mesh) - 1)


@functools.lru_cache(maxsize=64)
def coordinate(mesh: Mesh, axis: int) -> UOp:
    """A device's position along a mesh axis, as a variable that each device binds for itself."""
    positions = tuple((name, mesh.coordinates(r)[axis]) for r, name in enumerate(mesh.devices))
    return UOp(Ops.VAR, dtypes.index, (), Symbol(Coordinate(positions), 0, mesh.shape[axis] - 1))
