"""`parallel.pipeline`: the whole batch's loss and gradients, a few microbatches at a time."""

import copy
import gc

import numpy as np
import pytest
import torch
from models import GPT

from minitensor import (
    Context,
    GlobalCounters,
    Mesh,
    Replicate,
    Shard,
    Tensor,
    TinyJit,
    autocast,
    dtypes,
    nn,
    parallel,
)
from minitensor.errors import (
    DTypeError,
    IndexingError,
    JitError,
    MinitensorError,
    OptionError,
    ShapeError,
    ShardingError,
)
from minitensor.nn.state import get_parameters, get_state_dict, load_state_dict
from minitensor.schedule import passes
from minitensor.schedule.steps import devices_of
from minitensor.uop.kernel import KernelKind
from test.common import close, devices, forgetting_everything, normal


class Stage:
    def __init__(self, inputs=6, hidden=8, outputs=6, seed=0):
        self.up, self.down = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
        for at, weight in enumerate(get_parameters(self)):
            weight.replace(Tensor(normal(*weight.shape, seed=10 * seed + at) / 2)).requires_grad_()

    def __call__(self, x):
        return self.down(self.up(x).tanh())


def stages_of(count):
    return [Stage(seed=seed) for seed in range(count)]


def by_torch(stages, x, loss_fn):
    """The loss, and the gradients of the weights and then of `x`."""
    leaves = [torch.tensor(w.numpy(), requires_grad=True) for w in get_parameters(stages)]
    leaves.append(h := torch.tensor(x, requires_grad=True))
    for at in range(0, len(leaves) - 1, 4):
        up, up_bias, down, down_bias = leaves[at : at + 4]
        h = (h @ up.T + up_bias).tanh() @ down.T + down_bias
    loss = loss_fn(h)
    return loss, torch.autograd.grad(loss, leaves)


def same_gradients(tensors, expected):
    for tensor, gradient in zip(tensors, expected, strict=True):
        close(tensor.grad, gradient)


@pytest.mark.parametrize(
    ("count", "rows", "microbatches"),
    [(2, 8, 4), (3, 7, 3), (4, 2, 5), pytest.param(1, 4, 1, marks=pytest.mark.long)],
)
def test_the_whole_batchs_loss_and_gradients(count, rows, microbatches):
    stages, x, y = stages_of(count), normal(rows, 6), normal(rows, 6, seed=1)
    loss, gradients = by_torch(stages, x, lambda h: (h - torch.tensor(y)).square().mean())
    run = parallel.pipeline(stages, Tensor.mse_loss, devices(count), microbatches=microbatches)
    given = Tensor(x, requires_grad=True)
    with Context(VERIFY=1):
        close(run(given, Tensor(y)), loss)
    same_gradients([*get_parameters(stages), given], gradients)
    assert [x.up.weight.grad.device for x in stages] == [
        Tensor(0, name).device for name in devices(count)
    ]


def test_gradients_are_added_to_those_that_are_there_and_no_grad_adds_none():
    stages, x = stages_of(2), normal(8, 6)
    loss, gradients = by_torch(stages, x, lambda h: h.square().mean())
    run = parallel.pipeline(stages, lambda h: h.square().mean(), devices(2), microbatches=4)
    assert not run(x).requires_grad
    with Tensor.no_grad():
        close(run(x), loss)
    run(x)
    same_gradients(get_parameters(stages), [2 * gradient for gradient in gradients[:-1]])


def token_losses(h, labels):
    kept = labels >= 0
    return kept.where(h, 0).sum(), kept.sum()


def test_a_sum_and_a_count_weigh_rows_as_the_whole_batch_does():
    w = Tensor([1.0], requires_grad=True)
    run = parallel.pipeline([lambda x: x * w, Tensor.relu], token_losses, devices(2), "pp", 2)
    x = Tensor([[4.0, 9.0], [0.0, 0.0]])
    for labels, expected in (([[0, -1], [0, 0]], 4 / 3), ([[0, -1], [-1, -1]], 4.0)):
        w.grad = None
        close(run(x, Tensor(labels)), np.float32(expected))
        close(w.grad, [expected])
    w.grad = None
    assert np.isnan(run(x, Tensor.full((2, 2), -1)).item())
    assert w.grad.tolist() == [0.0]


def trained(model, forward_and_backward, batches, jit):
    optimizer = nn.optim.AdamW(get_parameters(model), 1e-2)

    @Tensor.train()
    def step(*batch):
        optimizer.zero_grad()
        loss = forward_and_backward(*batch)
        nn.optim.clip_grad_norm_(optimizer.params, 0.5)
        optimizer.step()
        return loss

    step = TinyJit(step) if jit else step
    return [step(*map(Tensor, batch)).item() for batch in batches]


@pytest.mark.parametrize("jit", [True, pytest.param(False, marks=pytest.mark.long)])
def test_training_with_clipping_and_a_checkpoint(jit, tmp_path):
    stages, whole = stages_of(2), stages_of(2)
    batches = [(normal(8, 6, seed=n), normal(8, 6, seed=n + 9)) for n in range(3)]
    expected = trained(whole, lambda x, y: x.sequential(whole).mse_loss(y).backward(), batches, jit)
    run = parallel.pipeline(stages, Tensor.mse_loss, devices(2), microbatches=4)
    close(trained(stages, run, batches, jit), expected)
    nn.state.safe_save(get_state_dict(stages), tmp_path / "model.safetensors")
    load_state_dict(loaded := stages_of(2), nn.state.safe_load(tmp_path / "model.safetensors"))
    for ours, theirs in zip(get_parameters(loaded), get_parameters(whole), strict=True):
        close(ours, theirs, 1e-4)


@pytest.mark.long
def test_batches_whose_size_keeps_changing():
    stages, whole = stages_of(2), stages_of(2)
    sizes = (8, 12, 16, 20, 9, 14, 19, 3, 24)
    batches = [(normal(n, 6), normal(n, 6, seed=1)) for n in sizes]
    expected = trained(whole, lambda x, y: x.sequential(whole).mse_loss(y).backward(), batches, 0)
    run = parallel.pipeline(stages, Tensor.mse_loss, devices(2), microbatches=4)
    close(trained(stages, run, batches, False), expected, 1e-4)


@pytest.mark.parametrize(
    "axes",
    [
        {"dp": 2, "pp": 2, "tp": 2},
        pytest.param({"pp": 2, "tp": 3, "dp": 1}, marks=pytest.mark.long),
        pytest.param({"tp": 1, "dp": 3, "pp": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.parametrize("full", [True, pytest.param(False, marks=pytest.mark.long)])
def test_with_data_tensor_and_full_sharding(axes, full):
    mesh = Mesh(devices(np.prod(list(axes.values()))), **axes)
    stages, x = stages_of(2), normal(6, 6)
    loss, gradients = by_torch(stages, x, lambda h: h.square().mean())
    for stage in stages:
        stage.up.weight.shard_(mesh, tp=0), stage.down.weight.shard_(mesh, tp=1)
    if full:
        parallel.fully_shard(stages, mesh, "dp")
    weight = stages[1].down.weight
    before = [p for name, p in zip(axes, weight.placement, strict=True) if name != "pp"]
    run = parallel.pipeline(stages, lambda h: h.square().mean(), mesh, "pp", 2, batch_axis="dp")
    with Context(VERIFY=1):
        close(run(Tensor(x)), loss)
    same_gradients(get_parameters(stages), gradients[:-1])
    assert list(weight.placement) == list(weight.grad.placement) == before
    assert weight.device == run.meshes[1].devices


def test_fully_sharded_weights_that_first_move_inside_a_jitted_step():
    def trained(mesh):
        Tensor.manual_seed(0)
        first, second = nn.Linear(4, 6), nn.Linear(6, 2)
        weights = nn.state.get_parameters([first, second])
        optimizer = nn.optim.SGD(weights, 0.1)

        def run(x, y):
            return second(first(x)).mse_loss(y).backward()

        if mesh is not None:
            parallel.fully_shard([first, second], mesh, "dp")
            stages = [lambda x: first(x), lambda x: second(x)]  # which hide their weights
            run = parallel.pipeline(stages, Tensor.mse_loss, mesh, "pp", 2, "dp")

        @TinyJit
        def step(x, y):
            optimizer.zero_grad()
            run(x, y)
            optimizer.step()

        for seed in range(3):
            step(Tensor(normal(4, 4, seed=seed)), Tensor(normal(4, 2, seed=seed)))
        return weights

    for actual, expected in zip(*map(trained, (Mesh(devices(4), pp=2, dp=2), None)), strict=True):
        close(actual, expected.numpy())


def test_a_shared_weight_a_tuple_and_stages_that_are_functions():
    table, x = normal(5, 4), np.array([[0, 1], [4, 1], [2, 2], [3, 0]], np.int32)
    theirs, scale = torch.tensor(table, requires_grad=True), torch.ones(4, requires_grad=True)
    logits = (theirs[x.tolist(), :] * scale).tanh() @ theirs.T
    loss = torch.nn.functional.cross_entropy(
        logits.reshape(-1, 5), torch.tensor(x).flatten().long()
    )
    ours, factor = Tensor(table, requires_grad=True), Tensor.ones(4, requires_grad=True)
    stages = [
        lambda tokens: (ours[tokens], tokens),
        lambda h, tokens: ((h * factor).tanh(), tokens),
        lambda pair: (pair[0] @ ours.T, pair[1]),
    ]
    run = parallel.pipeline(
        stages, lambda pair: pair[0].sparse_categorical_crossentropy(pair[1]), devices(3), None, 2
    )
    close(run(Tensor(x)), loss)
    same_gradients([ours, factor], torch.autograd.grad(loss, [theirs, scale]))
    assert factor.device == devices(3)[1]


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.long)])
def test_batch_norm_sees_one_microbatch_after_the_other(jit):
    x, theirs = normal(7, 3), torch.nn.BatchNorm1d(3)
    parts = torch.tensor(x).tensor_split(3)
    loss = sum(theirs(part).pow(3).sum() for part in parts) / x.size
    ours = nn.BatchNorm(3)
    ours.weight.requires_grad_()
    run = parallel.pipeline([Tensor.clone, ours], lambda h: (h**3).mean(), devices(2), None, 3)
    with Tensor.train():
        close((TinyJit(run) if jit else run)(Tensor(x)), loss, 1e-4)
    close(ours.weight.grad, torch.autograd.grad(loss, theirs.weight)[0], 1e-4)
    close(ours.running_var, theirs.running_var)
    assert ours.num_batches_tracked.item() == 3


@pytest.mark.long
def test_writes_of_one_value_to_two_tensors_and_of_a_constant():
    a, b, factor, last = Tensor.zeros(6), Tensor.zeros(6), Tensor([5.0]), Stage()

    def first(x):
        a.assign(x.sum(0)), b.assign(x.sum(0))
        y = x * factor
        factor.assign(1.0)
        return y

    x = normal(4, 6)
    loss = parallel.pipeline([first, last], Tensor.mean, devices(2), microbatches=2)(x)
    close(loss, by_torch([last], x * np.float32([[5], [5], [1], [1]]), torch.mean)[0])
    close(a.stack(b), [x[2:].sum(0)] * 2)
    assert factor.item() == 1


@pytest.mark.long
@pytest.mark.parametrize(
    "place",
    [
        lambda x, mesh: x.shard(mesh, dp=0),
        lambda x, mesh: x.shard(mesh, pp=0, dp=1),
        lambda x, mesh: x.to(mesh.devices[-1]),
    ],
)
def test_a_batch_may_start_anywhere(place):
    stages, x, mesh = stages_of(2), normal(7, 6), Mesh(devices(4), pp=2, dp=2)
    loss, gradients = by_torch(stages, x, lambda h: h.square().mean())
    run = parallel.pipeline(stages, lambda h: h.square().mean(), mesh, "pp", 2, "dp")
    close(run(given := place(Tensor(x), mesh).requires_grad_()), loss)
    same_gradients([*get_parameters(stages), given], gradients)


def test_each_microbatch_has_its_own_dropout_and_the_same_in_both_passes():
    x, w = Tensor.ones(4, 64, requires_grad=True), Tensor([1.0], requires_grad=True)
    stages = [lambda h: h.dropout(0.5), lambda h: h * w]
    with Tensor.train():
        loss = parallel.pipeline(stages, lambda h: (h.sum(), 1), devices(2), None, 4)(x)
    close(loss, x.grad.numpy().sum())
    assert len({tuple(row) for row in x.grad.tolist()}) == 4


@pytest.mark.long
def test_a_stage_with_a_loop_of_its_own():
    lstm, head, x = nn.LSTM(3, 4, batch_first=True), Stage(4, 5, 2), Tensor(normal(6, 5, 3))
    weights = [w.requires_grad_() for w in get_parameters([lstm, head])]
    loss = head(lstm(x)[0]).square().mean()
    expected = [loss.numpy(), *(g.numpy() for g in loss.gradient(*weights))]
    stages = [lambda x: lstm(x)[0], head]
    close(
        parallel.pipeline(stages, lambda h: h.square().mean(), devices(2), None, 3)(x), expected[0]
    )
    same_gradients(weights, expected[1:])


@pytest.mark.long
@pytest.mark.parametrize("mixed", [False, True])
def test_a_gpt_on_every_kind_of_axis(mixed):
    Tensor.manual_seed(0)
    whole, mesh = GPT(11, 8, 16, 2, 2), Mesh(devices(8), pp=2, dp=2, tp=2)
    tokens = np.random.default_rng(0).integers(0, 11, (3, 8, 9), np.int32)
    batches, model = [(x[:, :-1], x[:, 1:]) for x in tokens], copy.deepcopy(whole)
    model.split_weights(mesh, "tp")
    model.tokens.weight.shard_(mesh, tp=0), model.head.weight.shard_(mesh, tp=0)
    blocks = list(map(parallel.recompute, model.blocks))
    stages = [
        lambda x: blocks[0](model.tokens(x) + model.positions(Tensor.arange(8))),
        lambda x: model.head(model.norm(blocks[1](x))),
    ]
    loss = Tensor.sparse_categorical_crossentropy
    run = parallel.pipeline(stages, loss, mesh, microbatches=2, batch_axis="dp")
    with autocast(dtypes.bfloat16, enabled=mixed):
        expected = trained(whole, lambda x, y: loss(whole(x), y).backward(), batches, True)
        close(trained(model, run, batches, True), expected, 1e-2 if mixed else 1e-4)
    assert model.head.weight.placement == (Replicate(), Shard(0))


def peaks(count, microbatches, jit):
    """The most memory on each stage's first device, beyond the batch."""
    mesh = devices(count, "NULL")
    with Context(DEV="NULL"):
        x, y = (Tensor.empty(256 * microbatches, 64).realize() for _ in range(2))
        gc.collect()
        before = GlobalCounters.mem_used_per_device.copy()
        stages = [Stage(64, 512, 64) for _ in range(count)]
        run = parallel.pipeline(stages, Tensor.mse_loss, mesh, microbatches=microbatches)
        Tensor.realize(*get_parameters(stages))
        GlobalCounters.reset()
        (TinyJit(run) if jit else run)(x, y).realize()
    names = (stage.devices[0] for stage in run.meshes)
    return [GlobalCounters.mem_peak_per_device[name] - before.get(name, 0) for name in names]


@pytest.mark.parametrize("jit", [False, True])
def test_memory_does_not_grow_with_the_microbatches(jit):
    few, many, hidden = peaks(4, 6, jit), peaks(4, 24, jit), 256 * 512 * 4
    assert all(b < a + hidden / 4 for a, b in zip(few, many, strict=True))
    assert round((many[1] - many[2]) / hidden) == 1  # one microbatch more than the next stage


def test_nothing_runs_ahead_of_its_microbatch():
    """Not even a product that needs only its weight, and whose all-reduce could start early."""

    def peak(microbatches):
        mesh = Mesh(devices(4, "NULL"), pp=2, tp=2)
        w = Tensor.empty(4, 512).shard(mesh, tp=0).realize().requires_grad_()
        stages = [lambda x: (x @ w.softmax()).tanh(), Tensor.tanh]
        run = parallel.pipeline(stages, Tensor.var, mesh, microbatches=microbatches)
        gc.collect()
        before = GlobalCounters.mem_used_per_device.get("NULL:1", 0)
        GlobalCounters.reset()
        run(Tensor.empty(300 * microbatches, 4).to(run.meshes[0]).realize()).realize()
        return GlobalCounters.mem_peak_per_device["NULL:1"] - before

    with Context(DEV="NULL"):
        assert peak(16) < peak(4) + 300 * 512


def test_fully_sharded_weights_are_not_kept_gathered():
    class Deep:
        def __init__(self):
            self.layers = [nn.Linear(512, 512, bias=False) for _ in range(8)]

        def __call__(self, x):
            return x.sequential(self.layers)

    with Context(DEV="NULL"):
        mesh, stages = Mesh(devices(32, "NULL"), pp=2, dp=16), [Deep(), Deep()]
        nn.optim.SGD(get_parameters(parallel.fully_shard(stages, mesh, "dp")))
        run = parallel.pipeline(stages, Tensor.var, mesh, microbatches=4, batch_axis="dp")
        Tensor.realize(*get_parameters(stages))
        gc.collect()
        GlobalCounters.reset()
        before = GlobalCounters.mem_used_per_device.copy()
        run(Tensor.empty(64, 512).realize()).realize()
    for name in ("NULL:1", "NULL:17"):
        assert GlobalCounters.mem_peak_per_device[name] - before[name] < 6 * 512 * 512 * 4


def test_the_order_is_one_forward_one_backward(monkeypatch):
    schedules, create = [], passes.create_schedule
    monkeypatch.setattr(
        passes, "create_schedule", lambda *x: schedules.append(create(*x)) or schedules[-1]
    )
    with Context(DEV="NULL"), forgetting_everything():
        stages = [nn.Linear(n, n + 4, bias=False) for n in (8, 12, 16)]
        nn.optim.SGD(get_parameters(stages))
        run = parallel.pipeline(stages, lambda h: h.square().mean(), devices(3), None, 5)
        run(Tensor.empty(5 * 300, 8).realize()).realize()

    def order(stage):
        outputs, inputs = stage.weight.shape
        letters = {(300, outputs): "F", (outputs, inputs): "B"}
        return "".join(
            letters.get(step.writes[0].shape, "")
            for step in schedules[-1].steps
            if getattr(step.call, "kind", None) is KernelKind.CONTRACTION
            and devices_of(step.writes[0]) == (stage.weight.device,)
        )

    assert list(map(order, stages)) == ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]


def test_a_bad_label_is_named_and_changes_nothing():
    stages = stages_of(2)
    optimizer, before = nn.optim.SGD(get_parameters(stages), 0.1), stages[0].up.weight.numpy()
    run = parallel.pipeline(stages, Tensor.cross_entropy, devices(2), microbatches=2)
    run(Tensor(normal(4, 6)), Tensor([0, 1, 2, 77]))
    with pytest.raises(IndexingError, match=r"index 77 is out of range for size 6"):
        optimizer.step()
    optimizer.zero_grad()
    close(stages[0].up.weight, before, 0)


@pytest.mark.long
def test_indices_that_a_stage_computes():
    stages, x = stages_of(2), normal(6, 6)
    loss, gradients = by_torch(stages, x, lambda h: h.gather(1, h.argmin(1, True)).square().mean())
    run = parallel.pipeline(
        stages, lambda h: h.gather(1, h.argmin(1, True)).square().mean(), devices(2), None, 3
    )
    close(run(Tensor(x)), loss)
    same_gradients(get_parameters(stages), gradients[:-1])


def test_misuse():
    two, mesh, x = stages_of(2), Mesh(devices(4), a=2, b=2), Tensor.ones(4, 6)
    for error, message, arguments in (
        (DTypeError, "list of functions", (two[0], Tensor.mean, devices(1))),
        (DTypeError, "loss_fn must be a function", (two, None, devices(2))),
        (OptionError, "microbatches=0", (two, Tensor.mean, devices(2), None, 0)),
        (ShardingError, "2 stages do not fit the 3", (two, Tensor.mean, devices(3))),
        (ShardingError, "say with axis=", (two, Tensor.mean, mesh)),
        (ShardingError, "no axis named 'pp'", (two, Tensor.mean, mesh, "pp")),
        (ShardingError, "no axis named 'dp'", (two, Tensor.mean, mesh, "a", 2, "dp")),
        (ShardingError, "no batch can", (two, Tensor.mean, mesh, "a", 2, "a")),
    ):
        with pytest.raises(error, match=message):
            parallel.pipeline(*arguments)
    for error, message, stages, loss_fn, arguments in (
        (ShapeError, "same fixed size", two, Tensor.mse_loss, (x, x[:3])),
        (ShapeError, "one element each", two, Tensor.relu, (x,)),
        (DTypeError, "a mean or a pair", two, lambda h: 1.0, (x,)),
        (DTypeError, "stage 0 must return", [lambda h: None, two[1]], Tensor.mean, (x,)),
        (ShardingError, "count needs no gradient", two, lambda h: (h.sum(), h.sum()), (x,)),
        (JitError, "value is read", two, lambda h: h.sum() * h.sum().item(), (x,)),
        (MinitensorError, "requires a gradient", [Tensor.relu] * 2, Tensor.mean, (x,)),
    ):
        with pytest.raises(error, match=message):
            parallel.pipeline(stages, loss_fn, devices(2))(*arguments)
    assert all(w.grad is None and w.requires_grad for w in get_parameters(two))
