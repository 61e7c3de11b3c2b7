"""Reads the tensors that a model stores, in its own file or in external ones.

Sizes are checked against the bytes that are there before anything is allocated.
"""

from __future__ import annotations

import functools
import math
import os
import stat
import weakref
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from minitensor.dtype import DType, from_numpy, to_numpy
from minitensor.errors import CheckpointError, DTypeError
from minitensor.nn.onnx.values import MOST_AXES, MOST_ELEMENTS, Array
from minitensor.nn.readers import lazy_tensor
from minitensor.runtime.storage import Slices
from minitensor.tensor import Tensor

# Two to a byte. We have no such dtypes, but weights of these can be dequantized.
NIBBLES = (TensorProto.INT4, TensorProto.UINT4)
_MOST_SHARING = 16  # equal tensors may share their external bytes


def dtype_of(code: int) -> DType:
    """Our dtype for one of ONNX's `TensorProto.DataType`."""
    try:
        return from_numpy(helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, DTypeError):
        is_named = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code) if is_named else code
        raise ValueError(f"the dtype {name} is not supported") from None


def check_size(what: str, shape: tuple[int, ...]) -> None:
    # An axis of an empty tensor counts too, since a reduction can make it a full one.
    if len(shape) > MOST_AXES or math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise ValueError(
            f"{what} has the shape {shape!r:.200}, past the limit of {MOST_AXES} axes and "
            f"2**{MOST_ELEMENTS.bit_length() - 1} elements"
        )


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[Slices], Array]
    is_external: bool

    def array(self) -> Array:
        return np.array(self.read(()))

    def tensor(self) -> Tensor:
        """External data is read when it is first used, and by each device only its part."""
        if self.is_external:
            return lazy_tensor(self.shape, self.dtype, self.read)
        return Tensor(np.asarray(self.read(())))


class _DataFile:
    """An open file of external data. It outlives a save that puts a new file at its path."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ValueError(f"its external data {path} is not a regular file")
        self.path, self._file = path, path.open("rb")
        weakref.finalize(self, self._file.close)
        self.size, _ = self._stamp = self._now()
        self.claimed = 0  # bytes, by all tensors

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, shape: tuple[int, ...], dtype: DType, index: Slices) -> Array:
        if self._now() != self._stamp:
            raise CheckpointError(f"{self.path} was overwritten in place before it was read")
        if 0 in shape:
            return np.empty(shape, to_numpy(dtype))[index]
        flat = np.memmap(self._file, to_numpy(dtype), "r", offset, math.prod(shape))
        return flat.reshape(shape)[index]


class TensorReader:
    """Opens the tensors of one model, whose external data lies in `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[Path, _DataFile] = {}

    def open(self, proto: TensorProto) -> Stored:
        """Of 4-bit integers, it gives the bytes: in rows if those end on a byte, else flat."""
        name, shape = proto.name, tuple(proto.dims)
        if min(shape, default=0) < 0:
            raise ValueError(f"the tensor {name!r} has a negative size")
        check_size(f"the tensor {name!r}", shape)
        if proto.data_type in NIBBLES:
            in_rows = shape and shape[-1] % 2 == 0
            shape = (*shape[:-1], shape[-1] // 2) if in_rows else ((math.prod(shape) + 1) // 2,)
        dtype = dtype_of(TensorProto.UINT8 if proto.data_type in NIBBLES else proto.data_type)
        if proto.data_location == TensorProto.EXTERNAL:
            return Stored(name, shape, dtype, self._external(proto, shape, dtype), True)
        return Stored(name, shape, dtype, functools.partial(_inline, proto, shape, dtype), False)

    def _external(
        self, proto: TensorProto, shape: tuple[int, ...], dtype: DType
    ) -> Callable[[Slices], Array]:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location, size = fields.get("location", ""), math.prod(shape) * dtype.itemsize
        if self._folder is None:
            raise ValueError(f"{proto.name!r} is stored in {location!r}; give the model's path")
        # Only the name is judged. It may be a link, as every file in Hugging Face's cache is.
        written = PureWindowsPath(location)  # which knows both kinds of separator, and drives
        if written.anchor or ".." in written.parts or not written.parts:
            raise ValueError(
                f"{proto.name!r} is stored in {location!r}, outside the model's folder"
            )
        if (path := self._folder.joinpath(*written.parts)) not in self._files:
            self._files[path] = _DataFile(path)
        file, offset = self._files[path], int(fields.get("offset", 0))
        if int(fields.get("length", size)) != size:
            raise ValueError(f"{proto.name!r} needs {size} bytes, and has {fields['length']}")
        if not 0 <= offset <= file.size - size:
            raise ValueError(f"{proto.name!r} lies past the end of {path}, which may be cut off")
        file.claimed += size
        if file.claimed > _MOST_SHARING * file.size:
            raise ValueError(f"its tensors are past the limit of {_MOST_SHARING} times their file")
        return functools.partial(file.read, offset, shape, dtype)


def _inline(proto: TensorProto, shape: tuple[int, ...], dtype: DType, index: Slices) -> Array:
    if proto.HasField("raw_data"):
        flat = np.frombuffer(proto.raw_data, np.uint8)
    elif proto.data_type in NIBBLES:
        flat = np.array(proto.int32_data).astype(np.uint8)
    else:
        flat = numpy_helper.to_array(proto).reshape(-1).view(np.uint8)
    if flat.size != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"the tensor {proto.name!r} needs {size} bytes, and has {flat.size}")
    values = flat != 0 if dtype.kind == "bool" else flat.view(to_numpy(dtype))
    return values.reshape(shape)[index]
