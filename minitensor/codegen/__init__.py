"""The code generator: from what a kernel computes to loops that a renderer can print.

`choose` asks the kernel families for a config, and `lower` has that config build the loops and
legalizes them. `loops/linearize.py` and a renderer from `render/` then give source text.
"""

from __future__ import annotations

from minitensor.base.target import Target
from minitensor.codegen.families import KernelConfig, best_config, config_for_blocks, plain_config
from minitensor.codegen.loops.axes import normalise
from minitensor.codegen.loops.builder import Loops
from minitensor.codegen.loops.legalize import legalize
from minitensor.codegen.loops.unpacking import unpacked_in, with_blocks_decoded
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.verify import verify

__all__ = ["KernelConfig", "choose", "lower"]

_FIXED_LOOPS = (KernelKind.ATTENTION, KernelKind.SORT, KernelKind.CUSTOM)


def choose(kernel: Kernel, target: Target, optimise: bool) -> tuple[Kernel, KernelConfig]:
    """The kernel with its loops tidied, and its config. Without `optimise`, plain loops."""
    if unpacked_in(kernel):
        if optimise and (chosen := config_for_blocks(kernel, target)) is not None:
            return chosen
        kernel = with_blocks_decoded(kernel)
    if not optimise:
        return kernel, plain_config(kernel)
    kernel = kernel if kernel.kind in _FIXED_LOOPS else normalise(kernel)
    return kernel, best_config(kernel, target)


def lower(kernel: Kernel, config: KernelConfig, target: Target) -> Loops:
    """The kernel as loops over ops that a renderer can print."""
    loops = config.lower(kernel)
    loops = loops._replace(sink=legalize(loops.sink, target))
    verify([loops.sink], "loops")
    return loops
