"""Reductions, softmaxes and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor.dtype import dtypes
from minitensor.nn.onnx.ops.movement import flatten
from minitensor.nn.onnx.registry import operator
from minitensor.nn.onnx.values import Array, along, axis_of, sizes_of, widened
from minitensor.tensor import Tensor


def extreme(x: Tensor, axes: list[int], keep: bool, largest: bool) -> Tensor:
    """Of no elements, it is the other end of the dtype's range."""
    if any(x.shape[axis] == 0 for axis in axes):
        return x.sum(axes, keep).full_like(x.dtype.min if largest else x.dtype.max, dtype=x.dtype)
    return x.max(axes, keep) if largest else x.min(axes, keep)


def _wide(x: Tensor) -> Tensor:
    return widened(x) if x.is_floating_point() else x.double()


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    return x.sum(axes, keep, dtypes.int64).idiv(math.prod(sizes_of(x)[axis] for axis in axes))


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "Sum": Tensor.sum,
    "Prod": Tensor.prod,
    "Mean": _mean,
    "Max": lambda x, axes, keep: extreme(x, axes, keep, largest=True),
    "Min": lambda x, axes, keep: extreme(x, axes, keep, largest=False),
    "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "L2": lambda x, axes, keep: _wide(x).square().sum(axes, keep).sqrt(),
    "SumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
    "LogSum": lambda x, axes, keep: _wide(x).sum(axes, keep).log(),
    "LogSumExp": lambda x, axes, keep: _wide(x).logsumexp(axes, keep),
}
_ON_HOST: dict[str, Any] = {"Sum": np.sum, "Prod": np.prod, "Max": np.max, "Min": np.min}


def _reduction(name: str) -> None:
    def chosen(rank: int, axes: list[int] | None, none_if_empty: bool) -> list[int]:
        return sorted({axis_of(n, rank) for n in axes or ([] if none_if_empty else range(rank))})

    def on_host(
        x: Array, axes: Any = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Any:
        axes = tuple(chosen(x.ndim, axes, noop_with_empty_axes))
        return _ON_HOST[name](x, axes, keepdims=keepdims).astype(x.dtype)

    @operator(f"Reduce{name}", host=on_host if name in _ON_HOST else False)
    def reduce(
        x: Tensor,
        axes: list[int] | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Tensor:
        y = _REDUCTIONS[name](x, chosen(x.ndim, axes, noop_with_empty_axes), keepdims)
        return y.cast(x.dtype)


for _name in _REDUCTIONS:
    _reduction(_name)


def _position(name: str, method: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(name)
    def position(
        x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Tensor:
        if select_last_index:
            return (-method(x.flip(axis), axis, keepdims) + (x.shape[axis] - 1)).long()
        return method(x, axis, keepdims).long()


_position("ArgMax", Tensor.argmax)
_position("ArgMin", Tensor.argmin)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if 0 in x.shape:
        return x
    places = along(Tensor.arange(x.shape[axis]), axis, x.ndim)
    return x.argmax(axis, keepdim=True).eq(places).cast(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """The standard wants a result near zero to keep its digits, so the sum leaves out its 1."""
    if 0 in x.shape:
        return x
    wide = widened(x)
    shifted = wide - wide.detach().max(axis, keepdim=True)
    is_top = shifted.eq(0).cast(wide.dtype)
    rest = (shifted.exp() - is_top).sum(axis, keepdim=True) + (is_top.sum(axis, keepdim=True) - 1)
    return (shifted - rest.log1p()).cast(x.dtype)


def _normalized(name: str, method: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return method(x, axis)

    @operator(name)
    def from_an_axis_on(x: Tensor, *, axis: int = 1) -> Tensor:
        if axis in (-1, x.ndim - 1):
            return method(x, -1)
        return method(flatten(x, axis=axis), 1).reshape(x.shape)


_normalized("Softmax", Tensor.softmax)
_normalized("LogSoftmax", log_softmax)
_normalized("Hardmax", _hardmax)


def _running(name: str, method: Callable[[Tensor, int], Tensor], identity: int) -> None:
    @operator(name)
    def running(x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
        axis = axis_of(axis, x.ndim)
        y = x.flip(axis) if reverse else x
        if exclusive and x.shape[axis]:
            y = y.pad([(1, -1) if n == axis else None for n in range(x.ndim)], value=identity)
        y = method(y, axis).cast(x.dtype)
        return y.flip(axis) if reverse else y


_running("CumSum", Tensor.cumsum, 0)
_running("CumProd", Tensor.cumprod, 1)


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis)
