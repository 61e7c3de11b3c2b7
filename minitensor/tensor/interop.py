"""Values from and to other libraries and places. They are always copied."""

from __future__ import annotations

import ctypes
from typing import Any, Self

import numpy as np

from minitensor.download import fetch
from minitensor.dtype import dtypes, to_numpy
from minitensor.errors import DTypeError
from minitensor.tensor.losses import Losses

_DLPACK_CPU, _DLPACK_UINT, _DLPACK_BFLOAT = 1, 1, 4
# Where in a DLPack capsule the code of the dtype lies, by the capsule's name.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def _dtype_code(capsule: object) -> ctypes.c_uint8:
    """NumPy's DLPack has no bfloat16, so such values pass through it labelled as uint16."""
    api = ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", api))(capsule, name)
    return ctypes.c_uint8.from_address(address + _CODE_OFFSETS[name])


class _Relabelled:
    def __init__(self, source: Any) -> None:
        self._source, self.is_bfloat = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        code = _dtype_code(capsule)
        if code.value == _DLPACK_BFLOAT:
            code.value, self.is_bfloat = _DLPACK_UINT, True
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()


class Interop(Losses):
    def data(self) -> memoryview:
        """A copy of the values as a memoryview. 16-bit floats come as their bits."""
        array = self._array()
        is_half = self.is_floating_point() and self.element_size() == 2
        return (array.view(np.uint16) if is_half else array).data

    def __dlpack__(self, **options: Any) -> Any:
        """A copy of the values for `torch.from_dlpack` and its like."""
        if self.dtype is not dtypes.bfloat16:
            return self._array().__dlpack__(**options)
        capsule = self._array().view(np.uint16).__dlpack__(**options)
        _dtype_code(capsule).value = _DLPACK_BFLOAT
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    @classmethod
    def from_dlpack(cls, source: Any, **kwargs: Any) -> Self:
        """A copy of another library's array that is in the host's memory."""
        if not hasattr(source, "__dlpack__"):
            raise DTypeError(f"from_dlpack: {type(source).__name__} has no __dlpack__ method")
        relabelled: Any = _Relabelled(source)
        try:
            array = np.from_dlpack(relabelled)
        except (BufferError, RuntimeError) as error:
            raise DTypeError(f"from_dlpack: {error}") from error
        return cls(
            array.view(to_numpy(dtypes.bfloat16)) if relabelled.is_bfloat else array, **kwargs
        )

    @classmethod
    def from_url(cls, url: str, gunzip: bool = False, **kwargs: Any) -> Self:
        """The bytes at a URL, which `fetch` downloads once."""
        return cls(fetch(url, gunzip=gunzip).read_bytes(), **kwargs)
