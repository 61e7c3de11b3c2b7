"""The sharding rules: for each primitive, the placements under which it needs no communication.

A row gives the placements of the sources and of the result. A matrix product has, among others:

    S(0), R -> S(0)        R, S(1) -> S(1)        S(1), S(0) -> P

Rows are written for a single mesh axis; several axes are the product of that. The row in which
everything is replicated is always valid and is not listed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from minitensor.base.mesh import Partial, Placement, Replicate, Shard
from minitensor.uop.node import UOp, capacity, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE
from minitensor.uop.tensors import is_zero

_FEW_ELEMENTS = 1024

R = Replicate()
SUM = Partial("sum")
PARTIALS = {
    Ops.ADD: SUM,
    Ops.MAX: Partial("max"),
    Ops.MIN: Partial("min"),
    Ops.MUL: Partial("prod"),
}


@dataclass(frozen=True)
class Row:
    inputs: tuple[Placement, ...]
    output: Placement
    scale: Fraction = Fraction(1)  # the output's chunk length over the inputs'
    # False where the row holds for real numbers only: a part may overflow where the whole does not.
    exact: bool = True


def _along(node: UOp, axes: Iterable[int]) -> Iterator[Row]:
    """Rows that split all operands and the result alike. Scalars are copied."""
    for axis in axes:
        yield Row(tuple(Shard(axis) if x.shape else R for x in node.src), Shard(axis))


def _untouched(node: UOp, touched: Iterable[int]) -> Iterator[Row]:
    skipped = set(touched)
    rank = min(len(node.shape), len(node.src[0].shape))
    return _along(node, (axis for axis in range(rank) if axis not in skipped))


def _resized(node: UOp, source: UOp) -> list[int]:
    return [axis for axis, size in enumerate(source.shape) if size != node.shape[axis]]


def _linear(node: UOp, partials: Iterable[Partial] = PARTIALS.values()) -> Iterator[Row]:
    """Rows for an op that commutes with reducing the parts."""
    return (Row((partial,) * len(node.src), partial) for partial in partials)


def _scaling(node: UOp, sides: Iterable[int]) -> Iterator[Row]:
    """Rows for an op that is linear in each of `sides` while the other operand is copied."""
    for side in sides:
        factor = node.src[1 - side]
        size = abs(factor.arg) if factor.op is Ops.CONST else math.nan
        tame = 1 <= size < math.inf if node.op is Ops.DIV else 0 < size <= 1
        yield Row((R, SUM) if side else (SUM, R), SUM, exact=tame or node.dtype.kind != "float")


def _elementwise(node: UOp) -> Iterator[Row]:
    yield from _along(node, range(len(node.shape)))
    if node.op is Ops.NEG:
        yield from _linear(node, [SUM])
    elif node.op in (Ops.ADD, Ops.SUB):
        # Parts of two sums may overflow when they are added. Small ones cost nothing to finish.
        is_safe = node.dtype.kind != "float" or any(map(is_zero, node.src))
        yield Row((SUM, SUM), SUM, exact=is_safe or capacity(node.shape) > _FEW_ELEMENTS)
    elif node.op in (Ops.MAX, Ops.MIN):
        yield from _linear(node, [PARTIALS[node.op]])
    elif node.op in (Ops.MUL, Ops.DIV):
        yield from _scaling(node, (0, 1) if node.op is Ops.MUL else (0,))
    elif node.op is Ops.WHERE:
        yield Row((R, SUM, SUM), SUM)
    elif node.op is Ops.CAST:
        # Any other cast loses something, and would lose it from each part separately.
        before, after = node.src[0].dtype, node.dtype
        if before.kind == after.kind == "float" and after.itemsize > before.itemsize:
            yield from _linear(node, [SUM])


def _reshape(node: UOp) -> Iterator[Row]:
    """A split survives if it becomes the outermost part of an axis. The chunk is scaled."""
    old, new = node.src[0].shape, node.shape
    for axis, size in enumerate(old):
        outside = volume(old[:axis])
        matches = [to for to in range(len(new)) if volume(new[:to]) == outside]
        if matches and node.size != 0:
            to = matches[0] if size == 1 else matches[-1]
            inner_old, inner_new = volume(old[axis + 1 :]), volume(new[to + 1 :])
            if size == new[to]:
                yield Row((Shard(axis),), Shard(to))
            elif isinstance(inner_old, int) and isinstance(inner_new, int):
                yield Row((Shard(axis),), Shard(to), Fraction(inner_old, inner_new))
    yield from _linear(node)


def _permute(node: UOp) -> Iterator[Row]:
    yield from (Row((Shard(axis),), Shard(to)) for to, axis in enumerate(node.arg))
    yield from _linear(node)


def _moves(
    touched: Callable[[UOp], Iterable[int]], adds: bool = False
) -> Callable[[UOp], Iterable[Row]]:
    """Rules for movement along some axes. One that adds zeros or elements passes only sums."""
    return lambda node: [
        *_untouched(node, touched(node)),
        *_linear(node, [SUM] if adds else PARTIALS.values()),
    ]


def _reduce(node: UOp) -> Iterator[Row]:
    op, axes = node.arg
    yield from _untouched(node, axes)
    yield from (Row((Shard(axis),), PARTIALS[op]) for axis in axes)
    yield from _linear(node, [PARTIALS[op]])


def _dot(node: UOp) -> Iterator[Row]:
    labels = node.arg
    for label in dict.fromkeys(labels.out + labels.a):
        a, b, out = (Shard(side.index(label)) if label in side else R for side in labels)
        yield Row((a, b), out if label in labels.out else SUM)
    yield from _scaling(node, (0, 1))


def is_lookup(node: UOp) -> bool:
    """Whether it is a GATHER whose results should travel, and not a table that is split.

    That holds if they are the smaller to send, and for whole rows, as of a vocabulary. A result of
    the table's own shape is a shuffled batch, which stays split.
    """
    if node.op is not Ops.GATHER or node.shape == node.src[0].shape:
        return False
    table, index = node.src
    while index.op is Ops.RESHARD:
        index = index.src[0]
    return index.op is Ops.EXPAND or 2 * capacity(node.shape) < capacity(table.shape)


def _gather(node: UOp) -> Iterator[Row]:
    yield Row((R, Shard(node.arg)), Shard(node.arg))
    yield from _untouched(node, [node.arg])
    yield Row((SUM, R), SUM)
    if is_lookup(node):  # each device gives zeros for what it lacks
        yield Row((Shard(node.arg), R), SUM)


def _scatter(node: UOp) -> Iterator[Row]:
    axis, op, distinct = node.arg
    yield from _untouched(node, [axis])
    if distinct or op is Ops.ADD:  # each device skips what it does not hold
        yield Row((Shard(axis), R, R), Shard(axis))
    partial = PARTIALS[op or Ops.ADD]
    yield Row((partial, R, partial), partial)
    if op is not None:
        yield Row((partial, Shard(axis), Shard(axis)), partial)


def _scan(node: UOp) -> Iterator[Row]:
    op, axis = node.arg
    yield from _untouched(node, [axis])
    yield from _linear(node, [PARTIALS[op]] if op in PARTIALS else [])


def _slice(node: UOp) -> Iterator[Row]:
    yield from (Row((Shard(axis + 1), R), Shard(axis)) for axis in range(len(node.shape)))


ROWS: dict[Ops, Callable[[UOp], Iterable[Row]]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    Ops.RESHAPE: _reshape,
    Ops.PERMUTE: _permute,
    Ops.CONTIGUOUS: _moves(lambda node: ()),
    Ops.FLIP: _moves(lambda node: node.arg),
    Ops.CAT: _moves(lambda node: [node.arg]),
    Ops.EXPAND: _moves(lambda node: _resized(node, node.src[0])),
    Ops.SHRINK: _moves(lambda node: _resized(node, node.src[0])),
    Ops.UPDATE: _moves(lambda node: _resized(node, node.src[1])),
    Ops.WINDOW: _moves(lambda node: [window.axis for window in node.arg]),
    Ops.PAD: _moves(lambda node: _resized(node, node.src[0]), adds=True),
    Ops.FOLD: _moves(lambda node: [window.axis for window in node.arg.windows], adds=True),
    Ops.REDUCE: _reduce,
    Ops.DOT: _dot,
    Ops.GATHER: _gather,
    Ops.SCAN: _scan,
    Ops.SORT: lambda node: _untouched(node, [node.arg]),
    Ops.SCATTER: _scatter,
    Ops.SLICE: _slice,
}


def rows_of(node: UOp) -> list[Row]:
    """The node's rows. An axis whose size is symbolic is never split."""

    def splits_known_sizes(row: Row) -> bool:
        pairs = zip((*node.src, node), (*row.inputs, row.output), strict=True)
        return all(isinstance(x.shape[p.dim], int) for x, p in pairs if isinstance(p, Shard))

    return [row for row in ROWS[node.op](node) if splits_known_sizes(row)]
