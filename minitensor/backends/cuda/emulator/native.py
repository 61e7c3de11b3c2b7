"""Compiles and loads the interpreter in `c/`. The disk cache keeps it between processes."""

from __future__ import annotations

import ctypes
import functools
import platform
import subprocess
import tempfile
import threading
from pathlib import Path

from llvmlite import binding

from minitensor.backends.cpu.cc import find
from minitensor.base.settings import CC
from minitensor.errors import CompileError
from minitensor.runtime import cache

_SOURCES = Path(__file__).parent / "c"
_FLAGS = (
    *("-O3", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fwrapv"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_X86_FEATURES = ("avx2", "fma", "bmi", "bmi2", "popcnt")
_lock = threading.Lock()

FAULTED, NO_MEMORY = 1, 2  # they mirror Outcome in c/scheduler.c


class Regions(ctypes.Structure):
    _fields_ = (("items", ctypes.c_void_p), ("count", ctypes.c_uint64))


class Launch(ctypes.Structure):
    """It mirrors Launch in c/machine.h."""

    _fields_ = (
        ("code", ctypes.c_void_p),
        ("operations", ctypes.c_void_p),
        ("constants", ctypes.c_void_p),
        ("parameters", ctypes.c_char_p),
        ("regions", Regions * 4),
        ("constant_count", ctypes.c_uint64),
        ("register_bytes", ctypes.c_uint64),
        ("shared_end", ctypes.c_uint64),
        ("dynamic_bytes", ctypes.c_uint64),
        ("local_bytes", ctypes.c_uint64),
        ("cell_shift", ctypes.c_uint64),
        ("grid", ctypes.c_uint32 * 3),
        ("threads", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("thread", ctypes.c_uint32),
        ("statement", ctypes.c_uint32),
        ("message", ctypes.c_char * 256),
    )


def _machine_flags() -> list[str]:
    if platform.machine() != "x86_64":
        return []
    features = binding.get_host_cpu_features()
    return [f"-m{name}" for name in _X86_FEATURES if features.get(name)]


@functools.cache
def _load(compiler: str) -> ctypes.CDLL:
    program, version = find(compiler)
    command = [*program, *_FLAGS, *_machine_flags()]
    texts = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    key = repr(
        ("PTX interpreter", command, version, platform.machine(), platform.libc_ver(), texts)
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "interpreter.so")
        if (binary := cache.get(key)) is not None:
            path.write_bytes(binary)
        else:
            command += [str(_SOURCES / "scheduler.c"), "-o", str(path), "-lm"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise CompileError(f"{program[0]} cannot build the PTX emulator: {done.stderr}")
            cache.put(key, path.read_bytes())
        return ctypes.CDLL(str(path))


def interpreter() -> ctypes.CDLL:
    with _lock:
        return _load(CC.value)


def address_of(library: ctypes.CDLL, operation: str) -> int | None:
    """Where an operation's function is, if the interpreter has one."""
    function = getattr(library, f"op_{operation}", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value
