"""`Selection`: a set of worker ranks, such as the receivers of a command.

It is stored as strides and counts, so it stays small on any number of workers: the ranks 0, 2, 4,
..., 998 are one `StridedBox` with stride 2 and count 500.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Axes = tuple[tuple[int, int], ...]  # a stride and a count for each, from the longest stride down


class StridedBox(NamedTuple):
    """The ranks `first + sum(index * stride)`. A stride is longer than all that is within it."""

    first: int
    axes: Axes = ()

    @staticmethod
    def of(first: int, axes: Iterable[tuple[int, int]]) -> StridedBox | None:
        """None if the axes interleave. Strides may be negative and in any order."""
        axes = [(stride, count) for stride, count in axes if count > 1]
        first += sum(stride * (count - 1) for stride, count in axes if stride < 0)
        nested: list[tuple[int, int]] = []
        reach = 0
        for stride, count in sorted((abs(stride), count) for stride, count in axes):
            if stride <= reach:
                return None
            reach += stride * (count - 1)
            if nested and stride == nested[0][0] * nested[0][1]:
                nested[0] = nested[0][0], nested[0][1] * count
            else:
                nested.insert(0, (stride, count))
        return StridedBox(first, tuple(nested))

    def ranks(self) -> Iterator[int]:
        steps = (range(0, stride * count, stride) for stride, count in self.axes)
        return (self.first + sum(offsets) for offsets in itertools.product(*steps))

    def next_from(self, rank: int) -> int | None:
        """The least of its ranks that is not below `rank`."""
        if rank <= self.first or not self.axes:
            return self.first if rank <= self.first else None
        (stride, count), index = self.axes[0], (rank - self.first) // self.axes[0][0]
        if index >= count:
            return None
        inside = StridedBox(self.first + index * stride, self.axes[1:]).next_from(rank)
        following = self.first + (index + 1) * stride if index + 1 < count else None
        return following if inside is None else inside

    def holds(self, other: StridedBox) -> bool:
        """Whether it plainly does: each axis of the other walks along one of its own."""
        if self.next_from(other.first) != other.first:
            return False
        left, room = other.first - self.first, {}
        for stride, count in self.axes:
            index, left = divmod(left, stride)
            room[stride] = count - 1 - index
        for stride, count in other.axes:
            if (along := next((own for own in room if stride % own == 0), None)) is None:
                return False
            room[along] -= stride // along * (count - 1)
        return all(steps >= 0 for steps in room.values())


def _runs(firsts: list[int], axes: Axes) -> Iterator[StridedBox]:
    """Boxes of one shape. Those that are evenly spaced become one."""
    start = 0
    while start < len(firsts):
        end, stride = start + 1, firsts[min(start + 1, len(firsts) - 1)] - firsts[start]
        while end < len(firsts) and firsts[end] - firsts[end - 1] == stride:
            end += 1
        run = StridedBox.of(firsts[start], (*axes, (stride, end - start)))
        yield run or StridedBox(firsts[start], axes)
        start = start + 1 if run is None else end


def _merged(boxes: Iterable[StridedBox]) -> tuple[StridedBox, ...]:
    found, before = set(boxes), None
    while len(found) != before:
        before, alike = len(found), defaultdict(list)
        for box in sorted(found):
            alike[box.axes].append(box.first)
        found = {run for axes, firsts in alike.items() for run in _runs(firsts, axes)}
    for box in sorted(found):
        if any(other != box and other.holds(box) for other in found):
            found.remove(box)
    return tuple(sorted(found))


class Selection:
    """Some ranks, which `Mesh.slice` gives and `|` unites.

    >>> mesh = Mesh([f"WORKER:{n}" for n in range(4)], dp=2, tp=2)
    >>> (mesh.slice(dp=0) | mesh.slice(tp=1)).ranks
    (0, 1, 3)
    """

    __slots__ = ("_boxes",)

    def __init__(self, ranks: Iterable[int] = ()) -> None:
        self._boxes = _merged(map(StridedBox, ranks))

    @staticmethod
    def _of(*boxes: StridedBox) -> Selection:
        selection = Selection()
        selection._boxes = _merged(boxes)
        return selection

    @property
    def ranks(self) -> tuple[int, ...]:
        """Each once, in order."""
        return tuple(sorted({rank for box in self._boxes for rank in box.ranks()}))

    def _meets(self, start: int, end: float) -> bool:
        """Whether it has a rank from `start` up to, and not including, `end`."""
        found = (box.next_from(start) for box in self._boxes)
        return any(rank is not None and rank < end for rank in found)

    def __or__(self, other: Selection) -> Selection:
        if not isinstance(other, Selection):
            return NotImplemented
        return Selection._of(*self._boxes, *other._boxes)

    def __contains__(self, rank: int) -> bool:
        return self._meets(rank, rank + 1)

    def __iter__(self) -> Iterator[int]:
        return iter(self.ranks)

    def __len__(self) -> int:
        return len(self.ranks)

    def __bool__(self) -> bool:
        return bool(self._boxes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and (
            self._boxes == other._boxes or self.ranks == other.ranks
        )

    def __hash__(self) -> int:
        return hash(min((box.first for box in self._boxes), default=None))

    def __repr__(self) -> str:
        return f"Selection({list(self.ranks)})"
