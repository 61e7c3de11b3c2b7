"""The thread pool that runs CPU kernels, from Python's side: starting, sizing and stopping it.

The threads' own code is LLVM IR, in `pool.ll`.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
from ctypes import c_char_p, c_int64, c_void_p
from importlib import resources

from minitensor.backends.cpu import llvm
from minitensor.base import system
from minitensor.base.settings import THREADS
from minitensor.errors import DeviceError
from minitensor.runtime import cache
from minitensor.runtime.block import Block

_MOST_THREADS = 1024
_MOST_IDLE_SCRATCH = 8 << 20  # per thread; one long sort must not keep its memory for ever

_PAUSE = {
    "x86": "declare void @llvm.x86.sse2.pause()\n"
    "define private void @pause() nounwind { call void @llvm.x86.sse2.pause() ret void }",
    "arm": "declare void @llvm.aarch64.hint(i32)\n"
    "define private void @pause() nounwind { call void @llvm.aarch64.hint(i32 1) ret void }",
    "other": "define private void @pause() nounwind { ret void }",
}


class _Thread(ctypes.Structure):
    _fields_ = (
        *(("range", c_int64), ("scratch", c_void_p), ("pool", c_void_p), ("number", c_int64)),
        ("padding", c_int64 * 12),
    )


class _Shared(ctypes.Structure):
    _fields_ = (
        *(("count", c_int64), ("threads", c_void_p), ("stage", c_void_p), ("parts", c_int64)),
        *(("stop", c_int64), ("patience", c_int64), ("native_only", c_int64 * 42)),
        *(("mutex", c_int64 * 16), ("condition", c_int64 * 16)),
    )


def source(architecture: str) -> str:
    return resources.files(__package__).joinpath("pool.ll").read_text() + _PAUSE[architecture]


@functools.cache
def library() -> llvm.Library:
    compiler = llvm.compiler_for("")
    text = source(compiler.architecture)
    key = repr((text, compiler.identity))
    if (binary := cache.get(key)) is None:
        cache.put(key, binary := compiler.object_code(text))
    return llvm.Library(binary)


class Pool:
    """The calling thread and `count - 1` workers. One caller at a time may use it."""

    def __init__(self, count: int) -> None:
        self.count = count
        native, libc = library(), ctypes.CDLL(None)
        self._shared, self._threads = _Shared(), (_Thread * count)()
        self._address = ctypes.addressof(self._shared)
        self._shared.count, self._shared.threads = count, ctypes.addressof(self._threads)
        # A yield lets the thread that is waited for run, if the two share a core. Otherwise it
        # only gives this thread's turn to some other process.
        self._shared.patience = (1 << (8 if count > system.available_cores() else 18)) - 1
        self._scratch = Block(None, 0)
        self._scratch_bytes = 0
        libc.pthread_mutex_init(self._shared.mutex, None)
        libc.pthread_cond_init(self._shared.condition, None)
        self._run = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p, c_char_p)(native.address("run"))
        self._workers: list[c_void_p] = []
        for number, thread in enumerate(self._threads):
            thread.pool, thread.number = self._address, number
            handle, start = c_void_p(), c_void_p(native.address("worker"))
            if number and libc.pthread_create(
                ctypes.byref(handle), None, start, ctypes.byref(thread)
            ):
                self.stop()
                raise DeviceError(f"the system refused thread {number + 1}; set THREADS lower")
            self._workers += [handle] if number else []

    def fit_scratch(self, scratch_bytes: int) -> None:
        """Gives each thread so much scratch memory."""
        held = self._scratch_bytes
        if scratch_bytes > held or (held > _MOST_IDLE_SCRATCH and held > scratch_bytes):
            self._scratch = Block(None, scratch_bytes * self.count)
            self._scratch_bytes = scratch_bytes
            for number, thread in enumerate(self._threads):
                thread.scratch = self._scratch.address + number * scratch_bytes

    def run(self, batch: int, table: bytes, scratch_bytes: int) -> int:
        """See `@run`. The interpreter lock is released meanwhile."""
        if scratch_bytes != self._scratch_bytes:
            self.fit_scratch(scratch_bytes)
        return self._run(self._address, batch, table)  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._shared.stop = 1
        ctypes.CFUNCTYPE(None, c_void_p)(library().address("wake"))(self._address)
        while self._workers:
            ctypes.CDLL(None).pthread_join(self._workers.pop(), None)


_current: list[Pool] = []


def current() -> Pool:
    """The pool for the present value of `THREADS`."""
    count = THREADS.value or system.available_cores()
    if not _current or _current[0].count != count:
        if not 0 < count <= _MOST_THREADS:
            raise DeviceError(
                f"THREADS={count}: it must be from 1 to {_MOST_THREADS}, or 0 for all cores"
            )
        _stop()
        _current.append(Pool(count))
    return _current[0]


@atexit.register
def _stop() -> None:
    if _current:
        _current.pop().stop()


# A child has none of its parent's threads.
os.register_at_fork(after_in_child=_current.clear)
