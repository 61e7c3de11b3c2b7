"""What runs on a GPU: each workload's full size, a tiny one to rehearse with, and its target."""

import itertools
import math
from typing import Any, NamedTuple

from bench import workloads

Shapes = tuple[tuple[int, ...], ...]


class Target(NamedTuple):
    """The least speed that is wanted, as a share of the device copy's or of PyTorch's."""

    share: float
    of: str  # "copy" or "PyTorch"


class Op(NamedTuple):
    function: str  # a key of each framework's OPS
    dtype: str
    shapes: Shapes
    tiny: Shapes
    options: dict[str, Any]
    backward: bool = False  # whether the gradients of the float operands are computed too
    target: Target | None = None


class Step(NamedTuple):
    """An AdamW step of the examples' GPT."""

    dtype: str  # that of autocast, unless it is float32
    size: dict[str, int]
    batch: int
    target: Target


TINY_GPT, TINY_BATCH = {"vocabulary": 67, "context": 32, "width": 64, "heads": 1, "layers": 1}, 2
GPT2 = {"vocabulary": 50257, "context": 1024, "width": 768, "heads": 12, "layers": 12}
SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
COPY = "copy"


def _streaming() -> dict[str, Op]:
    """Each operand has about 268 MB, five times the second-level cache of an H100."""
    found, wanted = {}, Target(0.8, "copy")
    for (name, function, operands, options), dtype, is_odd in itertools.product(
        [
            ("add", "add", 2, {}),
            ("gelu", "elementwise", 2, {}),
            ("softmax", "softmax", 1, {"axis": -1}),
            ("layernorm", "layernorm", 1, {}),
        ],
        ("float32", "bfloat16"),
        (False, True),
    ):
        rows = 65536 if dtype == "float32" else 131072
        shape, tiny = ((rows - 15, 1021), (13, 101)) if is_odd else ((rows, 1024), (16, 128))
        found[f"{name}-{SHORT[dtype]}{'-odd' * is_odd}"] = Op(
            function, dtype, (shape,) * operands, (tiny,) * operands, options, target=wanted
        )
    square, tiny = (8192, 8192), (96, 96)
    return found | {
        "sum-rows": Op("sum", "float32", (square,), (tiny,), {"axis": 1}),
        "sum-columns": Op("sum", "float32", (square,), (tiny,), {"axis": 0}),
        "transposed-sum": Op("transposed_sum", "float32", (square,) * 2, (tiny,) * 2, {}),
        "matvec-f32": Op("matmul", "float32", (square, (8192,)), (tiny, (96,)), {}),
        "matvec-bf16": Op("matmul", "bfloat16", ((16384, 8192), (8192,)), (tiny, (96,)), {}),
    }


def _product(m: int, k: int, n: int, transposed: str = "", dtype: str = "bfloat16") -> Op:
    def operands(m: int, k: int, n: int) -> Shapes:
        return (k, m) if transposed == "a" else (m, k), (n, k) if transposed == "b" else (k, n)

    tiny = [min(size, 64 + size % 16) for size in (m, k, n)]  # an odd size stays odd
    function = f"matmul_{transposed}_transposed" if transposed else "matmul"
    return Op(function, dtype, operands(m, k, n), operands(*tiny), {})


def _attention() -> dict[str, Op]:
    """Each has 16,384 tokens, and heads that add up to a width of 2,048."""
    found, wanted = {}, Target(0.5, "PyTorch")
    for backward, width, length, causal in itertools.product(
        (False, True), (64, 128), (1024, 4096), (False, True)
    ):
        shape, tiny = (16384 // length, 2048 // width, length, width), (1, 2, length // 32, width)
        found[f"attention-{width}-{length}{'-causal' * causal}{'-grad' * backward}"] = Op(
            "attention", "bfloat16", (shape,) * 3, (tiny,) * 3, {"causal": causal}, backward, wanted
        )
    return found


_CONVOLUTION = Op(
    "conv2d", "bfloat16", ((64, 128, 56, 56), (128, 128, 3, 3)), ((2, 16, 8, 8), (16, 16, 3, 3)), {}
)
WORKLOADS: dict[str, Op | Step] = {
    COPY: Op("copy", "float32", ((1 << 27,),), ((1 << 12,),), {}),
    **_streaming(),
    "matmul-bf16": _product(4096, 4096, 4096)._replace(target=Target(0.55, "PyTorch")),
    "matmul-a-transposed": _product(4096, 4096, 4096, "a"),
    "matmul-b-transposed": _product(4096, 4096, 4096, "b"),
    "matmul-odd": _product(4093, 4099, 4091),
    "matmul-gpt-up": _product(8192, 768, 3072, "b"),
    "matmul-gpt-down": _product(8192, 3072, 768, "b"),
    "matmul-gpt-weight-grad": _product(3072, 8192, 768, "a"),
    "matmul-gpt-head": _product(8192, 768, 50257, "b"),
    "matmul-f16": _product(4096, 4096, 4096, dtype="float16"),
    "matmul-f32": _product(4096, 4096, 4096, dtype="float32"),
    "conv": _CONVOLUTION,
    "conv-grad": _CONVOLUTION._replace(backward=True),
    **_attention(),
    "sort-rows": Op("sort", "float32", ((4096, 1024),), ((5, 100),), {}),
    "sort-long": Op("sort", "float32", ((1 << 22,),), ((3000,),), {}),
    "cumsum-rows": Op("cumsum", "float32", ((16384, 4096),), ((5, 100),), {}),
    "cumsum-long": Op("cumsum", "float32", ((1 << 24,),), ((3000,),), {}),
    "embedding-grad": Op(
        "embedding", "float32", ((50257, 768), (8, 1024)), ((67, 32), (2, 50)), {}, backward=True
    ),
    "gpt-small": Step("float32", workloads.GPT, 8, Target(1.0, "PyTorch")),
    "gpt2": Step("bfloat16", GPT2, 8, Target(1 / 1.5, "PyTorch")),
}


def operations(work: Op | Step) -> int:
    """The floating-point operations of a workload that is bound by arithmetic, or else 0."""
    if isinstance(work, Step) or len(work.shapes) < 2 or len(work.shapes[1]) < 2:
        return 0
    first, second = work.shapes[:2]
    if work.function.startswith("matmul"):
        return 2 * math.prod(first) * second[work.function != "matmul_b_transposed"]
    if work.function == "conv2d":
        return 2 * first[0] * math.prod(first[2:]) * math.prod(second) * (1 + 2 * work.backward)
    if work.function == "attention":  # two products forward and five backward
        product = 2 * math.prod(first) * second[2] // (1 + work.options["causal"])
        return product * (2 + 5 * work.backward)
    return 0
