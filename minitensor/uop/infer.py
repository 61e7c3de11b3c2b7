"""What a node knows from the moment that it is made: its shape, devices and bounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minitensor.dtype import dtypes
from minitensor.mesh import Mesh
from minitensor.uop.opcodes import EFFECTS, ELEMENTWISE, Ops

if TYPE_CHECKING:
    from minitensor.uop.node import Dim, Shape, UOp

    Sources = tuple[UOp, ...]


def as_dim(size: Dim) -> Dim:
    """A plain int where the size is known, so that equal shapes compare equal."""
    return size if isinstance(size, int) or size.op is not Ops.CONST else int(size.arg)


def _widest(src: Sources, arg: Any) -> Shape:
    for node in src:
        if node.shape:
            return node.shape
    return ()


def _windowed(src: Sources, windows: Any) -> Shape:
    shape = list(src[0].shape)
    for window in windows:
        padded = window.before + shape[window.axis] + window.after
        shape[window.axis] = as_dim((padded - window.span) // window.stride + 1)
    return (*shape, *(window.size for window in windows))


def _joined(src: Sources, axis: int) -> Shape:
    total = as_dim(sum(part.shape[axis] for part in src))
    return (*src[0].shape[:axis], total, *src[0].shape[axis + 1 :])


def _reduced(src: Sources, arg: Any) -> Shape:
    return tuple(1 if axis in arg[1] else size for axis, size in enumerate(src[0].shape))


def _contracted(src: Sources, labels: Any) -> Shape:
    sizes = dict(zip(labels.a + labels.b, src[0].shape + src[1].shape, strict=True))
    return tuple(sizes[label] for label in labels.out)


_SCALARS = (Ops.CONST, Ops.VAR, Ops.BIND, Ops.AFFINE, Ops.RANGE, Ops.LANE, Ops.ACCUMULATE)
_CALLS = (Ops.CUSTOM_KERNEL, Ops.EXCHANGE, Ops.ATTENTION)
_SECOND = (Ops.PAD, Ops.SHRINK, Ops.FOLD, Ops.BUFFER, Ops.RESULT, Ops.PARAM, Ops.POINTER)

# Any other op has the shape of its first source.
_SHAPES: dict[Ops, Callable[[Sources, Any], Shape]] = {
    **dict.fromkeys(ELEMENTWISE, _widest),
    **dict.fromkeys((*_SCALARS, *_CALLS, *EFFECTS), lambda src, arg: ()),
    **dict.fromkeys((Ops.RESHAPE, Ops.EXPAND, Ops.EMPTY, Ops.LOAD), lambda src, shape: shape),
    **dict.fromkeys((Ops.MULTI, Ops.VIEW), lambda src, arg: arg[0]),
    **dict.fromkeys(_SECOND, lambda src, arg: arg[1]),
    Ops.IOTA: lambda src, length: (length,),
    Ops.PERMUTE: lambda src, order: tuple(src[0].shape[axis] for axis in order),
    Ops.PART: lambda src, arg: tuple(size for _, size in arg[0]),
    Ops.WINDOW: _windowed,
    Ops.CAT: _joined,
    Ops.REDUCE: _reduced,
    Ops.DOT: _contracted,
    Ops.GATHER: lambda src, axis: src[1].shape,
    Ops.SHUFFLE: lambda src, lanes: (len(lanes),),
    Ops.STACK: lambda src, arg: (len(src),),
}

# Any other op is where its sources are.
_DEVICES: dict[Ops, Callable[[Any], Mesh | None]] = {
    Ops.BUFFER: lambda stored: stored.sharding.mesh,
    Ops.RESHARD: lambda sharding: sharding.mesh,
    Ops.MULTI: lambda arg: arg[1].mesh,
    Ops.PART: lambda arg: arg[1],
    Ops.ON: lambda mesh: mesh,
    **dict.fromkeys((Ops.PARAM, Ops.RESULT), lambda arg: arg[2]),
    **dict.fromkeys((Ops.ANYWHERE, Ops.EXCHANGE, Ops.SINK), lambda arg: None),
}


def shape_of(op: Ops, src: Sources, arg: Any) -> Shape:
    rule = _SHAPES.get(op)
    return src[0].shape if rule is None else rule(src, arg)


def device_of(op: Ops, src: Sources, arg: Any) -> Mesh | None:
    """The node's mesh. Where sources arrange the same devices differently, the most axes win."""
    if (rule := _DEVICES.get(op)) is not None:
        return rule(arg)
    mesh = None
    for node in src:
        if node.device is not None and (mesh is None or len(node.device.shape) > len(mesh.shape)):
            mesh = node.device
    return mesh


def needs_grad(op: Ops, src: Sources) -> bool:
    """Whether a gradient could flow from a floating-point node to a LEAF."""
    if op is Ops.LEAF:
        return True
    if op in (Ops.DETACH, Ops.BITCAST):
        return False
    if op is Ops.COMPOSITE:
        return src[0].needs_grad
    return any(node.needs_grad for node in (src[1:] if op is Ops.CUSTOM_GRADIENT else src))


def bounds_of(op: Ops, src: Sources, arg: Any) -> tuple[int, int]:
    """The least and greatest value of an index node. They may be wider than the truth."""
    if op is Ops.AFFINE:
        low = high = arg[1]
        for term, factor in zip(src, arg[0], strict=True):
            low += factor * (term.vmin if factor > 0 else term.vmax)
            high += factor * (term.vmax if factor > 0 else term.vmin)
        return low, high
    if op is Ops.CONST:
        return arg, arg
    if op is Ops.VAR:
        return arg.low, arg.high
    if op is Ops.RANGE:
        return 0, src[0].vmax - 1
    if op is Ops.CHECK:
        return 0, src[1].vmax - 1
    if op is Ops.BIND:
        return src[0].vmin, src[0].vmax
    if op is Ops.WHERE:
        return min(src[1].vmin, src[2].vmin), max(src[1].vmax, src[2].vmax)
    if len(src) == 2 and src[0].dtype is src[1].dtype is dtypes.index:
        a, b = src
        if op is Ops.ADD:
            return a.vmin + b.vmin, a.vmax + b.vmax
        if op in (Ops.MAX, Ops.MIN):
            pick = max if op is Ops.MAX else min
            return pick(a.vmin, b.vmin), pick(a.vmax, b.vmax)
        if op in (Ops.MOD, Ops.REM) and b.vmin > 0 and (op is Ops.MOD or a.vmin >= 0):
            return 0, b.vmax - 1
        divides = b.vmin > 0 and (op is Ops.FLOORDIV or (op is Ops.TRUNCDIV and a.vmin >= 0))
        if op is Ops.MUL or divides:
            pairs = [(x, y) for x in (a.vmin, a.vmax) for y in (b.vmin, b.vmax)]
            corners = [x // y if divides else x * y for x, y in pairs]
            return min(corners), max(corners)
    return -(1 << 63), (1 << 63) - 1
