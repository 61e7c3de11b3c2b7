"""Rules for statistics over groups of channels, as in group normalization, on a processor.

After a convolution the channels lie last, so a group's few would make short vectors. Sums and
broadcasts therefore go through a small tensor with a value for each channel:

    before:  x: (N, G, C, H, W);  x - x.sum((2, 3, 4))
    after:   x - stored(x.sum((3, 4)).sum(2).expand(N, G, C, 1, 1))
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.schedule.split import Splits
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, capacity, upper

_MOST_CHANNELS, _FEWEST_PIXELS = 32, 64
_CHANNEL = 2  # the axis within a group, after the batch and the groups


def _is_over_groups(ctx: Splits, node: UOp, shape: Shape, axes: Sequence[int]) -> bool:
    if not ctx.has_convolutions or len(shape) < 4 or ctx.group_size(node):
        return False
    is_grouped = upper(shape[1]) > 1 and 1 < upper(shape[_CHANNEL]) <= _MOST_CHANNELS
    is_rest = list(axes) == [axis for axis in range(_CHANNEL, len(shape)) if shape[axis] != 1]
    return is_grouped and is_rest and capacity(shape[_CHANNEL + 1 :]) >= _FEWEST_PIXELS


def reduce_pixels_first(ctx: Splits, node: UOp) -> UOp | None:
    (source,), (op, axes) = node.src, node.arg
    if node in ctx.first_halves or not _is_over_groups(ctx, node, source.shape, axes):
        return None
    return tensors.reduce(tensors.reduce(source, op, axes[1:]), op, axes[:1])


def expand_channels_first(ctx: Splits, node: UOp) -> UOp | None:
    (source,), shape = node.src, node.shape
    axes = [axis for axis, size in enumerate(source.shape) if size != shape[axis]]
    if source.device is None or not _is_over_groups(ctx, node, shape, axes):
        return None
    channels = tensors.replaced(source.shape, _CHANNEL, shape[_CHANNEL])
    return source.expand(channels).contiguous().expand(shape)
