"""Sharding saves what it should, by the counters."""

import gc
import math

import pytest

from minitensor import Context, GlobalCounters, Mesh, Partial, Replicate, Shard, Tensor, nn
from minitensor.base.mesh import to_mesh
from minitensor.errors import DeviceError
from minitensor.sharding.costs import CostModel, Link, bytes_sent
from minitensor.sharding.placement import sharding_of
from test.common import close, counted, devices, forgetting_everything, normal


def on(count, axis, *shape):
    return Tensor(normal(*shape)).shard(devices(count), axis).realize()


def collectives(capsys, *tensors):
    capsys.readouterr()
    with Context(DEBUG=2):
        Tensor.realize(*tensors)
    return [
        line.split()[1] for line in capsys.readouterr().err.splitlines() if "bytes sent" in line
    ]


def test_local_work_moves_nothing():
    x, w = on(3, 0, 7, 4, 8), on(3, None, 8, 5)
    for result in (
        x.exp() * x + Tensor.arange(8),
        x @ w,
        x.reshape(28, 8).softmax(),
        w.shard(devices(3), 1),
    ):
        assert counted("bytes_moved", result) == 0
    for made in (Tensor.empty(16, 16), Tensor.randn(16, 16), nn.Linear(16, 16).weight.detach()):
        assert counted("bytes_moved", made.shard(devices(3), 0)) == 0


@pytest.mark.parametrize("count", [2, 3, 4])
def test_collectives_move_the_least(count):
    x, size = on(count, 0, 12, 24), 12 * 24 * 4
    assert counted("bytes_moved", x.to(devices(count))) == (count - 1) * size
    assert counted("bytes_moved", x.shard(devices(count), 1)) == (count - 1) * size // count
    assert counted("bytes_moved", x.to(devices(1))) == (count - 1) * size // count
    assert counted("bytes_moved", x.sum(0)) == 2 * (count - 1) * 24 * 4
    assert counted("bytes_moved", x.sum(0).shard(devices(count), 0)) == (count - 1) * 24 * 4


def test_a_column_then_row_split_mlp_needs_one_all_reduce(capsys):
    x, up, bias, down = on(4, None, 6, 16), on(4, 1, 16, 64), on(4, 0, 64), on(4, 0, 64, 16)
    y = x + (x @ up + bias).gelu() @ down
    assert collectives(capsys, y.layernorm()) == ["reduce_scatter", "all_gather"]


def test_small_gradients_share_one_all_reduce(capsys):
    model = [layer for _ in range(3) for layer in (nn.Linear(8, 8), Tensor.tanh)]
    weights = [weight.to_(devices(2)) for weight in nn.state.get_parameters(model)]
    loss = on(2, 0, 6, 8).sequential(model).square().mean().backward()
    assert collectives(capsys, loss, *(w.grad for w in weights)) == ["reduce_scatter", "all_gather"]


def test_batchnorm_exchanges_only_its_statistics():
    norm, x = nn.BatchNorm(4), on(2, 0, 8, 4, 32, 32).requires_grad_()
    Tensor.realize(*(weight.to_(devices(2)) for weight in nn.state.get_parameters(norm)))
    with Tensor.train():
        loss = norm(x).relu().max_pool2d().square().mean().backward()
    assert counted("bytes_moved", loss) < 1000


def test_each_device_holds_its_share():
    gc.collect()
    before = dict(GlobalCounters.mem_used_per_device)
    x = Tensor.rand(64, 100).shard(devices(4, "CPU"), 0).realize()
    grown = {
        name: GlobalCounters.mem_used_per_device[name] - before.get(name, 0) for name in x.device
    }
    assert grown == dict.fromkeys(("CPU", "CPU:1", "CPU:2", "CPU:3"), 6400)


def test_even_shards_compile_the_same_number_of_kernels():
    def compiled(count):
        x, w = on(count, 0, 64, 24), on(count, None, 24, 16).requires_grad_()
        with forgetting_everything():
            return counted("compile_count", (x @ w).tanh().mean().backward())

    assert compiled(2) == compiled(8) > 0


def test_replicating_is_reported(capsys):
    with Context(DEBUG=1):
        close(on(2, 0, 9).flip(0), normal(9)[::-1])
    assert "FLIP of (9,) has no rule for S(0), so it is replicated" in capsys.readouterr().err


def test_null_devices_count_and_run_nothing():
    mesh = Mesh(devices(64, "NULL"), dp=8, tp=8)
    side = 1 << 18  # 275 GB each
    a, b = (
        Tensor.empty(side, side).shard(mesh, dp=0, tp=1),
        Tensor.empty(side, side).shard(mesh, tp=0),
    )
    Tensor.realize(a, b)
    GlobalCounters.reset()
    product = (a @ b).shard(mesh, dp=0, tp=1).realize()
    assert GlobalCounters.global_ops == pytest.approx(2 * side**3, rel=1e-3)
    assert (GlobalCounters.compile_count, GlobalCounters.bytes_moved) == (0, 7 * side * side * 4)
    assert GlobalCounters.mem_peak_per_device["NULL:63"] > side * side * 4 // 8
    assert product.placement == (Shard(0), Shard(1))
    with pytest.raises(DeviceError, match="holds no values"):
        product.sum().item()


@pytest.mark.parametrize("before", [Replicate(), Shard(0), Partial("sum")], ids=str)
@pytest.mark.parametrize("after", [Replicate(), Shard(1)], ids=str)
def test_the_cost_model_counts_the_bytes_that_a_resharding_sends(before, after):
    if isinstance(before, Partial):
        x = on(4, 1, 16, 8) @ on(4, 0, 8, 16)
    else:
        x = on(4, getattr(before, "dim", None), 16, 16)
    assert sharding_of(x.uop).placements == (before,)
    moved = counted("bytes_moved", x.shard(devices(4), getattr(after, "dim", None)))
    assert moved == bytes_sent(before, after, 4) * 16 * 16 * 4
    # With links of a byte a second and nothing else to wait for, seconds are one device's bytes.
    costs = CostModel(to_mesh(devices(4)), math.inf, math.inf, [Link(1, 0)])
    assert costs.reshard((16, 16), 4, (before,), (after,)) == moved / 4
