"""Turns the launches between a loop's start and its end into one `Repeat`, and counts its work.

An executable's launches are one flat list, as its steps are. Each loop has three slots in a run's
table, before the variables: its counter, how many iterations have run, and its length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from minitensor.runtime.commands import Repeat
from minitensor.uop.node import Dim, UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute, toposort

T = TypeVar("T")

SLOTS_PER_LOOP = 3


class Edge(Protocol):
    """What these functions read of a `Launch`."""

    opens: Repeat | None  # the loop that follows it, without a body
    closes: bool  # whether it is the last of a body


def nested(
    launches: Iterable[Edge], items: Iterable[Iterable[T]], loop: Callable[[Repeat, list[T]], T]
) -> list[T]:
    """Each launch's items in order, with those of a body made into one by `loop`."""
    bodies: list[list[T]] = [[]]
    opened: list[Repeat] = []
    for launch, own in zip(launches, items, strict=True):
        bodies[-1] += own
        if launch.opens is not None:
            opened.append(launch.opens)
            bodies.append([])
        elif launch.closes:
            body = bodies.pop()
            bodies[-1].append(loop(opened.pop(), body))
    return bodies[0]


def iteration_slots(launches: Iterable[Edge]) -> list[int]:
    """For each launch, the slot that will say how often it ran; 0 if it is in no loop."""
    slots, found = [0], []
    for launch in launches:
        found.append(slots.pop() if launch.closes else slots[-1])
        slots += [] if launch.opens is None else [launch.opens.iterations]
    return found


def loop_words(lengths: Sequence[Dim], variables: Sequence[int]) -> list[int]:
    """What the loops' slots hold when a run begins."""
    return [word for length in lengths for word in (0, 0, _value(length, variables))]


def _value(length: Dim, variables: Sequence[int]) -> int:
    if not isinstance(length, UOp):
        return length
    if length.op is Ops.VAR:
        return variables[int(length.arg.name)]
    values = {x: as_index(variables[x.arg.name]) for x in toposort([length]) if x.op is Ops.VAR}
    return max(0, int(substitute([length], values)[0].arg))
