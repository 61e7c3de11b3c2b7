"""Operators that make tensors from shapes and numbers, or at random.

Random ones draw from our own generator, so `Tensor.manual_seed` fixes them and `seed` does not.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minitensor.dtype import DType, dtypes
from minitensor.nn.onnx.registry import Read, operator
from minitensor.nn.onnx.values import Array, Host, Value, as_tensor, constant, shape_of
from minitensor.tensor import Tensor

_ZERO = np.zeros((), np.float32)


@operator("Constant")
def _constant() -> None:
    """It is here for its name: the reader keeps the value, and makes no node."""


@operator("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Host:
    return Host(np.array(shape_of(x)[start:end], np.int64))


@operator("Size")
def size(x: Value) -> Host:
    return Host(np.array(math.prod(shape_of(x)), np.int64))


def _host_full(shape: list[int], *, value: Array = _ZERO) -> Array:
    return np.full(shape, value.reshape(()))


@operator("ConstantOfShape", host=_host_full, grows=True)
def constant_of_shape(shape: list[int], *, value: Array = _ZERO) -> Tensor:
    if min(shape, default=0) < 0:
        raise ValueError("a size is negative")
    return constant(value.reshape(())).expand(shape)


def _steps(bounds: tuple[Value, ...], read: Read) -> tuple[Any, Any, int, DType]:
    """The first value, the step, the count and the dtype."""
    start, limit, delta = (read(x).item() for x in bounds)
    count = (
        -((start - limit) // delta) if type(delta) is int else math.ceil((limit - start) / delta)
    )
    return start, delta, max(count, 0), as_tensor(bounds[0]).dtype


def _host_range(*bounds: Value, read: Read, stash_type: int = 1) -> Array | None:
    if not all(isinstance(x, Host) and x.array.dtype.kind == "i" for x in bounds):
        return None
    start, delta, count, dtype = _steps(bounds, read)
    return np.array(np.arange(count) * delta + start, dtype.name)


@operator("Range", host=_host_range, grows=True)
def arange(start: Value, limit: Value, delta: Value, *, read: Read, stash_type: int = 1) -> Tensor:
    first, step, count, dtype = _steps((start, limit, delta), read)
    wide = dtypes.float32 if dtype.kind == "float" and dtype.itemsize < 4 else dtype
    steps = Tensor.arange(count, dtype=wide, requires_grad=False)
    return (steps if (first, step) == (0, 1) else steps * step + first).cast(dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: DType | None = None, k: int = 0) -> Tensor:
    rows, columns = (Tensor.arange(n) for n in x.shape)
    return (columns - rows.unsqueeze(1)).eq(k).cast(dtype or x.dtype)


@operator("RandomNormal")
def random_normal(
    *,
    shape: list[int],
    dtype: DType = dtypes.float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    return Tensor.normal(shape, mean=mean, std=scale, dtype=dtype)


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    return Tensor.normal(x.shape, mean=mean, std=scale, dtype=dtype or x.dtype)


@operator("RandomUniform")
def random_uniform(
    *,
    shape: list[int],
    dtype: DType = dtypes.float32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    return Tensor.uniform(shape, low=low, high=high, dtype=dtype)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, dtype: DType | None = None, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Tensor:
    return Tensor.uniform(x.shape, low=low, high=high, dtype=dtype or x.dtype)


@operator("Bernoulli")
def bernoulli(x: Tensor, *, dtype: DType | None = None, seed: float = 0.0) -> Tensor:
    return (Tensor.rand(x.shape, dtype=dtypes.float32) < x).cast(dtype or x.dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: DType = dtypes.int32, sample_size: int = 1, seed: float = 0.0
) -> Tensor:
    return logits.softmax().multinomial(sample_size, replacement=True).cast(dtype)


@operator("Dropout")
def dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """The file says whether it trains, whatever `Tensor.training` is."""
    if not training_mode or not ratio:
        return x, Tensor.full(x.shape, True)
    kept = Tensor.rand(x.shape, dtype=dtypes.float32, requires_grad=False) >= ratio
    return kept.where(x * (1 / (1 - ratio)), 0), kept
