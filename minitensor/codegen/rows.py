"""The map, row and serial families, which share one shape of loop nest.

Threads share the rows. Within a row, a pass over the columns computes every reduction whose
inputs are ready, so a softmax makes three passes while its row stays in cache. A map is a row
with no columns. A serial kernel has one pass, which stores in order.

Vectors run along whichever counter makes the accesses cheapest. Along a column, the lanes are
partial results that are combined at the end; along a row, each lane is a row of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from minitensor.codegen.axes import accesses, by_stride, count, extent, instructions, stride
from minitensor.codegen.builder import MOST_PARTS, Builder, Loops, lane, share, shuffle
from minitensor.codegen.nest import Nest
from minitensor.codegen.point import Point, lane_cost
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv, partition, round_up
from minitensor.target import Target
from minitensor.uop import tensors
from minitensor.uop.index import TRUE, ZERO, position_of
from minitensor.uop.node import Shape, UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Family, Kernel
from minitensor.uop.rewrite import substitute, toposort

_TERMS_PER_LEVEL = 256  # of a sum: more in one accumulator loses too much accuracy
_BLOCK_ELEMENTS = 2048  # enough that finding a block's place costs nothing
_PART_INSTRUCTIONS = 1 << 13  # less than this is not worth waking a thread for
_KEPT_ELEMENTS = 1 << 16  # the longest row that is kept between passes


@dataclass(frozen=True)
class RowSchedule:
    vector_axis: int | None  # among the rows, then the columns
    lanes: int  # may fill several registers, which gives independent chains of instructions
    parts: int
    plain: bool = False


PLAIN = RowSchedule(None, 1, 1, plain=True)


def _varying(kernel: Kernel) -> set[UOp]:
    """The nodes that must be evaluated for each column."""
    found = set(kernel.columns)
    for node in toposort(kernel.stores):
        if node.op is not Ops.ACCUMULATE and not found.isdisjoint(node.src):
            found.add(node)
    return found | set(kernel.stores) if kernel.family is Family.SERIAL else found


def choose_schedule(kernel: Kernel, target: Target) -> RowSchedule:
    nodes = toposort(kernel.stores)
    in_passes, per_row = partition(nodes, _varying(kernel).__contains__)
    sums = sum(node.op is Ops.ACCUMULATE for node in nodes)
    native = min(target.lanes(node.dtype) for node in accesses(*kernel.stores))
    rows, columns = count(kernel.rows), count(kernel.columns)

    def body(nodes: Sequence[UOp], axis: UOp | None) -> float:
        """Instructions per element."""
        memory = [node for node in nodes if node.op in (Ops.LOAD, Ops.STORE)]
        if axis is None:
            return instructions(nodes) + len(memory) + 1
        vectors = ceildiv(count([axis]), native)
        moves = sum(lane_cost(stride(access, axis), native) for access in memory)
        return (instructions(nodes) + moves + 1) * vectors / count([axis])  # type: ignore[no-any-return]

    def cost(axis: UOp | None) -> float:
        along_columns = axis in kernel.columns
        ends = body(per_row, None if along_columns else axis) + 10 * sums * along_columns
        return rows * (ends + (columns * body(in_passes, axis) if kernel.columns else 0))

    counters = kernel.rows + kernel.columns
    allowed = kernel.rows if kernel.family is Family.SERIAL else counters
    axis = min([None, *reversed(allowed)], key=cost)
    parts = max(1, min(MOST_PARTS, int(cost(axis)) // _PART_INSTRUCTIONS))
    if axis is None:
        return RowSchedule(None, 1, parts)

    size = count([axis])
    contiguous = all(stride(access, axis) in (0, 1) for access in accesses(*kernel.stores))
    registers = 4 if kernel.columns and sums <= 3 else 2
    lanes = native * (registers if contiguous and len(nodes) < 200 else 1)
    while lanes > 2 and round_up(size, lanes) > (1.125 * size if lanes > native else 2 * size - 1):
        lanes //= 2
    return RowSchedule(counters.index(axis), lanes, parts)


def lower(kernel: Kernel, schedule: RowSchedule) -> Loops:
    builder = Builder(kernel.stores)
    rows, columns = list(kernel.rows), list(kernel.columns)
    axis = None if schedule.vector_axis is None else (rows + columns)[schedule.vector_axis]
    if not schedule.plain:
        largest = sorted(accesses(*kernel.stores), key=lambda access: -access.src[0].shape[0])
        rows = sorted(by_stride(rows, largest), key=lambda counter: counter is axis)
        if kernel.family is not Family.SERIAL:
            columns = sorted(by_stride(columns, largest), key=lambda counter: counter is axis)

    per_block = min(_BLOCK_ELEMENTS // count(columns), count(rows) // schedule.parts)
    row_nest = Nest(rows, per_block, axis, schedule.lanes)
    terms = _TERMS_PER_LEVEL * (schedule.lanes if axis in columns else 1)
    column_nest = Nest(columns, terms, axis, schedule.lanes)
    keeps = axis in columns and count(columns) <= _KEPT_ELEMENTS
    passes, last_stores = _passes(kernel, builder, columns if keeps else None)

    parts = min(schedule.parts, row_nest.blocks)
    first, end = share(row_nest.blocks) if parts > 1 else (ZERO, as_index(row_nest.blocks))
    for block in builder.loop(end - first):
        for point, _ in row_nest.visit(Point(builder), first + block):
            for one in passes:
                lanes = (schedule.lanes,) if axis is not None else ()
                totals = _run_pass(point, one, column_nest, lanes, unroll=not schedule.plain)
                if axis in columns:
                    totals = [
                        _across_lanes(t, s.arg) for t, s in zip(totals, one.sums, strict=True)
                    ]
                point = point.knowing(dict(zip(one.sums, totals, strict=True)))
            point.store(last_stores)
    # Several parts per thread let a fast thread help a slow one.
    return Loops(builder.sink(), schedule, parts, parts_per_thread=4)


@dataclass
class _Pass:
    sums: list[UOp]  # ACCUMULATE nodes
    terms: list[tuple[UOp, ...]]  # for each, the value to add, or two to multiply and add
    stores: list[UOp]


def _passes(
    kernel: Kernel, builder: Builder, kept_along: Sequence[UOp] | None
) -> tuple[list[_Pass], list[UOp]]:
    """The passes over a row, and the stores that follow them."""
    varying = _varying(kernel)
    waits: dict[UOp, int] = {}  # how many passes must be over before a node can be evaluated
    for node in toposort(kernel.stores):
        waits[node] = max((waits[x] for x in node.src), default=0) + (node.op is Ops.ACCUMULATE)
    inner, last_stores = partition(kernel.stores, varying.__contains__)
    sums = [node for node in waits if node.op is Ops.ACCUMULATE]
    total = max([*(waits[node] for node in sums), *(waits[store] + 1 for store in inner), 0])

    passes: list[_Pass] = []
    kept: dict[UOp, UOp] = {}
    computed_in: dict[UOp, _Pass] = {}
    for number in range(total):
        ready = [node for node in sums if waits[node] == number + 1]
        stores = [store for store in inner if waits[store] == number]
        factors = [_factors(node) for node in ready]
        current = _Pass(ready, factors, stores)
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


class _Totals:
    """A register for each reduction of a pass, starting from its identity."""

    def __init__(self, builder: Builder, sums: Sequence[UOp], lanes: Shape) -> None:
        self._builder, self._sums, self._lanes = builder, sums, lanes
        self._registers = [builder.registers(node.dtype, lanes) for node in sums]
        for node, register in zip(sums, self._registers, strict=True):
            builder.store(register, 0, tensors.identity_of(node.arg, node.dtype).expand(lanes))

    def values(self) -> list[UOp]:
        return [self._builder.load(register, 0, self._lanes) for register in self._registers]

    def add(self, terms: Sequence[Sequence[UOp]], mask: UOp = TRUE) -> None:
        steps = zip(self._sums, self._registers, self.values(), terms, strict=True)
        for node, register, old, term in steps:
            new = term[0].fma(term[1], old) if len(term) == 2 else term[0].alu(node.arg, old)
            self._builder.store(register, 0, new if mask is TRUE else mask.where(new, old))


def _run_pass(point: Point, one: _Pass, nest: Nest, lanes: Shape, unroll: bool) -> list[UOp]:
    """Runs over the columns, and returns each reduction's value. Long sums go in levels."""

    def over_blocks(first: UOp, most: int) -> list[UOp]:
        totals = _Totals(point.builder, one.sums, lanes)
        if most == 1:
            for inner, _ in nest.visit(point, first, unroll=unroll):
                mask = inner.mask if point.axis is None else TRUE
                totals.add([inner.values(term) for term in one.terms], mask)
                inner.store(one.stores)
            return totals.values()
        step = 1
        while step * _TERMS_PER_LEVEL < most:
            step *= _TERMS_PER_LEVEL
        for at in point.builder.loop(ceildiv((nest.blocks - first).minimum(most), step)):
            totals.add([[value] for value in over_blocks(first + at * step, step)])
        return totals.values()

    return over_blocks(ZERO, nest.blocks)


def _across_lanes(vector: UOp, op: Ops) -> UOp:
    lanes = int(vector.shape[0])  # type: ignore[arg-type]
    while lanes > 2:
        lanes //= 2
        low, high = (shuffle(vector, vector, range(at, at + lanes)) for at in (0, lanes))
        vector = low.alu(op, high)
    return lane(vector, 0).alu(op, lane(vector, 1))
