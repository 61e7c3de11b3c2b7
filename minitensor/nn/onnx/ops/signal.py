"""Fourier transforms and mel filters. A complex number is a last axis of size 2.

Transforms are computed in float64: a phase that is taken of a small bin needs all of its digits.
"""

from __future__ import annotations

import math

from minitensor.dtype import DType, dtypes
from minitensor.nn.onnx.registry import operator
from minitensor.nn.onnx.values import axis_of, sizes_of
from minitensor.tensor import Tensor

_DIRECT = 64  # up to this length, a transform is one product with a matrix
_ABOVE_ZERO = 2.0**-126  # the least normal float32


def _roots(rows: int, columns: int, length: int, sign: int) -> tuple[Tensor, Tensor]:
    """Both parts of `exp(sign * 2 pi i * row * column / length)`. A real one is exactly real."""
    row, column = (Tensor.arange(n, dtype=dtypes.int64) for n in (rows, columns))
    turn = row.unsqueeze(1) * column % length
    angle = turn.double() * (sign * 2 * math.pi / length)
    return angle.cos().contiguous(), (turn * 2).eq(length).where(0, angle.sin()).contiguous()


def _transform(real: Tensor, imaginary: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """Along the last axis. A long one that has factors is split, as by Cooley and Tukey."""
    *batch, length = sizes_of(real)
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _DIRECT or factor == 1:
        cos, sin = _roots(length, length, length, sign)
        return real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
    rest = length // factor
    a, b = (x.reshape(*batch, factor, rest).transpose(-1, -2) for x in (real, imaginary))
    (a, b), (cos, sin) = _transform(a, b, sign), _roots(rest, factor, length, sign)
    a, b = (x.transpose(-1, -2) for x in (a * cos - b * sin, a * sin + b * cos))
    a, b = (x.transpose(-1, -2).reshape(*batch, length) for x in _transform(a, b, sign))
    return a, b


def _resized(x: Tensor, length: int) -> Tensor:
    return x.pad((0, length - sizes_of(x)[-1]))


@operator("DFT", since=20)
def dft(
    x: Tensor,
    dft_length: int | None = None,
    axis: int = -2,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    axis, is_real_result = axis_of(axis, x.ndim), inverse and onesided
    size = sizes_of(x)[axis]
    length = (2 * size - 2 if is_real_result else size) if dft_length is None else dft_length
    if axis == x.ndim - 1 or x.shape[-1] not in (1, 2) or not 0 < length < 1 << 31:
        raise ValueError("it needs a last axis of size 1 or 2, and a length above zero on another")
    real, imaginary = (part.transpose(axis, -1) for part in _resized(x.double(), 2).unbind(-1))
    if is_real_result:  # the bins that are left out mirror those between the two ends
        bins = Tensor.arange(length // 2 + 1)
        copies = (bins.eq(0) | (bins * 2).eq(length)).where(1, 2)
        real, imaginary = (_resized(part, length // 2 + 1) * copies for part in (real, imaginary))
    parts = _transform(_resized(real, length), _resized(imaginary, length), 1 if inverse else -1)
    kept = length // 2 + 1 if onesided and not inverse else length
    chosen = [part[..., :kept].transpose(axis, -1) for part in parts[: 1 if is_real_result else 2]]
    y = Tensor.stack(*chosen, dim=-1)
    return (y / length if inverse else y).cast(x.dtype)


@operator("DFT", since=17)
def dft_from_the_front(
    x: Tensor,
    dft_length: int | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    signal: Tensor,
    frame_step: int,
    window: Tensor | None = None,
    frame_length: int | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    """PyTorch's exporter leaves out the last axis of a real signal."""
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal
    length = frame_length or sizes_of(signal[0] if window is None else window)[0]
    frames = signal.double().unfold(1, length, frame_step)
    frames = frames if window is None else frames * window
    y = dft(frames.transpose(-1, -2), onesided=onesided)
    # PyTorch exports a phase as `Atan(imaginary / real)`, plus pi only if `imaginary > 0`. For an
    # exact zero that is -pi or NaN, where the model was trained with pi or a number.
    return (y + Tensor.arange(2) * _ABOVE_ZERO).cast(signal.dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    *,
    output_datatype: DType = dtypes.float32,
) -> Tensor:
    low, high = (2595 * math.log10(1 + hz / 700) for hz in (lower_edge_hertz, upper_edge_hertz))
    mels = Tensor.arange(num_mel_bins + 2).double() * ((high - low) / (num_mel_bins + 2)) + low
    edges = ((10 ** (mels / 2595) - 1) * 700 * (dft_length + 1) / sample_rate).floor()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = Tensor.arange(dft_length // 2 + 1).unsqueeze(1)
    slopes = (bins < centre).where(
        (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    return bins.eq(centre).where(1, slopes.relu()).cast(output_datatype)
