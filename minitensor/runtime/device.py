"""The public `Device` object: the default device, the workers, and a handle for each device."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.base.mesh import device_name
from minitensor.base.settings import DEV
from minitensor.dtype import DTypeLike, dtypes, to_dtype
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.backend import backend_of, target_of, workers


@dataclass(frozen=True)
class DeviceHandle:
    device: str

    def synchronize(self) -> None:
        """Waits for the work in flight. A host device's own calls return only when it is done."""
        with LOCK:
            backend_of(self.device).synchronize(self.device)


class _Devices:
    """Devices go by names such as "LLVM", "CL:1" and "CUDA:1".

    `Device[name].synchronize()` waits for the work that is in flight on one.
    """

    @property
    def DEFAULT(self) -> str:
        """Where tensors go unless told otherwise. It can be assigned."""
        return device_name(None)

    @DEFAULT.setter
    def DEFAULT(self, name: str) -> None:
        DEV.value = device_name(name)

    def __getitem__(self, name: str) -> DeviceHandle:
        return DeviceHandle(device_name(name))

    def workers(self) -> tuple[str, ...]:
        """A WORKER device for each process that `python -m minitensor.launch` has started."""
        return workers().devices()

    def canonicalize(self, name: str | None) -> str:
        """The one spelling of a device's name.

        >>> Device.canonicalize("cpu:0")
        'CPU'
        """
        return device_name(name)


Device = _Devices()


def is_dtype_supported(dtype: DTypeLike, device: str | None = None) -> bool:
    """Whether a device holds and computes this dtype. Without float64, it uses float32 instead."""
    wanted, target = to_dtype(dtype), target_of(device_name(device))
    return target.float64 if wanted is dtypes.float64 else wanted in dtypes.fields().values()
