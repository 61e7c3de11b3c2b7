"""Exchanges run beside kernels, in bounded memory, and change no bit."""

import contextlib
import os
import random
from unittest import mock

import numpy as np
import pytest

from minitensor import Context, Mesh, Tensor, TinyJit, nn
from minitensor.engine import compile, link
from minitensor.runtime.backend import backend_of
from minitensor.runtime.commands import KernelCall, Repeat, Start, Wait
from minitensor.schedule.steps import nbytes
from minitensor.sharding import buckets
from test import programs
from test.common import BACKENDS, close, counted, devices, forgetting_everything, normal
from test.overlapping import STRATEGIES, WIDTH, mlp, trained


def last_plan(compute):
    """The schedule and the launches of the last graph that is compiled."""
    plans = []

    def noting(schedule, *rest, real=compile.link):
        plans.append((schedule, linked := real(schedule, *rest)))
        return linked

    with forgetting_everything(), mock.patch.object(compile, "link", noting):
        compute()
    return plans[-1][0], plans[-1][1].launches


def positions(schedule, prefix):
    return [at for at, step in enumerate(schedule.steps) if step.call.name.startswith(prefix)]


def one_step(where, strategy, layers, width=WIDTH):
    model, mesh = mlp(layers, width), Mesh(where, dp=len(where))
    weights = [weight.to_(mesh) for weight in nn.state.get_parameters(model)]
    STRATEGIES[strategy](model, mesh)
    optimizer = nn.optim.SGD(weights, 0.1)
    x = Tensor(normal(8, width)).shard(mesh, dp=0).realize(*weights)

    @TinyJit
    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        x.sequential(model).square().mean().backward()
        optimizer.step()

    return last_plan(lambda: [step(x) for _ in range(2)])


@pytest.mark.parametrize(
    ("backend", "count", "strategy"),
    [
        ("LLVM", 2, "data"),
        ("LLVM", 3, "full"),
        pytest.param("CL", 2, "data", marks=pytest.mark.long),
        ("CUDA", 2, "full"),
        *(
            pytest.param(backend, count, strategy, marks=pytest.mark.long)
            for backend in ("LLVM", "CL", "CUDA")
            for count, strategy in [(2, "tensor"), (3, "data"), (4, "full")]
        ),
    ],
)
def test_results_have_the_same_bits_as_without_overlap(backend, count, strategy):
    expected = trained(devices(1, "LLVM"), "data")
    with Context(**BACKENDS[backend]):
        actual = trained(devices(count), strategy)
        with Context(OVERLAP=0):
            plain = trained(devices(count), strategy)
    for ours, same, near in zip(actual, plain, expected, strict=True):
        assert ours.tobytes() == same.tobytes()
        close(ours, near)


@contextlib.contextmanager
def copying(when):
    """Has host devices overlap, and make each copy as "early" or as "late" as they may."""

    def in_turn(commands):
        started = {}
        for command in commands:
            if isinstance(command, Repeat):
                yield command._replace(body=list(in_turn(command.body)))
            elif isinstance(command, Start):
                started[command.number] = command.moves * (when == "late")
                yield from [command.moves] * (when == "early")
            elif isinstance(command, Wait):
                moves = started[command.number]
                due = [x for x in moves if {x.to_device, x.from_device} & {*command.devices}]
                started[command.number] = [x for x in moves if x not in due]
                yield from [due] * bool(due)
            else:
                yield command

    backend, real = backend_of("LLVM"), backend_of("LLVM").executor
    with (
        forgetting_everything(os.environ["MINITENSOR_CACHE"] + f"/{when}"),
        mock.patch.object(backend, "overlaps", True),
        mock.patch.object(backend, "executor", lambda x, *rest: real(list(in_turn(x)), *rest)),
        mock.patch.object(link._Linker, "_can_lend", return_value=False),
    ):
        yield


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 4))))
def test_random_programs_do_not_depend_on_when_a_copy_is_made(seed):
    mesh = Mesh(devices(2 + seed % 3, "LLVM"), a=2 + seed % 3)
    options = {"length": 2, "steps": [programs.loop, programs.matmul]} if seed % 2 else {}

    def run():
        rng = random.Random(seed)
        return programs.run(
            seed, lambda x: x.shard(mesh, a=rng.choice([None, *range(x.ndim)])), **options
        )

    with Context(DEV="LLVM"):
        with Context(OVERLAP=0):
            expected = run()
        for when in ("early", "late"):
            with copying(when):
                programs.assert_same(run(), expected)


@pytest.mark.parametrize("jit", [0, 1])
def test_every_call_of_backward_counts_once(jit):
    def weights_after(where):
        model = mlp(2)
        weights = [weight.to_(where) for weight in nn.state.get_parameters(model)]
        optimizer = nn.optim.SGD(weights, 0.1)
        add = TinyJit(lambda x: x.sequential(model).square().mean().backward())
        for calls in (2, 1, 3):
            optimizer.zero_grad()
            for call in range(calls):
                add(Tensor(normal(4, WIDTH, seed=calls + 7 * call)).shard(where, 0))
            with Tensor.train():
                optimizer.step()
        return weights

    with Context(JIT=jit):
        for actual, expected in zip(*map(weights_after, (devices(2), devices(1))), strict=True):
            close(actual, expected)
            assert len({part.numpy().tobytes() for part in actual.shards}) == 1


@pytest.mark.parametrize(("count", "name"), [(2, "all_reduce"), (4, "reduce_scatter")])
def test_gradients_travel_during_the_backward_pass(count, name):
    schedule, _ = one_step(devices(count, "NULL"), "data", 8)
    products = positions(schedule, "contraction")
    large = [
        at for at in positions(schedule, name) if nbytes(schedule.steps[at].reads[0]) > 1 << 16
    ]
    assert len(large) == 8
    for start in large[:-1]:
        wait = min(schedule.steps[start].until.values())
        assert any(start < at < wait for at in products)
    assert len(schedule.donors) == 16  # each weight is still updated in place


def test_each_gather_starts_one_layer_ahead_and_memory_does_not_grow_with_depth():
    (shallow, _), (deep, _) = (one_step(devices(4, "NULL"), "full", n, 512) for n in (6, 12))
    products = positions(deep, "contraction")
    gathers = [x for x in positions(deep, "all_gather") if len(deep.steps[x].writes[0].shape) == 2]
    assert len(gathers) == 12 + 11
    for start in gathers[1:]:
        wait = min(deep.steps[start].until.values())
        assert 1 <= sum(start < at < wait for at in products) <= 2
    layer = 512 * 512 * 4
    arenas = [max(x.arena_bytes.values()) for x in (shallow, deep)]
    assert arenas[1] < min(arenas[0] + layer, 7 * layer)
    gradients = [deep.steps[x] for x in positions(deep, "reduce_scatter")]
    gradients = [x for x in gradients if nbytes(x.reads[0]) == layer]
    spans = [range(deep.steps.index(x), min(x.until.values())) for x in gradients]
    assert max(sum(at in span for span in spans) for at in products) == 1


def test_buckets_are_bounded_and_follow_the_backward_pass():
    with mock.patch.object(buckets, "_BUCKET_BYTES", 3 * (64 * 64 + 64) * 4):
        schedule, _ = one_step(devices(2, "NULL"), "data", 12, 64)
    starts, products = positions(schedule, "reduce_scatter"), positions(schedule, "contraction")
    assert [nbytes(schedule.steps[at].reads[0]) for at in starts] == [3 * (64 * 64 + 64) * 4] * 4
    assert [round(sum(at > start for at in products) / 6) for start in starts] == [3, 2, 1, 0]


def test_a_sender_goes_on_and_a_receiver_waits_only_for_what_it_reads():
    def two_stages():
        w, batches = normal(8, 8), [Tensor(normal(4, 8, seed=n)).realize() for n in range(4)]
        first, second = Tensor(w).realize(), Tensor(w, "CUDA:1").realize()
        results = [(x @ first).to("CUDA:1") @ second for x in batches]
        Tensor.realize(*results)
        close(results[-1], normal(4, 8, seed=3) @ w @ w)

    with Context(**BACKENDS["CUDA"]):
        commands = [x for launch in last_plan(two_stages)[1] for x in launch.commands]

    def program_of(device):
        words = {KernelCall: "kernel", Start: "start", Wait: "wait"}
        own = (x for x in commands if isinstance(x, Start) or device in x.devices)
        return " ".join(words[type(x)] for x in own)

    assert program_of("CUDA") == "kernel start kernel start" + " kernel wait start" * 2
    assert program_of("CUDA:1").count("wait kernel") == 4


@pytest.mark.parametrize("axes", [{"dp": 3, "tp": 1}, {"dp": 2, "tp": 2}], ids=str)
def test_an_embeddings_gradient_travels_as_its_rows(axes):
    mesh = Mesh(devices(axes["dp"] * axes["tp"]), **axes)
    table = Tensor(normal(2000, 16)).shard(mesh, tp=1).detach().requires_grad_()
    tokens, factors = np.random.default_rng(0).integers(0, 30, (5, 8)), normal(5, 8, 16)
    inputs = [Tensor(x).shard(mesh, dp=0).realize(table) for x in (tokens, factors)]
    (gradient,) = (table[inputs[0]] * inputs[1]).sum().gradient(table)
    assert counted("bytes_moved", gradient) < 4 * factors.nbytes
    np.add.at(expected := np.zeros((2000, 16)), tokens, factors)
    close(gradient, expected)
    assert gradient.placement == table.placement


def test_host_devices_read_each_others_gradients_in_place():
    _, launches = one_step(devices(2, "LLVM"), "data", 2)
    swaps = [launch for launch in launches if launch.name == "all_reduce"]
    assert [(x.sent, x.commands) for x in swaps] == [(2 * WIDTH * WIDTH * 4, [])] * 2


@pytest.mark.parametrize("backend", ["LLVM", "CUDA"])
def test_a_source_that_is_updated_in_place_is_sent_first(backend):
    with Context(**BACKENDS[backend]):
        w, other = Tensor(normal(64)).realize(), devices(2)[1]

        @TinyJit
        def step():
            copy = w.to(other)
            w.assign(w + 1)
            return copy * 2

        for steps in range(4):
            close(step(), (normal(64) + np.float32(steps)) * 2)
