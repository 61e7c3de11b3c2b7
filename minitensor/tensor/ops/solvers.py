"""Linear systems in the last two axes: `solve`, `inverse` and `cholesky`.

A matrix that is singular, or not positive definite, raises `LinAlgError` by the next read. The
gradients are closed forms that use the same factors, and can be differentiated again.
"""

from __future__ import annotations

import math
from typing import Self

from minitensor.base.mesh import Sharding
from minitensor.dtype import dtypes, promote
from minitensor.errors import ShapeError
from minitensor.tensor import factorizations
from minitensor.tensor.arguments import broadcast_shape
from minitensor.tensor.batch_loops import Batch
from minitensor.tensor.core import check_devices
from minitensor.tensor.factorizations import (
    Triangle,
    column_in,
    diagonal,
    epsilon,
    identity_like,
    lower_triangle,
    swapped,
    triangles_of_lu,
    tril,
)
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import wide_float
from minitensor.tensor.options import FLAG, require
from minitensor.tensor.subscripts import located
from minitensor.uop import tensors
from minitensor.uop.node import UOp, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.tensors import batched_dot


def _refusing(name: str, complaint: str, is_bad: UOp, value: UOp) -> UOp:
    """`value`, which cannot be computed without a kernel's check that no element is bad."""
    flag = tensors.reduce(is_bad, Ops.MAX, [1, 2]).cast(dtypes.int32)
    check = UOp(Ops.CHECK, flag.dtype, (flag, UOp.const(1, flag.dtype)), complaint)
    return located(name, check).eq(0).expand(value.shape).where(value, math.nan)


def _factored(name: str, a: UOp) -> tuple[Triangle, Triangle, UOp]:
    """L, U and the order of the rows, of matrices that are checked not to be singular."""
    packed, order = factorizations.lu(tensors.stop_gradient(a))
    # A pivot that is less than the rounding of what was subtracted from it has no correct digit.
    terms = swapped(tril((packed * swapped(packed)).abs(), -1))
    pivots, noise = diagonal(packed).abs(), tensors.reduce(terms, Ops.ADD, [1]) * epsilon(a)
    packed = _refusing(name, "the matrix is singular", pivots.eq(0.0) | (pivots < noise), packed)
    return *triangles_of_lu(packed), order


def _inverted(a: UOp, lower: Triangle, upper: Triangle, order: UOp) -> UOp:
    shuffle = column_in(a).eq(order.expand(a.shape)).cast(a.dtype)
    return tensors.with_gradient(upper.solve(lower.solve(shuffle)), [a], _inverse_gradient)


def unchecked_inverse(a: UOp) -> UOp:
    """For a gradient, which is NaN or infinite where the matrix is singular."""
    packed, order = factorizations.lu(tensors.stop_gradient(a))
    return _inverted(a, *triangles_of_lu(packed), order)


def _solved(
    a: UOp, b: UOp, lower: Triangle, upper: Triangle, order: UOp, transposed: bool = False
) -> UOp:
    """`x` with `a @ x = b`, or `a.T @ x = b`, from the factors of `a`."""
    rhs, order_of_rows = tensors.stop_gradient(b), order.expand(b.shape)
    if transposed:
        x = lower.transposed().solve(upper.transposed().solve(rhs))
        x = tensors.scatter(tensors.zeros_like(x), order_of_rows, x, 1, None)
    else:
        x = upper.solve(lower.solve(tensors.gather(rhs, order_of_rows, 1)))
    rule = _transposed_solve_gradient if transposed else _solve_gradient
    factors = lower.matrix, lower.inverses, upper.inverses, order
    return tensors.with_gradient(x, [a, b, *factors], rule)


def _solved_again(g: UOp, x: UOp, transposed: bool) -> UOp:
    """For another right side, with the factors that gave `x`."""
    _, a, _, matrix, of_lower, of_upper, order = x.src
    triangles = Triangle(matrix, of_lower, True), Triangle(matrix, of_upper, False)
    return _solved(a, g, *triangles, order, transposed)


def _solve_gradient(g: UOp, x: UOp) -> list[UOp | None]:
    by_b = _solved_again(g, x, transposed=True)
    return [-batched_dot(by_b, x, "ik jk ij"), by_b, None, None, None, None]


def _transposed_solve_gradient(g: UOp, x: UOp) -> list[UOp | None]:
    by_b = _solved_again(g, x, transposed=False)
    return [-batched_dot(x, by_b, "ik jk ij"), by_b, None, None, None, None]


def _inverse_gradient(g: UOp, y: UOp) -> tuple[UOp]:
    return (-batched_dot(y, batched_dot(g, y, "ik jk ij"), "ki kj ij"),)


def lower_inverse(lower: UOp) -> UOp:
    inverse = lower_triangle(tensors.stop_gradient(lower)).solve(identity_like(lower))
    return tensors.with_gradient(inverse, [lower], _inverse_gradient)


def _cholesky_gradient(g: UOp, lower: UOp) -> tuple[UOp]:
    """For a symmetric matrix: `inv(L).T @ S @ inv(L)`, with S from the lower half of `L.T @ g`."""
    inverse, product = lower_inverse(lower), batched_dot(lower, tril(g), "ki kj ij")
    middle = (tril(product) + swapped(tril(product, -1))) * 0.5
    return (batched_dot(inverse, batched_dot(middle, inverse, "ik kj ij"), "ki kj ij"),)


class Solvers(OpsMixin):
    def _squares(self, name: str) -> UOp:
        """As one batch of matrices, in at least float32."""
        if self.ndim < 2 or self.shape[-1] != self.shape[-2]:
            raise ShapeError(f"{name}: needs square matrices, got shape {self.shape}")
        x = self.uop.cast(wide_float(self.dtype))
        return x.reshape((volume(self.shape[:-2]), *self.shape[-2:]))

    def cholesky(self, upper: bool = False) -> Self:
        """The lower triangular L with `L @ L.T == self`, from the lower triangle alone.

        With `upper` it is L transposed, from the upper triangle.

        >>> Tensor([[4.0, 2.0], [2.0, 10.0]]).cholesky().tolist()
        [[2.0, 0.0], [1.0, 3.0]]
        """
        require("cholesky", FLAG, upper=upper)
        x = self._squares("cholesky")
        if 0 not in x.shape:
            a = swapped(x) if upper else x
            lower = factorizations.cholesky(tensors.stop_gradient(a))
            is_bad = ~(diagonal(lower) > 0.0)
            lower = _refusing("cholesky", "the matrix is not positive definite", is_bad, lower)
            lower = Batch(a).released(tensors.with_gradient(lower, [a], _cholesky_gradient))
            x = swapped(lower) if upper else lower
        return self._result(x.reshape(self.shape).cast(floating(self.dtype)))

    def inverse(self) -> Self:
        """The inverse of each matrix. To apply it to something, `solve` is faster and more exact.

        >>> Tensor([[0.0, 2.0], [4.0, 0.0]]).inverse().tolist()
        [[0.0, 0.25], [0.5, 0.0]]
        """
        x = self._squares("inverse")
        if 0 not in x.shape:
            x = Batch(x).released(_inverted(x, *_factored("inverse", x)))
        return self._result(x.reshape(self.shape).cast(floating(self.dtype)))

    def solve(self, b: Self) -> Self:
        """The `x` with `self @ x == b`, by LU with partial pivoting. Batches broadcast.

        `b` holds vectors if it has one axis, or this shape without its last. A matrix is singular
        if a pivot is zero or all rounding error.

        >>> Tensor([[2.0, 1.0], [0.0, 4.0]]).solve(Tensor([4.0, 8.0])).tolist()
        [1.0, 2.0]
        """
        b, size = self._as_tensor("solve", b), self._squares("solve").shape[1]
        are_vectors = b.ndim == 1 or b.shape == self.shape[:-1]
        columns = b.unsqueeze(-1) if are_vectors else b
        if columns.shape[-2:-1] != (size,):
            raise ShapeError(f"solve: b of shape {b.shape} does not fit {self.shape}")
        x = self._solve_columns(columns)
        return x.reshape(x.shape[:-1]) if are_vectors else x

    def _solve_columns(self, b: Self) -> Self:
        """A matrix that is broadcast is factored once, and those axes of `b` join its columns."""
        check_devices("solve", self.uop, b.uop)
        dtype = floating(promote(self.dtype, b.dtype))
        a = self.cast(wide_float(dtype))._squares("solve")
        batch = broadcast_shape("solve", self.shape[:-2], b.shape[:-2])
        own = (1,) * (len(batch) + 2 - self.ndim) + self.shape[:-2]
        shared = [axis for axis, size in enumerate(own) if size == 1]
        order = [*(n for n in range(len(batch) + 1) if n not in shared), *shared, len(batch) + 1]
        rhs = tensors.permute(tensors.broadcast(b.uop.cast(a.dtype), batch + b.shape[-2:]), order)
        x = rhs.reshape((*a.shape[:2], volume(rhs.shape[-1 - len(shared) :])))
        if 0 in x.shape:
            x = batched_dot(a, x, "ik kj ij")  # which is as empty, and has a history
        else:
            a = a if a.device or not x.device else tensors.reshard(a, Sharding.replicated(x.device))
            x = Batch(a).released(_solved(a, x, *_factored("solve", a)))
        return self._result(
            tensors.permute(x.reshape(rhs.shape), tensors.inverse(order)).cast(dtype), b
        )
