"""Gets machine code for kernels: from memory, from the disk cache, or from the compiler.

Kernel -> choose a config -> lower to loops -> linearize -> render -> compile and load
"""

from __future__ import annotations

import hashlib
import pickle
import re
import weakref
from collections.abc import Iterable, Sequence

from minitensor import codegen
from minitensor.base.counters import GlobalCounters, log
from minitensor.base.settings import BEAM, DEBUG, NOOPT
from minitensor.codegen.loops.linearize import interface_of, linearize
from minitensor.codegen.loops.narrow import narrow_vectors
from minitensor.engine import tuning
from minitensor.errors import DeviceError
from minitensor.helpers import LruCache
from minitensor.runtime import cache
from minitensor.runtime.backend import Toolchain, toolchain_of
from minitensor.runtime.commands import Library, Loaded
from minitensor.uop.kernel import Kernel, KernelKind, Program, Source, joined
from minitensor.uop.node import UOp
from minitensor.uop.printer import fingerprint, format_nodes
from minitensor.uop.rewrite import toposort
from minitensor.uop.verify import verify

_loaded: LruCache[object, Loaded] = LruCache(1024)
_libraries: weakref.WeakValueDictionary[object, Library] = weakref.WeakValueDictionary()


def load(kernels: Iterable[Kernel], device: str) -> dict[Kernel, Loaded]:
    """The kernels, ready to run on devices like this one. New ones are compiled together."""
    tools = toolchain_of(device)
    setting = (tools.compiler, bool(NOOPT), BEAM.value)
    found: dict[Kernel, Loaded] = {}
    missing: dict[Kernel, str] = {}
    for kernel in dict.fromkeys(kernels):
        if DEBUG >= 3:
            log("\n".join(describe(kernel, device, DEBUG.value).values()))
        if (loaded := _loaded.find((kernel, setting))) is None:
            key = _key(kernel, tools)
            if (loaded := _from_disk(key, tools)) is None:
                missing[kernel] = key
                continue
        found[kernel] = loaded

    GlobalCounters.compile_count += len(missing)
    jobs = [(_symbol(kernel, key), *_configured(kernel, device)) for kernel, key in missing.items()]
    built, binaries = _build(jobs, tools)
    for module, binary in binaries.items():
        cache.put(module, binary)
    for (kernel, key), loaded in zip(missing.items(), built, strict=True):
        cache.put(key, pickle.dumps(loaded.program))
        found[kernel] = loaded
    for kernel, loaded in found.items():
        _loaded.put((kernel, setting), loaded)
    return found


def library_of(module: str, tools: Toolchain) -> Library | None:
    """The loaded code with this digest; None if the disk cache has lost it."""
    library = _libraries.get((module, tools.compiler))
    if library is None and (binary := cache.get(module)) is not None:
        library = _libraries[module, tools.compiler] = tools.compiler.load(binary)
    return library


def _key(kernel: Kernel, tools: Toolchain) -> str:
    graph = fingerprint((*kernel.rows, *kernel.columns, *kernel.stores))
    facts = (len(kernel.rows), kernel.kind, bool(NOOPT), BEAM.value)
    return hashlib.sha256(repr((graph, facts, tools.compiler.identity)).encode()).hexdigest()


def _symbol(kernel: Kernel, key: str) -> str:
    # Unique in a module, and never that of a function in the C library.
    return f"kernel_{re.sub(r'[^A-Za-z0-9]', '_', kernel.name)[:64]}_{key[:8]}"


def _from_disk(key: str, tools: Toolchain) -> Loaded | None:
    if (entry := cache.get(key)) is None:
        return None
    program = pickle.loads(entry)
    library = library_of(program.module, tools)
    return None if library is None else Loaded(program, library)


def _configured(kernel: Kernel, device: str) -> tuple[Kernel, codegen.KernelConfig]:
    verify(kernel.stores, "custom" if kernel.kind is KernelKind.CUSTOM else "kernel")
    tools = toolchain_of(device)
    kernel, config = codegen.choose(kernel, tools.compiler.target, optimise=not NOOPT)
    if BEAM > 0 and not NOOPT:

        def build(candidate: codegen.KernelConfig) -> Loaded:
            return _build([("candidate", kernel, candidate)], tools)[0][0]

        config = tuning.search(kernel, config, device, build)
    return kernel, config


def line_of(loops: UOp, tools: Toolchain) -> list[UOp]:
    """The nodes to render."""
    return linearize(narrow_vectors(loops, tools.compiler.target) if tools.narrows else loops)


def _build(
    jobs: Sequence[tuple[str, Kernel, codegen.KernelConfig]], tools: Toolchain
) -> tuple[list[Loaded], dict[str, bytes]]:
    """Each job's program, and the binaries that those are in, by digest."""
    sources: list[Source] = []
    programs, target = [], tools.compiler.target
    for symbol, kernel, config in jobs:
        loops = codegen.lower(kernel, config, target)
        interface = interface_of(nodes := line_of(loops.sink, tools))
        if (count := len(interface.buffers + interface.variables)) > target.most_arguments:
            raise DeviceError(
                f"the kernel {kernel.name} has {count} arguments, but the device takes at most "
                f"{target.most_arguments}"
            )
        sources.append(source := tools.render(symbol, nodes, target))
        programs.append(
            Program("", symbol, loops.max_parts, loops.cheap_parts, source.scratch_bytes, interface)
        )
    binaries = tools.compiler.compile(sources) if sources else []
    modules = {binary: hashlib.sha256(binary).hexdigest() for binary in set(binaries)}
    libraries = {binary: tools.compiler.load(binary) for binary in modules}
    _libraries.update({(modules[b], tools.compiler): x for b, x in libraries.items()})
    built = [
        Loaded(program._replace(module=modules[binary]), libraries[binary])
        for program, binary in zip(programs, binaries, strict=True)
    ]
    by_digest = {module: binary for binary, module in modules.items()}
    for at, (symbol, kernel, config) in enumerate(jobs):
        if (smaller := _with_smaller_groups(kernel, config, built[at], tools)) is not None:
            (built[at],), more = _build([(symbol, *smaller)], tools)
            by_digest |= more
    return built, by_digest


def _with_smaller_groups(
    kernel: Kernel, config: codegen.KernelConfig, loaded: Loaded, tools: Toolchain
) -> tuple[Kernel, codegen.KernelConfig] | None:
    """Another config, if the driver will not run work-groups as large as this one's."""
    size = loaded.program.interface.group_size
    if size <= 1 or tools.largest_group is None:
        return None
    if (largest := tools.largest_group(loaded.library, loaded.program.symbol)) >= size:
        return None
    target = tools.compiler.target.with_groups_up_to(largest)
    if (smaller := codegen.choose(kernel, target, optimise=True))[1] == config:
        raise DeviceError(
            f"the kernel {kernel.name} needs work-groups of {size}, but the driver allows it "
            f"{largest}. NOOPT=1 needs none."
        )
    return smaller


def describe(kernel: Kernel, device: str, level: int) -> dict[str, str]:
    """The config, and whatever other forms of a kernel `DEBUG=level` shows, by name."""
    tools = toolchain_of(device)
    symbol, target = _symbol(kernel, _key(kernel, tools)), tools.compiler.target
    kernel, config = codegen.choose(kernel, target, optimise=not NOOPT)
    forms = {"config": f"{kernel.name} for {target.name}: {config}"}
    if level >= 4:
        nodes = line_of(codegen.lower(kernel, config, target).sink, tools)
        source = tools.render(symbol, nodes, target)
        forms |= {"definition": format_nodes(toposort(kernel.stores))} if level >= 5 else {}
        forms |= {"loops": format_nodes(nodes)} if level >= 6 else {}
        forms["source"] = joined([source])
        forms |= {"assembly": tools.compiler.assembly(source)} if level >= 7 else {}
    return forms
