"""The registry of back ends: it maps a kind of device, such as "CUDA", to its `Backend`.

No code outside this module and `backends/` names a kind. `register` adds one from outside the
package.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from minitensor.errors import DeviceError

HOST = "LLVM"  # the default device. Its memory is the process's own
WORKERS = "WORKER"  # the kind behind `Device.workers()` and `parallel.cast`

# A back end is imported when it is first used, so that one's libraries cost the others nothing.
_backends: dict[str, Any] = {
    HOST: "minitensor.backends.cpu:LLVMBackend",
    "CPU": "minitensor.backends.cpu:CBackend",
    "CL": "minitensor.backends.opencl:OpenCLBackend",
    "CUDA": "minitensor.backends.cuda:CudaBackend",
    "NULL": "minitensor.backends.null:NullBackend",
    WORKERS: "minitensor.backends.mpi:WorkerBackend",
}
KINDS = _backends.keys()  # a live view


def register(kind: str, backend: object) -> None:
    """Makes `kind`, `kind:1` and so on the devices of a `runtime.backend.Backend`."""
    if not (kind.isascii() and kind.isalpha() and kind.isupper()):
        raise DeviceError(f"a kind of device is named in capital letters, not {kind!r}")
    if kind in _backends:
        raise DeviceError(f"there is a back end for {kind} already")
    _backends[kind] = backend


def find(kind: str) -> Any:
    """The back end of a kind."""
    if isinstance(path := _backends[kind], str):
        _backends[kind] = pkgutil.resolve_name(path)()
    return _backends[kind]
