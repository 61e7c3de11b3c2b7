"""The tracer: runs Python code for its graph alone, logs what it did, and undoes that.

    with Tracer() as tracer:
        w.assign(w - x * Tensor.rand(3))

Nothing is computed in the block. Afterwards, even after an exception, `w` and the random state are
as before. `tracer.externals` says that the block read `w` and `x`, and has the graph that it wrote
to `w`; `tracer.draws` has the random key. A subclass chooses the stand-ins: the nodes that tensors
from outside hold during the block, and at which the traced graph therefore ends.
"""

from __future__ import annotations

import dataclasses
import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from minitensor.base.settings import TRAINING, this_thread
from minitensor.engine.values import unannotated
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell
from minitensor.tensor.gathered_param import GatheredParam
from minitensor.tensor.ops.random import generator
from minitensor.trace import tree
from minitensor.uop.node import UOp


@dataclass(frozen=True)
class GradOf:
    position: int  # of the external whose `.grad` this is


# How the code reached a tensor from outside: as the argument at a position, as a `.grad`, or by
# capturing it.
Path = int | GradOf | weakref.ref[Cell]


class Traced(NamedTuple):
    """A value that the code made."""

    node: UOp
    requires_grad: bool | None

    @staticmethod
    def of(cell: Cell) -> Traced:
        return Traced(unannotated(cell.uop), cell.requires_grad)


@dataclass
class External:
    """A tensor that existed before the trace, and what the code did with it."""

    cell: Cell
    position: int
    paths: list[Path]
    before: tuple[Any, ...]  # the state to go back to
    stand_in: UOp
    had_no_grad: bool = False  # the code saw that the `.grad` from before was None
    grad_known: bool = False  # the code has read or set `.grad`
    sets_grad: bool = False
    # These are filled in when the trace ends.
    requires_grad: bool | None = None
    gathered: GatheredParam | None = None
    new_value: Traced | None = None
    new_grad: Traced | int | None = None  # an int is the position of another external

    def set_detached(self, stand_in: UOp) -> None:
        self.cell.set_detached(stand_in)
        self.stand_in = stand_in


class Tracer:
    """A context manager for one trace. Tensors find it as `this_thread.tracer`."""

    def __init__(self) -> None:
        self.externals: dict[Cell, External] = {}
        self.draws: list[UOp | int] = []  # the random keys drawn and the seeds set, in order
        self.decisions: dict[UOp, bool] = {}  # conditions on variables that the code acted on
        self.training = TRAINING.value  # as the code left it
        self._made: weakref.WeakSet[Cell] = weakref.WeakSet()
        # The code gets a tensor object of its own for each argument. Any other object with the
        # same cell shows that it also captures that tensor.
        self._handles: dict[int, weakref.ref[Any]] = {}

    def __enter__(self) -> Self:
        self._before = this_thread.tracer, generator.state, TRAINING.value
        this_thread.tracer = self
        return self

    def __exit__(self, *error: object) -> None:
        self.training = TRAINING.value
        this_thread.tracer, generator.state, TRAINING.value = self._before
        for cell, external in self.externals.items():
            external.requires_grad, external.gathered = cell.requires_grad, cell.gathered
            if unannotated(cell.uop) is not external.stand_in:
                external.new_value = Traced.of(cell)
            if external.sets_grad and cell.grad is not None:
                other = self.externals.get(cell.grad._own)
                external.new_grad = Traced.of(cell.grad._own) if other is None else other.position
            cell.state = external.before

    def stand_in(self, external: External) -> None:
        """Is called when the code first reaches a tensor, and may have it `hold` another node."""

    def handle(self, cell: Cell, path: Path) -> Tensor:
        """The tensor to give the code, so that its uses of `cell` are logged under `path`."""
        self._reach(cell, path)
        handle = Tensor._from_cell(cell)
        self._handles[id(handle)] = weakref.ref(handle)
        return handle

    def returned(self, result: Any, arguments: Iterable[Any]) -> tuple[Any, list[Traced | UOp]]:
        """The structure and the leaves of what a function returned for these arguments.

        An object counts as a container if it is a dataclass or holds a tensor of this trace. Any
        other, such as a model, is a constant.
        """
        whole = {id(x) for x in arguments if not dataclasses.is_dataclass(x)}

        def static(value: Any) -> tree.Static | None:
            opens = id(value) not in whole and tree.can_rebuild(value)
            if opens and not dataclasses.is_dataclass(value):
                opens = any(self._is_local(x) for _, x in tree.walk([value]))
            whole.add(id(value))  # which ends a cycle
            return None if opens else tree.Static(value)

        leaves: list[Any] = []
        structure = tree.flatten(result, leaves, static, remember=True)
        return structure, [Traced.of(x._cell) if isinstance(x, Tensor) else x for x in leaves]

    def escaped(self) -> tuple[list[Cell], bool]:
        """After the trace: its cells that something still holds, and whether any tensor leaked."""

        def leaked() -> bool:
            return bool(self._made) or any(x() is not None for x in self._handles.values())

        if leaked():
            gc.collect()  # they may be held by nothing but a cycle
        return list(self._made), leaked()

    # What tensors report.

    def created(self, cell: Cell) -> None:
        self._made.add(cell)

    def touched(self, tensor: Any, cell: Cell) -> None:
        if not self._is_local(tensor):
            self._reach(cell, weakref.ref(cell))

    def grad_touched(self, cell: Cell, writing: bool) -> None:
        if (external := self.externals.get(cell)) is None:
            return
        if not writing and not external.grad_known:
            external.had_no_grad = cell.grad is None
            if cell.grad is not None:
                cell.grad = self.handle(cell.grad._own, GradOf(external.position))
        external.grad_known = True
        external.sets_grad |= writing

    def drew(self, key: UOp | int) -> None:
        self.draws.append(key)

    def key_here(self, key: UOp) -> UOp:
        """What a random key becomes in the code that is traced. In a loop, each iteration's own."""
        return key

    def decided(self, condition: UOp, answer: bool) -> None:
        self.decisions[condition] = answer

    def _is_local(self, tensor: Tensor) -> bool:
        if tensor._own in self._made:
            return True
        handle = self._handles.get(id(tensor))
        return handle is not None and handle() is tensor

    def _reach(self, cell: Cell, path: Path) -> None:
        if (external := self.externals.get(cell)) is None:
            external = External(
                cell, len(self.externals), [path], cell.state, unannotated(cell.uop)
            )
            this_thread.tracer = None  # a stand-in may need the value computed
            try:
                self.stand_in(external)
            finally:
                this_thread.tracer = self
            self.externals[cell] = external
        elif path not in external.paths:
            external.paths.append(path)
