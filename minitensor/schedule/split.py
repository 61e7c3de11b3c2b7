"""Splits a long reduction or product with few outputs in two, so that threads can share it.

    before:  x[65536].sum()
    after:   x.reshape(32, 2048).sum(1).sum(0)

The number of pieces depends on the shapes and on whether the device is a GPU, which needs many.
Results are the same for any thread count.
"""

from __future__ import annotations

from minitensor.base.settings import NOOPT
from minitensor.base.target import Target, TargetOf
from minitensor.helpers import ceildiv
from minitensor.schedule.prepacking import reads_packed
from minitensor.schedule.steps import devices_of
from minitensor.uop import tensors
from minitensor.uop.index import exact_quotient, is_dense
from minitensor.uop.node import Dim, UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import is_unpacked

_WORTH_THREADS = 1 << 15  # elements
_MOST_PIECES = 32
_LONG_ROW = 1 << 18  # it gets four times the pieces, since a thread reads four at once
_GPU_ITEMS = 1 << 17  # that keep a large GPU busy
_GPU_TILE = 128 * 128  # results of a product, for each work-group


class Splits:
    def __init__(self, target_of: TargetOf, has_convolutions: bool) -> None:
        self._target_of, self.has_convolutions = target_of, has_convolutions
        self.first_halves: set[UOp] = set()  # which must not be split again

    def target(self, node: UOp) -> Target:
        return self._target_of(devices_of(node)[0])

    def group_size(self, node: UOp) -> int:
        return self.target(node).group_size

    def reads_blocks(self, dot: UOp) -> bool:
        """Whether a product is left whole, for a processor's kernels on quantized weights."""
        depth = (
            n for n, k in zip(dot.src[0].shape, dot.arg.a, strict=True) if k not in dot.arg.out
        )
        is_product = capacity(list(depth)) > 1 and capacity(dot.shape) > 1
        return any(map(is_unpacked, dot.src)) and is_product and not self.group_size(dot)

    def gpu(self, node: UOp) -> Target | None:
        """The node's target, if its kernels will run in work-groups."""
        target = self.target(node)
        return target if target.group_size and not NOOPT else None


def positions_along(x: UOp, axis: int) -> UOp:
    """Each element's position along an axis, computed on the devices of `x`."""
    positions = tensors.iota(x.shape[axis], tensors.position_dtype(x.shape[axis]))
    line = tensors.replaced((1,) * len(x.shape), axis, x.shape[axis])
    return UOp(Ops.ON, positions.dtype, (positions,), x.device).reshape(line).expand(x.shape)


def unexpanded(x: UOp, axis: int) -> UOp:
    """`x` with size 1 on the axes along which it only repeats, except for `axis`."""
    if x.op is not Ops.EXPAND:
        return x
    source = x.src[0].reshape(x.src[0].shape or (1,) * len(x.shape))
    return source.expand(tensors.replaced(source.shape, axis, x.shape[axis]))


def _pieces(size: Dim, most: int) -> int:
    """The largest number up to `most` that is known to divide a size; 1 for a Variable."""
    if not isinstance(size, int) and not is_dense(size):
        return 1
    return max(n for n in range(1, most + 1) if exact_quotient(size, n) is not None)


def _cut(x: UOp, axis: int, pieces: int) -> UOp:
    return x.reshape((*x.shape[:axis], pieces, x.shape[axis] // pieces, *x.shape[axis + 1 :]))


def _reduce_pieces(node: UOp, group_size: int) -> int:
    """The most that are worth having."""
    axes, outputs, inputs = node.arg.axes, capacity(node.shape), capacity(node.src[0].shape)
    across, terms = capacity(node.shape[axes[0] :]) > 1, inputs // outputs
    if group_size:  # a group's items share a row, or a wave of rows that lie side by side
        sharing = max(1, group_size // 32) if across else group_size
        return min(
            512, terms // sharing // 16, _GPU_ITEMS * (4 if across else 1) // sharing // outputs
        )
    # Where kept axes lie inside reduced ones, vectors run across outputs and use them up.
    # Pieces then also give each thread one stretch of memory, which it reads fastest.
    wide = across and capacity(node.shape[: axes[0]]) < 8
    few = outputs <= (1 << 14 if wide else 1024 if across else 8) and terms >= 256
    most = _MOST_PIECES * (4 if terms >= _LONG_ROW and not across else 1)
    return min(most, terms // (32 if outputs <= 1024 else 96)) if few else 1


def split_reduce(ctx: Splits, node: UOp) -> UOp | None:
    (source,), (op, axes) = node.src, node.arg
    if node in ctx.first_halves or capacity(source.shape) < _WORTH_THREADS:
        return None
    if (most := _reduce_pieces(node, ctx.group_size(node))) < 2:
        return None
    enough = max(min(4, most), most // 8)
    axis = next((axis for axis in axes if _pieces(source.shape[axis], most) >= enough), None)
    if axis is None:
        axis = max(axes, key=lambda axis: capacity([source.shape[axis]]))
        size = source.shape[axis]
        if not (isinstance(size, int) or is_dense(size)) or upper(size) < 8 * most:
            return None
        shape = tensors.replaced(source.shape, axis, ceildiv(size, most) * most)
        source = tensors.pad(source, (0,) * len(shape), shape)
        if op is not Ops.ADD:
            at = positions_along(source, axis)
            is_real = at < (size if isinstance(size, int) else size.cast(at.dtype))
            source = is_real.where(source, tensors.identity_of(op, node.dtype))
    pieces = _cut(source, axis, _pieces(source.shape[axis], most))
    first = tensors.reduce(pieces, op, (other + (other >= axis) for other in axes))
    ctx.first_halves.add(first)
    return tensors.reduce(first, op, [axis]).reshape(node.shape)


def split_dot(ctx: Splits, dot: UOp) -> UOp | None:
    """For weight gradients: otherwise every thread would read and pack all of one operand."""
    (a, b), labels = dot.src, dot.arg
    summed = [axis for axis, label in enumerate(labels.a) if label not in labels.out]
    depth, outputs = capacity([a.shape[axis] for axis in summed]), capacity(dot.shape)
    most = min(_MOST_PIECES // 2, depth // 1024) if depth >= 4096 else 1
    most, unit = (most if outputs <= 1 << 16 else 1), 1
    if gpu := ctx.gpu(dot):
        most = min(256, depth // 512, 2 * gpu.units * _GPU_TILE // outputs)
        unit = 8
    if dot in ctx.first_halves or most < 2 or ctx.reads_blocks(dot):
        return None
    if not gpu and reads_packed(dot, ctx.target(dot)) and outputs >= 1 << 12:
        return None

    def count(axis: int) -> int:
        """Pieces of an axis that may be contiguous keep their alignment."""
        size = a.shape[axis]
        is_aligned = axis == summed[-1] and isinstance(size, int) and size % unit == 0
        return _pieces(size // unit if is_aligned else size, most)

    if (axis := next((axis for axis in summed if count(axis) >= 2), None)) is None:
        return None
    pieces, new = count(axis), max(labels.a + labels.b) + 1
    b_axis = labels.b.index(labels.a[axis])
    first = tensors.dot(
        _cut(a, axis, pieces),
        _cut(b, b_axis, pieces),
        (*labels.a[:axis], new, *labels.a[axis:]),
        (*labels.b[:b_axis], new, *labels.b[b_axis:]),
        (new, *labels.out),
    )
    ctx.first_halves.add(first)
    return tensors.reduce(first, Ops.ADD, [0]).reshape(dot.shape)
