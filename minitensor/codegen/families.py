"""The registry of kernel families: which kinds of kernel each covers, and on which targets.

A family is a way to turn a kernel's expressions into loops. Its `choose` looks at a kernel and
returns a `KernelConfig`, or None to leave it to the next family in the table.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol, cast

from minitensor.base.target import Target
from minitensor.codegen.custom import AsWritten
from minitensor.codegen.loops.builder import Loops
from minitensor.errors import CompileError
from minitensor.uop.kernel import Kernel, KernelKind


class KernelConfig(Protocol):
    """A small frozen record of how a kernel is computed, such as its tile sizes."""

    def lower(self, kernel: Kernel) -> Loops: ...

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[KernelConfig]:
        """Other configs that are right for the kernel, for `BEAM`; the most promising first."""


class Family(NamedTuple):
    covers: Collection[KernelKind]
    runs_on: Callable[[Target], bool]
    choose: Callable[[Kernel, Target], KernelConfig | None]


def _gpu(target: Target) -> bool:
    return target.group_size > 0


def _cpu(target: Target) -> bool:
    return not _gpu(target)


def _any(target: Target) -> bool:
    return True


def _found(path: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{path}")


def _on_first_use(path: str) -> Callable[[Kernel, Target], Any]:
    """A function that is imported late. A program whose kernels are in the cache needs none."""
    return lambda kernel, target: _found(path)(kernel, target)


MAP, ROW, CONTRACTION, ATTENTION, SERIAL, SORT, CUSTOM = KernelKind

FAMILIES = [
    Family({MAP}, _cpu, _on_first_use("cpu.transpose:choose_transposition")),
    Family({CONTRACTION}, _cpu, _on_first_use("cpu.packed_dot:choose_packed_dot")),
    Family({CONTRACTION}, _cpu, _on_first_use("cpu.winograd:choose_winograd")),
    Family({CONTRACTION}, _cpu, _on_first_use("cpu.tiling:choose_tiling")),
    Family({ROW}, _cpu, _on_first_use("cpu.stencil:choose_stencil")),
    Family({MAP, ROW, SERIAL, CONTRACTION}, _cpu, _on_first_use("cpu.rows:choose_rows")),
    Family({ATTENTION}, _cpu, _on_first_use("cpu.attention:choose_attention")),
    Family({MAP, SERIAL}, _gpu, _on_first_use("gpu.scatter:choose_group_scatter")),
    Family({MAP}, _gpu, _on_first_use("gpu.maps:choose_group_map")),
    Family({SERIAL}, _gpu, _on_first_use("gpu.scan:choose_group_scan")),
    Family({CONTRACTION}, _gpu, _on_first_use("gpu.contraction:choose_group_tiling")),
    Family({ROW, SERIAL, CONTRACTION}, _gpu, _on_first_use("gpu.rows:choose_group_rows")),
    Family({ATTENTION}, _gpu, _on_first_use("gpu.attention:choose_group_attention")),
    Family({SORT}, _gpu, _on_first_use("gpu.sort:choose_group_sort")),
    Family({SORT}, _any, lambda kernel, target: _found("cpu.sort:MergeSort")(threads=True)),
    Family({CUSTOM}, _any, lambda kernel, target: AsWritten(threads=True)),
]


def best_config(kernel: Kernel, target: Target) -> KernelConfig:
    """That of the first family which takes the kernel."""
    for family in FAMILIES:
        if kernel.kind in family.covers and family.runs_on(target):
            config = family.choose(kernel, target)
            if config is not None:
                return config
    raise CompileError(f"no family covers the {kernel.kind.value} kernel {kernel.name} on {target}")


def config_for_blocks(kernel: Kernel, target: Target) -> tuple[Kernel, KernelConfig] | None:
    """For a kernel that reads a quantized weight, before that is written out for `FAMILIES`."""
    return _on_first_use("cpu.quantized:choose_quantized")(kernel, target) if _cpu(target) else None


def plain_config(kernel: Kernel) -> KernelConfig:
    """Scalar loops on one thread: the reference, for `NOOPT`. That never fuses attention."""
    if kernel.kind is SORT:
        return cast(KernelConfig, _found("cpu.sort:MergeSort")(threads=False))
    return AsWritten(threads=False) if kernel.kind is CUSTOM else _found("cpu.rows:PLAIN")
