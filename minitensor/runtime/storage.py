"""A tensor's memory on all of its devices, and the way in from and out to NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitensor.dtype import DType, to_numpy
from minitensor.errors import DeviceError
from minitensor.mesh import Sharding
from minitensor.runtime.block import Block

# Gives the values in a box of a tensor.
Reader = Callable[[tuple[slice, ...]], NDArray[Any]]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    sharding: Sharding


Parts = tuple[tuple[str, int], ...]


@functools.lru_cache(maxsize=4096)
def parts_of(spec: Spec) -> Parts:
    """Each device of the mesh, with the bytes that it holds."""
    return tuple(
        (device, math.prod(spec.sharding.local_shape(spec.shape, rank)) * spec.dtype.itemsize)
        for rank, device in enumerate(spec.sharding.mesh.devices)
    )


def allocate(parts: Parts, counted: bool = True) -> tuple[Block, ...]:
    return tuple([Block(device, size, counted) for device, size in parts])


class Storage:
    """Each device's part, row-major, in the order of the mesh."""

    __slots__ = ("__weakref__", "blocks", "spec")

    def __init__(self, spec: Spec, blocks: tuple[Block, ...]) -> None:
        self.spec, self.blocks = spec, blocks

    @property
    def is_loaded(self) -> bool:
        return True

    @staticmethod
    def holding(array: NDArray[Any], dtype: DType, sharding: Sharding) -> Storage:
        """A copy of an array, converted to `dtype`."""
        return Storage.read_from(array.__getitem__, Spec(array.shape, dtype, sharding))

    @staticmethod
    def read_from(read: Reader, spec: Spec) -> Storage:
        storage = Storage(spec, allocate(parts_of(spec)))
        for rank, block in enumerate(storage.blocks):
            if block.allocator is not None and block.nbytes:
                values = np.asarray(read(storage._where(rank)))
                with np.errstate(all="ignore"):
                    block.allocator.write(block.address, values, to_numpy(spec.dtype))
        return storage

    def numpy(self) -> NDArray[Any]:
        """A copy of the whole tensor."""
        if not self.blocks[0].address:
            raise DeviceError("a NULL device counts work and holds no values, so it cannot be read")
        array = np.empty(self.spec.shape, to_numpy(self.spec.dtype))
        holders = {
            self.spec.sharding.box(self.spec.shape, r): r for r in range(len(self.blocks))[::-1]
        }
        for rank in holders.values():
            block, shape = self.blocks[rank], self.spec.sharding.local_shape(self.spec.shape, rank)
            if block.allocator is not None and block.nbytes:
                array[self._where(rank)] = block.allocator.read(block.address, shape, array.dtype)
        return array

    def _where(self, rank: int) -> tuple[slice, ...]:
        box = self.spec.sharding.box(self.spec.shape, rank)
        return tuple(slice(start, start + size) for start, size in box)


class Deferred(Storage):
    """Values that are read when their memory is first needed. Until then, they move for free."""

    __slots__ = ("read",)

    def __init__(self, spec: Spec, read: Reader) -> None:
        self.spec = spec
        self.read: Reader | None = read

    @property
    def is_loaded(self) -> bool:
        return self.read is None

    def __getattr__(self, name: str) -> tuple[Block, ...]:
        if name != "blocks" or self.read is None:
            raise AttributeError(name)
        self.blocks, self.read = Storage.read_from(self.read, self.spec).blocks, None
        return self.blocks
