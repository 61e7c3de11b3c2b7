"""Recognises a tensor that is zero but for a few rows, such as the gradient of a lookup.

Such a tensor is an ordinary graph: scatters that add whole rows to zeros, under sums, casts and
scalar factors. `sparse_form` splits that graph into a formula and its parts, which are small:

    graph:    SCATTER(zeros, EXPAND(i), rows, ADD) * scale
    parts:    i, rows, scale
    formula:  (zeros with part 1 added at part 0) * part 2

The formula can then be worked out on other parts, or on just the rows that are not zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.dtype import DType
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, capacity
from minitensor.uop.opcodes import Ops

_FEWEST_ELEMENTS = 1 << 14  # a pass over fewer takes less time than the kernels that spare it
_LEAST_SPARSITY = 4  # rows of the tensor, for each that is looked up

_ZEROS = Ops.CONST
_LINEAR = frozenset({Ops.ADD, Ops.SUB, Ops.NEG, Ops.MUL, Ops.DIV, Ops.CAST, Ops.RESHARD})


class _Term(NamedTuple):
    """A node of a formula. A source is an earlier term's position, or `~n` for part number n."""

    op: Ops
    dtype: DType
    arg: Any
    sources: tuple[int, ...]


class Formula(NamedTuple):
    """How a sparse tensor is made of its parts. It holds no data, and no size."""

    axis: int  # along which the rows are counted
    terms: tuple[_Term, ...]  # the last is the whole

    @property
    def indices(self) -> list[int]:
        """Which of the parts are indices."""
        return list(dict.fromkeys(~x.sources[1] for x in self.terms if x.op is Ops.SCATTER))

    def dense(self, parts: Sequence[UOp], shape: Shape) -> UOp:
        """The whole tensor."""
        return self._evaluate(parts, shape, self._adding_at(lambda index: index), True)

    def compact(self, parts: Sequence[UOp], shape: Shape, slot_of: Callable[[UOp], UOp]) -> UOp:
        """The same in a tensor with fewer rows, in which `slot_of` says where each row lies."""
        return self._evaluate(parts, shape, self._adding_at(slot_of), False)

    def elsewhere(self, parts: Sequence[UOp]) -> UOp:
        """What all other rows hold: a zero of either sign, or NaN after a factor such as inf."""
        return self._evaluate(parts, (), lambda base, index, rows: base, False)

    def _adding_at(self, slot_of: Callable[[UOp], UOp]) -> Callable[[UOp, UOp, UOp], UOp]:
        def add(base: UOp, index: UOp, rows: UOp) -> UOp:
            spread = along(slot_of(index), self.axis, rows.shape)
            return tensors.scatter(base, spread, rows, self.axis, Ops.ADD)

        return add

    def _evaluate(
        self, parts: Sequence[UOp], shape: Shape, add: Callable[[UOp, UOp, UOp], UOp], places: bool
    ) -> UOp:
        values = [*[parts[0]] * len(self.terms), *reversed(parts)]
        for at, (op, dtype, arg, positions) in enumerate(self.terms):
            sources = tuple([values[position] for position in positions])
            if op is _ZEROS:
                values[at] = UOp.const(arg, dtype).expand(shape)
            elif op is Ops.SCATTER:
                values[at] = add(*sources)
            elif op is Ops.RESHARD and not places:
                values[at] = sources[0]
            else:
                values[at] = UOp(op, dtype, sources, arg)
        return values[len(self.terms) - 1]


class Sparse(NamedTuple):
    formula: Formula
    parts: list[UOp]  # indices, the rows that are added at them, and scalar factors
    density: float  # the elements of those rows, over the tensor's

    @property
    def indices(self) -> list[UOp]:
        return [self.parts[at] for at in self.formula.indices]


def along(line: UOp, axis: int, shape: Shape) -> UOp:
    """One value for each row, repeated over the rest of `shape`."""
    return line.reshape(tensors.replaced((1,) * len(shape), axis, shape[axis])).expand(shape)


def _unexpanded(node: UOp) -> UOp:
    return node.src[0] if node.op is Ops.EXPAND else node


def _is_scalar(node: UOp) -> bool:
    return _unexpanded(node).size == 1


def _sparse_sources(node: UOp) -> Sequence[UOp] | None:
    """The sources that must be sparse for the node to be so. None if it cannot be."""
    op, sources = node.op, node.src
    if node.memory is not None or node.dtype.kind != "float":
        return None
    if tensors.is_annotation(node):
        return sources[:1]
    if op is Ops.SCATTER:
        index, axis = sources[1], node.arg.axis
        line = tensors.replaced((1,) * len(node.shape), axis, index.shape[axis])
        adds_rows = node.arg.op is Ops.ADD and _unexpanded(index).shape == line
        return sources[:1] if adds_rows and 0 not in line else None
    if op is Ops.EXPAND:
        return () if sources[0].op is Ops.CONST and sources[0].arg == 0 else None
    if op not in _LINEAR or (op is Ops.RESHARD and sources[0].device not in (None, node.device)):
        return None
    if op is Ops.MUL:
        return [source for source in sources if not _is_scalar(source)] or None
    if op is Ops.DIV:
        return sources[:1] if _is_scalar(sources[1]) else None
    return sources


def is_small_part(elements: int, shape: Shape) -> bool:
    """Whether work on so many elements is much less than a pass over the whole."""
    return capacity(shape) >= max(_FEWEST_ELEMENTS, elements * _LEAST_SPARSITY)


def sparse_form(root: UOp) -> Sparse | None:
    """The formula and the parts, if the tensor is so sparse that they are worth using."""
    if not is_small_part(0, root.shape):
        return None
    terms: list[_Term] = []
    parts: dict[UOp, int] = {}
    positions: dict[UOp, int] = {}

    def part(node: UOp) -> int:
        return ~parts.setdefault(node, len(parts))

    pending, axes, count = [root], set(), 0
    while pending:
        node = pending[-1]
        if node in positions:
            pending.pop()
        elif (sparse := _sparse_sources(node)) is None:
            return None
        elif waiting := [source for source in sparse if source not in positions]:
            pending += reversed(waiting)
        elif tensors.is_annotation(node):
            positions[node] = positions[node.src[0]]
        else:
            if not sparse:
                term = _Term(_ZEROS, node.dtype, node.src[0].arg, ())
            elif node.op is Ops.SCATTER:
                base, index, rows = node.src
                sources = positions[base], part(_unexpanded(index)), part(rows)
                term = _Term(node.op, node.dtype, None, sources)
                axes.add(node.arg.axis)
                count += capacity(rows.shape)
            else:
                operands = (
                    positions[x] if x in sparse else part(_unexpanded(x).reshape(()))
                    for x in node.src
                )
                term = _Term(node.op, node.dtype, node.arg, tuple(operands))
            positions[node] = len(terms)
            terms.append(term)
    if len(axes) != 1 or not is_small_part(count, root.shape):
        return None
    return Sparse(Formula(axes.pop(), tuple(terms)), list(parts), count / capacity(root.shape))


class Rows:
    """The rows at which some sparse tensors may not be zero, as a small dense tensor.

    It has a slot for each index. All repeats of an index share the slot of the last one, and the
    others are unused. Finding that needs no sort: each index writes its number into a table of
    which only the same places are then read, so the table is never cleared.
    """

    def __init__(self, like: UOp, axis: int, indices: Sequence[UOp]) -> None:
        shape, self._copied = like.shape, Sharding.replicated(to_mesh(like.device))
        self._axis, self._dtype = axis, tensors.position_dtype(shape[axis])
        self._index = tensors.cat([self._flat(index) for index in dict.fromkeys(indices)], 0)
        self.shape = tensors.replaced(shape, axis, self._index.shape[0])
        self._numbers = tensors.iota(self._index.shape[0], self._dtype)
        unset = tensors.empty((shape[axis],), self._dtype)
        self._slots = tensors.scatter(unset, self._index, self._numbers, 0, None)

    def _flat(self, index: UOp) -> UOp:
        return tensors.reshard(index.flatten().cast(self._dtype), self._copied)

    def _slot_of(self, index: UOp) -> UOp:
        return tensors.gather(self._slots, self._flat(index), 0).contiguous()

    def of_sparse(self, sparse: Sparse) -> UOp:
        return sparse.formula.compact(sparse.parts, self.shape, self._slot_of)

    def of_dense(self, x: UOp) -> UOp:
        return tensors.gather(x, along(self._index, self._axis, self.shape), self._axis)

    def written(self, x: UOp, rows: UOp) -> UOp:
        """`x` with these rows replaced. They are finished first, since they may read `x`."""
        is_used = self._slot_of(self._index).eq(self._numbers)
        index = along(is_used.where(self._index, -1).contiguous(), self._axis, self.shape)
        rows = rows.cast(x.dtype).contiguous()
        return tensors.scatter(x, index, rows, self._axis, None, distinct=True)
