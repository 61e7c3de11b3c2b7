"""The CPU's executor: packs commands into tables, which the thread pool runs in one native call."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

from minitensor.backends.cpu import pool
from minitensor.helpers import round_up
from minitensor.runtime.commands import (
    Command,
    KernelCall,
    Library,
    Repeat,
    Reserving,
    Word,
    devices_in,
    without_loops,
)

_COPY_BYTES_PER_PART = 1 << 17
_RESUME_OFFSET = 32  # in a batch's header, of its first stage and the tests before a pause
_FIRST_TESTS = 4
_SECONDS_UNTIL_PAUSE = 0.01


class _Stage(NamedTuple):
    function: int  # 0 for the top or the bottom of a loop
    instances: Sequence[Sequence[Word]]
    most_parts: int = 1
    cheap_parts: int = 1


def _array(words: Sequence[int]) -> bytearray:
    """With a word to spare, because an empty one has no address."""
    return bytearray(struct.pack(f"{len(words) + 1}q", *words, 0))


@functools.lru_cache(maxsize=1024)
def _packer(words: int) -> Callable[..., bytes]:
    return struct.Struct(f"{words}q").pack


def _address(array: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def _stages(
    commands: Sequence[Command], libraries: Mapping[str, Library], first: int
) -> list[_Stage]:
    """`first` is the number of the first of them in its batch."""
    stages: list[_Stage] = []
    for command in commands:
        if isinstance(command, KernelCall):
            program = command.program
            function = libraries[program.module].address(program.symbol)
            stages.append(
                _Stage(function, command.arguments, program.max_parts, program.cheap_parts)
            )
        elif isinstance(command, Repeat):
            start = first + len(stages) + 1
            body = _stages(command.body, libraries, start)
            top, bottom = (_branch(command, x, start, start + len(body) + 1) for x in (True, False))
            stages += [top, *body, bottom]
        elif isinstance(command, list):
            instances = [[m.to, m.start, *((0, n) for n in m[4:])] for m in command]
            parts = 1 + max(m.length * m.rows for m in command) // _COPY_BYTES_PER_PART
            stages.append(_Stage(pool.library().address("copy"), instances, parts))
    return stages


def _branch(loop: Repeat, is_top: bool, body: int, after: int) -> _Stage:
    condition = (0, 0) if loop.condition is None else loop.condition[1]
    constants = (loop.counter, loop.iterations, -1 if loop.reverse else 1, is_top, body, after)
    return _Stage(0, [[(loop.length, 0), condition, *((0, n) for n in constants)]])


class HostBatch(Reserving):
    """Commands as the tables that `pool.ll` walks in one native call."""

    def __init__(self, commands: Sequence[Command], libraries: Mapping[str, Library]) -> None:
        stages: list[tuple[int, ...]] = []
        words: list[Word] = []
        for function, instances, *parts in _stages(commands, libraries, 0):
            stages.append((function, len(words), len(instances), len(instances[0]), *parts))
            words += (word for instance in instances for word in instance)

        arguments, links = _array([0] * len(words)), _array([n for word in words for n in word])
        first = _address(arguments)
        table = _array([n for f, at, *rest in stages for n in (f, first + 8 * at, *rest)])
        header = _array([_address(table), len(stages), first, _address(links), 0, 0])
        self._alive, self._header = (arguments, links, table, header, libraries), _address(header)
        self._devices = dict.fromkeys(name for command in commands for name in devices_in(command))
        calls = (command for command in without_loops(commands) if isinstance(command, KernelCall))
        self._scratch_bytes = round_up(
            max((x.program.scratch_bytes for x in calls), default=0), 4096
        )
        self._has_loops = any(isinstance(command, Repeat) for command in commands)
        self.is_indivisible = not self._has_loops

    def reserve(self, addresses: Iterable[int]) -> None:
        pool.current().fit_scratch(self._scratch_bytes)  # which also starts the threads

    def run(self, table: Sequence[int]) -> int:
        packed = _packer(len(table))(*table)
        if self._has_loops:
            return self._run_loops(cast(list[int], table), packed)
        return pool.current().run(self._header, packed, self._scratch_bytes)

    def _run_loops(self, table: list[int], packed: bytes) -> int:
        """Loops write to the table, and those that may never end pause now and then."""
        native: Any = ctypes.create_string_buffer(packed)
        status, tests = ~0, _FIRST_TESTS
        while status < 0:
            struct.pack_into("2q", self._alive[3], _RESUME_OFFSET, ~status, tests)
            started = perf_counter()
            status = pool.current().run(self._header, native, self._scratch_bytes)
            is_quick = perf_counter() - started < _SECONDS_UNTIL_PAUSE
            tests = tests * 4 if is_quick else tests // 2 + 1
        table[:] = struct.unpack_from(f"{len(table)}q", native)
        return status

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        started, status = perf_counter(), self.run(table)
        return status, dict.fromkeys(self._devices, perf_counter() - started)
