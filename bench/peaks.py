"""What the machine can do at best, and how much of that a workload reaches."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from bench import workloads

_CHAINS, _STEPS = 12, 1 << 20  # enough independent sums to hide the latency, in 16 registers
_STREAMED = 1 << 26  # elements: far more than any cache holds


class Peaks(NamedTuple):
    operations: float  # a second, in float32
    memory: float  # bytes a second

    def __str__(self) -> str:
        return f"peaks of {self.operations / 1e9:.0f} GFLOP/s and {self.memory / 1e9:.0f} GB/s"

    def share(self, name: str, seconds: float) -> str:
        """Of whichever peak is nearer. Data that stays in cache can pass the memory's."""
        if name in workloads.PRETRAINED:
            return "-"
        operations, size = least_work(name)
        shares = {"FMA": operations / self.operations, "memory": size / self.memory}
        limit = max(shares, key=shares.__getitem__)
        return f"{shares[limit] / seconds:.0%} {limit}"


def _best_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure() -> Peaks:
    """Multiply-adds on registers alone, and an update in place of a large tensor, on all cores."""
    from minitensor import Tensor, TinyJit, UOp, dtypes
    from minitensor.backends.cpu import llvm, pool
    from minitensor.codegen.loops.builder import Builder, lane
    from minitensor.uop.opcodes import AxisType

    lanes, threads = llvm.compiler_for("").target.lanes(dtypes.float32), pool.current().count

    def spin(out: UOp) -> UOp:
        builder, thread = Builder([]), UOp.range(threads, 0, AxisType.GLOBAL)
        factor = out[thread].expand((lanes,))
        sums = [builder.registers(dtypes.float32, (lanes,)) for _ in range(_CHAINS)]
        for number, total in enumerate(sums):
            builder.store(total, 0, factor + number)
        for _ in builder.loop(_STEPS):
            for total in sums:
                builder.store(total, 0, factor.fma(factor, builder.load(total, 0, (lanes,))))
        whole = sum(builder.load(total, 0, (lanes,)) for total in sums)
        return out[thread].store(sum(lane(whole, n) for n in range(lanes))).end(thread).sink()

    seeds, large = Tensor.zeros(threads).realize(), Tensor.zeros(_STREAMED).realize()
    arithmetic = TinyJit(lambda: Tensor.custom_kernel(seeds, fxn=spin)[0])
    streaming = TinyJit(lambda: large.assign(large + 1).shape)
    return Peaks(
        2 * threads * lanes * _CHAINS * _STEPS / _best_seconds(arithmetic),
        2 * large.nbytes() / _best_seconds(streaming),
    )


def least_work(name: str) -> tuple[float, float]:
    """The operations in a workload's products, and the bytes of its operands and its result."""
    if name in workloads.STEPS:
        return 6 * _forward_products(name), 0
    function, shapes, options = workloads.OPS[name]
    first, last = shapes[0], shapes[-1]
    products, result = 0.0, math.prod(first)
    if function.startswith("matmul"):
        depth = first[0 if function == "matmul_a_transposed" else -1]
        products = math.prod(first) * math.prod(last[-2:]) / depth
        result = products / depth
    elif function == "convolution":
        result = first[0] * last[0] * math.prod(first[2:]) / options.get("stride", 1) ** 2
        products = result * math.prod(last[1:])
    elif function == "attention":
        products = math.prod(first) * first[-2] * (1 if options["causal"] else 2)
    elif function in ("sum", "max"):
        result /= first[options["axis"]]
    return 2 * products, 4 * (sum(map(math.prod, shapes)) + result)


def _forward_products(name: str) -> float:
    """Each gradient takes as many again, but the batch itself needs none."""
    weights, batch = workloads.weights(name), workloads.inputs(name)[1].size
    uses = {"conv1.weight": 28 * 28 * 2 / 3, "conv2.weight": 14 * 14, "layers.0.weight": 2 / 3}
    uses |= {"tokens.weight": 0, "positions.weight": 0}
    each = sum(w.size * uses.get(key, 1) for key, w in weights.items() if w.ndim > 1)
    attention = math.prod(workloads.GPT[key] for key in ("layers", "context", "width"))
    return batch * (each + attention * (name == "gpt"))
