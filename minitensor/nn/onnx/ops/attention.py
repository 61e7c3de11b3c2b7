"""Attention and rotary embeddings: the standard's operators, and those of ONNX Runtime."""

from __future__ import annotations

import math
from typing import Any, Literal

from minitensor.dtype import dtypes
from minitensor.nn.onnx.ops.norms import rms_norm
from minitensor.nn.onnx.registry import MICROSOFT, operator
from minitensor.nn.onnx.values import sizes_of, widened
from minitensor.tensor import Tensor
from minitensor.tensor.ops.reduce import wide_float


def _heads(x: Tensor, count: int | None) -> Tensor:
    """(batch, length, heads * width) as (batch, heads, length, width)."""
    if x.ndim == 4:
        return x
    if not count:
        raise ValueError("inputs with three axes need the number of heads")
    return x.unflatten(2, (count, sizes_of(x)[2] // count)).transpose(1, 2)


def _merged(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """One mask for two. Each is a bool that lets a key be seen, or a float that is added."""
    if a is None or b is None:
        return b if a is None else a
    if a.dtype is dtypes.bool:
        return a & b if b.dtype is dtypes.bool else a.where(b, -math.inf)
    return b.where(a, -math.inf) if b.dtype is dtypes.bool else a + b


def _band(q: Tensor, k: Tensor, offset: Any, before: int, after: int) -> Tensor | None:
    """Query `i` sees the keys near position `i + offset`. A negative reach has no limit."""
    ahead = Tensor.arange(k.shape[2]) - (Tensor.arange(q.shape[2]).unsqueeze(1) + offset)
    return _both(None if before < 0 else ahead >= -before, None if after < 0 else ahead <= after)


def _spelled_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the scores: plain, capped, masked, and after the softmax."""
    k, v = (x.repeat_interleave(sizes_of(q)[1] // sizes_of(x)[1], 1) for x in (k, v))
    plain = q.matmul(k.transpose(2, 3), dtype=wide_float(q.dtype)) * scale
    capped = (plain / softcap).tanh() * softcap if softcap > 0 else plain
    masked: Any = _both(capped, mask)
    is_empty = masked.eq(-math.inf).all(-1, keepdim=True)
    weights = is_empty.where(0, is_empty.where(0, masked).softmax())
    return (weights @ v).cast(q.dtype), [x.cast(q.dtype) for x in (plain, capped, masked, weights)]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float = 0.0
) -> Tensor:
    if softcap > 0:
        return _spelled_out(q, k, v, mask, scale, softcap)[0]
    return q.scaled_dot_product_attention(k, v, mask, enable_gqa=True, scale=scale).cast(q.dtype)


def _default_scale(q: Tensor) -> float:
    return 1 / math.sqrt(max(sizes_of(q)[-1], 1))


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    opset: int,
    outputs: list[bool],
) -> tuple[Tensor, ...]:
    q, k, v = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    scale = _default_scale(q) if scale is None else scale
    offset: Any = 0
    if past_key is not None and past_value is not None:
        k, v, offset = past_key.cat(k, dim=2), past_value.cat(v, dim=2), past_key.shape[2]
    if mask is not None:
        is_bool = mask.dtype is dtypes.bool
        mask = mask if is_bool or mask.is_floating_point() else mask.cast(q.dtype)
        # From opset 24 on, a short mask hides the keys past its end. Before, it is broadcast.
        if opset >= 24 and mask.ndim and (short := sizes_of(k)[2] - sizes_of(mask)[-1]) > 0:
            mask = mask.pad((0, short), value=0 if is_bool else -math.inf)
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        mask = _both(mask, Tensor.arange(k.shape[2]) < lengths)
        offset = offset if past_key is not None else lengths - q.shape[2]
    band = _band(q, k, offset, left_window_size, 0 if is_causal else right_window_size)
    is_triangle = is_causal and left_window_size < 0 and lengths is None and softcap <= 0
    if is_triangle and offset in (0, sizes_of(k)[2] - sizes_of(q)[2]):
        corner: Any = "bottom_right" if offset else True  # the kernel then skips the other half
        y = q.scaled_dot_product_attention(k, v, mask, 0.0, corner, True, scale).cast(q.dtype)
    else:
        y = _attend(q, k, v, _both(mask, band), scale, softcap)
    results = (y if query.ndim == 4 else _merged(y), k, v)
    if not any(outputs[len(results) :]):
        return results
    _, scores = _spelled_out(q, k, v, _both(mask, band), scale, softcap)
    return *results, scores[qk_matmul_output_mode]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first pairs of `x`, by angles of shape (batch, length, pairs)."""
    pairs, wide = sizes_of(cos)[-1], widened(x)
    cos, sin, side = cos.unsqueeze(-3), sin.unsqueeze(-3), -1 if interleaved else -2
    a, b = (
        wide[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    )
    turned = (a * cos - b * sin).stack(a * sin + b * cos, dim=side).flatten(-2).cast(x.dtype)
    return turned if turned.shape == x.shape else turned.cat(x[..., 2 * pairs :], dim=-1)


@operator("RotaryEmbedding", frozen=(1, 2))
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: bool = False,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    pairs = (rotary_embedding_dim or sizes_of(heads)[-1]) // 2
    cos, sin = (t[..., :pairs] if positions is None else t[positions, :pairs] for t in (cos, sin))
    y = _rotated(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else _merged(y)


@operator("RotaryEmbedding", domain=MICROSOFT, frozen=(2, 3))
def runtime_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # which ONNX Runtime does not use either
) -> Tensor:
    """One position alone is that of the first token."""
    if positions.numel() == 1:
        positions = positions.reshape(1, 1) + Tensor.arange(x.shape[-2])
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or sizes_of(x)[-1] // (2 * sizes_of(cos)[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _appended(past: Tensor | None, new: Tensor, places: Tensor, total: int) -> Tensor:
    """The cache, grown to `total` if it is shorter, with each row's new entries at its places."""
    if past is None:
        past = new[:, :, :0]
    room = past.pad((0, 0, 0, max(total - sizes_of(past)[2], 0)))
    return room.scatter(2, places[:, None, :, None].expand(new.shape), new)


@operator("GroupQueryAttention", domain=MICROSOFT, frozen=(7, 8))
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    """The cache grows to `total`, or is a longer buffer that is written in its middle."""
    if key is None or value is None:
        packed = _heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = packed.split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    if q_norm is not None and k_norm is not None:
        q, k = (rms_norm(x, w, epsilon=qk_norm_epsilon)[0] for x, w in ((q, q_norm), (k, k_norm)))
    length = sizes_of(q)[2]
    # A first prompt starts at zero, and a shorter row of it is padded on the right.
    start = (last_positions.reshape(-1, 1) + 1 - length) * int(length != total)
    places = start + Tensor.arange(length)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs the tables of cosines and sines")
        if positions is not None and length == total:
            positions = positions.flatten()[:1] + places
        at = places if positions is None else positions
        q, k = (_rotated(x, cos[at], sin[at], rotary_interleaved) for x in (q, k))
    keys, values = _appended(past_key, k, places, total), _appended(past_value, v, places, total)
    k, v = keys[:, :, :total], values[:, :, :total]
    window = local_window_size - 1 if local_window_size > 0 else -1
    mask: Any = _both(_band(q, k, start[:, None, None], window, 0), bias)
    if sinks is not None or smooth_softmax == 1:  # one more key, with this score and no value
        shape = (q.shape[0], num_heads, length)
        score = Tensor.zeros(1, dtype=q.dtype) if sinks is None else sinks.reshape(-1, 1, 1)
        mask = _both(mask, Tensor.zeros((*shape, total), dtype=q.dtype))
        mask = mask.cat(score.expand(*shape, 1), dim=-1)
        k, v = k.pad((0, 0, 0, 1)), v.pad((0, 0, 0, 1))
    return _merged(_attend(q, k, v, mask, scale or _default_scale(q), softcap)), keys, values


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Tensor, ...]:
    """`padding` is each row's number of keys, or is 1 for the keys that may be seen."""
    parts = [query, key, value]
    if bias is not None:
        width = sizes_of(query)[-1]
        biases = (bias[:width], bias[width : 2 * width], bias[2 * width :])
        parts = [x + b if x.ndim == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = (_heads(x, num_heads) for x in parts)
    mask = attention_bias
    if padding is not None:
        total = sizes_of(k)[2] + (0 if past_key is None else sizes_of(past_key)[2])
        if padding.shape == q.shape[:1]:
            padding = Tensor.arange(total) < padding.unsqueeze(1)
        seen = padding.reshape(q.shape[0], 1, -1, total).bool()
        mask = _both(mask, seen.where(0.0, mask_filter_value))
    y, *cache = attention(
        q,
        k,
        v,
        mask,
        past_key,
        past_value,
        is_causal=unidirectional,
        scale=scale or None,
        opset=23,
        outputs=[],
    )
    return _merged(y), *cache
