"""The compiler driver: gives a graph's executable, from memory, from disk, or by compiling it.

    graph of whole tensors -> partition -> schedule -> compile kernels and link -> Executable

The cache key is the graph's structure (`graph.py`) with the settings that change generated code.
"""

from __future__ import annotations

import functools
import hashlib
import io
import operator
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from minitensor.base.counters import GlobalCounters, log
from minitensor.base.mesh import Mesh
from minitensor.base.observers import brief_names, observer_for, observers, without_observers
from minitensor.base.origins import NOWHERE, origin_scope, user_line
from minitensor.base.settings import CHECK_NAN, DEBUG, VIZ, CodeSetting, Switch
from minitensor.engine import programs
from minitensor.engine.executable import Blocks, Executable, PreRunHook
from minitensor.engine.graph import Graph, Structure, build
from minitensor.engine.link import Linked, link
from minitensor.engine.nans import NanCheck
from minitensor.engine.sparse import use_sparsity
from minitensor.engine.transfers import describe_transfers
from minitensor.helpers import LruCache
from minitensor.runtime import cache
from minitensor.runtime.backend import backend_of, target_of, toolchain_of
from minitensor.runtime.commands import KernelCall, Library
from minitensor.runtime.storage import Storage, TensorSpec, allocate, parts_of
from minitensor.schedule import create_schedule
from minitensor.schedule.steps import LoopEdge, Schedule, devices_of
from minitensor.sharding import partition
from minitensor.uop.distinct_loops import distinct_loops
from minitensor.uop.node import UOp, upper
from minitensor.uop.printer import fingerprint
from minitensor.uop.records import Exchange
from minitensor.uop.verify import verify

_WORTH_STORING = 32  # nodes; a smaller graph is schedule_graph about as fast as a file is written

_executables: LruCache[object, Executable] = LruCache(64)
_value_of = operator.attrgetter("value")


def settings() -> tuple[Any, ...]:
    """The settings that an executable depends on. Those that inspect want to see it being made."""
    watchers = (DEBUG.value, CHECK_NAN.value, observer_for(VIZ)) if Switch.on else DEBUG.value
    return *map(_value_of, CodeSetting.all), watchers


def executable_for(graph: Graph) -> Executable:
    key = _HashedKey((graph.structure, settings(), *graph.origins.items()))
    return _executables.get(key, lambda: _load_or_compile(graph))


class _HashedKey:
    """A key that is hashed once, however large."""

    def __init__(self, value: object) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HashedKey) and self._value == other._value


class _CanonicalPickler(pickle.Pickler):
    """Writes a structure as bytes that are the same in every process, and notes its devices."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # no memo: which equal objects are the same object must not matter
        self.devices: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Mesh):
            self.devices.update(value.devices)
            return tuple, ((value.devices, value.shape),)
        return (str, (fingerprint([value]),)) if isinstance(value, UOp) else NotImplemented


def _disk_key(structure: Structure) -> str:
    pickler = _CanonicalPickler(file := io.BytesIO())
    pickler.dump(structure)
    devices = sorted(pickler.devices)
    compilers = [
        toolchain_of(x).compiler.identity if backend_of(x).runs_here else target_of(x)
        for x in devices
    ]
    return hashlib.sha256(file.getvalue() + repr((compilers, settings())).encode()).hexdigest()


def _load_or_compile(graph: Graph) -> Executable:
    inputs = [node.memory.spec for node in graph.inputs]
    if Switch.on:
        return _compile_observed(graph, inputs)
    if DEBUG or len(graph.structure[0]) < _WORTH_STORING:
        return Executable(*_compile(build(graph.structure, {}), inputs))
    key = _disk_key(graph.structure)
    if (entry := cache.get(key)) is not None:
        linked = pickle.loads(entry)
        if (libraries := _libraries_of(linked)) is not None:
            return Executable(linked, libraries)
    linked, libraries = _compile(build(graph.structure, {}), inputs)
    cache.put(key, pickle.dumps(linked))
    return Executable(linked, libraries)


def _compile_observed(graph: Graph, inputs: Sequence[TensorSpec]) -> Executable:
    line = user_line()
    with origin_scope(NOWHERE):
        sink, hook = build(graph.structure, graph.origins), None
        if CHECK_NAN:
            hook = _nan_hook(NanCheck(sink), inputs)
        for observer in observers():
            observer.on_pass("as written", sink, {})
        linked, libraries = _compile(sink, inputs)
    for launch in linked.launches:
        launch.place = launch.place or line
    return Executable(linked, libraries, hook)


def compile_probe(sink: UOp, inputs: Sequence[TensorSpec]) -> Callable[..., list[NDArray[Any]]]:
    """Compiles a graph aside from the user's work, over the inputs of another.

    The function takes the memory and the variables of a run of that other, and gives the values.
    """
    with without_observers():
        executable = Executable(*_compile(sink, inputs))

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


def _source(schedule: Schedule, position: int) -> str:
    step = schedule.steps[position]
    if isinstance(step.call, LoopEdge):
        return "Repeats the steps " + (
            "since the loop's start." if step.call.is_end else "that follow."
        )
    if isinstance(step.call, Exchange):
        return describe_transfers(step.call)
    return programs.describe(step.call, devices_of(step.writes[0])[0], level=4)


def _libraries_of(linked: Linked) -> dict[str, Library] | None:
    found = {}
    for call in (c for x in linked.launches for c in x.commands if isinstance(c, KernelCall)):
        if backend_of(call.devices[0]).runs_here and (module := call.program.module) not in found:
            if (library := programs.library_of(module, toolchain_of(call.devices[0]))) is None:
                return None
            found[module] = library
    return found


def schedule_graph(sink: UOp) -> tuple[Schedule, list[TensorSpec]]:
    """The steps, and what they give. Nothing is compiled or allocated."""
    verify([sink], "global")
    local = partition(use_sparsity(distinct_loops(sink)))
    verify([local], "local")
    outputs = [TensorSpec(tuple(map(upper, m.shape)), m.dtype, m.arg.sharding) for m in local.src]
    return create_schedule(local, target_of), outputs


def _compile(sink: UOp, inputs: Sequence[TensorSpec]) -> tuple[Linked, dict[str, Library]]:
    started, compiled = time.perf_counter(), GlobalCounters.compile_count
    schedule, outputs = schedule_graph(sink)
    ordered = time.perf_counter()
    linked, libraries = link(schedule, inputs, outputs)
    for observer in observers() if Switch.on else ():
        observer.on_host_work("schedule", started, ordered - started)
        observer.on_host_work("compile", ordered, time.perf_counter() - ordered)
        observer.on_schedule(linked.launches, functools.partial(_source, schedule))
    if DEBUG >= 1:
        devices = list(dict.fromkeys(name for launch in linked.launches for name in launch.devices))
        log(
            f"plan: {len(linked.launches)} steps on {brief_names(devices)}, "
            f"{sum(size for _, size in linked.arenas) / 1e6:.1f} MB of temporaries; scheduled in "
            f"{(ordered - started) * 1e3:.0f} ms, {GlobalCounters.compile_count - compiled} "
            f"kernels compiled in {(time.perf_counter() - ordered) * 1e3:.0f} ms"
        )
    return linked, libraries
