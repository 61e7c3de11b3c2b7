"""What `autocast(dtypes.int8)` does: rounds the other operand of a product with a quantized weight.

    before:  DOT(x, w), with w packed
    after:   DOT(float(q) * s, w), where each group of x is 8-bit integers q times a scale s

The scheduler stores only `q` and `s`, and a kernel with integer dot instructions multiplies `q` by
the weight's codes. The gradient passes through the rounding unchanged.
"""

from __future__ import annotations

from minitensor.base.settings import this_thread
from minitensor.dtype import dtypes
from minitensor.engine.values import packing_of
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS

_GROUP = 32
_LEVELS = 127.0


def with_rounded_operand(dot: UOp) -> UOp:
    """Outside that block, and with no quantized weight or with two, a DOT stays as it is."""
    if not this_thread.int8_products or sum(packed := list(map(_is_quantized, dot.src))) != 1:
        return dot
    side = packed.index(False)
    summed = [axis for axis, label in enumerate(dot.arg[side]) if label not in dot.arg.out]
    if not summed or not isinstance(dot.src[side].shape[summed[-1]], int):
        return dot
    x = dot.src[side]
    rounded = tensors.with_gradient(_rounded(x, summed[-1]), [x], _straight_through)
    return dot.with_src(*tensors.replaced(dot.src, side, rounded))


def _is_quantized(node: UOp) -> bool:
    passes = (Ops.CAST, Ops.RESHARD, Ops.CALL, *VIEWS)
    while node.memory is None and (node.op in passes or tensors.is_annotation(node)):
        node = node.src[0]
    return packing_of(node) is not None


def _straight_through(gradient: UOp, node: UOp) -> tuple[UOp]:
    return (gradient,)


def _rounded(x: UOp, axis: int) -> UOp:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    groups, origin = (length + _GROUP - 1) // _GROUP, (0,) * len(x.shape)
    padded = tensors.pad(tensors.stop_gradient(x), origin, (*before, groups * _GROUP, *after))
    grouped = padded.reshape((*before, groups, _GROUP, *after))
    scale = tensors.reduce(grouped.abs(), Ops.MAX, [axis + 1]) / _LEVELS
    scales = scale.contiguous().expand(grouped.shape)
    # A group that is not finite has such a scale, which spoils the result as it should.
    levels = (grouped / scales).alu(Ops.ROUND).maximum(-_LEVELS).minimum(_LEVELS)
    integers = levels.eq(levels).where(levels, 0.0).cast(dtypes.int8).contiguous()
    return tensors.shrink((integers.cast(x.dtype) * scales).reshape(padded.shape), origin, x.shape)
