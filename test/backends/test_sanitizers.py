"""Generated code under tools that report races and accesses out of bounds."""

import os
import subprocess
import sys

import pytest

from minitensor import Context, Tensor, TinyJit, codegen
from minitensor.engine.programs import line_of
from minitensor.runtime.backend import toolchain_of
from minitensor.uop.kernel import joined
from minitensor.uop.node import capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort
from test.backends.cases import FAMILIES, computed, tensors, with_gradients
from test.common import ROOT, kernels_of


def under_oclgrind(script):
    # It cannot run some of the intrinsics that its own optimiser makes.
    options = ["--data-races", "--uniform-writes", "--build-options", "-cl-opt-disable"]
    command = ["oclgrind", *options, sys.executable]
    environment = {**os.environ, "DEV": "CL", "CL_SCHEDULES": "gpu", "CL_DEVICE": "oclgrind"}
    return subprocess.run(
        [*command, "-c", script],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=ROOT,
        env=environment,
    )


def test_the_gpu_schedules_under_oclgrind():
    script = "from test.backends import test_conformance as suite\n"
    script += "for name in suite.FAMILIES: suite.check(name)\nprint('done')"
    done = under_oclgrind(script)
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_oclgrind_notices_a_missing_barrier():
    script = "from minitensor import Tensor\nfrom minitensor.codegen.loops.builder import Builder\n"
    script += "Builder.barrier = lambda *x, **y: None\nTensor.rand(317).sum().item()"
    uncached = "settings.MINITENSOR_CACHE.value = '/dev/null'"
    assert (
        "data race"
        in under_oclgrind(f"from minitensor.base import settings\n{uncached}\n{script}").stderr
    )


def harness(kernels, shortened=0):
    """A program that runs each kernel on zeros, in buffers and scratch memory with no slack."""
    backend, sources, calls = toolchain_of("CPU"), [], []
    target = backend.compiler.target
    for number, kernel in enumerate(kernels):
        words = {}
        for node in toposort([*kernel.rows, *kernel.columns, *kernel.stores]):
            if node.op is Ops.POINTER and node.arg[2].name == "GLOBAL":
                size = capacity(node.shape) * node.dtype.itemsize - shortened
                words[node.arg[0]] = f"(long)__builtin_calloc({size}, 1)"
            elif node.op is Ops.VAR:
                words[node.arg.name] = str(min(node.arg.high, 1 << 62))
        loops = codegen.lower(*codegen.choose(kernel, target, optimise=True), target)
        sources.append(source := backend.render(f"k{number}", line_of(loops.sink, backend), target))
        arguments = ", ".join(words.get(slot, "0") for slot in range(max(words) + 1))
        parts, scratch = min(3, loops.max_parts), f"__builtin_malloc({source.scratch_bytes})"
        calls.append(
            f"for (int part = 0; part < {parts}; part++) "
            f"k{number}((long[]){{{arguments}}}, part, {parts}, {scratch}, &status);"
        )
    return joined(sources) + "\n".join(["int main(void) {", "long status;", *calls, "}"])


def under_address_sanitizer(text, folder):
    # Masked instructions are not checked, so their plain forms stand in for them.
    text = text.replace("#if __has_builtin", "#if 0 && __has_builtin")
    command = [*toolchain_of("CPU").compiler.command, "-O0", "-fsanitize=address", "-x", "c", "-"]
    subprocess.run([*command, "-lm", "-o", folder / "run"], input=text, text=True, check=True)
    environment = {"ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run(
        [folder / "run"], capture_output=True, text=True, env=environment, timeout=300
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_generated_c_under_address_sanitizer(name, tmp_path):
    with Context(CC="gcc"):
        done = under_address_sanitizer(harness(kernels_of(lambda: computed(name))), tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.long
@pytest.mark.parametrize("target", ["", "generic"])
def test_special_kernels_under_address_sanitizer(target, tmp_path):
    """Winograd, stencils, packed weights, selection and attention that keeps its keys."""

    def compute():
        shapes = (3, 19, 9, 7), (21, 19, 3, 3), (19, 1, 3, 3), (1, 131, 2, 7), (53, 63)
        x, w, each, heads, linear = tensors(*shapes, requires_grad=True)
        q = heads.transpose(1, 2)
        attended = q.scaled_dot_product_attention(q.flip(2), q, is_causal=True)
        Tensor.realize(
            *with_gradients(x.conv2d(w, padding=1), x, w),
            *with_gradients(attended, heads),
            x.conv2d(each, groups=19, padding=1),
            *x.flatten(1).topk(5),
        )
        TinyJit(lambda rows: rows @ linear.T)(Tensor.ones(5, 63))

    with Context(CC="gcc", CPU_TARGET=target):
        done = under_address_sanitizer(harness(kernels_of(compute)), tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_address_sanitizer_notices_a_short_buffer(tmp_path):
    with Context(CC="gcc"):
        text = harness(kernels_of(lambda: computed("rows"))[:1], shortened=4)
        assert "heap-buffer-overflow" in under_address_sanitizer(text, tmp_path).stderr
