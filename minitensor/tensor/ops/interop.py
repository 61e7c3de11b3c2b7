"""Conversion to and from other libraries (DLPack), text, bytes and URLs. Values are copied."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from minitensor.base.download import fetch
from minitensor.base.mesh import Sharding, device_name, device_ordinal, to_mesh
from minitensor.base.settings import this_thread
from minitensor.dtype import dtypes, from_numpy, to_numpy
from minitensor.engine.values import node_for
from minitensor.errors import CopyError, DTypeError
from minitensor.registry import KINDS
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.backend import DLPackMemory, backend_of
from minitensor.runtime.storage import Storage, TensorSpec, allocate, parts_of
from minitensor.tensor import dlpack, numpy_calls
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.uop.node import capacity

_COPIED_WHOLE = 1 << 22  # to print so many elements, a copy costs less than compiling a kernel


def _device_of(source: Any) -> tuple[str, DLPackMemory] | None:
    """Our name for the device that another library's array is on, unless the host can read it."""
    asked = getattr(source, "__dlpack_device__", None)
    device_type, ordinal = asked() if asked else dlpack.HOST
    for kind in KINDS if device_type != dlpack.HOST[0] else ():
        if (memory := backend_of(kind).dlpack()) and memory.device_type == device_type:
            return device_name(f"{kind}:{ordinal}"), memory
    return None


def _allow_copy(name: str, copy: bool | None) -> None:
    """A write by the other library would change results that are still to be computed."""
    if copy is not None and not copy:
        raise CopyError(f"{name}: copy=False cannot be met, because a tensor never shares memory")


class Interop(OpsMixin):
    def data(self) -> memoryview:
        """A copy of the values as a memoryview. Floats of 8 and 16 bits come as their bits."""
        array = self._array()
        is_narrow = self.is_floating_point() and self.element_size() < 4
        return (array.view(f"u{array.itemsize}") if is_narrow else array).data

    def __str__(self) -> str:
        """The values, as NumPy prints them. While a function is traced there are none to show."""
        if this_thread.tracer is not None:
            return repr(self)
        options = np.get_printoptions()
        if capacity(self.shape) <= max(_COPIED_WHOLE, options["threshold"]):
            return str(self.numpy())
        # Only the corners leave the device, with one more element where NumPy is to put dots.
        corners, edge = self.detach(), options["edgeitems"]
        for axis, size in enumerate(self.shape):
            if size > 2 * edge + 1:
                ends = corners.narrow(axis, 0, edge + 1), corners.narrow(axis, size - edge, edge)
                corners = ends[0].cat(ends[1], dim=axis)
        return np.array2string(corners.numpy(), threshold=0)

    def _dlpack_device(self) -> tuple[str, DLPackMemory] | None:
        """The device that other libraries get the values on, unless that is the host."""
        device = self.device
        if not isinstance(device, str) or not all(isinstance(n, int) for n in self.shape):
            return None
        return (device, memory) if (memory := backend_of(device).dlpack()) else None

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """`np.mean(x)`, `np.sum(x)` and their kind read the tensor, and give NumPy's result."""
        return numpy_calls.call_function(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return numpy_calls.call_ufunc(ufunc, method, inputs, kwargs)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy of the values for `torch.from_dlpack` and its like."""
        _allow_copy("__dlpack__", copy)
        lender, own = self._dlpack_device(), self.__dlpack_device__()
        wanted = tuple(options.get("dl_device") or own)
        if lender is None or wanted == dlpack.HOST:
            return dlpack.capsule_of(self._array(), dlpack.HOST, **options)
        if wanted != own:
            raise BufferError(f"a tensor on {self.device} cannot go to DLPack's device {wanted}")
        device, memory = lender
        with LOCK:
            storage = self._storage()
            (block,) = storage.blocks
            address, owner = memory.lend(device, block.address, block.nbytes, options.get("stream"))
        layout = dlpack.Layout(address, storage.spec.shape, to_numpy(self.dtype), owner)
        version = {"max_version": options["max_version"]} if "max_version" in options else {}
        return dlpack.capsule_of(layout, own, **version)

    def __dlpack_device__(self) -> tuple[int, int]:
        lender = self._dlpack_device()
        return (lender[1].device_type, device_ordinal(lender[0])) if lender else dlpack.HOST

    @classmethod
    def from_dlpack(cls, source: Any, *, copy: bool | None = None, **kwargs: Any) -> Self:
        """A copy of another library's array. One on a GPU stays there, unless `device` is given.

        A tensor never shares memory, so `copy=False` raises `BufferError`.
        """
        _allow_copy("from_dlpack", copy)
        if not hasattr(source, "__dlpack__"):
            raise DTypeError(f"from_dlpack: {type(source).__name__} has no __dlpack__ method")
        if (home := _device_of(source)) is None:
            return cls(dlpack.host_values(source), **kwargs)
        device, memory = home
        return cls(
            cls._copied_from_device(dlpack.layout_of(source, memory.stream(device)), *home),
            **kwargs,
        )

    @classmethod
    def _copied_from_device(cls, layout: dlpack.Layout, device: str, memory: DLPackMemory) -> Self:
        """Copies all that lies between the array's ends. A kernel then picks its elements."""
        first, count = layout.span()
        shape = layout.shape if layout.strides is None else (count,)
        spec = TensorSpec(shape, from_numpy(layout.dtype), Sharding.replicated(to_mesh(device)))
        (block,) = blocks = allocate(parts_of(spec))
        if count:
            with LOCK:
                start = layout.address + first * layout.dtype.itemsize
                memory.fetch(device, block.address, start, block.nbytes)
        copy = cls(node_for(Storage(spec, blocks)))
        if layout.strides is None:
            return copy
        positions = cls.full((), -first, dtype=dtypes.int64)
        for size, stride in zip(layout.shape, layout.strides, strict=True):
            positions = positions.unsqueeze(-1) + cls.arange(size, dtype=dtypes.int64) * stride
        return copy[positions].realize()

    @classmethod
    def from_url(cls, url: str, gunzip: bool = False, **kwargs: Any) -> Self:
        """The bytes at a URL, which `fetch` downloads once."""
        return cls(fetch(url, gunzip=gunzip).read_bytes(), **kwargs)
