"""What is timed: each workload's inputs, and for a training step its starting weights.

Every framework gets the same NumPy arrays. Weights have PyTorch's names and layouts.
"""

import numpy as np

GPT = {"vocabulary": 4096, "context": 128, "width": 256, "heads": 4, "layers": 4}
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.01

OPS = {
    "matmul": [(1024, 1024), (1024, 1024)],
    "elementwise": [(1 << 22,), (1 << 22,)],
    "softmax": [(4096, 1024)],
    "layernorm": [(4096, 768)],
    "convolution": [(32, 64, 28, 28), (64, 64, 3, 3)],
    "attention": [(4, 8, 512, 64)] * 3,
}
STEPS = ("mlp", "cnn", "gpt")


def inputs(name: str) -> list[np.ndarray]:
    """The operands of an op, or a step's batch and labels."""
    rng = np.random.default_rng(0)
    if name in OPS:
        return [rng.standard_normal(shape, np.float32) for shape in OPS[name]]
    if name == "gpt":
        return list(rng.integers(0, GPT["vocabulary"], (2, 8, GPT["context"]), np.int32))
    shape = (128, 784) if name == "mlp" else (128, 1, 28, 28)
    return [rng.standard_normal(shape, np.float32), rng.integers(0, 10, 128, np.int32)]


def weights(name: str, gpt: dict[str, int] = GPT) -> dict[str, np.ndarray]:
    rng, found = np.random.default_rng(1), {}

    def layer(key: str, *shape: int, bias: bool = True) -> None:
        bound = np.prod(shape[1:]) ** -0.5
        found[f"{key}.weight"] = rng.uniform(-bound, bound, shape).astype(np.float32)
        if bias:
            found[f"{key}.bias"] = rng.uniform(-bound, bound, shape[0]).astype(np.float32)

    def norm(key: str, size: int) -> None:
        found[f"{key}.weight"] = np.ones(size, np.float32)
        found[f"{key}.bias"] = np.zeros(size, np.float32)

    if name == "mlp":
        for at, shape in enumerate([(512, 784), (512, 512), (10, 512)]):
            layer(f"layers.{at}", *shape)
    elif name == "cnn":
        for at, (channels, before) in enumerate([(32, 1), (64, 32)], 1):
            layer(f"conv{at}", channels, before, 3, 3)
            norm(f"norm{at}", channels)
        layer("head", 10, 64 * 7 * 7)
    else:
        width = gpt["width"]
        layer("tokens", gpt["vocabulary"], width, bias=False)
        layer("positions", gpt["context"], width, bias=False)
        for at in range(gpt["layers"]):
            norm(f"blocks.{at}.norm1", width)
            norm(f"blocks.{at}.norm2", width)
            for key, rows, columns in [("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4)]:
                layer(f"blocks.{at}.{key}", rows * width, columns * width)
        norm("norm", width)
        layer("head", gpt["vocabulary"], width)
    return found
