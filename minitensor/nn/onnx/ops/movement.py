"""Operators that rearrange elements. Those that shape arithmetic uses work on arrays too."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

import numpy as np

from minitensor.helpers import ceildiv
from minitensor.nn.onnx.registry import operator
from minitensor.nn.onnx.values import Value, as_tensor, axis_of, number, sizes_of
from minitensor.tensor import Tensor


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Reshape", host=True)
def reshape(x: Tensor, shape: list[int], *, allowzero: bool = False) -> Tensor:
    sizes = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)]
    if min(shape, default=0) < -1:
        raise ValueError("a size is negative")
    return x.reshape(sizes)


@operator("Flatten", host=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis, shape = axis if axis == x.ndim else axis_of(axis, x.ndim), sizes_of(x)
    return x.reshape([math.prod(shape[:axis]), math.prod(shape[axis:])])


@operator("Squeeze", host=True)
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    ones = {axis for axis, n in enumerate(x.shape) if n == 1}
    dropped = {axis_of(axis, x.ndim) for axis in axes} if axes else ones
    if not dropped <= ones:
        raise ValueError(f"axis {min(dropped - ones)} does not have size 1")
    return x.reshape([n for axis, n in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", host=True)
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose", host=lambda x, perm=None: x.transpose(perm))
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(list(range(x.ndim))[::-1] if perm is None else perm)


@operator("Expand", host=lambda x, shape: x * np.ones(shape, x.dtype), grows=True)
def expand(x: Tensor, shape: list[int]) -> Tensor:
    """Unlike `Tensor.expand`, it broadcasts both ways."""
    pairs = itertools.zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
    return x.expand([own if wanted == 1 else wanted for own, wanted in pairs][::-1])


@operator("Tile", host=np.tile, grows=True)
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Concat", host=lambda *parts, axis: np.concatenate(parts, axis))
def concat(first: Tensor, *rest: Tensor, axis: int) -> Tensor:
    """As in ONNX Runtime, the other sizes of an empty part need not fit."""
    full = [x for x in (first, *rest) if 0 not in x.shape] or [first, *rest]
    return full[0].cat(*full[1:], dim=axis)


@operator("Split", host=True)
def split(
    x: Tensor,
    split: list[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: list[bool],
) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    total, count = sizes_of(x)[axis], len(outputs)
    if not split:
        each = ceildiv(total, count)
        split = [max(min(each, total - each * n), 0) for n in range(count)]
    if sum(split) != total or min(split) < 0 or len(split) != count:
        raise ValueError(f"{total} cannot be cut into {count} parts of the sizes {split}")
    ends = itertools.pairwise(itertools.accumulate(split, initial=0))
    return tuple(x[(slice(None),) * axis + (slice(*pair),)] for pair in ends)


def _python_slice(start: int, end: int, step: int, size: int) -> slice:
    """Going backwards, ONNX clamps a start below the axis to 0, where Python gives nothing."""
    if step > 0:
        return slice(start, end, step)
    # ONNX Runtime reads the largest integers as "to the end" in this direction too.
    return slice(max(start, -size), None if end in (2**31 - 1, 2**63 - 1) else end, step)


@operator("Slice", host=True)
def take_slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    index, shape = [slice(None)] * x.ndim, sizes_of(x)
    given = (axes or range(len(starts)), starts, ends, steps or [1] * len(starts))
    for axis, start, end, step in zip(*given, strict=True):
        longest = max(shape[axis], 1)
        index[axis] = _python_slice(start, end, max(min(step, longest), -longest), shape[axis])
    return x[tuple(index)]


@operator("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Value = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    pairs, chosen = [(0, 0)] * x.ndim, range(x.ndim) if axes is None else axes
    for axis, before, after in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        pairs[axis] = before, after
    if mode != "constant":
        x = x.pad([(min(before, 0), min(after, 0)) for before, after in pairs])
        for axis, (before, after) in enumerate(pairs):
            x = _pad_from_itself(x, axis, max(before, 0), max(after, 0), mode)
        return x
    if value is None or number(value) is not None or 0 in as_tensor(value).shape:
        return x.pad(pairs, value=number(value) or 0).cast(x.dtype)
    return Tensor.full(x.shape, True).pad(pairs).where(x.pad(pairs), as_tensor(value).reshape(()))


def _pad_from_itself(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = sizes_of(x)[axis]
    if mode == "edge" or max(before, after) < max(size, 1):
        pairs = [(before, after) if n == axis else None for n in range(x.ndim)]
        return x.pad(pairs, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))
    # The padding is longer than the axis, so it goes round more than once.
    period = size if mode == "wrap" else max(2 * size - 2, 1)
    places = Tensor.arange(-before, size + after, dtype="int64") % period
    return x.index_select(axis, places if mode == "wrap" else places.minimum(period - places))


@operator("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: bool = True) -> Tensor:
    k = max(min(k, sizes_of(x)[-1]), -sizes_of(x)[-2])
    return x.triu(k) if upper else x.tril(k)


Order = Literal["DCR", "CRD"]
_CHANNELS = {"DCR": "(i j c)", "CRD": "(c i j)"}


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Order = "DCR") -> Any:
    return x.rearrange(f"n {_CHANNELS[mode]} h w -> n c (h i) (w j)", i=blocksize, j=blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Order = "DCR") -> Any:
    return x.rearrange(f"n c (h i) (w j) -> n {_CHANNELS[mode]} h w", i=blocksize, j=blocksize)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    steps = Tensor.arange(x.shape[time_axis], dtype=lengths.dtype).unsqueeze(batch_axis)
    ends = lengths.unsqueeze(time_axis)
    places = (steps < ends).where(ends - 1 - steps, steps)
    return x.gather(time_axis, places.reshape(*places.shape, *[1] * (x.ndim - 2)).expand(x.shape))
