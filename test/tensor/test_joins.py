"""Joining hundreds of tensors, and its gradient, take a few kernels and a few launches."""

import random

import numpy as np
import pytest
import torch

from minitensor import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes, scan
from test.common import BACKENDS, close, devices, forgetting_everything, normal

COUNT = 100
RAGGED = [(3, 1 + n, 2) for n in range(COUNT)]
EQUAL, ONE = [(3, 4, 2)] * COUNT, [(3, 3 * COUNT, 2)]
ORDER = random.Random(0).sample(range(COUNT), COUNT)


def cat(parts, dim):
    return torch.cat(parts, dim) if torch.is_tensor(parts[0]) else Tensor.cat(*parts, dim=dim)


def stack(parts, dim):
    return torch.stack(parts, dim) if torch.is_tensor(parts[0]) else Tensor.stack(*parts, dim=dim)


# The inputs' shapes, the join, and the most kernels that it may compile or launch.
JOINS = {
    "all sizes": (RAGGED, lambda xs: cat(xs, 1), 1),
    "first axis": ([(1 + n, 3) for n in range(COUNT)], lambda xs: cat(xs, 0), 1),
    "stack last": (EQUAL, lambda xs: stack(xs, -1), 1),
    "transposed": (RAGGED, lambda xs: cat([x.permute(2, 0, 1) for x in xs], 2), 1),
    "slices": (ONE, lambda xs: cat([xs[0][:, 3 * n : 3 * n + 1 + n % 3] for n in ORDER], 1), 1),
    "columns": (ONE, lambda xs: stack([xs[0][:, n] for n in ORDER], 0), 1),
    "windows": (ONE, lambda xs: stack([xs[0][:, 2 * n : 2 * n + 4] for n in ORDER], 1), 1),
    "slices of a lazy one": (ONE, lambda xs: stack([xs[0].sin()[:, 3 * n] for n in ORDER], 2), 2),
    "one expression": (RAGGED, lambda xs: cat([(x * x + 1).log() - x for x in xs], 1), 3),
    "with a composite": (RAGGED, lambda xs: cat([x.sigmoid() for x in xs], 1), 3),
    "stacked expression": (EQUAL, lambda xs: stack([x.tanh() * 2 for x in xs], 0), 2),
    "changing numbers": (EQUAL, lambda xs: stack([x * (n / 7) for n, x in enumerate(xs)], 1), 5),
    "sums": (EQUAL, lambda xs: stack([x.square().sum() for x in xs], 0), 2),
    "sums of slices": (ONE, lambda xs: stack([xs[0][:, n].exp().sum() * n for n in ORDER], 0), 2),
}


def few(most, *tensors):
    with forgetting_everything():
        GlobalCounters.reset()
        Tensor.realize(*tensors)
    assert GlobalCounters.compile_count <= most
    assert GlobalCounters.kernel_count <= most


def check(kind, place=lambda x: x, groups=1):
    shapes, join, most = JOINS[kind]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    ours = [place(Tensor(x)).realize().requires_grad_() for x in arrays]
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    joined, expected = join(ours), join(theirs)
    few(most * groups, joined)
    close(joined, expected)
    weights = normal(*joined.shape)
    gradients = (join(ours) * place(Tensor(weights)).realize()).sum().gradient(*ours)
    few((most + 6) * groups, *gradients)
    for found, wanted in zip(
        gradients, torch.autograd.grad(expected, theirs, torch.tensor(weights)), strict=True
    ):
        close(found, wanted)


@pytest.mark.parametrize("kind", JOINS)
def test_a_join_and_its_gradient_are_a_few_kernels(kind):
    check(kind)


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("gcc", "sums of slices"),
        ("CL-gpu", "transposed"),
        ("CL-gpu", "sums of slices"),
        ("CUDA", "one expression"),
        ("CUDA", "sums of slices"),
    ],
)
def test_on_other_back_ends(backend, kind):
    with Context(**BACKENDS[backend]):
        check(kind)


@pytest.mark.parametrize("kind", ["all sizes", "one expression", "slices"])
def test_sharded_along_another_axis(kind):
    check(kind, lambda x: x.shard(devices(2), axis=0), groups=2)


def test_parts_of_several_kinds_and_dtypes():
    bias = normal(3)

    def parts(lib, make):
        shift = make(bias)
        for n in range(1, 41):
            x = make(normal(n, 3))
            yield from (x, x + shift, lib.zeros(n, 3), make(np.ones((n % 3, 3), np.int32)))
            yield lib.arange(3 * n).reshape(n, 3)

    joined = Tensor.cat(*parts(Tensor, Tensor))
    close(joined, torch.cat(list(parts(torch, torch.tensor))))


def test_ranges_and_fills_of_all_sizes():
    ranges = Tensor.cat(*(Tensor.arange(n) for n in range(1, 129)))
    fills = Tensor.cat(*(Tensor.full((n,), n) for n in range(1, 129)))
    few(2, ranges)
    few(2, fills)
    assert ranges.tolist() == [at for n in range(1, 129) for at in range(n)]
    assert fills.tolist() == [n for n in range(1, 129) for _ in range(n)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "uint64"])
def test_numbers_that_became_variables_keep_every_bit(dtype):
    if dtype.startswith("float"):
        numbers = [-0.0, 0.0, np.inf, np.nan, *(1 / np.arange(3, 60)).tolist()]
    else:
        numbers = [int(np.iinfo(dtype).min), *(int(np.iinfo(dtype).max) - n for n in range(60))]
    one = Tensor([1, 1], dtype=getattr(dtypes, dtype))
    expected = np.array(numbers, dtype).repeat(2)
    assert Tensor.cat(*(one * x for x in numbers)).numpy().tobytes() == expected.tobytes()


def random_view(rng, array, tensor):
    for _ in range(rng.randrange(4)):
        if (choice := rng.randrange(4)) == 0:
            order = rng.sample(range(array.ndim), array.ndim)
            array, tensor = array.transpose(order), tensor.permute(order)
        elif choice == 1:
            shape = rng.choice([(-1,), (1, -1), (array.shape[0], -1), (-1, 1, array.shape[-1])])
            array, tensor = array.reshape(shape), tensor.reshape(shape)
        else:
            key = tuple(slice(rng.randrange(n), None, rng.choice([1, 1, 2])) for n in array.shape)
            array, tensor = array[key], tensor[key]
    return array, tensor


@pytest.mark.parametrize("backend", ["LLVM", "CL"])
def test_random_views_agree_with_numpy(backend):
    rng, base = random.Random(1), normal(4, 6, 5)
    with Context(**BACKENDS[backend]):
        tensor = Tensor(base)
        arrays, views = zip(*(random_view(rng, base, tensor) for _ in range(60)), strict=True)
        joined = Tensor.cat(*(view.flatten() for view in views))
        Tensor.realize(joined, *views)
    assert joined.tolist() == np.concatenate([x.ravel() for x in arrays]).tolist()
    assert [view.tolist() for view in views] == [x.tolist() for x in arrays]


@pytest.mark.parametrize("axis", [0, 1])
def test_variables_in_sizes_and_starts(axis):
    arrays = [normal(6, 5, seed=seed) for seed in range(20)]
    tensors = [Tensor(x) for x in arrays]

    @TinyJit
    def join(size, start):
        parts = [x[:size, 1:] * 2 if n % 2 else x[:size, :4] for n, x in enumerate(tensors)]
        return Tensor.cat(*parts, dim=axis), Tensor.stack(*(x[start] for x in tensors), dim=axis)

    for size, start in ((6, 0), (2, 5), (1, 3), (4, 1)):
        joined, stacked = join(Variable("size", 1, 6).bind(size), Variable("at", 0, 5).bind(start))
        parts = [x[:size, 1:] * 2 if n % 2 else x[:size, :4] for n, x in enumerate(arrays)]
        close(joined, np.concatenate(parts, axis))
        close(stacked, np.stack([x[start] for x in arrays], axis))


def test_instances_of_one_kernel_do_not_overwrite_what_another_reads():
    arrays = [normal(64, seed=seed) for seed in range(20)]
    tensors = [Tensor(x) for x in arrays]
    for x, new in [(x, x + tensors[n - 1]) for n, x in enumerate(tensors)]:
        x.assign(new)
    del new
    Tensor.realize(*tensors)
    for n, x in enumerate(tensors):
        close(x, arrays[n] + arrays[n - 1])


def test_starts_that_became_variables_still_meet_the_padding():
    array = normal(20, 3)
    padded = Tensor(array)[1:-1].pad(((1, 1), (0, 0)))
    sums = Tensor.stack(*(padded[n].sum() for n in range(20)))
    close(sums, np.pad(array[1:-1].sum(1), 1))


def test_large_temporaries_are_not_all_held_at_once():
    inputs = [Tensor.empty(512, 512, device="NULL").realize() for _ in range(32)]
    joined = Tensor.stack(*((x @ x @ x).sum() for x in inputs))
    GlobalCounters.reset()
    before = GlobalCounters.mem_used_per_device["NULL"]
    joined.realize()
    assert GlobalCounters.mem_peak_per_device["NULL"] - before < 8 * inputs[0].nbytes()


def test_a_join_inside_a_loop():
    def step(carry, x):
        parts = [(carry[n] * x[19 - n]).sum() for n in range(20)]
        return carry * 0.5 + stack(parts, 0).tanh()[:, None], cat(
            [x[n] for n in ORDER if n < 20], 0
        )

    first, xs = normal(20, 3), normal(4, 20, 3)
    ours, theirs = Tensor(first, requires_grad=True), torch.tensor(first, requires_grad=True)
    last, ys = scan(step, ours, Tensor(xs))
    expected = theirs
    for x, y in zip(torch.tensor(xs), ys.numpy(), strict=True):
        expected, wanted = step(expected, x)
        close(y, wanted)
    close(last, expected)
    close(
        last.square().sum().gradient(ours)[0],
        torch.autograd.grad(expected.square().sum(), theirs)[0],
    )


def test_slices_whose_starts_change_stay_a_few_kernels():
    array = normal(400, 3)
    x = Tensor(array)
    for seed in range(3):
        starts = random.Random(seed).sample(range(340), 59)
        spans = [slice(at, at + 1 + n) for n, at in enumerate(starts)] + [
            slice(397 + seed, 398 + seed)
        ]
        joined = Tensor.cat(*(x[span] for span in spans))
        GlobalCounters.reset()
        assert joined.tolist() == np.concatenate([array[span] for span in spans]).tolist()
        assert GlobalCounters.compile_count <= 1 and GlobalCounters.kernel_count <= 2


@pytest.mark.parametrize("backend", ["LLVM", "CL-gpu"])
def test_more_changing_sizes_than_a_kernel_takes_arguments(backend):
    rng = np.random.default_rng(0)
    for seed in range(5):
        arrays = [normal(n, 3, seed=seed) for n in rng.integers(20, 40, 140)]
        with Context(**BACKENDS[backend]):
            joined = Tensor.cat(*(Tensor(x).tanh() for x in arrays)) + 1
            close(joined, np.tanh(np.concatenate(arrays)) + 1)
