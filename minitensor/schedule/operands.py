"""Copies a 16-bit product's operands to a layout that tensor cores can be fed from.

A GPU copies tiles to shared memory in aligned pieces of 16 bytes. So one axis of an operand must be
contiguous, and its other strides multiples of eight. A convolution needs its channels there:

    x[50, 77] @ w   becomes   CONTIGUOUS(pad(x, [50, 80]))[:, :77] @ w

The copy is made by the kernel that computes the operand, if one does.
"""

from __future__ import annotations

from minitensor.helpers import round_up
from minitensor.schedule.elements import Elements, Index
from minitensor.schedule.split import Splits
from minitensor.uop import tensors
from minitensor.uop.index import ZERO, exact_quotient, footprint, position_of, strides_in, terms_of
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_PIECE = 8  # elements
_LONG = 64  # elements along an axis, from which padding it wastes little
_LEAST_REUSE = 32  # of each element, for a copy to cost less than slow reads
_LEAST_MULTIPLIES = 1 << 20


def _origin(operand: UOp) -> UOp:
    """What gives the operand its strides. A cast is stored in the order of what it casts."""
    base = tensors.behind_strides(operand)
    return _origin(base.src[0]) if base.op is Ops.CAST and base.src[0].device else base


def _layout(operand: UOp) -> tuple[int | None, bool]:
    """The contiguous axis, if its origin is row-major, and whether the lines are aligned."""
    counters = tuple(ZERO if n == 1 else UOp.range(n, at) for at, n in enumerate(operand.shape))

    offsets: list[UOp] = []

    def read(source: UOp, index: Index, gate: UOp) -> UOp:
        offsets.append(position_of(index, source.shape))
        return UOp.const(0, source.dtype)

    Elements({_origin(operand)}, read).at(operand, counters)
    terms, constant = strides_in(offsets[0]), terms_of(offsets[0])[1]
    inner = next((term for term, stride in terms.items() if stride == 1), None)
    along = [x for x in toposort([] if inner is None else [inner]) if x.op is Ops.RANGE]
    others = [constant, *(stride for term, stride in terms.items() if term is not inner)]
    is_aligned = all(exact_quotient(n, _PIECE) is not None for n in others)
    return along[0].arg.id if along else None, is_aligned


def _packed(x: UOp, axis: int) -> UOp:
    """The same values, stored with this axis last and padded to whole pieces."""
    if tensors.behind_strides(x).op in (Ops.PARAM, Ops.CONTIGUOUS) and _layout(x) == (axis, True):
        return x
    order = [*(other for other in range(len(x.shape)) if other != axis), axis]
    turned, zeros = tensors.permute(x, order), (0,) * len(order)
    room = (*turned.shape[:-1], round_up(footprint(turned.shape[-1:]), _PIECE))
    stored = tensors.pad(turned, zeros, room).contiguous()
    return tensors.permute(tensors.shrink(stored, zeros, turned.shape), tensors.inverse(order))


def _aligned(x: UOp) -> UOp:
    axis, is_aligned = _layout(x)
    if axis is not None and is_aligned:
        return x
    sizes = [upper(size) for size in x.shape]
    if axis is None or sizes[axis] < _LONG:
        axis = max(range(len(sizes)), key=lambda at: (sizes[at] % _PIECE == 0, sizes[at]))
    return _packed(x, axis) if sizes[axis] >= _PIECE else x


def align_operands(ctx: Splits, dot: UOp) -> UOp | None:
    gpu, labels = ctx.gpu(dot), dot.arg
    a, b = map(tensors.before_cast, dot.src)
    if gpu is None or a is None or b is None or a.dtype is not b.dtype:
        return None
    if not any((x.operand, x.accumulator) == (a.dtype, dot.dtype) for x in gpu.dots):
        return None
    sizes = dict(zip(labels.a + labels.b, a.shape + b.shape, strict=True))
    reuses = (capacity([n for k, n in sizes.items() if k not in own]) for own in labels[:2])
    if capacity(list(sizes.values())) < _LEAST_MULTIPLIES or 0 in sizes.values():
        return None
    if a.op is Ops.WINDOW and any(window.span > 1 for window in a.arg):
        channel = min(window.axis for window in a.arg) - 1
        # The other operand's channels: the same, or for a weight's gradient those of the result.
        theirs = [at for at, k in enumerate(labels.b) if k == labels.a[channel]]
        theirs += (at for at, k in enumerate(labels.b) if k not in labels.a)
        if channel < 0 or not theirs:
            return None
        if upper(a.shape[channel]) % _PIECE == 0:
            a = a.with_src(_packed(a.src[0], channel))
        b = _packed(b, theirs[0]) if upper(b.shape[theirs[0]]) % _PIECE == 0 else b
    else:
        a, b = (x if n < _LEAST_REUSE else _aligned(x) for x, n in zip((a, b), reuses, strict=True))
    return dot.with_src(a.cast(dot.dtype), b.cast(dot.dtype))
