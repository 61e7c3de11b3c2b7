"""The CPU's executor: packs commands into tables, which the thread pool runs in one native call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter

from minitensor.backends.cpu import pool
from minitensor.helpers import round_up
from minitensor.runtime.commands import Command, KernelCall, Library, Reserving, Word, devices_in

_COPY_BYTES_PER_PART = 1 << 17


def _array(words: Sequence[int]) -> bytearray:
    """With a word to spare, because an empty one has no address."""
    return bytearray(struct.pack(f"{len(words) + 1}q", *words, 0))


def _address(array: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


class HostBatch(Reserving):
    """Commands as the tables that `pool.ll` walks in one native call."""

    def __init__(self, commands: Sequence[Command], libraries: Mapping[str, Library]) -> None:
        stages: list[tuple[int, ...]] = []
        words: list[Word] = []
        for command in commands:
            if isinstance(command, KernelCall):
                program, instances = command.program, command.arguments
                function = libraries[program.module].address(program.symbol)
                parts = program.max_parts, program.cheap_parts
            else:
                instances = [[m.to, m.start, *((0, n) for n in m[4:])] for m in command]
                function = pool.library().address("copy")
                largest = max(m.length * m.rows for m in command)
                parts = 1 + largest // _COPY_BYTES_PER_PART, 1
            stages.append((function, len(words), len(instances), len(instances[0]), *parts))
            words += (word for instance in instances for word in instance)

        arguments, links = _array([0] * len(words)), _array([n for word in words for n in word])
        first = _address(arguments)
        table = _array([n for f, at, *rest in stages for n in (f, first + 8 * at, *rest)])
        header = _array([_address(table), len(stages), first, _address(links), len(words)])
        self._alive, self._header = (arguments, links, table, header, libraries), _address(header)
        self._devices = dict.fromkeys(name for command in commands for name in devices_in(command))
        needs = (
            command.program.scratch_bytes for command in commands if isinstance(command, KernelCall)
        )
        self._scratch_bytes = round_up(max(needs, default=0), 4096)

    def reserve(self, addresses: Iterable[int]) -> None:
        pool.current().fit_scratch(self._scratch_bytes)  # which also starts the threads

    def run(self, table: Sequence[int]) -> int:
        packed = struct.pack(f"{len(table)}q", *table)
        return pool.current().run(self._header, packed, self._scratch_bytes)

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        started, status = perf_counter(), self.run(table)
        return status, dict.fromkeys(self._devices, perf_counter() - started)
