"""Joins and splits of many tensors, in a few steps whatever their number and sizes.

The parts are moved by one COPY (`copies.py`). Those that are the same elementwise expression of
different operands are first computed by one kernel, on the operands laid end to end:

    before:  CAT(exp(a) * s, exp(b) * s, ...)
    after:   exp(COPY(a, b, ...)) * s

The gradient of a join is many slices of one tensor, which are copied out in the same way.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.base.settings import NOOPT
from minitensor.dtype import DType, dtypes
from minitensor.helpers import power_of_two
from minitensor.schedule.copies import MANY, Destination, copied, is_known, side_by_side, view_of
from minitensor.uop import tensors
from minitensor.uop.index import strides_of
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE

T = TypeVar("T")

_FEWEST_ALIKE = 4
_SMALLEST_EXTENDED, _LARGEST_EXTENDED = 1 << 10, 1 << 16  # elements
_MOST_NODES = 128  # of an expression that is compared with others


def cat_as_copies(cat: UOp) -> UOp | None:
    axis = cat.arg
    sizes = [part.shape[axis] for part in cat.src]
    if NOOPT or len(sizes) <= MANY or not all(map(is_known, sizes)):
        return None
    stride = strides_of(cat.shape)[axis]
    starts = tuple(start * stride for start in itertools.accumulate(sizes[:-1], initial=0))
    parts = _computed_together(cat.src, lambda alike: len(alike) >= _FEWEST_ALIKE)
    return side_by_side(_in_few_sizes(parts), cat.shape, starts)


def slices_as_copies(roots: Sequence[UOp]) -> dict[UOp, UOp]:
    """What takes the place of the results that are, or are made from, one of many slices."""
    roots = [x for x in dict.fromkeys(roots) if 0 not in x.shape and all(map(is_known, x.shape))]
    if NOOPT or len(roots) <= MANY:
        return {}
    with origin_scope(roots[0].origin or NOWHERE):
        views = _in_few_sizes(_computed_together(roots, _are_slices_of_many_shapes))
    slices = [(root, x) for root, x in zip(roots, views, strict=True) if _is_slice(x)]
    replaced = {root: view for root, view in zip(roots, views, strict=True) if view is not root}
    for group in _grouped(slices, lambda pair: (pair[1].dtype, pair[1].device)):
        if len(group) > MANY:
            originals, parts = zip(*group, strict=True)
            places = [Destination(at, 0, strides_of(x.shape)) for at, x in enumerate(parts)]
            with origin_scope(originals[0].origin or NOWHERE):
                results = copied("split", parts, places, [part.shape for part in parts])
            replaced.update(zip(originals, results, strict=True))
    return replaced


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _is_slice(node: UOp) -> bool:
    return capacity(view_of(node).base.shape) > capacity(node.shape)


class _Expression(NamedTuple):
    """The elementwise work at the top of a part's graph. Reshapes make no difference to that."""

    part: UOp
    # A node is its op, its dtype and its sources' positions. An operand has None for its op.
    nodes: tuple[tuple[Ops | None, DType, tuple[int, ...]], ...]
    operands: list[UOp]


def _expression_of(part: UOp) -> _Expression | None:
    """None if there is no such work, or if it had better join the kernels that it reads from."""
    nodes: list[tuple[Ops | None, DType, tuple[int, ...]]] = []
    operands: list[UOp] = []
    positions: dict[UOp, int] = {}
    budget = iter(range(_MOST_NODES))

    def operand(node: UOp) -> int:
        operands.append(node)
        nodes.append((None, node.dtype, ()))
        return len(nodes) - 1

    def visit(node: UOp) -> int | None:
        if node in positions:
            return positions[node]
        if next(budget, None) is None or not all(map(is_known, node.shape)):
            return None
        inner = node.src[0] if node.op is Ops.RESHAPE else node
        if inner.op not in ELEMENTWISE or inner.op is Ops.CHECK:
            is_given = view_of(node).base.op in (Ops.PARAM, Ops.EXPAND, Ops.ON) or _is_slice(node)
            return positions.setdefault(node, operand(node)) if is_given else None
        sources = []
        for x in inner.src:
            is_scalar = x.device is None or x.shape != inner.shape
            if x.dtype is dtypes.index or (at := operand(x) if is_scalar else visit(x)) is None:
                return None
            sources.append(at)
        nodes.append((inner.op, inner.dtype, tuple(sources)))
        return positions.setdefault(node, len(nodes) - 1)

    is_work = visit(part) is not None and len(nodes) > 1
    return _Expression(part, tuple(nodes), operands) if is_work else None


def _are_slices_of_many_shapes(alike: list[_Expression]) -> bool:
    if len({x.part.shape for x in alike}) <= MANY:
        return False
    columns = zip(*(x.operands for x in alike), strict=True)
    bases = (
        {view_of(x).base if x.shape else x for x in column} for column in columns if column[0].shape
    )
    return any(len(found) == 1 for found in bases)


def _computed_together(
    parts: Sequence[UOp], is_worth_it: Callable[[list[_Expression]], bool]
) -> list[UOp]:
    """The parts, of which those with equal expressions have become slices of one value."""
    slices: dict[UOp, UOp] = {}
    expressions = filter(None, map(_expression_of, dict.fromkeys(parts)))
    for alike in filter(is_worth_it, _grouped(expressions, lambda x: (x.nodes, x.part.device))):
        sizes = [x.part.size for x in alike]
        *starts, total = itertools.accumulate(sizes, initial=0)
        columns = zip(*(x.operands for x in alike), strict=True)
        values: list[UOp] = []
        for op, dtype, sources in alike[0].nodes:
            if op is not None:
                values.append(UOp(op, dtype, tuple(values[at] for at in sources)))
                values[-1].origin = tensors.behind_reshapes(alike[0].part).origin
            elif len(set(column := next(columns))) == 1 and not column[0].shape:
                values.append(column[0])
            else:
                spread = [_filled(x, like.part) for x, like in zip(column, alike, strict=True)]
                values.append(side_by_side(_in_few_sizes(spread), (total,), tuple(starts), True))
        whole = values[-1].expand((total,))
        for x, start, size in zip(alike, starts, sizes, strict=True):
            slices[x.part] = tensors.narrow(whole, 0, start, size).reshape(x.part.shape)
    return [slices.get(part, part) for part in parts]


def _filled(operand: UOp, like: UOp) -> UOp:
    if operand.device is None:
        operand = UOp(Ops.ON, operand.dtype, (operand,), like.device)
    return operand if operand.shape else operand.expand((like.size,))


def _in_few_sizes(parts: Sequence[UOp]) -> list[UOp]:
    """Small parts that each need a kernel of their size are cut from larger ones, where they can.

    Those are broadcasts, ranges, and slices that start where a variable says.
    """
    inner = [part.src[0] if part.op is Ops.RESHAPE else part for part in parts]
    axes = [_extensible_axes(x) if capacity(x.shape) <= _LARGEST_EXTENDED else [] for x in inner]
    if len({x.shape for x, own in zip(inner, axes, strict=True) if own}) <= MANY:
        return list(parts)
    return [
        _cut_from_larger(x, own).reshape(part.shape) if own else part
        for part, x, own in zip(parts, inner, axes, strict=True)
    ]


def _extensible_axes(node: UOp) -> list[int]:
    if node.op is Ops.SHRINK:
        can_grow = [not is_known(start) for start in node.arg.starts]
    elif node.op is Ops.EXPAND:
        can_grow = [size == 1 for size in node.src[0].shape or (1,) * len(node.shape)]
    else:
        can_grow = [node.op is Ops.ON and node.src[0].op is Ops.IOTA] * len(node.shape)
    return [axis for axis, size in enumerate(node.shape) if can_grow[axis] and is_known(size)]


def _cut_from_larger(node: UOp, axes: Sequence[int]) -> UOp:
    source, shape, corner = node.src[0], list(node.shape), (0,) * len(node.shape)
    for axis in axes:
        shape[axis] = power_of_two(upper(shape[axis]))
    shape[axes[0]] *= power_of_two(_SMALLEST_EXTENDED // power_of_two(capacity(shape)))
    if node.op is Ops.SHRINK:
        room = [n + shape[axis] if axis in axes else n for axis, n in enumerate(source.shape)]
        larger = tensors.shrink(tensors.pad(source, corner, room), node.arg.starts, shape)
    elif node.op is Ops.EXPAND:
        larger = source.expand(tuple(shape))
    else:
        larger = node.with_src(tensors.iota(shape[0], source.dtype))
    return tensors.shrink(larger.contiguous(), corner, node.shape)
