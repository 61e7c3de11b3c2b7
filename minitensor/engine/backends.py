"""A back end is a target, a renderer and a compiler. This finds the one for a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from minitensor.codegen import llvm as llvm_renderer
from minitensor.config import CPU_TARGET
from minitensor.errors import DeviceError
from minitensor.runtime import llvm
from minitensor.target import Target
from minitensor.uop.node import UOp
from minitensor.uop.records import Source


class Library(Protocol):
    """Loaded code, which stays valid for as long as this object lives."""

    def address(self, symbol: str) -> int: ...


class Compiler(Protocol):
    target: Target
    identity: object  # all that its output depends on, besides the source

    def compile(self, sources: Sequence[Source]) -> list[bytes]:
        """For each source, the binary that has its kernel. Many may share one."""

    def load(self, binary: bytes) -> Library: ...

    def assembly(self, source: Source) -> str: ...


class Backend(NamedTuple):
    render: Callable[[str, Sequence[UOp]], Source]
    compiler: Compiler


def backend_for(device: str) -> Backend:
    compiler = llvm.compiler_for(CPU_TARGET.value)
    if compiler.target.name not in llvm.runnable_targets():
        raise DeviceError(
            f"CPU_TARGET={compiler.target.name}: this processor runs only "
            f"{', '.join(llvm.runnable_targets())}"
        )
    return Backend(llvm_renderer.render, compiler)
