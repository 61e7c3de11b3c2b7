"""Matrix products and determinants."""

from __future__ import annotations

from typing import Literal

from minitensor.nn.onnx.registry import MICROSOFT, operator
from minitensor.nn.onnx.values import sizes_of, widened
from minitensor.tensor import Tensor

_MOST_ROWS = 1024  # of a determinant, whose graph grows with them


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    if b.ndim != 2:
        raise ValueError("its second input must be a matrix")
    a, b = a.transpose(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b
    bias = None if c is None or beta == 0 else c if beta == 1 else c * beta
    y = a.linear(b, bias) if alpha == 1 else (a @ b) * alpha + (0 if bias is None else bias)
    return y if a.is_floating_point() else y.cast(a.dtype)


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: Literal[0] = 0,
    transBatchB: Literal[0] = 0,
) -> Tensor:
    a = a.transpose(-1, -2) if transA and a.ndim > 1 else a
    b = b.transpose(-1, -2) if transB and b.ndim > 1 else b
    return (a @ b) * alpha


@operator("Einsum")
def einsum(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    y = Tensor.einsum(equation, first, *rest)
    return y if first.is_floating_point() else y.cast(first.dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Each step leaves a matrix one smaller."""
    size = sizes_of(x)[-1]
    if x.shape[-2] != size or size > _MOST_ROWS:
        raise ValueError(f"it takes square matrices of up to {_MOST_ROWS} rows")
    rest = widened(x)
    product = Tensor.ones((*x.shape[:-2], 1, 1), dtype=rest.dtype)
    for left in range(size, 0, -1):
        best = rest[..., :1].abs().argmax(-2, keepdim=True)
        row = rest.gather(-2, best.expand(*best.shape[:-1], left))
        below = best.eq(Tensor.arange(1, left).unsqueeze(1)).where(
            rest[..., :1, :], rest[..., 1:, :]
        )
        pivot = row[..., :1]
        product = product * best.eq(0).where(pivot, -pivot)
        factors = below[..., :1] / pivot.eq(0).where(1, pivot)
        rest = (below[..., 1:] - factors * row[..., 1:]).contiguous()
    return product.reshape(x.shape[:-2]).cast(x.dtype)
