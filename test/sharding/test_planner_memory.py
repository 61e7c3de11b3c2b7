"""The planner's memory: predictions on random models, and limits that it meets by recomputing."""

import gc
import math
import re
from typing import NamedTuple

import numpy as np
import pytest
from models import GPT

from minitensor import Context, GlobalCounters, Mesh, Tensor, TinyJit, autocast, nn, scan
from minitensor.errors import ShardingError
from minitensor.parallel import Machine, auto_shard
from test.common import close, devices, normal


def stack(width, depth, rows, activation=Tensor.relu):
    layers = [nn.Linear(width, width) for _ in range(depth)]

    def loss_fn(x):
        for layer in layers:
            x = activation(layer(x))
        return x.square().mean()

    return layers, loss_fn, normal(rows, width)


def gpt(width, depth, rows, length=32):
    model = GPT(32, length, width, 2, depth)

    def loss_fn(tokens):
        return model(tokens[:, :-1]).sparse_categorical_crossentropy(tokens[:, 1:])

    return model, loss_fn, np.random.default_rng(0).integers(0, 32, (rows, length + 1))


def resnet(width, depth, rows):
    layers = [(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm(width)) for _ in range(depth)]

    def loss_fn(x):
        for conv, norm in layers:
            x = x + norm(conv(x)).relu()
        return x.square().mean()

    return layers, loss_fn, normal(rows, width, 8, 8)


def with_skips(width, depth, rows):
    layers = [nn.Linear(width, width) for _ in range(4 * depth)]

    def loss_fn(x):
        skips = []
        for at, (first, second) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
            x = second(first(x if at <= depth else x + skips.pop()).gelu()).gelu()
            skips += [x] * (at < depth - 1)
        return x.square().mean()

    return layers, loss_fn, normal(rows, width)


def routed(width, depth, rows):
    """Each block is scaled by its router's best score, and adds a term to the loss."""
    sizes = (width, 4 * width), (4 * width, width), (width, 4)
    blocks = [[nn.Linear(*size) for size in sizes] for _ in range(depth)]

    def loss_fn(x):
        balance = 0
        for up, down, router in blocks:
            scores = router(x).softmax(-1)
            balance = balance + scores.mean(0).square().sum()
            x = x + down(up(x).gelu()) * scores.gather(1, scores.argmax(1, keepdim=True))
        return x.square().mean() + balance

    return blocks, loss_fn, normal(rows, width)


def lstm(width, depth, rows):
    layer = nn.LSTM(width, width, depth)
    return layer, lambda x: layer(x)[0].square().mean(), normal(16, rows, width)


def scanned(width, depth, rows):
    shapes = (depth, width, 4 * width), (depth, 4 * width, width)
    weights = [Tensor(normal(*shape) / width, requires_grad=True) for shape in shapes]

    def loss_fn(x):
        last, _ = scan(lambda c, w: (c + (c @ w[0]).gelu() @ w[1], None), x, weights)
        return last.square().mean()

    return weights, loss_fn, normal(rows, width)


def bag_of_words(width, depth, rows):
    table, head = nn.Embedding(100 * depth, width), nn.Linear(width, 3)
    words = np.random.default_rng(0).integers(0, 100 * depth, (rows, 5))
    return [table, head], lambda x: head(table(x).mean(1)).square().mean(), words


class Run(NamedTuple):
    plan: object
    peak: int
    operations: int
    losses: list
    model: object


def sgd(weights):
    return nn.optim.SGD(weights, 0.01)


def run(build, mesh, optimizer=nn.optim.AdamW, jit=TinyJit, **options):
    """A few steps of training, by a plan if there is a mesh. The last is measured."""
    gc.collect()
    before = GlobalCounters.mem_used_per_device.copy()
    Tensor.manual_seed(0)
    model, loss_fn, batch = build()
    opt, plan, x = optimizer(nn.state.get_parameters(model)), None, Tensor(batch)
    with Tensor.train():
        if mesh is not None:
            plan = auto_shard(model, loss_fn, x, mesh=mesh, optimizer=opt, **options)
            loss_fn = plan.apply()

        @jit
        def step(x):
            opt.zero_grad()
            loss = loss_fn(x).backward()
            opt.step()
            return loss.realize()

        losses = []
        for _ in range(3):
            GlobalCounters.reset()
            losses.append(step(x).item() if x.device != "NULL" else step(x).shape)
    peak = max(n - before.get(name, 0) for name, n in GlobalCounters.mem_peak_per_device.items())
    return Run(plan, peak, GlobalCounters.global_ops, losses, model)


def random_case(seed):
    rng = np.random.default_rng(seed)
    model = [stack, gpt, resnet, with_skips, lstm, scanned, bag_of_words][seed % 7]
    width = int(rng.choice([4, 6, 16, 48]))
    depth, rows = int(rng.integers(1, 3)), int(rng.choice([3, 8, 21, 64]))
    axes = [{"a": 1}, {"a": 2}, {"a": 3}, {"a": 4}, {"a": 2, "b": 2}][rng.integers(5)]
    optimizer = [nn.optim.AdamW, sgd, lambda x: nn.optim.SGD(x, 0.01, momentum=0.9)][
        rng.integers(3)
    ]
    machine = Machine(flops=10 ** rng.uniform(8, 11), latency=10 ** rng.uniform(-8, -5))
    is_low = rng.random() < 0.25

    def build():
        weights, loss_fn, batch = model(width, depth, rows)
        return weights, autocast(enabled=bool(is_low))(loss_fn), batch

    mesh = Mesh(devices(math.prod(axes.values())), **axes)
    return {"build": build, "mesh": mesh, "optimizer": optimizer, "machine": machine}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


# NULL devices allocate as the others do, and spare the compiling.
@pytest.mark.parametrize(
    ("seed", "kind"),
    [(seed, "NULL") for seed in (2, 5, 6, 14)] + [long(seed, "LLVM") for seed in range(20)],
)
def test_the_predicted_peak_is_the_measured_one(seed, kind):
    with Context(DEV=kind):
        found = run(**random_case(seed))
    assert found.plan.peak_bytes == pytest.approx(found.peak, rel=0.05)


@Context(DEV="NULL")
def test_a_lookups_gradient_is_predicted_as_its_rows():
    found = run(lambda: bag_of_words(16, 100, 4), devices(1), sgd)
    assert found.plan.peak_bytes == pytest.approx(found.peak, rel=0.05)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: stack(16, 8, 4096, Tensor.gelu), 2),
        (lambda: scanned(16, 24, 512), 2),
        long(lambda: gpt(32, 4, 16, length=128), 2),
        long(lambda: gpt(32, 4, 16, length=128), 1),
        long(lambda: resnet(8, 16, 128), 2),
        long(lambda: with_skips(16, 4, 2048), 3),
        long(lambda: lstm(16, 6, 256), 2),
        long(lambda: routed(16, 6, 1024), 1),
    ],
    ids=["stack", "scanned", "gpt", "gpt on one device", "resnet", "with skips", "lstm", "routed"],
)
@Context(DEV="NULL")
def test_recomputing_meets_a_limit_that_sharding_cannot(build, count):
    free = run(build, devices(count))
    limit = 0.55 * free.peak
    with pytest.raises(ShardingError, match="recompute=True"):
        run(build, devices(count), memory_limit=limit)
    tight = run(build, devices(count), memory_limit=limit, recompute=True)
    assert max(tight.peak, tight.plan.peak_bytes) <= limit
    assert free.operations < tight.operations < 1.4 * free.operations
    assert re.search(r"recomputed: \d+% of the forward pass", str(tight.plan))


def planned_stack(**options):
    return run(lambda: stack(16, 6, 2048), devices(2), sgd, **options)


@Context(DEV="NULL")
def test_no_more_is_recomputed_than_the_limit_needs():
    free = planned_stack()
    roomy, close_fit, tight = (
        planned_stack(memory_limit=share * free.plan.peak_bytes, recompute=True)
        for share in (1, 0.95, 0.75)
    )
    assert roomy.plan.recomputed == 0 and "recomputed" not in str(roomy.plan)
    assert free.operations == roomy.operations < close_fit.operations < tight.operations
    assert free.plan.step_seconds < close_fit.plan.step_seconds < tight.plan.step_seconds


@pytest.mark.long
@Context(DEV="NULL")
def test_the_least_limit_that_an_error_names_can_be_met():
    with pytest.raises(ShardingError, match="no plan fits") as error:
        planned_stack(memory_limit=1000, recompute=True)
    least = int(re.search(r"memory_limit=(\d+)", str(error.value))[1])
    plan = planned_stack(memory_limit=least, recompute=True).plan
    assert plan.recomputed > 0 and plan.peak_bytes <= least


@Context(DEV="NULL")
def test_weights_are_split_first_where_that_is_cheaper_than_recomputing():
    def plan(bandwidth, **options):
        layers, loss_fn, batch = stack(128, 6, 4096)
        options |= {"machine": Machine(1e9, link_bandwidth=bandwidth, latency=1e-9)}
        options |= {
            "mesh": devices(4),
            "optimizer": nn.optim.AdamW(nn.state.get_parameters(layers)),
        }
        return auto_shard(layers, loss_fn, Tensor(batch), **options)

    fast, slow = (
        plan(speed, memory_limit=0.95 * plan(speed).peak_bytes, recompute=True)
        for speed in (1e10, 1e6)
    )
    assert fast.recomputed == 0 < slow.recomputed


def normed_with_dropout():
    layers = [(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(4)]

    def loss_fn(x):
        for layer, norm in layers:
            x = norm(layer(x)).tanh().dropout(0.25)
        return x.square().mean()

    return layers, loss_fn, normal(512, 8)


@pytest.mark.parametrize(
    ("build", "jit"),
    [
        (normed_with_dropout, TinyJit),
        long(normed_with_dropout, lambda step: step),
        long(lambda: gpt(8, 2, 16), TinyJit),
        long(lambda: with_skips(8, 2, 512), TinyJit),
        long(lambda: lstm(8, 3, 64), TinyJit),
        long(lambda: scanned(8, 4, 256), TinyJit),
        long(lambda: routed(8, 3, 256), TinyJit),
    ],
    ids=["dropout", "eager", "gpt", "with skips", "lstm", "scanned", "routed"],
)
def test_a_plan_that_recomputes_trains_as_one_device_does(build, jit):
    model, loss_fn, batch = build()
    with Tensor.train():
        limit = 0.85 * auto_shard(model, loss_fn, Tensor(batch), mesh=devices(2)).peak_bytes
    found = run(build, devices(2), sgd, jit, memory_limit=limit, recompute=True)
    expected = run(build, None, sgd)
    assert found.plan.recomputed > 0 and found.peak <= limit
    close(found.losses, expected.losses)
    for ours, theirs in zip(
        *(nn.state.get_parameters(x.model) for x in (found, expected)), strict=True
    ):
        close(ours, theirs, 1e-4)
