"""Turns kernels in LLVM IR into PTX, with llvmlite. The driver compiles that for its GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from minitensor.backends.cpu.llvm import emit, llvm_binding
from minitensor.base.target import Target
from minitensor.uop.kernel import Source, joined

_TRIPLE = "nvptx64-nvidia-cuda"
_PTX = "+ptx80"  # the first version with wgmma. Drivers take it from CUDA 12.0 on


@functools.cache
def _machine(architecture: str) -> Any:
    target = llvm_binding().Target.from_triple(_TRIPLE)
    return target.create_target_machine(cpu=architecture, features=_PTX, opt=2)


def version() -> object:
    """All that the PTX depends on, besides the source and the target."""
    return llvm_binding().llvm_version_info, _PTX


def to_ptx(sources: Sequence[Source], target: Target) -> str:
    machine = _machine(target.name)
    return str(emit(joined(sources), machine, machine.emit_assembly))
