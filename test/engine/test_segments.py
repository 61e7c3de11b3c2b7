"""A Python loop whose length keeps changing is computed in segments that have been compiled."""

import numpy as np
import pytest
import torch
from models import GPT

from minitensor import GlobalCounters, Tensor, nn
from minitensor.engine import realize, templates
from minitensor.errors import IndexingError
from test.common import close, normal


@pytest.fixture
def scheduled(monkeypatch):
    """The size of each graph that is compiled."""
    sizes, load = [], templates.load_stored
    monkeypatch.setattr(templates, "load_stored", lambda x: sizes.append(len(x[0])) or load(x))
    return sizes


def episode(weights, tensor, stack, length, read):
    """REINFORCE, with the actions given."""
    rng, chosen = np.random.default_rng(length), []
    for state in normal(length, 4):
        chances = ((tensor(state) @ weights[0]).relu() @ weights[1]).softmax(-1)
        read(chances.argmax())
        chosen.append(chances[int(rng.integers(2))].log())
    return -(stack(chosen) * tensor(normal(length))).sum()


def unrolled(weights, tensor, stack, length, read):
    state, total = tensor(normal(6, 8)), 0
    for x in normal(length, 6, 4):
        state = (tensor(x) @ weights[0] + state * 0.5).tanh()
        total = total + (state @ weights[1]).square().mean()
    return total


@pytest.mark.parametrize("program", [episode, unrolled])
def test_new_lengths_are_not_compiled_whole_and_follow_pytorch(program, scheduled):
    arrays = [normal(4, 8) / 2, normal(8, 2) / 2]
    ours = [Tensor(x, requires_grad=True) for x in arrays]
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    optimizers = nn.optim.SGD(ours, 0.01), torch.optim.SGD(theirs, 0.01)
    for number, length in enumerate([20, 23, 31, 26, 37, 22, 29, 34, 40, 25, 33, 38, 27]):
        if number == 2:
            assert max(scheduled) > 300
            scheduled.clear()
        losses = [
            program(ours, Tensor, lambda parts: Tensor.stack(*parts), length, Tensor.item),
            program(theirs, torch.tensor, torch.stack, length, torch.Tensor.item),
        ]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        close(*losses, 1e-4)
    assert max(scheduled) < 200
    for pair in zip(ours, theirs, strict=True):
        close(*pair, 1e-4)


def _lookups(table, length, bad=None):
    total = Tensor.zeros(3)
    for at in range(length):
        total = (total + table[[9 if at == bad else at % 5]].sum(0)).tanh()
    return total


def test_segments_work_on_shards_and_a_bad_index_in_one_loses_nothing(make, scheduled):
    values = normal(5, 3)
    table = make(values)
    for length in (40, 43, 47, 50):
        scheduled.clear()
        expected = np.zeros(3, np.float32)
        for at in range(length):
            expected = np.tanh(expected + values[at % 5])
        close(_lookups(table, length).realize(), expected)
    assert max(scheduled, default=0) < 200
    with pytest.raises(IndexingError, match="9 is out of range for size 5"):
        table.assign(table + _lookups(table, 45, bad=20)).realize()
    close(table, values)


def test_a_length_that_stays_is_compiled_whole_in_the_end(scheduled):
    table = Tensor(normal(5, 3))
    for length in (41, 44, 48, *[52] * 50):
        before = GlobalCounters.kernel_count
        _lookups(table, length).realize()
    assert scheduled[-1] > 300 and GlobalCounters.kernel_count > before


def test_models_of_several_depths_are_never_cut(monkeypatch):
    monkeypatch.setattr(realize, "_compute_segments", None)
    for layers in (4, 5, 6):
        model = GPT(10, 8, 8, 2, layers)
        Tensor.realize(*nn.state.get_parameters(model.blocks), model.head.weight)
        assert model(Tensor([[1, 2, 3]])).realize().shape == (1, 3, 10)
