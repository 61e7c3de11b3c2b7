"""Layer normalization, batch normalization and dropout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Self

from minitensor.base.settings import TRAINING
from minitensor.dtype import accumulator_dtype, dtypes, promote
from minitensor.tensor.arguments import as_axes
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.options import FLAG, FRACTION, FROM_ZERO, require
from minitensor.tensor.spellings import same_as


class Normalization(OpsMixin):
    def layernorm(
        self,
        axis: int | Sequence[int] = -1,
        eps: float = 1e-5,
        *,
        dim: int | Sequence[int] = same_as("axis"),
    ) -> Self:
        """Zero mean and unit variance along the axes."""
        require("layernorm", FROM_ZERO, eps=eps)
        return self._standardized(axis, eps)

    def batchnorm(
        self,
        weight: Self | None,
        bias: Self | None,
        mean: Self,
        invstd: Self,
        axis: int | Sequence[int] = 1,
        *,
        dim: int | Sequence[int] = same_as("axis"),
    ) -> Self:
        """`(self - mean) * invstd * weight + bias`, where those four run along `axis`."""
        axes = as_axes("batchnorm", axis, self.shape)
        shape = [size if at in axes else 1 for at, size in enumerate(self.shape)]
        given = (t.dtype for t in (self, weight, bias, mean, invstd) if t is not None)
        dtype = functools.reduce(promote, given)
        x = (self.cast(accumulator_dtype(dtype)) - mean.reshape(shape)) * (
            invstd if invstd.ndim == self.ndim else invstd.reshape(shape)
        )
        x = x if weight is None else x * weight.reshape(shape)
        return (x if bias is None else x + bias.reshape(shape)).cast(dtype)

    def dropout(self, p: float = 0.5, training: bool | None = None) -> Self:
        """In training mode, zeroes each element with probability `p` and scales up the rest.

        If `training` is given, it decides, and not the thread's mode.
        """
        require("dropout", FRACTION, p=p)
        require("dropout", FLAG, training=training)
        if p == 0 or training == 0:
            return self.clone()
        if not (training or TRAINING):
            return self.clone()._in_eval_mode("dropout")
        kept = self.rand(self.shape, dtype=dtypes.float32, requires_grad=False) >= p
        return kept.where(self * (1 / (1 - p) if p < 1 else 0.0), 0)
