"""Writes a safetensors file: the header, then one tensor at a time. Workers write their own shards.

The library's writer needs the whole state in one process's memory, and uses a temporary file of
its own, which stays for ever if the process is killed.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.base import system
from minitensor.base.mesh import to_mesh
from minitensor.dtype import DType, dtypes
from minitensor.engine.values import packing_of, storage_of
from minitensor.errors import CheckpointError
from minitensor.nn.packed import blocks_shape, to_blocks
from minitensor.runtime.backend import on_each, remote_of
from minitensor.runtime.storage import Slices
from minitensor.tensor import Tensor
from minitensor.uop.node import row_major
from minitensor.uop.packing import Packing


def _opened(path: Path) -> Any:
    try:
        return open(path, "r+b")
    except FileNotFoundError:
        raise CheckpointError(
            f"cannot find {path} to write to; workers must save to a shared file system"
        ) from None


def _write(
    path: Path, start: int, shape: tuple[int, ...], where: Slices, values: NDArray[Any]
) -> None:
    if not values.size:
        return
    # The axes from the last that is cut onwards lie in one run of the file.
    cut = max((axis for axis, size in enumerate(shape) if values.shape[axis] != size), default=0)
    strides = np.array(row_major(shape), np.int64) * values.itemsize
    start += int(strides @ np.array([part.start for part in where], np.int64))
    with _opened(path) as file:
        for index in np.ndindex(values.shape[:cut]):
            file.seek(start + int(strides[:cut] @ np.array(index, np.int64)))
            file.write(np.ascontiguousarray(values[index]).reshape(-1).view(np.uint8))


def _write_blocks(
    write: Callable[..., None], packed: Packing, where: Slices, tiled: NDArray[Any]
) -> None:
    if tiled.size:
        write(*to_blocks(packed, where, tiled))


def _in_file(tensor: Tensor) -> tuple[tuple[int, ...], DType]:
    if packed := packing_of(tensor._stored):
        return blocks_shape(packed.tiles.format, packed.shape), dtypes.uint8
    return tuple(n if isinstance(n, int) else n.val for n in tensor.shape), tensor.dtype


def _flush(position: int, path: Path) -> None:
    with _opened(path) as file:
        system.flush_to_disk(file.fileno())


def save_parts(
    tensors: Mapping[str, Tensor],
    path: Path,
    metadata: Mapping[str, str],
    names: Mapping[DType, str],
) -> None:
    """The tensors have been computed. The widest come first, so that all are aligned."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    ordered, end = sorted(tensors.items(), key=lambda item: -_in_file(item[1])[1].itemsize), 0
    for key, tensor in ordered:
        shape, dtype = _in_file(tensor)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": names[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)

    for key, tensor in ordered:
        shape, storage = header[key]["shape"], storage_of(tensor._stored)
        write = functools.partial(
            _write, path, 8 + len(text) + header[key]["data_offsets"][0], tuple(shape)
        )
        is_remote = remote_of(to_mesh(tensor._stored.device).devices[0])
        if storage is not None and (packed := packing_of(tensor._stored)):
            storage.visit(functools.partial(_write_blocks, write, packed))
        elif is_remote and storage is not None and storage.spec.shape == tuple(shape):
            storage.visit(write)
        else:  # it is in this process, or only some of its memory is in use
            write(tuple(slice(0, size) for size in shape), tensor._array())
    for mesh in {to_mesh(tensor._stored.device) for tensor in tensors.values()}:
        if remote_of(mesh.devices[0]):
            on_each(mesh, (), _flush, path)
