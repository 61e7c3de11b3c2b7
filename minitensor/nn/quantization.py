"""`quantize`: rounds a model's matrices to 8 or 4 bits, with a scale for each group of values."""

from __future__ import annotations

import warnings
from typing import TypeVar

from minitensor.dtype import dtypes
from minitensor.engine.values import packing_of
from minitensor.errors import OptionError
from minitensor.nn.packed import from_codes
from minitensor.nn.state import get_state_dict, load_state_dict
from minitensor.tensor import Tensor

Model = TypeVar("Model")

# The steps from zero to a group's extreme value that are tried, by bits. With few levels it pays
# to clip that value a little, or to leave a level unused, if the others then fall better.
_STEPS = {8: [127.0], 4: [7.0, 7.3, 7.6, 7.9, 8.2, 8.5, 8.8, 9.1]}


def quantize(model: Model, bits: int = 8, group: int = 32) -> Model:
    """Packs a model's weight matrices into `bits` (8 or 4) a value, in place, and freezes them.

    Each `group` neighbours in a row share a 16-bit scale. The weights stay float tensors to their
    user. Biases, norms, convolutions and weights that are packed already are left as they are. So
    is a matrix that `group` does not divide or that is not finite, with a warning that names it.

    >>> layer = quantize(nn.Linear(64, 16), bits=4)
    >>> layer.weight.dtype, layer.weight.requires_grad, layer(Tensor.ones(64)).shape
    (dtypes.float32, False, (16,))
    """
    if type(bits) is not int or bits not in _STEPS:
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
    values, middle = weight.float().reshape(weight.shape[0], -1, group), 1 << bits - 1
    # There is one more level below zero than above, so the extreme value goes there.
    low, high = values.min(-1, keepdim=True), values.max(-1, keepdim=True)
    extreme = (high > -low).where(high, low)
    # The scales are in bfloat16, which has the range of float32, unlike float16.
    scales = (extreme * _best_step(_over(values, extreme), bits)).cast(dtypes.bfloat16)
    codes = _levels(_over(values, scales.float()), bits) + middle
    codes, is_finite = codes.cast(dtypes.uint8).reshape(weight.shape), extreme.isfinite().all()
    codes.realize(scales, is_finite)
    if not is_finite.item():
        return None
    return from_codes(codes.numpy(), scales[..., 0], None, bits, group, weight.dtype)


def _over(x: Tensor, divisor: Tensor) -> Tensor:
    return x / (divisor == 0).where(1.0, divisor)


def _levels(x: Tensor, bits: int) -> Tensor:
    return x.round().clamp(-(1 << bits - 1), (1 << bits - 1) - 1)


def _best_step(groups: Tensor, bits: int) -> Tensor | float:
    """For groups whose extreme value is 1, the scale with the least squared error."""
    if len(steps := _STEPS[bits]) == 1:
        return -1 / steps[0]
    x = groups.unsqueeze(2)
    levels = _levels(x * -Tensor(steps, groups.device).unsqueeze(1), bits)
    along, size = (x * levels).sum(-1), levels.square().sum(-1).maximum(1.0)
    return (along / size).gather(-1, (along.square() / size).argmax(-1, keepdim=True))
