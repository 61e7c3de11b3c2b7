"""`gguf_load`: reads the files of llama.cpp, and keeps their quantized tensors packed.

The `gguf` package names the types and their sizes. The header is parsed here, because that
package's reader takes seconds over a vocabulary and trusts every count in the file.
"""

from __future__ import annotations

import functools
import math
import os
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from minitensor.base.formats import Format
from minitensor.dtype import dtypes
from minitensor.errors import CheckpointError
from minitensor.nn import block_formats
from minitensor.nn.packed import blocks_shape, from_blocks
from minitensor.nn.readers import File, OpenFile, checking_file, lazy_tensor, unreadable
from minitensor.tensor import Tensor

MOST_HEADER_BYTES = 1 << 27  # the largest vocabularies take a tenth of this
MOST_ENTRIES = 1 << 16  # keys, tensors, or arrays inside arrays
MOST_ELEMENTS = 1 << 23  # of all arrays together
_MOST_AXES = _MOST_NESTING = 8
_FIRST_READ = 1 << 20

_PLAIN = {
    "F32": dtypes.float32,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F64": dtypes.float64,
    **{f"I{8 * dtype.itemsize}": dtype for dtype in dtypes.sints},
}
# The types of metadata by their numbers, as `struct` spells them.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: int
    offset: int


class _Header:
    """Reads a header from its start. A count is believed only as far as the file has room."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._data, self.at = file, b"", 0
        self._elements = self._arrays = 0

    def _need(self, nbytes: int) -> None:
        if (end := self.at + nbytes) <= len(self._data):
            return
        if end > self._file.size:
            raise EOFError("its header needs more bytes than the file has")
        if end > MOST_HEADER_BYTES:
            raise ValueError(f"its header is longer than the limit of {MOST_HEADER_BYTES} bytes")
        self._data = self._file.head(min(max(2 * end, _FIRST_READ), MOST_HEADER_BYTES))

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        self._need(nbytes := count * struct.calcsize(f"<{code}"))
        self.at += nbytes
        return struct.unpack_from(f"<{count}{code}", self._data, self.at - nbytes)

    def strings(self, count: int) -> list[str]:
        """A vocabulary has 100,000 and more, so this asks for bytes only when it runs out."""
        found, at, length_at = [], self.at, _LENGTH.unpack_from
        for _ in range(count):
            if at + 8 > len(self._data):
                self._need(at + 8 - self.at)
            start = at + 8
            if (at := start + length_at(self._data, at)[0]) > len(self._data):
                self._need(at - self.at)
            # A token may be part of a character.
            found.append(self._data[start:at].decode("utf-8", "surrogateescape"))
        self.at = at
        return found

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind not in (_STRING, _ARRAY):
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        self._need(8 * count)
        return (
            self.strings(count) if kind == _STRING else [self._array(depth) for _ in range(count)]
        )

    def _array(self, depth: int) -> list[Any]:
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        self._need(count)
        self._elements, self._arrays = self._elements + count, self._arrays + 1
        if self._elements > MOST_ELEMENTS or self._arrays > MOST_ENTRIES or depth > _MOST_NESTING:
            raise ValueError(
                f"its metadata is past the limit of {MOST_ENTRIES} arrays, {_MOST_NESTING} deep, "
                f"with {MOST_ELEMENTS} elements"
            )
        return self.values(kind, count, depth + 1)

    def metadata_value(self) -> Any:
        return self.values(self.numbers("I")[0], 1)[0]

    def entry(self) -> _Entry:
        if (rank := self.numbers("I")[0]) > _MOST_AXES:
            raise ValueError(f"a tensor has {rank} axes, and the limit is {_MOST_AXES}")
        return _Entry(self.numbers("Q", rank)[::-1], *self.numbers("I"), *self.numbers("Q"))

    def table(self, count: int, read: Any) -> dict[str, Any]:
        if count > MOST_ENTRIES:
            self._need(count)
            raise ValueError(f"it has {count} keys or tensors, and the limit is {MOST_ENTRIES}")
        found: dict[str, Any] = {}
        for _ in range(count):
            if (key := self.strings(1)[0]) in found:
                raise ValueError(f"it has {key!r:.80} twice")
            found[key] = read()
        return found


def _read(path: File) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with checking_file(path, expected=[Format.GGUF]):
        header = _Header(file := OpenFile(path))
        if not file.size:
            raise ValueError("it is empty")
        if bytes(header.numbers("B", 4)) != b"GGUF":
            raise ValueError("it is no GGUF file")
        if (version := header.numbers("I")[0]) in (2 << 24, 3 << 24):
            raise ValueError("it is big-endian; convert it with the gguf-convert-endian command")
        if version not in (2, 3):
            raise ValueError(f"it has GGUF version {version}, and only 2 and 3 can be read")
        tensor_count, key_count = header.numbers("Q", 2)
        metadata = header.table(key_count, header.metadata_value)
        entries = header.table(tensor_count, header.entry)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"its general.alignment is {alignment!r:.40}, and no power of two")
        start = header.at + -header.at % alignment
        return metadata, {key: _tensor(file, start, key, entry) for key, entry in entries.items()}


def _tensor(file: OpenFile, start: int, key: str, entry: _Entry) -> Tensor:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    shape, start = entry.shape, start + entry.offset
    np.broadcast_to(np.float64(0), shape)  # the file's size does not limit an empty tensor's shape
    if entry.kind not in GGML_QUANT_SIZES:
        return unreadable(file.path, key, shape, f"it has the unknown GGUF type {entry.kind}")
    kind = GGMLQuantizationType(entry.kind)
    size, nbytes = GGML_QUANT_SIZES[kind]
    if (shape or (1,))[-1] % size:
        raise ValueError(f"{key!r:.80} has shape {shape}, which blocks of {kind.name} do not fill")
    if start + math.prod(shape) // size * nbytes > file.size:
        raise EOFError(f"{key!r:.80} needs more bytes than the file has")
    if kind.name in _PLAIN or 0 in shape:
        dtype = _PLAIN.get(kind.name, dtypes.float32)
        read = functools.partial(file.box, key, start, shape, dtype)
        return lazy_tensor(shape, dtype, read, is_portable=True)
    if (format := block_formats.GGUF.get(kind.name)) is None:
        return unreadable(file.path, key, shape, f"it has the unsupported GGUF type {kind.name}")
    read = functools.partial(file.box, key, start, blocks_shape(format, shape), dtypes.uint8)
    return from_blocks(read, shape, format, is_portable=True)


def _parts(path: str, metadata: dict[str, Any]) -> list[str]:
    """The paths of all the files of a model that is split."""
    if (count := metadata.get("split.count", 1)) in (0, 1):
        return [path]
    named = re.fullmatch(r"(.*)-(\d{5})-of-(\d{5})\.gguf", path, re.S)
    if named is None or int(named[3]) != count or not 1 <= int(named[2]) <= count:
        raise CheckpointError(
            f"cannot read {path}: it is one of {count!r:.20} files, whose names must end as in "
            "-00001-of-00002.gguf for the others to be found"
        )
    return [f"{named[1]}-{n:05}-of-{named[3]}.gguf" for n in range(1, count + 1)]


def gguf_load(fn: File) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A GGUF file's metadata and tensors, under its own keys and with axes in PyTorch's order.

    Each tensor is read when it is first used. A quantized one is float32 to its user and stays
    packed in memory; one of a type that minitensor lacks raises only then. Any file of a model that
    is split gives all of it. This needs the `gguf` extra.
    """
    try:
        import gguf  # noqa: F401
    except ImportError as error:
        raise CheckpointError("gguf_load: needs the gguf package: `pip install gguf`") from error
    given = _read(fn)
    paths = _parts(os.fspath(fn), given[0])
    parts = [given if path == os.fspath(fn) else _read(path) for path in paths]
    metadata, tensors = parts[0][0], dict[str, Tensor]()
    for path, (_, own) in zip(paths, parts, strict=True):
        if twice := own.keys() & tensors.keys():
            raise CheckpointError(f"cannot read {path}: an earlier file has {min(twice)!r} too")
        tensors |= own
    if len(paths) > 1 and (count := metadata.get("split.tensors.count", len(tensors))) != len(
        tensors
    ):
        raise CheckpointError(
            f"cannot read {paths[0]}: its files have {len(tensors)} tensors, not {count!r:.20}"
        )
    return metadata, tensors
