"""Turns kernels in LLVM IR into PTX, with llvmlite. The driver compiles that for its GPU."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from minitensor.backends.cpu.llvm import emit, llvm_binding
from minitensor.base.target import Target
from minitensor.uop.kernel import Source, joined

_TRIPLE = "nvptx64-nvidia-cuda"
_PTX = "+ptx80"  # the first version with wgmma. Drivers take it from CUDA 12.0 on
# ptxas 12.9 and 13.0 compute `u64(mul.hi.u32(a, b)) - c` as one multiply-add that always borrows,
# so it is 2 ** 32 too small when the low half of `c` is zero. They keep a wide product apart.
_HIGH_PRODUCT = re.compile(r"mul\.hi\.u32\s+(%r\d+), (\S+), (\S+);")
_FROM_WIDE_PRODUCT = (
    r"{\n\t.reg .b64 wide;\n\t.reg .b32 low;\n\tmul.wide.u32 wide, \2, \3;\n"
    r"\tmov.b64 {low, \1}, wide;\n\t}"
)


@functools.cache
def _machine(architecture: str) -> Any:
    target = llvm_binding().Target.from_triple(_TRIPLE)
    return target.create_target_machine(cpu=architecture, features=_PTX, opt=2)


def version() -> object:
    """All that the PTX depends on, besides the source and the target."""
    return llvm_binding().llvm_version_info, _PTX


def to_ptx(sources: Sequence[Source], target: Target) -> str:
    machine = _machine(target.name)
    text = str(emit(joined(sources), machine, machine.emit_assembly))
    return _HIGH_PRODUCT.sub(_FROM_WIDE_PRODUCT, text)
