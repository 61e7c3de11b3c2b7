"""The base class of the layers in this package. A user's own model needs none."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypedDict

from minitensor.base.mesh import DeviceLike
from minitensor.dtype import DTypeLike, dtypes, to_dtype
from minitensor.errors import DTypeError
from minitensor.nn.hints import LAYER
from minitensor.runtime.device import Device
from minitensor.tensor import Tensor
from minitensor.tensor.hints import hint_class
from minitensor.tensor.spellings import Spellings


class TensorOptions(TypedDict):
    """What a layer makes its weights with."""

    device: DeviceLike
    dtype: DTypeLike


def tensor_options(layer: object, device: DeviceLike, dtype: DTypeLike | None) -> TensorOptions:
    wanted = dtypes.default_float if dtype is None else to_dtype(dtype)
    if not dtypes.is_float(wanted):
        raise DTypeError(f"{type(layer).__name__}: weights are floats, not {wanted}")
    return {"device": device, "dtype": wanted}


def _noting_arguments(init: Callable[..., None]) -> Callable[..., None]:
    spellings, signature = Spellings(init), inspect.signature(init)
    # The first two may change later, so they are read from the weights.
    hidden = {"device", "dtype", "self", *spellings.meanings}

    @functools.wraps(init)
    def noted(self: Layer, *args: Any, **kwargs: Any) -> None:
        spellings.resolve(type(self).__name__, (self, *args), kwargs)
        init(self, *args, **kwargs)
        call = signature.bind(self, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments.items()
        self._arguments = ", ".join(f"{name}={x!r}" for name, x in given if name not in hidden)

    return noted


class Layer:
    """A callable that holds weights. It prints as the call that made it.

    >>> nn.Linear(3, 5, dtype="float16")
    Linear(in_features=3, out_features=5, bias=True, dtype=dtypes.float16)
    """

    _arguments = "..."  # for one that an earlier version pickled

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls) and cls.__module__.startswith(f"{__package__}."):
            cls.__init__ = _noting_arguments(cls.__init__)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        shown = [self._arguments]
        if (
            weight := next((x for x in vars(self).values() if type(x) is Tensor), None)
        ) is not None:
            if weight.device != Device.DEFAULT:
                shown.append(f"device={weight.device!r}")
            if weight.is_floating_point() and weight.dtype is not dtypes.default_float:
                shown.append(f"dtype={weight.dtype}")
        return f"{type(self).__name__}({', '.join(shown)})"


hint_class(Layer, LAYER)
