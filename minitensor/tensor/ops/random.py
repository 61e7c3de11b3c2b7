"""Random tensors.

An element is a function of the seed, the number of the call and its own index in the whole
tensor. So it does not depend on when it is read, or on how the tensor is split across devices.
"""

from __future__ import annotations

import math
import os
from typing import Any, Self

import numpy as np

from minitensor.base.origins import user_line
from minitensor.base.settings import this_thread
from minitensor.dtype import (
    DType,
    DTypeLike,
    accumulator_dtype,
    as_scalar,
    dtypes,
    to_dtype,
    to_numpy,
)
from minitensor.errors import DTypeError, JitError, ShapeError
from minitensor.runtime.allocator import LOCK
from minitensor.tensor.arguments import as_shape, from_numpy_scalar
from minitensor.tensor.core import Core
from minitensor.tensor.ops.creation import float_or
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.options import FROM_ZERO, require
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, capacity, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Symbol

_MASK = (1 << 64) - 1
# A variable, because as a constant the key would repeat under the JIT and defeat every cache.
_KEY = UOp(Ops.VAR, dtypes.uint64, (), Symbol("key", -(1 << 63), (1 << 63) - 1))
_PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24}


def _splitmix64(x: int) -> int:
    """SplitMix64's one-to-one mixing of 64 bits."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


class Generator:
    """Hands out a key per call."""

    def __init__(self) -> None:
        self.seed(int.from_bytes(os.urandom(8)))

    def seed(self, seed: int) -> None:
        self.state = _splitmix64(seed & _MASK)

    def key(self) -> int:
        with LOCK:
            self.state = (self.state + 0x9E3779B97F4A7C15) & _MASK
            return _splitmix64(self.state) - (1 << 63)


generator = Generator()


def new_key() -> UOp:
    key = _KEY.bind(generator.key())
    if this_thread.tracer is not None:
        this_thread.tracer.drew(key)
        key = this_thread.tracer.key_here(key)
    return key


def _bits(shape: Shape, key: UOp) -> UOp:
    counters = tensors.iota(volume(shape), dtypes.uint64).reshape(shape)
    return UOp(Ops.THREEFRY, dtypes.uint32, (counters, key))


def _wide_bits(shape: Shape, high: UOp, low: UOp) -> UOp:
    return _bits(shape, high).cast(dtypes.uint64) << 32 | _bits(shape, low).cast(dtypes.uint64)


def unit_doubles(shape: Shape, *keys: UOp) -> UOp:
    """Uniform in [0, 1), from two keys."""
    return (_wide_bits(shape, *keys) >> 11).cast(dtypes.int64).cast(dtypes.float64) * 2.0**-53


def unit_interval(name: str, shape: Shape, dtype: DType) -> UOp:
    """Uniform in [0, 1): as many bits as the dtype holds exactly, so 1 never comes out."""
    if dtype.kind != "float":
        raise DTypeError(f"{name}: needs a floating-point dtype, got {dtype}")
    if dtype in dtypes.fp8s:
        raise DTypeError(f"{name}: {dtype} is only for storage; draw float32 values and cast them")
    if dtype is dtypes.float64:
        return unit_doubles(shape, new_key(), new_key())
    whole = (_bits(shape, new_key()) >> 32 - _PRECISION[dtype]).cast(dtypes.int32)
    return (whole.cast(dtypes.float32) * 2.0 ** -_PRECISION[dtype]).cast(dtype)


def _next_float(x: float, dtype: DType, towards: float) -> float:
    scalar = to_numpy(dtype).type
    return float(np.nextafter(scalar(x), scalar(towards)))


def _uniform(shape: Shape, low: float, high: float, dtype: DType) -> UOp:
    """Floats in [low, high). Rounding may leave that range, so they are limited to it after."""
    first, last = as_scalar(low, dtype), as_scalar(high, dtype)
    if not (math.isfinite(first) and math.isfinite(last)):
        raise DTypeError(f"uniform: low={low} and high={high} must be finite in {dtype}")
    if low < high:
        first = first if first >= low else _next_float(first, dtype, math.inf)
        last = last if last < high else _next_float(last, dtype, -math.inf)
    if first > last:
        raise DTypeError(f"uniform: {dtype} has no value from low={low} up to high={high}")
    unit = unit_interval("uniform", shape, dtype).cast(accumulator_dtype(dtype))
    if high - low <= float(np.finfo(to_numpy(unit.dtype)).max):
        value = unit * (high - low) + low
    else:
        value = unit * high + (1.0 - unit) * low
    return value.maximum(first).minimum(last).cast(dtype)


def _fan_in(shape: Shape) -> int:
    return max(capacity(shape[1:]), 1)


class Random(OpsMixin):
    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Starts the random numbers afresh."""
        generator.seed(int(seed))
        if this_thread.tracer is not None:
            this_thread.tracer.drew(int(seed))

    @classmethod
    def get_rng_state(cls) -> Self:
        """The state of the random numbers, as a tensor that can go into a checkpoint."""
        if this_thread.tracer is not None:
            raise JitError(f"{user_line()}: get_rng_state is called inside a jitted function")
        return cls(generator.state.to_bytes(8, "little"), requires_grad=False)

    @staticmethod
    def set_rng_state(state: Core) -> None:
        """Goes on from a state that `get_rng_state` gave."""
        if not isinstance(state, Core) or (state.shape, state.dtype) != ((8,), dtypes.uint8):
            raise DTypeError(f"set_rng_state: needs what get_rng_state returned, got {state!r:.80}")
        generator.state = int.from_bytes(state.numpy().tobytes(), "little")

    @classmethod
    def rand(
        cls, *shape: Any, dtype: DTypeLike | None = None, contiguous: bool = True, **kwargs: Any
    ) -> Self:
        """Uniform in [0, 1). The values are the same whatever `contiguous` is."""
        return cls(unit_interval("rand", as_shape("rand", shape), float_or(dtype)), **kwargs)

    @classmethod
    def uniform(
        cls,
        *shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """Uniform from `low` up to, and not including, `high`."""
        if low > high:
            raise ShapeError(f"uniform: low={low} is above high={high}")
        sizes, wanted = as_shape("uniform", shape), float_or(dtype)
        if dtypes.is_int(wanted):
            first, end = (math.ceil(from_numpy_scalar(n)) for n in (low, high))
            return cls.randint(sizes, low=first, high=end + (low == high), dtype=wanted, **kwargs)
        drawn_as = wanted if wanted.kind == "float" else dtypes.float32
        return cls(_uniform(sizes, float(low), float(high), drawn_as).cast(wanted), **kwargs)

    @classmethod
    def normal(
        cls,
        *shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        dtype: DTypeLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """Normal with this mean and standard deviation."""
        require("normal", FROM_ZERO, std=std)
        sizes, wanted = as_shape("normal", shape), float_or(dtype)
        wide = wanted if wanted is dtypes.float64 else dtypes.float32
        # Box and Muller's transform.
        radius = ((1.0 - unit_interval("normal", sizes, wide)).log() * -2.0).sqrt()
        value = radius * (unit_interval("normal", sizes, wide) * (2 * math.pi)).alu(Ops.COS)
        value = value if (mean, std) == (0, 1) else value * float(std) + float(mean)
        return cls(value.cast(wanted), **kwargs)

    @classmethod
    def randn(cls, *shape: Any, dtype: DTypeLike | None = None, **kwargs: Any) -> Self:
        """Standard normal."""
        return cls.normal(*shape, dtype=dtype, **kwargs)

    @classmethod
    def randint(
        cls,
        *shape: Any,
        low: int = 0,
        high: int = 10,
        dtype: DTypeLike = dtypes.int32,
        **kwargs: Any,
    ) -> Self:
        """Uniform integers from `low` up to, and not including, `high`.

        PyTorch's order works too: `randint(high, shape)` and `randint(low, high, shape)`.
        """
        if len(shape) in (2, 3) and isinstance(shape[-1], tuple | list):
            if (low, high) != (0, 10):
                raise DTypeError("randint: give the range either before the shape or by name")
            (low, high), shape = (0, *shape[:-1])[-2:], shape[-1:]
        if low % 1 or high % 1:
            raise DTypeError(f"randint: low={low} and high={high} must be whole numbers")
        wanted, low, high = to_dtype(dtype), int(low), int(high)
        if not dtypes.is_int(wanted) or not wanted.min <= low < high <= wanted.max + 1:
            raise DTypeError(f"randint: [{low}, {high}) is no range of integers in {wanted}")
        # With 64 bits, the bias of the remainder is far below what a sample can show.
        bits = _wide_bits(as_shape("randint", shape), new_key(), new_key())
        drawn = bits if high - low > _MASK else bits % (high - low)
        return cls((drawn + low).cast(wanted), **kwargs)

    def rand_like(self, **kwargs: Any) -> Self:
        """`rand` with this tensor's shape, dtype and placement."""
        return self._like(self.rand, **kwargs)

    def randn_like(self, dtype: DTypeLike | None = None, **kwargs: Any) -> Self:
        """`randn` with this tensor's shape, dtype and placement."""
        return self._like(self.randn, dtype=dtype, **kwargs)

    @classmethod
    def scaled_uniform(cls, *shape: Any, **kwargs: Any) -> Self:
        """Uniform within plus or minus one over the root of the element count."""
        bound = max(capacity(as_shape("scaled_uniform", shape)), 1) ** -0.5
        return cls.uniform(*shape, low=-bound, high=bound, **kwargs)

    @classmethod
    def glorot_uniform(cls, *shape: Any, **kwargs: Any) -> Self:
        """Uniform within plus or minus `sqrt(6 / (fan_in + fan_out))`."""
        sizes = as_shape("glorot_uniform", shape)
        bound = math.sqrt(6 / (capacity(sizes[:1]) + _fan_in(sizes)))
        return cls.uniform(*shape, low=-bound, high=bound, **kwargs)

    @classmethod
    def kaiming_uniform(cls, *shape: Any, a: float = 0.01, **kwargs: Any) -> Self:
        """Uniform, with the variance that a leaky relu of slope `a` keeps."""
        bound = math.sqrt(6 / (1 + a * a) / _fan_in(as_shape("kaiming_uniform", shape)))
        return cls.uniform(*shape, low=-bound, high=bound, **kwargs)

    @classmethod
    def kaiming_normal(cls, *shape: Any, a: float = 0.01, **kwargs: Any) -> Self:
        """Normal, with the variance that a leaky relu of slope `a` keeps."""
        std = math.sqrt(2 / (1 + a * a) / _fan_in(as_shape("kaiming_normal", shape)))
        return cls.normal(*shape, std=std, **kwargs)
