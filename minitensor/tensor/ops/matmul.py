"""Matrix products. Each is one DOT node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from minitensor.base.settings import this_thread
from minitensor.dtype import (
    DType,
    DTypeLike,
    accumulator_dtype,
    arithmetic_dtype,
    dtypes,
    promote,
    to_dtype,
)
from minitensor.errors import ShapeError
from minitensor.tensor.arguments import broadcast_shape
from minitensor.tensor.core import Core, check_devices
from minitensor.tensor.int8_products import with_rounded_operand
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.scalars import result_dtype
from minitensor.uop import tensors
from minitensor.uop.composites import are_wanted, composite, signature
from minitensor.uop.node import UOp

_FLOAT = dtypes.float32


@composite
def _dense(x: UOp, weight: UOp, *bias: UOp) -> UOp:
    """`x @ weight.T + bias`, with the labels that `matmul` would give it."""
    batch = range(max(len(x.shape) - 2, 0))
    row, column, summed = range(len(batch), len(batch) + 3)
    lead = [*batch, row][: len(x.shape) - 1]
    labels = [*lead, summed], [summed, column], [*lead, column]
    y = tensors.dot(x, tensors.permute(weight, (1, 0)), *labels)
    return y + tensors.broadcast(bias[0], y.shape) if bias else y


class Matmul(OpsMixin):
    def _contract(
        self,
        name: str,
        other: Self,
        dtype: DTypeLike | None,
        build: Callable[[UOp, UOp], UOp],
        bias: Self | None = None,
    ) -> Self:
        """Products and the bias add up in at least 32 bits, and in `dtype` if that is given."""
        check_devices(name, self.uop, other.uop)
        own = arithmetic_dtype(promote(self.dtype, other.dtype))
        wanted = own if dtype is None else to_dtype(dtype)
        wide = accumulator_dtype(wanted)
        product = self._result(build(self.uop.cast(wide), other.uop.cast(wide)), other)
        return product._plus_bias(bias, wanted)

    def _plus_bias(self, bias: Any, dtype: DType) -> Self:
        """Adds before rounding to `dtype`: the sum may fit where the product alone does not."""
        total: Self = self if bias is None else self + bias
        if dtype is self.dtype:
            return total
        operands = [] if bias is None else [self._operand("bias", bias)]
        return total.cast(result_dtype([UOp.const(0, dtype), *operands]))

    def matmul(self, x: Self, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        """The matrix product, with NumPy's rules for vectors and for batches.

        >>> (Tensor([[1, 2], [3, 4]]) @ Tensor([1, 1])).tolist()
        [3, 7]
        """
        other = self._as_tensor("matmul", x)
        left, right = (other, self) if reverse else (self, other)
        asked = f"matmul: {left.shape} @ {right.shape}"
        if not left.shape or not right.shape:
            raise ShapeError(f"{asked}: a scalar is no matrix")
        inner = right.shape[-2:][0]
        if left.shape[-1] != inner:
            raise ShapeError(f"{asked}: {left.shape[-1]} != {inner}")
        batch = broadcast_shape(asked, left.shape[:-2], right.shape[:-2])
        row, column, summed = range(len(batch), len(batch) + 3)
        rows, columns = [row] * (left.ndim > 1), [column] * (right.ndim > 1)

        def labelled(operand: UOp, own: list[int]) -> tuple[UOp, list[int]]:
            """Leaves out the axes that would be broadcast: the other operand has them alone."""
            sizes = operand.shape[:-2]
            kept = [at for at, n in enumerate(sizes, len(batch) - len(sizes)) if n == batch[at]]
            return operand.reshape((*(batch[at] for at in kept), *operand.shape[-2:])), kept + own

        def build(a: UOp, b: UOp) -> UOp:
            a, a_labels = labelled(a, [*rows, summed])
            b, b_labels = labelled(b, [summed, *columns])
            out = [*range(len(batch)), *rows, *columns]
            return with_rounded_operand(tensors.dot(a, b, a_labels, b_labels, out))

        return left._contract("matmul", right, dtype, build)

    __matmul__ = matmul

    def dot(self, w: Self, dtype: DTypeLike | None = None) -> Self:
        """`self @ w`."""
        return self.matmul(w, dtype=dtype)

    def outer(self, vec2: Self) -> Self:
        """The matrix of each element of this vector times each of another."""
        other = self._as_tensor("outer", vec2)
        if self.ndim != 1 or other.ndim != 1:
            raise ShapeError(f"outer: needs two vectors, got {self.shape} and {other.shape}")
        return self.unsqueeze(1) * other

    def _dense(self, weight: Self, bias: Self | None) -> Self:
        """`linear` with a row of `weight` for each output. Mostly there is nothing to convert."""
        is_plain = this_thread.autocast is None and not this_thread.int8_products
        if is_plain and are_wanted() and (bias is None or isinstance(bias, Core)):
            x, w = self.uop, weight.uop
            b, shapes = ((), ()) if bias is None else ((bias.uop,), (w.shape[:1],))
            alike = [(shape, _FLOAT, w.device) for shape in (x.shape, w.shape, *shapes)]
            fits = len(w.shape) == 2 and x.shape[-1:] == w.shape[1:]
            if fits and [*map(signature, (x, w, *b))] == alike:
                return self._result(_dense(x, w, *b), weight, bias)
        return self.linear(weight.transpose(), bias)

    def linear(
        self, weight: Self, bias: Self | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """`self @ weight + bias`. A weight with one axis scales the last axis instead."""
        if dtype is not None:
            return self.cast(dtype).linear(
                weight.cast(dtype), None if bias is None else bias.cast(dtype)
            )
        if bias is None:
            return self * weight if weight.ndim == 1 else self @ weight
        weight = self._as_tensor("linear", weight)
        own = arithmetic_dtype(promote(self.dtype, weight.dtype))
        x = self if (wide := accumulator_dtype(own)) is self.dtype else self.cast(wide)
        return (x * weight if weight.ndim == 1 else x @ weight)._plus_bias(bias, own)
