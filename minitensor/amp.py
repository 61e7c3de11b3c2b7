"""Automatic mixed precision, as in `torch.amp`: `GradScaler`, and the policy of `autocast`.

`policy` shows which ops run in which precision on a device, and `override` changes that. The
casts themselves are made in `tensor/autocast.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from minitensor.base.mesh import device_kind, device_name
from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.errors import DTypeError, MinitensorError, OptionError
from minitensor.tensor import Tensor
from minitensor.tensor.autocast import SHARED, Precision, autocast, overrides
from minitensor.tensor.options import POSITIVE, require, require_choice

__all__ = ["GradScaler", "autocast", "override", "policy"]


def policy(device: str | None = None) -> Mapping[str, Precision]:
    """What `autocast` does on a back end, by op: "low", "float32" or "promote".

    An op that is absent takes its operands as they are.

    >>> policy("CL")["conv2d"], "relu" in policy("CL")
    ('low', False)
    """
    kind = device_kind(device_name(device))
    own = {op: precision for (where, op), precision in overrides.items() if where == kind}
    return MappingProxyType(SHARED | own)


def override(device: str, **ops: Precision | None) -> None:
    """Has one back end depart from the shared table for some ops. None undoes that."""
    kind = device_kind(device_name(device))
    for op, precision in ops.items():
        if op.startswith("_") or not callable(getattr(Tensor, op, None)):
            raise DTypeError(f"override: Tensor has no op {op!r}")
        require_choice("override", ("low", "float32", "promote", None), **{op: precision})
    for op, precision in ops.items():
        if precision is None:
            overrides.pop((kind, op), None)
        else:
            overrides[kind, op] = precision


def _scalar(value: float) -> Tensor:
    return Tensor(
        value, dtype=dtypes.float32 if type(value) is float else None, requires_grad=False
    )


def _moved_to(scalar: Tensor, other: Tensor) -> Tensor:
    return scalar if other.uop.device is None else scalar.to(other.uop.device)


class _Progress:
    """How far one optimizer's gradients have come. Tensors, since a replay runs no Python."""

    def __init__(self) -> None:
        self.unscaled, self.overflowed, self.used = (_scalar(False) for _ in range(3))


# By scaler and optimizer. It is kept here, since a checkpoint has no use for it.
_progress: weakref.WeakKeyDictionary[GradScaler, weakref.WeakKeyDictionary[Any, _Progress]] = (
    weakref.WeakKeyDictionary()
)


def _members(optimizer: Any) -> list[Any]:
    if not hasattr(optimizer, "_step_unless"):
        raise DTypeError(f"GradScaler: needs an optimizer, got {optimizer!r:.60}")
    group = getattr(optimizer, "optimizers", None)
    return [optimizer] if group is None else [x for member in group for x in _members(member)]


def _gradients(optimizer: Any) -> list[Tensor]:
    return [p.grad for p in optimizer.params if p.requires_grad and p.grad is not None]


def _bool_tensor(value: bool) -> Tensor:
    return Tensor.full((), value, dtype=dtypes.bool)


class GradScaler:
    """Scales the loss so that small float16 gradients survive, and skips steps that overflow.

    Its decisions are made in kernels, so it works inside `TinyJit` and all shards agree.

    >>> w, scaler = Tensor([1.0], requires_grad=True), GradScaler()
    >>> opt = nn.optim.SGD([w], lr=0.5)
    >>> _ = scaler.scale(w.half().sum() * 2).backward()  # 2 * 65536 is too much for float16
    >>> scaler.step(opt)
    >>> scaler.update()
    >>> w.item(), scaler.get_scale()
    (1.0, 32768.0)
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        require(self, POSITIVE, init_scale=init_scale, growth_interval=growth_interval)
        require(self, POSITIVE, growth_factor=growth_factor, backoff_factor=backoff_factor)
        if not growth_factor > 1 > backoff_factor:
            raise OptionError(
                f"GradScaler: growth_factor={growth_factor} must be above 1, and "
                f"backoff_factor={backoff_factor} below 1"
            )
        self.growth_factor, self.backoff_factor = growth_factor, backoff_factor
        self.growth_interval, self.enabled = growth_interval, enabled
        self.factor = _scalar(float(init_scale) if enabled else 1.0)
        self.good_steps, self.overflowed = _scalar(0), _scalar(False)

    def get_scale(self) -> float:
        """The present factor. This reads from the device."""
        return float(self.factor.item())

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the factor, in at least float32."""
        if not isinstance(loss, Tensor):
            raise DTypeError(f"GradScaler.scale: needs a tensor, got {loss!r:.60}")
        if not self.enabled:
            return loss
        for progress in self._progress().values():  # in case no update() came after the last step
            _set(
                progress.unscaled, progress.unscaled & ~_moved_to(progress.used, progress.unscaled)
            )
            _set(progress.used, _bool_tensor(False))
        return loss.cast(accumulator_dtype(loss.dtype)) * _moved_to(self.factor, loss)

    def _progress(self) -> weakref.WeakKeyDictionary[Any, _Progress]:
        return _progress.setdefault(self, weakref.WeakKeyDictionary())

    def _unscale(self, optimizer: Any, uses: bool) -> Tensor:
        """Divides the gradients once. Gives whether any was infinite or NaN then."""
        members = [member for member in _members(optimizer) if _gradients(member)]
        if not members:
            raise MinitensorError("GradScaler: there is no gradient; call scale(loss).backward()")
        found = []
        for member in members:
            if member not in self._progress():
                self._progress()[member] = _Progress()
            progress, grads = self._progress()[member], _gradients(member)
            done, home = _moved_to(progress.unscaled, grads[0]), grads[0]
            inverse = done.where(1.0, _moved_to(self.factor, home).reciprocal())
            for grad in grads:
                grad.assign(grad.cast(accumulator_dtype(grad.dtype)) * _moved_to(inverse, grad))
            finite = Tensor.stack(*(_moved_to(grad.isfinite().all(), home) for grad in grads)).all()
            found.append(~finite | (done & _moved_to(progress.overflowed, home)))
            _set(progress.overflowed, found[-1])
            _set(progress.unscaled, _bool_tensor(True))
            _set(progress.used, _bool_tensor(uses))
        overflowed = Tensor.stack(*(_moved_to(x, found[0]) for x in found)).any()
        _set(self.overflowed, _moved_to(self.overflowed, overflowed) | overflowed)
        return overflowed

    def unscale_(self, optimizer: Any) -> None:
        """Gives the gradients their true size now, to clip them. Otherwise `step` does it."""
        if self.enabled:
            self._unscale(optimizer, uses=False)

    def step(self, optimizer: Any) -> None:
        """The optimizer's step, unless a gradient is infinite or NaN."""
        if self.enabled:
            overflowed = self._unscale(optimizer, uses=True)
            optimizer._step_unless(overflowed)
        else:
            optimizer.step()

    def update(self, new_scale: float | None = None) -> None:
        """Ends an iteration: lowers the factor after an overflow, or raises it when that is due."""
        if not self.enabled:
            return
        failed = self.overflowed.detach()
        factor = _moved_to(self.factor, failed)
        good = failed.where(0, _moved_to(self.good_steps, failed) + 1)
        is_due, grown = good >= self.growth_interval, factor * self.growth_factor
        factor = failed.where(
            factor * self.backoff_factor, (is_due & grown.isfinite()).where(grown, factor)
        )
        _set(self.factor, factor if new_scale is None else _scalar(float(new_scale)))
        _set(self.good_steps, is_due.where(0, good))
        for flag in (self.overflowed, *(x.unscaled for x in self._progress().values())):
            _set(flag, _bool_tensor(False))


def _set(state: Tensor, value: Tensor) -> None:
    """The state follows its value's devices, and never loses them: a recording depends on that."""
    (state.assign if value.uop.device is None else state.replace)(value)
