"""A back end whose native code is Arm's, and runs in a second process under `qemu-user`.

Its kernels, its thread pool and the tables that the pool walks are those of the LLVM back end on
an Arm host. Python stays outside the emulator, where it is fast, and the two share their memory.
"""

import ctypes
import itertools
import mmap
import struct
import subprocess
from pathlib import Path
from unittest import mock

from minitensor.backends.cpu import LLVMBackend, executor, llvm, pool
from minitensor.codegen.render.llvm import render
from minitensor.helpers import round_up
from minitensor.runtime.allocator import HOST
from minitensor.runtime.backend import Toolchain

CC = "aarch64-linux-gnu-gcc"
TRIPLE = "aarch64-unknown-linux-gnu"
_PLACE, _BYTES = 0x2000_0000_0000, 1 << 30  # far from what either process maps by itself
_SCRATCH_BYTES = 4 << 20
_RTLD_NOW = 2


class SharedMemory(type(HOST)):
    def __init__(self, path):
        super().__init__(largest=_BYTES)
        words = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)
        with open(path, "w+b") as file:
            file.truncate(_BYTES)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            call = words(("mmap", ctypes.CDLL(None)))
            assert call(_PLACE, _BYTES, access, mmap.MAP_SHARED, file.fileno(), 0) == _PLACE
        self._next = _PLACE

    def raw_alloc(self, size):
        start, self._next = self._next, self._next + round_up(size, 128)
        return start if self._next <= _PLACE + _BYTES else None

    def raw_free(self, address):
        """The tests are small, and the file is sparse."""

    def holding(self, data):
        """A copy of the bytes, with a zero after them."""
        copy = (ctypes.c_char * (len(data) + 1)).from_address(self.raw_alloc(len(data) + 1))
        copy[: len(data)] = bytes(data)
        return copy

    def address_of(self, text):
        return ctypes.addressof(self.holding(str(text).encode()))


class Guest:
    """The emulated process."""

    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self.memory = SharedMemory(folder / "memory")
        source, program = Path(__file__).with_name("guest.c"), folder / "guest"
        subprocess.run([CC, "-O1", source, "-o", program], check=True)
        libc = subprocess.check_output([CC, "-print-file-name=libc.so.6"], text=True).strip()
        root = Path(libc).resolve().parent.parent
        command = ["qemu-aarch64", "-cpu", "max", "-L", root, program, folder / "memory"]
        self.process = subprocess.Popen(
            [*command, str(_PLACE)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        place, self._dlopen, self._dlsym = (self._answer() for _ in range(3))
        assert place == _PLACE

    def _answer(self):
        word = self.process.stdout.read(8)
        assert word, f"the Arm process has ended with {self.process.wait()}"
        return struct.unpack("q", word)[0]

    def call(self, function, *arguments):
        self.process.stdin.write(struct.pack("5q", function, *(*arguments, 0, 0, 0, 0)[:4]))
        return self._answer()

    def symbol(self, name, library=0):
        address = self.call(self._dlsym, library, self.memory.address_of(name))
        assert address, name
        return address

    def load(self, binary):
        path = self._folder / f"{next(self._numbers)}.o"
        path.write_bytes(binary)
        linked = path.with_suffix(".so")
        # Without libgcc, whose helpers a process that loads the object itself may lack.
        subprocess.run([CC, "-shared", "-nostdlib", path, "-o", linked, "-lm", "-lc"], check=True)
        library = self.call(self._dlopen, self.memory.address_of(linked), _RTLD_NOW)
        assert library, "the object needs a symbol that the C library lacks"
        return mock.Mock(["address"], address=lambda name: self.symbol(name, library))


class Pool:
    """Starts and stops the threads as `pool.Pool` does, through the guest's C library."""

    def __init__(self, guest, native, count):
        self._guest, self._native, take = guest, native, guest.memory.raw_alloc
        self._address = take(ctypes.sizeof(pool._Shared))
        self._shared = pool._Shared.from_address(self._address)  # zeros are an unlocked mutex
        self._shared.count, self._shared.threads = count, take(count * ctypes.sizeof(pool._Thread))
        self._shared.patience = 255
        self._run, self._workers = native.address("run"), []
        create, worker = guest.symbol("pthread_create"), native.address("worker")
        for number, thread in enumerate((pool._Thread * count).from_address(self._shared.threads)):
            thread.pool, thread.number, thread.scratch = self._address, number, take(_SCRATCH_BYTES)
            if number:
                guest.call(create, handle := take(8), 0, worker, ctypes.addressof(thread))
                self._workers.append(ctypes.c_int64.from_address(handle).value)

    @property
    def sleepers(self):
        return self._shared.native_only[26]

    def fit_scratch(self, scratch_bytes):
        assert scratch_bytes <= _SCRATCH_BYTES

    def run(self, batch, table, scratch_bytes):
        self.fit_scratch(scratch_bytes)
        shared = self._guest.memory.holding(table)
        status = self._guest.call(self._run, self._address, batch, ctypes.addressof(shared))
        if not isinstance(table, bytes):  # loops write to it
            ctypes.memmove(table, shared, len(table))
        return status

    def stop(self):
        self._shared.stop = 1
        self._guest.call(self._native.address("wake"), self._address)
        for worker in self._workers:
            self._guest.call(self._guest.symbol("pthread_join"), worker)


class Compiler(llvm.Compiler):
    def __init__(self, guest, processor):
        super().__init__("neon", processor)
        self.load, self.objects = guest.load, []

    def object_code(self, text):
        self.objects.append(super().object_code(text))
        return self.objects[-1]


class ArmBackend(LLVMBackend):
    def __init__(self, guest, processor, threads):
        self._guest, self.compiler = guest, Compiler(guest, processor)
        self._native = guest.load(self.compiler.object_code(pool.source("arm")))
        self.pool = Pool(guest, self._native, threads)

    def toolchain(self, device):
        return Toolchain(render, self.compiler, narrows=False)

    def allocator(self, device):
        return self._guest.memory

    def in_the_guest(self):
        """Makes the LLVM back end's executor keep its tables there, and use the pool there."""
        return mock.patch.multiple(
            executor,
            pool=mock.Mock([], current=lambda: self.pool, library=lambda: self._native),
            _array=lambda words, own=executor._array: self._guest.memory.holding(own(words)),
        )

    def executor(self, commands, libraries, layout):
        return Batch(self, commands, libraries)


class Batch(executor.HostBatch):
    def __init__(self, backend, commands, libraries):
        self._backend = backend
        with backend.in_the_guest():
            super().__init__(commands, libraries)

    def run(self, table):
        with self._backend.in_the_guest():
            return super().run(table)
