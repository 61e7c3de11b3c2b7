"""`torch_load`: reads the files that `torch.save` writes, without running any code in them.

Such a file has a pickle, in which a tensor is a call with a storage's key, and each storage's
bytes. The pickle is only recorded (see `pickles`); the builders here then make our tensors.
"""

from __future__ import annotations

import dataclasses
import io
import mmap
import os
import pickle
import re
import zipfile
from typing import IO, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from minitensor.base.formats import Format
from minitensor.dtype import DType, dtypes, to_numpy
from minitensor.nn.pickles import (
    PLAIN_CLASSES,
    PLAIN_DATA,
    Builder,
    Call,
    Recorder,
    from_args,
    listed,
    stand_in,
)
from minitensor.nn.readers import File, checking_file, lazy_tensor, unreadable
from minitensor.tensor import Tensor

_DTYPES = {dtype.name: dtype for dtype in dtypes.all}
_DTYPES |= {"float8_e4m3fn": dtypes.fp8e4m3, "float8_e5m2": dtypes.fp8e5m2}
# Each class of storage, with PyTorch's name for its dtype and the bytes of an element.
_STORAGES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt8": ("qint8", 1),
    "QUInt8": ("quint8", 1),
    "QInt32": ("qint32", 4),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}
_ITEMSIZES = dict(_STORAGES.values())
_STORAGE_CLASS = re.compile(r"torch\.(?:cuda\.|storage\._?)?(\w+)Storage")
# Dtypes and quantization schemes. Each is rebuilt as its name.
_CONSTANT = re.compile(
    r"torch\.(bool|(b?float|complex|q?u?int|bits)\d\w*|per_(tensor|channel)_\w+)"
)
_TENSOR_CLASSES = {"torch.Tensor", "torch.nn.parameter.Parameter"}
# These wrap another call, to give its tensor a class and attributes.
_WRAPPERS = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# What a damaged pickle or archive makes the standard library raise.
_DAMAGE = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Storage:
    dtype: str
    data: memoryview


class _UnsupportedTensor(Exception):
    """Raised by a builder, with the shape and the cause. The tensor then fails when it is used."""


def _unsupported(shape: Any, cause: str) -> NoReturn:
    raise _UnsupportedTensor(_counts(shape), cause)


def _counts(numbers: Any) -> tuple[int, ...]:
    if not all(type(n) is int and n >= 0 for n in listed(numbers)):
        raise ValueError("it is damaged: a tensor has no valid shape, strides and offset")
    return tuple(numbers)


def _strided(data: memoryview, dtype: DType, offset: Any, shape: Any, strides: Any) -> NDArray[Any]:
    """NumPy's own test of the bounds passes an empty buffer, and strides that overflow."""
    (offset,), shape, strides = _counts([offset]), _counts(shape), _counts(strides)
    if len(shape) != len(strides):
        raise ValueError("it is damaged: a tensor's shape and strides differ in length")
    if 0 in shape:
        return np.empty(shape, to_numpy(dtype))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * dtype.itemsize > len(data):
        raise ValueError("it is damaged: a tensor lies outside its storage")
    offset, *strides = (n * dtype.itemsize for n in (offset, *strides))
    return np.ndarray(shape, to_numpy(dtype), data, offset, strides)


def _tensor(view: tuple[Any, ...], dtype_name: str | None = None, flags: Any = None) -> Tensor:
    """`view` is a storage, an offset, a shape and strides. PyTorch negates lazily, by a flag."""
    storage, offset, shape, strides = view
    if not isinstance(storage, _Storage):
        raise ValueError("it is damaged: a tensor has no storage")
    dtype_name = dtype_name or storage.dtype
    if (dtype := _DTYPES.get(dtype_name)) is None:
        _unsupported(shape, f"it has the unsupported dtype {dtype_name:.40}")
    marks = {name for name, is_set in (flags or {}).items() if is_set}
    if marks - {"neg"}:
        _unsupported(shape, "it has flags that change its values; clone() it before saving")
    values = _strided(storage.data, dtype, offset, shape, strides)
    return lazy_tensor(
        values.shape, dtype, (lambda at: -values[at]) if marks else values.__getitem__
    )


def _from_numpy(values: NDArray[Any], dtype_name: str, *rest: Any) -> Tensor:
    if (dtype := _DTYPES.get(dtype_name)) is None:
        _unsupported(values.shape, f"it has the unsupported dtype {dtype_name:.40}")
    return lazy_tensor(values.shape, dtype, values.astype(to_numpy(dtype)).__getitem__)


def _sparse(layout: str, parts: tuple[Any, ...]) -> NoReturn:
    shape = parts[2 if layout == "sparse_coo" else 3]
    _unsupported(shape, "it is sparse; call to_dense() on it before saving")


def _device(kind: str, index: int | None = None) -> str:
    return f"{kind:s}" if index is None else f"{kind:s}:{index:d}"


_TENSOR_BUILDERS: dict[str, Builder] = {
    "tensor": lambda call: _tensor(call.args),
    "tensor_v2": lambda call: _tensor(call.args[:4], None, *call.args[6:]),
    "tensor_v3": lambda call: _tensor(call.args[:4], *call.args[6:]),
    "parameter": lambda call: call.args[0],
    "parameter_with_state": lambda call: call.args[0],
    "device_tensor_from_cpu_tensor": lambda call: call.args[0],
    "device_tensor_from_numpy": from_args(_from_numpy),
    "xla_tensor": from_args(_from_numpy),
    "sparse_tensor": from_args(_sparse),
    "qtensor": lambda call: _unsupported(
        call.args[2], f"it is quantized ({call.args[0].dtype}); call dequantize() before saving"
    ),
    "nested_tensor": lambda call: _unsupported((), "it is nested; unbind() it before saving"),
    "meta_tensor_no_storage": lambda call: _unsupported(
        call.args[1], "it was saved from the meta device, which holds no values"
    ),
}
_BUILDERS: dict[str, Builder] = {
    **PLAIN_DATA,
    **{f"torch._utils._rebuild_{name}": builder for name, builder in _TENSOR_BUILDERS.items()},
    "torch.Size": from_args(lambda sizes: tuple(listed(sizes))),
    "torch.device": from_args(_device),
    "torch.serialization._get_layout": from_args(lambda name: name.removeprefix("torch.")),
    "torch.torch_version.TorchVersion": from_args(lambda version: f"{version:s}"),
}


def _not_allowed(name: str) -> ValueError:
    return ValueError(
        f"it would call {name:.200}, and only tensors and plain data may be built. If you trust "
        "the file, open it with PyTorch and save the state dict alone"
    )


def _lookup(name: str) -> Any:
    if (storage := _STORAGE_CLASS.fullmatch(name)) and storage[1] in _STORAGES:
        return _STORAGES[storage[1]][0]
    if constant := _CONSTANT.fullmatch(name):
        return constant[1]
    if any(name in names for names in (_BUILDERS, _WRAPPERS, _TENSOR_CLASSES, PLAIN_CLASSES)):
        return stand_in(name)
    raise _not_allowed(name)


class _Unpickler(Recorder):
    def __init__(self, source: io.BytesIO | mmap.mmap) -> None:
        super().__init__(source, _lookup)
        self.itemsizes: dict[str, int] = {}  # of the storages, by key

    def persistent_load(self, identity: Any) -> Call:
        _, dtype, key, _, _, *rest = listed(identity)
        key = f"{key:d}" if isinstance(key, int) else f"{key:s}"
        self.itemsizes[key] = _ITEMSIZES[dtype]
        return stand_in("storage")(key, dtype, *rest)


class _Rebuilder:
    """Turns a recorded pickle into values. What was one object in the file stays one."""

    def __init__(self, path: File, storages: dict[str, bytes]) -> None:
        self._path, self._storages = path, storages
        self._done: dict[int, Any] = {}

    def value(self, recorded: Any, key: str = "") -> Any:
        """`key` is the dotted path to the value, for errors."""
        if id(recorded) in self._done:
            return self._done[id(recorded)]
        made: Any
        if isinstance(recorded, type) or _is_storage(recorded):
            raise ValueError("it holds a bare storage or a function, and only tensors may be built")
        if isinstance(recorded, Call):
            made = self._call(recorded, key)
        elif isinstance(recorded, dict):  # noted before it is filled, as it may hold itself
            made = self._done[id(recorded)] = {}
            made.update(self._pairs(recorded.items(), key))
        elif isinstance(recorded, list):
            made = self._done[id(recorded)] = []
            made += self._items(recorded, key)
        elif isinstance(recorded, tuple | set | frozenset):
            made = type(recorded)(self._items(recorded, key))
        else:
            return recorded
        return self._done.setdefault(id(recorded), made)

    def _items(self, items: Any, key: str) -> list[Any]:
        return [self.value(item, _below(key, at)) for at, item in enumerate(items)]

    def _pairs(self, pairs: Any, key: str) -> list[tuple[Any, Any]]:
        return [(self.value(name), self.value(item, _below(key, name))) for name, item in pairs]

    def _call(self, recorded: Call, key: str) -> Any:
        name, args = recorded.name, recorded.args
        if name in _WRAPPERS:
            name, args = args[0].name, args[2]
        if name not in _BUILDERS:
            raise _not_allowed(name)
        call = Call(*(self._argument(x, key) for x in listed(args)))
        call.state, call.items = self.value(recorded.state, key), self._items(recorded.items, key)
        call.pairs = self._pairs(recorded.pairs, key)
        try:
            return _BUILDERS[name](call)
        except _UnsupportedTensor as unsupported:
            return unreadable(self._path, key, *unsupported.args)

    def _argument(self, recorded: Any, key: str) -> Any:
        if _is_storage(recorded):
            return self._storage(*recorded.args)
        return None if isinstance(recorded, type) else self.value(recorded, key)

    def _storage(self, key: str, dtype: str, window: Any = None) -> _Storage:
        """Before PyTorch 0.4, a storage could be a window on another: a key, a start and a size."""
        data = memoryview(self._storages[key])
        if window is not None:
            start, size = (n * _ITEMSIZES[dtype] for n in _counts(window[1:]))
            data = data[start : start + size]
        return _Storage(dtype, data)


def _is_storage(recorded: Any) -> bool:
    return isinstance(recorded, Call) and recorded.name == "storage"


def _below(key: str, name: Any) -> str:
    return f"{key}.{name}".lstrip(".")[-200:] if isinstance(name, str | int) else key


def torch_load(fn: File) -> Any:
    """What `torch.save` wrote, such as a state dict, with our tensors in place of PyTorch's.

    The file may hold tensors and plain data: numbers, strings, containers, NumPy arrays, paths and
    the like. Anything else is refused, and nothing in the file is run. A tensor of a kind that
    minitensor lacks raises only when it is used.
    """
    with (
        checking_file(fn, *_DAMAGE, expected=[Format.PYTORCH, Format.PICKLE]),
        open(fn, "rb") as file,
    ):
        if not (start := file.read(2)):
            raise EOFError("it is empty")
        if start == b"PK":
            contents, storages = _read_archive(file)
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                contents, storages = _read_legacy(mapped)
        return _Rebuilder(fn, storages).value(contents)


def _read_archive(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        # PyTorch does not compress, so whatever claims to be larger than the file is a lie.
        claimed = sum(max(member.file_size, member.compress_size) for member in members.values())
        if claimed > os.fstat(file.fileno()).st_size:
            raise ValueError(
                "its contents claim more bytes than the file holds: it is damaged, or has been "
                "zipped again with compression"
            )
        if any(member.compress_type not in _ZIP_METHODS for member in members.values()):
            raise ValueError("it is damaged, or compressed in a way that PyTorch does not read")
        if not any(member.CRC for member in members.values()):  # saved with compute_crc32 off
            for member in members.values():
                del member.CRC  # so that zipfile tests none
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
        contents = unpickler.load()
        return contents, {key: archive.read(members[f"data/{key}"]) for key in unpickler.itemsizes}


def _read_legacy(file: mmap.mmap) -> tuple[Any, dict[str, bytes]]:
    """Before PyTorch 1.6: five pickles, then each storage's length in elements and its data."""
    try:
        if _Unpickler(file).load() != _LEGACY_MAGIC:
            raise ValueError("it does not start as a PyTorch file does")
    except ValueError as error:
        raise ValueError(f"it is {Format.PICKLE.value}: {error}") from error
    for _ in ("protocol version", "system information"):
        _Unpickler(file).load()
    unpickler, storages = _Unpickler(file), {}
    contents = unpickler.load()
    for key in listed(_Unpickler(file).load()):
        size = int.from_bytes(file.read(8), "little") * unpickler.itemsizes[key]
        if file.tell() + size > len(file):
            raise ValueError("it is cut off: a storage claims more bytes than the file holds")
        storages[key] = file.read(size)
    return contents, storages
