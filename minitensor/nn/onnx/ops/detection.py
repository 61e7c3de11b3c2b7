"""`NonMaxSuppression`."""

from __future__ import annotations

import math

from minitensor.dtype import dtypes
from minitensor.nn.onnx.ops.indexing import non_zero
from minitensor.nn.onnx.registry import Read, operator
from minitensor.nn.onnx.values import sizes_of
from minitensor.tensor import Tensor
from minitensor.trace.loops import while_loop

State = tuple[Tensor, Tensor, Tensor]  # the scores still in play, each box's rank, and the round


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int = 0,
    overlap: float = 0.0,
    least_score: float = -math.inf,
    *,
    center_point_box: bool = False,
    read: Read,
) -> Tensor:
    """In each round, each class of each image takes its best box and drops those near it."""
    if most <= 0 or 0 in scores.shape:
        return Tensor.zeros(0, 3, dtype=dtypes.int64)
    count, scores = sizes_of(scores)[-1], scores.detach()
    a, b = boxes.detach().unsqueeze(1).expand(*scores.shape, 4).split(2, -1)
    low, high = (a - b / 2, a + b / 2) if center_point_box else (a.minimum(b), a.maximum(b))
    numbers = Tensor.arange(count)

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).relu().unbind(-1)
        return width * height

    def goes_on(state: State) -> Tensor:
        return (state[0] > -math.inf).any() & (state[2] < min(most, count))

    def take_best(state: State) -> State:
        left, ranks, number = state
        best = left.argmax(-1, keepdim=True)
        corners = [x.gather(2, best.unsqueeze(-1).expand(-1, -1, 1, 2)) for x in (low, high)]
        shared = area(low.maximum(corners[0]), high.minimum(corners[1]))
        is_near = shared / (area(low, high) + area(*corners) - shared) > overlap
        is_taken = numbers.eq(best) & (left > -math.inf)
        return (
            (is_taken | is_near).where(-math.inf, left),
            is_taken.where(number, ranks),
            number + 1,
        )

    left = (scores > least_score).where(scores, -math.inf)
    start = (left, scores.full_like(count, dtype=dtypes.int32), Tensor.full((), 0))
    ranks, order = while_loop(goes_on, take_best, start)[1].sort()
    image, kind, rank = non_zero(ranks < count, read=read)
    return image.stack(kind, order[image, kind, rank].long(), dim=1)
