"""The mutable state behind a `Tensor`, and the rules for writing and computing it.

A node stands for one value for ever; a write gives the cell another node. Writes join a list
that the next read computes too, so an unread running statistic cannot pin old weights.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

from minitensor.config import this_thread
from minitensor.engine.realize import compute
from minitensor.engine.values import Holder, bare, computed, node_for, storage_of
from minitensor.errors import DTypeError
from minitensor.mesh import Sharding, to_mesh
from minitensor.runtime.storage import Storage
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

# A value that builds on unread ones from this many different reads ago is computed at the next.
_OLDEST_UNREAD = 8


class _Pending(threading.local):
    def __init__(self) -> None:
        self.cells: weakref.WeakKeyDictionary[Cell, None] = weakref.WeakKeyDictionary()
        self.reads = 0


_pending = _Pending()
# Parameters whose first value has not been computed yet.
_unborn: weakref.WeakKeyDictionary[Cell, None] = weakref.WeakKeyDictionary()


class Cell(Holder):
    __slots__ = ("__weakref__", "age", "born", "grad", "requires_grad", "spent")

    def __init__(self, uop: UOp, requires_grad: bool | None = None) -> None:
        self.uop = uop
        # What was asked for. With True the node is a LEAF, whose arg is a weak reference to us.
        self.requires_grad = requires_grad
        self.grad: Any = None
        self.spent = False  # backward() has started here, so the history may go
        self.born, self.age = _pending.reads, 0
        if this_thread.recorder is not None:
            this_thread.recorder.created(self)

    def follow(self, parents: Iterable[Cell]) -> None:
        """Keeps a chain such as `average = 0.9 * average + ...` from growing for ever unread."""
        for parent in parents:
            if parent.born >= 0:
                self.age = max(self.age, parent.age + (parent.born != self.born))
        if self.age >= _OLDEST_UNREAD:
            self.compute_soon()

    def compute_soon(self) -> None:
        if this_thread.recorder is None:
            _pending.cells[self] = None

    @property
    def is_leaf(self) -> bool:
        return self.requires_grad is True and not self.uop.src[0].needs_grad

    def set_requires_grad(self, wanted: bool | None) -> None:
        if wanted and self.uop.dtype.kind != "float":
            raise DTypeError(f"requires_grad: only floats have gradients, not {self.uop.dtype}")
        if wanted and self.requires_grad is not True:
            self.uop = self._leaf(self.uop)
            if (
                this_thread.recorder is None
                and storage_of(self.uop) is None
                and self.uop.src[0].needs_grad is False
            ):
                _unborn[self] = None
        elif not wanted:
            self.uop = (self.uop.src[0] if self.requires_grad else self.uop).detach()
        self.requires_grad = wanted

    def _leaf(self, value: UOp) -> UOp:
        return UOp(Ops.LEAF, value.dtype, (at_home(value),), weakref.ref(self))

    def hold(self, value: UOp) -> None:
        """Takes a value without its history."""
        value = bare(value).detach()
        self.uop = self._leaf(value) if self.requires_grad else value
        self.spent = False

    def write(self, value: UOp, keep_history: bool = False) -> None:
        if keep_history and value.needs_grad and not self.is_leaf:
            self.uop, self.spent = self._leaf(value) if self.requires_grad else value, False
        else:
            self.hold(value)
        _unborn.pop(self, None)
        if storage_of(self.uop) is None:
            self.compute_soon()

    def settle(self, storage: Storage, like: UOp) -> None:
        """Points at the memory that now holds the value of the node `like`."""
        self.hold(node_for(storage, like.shape, anywhere=like.device is None))
        self.born, self.age = -1, 0

    @property
    def keeps_history(self) -> bool:
        return self.uop.needs_grad and not self.spent and not self.is_leaf


def at_home(value: UOp) -> UOp:
    """The value on the default device, unless it has devices already."""
    if value.device is not None:
        return value
    return tensors.reshard(value, Sharding.replicated(to_mesh(None)))


def realize(cells: Iterable[Cell], writes: dict[Cell, UOp] | None = None) -> None:
    """Computes the cells and every pending write.

    `writes` are made too, all of them or, if the computation fails, none. The dict is emptied.
    """
    writes = {} if writes is None else writes
    if this_thread.recorder is not None:
        while writes:
            Cell.write(*writes.popitem())
        return
    wanted = dict.fromkeys((*cells, *_pending.cells))
    _pending.cells.clear()
    _pending.reads += 1
    if _unborn:
        compute_alone(_unborn_under([*(cell.uop for cell in wanted), *writes.values()]))
    compute_alone([cell for cell in wanted if cell not in writes], writes)


def _unborn_under(roots: list[UOp]) -> list[Cell]:
    """Weights are initialised once, and apart from the first step, whose plan then lasts."""
    leaves = (node for node in toposort(roots, computed.__contains__) if node.op is Ops.LEAF)
    cells = dict.fromkeys(leaf.arg() for leaf in leaves)
    return [cell for cell in cells if cell is not None and cell in _unborn]


def compute_alone(cells: Iterable[Cell], writes: dict[Cell, UOp] | None = None) -> None:
    """Computes these cells and makes these writes, and leaves what is pending."""
    values = {} if writes is None else writes
    written = set(values)
    for cell in cells:
        if storage_of(cell.uop) is None or (cell.spent and cell.uop.needs_grad):
            values[cell] = cell.uop

    def commit(storages: list[Storage]) -> None:
        for (cell, node), storage in zip(values.items(), storages, strict=True):
            if cell in written or not cell.keeps_history:
                cell.settle(storage, node)
            _unborn.pop(cell, None)
        values.clear()

    if values:
        compute(list(values.values()), commit)
