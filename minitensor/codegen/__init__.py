"""From a kernel's definition to loops, and from loops to source text."""

from __future__ import annotations

from minitensor.codegen import contraction, custom, rows, sort
from minitensor.codegen.axes import normalise
from minitensor.codegen.builder import Loops
from minitensor.codegen.legalize import legalize
from minitensor.codegen.tiling import choose_tiling
from minitensor.target import Target
from minitensor.uop.records import Family, Kernel
from minitensor.uop.verify import verify


def lower(kernel: Kernel, target: Target, optimise: bool) -> Loops:
    """The kernel as loops over ops that a renderer can print. Without `optimise`, plain loops."""
    if kernel.family is Family.CUSTOM:
        loops = custom.lower(kernel, optimise)
    elif kernel.family is Family.SORT:
        loops = sort.lower(kernel, optimise)
    elif not optimise:
        loops = rows.lower(kernel, rows.PLAIN)
    else:
        kernel = normalise(kernel)
        if (tiling := choose_tiling(kernel, target)) is not None:
            loops = contraction.lower(kernel, tiling)
        else:
            loops = rows.lower(kernel, rows.choose_schedule(kernel, target))
    loops = loops._replace(sink=legalize(loops.sink))
    verify([loops.sink], "loops")
    return loops
