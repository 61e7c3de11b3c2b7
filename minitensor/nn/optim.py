"""Optimizers. They follow PyTorch's arithmetic, and keep their state in at least float32.

Each takes `device=`, on which its state is then kept, and `fused=`, which changes nothing because
updates are always fused.
"""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minitensor.base.mesh import DeviceLike, Sharding, describe, to_mesh
from minitensor.base.settings import this_thread
from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.errors import DTypeError, MinitensorError, ShapeError
from minitensor.helpers import dedup
from minitensor.nn.schedules import CosineAnnealingLR, LRSchedule, OneCycleLR, StepLR, WarmupLR
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, compute_alone, placed, realize
from minitensor.uop import tensors
from minitensor.uop.node import UOp

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "LRSchedule",
    "Muon",
    "OneCycleLR",
    "Optimizer",
    "OptimizerGroup",
    "StepLR",
    "WarmupLR",
    "clip_grad_norm_",
]

Update = tuple[Tensor, UOp]  # a tensor and its next value


def _distinct_tensors(name: str, params: Iterable[Tensor]) -> list[Tensor]:
    is_several = isinstance(params, Iterable) and not isinstance(params, Tensor)
    given: list[Any] = list(params) if is_several else [params]
    if not all(isinstance(param, Tensor) for param in given):
        raise DTypeError(f"{name}: needs a list of tensors, such as get_parameters(model)")
    return dedup(given)


def _beside(x: UOp, other: UOp) -> UOp:
    """A small value, copied to each device of another."""
    return placed(x, Sharding.replicated(to_mesh(other.device)))


def _norm(x: UOp) -> UOp:
    return Tensor(x).square().sum().sqrt().uop


def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients to a joint 2-norm of at most `max_norm`. Returns the norm before."""
    grads = [p.grad for p in _distinct_tensors("clip_grad_norm_", params) if p.grad is not None]
    if not grads:
        return Tensor(0.0)
    squares = (g.detach().cast(accumulator_dtype(g.dtype)).square().sum() for g in grads)
    norm = Tensor.stack(*(x.to(grads[0].uop.device) for x in squares)).sum().sqrt().detach()
    scale = (norm + 1e-6).div(max_norm, reverse=True).minimum(1.0)
    for grad in grads:
        grad.assign(grad * scale.to(grad.uop.device))
    return norm


class Optimizer:
    """Updates parameters from their `.grad`. One that is frozen or has none is left alone."""

    _schedules = 0  # how many have been made for it

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        given = _distinct_tensors(type(self).__name__, params)
        self.params = [p for p in given if p.requires_grad is not False and p.is_floating_point()]
        if not self.params:
            raise MinitensorError(f"{type(self).__name__}: needs a parameter that is not frozen")
        for param in self.params:
            if param.uop.needs_grad and not param._own.is_leaf:
                param.replace(param)  # what it was computed from is not being trained
            param.requires_grad = True
        self._left_out = set(given) - set(self.params)  # a set, which a state dict does not list
        self._state_mesh = None if device is None else to_mesh(device)
        wide = any(param.dtype is dtypes.float64 for param in self.params)
        dtype = dtypes.float64 if wide else dtypes.float32
        vars(self)["lr"] = Tensor([0.0], self.params[0].uop.device, dtype, requires_grad=False)
        self.lr = lr

    @property
    def device(self) -> str | tuple[str, ...]:
        """Where the state is kept: with the parameters, unless `device=` was given."""
        return self.params[0].device if self._state_mesh is None else describe(self._state_mesh)

    @property
    def lr(self) -> Tensor:
        """The learning rate, of shape (1,), on the parameters' devices. It can be assigned."""
        return self._following(vars(self)["lr"])

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        if not isinstance(value, Tensor) and not (isinstance(value, numbers.Real) and value >= 0):
            raise ShapeError(f"the learning rate must be a number from 0 up, got {value!r}")
        self.lr.assign(value)

    def _following(self, shared: Tensor) -> Tensor:
        return shared.to_(self.params[0].uop.device)

    def _state_sharding(self, param: Tensor) -> Sharding:
        return (
            param._sharding() if self._state_mesh is None else Sharding.replicated(self._state_mesh)
        )

    def _new_state(self) -> list[Tensor]:
        zeros = (
            Tensor.zeros(p.shape, dtype=accumulator_dtype(p.dtype), requires_grad=False)
            for p in self.params
        )
        return [x._moved(self._state_sharding(p)) for x, p in zip(zeros, self.params, strict=True)]

    def zero_grad(self) -> None:
        """Sets each parameter's `.grad` to None."""
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        """Makes one update, and computes it. If that fails, no parameter or state has changed."""
        realize([], self._writes())

    def _step_unless(self, skip: Tensor) -> None:
        realize([], self._writes(skip))

    def schedule_step(self) -> list[Tensor]:
        """Makes one update lazily, and returns the tensors that it wrote."""
        return [tensor.assign(Tensor(value)) for tensor, value in self._all_updates()]

    def _writes(self, skip: Tensor | None = None) -> dict[Cell, UOp]:
        writes = {}
        for x, update in self._all_updates():
            value = x._placed_like_self(update.cast(x.dtype))
            if skip is not None:
                value = _beside(skip.uop, value).where(x._stored.detach(), value)
            writes[x._cell] = value
        return writes

    def _follow_parameters(self, which: Iterable[int] | None = None) -> None:
        """A parameter may have been sharded since its state was made."""
        for at in range(len(self.params)) if which is None else which:
            for kind in self._state_by_parameter():
                kind[at]._move(self._state_sharding(self.params[at]))

    def _all_updates(self) -> list[Update]:
        if thawed := {x for x in self._left_out if x._own.requires_grad}:
            self._left_out -= thawed
            message = f"{thawed.pop()} was frozen when the optimizer was made, so it is not trained"
            warnings.warn(f"{message}. Make another optimizer for it.", stacklevel=4)
        active = [at for at, p in enumerate(self.params) if p.requires_grad and p.grad is not None]
        self._follow_parameters(active)
        if this_thread.recorder is None:
            # With the state's first zeros in memory, the first step's plan is every step's.
            compute_alone(kind[at]._own for kind in self._state_by_parameter() for at in active)
        with Tensor.no_grad():
            return self._updates(active) if active else []

    def _operands(self, active: list[int]) -> Iterator[tuple[int, list[UOp]]]:
        """For each parameter: the learning rate, itself, its gradient and its state, all beside it.

        They are nodes, because without a JIT this runs for every parameter in every step.
        """
        rate, states = self.lr.uop.reshape(()), self._state_by_parameter()
        for at in active:
            param: Any = self.params[at]
            sharding, wide = param._sharding(), accumulator_dtype(param.dtype)
            alike = (param, param.grad, *(kind[at] for kind in states))
            operands = [
                _beside(rate, param.uop),
                *(placed(x._stored.detach(), sharding) for x in alike),
            ]
            yield at, [x.cast(wide) for x in operands]

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return []

    def _states_of(self) -> dict[Tensor, int]:
        """How many tensors of state each parameter has."""
        return dict.fromkeys(self.params, len(self._state_by_parameter()))

    def _updates(self, active: list[int]) -> list[Update]:
        raise MinitensorError("use an optimizer such as SGD or AdamW, not the base class")


class OptimizerGroup(Optimizer):
    """Several optimizers that step together. `group[n]` is one of them, with its own `lr`."""

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers or not all(isinstance(x, Optimizer) for x in optimizers):
            raise DTypeError(
                f"OptimizerGroup: needs one or more optimizers, got {optimizers!r:.60}"
            )
        self.optimizers, self._state_mesh = optimizers, None
        self.params = [param for optimizer in optimizers for param in optimizer.params]
        if len(dedup(self.params)) != len(self.params):
            raise MinitensorError("OptimizerGroup: a parameter belongs to two of the optimizers")

    def __getitem__(self, position: int) -> Optimizer:
        return self.optimizers[position]

    @property
    def lr(self) -> Tensor:
        """A group has no rate of its own."""
        raise MinitensorError("each optimizer of a group has its own lr; use group[n].lr")

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        self.lr.assign(value)

    def _follow_parameters(self, which: Iterable[int] | None = None) -> None:
        for optimizer in self.optimizers:
            optimizer._follow_parameters()

    def _states_of(self) -> dict[Tensor, int]:
        return {k: n for optimizer in self.optimizers for k, n in optimizer._states_of().items()}

    def _all_updates(self) -> list[Update]:
        return [update for optimizer in self.optimizers for update in optimizer._all_updates()]


class LARS(Optimizer):
    """Momentum, with each parameter's rate scaled by `tcoef * |weight| / |gradient|`.

    With `classic`, the momentum holds steps, not gradients. With `pre_wd`, weight decay joins the
    gradient; otherwise it shrinks the weight. `ns_steps` orthogonalises each update.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        ns_steps: int = 0,
        ns_coefficients: Sequence[float] | None = None,
        nesterov: bool = False,
        classic: bool = True,
        pre_wd: bool = True,
        tcoef: float = 0.001,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        if momentum < 0:
            raise ShapeError(f"{type(self).__name__}: momentum={momentum} must not be negative")
        super().__init__(params, lr, device)
        self.momentum, self.weight_decay, self.tcoef = momentum, weight_decay, tcoef
        self.nesterov, self.classic, self.pre_wd = nesterov, classic, pre_wd
        self.ns_steps, self.ns_coefficients = ns_steps, ns_coefficients or ()
        self.b = self._new_state() if momentum else []

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return [self.b] if self.b else []

    def _updates(self, active: list[int]) -> list[Update]:
        updates = []
        for at, (lr, weight, change, *state) in self._operands(active):
            rate = lr
            if self.tcoef:
                size, push = _norm(weight), _norm(change)
                trust = size * self.tcoef / (push + size * self.weight_decay)
                rate = lr * ((size > 0) & (push > 0)).where(trust, 1.0)
            if self.weight_decay and self.pre_wd:
                change = change + weight * self.weight_decay
            elif self.weight_decay:
                weight = weight - weight * lr * self.weight_decay
            change = change * rate if self.classic else change
            if state:
                velocity = state[0] * self.momentum + change
                change = change + velocity * self.momentum if self.nesterov else velocity
                updates.append((self.b[at], velocity))
            if self.ns_steps:
                matrix = Tensor(change).reshape((*change.shape, 1)[0], -1)
                matrix = matrix.newton_schulz(self.ns_steps, self.ns_coefficients)
                change = matrix.uop.reshape(change.shape)
            updates.append((self.params[at], weight - (change if self.classic else change * rate)))
        return updates


class SGD(LARS):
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
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum,
            weight_decay,
            nesterov=nesterov,
            classic=classic,
            tcoef=0,
            device=device,
        )


class Muon(LARS):
    """Momentum whose updates are orthogonalised by `newton_schulz`, with decoupled weight decay."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.95,
        weight_decay: float = 0.1,
        ns_steps: int = 5,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        nesterov: bool = True,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        options = (momentum, weight_decay, ns_steps, ns_coefficients, nesterov)
        super().__init__(params, lr, *options, classic=False, pre_wd=False, tcoef=0, device=device)


class LAMB(Optimizer):
    """AdamW with each parameter's step scaled by `|weight| / |step|`, unless `adam`."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        if not (0 <= b1 < 1 and 0 <= b2 < 1):
            raise ShapeError(f"{type(self).__name__}: b1={b1} and b2={b2} must be in [0, 1)")
        super().__init__(params, lr, device)
        self.b1, self.b2, self.eps, self.weight_decay, self.adam = b1, b2, eps, weight_decay, adam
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
        updates = [(self.steps, steps.uop)]
        for at, (lr, weight, gradient, m, v) in self._operands(active):
            m_scale, v_scale = (
                tensors.narrow(_beside(x.uop, weight), 0, at, 1).reshape(()).cast(weight.dtype)
                for x in corrections
            )
            m = m * self.b1 + gradient * (1 - self.b1)
            v = v * self.b2 + gradient * gradient * (1 - self.b2)
            change = m * m_scale / (v.sqrt() * v_scale + self.eps)
            change = change + weight * self.weight_decay if self.weight_decay else change
            if not self.adam:
                size, push = _norm(weight), _norm(change)
                lr = lr * ((size > 0) & (push > 0)).where(size / push, 1.0)
            updates += [(self.m[at], m), (self.v[at], v), (self.params[at], weight - change * lr)]
        return updates


class AdamW(LAMB):
    """Adam with weight decay that is separate from the gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, adam=True, device=device)


class Adam(LAMB):
    """Adam, with no weight decay."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, adam=True, device=device)
