"""Optimizers. They follow PyTorch's arithmetic, and keep their state in at least float32.

Each takes `device=`, on which its state is then kept, and `fused=`, which changes nothing because
updates are always fused.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from minitensor.base.mesh import DeviceLike
from minitensor.dtype import accumulator_dtype
from minitensor.errors import OptionError
from minitensor.nn.hints import OPTIM
from minitensor.nn.optimizer import (
    Optimizer,
    OptimizerGroup,
    Update,
    copied_on,
    distinct_tensors,
)
from minitensor.nn.schedules import (
    CosineAnnealingLR,
    LambdaLR,
    LRSchedule,
    OneCycleLR,
    ReduceLROnPlateau,
    StepLR,
    WarmupLR,
)
from minitensor.tensor import Tensor
from minitensor.tensor.hints import hint_module
from minitensor.tensor.options import BELOW_ONE, COUNT, FLAG, FRACTION, FROM_ZERO, LIMIT, require
from minitensor.tensor.spellings import same_as, with_spellings
from minitensor.uop import tensors
from minitensor.uop.composites import composite
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.sparse import Rows, sparse_form

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "LRSchedule",
    "LambdaLR",
    "Muon",
    "OneCycleLR",
    "Optimizer",
    "OptimizerGroup",
    "RMSprop",
    "ReduceLROnPlateau",
    "SparseAdam",
    "StepLR",
    "WarmupLR",
    "clip_grad_norm_",
]
hint_module(__name__, OPTIM)


def _norm(x: UOp) -> UOp:
    return tensors.reduce(x * x, Ops.ADD, range(len(x.shape))).reshape(()).sqrt()


def _entry(vector: UOp, at: int, beside: UOp) -> UOp:
    return tensors.narrow(copied_on(vector, beside.device), 0, at, 1).reshape(()).cast(beside.dtype)


@composite
def _averaged(average: UOp, x: UOp, kept: UOp, added: UOp) -> UOp:
    return average * kept + x * added


@composite
def _averaged_square(average: UOp, x: UOp, kept: UOp, added: UOp) -> UOp:
    return average * kept + x * x * added


@composite
def _adam_step(weight: UOp, lr: UOp, m: UOp, v: UOp, *rest: UOp, has_trust: bool) -> UOp:
    """`rest` is the corrections of `m` and `v`, of one element each, eps, and the decay if any."""
    m_scale, v_scale = (x.reshape(()).cast(weight.dtype) for x in rest[:2])
    change = m * m_scale / (v.sqrt() * v_scale + rest[2])
    for decay in rest[3:]:
        change = change + weight * decay
    if has_trust:
        size, push = _norm(weight), _norm(change)
        lr = lr * ((size > 0) & (push > 0)).where(size / push, 1.0)
    return weight - change * lr


def _require_momentum_state(optimizer: Optimizer, momentum: float, state: list[Tensor]) -> None:
    if momentum and not state:
        raise OptionError(
            f"{type(optimizer).__name__}: momentum={momentum} was assigned, but an optimizer that "
            "is made with momentum=0 has no state for it"
        )


def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients to a joint 2-norm of at most `max_norm`. Returns the norm before."""
    require("clip_grad_norm_", LIMIT, max_norm=max_norm)
    grads = [p.grad for p in distinct_tensors("clip_grad_norm_", params) if p.grad is not None]
    if not grads:
        return Tensor(0.0)
    squares = (g.detach().cast(accumulator_dtype(g.dtype)).square().sum() for g in grads)
    norm = Tensor.stack(*(x.to(grads[0].uop.device) for x in squares)).sum().sqrt().detach()
    scale = (norm + 1e-6).div(max_norm, reverse=True).minimum(1.0)
    for grad in grads:
        grad.assign(grad * scale.to(grad.uop.device))
    norm._own.realize_soon()  # or, until it is read, it would keep the old weights alive
    return norm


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
        require(self, FROM_ZERO, momentum=momentum, weight_decay=weight_decay, tcoef=tcoef)
        require(self, FLAG, nesterov=nesterov, classic=classic, pre_wd=pre_wd)
        require(self, COUNT, ns_steps=ns_steps)
        if ns_steps and (ns_coefficients is None or not len(ns_coefficients)):
            raise OptionError(f"{type(self).__name__}: ns_steps={ns_steps} needs ns_coefficients")
        super().__init__(params, lr, device)
        self.momentum, self.weight_decay, self.tcoef = momentum, weight_decay, tcoef
        self.nesterov, self.classic, self.pre_wd = nesterov, classic, pre_wd
        self.ns_steps, self.ns_coefficients = ns_steps, ns_coefficients or ()
        self.b = self._new_state() if momentum else []

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return [self.b] if self.b else []

    def _updates(self, active: list[int]) -> list[Update]:
        _require_momentum_state(self, self.momentum, self.b)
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
        require(self, FLAG, nesterov=nesterov)
        if nesterov and not momentum:
            raise OptionError(f"SGD: nesterov=True needs a momentum above 0, not {momentum!r}")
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
    """Momentum whose updates are orthogonalised by `newton_schulz`, with decoupled weight decay.

    An update is not scaled by its matrix's shape. PyTorch multiplies the rate by
    `sqrt(max(1, rows / columns))`, so the two agree unless a matrix has more rows than columns.
    """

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

    _decays_gradient = False

    @with_spellings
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
        *,
        betas: tuple[float, float] = same_as("b1", "b2"),
    ) -> None:
        require(self, BELOW_ONE, b1=b1, b2=b2)
        require(self, FROM_ZERO, eps=eps, weight_decay=weight_decay)
        require(self, FLAG, adam=adam)
        super().__init__(params, lr, device)
        self.b1, self.b2, self.eps, self.weight_decay, self.adam = b1, b2, eps, weight_decay, adam
        self.m, self.v = self._new_state(), self._new_state()
        # How often each parameter has been updated.
        self.steps = Tensor([0] * len(self.params), self.lr.uop.device, requires_grad=False)

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return [self.m, self.v]

    def _corrections(self, active: list[int]) -> tuple[UOp, list[Tensor]]:
        """The next `steps`, and by parameter what undoes the bias of `m` and of the root of `v`."""
        updated = set(active)
        counts = [int(at in updated) for at in range(len(self.params))]
        steps = self._on_parameter_devices(self.steps) + (1 if all(counts) else counts)
        # As written, 1 - beta**steps would lose most of its digits at first. Below zero, ELU is
        # exp(x) - 1 without that loss.
        logarithms = (math.log(beta) if beta else -math.inf for beta in (self.b1, self.b2))
        first, second = (-(steps.cast(self.lr.dtype) * x).elu() for x in logarithms)
        return steps.uop, [x.contiguous() for x in (1 / first, second.rsqrt())]

    def _updates(self, active: list[int]) -> list[Update]:
        steps, corrections = self._corrections(active)
        updates = [(self.steps, steps)]
        numbers = (self.b1, 1 - self.b1, self.b2, 1 - self.b2, self.eps, self.weight_decay)
        constants = functools.cache(lambda dtype: [UOp.const(float(x), dtype) for x in numbers])
        scales = functools.cache(lambda mesh: [copied_on(x.uop, mesh) for x in corrections])
        for at, (lr, weight, gradient, m, v) in self._operands(active):
            b1, rest1, b2, rest2, eps, decay = constants(weight.dtype)
            if self.weight_decay and self._decays_gradient:
                gradient = gradient + weight * decay
            m, v = _averaged(m, gradient, b1, rest1), _averaged_square(v, gradient, b2, rest2)
            decays = [decay] if self.weight_decay and not self._decays_gradient else []
            own = [tensors.shrink(x, (at,), (1,)) for x in scales(weight.device)]
            weight = _adam_step(weight, lr, m, v, *own, eps, *decays, has_trust=not self.adam)
            updates += [(self.m[at], m), (self.v[at], v), (self.params[at], weight)]
        return updates


class AdamW(LAMB):
    """Adam with weight decay that is separate from the gradient."""

    @with_spellings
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
        *,
        betas: tuple[float, float] = same_as("b1", "b2"),
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, adam=True, device=device)


class Adam(LAMB):
    """Adam. Weight decay joins the gradient, and so is scaled with it."""

    _decays_gradient = True

    @with_spellings
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        device: DeviceLike = None,
        fused: bool = False,
        *,
        betas: tuple[float, float] = same_as("b1", "b2"),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, adam=True, device=device)


class SparseAdam(LAMB):
    """Adam for tables that are looked up. A row whose gradient is all zeros stays as it is.

    So do its moments. The cost of a step follows the rows that were looked up.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        super().__init__(params, lr, eps=eps, adam=True, device=device, betas=betas)

    def _updates(self, active: list[int]) -> list[Update]:
        steps, corrections = self._corrections(active)
        updates = [(self.steps, steps)]
        for at, (lr, weight, gradient, m, v) in self._operands(active):
            m_scale, v_scale = (_entry(x.uop, at, weight) for x in corrections)
            rate, owners = lr * m_scale / v_scale, (self.params[at], self.m[at], self.v[at])
            if (sparse := sparse_form(gradient)) is None or sparse.formula.axis != 0:
                updates += zip(owners, self._stepped(rate, gradient, weight, m, v), strict=True)
                continue
            rows, tables = Rows(weight, 0, sparse.indices), (self.params[at]._stored.detach(), m, v)
            olds = (rows.of_dense(x).cast(weight.dtype) for x in tables)
            news = self._stepped(rate, rows.of_sparse(sparse), *olds)
            for owner, table, new in zip(owners, tables, news, strict=True):
                updates.append((owner, rows.written(table, new)))
        return updates

    def _stepped(self, rate: UOp, gradient: UOp, weight: UOp, m: UOp, v: UOp) -> list[UOp]:
        """The next weight and moments, of some rows or of all."""
        is_used = tensors.reduce(gradient.ne(0.0), Ops.MAX, range(1, len(gradient.shape)))
        is_used = is_used.expand(gradient.shape)
        m = is_used.where(m + (gradient - m) * (1 - self.b1), m)
        v = is_used.where(v + (gradient * gradient - v) * (1 - self.b2), v)
        return [is_used.where(weight - m / (v.sqrt() + self.eps) * rate, weight), m, v]


class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square, or if `centered` its deviation."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        require(self, FRACTION, alpha=alpha)
        require(self, FROM_ZERO, eps=eps, weight_decay=weight_decay, momentum=momentum)
        require(self, FLAG, centered=centered)
        super().__init__(params, lr, device)
        self.alpha, self.eps, self.weight_decay, self.momentum = alpha, eps, weight_decay, momentum
        self.square_avg = self._new_state()
        self.grad_avg = self._new_state() if centered else []
        self.momentum_buffer = self._new_state() if momentum else []

    def _state_by_parameter(self) -> list[list[Tensor]]:
        return [kind for kind in (self.square_avg, self.grad_avg, self.momentum_buffer) if kind]

    def _updates(self, active: list[int]) -> list[Update]:
        _require_momentum_state(self, self.momentum, self.momentum_buffer)
        updates = []
        for at, (lr, weight, gradient, spread, *state) in self._operands(active):
            gradient = gradient + weight * self.weight_decay if self.weight_decay else gradient
            spread = spread * self.alpha + gradient * gradient * (1 - self.alpha)
            updates.append((self.square_avg[at], spread))
            if self.grad_avg:
                mean = state[0] * self.alpha + gradient * (1 - self.alpha)
                updates.append((self.grad_avg[at], mean))
                spread = (spread - mean * mean).maximum(0.0)  # which rounding could make negative
            change = gradient / (spread.sqrt() + self.eps)
            if self.momentum_buffer:
                change = state[-1] * self.momentum + change
                updates.append((self.momentum_buffer[at], change))
            updates.append((self.params[at], weight - change * lr))
        return updates
