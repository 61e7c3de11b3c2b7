"""From a kernel's definition to loops, and from loops to source text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from minitensor.codegen.cpu.attention import choose_attention
from minitensor.codegen.cpu.packed_dot import choose_pairs
from minitensor.codegen.cpu.rows import PLAIN, choose_rows
from minitensor.codegen.cpu.sort import MergeSort
from minitensor.codegen.cpu.tiling import choose_tiling
from minitensor.codegen.cpu.transpose import choose_transposition
from minitensor.codegen.custom import AsWritten
from minitensor.codegen.gpu.rows import choose_group_rows
from minitensor.codegen.gpu.scan import choose_group_scan
from minitensor.codegen.gpu.scatter import choose_group_scatter
from minitensor.codegen.gpu.sort import choose_group_sort
from minitensor.codegen.gpu.tiling import choose_group_tiling
from minitensor.codegen.loops.axes import normalise
from minitensor.codegen.loops.builder import Loops
from minitensor.codegen.loops.legalize import legalize
from minitensor.target import Target
from minitensor.uop.records import Family, Kernel
from minitensor.uop.verify import verify


class Schedule(Protocol):
    """A small frozen record of how a kernel is computed. Each family has its own kind."""

    def lower(self, kernel: Kernel) -> Loops: ...

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[Schedule]:
        """Other schedules that are right for the kernel, the most promising first."""


def choose(kernel: Kernel, target: Target, optimise: bool) -> tuple[Kernel, Schedule]:
    """The kernel with its loops tidied, and its schedule. Without `optimise`, plain loops."""
    if kernel.family is Family.CUSTOM:
        return kernel, AsWritten(threads=optimise)
    if kernel.family is Family.SORT:
        in_groups = choose_group_sort(kernel, target) if optimise and target.group_size else None
        return kernel, in_groups or MergeSort(threads=optimise)
    if kernel.family is Family.ATTENTION:
        return kernel, choose_attention(kernel, target)
    if not optimise:
        return kernel, PLAIN
    kernel = normalise(kernel)
    if target.group_size:
        if parallel := choose_group_scatter(kernel, target) or choose_group_scan(kernel, target):
            return kernel, parallel
        return kernel, choose_group_tiling(kernel, target) or choose_group_rows(kernel, target)
    tiled = choose_pairs(kernel, target) or choose_tiling(kernel, target)
    return kernel, tiled or choose_transposition(kernel, target) or choose_rows(kernel, target)


def lower(kernel: Kernel, schedule: Schedule, target: Target) -> Loops:
    """The kernel as loops over ops that a renderer can print."""
    loops = schedule.lower(kernel)
    loops = loops._replace(sink=legalize(loops.sink, target))
    verify([loops.sink], "loops")
    return loops
