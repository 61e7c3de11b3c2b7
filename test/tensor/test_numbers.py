"""Right answers at the edges of floating-point and integer arithmetic."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, Tensor, TinyJit, Variable, dtypes, nn
from minitensor.errors import DTypeError, IndexingError, ShapeError
from test.common import close, normal

nan, inf = math.nan, math.inf


def test_the_branch_not_taken_adds_no_nan(make):
    x = make([-1.0, 4.0], requires_grad=True)
    (x > 0).where(x.sqrt(), 3 * x).sum().backward()
    assert x.grad.tolist() == [3, 0.25]


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "softplus", "gelu", "square"])
def test_activations_far_from_zero(name):
    values = [-1e4, -100.0, -3.0, 0.0, 100.0, 1e4]
    x, reference = Tensor(values, requires_grad=True), torch.tensor(values, requires_grad=True)
    theirs = {"gelu": lambda x: F.gelu(x, approximate="tanh"), "softplus": F.softplus}
    result, expected = getattr(x, name)(), theirs.get(name, getattr(torch, name, None))(reference)
    result.sum().backward(), expected.sum().backward()
    np.testing.assert_allclose(result.numpy(), expected.detach(), rtol=1e-4, atol=1e-30)
    np.testing.assert_allclose(x.grad.numpy(), reference.grad, rtol=1e-4, atol=1e-30)


def test_nan_is_never_folded_away(make):
    x, big, zero = make([1.0, nan, 2.0]), make([inf]), make([0.0])
    results = [
        x.max(),
        x.min(),
        x.maximum(5)[1],
        x.relu()[1],
        x.clamp(0, 1)[1],
        big * 0,
        zero / zero,
        big - big,
    ]
    assert all(math.isnan(result.item()) for result in results)


def test_softmax_and_attention_with_minus_infinity(make):
    assert make([1e4, 0, -inf]).softmax().tolist() == [1, 0, 0]
    q, k, v = (make(normal(2, 4, seed=n), requires_grad=True) for n in range(3))
    out = q.scaled_dot_product_attention(k, v, make([[False, False], [True, True]]))
    assert out.numpy()[0].tolist() == [0] * 4
    out.sum().backward()
    assert q.grad.numpy()[0].tolist() == [0] * 4
    assert all(np.isfinite(x.grad.numpy()).all() for x in (q, k, v))


def test_products_are_not_fused_into_differences():
    a, twin, b = Tensor(normal(100)), Tensor(normal(100)), Tensor(normal(100, seed=1))
    assert not (a * b - twin * b).numpy().any()


@pytest.mark.parametrize("noopt", [0, 1])
def test_long_sums_stay_accurate(make, noopt):
    with Context(NOOPT=noopt):
        assert make(np.full(1_000_000, 0.1, np.float32)).sum().item() == pytest.approx(
            1e5, rel=1e-5
        )
        assert make(np.ones(4096, np.float16)).sum().item() == 4096


def test_variance_beside_a_large_mean(make):
    x = make([10_000.0, 10_001.0, 10_002.0])
    assert x.var().item() == 1
    close(x.layernorm(), np.array([-1, 0, 1]) / math.sqrt(2 / 3 + 1e-5))


def test_adam_on_float16_weights_stays_finite():
    w = Tensor([1.0], dtype="float16")
    optimizer = nn.optim.Adam([w], 0.01)
    w.grad = Tensor([1e-4], dtype="float16")
    optimizer.step()
    assert (w.dtype, w.item()) == (dtypes.float16, pytest.approx(0.99, abs=1e-3))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integer_arithmetic_matches_numpy(dtype):
    limits = np.iinfo(dtype)
    edges = np.array(
        [n for n in (limits.min, -7, -2, -1, 0, 1, 2, 7, 70, limits.max) if n >= limits.min], dtype
    )
    a, b = (grid.flatten() for grid in np.meshgrid(edges, edges))
    for op in ("add", "sub", "mul", "floordiv", "mod", "lt", "xor", "lshift", "rshift"):
        with np.errstate(all="ignore"):
            expected = getattr(a, f"__{op}__")(b)
        np.testing.assert_array_equal(
            getattr(Tensor(a), f"__{op}__")(Tensor(b)).numpy(), expected, op
        )
    np.testing.assert_array_equal((Tensor(a) ** Tensor(b % 9)).numpy(), a ** (b % 9))
    square = a[:36].reshape(6, 6)
    np.testing.assert_array_equal((Tensor(square) @ Tensor(square)).numpy(), square @ square)


def test_division_towards_zero():
    assert Tensor([-7, 7, -8, 1]).idiv(Tensor([2, -2, 2, 0])).tolist() == [-3, -3, -4, 0]


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_converts_as_in_numpy(half):
    every = np.arange(1 << 16).astype(np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(Tensor(every).float().numpy(), wide)
        between = np.concatenate([wide[:-1] / 2 + wide[1:] / 2, wide * np.float32(1.0003)])
        expected = between.astype(half).astype(np.float32)
    np.testing.assert_array_equal(Tensor(between).cast(np.dtype(half).name).numpy(), expected)


def test_promotion():
    i8, f16, flag = Tensor([1], dtype="int8"), Tensor([1], dtype="half"), Tensor([True])
    results = [
        i8 + 1,
        i8 + 1.0,
        f16 * 2.0,
        f16 + i8,
        i8 + i8.cast("uint8"),
        flag + flag,
        flag + 1,
        i8 / i8,
        i8.sum(),
    ]
    names = ["int8", "float32", "float16", "float16", "int16", "bool", "int32", "float32", "int32"]
    assert [result.dtype.name for result in results] == names
    assert (Tensor([255], dtype="uint8") == -1).tolist() == [False]
    assert Tensor([np.float64(1)]).dtype is dtypes.float32


def test_positions_past_two_to_the_31():
    assert Tensor([1], dtype="uint8").pad(((1 << 31) + 3, 2)).argmax().item() == (1 << 31) + 3
    assert Tensor.ones(1, 1 << 32).triu(1 << 31)[0, (1 << 31) - 1 :][:2].tolist() == [0, 1]
    huge = Tensor.arange(3 << 30, dtype="int64").reshape(3, -1)
    assert huge[:, -2:].tolist() == [[(n << 30) - 2, (n << 30) - 1] for n in (1, 2, 3)]
    assert (
        Tensor([1], dtype="uint8").expand((1 << 31) + 5).sum(dtype="int64").item() == (1 << 31) + 5
    )


@pytest.mark.parametrize("bad", [3, -4, 1 << 30])
def test_an_index_out_of_range_raises_at_every_read(make, bad):
    table, index = make(normal(3, 3)), make([0, 1, bad])
    for result in (table[index], table.cross_entropy(index), table.gather(1, index.reshape(3, 1))):
        for _ in range(2):
            with pytest.raises(IndexingError):
                result.numpy()


def test_awkward_numpy_arrays():
    array = normal(4, 6)
    frozen = array.copy()
    frozen.flags.writeable = False
    for awkward in (array[::-1, ::2], np.asfortranarray(array), frozen, array.astype(">f4")):
        close(Tensor(awkward) + 0, awkward)
    with pytest.raises(ShapeError, match="differ in length"):
        Tensor([[1], [1, 2]])
    with pytest.raises(DTypeError, match="numbers"):
        Tensor(["a"])


def test_random_tensors_have_their_distributions():
    count = 100_000
    uniform, gaussian = Tensor.rand(count).numpy(), Tensor.normal(count, mean=2, std=3).numpy()
    assert uniform.min() >= 0 and uniform.max() < 1
    assert np.abs(np.sort(uniform) - np.linspace(0, 1, count)).max() < 0.007
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.02
    assert (gaussian.mean(), gaussian.std()) == (
        pytest.approx(2, abs=0.05),
        pytest.approx(3, abs=0.05),
    )
    close(np.bincount(Tensor.randint(count, low=-2, high=3).numpy() + 2), [count / 5] * 5, 0.03)
    assert Tensor.rand(count, dtype="half").max().item() < 1
    with Tensor.train():
        dropped = Tensor.ones(count).dropout(0.25).numpy()
    assert (dropped.mean(), (dropped == 0).mean()) == (
        pytest.approx(1, abs=0.02),
        pytest.approx(0.25, abs=0.01),
    )


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: Tensor([1000.0], dtype="half") / 100_000, [0.01]),
        (lambda: Tensor([1e-3], dtype="half") * 65536.0, [65.56]),
        (
            lambda: Tensor([10, 200], dtype="uint8").lerp(Tensor([4, 100], dtype="uint8"), 0.5),
            [7, 150],
        ),
        (lambda: Tensor([1e8]).lerp(Tensor([1.0]), 1.0), [1]),
        (lambda: Tensor([0, 200], dtype="uint8").hardtanh(), [0, 1]),
        (lambda: Tensor([1, 200], dtype="uint8").maximum(-1), [1, 200]),
        (lambda: Tensor([2**64 - 1, 1], dtype="uint64") % 10, [5, 1]),
        (lambda: Tensor([2**63 + 5], dtype="uint64") > -1, [True]),
        (lambda: Tensor([1.0]).clamp(nan, 3), [nan]),
        (lambda: Tensor([-1.0, 1.0, 7.5]) // Tensor([inf, inf, -2]), [-1, 0, -4]),
        (lambda: Tensor([1, 2]).pad((1, 0), value=-inf), [-inf, 1, 2]),
        (lambda: Tensor([1, 2, 3]).pad((-1, 2), "reflect"), [2, 3, 2, 1]),
        (lambda: Tensor([1e-25, 2e-25]).diag().svd()[1], [2e-25, 1e-25]),
        (lambda: Tensor([[1, 2]]).reshape(shape=(2,)).flip(axis=0).topk(np.int64(1))[0], [2]),
    ],
)
def test_edge_values(compute, expected):
    np.testing.assert_allclose(compute().numpy(), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (Tensor.std, [2.0, 2.0], [0, 0]),
        (lambda x: x**-2, [1e-10], [-2e30]),
        (lambda x: x.sinh() + x.cosh() * 0.5, [100.0], [inf]),
        (lambda p: p.binary_crossentropy(Tensor([1.0])), [0.0], [-1e12]),
    ],
)
def test_edge_gradients(function, values, expected):
    x = Tensor(values, requires_grad=True)
    np.testing.assert_allclose(function(x).sum().gradient(x)[0].numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_mean_loss_in_float16_may_have_a_sum_that_does_not_fit(weighted):
    logs = torch.tensor(normal(70_000, 3) * 4).log_softmax(1).half()
    labels, weight = torch.arange(70_000) % 3, torch.tensor([1.0, 2.0, 3.0]) if weighted else None
    ours = Tensor(logs.numpy()).nll_loss(
        Tensor(labels.numpy()), Tensor(weight.numpy()).half() if weighted else None
    )
    assert ours.dtype is dtypes.float16
    close(ours, F.nll_loss(logs.float(), labels, weight), 1e-3)


@pytest.mark.parametrize("options", [(1, False), (3, True), (2, False)])
@pytest.mark.parametrize("row", [[1, -1, 1], [1, nan, 1], [1, inf, 1], [0, 0, 0]])
def test_multinomial_refuses_the_weights_that_pytorch_does(make, row, options):
    weights = [[1.0, 2.0, 3.0], row]
    with pytest.raises(RuntimeError):
        torch.tensor(weights).multinomial(*options)
    with pytest.raises(IndexingError):
        make(weights).multinomial(*options).tolist()


def test_multinomial_never_draws_a_weight_of_zero():
    draw = TinyJit(lambda weights: weights.multinomial(2))
    for _ in range(3):
        assert sorted(draw(Tensor([1.0, 0.0, 3.0])).tolist()) == [0, 2]
    with pytest.raises(IndexingError):
        draw(Tensor([1.0, 0.0, 0.0])).tolist()


def half(values):
    return Tensor(values, dtype="float16")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.normalize(), F.normalize),
        (lambda x: x.normalize(p=12), lambda x: F.normalize(x / x.max(), p=12)),
        (lambda x: x.std(1), lambda x: x.std(1)),
        (lambda x: x[0].lerp(-x[0], 0.25), lambda x: x[0] / 2),
        (lambda x: x.abs().hardswish(), torch.abs),
        (lambda x: x.abs().softplus(4), torch.abs),
        (lambda x: x.newton_schulz(1, [1.0]), lambda x: x / x.norm()),
    ],
    ids=["normalize", "normalize12", "std", "lerp", "hardswish", "softplus", "newton_schulz"],
)
def test_composites_at_the_top_of_a_dtype(dtype, ours, theirs):
    x = (torch.tensor([[0.75, -0.5], [-0.25, 0.5]]) * torch.finfo(dtype).max).to(dtype)
    result = ours(Tensor(x.float().numpy()).cast(str(dtype).removeprefix("torch.")))
    assert f"torch.{result.dtype.name}" == str(dtype)
    np.testing.assert_allclose(result.numpy(), theirs(x.double()), rtol=4 * torch.finfo(dtype).eps)


def test_norms_of_values_whose_squares_vanish():
    x = Tensor([[3e-30, -4e-30]])
    np.testing.assert_allclose(x.normalize(eps=0).numpy(), [[0.6, -0.8]], rtol=1e-6)
    np.testing.assert_allclose(x.normalize().numpy(), [[3e-18, -4e-18]], rtol=1e-6)
    assert x.std(correction=0).item() == pytest.approx(3.5e-30, rel=1e-6, abs=0)


WIDE_TERMS = {
    "batchnorm": (lambda: half([[6e4]]).batchnorm(None, None, half([-6e4]), half([0.25])), 3e4),
    "linear": (lambda: half([[300.0]]).linear(half([[300.0]]), half([-6e4])), 3e4),
    "scaling": (lambda: half([[300.0]]).linear(half([300.0]), half([-6e4])), 3e4),
    "conv": (lambda: half([[[300.0]]]).conv2d(half([[[300.0]]]), half([-6e4])), 3e4),
    "adjoint": (lambda: half([[[300.0]]]).conv_transpose2d(half([[[300.0]]]), half([-6e4])), 3e4),
    "labels": (lambda: half([[6e4, -6e4]] * 4).cross_entropy(Tensor([1, 0, 0, 0])), 3e4),
    "chances": (lambda: half([[6e4, -6e4]]).cross_entropy(half([[0.75, 0.25]])), 3e4),
    "class_weights": (lambda: half([[-3e4]]).nll_loss(Tensor([0]), half([100.0])), 3e4),
    "pos_weight": (
        lambda: half([-6e4, 99, 99, 99]).binary_crossentropy_logits(half(1.0), "mean", half(2.0)),
        3e4,
    ),
    "integer_tensor": (lambda: half([0.25]) * Tensor([120_000]), 3e4),
    "layernorm": (lambda: half([6e4, -6e4]).layernorm()[0], 1),
    "rms": (lambda: nn.RMSNorm(2, elementwise_affine=False)(half([6e4, -6e4]))[0], 1),
}


@pytest.mark.parametrize("name", WIDE_TERMS)
def test_float16_results_whose_terms_do_not_fit(name):
    compute, expected = WIDE_TERMS[name]
    result = compute()
    assert (result.dtype, result.item()) == (dtypes.float16, pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    "function", [lambda x: x.log(), lambda x: x.log2(), lambda x: x**-0.25, lambda x: x[0] / x[1]]
)
def test_float16_gradients_whose_derivatives_do_not_fit(function):
    x = Tensor([2.0**-18, 2.0**-20], dtype="float16", requires_grad=True)
    reference = torch.tensor(x.tolist(), dtype=torch.float64, requires_grad=True)
    for leaf in (x, reference):
        (function(leaf) * 2.0**-10).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), reference.grad, rtol=1e-3)


@pytest.mark.parametrize("function", [Tensor.asinh, Tensor.acosh])
def test_inverse_hyperbolic_gradients_far_out(function):
    x = Tensor([1e30], requires_grad=True)
    np.testing.assert_allclose(function(x).sum().gradient(x)[0].numpy(), [1e-30], rtol=1e-6)


def test_large_integers_are_not_rounded_on_the_way():
    big = Tensor([2**60, -(2**63)], dtype="int64")
    assert big.isclose(big + 2, rtol=0, atol=1).tolist() == [False, False]
    mean = Tensor([2**31 - 1]).scatter_reduce(0, Tensor([0]), Tensor([2**31 - 3]), "mean")
    assert (mean.dtype, mean.item()) == (dtypes.int32, 2**31 - 2)
    assert Tensor.linspace(0, 98, 99, dtype="int32").tolist() == list(range(99))
    assert Tensor.linspace(0, 2, 99, dtype="int32")[49].item() == 1
    with Context(DEFAULT_FLOAT="float16"):
        assert [(Tensor([90_000]) / 3).item(), Tensor([90_000]).sqrt().item()] == [30_000, 300]
    with pytest.raises(IndexingError):
        Tensor([1, 2])[Tensor([2**64 - 1], dtype="uint64")].tolist()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_integer_powers_match_python(dtype):
    limits = np.iinfo(dtype)
    bases, exponents = [0, 1, 2, 3, 7, limits.max], [0, 1, 5, 16, 64, 65, 127, limits.max]

    def expected(exponent):
        powers = [pow(base, exponent, 1 << limits.bits) for base in bases]
        return np.array(powers, np.uint64).astype(dtype).tolist()

    x = Tensor(bases, dtype=dtype)
    table = x ** Tensor(exponents, dtype=dtype).unsqueeze(1)
    assert table.tolist() == [expected(exponent) for exponent in exponents]
    assert (x ** (2**64 + 1)).tolist() == expected(2**64 + 1)
    assert (x ** Variable("n", 0, 2**40).bind(2**32)).tolist() == expected(2**32)
    assert (x**-255).tolist() == [0, 1, 0, 0, 0, 0]


def test_negative_integer_powers_match_pytorch():
    base, exponent = torch.tensor([-1, -1, 1, 2, -3]), torch.tensor([-3, -256, -5, -256, -1])
    assert (Tensor(base.numpy()) ** Tensor(exponent.numpy())).tolist() == (base**exponent).tolist()


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("bfloat16", 1, 2),
        ("bfloat16", 0.999, 1.1),
        ("float16", 100, 101),
        ("float16", -6e4, 6e4),
        ("float32", 2**23, 2**23 + 64),
        ("float32", -3e38, 3e38),
        ("float64", 2**52, 2**52 + 64),
        ("float64", -1e308, 1e308),
        ("int32", 2**30, 2**30 + 64),
        ("int8", -128, 128),
    ],
)
def test_uniform_fills_its_range_and_stays_within_it(dtype, low, high):
    drawn = Tensor.uniform(20_000, low=low, high=high, dtype=dtype)
    values = drawn.numpy().astype(np.float64)
    assert drawn.dtype.name == dtype and low <= values.min() and values.max() < high
    assert np.mean((values / 2 - low / 2) / (high / 2 - low / 2)) == pytest.approx(0.5, abs=0.04)


def test_randint_takes_whole_numbers_of_any_type():
    drawn = Tensor.randint(5000, low=np.int8(-100), high=100.0, dtype="int8").numpy()
    assert (drawn.min(), drawn.max()) == (-100, 99)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: Tensor.randint(3, low=0.5, high=4),
        lambda: Tensor.randint(3, high=2.5),
        lambda: Tensor.randint(3, high=inf),
        lambda: Tensor.uniform(3, high=1e5, dtype="float16"),
        lambda: Tensor.uniform(3, low=1.001, high=1.002, dtype="bfloat16"),
        lambda: Tensor.uniform(3, high=300, dtype="uint8"),
        lambda: Tensor.randperm(257, dtype="uint8"),
        lambda: Tensor.randperm(301, dtype="bfloat16"),
    ],
)
def test_a_random_range_that_the_dtype_lacks_is_refused(draw):
    with pytest.raises(DTypeError):
        draw()


@pytest.mark.parametrize(("dtype", "start"), [("uint8", 0), ("int16", -200), ("int32", 2**30)])
def test_interpolated_integers_are_the_nearest(dtype, start):
    image = np.random.default_rng(0).integers(start, start + 256, (1, 1, 3, 5))
    exact = F.interpolate(torch.tensor(image).double(), (7, 9), mode="bilinear").numpy()
    result = Tensor(image.astype(dtype)).interpolate((7, 9))
    assert result.dtype.name == dtype and np.abs(result.numpy() - exact).max() <= 0.5001


@pytest.mark.parametrize("amounts", [(-1, 2), (2, -1), (-2, 3), (-1, -1)])
def test_circular_padding_wraps_round_what_is_left(amounts):
    x = torch.arange(5.0).reshape(1, 1, 5)
    close(Tensor(x.numpy()).pad(amounts, "circular"), F.pad(x, amounts, "circular"))


@pytest.mark.parametrize("weights", [[5], [0, 2, 0, 0, 1, 7, 0], [1e308, 1e308, 0, 5e307]])
def test_multinomial_draws_in_proportion_to_the_weights(weights):
    rows = np.array([weights, weights[::-1]], np.float64)
    drawn = Tensor(rows).multinomial(20_000, replacement=True).numpy()
    for row, positions in zip(rows / rows.max(), drawn, strict=True):
        shares = np.bincount(positions, minlength=len(row)) / len(positions)
        np.testing.assert_allclose(shares, row / row.sum(), rtol=0.1)


@pytest.mark.parametrize("divisor", [2, 3, 8])
def test_a_vector_of_constants_is_divided_rightly(divisor):
    def chain(x, one):
        first = (((x - 1) * (one * 2 * divisor) + one * divisor) // (one * divisor)).clip(0, 99)
        return (first * (one * 2) - one) % (one * 4) + one * 4

    found = chain(Tensor.arange(8, dtype=dtypes.int64), Tensor(1, dtype=dtypes.int64))
    assert found.tolist() == chain(np.arange(8), 1).tolist()
