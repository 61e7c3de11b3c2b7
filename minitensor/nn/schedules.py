"""Learning-rate schedulers. Their state is in tensors, so a checkpoint holds it.

They work inside `TinyJit`, except `LambdaLR` and `ReduceLROnPlateau`, which decide in Python.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from minitensor.base.origins import user_line
from minitensor.base.settings import this_thread
from minitensor.dtype import dtypes
from minitensor.errors import DTypeError, JitError, MinitensorError
from minitensor.nn.hints import SCHEDULE
from minitensor.nn.optimizer import Optimizer
from minitensor.tensor import Tensor
from minitensor.tensor.hints import hint_class
from minitensor.tensor.options import BELOW_ONE, COUNT, FROM_ZERO, POSITIVE, require, require_choice


class LRSchedule:
    """Sets an optimizer's `lr` to `get_lr()`. Call `step()` after each of the optimizer's."""

    def __init__(self, optimizer: Optimizer, **lengths: float) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"{type(self).__name__}: needs an optimizer, got {optimizer!r:.60}")
        require(self, POSITIVE, **lengths)
        self.optimizer = optimizer
        self._number = optimizer._schedules = optimizer._schedules + 1
        self.steps = Tensor(0, dtype=dtypes.int32, requires_grad=False)
        self.initial_lr = optimizer.lr.detach()
        optimizer.lr = self.get_lr()

    def step(self) -> None:
        """Moves on by one step."""
        self._require_newest()
        self.steps += 1
        self.optimizer.lr = self.get_lr()

    def _require_newest(self) -> None:
        if self._number != self.optimizer._schedules:
            raise MinitensorError(
                f"{type(self).__name__}: a newer schedule sets this optimizer's rate, and the two "
                "would overwrite each other. To warm up, use CosineAnnealingLR's warmup_steps."
            )

    def _require_no_jit(self) -> None:
        if this_thread.tracer is not None:
            raise JitError(
                f"{user_line()}: {type(self).__name__} decides in Python, which a replay would not "
                "repeat. Call its step() outside the jitted function."
            )

    def get_lr(self) -> Tensor:
        """The learning rate after `self.steps` steps."""
        raise MinitensorError("use a schedule such as CosineAnnealingLR, not the base class")


hint_class(LRSchedule, SCHEDULE)


def _cosine(start: Tensor | float, end: float, progress: Tensor) -> Tensor:
    return ((progress.clamp(0, 1) * math.pi).cos() + 1) / 2 * (start - end) + end


class WarmupLR(LRSchedule):
    """Rises in a line over `warmup_steps` steps to the optimizer's rate."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int) -> None:
        self.warmup_steps = warmup_steps
        super().__init__(optimizer, warmup_steps=warmup_steps)

    def get_lr(self) -> Tensor:
        return self.initial_lr * ((self.steps + 1) / self.warmup_steps).minimum(1)


class CosineAnnealingLR(LRSchedule):
    """After an optional warm-up, falls along a cosine to `eta_min` at step `T_max`, and stays."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, warmup_steps: int = 0
    ) -> None:
        require(self, FROM_ZERO, T_max=T_max, eta_min=eta_min, warmup_steps=warmup_steps)
        self.T_max, self.eta_min, self.warmup_steps = T_max, eta_min, warmup_steps
        super().__init__(optimizer, **{"T_max - warmup_steps": T_max - warmup_steps})

    def get_lr(self) -> Tensor:
        progress = (self.steps - self.warmup_steps) / (self.T_max - self.warmup_steps)
        rising = ((self.steps + 1) / max(self.warmup_steps, 1)).minimum(1)
        return _cosine(self.initial_lr, self.eta_min, progress) * rising


class StepLR(LRSchedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        require(self, FROM_ZERO, gamma=gamma)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, step_size=step_size)

    def get_lr(self) -> Tensor:
        return self.initial_lr * (self.steps // self.step_size).pow(float(self.gamma), reverse=True)


class OneCycleLR(LRSchedule):
    """Rises along a cosine to `max_lr`, then falls, as PyTorch's does. Momentum is left alone."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float,
        total_steps: int,
        pct_start: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        require(self, FROM_ZERO, max_lr=max_lr)
        require(self, BELOW_ONE, pct_start=pct_start)
        require(self, POSITIVE, total_steps=total_steps, div_factor=div_factor)
        require(self, POSITIVE, final_div_factor=final_div_factor)
        self.max_lr, self.first_lr = max_lr, max_lr / div_factor
        self.last_lr = self.first_lr / final_div_factor
        self.peak_step, self.last_step = pct_start * total_steps - 1, total_steps - 1
        super().__init__(optimizer)

    def get_lr(self) -> Tensor:
        rising = _cosine(self.first_lr, self.max_lr, self.steps / self.peak_step)
        progress = (self.steps - self.peak_step) / (self.last_step - self.peak_step)
        return (self.steps < self.peak_step).where(
            rising, _cosine(self.max_lr, self.last_lr, progress)
        )


class LambdaLR(LRSchedule):
    """The optimizer's first rate times `lr_lambda(steps)`, which gets a Python integer."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        functions = lr_lambda if isinstance(lr_lambda, Sequence) else [lr_lambda]
        if len(functions) != 1 or not callable(functions[0]):
            raise DTypeError(f"LambdaLR: needs one function of the step, got {lr_lambda!r:.60}")
        self.lr_lambda = functions[0]
        super().__init__(optimizer)

    def step(self) -> None:
        self._require_newest()
        rate = self._rate_after(1)  # first, since the user's function may fail
        self.steps += 1
        self.optimizer.lr = rate

    def get_lr(self) -> Tensor:
        return self._rate_after(0)

    def _rate_after(self, more: int) -> Tensor:
        self._require_no_jit()
        factor = float(self.lr_lambda(self.steps.item() + more))
        require(self, FROM_ZERO, **{"lr_lambda(step)": factor})
        return self.initial_lr * Tensor(factor, dtype=self.initial_lr.dtype)  # data, not a constant


class ReduceLROnPlateau(LRSchedule):
    """Multiplies the rate by `factor` when a metric has not improved for over `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        require_choice("ReduceLROnPlateau", ("min", "max"), mode=mode)
        require_choice("ReduceLROnPlateau", ("rel", "abs"), threshold_mode=threshold_mode)
        require(self, BELOW_ONE, factor=factor)
        require(self, COUNT, patience=patience, cooldown=cooldown)
        require(self, FROM_ZERO, threshold=threshold, min_lr=min_lr, eps=eps)
        self.mode, self.factor, self.patience, self.cooldown = mode, factor, patience, cooldown
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lr, self.eps = min_lr, eps
        worst = math.inf if mode == "min" else -math.inf
        self.best = Tensor(worst, dtype=dtypes.float64, requires_grad=False)
        self.num_bad_epochs = Tensor(0, requires_grad=False)
        self.cooldown_counter = Tensor(0, requires_grad=False)
        super().__init__(optimizer)

    def step(self, metrics: float | Tensor) -> None:  # type: ignore[override]
        """Takes the latest value of the metric."""
        self._require_newest()
        self._require_no_jit()
        value, cooling = float(metrics), self.cooldown_counter.item()
        has_improved = self._beats(value, self.best.item())
        bad = 0 if has_improved or cooling else self.num_bad_epochs.item() + 1
        cooling = max(cooling - 1, 0)
        if bad > self.patience:
            old = self.optimizer.lr.item()
            if old - (new := max(old * self.factor, self.min_lr)) > self.eps:
                self.optimizer.lr = new
            bad, cooling = 0, self.cooldown
        if has_improved:
            self.best.assign(value)
        self.num_bad_epochs.assign(bad)
        self.cooldown_counter.assign(cooling)
        self.steps += 1

    def _beats(self, value: float, best: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        mark = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return value < mark if self.mode == "min" else value > mark

    def get_lr(self) -> Tensor:
        return self.optimizer.lr.detach()
