"""Autotuning, for `BEAM=n`: hill-climbs from a kernel's default config by timing its neighbours.

A neighbour is taken only if it gives the default's results, and is clearly faster twice in a row.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.base.counters import log
from minitensor.base.mesh import Sharding, to_mesh
from minitensor.base.settings import BEAM, DEBUG
from minitensor.codegen import KernelConfig
from minitensor.codegen.loops.axes import accesses
from minitensor.engine.batches import batches
from minitensor.runtime.backend import target_of
from minitensor.runtime.commands import KernelCall, Loaded
from minitensor.runtime.storage import Storage
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_TRIALS_PER_BEAM = 8
_CLEAR_WIN = 0.97
_SECONDS_PER_COMPARISON = 0.03
_FEWEST_RUNS = 5
_TOO_SHORT = 10e-6  # seconds: the clock would decide, not the kernel


def _can_be_timed(kernel: Kernel) -> bool:
    """Not if its sizes or addresses depend on values, which made-up data would misrepresent."""
    indices = [x.src[1] for x in accesses(*kernel.stores) if x.src[1].op is not Ops.VAR]
    nodes = toposort([*kernel.rows, *kernel.columns, *indices])
    slots = sorted(node.arg.slot for node in toposort(kernel.stores) if node.op is Ops.POINTER)
    # Tidying has dropped none of its arguments, and none is read as several types.
    is_whole = slots == list(range(len(slots)))
    return is_whole and not any(node.op in (Ops.VAR, Ops.LOAD) for node in nodes)


class _Benchmark:
    """Made-up operands for a kernel, and a way to run any program for it on them."""

    def __init__(self, kernel: Kernel, device: str) -> None:
        nodes, rng = toposort(kernel.stores), np.random.default_rng(0)
        pointers = sorted((x for x in nodes if x.op is Ops.POINTER), key=lambda x: x.arg.slot)
        self._device = device
        self._memory: dict[UOp, Storage] = {}
        for pointer in pointers:
            size, is_float = capacity(pointer.shape), pointer.dtype.kind == "float"
            values = rng.random(size, np.float32) + 0.5 if is_float else rng.integers(0, 2, size)
            self._fill(pointer, values)
        self._first = {store.src[0]: self._memory[store.src[0]].numpy() for store in kernel.stores}
        self._variables = sorted(node.arg for node in nodes if node.op is Ops.VAR)

    def _fill(self, pointer: UOp, values: NDArray[Any]) -> None:
        home = Sharding.replicated(to_mesh(self._device))
        self._memory[pointer] = Storage.from_array(values, pointer.dtype, home)

    def runner(self, loaded: Loaded) -> Callable[[], float]:
        program, slots = loaded.program, len(self._memory) + len(self._variables)
        call = KernelCall(program, (self._device,), [[(slot, 0) for slot in range(slots)]])
        (batch,) = batches([call], {program.module: loaded.library})

        def run() -> float:
            table = [storage.blocks[0].address for storage in self._memory.values()]
            _, seconds = batch.timed(table + [variable.low for variable in self._variables])
            return seconds[self._device] + 1e-9

        return run

    def results(self, run: Callable[[], float]) -> list[NDArray[Any]]:
        for pointer, values in self._first.items():
            self._fill(pointer, values)
        run()
        return [self._memory[pointer].numpy() for pointer in self._first]

    def agree(self, these: list[NDArray[Any]], those: list[NDArray[Any]]) -> bool:
        """Up to the rounding of sums in another order."""
        for pointer, a, b in zip(self._first, these, those, strict=True):
            room = 0.0
            if pointer.dtype.kind == "float":
                a, b = a.astype(np.float64), b.astype(np.float64)
                share = 1e-2 if pointer.dtype.itemsize < 4 else 1e-4
                room = share * np.abs(b[np.isfinite(b)]).max(initial=0)
            if not np.allclose(a, b, 0, room, equal_nan=True):
                return False
        return True


def _time_ratio(candidate: Callable[[], float], baseline: Callable[[], float]) -> float:
    """The median of their times' ratio. They take turns, so that noise hits both."""
    ratios: list[float] = []
    end = time.perf_counter() + _SECONDS_PER_COMPARISON
    while len(ratios) < _FEWEST_RUNS or time.perf_counter() < end:
        ratios.append(candidate() / baseline())
    return statistics.median(ratios)


def search(
    kernel: Kernel, default: KernelConfig, device: str, build: Callable[[KernelConfig], Loaded]
) -> KernelConfig:
    best, target = default, target_of(device)
    pending, tried = list(default.neighbours(kernel, target)), {default}
    if not pending or not _can_be_timed(kernel):
        return default
    benchmark = _Benchmark(kernel, device)
    baseline, gain = benchmark.runner(build(default)), 1.0
    expected = benchmark.results(baseline)
    if min(baseline() for _ in range(_FEWEST_RUNS)) < _TOO_SHORT:
        return default
    while pending and len(tried) <= BEAM.value * _TRIALS_PER_BEAM:
        if (config := pending.pop(0)) in tried:
            continue
        tried.add(config)
        candidate = benchmark.runner(build(config))
        right = benchmark.agree(benchmark.results(candidate), expected)
        wins = right and _time_ratio(candidate, baseline) < _CLEAR_WIN
        if wins and (ratio := _time_ratio(candidate, baseline)) < _CLEAR_WIN:
            best, baseline, gain = config, candidate, gain / ratio
            pending = list(best.neighbours(kernel, target))
    if DEBUG >= 1:
        log(f"beam: {kernel.name}: {gain:.2f} times as fast after {len(tried)} schedules: {best}")
    return best
