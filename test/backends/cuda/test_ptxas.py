"""ptxas assembles the examples' kernels, at their real sizes, with every value in a register.

The examples run on NULL devices that stand for an A100 or an H100, and read zeros from them.
"""

import functools
import importlib
import inspect
import re
import sys
from unittest import mock

import numpy as np
import pytest
from custom_kernel import matmul
from PIL import Image

from minitensor import Context, Tensor, codegen, nn
from minitensor.backends.cuda.nvptx import to_ptx
from minitensor.base.target import GPU_TARGETS
from minitensor.codegen.loops.linearize import linearize
from minitensor.codegen.render.ptx import render
from minitensor.dtype import to_numpy
from minitensor.runtime.storage import Storage
from minitensor.schedule import passes
from minitensor.uop.kernel import Kernel, KernelKind
from test.backends.cuda import ptxas
from test.common import forgetting_everything

pytestmark = pytest.mark.parametrize("gpu", GPU_TARGETS)


def kernels_for(gpu, function):
    create_schedule, steps = passes.create_schedule, []

    def noting(*arguments):
        steps.extend((schedule := create_schedule(*arguments)).steps)
        return schedule

    def zeros(storage):
        return np.zeros(storage.spec.shape, to_numpy(storage.spec.dtype))

    with (
        Context(DEV="NULL", NULL_TARGET=gpu),
        forgetting_everything(),
        mock.patch.object(passes, "create_schedule", noting),
        mock.patch.object(Storage, "numpy", zeros),
    ):
        function()
    return list(dict.fromkeys(step.call for step in steps if isinstance(step.call, Kernel)))


@functools.cache
def assembled(kernel, gpu):
    """The PTX, and the bytes that ptxas keeps in a thread's memory, by what it keeps them for."""
    target = GPU_TARGETS[gpu]
    loops = codegen.lower(*codegen.choose(kernel, target, optimise=True), target)
    ptx = to_ptx([render("kernel", linearize(loops.sink), target)], target)
    report = ptxas.report(ptx, "--verbose", f"-arch={target.name}")
    sizes = re.findall(r"(\d+) bytes (stack frame|spill stores|spill loads)", report)
    assert len(sizes) == 3, report
    return ptx, {use: int(size) for size, use in sizes if int(size)}


def assert_in_registers(kernels, gpu):
    assert kernels
    in_memory = [f"{x.name}: {uses}" for x in kernels if (uses := assembled(x, gpu)[1])]
    assert not in_memory, "\n".join(in_memory)


HEAVY = {
    "product": (Tensor.matmul, (4096, 4096), (4096, 4096)),
    "convolution": (lambda x, w: x.conv2d(w, padding=1), (32, 64, 56, 56), (128, 64, 3, 3)),
    "attention": (
        lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
        *[(8, 12, 1024, 64)] * 3,
    ),
}


@pytest.mark.parametrize("name", HEAVY)
def test_bfloat16_uses_tensor_cores_and_asynchronous_copies(gpu, name):
    function, *shapes = HEAVY[name]

    def both_ways():
        inputs = [Tensor.empty(x, dtype="bfloat16").realize().requires_grad_() for x in shapes]
        result = function(*inputs)
        weights = Tensor.empty(result.shape, dtype="bfloat16").realize()
        result.realize(*(result * weights).sum().gradient(*inputs))

    kernels = kernels_for(gpu, both_ways)
    heavy = [x for x in kernels if x.kind in (KernelKind.CONTRACTION, KernelKind.ATTENTION)]
    assert len(heavy) >= 2
    for kernel in heavy:
        ptx, _ = assembled(kernel, gpu)
        assert re.search(r"\b(mma\.sync|wgmma\.mma_async)\S*\.bf16", ptx), kernel.name
        assert re.search(r"\bcp\.async\.c[ag]\.shared", ptx), kernel.name
    assert_in_registers(kernels, gpu)


def test_a_float32_product_that_just_misses_a_step_of_occupancy(gpu):
    """Left to itself, ptxas spills one value of it to stay at 96 registers."""

    def projection():
        x, weight = Tensor.empty(32, 64, 128).realize(), Tensor.empty(384, 128).realize()
        (x @ weight.T).realize()

    assert_in_registers(kernels_for(gpu, projection), gpu)


def test_the_custom_kernel_example(gpu):
    def both_ways():
        a, b = (Tensor.randn(16, 16, requires_grad=True) for _ in range(2))
        Tensor.realize(*matmul(a, b).square().sum().gradient(a, b))

    assert_in_registers(kernels_for(gpu, both_ways), gpu)


def blank_mnist(*arguments):
    shapes = (60_000, 1, 28, 28), (60_000,), (10_000, 1, 28, 28), (10_000,)
    return [Tensor(np.zeros(shape, np.uint8)) for shape in shapes]


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "train_gpt --steps 3 --sample 3",
        "train_gpt --steps 3 --sample 3 --bf16 --fsdp --mesh dp=2,tp=2",
        "train_gpt --steps 3 --sample 3 --fp16",
        "train_mnist --epochs 1",
        "gpt2 --count 3 --temperature 0.8",
        "resnet image.png",
        "plan_llama --layers 1",
    ],
)
def test_an_example(gpu, command, tmp_path, monkeypatch):
    main = importlib.import_module(command.split()[0]).main
    Image.new("RGB", (300, 200)).save(tmp_path / "image.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(nn.datasets, "mnist", blank_mnist)
    # Unwrapped, plan_llama's does not set a target of its own.
    assert_in_registers(kernels_for(gpu, inspect.unwrap(main)), gpu)
