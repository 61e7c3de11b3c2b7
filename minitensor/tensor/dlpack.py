"""Builds and reads DLPack capsules, by which tensors pass to and from PyTorch, JAX and NumPy.

NumPy does the work, but it knows neither bfloat16, fp8 nor GPUs. So those pass through it labelled
as unsigned integers and as the host's memory, in arrays that never leave this module, since reading
one would end the process.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.dtype import DType, dtypes, from_numpy, to_numpy
from minitensor.errors import DTypeError, MinitensorError

HOST = (1, 0)  # the type of device, and its number
_UINT = 1
_CODES = {dtypes.bfloat16: 4, dtypes.fp8e4m3: 10, dtypes.fp8e5m2: 12}  # those that NumPy lacks
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # by the capsule's name
_FLAGS_OFFSET, _IS_COPIED = 24, 2  # in a versioned capsule


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _opened(capsule: object) -> tuple[bytes, int]:
    """Its name, and the address of what it holds."""
    api = ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return name, signature(("PyCapsule_GetPointer", api))(capsule, name)


def _header(capsule: object) -> _Header:
    name, address = _opened(capsule)
    return _Header.from_address(address + _TENSOR_OFFSETS[name])


@dataclass(repr=False, eq=False)
class Layout:
    """An array in memory that the host cannot read."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object  # keeps the memory alive
    strides: tuple[int, ...] | None = None  # in elements; None if it is row-major

    def span(self) -> tuple[int, int]:
        """In elements: how far from `address` its memory starts, and how long that is."""
        if self.strides is None:
            return 0, int(np.prod(self.shape))
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1

    @property
    def __array_interface__(self) -> dict[str, Any]:
        kind = _plain(self.dtype).str
        return {"version": 3, "data": (self.address, False), "shape": self.shape, "typestr": kind}


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}") if from_numpy(dtype) in _CODES else dtype


def capsule_of(values: NDArray[Any] | Layout, device: tuple[int, int], **options: Any) -> Any:
    """For values that are a copy, which the consumer may keep and change."""
    capsule = np.asarray(values).view(plain := _plain(values.dtype)).__dlpack__(**options)
    name, address = _opened(capsule)
    if name == b"dltensor_versioned":
        ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value |= _IS_COPIED
    header = _header(capsule)
    header.device[:] = device
    if plain != values.dtype:
        header.code = _CODES[from_numpy(values.dtype)]
    return capsule


class _Relabelled:
    """With a stream, the source is on a GPU, and is to be ready for that stream."""

    def __init__(self, source: Any, stream: int | None) -> None:
        # PyTorch exports no tensor that has a history, and leaves out a negation that it put off.
        if hasattr(source, "resolve_neg"):
            source = source.detach().resolve_neg()
        self._source, self._stream = source, stream
        self._dtype: DType | None = None  # if NumPy lacks it

    def __dlpack__(self, **options: Any) -> Any:
        if self._stream is not None:
            options["stream"] = self._stream
        header = _header(capsule := self._source.__dlpack__(**options))
        if self._stream is not None:
            header.device[:] = HOST
        self._dtype = next((x for x, code in _CODES.items() if code == header.code), None)
        if self._dtype is not None:
            header.code = _UINT
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def array(self) -> NDArray[Any]:
        try:
            array: NDArray[Any] = np.from_dlpack(self)
        except MinitensorError:  # the source is a tensor of ours, and computing it failed
            raise
        except (BufferError, RuntimeError) as error:
            raise DTypeError(f"from_dlpack: {error}") from error
        return array if self._dtype is None else array.view(to_numpy(self._dtype))


def host_values(source: Any) -> NDArray[Any]:
    return _Relabelled(source, None).array()


def layout_of(source: Any, stream: int) -> Layout:
    array = _Relabelled(source, stream).array()
    strides = (
        None if array.flags.c_contiguous else tuple(x // array.itemsize for x in array.strides)
    )
    return Layout(array.ctypes.data, array.shape, array.dtype, array, strides)
