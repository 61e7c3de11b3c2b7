"""Turns a tensor node into the expression for one of its elements.

Movement ops vanish here: they only change the index at which their source is read.

    before:  (a.T + 1)[2:], at (i, j)
    after:   a[j, i + 2] + 1
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container

from minitensor.dtype import dtypes
from minitensor.uop import tensors
from minitensor.uop.index import FALSE, TRUE, ZERO, both, flatten, unflatten
from minitensor.uop.node import Shape, UOp, as_index, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE

Index = tuple[UOp, ...]
# Gives the element of a stored value at an index. Where the gate is false, the index may be out
# of range and the result is not used.
Reader = Callable[[UOp, Index, UOp], UOp]


class Elements:
    """Builds expressions that reach down to stored values, and no further."""

    def __init__(self, stored: Container[UOp], read: Reader) -> None:
        self._stored, self._read = stored, read
        self._known: dict[tuple[UOp, Index, UOp], UOp] = {}
        self.numbers: set[UOp] = set()  # the operands that are known only at run time

    def __len__(self) -> int:
        return len(self._known)

    def inlined(self) -> list[UOp]:
        return [node for node, _, _ in self._known if node not in self._stored]

    def at(self, node: UOp, index: Index, gate: UOp = TRUE) -> UOp:
        if node.device is None:
            if node.op is not Ops.CONST:
                self.numbers.add(node)
            return node
        key = (node, index, gate) if node.shape else (node, (), TRUE)
        if key not in self._known:
            self._known[key] = (self._read if node in self._stored else self.compute)(*key)
        return self._known[key]

    def compute(self, node: UOp, index: Index, gate: UOp = TRUE) -> UOp:
        """Like `at`, but looks inside `node` even if it is stored."""
        return LOWERINGS[node.op](self, node, index, gate)

    def or_zero(self, node: UOp, index: Index, valid: UOp, gate: UOp) -> UOp:
        """Like `at` where the index is `valid`, and zero elsewhere."""
        if valid is FALSE:
            return UOp.const(0, node.dtype)
        value = self.at(node, index, both(gate, valid))
        return value if valid is TRUE else valid.where(value, UOp.const(0, node.dtype))


def _inside(index: Index, shape: Shape, valid: UOp = TRUE) -> UOp:
    for at, size in zip(index, shape, strict=True):
        if not (at.op is Ops.RANGE and at.src[0] is as_index(size)):
            valid = both(both(valid, at >= 0), at < size)
    return valid


Lowering = Callable[[Elements, UOp, Index, UOp], UOp]  # the last two are the index and the gate


def _elementwise(elements: Elements, node: UOp, index: Index, gate: UOp) -> UOp:
    return node.with_src(*[elements.at(operand, index, gate) for operand in node.src])


def _from_nothing(elements: Elements, node: UOp, index: Index, gate: UOp) -> UOp:
    source = node.src[0]
    if source.op is Ops.IOTA:
        return index[0].cast(node.dtype)
    return UOp.const(0, node.dtype) if source.op is Ops.EMPTY else source


def _gather(elements: Elements, node: UOp, index: Index, gate: UOp) -> UOp:
    found = elements.at(node.src[1], index, gate).cast(dtypes.index)
    return elements.at(node.src[0], tensors.replaced(index, node.arg, found), gate)


def _unpack(elements: Elements, node: UOp, index: Index, gate: UOp) -> UOp:
    """It stays one node, so that a kernel family can see the blocks. Others expand it."""
    tiles = node.arg.tiles
    tile = (at // unit for at, unit in zip(index, tiles.units(len(index)), strict=True))
    first = elements.at(node.src[0], (*tile, ZERO), gate)
    return node.rebuilt((first, *(ZERO, *index)[-2:]), node.arg._replace(shape=()))


def _pad(elements: Elements, node: UOp, index: Index, gate: UOp) -> UOp:
    moved = tuple(at - start for at, start in zip(index, node.arg.starts, strict=True))
    return elements.or_zero(node.src[0], moved, _inside(moved, node.src[0].shape), gate)


def _fold(elements: Elements, node: UOp, index: Index, gate: UOp) -> UOp:
    choices = itertools.product(*(map(as_index, range(x.overlaps)) for x in node.arg.windows))
    terms = (fold_term(elements, node, index, choice, gate) for choice in choices)
    return functools.reduce(UOp.__add__, terms)


def fold_term(elements: Elements, fold: UOp, index: Index, choice: Index, gate: UOp = TRUE) -> UOp:
    """One of the terms that add into a FOLD at `index`: `choice` picks one along each axis."""
    source, at, valid = fold.src[0], list(index), TRUE
    for window, nth in zip(fold.arg.windows, choice, strict=True):
        padded, stride = index[window.axis] + window.before, window.stride
        if window.dilation == 1:
            at[window.axis], tap = padded // stride - nth, padded % stride + nth * stride
        else:
            start, tap = padded - nth * window.dilation, nth
            at[window.axis], valid = start // stride, both(valid, (start % stride).eq(0))
        at.append(tap)
    return elements.or_zero(source, tuple(at), _inside(tuple(at), source.shape, valid), gate)


def _view(moved: Callable[[UOp, Index], Index]) -> Lowering:
    """For an op of which `moved` says where in the source each element lies."""
    return lambda elements, node, index, gate: elements.at(node.src[0], moved(node, index), gate)


def _expanded(node: UOp, index: Index) -> Index:
    pairs = zip(index, node.src[0].shape, strict=False)
    return tuple(ZERO if size == 1 else at for at, size in pairs)


def _flipped(node: UOp, index: Index) -> Index:
    return tuple(node.shape[a] - 1 - at if a in node.arg else at for a, at in enumerate(index))


def _shrunk(node: UOp, index: Index) -> Index:
    return tuple(at + start for at, start in zip(index, node.arg.starts, strict=True))


def _windowed(node: UOp, index: Index) -> Index:
    rank = len(node.src[0].shape)
    moved = list(index[:rank])
    for window, tap in zip(node.arg, index[rank:], strict=True):
        moved[window.axis] = moved[window.axis] * window.stride + tap * window.dilation
    return tuple(moved)


@functools.lru_cache(maxsize=4096)
def _reshaped(index: Index, shape: Shape, old: Shape) -> Index:
    """Converts each run of axes that merges or splits on its own, which keeps indices simple."""
    ours = [axis for axis, size in enumerate(shape) if size != 1]
    theirs = [axis for axis, size in enumerate(old) if size != 1]
    moved = [ZERO] * len(old)
    while ours and theirs:
        # The shortest runs of equal size. Failing that, all that is left.
        lengths = itertools.product(range(1, len(ours) + 1), range(1, len(theirs) + 1))
        ours_taken, theirs_taken = next(
            (i, j)
            for i, j in lengths
            if (i, j) == (len(ours), len(theirs))
            or volume(shape[a] for a in ours[:i]) == volume(old[a] for a in theirs[:j])
        )
        run, ours = ours[:ours_taken], ours[ours_taken:]
        targets, theirs = theirs[:theirs_taken], theirs[theirs_taken:]
        flat = flatten([index[axis] for axis in run], [shape[axis] for axis in run])
        for axis, at in zip(targets, unflatten(flat, [old[axis] for axis in targets]), strict=True):
            moved[axis] = at
    return tuple(moved)


# The ops that need loops of their own are in `stages.py`.
LOWERINGS: dict[Ops, Lowering] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((Ops.CONTIGUOUS, Ops.DELAY), _view(lambda node, index: index)),
    Ops.ON: _from_nothing,
    Ops.RESHAPE: _view(lambda node, index: _reshaped(index, node.shape, node.src[0].shape)),
    Ops.EXPAND: _view(_expanded),
    Ops.PERMUTE: _view(lambda node, index: tuple(index[a] for a in tensors.inverse(node.arg))),
    Ops.FLIP: _view(_flipped),
    Ops.SHRINK: _view(_shrunk),
    Ops.WINDOW: _view(_windowed),
    Ops.PAD: _pad,
    Ops.FOLD: _fold,
    Ops.GATHER: _gather,
    Ops.UNPACK: _unpack,
}
