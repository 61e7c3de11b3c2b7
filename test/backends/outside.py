"""A whole back end outside the package, as docs/extending.md describes it.

Its memory goes by handles that only it can follow, like a GPU's. Its kernels are the package's C,
built as a shared library and called one after another.
"""

import ctypes
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from minitensor import registry
from minitensor.base.target import Target
from minitensor.codegen.render import c
from minitensor.errors import CompileError
from minitensor.runtime.allocator import Allocator, host_array
from minitensor.runtime.backend import Backend, Toolchain, backend_of
from minitensor.runtime.commands import KernelCall, devices_in
from minitensor.uop.kernel import joined


class Memory(Allocator):
    def __init__(self):
        super().__init__(largest=1 << 30)
        self.buffers, self._handles = {}, itertools.count(1)

    def raw_alloc(self, size):
        self.buffers[handle := next(self._handles)] = np.empty(size, np.uint8)
        return handle

    def raw_free(self, address):
        del self.buffers[address]

    def read(self, address, shape, dtype):
        return np.ndarray(shape, dtype, self.buffers[address])

    def write(self, address, values, dtype):
        np.copyto(self.read(address, values.shape, dtype), values, casting="unsafe")


class Compiler:
    target = Target("outside", vector_bytes=16, vector_registers=16)
    command = ("cc", "-O1", "-w", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fPIC")
    identity = (command, target)

    def _run(self, sources, *options):
        with tempfile.TemporaryDirectory() as folder:
            command = [*self.command, "-x", "c", "-", *options, "-o", out := Path(folder, "out")]
            done = subprocess.run(command, input=joined(sources), capture_output=True, text=True)
            if done.returncode:
                raise CompileError(done.stderr)
            return out.read_bytes()

    def compile(self, sources):
        return [self._run(sources, "-shared", "-lm")] * len(sources)

    def load(self, binary):
        # The loader would take a name that it has seen for the same library.
        with tempfile.NamedTemporaryFile(suffix=f"{hash(binary)}.so") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(file.name)

    def assembly(self, source):
        return self._run([source], "-S").decode()


class Executor:
    """A word is a slot of the run's table and a constant: a handle and an offset, or a number."""

    def __init__(self, commands, libraries, memory):
        self._commands, self._libraries, self._buffers = commands, libraries, memory.buffers

    def _call(self, program, words, table):
        values = [table[slot] + constant for slot, constant in words]
        for at in program.interface.buffers:
            values[at] = self._buffers[table[words[at][0]]].ctypes.data + words[at][1]
        arguments, status = np.array(values, np.int64), np.zeros(1, np.int64)
        scratch = np.empty(program.scratch_bytes, np.uint8)
        part, parts = ctypes.c_long(0), ctypes.c_long(1)
        kernel = self._libraries[program.module][program.symbol]
        kernel(arguments.ctypes, part, parts, scratch.ctypes, status.ctypes)
        return int(status[0])

    def _rows(self, move, device, word, step, table):
        address, offset = table[word[0]], word[1]
        if backend_of(device).in_host_memory:
            memory = host_array(address, (offset + (move.rows - 1) * step + move.length,))
        else:
            memory = self._buffers[address]
        return np.ndarray((move.rows, move.length), np.uint8, memory, offset, (step, 1))

    def run(self, table):
        for command in self._commands:
            if isinstance(command, KernelCall):
                for words in command.arguments:  # one list for each device
                    if status := self._call(command.program, words, table):
                        return status
                continue
            for move in command:
                source = self._rows(move, move.from_device, move.start, move.from_step, table)
                self._rows(move, move.to_device, move.to, move.to_step, table)[...] = source
        return 0

    def timed(self, table):
        start, status = time.perf_counter(), self.run(table)
        devices = {name for command in self._commands for name in devices_in(command)}
        return status, dict.fromkeys(devices, time.perf_counter() - start)


class OutsideBackend(Backend):
    def __init__(self):
        self._memory, self._toolchain = Memory(), Toolchain(c.render, Compiler())

    def toolchain(self, device):
        return self._toolchain

    def allocator(self, device):
        return self._memory

    def executor(self, commands, libraries, layout):
        return Executor(commands, libraries, self._memory)

    def describe(self):
        yield "C on one thread"


registry.register("OUTSIDE", OutsideBackend())
