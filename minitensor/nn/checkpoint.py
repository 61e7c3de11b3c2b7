"""`safe_save` and `safe_load`: safetensors checkpoints, laid out as in docs/checkpoints.md."""

from __future__ import annotations

import functools
import json
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.base.folders import atomic_write
from minitensor.base.formats import Format
from minitensor.dtype import DType, dtypes, to_numpy
from minitensor.errors import CheckpointError
from minitensor.nn.readers import File, checking_file, lazy_tensor, unreadable
from minitensor.nn.sharded_save import save_parts
from minitensor.tensor import Tensor

FORMAT_KEY, FORMAT_VERSION = "minitensor_format", 1

# What the format calls each dtype: F32, I8, U16 and so on.
_NAMES = {dtype: f"{dtype.kind[0].upper()}{8 * dtype.itemsize}" for dtype in dtypes.all}
_NAMES |= {dtypes.bool: "BOOL", dtypes.bfloat16: "BF16"}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


def safe_save(
    tensors: Mapping[str, Tensor], fn: File, metadata: Mapping[str, Any] | None = None
) -> None:
    """Writes a state dict. Whatever happens, the file is the whole new one or the whole old one.

    Sharded tensors are saved whole. Metadata values that are not strings are stored as JSON.
    """
    from safetensors import SafetensorError, safe_open

    if not isinstance(tensors, Mapping):
        raise CheckpointError(
            f"safe_save: needs get_state_dict(model), not a {type(tensors).__name__}"
        )
    for key, tensor in tensors.items():
        if not isinstance(key, str) or key == "__metadata__" or not isinstance(tensor, Tensor):
            raise CheckpointError(f"safe_save: cannot save {tensor!r:.60} under the key {key!r}")
    if not all(isinstance(key, str) for key in metadata or {}):
        raise CheckpointError(f"safe_save: metadata needs strings as keys, got {metadata!r:.60}")
    for tensor in tensors.values():  # one by one, so that tensors of one shape share a plan
        tensor._realize_for_read()
    try:
        notes = {
            key: x if isinstance(x, str) else json.dumps(x) for key, x in (metadata or {}).items()
        }
        notes[FORMAT_KEY] = str(FORMAT_VERSION)
        with atomic_write(Path(fn)) as temporary:
            save_parts(tensors, temporary, notes, _NAMES)
            safe_open(temporary, framework="numpy")  # what it refuses must not replace a good file
    except (OSError, TypeError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error  # without the temporary file's name
        raise CheckpointError(f"cannot save {fn}: {cause}") from error


class _Reader:
    """An open checkpoint. It outlives a save over its path, which puts a new file there."""

    def __init__(self, path: File, stamp: tuple[int, int] | None = None) -> None:
        from safetensors import SafetensorError, safe_open

        self.path = path
        with checking_file(path, SafetensorError, expected=[Format.SAFETENSORS]):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._stamp, self._location = stamp or self._now(), os.path.abspath(path)
            file: Any = safe_open(path, framework="numpy")
            self.file = file
            version = (file.metadata() or {}).get(FORMAT_KEY, "1")
            if not version.isdecimal() or int(version) > FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, which needs a newer minitensor")

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker opens the file for itself, and notices if it has been replaced.
        return _Reader, (self._location, self._stamp)

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def tensor(self, key: str) -> Tensor:
        part = self.file.get_slice(key)
        shape, dtype = tuple(part.get_shape()), _DTYPES.get(part.get_dtype())
        # The file's size does not limit the shape of an empty tensor.
        with checking_file(self.path, expected=[Format.SAFETENSORS]):
            if dtype is None:
                cause = f"it has the unsupported dtype {part.get_dtype()}"
                return unreadable(self.path, key, shape, cause)
            np.broadcast_to(np.empty((), f"u{dtype.itemsize}"), shape)
        return lazy_tensor(
            shape, dtype, functools.partial(self._read, key, dtype), is_portable=True
        )

    def _read(self, key: str, dtype: DType, index: tuple[slice, ...]) -> NDArray[Any]:
        if self._now() != self._stamp:
            raise CheckpointError(f"{self.path} was overwritten in place before {key!r} was read")
        to_numpy(dtype)  # which teaches NumPy, and so safetensors, the name bfloat16
        return self.file.get_slice(key)[index] if index else self.file.get_tensor(key)  # type: ignore[no-any-return]


def safe_load(fn: File) -> dict[str, Tensor]:
    """A checkpoint's tensors. Each is read when it is first used, and by each device only its part.

    One of a dtype that minitensor lacks raises only then.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     safe_save({"x": Tensor([1, 2])}, f"{folder}/model.safetensors")
    ...     safe_load(f"{folder}/model.safetensors")["x"].tolist()
    [1, 2]
    """
    reader = _Reader(fn)
    return {key: reader.tensor(key) for key in reader.file.offset_keys()}


def safe_load_metadata(fn: File) -> tuple[Tensor, int, dict[str, Any]]:
    """The file's bytes, the offset at which its data starts, and its header.

    The header has an entry per tensor, and the user's metadata under "__metadata__".
    """
    _Reader(fn)  # checks the whole header
    contents = np.memmap(fn, np.uint8, "r")
    start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    header = json.loads(contents[8:start].tobytes())
    return lazy_tensor(contents.shape, dtypes.uint8, contents.__getitem__), start, header
