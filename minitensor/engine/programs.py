"""Gets machine code for a kernel: from memory, from the disk cache, or from the compiler."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from minitensor import codegen
from minitensor.codegen import llvm as renderer
from minitensor.codegen.linearize import linearize
from minitensor.config import BEAM, CPU_TARGET, DEBUG, NOOPT
from minitensor.counters import GlobalCounters, log
from minitensor.engine import tuning
from minitensor.errors import DeviceError
from minitensor.helpers import LruCache
from minitensor.runtime import cache, llvm
from minitensor.uop.printer import fingerprint, format_nodes
from minitensor.uop.records import Family, Kernel, Program
from minitensor.uop.rewrite import toposort
from minitensor.uop.verify import verify


class Loaded(NamedTuple):
    program: Program
    address: int
    library: llvm.Library  # keeps the address valid


_loaded: LruCache[object, Loaded] = LruCache(1024)


def load(kernel: Kernel) -> Loaded:
    compiler = llvm.compiler_for(CPU_TARGET.value)
    if compiler.target.name not in llvm.runnable_targets():
        raise DeviceError(
            f"CPU_TARGET={compiler.target.name}: this processor runs only "
            f"{', '.join(llvm.runnable_targets())}"
        )
    if DEBUG >= 3:
        _show(kernel, compiler)
    return _loaded.get((kernel, compiler, not NOOPT, BEAM.value), lambda: _load(kernel, compiler))


def _load(kernel: Kernel, compiler: llvm.Compiler) -> Loaded:
    def compiled() -> bytes:
        GlobalCounters.compile_count += 1
        program = compile_kernel(kernel, compiler)
        facts = [program.symbol, program.max_parts, program.parts_per_thread, program.scratch_bytes]
        return json.dumps(facts).encode() + b"\n" + program.binary

    graph = fingerprint((*kernel.rows, *kernel.columns, *kernel.stores))
    key = (
        graph,
        len(kernel.rows),
        kernel.name,
        kernel.family,
        not NOOPT,
        BEAM.value,
        compiler.identity,
    )
    header, _, binary = cache.remember(key, compiled).partition(b"\n")
    symbol, *facts = json.loads(header)
    library = llvm.Library(binary)
    return Loaded(Program(symbol, binary, *facts), library.address(symbol), library)


def _symbol(kernel: Kernel) -> str:
    # The prefix keeps a user's name from hiding one in the C library.
    return "kernel_" + re.sub(r"[^A-Za-z0-9]", "_", kernel.name)


def compile_kernel(kernel: Kernel, compiler: llvm.Compiler) -> Program:
    """Object code for the compiler's instruction set, which need not be this processor's."""
    verify(kernel.stores, "custom" if kernel.family is Family.CUSTOM else "kernel")
    kernel, default = codegen.choose(kernel, compiler.target, optimise=not NOOPT)

    def build(schedule: codegen.Schedule) -> Program:
        loops = codegen.lower(kernel, schedule)
        source = renderer.render(_symbol(kernel), linearize(loops.sink))
        parts = loops.max_parts, loops.parts_per_thread
        return Program(_symbol(kernel), compiler.compile(source.text), *parts, source.scratch_bytes)

    if BEAM > 0 and not NOOPT:
        return tuning.search(kernel, default, compiler.target, build, BEAM.value)
    return build(default)


def _show(kernel: Kernel, compiler: llvm.Compiler) -> None:
    kernel, schedule = codegen.choose(kernel, compiler.target, optimise=not NOOPT)
    loops = codegen.lower(kernel, schedule)
    nodes = linearize(loops.sink)
    text = renderer.render(_symbol(kernel), nodes).text
    log(f"{kernel.name} for {compiler.target.name}: {schedule}")
    if DEBUG >= 5:
        log(format_nodes(toposort(kernel.stores)))
    if DEBUG >= 6:
        log(format_nodes(nodes))
    if DEBUG >= 4:
        log(text)
    if DEBUG >= 7:
        log(compiler.assembly(text))
