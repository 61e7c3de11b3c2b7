"""Attention. It is defined in primitives, and marked so that a kernel may compute it in one go."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

from minitensor.autodiff.rules import sum_to
from minitensor.base.origins import warn_user
from minitensor.base.settings import TRAINING
from minitensor.dtype import dtypes, promote
from minitensor.errors import ShapeError
from minitensor.tensor.arguments import broadcast_shape, static_size
from minitensor.tensor.core import check_devices
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import softmax_parts, wide_float
from minitensor.tensor.options import FLAG, FRACTION, require
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.records import Attention, Callee
from minitensor.uop.tensors import batched_dot


def _dropped(x: UOp, form: Attention, named: dict[str, UOp]) -> UOp:
    return named["kept"].where(x * form.dropout_scale, 0.0) if "kept" in named else x


def _marked(definitions: Sequence[UOp], form: Attention, named: dict[str, UOp]) -> list[UOp]:
    operands = [named[name] for name in form.operands]
    return [
        tensors.call(value, operands, Callee(fused=form, result=position))
        for position, value in enumerate(definitions)
    ]


def _attend(form: Attention, named: dict[str, UOp]) -> UOp:
    scores = batched_dot(named["query"], named["key"], "id jd ij") * form.scale
    rank, mask = len(scores.shape), named.get("mask")
    if form.causal:
        query, key = (tensors.iota_along(scores.shape[-2:], n, dtypes.int32) for n in (0, 1))
        mask = tensors.broadcast(key <= query, scores.shape)
    if mask is not None:
        scores = mask.where(scores, -math.inf) if mask.dtype is dtypes.bool else scores + mask
    weights, top, inverse = softmax_parts(scores, [rank - 1], empty_rows=True)
    out = batched_dot(_dropped(weights, form, named), named["value"], "ij je ie")
    out, top, inverse = _marked([out, top, inverse], form, named)
    operands = [named[name] for name in form.operands]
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
        batched_dot(by_scores, named["query"], "ij id jd") * form.scale,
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
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Self:
        """`softmax(self @ key.T / sqrt(width) + mask) @ value` over the last two axes.

        A bool mask is true where a key may be seen. A query that sees no key gives zeros. With
        `enable_gqa`, groups of heads share a key and a value. The scores are not stored, so memory
        is linear in the length, apart from a mask, its gradient, and a byte a score for dropout.
        """
        asked = f"query {self.shape}, key {key.shape}, value {value.shape}"
        if min(self.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
            raise ShapeError(f"{asked}: too few axes")
        if self.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
            raise ShapeError(f"{asked}: the widths or the lengths differ")
        if is_causal and attn_mask is not None:
            raise ShapeError(f"{asked}: give attn_mask or is_causal, not both")
        require("scaled_dot_product_attention", FRACTION, dropout_p=dropout_p)
        require("scaled_dot_product_attention", FLAG, is_causal=is_causal, enable_gqa=enable_gqa)
        if enable_gqa:
            heads = static_size(asked, self.shape[-3])
            if any(heads % static_size(asked, x.shape[-3]) for x in (key, value)):
                raise ShapeError(f"{asked}: the query's heads do not fall into equal groups")
            key, value = (
                x.repeat_interleave(heads // static_size(asked, x.shape[-3]), -3)
                for x in (key, value)
            )
        dtype = promote(floating(self.dtype), value.dtype)
        wide = wide_float(dtype)
        named = {"query": self.uop.cast(wide), "key": key.uop.cast(wide)}
        named["value"] = value.uop.cast(wide)
        scores = (
            *broadcast_shape(asked, self.shape[:-2], key.shape[:-2]),
            self.shape[-2],
            key.shape[-2],
        )
        if attn_mask is not None:
            if dtypes.is_int(attn_mask.dtype):
                warn_user(
                    f"scaled_dot_product_attention: a mask of {attn_mask.dtype} is added to the "
                    "scores. Pass mask.bool() if its zeros are to hide keys, or else mask.float()."
                )
            is_bool = attn_mask.dtype is dtypes.bool
            scores = broadcast_shape(asked, scores, attn_mask.shape)
            named["mask"] = tensors.broadcast(
                attn_mask.uop.cast(dtypes.bool if is_bool else wide), scores
            )
            if scores[-2:] != (self.shape[-2], key.shape[-2]):
                raise ShapeError(f"{asked}: a mask of shape {attn_mask.shape} does not fit")
        if TRAINING and dropout_p:
            chance = self.rand(scores, dtype=dtypes.float32, requires_grad=False)
            named["kept"] = (chance >= dropout_p).uop
        check_devices("scaled_dot_product_attention", *named.values())
        batch = broadcast_shape(asked, scores[:-2], value.shape[:-2])
        form = Attention(
            scale=max(static_size(asked, self.shape[-1]), 1) ** -0.5,
            causal=bool(is_causal),
            masked="mask" in named,
            drops="kept" in named,
            dropout_scale=1 / (1 - dropout_p) if dropout_p < 1 else 0.0,
            narrow=dtype if dtype is not wide and self.dtype is key.dtype is value.dtype else None,
        )
        named = {name: tensors.broadcast(x, (*batch, *x.shape[-2:])) for name, x in named.items()}
        result = self._result(_attend(form, named).cast(dtype), key, value, attn_mask)
        return result._in_eval_mode("attention's dropout") if dropout_p and not TRAINING else result
