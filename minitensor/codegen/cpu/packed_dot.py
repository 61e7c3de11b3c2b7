"""Contractions of bfloat16, on a processor that multiplies and adds two pairs in one instruction.

Two neighbours along a summed axis become one 32-bit element. The contraction family then runs
unchanged, half as deep.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.cpu.tiling import Tiling, choose_tiling
from minitensor.codegen.loops.axes import accesses, by_stride, count, extent, stride
from minitensor.codegen.loops.builder import Loops
from minitensor.codegen.loops.contraction_axes import ContractionAxes
from minitensor.dtype import dtypes
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute


@dataclass(frozen=True)
class PackedDot:
    column: int  # the summed counter that steps by two
    tiling: Tiling

    def lower(self, kernel: Kernel) -> Loops:
        return self.tiling.lower(_paired(kernel, self.column))

    def neighbours(self, kernel: Kernel, target: Target) -> Iterator[PackedDot]:
        others = self.tiling.neighbours(_paired(kernel, self.column), target)
        return (PackedDot(self.column, tiling) for tiling in others)


def choose_packed_dot(kernel: Kernel, target: Target) -> PackedDot | None:
    operands = [dot.operand for dot in target.dots if dot.k == 2]
    if not operands or not (options := ContractionAxes.options(kernel)):
        return None
    product = options[0].product
    if not all(x.op is Ops.CAST and x.src[0].dtype in operands for x in product.src):
        return None
    even = [c for c in kernel.columns if isinstance(extent(c), int) and count([c]) % 2 == 0]
    if not even or count(kernel.columns) == 2:
        return None
    loads = accesses(product)
    best = max(
        reversed(by_stride(even, loads)), key=lambda c: sum(stride(x, c) == 1 for x in loads)
    )
    tiling = choose_tiling(_paired(kernel, column := kernel.columns.index(best)), target)
    return None if tiling is None else PackedDot(column, tiling)


def _paired(kernel: Kernel, column: int) -> Kernel:
    product, old = ContractionAxes.options(kernel)[0].product, kernel.columns[column]
    new = ZERO if count([old]) == 2 else UOp.range(count([old]) // 2, old.arg.id)
    firsts, seconds = (
        substitute([x.src[0] for x in product.src], {old: 2 * new + n}) for n in (0, 1)
    )
    pairs = map(_pair, firsts, seconds)
    stores = substitute(kernel.stores, {product: product.with_src(*pairs)})
    halved = () if new is ZERO else (new,)
    columns = (*kernel.columns[:column], *halved, *kernel.columns[column + 1 :])
    return dataclasses.replace(kernel, columns=columns, stores=stores)


def _pair(first: UOp, second: UOp) -> UOp:
    if first.op is Ops.LOAD and len(first.src) == 2:
        (pointer, at), following = first.src, second.src[1]
        if following is at + 1 and at % 2 is ZERO:
            words = UOp.placeholder(
                (capacity(pointer.shape) // 2,), dtypes.uint32, pointer.arg.slot
            )
            return UOp(Ops.LOAD, words.dtype, (words, at // 2), ())
    low, high = (x.bitcast(dtypes.uint16).cast(dtypes.uint32) for x in (first, second))
    return low | high << 16
