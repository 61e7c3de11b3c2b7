"""The compiler driver: gives a structure's executable, from the disk cache or by compiling it.

    graph of whole tensors -> partition -> schedule -> compile kernels and link -> Executable

The cache key is the graph's structure (`graph.py`) with the settings that change generated code.
"""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from minitensor.base.counters import GlobalCounters, log
from minitensor.base.mesh import Mesh
from minitensor.base.observers import brief_names, observer_for, observers, without_observers
from minitensor.base.origins import NOWHERE, current_origin, origin_scope
from minitensor.base.settings import CHECK_NAN, DEBUG, VIZ, CodeSetting, Switch
from minitensor.engine import programs
from minitensor.engine.executable import Blocks, Executable, PreRunHook
from minitensor.engine.graph import Structure, input_specs, takes_any_sizes
from minitensor.engine.link import Kernels, Linked, link
from minitensor.engine.nans import NanCheck
from minitensor.engine.per_device import PerDevice
from minitensor.engine.sparse import use_sparsity
from minitensor.helpers import without_collections
from minitensor.runtime import cache
from minitensor.runtime.backend import backend_of, overlaps, target_of, toolchain_of
from minitensor.runtime.commands import KernelCall, Library
from minitensor.runtime.storage import Storage, TensorSpec, allocate, parts_of
from minitensor.schedule.memory import MemoryPlanner
from minitensor.schedule.steps import BOUNDS, Schedule, Sizes
from minitensor.sharding import partition
from minitensor.uop.distinct_loops import distinct_loops
from minitensor.uop.index import footprint
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.printer import fingerprint
from minitensor.uop.rewrite import after_pass, numbered
from minitensor.uop.verify import verify

# Nodes. A smaller graph is scheduled about as fast as a file is written, unless one of them is a
# composite of fixed sizes, such as a factorization.
_WORTH_STORING = 32


def settings() -> tuple[Any, ...]:
    """The settings that an executable depends on. Those that inspect want to see it being made."""
    watchers = (DEBUG.value, CHECK_NAN.value, observer_for(VIZ)) if Switch.on else DEBUG.value
    return CodeSetting.values, watchers


class _CanonicalPickler(pickle.Pickler):
    """Writes a structure as bytes that are the same in every process, and notes its devices."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # no memo: which equal objects are the same object must not matter
        self.devices: set[str] = set()
        self._fingerprint = functools.cache(lambda node: fingerprint([node]))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Mesh):
            self.devices.update(value.devices)
            return tuple, ((value.devices, value.shape),)
        return (str, (self._fingerprint(value),)) if isinstance(value, UOp) else NotImplemented


def _disk_key(structure: Structure) -> str:
    pickler = _CanonicalPickler(file := io.BytesIO())
    forms: dict[object, int] = {}  # far fewer than the entries, and pickling is slow
    entries = [(forms.setdefault(entry[:3], len(forms)), entry[3]) for entry in structure[0]]
    pickler.dump((list(forms), entries, structure[1]))
    devices = sorted(pickler.devices)
    compilers = [
        toolchain_of(x).compiler.identity if backend_of(x).runs_here else target_of(x)
        for x in devices
    ]
    return hashlib.sha256(file.getvalue() + repr((compilers, settings())).encode()).hexdigest()


def _is_stored(structure: Structure) -> bool:
    is_large = len(structure[0]) >= _WORTH_STORING or not takes_any_sizes(structure)
    return is_large and not (Switch.on or DEBUG)


def load_stored(structure: Structure) -> Executable | None:
    if not _is_stored(structure) or (entry := cache.get(_disk_key(structure))) is None:
        return None
    libraries = _libraries_of(linked := pickle.loads(entry))
    return None if libraries is None else Executable(linked, libraries)


def compile_and_store(structure: Structure, sink: UOp) -> Executable:
    """`sink` is the structure's graph, which may be partitioned already."""
    compiled = Compiled(sink, input_specs(structure))
    linked = compiled.linked()
    if _is_stored(structure):
        cache.put(_disk_key(structure), pickle.dumps(linked))
    return compiled.executable(linked)


def compile_probe(sink: UOp, inputs: Sequence[TensorSpec]) -> Callable[..., list[NDArray[Any]]]:
    """Compiles a graph aside from the user's work, over the inputs of another.

    The function takes the memory and the variables of a run of that other, and gives the values.
    """
    with without_observers():
        compiled = Compiled(sink, inputs)
        executable = compiled.executable(compiled.linked())

    def probe(memory: Sequence[Blocks], variables: Sequence[int]) -> list[NDArray[Any]]:
        values = [Storage(spec, allocate(parts_of(spec))) for spec in executable.outputs]
        own = [*memory[: len(inputs)], *(x.blocks for x in values), executable.arenas()]
        with without_observers():
            executable.whole.run(own, variables)
        return [value.numpy() for value in values]

    return probe


def _nan_hook(check: NanCheck, inputs: Sequence[TensorSpec]) -> PreRunHook | None:
    if not check.flags.src:
        return None
    probe = compile_probe(check.flags, inputs)
    return lambda *run: check.raise_first([bool(value.any()) for value in probe(*run)])


def _libraries_of(linked: Linked) -> dict[str, Library] | None:
    found = {}
    for call in (c for x in linked.launches for c in x.commands if isinstance(c, KernelCall)):
        if backend_of(call.devices[0]).runs_here and (module := call.program.module) not in found:
            if (library := programs.library_of(module, toolchain_of(call.devices[0]))) is None:
                return None
            found[module] = library
    return found


def partitioned(sink: UOp) -> UOp:
    """The devices' programs. A graph whose roots are each a MULTI is that already."""
    if sink.src and sink.src[0].op is Ops.MULTI:
        return sink
    verify([sink], "global")
    return partition(use_sparsity(distinct_loops(sink)))


def output_specs(local: UOp) -> list[TensorSpec]:
    rooms: Any = (tuple(footprint([size]) for size in root.shape) for root in local.src)
    return [TensorSpec(x, m.dtype, m.arg.sharding) for x, m in zip(rooms, local.src, strict=True)]


def schedule_graph(sink: UOp) -> tuple[Schedule, list[TensorSpec]]:
    """The steps, and what they give. Nothing is compiled or allocated."""
    from minitensor.schedule.passes import create_schedule  # a warm cache needs none of them

    verify([local := partitioned(sink)], "local")
    return create_schedule(local, target_of, overlaps), output_specs(local)


class Compiled:
    """A graph's schedule and machine code. It can be linked for any values of its dense sizes."""

    def __init__(self, sink: UOp, inputs: Sequence[TensorSpec]) -> None:
        self._inputs, self._hook, self._reader = inputs, None, NOWHERE
        if not Switch.on:
            self._compile(sink)
            return
        self._reader = current_origin()
        with origin_scope(NOWHERE):
            if CHECK_NAN:
                self._hook = _nan_hook(NanCheck(sink), inputs)
            with numbered(sink):
                self._compile(after_pass("as written", sink))

    def _compile(self, sink: UOp) -> None:
        started, compiled = time.perf_counter(), GlobalCounters.compile_count
        with without_collections():
            self._schedule, self._outputs = schedule_graph(sink)
        ordered = time.perf_counter()
        self._kernels = Kernels(self._schedule.steps)
        compiling = time.perf_counter() - ordered
        for observer in observers() if Switch.on else ():
            observer.on_host_work("schedule", started, ordered - started)
            observer.on_host_work("compile", ordered, compiling)
        count = GlobalCounters.compile_count - compiled
        self._unreported = (
            f"scheduled in {(ordered - started) * 1e3:.0f} ms, "
            f"{count} kernels compiled in {compiling * 1e3:.0f} ms"
        )

    @functools.cached_property
    def _memory(self) -> MemoryPlanner:
        return MemoryPlanner(self._schedule.steps, self._schedule.roots, target_of)

    def linked(self, sizes: Sizes = BOUNDS, shards: PerDevice | None = None) -> Linked:
        """With `shards`, the graph was one like that, and had its stand-ins."""
        schedule = self._schedule
        whole: Sequence[Sequence[TensorSpec]] = self._inputs, self._outputs
        if shards is not None:
            whole = shards.inputs, shards.outputs
        if sizes is not BOUNDS:
            schedule = self._memory.plan(sizes)
        if shards is not None:
            schedule = replace(schedule, steps=tuple(map(shards.restored, schedule.steps)))
        inputs, outputs = (
            [TensorSpec(tuple(map(sizes, x.shape)), x.dtype, x.sharding) for x in specs]
            for specs in whole
        )
        linked = link(schedule, self._kernels, inputs, outputs)
        if Switch.on:
            for launch in linked.launches:  # what was made before the setting was on has no line
                launch.origin = launch.origin if launch.origin.place else self._reader
            for observer in observers():
                observer.on_schedule(schedule, linked)
        if self._unreported:
            self._report(linked)
        return linked

    def _report(self, linked: Linked) -> None:
        if DEBUG >= 1:
            devices = dict.fromkeys(name for launch in linked.launches for name in launch.devices)
            log(
                f"plan: {len(linked.launches)} steps on {brief_names(list(devices))}, "
                f"{sum(size for _, size in linked.arenas) / 1e6:.1f} MB of temporaries; "
                f"{self._unreported}"
            )
        self._unreported = ""

    def executable(self, linked: Linked) -> Executable:
        return Executable(linked, self._kernels.libraries, self._hook)
