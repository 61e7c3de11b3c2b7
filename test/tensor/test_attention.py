"""The attention kernels against PyTorch, and against their own definition."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, GlobalCounters, Mesh, Tensor, TinyJit, Variable, autocast, dtypes
from test.common import close, devices, kernels_of, normal


def operands(batch, queries, keys, width, value_width):
    shapes = [(queries, width), (keys, width), (keys, value_width)]
    return [normal(*batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def ours(arrays, place=lambda x: x, **options):
    inputs = [place(Tensor(x)).requires_grad_() for x in arrays]
    out = Tensor.scaled_dot_product_attention(*inputs, **options)
    (out * Tensor(normal(*out.shape), out.uop.device)).sum().backward()
    return [x.numpy() for x in (out, *(x.grad for x in inputs))]


def theirs(arrays, **options):
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    out = F.scaled_dot_product_attention(*inputs, **options)
    (out * torch.tensor(normal(*out.shape))).sum().backward()
    return [out, *(x.grad for x in inputs)]


def all_close(actual, expected, tolerance=1e-5):
    for a, b in zip(actual, expected, strict=True):
        close(a, b, tolerance)


SIZES = [
    ((2, 3), 67, 131, 19, 37),
    ((), 131, 67, 80, 2),
    ((3,), 7, 2, 2, 130),
    ((1,), 128, 128, 64, 64),
]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_values_and_gradients_match_pytorch(sizes, causal):
    arrays = operands(*sizes)
    all_close(ours(arrays, is_causal=causal), theirs(arrays, is_causal=causal))


def test_one_kernel_runs_forward_and_one_backward():
    kernels = kernels_of(lambda: ours(operands((2,), 33, 35, 8, 8)))
    families = [kernel.kind.value for kernel in kernels]
    assert (families.count("attention"), families.count("contraction")) == (2, 0)


@pytest.mark.parametrize("shape", [(2, 1, 37, 71), (71,), (37, 1)], ids=str)
def test_masks_match_pytorch(shape):
    arrays, bias = operands((2, 3), 37, 71, 9, 5), normal(*shape)
    seen = np.broadcast_to(bias > -0.5, (2, 3, 37, 71)).copy()
    expected = theirs(arrays, attn_mask=torch.tensor(seen))
    all_close(ours(arrays, attn_mask=Tensor(bias > -0.5)), expected)
    all_close(
        ours([*arrays, bias])[:4], theirs([*arrays, bias.reshape(np.atleast_2d(bias).shape)])[:4]
    )


@pytest.mark.parametrize(
    ("queries", "keys", "alignment", "mask", "scale"),
    [
        (70, 131, "bottom_right", None, 0.7),
        (131, 40, "bottom_right", "bias", None),
        (1, 9, "bottom_right", None, -0.5),
        (3, 9, "bottom_right", "bool", 0.0),
        (70, 90, True, "bool", 2),
    ],
)
def test_scale_and_a_mask_together_with_is_causal(queries, keys, alignment, mask, scale):
    arrays, bias = operands((2,), queries, keys, 9, 5), normal(queries, keys)
    given = {None: None, "bias": bias, "bool": bias > -1}[mask]
    seen = np.tri(queries, keys, 0 if alignment is True else keys - queries, bool)
    whole = np.where(seen & (given if mask == "bool" else True), bias * (mask == "bias"), -np.inf)
    all_close(
        ours(arrays, attn_mask=mask and Tensor(given), is_causal=alignment, scale=scale),
        theirs(arrays, attn_mask=torch.tensor(whole), scale=scale),
    )


def test_queries_continue_a_cache_of_symbolic_length():
    q, k, v = arrays = operands((2,), 100, 100, 8, 8)
    whole = theirs([q, k, v], is_causal=True)[0]

    @TinyJit
    def step(start, count, q, k, v):
        new, end = q[:, start : start + count], start + count
        return new.scaled_dot_product_attention(k[:, :end], v[:, :end], is_causal="bottom_right")

    for start, count in [(0, 20), (33, 1), (60, 40), (7, 19)]:
        sizes = Variable("start", 0, 60).bind(start), Variable("count", 1, 40).bind(count)
        close(step(*sizes, *map(Tensor, arrays)), whole[:, start : start + count])


def test_rotary_never_holds_positions_or_angles_in_16_bits():
    x, expected = Tensor([[1.0, 0.0]] * 2), [[math.cos(n), math.sin(n)] for n in (4096, 4097)]
    with autocast(dtypes.bfloat16):
        close(x.rotary(Tensor([4096.0, 4097.0])), expected)
    step = TinyJit(Tensor.rotary)
    for at in ([4096, 4097], Tensor(4096), *[Variable("at", 0, 8192).bind(4096)] * 3):
        turned = step(x.bfloat16(), at)
        assert turned.dtype is dtypes.bfloat16
        close(turned, expected, 4e-3)


def test_a_bias_gets_its_gradient():
    arrays = [*operands((2,), 17, 19, 4, 4), normal(17, 19)]
    all_close(ours(arrays), theirs(arrays))


def test_a_huge_finite_mask_and_late_large_scores_keep_their_gradients():
    arrays, bias = operands((), 9, 200, 4, 4), np.zeros((9, 200), np.float32)
    bias[0], bias[1, :150], bias[2, 190], bias[3] = -1e30, -math.inf, 200, -math.inf
    with Context(NOOPT=1):
        expected = ours(arrays, attn_mask=Tensor(bias))
    all_close(ours(arrays, attn_mask=Tensor(bias)), expected)
    assert not expected[0][3].any()


def test_nan_reaches_only_the_queries_that_see_it():
    q, k, v = operands((), 40, 40, 4, 4)
    k[30, 0] = math.nan
    out = Tensor(q).scaled_dot_product_attention(Tensor(k), Tensor(v), is_causal=True).numpy()
    assert np.isnan(out).all(1).tolist() == [at >= 30 for at in range(40)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dropout_matches_the_definition(dtype):
    def run():
        Tensor.manual_seed(1)
        with Tensor.train():
            return ours(arrays, dropout_p=0.3, is_causal=True)

    arrays = [x.astype(dtype) for x in operands((2,), 70, 70, 6, 7)]
    with Context(NOOPT=1):
        expected = run()
    all_close(run(), expected, 1e-5 if dtype == "float32" else 1e-12)


def test_shared_and_broadcast_heads_match_pytorch():
    q, k, v = operands((2, 6), 20, 21, 4, 4)
    grouped, shared = [q, k[:, :2], v[:, :2]], [q, k[:1], v[:, :1]]
    all_close(ours(grouped, enable_gqa=True), theirs(grouped, enable_gqa=True))
    all_close(ours(shared), theirs(shared))


@pytest.mark.parametrize("split", [{"a": 0, "b": 1}, {"a": 1}, {"a": 2}, {"a": 0, "b": 3}], ids=str)
def test_any_split_gives_the_same_answer(split):
    arrays, mesh = operands((3, 2), 18, 18, 6, 6), Mesh(devices(4), a=2, b=2)
    actual = ours(arrays, lambda x: x.shard(mesh, **split), is_causal=True)
    all_close(actual, theirs(arrays, is_causal=True))


def test_symbolic_lengths_compile_once():
    q, k, v = arrays = operands((2,), 100, 100, 8, 8)
    step = TinyJit(
        lambda n, *x: Tensor.scaled_dot_product_attention(*(t[:, :n] for t in x), is_causal=True)
    )
    for n in (100, 1, 37, 65):
        expected = theirs([q[:, :n], k[:, :n], v[:, :n]], is_causal=True)[0]
        close(step(Variable("n", 1, 100).bind(n), *map(Tensor, arrays)), expected)


def test_second_derivatives_match_pytorch():
    arrays = operands((2,), 9, 9, 3, 3)
    twins = [torch.tensor(x, requires_grad=True) for x in arrays]
    plain = (twins[0] @ twins[1].mT / math.sqrt(3)).softmax(-1) @ twins[2]
    first = torch.autograd.grad(plain.square().sum(), twins, create_graph=True)
    inputs = [Tensor(x, requires_grad=True) for x in arrays]
    found = Tensor.scaled_dot_product_attention(*inputs).square().sum().gradient(*inputs)
    all_close(
        sum(x.square().sum() for x in found).gradient(*inputs),
        torch.autograd.grad(sum(x.square().sum() for x in first), twins),
        1e-4,
    )


@pytest.mark.parametrize("count", [1, 2])
def test_memory_is_linear_in_the_length(count):
    def peak(length):
        names = devices(count, "NULL")
        x = Tensor.empty(2, length, 16).shard(names, 0).realize().requires_grad_()
        GlobalCounters.reset()
        before = GlobalCounters.mem_used_per_device["NULL"]
        x.scaled_dot_product_attention(x * 2, x * 3, is_causal=True).sum().backward().realize()
        return GlobalCounters.mem_peak_per_device["NULL"] - before

    assert peak(40_960) <= 10.1 * peak(4096)


@pytest.mark.parametrize("causal", [False, True])
def test_long_heads_that_lie_side_by_side_under_a_mask_for_padding(causal):
    """The kernels copy such keys once for all queries, and read such a mask as scalars."""
    array, seen = normal(2, 333, 3, 3, 20), np.arange(333) < np.array([333, 70])[:, None]
    x, twin = Tensor(array, requires_grad=True), torch.tensor(array, requires_grad=True)
    mask = seen[:, None, None]
    q, k, v = (x[:, :, n].transpose(1, 2) for n in range(3))
    found = q.scaled_dot_product_attention(k, v, Tensor(mask), is_causal=causal)
    mask = mask & np.tri(333, dtype=bool) if causal else mask
    parts = twin.transpose(1, 3).unbind(2)
    expected = torch.nn.functional.scaled_dot_product_attention(*parts, torch.tensor(mask))
    expected.square().sum().backward()
    close(found.square().sum().gradient(x)[0], twin.grad)
    close(found, expected)
