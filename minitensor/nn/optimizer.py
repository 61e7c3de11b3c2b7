"""The base class of optimizers: it keeps their parameters and state, and applies a step atomically.

A subclass gives the arithmetic in `_updates`. Those that users import are in `optim.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from minitensor.base.mesh import DeviceLike, Mesh, Sharding, describe, to_mesh
from minitensor.base.origins import warn_user
from minitensor.base.settings import this_thread
from minitensor.dtype import accumulator_dtype, dtypes
from minitensor.errors import DTypeError, MinitensorError
from minitensor.helpers import dedup
from minitensor.nn.hints import OPTIMIZER
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, realize, realize_only, with_sharding
from minitensor.tensor.hints import hint_class
from minitensor.tensor.options import FROM_ZERO, require
from minitensor.uop.node import UOp

Update = tuple[Tensor, UOp]  # a tensor and its next value


def distinct_tensors(name: str, params: Iterable[Tensor]) -> list[Tensor]:
    is_several = isinstance(params, Iterable) and not isinstance(params, Tensor)
    given: list[Any] = list(params) if is_several else [params]
    if not all(isinstance(param, Tensor) for param in given):
        has_groups = any(isinstance(param, dict) for param in given)
        more = ". For parameter groups, use an OptimizerGroup of optimizers" * has_groups
        raise DTypeError(f"{name}: needs a list of tensors, such as get_parameters(model){more}")
    return dedup(given)


def copied_on(x: UOp, mesh: Mesh | None) -> UOp:
    """A small value, copied to each device of a mesh."""
    return with_sharding(x, Sharding.replicated(to_mesh(mesh)))


class Optimizer:
    """Updates parameters from their `.grad`. One that is frozen or has none is left alone."""

    _schedules = 0  # how many have been made for it
    _has_warned_of_mode = False

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor,
        device: DeviceLike = None,
        fused: bool = False,
    ) -> None:
        require(self, FROM_ZERO, lr=lr)
        given = distinct_tensors(type(self).__name__, params)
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
        return self._on_parameter_devices(vars(self)["lr"])

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        require(self, FROM_ZERO, lr=value)
        self.lr.assign(value)

    def _on_parameter_devices(self, shared: Tensor) -> Tensor:
        mesh = self.params[0].uop.device
        is_there = mesh is not None and len(mesh) == 1 and shared.uop.device is mesh
        return shared if is_there else shared.to_(mesh)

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

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Sets each parameter's `.grad` to None, or else those that exist to zeros."""
        for param in self.params:
            is_dropped = set_to_none or param.grad is None
            param.grad = None if is_dropped else param.detach().zeros_like(requires_grad=False)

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
                value = copied_on(skip.uop, value.device).where(x._stored.detach(), value)
            writes[x._cell] = value
        return writes

    def _follow_parameters(self, which: Iterable[int] | None = None) -> None:
        """A parameter may have been sharded since its state was made.

        State that the user has put elsewhere stays there.
        """
        for at in range(len(self.params)) if which is None else which:
            for kind in self._state_by_parameter():
                state, wanted = kind[at], self._state_sharding(self.params[at])
                if state._placed_by_user and state._sharding() == wanted:
                    state._placed_by_user = False  # it was moved along with its parameter
                if not state._placed_by_user:
                    state._move(wanted)

    def _all_updates(self) -> list[Update]:
        if thawed := {x for x in self._left_out if x._own.requires_grad}:
            self._left_out -= thawed
            message = (
                f"{thawed.pop()!r} was frozen when the optimizer was made, so it is not trained"
            )
            warn_user(f"{message}. Make another optimizer for it.")
        active = [at for at, p in enumerate(self.params) if p.requires_grad and p.grad is not None]
        self._check_mode(self.params[at].grad for at in active)
        self._follow_parameters(active)
        if this_thread.tracer is None:
            # With the state's first zeros in memory, the first step's plan is every step's.
            realize_only(kind[at]._own for kind in self._state_by_parameter() for at in active)
        with Tensor.no_grad():
            return self._updates(active) if active else []

    def _check_mode(self, grads: Iterable[Any]) -> None:
        if self._has_warned_of_mode:
            return
        if op := next((grad._eval_op for grad in grads if grad._eval_op), None):
            self._has_warned_of_mode = True
            warn_user(
                f"{type(self).__name__}: {op} ran outside training mode on the way to these "
                "gradients. Unless that is meant, run the model under `with Tensor.train():`."
            )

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
                copied_on(rate, param._stored.device),
                *(with_sharding(x._stored.detach(), sharding) for x in alike),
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

    def __eq__(self, other: Any) -> bool:
        """A group has no state of its own, so a jitted function may get a new one each time."""
        is_plain = type(other) is type(self) is OptimizerGroup
        return other.optimizers == self.optimizers if is_plain else other is self

    def __hash__(self) -> int:
        return hash(self.optimizers)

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


hint_class(Optimizer, OPTIMIZER)
