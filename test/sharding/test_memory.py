"""`fully_shard` and `recompute`: one device's results, in less memory."""

import copy
import gc

import numpy as np
import pytest
from models import CNN, GPT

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
)
from minitensor.errors import ShardingError
from minitensor.parallel import fully_shard, recompute
from minitensor.runtime.backend import overlaps
from test.common import close, counted, devices, normal


def trained(build, place, batch, steps=4):
    """The losses with AdamW, the most memory of a device, and the bytes moved in the last step."""
    gc.collect()
    before = GlobalCounters.mem_used_per_device.copy()
    Tensor.manual_seed(0)
    model = build()
    opt = nn.optim.AdamW(nn.state.get_parameters(model), 1e-3)
    place(model)

    @TinyJit
    @Tensor.train()
    def step(x):
        opt.zero_grad()
        loss = x.sequential(model).square().mean().backward()
        opt.step()
        return loss

    losses = []
    for _ in range(steps):
        GlobalCounters.reset()
        losses.append(step(batch).item())
    peak = max(n - before.get(name, 0) for name, n in GlobalCounters.mem_peak_per_device.items())
    return losses, peak, GlobalCounters.bytes_moved


def copied(where):
    return lambda model: [weight.to_(where) for weight in nn.state.get_parameters(model)]


def eight_layers():
    return [part for _ in range(8) for part in (nn.Linear(256, 256), Tensor.tanh)]


def test_one_devices_losses_in_a_fraction_of_data_parallels_memory():
    four, x = devices(4), Tensor(normal(8, 256))
    expected, _, _ = trained(eight_layers, lambda model: None, x)
    _, whole, _ = trained(eight_layers, copied(four), x.shard(four, 0))
    losses, peak, moved = trained(eight_layers, lambda m: fully_shard(m, four), x.shard(four, 0))
    close(losses, expected)
    assert peak < 0.4 * whole
    # Two gathers and a reduce-scatter, and the first layer's input needs no gradient.
    weights = 8 * 256 * 256 * 4
    assert moved == pytest.approx(3 * weights * (3 - 1 / 8), rel=0.01)

    def halved(model):
        fully_shard(model, four, param_dtype=dtypes.bfloat16)

    losses, _, moved = trained(eight_layers, halved, x.shard(four, 0))
    close(losses, expected, 2e-2)
    assert moved == pytest.approx(3 * weights * (2 - 1 / 16), rel=0.01)


def test_a_weight_that_comes_first_in_its_product_is_gathered_late_too():
    class Layer:
        def __init__(self):
            self.weight = Tensor.randn(256, 256, requires_grad=True)

        def __call__(self, x):
            return (self.weight @ x.T).T.tanh()

    x = Tensor(normal(8, 256)).shard(devices(4), 0)
    _, peak, _ = trained(
        lambda: [Layer() for _ in range(8)], lambda m: fully_shard(m, devices(4)), x
    )
    # The next weight, and one gradient as it is sent and as it arrives.
    in_flight = 3 if overlaps(devices(4)[0]) else 0
    assert peak < (8 + 4 + in_flight) * 256 * 256 * 4


def test_fully_shard_inside_a_jitted_function_lasts():
    layer = nn.Linear(4, 6)
    TinyJit(lambda: fully_shard(layer, devices(2)) and None)()
    assert layer.weight.placement == (Shard(0),)
    assert layer(Tensor.ones(4)).placement == (Replicate(),)


def gpt_losses(mesh, shard, accumulations=2):
    Tensor.manual_seed(0)
    model = GPT(11, 6, 12, 2, 2)
    model.head.weight = model.tokens.weight
    weights = nn.state.get_parameters(model)
    opt = nn.optim.AdamW(weights, 1e-2)
    copied(mesh)(model)
    shard(model)

    @TinyJit
    def step(batches):
        opt.zero_grad()
        for tokens in batches:
            loss = model(tokens).sparse_categorical_crossentropy(tokens).backward()
        norm = nn.optim.clip_grad_norm_(weights, 0.5)
        opt.step()
        return loss, norm

    data = np.random.default_rng(0).integers(0, 11, (4, accumulations, 5, 6))
    found = [step([Tensor(x).shard(mesh, dp=0) for x in batches]) for batches in data]
    return [[x.item() for x in pair] for pair in found], model, opt


def test_with_tensor_parallelism_accumulation_clipping_and_recomputation():
    mesh = Mesh(devices(4), dp=2, tp=2)

    def shard(model):
        model.split_weights(mesh, "tp")
        model.blocks[0] = recompute(model.blocks[0])
        fully_shard(model, mesh, "dp")

    losses, model, opt = gpt_losses(mesh, shard)
    expected, plain, _ = gpt_losses(Mesh(devices(1), dp=1), lambda model: None)
    close(losses, expected, 1e-4)
    assert list(nn.state.get_state_dict(model)) == list(nn.state.get_state_dict(plain))
    up = model.blocks[0].up.weight
    assert (
        up.placement == up.grad.placement == dict(zip(opt.params, opt.m, strict=True))[up].placement
    )
    assert (up.placement, model.norm.bias.placement) == (
        (Shard(1), Shard(0)),
        (Shard(0), Replicate()),
    )


def test_batchnorm_uneven_parts_and_autocast():
    def losses(where):
        batch = Tensor(normal(5, 1, 28, 28)).shard(where, 0)
        with autocast():
            return trained(
                lambda: [CNN()], lambda m: fully_shard(m, where, None, "bfloat16"), batch
            )[0]

    close(losses(devices(3)), losses(devices(1)), 2e-2)


def test_reads_and_updates_by_hand_keep_the_full_precision(tmp_path):
    values = normal(4, 6)
    w = Tensor(values, requires_grad=True)
    fully_shard([w], devices(2), param_dtype=dtypes.bfloat16)
    w.realize()
    assert counted("bytes_moved", w * 1) == values.size * 2
    w.assign(w - 0.25)
    with Tensor.no_grad():
        w -= 0.25
        w[1:3, 2] = w.detach()[1:3, 2]
    nn.state.safe_save({"w": w}, tmp_path / "w")
    nn.state.load_state_dict({"w": w}, nn.state.safe_load(tmp_path / "w"))
    for same in (
        w,
        w.detach(),
        w.clone(),
        copy.deepcopy(w),
        w.to(devices(1)),
        w.shards[0].to(w.device[1]).cat(w.shards[1]),
    ):
        close(same, values - 0.25 - 0.25, 0)
    assert (w.dtype, w.placement, (w + 0).placement) == (
        dtypes.float32,
        (Shard(0),),
        (Replicate(),),
    )
    assert (w.shard_(devices(2), 1) + 0).placement == (Shard(1),)


def test_a_frozen_table_is_not_rounded():
    angles = Tensor(normal(4, 6) * 1000, requires_grad=False)
    close(fully_shard([angles], devices(2), None, "bfloat16")[0] + 0, normal(4, 6) * 1000, 0)


def test_fully_shard_refuses_what_it_cannot_do():
    layer = nn.Linear(2, 2)
    with pytest.raises(ShardingError, match="no axis named 'dp'"):
        fully_shard(layer, devices(2), "dp")
    with pytest.raises(ShardingError, match="has no tensors"):
        fully_shard(object(), devices(2))
    layer.bias.shard_(devices(2), 0)
    with pytest.raises(ShardingError, match="bias is split over"):
        fully_shard(layer, Mesh(devices(4), dp=2, tp=2), "dp")
    assert layer.weight.placement == (Replicate(),)


def test_recomputing_halves_a_deep_gpts_activations_with_the_same_gradients():
    def gradients(wrap):
        Tensor.manual_seed(0)
        model, tokens = GPT(16, 32, 32, 2, 12), Tensor.randint(16, 32, high=16)
        weights = nn.state.get_parameters(model)
        tokens.realize(*weights)
        model.blocks = [
            wrap(lambda x, block=block: block(x).dropout(0.1)) for block in model.blocks
        ]
        GlobalCounters.reset()
        with Tensor.train():
            model(tokens).sparse_categorical_crossentropy(tokens).backward().realize()
        device = tokens.device
        held = (
            GlobalCounters.mem_peak_per_device[device] - GlobalCounters.mem_used_per_device[device]
        )
        return np.concatenate([weight.grad.numpy().ravel() for weight in weights]), held

    (expected, whole), (actual, less) = gradients(lambda f: f), gradients(recompute)
    close(actual, expected)
    assert less < whole / 4


@pytest.mark.parametrize("noopt", [0, 1])
def test_recompute_with_several_results_nesting_and_second_derivatives(make, noopt):
    def gradients(wrap):
        x, w = make(normal(6, 5)).requires_grad_(), make(normal(5, 5)).requires_grad_()
        norm, inner = nn.BatchNorm(5, affine=False), wrap(lambda x: (x @ w).sin())

        @wrap
        def outer(pair, *, scale):
            y = inner(norm(pair[0]) * scale)
            return {"a": y.exp(), "b": (inner(y) * pair[1], 7)}

        with Tensor.train():
            out = outer([x, x.cos()], scale=2)
        first = (out["a"] * out["b"][0] * out["b"][1]).sum().gradient(x, w)
        return [*first, first[0].square().sum().gradient(w)[0], norm.running_mean]

    with Context(NOOPT=noopt):
        for actual, expected in zip(gradients(recompute), gradients(lambda f: f), strict=True):
            close(actual, expected, 1e-4)
