"""Attention, and rotary position embeddings.

Attention is defined in primitives, and marked so that a kernel may compute it in one go.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, Self

from minitensor.autodiff.rules import sum_to
from minitensor.base.origins import warn_user
from minitensor.base.settings import TRAINING
from minitensor.dtype import dtypes, promote
from minitensor.errors import ShapeError
from minitensor.tensor.arguments import broadcast_shape, static_size
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import softmax_parts, wide_float
from minitensor.tensor.options import FLAG, FRACTION, POSITIVE, Allowed, require
from minitensor.tensor.split_operands import SequenceSplit
from minitensor.uop import tensors
from minitensor.uop.composites import composite
from minitensor.uop.node import Dim, UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Attention, Callee
from minitensor.uop.tensors import batched_dot

_CAUSAL = Allowed(
    "True, False or 'bottom_right'",
    lambda x: x == "bottom_right" if isinstance(x, str) else FLAG.admits(x),
)


def _dropped(x: UOp, form: Attention, named: dict[str, UOp]) -> UOp:
    return named["kept"].where(x * form.dropout_scale, 0.0) if "kept" in named else x


def _marked(definitions: Sequence[UOp], form: Attention, named: dict[str, UOp]) -> list[UOp]:
    operands = [named[name] for name in form.operands]
    return [
        tensors.call(value, operands, Callee(fused=form, result=position))
        for position, value in enumerate(definitions)
    ]


@composite
def _attend(*operands: UOp, form: Attention) -> UOp:
    named = dict(zip(form.operands, operands, strict=True))
    scores = batched_dot(named["query"], named["key"], "id jd ij") * form.scale
    rank, mask = len(scores.shape), named.get("mask")
    if mask is not None:
        scores = mask.where(scores, -math.inf) if mask.dtype is dtypes.bool else scores + mask
    if form.causal:
        query, key = (tensors.iota_along(scores.shape[-2:], n, dtypes.int32) for n in (0, 1))
        if form.bottom_right:
            query = query + as_index(form.lead(*scores.shape[-2:])).cast(dtypes.int32)
        scores = tensors.broadcast(key <= query, scores.shape).where(scores, -math.inf)
    weights, top, inverse = softmax_parts(scores, [rank - 1], empty_rows=True)
    out = batched_dot(_dropped(weights, form, named), named["value"], "ij je ie")
    out, top, inverse = _marked([out, top, inverse], form, named)
    return tensors.with_gradient(out, [*operands, weights, top, inverse], _gradients)


def _gradients(g: UOp, y: UOp) -> list[UOp | None]:
    out, *operands, weights, top, inverse = y.src
    form = out.arg.fused
    named = dict(zip(form.operands, operands, strict=True))
    # The mean of the weights' gradient under the weights, without a pass over all of those.
    # Where the result was rounded to 16 bits, that is kept anyway, and the wide one need not be.
    dtype = y.dtype if (given := tensors.before_cast(g)) is None else given.dtype
    mean = sum_to(g * (y.cast(dtype).cast(y.dtype) if dtype.itemsize == 2 else y), top.shape)
    by_weights = _dropped(batched_dot(g, named["value"], "ie je ij"), form, named)
    by_scores = weights * (by_weights - mean.expand(weights.shape))
    definitions = [
        batched_dot(by_scores, named["key"], "ij jd id") * form.scale,
        batched_dot(by_scores, named["query"] * form.scale, "ij id jd"),
        batched_dot(_dropped(weights, form, named), g, "ij ie je"),
    ]
    named |= {"gradient": g, "top": top, "inverse": inverse, "mean": mean}
    marked = _marked(definitions, dataclasses.replace(form, backward=True), named)
    found = dict(zip(("query", "key", "value", "mask"), (*marked, by_scores), strict=True))
    return [*map(found.get, form.operands), None, None, None]


class FusedAttention(OpsMixin):
    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool | Literal["bottom_right"] = False,
        enable_gqa: bool = False,
        scale: float | None = None,
    ) -> Self:
        """`softmax(self @ key.T * scale + mask) @ value` over the last two axes.

        `scale` is `1 / sqrt(width)` unless given. A bool mask is true where a key may be seen. With
        `is_causal`, query `i` also sees no key past `i`; with "bottom_right" the queries are the
        last ones, as when they continue a cache. A query that sees no key gives zeros. With
        `enable_gqa`, groups of heads share a key and a value. The scores are not stored, so memory
        is linear in the length, apart from a mask, its gradient, and a byte a score for dropout.
        That also holds where the sequence is split over devices.
        """
        asked = f"query {self.shape}, key {key.shape}, value {value.shape}"
        if min(self.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
            raise ShapeError(f"{asked}: too few axes")
        if self.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
            raise ShapeError(f"{asked}: the widths or the lengths differ")
        require("scaled_dot_product_attention", FRACTION, dropout_p=dropout_p)
        require("scaled_dot_product_attention", FLAG, enable_gqa=enable_gqa)
        require("scaled_dot_product_attention", _CAUSAL, is_causal=is_causal)
        if scale is None:
            scale = max(static_size(asked, self.shape[-1]), 1) ** -0.5
        elif not POSITIVE.admits(scale) or isinstance(scale, Core | UOp):
            # The kernels find the largest score before they scale it.
            options = (attn_mask, dropout_p, is_causal, enable_gqa, 1.0)
            return (self * scale).scaled_dot_product_attention(key, value, *options)
        bottom_right = isinstance(is_causal, str)
        dtype = promote(floating(self.dtype), value.dtype)
        wide, are_alike = wide_float(dtype), self.dtype is key.dtype is value.dtype
        query, mask = self.uop, None if attn_mask is None else attn_mask.uop
        given = [query, key.uop, value.uop, *([] if mask is None else [mask])]
        check_devices("scaled_dot_product_attention", *given)
        if split := SequenceSplit.of(query, key.uop, value.uop, mask is not None):
            query, mask = split.queries(query), None if mask is None else split.mask(mask)
            key, value = (x._result(split.keys(x.uop)) for x in (key, value))
        if enable_gqa:
            heads = static_size(asked, self.shape[-3])
            if any(heads % static_size(asked, x.shape[-3]) for x in (key, value)):
                raise ShapeError(f"{asked}: the query's heads do not fall into equal groups")
            key, value = (
                x.repeat_interleave(heads // static_size(asked, x.shape[-3]), -3)
                for x in (key, value)
            )
        named = {"query": query.cast(wide), "key": key.uop.cast(wide)}
        named["value"] = value.uop.cast(wide)
        scores = (
            *broadcast_shape(asked, self.shape[:-2], key.shape[:-2]),
            self.shape[-2],
            key.shape[-2],
        )
        if mask is not None:
            if dtypes.is_int(mask.dtype):
                warn_user(
                    f"scaled_dot_product_attention: a mask of {mask.dtype} is added to the "
                    "scores. Pass mask.bool() if its zeros are to hide keys, or else mask.float()."
                )
            is_bool = mask.dtype is dtypes.bool
            scores = broadcast_shape(asked, scores, mask.shape)
            named["mask"] = tensors.broadcast(mask.cast(dtypes.bool if is_bool else wide), scores)
            if scores[-2:] != (self.shape[-2], key.shape[-2]):
                raise ShapeError(f"{asked}: a mask of shape {mask.shape} does not fit")
        if TRAINING and dropout_p:
            chance = self.rand(scores, dtype=dtypes.float32, requires_grad=False)
            named["kept"] = (chance >= dropout_p).uop
        batch = broadcast_shape(asked, scores[:-2], value.shape[:-2])
        form = Attention(
            scale=float(scale),
            causal=self.shape[-2] != 1 if bottom_right else bool(is_causal),
            bottom_right=bottom_right,
            masked="mask" in named,
            drops="kept" in named,
            dropout_scale=1 / (1 - dropout_p) if dropout_p < 1 else 0.0,
            narrow=dtype if dtype is not wide and are_alike else None,
        )
        named = {name: tensors.broadcast(x, (*batch, *x.shape[-2:])) for name, x in named.items()}
        out = _attend(*(named[name] for name in form.operands), form=form).cast(dtype)
        result = self._result(split.output(out) if split else out, key, value, attn_mask)
        return result._in_eval_mode("attention's dropout") if dropout_p and not TRAINING else result

    def rotary(
        self,
        positions: Self | Sequence[int] | Dim,
        base: float = 10000.0,
        interleaved: bool = False,
        frequencies: Self | None = None,
    ) -> Self:
        """Turns pairs along the last axis of (..., length, dim), each by position times frequency.

        `positions` is (length,) or (batch, length), or else the position of the first row. Element
        `i` is paired with `i + dim / 2`, or with its neighbour if `interleaved`. Pair `i` has the
        frequency `base ** (-2 * i / dim)`, unless the `dim / 2` `frequencies` are given. Angles
        have at least 32 bits, whatever the dtype.

        >>> Tensor([[1.0, 0.0]]).rotary([4096]).numpy().round(2)
        array([[ 0.8 , -0.59]], dtype=float32)
        """
        if self.ndim < 2 or static_size("rotary", self.shape[-1]) % 2:
            raise ShapeError(f"rotary: needs (..., length, dim) with an even dim, got {self.shape}")
        require("rotary", POSITIVE, base=base)
        require("rotary", FLAG, interleaved=interleaved)
        rows, half, wide = self.shape[:-1], self.shape[-1] // 2, wide_float(self.dtype)
        if frequencies is None:
            exponents = tensors.iota(half, wide) / half
            speeds = 1.0 / float(base) ** exponents
        elif (speeds := self._as_tensor("rotary", frequencies).uop).shape != (half,):
            raise ShapeError(f"rotary: needs {half} frequencies, got shape {speeds.shape}")
        places = self._rotary_positions(positions)
        check_devices("rotary", self.uop, places, speeds)
        table = (*places.shape, half)
        angles = places.cast(wide).reshape((*places.shape, 1)).expand(table)
        angles = angles * tensors.broadcast(speeds.cast(wide), table)
        # With each pair on an axis of its own, its other element is a flip away, and all fuses.
        inner, axis = ((half, 2), len(rows) + 1) if interleaved else ((2, half), len(rows))
        x = self.uop.cast(wide).reshape((*rows, *inner))
        beside = tensors.replaced((*places.shape, *inner), axis, 1)
        cos, sin = (angles.alu(op).reshape(beside).expand(x.shape) for op in (Ops.COS, Ops.SIN))
        is_first = tensors.iota_along(x.shape, axis, dtypes.int32).eq(0)
        turned = x * cos + tensors.flip(x, [axis]) * is_first.where(-sin, sin)
        result = turned.reshape(self.shape).cast(floating(self.dtype))
        return self._result(result, positions, frequencies)

    def _rotary_positions(self, positions: Self | Sequence[int] | Dim) -> UOp:
        """With an axis for each of this tensor's but the last."""
        rows, places = self.shape[:-1], self._operand("rotary", positions)
        places = places if isinstance(places, UOp) else UOp.const(places)
        if not places.shape:
            dtype = wide_float(places.dtype) if dtypes.is_float(places.dtype) else dtypes.int64
            places = tensors.iota(rows[-1], dtype) + places.cast(dtype)
        given = places.shape
        shape = (*given[:-1], *(1,) * (len(rows) - len(given)), given[-1])
        if len(shape) > len(rows) or any(n not in (1, m) for n, m in zip(shape, rows, strict=True)):
            raise ShapeError(f"rotary: positions of shape {given} do not fit {self.shape}")
        reshaped: UOp = places.reshape(shape)
        return reshaped
