"""NVIDIA GPUs: kernels from PTX, through the driver alone, or on an emulator of both."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from minitensor.backends.cuda.compiler import compiler_for
from minitensor.backends.cuda.dlpack import GpuMemory
from minitensor.backends.cuda.executor import CudaBatch
from minitensor.backends.cuda.gpu import driver, gpu_for
from minitensor.base.settings import CUDA_EMULATE
from minitensor.codegen.render.ptx import render
from minitensor.runtime.allocator import Allocator
from minitensor.runtime.backend import Backend, DLPackMemory, Toolchain
from minitensor.runtime.commands import Batch, Command, Library, Parts


class CudaBackend(Backend):
    overlaps = True

    def toolchain(self, device: str) -> Toolchain:
        return Toolchain(render, compiler_for(device), narrows=False)

    def allocator(self, device: str) -> Allocator:
        return gpu_for(device)

    def executor(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> Batch:
        return CudaBatch(commands, libraries)

    def synchronize(self, device: str) -> None:
        gpu_for(device).finish()

    def hardware_count(self) -> int:
        return driver().count()

    def dlpack(self) -> DLPackMemory | None:
        return None if self.is_emulated else GpuMemory()

    @property
    def is_emulated(self) -> bool:
        return CUDA_EMULATE > 0

    def describe(self) -> Iterator[str]:
        yield driver().name
        for ordinal in range(driver().count()):
            name, capability, units, shared_bytes, memory_bytes = driver().properties(ordinal)
            yield (
                f"CUDA:{ordinal}: {name}, compute capability {capability / 10}, {units} units, "
                f"{memory_bytes >> 20} MB, blocks with up to {shared_bytes >> 10} kB"
            )
