"""A loaded PTX module: lays out its variables, checks a launch against the limits, and runs it."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain

from minitensor.backends.cuda.emulator import native
from minitensor.backends.cuda.emulator.assembler import Space, literal
from minitensor.backends.cuda.emulator.parser import BITS, Entry, Variable, parse
from minitensor.backends.cuda.emulator.translate import describe, translate
from minitensor.errors import CompileError, DeviceError

Region = tuple[int, int]  # an address and a size
Symbols = dict[str, tuple[Space, int]]

_MAX_GRID = (2**31 - 1, 65_535, 65_535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_STATIC_SHARED = 48 * 1024
_MAX_SHARED = 227 * 1024  # that of sm_90
_SHARED_ALIGNMENT = 1024  # of the first array, and of dynamic memory
_SHARED_GAP = 128  # after each array, so that an overrun is a fault and not the next array


class Fault(DeviceError):
    """A kernel did what a GPU would refuse, or would get wrong without a word."""


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _lay_out(
    variables: Iterable[Variable], space: Space, symbols: Symbols, start: int = 0, gap: int = 0
) -> tuple[list[Region], int]:
    """Places variables one after another. Returns their regions, and where the last one ends."""
    regions = []
    for variable in variables:
        start = _round_up(start, variable.alignment)
        symbols[variable.name] = (space, start)
        regions.append((start, variable.size or 0))
        start += (variable.size or 0) + gap
    return regions, start


class _Kernel:
    def __init__(self, entry: Entry, shared: list[Variable], symbols: Symbols) -> None:
        self.entry, symbols = entry, dict(symbols)
        self.parameters, self.parameter_bytes = _lay_out(entry.parameters, Space.PARAM, symbols)
        local = (variable for variable in entry.variables if variable.space == "local")
        self.local, local_end = _lay_out(local, Space.LOCAL, symbols)
        self.local_bytes = _round_up(local_end, 16)

        # A module's shared arrays take room only in the kernels that name them.
        if shared:
            text = " ".join(statement.text for statement in entry.statements)
            shared = [variable for variable in shared if variable.name in text]
        shared = [*shared, *(x for x in entry.variables if x.space == "shared")]
        static = (variable for variable in shared if variable.size is not None)
        self.shared, end = _lay_out(static, Space.SHARED, symbols, _SHARED_ALIGNMENT, _SHARED_GAP)
        self.static_bytes = sum(size for _, size in self.shared)
        if self.static_bytes > _MAX_STATIC_SHARED:
            raise CompileError(
                f"kernel {entry.name} declares {self.static_bytes} bytes of shared memory; "
                f"more than {_MAX_STATIC_SHARED} must be dynamic"
            )
        self.dynamic_start = _round_up(end, _SHARED_ALIGNMENT)
        symbols |= {x.name: (Space.SHARED, self.dynamic_start) for x in shared if x.size is None}

        self.bytecode = translate(entry, symbols)
        self.library = native.interpreter()
        self.operations = array("Q")
        for name in self.bytecode.operations:
            if (address := native.address_of(self.library, name)) is None:
                raise CompileError(f"kernel {entry.name}: the emulator has no operation {name}")
            self.operations.append(address)

    def check_limits(self, grid: Sequence[int], block: Sequence[int], shared_bytes: int) -> None:
        problem = ""
        most = math.prod(self.entry.directives.get("maxntid", [_MAX_THREADS]))
        required = self.entry.directives.get("reqntid")
        if not all(1 <= size <= limit for size, limit in zip(grid, _MAX_GRID, strict=True)):
            problem = f"a grid's sizes run from 1 to {_MAX_GRID}"
        elif not all(1 <= size <= limit for size, limit in zip(block, _MAX_BLOCK, strict=True)):
            problem = f"a block's sizes run from 1 to {_MAX_BLOCK}"
        elif math.prod(block) > min(most, _MAX_THREADS):
            problem = f"a block has at most {min(most, _MAX_THREADS)} threads"
            problem += " by .maxntid" if most < _MAX_THREADS else ""
        elif required and list(block) != [*required, 1, 1][:3]:
            problem = f".reqntid asks for a block of {tuple(required)}"
        elif not 0 <= shared_bytes <= _MAX_SHARED - self.static_bytes:
            total = self.static_bytes + shared_bytes
            problem = f"a block has at most {_MAX_SHARED} bytes of shared memory, not {total}"
        if problem:
            launch = f"grid {tuple(grid)} and block {tuple(block)}"
            raise Fault(f"kernel {self.entry.name} cannot be launched with {launch}: {problem}")

    def pack(self, arguments: Sequence[int]) -> bytes:
        if len(arguments) != len(self.parameters):
            count = len(self.parameters)
            raise Fault(f"kernel {self.entry.name} takes {count} arguments, not {len(arguments)}")
        packed = bytearray(self.parameter_bytes)
        for (start, size), argument in zip(self.parameters, arguments, strict=True):
            packed[start : start + size] = _to_bytes(int(argument), size)
        return bytes(packed)

    def run(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: Sequence[int],
        memory: Iterable[Region],
    ) -> None:
        bytecode = self.bytecode
        launch = native.Launch(
            code=bytecode.code.buffer_info()[0],
            operations=self.operations.buffer_info()[0],
            constants=bytecode.constants.buffer_info()[0],
            parameters=self.pack(arguments),
            constant_count=len(bytecode.constants) // 3,
            register_bytes=bytecode.register_bytes,
            shared_end=self.dynamic_start + shared_bytes,
            dynamic_bytes=shared_bytes,
            local_bytes=self.local_bytes,
            cell_shift=bytecode.smallest_shared_access.bit_length() - 1,
            grid=tuple(grid),
            threads=tuple(block),
        )
        shared = [*self.shared, (self.dynamic_start, shared_bytes)]
        # In the order of Space. The interpreter reorders each list, and needs an item in each.
        lists = [
            array("Q", chain(chain.from_iterable(regions), (0, 0)))
            for regions in (memory, shared, self.parameters, self.local)
        ]
        for space, items in enumerate(lists):
            launch.regions[space] = (items.buffer_info()[0], len(items) // 2)
        outcome = self.library.run_launch(ctypes.byref(launch))
        if outcome == native.NO_MEMORY:
            raise MemoryError(f"the emulator has no memory for a block of {self.entry.name}")
        if outcome == native.FAULTED:
            rest, x = divmod(launch.thread, block[0])
            z, y = divmod(rest, block[1])
            raise Fault(
                f"{describe(self.entry, launch.statement)}, block {tuple(launch.block)}, "
                f"thread {(x, y, z)}: {launch.message.decode()}"
            )


def _to_bytes(value: int, size: int) -> bytes:
    return (value % (1 << 8 * size)).to_bytes(size, "little")


class Module:
    """The kernels of one PTX text, ready to run on host memory."""

    def __init__(self, ptx_text: str) -> None:
        variables, entries = parse(ptx_text)
        self._buffers: list[ctypes.Array[ctypes.c_char]] = []
        self._regions: list[Region] = []
        symbols: Symbols = {
            variable.name: (Space.GLOBAL, self._allocate(variable))
            for variable in chain(variables, *(entry.variables for entry in entries))
            if variable.space in ("global", "const")
        }
        shared = [variable for variable in variables if variable.space == "shared"]
        self._kernels = {entry.name: _Kernel(entry, shared, symbols) for entry in entries}

    def _allocate(self, variable: Variable) -> int:
        size, element = variable.size or 0, BITS[variable.type] // 8
        try:
            data = b"".join(_to_bytes(literal(x, variable.type), element) for x in variable.values)
        except ValueError:
            raise CompileError(f"the emulator cannot initialise {variable.name}") from None
        if len(data) > size:
            raise CompileError(f"{variable.name} has more values than elements")
        buffer = ctypes.create_string_buffer(size + variable.alignment)
        address = _round_up(ctypes.addressof(buffer), variable.alignment)
        ctypes.memmove(address, data, len(data))
        self._buffers.append(buffer)
        self._regions.append((address, size))
        return address

    def parameters(self, symbol: str) -> list[int]:
        """The size in bytes of each of a kernel's parameters. KeyError if there is no such one."""
        return [size for _, size in self._kernels[symbol].parameters]

    def launch(
        self,
        symbol: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int = 0,
        arguments: Sequence[int] = (),
        memory: Iterable[Region] = (),
    ) -> None:
        """Runs a kernel to its end, or raises Fault.

        `arguments` has the bits of each parameter. Global addresses are host addresses, and
        `memory` has the address and the size of each allocation that the kernel may touch.
        """
        kernel = self._kernels[symbol]
        kernel.check_limits(grid, block, shared_bytes)
        kernel.run(grid, block, shared_bytes, arguments, chain(memory, self._regions))
