"""The mutable state of a `Tensor`: which graph node is its value now, its gradient and history.

Nodes never change, so a write such as `x += 1` points the tensor's `Cell` at a new node. `realize`
computes cells. It also computes the pending ones: writes, detached values and losses that nobody
has read, whose graphs would otherwise keep old weights in memory.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.base.settings import this_thread
from minitensor.engine.donation import is_only_owner
from minitensor.engine.peek import peek, slice_in_memory
from minitensor.engine.realize import compute
from minitensor.engine.values import is_computed, moved, node_for, storage_of, unannotated
from minitensor.errors import DTypeError, IndexingError
from minitensor.runtime.storage import Storage
from minitensor.sharding.placement import sharding_of
from minitensor.tensor.gathered_param import GatheredParam
from minitensor.tensor.history import (
    NO_LEAVES,
    History,
    UsedHistories,
    all_dropped,
    joined,
    only_leaf,
)
from minitensor.tensor.lookups import Lookups, is_lookup_in
from minitensor.tensor.sparse import kept_sparse, missing_parts, on_computed_parts
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort
from minitensor.uop.sparse import Sparse

# A value that builds on unread ones from this many different reads is computed at the next.
_OLDEST_UNREAD = 3
# A tensor that is written this often with no read at all is computed there and then.
_MOST_UNREAD_WRITES = 8
# A loss remembers this many of the scalars that it was made of.
_MOST_TERMS = 16


class _Writes(NamedTuple):
    count_so_far: int = 0
    before: UOp | None = None  # the value that the first of them replaced


class _Pending(threading.local):
    def __init__(self) -> None:
        self.cells: weakref.WeakKeyDictionary[Cell, _Writes] = weakref.WeakKeyDictionary()
        self.reads = 0


_pending = _Pending()
_used: UsedHistories[Cell] = UsedHistories()
_KEPT, _USED = (
    History.KEPT,
    History.USED,
)  # every op needs them, and looking up an enum's member is slow
# Parameters whose first value has not been computed yet.
_uninitialized: weakref.WeakKeyDictionary[Cell, None] = weakref.WeakKeyDictionary()


class Cell:
    __slots__ = (
        "__weakref__",
        "age",
        "created_at",
        "former",
        "gathered",
        "grad",
        "history",
        "is_operand",
        "lookups",
        "requires_grad",
        "serial",
        "terms",
        "unmarked",
        "uop",
    )

    def __init__(self, uop: UOp, requires_grad: bool | None = None) -> None:
        self.uop = uop
        # What was asked for. With True the node is a LEAF, whose arg is a weak reference to us.
        self.requires_grad = requires_grad
        self.grad: Any = None
        self.gathered: GatheredParam | None = None
        self.lookups: Lookups | None = None
        self.history = _KEPT
        self.terms: Sequence[weakref.ref[Cell]] = ()  # of a scalar: the scalars that it is made of
        self.serial: int | None = uop.serial  # of a leaf: a tensor whose node no other has
        self.unmarked = NO_LEAVES  # the unmarked leaves that it comes from
        self.former: Sequence[weakref.ref[UOp]] = ()  # of a leaf: its buffers before writes
        self.is_operand = False  # whether anything has been computed from its present value
        # The count of reads when it was made, or -1 once its value has been computed.
        self.created_at, self.age = _pending.reads, 0
        if this_thread.tracer is not None:
            this_thread.tracer.created(self)

    def inherit_from(self, parents: Sequence[Cell]) -> None:
        """Takes note of the cells that this one's value is computed from."""
        self._inherit(parents)
        for parent in parents:
            if parent.created_at >= 0 and parent.age >= self.age:
                self.age = parent.age + (parent.created_at != self.created_at)
        if not self.uop.shape and self.uop.needs_grad:
            scalars = [
                parent for parent in parents if not parent.uop.shape and parent.keeps_history
            ]
            terms = [term for x in scalars for term in (*x.terms, weakref.ref(x)) if term()]
            self.terms = terms[-_MOST_TERMS:]
        if self.age >= _OLDEST_UNREAD:  # as in `average = 0.9 * average + ...`, never read
            self.realize_soon()

    def _inherit(self, parents: Sequence[Cell]) -> None:
        """Takes over what the parents know of their histories."""
        unmarked = NO_LEAVES
        for parent in parents:
            if parent.history > self.history:
                self.history = parent.history
            parent.is_operand, serial = True, parent.serial
            if parent.unmarked is not NO_LEAVES:
                unmarked = joined(unmarked, parent.unmarked)
            if serial is not None and not parent.requires_grad and parent.uop.dtype.kind == "float":
                unmarked = joined(unmarked, only_leaf(serial))
        self.serial, self.unmarked, self.is_operand = None, unmarked, False
        if self.history is _USED:
            _used.inherit(self, parents)

    def looked_up(self, result: UOp) -> None:
        """Takes note of a value that indexing has given, in case it outlives this one."""
        if this_thread.tracer is None and is_lookup_in(
            x := unannotated(tensors.behind_strides(result)), self.uop
        ):
            self.lookups = self.lookups or Lookups()
            self.lookups.add(x)

    def realize_soon(self) -> None:
        if this_thread.tracer is None:
            _pending.cells.setdefault(self, _Writes())

    def differentiated(self, leaves: Iterable[object]) -> None:
        """After backward(): the history of a loss, and of the terms that it sums, will end."""
        cells = (self, *(term() for term in self.terms))
        if self.history is _USED:  # an earlier loss's term that is still in use does not grow old
            nodes = set(toposort([self.uop], lambda node: not node.needs_grad))
            _used.renew([cell for cell in _used.uses if cell.uop in nodes])
        scalars = [x for x in cells if x is not None and x.keeps_history and not x.requires_grad]
        for cell in scalars:
            cell.history = _USED
            cell.realize_soon()
        if this_thread.tracer is None:
            _end_histories(_used.backward(scalars, leaves))

    @property
    def state(self) -> tuple[Any, ...]:
        """All that a function can change, so that tracing one can be undone."""
        return self.uop, self.requires_grad, self.grad, self.history, self.gathered

    @state.setter
    def state(self, state: tuple[Any, ...]) -> None:
        self.uop, self.requires_grad, self.grad, self.history, self.gathered = state

    @property
    def is_leaf(self) -> bool:
        if self.requires_grad is not True:
            return False
        # In Tensor(data, requires_grad=True).to(devices), the result takes the first one's place.
        value = self.uop.src[0]
        origin = value.src[0] if value.op is Ops.RESHARD else value
        is_gone = origin.op is Ops.LEAF and isinstance(origin.arg, weakref.ref) and not origin.arg()
        return not (origin.src[0] if is_gone else value).needs_grad

    @property
    def keeps_history(self) -> bool:
        return self.uop.needs_grad and self.history <= _USED and not self.is_leaf

    def set_requires_grad(self, wanted: bool | None) -> None:
        if wanted and self.uop.dtype.kind != "float":
            raise DTypeError(f"requires_grad: only floats have gradients, not {self.uop.dtype}")
        if not wanted and not self.uop.needs_grad:
            self.requires_grad, self.history = wanted, History.KEPT
        elif not wanted or self.history is not History.KEPT:
            self.requires_grad = wanted
            self.set_detached(self.uop)
        elif not self.requires_grad:
            self.uop, self.requires_grad = self._leaf(self.uop), True
        if this_thread.tracer is None and self.is_leaf and storage_of(self.uop) is None:
            _uninitialized[self] = None

    def _leaf(self, value: UOp) -> UOp:
        return UOp(Ops.LEAF, value.dtype, (on_default_device(value),), weakref.ref(self))

    def set_detached(self, value: UOp) -> None:
        """Takes a value without its history."""
        value = unannotated(value)
        if value.op is Ops.BUFFER and (value.memory is None or value.memory.is_loaded):
            self.uop = self._leaf(value) if self.requires_grad else value
            self.history, self.terms = History.KEPT, ()
        else:
            self._set_shared(value)

    def _set_shared(self, value: UOp) -> None:
        """Takes a node that may be another's too. It gives way to a buffer when it is computed."""
        value = tensors.stop_gradient(value)
        self.uop = self._leaf(value) if self.requires_grad else self._unmarked(value)
        self.history, self.terms = History.KEPT, ()

    def _unmarked(self, value: UOp) -> UOp:
        is_float = value.dtype.kind == "float"
        return UOp(Ops.UNMARKED, value.dtype, (value,), weakref.ref(self)) if is_float else value

    def as_leaf(self) -> None:
        """Gives a float a node of its own, since equal values are otherwise the same node."""
        self.uop = self._unmarked(self.uop)
        self.serial = self.uop.serial

    def cut(self, value: UOp) -> None:
        """Like `set_detached`, for a value that others have too. No gradient flows on to them."""
        if this_thread.tracer is None and (storage := storage_of(value)) is not None:
            self.set_detached(node_for(storage, value.shape, anywhere=value.device is None))
        else:
            self._set_shared(unannotated(value))
        self.serial, self.unmarked = self.serial or self.uop.serial, NO_LEAVES

    def write(self, value: UOp, parents: Sequence[Cell] | None = None) -> None:
        """Takes a value; with its history, if its `parents` are given and this is no leaf."""
        before = self.uop
        if parents is not None and not self.is_leaf:
            self.uop = self._leaf(value) if self.requires_grad else value
            self._inherit(parents)
        else:
            if self.is_operand and before.op is Ops.BUFFER and self.serial is not None:
                self.former = [*(x for x in self.former if x() is not None), weakref.ref(before)]
            self.cut(value)
            _leaves_change([self])
        _uninitialized.pop(self, None)
        if this_thread.tracer is None and storage_of(self.uop) is None:
            so_far, first = _pending.cells.get(self, _Writes())
            _pending.cells[self] = _Writes(so_far + 1, before if first is None else first)
            if so_far + 1 >= _MOST_UNREAD_WRITES and not self.keeps_history:
                del before, first, value
                realize([])

    def set_storage(self, storage: Storage, like: UOp) -> None:
        """Points at the memory that now holds the value of the node `like`."""
        lost = self.history is not History.KEPT
        self.set_detached(node_for(storage, like.shape, anywhere=like.device is None))
        self.history = History.FREED if lost else History.KEPT
        self.unmarked = all_dropped(self.unmarked)
        if self.serial is None and not self.is_operand:  # no graph holds the node that it had
            self.serial = self.uop.serial


def _leaves_change(cells: Collection[Cell]) -> None:
    if cells and _used.uses and this_thread.tracer is None:
        _end_histories(_used.written(map(weakref.ref, cells)))


def _end_histories(cells: Iterable[Cell]) -> None:
    for cell in cells:
        if cell.history is _USED:
            cell.history = History.RELEASED
            cell.realize_soon()


def on_default_device(value: UOp) -> UOp:
    """The value on the default device, unless it has devices already."""
    if value.device is not None:
        return value
    return tensors.reshard(value, Sharding.replicated(to_mesh(None)))


def with_sharding(value: UOp, sharding: Sharding) -> UOp:
    """The value with this sharding. It is moved only if it has another."""
    if value.device is not None and sharding_of(value) == sharding:
        return value
    return moved(value, sharding)


def all_realized(cells: Iterable[Cell]) -> bool:
    """Whether there is plainly nothing to compute. If so, this counts as a read."""
    for cell in cells:
        if cell.uop.src or type(cell.uop.memory) is not Storage:
            return False
    if _pending.cells.data:  # type: ignore[attr-defined]
        return False
    _pending.reads += 1
    return True


def read_once(cell: Cell, is_dropped: bool) -> NDArray[Any] | None:
    """A cell's value, if there is a short way. See `peek`.

    It is not kept, so only a cell that surely `is_dropped` next has it computed.
    """
    pending = _pending
    if this_thread.tracer is not None or pending.cells.data:  # type: ignore[attr-defined]
        return None
    if _uninitialized.data and _uninitialized_under([cell.uop]):  # type: ignore[attr-defined]
        return None
    if (view := slice_in_memory(cell.uop)) is None and is_dropped and is_only_owner(cell):
        view = peek(cell.uop)
    pending.reads += view is not None
    return view


def realize(cells: Iterable[Cell], writes: dict[Cell, UOp] | None = None) -> None:
    """Computes the cells and everything that is pending.

    `writes` are made too, all of them or, if the computation fails, none. The dict is emptied.
    """
    writes = {} if writes is None else writes
    if this_thread.tracer is not None:
        while writes:
            Cell.write(*writes.popitem())
        return
    _leaves_change(writes)
    asked = dict.fromkeys(cells)
    _pending.reads += 1
    if not (writes or _pending.cells or _uninitialized):
        return realize_only(asked)
    wanted = asked | dict.fromkeys(_pending.cells)
    try:
        if _uninitialized:
            realize_only(_uninitialized_under([*(cell.uop for cell in wanted), *writes.values()]))
        realize_only([cell for cell in wanted if cell not in writes], writes, asked)
    except IndexingError:
        _undo_failing_writes()
        raise
    finally:
        _pending.cells.clear()


def _undo_failing_writes() -> None:
    """A bad batch must not stay in a running statistic, where it would fail every later step."""
    for cell, (_, before) in list(_pending.cells.items()):
        if before is None:
            continue
        if any(node.op is Ops.CHECK for node in toposort([cell.uop], is_computed)):
            try:
                realize_only([cell])
            except IndexingError:
                cell.set_detached(before)


def _uninitialized_under(roots: list[UOp]) -> list[Cell]:
    """Weights are initialised once, and apart from the first step, whose plan then lasts."""
    leaves = (node for node in toposort(roots, is_computed) if node.op is Ops.LEAF)
    cells = dict.fromkeys(leaf.arg() for leaf in leaves)
    return [cell for cell in cells if cell is not None and cell in _uninitialized]


def realize_only(
    cells: Iterable[Cell],
    writes: dict[Cell, UOp] | None = None,
    asked: Container[Cell] | None = None,
) -> None:
    """Computes these cells and makes these writes, and leaves the rest of what is pending.

    If only some were `asked` for, a sparse leaf among the others just has its parts computed.
    """
    values = {} if writes is None else writes
    written = set(values)
    sparse: dict[Cell, Sparse] = {}
    for cell in cells:
        storage = storage_of(cell.uop)
        is_unread = storage is None and asked is not None and cell not in asked
        if is_unread and cell.serial and not cell.uop.needs_grad and (x := kept_sparse(cell.uop)):
            sparse[cell] = x
            del x
        elif storage is None or not storage.is_loaded or cell.history is History.RELEASED:
            values[cell] = cell.uop
        elif (
            not cell.keeps_history
            and is_computed(unannotated(cell.uop))
            and unannotated(cell.uop).src
        ):
            values[cell] = cell.uop  # it was computed for another tensor, and still has its graph
        elif not cell.uop.needs_grad and tensors.is_annotation(cell.uop):
            cell.set_storage(storage, cell.uop)  # a bare buffer takes the short way in each replay
        del storage

    parts = [part for form in sparse.values() for part in missing_parts(form)]
    lookups = [cell.lookups for cell in values if cell.lookups is not None]
    parts += [gather for x in lookups for gather in x.to_compute()]

    def commit(storages: list[Storage]) -> None:
        for (cell, node), storage in zip(values.items(), storages, strict=False):
            if cell in written or not cell.keeps_history:
                cell.set_storage(storage, node)
        computed = dict(zip(parts, storages[len(values) :], strict=True))
        for cell, form in sparse.items():
            cell.set_detached(on_computed_parts(cell.uop, form, computed))
            cell.unmarked = all_dropped(cell.unmarked)
        for cell in (*values, *sparse):
            cell.created_at, cell.age = -1, 0
        for waiting in filter(None, (_uninitialized, _pending.cells)):
            for cell in (*values, *sparse):
                waiting.pop(cell, None)  # type: ignore[attr-defined]
        for held in (values, sparse, parts):
            held.clear()

    if values or parts:
        compute([*values.values(), *parts], commit, [x.release_table for x in lookups])
    elif sparse:
        commit([])
