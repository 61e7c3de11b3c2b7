"""Sharding never changes a program's answer, and never makes it raise."""

import os
import random

import numpy as np
import pytest

from minitensor import Mesh, Partial, Replicate, Shard, Tensor, TinyJit, nn
from minitensor.base.mesh import Sharding
from minitensor.errors import ShardingError
from minitensor.uop import tensors
from test import programs
from test.common import close, devices, normal

MESHES = [Mesh(devices(n), a=n) for n in range(1, 6)]
MESHES += [Mesh(devices(4), a=2, b=2), Mesh(devices(6), a=2, b=3)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 140))))
def test_random_programs_give_the_one_device_values_and_gradients(seed):
    mesh, rng = MESHES[seed % len(MESHES)], random.Random(-seed)

    def place(x):
        return x.shard(mesh, **{name: rng.choice([None, *range(x.ndim)]) for name in mesh.names})

    programs.assert_same(programs.run(seed, place), programs.run(seed))


@pytest.mark.parametrize("seed", range(40))
def test_resharding_between_any_placements_and_device_sets(seed):
    rng = random.Random(seed)
    array = normal(*(rng.choice([0, 1, 2, 5, 7, 12]) for _ in range(3)))
    x = Tensor(array)
    for _ in range(4):
        shape = rng.choice(MESHES).shape
        if rng.random() < 0.5 or "mesh" not in locals():
            mesh = Mesh(
                rng.sample(devices(8), int(np.prod(shape))), **dict(zip("ab", shape, strict=False))
            )
        placements = [
            rng.choice([Replicate(), Partial(), *map(Shard, range(3))]) for _ in mesh.shape
        ]
        x = Tensor(tensors.reshard(x.uop, Sharding.even(mesh, placements, x.shape)))
    close(x, array, 0)
    sharding = Sharding.even(mesh, x.placement, x.shape)
    for rank, part in enumerate(x.shards):
        assert part.device == mesh.devices[rank]
        close(part, array[tuple(slice(at, at + n) for at, n in sharding.box(x.shape, rank))], 0)


def test_uneven_and_empty_shards():
    assert Tensor([1.0, 2.0, 9.0]).shard(devices(2), 0).mean().item() == 4
    x = Tensor([-1.0, -2.0, -9.0]).shard(devices(4), 0)
    assert [part.shape for part in x.shards] == [(1,), (1,), (1,), (0,)]
    assert [x.mean().item(), x.max().item(), x.min().item(), x.prod().item()] == [-4, -1, -9, -18]
    assert (x.sum() * Tensor([float("inf")]).to(x.device)).item() == float("-inf")


def test_a_partial_sum_is_finished_before_what_is_not_linear():
    assert (Tensor.ones(8).shard(devices(4), 0).sum() + 1).item() == 9
    assert Tensor([0.6, 0.6]).shard(devices(2), 0).sum().cast("int32").item() == 1
    assert (Tensor([1e10, -1e10]).shard(devices(2), 0).sum() * 1e30).item() == 0


@pytest.mark.parametrize("jit", [lambda function: function, TinyJit])
@pytest.mark.parametrize("copy", [Tensor.to_, Tensor.to])
def test_a_copied_weight_gets_the_whole_gradient(copy, jit):
    w = copy(Tensor([1.0], requires_grad=True), devices(2))
    jit(lambda x: (w * x).sum().backward())(Tensor([1.0, 2.0, 3.0, 4.0]).shard(devices(2), 0))
    assert [part.tolist() for part in w.grad.shards] == [[10], [10]]
    assert (w.grad.device, w.grad.placement) == (w.device, (Replicate(),))


def test_gradients_return_through_to_and_shards():
    w = Tensor([1.0, 2.0, 3.0], requires_grad=True)
    (w.shard(devices(2), 0) * 2).shards[1].sum().backward()
    assert (w.grad.tolist(), w.grad.device) == ([0, 0, 2], w.device)


def test_the_learning_rate_follows_the_parameters():
    w = Tensor([1.0, 2.0, 3.0])
    optimizer = nn.optim.Adam([w], 0.5)
    w.shard_(devices(2), 0)
    assert (optimizer.lr * w).tolist() == [0.5, 1, 1.5]
    w.sum().backward()
    optimizer.step()
    close(w, [0.5, 1.5, 2.5])
    assert w.placement == optimizer.m[0].placement == (Shard(0),)


def test_batchnorm_dropout_and_random_weights_do_not_depend_on_the_device_count():
    def train(count):
        Tensor.manual_seed(5)
        model = [nn.Linear(6, 5), nn.BatchNorm(5), lambda x: x.dropout(0.3), nn.Linear(5, 1)]
        for weight in nn.state.get_parameters(model):
            weight.shard_(devices(count), 0 if weight.ndim == 2 else None)
        optimizer = nn.optim.SGD(nn.state.get_parameters(model), 0.1)

        @TinyJit
        @Tensor.train()
        def step(x):
            optimizer.zero_grad()
            loss = x.sequential(model).square().mean().backward()
            optimizer.step()
            return loss

        losses = [
            step(Tensor(normal(7, 6, seed=n)).shard(devices(count), 0)).item() for n in range(4)
        ]
        return [*losses, *model[1].running_var.tolist()]

    for count in (2, 3):
        close(train(count), train(1))


def test_mistakes_name_their_cause():
    x, mesh = Tensor.ones(4, 4), Mesh(devices(4), dp=2, tp=2)
    for mistake, words in [
        (lambda: Mesh(devices(4), dp=3), "4 devices do not fill"),
        (lambda: x.shard(("LLVM", "LLVM:0")), "each device once"),
        (lambda: x.shard(("LLVM", "NULL")), "mix back ends"),
        (lambda: x.shard(mesh, pp=0), "no axis named 'pp'"),
        (lambda: x.shard(devices(2), axis=2), "no axis 2"),
    ]:
        with pytest.raises(ShardingError, match=words):
            mistake()


@pytest.mark.parametrize("term", [lambda x: x.sum(0), lambda x: x[[4]].sum(0)], ids=["sum", "row"])
def test_zeros_plus_a_small_partial_sum_is_still_reduced(term):
    values = normal(5, 3)
    total = Tensor.zeros(3) + term(Tensor(values).shard(devices(2), axis=0))
    close(total.abs(), np.abs(term(values)))
