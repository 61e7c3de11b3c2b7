"""Compiles LLVM IR to object code with llvmlite, and loads it into this process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor.base import system
from minitensor.base.target import BFDOT, SDOT, TARGETS, VDPBF16PS, VPDPBUSD, VPMADDUBSW, Target
from minitensor.errors import CompileError, DeviceError
from minitensor.uop.kernel import Source, joined

# For each instruction set: its architecture, and LLVM's name for a processor that has just that.
_PROCESSORS = {
    "avx512": ("x86", "x86-64-v4"),
    "avx2": ("x86", "x86-64-v3"),
    "neon": ("arm", "generic"),
}
_TRIPLES = {"x86": "x86_64-unknown-linux-gnu", "arm": "aarch64-unknown-linux-gnu"}
_FEATURES = {
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "avx2": ("avx2", "fma"),
}
_LIBRARIES_PER_JIT = 32
_libraries = itertools.count()


@functools.cache
def llvm_binding() -> Any:
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def host_architecture() -> str:
    machine = llvm_binding().get_process_triple().partition("-")[0]
    return {"x86_64": "x86", "aarch64": "arm", "arm64": "arm"}.get(machine, "other")


def host_processor() -> str:
    return str(llvm_binding().get_host_cpu_name())


@functools.cache
def runnable_targets() -> list[str]:
    """The instruction sets that this processor has, the best first."""
    if host_architecture() != "x86":
        return ["neon", "generic"] if host_architecture() == "arm" else ["generic"]
    has = llvm_binding().get_host_cpu_features()
    return [*(name for name, needs in _FEATURES.items() if all(map(has.get, needs))), "generic"]


class Processor(NamedTuple):
    """What code is compiled for, in LLVM's names."""

    triple: str
    name: str
    features: str = ""  # as in "+avx2,-avx512f"


def _processor_for(instruction_set: str) -> Processor:
    """The host's if that is its best instruction set, or else one that has nothing more."""
    binding, features = llvm_binding(), []
    architecture, name = _PROCESSORS.get(instruction_set, (host_architecture(), ""))
    if instruction_set == runnable_targets()[0]:
        name = host_processor()
        with contextlib.suppress(RuntimeError):  # not every system lists them
            features.append(binding.get_host_cpu_features().flatten())
        if architecture == "arm":
            features += (f"+{extension}" for extension in system.arm_extensions())
    is_native = architecture == host_architecture()
    triple = binding.get_process_triple() if is_native else _TRIPLES[architecture]
    return Processor(triple, name, ",".join(filter(None, features)))


def _fitted(target: Target, processor: Processor) -> Target:
    """The target with the host's cache, and with the processor's optional instructions."""
    has = {name[1:] for name in processor.features.split(",") if name.startswith("+")}
    if size := system.l2_cache_bytes():
        # A cache larger than this is shared between cores.
        target = dataclasses.replace(target, l2_bytes=min(max(size, 128 << 10), 1 << 20))
    if target.name == "neon":
        dots = (BFDOT,) * ("bf16" in has) + (SDOT,) * ("dotprod" in has)
        return dataclasses.replace(target, dots=dots, widens_float16=True)
    if target.name in _FEATURES:
        # Processors with AMX have the instruction for bfloat16 too, but run it slowly.
        pairs = target.name == "avx512" and "avx512bf16" in has and "amx-bf16" not in has
        vnni = "avx512vnni" if target.name == "avx512" else "avxvnni"
        dots = (VDPBF16PS,) * pairs + (VPDPBUSD if vnni in has else VPMADDUBSW,)
        return dataclasses.replace(target, dots=dots, widens_float16=not has or "f16c" in has)
    return target


class Compiler:
    """Compiles for one instruction set. For the host's best, it also tunes for the host."""

    def __init__(self, name: str, processor: Processor | None = None) -> None:
        binding = llvm_binding()
        if name not in TARGETS:
            raise DeviceError(f"CPU_TARGET={name}: the instruction sets are {', '.join(TARGETS)}")
        triple, cpu, features = processor = processor or _processor_for(name)
        self.target = _fitted(TARGETS[name], processor)
        self.architecture = _PROCESSORS.get(name, (host_architecture(),))[0]
        self._machine = binding.Target.from_triple(triple).create_target_machine(
            cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small", jit=True
        )
        self.identity: object = (*processor, self.target, binding.llvm_version_info)

    def compile(self, sources: Sequence[Source]) -> list[bytes]:
        return [self.object_code(joined(sources))] * len(sources)

    def load(self, binary: bytes) -> Library:
        return Library(binary)

    def object_code(self, text: str) -> bytes:
        return bytes(emit(text, self._machine, self._machine.emit_object))

    def assembly(self, source: Source) -> str:
        return str(emit(joined([source]), self._machine, self._machine.emit_assembly))


def emit(text: str, machine: Any, form: Callable[[Any], Any]) -> Any:
    """Compiles a module of IR. `form` is the machine's method for an object or for assembly."""
    binding = llvm_binding()
    try:
        module = binding.parse_assembly(text, binding.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM rejects a kernel: {error}") from error
    # The loops arrive vectorised and hoisted, so one pass is enough: it puts accumulators in
    # registers. The whole -O2 pipeline is several times slower and leaks in llvmlite.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    with module, binding.create_pass_builder(machine, options) as builder:
        with binding.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.run(module, builder)
        return form(module)


@functools.cache
def compiler_for(name: str) -> Compiler:
    """The compiler for an instruction set, or for the host's best if `name` is empty."""
    return Compiler(name.lower()) if name else compiler_for(runnable_targets()[0])


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    """One takes over 100 kB, and keeps 10 kB of each library that it has had until it goes too."""
    return llvm_binding().create_lljit_compiler(use_jit_link=True)


class Library:
    """Object code in executable memory, which is freed with this object.

    JITLink maps all of an object's sections at once. MCJIT maps each by itself, and aborts the
    process when code and constants land more than 2 GB apart.
    """

    def __init__(self, binary: bytes) -> None:
        number = next(_libraries)
        self._jit, self._name = _jit(number // _LIBRARIES_PER_JIT), f"kernels{number}"
        objects = llvm_binding().JITLibraryBuilder().add_object_img(binary).add_current_process()
        self._loaded = objects.link(self._jit, self._name)
        self._found: dict[str, Any] = {}  # dropping any of these would unload the code

    def address(self, symbol: str) -> int:
        if symbol not in self._found:
            self._found[symbol] = self._jit.lookup(self._name, symbol)
        return int(self._found[symbol][symbol])
