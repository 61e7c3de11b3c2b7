"""Layers and optimizers against PyTorch's, and state dicts."""

import collections

import numpy as np
import pytest
import torch

from minitensor import Tensor, TinyJit, nn
from minitensor.errors import CheckpointError, IndexingError
from test.common import close, normal

LAYERS = [
    ("Linear", (5, 3), {}, (2, 4, 5)),
    ("Conv1d", (4, 6, 3), {"stride": 2, "groups": 2, "bias": False}, (2, 4, 9)),
    ("Conv2d", (2, 3, (3, 5)), {"padding": "same", "dilation": 2}, (2, 2, 7, 8)),
    ("BatchNorm2d", (3,), {}, (4, 3, 5, 2)),
    ("BatchNorm2d", (3,), {"affine": False, "track_running_stats": False}, (4, 3, 5, 2)),
    ("LayerNorm", ((4, 5),), {}, (3, 4, 5)),
    ("ConvTranspose1d", (4, 6, 3), {"stride": 2, "groups": 2, "output_padding": 1}, (2, 4, 5)),
    ("ConvTranspose2d", (2, 3, 3), {"stride": 2, "padding": 1}, (2, 2, 4, 5)),
    ("GroupNorm", (2, 6), {}, (3, 6, 5, 2)),
    ("RMSNorm", (5,), {"eps": 1e-3}, (3, 5)),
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


def test_the_remaining_layers_match_pytorch():
    array = normal(2, 3, 4, 5)
    close(nn.InstanceNorm(3)(Tensor(array)), torch.nn.functional.instance_norm(torch.tensor(array)))
    close(
        nn.LayerNorm2d(3)(Tensor(array)),
        torch.layer_norm(torch.tensor(array).movedim(1, 3), (3,)).movedim(3, 1),
    )
    ours, theirs, a, b = nn.LSTMCell(5, 4), torch.nn.LSTMCell(5, 4), None, None
    nn.state.load_state_dict(
        ours, {key: value.numpy() for key, value in theirs.state_dict().items()}
    )
    for x in array[0]:
        a, b = ours(Tensor(x), a), theirs(torch.tensor(x), b)
    close(a[0], b[0]), close(a[1], b[1])


def lars(w, g, state, step):
    trust = 0.001 * np.linalg.norm(w) / (np.linalg.norm(g) + 1e-4 * np.linalg.norm(w))
    state["b"] = 0.9 * state.get("b", 0) + 0.5 * trust * (g + 1e-4 * w)
    return w - state["b"]


def lamb(w, g, state, step):
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    change = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-6) + 0.1 * w
    return w - 0.02 * np.linalg.norm(w) / np.linalg.norm(change) * change


def muon(w, g, state, step):
    b = state["b"] = 0.95 * state.get("b", 0) + g
    u, values, v = np.linalg.svd(g + 0.95 * b, full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return w * (1 - 0.02 * 0.1) - 0.02 * (u * values) @ v


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("LARS", {"lr": 0.5}, lars),
        ("LAMB", {"lr": 0.02, "weight_decay": 0.1, "device": "LLVM:5"}, lamb),
        ("Muon", {"lr": 0.02}, muon),
    ],
)
def test_optimizers_follow_their_published_rules_for_20_steps(make, name, options, reference):
    expected, state, w, other = normal(5, 3).astype(np.float64), {}, make(normal(5, 3)), make([1.0])
    group = nn.optim.OptimizerGroup(
        getattr(nn.optim, name)([w], **options), nn.optim.SGD([other], 0.5)
    )

    @TinyJit
    def train():
        group.zero_grad()
        (w.sin().sum() + other.sum()).backward()
        group.step()

    for step in range(1, 21):
        train()
        expected = reference(expected, np.cos(expected), state, step)
    close(w, expected, 1e-4)
    assert other.item() == -9


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_matches_pytorch(make, max_norm):
    ours, theirs = (
        [make(normal(n, 2)) for n in (3, 4, 1)],
        [torch.tensor(normal(n, 2)) for n in (3, 4, 1)],
    )
    for x in (*ours[:2], *theirs[:2]):
        x.grad = x * 2
    close(
        nn.optim.clip_grad_norm_(ours, max_norm), torch.nn.utils.clip_grad_norm_(theirs, max_norm)
    )
    close(ours[1].grad, theirs[1].grad)


@pytest.mark.parametrize(
    ("name", "args", "theirs"),
    [
        ("StepLR", (3, 0.5), {}),
        ("CosineAnnealingLR", (12, 0.01), {}),
        ("OneCycleLR", (0.7, 13), {"cycle_momentum": False}),
        ("WarmupLR", (4,), None),
    ],
)
def test_schedules_match_pytorch(name, args, theirs):
    ours = getattr(nn.optim, name)(nn.optim.SGD([Tensor([1.0])], 0.3), *args)
    optimizer, schedules = torch.optim.SGD([torch.zeros(1)], 0.3), torch.optim.lr_scheduler
    reference = (
        schedules.LinearLR(optimizer, 0.25, 1, 3)
        if theirs is None
        else getattr(schedules, name)(optimizer, *args, **theirs)
    )
    step = TinyJit(ours.step)
    for _ in range(12):
        assert ours.optimizer.lr.item() == pytest.approx(reference.get_last_lr()[0], abs=1e-6)
        step(), optimizer.step(), reference.step()


def test_what_would_silently_go_wrong_in_training_says_so():
    w, frozen = Tensor([1.0]), Tensor([1.0], requires_grad=False)
    optimizer = nn.optim.SGD([w, frozen])
    warm_up, _ = nn.optim.WarmupLR(optimizer, 5), nn.optim.StepLR(optimizer, 5)
    with pytest.raises(RuntimeError, match="overwrite each other"):
        warm_up.step()
    frozen.requires_grad = True
    with pytest.warns(UserWarning, match="is not trained"):
        optimizer.step()


def test_batchnorm_takes_pytorchs_state_and_an_empty_batch():
    norm, state = nn.BatchNorm(2), torch.nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]
    nn.state.load_state_dict(norm, {**state, "running_mean": torch.ones(2)})
    with Tensor.train():
        assert norm(Tensor.zeros(0, 2)).shape == (0, 2)
    assert norm.running_mean.tolist() == [1, 1]
