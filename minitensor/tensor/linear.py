"""Matrix products and convolution. Each is a DOT over views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self

from minitensor.dtype import DTypeLike, accumulator_dtype, promote, to_dtype
from minitensor.errors import ShapeError
from minitensor.tensor.core import check_devices
from minitensor.tensor.data import broadcast_shape, per_axis
from minitensor.tensor.indexing import Indexing
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, upper
from minitensor.uop.records import Window

Sizes = int | Sequence[int]


def windows_over(
    name: str, shape: Shape, sizes: Sequence[int], stride: Sizes, dilation: Sizes, padding: Sizes
) -> list[Window]:
    """Windows over the last axes. `padding` is per axis, or flat as in `Tensor.pad`."""
    count = len(sizes)
    if isinstance(padding, tuple | list) and len(padding) == 2 * count:
        flat = per_axis(f"{name}: padding", padding, 2 * count, least=-(1 << 62))
        pairs = list(zip(flat[::2], flat[1::2], strict=True))[::-1]
    else:
        pairs = [(n, n) for n in per_axis(f"{name}: padding", padding, count, least=-(1 << 62))]
    steps = per_axis(f"{name}: stride", stride, count)
    gaps = per_axis(f"{name}: dilation", dilation, count)
    first = len(shape) - count
    windows = [Window(first + n, sizes[n], steps[n], gaps[n], *pairs[n]) for n in range(count)]
    if first < 0 or any(
        not 0 < w.span <= w.before + upper(shape[w.axis]) + w.after for w in windows
    ):
        raise ShapeError(f"{name}: a window of {tuple(sizes)} does not fit shape {shape}")
    return windows


class Linear(Indexing):
    def _contract(
        self, name: str, other: Self, dtype: DTypeLike | None, build: Callable[[UOp, UOp], UOp]
    ) -> Self:
        """Products add up in at least 32 bits, and in `dtype` if that is given."""
        check_devices(name, self.uop, other.uop)
        wanted = promote(self.dtype, other.dtype) if dtype is None else to_dtype(dtype)
        wide = accumulator_dtype(wanted)
        return self._result(build(self.uop.cast(wide), other.uop.cast(wide)).cast(wanted), other)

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
            (a, a_labels), (b, b_labels) = (
                labelled(a, [*rows, summed]),
                labelled(b, [summed, *columns]),
            )
            return tensors.dot(a, b, a_labels, b_labels, [*range(len(batch)), *rows, *columns])

        return left._contract("matmul", right, dtype, build)

    __matmul__ = matmul

    def dot(self, w: Self, dtype: DTypeLike | None = None) -> Self:
        return self.matmul(w, dtype=dtype)

    def linear(
        self, weight: Self, bias: Self | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """`self @ weight + bias`. A weight with one axis scales the last axis instead."""
        if dtype is not None:
            return self.cast(dtype).linear(
                weight.cast(dtype), None if bias is None else bias.cast(dtype)
            )
        product = self * weight if weight.ndim == 1 else self @ weight
        return product if bias is None else product + bias

    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Convolution of (batch, channels, ...) with (outputs, channels / groups, ...) weights.

        It takes any number of spatial axes.

        >>> Tensor.ones(1, 1, 3, 3).conv2d(Tensor.ones(1, 1, 2, 2), stride=2, padding=1).tolist()
        [[[[1.0, 2.0], [2.0, 4.0]]]]
        """
        asked = f"conv2d: input {self.shape}, weight {weight.shape}"
        if self.ndim != weight.ndim or self.ndim < 3:
            raise ShapeError(f"{asked}: both need the same number of axes, three or more")
        (batch, channels, *space), (outputs, inputs, *kernel) = self.shape, map(upper, weight.shape)
        if groups < 1 or channels != inputs * groups or outputs % groups:
            raise ShapeError(f"{asked}: the channels do not fit groups={groups}")
        if bias is not None and bias.shape != (outputs,):
            raise ShapeError(f"{asked}: the bias has shape {bias.shape}, not {(outputs,)}")
        slid = windows_over("conv2d", self.shape, kernel, stride, dilation, padding)
        image, group, channel, output = range(4)
        places, taps = (range(4 + n * len(space), 4 + (n + 1) * len(space)) for n in (0, 1))

        def build(x: UOp, w: UOp) -> UOp:
            grouped = x.reshape((batch, groups, inputs, *space))
            product = tensors.dot(
                tensors.window(grouped, (window._replace(axis=window.axis + 1) for window in slid)),
                w.reshape((groups, outputs // groups, inputs, *kernel)),
                (image, group, channel, *places, *taps),
                (group, output, channel, *taps),
                (image, group, output, *places),
            )
            return product.reshape((batch, outputs, *product.shape[3:]))

        result = self._contract("conv2d", weight, dtype, build)
        return result if bias is None else result + bias.reshape(outputs, *[1] * len(space))
