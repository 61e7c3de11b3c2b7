"""Layers and optimizers against PyTorch's, and state dicts."""

import collections

import numpy as np
import pytest
import torch

from minitensor import Tensor, nn
from minitensor.errors import CheckpointError, IndexingError
from test.common import close, normal

LAYERS = [
    ("Linear", (5, 3), {}, (2, 4, 5)),
    ("Conv1d", (4, 6, 3), {"stride": 2, "groups": 2, "bias": False}, (2, 4, 9)),
    ("Conv2d", (2, 3, (3, 5)), {"padding": "same", "dilation": 2}, (2, 2, 7, 8)),
    ("BatchNorm2d", (3,), {}, (4, 3, 5, 2)),
    ("BatchNorm2d", (3,), {"affine": False, "track_running_stats": False}, (4, 3, 5, 2)),
    ("LayerNorm", ((4, 5),), {}, (3, 4, 5)),
]


@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS)
def test_layers_match_pytorch_in_training_and_after(name, args, options, shape):
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*args, **options), getattr(torch.nn, name)(*args, **options)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    nn.state.load_state_dict(
        ours, {k: v.numpy() for k, v in theirs.state_dict().items()}, strict=False
    )
    for seed, training in enumerate([True, True, False]):
        array = normal(*shape, seed=seed) + 2
        with Tensor.train(training):
            result, expected = ours(Tensor(array)), theirs.train(training)(torch.tensor(array))
        close(result, expected)
        if expected.requires_grad:
            result.sin().sum().backward(), expected.sin().sum().backward()
    weights = nn.state.get_state_dict(ours)
    for key, value in theirs.state_dict().items():
        close(weights[key], value)
    for key, value in theirs.named_parameters():
        close(weights[key].grad, value.grad)


def test_embedding_adds_up_the_gradients_of_repeated_rows():
    table = nn.Embedding(4, 3)
    table(Tensor([[1, 3], [1, 1]])).sum().backward()
    close(table.weight.grad, np.array([[0], [3], [0], [1]]) * np.ones(3))
    with pytest.raises(IndexingError):
        table(Tensor([-1])).numpy()


OPTIMIZERS = [
    ("SGD", {}, {}),
    ("SGD", *[{"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}] * 2),
    ("SGD", {"momentum": 0.8, "classic": True}, {"momentum": 0.8}),
    ("Adam", {"b1": 0.8, "b2": 0.9}, {"betas": (0.8, 0.9)}),
    ("AdamW", *[{"weight_decay": 0.2, "eps": 1e-3}] * 2),
]


@pytest.mark.parametrize(("name", "options", "their_options"), OPTIMIZERS)
def test_optimizers_follow_pytorch_for_20_steps(make, name, options, their_options):
    arrays = [normal(5, 3), normal(3), normal(2)]
    ours = [make(array) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    pairs = [
        (getattr(nn.optim, name)([*ours, ours[0]], 0.05, **options), ours),
        (getattr(torch.optim, name)(theirs, 0.05, **their_options), theirs),
    ]
    for step in range(20):
        for optimizer, (a, b, _) in pairs:
            optimizer.zero_grad()
            (a * b if step % 3 else a).sin().sum().backward()  # b sits some steps out
            optimizer.step()
    for tensor, expected in zip(ours, theirs, strict=True):
        close(tensor, expected)


def test_a_state_dict_holds_the_live_tensors_by_path():
    class Model:
        def __init__(self):
            self.layers = [nn.Linear(2, 2, bias=False), Tensor.relu]
            self.named = {"pair": collections.namedtuple("Pair", "a b")(Tensor([1]), 2)}
            self.tied, self.parent = self.layers[0].weight, self

    model = Model()
    state = nn.state.get_state_dict(model)
    assert list(state) == ["layers.0.weight", "named.pair.a", "tied"]
    assert state["tied"] is model.tied
    assert len(nn.state.get_parameters(model)) == 2


def test_a_failed_load_names_the_key_and_changes_nothing():
    layer = nn.Linear(2, 3)
    before = layer.weight.numpy()
    for state, words in [
        ({}, "no value for 'bias'"),
        ({"bias": Tensor.ones(4)}, r"'bias' has shape \(4,\)"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            nn.state.load_state_dict(layer, {"weight": Tensor.ones(3, 2), **state})
    close(layer.weight, before, 0)
