"""Sorts a contraction's counters into the axes of a matrix product, for a choice of vector axis.

The kernel's rows become `batch`, `down` and `across`, and its columns are `summed`.
"""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.codegen.loops.axes import accesses, by_stride, count, counters_in, extent, stride
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort


def product_of(kernel: Kernel) -> UOp | None:
    """The sum of products, if the kernel is a contraction and anything is left to sum."""
    if kernel.kind is not KernelKind.CONTRACTION or not kernel.columns:
        return None
    return next((node for node in toposort(kernel.stores) if node.op is Ops.ACCUMULATE), None)


def steps_by(expression: UOp, counter: UOp, step: int = 1) -> bool:
    return {stride(access, counter) for access in accesses(expression)} == {step}


@dataclass(frozen=True)
class ContractionAxes:
    product: UOp
    vector_operand: UOp
    scalar_operand: UOp
    batch: list[UOp]  # in both operands
    down: list[UOp]  # not in the vector operand
    across: list[UOp]  # only in the vector operand; the last is the vector axis
    summed: list[UOp]  # as they lie in the scalar operand

    @staticmethod
    def of(kernel: Kernel, product: UOp, axis: UOp) -> ContractionAxes:
        vector, scalar = product.src if axis in counters_in(product.src[0]) else product.src[::-1]
        in_vector, in_scalar = counters_in(vector), counters_in(scalar)
        rows = by_stride(kernel.rows, kernel.stores)
        down = [row for row in rows if row not in in_vector]
        across = [row for row in rows if row in in_vector - in_scalar and row is not axis]
        return ContractionAxes(
            product,
            vector,
            scalar,
            batch=[row for row in rows if row in in_vector & in_scalar],
            down=by_stride(down, accesses(scalar)),
            across=[*across, axis],
            summed=by_stride(kernel.columns, accesses(scalar, vector)),
        )

    @staticmethod
    def options(kernel: Kernel) -> list[ContractionAxes]:
        """One for each row that belongs to a single operand."""
        if (product := product_of(kernel)) is None:
            return []
        a, b = map(counters_in, product.src)
        return [
            ContractionAxes.of(kernel, product, row)
            for row in kernel.rows
            if (row in a) != (row in b)
        ]

    @staticmethod
    def along(kernel: Kernel, vector_axis: int) -> ContractionAxes:
        """The option with that one of the kernel's rows as its vector axis."""
        options = ContractionAxes.options(kernel)
        return next(x for x in options if x.axis is kernel.rows[vector_axis])

    @property
    def axis(self) -> UOp:
        return self.across[-1]

    def summed_run(self) -> list[UOp]:
        """The summed counters that together walk one stretch of the vector operand's memory."""
        run: list[UOp] = []
        for counter in reversed(by_stride(self.summed, accesses(self.vector_operand))):
            known = all(isinstance(extent(inner), int) for inner in run)
            if not known or not steps_by(self.vector_operand, counter, count(run)):
                break
            run.insert(0, counter)
        return run
