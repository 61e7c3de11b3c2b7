"""Maps, rows, products and attention on GPUs, against PyTorch in float64.

The sizes are the smallest that reach each way of tiling, with tails on every side.
"""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, Tensor, Variable, codegen
from minitensor.errors import IndexingError
from minitensor.runtime.backend import target_of
from test.common import BACKENDS, close, forgetting_everything, kernels_of, normal

GPUS = {
    "sm_80": BACKENDS["CUDA"] | {"CUDA_EMULATE_ARCH": "sm_80"},
    "sm_90": BACKENDS["CUDA"] | {"CUDA_EMULATE_ARCH": "sm_90"},
    "CL": BACKENDS["CL-gpu"],
}
# Half of a last place, and in attention that of the weights too.
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


@pytest.fixture(params=GPUS)
def gpu(request):
    with Context(**GPUS[request.param]):
        yield


def on(*names):
    return pytest.mark.parametrize("gpu", names, indirect=True)


def long_but(values, *quick):
    """`make test` runs the quick ones, and `make test-cuda` all."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.long) for x in values]


def check(ours, theirs, shapes, dtype, gradients=False):
    """Both functions get the same values, rounded to the dtype."""
    exact = [
        torch.tensor(normal(*x, seed=n)).to(getattr(torch, dtype)) for n, x in enumerate(shapes)
    ]
    inputs = [Tensor(x.float().numpy()).cast(dtype).realize().requires_grad_() for x in exact]
    exact = [x.double().requires_grad_() for x in exact]
    actual, expected = [ours(*inputs)], [(theirs or ours)(*exact)]
    if gradients:
        weights = torch.tensor(normal(*expected[0].shape)).to(getattr(torch, dtype))
        actual += (actual[0] * Tensor(weights.float().numpy()).cast(dtype)).sum().gradient(*inputs)
        expected += torch.autograd.grad(expected[0], exact, weights.double())
    Tensor.realize(*actual)
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype.name == dtype
        close(a.float(), b, TOLERANCES[dtype] * (1 + gradients))


ROWS = {
    "vectors": (lambda a, b: a * b + 1, None, (67, 520), (520,)),
    "odd map": (lambda a, b: a * b + 1, None, (67, 131), (131,)),
    "squares": (lambda a, b: a + b.T, None, (72, 200), (200, 72)),
    "odd squares": (lambda a, b: a + b.permute(0, 2, 1), None, (3, 37, 71), (3, 71, 37)),
    "in a warp": (lambda a: a.softmax(1), None, (37, 72)),
    "in several warps": (lambda a: a.softmax(1), None, (5, 1021)),
    "in rounds": (lambda a: a.layernorm(), lambda a: F.layer_norm(a, (20008,)), (3, 20008)),
    "odd rounds": (lambda a: a.log_softmax(1), None, (2, 20011)),
    "down columns": (lambda a: a.softmax(0), None, (301, 72)),
    "two axes": (lambda a: a.sum((0, 2)), None, (9, 7, 40)),
}


@on("sm_80", "CL")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", long_but(ROWS, "odd squares", "in a warp", "odd rounds"))
def test_maps_and_rows(gpu, name, dtype):
    ours, theirs, *shapes = ROWS[name]
    check(ours, theirs, shapes, dtype)


@on("sm_80", "CL")
@pytest.mark.parametrize("size", [6, 300])
def test_work_items_past_the_end_check_no_index(gpu, size):
    """These indices come from no memory, so only the work-item's number keeps them in range."""
    table = normal(size)
    close(Tensor(table)[Tensor.arange(size)], table)
    with pytest.raises(IndexingError, match=f"size {size}"):
        Tensor(table)[Tensor.arange(size) + 1].realize()


PRODUCTS = {
    "plain": (lambda a, b: a @ b, (150, 328), (328, 264)),
    "left transposed": (lambda a, b: a.T @ b, (200, 136), (200, 72)),
    "right transposed": (lambda a, b: a @ b.T, (70, 136), (100, 136)),
    "both transposed": (lambda a, b: a.T @ b.T, (24, 72), (40, 24)),
    "odd, and so copied": (lambda a, b: a @ b, (131, 101), (101, 97)),
    "odd and small": (lambda a, b: a @ b, (3, 13, 17), (3, 17, 11)),
    "even": (lambda a, b: a @ b, (30, 22), (22, 18)),
    "deep": (lambda a, b: a @ b.T, (9, 4099), (10, 4099)),
    "split": (lambda a, b: a.T @ b, (2080, 24), (2080, 16)),
    "epilogue": (lambda a, b, c: (a @ b).relu() * c, (40, 64), (64, 48), (48,)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", long_but(PRODUCTS, "left transposed", "odd, and so copied"))
def test_products(gpu, name, dtype):
    function, *shapes = PRODUCTS[name]
    check(function, None, shapes, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", long_but(range(6), 1))
def test_other_tilings_give_the_same_product(gpu, case, dtype, monkeypatch):
    """Small sizes never choose the large tiles by themselves."""
    choose, rng = codegen.choose, random.Random(case)

    def largest(kernel, target, optimise):
        kernel, schedule = choose(kernel, target, optimise)
        others = [x for x in schedule.neighbours(kernel, target) if hasattr(x, "tile")]
        others.sort(key=lambda x: -x.tile[0] * x.tile[1])
        return kernel, others[case // 2 % len(others)] if others else schedule

    monkeypatch.setattr(codegen, "choose", largest)
    function, *shapes = PRODUCTS[rng.choice(list(PRODUCTS)[:4]) if case % 2 else "plain"]
    with forgetting_everything():
        check(function, None, shapes, dtype)


@pytest.mark.parametrize("length", long_but([0, 1, 37, 100], 37))
def test_a_symbolic_depth_reads_nothing_past_its_end(gpu, length):
    a, b = (np.round(normal(*shape) * 2) for shape in ((24, 104), (104, 40)))
    a[:, length:], b[length:] = np.nan, np.nan
    left, right = (Tensor(x).bfloat16().realize() for x in (a, b))
    end = Variable("end", 0, 104).bind(length)
    product = left[:, :end].matmul(right[:end], dtype="float32")
    assert np.array_equal(product.numpy(), a[:, :length] @ b[:length])


CONVOLUTIONS = {  # the input's channels, the kernel's size, and options
    "padded": (16, 3, {"padding": 1}),
    "strided": (16, 3, {"stride": 2}),
    "few channels": (3, 5, {"padding": 2}),
    "pointwise": (40, 1, {}),
}


@on("sm_80", "sm_90")
@pytest.mark.parametrize("name", long_but(CONVOLUTIONS, "padded"))
def test_convolutions(gpu, name):
    channels, size, options = CONVOLUTIONS[name]
    shapes = (5, channels, 17, 15), (40, channels, size, size)
    ours, theirs = (lambda x, w, f=f: f(x, w, **options) for f in (Tensor.conv2d, F.conv2d))
    check(ours, theirs, shapes, "bfloat16", gradients=True)


ATTENTION = {  # queries, keys, their width, the values' width, and whether it is causal
    "causal": (150, 150, 64, 64, True),
    "odd": (37, 83, 20, 11, False),
    "fewer keys": (83, 37, 32, 48, True),
    "more keys": (21, 100, 80, 80, True),
    "wide": (40, 40, 192, 144, False),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", long_but(ATTENTION, "odd", "fewer keys"))
def test_attention(gpu, name, dtype):
    queries, keys, width, value_width, causal = ATTENTION[name]
    shapes = (2, queries, width), (2, keys, width), (2, keys, value_width)
    ours, theirs = (
        lambda *x, f=f: f(*x, is_causal=causal)
        for f in (Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    check(ours, theirs, shapes, dtype, gradients=True)


@pytest.mark.parametrize("is_bool", long_but([False, True], True))
def test_masked_attention(gpu, is_bool):
    mask = normal(70, 45) > 0 if is_bool else np.round(normal(70, 45) * 2)
    mask[3] = False if is_bool else -np.inf
    wide = torch.tensor(mask if is_bool else mask.astype(np.float64))
    check(
        lambda *x: Tensor.scaled_dot_product_attention(*x, Tensor(mask)),
        lambda *x: F.scaled_dot_product_attention(*x, wide),
        [(2, 70, 32), (2, 45, 32), (2, 45, 16)],
        "float16",
        gradients=True,
    )


@pytest.mark.parametrize("name", long_but(["more keys", "fewer keys"], "more keys"))
def test_masked_attention_that_continues_a_cache(gpu, name):
    queries, keys = ATTENTION[name][:2]
    mask = normal(queries, keys) > -1
    whole = torch.tensor(mask & np.tri(queries, keys, keys - queries, bool))
    check(
        lambda *x: Tensor.scaled_dot_product_attention(
            *x, Tensor(mask), 0, "bottom_right", scale=0.3
        ),
        lambda *x: F.scaled_dot_product_attention(*x, whole, scale=0.3),
        [(2, queries, 32), (2, keys, 32), (2, keys, 16)],
        "float16",
        gradients=True,
    )


@on("sm_90")
def test_one_head_of_odd_length_has_its_statistics_copied_in_vectors(gpu):
    seen = torch.tensor(np.tri(75, 149, 149 - 75, bool))
    check(
        lambda *x: Tensor.scaled_dot_product_attention(*x, is_causal="bottom_right"),
        lambda *x: F.scaled_dot_product_attention(*x, seen),
        [(75, 8), (149, 8), (149, 8)],
        "float32",
        gradients=True,
    )


@on("sm_80")
def test_queries_that_are_computed_on_the_way_are_padded_with_zeros(gpu):
    """The logarithm of the padding would be infinite."""
    ours, theirs = (
        lambda q, k, v, f=f: f(q.abs().log(), k, v)
        for f in (Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    check(ours, theirs, [(9, 5), (7, 5), (7, 3)], "float32")


def test_attention_on_widened_halves_keeps_float32s_accuracy(gpu):
    exact = torch.tensor(normal(2, 40, 16)).bfloat16().double()
    x = Tensor(exact.float().numpy()).bfloat16().realize().float()
    close(x.scaled_dot_product_attention(x, x), F.scaled_dot_product_attention(exact, exact, exact))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_map_of_any_length_uses_vectors(gpu, dtype):
    for length in (16_387, 20_001, 18_006, 17_000, 19_999):  # the last three are symbolic
        x = Tensor(normal(length)).cast(dtype).realize()
        close(x * 2, x.numpy() * 2, 0)
    for kernel in kernels_of(lambda: (x * 2).realize()):
        assert codegen.choose(kernel, target_of(x.device), optimise=True)[1].width > 2


@on("sm_90")
def test_a_difference_of_quotients_avoids_the_product_that_ptxas_gets_wrong(gpu, capsys):
    at = Tensor.arange(3, dtype="int64")
    with forgetting_everything(), Context(DEBUG=7):
        assert ((at * 8 + 10) // 3 - at * 8 // 3).tolist() == [3, 4, 3]
    assert "mul.wide.u32 wide" in (ptx := capsys.readouterr().err) and "mul.hi.u32" not in ptx
