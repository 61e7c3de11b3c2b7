"""Linear algebra: decompositions of the last two axes, as fixed sequences of ordinary ops.

The graph grows with the number of columns, so they suit matrices of up to a few hundred.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from minitensor.dtype import dtypes, to_numpy
from minitensor.errors import ShapeError
from minitensor.tensor.arguments import static_size
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import wide_float
from minitensor.tensor.options import require_choice
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.tensors import batched_dot

_MATRIX = (-2, -1)
# Singular values that are this many roundings apart, or fewer, count as equal.
_TIE = 64


def _undefined_gradient(g: UOp, y: UOp) -> tuple[UOp, None]:
    return y.src[2].where(math.nan, g), None


def _swapped(x: UOp) -> UOp:
    rank = len(x.shape)
    return tensors.permute(x, [*range(rank - 2), rank - 1, rank - 2])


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
    a, b = along_u - _swapped(along_u), along_v - _swapped(along_v)
    gap, total = s - _swapped(s), s + _swapped(s)
    is_tie = gap.abs() <= s.maximum(_swapped(s)) * (_TIE * float(np.finfo(to_numpy(s.dtype)).eps))
    # A gradient that is in proportion to a value of zero does not show, so zeros count as used.
    in_u, in_v = (tensors.reduce(x.ne(0.0), Ops.MAX, [axis]) for x in (gu, gv))
    is_used = (in_u | in_v | values.eq(0.0)).expand(v.shape)
    at_tie = (is_used | _swapped(is_used)).where(math.nan, tensors.zeros_like(gap))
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
        return self._result(_swapped(self.uop))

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
        r, scale = self._scaled(_MATRIX)
        line, reflections = self.arange(rows).unsqueeze(1), []
        signs = self.full((*self.shape[:-2], rows, 1), 1.0, r.dtype)
        for step in range(min(rows - 1, columns)):
            # A variable, so that all steps share their kernels.
            at = UOp.variable("column", 0, min(rows, columns) - 1).bind(step)
            column = (line >= at).where(r[..., at : at + 1], 0)._scaled(-2)[0]
            normal, is_aligned = column._reflection(line.eq(at), column[..., at : at + 1, :])
            r = (r - normal @ (normal._swapped() @ r)).contiguous()
            # As in LAPACK, a column with nothing below the diagonal keeps its sign.
            signs = (is_aligned & line.eq(at)).where(-1.0, signs).contiguous()
            reflections.append(normal)
        q = self.eye(rows, width, dtype=r.dtype) * signs
        for normal in reversed(reflections):
            q = (q - normal @ (normal._swapped() @ q)).contiguous()
        r = (r * signs * scale)[..., :width, :].triu()
        return q.cast(floating(self.dtype)), r.cast(floating(self.dtype))

    def _reflection(self, is_pivot: Self, pivot: Self) -> tuple[Self, Self]:
        """The `n` for which `I - n @ n.T` takes a column to its pivot, and whether it is there."""
        tail = is_pivot.where(0, self).square().sum(-2, keepdim=True)
        length = (pivot.square() + tail).sqrt()
        normal = is_pivot.where(pivot + length.copysign(pivot), self)
        normal = length.eq(0).where(0, normal * (length * (length + pivot.abs())).rsqrt())
        # A column of zeros points nowhere, so Q has no derivative there.
        is_zero = length.eq(0).expand(self.shape).uop
        node = tensors.with_gradient(normal.uop, [normal.uop, is_zero], _undefined_gradient)
        return self._result(node).contiguous(), tail.eq(0) & length.ne(0)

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
        rows, columns = self._matrix_size("svd")
        # A row per column of the matrix, with that column of V behind it.
        x, scale = self._swapped()._scaled(_MATRIX)
        identity = self.eye(columns, dtype=x.dtype).expand(*self.shape[:-2], columns, columns)
        work = x.cat(identity, dim=-1)._orthogonalised(rows)
        values, order = work[..., :rows].square().sum(-1).sqrt().sort(descending=True)
        work = work.gather(-2, order.unsqueeze(-1).expand(work.shape))
        # QR normalises the columns, and finds orthogonal ones where the rank runs out.
        q, r = work[..., :rows]._swapped().qr("reduced")
        u = (r.diagonal(0, -2, -1) < 0).unsqueeze(-2).where(-q, q)
        return u, work[..., rows:]._swapped(), values.unsqueeze(-2) * scale

    def _orthogonalised(self, length: int) -> Self:
        """Rotates pairs of rows until their first `length` elements are orthogonal."""
        count = static_size("svd", self.shape[-2])
        if count < 2:
            return self
        half = (count + 1) // 2
        work = self.pad((0, 0, 0, count % 2))
        # A round robin: the first row stays and the others move one seat on, so that all meet.
        seats = [*range(1, half), *reversed(range(half, 2 * half))]
        moves = dict(zip(seats, [seats[-1], *seats[:-1]], strict=True))
        turn = self._as_tensor("svd", [moves.get(seat, 0) for seat in range(2 * half)])
        for _ in range((2 * half - 1) * (count.bit_length() + 4)):
            a, b = work.split(half, -2)
            aa, bb, ab = (
                (x * y)[..., :length].sum(-1, keepdim=True) for x, y in ((a, a), (b, b), (a, b))
            )
            gap = bb - aa
            tangent = ab.eq(0).where(
                0, ab * 2 / (gap + (gap.square() + ab.square() * 4).sqrt().copysign(gap))
            )
            cosine = (tangent.square() + 1).rsqrt()
            a, b = (a - b * tangent) * cosine, (b + a * tangent) * cosine
            work = a.cat(b, dim=-2)[..., turn, :].contiguous()
        return work[..., :count, :]
