"""The commands that a back end's executor runs: kernel calls and copies.

Commands are made once and run many times on other memory, so they hold no addresses. Each run has
a table of addresses and variables, and the argument `(slot, offset)`, a `Word`, stands for
`table[slot] + offset`.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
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


Command = KernelCall | list[Copy]  # the moves of one command are independent of each other


def devices_in(command: Command) -> Iterable[str]:
    if isinstance(command, KernelCall):
        return command.devices
    return (name for move in command for name in (move.to_device, move.from_device))


class Batch(Protocol):
    """Commands that one back end is given together."""

    def run(self, table: Sequence[int]) -> int:
        """Zero, or the size that an index was out of range for. Devices may still be at work."""

    def timed(self, table: Sequence[int]) -> tuple[int, Mapping[str, float]]:
        """Runs, waits, and also gives the seconds that each device took."""


class Reserving(abc.ABC):
    """A batch that needs more than its arguments, such as threads, or other processes' memory."""

    is_atomic = False  # whether a run that raises has written nothing, even without `reserve`

    @abc.abstractmethod
    def reserve(self, addresses: Iterable[int]) -> None:
        """Takes that now, while a failure loses nothing. The run's table is 0, then `addresses`."""
