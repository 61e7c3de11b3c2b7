"""`quantize`: rounds a model's matrices to 8 or 4 bits, with a scale for each group of values."""

from __future__ import annotations

import warnings
from typing import NoReturn, TypeVar

from minitensor.base.mesh import to_mesh
from minitensor.dtype import dtypes
from minitensor.engine.values import packing_of
from minitensor.errors import DeviceError, OptionError
from minitensor.nn.block_formats import Linear
from minitensor.nn.packed import from_blocks, from_codes
from minitensor.nn.state import get_state_dict, load_state_dict
from minitensor.runtime.backend import backend_of
from minitensor.runtime.storage import Slices
from minitensor.tensor import Tensor
from minitensor.uop.node import upper

Model = TypeVar("Model")

# With 4 bits, the steps between a group's least and greatest value that are tried. It may pay to
# clip those two a little, or to leave a level unused, if the others then fall better.
_SPANS = [14.2, 14.6, 15.0, 15.3, 15.6, 15.9, 16.2, 16.6]
_ZERO_STEPS = 16  # its zero is a byte, in sixteenths of a level
_LEAST_WEIGHT, _LEAST_SPREAD = 0.1, 0.01


def quantize(model: Model, bits: int = 8, group: int = 32) -> Model:
    """Packs a model's weight matrices into `bits` (8 or 4) a value, in place, and freezes them.

    Each `group` neighbours in a row share a 16-bit scale, and at 4 bits an 8-bit zero. The weights
    stay float tensors to their user. Biases, norms, convolutions and weights that are packed
    already are left as they are. So is a matrix that `group` does not divide or that is not finite,
    with a warning that names it.

    >>> layer = quantize(nn.Linear(64, 16), bits=4)
    >>> layer.weight.dtype, layer.weight.requires_grad, layer(Tensor.ones(64)).shape
    (dtypes.float32, False, (16,))
    """
    if type(bits) is not int or bits not in (8, 4):
        raise OptionError(f"quantize: bits must be 8 or 4, not {bits!r}")
    if type(group) is not int or group < 1 or group * bits % 8:
        raise OptionError(
            f"quantize: group must be a positive integer, and even for 4 bits, not {group!r}"
        )
    left: dict[Tensor, str] = {}
    for key, weight in get_state_dict(model).items():
        if weight in left or not _is_weight_matrix(key, weight):
            continue
        if weight.shape[1] % group:
            left[weight] = f"{key} (groups of {group} do not divide its {weight.shape[1]} columns)"
        elif (packed := _packed(weight.detach(), bits, group)) is None:
            left[weight] = f"{key} (it is not finite)"
        else:
            load_state_dict(weight, {"": packed})
    if left:
        warnings.warn(f"quantize: left in floats: {', '.join(left.values())}", stacklevel=2)
    return model


def _is_weight_matrix(key: str, x: Tensor) -> bool:
    """A frozen tensor may be a table or a statistic, unless its name says otherwise."""
    is_weight = x.requires_grad is not False or not key or "weight" in key.rpartition(".")[2]
    is_matrix = x.ndim == 2 and all(isinstance(size, int) and size for size in x.shape)
    return is_weight and is_matrix and x.is_floating_point() and not packing_of(x._stored)


def _packed(weight: Tensor, bits: int, group: int) -> Tensor | None:
    if not backend_of(to_mesh(weight.uop.device).devices[0]).holds_values:  # only sizes count
        kind = Linear(
            bits, group, dtypes.bfloat16, *((dtypes.uint8, _ZERO_STEPS) if bits == 4 else ())
        )
        return from_blocks(_no_values, tuple(map(upper, weight.shape)), kind.format, weight.dtype)
    values = weight.float().reshape(weight.shape[0], -1, group)
    largest = values.abs().max(-1, keepdim=True)
    # The scales are in bfloat16, which has the range of float32, unlike float16.
    if bits == 8:
        scales, zeros = (largest / 127).bfloat16(), None
        levels = _over(values, scales) + 128
    else:
        step, zero = _best_fit(_over(values, largest).contiguous())  # so that no square overflows
        scales = (largest * step).bfloat16()
        zeros = (zero * _ZERO_STEPS).round().clamp(0, 255).cast(dtypes.uint8)
        levels = _over(values, scales) + zeros / _ZERO_STEPS
    codes = levels.round().clamp(0, (1 << bits) - 1).cast(dtypes.uint8).reshape(weight.shape)
    scales, points = scales[..., 0], [] if zeros is None else [zeros[..., 0]]
    codes.realize(scales, *points, is_finite := largest.isfinite().all())
    if not is_finite.item():
        return None
    zero_points = points[0].numpy() if points else None
    return from_codes(codes.numpy(), scales, zero_points, bits, group, weight.dtype, _ZERO_STEPS)


def _no_values(where: Slices) -> NoReturn:
    raise DeviceError("a weight that was quantized on a device that holds no values has none")


def _over(x: Tensor, divisor: Tensor) -> Tensor:
    return x / (divisor == 0).where(1.0, divisor.float())


def _best_fit(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero of 16 levels, for each group of values between -1 and 1.

    Each span gives the values their levels, and a line through those by least squares. The line
    that fits best wins. Large values count for more, since they matter more to a model.
    """
    low, high = groups.min(-1, keepdim=True).minimum(0), groups.max(-1, keepdim=True).maximum(0)
    x, spans = groups.unsqueeze(2), Tensor(_SPANS, groups.device).unsqueeze(1)
    levels = (_over(groups - low, high - low).unsqueeze(2) - 0.5) * spans + 7.5
    levels, weights = levels.round().clamp(0, 15), x.square() + _LEAST_WEIGHT
    total = weights.sum(-1)
    mean_level, mean = (weights * levels).sum(-1) / total, (weights * x).sum(-1) / total
    spread = (weights * levels.square()).sum(-1) / total - mean_level.square()
    along = (weights * levels * x).sum(-1) / total - mean_level * mean
    best = (along.square() / spread.maximum(_LEAST_SPREAD)).argmax(-1, keepdim=True)
    spread, along, mean_level = (y.gather(-1, best) for y in (spread, along, mean_level))
    step = along / spread.maximum(_LEAST_SPREAD)
    zero = mean_level - _over(mean, step)
    # Values that are all alike give no line, and zero must be among the levels to be stored.
    fits, plain = (spread > _LEAST_SPREAD) & (zero >= 0) & (zero <= 15), (high - low) / 15
    return fits.where(step, plain), fits.where(zero, _over(-low, plain))
