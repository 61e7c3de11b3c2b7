"""Quantization, and the operators on 8-bit and 4-bit integers.

A quantized weight stays as the file has it. Its floats are only an expression, which the kernel
that reads them computes. Products of integers are summed in int32, so none saturates.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from minitensor.dtype import DType, dtypes
from minitensor.helpers import ceildiv
from minitensor.nn.onnx.ops.conv import AutoPad, Ints, conv
from minitensor.nn.onnx.ops.elementwise import converted
from minitensor.nn.onnx.ops.reduce import extreme
from minitensor.nn.onnx.registry import MICROSOFT, OURS, operator
from minitensor.nn.onnx.values import along, axis_of
from minitensor.tensor import Tensor


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte along the last axis, the lowest first."""
    if bits == 8:
        return packed
    shifts = Tensor.arange(0, 8, bits, dtype=dtypes.uint8)
    return (packed.unsqueeze(-1) >> shifts & (1 << bits) - 1).flatten(-2)


@operator("Unpack", domain=OURS)
def unpack_nibbles(packed: Tensor, *, shape: list[int], signed: bool) -> Tensor:
    """Unsigned ones become int8 too, so that a uint8 is always a byte as the file has it."""
    fields = _unpacked(packed, 4)
    fields = fields if list(fields.shape) == shape else fields[: math.prod(shape)].reshape(shape)
    return (fields ^ 8).cast(dtypes.int8) - 8 if signed else fields.cast(dtypes.int8)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point of the tensor, of each slice, or of each block, shaped to fit `x`."""
    if not block_size or parameter.numel() == 1:
        return along(parameter, axis, x.ndim)
    return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])


@operator("DequantizeLinear", frozen=(0, 1, 2))
@operator("DequantizeLinear", domain=MICROSOFT, frozen=(0, 1, 2))
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    y = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size).float()
    return (y * _spread(scale, x, axis, block_size)).cast(output_dtype or scale.dtype)


def _rounded(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    y = x.float().round() if zero is None else x.float().round() + zero.float()
    return y.clamp(dtype.min, dtype.max).cast(dtype)


@operator("QuantizeLinear", frozen=(1, 2))
@operator("QuantizeLinear", domain=MICROSOFT, frozen=(1, 2))
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: bool = True,
) -> Tensor:
    dtype = output_dtype or (dtypes.uint8 if zero is None else zero.dtype)
    precision = precision or (scale.dtype if scale.is_floating_point() else dtypes.float32)
    y = x.cast(precision) / _spread(scale, x, axis, block_size).cast(precision)
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    if dtype.kind == "float":
        return converted(y if zero is None else y + zero.cast(precision), dtype, saturate)
    return _rounded(y, zero, dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    axes = list(range(x.ndim))
    low = extreme(x, axes, keep=False, largest=False).minimum(0)
    high = extreme(x, axes, keep=False, largest=True).maximum(0)
    scale = high.eq(low).where(1, (high - low) / 255)
    zero = _rounded(-low / scale, None, dtypes.uint8)
    return _rounded(x / scale, zero, dtypes.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if zero is None:
        return x.int()
    return x.int() - (along(zero, axis, x.ndim) if zero.ndim <= 1 else zero).int()


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The zero point of `b` is taken off the product, so that a weight is read as it is stored."""
    a = _centred(a, a_zero, -2)
    if b_zero is None:
        return a @ b.int()
    return a @ b.int() - a.sum(-1, keepdim=b.ndim > 1) * b_zero.int()


@operator("MatMulIntegerToFloat", domain=MICROSOFT, frozen=(2, 3))
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = matmul_integer(a, b, a_zero, b_zero).float() * (a_scale * b_scale)
    return (y if bias is None else y + bias).cast(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT, frozen=(2,))
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QLinearMatMul", frozen=(1, 4, 6))
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    a_scale = along(a_scale, -2, a.ndim) if a_scale.ndim <= 1 else a_scale
    factor = a_scale.float() * b_scale.float() / y_scale.float()
    if y_zero.is_floating_point():
        product = (a.float() - a_zero.float()) @ (b.float() - b_zero.float())
        return converted(product * factor + y_zero.float(), y_zero.dtype, saturate=True)
    return _rounded(matmul_integer(a, b, a_zero, b_zero) * factor, y_zero, y_zero.dtype)


@operator("QGemm", domain=MICROSOFT, frozen=(1, 4, 7))
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    y = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y, factor = y if c is None else y + c, a_scale * b_scale * alpha
    if y_scale is None or y_zero is None:
        return y * factor
    return _rounded(y * (factor / y_scale), y_zero, y_zero.dtype)


@operator("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    x, w = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    return conv(
        x, w, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )


@operator("QLinearConv", frozen=(1, 4, 6))
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    x, w = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    y = conv(
        x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    return _rounded(y * along(x_scale * w_scale / y_scale, 1, y.ndim), y_zero, y_zero.dtype)


# ONNX Runtime's quantizer writes these for the layers between the products.


def _requantized(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize(y, scale, zero, output_dtype=like.dtype)


def _qlinear_binary(name: str, method: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(name, domain=MICROSOFT)
    def apply(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        y = method(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _requantized(y, y_scale, y_zero, a)


_qlinear_binary("QLinearAdd", Tensor.add)
_qlinear_binary("QLinearMul", Tensor.mul)


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    return _requantized(dequantize(x, scale, zero).sigmoid(), y_scale, y_zero, x)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: Literal[0] = 0,
) -> Tensor:
    y = dequantize(x, scale, zero).mean(list(range(2, x.ndim)), keepdim=True)
    return _requantized(y, y_scale, y_zero, x)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*triples[n : n + 3]) for n in range(0, len(triples), 3)]
    return _requantized(Tensor.cat(*parts, dim=axis), y_scale, y_zero, y_zero)


# Weights in blocks.


@operator("MatMulNBits", domain=MICROSOFT, frozen=(2, 3))
def matmul_nbits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # the least that is wanted; we multiply in floats
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    blocks = ceildiv(K, block_size)
    zero: Any = 1 << bits - 1
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype is dtypes.uint8 else zeros
        zero = zeros[:, :blocks, None].float()
    fields = _unpacked(packed.reshape(N, blocks, block_size * bits // 8), bits)
    weight = (fields.float() - zero) * scales.reshape(N, blocks, 1)
    return a.linear(weight.flatten(1)[:, :K].cast(a.dtype).T, bias)


@operator("GatherBlockQuantized", domain=MICROSOFT, frozen=(2, 3))
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """The table is bytes of several fields each, or 4-bit integers that are widened already."""
    if table.dtype is dtypes.uint8:
        table = _unpacked(table, bits)
        middle = scales.full_like(1 << bits - 1)
        zeros = middle if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    weight = dequantize(table, scales, zeros, axis=quantize_axis, block_size=block_size)
    return weight[(*[slice(None)] * axis_of(gather_axis, table.ndim), indices)]
