"""Builds COPY nodes, which move any number of strided boxes in one step and compile nothing.

A part that is a view of a stored value is read where it lies. Any other is stored first:

    before:  CAT(x[:, 2:5], y.T, exp(z))
    after:   RESULT(COPY(x, y, exp(z))), with a box in the source and one in the target for each
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.uop.index import footprint, is_dense, strides_of
from minitensor.uop.node import Dim, Shape, UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import INFO
from minitensor.uop.records import Copies, Move, ResultArg

MANY = 16  # parts. Up to so many, a kernel for each is quick to compile and spares a copy

_MOST_PLANES = 16  # of a box. Each is a copy of its own, which has rows but no third axis
_MOST_UNUSED = 4  # a lazy value is stored for its slices if it is at most so many times their size


def is_known(size: Dim) -> bool:
    """Whether a size has its value when a schedule is linked. A user's Variable has not."""
    return isinstance(size, int) or is_dense(size)


def _room(shape: Shape) -> Shape:
    return tuple(size if is_known(size) else upper(size) for size in shape)


class View(NamedTuple):
    """Where the elements of a value lie in the row-major memory of `base`."""

    base: UOp
    offset: Dim
    strides: Shape

    @staticmethod
    def whole(node: UOp) -> View:
        return View(node, 0, strides_of(node.shape))


def view_of(node: UOp) -> View:
    """Through as many slices, reshapes and transposes as keep the elements strided."""
    chain = [node]
    while chain[-1].op in (Ops.SHRINK, Ops.RESHAPE, Ops.PERMUTE, Ops.WINDOW):
        chain.append(chain[-1].src[0])
    view = View.whole(chain.pop())
    for outer in reversed(chain):
        view = _through(outer, view) or View.whole(outer)
    return view


def _through(node: UOp, view: View) -> View | None:
    (base, offset, strides), before = view, node.src[0].shape
    if node.op is Ops.PERMUTE:
        return View(base, offset, tuple(strides[axis] for axis in node.arg))
    if node.op is Ops.SHRINK:
        for start, size, room, stride in zip(*node.arg, before, strides, strict=True):
            if not is_known(start) or not (is_known(size) or size is room):
                return None
            offset = offset + start * stride
        return View(base, offset, strides)
    if node.op is Ops.WINDOW:  # a slice with a step
        if any(x.size != 1 or not is_known(before[x.axis]) for x in node.arg):
            return None
        steps = {window.axis: window.stride for window in node.arg}
        spread = (stride * steps.get(axis, 1) for axis, stride in enumerate(strides))
        return View(base, offset, (*spread, *[1] * len(node.arg)))
    long = [axis for axis, size in enumerate(before) if size != 1]
    if [before[axis] for axis in long] == [size for size in node.shape if size != 1]:
        kept = (strides[axis] for axis in long)
        return View(base, offset, tuple(1 if size == 1 else next(kept) for size in node.shape))
    if is_in_one_piece(before, strides) and all(map(is_known, before + node.shape)):
        return View(base, offset, strides_of(node.shape))
    return None


def is_in_one_piece(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, strides_of(shape), strict=True))


def axes_of(shape: Shape, *strides: Shape) -> list[tuple[Dim, ...]]:
    """From the inside out, as a count and each side's step. Axes merge where both sides allow.

    The first is the run of elements that lie side by side, which may be just one.
    """
    axes: list[tuple[Dim, ...]] = [(1, 1, 1)]
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        count, *inner = axes[-1]
        if steps == [count * step for step in inner]:
            axes[-1] = (count * size, *inner)
        elif size != 1:
            axes.append((size, *steps))
    return axes


class Destination(NamedTuple):
    target: int
    offset: Dim
    strides: Shape


def copied(
    name: str, parts: Sequence[UOp], destinations: Sequence[Destination], shapes: Sequence[Shape]
) -> list[UOp]:
    """Values of these shapes, which the parts fill."""
    views = [view_of(part) for part in parts]
    used: Counter[UOp] = Counter()
    for part, view in zip(parts, views, strict=True):
        used[view.base] += capacity(part.shape)
    sources: dict[UOp, int] = {}
    moves = []
    for part, view, to in zip(parts, views, destinations, strict=True):
        shape, base = _room(part.shape), view.base
        is_worth_it = INFO[base.op].is_stored or capacity(base.shape) <= _MOST_UNUSED * used[base]
        outer = sorted(upper(count) for count, *_ in axes_of(shape, view.strides, to.strides)[1:])
        if not is_worth_it or math.prod(outer[:-1]) > _MOST_PLANES:
            view = View.whole(part)
        source = sources.setdefault(view.base, len(sources))
        moves.append(Move(shape, source, view.offset, view.strides, *to))
    dtype, mesh = parts[0].dtype, parts[0].device
    call = UOp(Ops.COPY, dtype, tuple(sources), Copies(name, tuple(moves), tuple(shapes)))
    return [UOp(Ops.RESULT, dtype, (call,), ResultArg(*x, mesh)) for x in enumerate(shapes)]


def side_by_side(parts: Sequence[UOp], shape: Shape, starts: Shape, flat: bool = False) -> UOp:
    """One value with each part at an offset: as a box of it or, if `flat`, in one piece."""
    strides = [strides_of(part.shape if flat else shape) for part in parts]
    base = view_of(parts[0]).base
    if footprint(base.shape) == footprint(shape) and all(map(is_known, base.shape + shape)):
        places = zip(parts, map(view_of, parts), starts, strides, strict=True)
        if all(_lies_at(x.shape, view, View(base, at, to)) for x, view, at, to in places):
            return base.reshape(shape)
    return copied(
        "cat", parts, [Destination(0, *x) for x in zip(starts, strides, strict=True)], [shape]
    )[0]


def _lies_at(shape: Shape, a: View, b: View) -> bool:
    steps = zip(shape, a.strides, b.strides, strict=True)
    return a.base is b.base and a.offset == b.offset and all(n == 1 or x == y for n, x, y in steps)
