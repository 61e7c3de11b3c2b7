"""Connectionist temporal classification (Graves and others, 2006): a loss over all alignments.

A target's states are its labels, with a blank before, between and after them. One loop over the
frames adds up the paths that reach each state, and one in reverse those that lead on to the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from minitensor.base.settings import this_thread
from minitensor.dtype import dtypes
from minitensor.errors import ShapeError
from minitensor.tensor.batch_loops import Batch, take
from minitensor.tensor.core import check_devices
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import wide_float
from minitensor.tensor.options import FLAG, require, require_choice
from minitensor.tensor.subscripts import bounds_checked
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, upper
from minitensor.uop.opcodes import Ops


def _shifted(x: UOp, by: int) -> UOp:
    """Logarithms moved along the states, with those of zero moving in."""
    exists = tensors.shifted(tensors.full(x.shape, True, dtypes.bool), 2, by)
    return exists.where(tensors.shifted(x, 2, by), -math.inf)


def _finite(top: UOp) -> UOp:
    return tensors.stop_gradient(top.eq(-math.inf).where(0.0, top))


def _paths(emissions: UOp, states: UOp, frames: UOp, start: UOp, direction: int) -> list[UOp]:
    """The log-probability of the paths from the state `start` to each: at the end, and by frame.

    `emissions` is (batch, frames, states). A frame past an entry's length changes nothing.
    """
    may_skip = states.ne(tensors.shifted(states, 2, 2 * direction))
    number = tensors.iota_along(states.shape, 2, dtypes.int32)

    def step(frame: UOp, before: UOp) -> list[UOp]:
        skipping = may_skip.where(_shifted(before, 2 * direction), -math.inf)
        moving = _shifted(before, direction)
        top = _finite(before.maximum(moving).maximum(skipping))
        total = (before - top).exp() + (moving - top).exp() + (skipping - top).exp()
        now = total.log() + top + take(emissions, 1, frame)
        now = (frame < frames).expand(now.shape).where(now, before)
        return [now, now]

    first = number.eq(start).where(UOp.const(0, emissions.dtype), -math.inf)
    last, each = Batch(emissions).repeat(emissions.shape[1], step, first, reverse=direction < 0)
    return [last, tensors.permute(each, (1, 0, 2, 3)).reshape(emissions.shape)]


def _ctc_gradient(g: UOp, loss: UOp) -> list[UOp | None]:
    """PyTorch's, which has `exp(log_probs)` added. The gradient of `log_softmax` takes that out."""
    _, log_probs, emissions, forward, states, frames, end = loss.src
    backward = _paths(emissions, states, frames, end.expand(states.shape), -1)[1]
    # Both directions count the frame's own emission.
    both = forward + backward - emissions.eq(-math.inf).where(0.0, emissions)
    visits = (both + loss.expand(both.shape)).exp()
    shape = log_probs.shape
    used = tensors.scatter(
        tensors.zeros_like(log_probs), states.expand(both.shape), visits, 2, Ops.ADD
    )
    counts = (tensors.iota_along(shape, 1, dtypes.int32) < frames.expand(shape)) & g.ne(0.0).expand(
        shape
    )
    return [counts.where((log_probs.exp() - used) * g.expand(shape), 0.0), *[None] * 5]


def _ctc(log_probs: UOp, states: UOp, frames: UOp, lengths: UOp) -> UOp:
    """The loss of each entry of (batch, frames, classes), as (batch, 1, 1)."""
    batch, end = Batch(log_probs), lengths * 2
    log_probs, states, frames, end = map(batch.placed, (log_probs, states, frames, end))
    emissions = tensors.gather(log_probs, states.expand((*log_probs.shape[:2], states.shape[2])), 2)
    last, forward = _paths(emissions, states, frames, UOp.const(0, dtypes.int32), 1)
    short = end.expand(states.shape) - tensors.iota_along(states.shape, 2, dtypes.int32)
    last = (short.eq(0) | short.eq(1)).where(last, -math.inf)
    top = _finite(tensors.reduce(last, Ops.MAX, [2]))
    loss = -(tensors.reduce((last - top.expand(last.shape)).exp(), Ops.ADD, [2]).log() + top)
    saved = [log_probs, emissions, forward, states, frames, end]
    return tensors.with_gradient(loss, saved, _ctc_gradient)


class CTC(OpsMixin):
    def ctc_loss(
        self,
        targets: Self,
        input_lengths: Self | Sequence[int] | int,
        target_lengths: Self | Sequence[int] | int,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> Self:
        """The CTC loss of log-probabilities of shape (frames, batch, classes), or with no batch.

        `targets` has a padded row for each entry, or all their labels in one vector. "mean" first
        divides each loss by its target's length. A target that cannot be aligned has an infinite
        loss, or with `zero_infinity` none.

        >>> halves = Tensor.full((2, 1, 2), 0.5).log()
        >>> round(halves.ctc_loss(Tensor([[1]]), [2], [1]).neg().exp().item(), 2)
        0.75
        """
        name = "ctc_loss"
        require_choice(name, ("mean", "sum", "none"), reduction=reduction)
        require(name, FLAG, zero_infinity=zero_infinity)
        if self.ndim not in (2, 3) or blank not in range(upper(self.shape[-1])):
            raise ShapeError(
                f"{name}: needs (frames, batch, classes) with a class {blank!r}, got {self.shape}"
            )
        x = (self if self.ndim == 3 else self.unsqueeze(1)).transpose(0, 1)
        (entries, most_frames, classes), targets = x.shape, self._as_tensor(name, targets)
        if targets.ndim != 1 and targets.shape[:-1] != (entries,):
            raise ShapeError(f"{name}: targets of shape {targets.shape} do not fit {self.shape}")
        frames = self._lengths("input_lengths", input_lengths, entries, most_frames)
        lengths = self._lengths("target_lengths", target_lengths, entries, targets.shape[-1])
        check_devices(name, self.uop, targets.uop, frames.uop, lengths.uop)
        labels = targets._labels(lengths, blank, most_frames)
        labels = labels._result(bounds_checked(name, labels.uop, classes)).int().unsqueeze(2)
        states = labels.pad((1, 0), value=blank).flatten(1).pad((0, 1), value=blank).unsqueeze(1)
        log_probs = x.uop.cast(wide_float(self.dtype))
        counts = (n.uop.reshape((entries, 1, 1)) for n in (frames, lengths))
        nodes = _ctc(log_probs, states.uop, *counts)
        is_free = not any(t.uop.device for t in (self, targets, frames, lengths))
        losses = self._result(
            (tensors.anywhere(nodes) if is_free else nodes).reshape(self.shape[1:-1])
        )
        losses = losses.eq(math.inf).where(0, losses) if zero_infinity else losses
        if reduction == "mean":
            losses = (losses / lengths.maximum(1)).mean()
        return (losses.sum() if reduction == "sum" else losses).cast(floating(self.dtype))

    def _lengths(self, role: str, given: Any, entries: Dim, most: Dim) -> Self:
        lengths = self._as_tensor("ctc_loss", given).flatten()
        if lengths.shape != (entries,):
            raise ShapeError(f"ctc_loss: {role} needs {entries} values, got shape {lengths.shape}")
        return lengths._result(bounds_checked(f"ctc_loss: {role}", lengths.uop, most + 1)).int()

    def _labels(self, lengths: Self, blank: int, frames: Dim) -> Self:
        """These targets with a row for each entry, and blanks past its length."""
        room = self.shape[-1]
        if self.ndim == 1 and this_thread.tracer is None:
            room = lengths.pad((0, 1)).max().item()
        elif self.ndim == 1:  # a target that is longer than the input has no alignment anyway
            room = min(upper(room), upper(frames))
        place = self.arange(room)
        exists = place < lengths.unsqueeze(1)
        if self.ndim == 2:
            return exists.where(self, blank)
        starts = (lengths.cumsum() - lengths).unsqueeze(1)
        return exists.where(self[exists.where(starts + place, 0)], blank)
