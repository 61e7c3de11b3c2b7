"""The GPU kernel families for stable sorts. They give the positions of the keys, as `argsort` does.

`GroupSort` sorts a row that fits shared memory. Each work-item sorts a few keys in registers, and
the items then merge their runs in pairs until one is left:

    [5 2] [4 1] [8 3] [7 6]  ->  [2 5] [1 4] [3 8] [6 7]  ->  [1 2 4 5] [3 6 7 8]  ->  [1 2 ... 8]

`GroupMerge` joins the sorted runs into which `schedule/parallel_sort.py` cuts a longer row. A key's
place is its place in its own run, plus the number of keys before it in the others, which binary
searches find. In [2 5] [1 4], the 4 goes to place 1 + 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.gpu.items import locate
from minitensor.codegen.gpu.row_groups import RowGroup
from minitensor.codegen.loops.axes import count
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.point import Point
from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv, power_of_two
from minitensor.uop.index import ZERO
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import UOp

_PER_ITEM = 8  # keys, unless the row needs more
_MOST_PER_ITEM = 64
_SEARCHES_TOGETHER = 4  # their loads overlap
_ORIGIN = dtypes.uint16  # a position in a row that fits shared memory


def _within(value: UOp, most: int) -> UOp:
    """An index from memory, with bounds that let it be computed on in 32 bits."""
    return value.cast(dtypes.index).maximum(0).minimum(most)


def _leading(most: int, holds: Callable[[UOp], UOp]) -> UOp:
    """Binary search, with no branches: how many of `range(most)` pass a test before one fails."""
    found = ZERO
    while most:
        step = (most + 1) // 2
        found = found + holds(found + (step - 1)).where(ZERO + step, 0)
        most -= step
    return found


@dataclass(frozen=True)
class GroupSort:
    """A merge sort. Each item sorts a few keys, then makes as many of each merge's results."""

    rows: int  # in a work-group
    lanes: int  # the items that share a row
    each: int  # the keys of one item

    def lower(self, kernel: Kernel) -> Loops:
        group, room = RowGroup(kernel, self.rows, self.lanes), self.lanes * self.each
        builder, ranked, length = group.builder, kernel.stores[0].src[2], kernel.columns[0].src[0]
        key, start = ranked.src[0], group.team * room
        # Neighbouring items go to neighbouring memory, and trade keys to get consecutive ones.
        accessed = [n * self.lanes + group.lane for n in range(self.each)]
        own = [group.lane * self.each + n for n in range(self.each)]
        accessed_slots, own_slots = ([start + at for at in way] for way in (accessed, own))
        # A merge reads one key past the end of a run.
        keys, origins = (builder.shared(x, self.rows * room + 1) for x in (key.dtype, _ORIGIN))

        # Padding has the greatest key, and stays last because the sort is stable.
        read = [(at < length).where(group.read([key], at)[0], key.dtype.max) for at in accessed]
        held = group.exchange(keys, read, accessed_slots, own_slots)
        pairs = _sorted([(x, at.cast(_ORIGIN)) for x, at in zip(held, own, strict=True)])

        def put(pairs: list[tuple[UOp, UOp]], for_buffers: bool = False) -> None:
            for at, pair in zip(own_slots, pairs, strict=True):
                builder.store(keys, at, pair[0])
                builder.store(origins, at, pair[1])
            builder.barrier(group.item, for_buffers)

        # The result may take the place of keys that the other items have read.
        put(pairs, for_buffers=True)
        for level in builder.loop(self.lanes.bit_length() - 1):
            half = UOp.const(1, dtypes.int32) << level.cast(dtypes.int32)  # the items of a run
            nth = _within(group.lane.cast(dtypes.int32) & (2 * half - 1), self.lanes - 1)
            run = _within(half, self.lanes // 2) * self.each
            first = start + (group.lane - nth) * self.each
            pairs = self._merged(builder, keys, origins, first, run, nth * self.each)
            builder.barrier(group.item)
            put(pairs)
        for at, slot in zip(accessed, accessed_slots, strict=True):
            group.write(at, builder.load(origins, slot).cast(ranked.dtype))
        return group.loops()

    def _merged(
        self, builder: Builder, keys: UOp, origins: UOp, first: UOp, run: UOp, skipped: UOp
    ) -> list[tuple[UOp, UOp]]:
        """The results that follow `skipped` others, when the two runs at `first` are merged."""
        fewest, most = (skipped - run).maximum(0), skipped.minimum(run)  # of those, from the left

        def is_skipped(left: UOp) -> UOp:
            at = left.maximum(fewest).minimum(most)
            a, b = (builder.load(keys, first + x) for x in (at, run + skipped - 1 - at))
            return (left < fewest) | ((left < most) & (a <= b))

        left = _leading(run.vmax, is_skipped)
        right = skipped - left
        a, b = builder.load(keys, first + left), builder.load(keys, first + run + right)
        pairs = []
        for _ in range(self.each):
            from_left = (right >= run) | ((left < run) & (a <= b))
            at = first + from_left.where(left, run + right)
            pairs.append((from_left.where(a, b), builder.load(origins, at)))
            following = builder.load(keys, at + 1)
            a, b = from_left.where(following, a), from_left.where(b, following)
            left, right = from_left.where(left + 1, left), from_left.where(right, right + 1)
        return pairs

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[GroupSort]:
        return ()


def _sorted(pairs: list[tuple[UOp, UOp]]) -> list[tuple[UOp, UOp]]:
    """By their keys, in registers. Only neighbours are swapped, which keeps ties in order."""
    for turn in range(len(pairs)):
        for at in range(turn % 2, len(pairs) - 1, 2):
            a, b = pairs[at : at + 2]
            swap = b[0] < a[0]
            pairs[at] = swap.where(b[0], a[0]), swap.where(b[1], a[1])
            pairs[at + 1] = swap.where(a[0], b[0]), swap.where(a[1], b[1])
    return pairs


@dataclass(frozen=True)
class GroupMerge:
    """Merges a row of sorted runs. An item counts the keys that precede its own in each run."""

    items: int  # in a work-group

    def lower(self, kernel: Kernel) -> Loops:
        builder, (column,), (store,) = Builder(kernel.stores), kernel.columns, kernel.stores
        ranked, length = store.src[2], count([column])
        key, origin, run = ranked.src[0], ranked.src[1], int(ranked.src[2].arg)
        groups = ceildiv(count(kernel.rows) * length, self.items)
        group, item = work_item(groups, self.items)
        known, exists = locate([*kernel.rows, column], group * self.items + item)
        point, home = Point(builder, known), known[column] // run

        def preceding(own_key: UOp, other: UOp) -> UOp:
            def precedes(at: UOp) -> UOp:
                (rival,) = point.knowing({column: other * run + at}).values([key])
                return (other < home).where(rival <= own_key, rival < own_key)

            return _leading(run, precedes)

        for _ in builder.when(exists):
            own_key, own_origin = point.values([key, origin])
            rank, others = builder.registers(ranked.dtype, ()), length // run - 1
            builder.store(rank, 0, (known[column] % run).cast(rank.dtype))
            together = ceildiv(others, ceildiv(others, _SEARCHES_TOGETHER))
            for step in builder.loop(ceildiv(others, together)):
                total = builder.load(rank, 0)
                for nth in (step * together + n for n in range(together)):
                    found = preceding(own_key, (home + 1 + nth) % (others + 1))
                    total += (nth < others).where(found, 0).cast(rank.dtype)
                builder.store(rank, 0, total)
            at = _within(builder.load(rank, 0), length - 1)
            point.knowing({column: at, ranked: own_origin}).store([store])
        return Loops(builder.sink(), groups)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[GroupMerge]:
        return ()


def choose_group_sort(kernel: Kernel, target: Target) -> GroupSort | GroupMerge | None:
    key, *merging = kernel.stores[0].src[2].src
    if merging:
        return GroupMerge(target.group_size)
    length = count(kernel.columns)
    lanes = min(target.group_size, power_of_two(ceildiv(length, _PER_ITEM)))
    each = ceildiv(length, lanes) | 1  # odd, so that the items' keys start in different banks
    fitting = (target.shared_bytes - 128) // (lanes * each * (key.dtype.itemsize + 2))
    rows = min(target.group_size // lanes, power_of_two(count(kernel.rows)), fitting)
    return GroupSort(rows, lanes, each) if rows > 0 and each <= _MOST_PER_ITEM else None
