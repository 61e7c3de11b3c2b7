"""Measures what a device can do at best, so that a kernel's speed can be given as a share of it."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minitensor.base import system
from minitensor.base.counters import GlobalCounters, uncounted
from minitensor.base.mesh import device_kind, device_ordinal
from minitensor.base.observers import without_observers
from minitensor.base.settings import THREADS, Context, this_thread
from minitensor.codegen.loops.builder import Builder, lane
from minitensor.dtype import dtypes
from minitensor.errors import DeviceError
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.backend import backend_of, remote_of, target_of
from minitensor.tensor import Tensor
from minitensor.tensor.cell import realize_only
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import AxisType

_CHAINS = 12  # enough independent sums to hide the latency, in 16 registers
_STEPS = 1 << 13  # about a millisecond, so that some round is not interrupted
_STREAMED = 1 << 26  # elements: far more than any cache holds


class Peaks(NamedTuple):
    operations: float  # a second, in float32
    memory: float  # bytes a second


def _best_seconds(step: Callable[[Tensor], Tensor], count: int, device: str, rounds: int) -> float:
    """Of `x = step(x)`, on so many floats. Nothing holds the old `x`, so it may be overwritten."""
    x, wholes, pythons = Tensor.zeros(count, dtype=dtypes.float32, device=device), [], []
    realize_only([x._own])
    for _ in range(1 + rounds):
        x = step(x)
        started, before = time.perf_counter(), GlobalCounters.time_sum_s
        realize_only([x._own])
        pythons.append(time.perf_counter() - started - (GlobalCounters.time_sum_s - before))
        backend_of(device).synchronize(device)
        wholes.append(time.perf_counter() - started)
    if backend_of(device).in_host_memory:
        return min(whole - python for whole, python in zip(wholes, pythons, strict=True))
    # A device with a queue works on while Python is held up, so only Python's least is left out.
    return min(wholes) - min(pythons)


def measure(device: str, rounds: int) -> Peaks:
    """Multiply-adds on registers alone, and an update in place of a large tensor, on all cores."""
    target = target_of(device)
    lanes = 1 if target.group_size else target.lanes(dtypes.float32)
    items = (
        2048 * target.units
        if target.group_size
        else 32 * (THREADS.value or system.available_cores())
    )
    shape, steps = (lanes,) * (lanes > 1), _STEPS // (2 if target.group_size else 1)

    def spin(out: UOp) -> UOp:
        builder, item = Builder([]), UOp.range(items, 0, AxisType.GLOBAL)
        factor = out[item].expand(shape)
        sums = [builder.registers(dtypes.float32, shape) for _ in range(_CHAINS)]
        for number, total in enumerate(sums):
            builder.store(total, 0, factor + number)
        for _ in builder.loop(steps):
            for total in sums:
                builder.store(total, 0, builder.load(total, 0, shape).fma(factor, factor))
        whole = functools.reduce(UOp.__add__, (builder.load(total, 0, shape) for total in sums))
        parts = [lane(whole, n) for n in range(lanes)] if shape else [whole]
        # Zeros stay zeros, so that no round meets a slow number, such as a subnormal one.
        return out[item].store(functools.reduce(UOp.__add__, parts) * 0.0).end(item).sink()

    arithmetic = _best_seconds(lambda x: x.custom_kernel(fxn=spin)[0], items, device, 10 * rounds)
    streaming = _best_seconds(lambda x: x + 1, _STREAMED, device, rounds)
    return Peaks(2 * items * lanes * _CHAINS * steps / arithmetic, 8 * _STREAMED / streaming)


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """For work in the midst of the user's, which no tracer, observer or counter may see."""
    tracer, this_thread.tracer = this_thread.tracer, None
    try:
        with LOCK, Context(NOOPT=0, BEAM=0, DEBUG=0), without_observers(), uncounted():
            yield
    finally:
        this_thread.tracer = tracer


@functools.cache
def _measured(device: str, threads: int) -> Peaks | None:
    with _aside(), contextlib.suppress(MemoryError, DeviceError):  # the user's work comes first
        return measure(device, rounds=3)
    return None


def peaks_of(devices: Sequence[str]) -> Peaks | None:
    """Of these devices together, which may share their hardware. None if they have no speed."""
    backend, remote = backend_of(devices[0]), remote_of(devices[0])
    if backend.is_emulated or not backend.holds_values:
        return None
    one = _measured(remote.local_device() if remote else device_kind(devices[0]), THREADS.value)
    hardware = {device_ordinal(name) % backend.hardware_count() for name in devices}
    count = len(devices if remote else hardware)
    return one and Peaks(one.operations * count, one.memory * count)
