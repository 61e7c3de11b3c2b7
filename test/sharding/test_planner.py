"""`auto_shard`: its choices against exhaustive search and known answers, and its predictions."""

import functools
import gc
import itertools
import math
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from models import CNN, GPT

from minitensor import (
    Context,
    GlobalCounters,
    Mesh,
    Partial,
    Replicate,
    Shard,
    Tensor,
    TinyJit,
    autocast,
    nn,
    parallel,
)
from minitensor.errors import MinitensorError, ShardingError
from minitensor.parallel import Machine, auto_shard
from minitensor.planner import ilp
from minitensor.planner.search import Planner
from minitensor.planner.strategies import sizes_of
from test.backends.cases import gemm
from test.common import close, devices, normal, run_python

R = Replicate()


def mlp(*sizes, bias=False):
    layers = [nn.Linear(a, b, bias) for a, b in itertools.pairwise(sizes)]

    def loss_fn(x):
        for layer in layers[:-1]:
            x = layer(x).relu()
        return layers[-1](x).square().mean()

    return layers, loss_fn


def exhaustive(clusters, costs):
    """The least time over all combinations of strategies, taking out one cluster at a time."""
    tables, readers = [], {}

    def tabulate(among, cost):
        choices = itertools.product(*(cluster.strategies for cluster in among))
        costs = [cost(dict(zip(among, chosen, strict=True))) for chosen in choices]
        tables.append(np.reshape(costs, [len(u.strategies) if u in among else 1 for u in clusters]))

    def moving(chosen, ports):
        port = ports[0][0].ports[ports[0][1]]
        value, held = port.value, chosen[port.cluster].gives[port.result]
        needs = {chosen[cluster].needs[at] for cluster, at in ports}
        form = sizes_of(value), value.dtype.itemsize
        times = (
            costs.reshard(*form, held, x, port.cluster.cover, port.cluster.density) for x in needs
        )
        return sum(seconds + port.cluster.penalty for seconds in times if seconds)

    for cluster in clusters:
        tabulate([cluster], lambda chosen, cluster=cluster: chosen[cluster].seconds)
        for at, port in enumerate(cluster.ports):
            readers.setdefault((port.value, port.cluster), []).append((cluster, at))
    for (_, source), ports in readers.items():
        among = [cluster for cluster in clusters if cluster is source or cluster in dict(ports)]
        tabulate(among, functools.partial(moving, ports=ports))

    def size_with(axis):
        return math.prod(np.broadcast_shapes(*(t.shape for t in tables if t.shape[axis] > 1)))

    left = set(range(len(clusters)))
    while left:
        left.remove(axis := min(left, key=size_with))
        if touching := [table for table in tables if table.shape[axis] > 1]:
            tables = [table for table in tables if table.shape[axis] == 1]
            tables.append(sum(touching).min(axis, keepdims=True))
    return sum(tables).item()


@pytest.mark.parametrize("seed", range(8))
def test_the_solver_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    batch, *sizes = (int(n) for n in 4 ** rng.integers(1, 7, 3 if seed < 2 else 4))
    mesh = Mesh(devices(4, "NULL"), **({"a": 2, "b": 2} if seed < 2 else {"a": 4}))
    layers, loss_fn = mlp(*sizes)
    machine = Machine(link_bandwidth=10 ** rng.uniform(9, 11), latency=10 ** rng.uniform(-7, -5))
    found = Planner(layers, loss_fn, [Tensor.empty(batch, sizes[0])], mesh, None, machine)
    expected = exhaustive(found._clusters.all, found.solver._costs)
    assert found.solver.solve(None, 60).seconds == pytest.approx(expected, rel=2e-4)


def test_a_large_batch_gets_data_parallelism():
    layers, loss_fn = mlp(32, 32, 32, bias=True)
    plan = auto_shard(layers, loss_fn, Tensor.empty(1 << 16, 32), mesh=devices(4, "NULL"))
    assert plan.input_placements == ((Shard(0),),) and set(plan.placements.values()) == {(R,)}


def test_a_wide_mlp_is_split_by_columns_then_rows():
    layers, loss_fn = mlp(1024, 16384, 1024, bias=True)
    plan = auto_shard(layers, loss_fn, Tensor.empty(8, 1024), mesh=devices(4, "NULL"))
    found = [plan.placements[key] for key in ("0.weight", "0.bias", "1.weight")]
    assert found == [(Shard(0),), (Shard(0),), (Shard(1),)]
    assert re.search(r"0\.weight +S\(0\).*reduce_scatter: .*predicted: ", str(plan), re.DOTALL)


def test_a_tight_limit_shards_the_weights_and_an_impossible_one_says_what_would_do():
    layers, loss_fn = mlp(*[512] * 9)
    opt, x = nn.optim.AdamW(nn.state.get_parameters(layers)), Tensor.empty(4096, 512)

    def plan(limit):
        return auto_shard(
            layers, loss_fn, x, mesh=devices(4, "NULL"), optimizer=opt, memory_limit=limit
        )

    free = plan(None)
    tight = plan(free.peak_bytes * 0.75)
    assert set(free.placements.values()) == {(R,)} and tight.method == "solver"
    assert sum(placed != (R,) for placed in tight.placements.values()) >= 5
    assert tight.peak_bytes <= free.peak_bytes * 0.75
    with pytest.raises(ShardingError, match="no plan fits 1 MB") as error:
        plan(1e6)
    least = int(re.search(r"memory_limit=(\d+)", str(error.value))[1])
    assert plan(least).peak_bytes <= least < tight.peak_bytes
    assert layers[0].weight.device == opt.m[0].device == Tensor.empty(1).device


def data_parallel_seconds(kind, flops, bandwidth):
    layers, loss_fn = mlp(*[256] * 9)
    mesh, x = devices(2, kind), Tensor.empty(512, 256)
    for layer in layers:
        layer.weight.to_(mesh)
    machine = Machine(flops, 1e30, bandwidth, 1e-30)
    return parallel.predict(layers, loss_fn, x.shard(mesh, 0), machine=machine).step_seconds


def test_communication_is_hidden_up_to_the_time_of_the_kernels_beside_it():
    compute = 23 * 2 * 256**3 / 1e11  # 8 products forward and 15 backward
    sent = 8 * 256 * 256 * 4  # half of each gradient, in each phase of its all-reduce

    def waited(kind, share):
        """For communication that alone takes that share of the compute."""
        seconds = data_parallel_seconds(kind, 1e11, sent / (share * compute))
        return seconds / data_parallel_seconds(kind, 1e11, 1e30) - 1

    with Context(DEV="NULL"):
        assert data_parallel_seconds("NULL", 1e11, 1e30) == pytest.approx(compute, rel=0.02)
        assert 0 < waited("NULL", 0.3) < 0.1
        assert 5 - 15 / 23 < waited("NULL", 5) < 5 - 0.3  # only the backward pass can hide any
        with Context(OVERLAP=0):
            assert waited("NULL", 0.3) == pytest.approx(0.3, rel=0.02)
    with Context(DEV="LLVM"):  # they copy with the cores that they compute with
        assert waited("LLVM", 0.3) == pytest.approx(0.3, rel=0.02)


@Context(DEV="NULL")
def test_the_solver_sends_more_where_that_is_hidden():
    def plan(overlap):
        (layers, loss_fn), x = mlp(*[256] * 5), Tensor.empty(256, 256)
        with Context(OVERLAP=overlap):
            found = auto_shard(layers, loss_fn, x, mesh=devices(2), machine=Machine(latency=1e-9))
        planned = found.apply()
        return found.bytes_moved, parallel.predict(
            layers, planned, x, machine=Machine(latency=1e-9)
        ).step_seconds

    (more, faster), (less, slower) = plan(1), plan(0)
    assert more > less and faster < slower


def trained(build, batches, mesh=None, **options):
    gc.collect()
    before = GlobalCounters.mem_used_per_device.copy()
    Tensor.manual_seed(0)
    model, loss_fn = build()
    opt, plan = nn.optim.AdamW(nn.state.get_parameters(model)), None
    with Tensor.train():
        if mesh is not None:
            plan = auto_shard(
                model, loss_fn, Tensor(batches[0]), mesh=mesh, optimizer=opt, **options
            )
            loss_fn = plan.apply()

        @TinyJit
        def step(x):
            opt.zero_grad()
            loss = loss_fn(x).backward()
            opt.step()
            return loss

        losses = []
        for batch in batches:
            GlobalCounters.reset()
            losses.append(step(Tensor(batch)).item())
    peak = max(n - before.get(name, 0) for name, n in GlobalCounters.mem_peak_per_device.items())
    if plan is not None:
        assert plan.peak_bytes == pytest.approx(peak, rel=0.15)
        assert plan.bytes_moved == pytest.approx(GlobalCounters.bytes_moved, rel=0.15)
    with Tensor.no_grad():  # another mode and another size
        losses.append(loss_fn(Tensor(batches[0][:3])).item())
    return losses, plan


def gpt(low=False):
    model = GPT(32, 8, 32, 4, 2)
    model.blocks[1] = parallel.recompute(model.blocks[1])

    @autocast(enabled=low)
    def loss_fn(tokens):
        return model(tokens[:, :-1]).dropout(0.1).sparse_categorical_crossentropy(tokens[:, 1:])

    return model, loss_fn


def cnn():
    model = CNN()
    return model, lambda x: model(x).square().mean()


FAST_LINKS = Machine(flops=1e9, link_bandwidth=1e11, latency=1e-8)
TOKENS = np.random.default_rng(0).integers(0, 32, (4, 8, 9))


@pytest.mark.parametrize(
    ("build", "batches", "axes", "options"),
    [
        (lambda: mlp(64, 512, 64, 8, bias=True), normal(4, 7, 64), {"tp": 2}, {}),
        (lambda: mlp(*[128] * 5), normal(4, 512, 128), {"dp": 4}, {"memory_limit": 1.2e6}),
        (gpt, TOKENS, {"dp": 2, "tp": 2}, {}),
        (cnn, normal(4, 8, 1, 28, 28), {"dp": 2}, {}),
    ],
    ids=["wide", "limited", "gpt", "cnn"],
)
def test_an_applied_plan_gives_one_devices_losses_at_the_predicted_cost(
    build, batches, axes, options
):
    mesh = Mesh(devices(math.prod(axes.values())), **axes)
    losses, plan = trained(build, batches, mesh, machine=FAST_LINKS, **options)
    close(losses, trained(build, batches)[0], 2e-4)
    assert plan.method == "solver" and plan.bytes_moved > 0


def embedded():
    table, layer = nn.Embedding(4096, 32), nn.Linear(32, 32)
    return [table, layer], lambda tokens: layer(table(tokens)).tanh().square().mean()


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.long)])
def test_a_plan_with_a_large_table_has_the_predicted_cost(count):
    batches = np.random.default_rng(0).integers(0, 4096, (4, 8, 9))
    losses, plan = trained(embedded, batches, devices(count), machine=FAST_LINKS)
    close(losses, trained(embedded, batches)[0], 2e-4)
    assert plan.bytes_moved < 4096 * 32 * 4


@pytest.mark.parametrize(("count", "is_lookup"), [(2, False), (4, False), (2, True), (4, True)])
@pytest.mark.parametrize("link", [(1e9, 1e-30), (1e30, 1e-3)], ids=["bytes", "latency"])
@Context(DEV="NULL", OVERLAP=0)
def test_the_solver_prices_a_gradients_journey_as_the_schedule_has_it(count, is_lookup, link):
    layer = nn.Embedding(4096, 64) if is_lookup else nn.Linear(64, 4096, bias=False)
    x = Tensor.empty(512, dtype="int32") if is_lookup else Tensor.empty(512, 64)
    mesh, machine = Mesh(devices(count), dp=count), Machine(1e30, 1e30, *link)

    def loss_fn(x):
        return layer(x).square().sum()

    found = Planner(layer, loss_fn, [x], mesh, None, machine)
    (port,) = (port for each in found._clusters.all if each.is_source for port in each.ports)
    priced = found.solver._costs.reshard((4096, 64), 4, (Partial(),), (R,), 0, port.cluster.density)
    layer.weight.to_(mesh)
    x, optimizer = x.shard(mesh, dp=0).realize(), nn.optim.AdamW([layer.weight])
    scheduled = parallel.predict(layer, loss_fn, x, optimizer=optimizer, machine=machine)
    of_the_loss = 2 * link[1]
    assert priced + of_the_loss == pytest.approx(scheduled.step_seconds, rel=0.03)


def test_under_autocast_a_weight_is_cast_before_it_is_gathered():
    def gathered(low):
        layers, loss_fn = mlp(*[256] * 5)
        opt, x = nn.optim.AdamW(nn.state.get_parameters(layers)), Tensor.empty(2048, 256)
        options = {
            "mesh": devices(4, "NULL"),
            "optimizer": opt,
            "machine": Machine(memory_bandwidth=1e13),
        }
        with autocast(enabled=low):
            with pytest.raises(ShardingError) as error:
                auto_shard(layers, loss_fn, x, memory_limit=1, **options)
            least = int(re.search(r"memory_limit=(\d+)", str(error.value))[1])
            plan = auto_shard(layers, loss_fn, x, memory_limit=least, **options)
        return plan.prediction.collectives["all_gather"][1]

    assert gathered(True) == pytest.approx(gathered(False) / 2, rel=0.01)


def test_a_custom_kernels_rules_are_among_the_choices():
    w = Tensor(normal(64, 256), requires_grad=True)

    def gradients(gradient, kernel):
        g, a, b = Tensor(gradient), Tensor(kernel.src[1]), Tensor(kernel.src[2])
        return None, (g @ b.T).uop, (a.T @ g).uop

    def loss_fn(x, rules):
        out = Tensor.empty(x.shape[0], 256)
        return out.custom_kernel(x, w, fxn=gemm, grad_fxn=gradients, rules=rules)[0].square().mean()

    x = Tensor(normal(16, 64))
    (expected,) = loss_fn(x, None).gradient(w)
    for rules, placed in [
        ([(Shard(1), R, Shard(1))], Shard(1)),
        ([(Partial(), Shard(1), Shard(0))], Shard(0)),
    ]:
        plan = auto_shard(
            {"w": w},
            lambda x, rules=rules: loss_fn(x, rules),
            x,
            mesh=devices(2),
            machine=FAST_LINKS,
        )
        assert plan.placements == {"w": (placed,)}
        (actual,) = plan.apply()(x).gradient(w)
        close(actual, expected)
    with pytest.raises(MinitensorError, match="only once"):
        actual.sum().backward()


def test_the_function_runs_as_it_was_written_for_one_device():
    def results(plans):
        Tensor.manual_seed(0)
        model = SimpleNamespace(
            layer=nn.Linear(16, 16), state=Tensor.zeros(64, 16).is_param_(False)
        )
        outside, log, table = Tensor.randn(16, requires_grad=True), [], Tensor(normal(16, 16))

        def loss_fn(x, scale, *, shift=0.0):
            hidden = model.layer(x + model.state).tanh()
            model.state = hidden.detach()
            fixed = Tensor.empty(64, 16).custom_kernel(x, table, fxn=gemm)[0]  # it has no rules
            loss = (hidden * outside * Tensor(scale) + fixed + shift).to(x.device).square().mean()
            log.append(loss.detach())
            return loss

        arguments = Tensor(normal(64, 16)), normal(16)
        if plans:
            loss_fn = auto_shard(
                model, loss_fn, *arguments, mesh=devices(2), machine=FAST_LINKS
            ).apply()
            with pytest.raises(ShardingError, match="only being planned"):
                log[0].item()
        losses = [loss_fn(*arguments, shift=0.0).backward().item() for _ in range(2)]
        return losses, outside.grad, model.layer.weight.grad, log[-1]

    for actual, expected in zip(results(True), results(False), strict=True):
        close(actual, expected)


@pytest.mark.filterwarnings("ignore:this step is not the one")
def test_the_function_may_use_a_composite_that_is_not_computed_yet():
    def results(plans):
        Tensor.manual_seed(0)
        layer, logits = nn.Linear(16, 16), Tensor(normal(64, 16), requires_grad=True)
        weights, x = logits.softmax().gelu(), Tensor(normal(64, 16))

        def loss_fn(x):
            return (layer(x).sigmoid() * weights).sum()

        if plans:
            loss_fn = auto_shard(layer, loss_fn, x, mesh=devices(2), machine=FAST_LINKS).apply()
        return loss_fn(x).backward(), logits.grad, layer.weight.grad

    for actual, expected in zip(results(True), results(False), strict=True):
        close(actual, expected)


def test_the_plan_holds_in_a_first_eager_step_with_an_early_read_or_says_that_it_does_not():
    (model, loss_fn), x = cnn(), Tensor(normal(8, 1, 28, 28))
    with Tensor.train():
        plan = auto_shard(model, loss_fn, x, mesh=devices(2), machine=FAST_LINKS)
        loss = (planned := plan.apply())(x)
        loss.item()
        loss.backward()
    with pytest.warns(UserWarning, match="not the one that auto_shard planned"):
        planned(x).backward()


def test_without_a_solution_it_falls_back_and_says_so():
    no_time = mock.patch.object(ilp.IntegerProgram, "solve", lambda *problem: None)
    with no_time, pytest.warns(UserWarning, match="data-parallel fallback"):
        losses, plan = trained(lambda: mlp(16, 16, 16), normal(4, 64, 16), devices(2))
    close(losses, trained(lambda: mlp(16, 16, 16), normal(4, 64, 16))[0])
    assert "fallback" in str(plan)


def test_a_measured_machine_has_figures_for_each_axis():
    machine = Machine.measure(Mesh(devices(2), dp=2, tp=1))
    assert set(machine.link_bandwidth) == set(machine.latency) == {"dp", "tp"}


def test_bad_arguments():
    (layers, loss_fn), x, two = mlp(4, 4), Tensor.empty(2, 4), devices(2)
    for call, words in [
        (lambda: auto_shard(layers, layers[0], x, mesh=two), "one element"),
        (lambda: auto_shard(layers, loss_fn, x, mesh=two, memory_limit="1G"), "bytes"),
        (
            lambda: auto_shard(layers, loss_fn, x, mesh=two, machine=Machine(latency={"dp": 1})),
            "dp",
        ),
        (lambda: auto_shard(layers, loss_fn, x, mesh=two, recompute="all"), "True or False"),
        (lambda: auto_shard(layers, loss_fn, x, mesh=two, time_limit=None), "seconds"),
        (lambda: auto_shard(layers, lambda: Tensor.ones(3).sum(), mesh=two), "no weight"),
        (lambda: Machine(flops=0), "positive"),
        (lambda: Machine.measure("NULL"), "run nothing"),
    ]:
        with pytest.raises(ShardingError, match=words):
            call()
    with mock.patch.dict(sys.modules, highspy=None), pytest.raises(ShardingError, match="pip"):
        auto_shard(layers, loss_fn, x, mesh=two)
    assert layers[0].weight.device == x.device


def test_the_llama_example_beats_the_plans_by_hand():
    options = ["--layers", 3, "--dp", 4, "--tp", 2, "--batch", 8, "--memory", 40, "--compare"]
    done = run_python("examples/plan_llama.py", *options)
    planned, *by_hand = map(float, re.findall(r"predicted: (\S+) ms", done.stdout))
    assert "by the solver" in done.stdout and planned <= min(by_hand)


def knapsack():
    """Its relaxation takes a part of an item, so that it needs every call that `solve` makes."""
    worth, weights = (60, 100, 120, 1), (10, 20, 30, 45)
    program = ilp.IntegerProgram()
    items = [program.variable(-x, integer=True) for x in worth]
    program.at_most(dict(zip(items, weights, strict=True)), 50)
    return program


def test_the_integer_program_finds_the_optimum_or_that_there_is_none():
    program = knapsack()
    assert program.solve(1e-6, 60).round().tolist() == [0, 1, 1, 0]
    program.equal({0: 1, 3: 1}, 2)
    assert program.solve(1e-6, 60) is None


@pytest.mark.parametrize(
    "method",
    [
        "setOptionValue",
        "addCols",
        "addRows",
        "run",
        "changeColsIntegrality",
        "changeColsBounds",
        "setSolution",
    ],
)
def test_a_failed_call_to_highs_is_reported(method):
    import highspy

    failing = mock.patch.object(highspy.Highs, method, lambda *_: highspy.HighsStatus.kError)
    with failing, pytest.raises(ShardingError, match=rf"HiGHS failed in {method}\(\)"):
        knapsack().solve(1e-6, 60)


def test_a_version_of_highs_that_lacks_a_call_is_refused():
    import highspy

    old = mock.patch.object(highspy.Highs, "versionMinor", lambda _: 7)
    with old, pytest.raises(ShardingError, match=r"needs highspy 1\.8 or later"):
        knapsack().solve(1e-6, 60)
