"""Compiles C with gcc or clang. LLVM's loader takes the objects, so no linker runs."""

from __future__ import annotations

import dataclasses
import functools
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minitensor.backends.cpu import llvm
from minitensor.base import system
from minitensor.base.target import VDPBF16PS
from minitensor.errors import CompileError, DeviceError
from minitensor.helpers import ceildiv
from minitensor.uop.kernel import Source, joined

HOW_TO_INSTALL = "Install clang, or gcc 12 or later, or name one in CC."
FLAGS = (
    *("-O2", "-fPIC", "-w", "-fsigned-char", "-fno-stack-protector"),
    *("-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"),
    # Nothing reads errno or the exception flags, and keeping them would cost the vector forms.
    *("-fno-math-errno", "-fno-trapping-math"),
)
# Left to itself, clang packs a register tile's addresses into vectors, in the innermost loop.
_CLANG_FLAGS = ("-mllvm", "-slp-threshold=8")
_MACHINES = {
    "avx512": ("-march=x86-64-v4", "-mprefer-vector-width=512"),
    "avx2": ("-march=x86-64-v3",),
}
_PROBE = """
#if !__has_builtin(__builtin_shufflevector) || !__has_builtin(__builtin_convertvector)
#error it is too old for the vector extensions
#endif
__VERSION__
"""
_CHARACTERS_PER_RUN = 20_000  # less than this is not worth starting a compiler for


def _run(command: Sequence[str], text: str) -> str:
    try:
        done = subprocess.run(
            [*command, "-x", "c", "-"], input=text, capture_output=True, text=True
        )
    except OSError as error:
        raise CompileError(f"{command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(f"{command[0]}: {done.stderr.strip()[:4000]}")
    return done.stdout


@functools.cache
def find(named: str) -> tuple[tuple[str, ...], str]:
    """The command and the version of the compiler that is named, or of the first that will do."""
    problems = []
    commands = [tuple(shlex.split(named))] if named.strip() else [("clang",), ("gcc",), ("cc",)]
    for command in commands:
        try:
            return command, _run([*command, "-E", "-P"], _PROBE).strip().strip('"')
        except CompileError as error:
            problems.append(str(error).partition("\n")[0])
    raise DeviceError(f"there is no C compiler ({'; '.join(problems)}). {HOW_TO_INSTALL}")


class Compiler:
    def __init__(self, named: str, instruction_set: str) -> None:
        command, version = find(named)
        target = llvm.compiler_for(instruction_set).target
        dots = tuple(dot for dot in target.dots if dot is VDPBF16PS)  # the others have no C
        self.target = dataclasses.replace(target, dots=dots, widens_float16=False)
        own = _CLANG_FLAGS if "clang" in version.lower() else ()
        self.command = (*command, *FLAGS, *own, *_MACHINES.get(self.target.name, ()))
        self.identity: object = (self.command, version, self.target, llvm.host_architecture())

    def compile(self, sources: Sequence[Source]) -> list[bytes]:
        """In as many runs at once as there are cores, with equal shares of the text."""
        size = sum(len(source.text) for source in sources)
        runs = min(system.available_cores(), len(sources), ceildiv(size, _CHARACTERS_PER_RUN))
        shares: list[list[Source]] = [[] for _ in range(runs)]
        for source in sorted(sources, key=lambda source: -len(source.text)):
            min(shares, key=lambda share: sum(len(x.text) for x in share)).append(source)
        with ThreadPoolExecutor(runs) as threads:
            objects = threads.map(self._object, shares)
            found = {x: made for share, made in zip(shares, objects, strict=True) for x in share}
        return [found[source] for source in sources]

    def _object(self, sources: Sequence[Source]) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.o")
            _run([*self.command, "-c", "-o", str(path)], joined(sources))
            return path.read_bytes()

    def load(self, binary: bytes) -> llvm.Library:
        return llvm.Library(binary)

    def assembly(self, source: Source) -> str:
        return _run([*self.command, "-S", "-o", "-"], joined([source]))


compiler_for = functools.cache(Compiler)
