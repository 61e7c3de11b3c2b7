"""A lazy tensor framework that compiles whole training steps for CPUs and GPUs, and shards them."""

from minitensor.base import supported  # noqa: F401

# isort: split
from minitensor import amp, errors, nn, parallel, viz  # noqa: F401  # viz hooks itself in
from minitensor.base.counters import GlobalCounters
from minitensor.base.download import fetch
from minitensor.base.interrupts import keep_interrupts as _keep_interrupts
from minitensor.base.mesh import Mesh, Partial, Replicate, Shard
from minitensor.base.settings import Context, getenv
from minitensor.dtype import dtypes
from minitensor.jit import TinyJit
from minitensor.runtime.device import Device
from minitensor.tensor import Tensor
from minitensor.tensor.autocast import autocast
from minitensor.tensor.function import function
from minitensor.tensor.hints import PACKAGE as _HINTS
from minitensor.tensor.hints import hint_module as _hint_module
from minitensor.trace.loops import scan, while_loop
from minitensor.uop.node import UOp

_keep_interrupts()
_hint_module(__name__, _HINTS, methods_of=Tensor)

Variable = UOp.variable

__version__ = "0.1.0"

__all__ = [
    "Context",
    "Device",
    "GlobalCounters",
    "Mesh",
    "Partial",
    "Replicate",
    "Shard",
    "Tensor",
    "TinyJit",
    "UOp",
    "Variable",
    "amp",
    "autocast",
    "dtypes",
    "errors",
    "fetch",
    "function",
    "getenv",
    "nn",
    "parallel",
    "scan",
    "while_loop",
]
