"""Constructors for tensor nodes. They trust their arguments, and skip work that does nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minitensor.base.mesh import Mesh, Sharding, to_mesh
from minitensor.dtype import DType, Scalar, dtypes
from minitensor.uop.index import is_dense
from minitensor.uop.node import Dim, Shape, UOp, as_dim, as_index, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ANNOTATIONS, VIEWS
from minitensor.uop.records import (
    Callee,
    FoldArg,
    Labels,
    ReduceArg,
    ResultArg,
    ScanArg,
    ScatterArg,
    SliceArg,
    Stored,
    UpdateArg,
    Window,
)

_identities, _CALL = itertools.count(), Ops.CALL


def buffer(shape: Shape, dtype: DType, sharding: Sharding) -> UOp:
    """A node that equals no other, to stand for a value in memory."""
    return UOp(Ops.BUFFER, dtype, (), Stored(next(_identities), shape, sharding))


def empty(shape: Shape, dtype: DType) -> UOp:
    return UOp(Ops.EMPTY, dtype, (), shape)


def full(shape: Shape, value: Scalar, dtype: DType) -> UOp:
    return UOp.const(value, dtype).expand(shape)


def zeros_like(x: UOp) -> UOp:
    return full(x.shape, 0, x.dtype)


def position_dtype(size: Dim) -> DType:
    """int32, unless positions up to `size` need more."""
    return dtypes.int32 if upper(size) < 1 << 31 else dtypes.int64


def iota(length: Dim, dtype: DType) -> UOp:
    return UOp(Ops.IOTA, dtype, (), length)


def iota_along(shape: Shape, axis: int, dtype: DType) -> UOp:
    """Each element's position along one axis."""
    line = tuple(size if other == axis else 1 for other, size in enumerate(shape))
    return iota(shape[axis], dtype).reshape(line).expand(shape)


def anywhere(x: UOp) -> UOp:
    return UOp(Ops.ANYWHERE, x.dtype, (x,))


def reshard(x: UOp, sharding: Sharding) -> UOp:
    if x.op in (Ops.UNMARKED, Ops.DETACH):
        return x.with_src(reshard(x.src[0], sharding))
    # What needs no data is made where it is wanted, not moved there.
    if x.op is Ops.ANYWHERE or (x.op is Ops.RESHARD and x.src[0].device is None):
        x = x.src[0]
    if x.op is Ops.BUFFER and x.arg.sharding == sharding:
        return x
    return UOp(Ops.RESHARD, x.dtype, (x,), sharding)


def broadcast(x: UOp, shape: Shape) -> UOp:
    if x.shape == shape or not x.shape:
        return x.expand(shape)
    return x.reshape((1,) * (len(shape) - len(x.shape)) + x.shape).expand(shape)


def permute(x: UOp, order: Iterable[int]) -> UOp:
    order = tuple(order)
    if x.op is Ops.PERMUTE:
        x, order = x.src[0], tuple(x.arg[axis] for axis in order)
    return x if order == tuple(range(len(order))) else UOp(Ops.PERMUTE, x.dtype, (x,), order)


def moved_last(x: UOp, axis: int) -> UOp:
    return permute(x, (*range(axis), *range(axis + 1, len(x.shape)), axis))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def flip(x: UOp, axes: Iterable[int]) -> UOp:
    axes = tuple(sorted(axes))
    return UOp(Ops.FLIP, x.dtype, (x,), axes) if axes else x


def _placed(op: Ops, x: UOp, starts: Sequence[Dim], shape: Sequence[Dim]) -> UOp:
    arg = SliceArg(tuple(map(as_dim, starts)), tuple(map(as_dim, shape)))
    return x if arg.shape == x.shape else UOp(op, x.dtype, (x,), arg)


def pad(x: UOp, starts: Sequence[Dim], shape: Sequence[Dim]) -> UOp:
    """Zeros of `shape`, with `x` at `starts`."""
    return _placed(Ops.PAD, x, starts, shape)


def shrink(x: UOp, starts: Sequence[Dim], shape: Sequence[Dim]) -> UOp:
    """The box of `shape` at `starts`."""
    return _placed(Ops.SHRINK, x, starts, shape)


def narrow(x: UOp, axis: int, start: Dim, size: Dim) -> UOp:
    starts = replaced((0,) * len(x.shape), axis, start)
    return shrink(x, starts, replaced(x.shape, axis, size))


def reframe(x: UOp, starts: Sequence[int], shape: Sequence[Dim]) -> UOp:
    """The box of `shape` at `starts`, which may reach outside `x` and is zero there."""
    firsts, sizes, befores = [], [], []
    for start, size, old in zip(map(as_index, starts), shape, map(as_index, x.shape), strict=True):
        first, last = (at.maximum(0).minimum(old) for at in (start, start + size))
        firsts.append(first)
        sizes.append((last - first).maximum(0))
        befores.append((-start).maximum(0).minimum(size))
    return pad(shrink(x, firsts, sizes), befores, shape)


def window(x: UOp, windows: Iterable[Window]) -> UOp:
    return UOp(Ops.WINDOW, x.dtype, (x,), tuple(windows))


def fold(x: UOp, windows: Iterable[Window], shape: Shape) -> UOp:
    return UOp(Ops.FOLD, x.dtype, (x,), FoldArg(tuple(windows), shape))


def strided(x: UOp, starts: Sequence[Dim], steps: Sequence[int], shape: Shape) -> UOp:
    """`shape` elements from `starts` on, `steps` apart."""
    spans = [(n - 1) * step + 1 if n != 0 else 0 for n, step in zip(shape, steps, strict=True)]
    box = shrink(x, starts, spans)
    windows = [Window(axis, 1, steps[axis]) for axis, n in enumerate(box.shape) if n != shape[axis]]
    return window(box, windows).reshape(shape) if windows else box


def cat(parts: Sequence[UOp], axis: int) -> UOp:
    return parts[0] if len(parts) == 1 else UOp(Ops.CAT, parts[0].dtype, tuple(parts), axis)


def update(base: UOp, value: UOp, starts: Sequence[Dim], steps: Sequence[int]) -> UOp:
    return UOp(
        Ops.UPDATE, base.dtype, (base, value), UpdateArg(tuple(map(as_dim, starts)), tuple(steps))
    )


def lerp(start: UOp, end: UOp, weight: UOp) -> UOp:
    """From the nearer end, so that both ends come out exactly."""
    half = end * 0.5 - start * 0.5  # the whole distance may overflow
    return (weight < 0.5).where(start + half * (weight * 2.0), end - half * ((1.0 - weight) * 2.0))


def reduce(x: UOp, op: Ops, axes: Iterable[int]) -> UOp:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    return UOp(Ops.REDUCE, x.dtype, (x,), ReduceArg(op, axes)) if axes else x


def greatest(x: UOp, mesh: Mesh | None) -> UOp:
    """The greatest element, on each device of the mesh or else on the default device."""
    return copied_to(reduce(x, Ops.MAX, range(len(x.shape))), mesh)


def copied_to(x: UOp, mesh: Mesh | None) -> UOp:
    return UOp(Ops.RESHARD, x.dtype, (x,), Sharding.replicated(to_mesh(mesh)))


def identity_of(op: Ops, dtype: DType) -> UOp:
    """The value that a reduction starts from."""
    return UOp.const({Ops.ADD: 0, Ops.MUL: 1, Ops.MAX: dtype.min, Ops.MIN: dtype.max}[op], dtype)


def dot(a: UOp, b: UOp, *labels: Iterable[int]) -> UOp:
    """A contraction, given the labels of `a`, of `b` and of the result."""
    return UOp(Ops.DOT, a.dtype, (a, b), Labels(*map(tuple, labels)))


def batched_dot(a: UOp, b: UOp, formula: str) -> UOp:
    """A DOT of the last two axes, which the formula names, for each index of the others."""
    batch = range(len(a.shape) - 2)
    return dot(a, b, *([*batch, *map(ord, term)] for term in formula.split()))


def gather(x: UOp, index: UOp, axis: int) -> UOp:
    return UOp(Ops.GATHER, x.dtype, (x, index), axis)


def scatter(
    base: UOp, index: UOp, value: UOp, axis: int, op: Ops | None, distinct: bool = False
) -> UOp:
    return UOp(Ops.SCATTER, base.dtype, (base, index, value), ScatterArg(axis, op, distinct))


def is_distinct(node: UOp) -> bool:
    return node.op is Ops.SCATTER and node.arg.distinct


def scan_step(op: Ops, last: UOp, x: UOp, factor: UOp | None = None) -> UOp:
    """The result of a SCAN that follows `last`."""
    if factor is None:
        return last.alu(op, x)
    return last.fma(factor, x) if op is Ops.FMA else factor.where(last.alu(op, x), x)


def scan(x: UOp, op: Ops, axis: int) -> UOp:
    return x if x.shape[axis] == 1 else UOp(Ops.SCAN, x.dtype, (x,), ScanArg(op, axis))


def recurrence(x: UOp, factor: UOp, axis: int) -> UOp:
    """`y[i] = y[i - 1] * factor[i] + x[i]`, from `y[0] = x[0]`."""
    return x if x.shape[axis] == 1 else UOp(Ops.SCAN, x.dtype, (x, factor), ScanArg(Ops.FMA, axis))


def shifted(x: UOp, axis: int, by: int) -> UOp:
    """The elements moved along an axis, with zeros moving in."""
    return reframe(x, replaced((0,) * len(x.shape), axis, -by), x.shape)


def sort(keys: UOp, axis: int) -> UOp:
    return UOp(Ops.SORT, position_dtype(keys.shape[axis]), (keys,), axis)


def result(kernel: UOp, position: int, like: UOp, mesh: Mesh | None) -> UOp:
    """One of the values that a custom kernel or an exchange leaves."""
    return UOp(Ops.RESULT, like.dtype, (kernel,), ResultArg(position, like.shape, mesh))


def call(body: UOp, operands: Sequence[UOp], callee: Callee) -> UOp:
    """`body`, marked as a function of `operands`."""
    return UOp(Ops.CALL, body.dtype, (body, *operands), callee)


def with_gradient(value: UOp, inputs: Sequence[UOp], rule: Callable[..., Any]) -> UOp:
    """`value`, whose gradient is `rule(gradient, node)`: one UOp or None per input."""
    return call(value, inputs, Callee(gradient=rule)) if value.dtype.kind == "float" else value


def stop_gradient(x: UOp) -> UOp:
    """Unlike `x.detach()`, this also stops a gradient for a leaf that has not asked for one yet."""
    is_needed = x.dtype.kind == "float" and x.op is not Ops.DETACH
    return UOp(Ops.DETACH, x.dtype, (x,)) if is_needed else x


def is_annotation(node: UOp) -> bool:
    """Whether only autodiff can tell the node from its first source."""
    op = node.op
    return op in ANNOTATIONS or (op is _CALL and node.arg.fused is None)


def is_zero(node: UOp) -> bool:
    """Whether it is known to be all zeros, without computing anything."""
    while node.op in (Ops.EXPAND, Ops.RESHARD) or is_annotation(node):
        node = node.src[0]
    return node.op is Ops.CONST and node.arg == 0


def behind_strides(x: UOp) -> UOp:
    """What is under the views that only change strides. Padding is more than that."""
    while x.op in VIEWS and x.op is not Ops.PAD:
        x = x.src[0]
    return x


def behind_reshapes(x: UOp) -> UOp:
    """Row-major memory is the same in any shape, unless it has room for a Variable's bound."""
    while x.op is Ops.RESHAPE and (isinstance(size := x.size, int) or is_dense(size)):
        x = x.src[0]
    return x


def before_cast(x: UOp) -> UOp | None:
    """If `x` is views of a cast between floats, the same views of what was cast."""
    views = []
    while x.op in VIEWS:
        views.append(x)
        x = x.src[0]
    if x.op is not Ops.CAST or not x.dtype.kind == x.src[0].dtype.kind == "float":
        return None
    x = x.src[0]
    for view in reversed(views):
        x = UOp(view.op, x.dtype, (x,), view.arg)
    return x


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    """A shape or an index with one entry changed."""
    return (*items[:position], item, *items[position + 1 :])
