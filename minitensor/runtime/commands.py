"""The commands that a back end's executor runs: kernel calls, copies and loops of them.

Commands are made once and run many times on other memory, so they hold no addresses. Each run has
a table of addresses and variables, and the argument `(slot, offset)`, a `Word`, stands for
`table[slot] + offset`.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from minitensor.uop.kernel import Program

Word = tuple[int, int]
Parts = tuple[tuple[str, int], ...]  # each device of a mesh, with the bytes that it holds
Library = Any  # loaded code, valid while it lives. Only the back end's own batches look inside


class Loaded(NamedTuple):
    program: Program
    library: Library


class KernelCall(NamedTuple):
    """One kernel on several devices at once, with each one's buffers and then its variables."""

    program: Any  # a Program. Workers get the Kernel, and each compiles it for its own back end
    devices: tuple[str, ...]
    arguments: list[list[Word]]
    checks: bool = False  # whether it can report an index that is out of range


class Copy(NamedTuple):
    """Rows of bytes, from one device's memory to the same or another's."""

    to_device: str
    from_device: str
    to: Word
    start: Word
    length: int
    rows: int = 1
    to_step: int = 0
    from_step: int = 0


class Start(NamedTuple):
    """Begins the copies of an exchange, behind all earlier work of the devices at their ends.

    Only a back end that `overlaps` is given one, and a `Wait` follows in the same batch for each of
    those devices. Until then, none reads what is being written or writes what is being read.
    """

    number: int
    moves: list[Copy]


class Wait(NamedTuple):
    """Holds the devices' later work back until their copies of a `Start` are over. Others go on."""

    number: int
    devices: tuple[str, ...]


class Repeat(NamedTuple):
    """Runs its body once for each value of a counter, which kernels read from the table.

    Only a back end that `runs_loops` is given one. Its batch writes to the run's table.
    """

    body: list[Any]  # commands
    counter: int  # the slot that goes from 0 up to the length, or down
    iterations: int  # the slot to which 1 is added for each
    length: int  # the slot that holds it
    reverse: bool = False
    condition: tuple[str, Word] | None = None  # a byte on a device. The loop ends when that is 0


# The moves in a list are independent of each other.
Command = KernelCall | list[Copy] | Start | Wait | Repeat


def without_loops(commands: Iterable[Command]) -> Iterator[Command]:
    """The commands, with each loop replaced by its body."""
    for command in commands:
        yield from without_loops(command.body) if isinstance(command, Repeat) else (command,)


def devices_in(command: Command) -> Iterable[str]:
    if isinstance(command, Repeat):
        tested = command.condition[:1] if command.condition else ()
        return (*tested, *(name for inner in command.body for name in devices_in(inner)))
    if isinstance(command, KernelCall | Wait):
        return command.devices
    moves = command.moves if isinstance(command, Start) else command
    return (name for move in moves for name in (move.to_device, move.from_device))


def self_contained(commands: Iterable[Command]) -> list[Command]:
    """Some of an executable's commands as a batch, which waits for just what it starts."""
    kept: list[Command] = []
    waiting: dict[int, set[str]] = {}
    for command in commands:
        if isinstance(command, Start):
            waiting[command.number] = set(devices_in(command))
        elif isinstance(command, Wait):
            left = waiting.get(command.number, set())
            command = Wait(command.number, tuple(filter(left.__contains__, command.devices)))
            left.difference_update(command.devices)
            if not command.devices:
                continue
        kept.append(command)
    return kept + [Wait(number, tuple(sorted(left))) for number, left in waiting.items() if left]


class Batch(Protocol):
    """Commands that one back end is given together."""

    def run(self, table: Sequence[int]) -> int:
        """Zero, or the size that an index was out of range for. Devices may still be at work."""

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        """Runs, waits, and also gives the seconds that each device took."""


class Reserving(abc.ABC):
    """A batch that needs more than its arguments, such as threads, or other processes' memory."""

    is_atomic = False  # whether a run that raises has written nothing, even without `reserve`
    is_indivisible = False  # whether all its writes are made by one native call

    @abc.abstractmethod
    def reserve(self, addresses: Iterable[int]) -> None:
        """Takes that now, while a failure loses nothing. The run's table is 0, then `addresses`."""
