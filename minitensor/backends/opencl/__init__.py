"""The `CL` back end: runs kernels on any GPU or processor that has an OpenCL driver.

    driver.py     finds the devices, and gives each of ours a queue and memory
    compiler.py   describes the device to the code generator, and builds OpenCL C for it
    executor.py   puts the kernels and copies of an executable into the queues

`codegen/render/opencl.py` prints the OpenCL C.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from minitensor.backends.opencl import compiler, driver
from minitensor.backends.opencl.executor import OpenCLBatch
from minitensor.base.settings import CL_SCHEDULES
from minitensor.runtime.allocator import Allocator
from minitensor.runtime.backend import Backend, Toolchain
from minitensor.runtime.commands import Batch, Command, Library, Parts


class OpenCLBackend(Backend):
    overlaps = True

    def toolchain(self, device: str) -> Toolchain:
        chosen = compiler.compiler_for(CL_SCHEDULES.value.lower())
        return Toolchain(chosen.render, chosen, largest_group=compiler.Library.largest_group)

    def allocator(self, device: str) -> Allocator:
        return driver.queue_for(device)

    def executor(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> Batch:
        return OpenCLBatch(commands, libraries)

    def synchronize(self, device: str) -> None:
        driver.queue_for(device).finish()

    def hardware_count(self) -> int:
        return len(driver.chosen_devices())

    def describe(self) -> Iterator[str]:
        chosen = driver.chosen_devices()
        yield f"{driver.label(chosen[0])}, with the {self.target('CL').name} schedules"
        for number, device in enumerate(driver.real_devices()):
            has = ("fp16", "fp64")
            floats = [("" if f"cl_khr_{x}" in device.extensions else "no ") + x for x in has]
            yield f"CL_DEVICE={number}{' (in use)' * (device in chosen)}: {driver.label(device)}"
            memory, largest = device.global_mem_size >> 20, device.max_mem_alloc_size >> 20
            yield (
                f"  driver {device.driver_version}, {device.max_compute_units} units, "
                f"{memory} MB in buffers of up to {largest} MB, "
                f"groups of {device.max_work_group_size} with {device.local_mem_size >> 10} kB, "
                f"{', '.join(floats)}"
            )
