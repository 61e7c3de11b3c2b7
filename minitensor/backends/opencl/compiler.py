"""Builds OpenCL C with the driver's compiler, and tells the code generator what the device can do.

A processor gets the `Target` of vector code, like the other CPU back ends. A GPU gets that of
work-groups and shared memory, within the limits that its driver reports.
"""

from __future__ import annotations

import dataclasses
import functools
import platform
import warnings
from collections.abc import Sequence
from typing import Any

from minitensor.backends.opencl.driver import (
    HOW_TO_INSTALL,
    api,
    cuts_loops,
    driver,
    is_gpu,
    is_llvmpipe,
    label,
)
from minitensor.base.target import Target
from minitensor.codegen.render.opencl import Dialect, render
from minitensor.errors import CompileError, DeviceError
from minitensor.helpers import power_of_two
from minitensor.runtime import cache
from minitensor.uop.kernel import Source, joined

_GROUP_SIZE, _LARGEST_GROUP = 256, 1024
_MOST_LOCAL_BYTES = 48 << 10  # a group that takes more leaves no room for another beside it
_RESERVED_LOCAL_BYTES = 256  # NVIDIA's driver takes some of what it reports, and so does alignment
_EMPTY_KERNEL = "__kernel void nothing(void) {}"


def target_of(device: Any, schedules: str = "") -> Target:
    """What the code generator may assume of a device, by what the device says of itself."""
    if schedules not in ("", "gpu", "cpu"):
        raise DeviceError(f"CL_SCHEDULES={schedules}: it must be gpu or cpu")
    vector_bytes = 4 * min(16, max(4, power_of_two(device.native_vector_width_float)))
    target = Target(
        "opencl-cpu",
        vector_bytes,
        vector_registers=32 if vector_bytes == 64 or platform.machine() == "aarch64" else 16,
        float64="cl_khr_fp64" in device.extensions.split(),
        most_arguments=device.max_parameter_size // 8 - 2,  # scratch and status are two more
        has_addresses=False,
    )
    is_cpu = device.type & api().device_type.CPU and not is_gpu(device)
    # The GPU schedules have short loops, and such a driver is made for them.
    if schedules == "cpu" or (is_cpu and not cuts_loops(device) and not schedules):
        return target
    items = min(_LARGEST_GROUP, device.max_work_group_size, device.max_work_item_sizes[0])
    return dataclasses.replace(
        target,
        name="opencl-gpu",
        vector_bytes=32,  # a load of eight 16-bit floats stays whole
        group_size=_GROUP_SIZE,
        shared_bytes=min(device.local_mem_size, _MOST_LOCAL_BYTES) - _RESERVED_LOCAL_BYTES,
        units=device.max_compute_units if is_gpu(device) else target.units,
    ).with_groups_up_to(items)


class Library:
    """A built program, whose kernels are found by name."""

    def __init__(self, program: Any) -> None:
        self.kernel = functools.cache(functools.partial(api().Kernel, program))

    def largest_group(self, symbol: str) -> int:
        """A kernel that needs many registers may allow fewer work-items than its device does."""
        kernel, size = self.kernel(symbol), api().kernel_work_group_info.WORK_GROUP_SIZE
        return min(int(kernel.get_work_group_info(size, device)) for device in driver().devices)


class Compiler:
    """Builds all its sources as one program: a driver's fixed cost can be a second."""

    def __init__(self, schedules: str) -> None:
        device = driver().devices[0]
        self.target = target_of(device, schedules)
        floats = api().device_fp_config
        has_fma = bool(is_gpu(device) and device.single_fp_config & floats.FMA)
        dialect = Dialect(
            has_fma,
            cuts_loops(device),
            selects_bytes=not is_llvmpipe(device),
            keeps_signs=device.platform.name != "rusticl",
        )
        self.render = functools.partial(render, dialect=dialect)
        exact = device.single_fp_config & floats.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        versions = (device.platform.version, device.driver_version, device.version)
        if self.target.group_size:
            key = repr(("largest group", label(device), versions, self.target))
            self.target = self.target.with_groups_up_to(self._largest_group(key))
        self.identity: object = (label(device), versions, self.target)

    def _largest_group(self, key: str) -> int:
        """What the driver allows an empty kernel. Mesa 22 allows 32, on a device that says 1024.

        The scheduler has to know, since it cuts long sorts and scans to the size of a work-group.
        """
        if (known := cache.get(key)) is None:
            most = self.target.largest_group
            text = f"__attribute__((reqd_work_group_size({most}, 1, 1))) {_EMPTY_KERNEL}"
            (binary,) = self.compile([Source("nothing", text, (), 0)])
            cache.put(key, known := b"%d" % min(most, self.load(binary).largest_group("nothing")))
        return int(known)

    def _built(self, *contents: Any) -> Any:
        driver().check_process()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", api().CompilerWarning)
            program = api().Program(driver().context, *contents)
            return program.build(self._options, cache_dir=False)

    def _binary(self, text: str) -> bytes:
        enabling = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * self.target.float64
        return bytes(self._built(enabling + text).binaries[0])

    def compile(self, sources: Sequence[Source]) -> list[bytes]:
        try:
            return [self._binary(joined(sources))] * len(sources)
        except api().Error as error:
            name = label(driver().devices[0])
            try:
                self._binary(_EMPTY_KERNEL)
            except api().Error as problem:
                raise DeviceError(
                    f"CL: the driver of {name} cannot build even an empty kernel. Choose another "
                    f"with CL_DEVICE. {HOW_TO_INSTALL} It said: {problem}"
                ) from None
            raise CompileError(f"{name} rejects a kernel: {error}") from None

    def load(self, binary: bytes) -> Library:
        devices = driver().devices
        try:
            return Library(self._built(devices, [binary] * len(devices)))
        except api().Error as error:
            raise CompileError(f"{label(devices[0])} rejects its own binary: {error}") from None

    def assembly(self, source: Source) -> str:
        (binary,) = self.compile([source])
        text = binary.rstrip(b"\0")
        is_text = text.isascii() and b"\0" not in text
        return text.decode() if is_text else f"; this driver gives {len(binary)} bytes, and no text"


compiler_for = functools.cache(Compiler)
