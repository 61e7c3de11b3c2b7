"""`fully_shard` and `recompute`: FSDP and activation checkpointing, which trade time for memory.

Both only wrap values in a CALL that asks for rematerialization. The backward pass then gathers a
weight again, or computes an activation again, instead of keeping it from the forward pass.

    fully_shard:  x @ w   becomes   x @ CALL(RESHARD(w: S(0), R), w)
    recompute:    f(x)    becomes   CALL(f(x), x)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from minitensor.base.mesh import (
    DeviceLike,
    Mesh,
    Placement,
    Replicate,
    Shard,
    Sharding,
    describe,
    to_mesh,
)
from minitensor.dtype import DType, DTypeLike, to_dtype
from minitensor.errors import DTypeError, ShardingError
from minitensor.nn.state import get_state_dict
from minitensor.tensor import Tensor
from minitensor.tensor.gathered_param import GatheredParam
from minitensor.trace.tree import Recomputed, map_tensors, tensors_in
from minitensor.uop.node import UOp, capacity
from minitensor.uop.records import Callee, Remat
from minitensor.uop.tensors import call

P = ParamSpec("P")
T = TypeVar("T")


def _axes(mesh: Mesh, axis: str | None) -> list[int]:
    if axis is not None and axis not in mesh.names:
        raise ShardingError(f"fully_shard: {mesh} has no axis named {axis!r}")
    return list(range(len(mesh.shape))) if axis is None else [mesh.names.index(axis)]


def _gathered_placements(key: str, tensor: Tensor, mesh: Mesh, axes: list[int]) -> list[Placement]:
    """Whole along `axes`, and along the others as it is now."""
    held = tensor._sharding()
    if held.mesh != mesh:
        if len(axes) < len(mesh.shape) and any(isinstance(p, Shard) for p in held.placements):
            raise ShardingError(
                f"fully_shard: {key} is split over {describe(held.mesh)}, not {mesh}"
            )
        return [Replicate()] * len(mesh.shape)
    return [Replicate() if axis in axes else p for axis, p in enumerate(held.placements)]


def _stored_placements(
    shape: tuple[int, ...], used: list[Placement], mesh: Mesh, axes: list[int]
) -> list[Placement]:
    """Splits the first axis that is free and divides evenly, or else the best there is."""
    parts = capacity([mesh.shape[axis] for axis in axes])
    if not shape or parts == 1:
        return used

    def flaws(dim: int) -> tuple[bool, int]:
        return Shard(dim) in used, -shape[dim] % parts * capacity(shape) // max(shape[dim], 1)

    split = Shard(min(range(len(shape)), key=flaws))
    return [split if axis in axes and mesh.shape[axis] > 1 else p for axis, p in enumerate(used)]


def _travel_dtype(tensor: Tensor, wanted: DType | None) -> DType | None:
    """What is not trained may be a statistic or a table of angles, which rounding would ruin."""
    return wanted if tensor.is_floating_point() and tensor.requires_grad is not False else None


def fully_shard(
    model: T,
    devs_or_mesh: DeviceLike,
    axis: str | None = None,
    param_dtype: DTypeLike | None = None,
) -> T:
    """Splits a model's tensors, and so their gradients and optimizer state, in place.

    Each is gathered just before an op reads it, forward and again backward. `axis` names the mesh
    axis to split along; placements along the others stay, so apply tensor parallelism first.
    With `param_dtype`, weights that are not frozen are rounded to that before they travel.

    >>> layer = fully_shard(nn.Linear(4, 6), ("LLVM:0", "LLVM:1"))
    >>> layer.weight.placement, layer(Tensor.ones(4)).placement
    ((Shard(dim=0),), (Replicate(),))
    """
    mesh, dtype = to_mesh(devs_or_mesh), None if param_dtype is None else to_dtype(param_dtype)
    if dtype is not None and dtype.kind != "float":
        raise DTypeError(f"fully_shard: param_dtype must be a float, not {dtype}")
    axes = _axes(mesh, axis)
    used = {x: _gathered_placements(key, x, mesh, axes) for key, x in get_state_dict(model).items()}
    if not used:
        raise ShardingError(f"fully_shard: {model!r:.60} has no tensors")
    for tensor, placements in used.items():
        shape: Any = tensor.shape
        tensor._move(Sharding.even(mesh, _stored_placements(shape, placements, mesh, axes), shape))
        tensor._cell.gathered = GatheredParam(
            Sharding.even(mesh, placements, shape), _travel_dtype(tensor, dtype)
        )
    return model


def recompute(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, with what it computes from its tensor arguments computed again in the backward pass.

    Its Python code runs once, so dropout keeps its masks and statistics are updated once.

    >>> x = Tensor([0.0, 1.0], requires_grad=True)
    >>> recompute(lambda x: x.square().square())(x).sum().gradient(x)[0].tolist()
    [0.0, 4.0]
    """
    if not callable(fn):
        raise DTypeError(f"recompute: needs a function or a layer, got {fn!r:.60}")
    return _Recomputed(fn)


def _nodes(given: list[Tensor]) -> tuple[UOp, ...]:
    return tuple(dict.fromkeys(x.uop for x in given if x.uop.device is not None))


def _is_data(tensor: Tensor) -> bool:
    return tensor._own.gathered is None and not tensor._own.is_leaf


class _Recomputed(Recomputed):
    """It has the attributes of the layer that it wraps, so a state dict keeps its keys."""

    __slots__ = ("__weakref__", "__wrapped__")

    def __init__(self, fn: Callable[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", fn)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recomputed, (self.__wrapped__,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The weights in an object, such as a method's `self`, are kept anyway and are no inputs.
        inside = tensors_in((args, kwargs))
        given = tensors_in((args, kwargs), objects=False)
        given += [x for x in inside if x._own.keeps_history]
        inputs = _nodes(given) or _nodes([x for x in inside if _is_data(x)])

        def marked(result: Tensor) -> Tensor:
            node = result.uop
            if (
                not result._own.keeps_history
                or node in inputs
                or not inputs
                or node.device != inputs[0].device
            ):
                return result
            return result._result(call(node, inputs, Callee(remat=Remat.INSIDE)))

        return map_tensors(marked, self.__wrapped__(*args, **kwargs))
