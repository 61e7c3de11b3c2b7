"""How a Python number or a `Variable` meets a tensor's dtype.

A number takes the dtype of the tensor beside it. Where that dtype cannot hold it, an op computes
in one that can and converts the result: for uint8, `x % 256` is `x` and `x < 300` is true. An
integer that would itself have to be stored, as by `full` or `where`, is refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from minitensor.dtype import (
    DType,
    Scalar,
    accumulator_dtype,
    dtypes,
    promote,
    scalar_dtype,
)
from minitensor.errors import DTypeError
from minitensor.uop.node import Operand, UOp

RANK = {"bool": 0, "uint": 1, "int": 1, "float": 2}
_TINY, _HUGE = 2.0**-126, (2 - 2.0**-23) * 2.0**127  # the ends of float32's normal numbers
_EXACT_IN_16_BITS = 256  # bfloat16 has every integer up to here


def is_number(x: Operand) -> bool:
    return not isinstance(x, UOp) or x.dtype is dtypes.index


def is_ordinary(x: object) -> bool:
    """Whether `x` is a Python number that float32 holds with all of its precision."""
    return (type(x) is float or type(x) is int) and (_TINY <= abs(x) <= _HUGE or x == 0)


def extent(x: Operand) -> tuple[Scalar, Scalar]:
    """The least and the greatest value that an operand can have."""
    if not isinstance(x, UOp):
        return x, x
    return (x.vmin, x.vmax) if x.dtype is dtypes.index else (x.dtype.min, x.dtype.max)


def holds(dtype: DType, x: Operand) -> bool:
    """Whether every value of `x` converts without wrapping round or becoming zero or infinite."""
    if dtypes.is_int(dtype):
        return all(dtype.min - 1 < n < dtype.max + 1 for n in extent(x))
    finite = (n for n in set(extent(x)) if 0 < abs(n) < math.inf)
    return all(0 < abs(UOp.const(n, dtype).arg) < math.inf for n in finite)


def result_dtype(operands: Sequence[Operand]) -> DType:
    """The tensors' dtypes promoted. A number counts only if it is of a higher kind."""
    dtype, numbers = dtypes.bool, []
    for x in operands:
        if isinstance(x, UOp) and x.dtype is not dtypes.index:
            dtype = promote(dtype, x.dtype)
        else:
            numbers.append(x)
    for x in numbers if dtype.kind != "float" else ():
        weak = dtypes.default_int if isinstance(x, UOp) else scalar_dtype(x)
        dtype = weak if RANK[weak.kind] > RANK[dtype.kind] else dtype
    return dtype


def _has_large_integers(x: Operand) -> bool:
    return any(isinstance(n, int) and abs(n) > _EXACT_IN_16_BITS for n in extent(x))


def working_dtype(dtype: DType, operands: Sequence[Operand]) -> DType:
    """The dtype in which to compute a result of `dtype`, so that the operands keep their values."""
    numbers = list(filter(is_number, operands))
    if dtype.kind != "float":
        fits = dtype.itemsize == 8 or all(holds(dtype, x) for x in numbers)
        return dtype if fits else dtypes.int64
    sizes = (abs(n) for x in numbers for n in extent(x))
    if any(0 < size < _TINY or _HUGE < size < math.inf for size in sizes):
        return dtypes.float64
    return accumulator_dtype(dtype) if numbers or any(map(_has_large_integers, operands)) else dtype


def comparison_dtype(operands: Sequence[Operand]) -> DType:
    """Like `working_dtype`, but a float is rounded as the tensor was, so `x == 0.1` can hold."""
    dtype = result_dtype(operands)
    fits = all(holds(dtype, x) for x in operands if is_number(x))
    is_plain = fits and not any(map(_has_large_integers, operands))
    return dtype if is_plain else working_dtype(dtype, operands)


def require_held(name: str, x: Operand, dtype: DType) -> None:
    """Refuses a number that an integer dtype cannot hold. A float dtype rounds, to infinity too."""
    if not dtypes.is_int(dtype) or not is_number(x) or holds(dtype, x):
        return
    # A Variable's present value decides, and a jitted function asks again at each call.
    if isinstance(x, UOp) and x >= dtype.min and x <= min(dtype.max, x.vmax):
        return
    raise DTypeError(
        f"{name}: {x} does not fit {dtype}, which holds {dtype.min} to {dtype.max}. "
        "Use a wider dtype."
    )


def converted(name: str, x: Operand, dtype: DType) -> UOp:
    """An operand as a node of `dtype`. A number must fit."""
    require_held(name, x, dtype)
    return x.cast(dtype) if isinstance(x, UOp) else UOp.const(x, dtype)


def as_limit(x: Operand, dtype: DType, is_upper: bool) -> Operand:
    """A limit that no integer of `dtype` reaches, as the end of that dtype's range."""
    if not dtypes.is_int(dtype):
        return x
    low, high = extent(x)
    if is_upper and high > dtype.max:
        return x.minimum(dtype.max) if isinstance(x, UOp) else dtype.max
    if not is_upper and low < dtype.min:
        return x.maximum(dtype.min) if isinstance(x, UOp) else dtype.min
    return x
