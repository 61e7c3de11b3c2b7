"""Makes packed weights from the blocks in a file, or from codes and scales, and gives blocks back.

Only bytes move here, between the order of files (a row's blocks one after another) and the tiles
of `uop/packing.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.dtype import DType, dtypes, from_numpy, integer_of
from minitensor.engine.values import node_for, storage_of
from minitensor.errors import ShapeError
from minitensor.helpers import ceildiv
from minitensor.nn import block_formats
from minitensor.nn.readers import lazy_tensor
from minitensor.runtime.storage import LazyStorage, Reader, Slices, Storage
from minitensor.tensor import Tensor
from minitensor.uop.packing import BlockFormat, Packing, Tiles, packing

_BYTES_AT_ONCE = 1 << 20  # so that a large weight is never in memory twice


def blocks_shape(format: BlockFormat, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a tensor's bytes in a file: its rows, their blocks, and the bytes of one."""
    return (*shape[:-1], ceildiv(shape[-1], format.size), format.nbytes)


def from_blocks(
    read: Reader,
    shape: tuple[int, ...],
    format: BlockFormat,
    dtype: DType = dtypes.float32,
    is_portable: bool = False,
) -> Tensor:
    """A packed, frozen tensor. `read` gives a box of `blocks_shape`, when it is first needed."""
    packed = packing(Tiles.of(format, shape), shape, dtype)
    read_tiles = functools.partial(_read_tiles, read, packed)
    return lazy_tensor(packed.tiles.grid(shape), packed, read_tiles, is_portable).requires_grad_(
        False
    )


def from_codes(
    codes: NDArray[np.uint8],
    scales: NDArray[Any] | Tensor,
    zeros: NDArray[Any] | None,
    bits: int,
    group: int,
    dtype: DType = dtypes.float32,
    zero_steps: int = 1,
) -> Tensor:
    """The packed tensor `(codes - zeros) * scales`, for codes of 2, 4 or 8 bits in a byte each.

    `group` neighbours along the last axis share a scale (a float of 16 or 32 bits) and a zero (such
    a float, or uint8), and a row's last group may be short. `zeros` are divided by `zero_steps`,
    and without them they are `2 ** (bits - 1)`. Products are fastest in groups of 16 or more.
    """
    *rows, length = codes.shape
    groups = (*rows, ceildiv(length, group))
    numbers, kinds = zip(*(_bits_of(x) for x in (scales, zeros) if x is not None), strict=True)
    if bits not in (2, 4, 8) or group * bits % 8:
        raise ShapeError(f"groups of {group} codes of {bits} bits do not fill whole bytes")
    kind = block_formats.Linear(
        bits, group, kinds[0], None if zeros is None else kinds[1], zero_steps
    )
    if length % group:
        codes = np.pad(codes, [(0, 0)] * len(rows) + [(0, -length % group)])
    layers = codes.reshape(*groups, group * bits // 8 // kind.run, 8 // bits, kind.run)
    words = functools.reduce(
        np.bitwise_or, (layers[..., n, :] << n * bits for n in range(8 // bits))
    )
    fields = [np.broadcast_to(x, groups).copy()[..., None].view(np.uint8) for x in numbers]
    blocks = np.concatenate([words.reshape(*groups, group * bits // 8), *fields], axis=-1)
    return from_blocks(blocks.__getitem__, (*rows, length), kind.format, dtype)


def _bits_of(x: NDArray[Any] | Tensor) -> tuple[NDArray[Any], DType]:
    if isinstance(x, Tensor):
        return x.bitcast(integer_of(x.dtype.itemsize)).numpy(), x.dtype
    return np.asarray(x), from_numpy(x.dtype)


def with_dtype(weight: Tensor, dtype: DType) -> Tensor:
    """A cast between floats, under which a packed tensor stays packed."""
    storage = storage_of(weight._stored)
    if storage is None or dtype is weight.dtype or dtype.kind != "float":
        return weight.cast(dtype)
    if not isinstance(old := storage.spec.dtype, Packing):
        return weight.cast(dtype)
    spec = storage.spec._replace(dtype=packing(old.tiles, old.shape, dtype))
    if isinstance(storage, LazyStorage) and storage.read:
        storage = LazyStorage(spec, storage.read, storage.is_portable)
    else:
        storage = Storage(spec, storage.blocks)
    return Tensor(node_for(storage), requires_grad=False)


def _fields(
    tiles: Tiles, tiled: NDArray[np.uint8], blocks: NDArray[np.uint8]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Views of each field in both orders, of one shape. The rows of `blocks` fill whole tiles."""
    *grid, _ = tiled.shape
    blocks = blocks.reshape(*grid[:-1], tiles.rows, *blocks.shape[-2:])
    for in_block, in_tile, nbytes, unit in tiles.planes.values():
        ours = tiled[..., in_tile : in_tile + nbytes * tiles.rows].view(f"u{unit}")
        theirs = blocks[..., in_block : in_block + nbytes].view(f"u{unit}")
        yield ours.reshape(*grid, nbytes // unit, tiles.rows), np.moveaxis(theirs, -3, -1)


def _box_of_blocks(packed: Packing, where: Slices) -> Slices:
    if len(packed.shape) == 1:
        return where[0], slice(0, packed.tiles.format.nbytes)
    *batch, down, across, _ = where
    first, end = (min(n * packed.tiles.rows, packed.shape[-2]) for n in (down.start, down.stop))
    return *batch, slice(first, end), across, slice(0, packed.tiles.format.nbytes)


def _read_tiles(read: Reader, packed: Packing, where: Slices) -> NDArray[np.uint8]:
    tiles, start = packed.tiles, where[0].start
    tiled = np.empty([part.stop - part.start for part in where], np.uint8)
    step = max(1, _BYTES_AT_ONCE // tiled[0].size)
    for at in range(0, len(tiled), step):
        piece = tiled[at : at + step]
        box = _box_of_blocks(packed, (slice(start + at, start + at + len(piece)), *where[1:]))
        blocks = np.ascontiguousarray(read(box)).view(np.uint8)
        if blocks.ndim > 2 and (missing := -blocks.shape[-3] % tiles.rows):
            blocks = np.pad(blocks, [(0, 0)] * (blocks.ndim - 3) + [(0, missing), (0, 0), (0, 0)])
        for ours, theirs in _fields(tiles, piece, blocks):
            ours[...] = theirs
    return tiled


def to_blocks(
    packed: Packing, where: Slices, tiled: NDArray[np.uint8]
) -> tuple[Slices, NDArray[np.uint8]]:
    """A box of a packed tensor's memory, as the same box of `blocks_shape`."""
    box, shape = _box_of_blocks(packed, where), [*tiled.shape[:-1], packed.tiles.format.nbytes]
    if len(shape) > 2:
        shape[-3] *= packed.tiles.rows
    blocks = np.empty(shape, np.uint8)
    for ours, theirs in _fields(packed.tiles, tiled, blocks):
        theirs[...] = ours
    return box, blocks[tuple(slice(part.stop - part.start) for part in box)]
