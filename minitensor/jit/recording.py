"""A recording: a plan, where its inputs are found, and where its results go."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minitensor.config import TRAINING
from minitensor.engine.graph import Result
from minitensor.engine.plan import Plan
from minitensor.engine.realize import uninterrupted
from minitensor.engine.values import node_for, storage_of
from minitensor.jit.structure import unflatten
from minitensor.runtime.storage import Spec, Storage, allocate
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, compute_alone
from minitensor.tensor.random import generator
from minitensor.uop.infer import as_dim
from minitensor.uop.node import Shape, UOp
from minitensor.uop.rewrite import substitute


@dataclass(frozen=True)
class Argument:
    position: int


@dataclass(frozen=True)
class GradOf:
    source: int


# A way to reach a tensor's cell at the time of a call. A weak reference is a captured tensor.
Path = Argument | GradOf | weakref.ref[Cell]


def rebound(shape: Shape, bindings: Mapping[UOp, UOp]) -> Shape:
    """A shape in which bound variables are replaced."""
    if not bindings:
        return shape
    return tuple(n if isinstance(n, int) else as_dim(substitute([n], bindings)[0]) for n in shape)


class Signature(NamedTuple):
    """All that a function can learn about a tensor without reading it."""

    spec: Spec
    shape: Shape
    anywhere: bool
    requires_grad: bool | None
    has_history: bool

    @staticmethod
    def of(cell: Cell) -> tuple[Signature, Storage]:
        if (storage := storage_of(cell.uop)) is None:
            compute_alone([cell])
            return Signature.of(cell)
        uop = cell.uop
        facts = (uop.shape, uop.device is None, cell.requires_grad, cell.keeps_history)
        return Signature(storage.spec, *facts), storage


class Value(NamedTuple):
    """A tensor that a replay makes."""

    result: Result
    shape: Shape
    anywhere: bool
    requires_grad: bool | None


@dataclass
class Source:
    """A tensor from outside that the function touches, and what it does to it."""

    paths: list[Path]  # all must lead to the same cell
    signature: Signature
    had_no_grad: bool = False  # the function saw that `.grad` was None
    new_value: Value | None = None
    requires_grad: bool | None = None
    sets_grad: bool = False
    new_grad: Value | int | None = None  # an int is another source


@dataclass
class Recording:
    sources: list[Source]
    plan: Plan
    inputs: list[int | Storage]  # a source, or data that the function made itself
    variables: list[UOp]  # as they were bound when it was recorded
    given: list[UOp]  # the bound variables among the arguments, then
    draws: list[UOp | int]  # the random keys drawn and the seeds set, in order
    structure: Any
    returned: list[Value | UOp]
    training: int
    # Cells that the function made and left behind. Only the call that recorded has them.
    strays: list[tuple[Cell, Value]] = field(default_factory=list)

    def find(
        self, arguments: Sequence[Tensor], given: Sequence[UOp]
    ) -> list[tuple[Cell, Storage]] | None:
        """The sources as they are now; None if the function might act differently on them."""
        found: list[tuple[Cell, Storage]] = []
        as_recorded = dict(zip(given, self.given, strict=True))
        for source in self.sources:
            cell = None
            for path in source.paths:
                reached: Cell | None
                if isinstance(path, Argument):
                    reached = arguments[path.position]._own
                elif isinstance(path, GradOf):
                    owner = found[path.source][0] if path.source < len(found) else None
                    reached = None if owner is None or owner.grad is None else owner.grad._own
                else:
                    reached = path()
                if reached is None or (cell is not None and reached is not cell):
                    return None
                cell = reached
            if cell is None or (source.had_no_grad and cell.grad is not None):
                return None
            signature, storage = Signature.of(cell)
            if as_recorded and isinstance(source.paths[0], Argument):
                signature = signature._replace(shape=rebound(signature.shape, as_recorded))
            if signature != source.signature:
                return None
            found.append((cell, storage))
        return found if len({id(cell) for cell, _ in found}) == len(found) else None

    def replay(self, found: list[tuple[Cell, Storage]], given: Sequence[UOp]) -> Any:
        """Runs the plan, in one native call, then updates the tensors. It empties `found`."""
        cells = [cell for cell, _ in found]
        inputs = [(found[at][1] if isinstance(at, int) else at).blocks for at in self.inputs]
        found.clear()  # our own references must not count as readers
        bound = dict(zip(self.given, given, strict=True))
        values = {old: new.arg for old, new in bound.items()}
        for draw in self.draws:
            if isinstance(draw, int):
                generator.seed(draw)
            else:
                values[draw] = generator.key()

        # A written tensor's old memory is free if nothing else can read the old value.
        free = {
            at
            for at, source in enumerate(self.sources)
            if source.new_value is not None
            and at not in self._passed_on
            and cells[at].is_sole_owner()
        }
        outputs = [
            inputs[donor] if donor is not None and self.inputs[donor] in free else allocate(spec)
            for spec, donor in self._outputs
        ]
        memory = [*inputs, *outputs, self.plan.arenas()]
        with uninterrupted():
            self.plan.run(self.plan.whole, memory, [values.get(v, v.arg) for v in self.variables])
            return self._commit(cells, free, outputs, bound)

    def __post_init__(self) -> None:
        self._outputs = [
            (spec, self.plan.donors.get(at)) for at, spec in enumerate(self.plan.outputs)
        ]
        made: list[object] = [
            value for source in self.sources for value in (source.new_value, source.new_grad)
        ]
        made += [*self.returned, *(value for _, value in self.strays)]
        results = [value.result for value in made if isinstance(value, Value)]
        self._passed_on = {self.inputs[at] for is_input, at in results if is_input}
        self._passed_slots = {at for is_input, at in results if is_input}
        self._shared = {result for result, uses in Counter(results).items() if uses > 1}

    def _commit(
        self, cells: list[Cell], free: set[int], outputs: list[Any], bound: dict[UOp, UOp]
    ) -> Any:
        storages: dict[Result, Storage | None] = {}
        for slot in self._passed_slots:
            origin = self.inputs[slot]
            storages[Result(True, slot)] = (
                storage_of(cells[origin].uop) if isinstance(origin, int) else origin
            )

        def node(value: Value) -> UOp:
            storage = storages.get(value.result)
            if storage is None:
                at = value.result.position
                storage = storages[value.result] = Storage(self.plan.outputs[at], outputs[at])
            return node_for(storage, rebound(value.shape, bound), value.anywhere)

        def tensor(value: Value) -> Tensor:
            cell = Cell(node(value), False if value.requires_grad is False else None)
            cell.born = -1
            return Tensor._of(cell)

        for at, (cell, source) in enumerate(zip(cells, self.sources, strict=True)):
            value, before = source.new_value, source.signature
            if value is not None:
                if at in free and self._fits_in_place(value, before):
                    storage_of(cell.uop).blocks = outputs[value.result.position]  # type: ignore[union-attr]
                else:
                    cell.requires_grad = value.requires_grad
                    cell.hold(node(value))
            if cell.requires_grad is not source.requires_grad:
                cell.set_requires_grad(source.requires_grad)
            if source.sets_grad:
                grad = source.new_grad
                cell.grad = (
                    Tensor._of(cells[grad]) if isinstance(grad, int) else grad and tensor(grad)
                )
        for cell, value in self.strays:
            cell.hold(node(value))
        TRAINING.value = self.training
        leaves = (
            tensor(x) if isinstance(x, Value) else substitute([x], bound)[0] for x in self.returned
        )
        return unflatten(self.structure, leaves)

    def _fits_in_place(self, value: Value, before: Signature) -> bool:
        """Whether a tensor that alone holds its node can keep it, and just get the new memory."""
        return (
            not value.result.is_input
            and value.result not in self._shared
            and (self.plan.outputs[value.result.position], value.shape, value.anywhere)
            == before[:3]
        )
