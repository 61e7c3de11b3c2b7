"""Lookups and cross-entropy over a split vocabulary move tokens, and no table or logits."""

import gc

import numpy as np
import pytest
import torch

from minitensor import Context, GlobalCounters, Mesh, Shard, Tensor, nn
from test.common import close, counted, devices, normal

long = pytest.mark.long
LOOKUPS = {
    "index": lambda table, tokens: table[tokens],
    "embedding": lambda table, tokens: embedding_of(table)(tokens),
    "select": lambda table, x: table.index_select(0, x.flatten()).reshape(*x.shape, -1),
}
# The mesh, and how the tokens are split. The vocabulary is split along "tp".
LAYOUTS = {
    "copied tokens": ({"tp": 3}, {}),
    "split tokens": ({"tp": 3}, {"tp": 0}),
    "two axes": ({"dp": 2, "tp": 2}, {"dp": 0}),
}


def embedding_of(table):
    layer = nn.Embedding(1, 1)
    layer.weight = table
    return layer


def placed(layout, table, tokens, kind=None):
    axes, split = LAYOUTS[layout]
    mesh = Mesh(devices(np.prod(list(axes.values())), kind), **axes)
    return table.shard(mesh, tp=0).realize().requires_grad_(), tokens.shard(mesh, **split).realize()


def tied_loss(table, tokens, lookup):
    logits = lookup(table, tokens).tanh() @ table.T
    return logits.sparse_categorical_crossentropy(tokens.flip(1), 2, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("split tokens", 10),
        pytest.param("split tokens", 2, marks=long),
        pytest.param("copied tokens", 10, marks=long),
        pytest.param("two axes", 301, marks=long),
    ],
)
def test_a_tied_table_has_pytorchs_loss_and_gradient(layout, words):
    table, tokens = normal(words, 4), np.random.default_rng(0).integers(0, words, (5, 3))
    theirs, labels = torch.tensor(table, requires_grad=True), torch.tensor(tokens)
    logits = (theirs[labels].tanh() @ theirs.T).flatten(0, 1)
    options = {"ignore_index": 2, "label_smoothing": 0.1}
    loss = torch.nn.functional.cross_entropy(logits, labels.flip(1).flatten(), **options)
    ours, given = placed(layout, Tensor(table), Tensor(tokens))
    with Context(VERIFY=1):
        close(tied_loss(ours, given, LOOKUPS["index"]).backward(), loss)
    close(ours.grad, torch.autograd.grad(loss, theirs)[0])


def cost(layout, words, loss_of, rows=6, is_dense=True):
    """The bytes moved by a forward and a backward pass, and the most memory that it adds."""
    with Context(DEV="NULL"):
        tokens = Tensor.empty(rows, 32, dtype="int32")
        table, tokens = placed(layout, Tensor.empty(words, 64), tokens)
        gc.collect()
        before = GlobalCounters.mem_used_per_device["NULL:1"]
        GlobalCounters.reset()
        loss_of(table, tokens).backward().realize(table.grad)
    assert table.grad.placement[-1] == Shard(0)
    moved = GlobalCounters.bytes_moved
    if "dp" in LAYOUTS[layout][0] and is_dense:  # the gradient's all-reduce over two devices
        moved -= 2 * words * 64 * 4
    return moved, GlobalCounters.mem_peak_per_device["NULL:1"] - before


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_lookup_moves_no_table(layout, lookup):
    def loss_of(table, tokens):
        return lookup(table, tokens).square().sum()

    sizes = (1000 if "dp" in LAYOUTS[layout][0] else 24, 6000)  # whose gradients travel as rows
    (few, _), (many, memory) = (cost(layout, n, loss_of, is_dense=False) for n in sizes)
    assert few == many < 6 * 6 * 32 * 64 * 4
    if "dp" not in LAYOUTS[layout][0]:
        assert memory < 0.5 * 6000 * 64 * 4


def picked(table, tokens):
    return -(table[tokens] @ table.T).log_softmax().gather(2, tokens.unsqueeze(2)).mean()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss_of", [lambda *x: tied_loss(*x, LOOKUPS["index"]), picked])
def test_cross_entropy_moves_no_logits(layout, loss_of):
    (few, _), (many, memory) = (cost(layout, n, loss_of, rows=24) for n in (3000, 12000))
    assert few == many
    assert memory < 3.5 * 24 * 32 * 12000 * 4 / np.prod(list(LAYOUTS[layout][0].values()))


def test_a_batch_from_split_data_stays_split():
    names, array, picks = devices(2), normal(100, 6), [[3, 99], [50, 7], [0, 3]]
    data = Tensor(array).shard(names, 0).realize()
    batch = data[Tensor(picks).to(names)]
    assert batch.placement == (Shard(0),) and counted("bytes_moved", batch) < array.nbytes / 4
    close(batch, array[picks], 0)
