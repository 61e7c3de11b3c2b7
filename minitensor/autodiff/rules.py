"""One gradient rule per primitive.

A rule gets the gradient of a node, and the node. It returns a gradient for each source, or None
where nothing flows. Rules build ordinary nodes, so their results can be differentiated again.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.errors import MinitensorError
from minitensor.uop import tensors
from minitensor.uop.composites import composite
from minitensor.uop.node import Dim, Shape, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS

Gradients = Sequence[UOp | None]


@composite
def chain(gradient: UOp, derivative: UOp) -> UOp:
    """Their product, where the derivative may be infinite or NaN.

    A branch of `where` that was not taken has a zero gradient and must add no NaN. The
    derivative is masked, not the product, or second derivatives would be wrong.
    """
    usable = gradient.ne(0.0) | (derivative.abs() < math.inf)
    return gradient * usable.where(derivative, 0.0)


def sum_to(gradient: UOp, shape: Shape) -> UOp:
    """Undoes a broadcast from `shape`."""
    if gradient.shape == shape:
        return gradient
    axes = [axis for axis in range(len(gradient.shape)) if not shape or shape[axis] == 1]
    wide = gradient.cast(accumulator_dtype(gradient.dtype))
    return tensors.reduce(wide, Ops.ADD, axes).cast(gradient.dtype).reshape(shape)


def _in_float32(rule: Callable[[UOp, UOp], Gradients]) -> Callable[[UOp, UOp], Gradients]:
    """For a derivative that may not fit 16 bits, though its product with the gradient does."""

    def widened(g: UOp, y: UOp) -> Gradients:
        if y.dtype.itemsize >= 4:
            return rule(g, y)
        wide = UOp(y.op, dtypes.float32, tuple(x.cast(dtypes.float32) for x in y.src))
        return [x if x is None else x.cast(y.dtype) for x in rule(g.cast(dtypes.float32), wide)]

    return widened


def _divide(g: UOp, y: UOp) -> Gradients:
    divisor = y.src[1]
    if divisor.op is Ops.CONST and divisor.arg != 0:
        return g / divisor, None
    return chain(g, 1.0 / divisor), chain(g, -y / divisor)


def _power(g: UOp, y: UOp) -> Gradients:
    base, exponent = y.src
    by_base = exponent.eq(0.0).where(0.0, exponent * base ** (exponent - 1.0))
    by_exponent = (base.eq(0.0) & (exponent >= 0.0)).where(0.0, y * base.log())
    return chain(g, by_base), chain(g, by_exponent)


def _extreme(g: UOp, y: UOp) -> Gradients:
    """Equal operands share the gradient."""
    a, b = y.src
    share = a.eq(b).where(g * 0.5, g)
    a_loses, b_loses = (a < b, b < a) if y.op is Ops.MAX else (b < a, a < b)
    return a_loses.where(0.0, share), b_loses.where(0.0, share)


def _remainder(g: UOp, y: UOp) -> Gradients:
    a, b = y.src
    return g, chain(g, -((a - y) / b).alu(Ops.ROUND))


def _without_zeros(x: UOp) -> UOp:
    return x.eq(0.0).where(1.0, x)


def _only_zeros(x: UOp) -> UOp:
    """Zero everywhere, but with a derivative where `x` is zero."""
    return x.eq(0.0).where(x, 0.0)


def _other_factors(x: UOp, product: UOp, zeros: UOp, sum_of_zeros: UOp) -> UOp:
    """For each factor, the product of the others, without dividing by a zero.

    `product` leaves out the factors that are zero, and `zeros` counts them. If just one of the
    others is zero, it is multiplied in, because the second derivative flows through it.
    """
    rest, others = product / _without_zeros(x), zeros - x.eq(0.0).cast(zeros.dtype)
    with_zero = chain(sum_of_zeros - _only_zeros(x), rest)
    return others.eq(0).where(rest, others.eq(1).where(with_zero, 0.0))


def _shared(g: UOp, winners: UOp) -> UOp:
    """Each tied winner's part of a gradient. A 16-bit float cannot hold their count."""
    wide = accumulator_dtype(g.dtype)
    return (g.cast(wide) / winners.cast(wide)).cast(g.dtype)


def _reduce(g: UOp, y: UOp) -> Gradients:
    (x,), (op, axes) = y.src, y.arg
    if op is Ops.ADD:
        return (g.expand(x.shape),)
    if op is Ops.MUL:
        totals = (
            g * tensors.reduce(_without_zeros(x), Ops.MUL, axes),
            tensors.reduce(x.eq(0.0).cast(dtypes.int32), Ops.ADD, axes),
            tensors.reduce(_only_zeros(x), Ops.ADD, axes),
        )
        return (_other_factors(x, *(total.expand(x.shape) for total in totals)),)
    winner = x.eq(y.expand(x.shape))
    share = _shared(g, sum_to(winner.cast(dtypes.int32), y.shape))
    return (winner.where(share.expand(x.shape), 0.0),)


def _dot(g: UOp, y: UOp) -> Gradients:
    (a, b), labels = y.src, y.arg
    return (
        tensors.dot(g, b, labels.out, labels.b, labels.a),
        tensors.dot(a, g, labels.a, labels.out, labels.b),
    )


def _cat(g: UOp, y: UOp) -> Gradients:
    parts = []
    start: Dim = 0
    for part in y.src:
        parts.append(tensors.narrow(g, y.arg, start, part.shape[y.arg]))
        start = start + part.shape[y.arg]
    return parts


def _update(g: UOp, y: UOp) -> Gradients:
    value, (starts, steps) = y.src[1], y.arg
    rest = tensors.update(g, tensors.zeros_like(value), starts, steps)
    return rest, tensors.strided(g, starts, steps, value.shape)


def _gather(g: UOp, y: UOp) -> Gradients:
    x, index = y.src
    wide = accumulator_dtype(g.dtype)
    total = tensors.scatter(tensors.full(x.shape, 0, wide), index, g.cast(wide), y.arg, Ops.ADD)
    return total.cast(g.dtype), None


def _scan(g: UOp, y: UOp) -> Gradients:
    """The same scan, backwards. Running extremes are gathered, so they never come here."""
    op, axis = y.arg
    backwards = tensors.flip(g, [axis])
    if op is Ops.ADD:
        return (tensors.flip(tensors.scan(backwards, op, axis), [axis]),)
    factors = tensors.flip(tensors.shifted(y.src[-1], axis, -1), [axis])
    total = tensors.flip(tensors.recurrence(backwards, factors, axis), [axis])
    if op is Ops.MUL:
        is_first = tensors.iota_along(y.shape, axis, dtypes.int64).eq(0)
        return (total * is_first.where(1.0, tensors.shifted(y, axis, 1)),)
    return total, total * tensors.shifted(y, axis, 1)


def _scatter(g: UOp, y: UOp) -> Gradients:
    (base, index, value), (axis, op, _) = y.src, y.arg

    def back(x: UOp) -> UOp:
        return tensors.gather(x, index, axis)

    def total(in_base: UOp, in_value: UOp) -> UOp:
        return tensors.scatter(in_base, index, in_value, axis, Ops.ADD)

    def count(in_base: UOp, in_value: UOp) -> UOp:
        return total(in_base.cast(dtypes.int32), in_value.cast(dtypes.int32))

    if op is None:
        return tensors.scatter(g, index, tensors.zeros_like(value), axis, None), None, back(g)
    if op is Ops.ADD:
        return g, None, back(g)
    if op is Ops.MUL:  # as for a product along an axis
        totals = (
            g * tensors.scatter(_without_zeros(base), index, _without_zeros(value), axis, op),
            count(base.eq(0.0), value.eq(0.0)),
            total(_only_zeros(base), _only_zeros(value)),
        )
        return _other_factors(base, *totals), None, _other_factors(value, *map(back, totals))
    base_wins, value_wins = base.eq(y), value.eq(back(y))
    share = _shared(g, count(base_wins, value_wins))
    return base_wins.where(share, 0.0), None, value_wins.where(back(share), 0.0)


def _reshard(g: UOp, y: UOp) -> Gradients:
    """A placement constrains the gradient too. The gradient then returns to the source's mesh."""
    g = tensors.reshard(g, y.arg.without_partial())
    mesh = y.src[0].device
    if mesh is None or mesh == y.device:
        return (g,)
    return (tensors.reshard(g, Sharding.replicated(mesh)),)


def _anywhere(g: UOp, y: UOp) -> Gradients:
    return (tensors.reshard(g, Sharding.replicated(to_mesh(y.src[0].device))),)


def _part(g: UOp, y: UOp) -> Gradients:
    (whole,), (box, _) = y.src, y.arg
    padded = tensors.pad(g, [start for start, _ in box], whole.shape)
    if whole.device is None:
        return (padded,)
    return (tensors.reshard(padded, Sharding.replicated(whole.device)),)


def _call(g: UOp, y: UOp) -> Gradients:
    return _to_first(g, y) if y.arg.gradient is None else (None, *y.arg.gradient(g, y))


def _same(g: UOp, y: UOp) -> Gradients:
    return (g,)


def _to_first(g: UOp, y: UOp) -> Gradients:
    return g, *[None] * (len(y.src) - 1)


def _flat(g: UOp, y: UOp) -> Gradients:
    return [tensors.zeros_like(source) for source in y.src]


def _sign(x: UOp) -> UOp:
    return (x > 0.0).cast(x.dtype) - (x < 0.0).cast(x.dtype)


def custom_kernel_gradients(kernel: UOp, by_result: dict[int, UOp]) -> Gradients:
    """Asks the user's `grad_fxn`.

    It gets a gradient per output, if it takes that many, or else per output that was used.
    """
    grad_fxn = kernel.arg.gradient
    if grad_fxn is None:
        raise MinitensorError("backward: a custom kernel on the way has no grad_fxn")
    given = [
        by_result.get(slot, tensors.zeros_like(kernel.src[slot])) for slot in kernel.arg.written
    ]
    try:
        inspect.signature(grad_fxn).bind(*given, kernel)
    except TypeError:
        given = [by_result[slot] for slot in sorted(by_result)]
    return checked_gradients(grad_fxn(*given, kernel), kernel.src)


def checked_gradients(gradients: object, arguments: Sequence[UOp]) -> Gradients:
    """What a user's `grad_fxn` returned, if that fits the arguments."""
    if not isinstance(gradients, Sequence) or len(gradients) != len(arguments):
        raise MinitensorError(
            f"grad_fxn must return a UOp or None for each of the {len(arguments)} arguments"
        )
    for gradient, argument in zip(gradients, arguments, strict=True):
        fits = isinstance(gradient, UOp) and gradient.shape == argument.shape
        if gradient is not None and not fits:
            raise MinitensorError(
                f"grad_fxn must return a UOp of shape {argument.shape} or None, got {gradient!r}"
            )
    return gradients


# These give integers or bools, or read a float's bits, so no gradient reaches them.
NOT_DIFFERENTIABLE = COMPARISONS | {Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR, Ops.THREEFRY}
NOT_DIFFERENTIABLE |= {Ops.BITCAST, Ops.CHECK, Ops.SORT}

RULES: dict[Ops, Callable[[UOp, UOp], Gradients]] = {
    Ops.NEG: lambda g, y: (-g,),
    Ops.ABS: lambda g, y: (g * _sign(y.src[0]),),
    Ops.FLOOR: _flat,
    Ops.ROUND: _flat,
    Ops.FLOORDIV: _flat,
    Ops.SQRT: lambda g, y: (chain(g, 0.5 / y),),
    Ops.EXP: lambda g, y: (chain(g, y),),
    Ops.EXP2: lambda g, y: (chain(g, y * math.log(2)),),
    Ops.LOG: _in_float32(lambda g, y: (chain(g, 1.0 / y.src[0]),)),
    Ops.LOG2: _in_float32(lambda g, y: (chain(g, math.log2(math.e) / y.src[0]),)),
    Ops.SIN: lambda g, y: (g * y.src[0].alu(Ops.COS),),
    Ops.COS: lambda g, y: (-g * y.src[0].alu(Ops.SIN),),
    Ops.TANH: lambda g, y: (g * (1.0 - y * y),),
    Ops.ATAN: _in_float32(lambda g, y: (g / (1.0 + y.src[0] * y.src[0]),)),
    Ops.ERF: lambda g, y: (g * (2 / math.sqrt(math.pi)) * (-y.src[0] * y.src[0]).exp(),),
    Ops.ADD: lambda g, y: (g, g),
    Ops.SUB: lambda g, y: (g, -g),
    Ops.MUL: lambda g, y: (g * y.src[1], g * y.src[0]),
    Ops.FMA: lambda g, y: (g * y.src[1], g * y.src[0], g),
    Ops.DIV: _in_float32(_divide),
    Ops.MOD: _remainder,
    Ops.REM: _remainder,
    Ops.POW: _in_float32(_power),
    Ops.MAX: _extreme,
    Ops.MIN: _extreme,
    Ops.WHERE: lambda g, y: (None, y.src[0].where(g, 0.0), y.src[0].where(0.0, g)),
    Ops.CAST: _same,
    Ops.RESHAPE: lambda g, y: (g.reshape(y.src[0].shape),),
    Ops.EXPAND: _same,
    Ops.PERMUTE: lambda g, y: (tensors.permute(g, tensors.inverse(y.arg)),),
    Ops.FLIP: lambda g, y: (tensors.flip(g, y.arg),),
    Ops.PAD: lambda g, y: (tensors.shrink(g, y.arg.starts, y.src[0].shape),),
    Ops.SHRINK: lambda g, y: (tensors.pad(g, y.arg.starts, y.src[0].shape),),
    Ops.WINDOW: lambda g, y: (tensors.fold(g, y.arg, y.src[0].shape),),
    Ops.FOLD: lambda g, y: (tensors.window(g, y.arg.windows),),
    Ops.CAT: _cat,
    Ops.UPDATE: _update,
    Ops.REDUCE: _reduce,
    Ops.DOT: _dot,
    Ops.GATHER: _gather,
    Ops.SCAN: _scan,
    Ops.SCATTER: _scatter,
    Ops.LEAF: _same,
    Ops.UNMARKED: _same,
    Ops.CONTIGUOUS: _same,
    Ops.CALL: _call,
    Ops.DELAY: _to_first,
    Ops.RESHARD: _reshard,
    Ops.PART: _part,
    Ops.ANYWHERE: _anywhere,
    # Within one iteration these are given. `loops.py` takes their gradients from there.
    Ops.CARRY: lambda g, y: (None, None),
    Ops.SLICE: lambda g, y: (None, None),
}
