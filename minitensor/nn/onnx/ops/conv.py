"""Convolutions and pooling: the operators that slide a window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv
from minitensor.nn.onnx.registry import operator
from minitensor.nn.onnx.values import sizes_of
from minitensor.tensor import Tensor
from minitensor.tensor.ops.conv import windows_over
from minitensor.uop import tensors

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int] | None


class Sliding(NamedTuple):
    """In the order and the form in which Tensor's convolutions and pools take them."""

    stride: list[int]
    dilation: list[int]
    padding: list[int]


def _flat(pairs: Sequence[tuple[int, int]]) -> list[int]:
    return [amount for pair in reversed(pairs) for amount in pair]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]


def sliding(
    space: Sequence[int],
    kernel: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str = "NOTSET",
) -> Sliding:
    rank = len(space)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    pairs = list(zip(pads[:rank], pads[rank:], strict=True))
    sizes = list(zip(space, _spans(kernel, dilations), strides, strict=True))
    if auto_pad.startswith("SAME"):
        totals = ((ceildiv(n, step) - 1) * step + span - n for n, span, step in sizes)
        pairs = [_halves(max(total, 0), auto_pad) for total in totals]
    return Sliding(strides, dilations, _flat(pairs))


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = sliding(sizes_of(x)[2:], sizes_of(w)[2:], strides, dilations, pads, auto_pad)
    return x.conv2d(w, bias, group, *window)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    space, kernel = sizes_of(x)[2:], sizes_of(w)[2:]
    window = sliding(space, kernel, strides, dilations, pads if auto_pad == "NOTSET" else None)
    extras = output_padding or [0] * len(space)
    if output_shape or auto_pad.startswith("SAME"):
        steps, spans = window.stride, _spans(kernel, window.dilation)
        wanted = output_shape or [n * step for n, step in zip(space, steps, strict=True)]
        sizes = zip(space, steps, spans, extras, wanted[-len(space) :], strict=True)
        totals = [(n - 1) * step + span + extra - size for n, step, span, extra, size in sizes]
        pairs = [_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
        window = window._replace(padding=_flat(pairs))
    return x.conv_transpose2d(w, bias, group, *window, extras)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    rank, window = len(image_shape), sliding(image_shape, block_shape, strides, dilations, pads)
    slid = windows_over("Col2Im", 2 + rank, block_shape, *window)
    shape = (x.shape[0], sizes_of(x)[1] // math.prod(block_shape), *image_shape)
    places = tensors.window(tensors.full(shape, 0, x.dtype), slid).shape[2 : 2 + rank]
    blocks = x.reshape(*shape[:2], *block_shape, *places)
    blocks = blocks.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    return x._result(tensors.fold(blocks.uop, slid, shape))


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints = None,
    outputs: list[bool],
) -> Any:
    batch, channels, *space = sizes_of(x)
    window = sliding(space, kernel_shape, strides, dilations, pads, auto_pad)
    if not any(outputs[1:]):
        return x.max_pool2d(kernel_shape, *window, ceil_mode)
    y, places = x.max_pool2d(kernel_shape, *window, ceil_mode, return_indices=True)
    if storage_order:  # the first axis varies fastest
        places = sum(
            places // math.prod(space[axis + 1 :]) % size * math.prod(space[:axis])
            for axis, size in enumerate(space)
        )
    planes = Tensor.arange(batch * channels, dtype=dtypes.int64) * math.prod(space)
    return y, places + planes.reshape(batch, channels, *[1] * len(space))


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = sliding(sizes_of(x)[2:], kernel_shape, strides, None, pads)
    slid = windows_over("MaxUnpool", x.ndim, kernel_shape, *window)
    space = [(sizes_of(x)[w.axis] - 1) * w.stride + w.span - w.before - w.after for w in slid]
    shape = output_shape or [*sizes_of(x)[:2], *space]
    flat = Tensor.zeros(math.prod(shape), dtype=x.dtype)
    return flat.scatter(0, indices.flatten(), x.flatten()).reshape(shape)


def _check_divisor(
    ceil_mode: bool = False, count_include_pad: bool = False, dilations: Ints = None, **others: Any
) -> None:
    """Of a window past the end, ONNX Runtime counts a part, and the standard's test counts all."""
    if ceil_mode and count_include_pad and max(dilations or [1]) > 1:
        raise ValueError("dilations with both ceil_mode and count_include_pad are not supported")


@operator("AveragePool", check=_check_divisor)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = sliding(sizes_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return x.avg_pool2d(kernel_shape, *window, ceil_mode, count_include_pad)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = sliding(sizes_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    _, slid = x._pool_windows("LpPool", kernel_shape, *window, ceil_mode)
    windows = x._result(tensors.window(x.uop, slid))
    return windows.norm(p, list(range(x.ndim, windows.ndim)))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return x.norm(p, list(range(2, x.ndim)), keepdim=True)
