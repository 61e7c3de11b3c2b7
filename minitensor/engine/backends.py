"""A back end is a renderer and a compiler, which has a target. This finds the one for a device."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from minitensor.codegen import c, opencl
from minitensor.codegen import llvm as llvm_renderer
from minitensor.codegen.linearize import linearize
from minitensor.codegen.narrow import narrow_vectors
from minitensor.config import CC, CL_SCHEDULES, CPU_TARGET
from minitensor.errors import DeviceError
from minitensor.mesh import device_kind
from minitensor.runtime import cc, llvm, opencl_compiler
from minitensor.runtime.world import world
from minitensor.target import TARGETS, Target
from minitensor.uop.node import UOp
from minitensor.uop.records import Source

Library = Any  # loaded code, valid while it lives. Only the back end's own batches look inside


class Compiler(Protocol):
    target: Target
    identity: object  # all that its output depends on, besides the source

    def compile(self, sources: Sequence[Source]) -> list[bytes]:
        """For each source, the binary that has its kernel. Many may share one."""

    def load(self, binary: bytes) -> Library: ...

    def assembly(self, source: Source) -> str: ...


class Backend(NamedTuple):
    render: Callable[[str, Sequence[UOp], Target], Source]
    compiler: Compiler
    narrows: bool = True  # whether a vector has to fit one register

    def line(self, loops: UOp) -> list[UOp]:
        """The nodes to render."""
        return linearize(narrow_vectors(loops, self.compiler.target) if self.narrows else loops)


def backend_for(device: str) -> Backend:
    kind = device_kind(device)
    if kind == "CL":
        return Backend(opencl.render, opencl_compiler.compiler_for(CL_SCHEDULES.value.lower()))
    compiler = llvm.compiler_for(CPU_TARGET.value)
    if compiler.target.name not in llvm.runnable_targets():
        raise DeviceError(
            f"CPU_TARGET={compiler.target.name}: this processor runs only "
            f"{', '.join(llvm.runnable_targets())}"
        )
    if kind == "CPU" and _has_c_compiler(CC.value):
        return Backend(c.render, cc.compiler_for(CC.value, compiler.target.name))
    return Backend(llvm_renderer.render, compiler, narrows=False)


def target_of(device: str) -> Target:
    if device_kind(device) == "WORKER":
        return world().target
    if device_kind(device) == "NULL":
        return TARGETS["generic"]
    return backend_for(device).compiler.target


@functools.cache
def _has_c_compiler(named: str) -> bool:
    try:
        cc.find(named)
    except DeviceError as error:
        warnings.warn(f"CPU devices will use LLVM, because {error}", stacklevel=1)
        return False
    return True
