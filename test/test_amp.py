"""`autocast` and `GradScaler`, against PyTorch where it has the same."""

import numpy as np
import pytest
import torch
from models import GPT

from minitensor import Context, GlobalCounters, Tensor, TinyJit, amp, autocast, dtypes, nn
from minitensor.errors import DTypeError, MinitensorError
from test.common import close, devices, normal

LOW = [dtypes.bfloat16, dtypes.float16]


@pytest.mark.parametrize("low", LOW)
def test_each_kind_of_op_gets_its_dtype(low):
    x, image = Tensor(normal(4, 4)), Tensor(normal(1, 2, 4, 4))
    with autocast(low):
        y = x @ x
        products = [y, x.dot(x), x.linear(x, x[0]), Tensor.einsum("ij,jk", x, x), normal(4, 4) @ x]
        products += [image.conv2d(image), x.scaled_dot_product_attention(x, x), y.gelu(), y + y]
        products += [x.sequential([nn.Linear(4, 4)]), y.cat(y)]
        delicate = [y.exp(), y**2, 2**y, y.softmax(), y.sum(), y.cumsum(0), y.layernorm(), y.cat(x)]
        delicate += [
            y.cross_entropy(Tensor([0, 1, 2, 3])),
            nn.RMSNorm(4, elementwise_affine=False)(y),
        ]
        delicate += [x.qr()[0], x.matmul(x, dtype=dtypes.float32)]
        untouched = [(x.double() @ x.double()).dtype, (x.int() @ x.int()).dtype]
        with autocast(enabled=False):
            delicate.append(x @ x)
    assert {result.dtype for result in products} == {low}
    assert {result.dtype for result in [*delicate, x @ x]} == {dtypes.float32}
    assert untouched == [dtypes.float64, dtypes.int32]
    close(delicate[-3], x.qr()[0], 0)


def test_values_and_gradients_follow_pytorch(make):
    arrays = normal(6, 40), normal(40, 30), normal(30)
    twins = [torch.tensor(array, requires_grad=True) for array in arrays]
    with torch.autocast("cpu"):
        expected = (
            torch.nn.functional.linear(twins[0], twins[1].T, twins[2]).tanh().float().square()
        )
    expected.sum().backward()
    x, w, b = ours = [make(array).requires_grad_() for array in arrays]
    with autocast():
        actual = x.linear(w, b).tanh() ** 2
    actual.sum().backward()
    close(actual, expected, 2e-2)
    for tensor, twin in zip(ours, twins, strict=True):
        assert tensor.grad.dtype is dtypes.float32
        close(tensor.grad, twin.grad, 3e-2)


@pytest.mark.parametrize("low", LOW)
@pytest.mark.parametrize("depth", [2, 37, 38, 2200])
def test_products_of_16_bit_operands_add_up_in_float32(low, depth):
    a, b = (Tensor(normal(*shape)).cast(low).realize() for shape in [(depth, 21), (depth, 50)])
    rows, columns = a.T.contiguous().realize(), b.T.contiguous().realize()
    expected = a.float().numpy().astype(np.float64).T @ b.float().numpy()
    for left in (a.T, rows):
        for right in (b, columns.T):
            close(left.matmul(right, dtype=dtypes.float32), expected)


@pytest.mark.parametrize("low", LOW)
def test_convolutions_and_attention_read_16_bit_operands(low):
    def results():
        shapes = [(2, 6, 9, 10), (20, 6, 3, 3)]
        x, w = (Tensor(normal(*shape), requires_grad=True) for shape in shapes)
        with autocast(low):
            y = x.conv2d(w, padding=1).conv2d(w.transpose(0, 1), stride=2).flatten(2)
            z = (y / 40).scaled_dot_product_attention(y / 40, y, is_causal=True)
        return [z.float(), *z.float().square().sum().gradient(x, w)]

    with Context(NOOPT=1):
        expected = [result.numpy() for result in results()]
    for actual, wanted in zip(results(), expected, strict=True):
        close(actual, wanted, 2e-2)


def test_a_weight_updated_or_first_used_without_gradients(make):
    w, x = make([[1.0], [2.0]]).requires_grad_(), make([[3.0, 4.0]])
    with autocast():
        with Tensor.no_grad():
            assert (x @ w).item() == 11
        w.assign(w * 2)
        assert (x @ w).sum().backward().item() == 22
    assert (w.grad.dtype, w.grad.tolist()) == (dtypes.float32, [[3], [4]])


def test_a_back_end_overrides_single_entries():
    square = TinyJit(lambda x: x @ x)
    here, there = Tensor(normal(3, 3)), Tensor(normal(3, 3), "NULL")
    with autocast():
        assert [square(there).dtype for _ in range(3)] == [dtypes.bfloat16] * 3
        amp.override("null:1", matmul="float32", relu="low")
        try:
            assert amp.policy("NULL") == {**amp.policy("CL"), "matmul": "float32", "relu": "low"}
            found = [square(there).dtype, there.relu().dtype, square(here).dtype]
        finally:
            amp.override("NULL", matmul=None, relu=None)
    assert found == [dtypes.float32, dtypes.bfloat16, dtypes.bfloat16]
    assert amp.policy("NULL") == amp.policy("CPU") and square(here).dtype is dtypes.float32


def test_bad_arguments():
    for call, words in [
        (lambda: autocast(dtypes.float32), "bfloat16 or float16"),
        (lambda: autocast(print), "brackets"),
        (lambda: amp.override("CL", conv4d="low"), "no op 'conv4d'"),
        (lambda: amp.override("CL", conv2d="half"), "not 'half'"),
        (lambda: amp.GradScaler().step(3), "needs an optimizer"),
    ]:
        with pytest.raises(DTypeError, match=words):
            call()
    with pytest.raises(MinitensorError, match="no gradient"):
        amp.GradScaler().step(nn.optim.SGD([Tensor([1.0])]))


@pytest.mark.parametrize("jit", [0, 1])
@pytest.mark.parametrize("clips", [False, True])
def test_the_scaler_follows_pytorchs_when_one_shard_overflows(make, jit, clips):
    start = normal(4, 3)
    w, twin = make(start).requires_grad_(), torch.tensor(start, requires_grad=True)
    opt, twin_opt = nn.optim.AdamW([w], 0.1), torch.optim.AdamW([twin], 0.1)
    scaler = amp.GradScaler(growth_interval=3)
    twin_scaler = torch.amp.GradScaler("cpu", growth_interval=3)

    @TinyJit
    def step(x):
        opt.zero_grad()
        scaler.scale((w * w * x).sum()).backward()
        if clips:
            scaler.unscale_(opt)
            nn.optim.clip_grad_norm_([w], 1.0)
        scaler.step(opt)
        scaler.update()

    for number in range(12):
        x = normal(4, 3, seed=number)
        x[3, 2] = {4: np.inf, 5: np.nan, 9: 1e36}.get(number, 1)
        with Context(JIT=jit):
            step(make(x))
        twin_opt.zero_grad()
        twin_scaler.scale((twin * twin * torch.tensor(x)).sum()).backward()
        if clips:
            twin_scaler.unscale_(twin_opt)
            torch.nn.utils.clip_grad_norm_([twin], 1.0)
        twin_scaler.step(twin_opt)
        twin_scaler.update()
        assert scaler.get_scale() == twin_scaler.get_scale()
        close(w, twin)
    assert opt.steps.tolist() == [9]


def test_gradients_are_unscaled_once_and_an_overflow_is_remembered():
    a, b = (Tensor([1.0], requires_grad=True) for _ in range(2))
    group, scaler = (
        nn.optim.OptimizerGroup(*(nn.optim.SGD([x], 0.25) for x in (a, b))),
        amp.GradScaler(),
    )
    for expected in (0.5, 0.0):  # with no update() in between
        group.zero_grad()
        scaler.scale((a + b).sum()).backward()
        scaler.unscale_(group[0])
        scaler.step(group)
        scaler.step(group)
        assert a.item() == b.item() == expected
    group.zero_grad()
    scaler.scale(a.half().sum() * 2).backward()
    scaler.unscale_(group)
    a.grad.assign(a.grad.clamp(-1, 1))
    scaler.step(group[0])
    scaler.update()
    assert (a.item(), scaler.get_scale()) == (0, 32768)


def test_a_scaler_resumes_from_its_state_dict(tmp_path):
    w, scaler = (
        Tensor([1.0, 2.0]).shard_(devices(2), 0).requires_grad_(),
        amp.GradScaler(8, 2, 0.5, 2),
    )
    opt = nn.optim.SGD([w])

    def step(scaler):
        opt.zero_grad()
        scaler.scale(w.sum()).backward()
        scaler.step(opt)
        scaler.update()
        return scaler.get_scale()

    assert [step(scaler) for _ in range(3)] == [8, 16, 16]
    nn.state.safe_save(nn.state.get_state_dict(scaler), tmp_path / "scaler")
    resumed = amp.GradScaler(growth_interval=2)
    nn.state.load_state_dict(resumed, nn.state.safe_load(tmp_path / "scaler"))
    assert step(resumed) == 32


def test_bfloat16_saves_a_quarter_of_the_benchmarks_memory():
    def peak(enabled):
        with Context(DEV="NULL"):
            before = GlobalCounters.mem_used_per_device.get("NULL", 0)
            model, tokens = GPT(4096, 128, 256, 4, 4), Tensor.randint(64, 128).realize()
            opt = nn.optim.AdamW(nn.state.get_parameters(model))
            GlobalCounters.reset()
            with autocast(enabled=enabled):
                model(tokens).sparse_categorical_crossentropy(tokens).backward()
            opt.step()
            return GlobalCounters.mem_peak_per_device["NULL"] - before

    assert peak(True) <= 0.75 * peak(False)
