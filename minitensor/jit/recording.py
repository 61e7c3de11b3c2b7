"""Replay: runs a captured call again on the tensors as they are now, with none of its Python.

`Recording.match` is the guard. It finds each tensor that the function touched, and checks that the
function would treat it as before. `Recording.replay` runs the executable, then repeats the
function's effects: its writes, its gradients, its random draws and its result.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from minitensor.base.settings import TRAINING
from minitensor.engine.donation import donatable
from minitensor.engine.executable import Blocks, Executable, LaunchSequence
from minitensor.engine.graph import Result
from minitensor.engine.index_checks import IndexChecks
from minitensor.engine.packed_weights import Recipe
from minitensor.engine.realize import uninterrupted
from minitensor.engine.values import node_for, storage_of, unpacked_spec
from minitensor.errors import IndexingError, NanError
from minitensor.jit.holders import Holder
from minitensor.runtime.storage import Storage, TensorSpec, allocate, parts_of
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell, realize_only
from minitensor.tensor.gathered_param import GatheredParam
from minitensor.tensor.ops.random import generator
from minitensor.trace.tracer import GradOf, Path
from minitensor.trace.tree import unflatten
from minitensor.uop.node import Shape, UOp, as_dim
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute
from minitensor.uop.sparse import Formula

Match = tuple[list[Cell], list[Blocks]]  # for each source; the memory of other inputs follows

_LEAF = Ops.LEAF


def _resolve(path: Path, arguments: Sequence[Tensor], earlier: list[Cell]) -> Cell | None:
    if type(path) is int:
        return arguments[path]._own
    if type(path) is not GradOf:
        return path()  # type: ignore[operator]
    grad = earlier[path.position].grad if path.position < len(earlier) else None
    return None if grad is None else grad._own


def _memory_of(origin: int | Storage | tuple[int, Recipe], cells: list[Cell]) -> Storage | None:
    if isinstance(origin, Storage):
        return origin
    if isinstance(origin, int):
        return storage_of(cells[origin].uop)
    weight, recipe = origin
    return recipe.of(cast(Storage, storage_of(cells[weight].uop)))


def _donatable_grad(cell: Cell, spec: TensorSpec) -> Storage | None:
    """The memory of a `.grad` that is about to be dropped, if it can stay as the new one."""
    storage = donatable(cell, ("grad", "_own", "uop"))
    if storage is None or storage.spec != spec:
        return None
    own = cell.grad._own
    return (
        None if own.uop.src or own.requires_grad is not False or own.grad is not None else storage
    )


def rebound(shape: Shape, bindings: Mapping[UOp, UOp]) -> Shape:
    """A shape in which bound variables are replaced."""
    if not bindings:
        return shape
    return tuple(n if isinstance(n, int) else as_dim(substitute([n], bindings)[0]) for n in shape)


class Signature(NamedTuple):
    """All that a function can learn about a tensor without reading it."""

    spec: TensorSpec
    shape: Shape
    anywhere: bool
    requires_grad: bool | None
    has_history: bool
    gathered: GatheredParam | None

    @property
    def plain_spec(self) -> TensorSpec | None:
        """The spec, if this is the signature of a tensor that is nothing but its memory."""
        is_whole = self.shape == unpacked_spec(self.spec).shape
        return self.spec if is_whole and not self.anywhere and not self.has_history else None

    @staticmethod
    def of(cell: Cell) -> tuple[Signature, Storage]:
        if (storage := storage_of(cell.uop)) is None:
            realize_only([cell])
            return Signature.of(cell)
        uop = cell.uop
        facts = (
            uop.shape,
            uop.device is None,
            cell.requires_grad,
            cell.keeps_history,
            cell.gathered,
        )
        return Signature(storage.spec, *facts), storage


class Output(NamedTuple):
    """A tensor that a replay makes."""

    result: Result
    shape: Shape
    anywhere: bool
    requires_grad: bool | None


class SparseOutput(NamedTuple):
    """A `.grad` of which a replay makes only the rows and indices."""

    formula: Formula
    parts: list[Output | UOp]  # a node is a constant


@dataclass(slots=True)
class _Made:
    """What one replay has computed, from which it makes nodes and tensors."""

    specs: Sequence[TensorSpec]
    outputs: list[Blocks]
    storages: dict[Result, Storage | None]  # those that have one so far
    bound: dict[UOp, UOp]

    def node(self, value: Output) -> UOp:
        if (storage := self.storages.get(value.result)) is None:
            at = value.result.position
            storage = self.storages[value.result] = Storage(self.specs[at], self.outputs[at])
        shape = rebound(value.shape, self.bound) if self.bound else value.shape
        return node_for(storage, shape, value.anywhere)

    def leaf(self, value: Output | UOp) -> Any:
        if isinstance(value, UOp):
            return substitute([value], self.bound)[0]
        cell = Cell(self.node(value), False if value.requires_grad is False else None)
        cell.created_at = -1
        if cell.uop.src:  # a bare buffer is a node of its own already
            cell.as_leaf()
        return Tensor._from_cell(cell)

    def sparse_grad(self, value: SparseOutput, shape: Shape) -> Tensor:
        parts = [x if isinstance(x, UOp) else self.node(x) for x in value.parts]
        cell = Cell(value.formula.dense(parts, shape), False)
        cell.created_at = -1
        cell.as_leaf()
        return Tensor._from_cell(cell)


@dataclass
class RecordedExternal:
    """A source: what a replay needs of an `External`. It keeps no tensor and no graph alive."""

    paths: list[Path]  # all must lead to the same cell
    signature: Signature
    had_no_grad: bool
    new_value: Output | None
    requires_grad: bool | None
    gathered: GatheredParam | None
    sets_grad: bool
    new_grad: Output | SparseOutput | int | None

    @property
    def keeps_flags(self) -> bool:
        was = self.signature
        return self.requires_grad is was.requires_grad and self.gathered == was.gathered

    def is_reached_as_before(
        self, cell: Cell, arguments: Sequence[Tensor], earlier: list[Cell]
    ) -> bool:
        if self.had_no_grad and cell.grad is not None:
            return False
        return all(_resolve(path, arguments, earlier) is cell for path in self.paths[1:])


def _guard(source: RecordedExternal) -> tuple[Any, ...]:
    """What `match` reads of a source, as a plain tuple, which is the quickest to unpack.

    A plain tensor needs no whole signature: its memory's spec says the rest.
    """
    (path, *others), was = source.paths, source.signature
    is_captured, needs_more = isinstance(path, weakref.ref), bool(others) or source.had_no_grad
    return source, is_captured, path, needs_more, was.plain_spec, was.requires_grad, was.gathered


@dataclass
class Recording:
    """One captured call: an executable, where its inputs are found, and where its results go."""

    sources: list[RecordedExternal]
    holder: Holder | None  # of the sources that lie inside objects among the arguments
    executable: Executable
    checks: IndexChecks
    # A source, data that the function made itself, or a source's packed copy.
    inputs: list[int | Storage | tuple[int, Recipe]]
    variables: list[UOp]  # as they were bound when it was recorded
    numbers: Sequence[int]  # the executable's other variables, for which it is a template
    given: list[UOp]  # the bound variables among the arguments, likewise
    decisions: dict[UOp, bool]  # conditions on those, as the function found them
    draws: list[UOp | int]  # the random keys drawn and the seeds set, in order
    structure: Any
    returned: list[Output | UOp]
    training: int
    # Cells that the function made and stored outside. Only the call that recorded has them.
    escaped: list[tuple[Cell, Output]]

    def __post_init__(self) -> None:
        """Works out all that a replay need not: it has a few microseconds per tensor."""
        sources, specs = self.sources, self.executable.outputs
        made: list[object] = [x for source in sources for x in (source.new_value, source.new_grad)]
        made += [part for x in made if isinstance(x, SparseOutput) for part in x.parts]
        made += [*self.returned, *(value for _, value in self.escaped)]
        results = [value.result for value in made if isinstance(value, Output)]
        self._passed_on = {x: self.inputs[x.position] for x in results if x.is_input}
        uses = Counter(results)

        def alone(value: Output) -> int | None:
            """The output that has this value, if it is a plain tensor's and nothing else's."""
            if value.result.is_input or uses[value.result] > 1:
                return None
            return value.result.position

        # Slots name the tensors that are replaced: a source by its position, its `.grad` by ~that.
        # One that alone holds its node keeps it, and just gets the memory of its successor.
        self._successors: dict[int, int] = {}
        self._grads = []
        self._written = [at for at, source in enumerate(sources) if source.new_value is not None]
        offers = ((output, self.inputs[donor]) for output, donor in self.executable.donors.items())
        donors = {output: at for output, at in offers if at in self._written}
        for at, source in enumerate(sources):
            value, grad, was = source.new_value, source.new_grad, source.signature
            if value is not None and (out := alone(value)) is not None:
                form = (specs[out], value.shape, value.anywhere)
                if form == (was.spec, was.shape, was.anywhere):
                    self._successors[at] = out
            if not isinstance(grad, Output) or (out := alone(grad)) is None:
                continue
            if grad.shape == specs[out].shape and not grad.anywhere and grad.requires_grad is False:
                self._grads.append((at, specs[out]))
                self._successors[~at] = out
                if out not in self.executable.early:  # a failed step must leave the old one whole
                    donors.setdefault(out, ~at)
        self._outputs = [(parts_of(spec), donors.get(at)) for at, spec in enumerate(specs)]
        self._changes = [
            (at, source)
            for at, source in enumerate(sources)
            if source.new_value or source.sets_grad or not source.keeps_flags
        ]
        # How many slots must keep their nodes for that to be all of the changes.
        flags_stay = all(x.keeps_flags for x in sources)
        slots = len(self._written) + sum(source.sets_grad for source in sources)
        self._kept_when_done = slots if flags_stay else -1
        # How many must be donated for the run itself to make all of the changes.
        in_place = sum(donors.get(output) == slot for slot, output in self._successors.items())
        is_all = in_place == self._kept_when_done and not self.escaped
        self._slots_in_place = in_place if is_all else -1
        self._guards = list(map(_guard, sources))
        self._others = [x for x in self.inputs if not isinstance(x, int)]
        later = itertools.count(len(sources))
        self._input_positions = [x if isinstance(x, int) else next(later) for x in self.inputs]

    def match(self, arguments: Sequence[Tensor], given: Sequence[UOp]) -> Match | None:
        """The sources as they are now; None if the function might act differently on them."""
        if self.decisions:
            values = {old: new.arg for old, new in zip(self.given, given, strict=True)}
            if any(x.at_values(values).arg != answer for x, answer in self.decisions.items()):
                return None
        cells: list[Cell] = []
        memory: list[Blocks] = []
        for source, is_captured, path, needs_more, spec, requires_grad, gathered in self._guards:
            cell = path() if is_captured else _resolve(path, arguments, cells)
            if cell is None:
                return None
            if needs_more and not source.is_reached_as_before(cell, arguments, cells):
                return None
            node = cell.uop
            if node.op is _LEAF:
                node = node.src[0]
            storage = node.memory
            if (
                storage is None
                or node.src
                or storage.spec != spec
                or cell.requires_grad is not requires_grad
                or cell.gathered is not gathered
            ):
                signature, storage = Signature.of(cell)
                if given and isinstance(path, int):
                    as_recorded = dict(zip(given, self.given, strict=True))
                    signature = signature._replace(shape=rebound(signature.shape, as_recorded))
                if signature != source.signature:
                    return None
            cells.append(cell)
            memory.append(storage.blocks)
        return self.completed(cells, memory) if len(set(cells)) == len(cells) else None

    def completed(self, cells: list[Cell], memory: list[Blocks]) -> Match | None:
        """Adds the other inputs. None if a weight has since been packed in another way."""
        for origin in self._others:
            if (storage := _memory_of(origin, cells)) is None:
                return None
            memory.append(storage.blocks)
        return cells, memory

    def replay(self, match: Match, given: Sequence[UOp]) -> Any:
        """Runs the executable, in one native call, then updates the tensors."""
        cells, held = match
        bound = dict(zip(self.given, given, strict=True)) if given else {}
        variables = self._variables(bound) if self.variables or self.draws else self.numbers

        # An input that is also a result gets a second owner here, so it is not donated.
        storages: dict[Result, Storage | None] = {}
        for result, origin in self._passed_on.items():
            storages[result] = _memory_of(origin, cells)
        free: dict[Any, Storage] = {}
        for at in self._written:
            if (storage := donatable(cells[at], ("uop",))) is not None:
                free[at], storage.packed = storage, None
        for at, spec in self._grads:
            if (storage := _donatable_grad(cells[at], spec)) is not None:
                free[~at], storage.packed = storage, None
        outputs = [
            free[at].blocks if at in free else allocate(parts) for parts, at in self._outputs
        ]
        made = _Made(self.executable.outputs, outputs, storages, bound)
        inputs = map(held.__getitem__, self._input_positions)
        launches, memory = self.executable.whole, [*inputs, *outputs, self.executable.arenas()]
        if self.executable.may_not_end:  # such loops overwrite nothing, so Ctrl-C can end them
            checks, launches = self.executable.checks_and_rest
            if checks is not None:
                self._run(checks, memory, variables)
        if len(free) == self._slots_in_place and (not free or launches.is_indivisible):
            self._run(launches, memory, variables)  # whatever cuts in finds all changes or none
            return self._returned(made)
        if not launches.is_atomic:
            launches.reserve(memory)
        with uninterrupted():
            try:
                self._run(launches, memory, variables)
            except (IndexingError, NanError):  # both are found before anything is overwritten
                raise
            except BaseException as error:
                written = () if launches.is_atomic else (at for _, at in self._outputs)
                for donor in free.keys() & set(written):
                    free[donor].invalidate(str(error) or type(error).__name__)
                raise
            self._commit(cells, free, made)
            return self._returned(made)

    def _run(
        self, launches: LaunchSequence, memory: list[Blocks], variables: Sequence[int]
    ) -> None:
        try:
            launches.run(memory, variables)
        except IndexingError as error:
            raise self.checks.explained(error, memory, variables) from None

    def _variables(self, bound: dict[UOp, UOp]) -> list[int]:
        values = {old: new.arg for old, new in bound.items()}
        for draw in self.draws:
            if isinstance(draw, int):
                generator.seed(draw)
            else:
                values[draw] = generator.key()
        return [*(values.get(variable, variable.arg) for variable in self.variables), *self.numbers]

    def _commit(self, cells: list[Cell], free: dict[int, Storage], made: _Made) -> None:
        """Gives the tensors their new values."""
        kept = free.keys() & self._successors.keys()
        for slot in kept:
            free[slot].blocks = made.outputs[self._successors[slot]]
        # Mostly every tensor has kept its node, and then nothing else is left to do for any.
        for at, source in self._changes if len(kept) != self._kept_when_done else ():
            cell, value, grad = cells[at], source.new_value, source.new_grad
            if value is not None and at not in kept:
                cell.requires_grad = value.requires_grad
                cell.set_detached(made.node(value))
            if cell.requires_grad is not source.requires_grad:
                cell.set_requires_grad(source.requires_grad)
            cell.gathered = source.gathered
            if isinstance(grad, SparseOutput):
                cell.grad = made.sparse_grad(grad, cell.uop.shape)
            elif isinstance(grad, int):
                cell.grad = Tensor._from_cell(cells[grad])
            elif source.sets_grad and ~at not in kept:
                cell.grad = grad and made.leaf(grad)
        for cell, value in self.escaped:
            cell.set_detached(made.node(value))

    def _returned(self, made: _Made) -> Any:
        TRAINING.value = self.training
        if self.structure is None:
            return made.leaf(self.returned[0])
        return unflatten(self.structure, map(made.leaf, self.returned))
