"""Each instruction set: run where this processor has it, and compiled for in any case."""

import re
import struct

import pytest

from minitensor import Context, Tensor, autocast, codegen, dtypes
from minitensor.backends.cpu import llvm, pool
from minitensor.base.target import TARGETS
from minitensor.codegen.loops.linearize import linearize
from minitensor.codegen.render.llvm import render
from minitensor.errors import DeviceError
from minitensor.uop.kernel import Source
from test.common import close, kernels_of, normal
from test.nn.quantized import packed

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


def source(kernel, target, symbol="kernel"):
    loops = codegen.lower(*codegen.choose(kernel, target, optimise=True), target)
    return render(symbol, linearize(loops.sink), target)


def assembly(kernel, target):
    compiler = llvm.compiler_for(target)
    return compiler.assembly(source(kernel, compiler.target))


@pytest.fixture(scope="module")
def kernels():
    return kernels_of(every_family)


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_compiles_to_its_vectors_and_calls_no_helper(target, kernels):
    text = "".join(assembly(kernel, target) for kernel in kernels)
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


def test_the_thread_pool_has_barriers_on_arm():
    compiler = llvm.Compiler("neon", llvm.Processor("aarch64-unknown-linux-gnu", "generic", "+lse"))
    text = compiler.assembly(Source("pool", pool.source("arm"), (), 0))
    functions = dict(re.findall(r"(?ms)^(?:\.L)?(\w+):(.*?)^\.Lfunc_end", text))
    for name, instructions in {
        "work": ["ldar", "casal", "ldaddl"],  # look at a range, claim a call, publish its results
        "worker": ["ldaddal", "ldar", "pthread_cond_wait"],  # count as asleep, then look once more
        "run_stage": ["stlr", "stlr", "ldar", "ldar"],  # deal, look for sleepers, await the results
    }.items():
        left = re.findall(r"\w+", functions[name])
        for instruction in instructions:
            assert instruction in left, (name, instruction)
            left.remove(instruction)


def undefined_in_mach_o(binary):
    magic, _, _, _, commands = struct.unpack_from("5I", binary)
    assert magic == 0xFEEDFACF
    at = 32
    for _ in range(commands):
        kind, size, table, count, names = struct.unpack_from("5I", binary, at)
        if kind == 2:  # LC_SYMTAB
            symbols = struct.iter_unpack("IBBHQ", binary[table : table + 16 * count])
            starts = (names + name for name, flags, *_ in symbols if flags & 0x0E == 0)
            return {binary[start : binary.index(0, start)].decode() for start in starts}
        at += size


def test_apples_arm_needs_only_symbols_of_its_system_library(kernels):
    def narrow_and_wide():
        a, weight = Tensor(normal(8, 64)), packed("Q8_0", 32, 64)[0]
        with autocast(dtypes.int8):
            results = [a @ weight.T]
        results += [a.bfloat16().realize() @ a.T.bfloat16().realize(), a.sort(1)[0]]
        Tensor.realize(*results, a.double().erf().round().fmod(3).long(), a.fmod(3).half())

    apple = llvm.Processor("arm64-apple-darwin23.0.0", "apple-m2", "+dotprod,+bf16")
    compiler, kernels = llvm.Compiler("neon", apple), [*kernels, *kernels_of(narrow_and_wide)]
    sources = [source(kernel, compiler.target, f"k{n}") for n, kernel in enumerate(kernels)]
    assert all(any(dot in x.text for x in sources) for dot in ("neon.sdot", "neon.bfdot"))
    assert undefined_in_mach_o(compiler.compile(sources)[0]) == {"_fmod", "_fmodf"}
    threads = ("mutex_lock", "mutex_unlock", "cond_wait", "cond_broadcast")
    expected = {"_memcpy", "_sched_yield", *(f"_pthread_{name}" for name in threads)}
    assert undefined_in_mach_o(compiler.object_code(pool.source("arm"))) == expected


def test_a_target_that_cannot_run_is_refused():
    foreign = "avx2" if "neon" in llvm.runnable_targets() else "neon"
    for name, words in [(foreign, "runs only"), ("sparc", "avx512, avx2")]:
        with Context(CPU_TARGET=name), pytest.raises(DeviceError, match=words):
            (Tensor([1]) + 1).item()
