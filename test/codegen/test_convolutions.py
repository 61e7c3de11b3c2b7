"""The kernels and layouts of convolutions that are wide enough to have their own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, GlobalCounters, Tensor, Variable, codegen, dtypes
from minitensor.codegen.cpu.stencil import Stencil
from minitensor.codegen.cpu.winograd import Winograd
from minitensor.runtime.backend import target_of
from test.common import BACKENDS, close, devices, kernels_of, normal


@pytest.fixture(autouse=True)
def on_a_processor():
    with Context(DEV="LLVM"):
        yield


def compare(network, *arrays, place=lambda x: x):
    """`network` takes what has the functions, then tensors. Its result and all its gradients."""
    ours = [Tensor(x, requires_grad=True) for x in arrays]
    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    losses = [network(f, *xs).sin().sum() for f, xs in ((Tensor, [*map(place, ours)]), (F, theirs))]
    gradients = losses[0].gradient(*ours)
    losses[0].realize(*gradients)
    for found, expected in zip(gradients, torch.autograd.grad(losses[1], theirs), strict=True):
        close(found, expected)


def convolution(**options):
    def network(f, x, w):
        return (f.conv1d if f is F and x.ndim == 3 else f.conv2d)(x, w / 16, **options)

    return network


def winograd_kernels(compute):
    configs = (codegen.choose(x, target_of("LLVM"), True)[1] for x in kernels_of(compute))
    return sum(isinstance(config, Winograd) for config in configs)


@pytest.mark.parametrize(
    ("image", "weight", "options", "kernels"),
    [
        ((2, 32, 10, 12), (32, 32, 3, 3), {"padding": 1}, 3),
        ((3, 37, 9, 7), (32, 37, 3, 3), {"padding": 1}, 3),  # half-empty tiles and vectors
        ((1, 300, 7, 7), (32, 300, 3, 3), {}, 3),  # several blocks of depth
        pytest.param((2, 32, 19, 23), (53, 32, 3, 3), {}, 2, marks=pytest.mark.long),
        # With groups, one of the three products stays direct.
        pytest.param((2, 64, 8, 9), (64, 32, 3, 3), {"groups": 2}, 2, marks=pytest.mark.long),
        pytest.param((2, 32, 33), (32, 32, 3), {"padding": 2}, 2, marks=pytest.mark.long),
        pytest.param((2, 32, 8, 9), (32, 32, 5, 3), {"stride": (2, 1)}, 1, marks=pytest.mark.long),
    ],
)
def test_values_and_gradients(image, weight, options, kernels):
    arrays = normal(*image), normal(*weight)
    assert winograd_kernels(lambda: compare(convolution(**options), *arrays)) >= kernels


@pytest.mark.long
@pytest.mark.parametrize("name", ["gcc", "clang", "CL"])
def test_other_back_ends(name):
    with Context(**BACKENDS[name]):
        compare(convolution(padding=1), normal(3, 37, 9, 7), normal(32, 37, 3, 3))


@pytest.mark.long
def test_uneven_shards():
    def place(x):
        return x.shard(devices(3), 0 if len(x) == 4 else None)

    compare(convolution(padding=1), normal(4, 32, 6, 6), normal(32, 32, 3, 3), place=place)


def test_two_lanes_with_an_operand_that_is_contiguous_along_nothing():
    a, b = (normal(40, 60, seed=n).astype(np.float64) for n in range(2))
    with Context(CPU_TARGET="generic"):
        close(Tensor(a)[:, ::2] @ Tensor(b)[:, ::2].T, a[:, ::2] @ b[:, ::2].T)


def test_changing_sizes_compile_nothing():
    weight = normal(32, 32, 3, 3)

    def step(batch, side):
        x = normal(batch, 32, side, side + 1)
        expected = F.conv2d(torch.tensor(x), torch.tensor(weight), padding=1)
        close(Tensor(x).conv2d(Tensor(weight), padding=1), expected)

    for sizes in ((2, 10), (5, 20), (3, 15)):
        step(*sizes)
    before = GlobalCounters.compile_count
    for sizes in ((4, 11), (2, 18), (3, 9)):
        step(*sizes)
    assert GlobalCounters.compile_count == before


def test_an_empty_batch_gives_the_weight_no_gradient():
    w = Tensor(normal(32, 32, 3, 3), requires_grad=True)
    rows = Variable("rows", 0, 4).bind(0)
    x, g = (Tensor(normal(4, side, side, 32))[:rows].permute(0, 3, 1, 2) for side in (6, 4))
    (gradient,) = (x.conv2d(w) * g).sum().gradient(w)
    assert winograd_kernels(gradient.realize) == 1 and not gradient.numpy().any()


def test_what_is_not_finite_stays_in_its_windows():
    image, weight = np.ones((1, 64, 9, 9), np.float32), np.ones((32, 64, 3, 3), np.float32)
    image[0, 5, 2, 3], image[0, 9, 7, 7], image[0, 0, 7, 0:2] = np.inf, np.nan, [3e38, -3e38]
    found = Tensor(image).conv2d(Tensor(weight), padding=1).numpy()
    expected = F.conv2d(torch.tensor(image).double(), torch.tensor(weight).double(), padding=1)
    assert np.isinf(found[0, 0]).sum() == np.isnan(found[0, 0]).sum() == 9
    assert np.array_equal(np.isfinite(found), expected.isfinite())
    assert np.array_equal(found[:, :, :6], expected[:, :, :6])


def test_an_infinite_gradient_reaches_only_its_channel():
    w = Tensor(normal(32, 32, 3, 3), requires_grad=True)
    scale = np.ones((1, 32, 1, 1), np.float32)
    scale[0, 3] = np.inf
    y = Tensor.ones(2, 32, 8, 8).contiguous().conv2d(w)
    (gradient,) = (y.relu().detach() * 0 * y + y * Tensor(scale)).sum().gradient(w)
    assert np.array_equal(gradient.numpy(), np.broadcast_to(72 * scale[0, :, None], w.shape))


def test_float16_does_not_overflow_on_the_way():
    image = Tensor(np.full((1, 64, 8, 8), 30000, np.float16))
    found = image.conv2d(Tensor(np.full((32, 64, 3, 3), 2.0**-10, np.float16)))
    assert found.dtype is dtypes.float16 and set(found.numpy().flat) == {16880}


def test_channels_stay_last_through_groups_upsampling_and_joins():
    def network(f, x, first, second):
        x = f.conv2d(x, first / 4, padding=1)
        if f is F:
            larger = F.interpolate(F.group_norm(x, 8)[..., :4, :4], (8, 8), mode="bilinear")
            return F.conv2d(torch.cat([larger, x], 1), second / 16, padding=1)
        normed = x.unflatten(1, (8, -1)).layernorm((2, 3, 4)).reshape(x.shape)
        larger = normed[..., :4, :4].interpolate((8, 8))
        return larger.cat(x, dim=1).conv2d(second / 16, padding=1)

    compare(network, normal(2, 3, 8, 8), normal(32, 3, 3, 3), normal(16, 64, 3, 3))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(5, 1), (3, 2)])
def test_overlapping_windows(size, stride, channels_last):
    """Neither the channels nor the pixels fill their last vector or tile."""

    def network(f, x, w):
        x = x.permute(0, 3, 1, 2) if channels_last else x
        y = f.conv2d(x, w / size, stride=stride, padding=size // 2, groups=19)
        return f.max_pool2d(y, 3, stride=1, padding=1) + y

    image = normal(2, 17, 21, 19) if channels_last else normal(2, 19, 17, 21)
    kernels = kernels_of(lambda: compare(network, image, normal(19, 1, size, size)))
    configs = [codegen.choose(x, target_of("LLVM"), True)[1] for x in kernels]
    assert sum(isinstance(config, Stencil) for config in configs) >= 2


def test_overlapping_windows_on_images_whose_size_keeps_changing():
    def pool(side):
        x = normal(2, 16, side, side + 1)
        close(Tensor(x).max_pool2d(3, 1, padding=1), F.max_pool2d(torch.tensor(x), 3, 1, 1), 0)

    kernels = kernels_of(lambda: [pool(side) for side in (10, 20, 15, 11, 18)])
    assert isinstance(codegen.choose(kernels[-1], target_of("LLVM"), True)[1], Stencil)
