"""`TopK` and `Unique`."""

from __future__ import annotations

import math

from minitensor.dtype import dtypes
from minitensor.nn.onnx.ops.indexing import take
from minitensor.nn.onnx.registry import Read, operator
from minitensor.nn.onnx.values import axis_of, sizes_of
from minitensor.tensor import Tensor

_MOST_COLUMNS = 4096  # `Unique` along an axis sorts once for each element of a slice


@operator("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    values, places = x.topk(k, axis, largest)
    return values, places.long()


@operator("Unique")
def unique(
    x: Tensor, *, axis: int | None = None, sorted: bool = True, read: Read
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices, where each first stands, each slice's number among them, and counts."""
    x, axis = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    total, *others = sizes_of(x.transpose(0, axis))
    if (width := math.prod(others)) > _MOST_COLUMNS:
        raise ValueError(f"slices of more than {_MOST_COLUMNS} elements are not supported")
    rows = x.permute(axis, *(n for n in range(x.ndim) if n != axis)).reshape(total, width)
    order = places = Tensor.arange(total, dtype=dtypes.int64)
    for column in reversed(range(width)):  # each sort keeps the order of equal keys
        order = take(order, 0, take(rows[:, column], 0, order).argsort())
    ranked = take(rows, 0, order)
    before = ranked.roll(1, 0)
    is_first = (ranked.ne(before) & ~(ranked.isnan() & before.isnan())).any(1) | places.eq(0)
    count = read(is_first.sum()).item()
    firsts = order.masked_select(is_first, count)
    groups = is_first.cumsum().long() - 1
    if not sorted:
        firsts, by_appearance = firsts.sort()
        groups = take(by_appearance.argsort().long(), 0, groups)
    counts = Tensor.zeros(count, dtype=dtypes.int64).scatter(0, groups, 1, reduce="add")
    return take(x, axis, firsts), firsts, places.scatter(0, order, groups), counts
