"""Times products with quantized weights beside the same product in float32 and bfloat16.

Each round goes through enough matrices that they come from memory. The times are CPU times, so
run it with `THREADS=1`: `THREADS=1 python -m bench.quantized [ROWS ...]`.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

from minitensor import Tensor, TinyJit, autocast, dtypes
from minitensor.nn import block_formats
from minitensor.nn.packed import blocks_shape, from_blocks

ROUNDS = 5
FORMATS = {  # the first two are those of `nn.quantize`
    "8 bits": block_formats.Linear(8, 32, dtypes.bfloat16).format,
    "4 bits": block_formats.Linear(4, 32, dtypes.bfloat16, dtypes.uint8, 16).format,
    **block_formats.GGUF,
}
KINDS = ["float32", "bfloat16", *FORMATS]


def weights(kind: str, shape: tuple[int, int], megabytes: int) -> tuple[list[Tensor], float]:
    """Matrices of about this size in all, and the bytes of a value."""
    rng = np.random.default_rng(0)
    if kind in ("float32", "bfloat16"):
        values = Tensor(rng.standard_normal(shape, np.float32)).cast(kind)._array()
        size, make = float(values.itemsize), lambda: Tensor(values)
    else:
        format = FORMATS[kind]
        blocks = rng.integers(0x20, 0x3C, blocks_shape(format, shape), np.uint8)  # ordinary scales
        size, make = (
            format.nbytes / format.size,
            lambda: from_blocks(blocks.__getitem__, shape, format),
        )
    count = max(1, round(megabytes * 1e6 / size / np.prod(shape)))
    return [make().realize() for _ in range(count)], size


def step(matrices: list[Tensor], x: Tensor, int8: bool, back: bool) -> Callable[[], object]:
    @TinyJit
    @autocast(dtypes.int8, enabled=int8)
    def products(x: Tensor) -> list[Tensor]:
        return [x @ (weight if back else weight.T) for weight in matrices]

    for _ in range(3):
        products(x)
    return lambda: products(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1, 4, 32, 256])
    parser.add_argument("--shape", type=int, nargs=2, default=[2048, 2048], help="outputs, inputs")
    parser.add_argument("--kinds", nargs="+", default=[*KINDS[:6], "Q4_K", "Q6_K"], choices=KINDS)
    parser.add_argument("--int8", action="store_true", help="under autocast(dtypes.int8)")
    parser.add_argument("--backward", action="store_true", help="sum over the outputs instead")
    args = parser.parse_args()
    print("| Rows | Weights | Time for a matrix | GB/s of weights | GFLOP/s | Speed-up |")
    print("|---|---|---|---|---|---|")
    for rows in args.rows:
        x = Tensor.randn(rows, args.shape[not args.backward]).realize()
        made = {kind: weights(kind, tuple(args.shape), 100 // rows) for kind in args.kinds}
        steps = {kind: step(made[kind][0], x, args.int8, args.backward) for kind in made}
        best = dict.fromkeys(steps, float("inf"))
        for _ in range(ROUNDS):
            for kind, run in steps.items():
                start = time.process_time()
                run()
                best[kind] = min(best[kind], (time.process_time() - start) / len(made[kind][0]))
        for kind, seconds in best.items():
            rate = np.prod(args.shape) / seconds / 1e9
            print(
                f"| {rows} | {kind} | {seconds * 1e3:.3f} ms | {rate * made[kind][1]:.1f} "
                f"| {2 * rows * rate:.0f} | {best[args.kinds[0]] / seconds:.2f} |"
            )


if __name__ == "__main__":
    main()
