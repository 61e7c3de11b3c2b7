"""How long a tensor can be differentiated. That must not depend on when it is read.

A loss that is kept, as in `losses.append(loss)`, would pin the weights and the batch of its step
for ever. So the history of a loss ends when a leaf under it is written, or once many other
backward passes have gone by. A leaf that was never marked keeps no history alive at all.
"""

from __future__ import annotations

import enum
import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

Owner = TypeVar("Owner")

_PASSES_KEPT = 16  # backward passes of other losses that a history outlives


class History(enum.IntEnum):
    """A result's is the greatest of its operands'."""

    KEPT = 0
    USED = 1  # backward() has run from here, and can again for now
    RELEASED = 2  # it cannot, and the graph goes when the value is computed
    FREED = 3  # the graph has gone


class _Use(NamedTuple):
    number: int  # of the backward pass
    leaves: frozenset[object]


class UsedHistories(threading.local, Generic[Owner]):
    """The owners of this thread's USED histories, and what ends each of them."""

    def __init__(self) -> None:
        self.uses: weakref.WeakKeyDictionary[Owner, _Use] = weakref.WeakKeyDictionary()
        self._passes = 0

    def backward(self, owners: Iterable[Owner], leaves: Iterable[object]) -> list[Owner]:
        """Notes a pass from `owners` to `leaves`. Gives the owners whose history is now too old."""
        self._passes += 1
        self.uses.update(dict.fromkeys(owners, _Use(self._passes, frozenset(leaves))))
        oldest = self._passes - _PASSES_KEPT
        return self._taken([owner for owner, use in self.uses.items() if use.number < oldest])

    def renew(self, owners: Iterable[Owner]) -> None:
        for owner in owners:
            self.uses[owner] = self.uses[owner]._replace(number=self._passes)

    def inherit(self, owner: Owner, parents: Iterable[Owner]) -> None:
        """What is computed from a history ends with it."""
        if uses := [self.uses[x] for x in (owner, *parents) if x in self.uses]:
            leaves = frozenset().union(*(use.leaves for use in uses))
            self.uses[owner] = _Use(min(use.number for use in uses), leaves)

    def written(self, leaves: Iterable[object]) -> list[Owner]:
        """Gives the owners whose history ends because these leaves change."""
        changed = set(leaves)
        return self._taken(
            [x for x, use in self.uses.items() if not changed.isdisjoint(use.leaves)]
        )

    def _taken(self, owners: list[Owner]) -> list[Owner]:
        for owner in owners:
            del self.uses[owner]
        return owners


# The unmarked leaves that a value was computed from, as a Bloom filter of their serial numbers with
# the first and last of those; then the same for the leaves of which a part of the way here has been
# computed, and its graph dropped. Every op makes one, so it is a plain tuple.
Unmarked = tuple[int, int, int, int, int, int]

NO_LEAVES: Unmarked = (0, 1 << 62, -1) * 2
_FILTER_BITS = 2039


@functools.lru_cache(maxsize=256)
def only_leaf(serial: int) -> Unmarked:
    return 1 << serial % _FILTER_BITS, serial, serial, 0, 1 << 62, -1


def joined(ours: Unmarked, theirs: Unmarked) -> Unmarked:
    if theirs is NO_LEAVES or theirs is ours:
        return ours
    if ours is NO_LEAVES:
        return theirs
    (a, b, c, d, e, f), (g, h, i, j, k, m) = ours, theirs
    return a | g, b if b < h else h, c if c > i else i, d | j, e if e < k else k, f if f > m else m


def all_dropped(leaves: Unmarked) -> Unmarked:
    return leaves if leaves is NO_LEAVES else leaves[:3] * 2


def may_be_dropped(serial: int, leaves: Unmarked) -> bool:
    bits, first, last = leaves[3:]
    return first <= serial <= last and bits >> serial % _FILTER_BITS & 1 == 1
