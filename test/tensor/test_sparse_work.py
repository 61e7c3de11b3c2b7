"""Work on a few elements of a large tensor costs what those elements cost."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, GlobalCounters, Tensor
from test.common import close, normal

THREE = ("LLVM:0", "LLVM:1", "LLVM:2")


def counters_for(*tensors):
    GlobalCounters.reset()
    Tensor.realize(*tensors)
    return GlobalCounters.global_ops, GlobalCounters.global_mem, GlobalCounters.bytes_moved


PARTS = {
    "columns": lambda x, at: x[:, at],
    "overlapping": lambda x, at: x[1:, at : at + 3],
    "strided": lambda x, at: x[::2, at : at + 5 : 2],
    "scrambled": lambda x, at: x[:, at * 5 % 7],
    "looked up": lambda x, at: x[[at % 4, 1]],
    "mixed": lambda x, at: [x[at % 4], x[[0, at % 4]], x[:, at], x][at % 3 + (at == 2)],
}


@pytest.mark.parametrize("kind", PARTS)
def test_the_gradient_of_many_parts(make, kind):
    ours, theirs = make(normal(4, 20), requires_grad=True), torch.tensor(normal(4, 20))
    for x in (ours, theirs.requires_grad_()):
        sum((PARTS[kind](x, at) ** 2).sum() * at for at in range(9)).backward()
    close(ours.grad, theirs.grad.numpy())


@pytest.mark.parametrize(
    "keys",
    [
        [np.s_[:, at : at + 2] for at in (0, 8, 1, 12, 2, 9)],
        [np.s_[n % 3 : n % 3 + 2, n : n + 2] for n in range(18)],
    ],
    ids=["overlaps far apart in the order", "patches"],
)
def test_the_gradient_of_slices_counts_each_that_covers_an_element(keys):
    x, expected = Tensor(normal(4, 20), requires_grad=True), np.zeros((4, 20))
    for key in keys:
        expected[key] += 1
    close(sum(x[key].sum() for key in keys).gradient(x)[0], expected)


@pytest.mark.parametrize("part", [lambda x, at: x[at], lambda x, at: x[Tensor([at], "NULL")]])
def test_the_gradient_of_many_parts_costs_a_few_passes(part):
    x = Tensor.empty(64, 512, device="NULL").realize().requires_grad_()
    operations, _, _ = counters_for(*sum(part(x, n).sin().sum() for n in range(64)).gradient(x))
    assert operations < 8 * x.numel()


def random_index(rng, shape):
    def item(n):
        picks = [rng.randrange(-n, n) for _ in range(2)]
        steps = slice(rng.randrange(n), None, rng.choice([1, 2, -1]))
        return rng.choice([slice(None), slice(None), steps, steps, picks[0], picks])

    items = [item(n) for n in shape[: rng.randint(1, len(shape))]]
    if rng.random() < 0.2:
        items.insert(rng.randrange(len(items)), None)
    return tuple(items)


def test_writes_through_one_index_or_two_agree_with_numpy():
    for seed in range(40):
        rng, array = random.Random(seed), normal(3, 4, 5, 2)
        x, outer = Tensor(array), random_index(rng, array.shape)
        if seed % 2 or not array[outer].ndim:
            array[outer] = x[outer] = normal(*array[outer].shape, seed=1)
        else:
            part, inner = array[outer], random_index(rng, array[outer].shape)
            part[inner] = x[outer][inner] = normal(*part[inner].shape, seed=1)
            array[outer] = part
        assert x.tolist() == array.tolist(), seed


def test_a_write_touches_only_its_elements():
    x, at = Tensor.empty(4, 64, 64, 64, device="NULL").realize(), Tensor([1, 3], "NULL")

    def is_small():
        return counters_for(x)[1] < x.nbytes() / 100

    x[at, at, at] = 1.0
    assert is_small()
    x[:, at, :, at] = 1.0
    assert is_small()
    x[1, ::2, at] = 1.0
    assert is_small()
    x[0][:, 5] = 1.0
    assert is_small()
    x[1:][2][at] = 1.0
    assert is_small()


@pytest.mark.parametrize("rows", [2, 100])
def test_a_lookup_in_a_split_table(rows):
    array, picks = normal(rows * 7, 8), [0, -1, rows * 4]
    table = Tensor(array).shard(THREE, axis=0).realize().requires_grad_()
    found = table[Tensor(picks).to(THREE).realize()]
    assert counters_for(found)[2] <= 4 * found.nbytes()
    assert found.tolist() == array[picks].tolist()
    close(
        found.sum().gradient(table)[0].sum(1), 8 * np.isin(range(rows * 7), np.mod(picks, rows * 7))
    )


def test_a_partial_sum_is_reduced_once_for_all_its_readers():
    a, b = normal(48, 30), normal(30, 40)
    left, right = Tensor(a).shard(THREE, axis=1).realize(), Tensor(b).shard(THREE, axis=0).realize()
    once, product = counters_for(left @ right)[2], left @ right
    results = product.relu(), product * 0.5, product.T.silu(), -product.reshape(-1)
    assert counters_for(*results)[2] == once
    close(results[0] - results[1], np.abs(a @ b) / 2, 1e-4)


@pytest.mark.parametrize("combine", [lambda a, b: a + b, lambda a, b: a - (-b)])
def test_parts_of_two_sums_do_not_overflow_each_other(combine):
    a, b = (Tensor([3e38, -3e38, 1.0]).shard(THREE, axis=0) for _ in range(2))
    assert combine(a.sum(), b.sum()).item() == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("avg_pool2d", {"kernel_size": 7, "stride": 1, "padding": 2}),
        ("avg_pool2d", {"kernel_size": (13, 11), "stride": 2}),
        ("max_pool2d", {"kernel_size": (6, 7), "stride": (1, 2), "dilation": (2, 3)}),
    ],
)
def test_the_gradient_of_large_overlapping_windows(make, name, options):
    array = normal(2, 3, 19, 23)
    ours, theirs = make(array, requires_grad=True), torch.tensor(array, requires_grad=True)
    getattr(ours, name)(**options).square().sum().backward()
    getattr(F, name)(theirs, **options).square().sum().backward()
    close(ours.grad, theirs.grad.numpy())


def test_the_code_for_that_gradient_does_not_grow_with_the_window(capsys):
    def printed(size):
        x = Tensor.empty(1, 1, 64, 64, device="NULL", requires_grad=True)
        with Context(DEBUG=4):
            x.avg_pool2d(size, stride=1).square().sum().gradient(x)[0].realize()
        return len(capsys.readouterr().err)

    assert printed(25) < 2 * printed(7)
