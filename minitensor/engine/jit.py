"""tinygrad's import path for `TinyJit`."""

from minitensor.jit import TinyJit as TinyJit
