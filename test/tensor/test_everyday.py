"""What a PyTorch user expects beyond values on plain inputs: spellings, hints, printing, edges."""

import inspect
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import minitensor
from minitensor import GlobalCounters, Tensor, TinyJit, UOp, Variable, autocast, dtypes, helpers, nn
from minitensor.device import is_dtype_supported
from minitensor.errors import DTypeError, IndexingError, JitError, MinitensorError
from minitensor.nn import hints as nn_hints
from minitensor.tensor import hints
from minitensor.tensor.ops.resampling import scaled_size
from minitensor.uop.ops import KernelInfo
from test.common import close, devices, has_float64, normal

SPECIAL = np.array([-math.inf, -2, -1, -0.0, 0.0, 1e-10, 1, 3, math.inf, math.nan], np.float32)
WITH_AXIS = [
    name
    for name in dir(Tensor)
    if name[0] != "_" and "shard" not in name and inspect.isroutine(op := getattr(Tensor, name))
    if "axis" in inspect.signature(op).parameters
]


def both(array):
    return Tensor(array, requires_grad=True), torch.tensor(array, requires_grad=True)


@pytest.mark.parametrize("name", WITH_AXIS)
def test_dim_is_axis(name):
    x = Tensor(normal(3, 3))
    op, args = getattr(x, name), (None, None, x[0], x[1]) if name == "batchnorm" else ()
    assert "dim" in inspect.signature(op).parameters
    for axis in (0, 1):
        ours, wanted = (op(*args, **{spelling: axis}) for spelling in ("dim", "axis"))
        pairs = zip(ours, wanted, strict=True) if isinstance(ours, tuple) else [(ours, wanted)]
        assert all(a.tolist() == b.tolist() for a, b in pairs)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum(0, dim=0),
        lambda x: x.mean(axis=None, dim=0),
        lambda x: x.flip(dim=0, dims=0),
        lambda x: x.clamp(0, min=0),
        lambda x: x.clip(max_=1, max=1),
        lambda x: x.to(dtypes.half, dtype=dtypes.half),
        lambda x: x.interpolate((2,), scale_factor=2),
        lambda x: nn.optim.AdamW([x], 0.1, 0.9, betas=(0.9, 0.9)),
        lambda x: nn.optim.Adam([x], b2=0.9, betas=(0.9, 0.9)),
        lambda x: nn.Embedding(3, 4, embedding_dim=4),
    ],
)
def test_giving_both_spellings_is_a_type_error(call):
    with pytest.raises(TypeError, match=r"only one|both|either"):
        call(Tensor.ones(2, 3))


def test_other_spellings():
    x = Tensor([-2.0, 0.5, 3.0])
    assert x.clamp(min=0).tolist() == [0, 0.5, 3] and x.clamp(-1, max=1).tolist() == [-1, 0.5, 1]
    assert x.topk(1).indices.tolist() == [2] and x.sort(descending=True).values[0].item() == 3
    assert Tensor.stack([x, x], -1).shape == (3, 2) and x.dropout(1.0, True).tolist() == [0, 0, 0]
    assert set(Tensor.randint(3, (99,)).tolist()) == {0, 1, 2}
    assert set(Tensor.randint(-1, 1, [99]).tolist()) == {-1, 0}
    with autocast():
        assert x.half().sum(dim=0).dtype is dtypes.float32
    assert x.flip(dims=[0])[0].item() == 3


def test_to_takes_a_dtype_a_device_or_both():
    x = Tensor([1.5, 2.5, 3.5], requires_grad=True).shard(devices(2), 0)
    for y in (x.to(dtypes.half), x.to("float16"), x.to(dtype="half"), x.to(x.half())):
        assert (y.dtype, y.placement, y.tolist()) == (dtypes.half, x.placement, x.tolist())
    other = devices(2)[1]
    for y in (x.to(other, dtypes.int8), x.to(Tensor([0], other, dtypes.int8))):
        assert (y.device, y.tolist()) == (other, [1, 2, 3])
    assert x.to(None).device == Tensor([0]).device
    assert x.to(dtypes.half).sum().gradient(x)[0].tolist() == [1, 1, 1]
    for foreign in (torch.float16, np.float16, np.dtype("float16")):
        with pytest.raises(DTypeError, match="is not a dtype"):
            x.to(foreign)


@pytest.mark.parametrize("count", [1, 3])
def test_narrow_takes_a_start_that_is_not_read(count):
    array = normal(4, 7)
    x, twin = Tensor(array, requires_grad=True), torch.tensor(array, requires_grad=True)

    @TinyJit
    def window(start):
        y = x.shard(devices(count), 1).narrow(1, start, 3)
        return y, *y.square().sum().gradient(x)

    for start in (0, 4, -5):
        wanted = twin.narrow(1, torch.tensor(start), 3)
        ours, gradient = window(Tensor(start))
        assert ours.tolist() == wanted.tolist()
        assert gradient.tolist() == torch.autograd.grad(wanted.square().sum(), twin)[0].tolist()
    for start in (5, -2, -8):
        with pytest.raises(IndexingError, match="out of range"):
            window(Tensor(start))[0].numpy()
    with pytest.raises(JitError, match="narrow"):
        TinyJit(lambda start: x[start : start + 2])(Tensor(1))


def test_running_extremes_name_their_results():
    x = Tensor([1, 3, 2])
    assert (x.cummax().values.tolist(), x.cummin().indices.tolist()) == ([1, 3, 3], [0, 0, 0])


@pytest.mark.parametrize(
    ("owner", "name", "proposal"),
    [
        (Tensor([1.0]), "bmm", "x @ y"),
        (Tensor([1.0]), "masked_fill_", "x.masked_fill("),
        (Tensor([1.0]), "dim", "x.ndim"),
        (Tensor, "from_numpy", "Tensor(data)"),
        (minitensor, "zeros", "Tensor.zeros"),
        (minitensor, "from_numpy", "Tensor(data)"),
        (minitensor, "float32", "dtypes.float32"),
        (nn, "GLU", "x.chunk(2"),
        (nn.GRU(1, 1), "flatten_parameters", "as it is"),
        (nn, "ReLU", "x.relu()"),
        (nn, "Module", "plain class"),
        (nn.optim, "lr_scheduler", "CosineAnnealingLR"),
        (nn.Dropout(), "eval", "Tensor.train"),
        (nn.optim.SGD([Tensor([1.0])]), "param_groups", "optimizer.lr"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_missing_name_proposes_ours(owner, name, proposal):
    with pytest.raises(AttributeError, match=f"{name}.*{re.escape(proposal)}"):
        getattr(owner, name)
    assert not hasattr(owner, name) and name not in dir(owner)


def test_hints_are_for_missing_names_and_propose_existing_ones():
    for owner, table in ((Tensor, hints.TENSOR), (nn, nn_hints.NN), (nn.optim, nn_hints.OPTIM)):
        for name, instead in hints.by_name(table).items():
            assert not hasattr(owner, name), name
            assert all(hasattr(Tensor, x) for x in re.findall(r"(?:\bx|Tensor|\))\.(\w+)", instead))
    x = Tensor([1.0])
    x.values = 3
    assert x.values == 3 and "values" in dir(x)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4), (40, 50), (5, 1000, 1000)], ids=str)
def test_print_shows_the_values_as_numpy_does(make, shape):
    array = normal(*shape)
    assert str(make(array) * 1) == f"{make(array)}" == str(array)


def test_repr_and_printing_in_a_trace_compute_nothing(capsys):
    x, before = Tensor([1.0, 2.0]) * 2, GlobalCounters.kernel_count
    assert "shape=(2,)" in repr(x) and GlobalCounters.kernel_count == before
    assert TinyJit(lambda x: print(x + 1) or x)(x).tolist() == [2, 4]
    assert "shape=(2,)" in capsys.readouterr().out


def test_tinygrads_names():
    assert [dtypes.finfo(x) for x in (dtypes.half, dtypes.bfloat16)] == [(5, 10), (8, 7)]
    assert (dtypes.min(dtypes.int8), dtypes.max(dtypes.float32)) == (-128, math.inf)
    assert dtypes.fields()["uchar"] is dtypes.uint8 and "index" not in dtypes.fields()
    assert is_dtype_supported(dtypes.half) and is_dtype_supported(dtypes.double) == has_float64()
    assert helpers.WINO.value == 0
    assert TinyJit(lambda x: x + 1, prune=True)(Tensor([1])).tolist() == [2]

    def count(out):
        i = UOp.range(3, 0, dtype=dtypes.int)
        return out[i].store(i * 2).end(i).sink(arg=KernelInfo(name="count"))

    assert Tensor.empty(3, dtype=dtypes.int).custom_kernel(fxn=count)[0].tolist() == [0, 2, 4]


def test_special_values_match_pytorch():
    (x, a), (y, b) = both(SPECIAL), both(SPECIAL[:, None])
    for name in ("log1p", "expm1", "nan_to_num"):
        np.testing.assert_allclose(getattr(x, name)(), getattr(a, name)().detach(), rtol=1e-6)
    assert x.half().nan_to_num().tolist() == a.half().nan_to_num().tolist()
    np.testing.assert_allclose(y.atan2(x), b.atan2(a).detach(), atol=1e-6)
    assert Tensor(0.0).requires_grad_().atan2(0.0).backward().item() == 0
    for p in (2, 1, 3, -1, math.inf):
        np.testing.assert_allclose(x[:, None].norm(p, 1), a[:, None].norm(p, 1).detach(), rtol=1e-5)
    x.huber_loss(x.zeros_like(), "sum").backward()
    F.huber_loss(a, torch.zeros_like(a), "sum").backward()
    close(x.grad, a.grad)
    for right in (False, True):
        found = x.searchsorted(x.flip(0), right).tolist()
        assert found == SPECIAL.searchsorted(SPECIAL[::-1], "right" if right else "left").tolist()
    assert Tensor([1, 2, 3], dtype="uint8").searchsorted(300).item() == 3
    assert Tensor([1, 2, 3]).searchsorted(1.5).item() == 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint8", "int64"])
def test_median_of_any_dtype_with_ties_and_nan(make, dtype):
    array = (normal(5, 38) * 3 + 9 * (dtype == "uint8")).round().astype(dtype)
    if dtype.startswith("float"):
        array[1, [4, 9]], array[2, :30], array[3, 5] = math.nan, -math.inf, math.inf
    np.testing.assert_array_equal(make(array).median(-1), torch.tensor(array).median(-1).values)
    if dtype == "float32":
        x, twin = both(array)
        close(
            x.median(1).sum().gradient(x)[0], torch.autograd.grad(twin.median(1)[0].sum(), twin)[0]
        )
        assert math.isnan(x.median().item()) and math.isnan(x[:0].median().item())


@pytest.mark.parametrize("count", [1, 3])
def test_bincount(count):
    def make(data, **options):
        return Tensor(data, **options).shard_(devices(count), 0)

    values, weights = np.array([3, 0, 3, 7, 3], np.uint8), normal(5)
    assert make(values).bincount().tolist() == np.bincount(values).tolist()
    assert make(values[:0]).bincount().tolist() == []
    assert make(values[:0]).bincount(minlength=2).tolist() == [0, 0]
    w = make(weights, requires_grad=True)
    close(sums := make(values).bincount(w, 12), np.bincount(values, weights, 12))
    assert (sums * Tensor.arange(12)).sum().gradient(w)[0].tolist() == values.tolist()
    with pytest.raises(IndexingError, match="bincount: index -1"):
        make([2, -1]).bincount().tolist()
    with pytest.raises(JitError):
        TinyJit(Tensor.bincount)(make(values))


def test_a_loss_warns_when_each_value_would_meet_every_target():
    with pytest.warns(UserWarning, match=r"\(3, 1\) and \(3,\)"):
        loss = Tensor([[1.0], [2.0], [3.0]]).mse_loss(Tensor([1.0, 2.0, 3.0]))
    assert loss.item() == pytest.approx(4 / 3)


def test_a_scale_factor_works_out_sizes_in_doubles():
    step = TinyJit(lambda x: x.interpolate(scale_factor=1 / 300))
    for length in (900, 1500, 2100, 2700, 3300, 118_800):
        samples = normal(1, 1, length)
        result = step(Tensor(samples))
        assert result.shape == (1, 1, length // 300)
    close(
        result, F.interpolate(torch.tensor(samples).double(), scale_factor=1 / 300, mode="linear")
    )
    step = TinyJit(lambda x, n: x[..., :n].interpolate(scale_factor=1 / 300))
    for length in (900, 1501, 2099, 118_800):
        part = step(Tensor(samples), Variable("n", 300, 118_800).bind(length))
        close(part, result[..., : length // 300])


@pytest.mark.parametrize("factor", [1 / 300, 1 / 49, 0.7, 1.1, 1 / 3, 2.0, math.pi, 0.57, 2 / 3])
def test_a_symbolic_size_is_scaled_as_a_fixed_one(factor):
    size = Variable("n", 0, 200_000)
    for n in [*range(0, 130), *range(0, 200_000, 2100), *range(0, 200_000, 4900), 118_800]:
        assert scaled_size(size.bind(n), factor).val == math.floor(n * factor), n


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.interpolate((5, 4), "bicubic"),
        lambda x: x.interpolate(scale_factor=1.5, mode="nearest"),
        lambda x: x.interpolate(scale_factor=2, mode="nearest"),
        lambda x: x.adaptive_avg_pool2d((3, 2)),
        lambda x: x.adaptive_max_pool2d((2, 3)),
        lambda x: x.grid_sample(x[:, :2].permute(0, 2, 3, 1), padding_mode="reflection"),
        lambda x: x.pixel_shuffle(2),
        lambda x: x.median(2) + x.norm(dim=2),
        lambda x: x[0, 0, :, 0].abs().cumsum().searchsorted(x * 3),
        lambda x: x.rotary(3),
        lambda x: Tensor.stack(x.narrow(2, -2, 2).unbind(2)),
        lambda x: x.index_add(2, Tensor([1]), x.index_select(2, Tensor([0]))),
        lambda x: x.huber_loss(x * 2) + x.kl_div(x.exp(), "batchmean"),
    ],
)
def test_symbolic_sizes_give_what_fixed_ones_do(op):
    def step(x, n):
        y = op(x[:, :, :n])
        return y, (y * 1.0).square().sum().gradient(x)[0] if y.is_floating_point() else x

    x, jitted = Tensor(normal(2, 4, 11, 6), requires_grad=True), TinyJit(step)
    jitted(x, Variable("n", 2, 11).bind(11))
    for n in (4, 7):
        actual = jitted(x, Variable("n", 2, 11).bind(n))
    for ours, expected in zip(actual, step(x, n), strict=True):
        close(ours, expected)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_far_outside_and_beside_infinity(mode):
    image = normal(1, 2, 9, 9)
    image[..., 0, 0] = math.inf
    grid = np.array([[[[1e30, 0], [0.5, -3], [0.9, 0.99], [-1e9, 1e9]]]], np.float32)
    close(Tensor(image).grid_sample(grid, mode)[..., [0, 1, 3]], np.zeros((1, 2, 1, 3)))
    theirs = F.grid_sample(torch.tensor(image), torch.tensor(grid), mode, align_corners=False)
    close(Tensor(image).grid_sample(grid, mode)[..., 2], theirs[..., 2])
    assert Tensor(image).grid_sample(grid * math.nan, mode, "border").shape == theirs.shape


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x.narrow(1, 2, 2), "narrow: 2:4"),
        (lambda x: x.index_select(0, Tensor([2])).tolist(), "index_select: index 2"),
        (lambda x: x.index_add(0, Tensor([0]), x), r"source has shape \(2, 3\), not \(1, 3\)"),
        (lambda x: x.rotary(0), "even"),
        (lambda x: Tensor.min(x, x), "use minimum"),
        (lambda x: x[:, :2].rotary([0, 1, 2]), r"positions of shape \(3,\)"),
        (lambda x: x[:, :0].median(1), "no elements"),
        (lambda x: x.interpolate(scale_factor=0), "scale_factor=0"),
        (lambda x: x.scaled_dot_product_attention(x, x, is_causal="left"), "'bottom_right'"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(MinitensorError, match=words):
        mistake(Tensor.ones(2, 3))


def test_ctc_loss_without_a_batch_without_an_alignment_and_with_bad_lengths():
    x, twin = both(normal(6, 4))
    x.log_softmax(1).ctc_loss(Tensor([1, 3]), 5, 2).backward()
    F.ctc_loss(twin.log_softmax(1), torch.tensor([1, 3]), (5,), (2,)).backward()
    close(x.grad, twin.grad)
    assert x.ctc_loss(Tensor([1, 1, 1, 1]), 6, 4).item() == math.inf
    certain = Tensor([[0.0, 1.0], [1.0, 0.0]]).log().requires_grad_()
    assert certain.ctc_loss(Tensor([1]), 2, 1).backward().item() == 0
    assert not certain.grad.numpy().any()
    for wrong, words in [
        (([1], 7, 1), "input_lengths"),
        (([1], 6, 2), "target_lengths"),
        (([4], 6, 1), "index 4"),
    ]:
        with pytest.raises(IndexingError, match=words):
            x.ctc_loss(*wrong).item()


@pytest.mark.parametrize(("shape", "k", "dim"), [((2, 1001), 7, 1), ((300, 3), 40, 0)])
def test_topk_of_few_agrees_with_a_stable_sort(shape, k, dim):
    rising, spoilt = np.sort(normal(*shape), dim), normal(*shape).round()
    spoilt.flat[::97], spoilt.flat[5::89] = np.nan, -np.inf
    for x in (normal(*shape), rising, spoilt, np.full(shape, -np.inf, np.float32)):
        expected = torch.tensor(x).sort(dim=dim, descending=True, stable=True).indices
        assert Tensor(x).topk(k, dim).indices.tolist() == expected.narrow(dim, 0, k).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2, "mode": "bilinear"},
        {"scale_factor": 1.7, "mode": "bicubic"},
        {"size": (13, 4), "mode": "bilinear", "align_corners": True},
    ],
)
def test_the_gradient_of_interpolate_is_a_sum_of_neighbours(options):
    x, twin = (make(normal(2, 3, 7, 9), requires_grad=True) for make in (Tensor, torch.tensor))
    F.interpolate(twin, **options).square().sum().backward()
    close(x.interpolate(**options).square().sum().gradient(x)[0], twin.grad)
