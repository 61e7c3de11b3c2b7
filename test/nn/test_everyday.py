"""The layers, optimizers and schedules that PyTorch has and tinygrad lacks."""

import numpy as np
import pytest
import torch

from minitensor import GlobalCounters, Tensor, TinyJit, dtypes, nn, parallel
from minitensor.errors import JitError
from minitensor.nn.layer import Layer
from test.common import close, devices, normal

ARGUMENTS = {
    "Linear": (2, 3),
    "Embedding": (3, 2, 1),
    "Dropout": (),
    "GroupNorm": (2, 4),
    "MultiheadAttention": (4, 2, 0.0, True, True),
    **dict.fromkeys(("LSTMCell", "GRUCell", "LSTM", "GRU"), (2, 3)),
    **dict.fromkeys(("Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"), (2, 3, 1)),
}


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name[0].isupper()])
def test_every_layer_takes_a_dtype_and_a_device_and_prints_its_arguments(name):
    other = devices(2)[1]
    layer = getattr(nn, name)(*ARGUMENTS.get(name, (4,)), dtype=dtypes.bfloat16, device=other)
    twin = eval(repr(layer), {**vars(nn), "dtypes": dtypes})
    assert isinstance(layer, Layer)
    for x, y in zip(*map(nn.state.get_parameters, (layer, twin)), strict=True):
        assert x.device == other and x.dtype in (dtypes.bfloat16, dtypes.int64)
        assert (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)


def test_cast_keeps_identity_placement_and_training():
    model = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)]
    parallel.fully_shard(model, devices(2))
    x = Tensor(normal(6, 4)).shard(devices(2), 0)
    with Tensor.train():
        before = x.sequential(model).square().sum().backward().item()
        weights = nn.state.get_parameters(model)
        facts = [(w.placement, w.requires_grad) for w in weights]
        assert nn.state.cast(model, "float16") is model
        assert [(w.placement, w.requires_grad) for w in weights] == facts
        assert {w.dtype for w in weights} == {dtypes.float16, dtypes.int64}
        loss = x.half().sequential(model).square().sum().backward()
    assert loss.item() == pytest.approx(before, rel=1e-2)
    assert loss.dtype is model[0].weight.grad.dtype is dtypes.float16


def test_summary_counts_a_shared_tensor_once_and_computes_nothing():
    model = {"a": nn.Linear(40, 30), "norm": nn.BatchNorm(30)}
    model["tied"] = model["a"].weight.shard_(devices(2), 1)
    before = GlobalCounters.kernel_count
    lines = {line.split()[0]: line for line in nn.summary(model).splitlines()}
    assert GlobalCounters.kernel_count == before
    assert "(30, 40)" in lines["a.weight"] and "S(1)" in lines["a.weight"]
    assert "a.weight" in lines["tied"]
    assert lines["Total"].split()[1:] == ["1,351", "5,408"] and "1,290" in lines["Trainable"]
    packed = nn.quantize(nn.Linear(256, 256, bias=False))
    assert f"{256 * 256 // 32 * 34:,}" in nn.summary(packed)  # 32 bytes and a scale for each group


def test_dropout_acts_in_training_mode_only():
    x, layer = Tensor.ones(4000), nn.Dropout(0.25)
    with Tensor.train():
        dropped = layer(x).numpy()
    close(np.unique(dropped), [0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.04) and layer(x).min().item() == 1


def test_the_padding_row_starts_as_zeros_and_gets_no_gradient():
    table = nn.Embedding(4, 3, padding_idx=-3)
    assert table.weight.any(1).tolist() == [True, False, True, True]
    table.weight.assign(1)
    assert table(Tensor([[1, 3], [1, 3]])).sum().backward().item() == 12
    close(table.weight.grad, np.array([[0], [0], [0], [2]]) * np.ones(3))


LATER = np.triu(np.ones((7, 7), bool), 1)
PADDING = np.arange(7) >= np.array([[7], [4], [1]])


@pytest.mark.parametrize(
    ("options", "shapes", "masks"),
    [
        ({"batch_first": True}, [(3, 7, 8)], {"attn_mask": LATER, "key_padding_mask": PADDING}),
        ({"bias": False}, [(5, 3, 8), (7, 3, 8), (7, 3, 8)], {"attn_mask": normal(6, 5, 7)}),
        ({"kdim": 3, "vdim": 5}, [(4, 8), (7, 3), (7, 5)], {"key_padding_mask": PADDING[1]}),
        ({"add_bias_kv": True, "add_zero_attn": True}, [(7, 3, 8)], {"is_causal": True}),
        ({}, [(7, 3, 8)], {"is_causal": True, "key_padding_mask": PADDING}),
    ],
)
def test_multihead_attention_matches_pytorch(options, shapes, masks):
    def converted(kind):
        inputs = [kind(normal(*shape, seed=n)) for n, shape in enumerate(shapes)]
        named = {key: x if x is True else kind(x) for key, x in masks.items()}
        return inputs * (3 // len(inputs)), named

    torch.manual_seed(0)
    ours, theirs = (x.MultiheadAttention(8, 2, **options) for x in (nn, torch.nn))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    weights = nn.state.get_state_dict(ours)
    assert list(weights) == list(theirs.state_dict())
    nn.state.load_state_dict(ours, theirs.state_dict())
    (inputs, named), (twins, their_named) = converted(Tensor), converted(torch.tensor)
    if "kdim" in options:  # the lengths, 4 and 7, make three uneven shards
        inputs = [x.shard(devices(3), 0) for x in inputs]
        for x in (*weights.values(), *named.values()):
            x.to_(devices(3))
    if "is_causal" in masks:  # which for PyTorch is only a hint about a mask
        their_named["attn_mask"] = torch.tensor(LATER)
    (result, none), expected = ours(*inputs, **named), theirs(*twins, **their_named)[0]
    result.sin().sum().backward(), expected.sin().sum().backward()
    assert none is None
    close(result, expected)
    for key, value in theirs.named_parameters():
        close(weights[key].grad, value.grad, 2e-5)


def resumed(make, old, folder):
    """A new object that has loaded the checkpoint of the old one."""
    nn.state.safe_save(nn.state.get_state_dict(old), folder / "state.safetensors")
    nn.state.load_state_dict(new := make(), nn.state.safe_load(folder / "state.safetensors"))
    return new


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.3}),
        ("AdamW", {"betas": [0.5, 0.99]}),
        ("RMSprop", {}),
        ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("SparseAdam", {"betas": (0.8, 0.9), "eps": 1e-2}),
    ],
)
@pytest.mark.parametrize(("count", "jit"), [(1, False), (1, True), (3, True)])
def test_optimizers_follow_pytorch_and_resume(name, options, count, jit, tmp_path):
    def make():
        table = nn.Embedding(6001, 3, padding_idx=2)
        table.weight.assign(normal(6001, 3)).shard_(devices(count), 0)
        return table, getattr(nn.optim, name)([table.weight], 0.02, **options)

    def step(table, optimizer, rows):
        optimizer.zero_grad()
        (table(rows).sin().sum() + table(rows[0]).square().sum()).backward()
        optimizer.step()

    twin = torch.nn.Embedding.from_pretrained(
        torch.tensor(normal(6001, 3)), False, 2, sparse=name == "SparseAdam"
    )
    ours, theirs = make(), (twin, getattr(torch.optim, name)([twin.weight], 0.02, **options))
    our_step = TinyJit(step) if jit else step
    for n, rows in enumerate(np.random.default_rng(0).choice([*range(9), 3000, 6000], (20, 2, 3))):
        ours = resumed(make, ours, tmp_path) if n == 11 else ours
        our_step(*ours, Tensor(rows, devices(count)))
        step(*theirs, torch.tensor(rows))
    close(ours[0].weight, twin.weight, 2e-5)


@pytest.mark.parametrize("jit", [False, True])
def test_a_sparse_adam_step_costs_the_rows_that_were_looked_up(jit):
    def step(rows):
        optimizer.zero_grad()
        loss = table(rows).square().sum().backward()
        optimizer.step()
        return loss

    table = nn.Embedding(100_000, 8, device="NULL")
    optimizer, step = nn.optim.SparseAdam([table.weight]), TinyJit(step) if jit else step
    for _ in range(4):
        GlobalCounters.reset()
        step(Tensor([1, 5, 1], "NULL"))
    assert GlobalCounters.global_mem < table.weight.nbytes() / 100


METRICS = [5, 4, 4, 4.1, 3.9999, 4, 3, 3.5, np.nan, 3, 3.2, 6, 3, 2, 2, 2.05, 7, 2, 2, 2]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LambdaLR", {"lr_lambda": lambda n: min(n / 4, 1) if n < 9 else 0.8**n}),
        ("ReduceLROnPlateau", {"patience": 1, "factor": 0.5, "cooldown": 2, "min_lr": 0.02}),
        (
            "ReduceLROnPlateau",
            {"mode": "max", "patience": 2, "threshold": 1, "threshold_mode": "abs"},
        ),
    ],
)
def test_schedules_follow_pytorch_and_resume(name, options, tmp_path):
    def make():
        return getattr(nn.optim, name)(nn.optim.SGD([Tensor([1.0])], 0.1), **options)

    twin = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    ours, theirs = make(), getattr(torch.optim.lr_scheduler, name)(twin, **options)
    for n, metric in enumerate(METRICS):
        assert ours.optimizer.lr.item() == pytest.approx(twin.param_groups[0]["lr"], rel=1e-5)
        ours, given = (
            resumed(make, ours, tmp_path) if n % 5 == 4 else ours,
            [metric] * (name[0] == "R"),
        )
        twin.step(), ours.step(*given), theirs.step(*given)
    before = GlobalCounters.compile_count
    ours.step(*given), ours.optimizer.lr.item()
    assert GlobalCounters.compile_count == before
    with pytest.raises(JitError, match="outside"):
        TinyJit(lambda: ours.step(*given))()


@pytest.mark.parametrize(
    ("kind", "arguments", "sizes"),
    [
        ("Linear", (2, 3), "in_features out_features"),
        ("Conv1d", (2, 3, 1), "in_channels out_channels"),
        ("ConvTranspose2d", (2, 3, 1), "in_channels out_channels"),
        ("Embedding", (2, 3), "num_embeddings embedding_dim"),
        ("LSTMCell", (2, 3), "input_size hidden_size"),
        ("GRUCell", (2, 3), "input_size hidden_size"),
        ("BatchNorm2d", (2,), "num_features"),
        ("MultiheadAttention", (6, 2), "embed_dim head_dim"),
    ],
)
def test_layers_tell_their_sizes(kind, arguments, sizes):
    ours, theirs = (getattr(x, kind)(*arguments) for x in (nn, torch.nn))
    assert all(getattr(ours, name) == getattr(theirs, name) for name in sizes.split())


def test_an_embedding_may_be_called_sparse():
    table = nn.Embedding(3, 1, sparse=True)
    table(Tensor([2, 2])).sum().backward()
    assert table.weight.grad.tolist() == [[0], [0], [2]]


def test_an_lstm_cell_refuses_half_a_state():
    with pytest.raises(TypeError, match="pair"):
        nn.LSTMCell(2, 3)(Tensor.ones(2, 2), Tensor.ones(2, 3))
