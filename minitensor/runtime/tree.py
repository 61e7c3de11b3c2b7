"""The tree down which commands travel. Each rank has a run of the following ranks below it."""

from __future__ import annotations

from minitensor.selection import Selection


def _branches(top: int, end: int, fanout: int) -> list[range]:
    """The ranks after `top`, as runs that each begin with one of its children."""
    length = max(1, -(-(end - top - 1) // fanout))
    return [range(start, min(start + length, end)) for start in range(top + 1, end, length)]


def children(rank: int, chosen: Selection, size: int, fanout: int) -> list[int]:
    """Where a rank passes a message on to: the children that lead to a chosen rank."""
    below = range(size)
    while below.start != rank:
        below = next(run for run in _branches(below.start, below.stop, fanout) if rank in run)
    return [
        run.start
        for run in _branches(rank, below.stop, fanout)
        if chosen._meets(run.start, run.stop)
    ]
