"""Optimizers. They follow PyTorch's arithmetic, and keep their state in at least float32."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from minitensor.config import this_thread
from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.errors import DTypeError, MinitensorError, ShapeError
from minitensor.helpers import dedup
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, compute_alone, realize
from minitensor.uop.node import UOp

Update = tuple[Tensor, Tensor]  # a tensor and its next value


class Optimizer:
    """Updates parameters from their `.grad`. One that is frozen or has no gradient is left alone.

    A subclass gives `_updates`.
    """

    def __init__(self, params: Iterable[Tensor], lr: float | Tensor) -> None:
        given = [params] if isinstance(params, Tensor) else list(params)
        if not all(isinstance(param, Tensor) for param in given):
            raise DTypeError("an optimizer needs a list of tensors, such as get_parameters(model)")
        self.params = [
            p for p in dedup(given) if p.requires_grad is not False and p.is_floating_point()
        ]
        if not self.params:
            raise MinitensorError("an optimizer needs a parameter that is not frozen")
        for param in self.params:
            if param.uop.needs_grad and not param._own.is_leaf:
                param.replace(param)  # what it was computed from is not being trained
            param.requires_grad = True
        wide = any(param.dtype is dtypes.float64 for param in self.params)
        dtype = dtypes.float64 if wide else dtypes.float32
        vars(self)["lr"] = Tensor([0.0], self.params[0].uop.device, dtype, requires_grad=False)
        self.lr = lr

    @property
    def device(self) -> str | tuple[str, ...]:
        return self.params[0].device

    @property
    def lr(self) -> Tensor:
        """The learning rate, of shape (1,), on the parameters' devices. It can be assigned."""
        return self._following(vars(self)["lr"])

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        if not isinstance(value, Tensor) and not value >= 0:
            raise ShapeError(f"the learning rate must not be negative, got {value}")
        self.lr.assign(value)

    def _following(self, shared: Tensor) -> Tensor:
        return shared.to_(self.params[0].uop.device)

    def _new_state(self) -> list[Tensor]:
        return [
            p.zeros_like(dtype=accumulator_dtype(p.dtype), requires_grad=False) for p in self.params
        ]

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Makes one update, and computes it. If that fails, no parameter or state has changed."""
        realize([], self._writes())

    def schedule_step(self) -> list[Tensor]:
        """Makes one update lazily, and returns the tensors that it wrote."""
        return [tensor.assign(value) for tensor, value in self._all_updates()]

    def _writes(self) -> dict[Cell, UOp]:
        return {
            x._cell: x._placed_like_self(value.cast(x.dtype).uop)
            for x, value in self._all_updates()
        }

    def _all_updates(self) -> list[Update]:
        active = [at for at, p in enumerate(self.params) if p.requires_grad and p.grad is not None]
        for kind in self._state_by_parameter():
            for at in active:  # the parameter may have been sharded since
                kind[at]._move(self.params[at]._sharding())
        if this_thread.recorder is None:
            # With the state's first zeros in memory, the first step's plan is every step's.
            compute_alone(kind[at]._own for kind in self._state_by_parameter() for at in active)
        with Tensor.no_grad():
            return self._updates(active) if active else []

    def _operands(self, at: int) -> tuple[Tensor, Tensor, Tensor]:
        """A parameter, its gradient and the learning rate, in the dtype of the arithmetic."""
        param: Any = self.params[at]
        dtype = accumulator_dtype(param.dtype)
        lr = self.lr.reshape(()).to(param.uop.device)
        return param.cast(dtype), param.grad.shard_like(param).cast(dtype), lr.cast(dtype)

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return []

    def _updates(self, active: list[int]) -> list[Update]:
        raise MinitensorError("use an optimizer such as SGD or AdamW, not the base class")


class SGD(Optimizer):
    """Gradient descent. With `classic`, the momentum holds steps, not gradients.

    >>> w = Tensor([1.0], requires_grad=True)
    >>> opt = SGD([w], lr=0.25)
    >>> _ = (w * w).sum().backward()
    >>> opt.step()
    >>> w.item()
    0.5
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        classic: bool = False,
    ) -> None:
        if momentum < 0:
            raise ShapeError(f"SGD: momentum must not be negative, got {momentum}")
        super().__init__(params, lr)
        self.momentum, self.weight_decay = momentum, weight_decay
        self.nesterov, self.classic = nesterov, classic
        self.b = self._new_state() if momentum else []

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return [self.b] if self.b else []

    def _updates(self, active: list[int]) -> list[Update]:
        updates = []
        for at in active:
            weight, change, lr = self._operands(at)
            change = change + weight * self.weight_decay if self.weight_decay else change
            change = change * lr if self.classic else change
            if self.b:
                velocity = self.b[at] * self.momentum + change
                change = change + velocity * self.momentum if self.nesterov else velocity
                updates.append((self.b[at], velocity))
            updates.append((self.params[at], weight - (change if self.classic else change * lr)))
        return updates


class AdamW(Optimizer):
    """Adam with weight decay that is separate from the gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        if not (0 <= b1 < 1 and 0 <= b2 < 1):
            raise ShapeError(f"{type(self).__name__}: b1={b1} and b2={b2} must be in [0, 1)")
        super().__init__(params, lr)
        self.b1, self.b2, self.eps, self.weight_decay = b1, b2, eps, weight_decay
        self.m, self.v = self._new_state(), self._new_state()
        # How often each parameter has been updated.
        self.steps = Tensor([0] * len(self.params), self.lr.uop.device, requires_grad=False)

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return [self.m, self.v]

    def _updates(self, active: list[int]) -> list[Update]:
        updated = set(active)
        counts = [int(at in updated) for at in range(len(self.params))]
        steps = self._following(self.steps) + (1 if all(counts) else counts)
        # In float64, because 1 - b2**steps loses most of its digits at first.
        first, second = (1 - steps.double().pow(beta, reverse=True) for beta in (self.b1, self.b2))
        corrections = [x.cast(self.lr.dtype).contiguous() for x in (1 / first, second.rsqrt())]
        updates = [(self.steps, steps)]
        for at in active:
            weight, gradient, lr = self._operands(at)
            m_scale, v_scale = (x.to(weight.uop.device)[at].cast(weight.dtype) for x in corrections)
            m = self.m[at] * self.b1 + gradient * (1 - self.b1)
            v = self.v[at] * self.b2 + gradient * gradient * (1 - self.b2)
            weight = weight - weight * lr * self.weight_decay if self.weight_decay else weight
            weight = weight - m * m_scale * lr / (v.sqrt() * v_scale + self.eps)
            updates += [(self.m[at], m), (self.v[at], v), (self.params[at], weight)]
        return updates


class Adam(AdamW):
    """Adam, with no weight decay."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay=0.0)
