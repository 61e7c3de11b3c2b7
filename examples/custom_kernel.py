"""A matrix product written as loops, with a gradient, on arguments that are split and copied."""

from minitensor import Partial, Replicate, Shard, Tensor
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import AxisType
from minitensor.uop.records import KernelInfo

# The placements of (C, A, B) for which each device can work on just what it holds.
RULES = [
    (Shard(0), Shard(0), Replicate()),
    (Shard(1), Replicate(), Shard(1)),
    (Partial(), Shard(1), Shard(0)),
]


def gemm(C: UOp, A: UOp, B: UOp) -> UOp:
    i, j = UOp.range(C.shape[0], 0), UOp.range(C.shape[1], 1)
    k = UOp.range(A.shape[1], 2, axis_type=AxisType.REDUCE)
    zeroed = C[i, j].set(0.0)
    summed = zeroed[i, j].set(zeroed.after(k)[i, j] + A[i, k] * B[k, j], end=k)
    return summed.end(i, j).sink(arg=KernelInfo(name="gemm", opts_to_apply=()))


def gemm_gradient(gradient: UOp, kernel: UOp) -> tuple[None, UOp, UOp]:
    _, a, b = map(Tensor, kernel.src)
    return None, matmul(Tensor(gradient), b.T).uop, matmul(a.T, Tensor(gradient)).uop


def matmul(a: Tensor, b: Tensor) -> Tensor:
    out = Tensor.empty(a.shape[0], b.shape[1])
    return Tensor.custom_kernel(out, a, b, fxn=gemm, grad_fxn=gemm_gradient, rules=RULES)[0]


def main() -> None:
    devices = ("LLVM:0", "LLVM:1", "LLVM:2")
    rows = Tensor.randn(16, 16, requires_grad=True).shard_(devices, axis=0)  # 6, 6 and 4 rows
    weights = Tensor.randn(16, 16, requires_grad=True).to_(devices)

    out = Tensor.empty(16, 16).shard(devices, axis=0)
    product = Tensor.custom_kernel(out, rows, weights, fxn=gemm)[0]
    print(f"{product}\nerror of the product: {(product - rows @ weights).abs().max().item():.1e}")

    (ours,) = matmul(rows, weights).square().sum().gradient(weights)
    (built_in,) = (rows @ weights).square().sum().gradient(weights)
    error = (ours - built_in).abs().max() / built_in.abs().max()
    print(f"relative error of the gradient: {error.item():.1e}")


if __name__ == "__main__":
    main()
