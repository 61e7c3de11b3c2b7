"""State dicts: finds the tensors in a model by their dotted names, and loads values into them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from minitensor.dtype import DTypeLike, dtypes, to_dtype
from minitensor.engine.values import packing_of
from minitensor.errors import CheckpointError, DTypeError
from minitensor.helpers import dedup
from minitensor.nn.checkpoint import safe_load, safe_load_metadata, safe_save
from minitensor.nn.gguf_format import gguf_load
from minitensor.nn.packed import with_dtype
from minitensor.nn.torch_format import torch_load
from minitensor.tensor import Tensor, cell
from minitensor.trace.tree import walk
from minitensor.uop.tensors import anywhere

__all__ = [
    "cast",
    "get_parameters",
    "get_state_dict",
    "gguf_load",
    "load_state_dict",
    "safe_load",
    "safe_load_metadata",
    "safe_save",
    "torch_load",
]

_Model = TypeVar("_Model")


def get_state_dict(obj: Any, prefix: str = "") -> dict[str, Tensor]:
    """The live tensors in attributes, lists and dicts, by their dotted path.

    >>> list(get_state_dict({"layers": [nn.Linear(2, 3)]}))
    ['layers.0.weight', 'layers.0.bias']
    """
    return {
        (prefix + "".join(f"{link.key}." for link in path)).removesuffix("."): tensor
        for path, tensor in walk(obj, aliases=True)
    }


def get_parameters(obj: Any) -> list[Tensor]:
    """The tensors of `get_state_dict`, frozen ones included, each once."""
    return dedup(get_state_dict(obj).values())


def cast(model: _Model, dtype: DTypeLike) -> _Model:
    """Casts the floating tensors of a model in place, with their gradients, and returns the model.

    They keep their identity and their placement. Do it before making an optimizer.

    >>> cast(nn.Linear(2, 3), dtypes.bfloat16).weight.dtype
    dtypes.bfloat16
    """
    if not dtypes.is_float(wanted := to_dtype(dtype)):
        raise DTypeError(f"cast: needs a floating-point dtype, got {wanted}")
    for weight in get_parameters(model):
        for x in (weight, weight.grad):
            if x is not None and x.is_floating_point() and x.dtype is not wanted:
                x.replace(with_dtype(x.detach(), wanted))
    return model


def load_state_dict(
    model: Any,
    state_dict: dict[str, Any],
    strict: bool = True,
    verbose: bool = True,
    consume: bool = False,
    realize: bool = True,
) -> list[Tensor]:
    """Writes tensors or arrays into the model's tensors, which keep their dtype and placement.

    With `strict`, each of them needs a value; extra values are ignored. Without it, there is a
    warning if no key matches. After an error the model is as it was. `consume` removes what was
    loaded from `state_dict`. Nothing is printed, whatever `verbose` is. Returns the tensors that
    were written. A quantized value stays packed, and freezes the tensor that gets it.
    """
    if not isinstance(state_dict, Mapping):
        raise CheckpointError(f"load_state_dict: needs a dict of tensors, got {state_dict!r:.60}")
    targets = get_state_dict(model)
    # A tensor that is shared between layers needs a value under only one of its names.
    # BatchNorm's count changes no result, and many checkpoints lack it.
    covered = {
        id(tensor)
        for key, tensor in targets.items()
        if key in state_dict or key.endswith("num_batches_tracked")
    }
    missing = [key for key, tensor in targets.items() if id(tensor) not in covered]
    if strict and missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"load_state_dict: no value for {missing[0]!r}{more}")
    if missing and not any(key in state_dict for key in targets):
        warnings.warn(
            "load_state_dict: nothing is loaded, because no key matches. The model's keys start "
            f"with {list(targets)[:3]}, and the given ones with {list(state_dict)[:3]}",
            stacklevel=2,
        )
    values = {}
    for key in (key for key in targets if key in state_dict):
        value, target = state_dict[key], targets[key]
        if hasattr(value, "__dlpack__") and not isinstance(value, Tensor | np.ndarray):
            value = Tensor.from_dlpack(value)
        if not isinstance(value, Tensor | np.ndarray | np.generic):
            raise CheckpointError(
                f"load_state_dict: {key!r} is a {type(value).__name__}, not a tensor"
            )
        # Counters are stored as scalars by some and with shape (1,) by others.
        if value.shape != target.shape and {value.shape, target.shape} != {(), (1,)}:
            raise CheckpointError(
                f"load_state_dict: {key!r} has shape {value.shape}, the model {target.shape}"
            )
        # Taken now, in case the values are the model's own tensors in another order.
        value = value.detach() if isinstance(value, Tensor) else Tensor(value, target.uop.device)
        if packing_of(value._stored):
            value = with_dtype(value, target.dtype)
        value = value.reshape(target.shape).shard_like(target).cast(target.dtype)
        # A tensor that had no device must still fit beside any other.
        has_device = target.uop.device is not None or packing_of(value._stored)
        values[key] = value if has_device else Tensor(anywhere(value.uop))
    if realize:  # before any write, because reading a file can fail
        cell.realize([value._cell for value in values.values()])
    if consume:
        for key in values:
            del state_dict[key]
    for key in (key for key, value in values.items() if packing_of(value._stored)):
        targets[key].requires_grad_(False)
    return [targets[key].assign(value) for key, value in values.items()]
