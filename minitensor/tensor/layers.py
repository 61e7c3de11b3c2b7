"""Pooling, normalisation, dropout and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from minitensor.config import TRAINING
from minitensor.dtype import dtypes
from minitensor.errors import ShapeError
from minitensor.tensor.data import as_axes, per_axis, static
from minitensor.tensor.elementwise import floating
from minitensor.tensor.linear import Linear, Sizes, windows_over
from minitensor.tensor.reduce import first_position, positions, wide_float
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Window


def _max_pool_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    """All of it goes to each window's first maximum, as in PyTorch."""
    windows, first = y.src[1:]
    inside = [axis for axis, size in enumerate(y.shape) if size != windows.shape[axis]]
    chosen = positions(windows, inside).eq(first.expand(windows.shape))
    return chosen.where(g.expand(windows.shape), 0.0), None


class Layers(Linear):
    def _pool_windows(
        self,
        name: str,
        kernel_size: Sizes,
        stride: Sizes | None,
        dilation: Sizes,
        padding: Sizes,
        ceil_mode: bool,
    ) -> tuple[list[Window], list[Window]]:
        """The windows as asked for, and with the room at the end that `ceil_mode` adds."""
        count = len(kernel_size) if isinstance(kernel_size, tuple | list) else 2
        sizes = per_axis(f"{name}: kernel_size", kernel_size, count)
        asked = windows_over(
            name, self.shape, sizes, sizes if stride is None else stride, dilation, padding
        )

        def rounded_up(window: Window) -> Window:
            inside = window.before + static(name, self.shape[window.axis])
            last = math.ceil((inside + window.after - window.span) / window.stride) * window.stride
            # A window must start before the padding at the end.
            return window if last >= inside else window._replace(after=last + window.span - inside)

        return asked, [rounded_up(window) for window in asked] if ceil_mode else asked

    def max_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
    ) -> Self:
        """The maximum of each window over the last axes."""
        _, slid = self._pool_windows(
            "max_pool2d", kernel_size, stride, dilation, padding, ceil_mode
        )
        amounts = [None] * slid[0].axis + [(window.before, window.after) for window in slid]
        padded = self.pad(amounts, value=self.dtype.min).uop
        windows = tensors.window(padded, (w._replace(before=0, after=0) for w in slid))
        inside, plain = range(self.ndim, len(windows.shape)), windows.detach()
        best = tensors.reduce(plain, Ops.MAX, inside)
        first = first_position(plain.eq(best.expand(plain.shape)) | plain.ne(plain), inside)
        pooled = tensors.with_gradient(best, [windows, first], _max_pool_gradient)
        return self._result(pooled.reshape(pooled.shape[: self.ndim]))

    def avg_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        """The mean of each window over the last axes."""
        asked, slid = self._pool_windows(
            "avg_pool2d", kernel_size, stride, dilation, padding, ceil_mode
        )
        inside = range(-len(slid), 0)
        totals = self._result(tensors.window(self.uop.cast(wide_float(self.dtype)), slid)).sum(
            list(inside)
        )
        if all(w.before == w.after == 0 for w in slid) or (count_include_pad and asked == slid):
            return (totals / math.prod(w.size for w in slid)).cast(floating(self.dtype))
        # Count what each window covers of the tensor and, if wished, of the padding asked for.
        counted = [w if count_include_pad else w._replace(before=0, after=0) for w in asked]
        ones = tensors.full(
            tuple(c.before + self.shape[c.axis] + c.after for c in counted), 1, totals.dtype
        )
        rest = (
            w._replace(axis=n, before=w.before - c.before, after=w.after - c.after)
            for n, (w, c) in enumerate(zip(slid, counted, strict=True))
        )
        return (totals / type(self)(tensors.window(ones, rest)).sum(list(inside))).cast(
            floating(self.dtype)
        )

    def layernorm(self, axis: int | Sequence[int] = -1, eps: float = 1e-5) -> Self:
        """Zero mean and unit variance along the axes."""
        return self._standardize(axis, eps)[0]

    def batchnorm(
        self,
        weight: Self | None,
        bias: Self | None,
        mean: Self,
        invstd: Self,
        axis: int | Sequence[int] = 1,
    ) -> Self:
        """`(self - mean) * invstd * weight + bias`, where those four run along `axis`."""
        axes = as_axes("batchnorm", axis, self.shape)
        shape = [size if at in axes else 1 for at, size in enumerate(self.shape)]
        x = (self - mean.reshape(shape)) * (
            invstd if invstd.ndim == self.ndim else invstd.reshape(shape)
        )
        x = x if weight is None else x * weight.reshape(shape)
        return x if bias is None else x + bias.reshape(shape)

    def dropout(self, p: float = 0.5) -> Self:
        """In training mode, zeroes each element with probability `p` and scales up the rest."""
        if not 0 <= p <= 1:
            raise ShapeError(f"dropout: p={p} is no probability")
        if not TRAINING or p == 0:
            return self.clone()
        kept = self.rand(self.shape, dtype=dtypes.float32, requires_grad=False) >= p
        return kept.where(self * (1 / (1 - p) if p < 1 else 0.0), 0)

    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Self:
        """`softmax(self @ key.T / sqrt(width) + mask) @ value` over the last two axes.

        A bool mask is true where a key may be seen. A query that sees no key gives zeros. With
        `enable_gqa`, groups of heads share a key and a value.
        """
        asked = f"attention: query {self.shape}, key {key.shape}, value {value.shape}"
        if min(self.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
            raise ShapeError(f"{asked}: too few axes")
        if self.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
            raise ShapeError(f"{asked}: the widths or the lengths differ")
        if is_causal and attn_mask is not None:
            raise ShapeError(f"{asked}: give attn_mask or is_causal, not both")
        if enable_gqa:
            heads = static(asked, self.shape[-3])
            key, value = (
                x.repeat_interleave(heads // static(asked, x.shape[-3]), -3) for x in (key, value)
            )
        scores = self.matmul(key.transpose(-2, -1), dtype=wide_float(self.dtype))
        scores = scores * max(static(asked, self.shape[-1]), 1) ** -0.5
        if is_causal:
            attn_mask = self.ones(scores.shape[-2:], dtype=dtypes.bool, requires_grad=False).tril()
        if attn_mask is not None:
            is_bool = attn_mask.dtype is dtypes.bool
            scores = attn_mask.where(scores, -math.inf) if is_bool else scores + attn_mask
        weights = scores._softmax(-1, empty_rows=attn_mask is not None and not is_causal)
        return weights.dropout(dropout_p).cast(floating(self.dtype)) @ value
