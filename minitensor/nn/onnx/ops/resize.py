"""Resampling: `Resize`, and the operators that read an image between its pixels.

`Resize` works one axis at a time. Each result is a weighted sum of a few neighbours, its taps.
Positions and sizes are worked out in float32, so that they round as ONNX Runtime's do.
"""

from __future__ import annotations

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from minitensor.dtype import dtypes
from minitensor.nn.onnx.ops.conv import Ints, sliding
from minitensor.nn.onnx.ops.indexing import take
from minitensor.nn.onnx.registry import Read, operator
from minitensor.nn.onnx.values import Value, along, axis_of, sizes_of, widened
from minitensor.tensor import Tensor
from minitensor.tensor.ops.conv import windows_over
from minitensor.tensor.ops.reduce import wide_float

Mode = Literal["nearest", "linear", "cubic"]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_UNROLLED_TAPS = 4
_TIE = 1e-6  # a position this near to halfway is halfway but for rounding, as in ONNX Runtime


class _Axis(NamedTuple):
    number: int
    old: int
    new: int
    scale: float
    start: float = 0.0  # of the region that is resized, as fractions
    end: float = 1.0

    def sources(self, transformation: str) -> Tensor:
        """For each new position, where it lies among the old ones."""
        _, old, new, scale, start, end = self
        at = Tensor.arange(new, dtype=dtypes.float32, requires_grad=False)
        match transformation:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners":
                return at * (old - 1) / max(new - 1, 1)
            case "tf_crop_and_resize" if new > 1:
                return at * (end - start) * (old - 1) / (new - 1) + start * (old - 1)
            case "tf_crop_and_resize":
                return at + 0.5 * (start + end) * (old - 1)
            case "pytorch_half_pixel" if new == 1:
                return at
            case "half_pixel_symmetric":
                return (at + 0.5) / scale + old / 2 * (1 - new / (scale * old)) - 0.5
        return (at + 0.5) / scale - 0.5


def _nearest(x: Tensor, axis: _Axis, transformation: str, rounding: str) -> Tensor:
    is_centred = "half_pixel" in transformation and rounding.startswith("round")
    is_repeat = (transformation, rounding) == ("asymmetric", "floor") or (
        is_centred and not transformation.startswith("tf")
    )
    if is_repeat and axis.scale.is_integer() and axis.new == axis.old * axis.scale:
        return x.repeat_interleave(int(axis.scale), axis.number)
    at = axis.sources(transformation)
    below = at.floor()
    if rounding.startswith("round"):
        past_half = at - below - 0.5
        is_up = past_half >= -_TIE if rounding == "round_prefer_ceil" else past_half > _TIE
        at = is_up.where(below + 1, below)
    else:
        at = at.ceil() if rounding == "ceil" else below
    return take(x, axis.number, at.long().clamp(0, axis.old - 1))


def _filter(distance: Tensor, cubic: float | None) -> Tensor:
    """A triangle, or Keys' cubic with this coefficient."""
    if cubic is None:
        return (-distance + 1).relu()
    near = ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * cubic
    return (distance <= 1).where(near, (distance < 2).where(far, 0))


def _filtered(
    x: Tensor, axis: _Axis, at: Tensor, cubic: float | None, antialias: bool, inside_only: bool
) -> Tensor:
    narrowing = min(axis.scale, 1.0) if antialias else 1.0
    reach = math.ceil((1 if cubic is None else 2) / narrowing)
    taps = at.floor().unsqueeze(1) + Tensor.arange(1 - reach, reach + 1, dtype=dtypes.float32)
    weights = _filter((taps - at.unsqueeze(1)).abs() * narrowing, cubic)
    if inside_only:
        weights = ((taps >= 0) & (taps < axis.old)).where(weights, 0)
    if inside_only or antialias:
        weights = weights / weights.sum(1, keepdim=True)
    # Stored, so that they are not worked out again for every row of the image.
    places, weights = taps.long().clamp(0, axis.old - 1).contiguous(), weights.contiguous()
    if 2 * reach > _UNROLLED_TAPS:
        values = take(x, axis.number, places.flatten()).unflatten(axis.number, sizes_of(places))
        spread = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis.number))
        return (values * spread).sum(axis.number + 1)
    first, *rest = (
        take(x, axis.number, places[:, n]) * along(weights[:, n], axis.number, x.ndim)
        for n in range(2 * reach)
    )
    return sum(rest, first)


def _axes(
    shape: tuple[int, ...], numbers: list[int], scales: list[float], sizes: list[int], policy: str
) -> list[_Axis]:
    old = [shape[n] for n in numbers]
    if bool(scales) == bool(sizes) or min(scales or sizes) < 0:
        raise ValueError("it needs either scales or sizes, and none negative")
    if scales:
        sizes = [
            int(np.float32(scale) * np.float32(n)) for scale, n in zip(scales, old, strict=True)
        ]
    else:
        scales = [new / n if n else 1.0 for new, n in zip(sizes, old, strict=True)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(old)
            sizes = [math.floor(scales[0] * n + 0.5) for n in old]
    return list(map(_Axis, numbers, old, sizes, scales))


@operator("Resize", since=11, frozen=(1, 2))
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: Ints = None,
    *,
    antialias: bool = False,
    axes: Ints = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    numbers = [axis_of(n, x.ndim) for n in axes or range(x.ndim)]
    plan = _axes(sizes_of(x), numbers, scales or [], sizes or [], keep_aspect_ratio_policy)
    if crops := transformation == "tf_crop_and_resize" and roi:
        bounds = zip(plan, crops[: len(plan)], crops[len(plan) :], strict=True)
        plan = [axis._replace(start=start, end=end) for axis, start, end in bounds]
    plan = [axis for axis in plan if axis[2:] != (axis.old, 1, 0, 1)]
    if any(axis.new and not axis.old for axis in plan):
        raise ValueError("an empty axis cannot grow")
    y = x if mode == "nearest" else widened(x)
    for axis in plan:
        if not axis.new:
            y = y.narrow(axis.number, 0, 0)
        elif mode == "nearest":
            y = _nearest(y, axis, transformation, nearest_mode)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = _filtered(y, axis, axis.sources(transformation), cubic, antialias, exclude_outside)
    for axis in plan if crops else ():
        at = along(axis.sources(transformation), axis.number, x.ndim)
        y = ((at < 0) | (at > axis.old - 1)).where(extrapolation_value, y)
    if y.is_floating_point() and not x.is_floating_point():
        y = y.round().clamp(x.dtype.min, x.dtype.max)
    return y.cast(x.dtype)


@operator("Upsample", frozen=(1,))
@operator("Resize", since=10, frozen=(1,))
def upsample(
    x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    for axis in _axes(sizes_of(x), list(range(x.ndim)), scales, [], "stretch"):
        x = resize(
            x,
            scales=[axis.scale],
            axes=[axis.number],
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode="floor" if axis.scale >= 1 else "ceil",
        )
    return x


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return x.grid_sample(grid, name, padding_mode, align_corners).cast(x.dtype)


def _between_pixels(x: Tensor, points: list[Tensor]) -> Tensor:
    """Linear samples, with zeros outside. Unlike `grid_sample`, it hits whole pixels exactly."""
    images = along(Tensor.arange(x.shape[0]), 0, points[0].ndim)
    terms = []
    for corner in itertools.product((0, 1), repeat=len(points)):
        weight, places = Tensor.ones((), dtype=points[0].dtype), []
        for at, step, size in zip(points, corner, sizes_of(x)[2:], strict=True):
            tap = at.floor() + step
            weight = weight * ((tap >= 0) & (tap < size)).where(
                at - tap + 1 if step else 1 - at + tap, 0
            )
            places.append(tap.long().clamp(0, size - 1))
        terms.append(x.transpose()[(slice(None), images, *places)] * weight)
    return sum(terms[1:], terms[0]).transpose()


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Samples every tap of every window, and then convolves those with a kernel of size 1."""
    (batch, channels, *space), kernel, places = sizes_of(x), sizes_of(w)[2:], sizes_of(offset)[2:]
    if len(space) > 3:
        raise ValueError("it takes up to three spatial axes")
    rank, images, taps = len(space), batch * offset_group, math.prod(kernel)
    slid = windows_over(
        "DeformConv", rank, kernel, *sliding(space, kernel, strides, dilations, pads)
    )
    offsets, points = offset.reshape(images, *kernel, rank, math.prod(places)), []
    for axis, window in enumerate(slid):
        tap = along(Tensor.arange(window.size) * window.dilation, axis, 2 * rank)
        first = along(Tensor.arange(places[axis]) * window.stride - window.before, axis, rank)
        at = offsets[..., axis, :].unflatten(-1, places).cast(wide_float(x.dtype)) + (tap + first)
        points.append(at.reshape(images, taps, *places))
    sampled = _between_pixels(x.reshape(images, -1, *space), points).cast(x.dtype)
    sampled = sampled if mask is None else sampled * mask.reshape(images, 1, taps, *places)
    columns = sampled.reshape(batch, channels * taps, *places)
    return columns.conv2d(w.reshape(w.shape[0], -1, *[1] * rank), bias, group)


class _Samples(NamedTuple):
    """Along one axis of each region. They have the shape (regions, bins, samples, 2 taps)."""

    places: Tensor
    weights: Tensor
    is_used: Tensor  # a small region has fewer samples than the largest
    used: Tensor  # how many, in each bin of a region


def _samples(
    start: Tensor, length: Tensor, bins: int, size: int, ratio: int, read: Read
) -> _Samples:
    start, step = (v.reshape(v.shape[0], 1, 1, 1) for v in (start, length / bins))
    count = step.full_like(ratio) if ratio > 0 else step.detach().ceil()
    most: Value = count.flatten().pad((0, 1), value=1).max()
    number = Tensor.arange(ratio if ratio > 0 else int(read(most))).reshape(-1, 1)
    at = (
        start
        + Tensor.arange(bins).reshape(-1, 1, 1) * step
        + (number + 0.5) * step / count.maximum(1)
    )
    is_inside, at = (at >= -1) & (at <= size), at.clamp(0, size - 1)
    taps = at.floor() + Tensor.arange(2)
    weights = (is_inside & (number < count)).where(1 - (taps - at).abs(), 0)
    return _Samples(taps.long().clamp(0, size - 1), weights, number < count, count.maximum(1))


def _roi_align(since: int, default: Literal["half_pixel", "output_half_pixel"]) -> None:
    @operator("RoiAlign", since)
    def roi_align(
        x: Tensor,
        rois: Tensor,
        batch_indices: Tensor,
        *,
        coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = default,
        mode: Literal["avg", "max"] = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
        read: Read,
    ) -> Tensor:
        is_centred = coordinate_transformation_mode == "half_pixel"
        corners = widened(rois) * spatial_scale - 0.5 * is_centred
        lengths = corners[:, 2:] - corners[:, :2]
        lengths = lengths if is_centred else lengths.maximum(1)
        rows, columns = (
            _samples(corners[:, n], lengths[:, n], bins, sizes_of(x)[3 - n], sampling_ratio, read)
            for n, bins in ((1, output_height), (0, output_width))
        )
        down = _Samples(*(v[..., None, None, None] for v in rows))
        across = _Samples(*(v[:, None, None, None] for v in columns))
        images = batch_indices.reshape(batch_indices.shape[0], *[1] * 6)
        values = x.permute(1, 0, 2, 3)[:, images, down.places, across.places]
        terms, inside = values * (down.weights * across.weights), (3, 4, 6, 7)
        if mode == "avg":
            y = (terms / (down.used * across.used)).sum(inside)
        else:  # of the weighted taps, not of the samples: so the standard has it
            y = (down.is_used & across.is_used).where(terms, -math.inf).max(inside)
            y = y.eq(-math.inf).where(0, y)
        return y.transpose(0, 1).cast(x.dtype)


_roi_align(10, "output_half_pixel")
_roi_align(16, "half_pixel")
