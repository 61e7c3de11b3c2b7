"""Each instruction set: run where this processor has it, and compiled for in any case."""

import re

import pytest

from minitensor import Context, Tensor, codegen
from minitensor.backends.cpu import llvm, pool
from minitensor.base.target import TARGETS
from minitensor.codegen.loops.linearize import linearize
from minitensor.codegen.render.llvm import render
from minitensor.errors import DeviceError
from test.common import close, kernels_of, normal

FUSED_MULTIPLY_ADD = {
    "avx512": r"vfmadd\d+ps.*zmm",
    "avx2": r"vfmadd\d+ps.*ymm",
    "neon": r"fmla\s+v\d+\.4s",
    "generic": r"mulps|fmla",
}


def every_family():
    Tensor.manual_seed(0)
    image, weight, table = (
        Tensor(normal(*shape), requires_grad=True)
        for shape in [(3, 5, 9, 11), (19, 5, 3, 3), (7, 20)]
    )
    x = image.conv2d(weight, padding=1).gelu().max_pool2d().reshape(57, 20)
    x = (x + table[Tensor.randint(57, high=7)]).layernorm().half().float()
    x = x.scaled_dot_product_attention(x, x, is_causal=True) + x.T.contiguous().T
    (x @ x.T).softmax().sin().sum().backward()
    return [tensor.grad.numpy() for tensor in (image, weight, table)]


@pytest.mark.parametrize("target", llvm.runnable_targets())
def test_each_runnable_target_matches_plain_loops(target):
    with Context(NOOPT=1):
        expected = every_family()
    with Context(CPU_TARGET=target):
        for actual, wanted in zip(every_family(), expected, strict=True):
            close(actual, wanted, 5e-3)  # the pass through float16 may round the other way


def assembly(kernel, target):
    compiler = llvm.compiler_for(target)
    loops = codegen.lower(*codegen.choose(kernel, compiler.target, optimise=True), compiler.target)
    return compiler.assembly(render("kernel", linearize(loops.sink), compiler.target))


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_compiles_to_its_vectors_and_calls_no_helper(target):
    text = "".join(assembly(kernel, target) for kernel in kernels_of(every_family))
    assert re.search(FUSED_MULTIPLY_ADD[target], text)
    # Without SSE4.1 there is no instruction that rounds, and the C library does it.
    allowed = {"rint", "floor"} if target == "generic" else set()
    assert set(re.findall(r"^\s+(?:callq?|bl)\s+\*?(\w+)", text, re.MULTILINE)) <= allowed


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
def test_the_register_tile_stays_in_registers(target):
    a = Tensor(normal(96, 192))
    (kernel,) = kernels_of((a.T.contiguous().realize() @ a).realize)
    blocks = re.split(r"^\.LBB\w+:", assembly(kernel, target), flags=re.MULTILINE)
    inner = max(blocks, key=lambda block: len(re.findall(FUSED_MULTIPLY_ADD[target], block)))
    loop = re.split(r"^\s+(?:j\w+|b\.\w+|cbn?z)\s", inner, flags=re.MULTILINE)[0]
    assert len(re.findall(FUSED_MULTIPLY_ADD[target], loop)) >= 12
    assert "Spill" not in loop


@pytest.mark.parametrize(("target", "architecture"), [("avx2", "x86"), ("neon", "arm")])
def test_the_thread_pool_compiles_for_both_architectures(target, architecture):
    assert b"pthread_cond_wait" in llvm.compiler_for(target).object_code(pool.source(architecture))


def test_a_target_that_cannot_run_is_refused():
    foreign = "avx2" if "neon" in llvm.runnable_targets() else "neon"
    for name, words in [(foreign, "runs only"), ("sparc", "avx512, avx2")]:
        with Context(CPU_TARGET=name), pytest.raises(DeviceError, match=words):
            (Tensor([1]) + 1).item()
