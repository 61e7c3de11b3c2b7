"""Divides a row kernel into passes over its columns, and builds up their sums.

A reduction whose terms need another's result must wait for the next pass. A softmax has three:

    m = max(x[j]);  s = sum(exp(x[j] - m));  y[j] = exp(x[j] - m) / s
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from minitensor.codegen.loops.axes import count, extent, instructions
from minitensor.codegen.loops.builder import Builder
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv, partition
from minitensor.uop import tensors
from minitensor.uop.index import TRUE, ZERO, position_of
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import Shape, UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute, toposort

TERMS_PER_LEVEL = 256  # of a sum: more in one accumulator loses too much accuracy

Ahead = list[tuple[UOp, UOp, int]]  # accesses to prefetch, so many steps of a counter further on


def per_column(kernel: Kernel) -> set[UOp]:
    """The nodes that must be evaluated for each column."""
    found = set(kernel.columns)
    for node in toposort(kernel.stores):
        if node.op is not Ops.ACCUMULATE and not found.isdisjoint(node.src):
            found.add(node)
    return found | set(kernel.stores) if kernel.kind is KernelKind.SERIAL else found


def _waits(kernel: Kernel) -> dict[UOp, int]:
    """How many passes must be over before each node can be evaluated."""
    waits: dict[UOp, int] = {}
    for node in toposort(kernel.stores):
        waits[node] = max((waits[x] for x in node.src), default=0) + (node.op is Ops.ACCUMULATE)
    return waits


def pass_count(kernel: Kernel) -> int:
    varying = per_column(kernel)
    return max(waits + (node in varying) for node, waits in _waits(kernel).items())


@dataclass
class Pass:
    sums: list[UOp]  # ACCUMULATE nodes
    terms: list[tuple[UOp, ...]]  # for each, the value to add, or two to multiply and add
    stores: list[UOp]
    prefetched: Ahead = field(default_factory=list)

    def cost(self) -> int:
        roots = [*self.stores, *(factor for term in self.terms for factor in term)]
        return instructions(toposort(roots, lambda node: node.op is Ops.ACCUMULATE))


def passes_of(
    kernel: Kernel, builder: Builder, kept_along: Sequence[UOp] | None
) -> tuple[list[Pass], list[UOp]]:
    """The passes over a row, and the stores that follow them."""
    varying, waits = per_column(kernel), _waits(kernel)
    inner, last_stores = partition(kernel.stores, varying.__contains__)
    sums = [node for node in waits if node.op is Ops.ACCUMULATE]

    passes: list[Pass] = []
    kept: dict[UOp, UOp] = {}
    computed_in: dict[UOp, Pass] = {}
    for number in range(pass_count(kernel)):
        ready = [node for node in sums if waits[node] == number + 1]
        stores = [store for store in inner if waits[store] == number]
        factors = [_factors(node) for node in ready]
        current = Pass(ready, factors, stores)
        roots = [*stores, *(factor for term in factors for factor in term)]
        for node in toposort(roots, lambda node: node not in varying or node in computed_in):
            if kept_along is None or node.op is not Ops.CONTIGUOUS or node not in varying:
                continue
            if computed_in.setdefault(node, current) is not current and node not in kept:
                memory = builder.scratch(node.dtype, count(kept_along))
                at = position_of(kept_along, [extent(column) for column in kept_along])
                computed_in[node].stores.append(UOp(Ops.STORE, dtypes.void, (memory, at, node)))
                kept[node] = UOp(Ops.LOAD, node.dtype, (memory, at), ())
        if kept:
            unchanged = {node: node for node in sums} | kept
            current.stores = list(substitute(stores, unchanged))
            current.terms = [substitute(term, unchanged) for term in factors]
        passes.append(current)
    return passes, last_stores


def _factors(accumulate: UOp) -> tuple[UOp, ...]:
    term = accumulate.src[0]
    fuses = len(accumulate.src) == 1 and accumulate.arg is Ops.ADD and term.op is Ops.MUL
    return term.src if fuses else accumulate.src


class Totals:
    """A vector for each reduction of a pass, or `room` elements, starting from its identity."""

    def __init__(self, builder: Builder, sums: Sequence[UOp], lanes: Shape, room: int = 0) -> None:
        self._builder, self._sums, self._lanes = builder, sums, lanes
        self._memory = [
            builder.scratch(node.dtype, room) if room else builder.registers(node.dtype, lanes)
            for node in sums
        ]
        width = capacity(lanes)
        for step in builder.loop(room // width or 1):
            for node, memory in zip(sums, self._memory, strict=True):
                identity = tensors.identity_of(node.arg, node.dtype)
                builder.store(memory, step * width, identity.expand(lanes))

    def values(self, at: UOp = ZERO) -> list[UOp]:
        return [self._builder.load(memory, at, self._lanes) for memory in self._memory]

    def add(self, terms: Sequence[Sequence[UOp]], mask: UOp = TRUE, at: UOp = ZERO) -> None:
        steps = zip(self._sums, self._memory, self.values(at), terms, strict=True)
        for node, memory, old, term in steps:
            new = term[0].fma(term[1], old) if len(term) == 2 else term[0].alu(node.arg, old)
            self._builder.store(memory, at, new if mask is TRUE else mask.where(new, old))


def in_levels(
    builder: Builder,
    terms: UOp,
    fresh: Callable[[], Totals],
    add: Callable[[Totals, Totals | UOp], None],
    per_level: int = TERMS_PER_LEVEL,
) -> Totals:
    """Sums many terms accurately. `add` gets the number of a term, or a finished lower level."""

    def level(first: UOp, most: int) -> Totals:
        totals, step = fresh(), 1
        while step * per_level < most:
            step *= per_level
        for n in builder.loop(ceildiv((terms - first).minimum(most), step)):
            add(totals, level(first + n * step, step) if step > 1 else first + n)
        return totals

    return level(ZERO, terms.vmax)
