"""Writes out the elements of quantized weights, for kernel families that know nothing of blocks.

before:  UNPACK(tile, row, column), in Q8_0
after:   float(the signed byte of `qs` at that column) * float(the tile's `d` for that row)
"""

from __future__ import annotations

import dataclasses

from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import decoded
from minitensor.uop.rewrite import substitute, toposort


def unpacked_in(kernel: Kernel) -> list[UOp]:
    return [node for node in toposort(kernel.stores) if node.op is Ops.UNPACK]


def with_blocks_decoded(kernel: Kernel, kept: UOp | None = None) -> Kernel:
    while elements := [x for x in unpacked_in(kernel) if x is not kept]:
        values = {element: decoded(element).value for element in elements}
        kernel = dataclasses.replace(kernel, stores=substitute(kernel.stores, values))
    return kernel
