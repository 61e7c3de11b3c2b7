"""The gradient of a lookup stays rows and indices, and gives the values of the dense one."""

import contextlib
import copy
import math
import weakref

import numpy as np
import pytest
import torch

from minitensor import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes, nn
from minitensor.engine.values import storage_of
from minitensor.errors import IndexingError
from test.common import BACKENDS, close, devices, normal

ROWS, WIDTH = 8191, 24
TABLE_BYTES = ROWS * WIDTH * 4
jitted = pytest.mark.parametrize("wrap", [lambda f: f, TinyJit], ids=["eager", "jitted"])


def indices(seed, count=12):
    """With repeats, and with both ends of the table."""
    picks = np.random.default_rng(seed).integers(0, ROWS, count, dtype=np.int32)
    picks[[0, 1, 2, 3, -1]] = 0, ROWS - 1, picks[4], picks[4], picks[4]
    return picks


def table(**options):
    return Tensor(normal(ROWS, WIDTH), requires_grad=True, **options)


def address(tensor):
    return storage_of(tensor.uop).blocks[0].address


@contextlib.contextmanager
def costing_its_rows(*tables):
    """No kernel passes over the table, and it is not copied either."""
    GlobalCounters.reset()
    before = list(map(address, tables))
    yield
    assert GlobalCounters.global_mem + GlobalCounters.bytes_moved < TABLE_BYTES / 2
    assert list(map(address, tables)) == before


def once(w, i, j, clip):
    w[i].sin().sum().backward()


def twice(w, i, j, clip):
    (w[i] * w[j.reshape(3, 4) - ROWS].reshape(12, WIDTH)).sum().backward()


def often(w, i, j, clip):
    sum(w[i[n : n + 2]].sin().sum() * n for n in range(6)).backward()


def accumulated(w, i, j, clip):
    once(w, i, j, clip)
    once(w, j, i, clip)


def clipped(w, i, j, clip):
    once(w, i, j, clip)
    clip([w], 0.5)


def tied(w, i, j, clip):
    (w[i] @ w.T).tanh().mean().backward()


def train(backward, wrap, w, is_sparse=True, **options):
    """Four steps beside PyTorch's dense ones."""
    theirs = torch.tensor(normal(ROWS, WIDTH), requires_grad=True)
    optimizer, reference = (
        nn.optim.SGD([w], 0.1, **options),
        torch.optim.SGD([theirs], 0.1, **options),
    )

    @wrap
    def step(i, j):
        optimizer.zero_grad()
        backward(w, i, j, nn.optim.clip_grad_norm_)
        optimizer.step()

    for seed in range(4):
        i, j = indices(seed), indices(seed + 9)
        given = [
            Tensor(x).shard(w.device, axis=0).realize()
            if isinstance(w.device, tuple)
            else Tensor(x)
            for x in (i, j)
        ]
        with costing_its_rows(w) if is_sparse and seed else contextlib.nullcontext():
            step(*given)
        reference.zero_grad()
        backward(theirs, torch.tensor(i), torch.tensor(j), torch.nn.utils.clip_grad_norm_)
        reference.step()
    close(w, theirs)
    close(w.grad, theirs.grad)


@jitted
@pytest.mark.parametrize("backward", [once, twice, often, accumulated, clipped])
def test_a_step_of_sgd_costs_the_rows_that_were_looked_up(backward, wrap):
    train(backward, wrap, table())


@pytest.mark.parametrize(
    ("wrap", "count", "dtype"),
    [(lambda f: f, 1, "float32"), (TinyJit, 2, "float32"), (TinyJit, 1, "bfloat16")],
)
def test_a_step_of_sparse_adam_costs_the_rows_too(wrap, count, dtype):
    w = table(dtype=dtype).shard_(devices(count), 0).realize()
    layer = torch.nn.Embedding.from_pretrained(torch.tensor(w.numpy()), False, sparse=True)
    optimizer = nn.optim.SparseAdam([w], 0.25)
    reference = torch.optim.SparseAdam([layer.weight], 0.25)

    @wrap
    def step(i):
        optimizer.zero_grad()
        w[i].exp().sum().backward()
        optimizer.step()

    for seed in range(4):
        with costing_its_rows(w, *optimizer.m, *optimizer.v) if seed else contextlib.nullcontext():
            step(Tensor(indices(seed), w.device))
        reference.zero_grad()
        layer(torch.tensor(indices(seed))).exp().sum().backward()
        reference.step()
    close(w, layer.weight, 1e-5 if dtype == "float32" else 1e-2)


@jitted
def test_a_table_that_also_has_a_dense_gradient(wrap):
    train(tied, wrap, table(), is_sparse=False)


@jitted
@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"weight_decay": 0.5}], ids=str)
def test_with_momentum_or_decay_all_rows_move(options, wrap):
    train(once, wrap, table(), is_sparse=False, **options)


@pytest.mark.parametrize("padding", [0, 1 << 15])
def test_a_row_that_was_not_looked_up_keeps_its_momentum(padding):
    w = Tensor.ones(2 + padding, 1, requires_grad=True)
    optimizer = nn.optim.SGD([w], lr=0.1, momentum=0.9)
    for row in (0, 1):
        optimizer.zero_grad()
        w[Tensor([row])].sum().backward()
        optimizer.step()
    close(w[:2], [[0.81], [0.9]])


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(("backward", "wrap"), [(clipped, lambda f: f), (twice, TinyJit)])
def test_a_sharded_table(backward, wrap, axis):
    w = table().shard_(devices(2), axis).realize()
    placement = w.placement
    train(backward, wrap, w)
    assert w.placement == w.grad.placement == placement


@pytest.mark.parametrize("backend", ["gcc", "CL-gpu", "CUDA"])
def test_on_other_back_ends(backend):
    with Context(**BACKENDS[backend]):
        train(once, TinyJit, table())


def bits(tensor):
    values = tensor.numpy()
    return np.where(np.isnan(values), np.float32("nan"), values).tobytes()


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16])
@pytest.mark.parametrize("rate", [0.5, -0.5, 0.0, math.inf, math.nan])
def test_each_element_gets_the_bits_of_the_dense_update(rate, dtype):
    def updated():
        values = normal(ROWS, WIDTH)
        values[5:9] = [[-0.0], [0.0], [math.inf], [math.nan]]
        w = Tensor(values, dtype=dtype, requires_grad=True)
        (w[Tensor(indices(0))] * Tensor(normal(12, WIDTH), dtype=dtype)).sum().backward()
        return bits(w.assign(w.float() - w.grad.float() * Tensor([rate])))

    with Context(NOOPT=1):
        dense = updated()
    assert updated() == dense


@pytest.mark.parametrize(
    "term",
    [
        lambda zeros, i, rows, w: zeros.scatter_reduce(0, i, rows, "sum") / (w[:, :1].abs() + 1),
        lambda zeros, i, rows, w: zeros.scatter_reduce(0, i, rows, "sum") * w,
        lambda zeros, i, rows, w: zeros.scatter_reduce(0, i, rows, "amax"),
    ],
    ids=["divided by rows", "times a table", "maxima"],
)
def test_updates_that_only_look_like_a_sum_of_rows(term):
    def updated(lib, make):
        i, rows, w = map(make, (indices(0).astype(int), normal(12, WIDTH), normal(ROWS, WIDTH)))
        return w - term(lib.zeros(ROWS, WIDTH), i[:, None].expand(rows.shape), rows, w)

    close(updated(Tensor, Tensor), updated(torch, torch.tensor))


def test_repeats_are_added_up_before_they_meet_the_weight():
    w = Tensor.ones(ROWS, WIDTH, requires_grad=True)
    optimizer = nn.optim.SGD([w], 2**-26)  # one such step alone would be rounded away
    w[Tensor([7] * 1024)].sum().backward()
    optimizer.step()
    assert w[7, 0].item() == 1 - 2**-16


@pytest.mark.parametrize("shape", [(1 << 15,), (1 << 15, 1), (1 << 12, 2, 3)])
@pytest.mark.parametrize("picks", [[3], [[3, -1], [3, 0]]], ids=str)
def test_tables_of_other_shapes_and_a_written_update(shape, picks):
    w, expected = Tensor(normal(*shape), requires_grad=True), normal(*shape)
    w[Tensor(picks)].sum().backward()
    with costing_its_rows(w):
        w -= 0.5 * w.grad
        w.realize()
    np.subtract.at(expected, np.array(picks), 0.5)
    close(w, expected)


@jitted
def test_a_symbolic_number_of_lookups(wrap):
    w, picks, expected = table(), indices(0), normal(ROWS, WIDTH)
    optimizer, given = nn.optim.SGD([w], 0.5), Tensor(picks)

    @wrap
    def step(count):
        optimizer.zero_grad()
        w[given[:count]].sum().backward()
        optimizer.step()

    for count in (12, 3, 1, 7):
        step(Variable("count", 1, 12).bind(count))
        np.subtract.at(expected, picks[:count], 0.5)
        close(w.grad.sum(1), np.bincount(picks[:count], minlength=ROWS) * WIDTH)
    close(w, expected)


@jitted
def test_a_kept_gradient_holds_neither_the_weights_nor_the_batch(wrap):
    w, kept = table(), []
    optimizer = nn.optim.SGD([w], 0.25)

    @wrap
    def step(i):
        optimizer.zero_grad()
        w[i].square().sum().backward()
        optimizer.step()

    for _ in range(4):
        batch = Tensor([5, 9])
        with costing_its_rows(w):
            step(batch)
        kept.append(w.grad)
        node, batch = weakref.ref(batch.uop), None
        assert node() is None
    for halvings, grad in enumerate(kept):
        close(copy.deepcopy(grad)[9], normal(ROWS, WIDTH)[9] * 2 / 2**halvings)


def test_reading_the_loss_between_backward_passes_leaves_the_gradient_sparse():
    w = table()
    optimizer = nn.optim.SGD([w], 1.0)
    with costing_its_rows(w):
        for row in (3, 4, 3):
            w[Tensor([row])].sum().backward().item()
        optimizer.step()
    close(w[2:5], normal(ROWS, WIDTH)[2:5] - [[0], [2], [1]])


def test_one_jitted_function_accumulates_and_another_steps():
    w = table()
    optimizer = nn.optim.SGD([w], 1.0)
    accumulate = TinyJit(lambda i: w[i].sum().backward())
    step = TinyJit(lambda: (optimizer.step(), optimizer.zero_grad()))
    for _ in range(3):
        for row in (3, 4, 3):
            accumulate(Tensor([row]))
        step()
    close(w[2:5], normal(ROWS, WIDTH)[2:5] - [[0], [6], [3]])


@jitted
def test_a_bad_index_changes_nothing(wrap):
    w = table()
    optimizer = nn.optim.SGD([w], 1.0)

    @wrap
    def step(i):
        optimizer.zero_grad()
        w[i].sum().backward()
        optimizer.step()

    for _ in range(3):
        step(Tensor([1, 2]))
    before = w.numpy()
    with pytest.raises(IndexingError, match=f"index {ROWS} is out of range"):
        step(Tensor([1, ROWS]))
    assert (w.numpy() == before).all()


def test_rows_that_outlive_the_step_keep_their_values_and_not_the_table():
    layer, picks = nn.Embedding(ROWS, WIDTH), indices(0)
    optimizer = nn.optim.SGD([layer.weight.realize()], 0.25)
    for step in range(4):
        before, scale = layer.weight.numpy(), Tensor(2.0)
        with costing_its_rows(layer.weight) if step else contextlib.nullcontext():
            optimizer.zero_grad()
            rows, last = layer(Tensor(picks)), layer.weight[Tensor([-1]) * 1]
            (rows.square().sum() + last.sum()).backward()
            optimizer.step()
        assert (rows.numpy() == before[picks]).all()
    close((last * scale).sum().gradient(scale)[0], before[-1].sum())
    # A copy of the lookup has no value yet, and must read the table that has gone.
    gather = rows.uop
    close(Tensor(gather.with_src(gather.src[0], gather.src[1] + 0)), before[picks])


def test_other_uses_of_the_old_table_still_see_all_of_it():
    w = table()
    optimizer = nn.optim.SGD([w], 0.25)
    for use in [None, None, lambda: w * 1, w.detach, w.clone, lambda: w[Tensor(0)] + w]:
        before, held = w.numpy(), use and use()
        optimizer.zero_grad()
        rows = w[Tensor(indices(0))]
        rows.sum().backward()
        optimizer.step()
        if held is not None:
            close(held - held[0], before - before[0])


def test_tables_and_batches_of_changing_sizes():
    for rows, count in ((9000, 10), (7000, 14), (8000, 9), (7500, 12), (8500, 11)):
        w, picks = Tensor(normal(rows, WIDTH), requires_grad=True), np.arange(count) % 7 - 3
        expected, optimizer = normal(rows, WIDTH), nn.optim.SGD([w], 0.5)
        w[Tensor(picks)].sum().backward()
        with costing_its_rows(w):
            optimizer.step()
        np.subtract.at(expected, picks, 0.5)
        close(w, expected)
        w[Tensor(picks)].sum().backward()
        optimizer.lr.assign(math.nan)
        optimizer.step()
        assert np.isnan(w.numpy()).all()
