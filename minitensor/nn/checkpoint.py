"""`safe_save` and `safe_load`: safetensors checkpoints, laid out as in docs/checkpoints.md."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minitensor.base.folders import atomic_write
from minitensor.base.formats import Format
from minitensor.dtype import dtypes
from minitensor.engine.values import packing_of
from minitensor.errors import CheckpointError
from minitensor.nn import block_formats
from minitensor.nn.checkpoint_parts import files_of
from minitensor.nn.packed import blocks_shape, from_blocks
from minitensor.nn.readers import File, OpenFile, checking_file, lazy_tensor, unreadable
from minitensor.nn.sharded_save import save_parts
from minitensor.tensor import Tensor

FORMAT_KEY, FORMAT_VERSION = "minitensor_format", 1
PACKED_KEY = "minitensor_packed"  # the format, shape and dtype of each quantized weight

# What the format calls each dtype: F32, I8, U16 and so on.
_NAMES = {dtype: f"{dtype.kind[0].upper()}{8 * dtype.itemsize}" for dtype in dtypes.all}
_NAMES |= {dtypes.bool: "BOOL", dtypes.bfloat16: "BF16"}
_NAMES |= {dtypes.fp8e4m3: "F8_E4M3", dtypes.fp8e5m2: "F8_E5M2"}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_FLOATS = {dtype.name: dtype for dtype in _NAMES if dtype.kind == "float"}


def safe_save(
    tensors: Mapping[str, Tensor], fn: File, metadata: Mapping[str, Any] | None = None
) -> None:
    """Writes a state dict. Whatever happens, the file is the whole new one or the whole old one.

    Sharded tensors are saved whole, and quantized ones packed. Metadata values that are not strings
    are stored as JSON.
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
        packed = {
            key: {"format": x.tiles.format.name, "shape": x.shape, "dtype": x.dtype.name}
            for key, tensor in tensors.items()
            if (x := packing_of(tensor._stored))
        }
        notes[FORMAT_KEY] = str(FORMAT_VERSION)
        notes.pop(PACKED_KEY, None)  # of the file that the metadata was copied from
        notes |= {PACKED_KEY: json.dumps(packed)} if packed else {}
        with atomic_write(Path(fn)) as temporary:
            save_parts(tensors, temporary, notes, _NAMES)
            safe_open(temporary, framework="numpy")  # what it refuses must not replace a good file
    except (OSError, TypeError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error  # without the temporary file's name
        raise CheckpointError(f"cannot save {fn}: {cause}") from error


class _Reader:
    """An open safetensors file, whose header the library has checked."""

    def __init__(self, path: File) -> None:
        from safetensors import SafetensorError, safe_open

        with checking_file(path, SafetensorError, RecursionError, expected=[Format.SAFETENSORS]):
            self.file = OpenFile(path)
            checked: Any = safe_open(path, framework="numpy")
            self.keys: list[str] = checked.offset_keys()
            notes = checked.metadata() or {}
            version = notes.get(FORMAT_KEY, "1")
            if not version.isdecimal() or int(version) > FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, which needs a newer minitensor")
            self.start = 8 + int.from_bytes(self.file.head(8), "little")
            self.header: dict[str, Any] = json.loads(self.file.head(self.start)[8:])
            self._packed = json.loads(notes.get(PACKED_KEY, "{}"))
            if not isinstance(self._packed, dict):
                raise ValueError(f"its {PACKED_KEY} is damaged")

    def tensor(self, key: str) -> Tensor:
        entry, path = self.header[key], self.file.path
        shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"])
        with checking_file(path, LookupError, TypeError, expected=[Format.SAFETENSORS]):
            if dtype is None:
                return unreadable(
                    path, key, shape, f"it has the unsupported dtype {entry['dtype']}"
                )
            # The file's size does not limit the shape of an empty tensor.
            np.broadcast_to(np.empty((), f"u{dtype.itemsize}"), shape)
            start = self.start + entry["data_offsets"][0]
            read = functools.partial(self.file.box, key, start, shape, dtype)
            if key not in self._packed:
                return lazy_tensor(shape, dtype, read, is_portable=True)
            note = self._packed[key]
            format, whole = block_formats.named(note["format"]), tuple(note["shape"])
            if format is None:
                raise ValueError(f"{key!r} is packed as {note['format']!r:.40}, which is unknown")
            is_shape = whole and all(type(size) is int and size > 0 for size in whole)
            if not is_shape or (dtype, shape) != (dtypes.uint8, blocks_shape(format, whole)):
                raise ValueError(f"{key!r} does not hold the blocks of the shape {whole!r:.80}")
            return from_blocks(read, whole, format, _FLOATS[note["dtype"]], is_portable=True)


def safe_load(fn: File) -> dict[str, Tensor]:
    """A checkpoint's tensors. Each is read when it is first used, and by each device only its part.

    One of a dtype that minitensor lacks raises only then. `fn` may also be a folder, or the
    index.json of a checkpoint in several files.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     safe_save({"x": Tensor([1, 2])}, f"{folder}/model.safetensors")
    ...     safe_load(f"{folder}/model.safetensors")["x"].tolist()
    [1, 2]
    """
    tensors: dict[str, Tensor] = {}
    for path, keys in files_of(fn).items():
        reader = _Reader(path)
        if missing := set(keys or ()).difference(reader.keys):
            raise CheckpointError(
                f"cannot read {path}: it lacks {min(missing)!r}, against its index"
            )
        for key in reader.keys if keys is None else keys:
            if key in tensors:
                raise CheckpointError(f"cannot read {path}: an earlier file has {key!r} too")
            tensors[key] = reader.tensor(key)
    return tensors


def safe_load_metadata(fn: File) -> tuple[Tensor, int, dict[str, Any]]:
    """The file's bytes, the offset at which its data starts, and its header.

    The header has an entry per tensor, and the user's metadata under "__metadata__".
    """
    reader, contents = _Reader(fn), np.memmap(fn, np.uint8, "r")
    whole = lazy_tensor(contents.shape, dtypes.uint8, contents.__getitem__)
    return whole, reader.start, reader.header
