"""`torch_load`: reads the files that `torch.save` writes, without running any code in them."""

from __future__ import annotations

import collections
import io
import mmap
import os
import pickle
import pickletools
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from minitensor.dtype import DType, dtypes, to_dtype, to_numpy
from minitensor.nn.readers import File, checking_file, lazy_tensor

_STORAGES = {
    **{f"{name}Storage": to_dtype(name) for name in ("Bool", "Short", "Int", "Long", "Char")},
    **{f"{name}Storage": to_dtype(name) for name in ("Half", "BFloat16", "Float", "Double")},
    "ByteStorage": dtypes.uint8,
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# What a damaged pickle or archive makes the standard library raise.
_DAMAGE = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    AttributeError,
    LookupError,
    OverflowError,
    RuntimeError,
    TypeError,
)


class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    """Stands for a tensor while the pickle runs. It is immutable, so the pickle cannot alter it."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, data: bytes, dtype: DType) -> NDArray[Any]:
        """NumPy's own test of the bounds passes an empty buffer, and strides that overflow."""
        numbers = (self.offset, *self.shape, *self.strides)
        are_counts = all(type(n) is int and n >= 0 for n in numbers)
        if not are_counts or len(self.shape) != len(self.strides):
            raise ValueError("it is damaged: a tensor has no valid shape, strides and offset")
        if 0 in self.shape:
            return np.empty(self.shape, to_numpy(dtype))
        steps = zip(self.shape, self.strides, strict=True)
        last = self.offset + sum((size - 1) * stride for size, stride in steps)
        if (last + 1) * dtype.itemsize > len(data):
            raise ValueError("it is damaged: a tensor lies outside its storage")
        offset, *strides = (n * dtype.itemsize for n in (self.offset, *self.strides))
        return np.ndarray(self.shape, to_numpy(dtype), data, offset, strides)


def _plain_view(fields: tuple[Any, ...], flags: tuple[Any, ...]) -> _View:
    if flags and flags[0] and any(flags[0].values()):
        raise ValueError(f"a tensor is marked {flags[0]}; call resolve_neg() on it before saving")
    return _View(*fields)


def _next_pickle(source: io.BytesIO | mmap.mmap) -> bytes:
    """The pickle at this position, with its memo numbered and its frames measured afresh.

    Python's unpickler allocates whatever a damaged length or index asks for. In `source`, which
    is in memory or mapped, a read past the end costs nothing.
    """
    start = source.tell()
    try:
        for _ in pickletools.genops(cast(IO[bytes], source)):
            pass
    except ValueError as error:
        raise pickle.UnpicklingError(f"{error!s:.100}") from error
    size = source.tell() - start
    source.seek(start)
    return pickletools.optimize(source.read(size))


class _Unpickler(pickle.Unpickler):
    def __init__(self, source: io.BytesIO | mmap.mmap) -> None:
        super().__init__(io.BytesIO(_next_pickle(source)), encoding="utf-8")
        self.storages: dict[str, DType] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name].name
        if module == "torch" and name in (dtype.name for dtype in dtypes.all):
            return name
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return "uint8"
        # New functions each time, because a pickle can set attributes on what it is given.
        builders: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda *items: collections.OrderedDict(*items),
            "torch.Size": lambda sizes: tuple(sizes),
            "torch._utils._rebuild_tensor": lambda *view: _View(*view),
            "torch._utils._rebuild_tensor_v2": lambda *view: _plain_view(view[:4], view[6:]),
            "torch._utils._rebuild_tensor_v3": lambda storage, *view: _plain_view(
                (_Storage(storage.key, view[5]), *view[:3]), view[6:]
            ),
            "torch._utils._rebuild_parameter": lambda view, *rest: view,
        }
        if f"{module}.{name}" not in builders:
            raise ValueError(f"it would call {module}.{name}, and only tensors may be built")
        return builders[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key, *_ = identity
        self.storages[str(key)] = to_dtype(dtype)
        return _Storage(str(key), dtype)


def torch_load(fn: File) -> Any:
    """What `torch.save` wrote, such as a state dict, with our tensors in place of PyTorch's.

    The file may hold tensors, numbers and strings in dicts, lists and tuples. Anything else is
    refused before it runs.
    """
    with checking_file(fn, *_DAMAGE), open(fn, "rb") as file:
        if not (start := file.read(2)):
            raise EOFError("it is empty")
        if start == b"PK":
            contents, data = _read_archive(file)
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                contents, data = _read_legacy(mapped)
        return _with_tensors(contents, data, {})


def _read_archive(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        # PyTorch does not compress, so whatever claims to be larger than the file is a lie.
        claimed = sum(max(member.file_size, member.compress_size) for member in members.values())
        if claimed > os.fstat(file.fileno()).st_size:
            raise ValueError("its contents claim more bytes than the file holds")
        if any(member.compress_type not in _ZIP_METHODS for member in members.values()):
            raise ValueError("it is damaged, or compressed in a way that PyTorch does not read")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
        contents = unpickler.load()
        return contents, {key: archive.read(members[f"data/{key}"]) for key in unpickler.storages}


def _read_legacy(file: mmap.mmap) -> tuple[Any, dict[str, bytes]]:
    """Before PyTorch 1.6: five pickles, then each storage's length in elements and its data."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it is not a PyTorch file")
    for _ in ("protocol version", "system information"):
        _Unpickler(file).load()
    unpickler, data = _Unpickler(file), {}
    contents = unpickler.load()
    for key in _Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.storages[key].itemsize
        if file.tell() + size > len(file):
            raise ValueError("it is cut off: a storage claims more bytes than the file holds")
        data[key] = file.read(size)
    return contents, data


def _with_tensors(value: Any, data: dict[str, bytes], done: dict[int, Any]) -> Any:
    if id(value) not in done:
        if isinstance(value, _View):
            dtype = to_dtype(value.storage.dtype)
            view = value.of(data[value.storage.key], dtype)
            done[id(value)] = lazy_tensor(view.shape, dtype, view.__getitem__)
        elif isinstance(value, dict):
            done[id(value)] = {key: _with_tensors(item, data, done) for key, item in value.items()}
        elif type(value) in (list, tuple):
            done[id(value)] = type(value)(_with_tensors(item, data, done) for item in value)
        elif isinstance(value, _Storage) or callable(value):
            raise ValueError("it holds a bare storage or a function, and only tensors may be built")
    return done.get(id(value), value)
