"""Reductions such as `sum`, `max` and `argmax`, and what is built on them, such as `softmax`."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Self

from minitensor.autodiff.rules import sum_to
from minitensor.dtype import DType, DTypeLike, accumulator_dtype, to_dtype
from minitensor.errors import ShapeError
from minitensor.tensor.arguments import as_axes, as_axis
from minitensor.tensor.core import Core
from minitensor.tensor.ops.elementwise import aligned, floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.options import require_choice
from minitensor.tensor.scalars import converted
from minitensor.tensor.spellings import same_as
from minitensor.uop import tensors
from minitensor.uop.composites import composite
from minitensor.uop.node import Dim, UOp, volume
from minitensor.uop.opcodes import Ops

Axes = int | Sequence[int] | None


def wide_float(dtype: DType) -> DType:
    """The dtype that statistics of `dtype` are computed in."""
    return accumulator_dtype(floating(dtype))


def _mean_like(x: UOp, kept: UOp) -> UOp:
    """The mean over the axes that `kept` has reduced, in the shape of `x` again."""
    sizes = (size for size, left in zip(x.shape, kept.shape, strict=True) if left != size)
    return (sum_to(x, kept.shape) / volume(sizes)).expand(x.shape)


def _softmax_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    return y * (g - sum_to(g * y, y.src[2].shape).expand(y.shape)), None


def _log_softmax_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    return g - y.exp() * sum_to(g, y.src[2].shape).expand(y.shape), None


def _standardize_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    scale = y.src[2]
    return (g - _mean_like(g, scale) - y * _mean_like(g * y, scale)) * scale.expand(y.shape), None


def _exponentials(x: UOp, axes: Sequence[int], finite: bool) -> tuple[UOp, UOp, UOp]:
    """The maximum, `exp(x - maximum)` and their sum. With `finite`, an infinite maximum is zero."""
    top = tensors.reduce(tensors.stop_gradient(x), Ops.MAX, axes)
    top = top.abs().eq(math.inf).where(0.0, top) if finite else top
    powers = (x - top.expand(x.shape)).exp()
    return top, powers, tensors.reduce(powers, Ops.ADD, axes)


def softmax_parts(x: UOp, axes: Sequence[int], empty_rows: bool) -> tuple[UOp, UOp, UOp]:
    """The softmax, and the `top` and `inverse` that make it `exp(x - top) * inverse`.

    With `empty_rows`, a row that is all minus infinity gives zeros instead of NaN.
    """
    top, powers, total = _exponentials(x, axes, finite=empty_rows)
    inverse = total.eq(0.0).where(0.0, 1.0 / total) if empty_rows else 1.0 / total
    value = tensors.with_gradient(powers * inverse.expand(x.shape), [x, top], _softmax_gradient)
    return value, top, tensors.stop_gradient(inverse)


@composite
def _softmax(x: UOp, *, axes: tuple[int, ...]) -> UOp:
    return softmax_parts(x, axes, empty_rows=False)[0]


@composite
def _log_softmax(x: UOp, *, axes: tuple[int, ...]) -> UOp:
    top, _, total = _exponentials(x, axes, finite=False)
    value = x - top.expand(x.shape) - total.log().expand(x.shape)
    return tensors.with_gradient(value, [x, top], _log_softmax_gradient)


def _moments(x: UOp, axes: Sequence[int]) -> tuple[UOp, UOp]:
    """The mean, and the biased variance."""
    count = volume(x.shape[axis] for axis in axes)
    mean = tensors.reduce(x, Ops.ADD, axes) / count
    deviations = x - mean.expand(x.shape)
    return mean, tensors.reduce(deviations * deviations, Ops.ADD, axes) / count


@composite
def _standardized(x: UOp, eps: UOp, *, axes: tuple[int, ...]) -> UOp:
    mean, variance = _moments(x, axes)
    variance, eps = aligned("layernorm", variance, eps)
    scale = 1.0 / (variance + eps).sqrt()
    value = (x - mean.expand(x.shape)) * scale.expand(x.shape)
    return tensors.with_gradient(value, [x, scale], _standardize_gradient)


def first_position(hit: UOp, axes: Sequence[int]) -> UOp:
    """Where along `axes`, counted row-major through them, `hit` is first true."""
    places = positions(hit, axes)
    return tensors.reduce(hit.where(places, places.dtype.max), Ops.MIN, axes)


def positions(x: UOp, axes: Sequence[int]) -> UOp:
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    count = volume(shape)
    return tensors.iota(count, tensors.position_dtype(count)).reshape(shape).expand(x.shape)


class Reductions(OpsMixin):
    def _dropped(self, kept: UOp, axes: Sequence[int], keepdim: bool) -> Self:
        shape = tuple(size for axis, size in enumerate(kept.shape) if keepdim or axis not in axes)
        return self._result(kept.reshape(shape))

    def _reduce(self, name: str, op: Ops, axis: Axes, keepdim: bool) -> Self:
        if (
            isinstance(axis, Core)
            and op in (Ops.MAX, Ops.MIN)
            and (axis.shape or axis.is_floating_point())
        ):
            raise ShapeError(f"{name}: takes an axis; for two tensors, use {name}imum")
        axes = as_axes(name, axis, self.shape)
        if op in (Ops.MAX, Ops.MIN) and any(self.shape[a] < 1 for a in axes):
            raise ShapeError(f"{name}: shape {self.shape} has no elements along the axes {axes}")
        return self._dropped(tensors.reduce(self.uop, op, axes), axes, keepdim)

    def _scaled(self, axes: Axes) -> tuple[Self, Self]:
        """Over the largest magnitude along the axes, so that no power overflows; and that scale."""
        x = self.cast(wide_float(self.dtype))
        top = tensors.reduce(
            tensors.stop_gradient(x.uop).abs(), Ops.MAX, as_axes("max", axes, self.shape)
        )
        scale = x._result(((top > 0.0) & (top < math.inf)).where(top, 1.0))
        return x / scale, scale

    def _count(self, name: str, axis: Axes) -> Dim:
        return volume(self.shape[a] for a in as_axes(name, axis, self.shape))

    def sum(
        self,
        axis: Axes = None,
        keepdim: bool = False,
        dtype: DTypeLike | None = None,
        *,
        dim: Axes = same_as("axis"),
    ) -> Self:
        """The sum. It is accumulated in at least 32 bits, and small integers stay that wide.

        >>> Tensor([[1, 2], [3, 4]]).sum(0).tolist()
        [4, 6]
        """
        own = floating(self.dtype) if self.is_floating_point() else accumulator_dtype(self.dtype)
        wanted = own if dtype is None else to_dtype(dtype)
        if self.dtype is wanted is accumulator_dtype(wanted):
            return self._reduce("sum", Ops.ADD, axis, keepdim)
        wide = self.cast(wanted).cast(accumulator_dtype(wanted))
        return wide._reduce("sum", Ops.ADD, axis, keepdim).cast(wanted)

    def prod(
        self,
        axis: Axes = None,
        keepdim: bool = False,
        dtype: DTypeLike | None = None,
        *,
        dim: Axes = same_as("axis"),
    ) -> Self:
        """The product along the axes."""
        wanted = self.dtype if dtype is None else to_dtype(dtype)
        wide = self.cast(wanted).cast(accumulator_dtype(wanted))
        return wide._reduce("prod", Ops.MUL, axis, keepdim).cast(wanted)

    def max(self, axis: Axes = None, keepdim: bool = False, *, dim: Axes = same_as("axis")) -> Self:
        """The largest value; NaN if there is one. Equal maxima share the gradient."""
        return self._reduce("max", Ops.MAX, axis, keepdim)

    def min(self, axis: Axes = None, keepdim: bool = False, *, dim: Axes = same_as("axis")) -> Self:
        """The smallest value; NaN if there is one. Equal minima share the gradient."""
        return self._reduce("min", Ops.MIN, axis, keepdim)

    def any(self, axis: Axes = None, keepdim: bool = False, *, dim: Axes = same_as("axis")) -> Self:
        """Whether some element along the axes is not zero."""
        axes = as_axes("any", axis, self.shape)
        return self._dropped(tensors.reduce(self.bool().uop, Ops.MAX, axes), axes, keepdim)

    def all(self, axis: Axes = None, keepdim: bool = False, *, dim: Axes = same_as("axis")) -> Self:
        """Whether every element along the axes is not zero."""
        return self.logical_not().any(axis, keepdim).logical_not()

    def mean(
        self, axis: Axes = None, keepdim: bool = False, *, dim: Axes = same_as("axis")
    ) -> Self:
        """The mean along the axes, as a float."""
        total = self.cast(wide_float(self.dtype)).sum(axis, keepdim)
        return (total / self._count("mean", axis)).cast(floating(self.dtype))

    def var_mean(
        self,
        axis: Axes = None,
        keepdim: bool = False,
        correction: float = 1,
        *,
        dim: Axes = same_as("axis"),
        unbiased: bool = same_as("correction"),
    ) -> tuple[Self, Self]:
        """The variance, from deviations so that a large mean does no harm, and the mean."""
        variance = self._deviations(axis)._mean_square(axis, keepdim, correction)
        return variance.cast(floating(self.dtype)), self.mean(axis, keepdim)

    def _deviations(self, axis: Axes) -> Self:
        x = self.cast(wide_float(self.dtype))
        return x - x.mean(axis, keepdim=True)

    def _mean_square(self, axis: Axes, keepdim: bool, correction: float) -> Self:
        free = self._count("var", axis) - correction
        free = free.maximum(0) if isinstance(free, UOp) else builtins.max(free, 0)
        return self.square().sum(axis, keepdim) / free

    def var(
        self,
        axis: Axes = None,
        keepdim: bool = False,
        correction: float = 1,
        *,
        dim: Axes = same_as("axis"),
        unbiased: bool = same_as("correction"),
    ) -> Self:
        """The variance along the axes, divided by the count less `correction`."""
        return self.var_mean(axis, keepdim, correction)[0]

    def std(
        self,
        axis: Axes = None,
        keepdim: bool = False,
        correction: float = 1,
        *,
        dim: Axes = same_as("axis"),
        unbiased: bool = same_as("correction"),
    ) -> Self:
        """The standard deviation: the root of `var`."""
        deviations, scale = self._deviations(axis)._scaled(axis)
        variance = deviations._mean_square(axis, keepdim, correction)
        root = variance.eq(0).where(0, variance.sqrt())  # whose gradient at zero is not NaN
        return (root * scale.reshape(root.shape)).cast(floating(self.dtype))

    def std_mean(
        self,
        axis: Axes = None,
        keepdim: bool = False,
        correction: float = 1,
        *,
        dim: Axes = same_as("axis"),
        unbiased: bool = same_as("correction"),
    ) -> tuple[Self, Self]:
        """The standard deviation and the mean."""
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def norm(
        self,
        p: float | str | None = 2,
        dim: Axes = None,
        keepdim: bool = False,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """The p-norm of the elements along the axes. Where it is zero, so is its gradient.

        `p` may be 0, negative or infinite. "fro" is 2, and "nuc" sums the singular values.

        >>> Tensor([3.0, -4.0]).norm().item()
        5.0
        """
        source, axes = self if dtype is None else self.cast(dtype), as_axes("norm", dim, self.shape)
        x = source.cast(wide_float(source.dtype))
        if p is None or isinstance(p, str):
            require_choice("norm", ("fro", "nuc", None), p=p)
            value = x._nuclear_norm(axes) if p == "nuc" else x._vector_norm(2, axes)
        else:
            value = x._vector_norm(p, axes)
        return self._dropped(value.uop.cast(floating(source.dtype)), axes, keepdim)

    def _vector_norm(self, p: float, axes: Sequence[int]) -> Self:
        size = self.abs()
        if p == math.inf:
            return size.max(axes, keepdim=True)
        if p == -math.inf:
            return size.min(axes, keepdim=True)
        if p == 0:  # through floor, whose gradient is zero, so that the result keeps a history
            return self.eq(0).where(self._unary(Ops.FLOOR), 1).sum(axes, keepdim=True)
        if p == 1:
            return size.sum(axes, keepdim=True)
        powers = (
            self.square() if p == 2 else size.eq(0).where(0 if p > 0 else math.inf, size.pow(p))
        )
        total = powers.sum(axes, keepdim=True)
        return total.eq(0).where(0 if p > 0 else math.inf, total.pow(1 / p))

    def _nuclear_norm(self, axes: Sequence[int]) -> Self:
        if len(axes) != 2:
            raise ShapeError(f"norm: 'nuc' is for two axes, not {len(axes)} of shape {self.shape}")
        matrices = self.permute([*(a for a in range(self.ndim) if a not in axes), *axes])
        kept = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return matrices.svd(full_matrices=False)[1].sum(-1).reshape(kept)

    def normalize(self, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Self:
        """Divided by the p-norm along an axis, or by `eps` if that is larger."""
        x, least = self.cast(wide_float(self.dtype)), None
        if p == math.inf:
            norm = x.abs().max(dim, keepdim=True)
        elif p == 0:
            norm = x.ne(0).sum(dim, keepdim=True, dtype=x.dtype)
        else:
            x, scale = self._scaled(dim)
            norm = x.abs().pow(p).sum(dim, keepdim=True).pow(1 / p)
            least = scale.div(eps, reverse=True)
        return (x / norm.clamp(eps if least is None else least)).cast(floating(self.dtype))

    def allclose(
        self, other: Self, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Self:
        """Whether `isclose` holds everywhere, as a tensor that works in an `if`."""
        return self.isclose(other, rtol, atol, equal_nan).all()

    def _position_of(self, name: str, op: Ops, axis: int | None, keepdim: bool) -> Self:
        axes = as_axes(name, axis if axis is None else as_axis(name, axis, self.shape), self.shape)
        x = self.uop.detach()
        best = self.detach()._reduce(name, op, axes, keepdim=True).uop.expand(x.shape)
        return self._dropped(first_position(x.eq(best) | x.ne(x), axes), axes, keepdim)

    def argmax(
        self, axis: int | None = None, keepdim: bool = False, *, dim: int | None = same_as("axis")
    ) -> Self:
        """The position of the first maximum; with no axis, in the flattened tensor."""
        return self._position_of("argmax", Ops.MAX, axis, keepdim)

    def argmin(
        self, axis: int | None = None, keepdim: bool = False, *, dim: int | None = same_as("axis")
    ) -> Self:
        """The position of the first minimum; with no axis, in the flattened tensor."""
        return self._position_of("argmin", Ops.MIN, axis, keepdim)

    def logsumexp(
        self, axis: Axes = None, keepdim: bool = False, *, dim: Axes = same_as("axis")
    ) -> Self:
        """`log(sum(exp(x)))` along the axes, without overflow."""
        axes = as_axes("logsumexp", axis, self.shape)
        top, _, total = _exponentials(self.uop.cast(wide_float(self.dtype)), axes, finite=True)
        return self._dropped((top + total.log()).cast(floating(self.dtype)), axes, keepdim)

    def softmax(
        self, axis: int = -1, dtype: DTypeLike | None = None, *, dim: int = same_as("axis")
    ) -> Self:
        """Exponentials that sum to 1 along an axis.

        >>> Tensor([1e4, 0.0, float("-inf")]).softmax().tolist()
        [1.0, 0.0, 0.0]
        """
        x = self.uop if dtype is None else self.uop.cast(dtype)
        value = _softmax(x.cast(wide_float(x.dtype)), axes=as_axes("softmax", axis, x.shape))
        return self._result(value.cast(floating(x.dtype)))

    def softmin(
        self, axis: int = -1, dtype: DTypeLike | None = None, *, dim: int = same_as("axis")
    ) -> Self:
        """The softmax of the negated values."""
        return (-self.cast(floating(self.dtype))).softmax(axis, dtype)

    def log_softmax(
        self, axis: int = -1, dtype: DTypeLike | None = None, *, dim: int = same_as("axis")
    ) -> Self:
        """The logarithm of the softmax, without its underflow."""
        source = self if dtype is None else self.cast(dtype)
        x = source.uop.cast(wide_float(source.dtype))
        value = _log_softmax(x, axes=as_axes("log_softmax", axis, x.shape))
        return self._result(value.cast(floating(source.dtype)))

    def _standardized(self, axes: Axes, eps: float) -> Self:
        """Zero mean and unit variance over some axes."""
        x = self.uop.cast(wide_float(self.dtype))
        least = converted("layernorm", self._operand("layernorm", eps), x.dtype)
        value = _standardized(x, least, axes=as_axes("layernorm", axes, x.shape))
        return self._result(value.cast(floating(self.dtype)), eps)

    def _standardize(self, axes: Axes, eps: float) -> tuple[Self, Self, Self]:
        """The same, with that mean and biased variance."""
        x = self.uop.cast(wide_float(self.dtype))
        mean, variance = map(self._result, _moments(x, as_axes("layernorm", axes, x.shape)))
        return self._standardized(axes, eps), mean, variance
