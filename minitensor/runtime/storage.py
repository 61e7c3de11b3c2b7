"""`Storage`: a computed tensor's memory, a `Block` per device, and copies to and from NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from minitensor.base.mesh import Shard, Sharding, device_kind
from minitensor.dtype import DType, to_numpy
from minitensor.errors import DeviceError
from minitensor.runtime.allocator import HOST, host_array
from minitensor.runtime.backend import Lease, RemoteBackend, on_each, remote_of
from minitensor.runtime.block import Block
from minitensor.runtime.commands import Parts

Slices = tuple[slice, ...]
# Gives the values in a box of a tensor. NumPy's void stands for their bits, which spares a file of
# bfloat16 the slow import of that dtype.
Reader = Callable[[Slices], NDArray[Any]]


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    sharding: Sharding

    def where(self, position: int) -> Slices:
        """What the device at a position of the mesh holds."""
        return tuple(slice(at, at + size) for at, size in self.sharding.box(self.shape, position))


@functools.lru_cache(maxsize=4096)
def parts_of(spec: TensorSpec) -> Parts:
    """Each device of the mesh, with the bytes that it holds."""
    return tuple(
        (device, math.prod(spec.sharding.local_shape(spec.shape, rank)) * spec.dtype.itemsize)
        for rank, device in enumerate(spec.sharding.mesh.devices)
    )


def allocate(parts: Parts, counted: bool = True) -> tuple[Block, ...]:
    blocks = tuple([Block(device, size, counted) for device, size in parts])
    for block in blocks:
        if block.allocator is None:
            _lease(blocks, parts)
            break
    return blocks


def _lease(blocks: tuple[Block, ...], parts: Parts) -> None:
    """Remote blocks have one lease's number as their address, and get memory at first use."""
    leases: dict[RemoteBackend, Lease] = {}
    for block, (device, _) in zip(blocks, parts, strict=True):
        if remote := remote_of(device):
            block.lease = leases[remote] = leases.get(remote) or remote.lease(parts)
            block.address = block.lease.number


def leased_block(remote: RemoteBackend, lease: int, position: int, size: int) -> Block:
    """In a remote device's process: its own part of what `allocate` gave the script."""
    blocks: dict[int, Block] = remote.held(lease)
    if position not in blocks:
        blocks[position] = Block(remote.local_device(), size, counted=False)
    return blocks[position]


def _block(position: int, memory: tuple[Block, ...] | int, spec: TensorSpec) -> Block:
    if not isinstance(memory, int):
        return memory[position]
    device, size = parts_of(spec)[position]
    return leased_block(cast(RemoteBackend, remote_of(device)), memory, position, size)


def _fill(position: int, memory: tuple[Block, ...] | int, spec: TensorSpec, read: Reader) -> None:
    block = _block(position, memory, spec)
    if block.allocator is not None and block.nbytes:
        with np.errstate(all="ignore"):
            values = np.asarray(read(spec.where(position)))
            if values.dtype.type is np.void:
                values = values.view(dtype := np.dtype(f"u{values.itemsize}"))
            else:
                dtype = to_numpy(spec.dtype)
            block.allocator.write(block.address, values, dtype)


def _visit(
    position: int, memory: tuple[Block, ...] | int, spec: TensorSpec, visitor: Callable[..., Any]
) -> Any:
    block, shape = _block(position, memory, spec), spec.sharding.local_shape(spec.shape, position)
    if block.allocator is None:
        kind = device_kind(spec.sharding.mesh.devices[0])
        raise DeviceError(f"a {kind} device counts work and holds no values, so it cannot be read")
    dtype = to_numpy(spec.dtype)
    values = (
        block.allocator.read(block.address, shape, dtype)
        if block.nbytes
        else np.empty(shape, dtype)
    )
    return visitor(spec.where(position), values)


def _keep_part(where: Slices, values: NDArray[Any]) -> tuple[Slices, NDArray[Any]]:
    return where, values


class _Lost:
    """In place of blocks that failed work has left with no value. Any use of it raises."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *arguments: object) -> NoReturn:
        raise DeviceError(
            f"a tensor has no value, because the work that computed it failed ({self._reason}); "
            "compute it anew, or load it again"
        )

    __iter__ = __getitem__ = __len__ = _refuse


class Storage:
    """Each device's part, row-major, in the order of the mesh."""

    __slots__ = ("blocks", "packed", "spec")
    # Copies of these values in other layouts, each with its size: see `engine/packed_weights.py`.
    # Whoever writes other values into the blocks, and keeps this object, sets it to None.
    packed: MutableMapping[Any, tuple[Storage, int]] | None

    def __init__(self, spec: TensorSpec, blocks: tuple[Block, ...]) -> None:
        self.spec, self.blocks, self.packed = spec, blocks, None

    @property
    def is_loaded(self) -> bool:
        return True

    def invalidate(self, reason: str) -> None:
        """Frees the memory. Whatever then reads this raises a DeviceError with the reason."""
        self.blocks, self.packed = cast(tuple[Block, ...], _Lost(reason)), None

    @property
    def _memory(self) -> tuple[Block, ...] | int:
        is_remote = remote_of(self.spec.sharding.mesh.devices[0])
        return self.blocks[0].address if is_remote else self.blocks

    @staticmethod
    def from_array(array: NDArray[Any], dtype: DType, sharding: Sharding) -> Storage:
        """A copy of an array, converted to `dtype`."""
        spec = TensorSpec(array.shape, dtype, sharding)
        storage = Storage(spec, allocate(parts_of(spec)))
        if (view := host_view(storage)) is not None and view.dtype == array.dtype:
            view[...] = array
        else:
            on_each(sharding.mesh, (), _fill, storage._memory, spec, array.__getitem__)
        return storage

    @staticmethod
    def read_from(read: Reader, spec: TensorSpec) -> Storage:
        """`read` is called in the process of each device."""
        storage = Storage(spec, allocate(parts_of(spec)))
        on_each(spec.sharding.mesh, (), _fill, storage._memory, spec, read)
        return storage

    def visit(self, visitor: Callable[[Slices, NDArray[Any]], Any]) -> list[Any]:
        """Calls `visitor` once for each distinct part, in the process that holds it."""
        sharding = self.spec.sharding
        distinct = tuple(None if isinstance(p, Shard) else 0 for p in sharding.placements)
        results = on_each(sharding.mesh, distinct, _visit, self._memory, self.spec, visitor)
        return list(results.values())

    def numpy(self) -> NDArray[Any]:
        """A copy of the whole tensor."""
        if (view := host_view(self)) is not None:
            return view.copy()
        parts, array = self.visit(_keep_part), np.empty(self.spec.shape, to_numpy(self.spec.dtype))
        for where, values in parts:
            array[where] = values
        return array


def host_view(storage: Storage) -> NDArray[Any] | None:
    """The values in place, if they are one block of the host's memory. Hold `LOCK` to read it."""
    blocks, (shape, dtype, _) = storage.blocks, storage.spec
    if len(blocks) != 1 or blocks[0].allocator is not HOST or type(dtype) is not DType:
        return None
    return host_array(blocks[0].address, shape, to_numpy(dtype))


class LazyStorage(Storage):
    """Values that are read when their memory is first needed. Until then, they move for free."""

    __slots__ = ("is_portable", "read")

    def __init__(self, spec: TensorSpec, read: Reader, is_portable: bool = False) -> None:
        self.spec, self.is_portable = spec, is_portable  # whether another process can read them
        self.read: Reader | None = read
        self.packed = None

    @property
    def is_loaded(self) -> bool:
        return self.read is None

    def __getattr__(self, name: str) -> tuple[Block, ...]:
        if name != "blocks" or self.read is None:
            raise AttributeError(name)
        self.blocks, self.read = Storage.read_from(self.read, self.spec).blocks, None
        return self.blocks
