"""Writes loop UOps in program order, so that a kernel family reads like the code it makes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from minitensor.dtype import AddrSpace, DType, dtypes, integer_of
from minitensor.uop.index import FALSE, TRUE, ZERO, both
from minitensor.uop.node import Dim, Shape, UOp, as_index, capacity
from minitensor.uop.opcodes import Fence, Ops
from minitensor.uop.records import FenceArg

MOST_STACK_BYTES = 4096  # larger arrays of registers go to scratch memory
MOST_PARTS = 1 << 12
# A kernel is called once per part, on whichever thread is free.
PART = UOp.variable("part", 0, MOST_PARTS - 1)
PARTS = UOp.variable("parts", 1, MOST_PARTS)


class Loops(NamedTuple):
    sink: UOp
    max_parts: int = 1
    cheap_parts: int = MOST_PARTS  # see Program


def share(total: Dim) -> tuple[UOp, UOp]:
    """Where this part's share of `total` pieces of work starts and ends."""
    if total == 1:
        return ZERO, as_index(1)
    return PART * total // PARTS, (PART + 1) * total // PARTS


def work_item(groups: int, size: int) -> tuple[UOp, UOp]:
    """On a GPU a part is a work-group. Gives its number, and an item's number within it."""
    return UOp.variable("part", 0, groups - 1), UOp.variable("item", 0, size - 1)


class Builder:
    """Chains each effect after the one before. Loops are generators: `for i in b.loop(n): ...`."""

    def __init__(self, stores: Iterable[UOp]) -> None:
        self._outputs = {store.src[0] for store in stores}
        self._ids = itertools.count(1000)  # clear of the counters of the kernel's definition
        self._before: tuple[UOp, ...] = ()  # what the next effect must follow
        self._last: tuple[UOp, ...] = ()  # the latest effect, without the loads since
        self._guard: tuple[UOp, ...] = ()  # the innermost open loop that may not run at all
        self.is_reached = TRUE  # whether all the open loops run, for what may be hoisted from them

    def _advance(self, effect: UOp) -> None:
        self._before = self._last = (effect,)

    def loop(self, extent: Dim, unroll: bool = False) -> Iterator[UOp]:
        end = as_index(extent)
        if end.op is Ops.CONST and (unroll or end.arg <= 1):
            yield from map(as_index, range(end.arg))
            return
        counter, outer = UOp.range(end, next(self._ids)), (self._guard, self.is_reached)
        self._advance(UOp.group(*self._before, counter))
        if end.vmin <= 0:
            self._guard, self.is_reached = self._last, both(self.is_reached, end > 0)
        yield counter
        self._guard, self.is_reached = outer
        self._advance(UOp.group(*self._before).end(counter))

    def when(self, condition: UOp) -> Iterator[UOp]:
        """A loop that runs once if `condition` holds."""
        if condition is not FALSE:
            yield from self.loop(1 if condition is TRUE else condition.where(as_index(1), ZERO))

    def registers(self, dtype: DType, lanes: Shape) -> UOp:
        return UOp.placeholder(lanes or (1,), dtype, next(self._ids), AddrSpace.REG)

    def scratch(self, dtype: DType, size: int) -> UOp:
        return UOp.placeholder((size,), dtype, next(self._ids), AddrSpace.LOCAL)

    def shared(self, dtype: DType, size: int) -> UOp:
        return UOp.placeholder((size,), dtype, next(self._ids), AddrSpace.SHARED)

    def barrier(self, item: UOp, for_buffers: bool = False) -> None:
        """Waits for the group's other items, and for their accesses to shared memory or to all."""
        self.effect(Ops.BARRIER, (item, *self._before), for_buffers)

    def fence(self, item: UOp, kind: Fence, unfinished: int = 0) -> None:
        self.effect(Ops.FENCE, (item, *self._before), FenceArg(kind, unfinished))

    def effect(self, op: Ops, sources: tuple[UOp, ...], arg: object = None) -> None:
        self._advance(UOp(op, dtypes.void, sources, arg))

    def ordered(self, op: Ops, dtype: DType, *sources: UOp, arg: object = None) -> UOp:
        """A value that is made between the latest effect and the next."""
        value = UOp(op, dtype, (*sources, *self._last), arg)
        self.finish(value)
        return value

    def all_reduce(self, value: UOp, op: Ops, items: int) -> UOp:
        """Combines the values of so many neighbours in a warp. All of them get the same bits."""
        for level in range(items.bit_length() - 1):
            value = value.alu(op, self._of_neighbour(value, 1 << level))
        return value

    def _of_neighbour(self, value: UOp, bits: int) -> UOp:
        if value.dtype is dtypes.bool:
            return self._of_neighbour(value.cast(dtypes.uint32), bits).ne(0)
        whole = value.bitcast(integer_of(value.dtype.itemsize, signed=False))
        words = [whole, whole >> 32] if value.dtype.itemsize > 4 else [whole]
        low, *high = (
            self.ordered(Ops.BUTTERFLY, dtypes.uint32, x.cast(dtypes.uint32), arg=bits).cast(
                x.dtype
            )
            for x in words
        )
        return (low | high[0] << 32 if high else low).bitcast(value.dtype)

    def latest(self, pointer: UOp) -> UOp:
        """The memory as a read finds it now."""
        return pointer.after(*self._last)

    def copy(self, to: UOp, at: UOp, load: UOp, count: UOp, elements: int) -> None:
        """Starts to fill shared memory with `count` elements from a load's on, and then zeros."""
        self.effect(Ops.ASYNC_COPY, (to.after(*self._before), at, *load.src[:2], count), elements)

    def load(self, pointer: UOp, index: Dim, lanes: Shape = (), gate: UOp = TRUE) -> UOp:
        """A scalar, or `lanes` elements from a scalar index on, or those at a vector of indices."""
        changes = pointer.arg.space is not AddrSpace.GLOBAL or pointer in self._outputs
        # An input's load is free to leave any loop that it does not depend on, except one that
        # keeps it from reading out of bounds.
        memory = pointer.after(*(self._last if changes else self._guard))
        gates = () if gate is TRUE else (gate,)
        position = index if isinstance(index, UOp) else as_index(index)
        value = UOp(Ops.LOAD, pointer.dtype, (memory, position, *gates), lanes)
        if changes:
            self.finish(value)
        return value

    def finish(self, *values: UOp) -> None:
        """Has the values computed before the next effect."""
        self._before += values

    def store(self, pointer: UOp, index: Dim, value: UOp, gate: UOp = TRUE) -> None:
        gates = () if gate is TRUE else (gate,)
        position = index if isinstance(index, UOp) else as_index(index)
        sources = (pointer.after(*self._before), position, value, *gates)
        self.effect(Ops.STORE, sources)

    def prefetch(self, pointer: UOp, index: UOp, for_writing: bool) -> None:
        sources = (pointer.after(*self._before), index)
        self.effect(Ops.PREFETCH, sources, for_writing)

    def sink(self) -> UOp:
        return UOp.sink(*self._last)


def shuffle(a: UOp, b: UOp, lanes: Iterable[int]) -> UOp:
    return UOp(Ops.SHUFFLE, a.dtype, (a, b), tuple(lanes))


def lane(vector: UOp, position: int) -> UOp:
    return UOp(Ops.LANE, vector.dtype, (vector,), position)


def stack(values: Sequence[UOp]) -> UOp:
    return UOp(Ops.STACK, values[0].dtype, tuple(values))


def unstack(vector: UOp) -> list[UOp]:
    return [lane(vector, n) for n in range(capacity(vector.shape))]


def tree_reduce(values: list[UOp], op: Ops) -> UOp:
    """Combines values in a tree, whose steps do not wait for each other."""
    while (half := len(values) // 2) > 0:
        pairs = zip(values[:half], values[half:], strict=False)
        values = [a.alu(op, b) for a, b in pairs] + values[2 * half :]
    return values[0]


def across_lanes(vector: UOp, op: Ops) -> UOp:
    """Combines a vector's lanes into one value."""
    lanes = capacity(vector.shape)
    while lanes > 2:
        lanes //= 2
        low, high = (shuffle(vector, vector, range(at, at + lanes)) for at in (0, lanes))
        vector = low.alu(op, high)
    return lane(vector, 0).alu(op, lane(vector, 1))
