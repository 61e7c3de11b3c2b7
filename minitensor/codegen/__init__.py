"""From a kernel's definition to loops, and from loops to source text."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from minitensor.base.target import Target
from minitensor.codegen.cpu.attention import choose_attention
from minitensor.codegen.cpu.packed_dot import choose_pairs
from minitensor.codegen.cpu.rows import PLAIN, choose_rows
from minitensor.codegen.cpu.sort import MergeSort
from minitensor.codegen.cpu.tiling import choose_tiling
from minitensor.codegen.cpu.transpose import choose_transposition
from minitensor.codegen.custom import AsWritten
from minitensor.codegen.gpu.attention import choose_group_attention
from minitensor.codegen.gpu.contraction import choose_group_tiling
from minitensor.codegen.gpu.maps import choose_group_map
from minitensor.codegen.gpu.rows import choose_group_rows
from minitensor.codegen.gpu.scan import choose_group_scan
from minitensor.codegen.gpu.scatter import choose_group_scatter
from minitensor.codegen.gpu.sort import choose_group_sort
from minitensor.codegen.loops.axes import normalise
from minitensor.codegen.loops.builder import Loops
from minitensor.codegen.loops.legalize import legalize
from minitensor.uop.records import Family, Kernel
from minitensor.uop.verify import verify


class Schedule(Protocol):
    """A small frozen record of how a kernel is computed. Each family has its own kind."""

    def lower(self, kernel: Kernel) -> Loops: ...

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[Schedule]:
        """Other schedules that are right for the kernel, the most promising first."""


Chooser = Callable[[Kernel, Target], Schedule | None]

# For each family, the ways to compute it. The first that gives a schedule is taken.
_ON_CPU: dict[Family, tuple[Chooser, ...]] = {
    Family.MAP: (choose_transposition, choose_rows),
    Family.ROW: (choose_rows,),
    Family.SERIAL: (choose_rows,),
    Family.CONTRACTION: (choose_pairs, choose_tiling, choose_rows),
    Family.ATTENTION: (choose_attention,),
    Family.SORT: (lambda kernel, target: MergeSort(threads=True),),
    Family.CUSTOM: (lambda kernel, target: AsWritten(threads=True),),
}
_ON_GPU = _ON_CPU | {
    Family.MAP: (choose_group_scatter, choose_group_map),
    Family.ROW: (choose_group_rows,),
    Family.SERIAL: (choose_group_scatter, choose_group_scan, choose_group_rows),
    Family.CONTRACTION: (choose_group_tiling, choose_group_rows),
    Family.ATTENTION: (choose_group_attention,),
    Family.SORT: (choose_group_sort, *_ON_CPU[Family.SORT]),
}
# The references, for `NOOPT`. Attention is then computed by its definition.
_PLAIN: dict[Family, Schedule] = {
    Family.SORT: MergeSort(threads=False),
    Family.CUSTOM: AsWritten(threads=False),
}
_FIXED_LOOPS = (Family.ATTENTION, Family.SORT, Family.CUSTOM)


def choose(kernel: Kernel, target: Target, optimise: bool) -> tuple[Kernel, Schedule]:
    """The kernel with its loops tidied, and its schedule. Without `optimise`, plain loops."""
    if not optimise:
        return kernel, _PLAIN.get(kernel.family, PLAIN)
    kernel = kernel if kernel.family in _FIXED_LOOPS else normalise(kernel)
    choosers = (_ON_GPU if target.group_size else _ON_CPU)[kernel.family]
    return kernel, next(filter(None, (chooser(kernel, target) for chooser in choosers)))


def lower(kernel: Kernel, schedule: Schedule, target: Target) -> Loops:
    """The kernel as loops over ops that a renderer can print."""
    loops = schedule.lower(kernel)
    loops = loops._replace(sink=legalize(loops.sink, target))
    verify([loops.sink], "loops")
    return loops
