"""What the machine can do at best, and how much of that a workload reaches."""

import math
from typing import NamedTuple

from bench import files, workloads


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


def measure() -> Peaks:
    from minitensor.viz import peaks

    return Peaks(*peaks.measure("LLVM", rounds=20))


def least_work(name: str) -> tuple[float, float]:
    """The operations in a workload's products, and the bytes of its operands and its result."""
    if name in workloads.STEPS:
        return 6 * _forward_products(name), 0
    if name in workloads.NETWORKS:
        return 2 * workloads.NETWORKS[name].products * workloads.NETWORKS[name].batch, 0
    if name in workloads.LLAMAS:
        text = workloads.LLAMAS[name]
        layers, width, hidden, heads, key_heads, _ = workloads.LLAMA_SIZES[text.size]
        each = layers * width * (3 * hidden + 2 * width + 2 * width * key_heads // heads)
        passes = 1 if text.is_prompt else text.count
        return 2 * each * text.count, passes * files.path_of(name).stat().st_size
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
    elif function == "topk":
        result = 0
    elif function in ("sum", "max"):
        result /= first[options["axis"]]
    return 2 * products, 4 * (sum(map(math.prod, shapes)) + result)


def _forward_products(name: str) -> float:
    """Each gradient takes as many again, but the batch itself needs none."""
    weights, batch = workloads.weights(name), workloads.inputs(name)[1].size
    uses = {"conv1.weight": 28 * 28 * 2 / 3, "conv2.weight": 14 * 14, "layers.0.weight": 2 / 3}
    uses |= {"tokens.weight": 0, "positions.weight": 0}
    if name == "unet":  # each level has a quarter of the pixels
        uses = {key: 0.25 ** int(key.split(".")[1]) for key in weights if "conv" in key}
    each = sum(w.size * uses.get(key, 1) for key, w in weights.items() if w.ndim > 1)
    attention = math.prod(workloads.GPT[key] for key in ("layers", "context", "width"))
    return batch * (each + attention * (name == "gpt"))
