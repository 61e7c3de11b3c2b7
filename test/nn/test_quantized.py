"""Packed weights give the values of their blocks in every use, and stay packed."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

from minitensor import (
    Context,
    GlobalCounters,
    Tensor,
    TinyJit,
    Variable,
    autocast,
    codegen,
    dtypes,
    nn,
    parallel,
    scan,
)
from minitensor.backends.cpu.llvm import emit, llvm_binding
from minitensor.base.target import TARGETS, VPDPBUSD, VPMADDUBSW
from minitensor.codegen.loops.linearize import linearize
from minitensor.codegen.render import llvm
from minitensor.errors import CheckpointError, OptionError
from minitensor.mesh import Mesh, Shard
from minitensor.nn.packed import from_codes
from minitensor.nn.state import get_state_dict, load_state_dict, safe_load, safe_save
from minitensor.uop.kernel import joined
from minitensor.uop.node import capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort
from test.common import BACKENDS, close, devices, kernels_of, normal
from test.nn.quantized import TYPES, is_packed, packed, rounded_to_int8


def most_floats_stored(compute):
    """The size of the largest buffer of floats that any kernel of a computation touches."""
    nodes = toposort([store for kernel in kernels_of(compute) for store in kernel.stores])
    return max(capacity(x.shape) for x in nodes if x.op is Ops.POINTER and x.dtype.kind == "float")


@pytest.mark.parametrize("name", TYPES)
def test_each_type_in_products_and_lookups(name):
    weight, values = packed(name, 48, 512)
    for rows in (1, 20):
        close(Tensor(x := normal(rows, 512)) @ weight.T, x.astype(np.float64) @ values.T)
    close(Tensor(x := normal(2, 48)) @ weight, x.astype(np.float64) @ values)
    np.testing.assert_array_equal(weight[Tensor([47, 0, 17])].numpy(), values[[47, 0, 17]])
    assert is_packed(weight)


@pytest.mark.parametrize("shape", [(1, 64), (7, 96), (24, 32), (301, 64), (96,), (3, 32, 64)])
def test_shapes_that_fill_no_tile(shape):
    weight, values = packed("Q4_0", *shape)
    np.testing.assert_array_equal(weight.numpy(), values)
    turned, expected = (
        (weight.transpose(-1, -2), values.swapaxes(-1, -2)) if shape[1:] else (weight, values)
    )
    for rows in (1, 13):
        close(Tensor(x := normal(rows, shape[-1])) @ turned, x @ expected)
        if shape[1:]:
            close(Tensor(x := normal(rows, shape[-2])) @ weight, x @ values)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end(backend):
    with Context(**BACKENDS[backend], VERIFY=1):
        for name, rows in (("Q6_K", 1), ("Q4_0", 14)):
            weight, values = packed(name, 32, 256)
            close(Tensor(x := normal(rows, 256)) @ weight.T, x @ values.T)
            close(Tensor(x := normal(rows, 32)) @ weight, x @ values)
        np.testing.assert_array_equal(weight[Tensor([31, 2])].numpy(), values[[31, 2]])


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x @ w[16:48].T,
        lambda w, x: x @ w[5:30].T,
        lambda w, x: x[:, 32:] @ w[:, 32:].T,
        lambda w, x: x[:, 3:70] @ w[:, 3:70].T,
        lambda w, x: x[:, 16:80] @ w[:, 16:80].T,
        lambda w, x: x @ w.flip(0).T,
        lambda w, x: (w @ x.T).relu() + w.sum(1, keepdim=True),
        lambda w, x: (x @ w.T).reshape(-1, 4, 16).permute(1, 0, 2) * 2,
        lambda w, x: x @ w.reshape(4, 16, 96).transpose(1, 2),
        lambda w, x: x.reshape(-1, 3, 32).transpose(0, 1) @ w.reshape(64, 3, 32).permute(1, 2, 0),
        lambda w, x: w @ w.T,
        lambda w, x: (x[:, :32] @ w[24:56, 32:]).relu(),
    ],
)
@pytest.mark.parametrize("rows", [1, 14])
def test_views_of_a_weight(use, rows):
    (weight, values), x = packed("Q5_1", 64, 96), normal(rows, 96)
    close(use(weight, Tensor(x)), use(torch.tensor(values), torch.tensor(x)))


@pytest.mark.parametrize(
    ("bits", "group", "length", "zero"),
    [
        (4, 32, 64, None),
        (4, 16, 40, np.uint8),
        (8, 128, 256, np.uint8),
        (2, 64, 128, np.float32),
        (8, 5, 15, np.uint8),
        (4, 6, 12, np.float16),
    ],
)
def test_codes_with_scales_and_zero_points(bits, group, length, zero):
    rng, groups = np.random.default_rng(0), (32, -(-length // group))
    codes = rng.integers(0, 1 << bits, (32, length), np.uint8)
    scales, zeros = normal(*groups), zero and rng.uniform(0, 1 << bits, groups).astype(zero)
    points = np.full(groups, 1 << bits - 1) if zeros is None else zeros
    points, steps = (x.astype(np.float32).repeat(group, 1)[:, :length] for x in (points, scales))
    weight, values = from_codes(codes, scales, zeros, bits, group), (codes - points) * steps
    np.testing.assert_array_equal(weight.numpy(), values)
    for rows in (1, 13):
        close(Tensor(x := normal(rows, length)) @ weight.T, x @ values.T)


@pytest.mark.parametrize("name", TYPES)
def test_int8_rounds_the_other_operand_and_nothing_else(name):
    (weight, values), x = packed(name, 32, 256), normal(7, 256)
    x[0], x[1] = np.sign(x[0]), 0  # the largest sums, which must not saturate; and no scale
    with autocast(dtypes.int8):
        one, several, plain = (
            Tensor(x[:1]) @ weight.T,
            Tensor(x) @ weight.T,
            Tensor(x) @ Tensor(x).T,
        )
    close(one, rounded_to_int8(x[:1]) @ values.T)
    close(several, rounded_to_int8(x) @ values.T)
    close(plain, x @ x.T)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_int8_with_the_largest_codes(bits):
    codes = np.full((16, 64), (1 << bits) - 1, np.uint8)
    weight = from_codes(codes, np.ones(1, np.float32), np.zeros(1, np.uint8), bits, 32)
    with autocast(dtypes.int8):
        assert (Tensor.full((3, 64), -127.0) @ weight.T).numpy().max() == -127 * 64 * int(
            codes[0, 0]
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_int8_jitted_sharded_and_differentiated(backend):
    with Context(**BACKENDS[backend]):
        (weight, values), x, mesh = packed("Q4_0", 48, 64), normal(3, 64), devices(2)
        weight.shard_(mesh, 1)
        product, given = TinyJit(lambda x: x.linear(weight.T)), Tensor(x, mesh, requires_grad=True)
        for rounds in (False, True, False):
            with autocast(dtypes.int8, enabled=rounds):
                close(product(Tensor(x, mesh)), (rounded_to_int8(x) if rounds else x) @ values.T)
        with autocast(dtypes.int8):
            (given @ weight.T).sum().backward()
            close(Tensor(x[:, :48], mesh) @ weight, rounded_to_int8(x[:, :48]) @ values)
            assert np.isnan((Tensor(x * np.nan, mesh) @ weight.T).numpy()).all()
        close(given.grad, np.ones((3, 48)) @ values)


@pytest.mark.parametrize(("lanes", "dot"), [(8, VPDPBUSD), (16, VPDPBUSD), (16, VPMADDUBSW)])
def test_the_integer_dots_of_other_processors_compile(lanes, dot):
    weight = packed("Q4_0", 32, 64)[0]
    with autocast(dtypes.int8):
        kernels = kernels_of((Tensor(normal(4, 64)) @ weight.T).realize)
    target = dataclasses.replace(TARGETS["avx512" if lanes == 16 else "avx2"], dots=(dot,))
    loops = codegen.lower(*codegen.choose(kernels[-1], target, optimise=True), target)
    text = joined([llvm.render("product", linearize(loops.sink), target)])
    machine = llvm_binding().Target.from_triple("x86_64-unknown-linux-gnu")
    machine = machine.create_target_machine(cpu="znver4" if lanes == 16 else "alderlake")
    assert ("vpdpbusd" if dot is VPDPBUSD else "vpmaddubsw") in emit(
        text, machine, machine.emit_assembly
    )


def test_in_a_loop():
    (weight, values), x = packed("Q8_0", 64, 64), normal(2, 64)
    last = scan(lambda h, _: ((h @ weight.T).tanh(), None), given := Tensor(x), length=3)[0]
    (gradient,) = last.sum().gradient(given)
    assert most_floats_stored(lambda: last.realize(gradient)) < values.size
    expected = start = torch.tensor(x, requires_grad=True)
    for _ in range(3):
        expected = (expected @ torch.tensor(values).T).tanh()
    close(last, expected, 1e-3)
    close(gradient, torch.autograd.grad(expected.sum(), start)[0], 1e-3)


def test_sizes_that_keep_changing_compile_nothing_more():
    (weight, values), counts = packed("Q4_0", 32, 64), []
    for rows in range(33, 45):
        close(Tensor(x := normal(rows, 64)) @ weight.T, x @ values.T)
        counts.append(GlobalCounters.compile_count)
    assert counts[4] == counts[-1]


def test_reading_a_part_and_printing():
    weight, values = packed("Q5_0", 32, 64)
    assert weight.realize()[17, 40].item() == values[17, 40]
    assert str(weight) == str(Tensor(values)) and is_packed(weight)
    np.testing.assert_array_equal(torch.from_dlpack(weight), values)


def test_gradients_pass_through_and_no_kernel_stores_the_floats():
    (weight, values), x = packed("Q4_K", 128, 256), normal(5, 256)
    given, tokens = Tensor(x, requires_grad=True), Tensor([3, 5, 7, 11, 13])

    def step():
        with autocast(dtypes.bfloat16):
            (given @ weight.T).sum().realize(weight.half()[tokens])
        ((given + weight[tokens]) @ weight.T).square().sum().backward()
        given.grad.realize()

    assert most_floats_stored(step) < values.size // 8
    close(given.grad, 2 * (x + values[tokens.numpy()]) @ values.T @ values)
    assert weight.grad is None and is_packed(weight)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.assign(w * 2),
        lambda w: w.__imul__(2),
        lambda w: w.__setitem__(slice(None), w * 2),
        lambda w: w.__setitem__(Tensor.arange(16), w * 2),
    ],
)
def test_a_write_makes_it_plain(write, jitted):
    (weight, values), x = packed("Q8_0", 16, 32), normal(1, 32)
    product, before = TinyJit(lambda x: x @ weight.T), weight.detach()

    def change():
        write(weight)

    for _ in range(3):
        close(product(Tensor(x)), x @ values.T)
    (TinyJit(change) if jitted else change)()
    close(product(Tensor(x)), 2 * x @ values.T)
    assert not is_packed(weight.realize())
    np.testing.assert_array_equal(before.numpy(), values)


def test_jitted_with_any_number_of_rows_and_any_type():
    x, (first, values), (second, others) = (
        normal(40, 64),
        packed("Q8_0", 32, 64),
        packed("Q4_0", 32, 64),
    )
    product, rows = TinyJit(lambda x, w: ((x @ w.T).sum(0), w)), Variable("rows", 1, 40)
    for count in (40, 1, 7, 18):
        compiled = GlobalCounters.compile_count
        total, same = product(Tensor(x)[: rows.bind(count)], first)
        close(total, (x[:count] @ values.T).sum(0))
        assert is_packed(same) and (count == 40 or GlobalCounters.compile_count == compiled)
    close(product(Tensor(x)[: rows.bind(5)], second)[0], (x[:5] @ others.T).sum(0))


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(("count", "axis"), [(2, 0), (2, 1), (3, 0), (3, 1), (2, None), (5, 1)])
def test_sharded_it_stays_packed(count, axis, loaded):
    (weight, values), x, mesh = packed("Q4_0", 64, 128), normal(6, 128), devices(count)
    (weight.realize() if loaded else weight).shard_(mesh, axis).realize()
    assert is_packed(weight) and (axis is None or weight.placement == (Shard(axis),))
    np.testing.assert_array_equal(weight.numpy(), values)
    for split in (None, 0, 1):
        product = Tensor(x).shard(mesh, split) @ weight.T + Tensor(values[:, 0]).shard(mesh, 0)
        assert most_floats_stored(product.realize) <= x.size
        close(product, x @ values.T + values[:, 0])
    close(weight[Tensor([63, 1], mesh)], values[[63, 1]])
    back = weight.to(mesh[1]).realize()
    assert is_packed(back)
    np.testing.assert_array_equal(back.numpy(), values)


def test_on_a_mesh_of_two_axes():
    (weight, values), x = packed("Q8_0", 48, 96), normal(4, 96)
    mesh = Mesh(devices(4), dp=2, tp=2)
    for axes in ({"dp": 0, "tp": 1}, {"dp": 0, "tp": 0}, {"tp": 1}):
        weight.shard_(mesh, **axes)
        close(Tensor(x).shard(mesh, dp=0) @ weight.T, x @ values.T)
        assert is_packed(weight.realize())


class Adapted:
    def __init__(self, bits=4):
        Tensor.manual_seed(0)
        self.layers = [nn.Linear(128, 256), nn.Linear(256, 128)]
        nn.quantize(self.layers, bits)

    def __call__(self, x):
        return self.layers[1](self.layers[0](x).relu()).square().mean()


@pytest.mark.parametrize("how", ["fully_shard", "auto_shard", "recompute"])
def test_training_around_packed_weights_on_two_devices(how):
    model, x, mesh = Adapted(), normal(8, 128), devices(2)
    w1, b1, w2, b2 = (
        torch.tensor(p.numpy(), requires_grad=True) for p in get_state_dict(model).values()
    )
    (expected := ((torch.tensor(x) @ w1.T + b1).relu() @ w2.T + b2).square().mean()).backward()
    if how == "auto_shard":
        plan = parallel.auto_shard(model, model, Tensor(x), mesh=mesh, memory_limit=70_000)
        loss = plan.apply()(Tensor(x))
    else:
        parallel.fully_shard(model, mesh)
        loss = (parallel.recompute(model) if how == "recompute" else model)(
            Tensor(x).shard(mesh, 0)
        )
    first, second = model.layers
    assert most_floats_stored(lambda: loss.backward().realize(first.bias.grad)) <= 8 * 256
    close(loss, expected)
    close(first.bias.grad, b1.grad)
    assert is_packed(first.weight) and is_packed(second.weight)


@pytest.mark.parametrize(("bits", "error", "size"), [(8, 0.006, 34 / 32), (4, 0.075, 19 / 32)])
def test_quantize_is_close_and_small(bits, error, size):
    before = GlobalCounters.mem_used
    layer = nn.Linear(512, 256, bias=False)
    layer.weight.assign(values := normal(256, 512))
    assert nn.quantize(layer, bits) is layer
    assert GlobalCounters.mem_used - before <= size * values.size + 1024
    # llama.cpp's Q8_0 and Q4_0 have errors of 0.0054 and 0.086 on normal values.
    assert (layer.weight.numpy() - values).std() < error


@pytest.mark.parametrize("bits", [8, 4])
def test_quantize_of_awkward_weights(bits):
    model = {"odd": nn.Linear(4304, 2), "rows": nn.Linear(32, 4), "bad": nn.Linear(32, 1)}
    model |= {
        "conv": nn.Conv2d(2, 2, 3),
        "tied": model["rows"],
        "table": Tensor.ones(2, 32).detach(),
    }
    rows = np.array([[0], [1e-7], [-3e37], [1e-40]], np.float32).repeat(32, 1)
    model["rows"].weight.assign(rows)
    model["bad"].weight.assign(np.inf)
    with pytest.warns(UserWarning, match=r"odd.weight \(.*4304.*bad.weight \(it is not finite\)$"):
        nn.quantize(model, bits)
    assert [k for k, x in get_state_dict(model).items() if is_packed(x)] == [
        "rows.weight",
        "tied.weight",
    ]
    np.testing.assert_allclose(model["rows"].weight.numpy(), rows, rtol=0.01, atol=1e-38)
    assert np.isfinite(model["odd"](Tensor.ones(4304)).numpy()).all()


@pytest.mark.parametrize(
    "options", [{"bits": 3}, {"bits": 8.0}, {"group": 0}, {"bits": 4, "group": 3}]
)
def test_quantize_refuses_bad_options(options):
    with pytest.raises(OptionError, match="quantize"):
        nn.quantize(nn.Linear(32, 4), **options)


def test_a_model_that_is_too_large_can_be_counted_on_null():
    with Context(DEV="NULL"):
        layer = nn.Linear(1 << 17, 1 << 17, bias=False)
        layer.weight.shard_(devices(4), 0)
        before = GlobalCounters.mem_used
        nn.quantize(layer, bits=4)
        assert GlobalCounters.mem_used - before == (1 << 34) * 19 // 32


def test_quantize_keeps_dtype_and_placement():
    layer, mesh = nn.Linear(64, 32, bias=False), devices(2)
    layer.weight.replace(layer.weight.bfloat16()).shard_(mesh, 1)
    values = layer.weight.numpy()
    weight = nn.quantize(layer).weight
    assert (weight.dtype, weight.placement, is_packed(weight)) == (
        dtypes.bfloat16,
        (Shard(1),),
        True,
    )
    close(layer(Tensor(x := normal(2, 64), mesh)), x @ values.T, 0.02)


def test_a_state_dict_is_saved_and_loaded_packed(tmp_path):
    model, path, x = Adapted(), tmp_path / "model.safetensors", normal(2, 128)
    model.extra, values = packed("Q6_K", 301, 256)
    expected = model(Tensor(x)).item()
    for tensor in get_state_dict(model).values():
        tensor.shard_(devices(3), 0)
    safe_save(get_state_dict(model), path)
    assert path.stat().st_size < 19 / 32 * 2 * 128 * 256 + 0.83 * values.size + 4000

    other = Adapted(bits=8)
    other.extra = Tensor.zeros(301, 256, requires_grad=True).shard_(devices(2), 1)
    load_state_dict(other, safe_load(path))
    assert other(Tensor(x)).item() == expected
    assert is_packed(other.extra) and is_packed(other.layers[0].weight)
    assert other.extra.placement == (Shard(1),) and not other.extra.requires_grad
    np.testing.assert_array_equal(other.extra.numpy(), values)

    path.write_bytes(path.read_bytes().replace(b"Q6_K", b"Q5_K"))
    with pytest.raises(CheckpointError, match="'extra' does not hold the blocks"):
        safe_load(path)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_stay_packed(duplicate):
    weight, values = packed("Q4_1", 16, 64)
    again = duplicate(weight)
    assert is_packed(again)
    np.testing.assert_array_equal(again.numpy(), values)
