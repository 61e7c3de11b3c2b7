"""tinygrad's import path for `Device` and `is_dtype_supported`."""

from minitensor.runtime.device import Device as Device
from minitensor.runtime.device import is_dtype_supported as is_dtype_supported
