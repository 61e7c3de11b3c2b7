"""Linear algebra: decompositions of the last two axes. Their graphs do not grow with the size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Self

from minitensor.dtype import dtypes
from minitensor.errors import ShapeError
from minitensor.tensor import factorizations
from minitensor.tensor.arguments import static_size
from minitensor.tensor.batch_loops import Batch
from minitensor.tensor.factorizations import epsilon, identity_like, swapped, tril, triu
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import wide_float
from minitensor.tensor.ops.solvers import lower_inverse, unchecked_inverse
from minitensor.tensor.options import require_choice
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, upper, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.tensors import batched_dot

_MATRIX = (-2, -1)
# Singular values that are this many roundings apart, or fewer, count as equal.
_TIE = 64


def _qr_factors(packed: UOp, rows: Dim) -> tuple[UOp, UOp]:
    """The reduced Q and R, from Q transposed with R beside it."""
    r = tensors.narrow(packed, 2, rows, packed.shape[2] - rows)
    return swapped(tensors.narrow(packed, 2, 0, rows)), triu(r)


def _qr_gradient(g: UOp, y: UOp) -> tuple[UOp]:
    """The closed form. It is not finite if a column that Q depends on adds nothing to the rank."""
    a = y.src[1]
    (q, r), (by_q, by_r) = _qr_factors(y, a.shape[1]), _qr_factors(g, a.shape[1])
    direct, count = batched_dot(q, by_r, "ik kj ij"), min(upper(a.shape[1]) - 1, upper(a.shape[2]))
    if not count:
        return (direct,)
    along = batched_dot(q, by_q, "ki kj ij")
    turn = along - batched_dot(by_r, r, "ik jk ij")
    turn = tril(turn - swapped(turn), -1)
    if q.shape[1] == q.shape[2]:
        moved = batched_dot(q, turn, "ik kj ij")
    else:  # Q can also turn out of the space that it spans
        moved = batched_dot(q, turn - along, "ik kj ij") + by_q
    inverse = lower_inverse(swapped(tensors.shrink(r, (0, 0, 0), (r.shape[0], count, count))))
    moved = batched_dot(tensors.narrow(moved, 2, 0, count), inverse, "ik kj ij")
    return (direct + tensors.pad(moved, (0, 0, 0), a.shape),)


def _completion_gradient(g: UOp, y: UOp) -> tuple[UOp]:
    """The reflections, and so the other columns of Q, follow from their first columns `Q1`.

    With `W = I - Q1`, whose square top is `W1` and whose rest is `W2`, those other columns are
    `I - W @ X` for `X = inv(W1).T @ W2.T`.
    """
    w = identity_like(y.src[1]) - y.src[1]
    rows, columns = w.shape[1:]
    inverse = unchecked_inverse(tensors.narrow(w, 1, 0, columns))
    x = batched_dot(inverse, tensors.narrow(w, 1, columns, rows - columns), "ki jk ij")
    h = batched_dot(inverse, batched_dot(w, g, "ki kj ij"), "ik kj ij")
    through_x = tensors.cat([-batched_dot(x, h, "ik jk ij"), swapped(h)], 1)
    return (batched_dot(g, x, "ik jk ij") + through_x,)


def _qr(a: UOp, width: int) -> tuple[UOp, UOp]:
    rank = min(map(upper, a.shape[1:]))
    whole, r, signs = factorizations.qr(tensors.stop_gradient(a), is_complete=width > rank)
    # One node, since the gradient of each factor needs the other.
    packed = tensors.cat([tensors.narrow(x, 1, 0, rank) for x in (swapped(whole), r)], 2)
    q, top = _qr_factors(tensors.with_gradient(packed, [a], _qr_gradient), a.shape[1])
    if width == rank:
        return q, top
    reflected = q * tensors.narrow(signs, 2, 0, rank).expand(q.shape)
    rest = tensors.narrow(whole, 2, rank, width - rank)
    rest = tensors.with_gradient(rest, [reflected], _completion_gradient)
    return tensors.cat([q, rest], 2), tensors.pad(top, (0, 0, 0), r.shape)


def _factors(packed: UOp) -> tuple[UOp, UOp, UOp]:
    """U, V and a row of singular values, from a matrix that has them one below the other."""
    axis, (height, columns) = len(packed.shape) - 2, packed.shape[-2:]
    rows = height - columns - 1
    u, v = tensors.narrow(packed, axis, 0, rows), tensors.narrow(packed, axis, rows, columns)
    return u, v, tensors.narrow(packed, axis, height - 1, 1)


def _singular_value_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    u, v, _ = _factors(y.src[2])
    return batched_dot(u * g.expand(u.shape), v, "ik jk ij"), None


def _svd_gradient(g: UOp, y: UOp) -> tuple[UOp]:
    """The closed form, which needs none of the rotations.

    The vectors of equal singular values are any basis of their plane, and have no derivative.
    Where a gradient reaches them the result is NaN, never the ratio of two rounding errors.
    """
    (u, v, values), (gu, gv, by_values) = _factors(y), _factors(g)
    axis, s = len(y.shape) - 2, values.expand(v.shape)
    along_u, along_v = batched_dot(u, gu, "ki kj ij"), batched_dot(v, gv, "ki kj ij")
    a, b = along_u - swapped(along_u), along_v - swapped(along_v)
    gap, total = s - swapped(s), s + swapped(s)
    is_tie = gap.abs() <= s.maximum(swapped(s)) * (_TIE * epsilon(s))
    # A gradient that is in proportion to a value of zero does not show, so zeros count as used.
    in_u, in_v = (tensors.reduce(x.ne(0.0), Ops.MAX, [axis]) for x in (gu, gv))
    is_used = (in_u | in_v | values.eq(0.0)).expand(v.shape)
    at_tie = (is_used | swapped(is_used)).where(math.nan, tensors.zeros_like(gap))
    turning = (is_tie.where(at_tie, (a + b) / gap) + (a - b) / total) * 0.5
    row, column = (tensors.iota_along(v.shape, axis + n, dtypes.int32) for n in (0, 1))
    left = batched_dot(u, row.eq(column).where(by_values.expand(v.shape), turning), "ik kj ij")
    if u.shape != v.shape:  # U can also turn out of the space that it spans
        left = left + (gu - batched_dot(u, along_u, "ik kj ij")) / values.expand(u.shape)
    return (batched_dot(left, v, "ik jk ij"),)


class Linalg(OpsMixin):
    def _matrix_size(self, name: str) -> tuple[int, int]:
        if self.ndim < 2:
            raise ShapeError(f"{name}: needs a matrix, got shape {self.shape}")
        return static_size(name, self.shape[-2]), static_size(name, self.shape[-1])

    def _swapped(self) -> Self:
        return self._result(swapped(self.uop))

    def newton_schulz(self, steps: int, params: Sequence[float], eps: float = 1e-7) -> Self:
        """Brings the singular values towards 1, by `steps` rounds of an odd polynomial.

        The matrix is first divided by its Frobenius norm. `params[k]` multiplies `(X X^T)^k X`.
        """
        rows, columns = self._matrix_size("newton_schulz")
        if not params:
            raise ShapeError("newton_schulz: params needs at least one coefficient")
        if rows > columns:
            return self._swapped().newton_schulz(steps, params, eps)._swapped()
        x, scale = self._scaled(_MATRIX)
        norm = x.square().sum(_MATRIX, keepdim=True).sqrt()
        x = (x / (norm + scale.div(eps, reverse=True))).cast(floating(self.dtype))
        for _ in range(steps):
            gram, total = x @ x._swapped(), x * params[-1]
            for coefficient in reversed(params[:-1]):
                total = gram @ total + x * coefficient
            x = total
        return x

    def qr(self, mode: str = "complete") -> tuple[Self, Self]:
        """An orthogonal Q and an upper triangular R, by Householder reflections.

        Q is square. With `mode="reduced"` it has no more columns than this matrix.
        """
        rows, columns = self._matrix_size("qr")
        require_choice("qr", ("complete", "reduced"), mode=mode)
        width = rows if mode == "complete" else min(rows, columns)
        x, scale = self._scaled(_MATRIX)
        if 0 in self.shape:
            q, r = self.eye(rows, width, dtype=x.dtype) + x.sum(_MATRIX, True), x[..., :width, :]
        else:
            q, r = x._on_batch(lambda a: _qr(a, width))
        return q.cast(floating(self.dtype)), (r * scale).cast(floating(self.dtype))

    def _on_batch(self, factor: Callable[[UOp], Sequence[UOp]]) -> list[Self]:
        """Applies a factorization, which takes matrices with one axis before them."""
        lead = self.shape[:-2]
        matrices = self.uop.reshape((volume(lead), *self.shape[-2:]))
        results = map(Batch(matrices).released, factor(matrices))
        return [self._result(x.reshape(lead + x.shape[1:])) for x in results]

    def svd(self, full_matrices: bool = True) -> tuple[Self, Self, Self]:
        """U, the singular values from the largest down, and V transposed, by Jacobi rotations.

        The gradient is NaN if it passes through the vectors of a repeated singular value.
        """
        rows, columns = self._matrix_size("svd")
        if rows < columns:
            v, values, u = self._swapped().svd(full_matrices)
            return u._swapped(), values, v._swapped()
        x = self.uop.cast(wide_float(self.dtype))
        factors = [factor.uop for factor in self._result(tensors.stop_gradient(x))._thin_svd()]
        # One node, since the gradient of each factor needs the others. The values also have a
        # node of their own, whose gradient exists even where they repeat.
        packed = tensors.with_gradient(tensors.cat(factors, self.ndim - 2), [x], _svd_gradient)
        values = self._result(
            tensors.with_gradient(factors[2], [x, packed], _singular_value_gradient)
        )
        u, v, _ = map(self._result, _factors(packed))
        if full_matrices and rows > columns:
            u = u.cat(u.qr()[0][..., columns:], dim=-1)
        dtype = floating(self.dtype)
        return u.cast(dtype), values[..., 0, :].cast(dtype), v._swapped().cast(dtype)

    def _thin_svd(self) -> tuple[Self, Self, Self]:
        """U, V and a row of singular values, of a matrix that is not wide."""
        columns = self._matrix_size("svd")[1]
        if 0 in self.shape:
            return self, self[..., :columns, :], self.sum(-2, keepdim=True)
        x, scale = self._swapped()._scaled(_MATRIX)
        (turned,) = x._on_batch(lambda rows: [factorizations.orthogonalise(rows)])
        values, order = (t[..., :columns] for t in turned.square().sum(-1).sqrt().sort(-1, True))
        turned = turned.gather(-2, order.unsqueeze(-1).expand(x.shape))
        # V is not carried through the rotations, since `x.T @ U` has its columns, times the values.
        u = turned._swapped()._normalised()
        return u, (x @ u)._normalised(), values.unsqueeze(-2) * scale

    def _normalised(self) -> Self:
        """Orthogonal columns at a length of 1. QR also finds some where the rank runs out."""
        q, r = self.qr("reduced")
        return (r.diagonal(0, -2, -1) < 0).unsqueeze(-2).where(-q, q)
