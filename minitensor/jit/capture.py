"""Runs a function without computing anything, and logs each tensor that it reads or writes."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minitensor.base.origins import user_line
from minitensor.base.settings import TRAINING, this_thread
from minitensor.engine.compile import executable_for
from minitensor.engine.graph import Graph
from minitensor.engine.values import bare, node_for
from minitensor.errors import JitError
from minitensor.jit.recording import (
    Found,
    GradOf,
    Path,
    Recording,
    Signature,
    Source,
    Value,
    rebound,
)
from minitensor.runtime.storage import Storage
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell
from minitensor.tensor.ops.gradients import history_outside_jit
from minitensor.tensor.ops.random import generator
from minitensor.trace.tree import flatten, outline, unflatten
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute, toposort


@dataclass
class _Outside:
    """A cell that existed before the call. For the call it holds a stand-in for its value."""

    position: int
    source: Source
    storage: Storage
    stand_in: UOp
    before: tuple[Any, ...]
    grad_known: bool = False


def renamed(variable: UOp, name: str | int) -> UOp:
    return variable.rebuilt((), variable.arg._replace(name=name))


def _refuse_write_back(value: Any, keep_history: bool = False) -> None:
    raise JitError(
        f"{user_line()}: a jitted function assigns to an argument of the form x[i], which a replay "
        "could not write back. Pass x itself, and index it inside."
    )


class Trace:
    def __init__(self, given: Sequence[UOp]) -> None:
        # The function gets its variables under other names, in case it also captures their like.
        self._renamed = {
            bound: renamed(bound.src[0], f"{bound.src[0]!r}'").bind(bound.arg) for bound in given
        }
        self._outside: dict[Cell, _Outside] = {}
        self._made: weakref.WeakSet[Cell] = weakref.WeakSet()
        # The function gets its own handle on each argument. Any other handle on the same cell
        # shows that it also captures that tensor.
        self._handles: dict[int, weakref.ref[Any]] = {}
        self._draws: list[UOp | int] = []
        self.left_behind = False  # whether the function stored a tensor where a replay could not

    # What tensors report.

    def created(self, cell: Cell) -> None:
        self._made.add(cell)

    def touched(self, tensor: Any, cell: Cell) -> None:
        if cell not in self._made:
            handle = self._handles.get(id(tensor))
            if handle is None or handle() is not tensor:
                self._reach(cell, weakref.ref(cell))

    def grad_touched(self, cell: Cell, writing: bool) -> None:
        if (outside := self._outside.get(cell)) is None:
            return
        if not writing and not outside.grad_known:
            outside.source.had_no_grad = cell.grad is None
            if cell.grad is not None:
                cell.grad = self._handle(cell.grad._own, GradOf(outside.position))
        outside.grad_known = True
        outside.source.sets_grad |= writing

    def drew(self, key: UOp | int) -> None:
        self._draws.append(key)

    def _argument(self, tensor: Tensor, position: int) -> Tensor:
        handle = self._handle(tensor._own, position)
        if tensor._write_back is not None:
            handle._write_back = _refuse_write_back
        return handle

    def _handle(self, cell: Cell, path: Path) -> Tensor:
        self._reach(cell, path)
        handle = Tensor._of(cell)
        self._handles[id(handle)] = weakref.ref(handle)
        return handle

    def _reach(self, cell: Cell, path: Path) -> None:
        if cell not in self._outside:
            recorder, this_thread.recorder = this_thread.recorder, None
            try:
                signature, storage = Signature.of(cell)
            finally:
                this_thread.recorder = recorder
            if isinstance(path, int):
                signature = signature._replace(shape=rebound(signature.shape, self._renamed))
            before = cell.state
            # A node of its own, even if two tensors share their memory just now.
            stand_in = node_for(storage, signature.shape, signature.anywhere)
            cell.hold(stand_in)
            if signature.has_history:
                cell.uop = UOp(Ops.LEAF, stand_in.dtype, (cell.uop,), history_outside_jit)
            source = Source([], signature)
            self._outside[cell] = _Outside(len(self._outside), source, storage, stand_in, before)
        paths = self._outside[cell].source.paths
        if path not in paths:
            paths.append(path)

    # The call.

    def record(
        self, function: Callable[..., Any], structure: Any, leaves: Sequence[Any]
    ) -> tuple[Recording, Found]:
        """The recording, and its sources. Every tensor from outside is left as it was."""
        random_state, training = generator.state, TRAINING.value
        this_thread.recorder = self
        try:
            result_structure, results = self._call(function, structure, leaves)
            this_thread.recorder = None
            recording = self._finish(result_structure, results)
        finally:
            this_thread.recorder = None
            generator.state, TRAINING.value = random_state, training
            for cell, outside in self._outside.items():
                cell.state = outside.before
        return recording, (list(self._outside), [x.storage.blocks for x in self._outside.values()])

    def _call(self, function: Callable[..., Any], structure: Any, leaves: Sequence[Any]) -> Any:
        """The structure of the result, and for each tensor in it its node and `requires_grad`."""
        positions = iter(range(len(leaves)))
        handles = [
            self._argument(x, next(positions))
            if isinstance(x, Tensor)
            else substitute([x], self._renamed)[0]
            for x in leaves
        ]
        first: dict[Cell, Tensor] = {}  # a tensor that is passed twice is one object inside too
        handles = [first.setdefault(x._own, x) if isinstance(x, Tensor) else x for x in handles]
        args, kwargs = unflatten(structure, iter(handles))
        results: list[Any] = []
        result_structure = flatten(function(*args, **kwargs), results, is_result=True)
        after: list[Any] = []
        now = flatten((args, kwargs), after)
        self.left_behind = now != structure  # an attribute of an argument was bound anew
        if outline(now) != outline(structure) or list(map(id, after)) != list(map(id, handles)):
            raise JitError(
                "a jitted function changed a container that it was given, which a replay could "
                "not repeat. Return the new values, or write into the tensors with assign()."
            )
        return result_structure, [
            (x._stored, x._own.requires_grad) if isinstance(x, Tensor) else x for x in results
        ]

    def _finish(self, structure: Any, results: list[Any]) -> Recording:
        roots: list[UOp] = []

        def wanted(node: UOp, requires_grad: bool | None) -> tuple[int, bool | None]:
            roots.append(bare(node))
            return len(roots) - 1, requires_grad

        returned = [x if isinstance(x, UOp) else wanted(*x) for x in results]
        written, grads = {}, {}
        for cell, outside in self._outside.items():
            outside.source.requires_grad = cell.requires_grad
            if bare(cell.uop) is not outside.stand_in:
                if outside.source.signature.has_history:
                    raise JitError(
                        "a jitted function writes into a tensor whose history lies outside it, "
                        "which would cut that history. Return the new value instead."
                    )
                written[cell] = wanted(cell.uop, cell.requires_grad)
            if outside.source.sets_grad and cell.grad is not None:
                if cell.grad._own in self._outside:
                    outside.source.new_grad = self._outside[cell.grad._own].position
                else:
                    grads[cell] = wanted(cell.grad._own.uop, cell.grad._own.requires_grad)
            cell.grad = None
        strays = [(cell, wanted(cell.uop, cell.requires_grad)) for cell in self._survivors()]

        graph = Graph(roots)

        def value(root: int, requires_grad: bool | None) -> Value:
            return Value(
                graph.results[root], roots[root].shape, roots[root].device is None, requires_grad
            )

        for cell, outside in self._outside.items():
            if cell in written:
                outside.source.new_value = value(*written[cell])
            if cell in grads:
                outside.source.new_grad = value(*grads[cell])
        stand_ins = {toposort([o.stand_in])[0]: o.position for o in self._outside.values()}
        return Recording(
            [outside.source for outside in self._outside.values()],
            executable_for(graph),
            [stand_ins.get(node, node.memory) for node in graph.inputs],
            list(graph.variables),
            list(self._renamed.values()),
            self._draws,
            structure,
            [x if isinstance(x, UOp) else value(*x) for x in returned],
            TRAINING.value,
            [(cell, value(*root)) for cell, root in strays],
        )

    def _survivors(self) -> list[Cell]:
        """Cells made by the call that something outside it still holds."""

        def anything_left() -> bool:
            return bool(self._made) or any(
                handle() is not None for handle in self._handles.values()
            )

        if anything_left():
            gc.collect()  # they may be held by nothing but a cycle
        self.left_behind |= anything_left()
        return list(self._made)
