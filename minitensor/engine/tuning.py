"""`BEAM=n`: climbs from a kernel's default schedule to faster neighbours, by timing them.

A neighbour is taken only if it gives the default's results, and wins clearly twice in a row.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.codegen import Schedule
from minitensor.codegen.axes import accesses
from minitensor.config import DEBUG
from minitensor.counters import log
from minitensor.dtype import dtypes, to_numpy
from minitensor.mesh import Sharding, to_mesh
from minitensor.runtime import llvm, pool
from minitensor.runtime.storage import Storage
from minitensor.target import Target
from minitensor.uop.node import capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Kernel, Program
from minitensor.uop.rewrite import toposort

_TRIALS_PER_BEAM = 8
_CLEAR_WIN = 0.97
_SECONDS_PER_RACE = 0.03
_FEWEST_LAPS = 5
_TOO_SHORT = 10e-6  # seconds: the clock would decide, not the kernel


def can_be_timed(kernel: Kernel) -> bool:
    """Not if its sizes or addresses depend on values, which made-up data would misrepresent."""
    indices = [x.src[1] for x in accesses(*kernel.stores) if x.src[1].op is not Ops.VAR]
    nodes = toposort([*kernel.rows, *kernel.columns, *indices])
    return not any(node.op in (Ops.VAR, Ops.LOAD) for node in nodes)


class _Track:
    """Made-up operands for a kernel, and a way to run any program for it on them."""

    def __init__(self, kernel: Kernel) -> None:
        nodes, rng = toposort(kernel.stores), np.random.default_rng(0)
        pointers = sorted((x for x in nodes if x.op is Ops.POINTER), key=lambda x: x.arg[0])
        home, self._memory = Sharding.replicated(to_mesh("LLVM")), {}
        for pointer in pointers:
            size, is_float = capacity(pointer.shape), pointer.dtype.kind == "float"
            values = rng.random(size, np.float32) + 0.5 if is_float else rng.integers(0, 2, size)
            self._memory[pointer] = Storage.holding(values, pointer.dtype, home)
        self._written = [store.src[0] for store in kernel.stores]
        self._first = {pointer: self._memory[pointer].numpy() for pointer in self._written}
        self._arguments = [0] * (pointers[-1].arg[0] + 1)
        for pointer, storage in self._memory.items():
            self._arguments[pointer.arg[0]] = storage.blocks[0].address
        self._arguments += [node.arg.low for node in nodes if node.op is Ops.VAR]

    def runner(self, program: Program) -> Callable[[], float]:
        library = llvm.Library(program.binary)

        def lap() -> float:
            address, start = library.address(program.symbol), time.perf_counter()
            pool.current().run_alone(address, program, self._arguments)
            return time.perf_counter() - start

        return lap

    def results(self, lap: Callable[[], float]) -> list[NDArray[Any]]:
        for pointer, values in self._first.items():
            self._memory[pointer].view(0)[:] = values
        lap()
        return [self._memory[pointer].numpy() for pointer in self._written]

    def agree(self, these: list[NDArray[Any]], those: list[NDArray[Any]]) -> bool:
        """Up to the rounding of sums in another order."""
        for pointer, a, b in zip(self._written, these, those, strict=True):
            wide = to_numpy(dtypes.float64 if pointer.dtype.kind == "float" else pointer.dtype)
            a, b = a.astype(wide), b.astype(wide)
            share = (
                0 if pointer.dtype.kind != "float" else 1e-2 if pointer.dtype.itemsize < 4 else 1e-4
            )
            room = share * np.abs(b[np.isfinite(b)]).max(initial=0) if share else 0
            if not np.allclose(a, b, 0, room, equal_nan=True):
                return False
        return True


def _ratio(challenger: Callable[[], float], holder: Callable[[], float]) -> float:
    """The median of their times' ratio. They take turns, so that noise hits both."""
    ratios: list[float] = []
    end = time.perf_counter() + _SECONDS_PER_RACE
    while len(ratios) < _FEWEST_LAPS or time.perf_counter() < end:
        ratios.append(challenger() / holder())
    return statistics.median(ratios)


def search(
    kernel: Kernel,
    default: Schedule,
    target: Target,
    build: Callable[[Schedule], Program],
    beam: int,
) -> Program:
    """The program of the best schedule that was found."""
    best, program = default, build(default)
    pending, tried = list(default.neighbours(kernel, target)), {default}
    if not pending or not can_be_timed(kernel):
        return program
    track = _Track(kernel)
    holder, gain = track.runner(program), 1.0
    expected = track.results(holder)
    if min(holder() for _ in range(_FEWEST_LAPS)) < _TOO_SHORT:
        return program
    while pending and len(tried) <= beam * _TRIALS_PER_BEAM:
        if (schedule := pending.pop(0)) in tried:
            continue
        tried.add(schedule)
        candidate = build(schedule)
        challenger = track.runner(candidate)
        if not track.agree(track.results(challenger), expected):
            continue
        if (
            _ratio(challenger, holder) < _CLEAR_WIN
            and (ratio := _ratio(challenger, holder)) < _CLEAR_WIN
        ):
            best, program, holder, gain = schedule, candidate, challenger, gain / ratio
            pending = list(best.neighbours(kernel, target))
    if DEBUG >= 1:
        log(f"beam: {kernel.name}: {gain:.2f} times as fast after {len(tried)} schedules: {best}")
    return program
