"""The kernel for AVX-512's bfloat16 dot product, on any processor.

Only the one instruction is replaced, by Intel's definition of it. The schedule and the rest of the
printed code are those of a processor that has it.
"""

import dataclasses
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, Tensor, codegen, registry
from minitensor.backends.cpu import LLVMBackend, llvm
from minitensor.base.target import TARGETS, VDPBF16PS
from minitensor.codegen.loops.linearize import linearize
from minitensor.codegen.render import llvm as llvm_renderer
from minitensor.runtime.backend import Toolchain
from minitensor.uop.kernel import joined
from test.common import forgetting_everything, kernels_of, normal

TARGET = dataclasses.replace(TARGETS["avx512"], dots=(VDPBF16PS,))
INTRINSIC = "@llvm.x86.avx512bf16.dpbf16ps.512"


def by_definition():
    def product(name, shift):
        """Of the halves that a shift to the left brings to the top of each 32 bits."""
        lines = [
            f"%{name}{x}.bits = bitcast <32 x bfloat> %{x} to <16 x i32>\n"
            f"%{name}{x}.up = shl <16 x i32> %{name}{x}.bits, splat (i32 {shift})\n"
            f"%{name}{x}.top = and <16 x i32> %{name}{x}.up, splat (i32 -65536)\n"
            f"%{name}{x} = bitcast <16 x i32> %{name}{x}.top to <16 x float>"
            for x in "ab"
        ]
        return "\n".join([*lines, f"%{name} = fmul <16 x float> %{name}a, %{name}b"])

    return f"""
define internal <16 x float> @dot(<16 x float> %c, <32 x bfloat> %a, <32 x bfloat> %b) {{
{product("odd", 0)}
{product("even", 16)}
%half = fadd <16 x float> %c, %odd
%sum = fadd <16 x float> %half, %even
ret <16 x float> %sum
}}"""


class Compiler(llvm.Compiler):
    def __init__(self):
        super().__init__(llvm.runnable_targets()[0])
        self.target, self.identity, self.replaced = TARGET, (self.identity, TARGET), 0

    def object_code(self, text):
        text = re.sub(rf"declare .*{INTRINSIC}.*", by_definition(), text)
        self.replaced += text.count(INTRINSIC)
        return super().object_code(text.replace(INTRINSIC, "@dot"))


class WithoutTheInstruction(LLVMBackend):
    compiler = Compiler()

    def toolchain(self, device):
        return Toolchain(llvm_renderer.render, self.compiler, narrows=False)


registry.register("PAIRS", WithoutTheInstruction())

PRODUCTS = {  # the last is whether the depth can be taken in pairs
    "plain": (lambda a, b: a @ b, None, (37, 46), (46, 71), True),
    "right transposed": (lambda a, b: a @ b.T, None, (37, 46), (71, 46), True),
    "left transposed": (lambda a, b: a.T @ b, None, (46, 37), (46, 71), True),
    "odd rows of memory": (lambda a, b: a[:, 1:] @ b.T, None, (37, 47), (71, 46), True),
    "batched and deep": (lambda a, b: a @ b, None, (2, 9, 1100), (2, 1100, 33), True),
    "convolution": (Tensor.conv2d, F.conv2d, (2, 6, 9, 11), (19, 6, 3, 3), True),
    "odd depth": (lambda a, b: a @ b, None, (37, 45), (45, 71), False),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_in_pairs_are_exact_on_small_integers(name):
    ours, theirs, *shapes, in_pairs = PRODUCTS[name]
    values = [np.round(normal(*shape, seed=n) * 3) for n, shape in enumerate(shapes)]
    before = WithoutTheInstruction.compiler.replaced
    with forgetting_everything(), Context(DEV="PAIRS"):
        actual = ours(*(Tensor(x).bfloat16().realize().float() for x in values)).numpy()
    np.testing.assert_array_equal(actual, (theirs or ours)(*map(torch.tensor, values)).numpy())
    assert (WithoutTheInstruction.compiler.replaced > before) == in_pairs


def test_it_compiles_to_the_instruction_with_the_tile_in_registers():
    a = Tensor(normal(96, 192), "LLVM").bfloat16().realize()
    (kernel,) = kernels_of((a.T @ a).realize)
    loops = codegen.lower(*codegen.choose(kernel, TARGET, optimise=True), TARGET)
    source = llvm_renderer.render("kernel", linearize(loops.sink), TARGET)
    x86 = llvm.llvm_binding().Target.from_triple("x86_64-unknown-linux-gnu")
    machine = x86.create_target_machine(cpu="znver4", opt=2)
    blocks = re.split(
        r"(?m)^\.LBB\w+:", llvm.emit(joined([source]), machine, machine.emit_assembly)
    )
    inner = max(blocks, key=lambda block: block.count("vdpbf16ps"))
    loop = re.split(r"(?m)^\s+j\w+\s", inner)[0]
    assert loop.count("vdpbf16ps") >= 12 and "Spill" not in loop
