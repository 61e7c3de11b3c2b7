"""Turns each stored value into a stage: a nest of loops, and the expression for one element.

This is where the loops of reductions, products, scans, sorts and writes are defined:

    before:  s = REDUCE(x * x, ADD, axes=(1,)), with x of shape (8, 100)
    after:   rows i < 8, columns j < 100:  s[i] = ACCUMULATE(x[i, j] * x[i, j])
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minitensor.dtype import DType, dtypes
from minitensor.schedule.canonicalize import is_unset
from minitensor.schedule.elements import Elements, Index, fold_term
from minitensor.schedule.loops import Scopes
from minitensor.schedule.materialize import OPAQUE, SEEDED, choose_stored, is_long_fold, seed_of
from minitensor.uop import tensors
from minitensor.uop.index import TRUE, ZERO, position_of
from minitensor.uop.kernel import KernelKind
from minitensor.uop.node import Shape, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

KERNEL_KINDS = {
    Ops.REDUCE: KernelKind.ROW,
    Ops.DOT: KernelKind.CONTRACTION,
    Ops.ATTENTION: KernelKind.ATTENTION,
    Ops.SCATTER: KernelKind.SERIAL,
    Ops.SCAN: KernelKind.SERIAL,
    Ops.SORT: KernelKind.SORT,
}

# Which of attention's columns index the last two axes of each operand and result.
_QUERY, _KEY, _FEATURE, _VALUE_FEATURE = range(-4, 0)
_ATTENTION_AXES: dict[str, tuple[int | None, int | None]] = {
    "query": (_QUERY, _FEATURE),
    "key": (_KEY, _FEATURE),
    "value": (_KEY, _VALUE_FEATURE),
    **dict.fromkeys(("mask", "kept"), (_QUERY, _KEY)),
    **dict.fromkeys(("out", "gradient"), (_QUERY, _VALUE_FEATURE)),
    **dict.fromkeys(("top", "inverse", "mean"), (_QUERY, None)),
    "lead": (None, None),
}


def attention_index(name: str, counters: Index) -> Index:
    return *counters[:-4], *(ZERO if at is None else counters[at] for at in _ATTENTION_AXES[name])


class Read(NamedTuple):
    source: UOp
    at: Index
    gated: bool

    @property
    def position(self) -> UOp:
        return position_of(self.at, self.source.shape)


@dataclass(eq=False)
class Stage:
    node: UOp
    position: int  # in the order of the graph
    # A counter per axis of the result, then per contracted label; zero for an axis of size 1.
    # A REDUCE counts over its source, and a write over the values that it writes.
    counters: Index
    columns: Index  # the counters that are reduced over, or that must run in order
    reads: list[Read] = field(default_factory=list)
    size: int = 0  # the nodes that are inlined
    numbers: int = 0  # their operands that are known only at run time

    @property
    def kind(self) -> KernelKind:
        if is_long_fold(self.node):
            return KernelKind.ROW
        is_map = tensors.is_distinct(self.node)
        return KernelKind.MAP if is_map else KERNEL_KINDS.get(self.node.op, KernelKind.MAP)

    @property
    def rows(self) -> Index:
        return tuple(c for c in self.counters if c is not ZERO and c not in self.columns)

    def own_index(self, counters: Index) -> Index:
        """Which element is defined at these values of the counters. Not for writes."""
        pairs = zip(counters, self.node.shape, strict=False)
        return tuple(ZERO if size == 1 else at for at, size in pairs)

    def define(self, elements: Elements, counters: Index) -> tuple[Index, UOp]:
        """The index of the element that these values of the counters give, and its value."""
        node = self.node
        if node.op is Ops.UPDATE:
            index = tuple(s + at * step for at, s, step in zip(counters, *node.arg, strict=True))
            return index, elements.at(node.src[1], counters)
        if node.op is Ops.SCATTER:
            target = elements.at(node.src[1], counters).cast(dtypes.index)
            index = tensors.replaced(counters, node.arg.axis, target)
            return index, elements.at(node.src[2], counters)
        if node.op is Ops.ATTENTION:
            indices = (attention_index(name, counters) for name in node.arg.operands)
            return counters, node.with_src(*map(elements.at, node.src, indices))
        if node.op is Ops.REDUCE:
            term = elements.at(node.src[0], counters)
            value = UOp(Ops.ACCUMULATE, node.dtype, (term,), node.arg.op)
        elif is_long_fold(node):
            rank = len(node.shape)
            term = fold_term(elements, node, counters[:rank], counters[rank:])
            value = UOp(Ops.ACCUMULATE, node.dtype, (term,), Ops.ADD)
        elif node.op is Ops.SORT:
            sources = tuple(elements.at(source, counters) for source in node.src)
            value = UOp(Ops.ACCUMULATE, node.dtype, sources, Ops.SORT)
        elif node.op is Ops.SCAN:
            op, axis = node.arg
            value, *factor = (elements.at(source, counters) for source in node.src)
            later = counters[axis] > 0
            last = elements.at(node, tensors.replaced(counters, axis, counters[axis] - 1), later)
            value = later.where(tensors.scan_step(op, last, value, *factor), value)
        elif node.op is Ops.DOT:
            by_label = dict(zip(_all_labels(node), counters, strict=True))
            a, b = (
                elements.at(operand, tuple(by_label[label] for label in labels))
                for operand, labels in zip(node.src, node.arg, strict=False)
            )
            value = UOp(Ops.ACCUMULATE, node.dtype, (a, b), Ops.ADD)
        else:
            value = elements.compute(node, counters)
        return self.own_index(counters), value


@dataclass(frozen=True)
class Stages:
    work: list[Stage | UOp]  # stages and opaque nodes, sources first
    stored: set[UOp]
    row_major: set[UOp]  # values whose layout someone outside the scheduler relies on
    scopes: Scopes


def _all_labels(dot: UOp) -> tuple[int, ...]:
    return tuple(dict.fromkeys(dot.arg.out + dot.arg.a))


def _loops_of(node: UOp) -> tuple[Shape, Sequence[int]]:
    """The extent of each counter, and which of them are columns."""
    if node.op is Ops.REDUCE:
        return node.src[0].shape, node.arg.axes
    if is_long_fold(node):
        extents = (*node.shape, *(window.overlaps for window in node.arg.windows))
        return extents, range(len(node.shape), len(extents))
    if node.op in SEEDED:
        in_order = node.op is Ops.SCATTER and not tensors.is_distinct(node)
        return node.src[1].shape, [node.arg.axis] if in_order else []
    if node.op in (Ops.SCAN, Ops.SORT):
        return node.shape, [node.arg if node.op is Ops.SORT else node.arg.axis]
    if node.op is Ops.ATTENTION:
        (*batch, queries, width), (*_, keys, value_width) = node.src[0].shape, node.src[2].shape
        return (*batch, queries, keys, width, value_width), range(len(batch), len(batch) + 4)
    if node.op is Ops.DOT:
        sizes = dict(zip(node.arg.a, node.src[0].shape, strict=True))
        summed = tuple(sizes[label] for label in _all_labels(node)[len(node.shape) :])
        return node.shape + summed, range(len(node.shape), len(node.shape) + len(summed))
    return node.shape, []


@functools.lru_cache(maxsize=1024)
def _unknown(dtype: DType, number: int) -> UOp:
    return UOp.placeholder((1,), dtype, number)[0]


def _stage(node: UOp, position: int, stored: set[UOp]) -> Stage:
    extents, column_axes = _loops_of(node)
    counters = tuple(ZERO if n == 1 else UOp.range(n, axis) for axis, n in enumerate(extents))
    columns = tuple(counters[axis] for axis in column_axes if counters[axis] is not ZERO)
    stage = Stage(node, position, counters, columns)

    def note(source: UOp, index: Index, gate: UOp) -> UOp:
        if source is not node:  # a scan reads its own last result
            stage.reads.append(Read(source, index, gate is not TRUE))
        return _unknown(source.dtype, len(stage.reads))

    elements = Elements(stored, note)
    stage.define(elements, counters)
    stage.size, stage.numbers = len(elements), len(elements.numbers)
    return stage


def find_stages(roots: Sequence[UOp]) -> Stages:
    order = toposort(roots, lambda node: node.op is Ops.ON)
    order = [node for node in order if node.device is not None or node.op in OPAQUE]
    stored = choose_stored(order, roots, scopes := Scopes(roots))
    work: list[Stage | UOp] = []
    row_major = set(roots)
    joins: dict[UOp, None] = {}  # writes into new memory, which may all share another layout
    for node in order:
        if node.op in OPAQUE:
            work.append(node)
            row_major.update(node.src)
        elif node.op is Ops.UNPACK:
            row_major.update(node.src)
        elif node.op is Ops.UPDATE and (is_unset(node.src[0]) or node.src[0] in joins):
            joins[node] = None
        elif node.op in SEEDED:
            row_major.update((node, seed_of(node)))
        elif node.op is Ops.CARRY:
            row_major.add(node.src[0])
        elif node.op is Ops.CONTIGUOUS:
            row_major.add(node)
        given = node.op in (Ops.PARAM, Ops.RESULT, Ops.CARRY) or is_unset(node) or 0 in node.shape
        if node in stored and not given:
            work.append(_stage(node, len(work), stored))
    for node in reversed(joins):
        if node in row_major:
            row_major.add(node.src[0])
    return Stages(work, stored, row_major, scopes)
