"""What a node knows from the moment that it is made: its shape, devices and bounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minitensor.base.mesh import Mesh
from minitensor.dtype import DType, dtypes
from minitensor.uop.opcodes import EFFECTS, ELEMENTWISE, Ops

if TYPE_CHECKING:
    from minitensor.uop.node import Dim, Shape, UOp

    Sources = tuple[UOp, ...]


def as_dim(size: Dim) -> Dim:
    """A plain int where the size is known, so that equal shapes compare equal."""
    return size if isinstance(size, int) or size.op is not Ops.CONST else int(size.arg)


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


_SCALARS: tuple[Ops, ...] = (
    Ops.CONST,
    Ops.VAR,
    Ops.BIND,
    Ops.AFFINE,
    Ops.RANGE,
    Ops.LANE,
    Ops.ACCUMULATE,
)
_SCALARS += (Ops.MATRIX,)
_CALLS = (Ops.CUSTOM_KERNEL, Ops.EXCHANGE, Ops.ATTENTION)
_SECOND = (Ops.PAD, Ops.SHRINK, Ops.FOLD, Ops.BUFFER, Ops.RESULT, Ops.PARAM, Ops.POINTER)

# An elementwise op has the shape of its tensors, and any other that of its first source.
_SHAPES: dict[Ops, Callable[[Sources, Any], Shape]] = {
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
    Ops.LOAD_MATRICES: lambda src, arg: (8,),
    Ops.MMA: lambda src, arg: src[2].shape,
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


# Which sources a gradient can flow to, where that is not all of them.
_FLOWS = {
    **dict.fromkeys((Ops.DETACH, Ops.BITCAST), slice(0)),
    **dict.fromkeys((Ops.COMPOSITE, Ops.RECOMPUTE, Ops.DELAY), slice(1)),
    Ops.CUSTOM_GRADIENT: slice(1, None),
}
_RULES = {op: (op in ELEMENTWISE, _SHAPES.get(op), _DEVICES.get(op), _FLOWS.get(op)) for op in Ops}
_LEAF, _CUSTOM_KERNEL = Ops.LEAF, Ops.CUSTOM_KERNEL


def facts_of(op: Ops, dtype: DType, src: Sources, arg: Any) -> tuple[Shape, Mesh | None, bool]:
    """A node's shape and mesh, and whether a gradient could flow from it to a LEAF.

    Where sources arrange the same devices differently, the mesh with the most axes wins.
    """
    elementwise, shape_rule, device_rule, flows = _RULES[op]
    shape: Shape = ()
    mesh, needs_grad = None, op is _LEAF
    for node in src:
        shape, needs_grad, other = shape or node.shape, needs_grad or node.needs_grad, node.device
        if other is None or other is mesh:
            continue
        if mesh is None or len(other.shape) > len(mesh.shape):
            mesh = other
    if not elementwise:
        shape = src[0].shape if shape_rule is None else shape_rule(src, arg)
        mesh = mesh if device_rule is None else device_rule(arg)
        if flows is not None and op is not Ops.COMPOSITE:  # it is where its value is
            mesh = src[0].device or mesh
    if needs_grad and flows is not None:
        needs_grad = any(node.needs_grad for node in src[flows])
    return shape, mesh, needs_grad and (dtype.kind == "float" or op is _CUSTOM_KERNEL)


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
        if op is Ops.XOR and a.vmin >= 0 and b.vmin >= 0:
            return 0, (1 << max(a.vmax, b.vmax).bit_length()) - 1
        if op in (Ops.MOD, Ops.REM) and b.vmin > 0 and (op is Ops.MOD or a.vmin >= 0):
            return 0, b.vmax - 1
        divides = b.vmin > 0 and (op is Ops.FLOORDIV or (op is Ops.TRUNCDIV and a.vmin >= 0))
        if op is Ops.MUL or divides:
            pairs = [(x, y) for x in (a.vmin, a.vmax) for y in (b.vmin, b.vmax)]
            corners = [x // y if divides else x * y for x, y in pairs]
            return min(corners), max(corners)
    return -(1 << 63), (1 << 63) - 1
