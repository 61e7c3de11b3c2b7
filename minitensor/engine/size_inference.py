"""Finds expressions for the sizes that differ between a few graphs of one skeleton.

A size's *history* is its value in each of the graphs. Sizes with one history become one expression:
a dense variable, or what the graph makes of other sizes.

    seen:   x: (16, 60, 8), (16, 75, 8), (16, 91, 8), reshaped to (960, 8), (1200, 8), (1456, 8)
    gives:  x: (16, T, 8), reshaped to (16 * T, 8)

All of this is a guess. `evaluate` tests it for each new graph, so a wrong one only costs a compile.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from minitensor.base.origins import Origin
from minitensor.dtype import dtypes
from minitensor.engine.graph import Structure, build, nodes_of
from minitensor.engine.skeleton import Filling, Skeleton, join
from minitensor.helpers import power_of_two
from minitensor.schedule.steps import Sizes
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, as_dim, as_index, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import INFO
from minitensor.uop.records import Symbol

History = tuple[int, ...]
Histories = tuple[History, ...]  # of a shape


class _Circular(Exception):
    """A size was needed in order to work out that same size."""


def _changes(history: History) -> bool:
    return len(set(history)) > 1


def _product(histories: Sequence[History]) -> History:
    return tuple(map(math.prod, zip(*histories, strict=True)))


def _runs(ours: Histories, theirs: Histories) -> Iterator[tuple[Histories, Histories]]:
    """The shortest runs of axes that a reshape turns into each other."""
    ours, theirs = (tuple(x for x in side if set(x) != {1}) for side in (ours, theirs))
    start = begin = 0
    ends = {_product(theirs[:end]): end for end in range(1, len(theirs) + 1)}
    for stop in range(1, len(ours) + 1):
        if (end := ends.get(_product(ours[:stop]))) is not None:
            yield ours[start:stop], theirs[begin:end]
            start, begin = stop, end


class SymbolicSizes:
    """`expressions` fill the skeleton's sizes. Variables reach `reach` times below those seen."""

    def __init__(self, skeleton: Skeleton, seen: Sequence[Filling], reach: int) -> None:
        graphs = [nodes_of(join(skeleton, filling)) for filling in seen]
        self._shapes: list[Histories] = [
            tuple(zip(*(node.shape for node in nodes), strict=True))
            for nodes in zip(*graphs, strict=True)
        ]
        blanks: Histories = tuple(zip(*(filling.sizes for filling in seen), strict=True))
        self._blanks = {history: at for at, history in enumerate(blanks)}
        self._reach = reach
        self._rules: dict[History, list[Callable[[], Dim]]] = defaultdict(list)
        self._found: dict[History, Dim] = {}
        self._open: set[History] = set()
        self._variables: dict[UOp, int] = {}  # each with a blank that gives its value
        self._equal: list[tuple[Dim, Dim]] = []
        known: set[History] = set()
        for node, own, (*_, sources) in zip(graphs[-1], self._shapes, skeleton[0], strict=True):
            shapes = [self._shapes[at] if type(at) is int else () for at in sources]
            self._note_rules(node, own, shapes, known)
            known.update(own)
        self.expressions = tuple(map(self._size, blanks))

    @functools.cached_property
    def is_positive(self) -> bool:
        """Whether no size can be zero, which makes dividing by them cheaper."""
        changing = {x for shape in self._shapes for x in shape if _changes(x)}
        return all(as_index(self._size(history)).vmin > 0 for history in changing)

    def _note_rules(
        self, node: UOp, own: Histories, sources: Sequence[Histories], known: set[History]
    ) -> None:
        """How the node's sizes may follow from its sources'."""
        if node.op is Ops.RESHAPE:
            for run in () if 0 in node.shape else _runs(own, sources[0]):
                self._note_product(*run)
                self._note_product(*run[::-1])
            return
        for axis, history in enumerate(own):
            if history in known or not _changes(history):
                continue
            if node.op in (Ops.WINDOW, Ops.CAT):
                self._rules[history].append(functools.partial(self._inferred, node, sources, axis))
            elif node.op in (Ops.PAD, Ops.SHRINK):
                gaps = tuple(a - b for a, b in zip(history, sources[0][axis], strict=True))
                if not _changes(gaps):
                    self._rules[history].append(
                        functools.partial(self._sum, sources[0][axis], gaps)
                    )

    def _note_product(self, whole: Histories, parts: Histories) -> None:
        changing = [history for history in whole if _changes(history)]
        factors = [history for history in parts if _changes(history)]
        if len(changing) == 1 and changing != factors:
            times, rest = divmod(changing[0][0], _product(factors)[0])
            if not rest:
                self._rules[changing[0]].append(lambda: times * volume(map(self._size, factors)))

    def _sum(self, *terms: History) -> Dim:
        return sum(map(self._size, terms))

    def _inferred(self, node: UOp, sources: Sequence[Histories], axis: int) -> Dim:
        likes: Any = [SimpleNamespace(shape=tuple(map(self._size, shape))) for shape in sources]
        size: Dim = INFO[node.op].shape(likes, node.arg)[axis]  # type: ignore[misc]
        return size

    def _size(self, history: History) -> Dim:
        if not _changes(history):
            return history[0]
        if history in self._open:
            raise _Circular
        if history not in self._found:
            self._open.add(history)
            try:
                self._found[history] = self._derived(history)
            finally:
                self._open.remove(history)
        return self._found[history]

    def _derived(self, history: History) -> Dim:
        for rule in self._rules[history]:
            try:
                return as_dim(rule())
            except _Circular:
                continue
        if history not in self._blanks:
            raise _Circular
        low, high = max(2, min(history) // self._reach), power_of_two(max(history) * 3 // 2)
        symbol = Symbol(f"size{len(self._variables)}", low, high, is_dense=True)
        self._variables[variable := UOp(Ops.VAR, dtypes.index, (), symbol)] = self._blanks[history]
        return variable

    def build(self, structure: Structure, origins: Mapping[int, Origin]) -> UOp:
        """The graph. Where two ways lead to one size, a slice that cuts nothing joins them."""

        def conformed(position: int, node: UOp) -> UOp:
            shape = tuple(map(self._size, self._shapes[position]))
            self._equal += (
                pair for pair in zip(node.shape, shape, strict=True) if pair[0] != pair[1]
            )
            return tensors.shrink(node, (0,) * len(shape), shape)

        return build(structure, origins, conformed)

    def evaluate(self, sizes: Sequence[Any]) -> Sizes | None:
        """The values that give these sizes, if any do."""
        values = {variable: sizes[at] for variable, at in self._variables.items()}
        if not all(type(n) is int and x.vmin <= n <= x.vmax for x, n in values.items()):
            return None
        value_of = Sizes(values)
        fits = tuple(map(value_of, self.expressions)) == sizes
        return (
            value_of if fits and all(value_of(a) == value_of(b) for a, b in self._equal) else None
        )
