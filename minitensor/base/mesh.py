"""Device names, meshes and shardings: the types that say where a tensor's elements are.

A `Mesh` arranges devices along named axes. A `Sharding` gives a tensor one placement for each of
those, as in PyTorch's DTensor: `Replicate`, `Shard(dim)` or `Partial`. With `Shard(0)` on a mesh
of two, a tensor of 5 rows has rows 0 to 2 on the first device, and rows 3 and 4 on the second.
"""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from minitensor.base.selection import Selection, StridedBox
from minitensor.base.settings import DEV
from minitensor.errors import DeviceError, ShardingError
from minitensor.registry import HOST, KINDS


def _flagged_kind() -> str:
    """As in `CPU=1`. Every new tensor asks, and `os.environ.get` takes a microsecond to miss."""
    variables: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
    for flag in filter(variables.__contains__, map(str.encode, KINDS)):
        if variables[flag] == b"1":
            return flag.decode()
    return HOST


def device_name(name: str | None) -> str:
    """The one spelling of a device: `cpu:0` is `CPU`, and None is the default device."""
    if name is None:
        name = DEV.value or _flagged_kind()
    if type(name) is str and name in KINDS:
        return name
    match = re.fullmatch(r"([A-Za-z]+)(?::(\d+))?", name) if isinstance(name, str) else None
    if match is None or match[1].upper() not in KINDS:
        raise DeviceError(
            f"there is no device {name!r}; there are {', '.join(KINDS)}, "
            f"each with an optional ordinal such as {HOST}:1"
        )
    ordinal = int(match[2] or 0)
    return match[1].upper() + (f":{ordinal}" if ordinal else "")


def device_kind(name: str) -> str:
    return name.partition(":")[0]


def device_ordinal(name: str) -> int:
    return int(name.partition(":")[2] or 0)


class Mesh:
    """Devices arranged row-major along named axes.

    >>> Mesh([f"LLVM:{i}" for i in range(6)], dp=3, tp=2).shape
    (3, 2)
    """

    def __init__(self, devices: Sequence[str | None], **axes: int) -> None:
        if isinstance(devices, str) or len(devices) == 0:
            raise ShardingError(f"a mesh needs a list of devices, got {devices!r}")
        self.devices = tuple(device_name(device) for device in devices)
        self.names = tuple(axes)
        self.shape = tuple(axes.values()) or (len(self.devices),)
        if len(set(self.devices)) != len(self.devices):
            raise ShardingError(f"a mesh lists each device once, got {tuple(devices)}")
        if len({device_kind(device) for device in self.devices}) > 1:
            raise ShardingError(f"a mesh cannot mix back ends, got {tuple(devices)}")
        whole = all(isinstance(size, int) and size > 0 for size in self.shape)
        if not whole or math.prod(self.shape) != len(self.devices):
            raise ShardingError(f"Mesh: {len(self.devices)} devices do not fill the axes {axes}")
        if "axis" in axes:
            raise ShardingError("Mesh: 'axis' is an argument of shard() and cannot name an axis")
        self._hash = hash((self.devices, self.shape))

    def __eq__(self, other: object) -> bool:
        # Names only help to write placements; a tensor lies the same way under any.
        return self is other or (
            isinstance(other, Mesh) and (self.devices, self.shape) == (other.devices, other.shape)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # String hashes differ between processes, so a copy must compute its own.
        axes = dict(zip(self.names, self.shape, strict=False))
        return functools.partial(Mesh, self.devices, **axes), ()

    def __len__(self) -> int:
        return len(self.devices)

    def __repr__(self) -> str:
        axes = "".join(f", {n}={size}" for n, size in zip(self.names, self.shape, strict=False))
        return f"Mesh({self.devices}{axes})"

    def slice(self, **axes: int | builtins.slice) -> Selection:
        """The devices at an index or a Python slice of each named axis, by their ordinals.

        >>> Mesh([f"WORKER:{n}" for n in range(6)], dp=3, tp=2).slice(dp=slice(1, None), tp=0)
        Selection([2, 4])
        """
        for name, index in axes.items():
            if name not in self.names:
                raise ShardingError(f"slice: {self} has no axis named {name!r}")
            try:
                range(size := self.shape[self.names.index(name)])[index]
            except (IndexError, TypeError, ValueError):
                raise ShardingError(
                    f"slice: {name}={index!r} does not fit its size {size}"
                ) from None
        return self._selection(tuple(map(axes.get, self.names)))

    def _ranges(self, index: tuple[Any, ...]) -> list[range]:
        """An entry of `index` is an int, a slice, or None or absent for the whole axis."""
        pairs = itertools.zip_longest(self.shape, index)
        picked = (range(size) if at is None else range(size)[at] for size, at in pairs)
        return [x if isinstance(x, range) else range(x, x + 1) for x in picked]

    def _positions(self, index: tuple[Any, ...]) -> list[int]:
        positions = [0]
        for size, along in zip(self.shape, self._ranges(index), strict=True):
            positions = [outer * size + at for outer in positions for at in along]
        return positions

    @functools.cached_property
    def _strides(self) -> tuple[int, ...] | None:
        """By how much the ordinal grows along each axis, if it does so evenly."""
        ordinals = list(map(device_ordinal, self.devices))
        steps = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        strides = tuple(ordinals[step % len(self)] - ordinals[0] for step in steps)
        even = (
            ordinals[0] + sum(map(operator.mul, strides, self.coordinates(at)))
            for at in range(len(self))
        )
        return strides if list(even) == ordinals else None

    def _selection(self, index: tuple[Any, ...]) -> Selection:
        ranges = self._ranges(index)
        if self._strides is not None and all(ranges):
            pairs = list(zip(self._strides, ranges, strict=True))
            first = device_ordinal(self.devices[0]) + sum(stride * x.start for stride, x in pairs)
            if box := StridedBox.of(first, ((stride * x.step, len(x)) for stride, x in pairs)):
                return Selection._of(box)
        return Selection(device_ordinal(self.devices[at]) for at in self._positions(index))

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """The position along each axis of the device `devices[rank]`."""
        position = []
        for size in reversed(self.shape):
            rank, coordinate = divmod(rank, size)
            position.append(coordinate)
        return tuple(reversed(position))


DeviceLike: TypeAlias = str | Sequence[str] | Mesh | None


def to_mesh(device: DeviceLike) -> Mesh:
    """One device is a mesh of one, and a list of devices is a mesh with one axis."""
    if isinstance(device, Mesh):
        return device
    if isinstance(device, list | tuple):
        return _line(tuple(device))
    return _line((device_name(device),))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _line(devices: tuple[str, ...]) -> Mesh:
    return Mesh(devices)


def describe(mesh: Mesh) -> str | tuple[str, ...]:
    """A mesh as `Tensor.device` shows it."""
    return mesh.devices[0] if len(mesh) == 1 else mesh.devices


@dataclass(frozen=True)
class Replicate:
    """Every device along the mesh axis holds the same values."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Shard:
    """The tensor's axis `dim` is split along the mesh axis."""

    dim: int

    def __str__(self) -> str:
        return f"S({self.dim})"


@dataclass(frozen=True)
class Partial:
    """The value is the sum (or maximum, and so on) of what the devices along the mesh axis hold."""

    op: Literal["sum", "max", "min", "prod"] = "sum"

    def __str__(self) -> str:
        return f"P({self.op})"


Placement: TypeAlias = Replicate | Shard | Partial
# The part of a tensor that one device holds: a start and a size per axis.
Box: TypeAlias = tuple[tuple[int, Any], ...]


@dataclass(frozen=True)
class Sharding:
    """A placement per mesh axis, with the chunk length of each `Shard` (0 for the others).

    Coordinate r of a mesh axis owns `[r * chunk, (r + 1) * chunk)`, cut off at the end of the
    tensor's axis, so it may own nothing. Mesh axes that split the same axis nest in mesh order.
    """

    mesh: Mesh
    placements: tuple[Placement, ...]
    chunks: tuple[int, ...]

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Sharding and self._fields == other._fields)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, self._fields

    @functools.cached_property
    def _fields(self) -> tuple[Any, ...]:
        return self.mesh, self.placements, self.chunks

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._fields)

    @staticmethod
    def replicated(mesh: Mesh) -> Sharding:
        return _replicated(mesh, mesh.names)

    @staticmethod
    def even(mesh: Mesh, placements: Sequence[Placement], shape: Sequence[Any]) -> Sharding:
        """The sharding of `shape` with the shortest chunks."""
        sharding = Sharding.replicated(mesh)
        for axis, placement in enumerate(placements):
            sharding = sharding.placed(axis, placement, shape)
        return sharding

    def placed(
        self, axis: int, placement: Placement, shape: Sequence[Any], chunk: int = 0
    ) -> Sharding:
        """This sharding with another placement on one mesh axis.

        The chunk is at least `chunk`, and long enough to cover what the earlier axes leave.
        """
        if isinstance(placement, Shard):
            extent = shape[placement.dim]
            for earlier, length in zip(self.placements[:axis], self.chunks, strict=False):
                extent = min(extent, length) if earlier == placement else extent
            chunk = max(chunk, 1, -(-extent // self.mesh.shape[axis]))
        else:
            chunk = 0
        return Sharding(
            self.mesh,
            (*self.placements[:axis], placement, *self.placements[axis + 1 :]),
            (*self.chunks[:axis], chunk, *self.chunks[axis + 1 :]),
        )

    def named_as(self, mesh: Mesh) -> Sharding:
        """This sharding with the axis names of `mesh`, if that is the mesh it lies on."""
        if self.mesh.names == mesh.names or self.mesh != mesh:
            return self
        return Sharding(mesh, self.placements, self.chunks)

    def without_partial(self) -> Sharding:
        """This sharding once every partial value has been reduced onto all its devices."""
        if Partial not in map(type, self.placements):
            return self
        placements = (Replicate() if isinstance(p, Partial) else p for p in self.placements)
        return Sharding(self.mesh, tuple(placements), self.chunks)

    def box(self, shape: Sequence[Any], rank: int) -> Box:
        """The part of a tensor of `shape` that the device `mesh.devices[rank]` holds."""
        box = [(0, size) for size in shape]
        for placement, chunk, coordinate in zip(
            self.placements, self.chunks, self.mesh.coordinates(rank), strict=True
        ):
            if isinstance(placement, Shard):
                start, size = box[placement.dim]
                skipped = min(size, coordinate * chunk)
                box[placement.dim] = (start + skipped, min(chunk, size - skipped))
        return tuple(box)

    def local_shape(self, shape: Sequence[Any], rank: int) -> tuple[Any, ...]:
        if not any(self.chunks):
            return tuple(shape)
        return tuple(size for _, size in self.box(shape, rank))

    def __str__(self) -> str:
        return ", ".join(map(str, self.placements))


@functools.lru_cache(maxsize=256)
def _replicated(mesh: Mesh, names: tuple[str, ...]) -> Sharding:
    """The names are in the cache's key, because meshes are equal without them."""
    return Sharding(mesh, (Replicate(),) * len(mesh.shape), (0,) * len(mesh.shape))
