"""Linear algebra: decompositions of the last two axes, as fixed sequences of ordinary ops.

The graph grows with the number of columns, so they suit matrices of up to a few hundred.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from minitensor.errors import ShapeError
from minitensor.tensor.arguments import static_size
from minitensor.tensor.ops.elementwise import floating
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.ops.reduce import wide_float
from minitensor.uop.node import UOp


class Linalg(OpsMixin):
    def _matrix_size(self, name: str) -> tuple[int, int]:
        if self.ndim < 2:
            raise ShapeError(f"{name}: needs a matrix, got shape {self.shape}")
        return static_size(name, self.shape[-2]), static_size(name, self.shape[-1])

    def _swapped(self) -> Self:
        return self.transpose(-2, -1)

    def _scaled(self) -> tuple[Self, Self]:
        """Each matrix over its largest magnitude, so that no square overflows; and that scale."""
        x = self.cast(wide_float(self.dtype))
        largest = x.detach().abs().pad((0, 1, 0, 1)).max((-2, -1), keepdim=True)
        scale = largest.eq(0).where(1, largest)
        return x / scale, scale

    def newton_schulz(self, steps: int, params: Sequence[float], eps: float = 1e-7) -> Self:
        """Brings the singular values towards 1, by `steps` rounds of an odd polynomial.

        The matrix is first divided by its Frobenius norm. `params[k]` multiplies `(X X^T)^k X`.
        """
        rows, columns = self._matrix_size("newton_schulz")
        if not params:
            raise ShapeError("newton_schulz: params needs at least one coefficient")
        if rows > columns:
            return self._swapped().newton_schulz(steps, params, eps)._swapped()
        x = self / (self.square().sum((-2, -1), keepdim=True).sqrt() + eps)
        for _ in range(steps):
            gram, total = x @ x._swapped(), x * params[-1]
            for coefficient in reversed(params[:-1]):
                total = gram @ total + x * coefficient
            x = total
        return x

    def qr(self) -> tuple[Self, Self]:
        """A square orthogonal Q and an upper triangular R, by Householder reflections."""
        rows, columns = self._matrix_size("qr")
        r, scale = self._scaled()
        q = self.eye(rows, dtype=r.dtype).expand(*self.shape[:-2], rows, rows)
        line = self.arange(rows).unsqueeze(1)
        for step in range(min(rows - 1, columns)):
            # A variable, so that all steps share their kernels.
            at = UOp.variable("column", 0, min(rows, columns) - 1).bind(step)
            pivot = r[..., at : at + 1, at : at + 1]
            below = (line > at).where(r[..., at : at + 1], 0)
            tail = below.square().sum(-2, keepdim=True)
            lead = pivot + (pivot.square() + tail).sqrt().copysign(pivot)
            normal = line.eq(at).where(lead, below)
            scaled = tail.eq(0).where(0, normal * 2 / (lead.square() + tail))
            r = (r - scaled @ (normal._swapped() @ r)).contiguous()
            q = (q - (q @ normal) @ scaled._swapped()).contiguous()
        return q.cast(floating(self.dtype)), (r.triu() * scale).cast(floating(self.dtype))

    def svd(self, full_matrices: bool = True) -> tuple[Self, Self, Self]:
        """U, the singular values from the largest down, and V transposed, by Jacobi rotations."""
        rows, columns = self._matrix_size("svd")
        if rows < columns:
            v, values, u = self._swapped().svd(full_matrices)
            return u._swapped(), values, v._swapped()
        # A row per column of the matrix, with that column of V behind it.
        x, scale = self._swapped()._scaled()
        identity = self.eye(columns, dtype=x.dtype).expand(*self.shape[:-2], columns, columns)
        work = x.cat(identity, dim=-1)._orthogonalised(rows)
        values, order = work[..., :rows].square().sum(-1).sqrt().sort(descending=True)
        work = work.gather(-2, order.unsqueeze(-1).expand(work.shape))
        # QR normalises the columns, and finds orthogonal ones where the rank runs out.
        q, r = work[..., :rows]._swapped().qr()
        signs = (r.diagonal(0, -2, -1) < 0).where(-1, 1).pad((0, rows - columns), value=1)
        u = q * signs.unsqueeze(-2)
        dtype = floating(self.dtype)
        return (
            (u if full_matrices else u[..., :columns]).cast(dtype),
            (values * scale[..., 0]).cast(dtype),
            work[..., rows:].cast(dtype),
        )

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
