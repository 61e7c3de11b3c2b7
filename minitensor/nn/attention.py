"""`MultiheadAttention`, with PyTorch's arguments and state-dict keys."""

from __future__ import annotations

import math

from minitensor.base.mesh import DeviceLike
from minitensor.dtype import DTypeLike, dtypes
from minitensor.errors import DTypeError, ShapeError
from minitensor.nn.layer import Layer, tensor_options
from minitensor.nn.layers import Linear
from minitensor.tensor import Tensor
from minitensor.tensor.options import FLAG, FRACTION, POSITIVE_COUNT, require
from minitensor.uop.node import Shape


def _as_bias(name: str, mask: Tensor, shapes: dict[Shape, Shape]) -> Tensor:
    """What a mask adds to the scores. `shapes` gives four axes to each shape that it may have."""
    if mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ShapeError(f"MultiheadAttention: {name} has shape {mask.shape}, not {wanted}")
    if dtypes.is_int(mask.dtype):
        raise DTypeError(f"MultiheadAttention: {name} holds bools or floats, not {mask.dtype}")
    mask = mask.reshape(shapes[mask.shape])
    return mask.where(-math.inf, 0.0) if mask.dtype is dtypes.bool else mask


class MultiheadAttention(Layer):
    """Projects queries, keys and values, attends in each head, and projects the result.

    Inputs are (length, batch, features), or (batch, length, features) with `batch_first`, or have
    no batch. A call returns `(output, None)`, since the weights are never stored. As in PyTorch's
    layer, a bool mask is true where a key is hidden. `is_causal` needs no mask beside it.

    >>> x = Tensor.ones(2, 5, 8)
    >>> MultiheadAttention(8, 2, batch_first=True)(x, x, x, is_causal=True)[0].shape
    (2, 5, 8)
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        kdim, vdim = (embed_dim if n is None else n for n in (kdim, vdim))
        require(
            self, POSITIVE_COUNT, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim
        )
        require(self, FRACTION, dropout=dropout)
        require(self, FLAG, bias=bias, add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn)
        require(self, FLAG, batch_first=batch_first)
        if embed_dim % num_heads:
            raise ShapeError(f"MultiheadAttention: {num_heads} heads do not divide {embed_dim}")
        self.embed_dim, self.num_heads, self.kdim, self.vdim = embed_dim, num_heads, kdim, vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self.head_dim = embed_dim // num_heads
        options = tensor_options(self, device, dtype)

        def weight(rows: int, columns: int) -> Tensor:
            return Tensor.glorot_uniform(rows, columns, requires_grad=True, **options)

        def extra_row() -> Tensor:
            return Tensor.normal(
                1, 1, embed_dim, std=embed_dim**-0.5, requires_grad=True, **options
            )

        self.in_proj_weight = weight(3 * embed_dim, kdim) if kdim == vdim == embed_dim else None
        if self.in_proj_weight is None:
            self.q_proj_weight = weight(embed_dim, embed_dim)
            self.k_proj_weight = weight(embed_dim, kdim)
            self.v_proj_weight = weight(embed_dim, vdim)
        self.in_proj_bias = (
            Tensor.zeros(3 * embed_dim, requires_grad=True, **options) if bias else None
        )
        self.bias_k, self.bias_v = (extra_row() if add_bias_kv else None for _ in range(2))
        self.out_proj = Linear(embed_dim, embed_dim, False, **options)
        self.out_proj.bias = (
            Tensor.zeros(embed_dim, requires_grad=True, **options) if bias else None
        )

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        q, k, v = map(self._batch_first, self._projected(query, key, value))
        if q.shape[0] != k.shape[0]:
            raise ShapeError(
                f"MultiheadAttention: query {query.shape}, key {key.shape}: two batches"
            )
        (batch, queries), keys, heads = q.shape[:2], k.shape[1], self.num_heads
        biases = []
        if attn_mask is not None:
            shapes: dict[Shape, Shape] = {(queries, keys): (1, 1, queries, keys)}
            shapes[batch * heads, queries, keys] = (batch, heads, queries, keys)
            biases.append(_as_bias("attn_mask", attn_mask, shapes))
        if key_padding_mask is not None:
            shapes = {(batch, keys) if query.ndim == 3 else (keys,): (batch, 1, 1, keys)}
            biases.append(_as_bias("key_padding_mask", key_padding_mask, shapes))
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if is_causal and k.shape[1] != keys:  # every query sees the keys that were added
            biases.append(Tensor.full((queries, keys), -math.inf).triu(1))
            is_causal = False
        mask = sum(biases[1:], biases[0]).pad((0, k.shape[1] - keys)) if biases else None
        q, k, v = (
            x.unflatten(2, (heads, self.embed_dim // heads)).transpose(1, 2) for x in (q, k, v)
        )
        y = q.scaled_dot_product_attention(k, v, mask, self.dropout, is_causal)
        y = y.transpose(1, 2).flatten(2)
        return self.out_proj(y[0] if query.ndim == 2 else self._batch_first(y)), None

    def _batch_first(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        inputs, widths = (query, key, value), (self.embed_dim, self.kdim, self.vdim)
        fits = query.ndim == key.ndim in (2, 3) and key.shape[:-1] == value.shape[:-1]
        if not fits or tuple(x.shape[-1] for x in inputs) != widths:
            raise ShapeError(
                f"MultiheadAttention: query {query.shape}, key {key.shape} and value {value.shape} "
                f"do not fit each other, or the widths {widths}"
            )
        if self.in_proj_weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key is value:
            return query.linear(self.in_proj_weight.T, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [x.linear(w.T, b) for x, w, b in zip(inputs, weights, biases, strict=True)]

    def _extended(self, x: Tensor, row: Tensor | None) -> Tensor:
        """Keys or values, with the rows that `add_bias_kv` and `add_zero_attn` ask for."""
        x = x if row is None else x.cat(row.cast(x.dtype).expand(x.shape[0], 1, -1), dim=1)
        return x.pad((0, 0, 0, 1)) if self.add_zero_attn else x
