"""The broadcast tree along which commands travel, so that no rank sends to all the others.

Each rank's subtree is a run of the ranks that follow it. With 7 ranks and a fanout of 2, rank 0
sends to 1 and 4, rank 1 to 2 and 3, and rank 4 to 5 and 6.
"""

from __future__ import annotations

from minitensor.base.selection import Selection


def _branches(top: int, end: int, fanout: int) -> list[range]:
    """The ranks after `top`, as runs that each begin with one of its children."""
    length = max(1, -(-(end - top - 1) // fanout))
    return [range(start, min(start + length, end)) for start in range(top + 1, end, length)]


def _find(rank: int, size: int, fanout: int) -> tuple[range, list[int]]:
    """The run that begins with a rank, and the ranks that lead to it."""
    own, above = range(size), []
    while own.start != rank:
        above.append(own.start)
        own = next(run for run in _branches(own.start, own.stop, fanout) if rank in run)
    return own, above


def depth(rank: int, size: int, fanout: int) -> int:
    return len(_find(rank, size, fanout)[1])


def parent(rank: int, size: int, fanout: int) -> int:
    return _find(rank, size, fanout)[1][-1]


def children(rank: int, chosen: Selection, size: int, fanout: int) -> list[int]:
    """Where a rank passes a message on to: the children that lead to a chosen rank."""
    own, _ = _find(rank, size, fanout)
    runs = _branches(rank, own.stop, fanout)
    return [run.start for run in runs if chosen._meets(run.start, run.stop)]
