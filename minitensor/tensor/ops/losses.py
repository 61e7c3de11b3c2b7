"""Loss functions. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from minitensor.base.origins import warn_user
from minitensor.dtype import dtypes, promote
from minitensor.errors import ShapeError
from minitensor.tensor.arguments import broadcast_shape
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import wide_float
from minitensor.tensor.ops.special import with_derivative
from minitensor.tensor.options import FRACTION, POSITIVE, require, require_choice
from minitensor.tensor.split_operands import classes_of, like_rows
from minitensor.tensor.subscripts import bounds_checked
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _bounded_log(p: UOp) -> UOp:
    return with_derivative(p, p.log().maximum(-100.0), 1.0 / p.maximum(1e-12))


def _in_float32(loss: Callable[_P, _T]) -> Callable[_P, _T]:
    """A loss of 16-bit floats is computed in float32: its terms may not fit where it does."""

    @functools.wraps(loss)
    def widened(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        x: Any = args[0]
        if not x.is_floating_point() or x.dtype.itemsize >= 4:
            return loss(*args, **kwargs)
        given = (t.dtype for t in (*args, *kwargs.values()) if isinstance(t, Core))
        call: Any = loss
        result: _T = call(x.float(), *args[1:], **kwargs).cast(functools.reduce(promote, given))
        return result

    return widened


class Losses(OpsMixin):
    def _reduced(self, name: str, reduction: str, weights: Self | None = None) -> Self:
        require_choice(name, ("mean", "sum", "none"), reduction=reduction)
        if reduction != "mean":
            return self.sum() if reduction == "sum" else self
        if weights is None:
            return self.mean()
        wide = wide_float(self.dtype)
        total = weights.sum(dtype=wide if weights.is_floating_point() else None)
        return (self.sum(dtype=wide) / total).cast(floating(self.dtype))

    def _class_axis(self, name: str) -> int:
        if not self.shape:
            raise ShapeError(f"{name}: a scalar has no axis of classes")
        return min(1, self.ndim - 1)

    def _label_loss(
        self,
        name: str,
        labels: Self,
        axis: int,
        ignore_index: int | None,
        reduction: str,
        smoothing: float = 0.0,
        weight: Self | None = None,
    ) -> Self:
        """Minus these log-probabilities at the labels."""
        labels = self._as_tensor(name, labels)
        if labels.shape != self.shape[:axis] + self.shape[axis + 1 :]:
            raise ShapeError(f"{name}: labels of shape {labels.shape} do not fit {self.shape}")
        require(name, FRACTION, label_smoothing=smoothing)
        check_devices(name, self.uop, labels.uop)
        labels = labels._result(like_rows(labels.uop, self.uop, axis))
        counts = (
            labels.ones_like(dtype=dtypes.bool) if ignore_index is None else labels.ne(ignore_index)
        )
        safe = labels._result(bounds_checked(name, counts.where(labels, 0).uop, self.shape[axis]))
        # A comparison instead of a gather: it fuses with the softmax, and so does its gradient.
        classes = labels._result(classes_of(self.uop, axis, safe.dtype))
        losses = -safe.unsqueeze(axis).eq(classes).where(self, 0).sum(axis)
        weighted, weights = self._weighted(name, weight, axis), counts
        if weight is not None:
            weights = counts.where(self._as_tensor(name, weight)[safe], 0)
            losses = losses * weights
        if smoothing:
            losses = losses * (1 - smoothing) - weighted.mean(axis) * smoothing
        if (placed := like_rows(losses.uop, self.uop, axis)) is not losses.uop:
            losses = losses._result(placed)  # and so is their gradient
        return counts.where(losses, 0)._reduced(name, reduction, weights)

    def _weighted(self, name: str, weight: Self | None, axis: int) -> Self:
        """Each class's values times its weight."""
        if weight is None:
            return self
        if (weight := self._as_tensor(name, weight)).shape != (self.shape[axis],):
            raise ShapeError(f"{name}: weights of shape {weight.shape} do not fit {self.shape}")
        return self * weight.reshape(weight.shape + (1,) * (self.ndim - 1 - axis))

    @_in_float32
    def nll_loss(
        self,
        Y: Self,
        weight: Self | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> Self:
        """Negative log-likelihood, from log-probabilities with the classes on axis 1."""
        axis = self._class_axis("nll_loss")
        return self._label_loss("nll_loss", Y, axis, ignore_index, reduction, weight=weight)

    @_in_float32
    def cross_entropy(
        self,
        Y: Self,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        weight: Self | None = None,
    ) -> Self:
        """Cross-entropy from logits with the classes on axis 1. `Y` is labels or probabilities.

        `weight` has a factor for each class. A mean over labels divides by the sum of theirs.

        >>> round(Tensor([[0.0, 0.0]]).cross_entropy(Tensor([1])).item(), 4)
        0.6931
        """
        name = "cross_entropy"
        axis, Y = self._class_axis(name), self._as_tensor(name, Y)
        logs = self.log_softmax(axis)
        if Y.shape != self.shape:
            return logs._label_loss(name, Y, axis, ignore_index, reduction, label_smoothing, weight)
        require(name, FRACTION, label_smoothing=label_smoothing)
        Y = Y.cast(wide_float(Y.dtype))
        wanted = Y * (1.0 - label_smoothing) + label_smoothing / (self.shape[axis] or 1)
        return (-(logs._weighted(name, weight, axis) * wanted).sum(axis))._reduced(name, reduction)

    @_in_float32
    def sparse_categorical_crossentropy(
        self, Y: Self, ignore_index: int = -1, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Self:
        """Cross-entropy from logits with the classes on the last axis, and integer labels."""
        name = "sparse_categorical_crossentropy"
        axis = max(self._class_axis(name), self.ndim - 1)
        return self.log_softmax()._label_loss(
            name, Y, axis, ignore_index, reduction, label_smoothing
        )

    def _targets(self, name: str, Y: Self) -> Self:
        Y = self._as_tensor(name, Y)
        if broadcast_shape(name, self.shape, Y.shape) != self.shape:
            raise ShapeError(f"{name}: targets of shape {Y.shape} do not fit {self.shape}")
        return Y.cast(wide_float(Y.dtype))

    @_in_float32
    def binary_crossentropy(self, Y: Self, reduction: str = "mean") -> Self:
        """Binary cross-entropy from probabilities. As in PyTorch, logarithms stop at -100."""
        Y = self._targets("binary_crossentropy", Y)
        yes, no = (p._function(_bounded_log) for p in (self, -self + 1))
        return (-Y * yes - (-Y + 1) * no)._reduced("binary_crossentropy", reduction)

    @_in_float32
    def binary_crossentropy_logits(
        self, Y: Self, reduction: str = "mean", pos_weight: Self | None = None
    ) -> Self:
        """Binary cross-entropy from logits. `pos_weight` scales the loss of positive targets."""
        name = "binary_crossentropy_logits"
        Y = self._targets(name, Y)
        positive = Y if pos_weight is None else Y * pos_weight
        losses = positive * (-self).softplus() + (-Y + 1) * self.softplus()
        return losses._reduced(name, reduction)

    def _paired(self, name: str, target: Self) -> tuple[Self, Self]:
        """Both as floats of at least 32 bits."""
        target = self._as_tensor(name, target)
        if (shape := broadcast_shape(name, self.shape, target.shape)) not in (
            self.shape,
            target.shape,
        ):
            warn_user(
                f"{name}: the shapes {self.shape} and {target.shape} broadcast to {shape}, so each "
                "value meets several targets. Give them one shape, unless that is meant."
            )
        wide = wide_float(promote(self.dtype, target.dtype))
        return self.cast(wide), target.cast(wide)

    @_in_float32
    def mse_loss(self, target: Self, reduction: str = "mean") -> Self:
        """The squared error.

        >>> Tensor([1.0, 2.0]).mse_loss(Tensor([1.0, 6.0])).item()
        8.0
        """
        x, target = self._paired("mse_loss", target)
        return (x - target).square()._reduced("mse_loss", reduction)

    @_in_float32
    def l1_loss(self, target: Self, reduction: str = "mean") -> Self:
        """The absolute error."""
        x, target = self._paired("l1_loss", target)
        return (x - target).abs()._reduced("l1_loss", reduction)

    @_in_float32
    def huber_loss(self, target: Self, reduction: str = "mean", delta: float = 1.0) -> Self:
        """Half the squared error up to an error of `delta`, and a straight line from there on."""
        require("huber_loss", POSITIVE, delta=delta)
        x, target = self._paired("huber_loss", target)
        error = x - target
        size = error.abs()
        losses = (size < delta).where(error.square() * 0.5, (size - 0.5 * delta) * delta)
        # As written, the branch that is not taken would add NaN to an infinite error's gradient.
        losses = losses._result(
            with_derivative(error.uop, losses.uop, error.clamp(-delta, delta).uop)
        )
        return losses._reduced("huber_loss", reduction)

    @_in_float32
    def kl_div(self, target: Self, reduction: str = "mean", log_target: bool = False) -> Self:
        """The Kullback-Leibler divergence, from log-probabilities and the target's probabilities.

        As in PyTorch, "mean" divides by all elements. "batchmean" divides by the rows.
        """
        require_choice("kl_div", ("mean", "batchmean", "sum", "none"), reduction=reduction)
        x, target = self._paired("kl_div", target)
        if log_target:
            losses = target._unary(Ops.EXP) * (target - x)
        else:
            losses = target * (target.eq(0).where(1, target).log() - x)
        if reduction == "batchmean":
            return losses.sum() / (*self.shape, 1)[0]
        return losses._reduced("kl_div", reduction)
