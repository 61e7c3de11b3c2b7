"""tinygrad's import path for `Device`."""

from minitensor.runtime.device import Device as Device
