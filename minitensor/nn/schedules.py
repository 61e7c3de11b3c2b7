"""Learning-rate schedulers. Their state is in tensors, so they work inside `TinyJit`."""

from __future__ import annotations

import math

from minitensor.dtype import dtypes
from minitensor.errors import DTypeError, MinitensorError
from minitensor.nn.optimizer import Optimizer
from minitensor.tensor import Tensor
from minitensor.tensor.options import BELOW_ONE, FROM_ZERO, POSITIVE, require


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
        if self._number != self.optimizer._schedules:
            raise MinitensorError(
                f"{type(self).__name__}: a newer schedule sets this optimizer's rate, and the two "
                "would overwrite each other. To warm up, use CosineAnnealingLR's warmup_steps."
            )
        self.steps += 1
        self.optimizer.lr = self.get_lr()

    def get_lr(self) -> Tensor:
        """The learning rate after `self.steps` steps."""
        raise MinitensorError("use a schedule such as CosineAnnealingLR, not the base class")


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
