"""What is timed: each workload's inputs, and for a training step its starting weights.

Every framework gets the same NumPy arrays. Weights have PyTorch's names and layouts.
"""

from typing import Any, NamedTuple

import numpy as np

GPT = {"vocabulary": 4096, "context": 128, "width": 256, "heads": 4, "layers": 4}
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.01
GPT2_NAME, RESNET_NAME = "openai-community/gpt2", "timm/resnet18.a1_in1k"
PROMPT, NEW_TOKENS = [464, 17050, 3114, 379, 262, 1430, 290, 531], 32


class Op(NamedTuple):
    function: str  # a key of each framework's OPS
    shapes: tuple[tuple[int, ...], ...]
    options: dict[str, Any]


def op(function: str, *shapes: tuple[int, ...], **options: Any) -> Op:
    return Op(function, shapes, options)


ROUND = {
    "matmul": op("matmul", (1024, 1024), (1024, 1024)),
    "elementwise": op("elementwise", (1 << 22,), (1 << 22,)),
    "softmax": op("softmax", (4096, 1024), axis=-1),
    "layernorm": op("layernorm", (4096, 768)),
    "convolution": op("convolution", (32, 64, 28, 28), (64, 64, 3, 3)),
    "attention": op("attention", *[(4, 8, 512, 64)] * 3, causal=True),
}
# These keep the compiler honest: a rule that only suits round sizes shows here.
AWKWARD = {
    "matmul-odd": op("matmul", (999, 1001), (1001, 1003)),
    "matmul-prime": op("matmul", (251, 509), (509, 127)),
    "matmul-tall": op("matmul", (32768, 64), (64, 64)),
    "matmul-flat": op("matmul", (8, 2048), (2048, 2048)),
    "matmul-flat-transposed": op("matmul_b_transposed", (8, 2048), (2048, 2048)),
    "matmul-narrow": op("matmul", (4096, 1024), (1024, 10)),
    "matmul-deep": op("matmul", (64, 32768), (32768, 64)),
    "matmul-a-transposed": op("matmul_a_transposed", (1024, 768), (1024, 512)),
    "matmul-b-transposed": op("matmul_b_transposed", (768, 1024), (512, 1024)),
    "matmul-batched": op("matmul", (64, 128, 64), (64, 64, 128)),
    "matmul-batched-small": op("matmul", (4096, 13, 17), (4096, 17, 11)),
    "matrix-vector": op("matmul", (4096, 4096), (4096,)),
    "vector-matrix": op("matmul", (4096,), (4096, 4096)),
    "convolution-odd": op("convolution", (7, 37, 23, 29), (53, 37, 3, 3)),
    "convolution-strided": op("convolution", (32, 64, 56, 56), (128, 64, 3, 3), stride=2),
    "convolution-stem": op("convolution", (8, 3, 224, 224), (64, 3, 7, 7), stride=2),
    "convolution-1x1": op("convolution", (32, 256, 14, 14), (512, 256, 1, 1)),
    "convolution-depthwise": op("convolution", (32, 128, 28, 28), (128, 1, 3, 3)),
    "convolution-one-image": op("convolution", (1, 512, 7, 7), (512, 512, 3, 3)),
    "attention-odd": op("attention", *[(3, 5, 401, 80)] * 3, causal=False),
    "attention-long": op("attention", *[(1, 2, 4096, 64)] * 3, causal=True),
    "elementwise-broadcast": op("elementwise", (2039, 2053), (2053,)),
    "transposed-sum": op("transposed_sum", (2048, 2048), (2048, 2048)),
    "softmax-prime": op("softmax", (4093, 1021), axis=-1),
    "softmax-short": op("softmax", (262144, 10), axis=-1),
    "softmax-leading": op("softmax", (1024, 4096), axis=0),
    "layernorm-odd": op("layernorm", (4099, 771)),
    "sum-all": op("sum", (1 << 23,), axis=0),
    "sum-leading": op("sum", (4096, 2048), axis=0),
    "sum-leading-narrow": op("sum", (1 << 19, 13), axis=0),
    "max-middle": op("max", (64, 509, 251), axis=1),
}
OPS = ROUND | AWKWARD | {"topk": op("topk", (49152,), k=50)}
STEPS = ("mlp", "cnn", "gpt", "unet")
UNET_CHANNELS, UNET_GROUPS, UNET_CLASSES = (32, 64, 128), 8, 8
PRETRAINED = ("gpt2-decoding", "resnet-1", "resnet-16")


class Network(NamedTuple):
    network: str
    batch: int
    products: float  # multiply-adds for one example, with every convolution done directly
    by_hand: bool = False  # or else minitensor too runs the ONNX file


BERT = {
    "num_hidden_layers": 6,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
}
NETWORKS = {
    "resnet50": Network("resnet50", 1, 4.09e9, by_hand=True),
    "resnet50-onnx": Network("resnet50", 1, 4.09e9),
    "resnet50-onnx-16": Network("resnet50", 16, 4.09e9),
    "bert": Network("bert", 8, 1.434e9, by_hand=True),
    "bert-onnx": Network("bert", 8, 1.434e9),
    "mobilenetv3-onnx": Network("mobilenetv3", 1, 0.217e9),
    "vit-onnx": Network("vit", 1, 17.56e9),
    "whisper-onnx": Network("whisper", 1, 18.47e9),
}


class Text(NamedTuple):
    """A Llama reads a prompt at once, or decodes tokens one by one, after some that it has read."""

    size: str
    kind: str  # of its weights, by GGUF's name
    is_prompt: bool = False
    cached: int = 1
    int8: bool = False  # whether minitensor, like llama.cpp, rounds activations to 8 bits

    @property
    def count(self) -> int:
        return 256 if self.is_prompt else 64 if self.size == "135m" else 16

    @property
    def context(self) -> int:
        return max(512, self.cached + self.count)


# Layers, width, hidden units, heads, key heads and words, of SmolLM2-135M and Llama 3.2 1B.
LLAMA_SIZES = {"135m": (30, 576, 1536, 9, 3, 49152), "1b": (16, 2048, 8192, 32, 8, 128256)}
_KINDS = ("F32", "BF16", "Q8_0", "Q4_0")
LLAMAS = {
    **{f"decode-{kind.lower()}": Text("135m", kind) for kind in _KINDS},
    "decode-q4_0-int8": Text("135m", "Q4_0", int8=True),
    **{f"prompt-{kind.lower()}": Text("135m", kind, True) for kind in _KINDS},
    "prompt-q4_0-int8": Text("135m", "Q4_0", True, int8=True),
    **{
        f"decode-1b-{kind.lower()}{ending}": Text("1b", kind, cached=cached)
        for kind in ("Q4_0", "Q4_K")
        for ending, cached in (("", 1), ("-long", 2000))
    },
}
GROUPS = {
    "main": [*ROUND, *STEPS[:3]],
    "shapes": list(AWKWARD),
    "pretrained": list(PRETRAINED),
    "models": [*NETWORKS, "unet", "topk"],
    "llama": [name for name, text in LLAMAS.items() if text.size == "135m"],
    "llama-1b": [name for name, text in LLAMAS.items() if text.size == "1b"],
}


def tokens(name: str) -> tuple[list[int], list[list[int]]]:
    """What a Llama has read already, and then what it is given in each timed call."""
    text = LLAMAS[name]
    drawn = np.random.default_rng(0).integers(0, 40000, text.cached + text.count).tolist()
    start, rest = drawn[: text.cached], drawn[text.cached :]
    return start, [rest] if text.is_prompt else [[token] for token in rest]


def inputs(name: str) -> list[np.ndarray]:
    """The operands of an op, a step's batch and labels, or a batch of images."""
    rng = np.random.default_rng(0)
    if name in OPS:
        return [rng.standard_normal(shape, np.float32) for shape in OPS[name].shapes]
    if name in NETWORKS:
        network, batch, *_ = NETWORKS[name]
        if network == "bert":
            return [rng.integers(0, 30000, (batch, 128))]
        shape = (80, 3000) if network == "whisper" else (3, 224, 224)
        return [rng.standard_normal((batch, *shape), np.float32)]
    if name == "unet":
        labels = rng.integers(0, UNET_CLASSES, (4, 64, 64), np.int32)
        return [rng.standard_normal((4, 3, 64, 64), np.float32), labels]
    if name.startswith("resnet"):
        return [rng.standard_normal((int(name.partition("-")[2]), 3, 224, 224), np.float32)]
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
    elif name == "unet":
        sizes = UNET_CHANNELS
        blocks = {f"down.{at}": (size, (3, *sizes)[at]) for at, size in enumerate(sizes)}
        blocks |= {f"up.{at}": (size, size + sizes[at + 1]) for at, size in enumerate(sizes[:-1])}
        for key, (channels, before) in blocks.items():
            for at in (1, 2):
                layer(f"{key}.conv{at}", channels, before if at == 1 else channels, 3, 3)
                norm(f"{key}.norm{at}", channels)
        layer("head", UNET_CLASSES, sizes[0], 1, 1)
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
