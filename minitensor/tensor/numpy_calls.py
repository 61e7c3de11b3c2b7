"""NumPy's functions on tensors: `np.mean(x)` and `np.exp(x)` read `x`, and give NumPy's result.

Left alone, NumPy would call our method of the same name with arguments that only its own takes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor.errors import DTypeError
from minitensor.tensor.core import Core

# NumPy runs `array + x` as `np.add(array, x)`. The result must be a tensor, as that of `x + array`.
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
}
_MIRRORED: dict[np.ufunc, str] = {
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}
_NEED_ONLY_THE_SHAPE = (np.shape, np.ndim, np.size)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item) for item in value)
    return change(value)


def _read_only(value: Any) -> Any:
    """A write to the copy would be lost, so NumPy is made to refuse it."""
    if not isinstance(value, Core):
        return value
    array = value.numpy()
    array.flags.writeable = False
    return array


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value


def call_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _NEED_ONLY_THE_SHAPE and args:
        sizes = [size if isinstance(size, int) else size.val for size in args[0].shape]
        return function(np.broadcast_to(0, sizes), *args[1:], **kwargs)
    args, kwargs = _mapped(_read_only, args), {k: _mapped(_read_only, v) for k, v in kwargs.items()}
    # An array's own handler does not come back here for a tensor in some other container.
    return _mapped(_writable, np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs))


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    written = inputs[:1] if method == "at" else kwargs.get("out", ())
    if any(isinstance(x, Core) for x in written):
        raise DTypeError(f"np.{ufunc.__name__} cannot write into a tensor; use assign()")
    if (
        method == "__call__"
        and not kwargs
        and isinstance(left := inputs[0], np.ndarray | np.generic)
    ):
        if ufunc in _REFLECTED:
            return getattr(inputs[1], _REFLECTED[ufunc])(left)
        if ufunc in _MIRRORED:  # before it compares a scalar, NumPy makes an array of it
            return getattr(inputs[1], _MIRRORED[ufunc])(np.asarray(left)[()])

    def read(value: Any) -> Any:
        return value.numpy() if isinstance(value, Core) else value

    return getattr(ufunc, method)(*map(read, inputs), **{k: read(v) for k, v in kwargs.items()})
