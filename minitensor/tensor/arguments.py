"""Checks and normalises the arguments of ops: data, shapes, axes and numbers.

For example, `as_axis("sum", -1, (2, 3))` is 1. `name` is the op that an error is to name.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.dtype import FP8E4M3_MAX, DType, dtypes, from_numpy, scalar_dtype, to_numpy
from minitensor.errors import AxisError, DTypeError, IndexingError, ShapeError
from minitensor.tensor.dlpack import host_values
from minitensor.tensor.scalars import require_held
from minitensor.uop.node import Dim, Shape, UOp, as_dim, as_index, upper


def _foreign_array(data: Any) -> NDArray[Any]:
    """NumPy's own protocol can copy from any device, and DLPack knows more dtypes."""
    if hasattr(data, "__array__"):
        with contextlib.suppress(TypeError, RuntimeError):
            return np.asarray(data)
    return host_values(data)


def as_array(data: Any, dtype: DType | None) -> tuple[NDArray[Any], DType]:
    """The data as an array, and the dtype that it is to be stored in."""
    if isinstance(data, bytes | bytearray):
        dtype = dtype or dtypes.uint8
        if len(data) % dtype.itemsize:
            raise ShapeError(f"Tensor: {len(data)} bytes are no whole number of {dtype}")
        return np.frombuffer(data, to_numpy(dtype)), dtype
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        data = _foreign_array(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        if "inhomogeneous" not in str(error):  # such as a failure in reading a tensor in the list
            raise
        raise ShapeError("Tensor: the rows of a nested list differ in length") from error
    if array.dtype.kind in "OSU":
        raise DTypeError(f"Tensor: needs numbers or bools of at most 64 bits, got {data!r:.60}")
    is_python = isinstance(data, list | tuple | range) or type(data) in (bool, int, float)
    if is_python and dtype is not None and dtypes.is_int(dtype) and array.size:
        # As objects, large integers stay exact beside the floats that NumPy would make of them.
        exact = np.asarray(data, object) if array.dtype.kind == "f" else array
        for end in (exact.min(), exact.max()):
            require_held("Tensor", from_numpy_scalar(end), dtype)
    if dtype is dtypes.uint64 and array.dtype.kind == "f" and isinstance(data, list | tuple):
        array = np.asarray(data, np.uint64)  # NumPy makes floats of large beside small integers
    own = from_numpy(array.dtype)
    if is_python:
        own = scalar_dtype({"bool": False, "float": 0.0}.get(own.kind, 0))
        has_integers = dtype is None and dtypes.is_int(own) and array.size
        if has_integers and not own.min <= array.min() <= array.max() <= own.max:
            raise DTypeError(f"Tensor: the values do not fit {own}; pass dtype=dtypes.int64")
    if dtype is dtypes.fp8e4m3 and own is not dtype:  # NumPy would make NaN of what is too large
        array = np.asarray(np.clip(array.astype(np.float64), -FP8E4M3_MAX, FP8E4M3_MAX))
    return array, dtype or own


def from_numpy_scalar(value: Any) -> Any:
    """A NumPy scalar as Python's, and anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def as_number(name: str, value: Any) -> Any:
    """A Python number or a symbolic one. An array or a tensor with no axes is read."""
    if isinstance(value, UOp):
        return value
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, int | float):
        raise DTypeError(f"{name}: needs a number, got {value!r:.60}")
    return number


def as_size(name: str, size: Any) -> Dim:
    if isinstance(size, UOp) and size.dtype is dtypes.index:
        if size.vmax >= 1 << 62:
            raise ShapeError(f"{name}: no greatest value is known for the size {size!r}")
        return as_dim(size)
    try:
        return operator.index(size)
    except TypeError:
        raise ShapeError(f"{name}: a size or an axis is an integer, not {size!r}") from None


def unpack_varargs(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Accepts both `f(1, 2)` and `f((1, 2))`."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        return tuple(arguments[0])
    return tuple(arguments)


def as_shape(name: str, arguments: Sequence[Any]) -> Shape:
    shape = tuple(as_size(name, size) for size in unpack_varargs(arguments))
    if any(size < 0 for size in shape):
        raise ShapeError(f"{name}: the shape {shape} has a negative size")
    return shape


def as_axis(name: str, axis: Any, shape: Shape, extra: int = 0) -> int:
    """An axis counted from the front. A scalar has one; `extra` allows for new ones."""
    rank = max(len(shape) + extra, 1)
    position = as_size(name, axis)
    if not isinstance(position, int) or not -rank <= position < rank:
        limits = f"the axes go from {-rank} to {rank - 1}"
        raise AxisError(f"{name}: a tensor of shape {shape} has no axis {axis}; {limits}")
    return position % rank


def as_axes(name: str, axes: int | Sequence[int] | None, shape: Shape) -> tuple[int, ...]:
    """Distinct axes; all of them for None."""
    if axes is None:
        return tuple(range(len(shape)))
    found = tuple(as_axis(name, axis, shape) for axis in unpack_varargs([axes]))
    if len(set(found)) != len(found):
        raise ShapeError(f"{name}: the axes {axes} name one twice")
    return found if shape else ()


def per_axis(name: str, value: int | Sequence[int], count: int, least: int = 1) -> tuple[int, ...]:
    """One integer, or one for each of `count` axes."""
    values: tuple[Any, ...] = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    if len(values) != count or not all(
        isinstance(v, int | np.integer) and v >= least for v in values
    ):
        raise ShapeError(f"{name}: needs 1 or {count} integers of at least {least}, got {value}")
    return tuple(map(int, values))


def static_size(name: str, size: Dim) -> int:
    if isinstance(size, UOp):
        raise ShapeError(f"{name}: needs a size that is known, not the symbolic {size!r}")
    return size


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b`, both now and for the room that is kept for their greatest values."""
    return upper(a) <= upper(b) and bool(a <= b)


def has_value(size: Dim, value: int) -> bool:
    """Whether a size, symbolic or not, is now this number."""
    return size == value if isinstance(size, int) else bool(size.eq(value))


def require_within(name: str, start: Dim, stop: Dim, size: Dim) -> None:
    """A slice must fit for all values within the variables' bounds, so one kernel serves them."""
    first, count = as_index(start), as_index(stop - start)
    if first.vmin < 0 or count.vmin < 0 or not at_most(stop, size):
        raise IndexingError(f"{name}: {start!r}:{stop!r} does not stay within a size of {size!r}")


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    if len(distinct := set(shapes) - {()}) <= 1:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = set(sizes) - {1}
        if len(others) > 1:
            raise ShapeError(
                f"{name}: the shapes {' and '.join(map(str, shapes))} do not broadcast"
            )
        result.append(others.pop() if others else 1)
    return tuple(result)
