"""Remote references: frees what the workers hold when the script on rank 0 drops it.

A worker keeps memory and executables under the number of a `Lease`, which lives on rank 0. When
that is garbage collected, the next command to the worker says so.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from minitensor.backends.mpi.world import world
from minitensor.base.mesh import device_kind
from minitensor.base.selection import Selection
from minitensor.registry import WORKERS
from minitensor.runtime.allocator import LOCK

_MOST_OWED = 64 << 20  # bytes that may stay on ranks that no command is going to
_LEAST_BYTES = 1 << 16  # what a lease counts as, however little it holds

_numbers = itertools.count(1)
_ended: deque[tuple[int, Selection, int]] = deque()  # finalizers only append here
_owed: dict[Selection, list[tuple[int, int]]] = defaultdict(list)  # numbers and sizes

# On each worker, by lease.
held: dict[int, Any] = {}


class Lease:
    """When it goes, its ranks drop what they hold under its number, with their next command."""

    __slots__ = ("_size", "number", "ranks")

    def __init__(self, ranks: Selection, size: int = 0) -> None:
        self.number, self.ranks, self._size = next(_numbers), ranks, max(size, _LEAST_BYTES)

    def __del__(self, ended: Any = _ended) -> None:
        ended.append((self.number, self.ranks, self._size))


def _run_on_rank(
    rank: int, ended: list[int], function: Callable[..., Any] | None, *arguments: Any
) -> Any:
    for number in ended:
        held.pop(number, None)
    return function and function(rank, *arguments)


def _covers(chosen: Selection, ranks: Selection) -> bool:
    return ranks == chosen or ranks | chosen == chosen


def _cast(
    chosen: Selection, function: Callable[..., Any] | None, *arguments: Any
) -> dict[int, Any]:
    # Taken out first, because pickling an argument may read a tensor, with a command of its own.
    due = {ranks: _owed.pop(ranks) for ranks in list(_owed) if _covers(chosen, ranks)}
    ended = [number for leases in due.values() for number, _ in leases]
    try:
        return world().cast(chosen, _run_on_rank, ended, function, *arguments)
    except BaseException:  # the news may not have arrived, and does no harm twice
        for ranks, leases in due.items():
            _owed[ranks] += leases
        raise


def command(chosen: Selection, function: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
    """A cast that also brings the news of the leases that have ended."""
    with LOCK:
        while _ended:
            number, ranks, size = _ended.popleft()
            _owed[ranks].append((number, size))
        for ranks, leases in list(_owed.items()):
            if not _covers(chosen, ranks) and sum(size for _, size in leases) > _MOST_OWED:
                _cast(ranks, None)
        return _cast(chosen, function, *arguments)


def is_worker(device: str) -> bool:
    return device_kind(device) == WORKERS
