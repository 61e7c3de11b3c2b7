"""`autocast`: casts the operands of each op, so that products run in 16 bits and sums in 32.

The table here says which op runs in which precision. `dispatch.py` applies it to every call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from minitensor.base.mesh import device_kind, to_mesh
from minitensor.base.settings import this_thread
from minitensor.dtype import DType, DTypeLike, dtypes, promote, to_dtype
from minitensor.errors import DTypeError
from minitensor.uop import tensors
from minitensor.uop.node import UOp

Precision: TypeAlias = Literal["low", "float32", "promote"]

_OPS: dict[Precision, str] = {
    "low": "matmul dot linear einsum conv2d conv_transpose2d scaled_dot_product_attention",
    "float32": "exp exp2 log log2 log10 pow rsqrt softplus layernorm batchnorm normalize "
    "softmax softmin log_softmax logsumexp sum prod cumsum cumprod logcumsumexp "
    "cross_entropy sparse_categorical_crossentropy nll_loss binary_crossentropy "
    "binary_crossentropy_logits mse_loss l1_loss huber_loss kl_div ctc_loss log1p expm1 norm "
    "cholesky solve inverse",
    "promote": "cat stack scatter_reduce",
}
SHARED = {op: precision for precision, ops in _OPS.items() for op in ops.split()}
overrides: dict[tuple[str, str], Precision] = {}  # by kind of device and op


def autocast(dtype: DTypeLike = dtypes.bfloat16, enabled: bool = True) -> Any:
    """Runs products in a 16-bit float and delicate ops in float32, as `amp.policy` lists them.

    It is a `with` block or a decorator, for this thread. Weights keep their dtype, and so do their
    gradients. Integers and float64 are left alone.

    With `dtypes.int8`, what a quantized weight is multiplied by is rounded to 8 bits, 32 values to
    a scale, so that integer dot instructions apply. Nothing else changes.

    >>> with autocast(dtypes.bfloat16):
    ...     product = Tensor.ones(2, 2) @ Tensor.ones(2, 2)
    ...     product.dtype, product.softmax().dtype
    (dtypes.bfloat16, dtypes.float32)
    """
    if callable(dtype):
        raise DTypeError("autocast: as a decorator it needs brackets: @autocast()")
    if enabled and to_dtype(dtype) not in (dtypes.bfloat16, dtypes.float16, dtypes.int8):
        raise DTypeError(
            f"autocast: the dtype is bfloat16 or float16, or int8, not {to_dtype(dtype)}"
        )
    return _casting_to(to_dtype(dtype) if enabled else None)


@contextlib.contextmanager
def _casting_to(dtype: DType | None) -> Iterator[None]:
    low, rounds = this_thread.autocast, this_thread.int8_products
    if dtype is dtypes.int8:
        this_thread.int8_products = True
    else:
        this_thread.autocast, this_thread.int8_products = dtype, rounds and dtype is not None
    try:
        yield
    finally:
        this_thread.autocast, this_thread.int8_products = low, rounds


def mode() -> object:
    """All that decides which casts are made."""
    return this_thread.autocast, this_thread.int8_products, tuple(overrides.items())


def _unrounded_gradient(gradient: UOp, node: UOp) -> tuple[UOp]:
    """A product's gradient is summed in float32. Rounding it on the way back would only lose."""
    wide = tensors.before_cast(gradient)
    return (wide if wide is not None and wide.dtype is node.src[1].dtype else gradient,)


def _is_eligible(value: Any) -> bool:
    return hasattr(value, "_own") and value.dtype.kind == "float" and value.dtype.itemsize < 8


def _cast(value: Any, dtype: DType) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    if not _is_eligible(value) or value.dtype is dtype:
        return value
    node = value.uop
    if dtype.itemsize > node.dtype.itemsize:
        return value._result(node.cast(dtype))
    return value._result(tensors.with_gradient(node.cast(dtype), [node], _unrounded_gradient))


def call_casting(name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls an op with its operands cast. The ops that it is made of are left as they are."""
    low = this_thread.autocast
    if low is None:
        return op(*args, **kwargs)
    given = (*args, *kwargs.values())
    operands = [
        x for v in given for x in (v if type(v) in (list, tuple) else [v]) if _is_eligible(x)
    ]
    precision = SHARED.get(name) if operands and kwargs.get("dtype") is None else None
    if operands and overrides and kwargs.get("dtype") is None:
        mesh = next((x.uop.device for x in operands if x.uop.device), to_mesh(None))
        precision = overrides.get((device_kind(mesh.devices[0]), name), precision)
    this_thread.autocast = None
    try:
        if precision is not None:
            args = tuple(
                operands[0]._as_tensor(name, x) if type(x) is np.ndarray else x for x in args
            )
            widest = functools.reduce(promote, (x.dtype for x in operands))
            dtype = {"low": low, "float32": dtypes.float32, "promote": widest}[precision]
            args, kwargs = _cast(args, dtype), {k: _cast(v, dtype) for k, v in kwargs.items()}
        return op(*args, **kwargs)
    finally:
        this_thread.autocast = low
