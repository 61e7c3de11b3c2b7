"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from minitensor.dtype import DType, dtypes, to_numpy
from minitensor.nn.onnx.registry import MICROSOFT, operator
from minitensor.nn.onnx.values import Array, Value, as_tensor, fits_host, number, shape_of, widened
from minitensor.tensor import Tensor

# Each operator's method of Tensor, and its function on the host if shape arithmetic uses it.
_UNARY: dict[str, tuple[str, Any]] = {
    "Abs": ("abs", np.abs),
    "Neg": ("neg", np.negative),
    "Sign": ("sign", np.sign),
    "Ceil": ("ceil", np.ceil),
    "Floor": ("floor", np.floor),
    "Round": ("round", np.round),
    "Sqrt": ("sqrt", np.sqrt),
    "Reciprocal": ("reciprocal", np.reciprocal),
    "Not": ("logical_not", np.logical_not),
    "BitwiseNot": ("bitwise_not", False),
    "HardSwish": ("hardswish", False),
    "IsNaN": ("isnan", False),
}
_SAME_NAME = (
    "Exp Expm1 Log Log1p Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Relu "
    "Sigmoid Softplus Softsign Mish"
)
_UNARY |= {name: (name.lower(), False) for name in _SAME_NAME.split()}
_BINARY: dict[str, tuple[str, Any]] = {
    "Add": ("add", np.add),
    "Sub": ("sub", np.subtract),
    "Mul": ("mul", np.multiply),
    "Equal": ("eq", np.equal),
    "Less": ("__lt__", np.less),
    "LessOrEqual": ("__le__", np.less_equal),
    "Greater": ("__gt__", np.greater),
    "GreaterOrEqual": ("__ge__", np.greater_equal),
    **dict.fromkeys(("And", "BitwiseAnd"), ("bitwise_and", np.bitwise_and)),
    **dict.fromkeys(("Or", "BitwiseOr"), ("bitwise_or", np.bitwise_or)),
    **dict.fromkeys(("Xor", "BitwiseXor"), ("bitwise_xor", np.bitwise_xor)),
}
_VARIADIC = {"Sum": ("add", np.add), "Max": ("maximum", np.maximum), "Min": ("minimum", np.minimum)}


def _unary(name: str, method: str, host: Any) -> None:
    @operator(name, host=host)
    def apply(x: Tensor) -> Tensor:
        y: Tensor = getattr(x, method)()
        return y if x.is_floating_point() or y.dtype is dtypes.bool else y.cast(x.dtype)


def _binary(name: str, method: str, host: Any) -> None:
    @operator(name, host=host)
    def apply(a: Tensor, b: Tensor) -> Any:
        return getattr(a, method)(b)


def _variadic(name: str, method: str, host: Any) -> None:
    @operator(name, host=lambda *parts: functools.reduce(host, parts))
    def apply(first: Tensor, *rest: Tensor) -> Tensor:
        return functools.reduce(getattr(Tensor, method), rest, first)


_TABLES: dict[Callable[..., None], Any] = {_unary: _UNARY, _binary: _BINARY, _variadic: _VARIADIC}
for _register, _table in _TABLES.items():
    for _name, _row in _table.items():
        _register(_name, *_row)


@operator("Mean")
def mean(first: Tensor, *rest: Tensor) -> Tensor:
    return sum(rest, first) / (1 + len(rest))


def _host_div(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@operator("Div", host=_host_div)
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else a.idiv(b)


@operator("Mod", host=lambda a, b, fmod=False: np.fmod(a, b) if fmod else a % b)
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    return a.fmod(b) if fmod else a % b


def _host_pow(x: Array, y: Value) -> Array | None:
    return None if number(y) is None or shape_of(y) else np.power(x, number(y)).astype(x.dtype)


@operator("Pow", host=_host_pow)
def power(x: Tensor, y: Value) -> Tensor:
    """A fixed exponent is passed as a number, so that a small whole one is multiplied out."""
    exponent = as_tensor(y)
    if x.is_floating_point() and number(y) is not None and exponent.ndim <= x.ndim:
        return x.pow(number(y))
    if x.is_floating_point() or not exponent.is_floating_point():
        return x.pow(exponent).cast(x.dtype)
    return x.double().pow(exponent).cast(x.dtype)


@operator("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    return x.isinf(detect_positive, detect_negative)


@operator("Where", host=np.where)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return condition.where(x, y)


def _host_clip(x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    y = x if low is None and high is None else np.clip(x, low, high)
    return y.astype(x.dtype).reshape(x.shape)


@operator("Clip", host=_host_clip)
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    """As in ONNX Runtime, a bound may have an axis of size 1, which the result does not get."""
    y = x if min is None and max is None else x.clamp(min, max)
    return y.cast(x.dtype).reshape(x.shape)


# Activations.


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return (x > 0).where(x, x * slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > alpha).where(x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.elu(alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.celu(alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return x.selu(alpha, gamma)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.hardsigmoid(alpha, beta)


@operator("Gelu")
@operator("Gelu", domain=MICROSOFT)
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return x.gelu(approximate)


@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).gelu("none")


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return (x if bias is None else x + bias).gelu("tanh")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).sigmoid()


# Casts.

Rounding = Literal["up", "down", "nearest"]  # it applies only to a dtype that we lack
# Of each 8-bit float: its largest value, the largest that rounds to that, and what lies beyond.
_FLOAT8 = {dtypes.fp8e4m3: (448.0, 464.0, math.nan), dtypes.fp8e5m2: (57344.0, 61439.998, math.inf)}


def converted(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    if dtype not in _FLOAT8:
        return x.cast(dtype)
    largest, edge, beyond = _FLOAT8[dtype]
    x = widened(x)
    if saturate:
        return x.clamp(-largest, largest).cast(dtype)
    return (x.abs() > edge).where(x * beyond, x).cast(dtype)


def _host_cast(x: Array, *, to: DType, **unused: Any) -> Array | None:
    return x.astype(to_numpy(to)) if fits_host(np.empty(0, to_numpy(to))) else None


@operator("Cast", host=_host_cast)
def cast(x: Tensor, *, to: DType, saturate: bool = True, round_mode: Rounding = "up") -> Tensor:
    return converted(x, to, saturate)


@operator("CastLike", host=lambda x, like, **_: _host_cast(x, to=as_tensor(like).dtype))
def cast_like(
    x: Tensor, like: Value, *, saturate: bool = True, round_mode: Rounding = "up"
) -> Tensor:
    return converted(x, as_tensor(like).dtype, saturate)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    if to.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype.name} and {to.name} differ in size")
    return x.cast(to) if dtypes.bool in (to, x.dtype) else x.bitcast(to)
