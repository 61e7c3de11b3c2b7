"""Lets a table be updated in place while rows that were looked up in it are still held.

    rows = embedding(ids);  loss(rows).backward();  optimizer.step()

`rows` has the old table in its graph, so the step would have to copy all of it. But if nothing
except lookups can reach the old table, their results are all that anybody can learn of it. The step
then computes those too, and the old table gives up its memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from minitensor.engine.donation import has_owners
from minitensor.engine.realize import compute
from minitensor.engine.values import node_for
from minitensor.runtime.storage import Storage, TensorSpec
from minitensor.uop import tensors
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.sparse import is_small_part


class Lookups:
    """The lookups in one parameter since it was last written. It keeps none of them alive."""

    def __init__(self) -> None:
        self._made: weakref.WeakKeyDictionary[UOp, None] = weakref.WeakKeyDictionary()
        # Whether the last write found them still held. Only then is it worth computing them.
        self._were_held = False

    def add(self, gather: UOp) -> None:
        self._made[gather] = None

    def to_compute(self) -> list[UOp]:
        """What the next write should compute besides."""
        return [x for x in self._made if x.memory is None] if self._were_held else []

    def release_table(self) -> None:
        """Is called once the parameter, and the graph that writes it, have let go of the table."""
        gathers = list(self._made)
        self._made.clear()
        gathers = [x for x in gathers if x.src[0] is gathers[-1].src[0]]
        self._were_held = (
            bool(gathers)
            and has_owners(gathers[0], len(gathers))
            and has_owners(gathers[0].src[0], 1)
        )
        if self._were_held and all(gather.memory is not None for gather in gathers):
            table = gathers[0].src[0].src[0]
            table.memory = _LookedUpRows(table.memory.spec, gathers)


def is_lookup_in(gather: UOp, leaf: UOp) -> bool:
    """Whether it takes a small part of a parameter that is in memory."""
    if gather.op is not Ops.GATHER or gather.src[0] is not leaf or leaf.op is not Ops.LEAF:
        return False
    return leaf.src[0].op is Ops.BUFFER and is_small_part(capacity(gather.shape), leaf.shape)


class _LookedUpRows(Storage):
    """A table that is right where it was looked up. Only a copy of such a lookup will read it."""

    __slots__ = ("_lookups",)

    def __init__(self, spec: TensorSpec, gathers: Sequence[UOp]) -> None:
        self.spec, self.packed = spec, None
        self._lookups = [(x.src[1], node_for(x.memory, x.shape), x.arg) for x in gathers]

    def __getattr__(self, name: str) -> Any:
        if name != "blocks":
            raise AttributeError(name)
        table = tensors.full(self.spec.shape, 0, self.spec.dtype)
        for index, rows, axis in self._lookups:
            table = tensors.scatter(table, index, rows, axis, None)
        made: list[Storage] = []
        compute([tensors.reshard(table, self.spec.sharding)], made.extend)
        self.blocks, self._lookups = made[0].blocks, []
        return self.blocks
