"""Gathers and scatters. A negative index counts from the end, and one out of range raises."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from minitensor.dtype import dtypes
from minitensor.nn.onnx.registry import Read, operator
from minitensor.nn.onnx.values import Array, Host, Value, as_tensor, axis_of, number, sizes_of
from minitensor.tensor import Tensor
from minitensor.tensor.subscripts import bounds_checked
from minitensor.uop import tensors

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def take(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """The slices at a vector of positions that are known to be in range, so none is tested."""
    shape = tensors.replaced(x.shape, axis, places.shape[0])
    spread = places.reshape(places.shape[0], *[1] * (x.ndim - 1 - axis)).expand(shape)
    return x._result(tensors.gather(x.uop, spread.uop, axis))


def _from_front(indices: Tensor, size: int) -> Tensor:
    return (indices < 0).where(indices + size, indices)


def _host_gather(x: Array, indices: Value, *, axis: int = 0) -> Array | None:
    if isinstance(indices, Host) and indices.tensor is None:
        return np.take(x, indices.array, axis)
    return None


@operator("Gather", host=_host_gather)
def gather(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    before, picks = (slice(None),) * axis_of(axis, x.ndim), as_tensor(indices)
    if isinstance(position := number(indices), int):  # a slice, which needs no kernel
        return x[(*before, *[None] * picks.ndim, position)]
    return x[(*before, picks)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_front(indices, sizes_of(x)[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        Tensor.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (indices.ndim - 2 - axis))
        for axis in range(min(batch_dims, x.ndim))
    ]
    return x[(*batches, *_columns(indices, 1, x.ndim - batch_dims))]


def _columns(indices: Tensor, least: int, most: int) -> list[Tensor]:
    if not least <= (count := sizes_of(indices)[-1]) <= most:
        raise ValueError(f"an index has {count} positions, for {most} axes")
    return [indices[..., n] for n in range(count)]


def _scattered(x: Tensor, axis: int, index: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, _REDUCTIONS[reduction])


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scattered(x, axis, _from_front(indices, sizes_of(x)[axis]), updates, reduction)


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    """The indexed axes are merged into one, whose rows are written."""
    shape, columns = sizes_of(x), _columns(indices, 0, x.ndim)
    rows = Tensor.zeros(indices.shape[:-1], dtype=dtypes.int64)
    for size, column in zip(shape, columns, strict=False):
        rows = rows * size + column._result(bounds_checked("ScatterND", column.uop, size, True))
    count, width = rows.numel(), math.prod(shape[len(columns) :])
    table, index = x.reshape(math.prod(shape[: len(columns)]), width), rows.reshape(count, 1)
    written = _scattered(
        table, 0, index.expand(-1, width), updates.reshape(count, width), reduction
    )
    return written.reshape(shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    places = Tensor.arange(update.shape[axis]).reshape(-1, *[1] * (cache.ndim - 1 - axis))
    if starts is not None:
        places = places + starts.reshape(-1, *[1] * (cache.ndim - 1))
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, places.expand(update.shape), update)


@operator("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = axis_of(axis, indices.ndim + 1)
    classes = Tensor.arange(depth, dtype=dtypes.int64).reshape(depth, *[1] * (indices.ndim - axis))
    hot = _from_front(indices.long(), depth).unsqueeze(axis).eq(classes)
    return hot.where(values[1], values[0])


@operator("NonZero")
def non_zero(x: Tensor, *, read: Read) -> Tensor:
    count = read(x.bool().sum(dtype=dtypes.int64)).item()
    return x.nonzero(count).long().T


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None, read: Read) -> Tensor:
    (places,) = non_zero(condition, read=read)
    return gather(x.flatten() if axis is None else x, places, axis=axis or 0)
