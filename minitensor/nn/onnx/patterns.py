"""Finds attention, layer norms and log-softmaxes again where an exporter has spelled them out.

    MatMul, Mul, Add, Softmax, MatMul                   becomes   scaled_dot_product_attention
    ReduceMean, Sub, Pow, ReduceMean, Add, Sqrt, Div    becomes   layernorm
    ReduceMax, Sub, Exp, ReduceSum, Log, Sub            becomes   log_softmax

As nodes run, a value that may be part of a pattern gets a note of what it is, such as "the scores
of these queries and keys". The last node then gives the fused op in place of its own result. The
steps before it are lazy, and are never computed unless something else uses them. Shapes, and
scales that come from shapes, are known by then, which they are not when the file is read.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from minitensor.dtype import dtypes
from minitensor.nn.onnx.nodes import Node, Slot
from minitensor.nn.onnx.ops.reduce import log_softmax
from minitensor.nn.onnx.values import Host, Value, as_tensor, number, shape_of
from minitensor.tensor import Tensor

_ABSORBS_ANY_SCORE = -1e30


class Scores(NamedTuple):
    """`query @ key * scale + mask`, then the softmax of that, or where that softmax is NaN."""

    query: Tensor
    key: Tensor  # transposed
    stage: Literal["scores", "weights", "nan"] = "scores"
    scale: float = 1.0
    mask: Tensor | None = None
    zeroed: Tensor | None = None  # the rows whose weights are replaced by zeros


class Statistic(NamedTuple):
    """A step on the way to normalizing `x` along some axes."""

    x: Tensor
    axes: list[int]
    # Of a layer norm: mean, centred, squared, variance, deviation.
    # Of a log-softmax: top, shifted, powers, total, logarithm.
    stage: str
    eps: float = 0.0


class Operand(NamedTuple):
    value: Value
    note: Any  # Scores, Statistic or None

    def at(self, stage: str) -> bool:
        return self.note is not None and self.note.stage == stage

    @property
    def scalar(self) -> Any:
        return number(self.value)


def _matmul(node: Node, y: Tensor, a: Operand, b: Operand) -> Any:
    left, right = as_tensor(a.value), as_tensor(b.value)
    if min(left.ndim, right.ndim) < 2 or not y.is_floating_point() or 0 in left.shape + right.shape:
        return None
    if not a.at("weights"):
        return Scores(left, right)
    query, key, _, scale, mask, zeroed = a.note
    fused = query.scaled_dot_product_attention(key.transpose(-1, -2), right, mask, scale=scale)
    return (fused if zeroed is None else zeroed.where(0, fused)).cast(y.dtype)


def _scaled(scores: Operand, factor: Any, y: Tensor) -> Scores | None:
    if not scores.at("scores") or factor is None or not 0 < factor < math.inf:
        return None
    note: Scores = scores.note
    mask = None if note.mask is None else note.mask * factor
    return note._replace(scale=note.scale * factor, mask=mask) if _fits(scores, y) else None


def _fits(operand: Operand, y: Tensor) -> bool:
    return shape_of(operand.value) == y.shape


def _are_alike(a: Operand, b: Operand) -> bool:
    return a.note.x is b.note.x and a.note.axes == b.note.axes


def _mul(node: Node, y: Tensor, a: Operand, b: Operand) -> Any:
    if a.at("centred") and a.value is b.value:
        return a.note._replace(stage="squared")
    return _scaled(a, b.scalar, y) or _scaled(b, a.scalar, y)


def _div(node: Node, y: Tensor, a: Operand, b: Operand) -> Any:
    if a.at("centred") and b.at("deviation") and _are_alike(a, b):
        return a.note.x.layernorm(a.note.axes, b.note.eps).cast(y.dtype)
    return _scaled(a, 1 / b.scalar if b.scalar else None, y)


def _add(node: Node, y: Tensor, a: Operand, b: Operand) -> Any:
    for one, other in ((a, b), (b, a)):
        if one.at("scores") and _fits(one, y):
            mask = as_tensor(other.value)
            return one.note._replace(mask=mask if one.note.mask is None else one.note.mask + mask)
        if one.at("variance") and other.scalar is not None and other.scalar >= 0 and _fits(one, y):
            return one.note._replace(eps=one.note.eps + other.scalar)
    return None


def _where(node: Node, y: Tensor, condition: Operand, a: Operand, b: Operand) -> Any:
    # PyTorch makes zeros of a row with every key masked, as the fused op does.
    if condition.at("nan") and a.scalar == 0 and b.at("weights"):
        is_same = all(
            x is z for x, z in zip(condition.note, b.note._replace(stage="nan"), strict=True)
        )
        return b.note if is_same and _fits(b, y) else None
    is_by_row = shape_of(condition.value)[-1:] == (1,) and _fits(b, y)
    if is_by_row and a.scalar == 0 and b.at("weights") and b.note.zeroed is None:
        return b.note._replace(zeroed=as_tensor(condition.value))
    scores, fill = (a, b) if a.at("scores") else (b, a)
    hides = fill.scalar is not None and fill.scalar <= _ABSORBS_ANY_SCORE
    if not (hides and scores.at("scores") and _fits(scores, y)):
        return None
    # The fill replaces an earlier mask. Added to one, it would overflow and hide more than it does.
    kept = Tensor.full((), 0, y.dtype) if scores.note.mask is None else scores.note.mask
    choices = (kept, as_tensor(fill.value)) if scores is a else (as_tensor(fill.value), kept)
    return scores.note._replace(mask=as_tensor(condition.value).where(*choices))


def _softmax(node: Node, y: Tensor, x: Operand) -> Any:
    default = -1 if getattr(node.operator, "since", 0) >= 13 else 1
    is_last = node.attributes.get("axis", default) in (-1, y.ndim - 1)
    return x.note._replace(stage="weights") if x.at("scores") and is_last else None


def _reshape(node: Node, y: Tensor, x: Operand, shape: Operand) -> Any:
    """Older models merge the batch and the heads for the products, and split them for the mask."""
    before = shape_of(x.value)
    if not isinstance(x.note, Scores) or before[-2:] != y.shape[-2:] or x.note.zeroed is not None:
        return None

    def regrouped(part: Tensor, last: tuple[Any, ...]) -> Tensor:
        return part.expand(*before[:-2], *last).reshape(*y.shape[:-2], *last)

    query, key, _, _, mask, _ = x.note
    query, key = (regrouped(part, part.shape[-2:]) for part in (query, key))
    mask = None if mask is None else regrouped(mask, before[-2:])
    return x.note._replace(query=query, key=key, mask=mask)


def _cast(node: Node, y: Tensor, x: Operand, *like: Operand) -> Any:
    is_kept = y.dtype in (dtypes.float32, as_tensor(x.value).dtype)
    is_float = y.dtype in (dtypes.float16, dtypes.bfloat16)
    return x.note if is_kept or (is_float and x.at("weights")) else None


def _reduction(first: str | None, before: str = "", after: str = "") -> Callable[..., Any]:
    """It starts a pattern at the stage `first`, or takes one from `before` to `after`."""

    def rule(node: Node, y: Tensor, operand: Operand, *axes: Operand) -> Statistic | None:
        x = operand.value
        if not isinstance(x, Tensor) or x.ndim != y.ndim or not x.is_floating_point():
            return None
        reduced = [axis for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]]
        if operand.at(before) and operand.note.axes == reduced:
            return Statistic(operand.note.x, reduced, after)
        return Statistic(x, reduced, first) if first and reduced else None

    return rule


def _sub(node: Node, y: Tensor, a: Operand, b: Operand) -> Any:
    if (b.at("mean") or b.at("top")) and b.note.x is a.value:
        return b.note._replace(stage="centred" if b.at("mean") else "shifted")
    if a.at("shifted") and b.at("logarithm") and _are_alike(a, b) and len(a.note.axes) == 1:
        return log_softmax(a.note.x, *a.note.axes).cast(y.dtype)
    return None


def _pow(node: Node, y: Tensor, x: Operand, power: Operand) -> Any:
    is_square = x.at("centred") and power.scalar == 2 and _fits(x, y)
    return x.note._replace(stage="squared") if is_square else None


def _next_stage(before: str, after: str) -> Callable[..., Any]:
    return lambda node, y, x: x.note._replace(stage=after) if x.at(before) else None


# A rule gets a node, its result and its operands. It gives a note, a better result, or None.
_RULES: dict[str, Callable[..., Any]] = {
    "MatMul": _matmul,
    "Mul": _mul,
    "Div": _div,
    "Add": _add,
    "Where": _where,
    "Softmax": _softmax,
    "IsNaN": _next_stage("weights", "nan"),
    "Reshape": _reshape,
    "Cast": _cast,
    "CastLike": _cast,
    "ReduceMean": _reduction("mean", "squared", "variance"),
    "ReduceMax": _reduction("top"),
    "ReduceSum": _reduction(None, "powers", "total"),
    "Exp": _next_stage("shifted", "powers"),
    "Log": _next_stage("total", "logarithm"),
    "Sub": _sub,
    "Pow": _pow,
    "Sqrt": _next_stage("variance", "deviation"),
}
_FIRST_STEPS = ("MatMul", "ReduceMean", "ReduceMax")


def _for_kernels(value: Value) -> Value:
    return value.tensor if isinstance(value, Host) and value.tensor is not None else value


class Patterns:
    """The notes on the values of one run of a graph."""

    def __init__(self) -> None:
        self._notes: dict[Slot | None, Scores | Statistic] = {}

    def follow(self, node: Node, inputs: list[Value], results: list[Value]) -> list[Value]:
        """The results of a node, or those of the fused op that it completes."""
        notes = [self._notes.get(slot) for slot in node.inputs]
        if not (any(notes) or node.op_type in _FIRST_STEPS) or node.outputs[0] is None:
            return results
        found, (y, *inputs) = None, map(_for_kernels, (results[0], *inputs))
        if y is inputs[0]:  # `Identity`, or `Dropout` outside training
            found = notes[0]
        elif node.op_type in _RULES and isinstance(y, Tensor):
            found = _RULES[node.op_type](node, y, *map(Operand, inputs, notes))
        if isinstance(found, Tensor):
            return [found]
        if found is not None:
            self._notes[node.outputs[0]] = found
        return results

    def forget(self, slot: Slot) -> None:
        self._notes.pop(slot, None)
