"""The CPU back ends: `LLVM` compiles kernels from LLVM IR, and `CPU` from C.

Both use the host's memory, and run on one pool of threads.
"""

from __future__ import annotations

import functools
import shlex
import warnings
from collections.abc import Iterator, Mapping, Sequence

from minitensor.backends.cpu import llvm, pool
from minitensor.backends.cpu.executor import HostBatch
from minitensor.base.settings import CC, CPU_TARGET
from minitensor.codegen.render import llvm as llvm_renderer
from minitensor.errors import DeviceError
from minitensor.runtime.allocator import HOST, Allocator
from minitensor.runtime.backend import Backend, Toolchain
from minitensor.runtime.commands import Batch, Command, Library, Parts


def _llvm_compiler() -> llvm.Compiler:
    compiler = llvm.compiler_for(CPU_TARGET.value)
    if compiler.target.name not in llvm.runnable_targets():
        raise DeviceError(
            f"CPU_TARGET={compiler.target.name}: this processor runs only "
            f"{', '.join(llvm.runnable_targets())}"
        )
    return compiler


class LLVMBackend(Backend):
    in_host_memory = runs_loops = True

    def toolchain(self, device: str) -> Toolchain:
        return Toolchain(llvm_renderer.render, _llvm_compiler(), narrows=False)

    def allocator(self, device: str) -> Allocator:
        return HOST

    def executor(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> Batch:
        return HostBatch(commands, libraries)

    def describe(self) -> Iterator[str]:
        target = _llvm_compiler().target
        yield (
            f"{llvm.host_processor()} with {target.name}, {pool.current().count} threads, "
            f"{target.l2_bytes >> 10} kB of second-level cache"
        )
        yield f"CPU_TARGET can be {', '.join(llvm.runnable_targets())}"


class CBackend(LLVMBackend):
    def toolchain(self, device: str) -> Toolchain:
        from minitensor.backends.cpu import cc  # late, as the default device needs neither
        from minitensor.codegen.render import c

        plain = super().toolchain(device)
        if not _has_c_compiler(CC.value):
            return plain
        return Toolchain(c.render, cc.compiler_for(CC.value, plain.compiler.target.name))

    def describe(self) -> Iterator[str]:
        from minitensor.backends.cpu import cc

        command, version = cc.find(CC.value)
        yield f"{shlex.join(command)} ({version}) with {_llvm_compiler().target.name}"


@functools.cache
def _has_c_compiler(named: str) -> bool:
    from minitensor.backends.cpu import cc

    try:
        cc.find(named)
    except DeviceError as error:
        warnings.warn(f"CPU devices will use LLVM, because {error}", stacklevel=1)
        return False
    return True
