"""Separates a graph's structure from its data, so that one executable serves every step of a run.

Computed nodes become numbered inputs, bound variables become numbered variables, and annotations
for autodiff are dropped. What is left is a hashable list, from which `build` makes a graph again:

    before:  ADD(LEAF(w), SHRINK(x, n bound to 3)), where w and x hold memory
    after:   ADD(input 0, SHRINK(input 1, variable 0)), with inputs [w, x] and variables [n = 3]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.base.origins import Origin
from minitensor.base.settings import Switch
from minitensor.dtype import dtypes
from minitensor.engine.values import packed_spec, packing_of, unannotated
from minitensor.errors import ShapeError
from minitensor.runtime.storage import TensorSpec
from minitensor.uop.node import Dim, UOp, as_dim
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import Packing
from minitensor.uop.records import SliceArg, Stored, UnpackArg
from minitensor.uop.rewrite import map_symbols, substitute, toposort
from minitensor.uop.tensors import is_annotation

_SCALARS = frozenset({Ops.CONST, Ops.BIND, Ops.VAR})
# Their args may hold bound variables or functions, which differ from step to step; a CHECK's line.
_WITH_IDENTITY = {
    Ops.CUSTOM_KERNEL,
    Ops.RESHAPE,
    Ops.EXPAND,
    Ops.PAD,
    Ops.SHRINK,
    Ops.FOLD,
    Ops.UPDATE,
    Ops.IOTA,
    Ops.EMPTY,
    Ops.PART,
    Ops.CHECK,
    Ops.RESULT,
    Ops.COUNTER,
}

# A node without its identity: op, dtype, arg, and its sources. Each of those is the position of an
# entry, or a constant or a variable, which stands for itself.
Entry = tuple[Any, ...]
Structure = tuple[tuple[Entry, ...], tuple[int, ...]]  # the entries, and which are outputs


class Result(NamedTuple):
    """Where the value of a root is after a run."""

    is_input: bool
    position: int


class Graph:
    """What has to be computed for some roots.

    `structure` is equal for graphs that differ only in their inputs and their variables' values.
    """

    def __init__(self, roots: Sequence[UOp]) -> None:
        self.inputs: list[UOp] = []  # computed nodes
        self.variables: dict[UOp, UOp] = {}  # for each BIND, the numbered VAR that replaces it
        self.checks: dict[int, Origin | None] = {}  # by entry, where each CHECK was made
        self._entries: list[Entry] = []
        self._slots: dict[int, int] = {}
        self._bytes: dict[int, int] = {}  # for the entry of a packed input, that of its bytes
        self._loops: dict[int, int] = {}  # for each loop's identity, its number here
        positions: dict[UOp, Any] = {}
        entries, bind = self._entries, Ops.BIND
        for node in toposort(roots, lambda node: node.memory is not None or node.op is bind):
            op, sources = node.op, node.src
            if node.memory is not None:
                positions[node] = self._input(node)
            elif is_annotation(node):
                positions[node] = positions[sources[0]]
            elif op in _SCALARS:
                positions[node] = node if op is Ops.CONST else self._renumbered(node)
            else:
                positions[node] = len(entries)
                arg = self._arg(node) if op in _WITH_IDENTITY else node.arg
                entries.append((op, node.dtype, arg, tuple(map(positions.__getitem__, sources))))

        # By entry. Annotations come after their values, and must not speak for them.
        watched = reversed(positions.items()) if Switch.on else ()
        self.origins = {
            position: node.origin
            for node, position in watched
            if node.origin and node.op not in _SCALARS and not is_annotation(node)
            if node.memory is None
        }

        outputs: dict[int, int] = {}
        self.results = []
        for root in roots:
            value = unannotated(root)
            position = positions[value.src[0] if value.op is Ops.ANYWHERE else root]
            if root.device is None and value.op is not Ops.ANYWHERE:
                home = Sharding.replicated(to_mesh(None))
                position = self._add((Ops.RESHARD, root.dtype, home, (position,)))
            if self._bytes and (packed := packing_of(value)):
                position = self._still_packed(value, packed, positions)
            if position in self._slots:
                self.results.append(Result(True, self._slots[position]))
            else:
                self.results.append(Result(False, outputs.setdefault(position, len(outputs))))
        self.structure = (tuple(self._entries), tuple(outputs))

    def _add(self, entry: Entry) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def _input(self, node: UOp) -> int:
        shape, dtype, sharding = node.memory.spec
        position = self._add((Ops.BUFFER, dtype, Stored(len(self.inputs), shape, sharding), ()))
        self._slots[position] = len(self.inputs)
        self.inputs.append(node)
        if type(dtype) is Packing:
            arg = UnpackArg(dtype.tiles, dtype.shape)
            values = self._add((Ops.UNPACK, dtypes.float32, arg, (position,)))
            if dtype.dtype is not dtypes.float32:
                values = self._add((Ops.CAST, dtype.dtype, None, (values,)))
            self._bytes[values] = position
            return values
        if shape == node.shape:
            return position
        in_use = map_symbols(SliceArg((0,) * len(shape), node.shape), self._unbound)
        return self._add((Ops.SHRINK, dtype, in_use, (position,)))

    def _still_packed(self, root: UOp, packed: Packing, positions: Mapping[UOp, int]) -> int:
        """A packed input that is a result stays packed, on whichever devices it is moved to."""
        source = root
        while source.memory is None:
            source = source.src[0]
        position = self._bytes[positions[source]]
        if source is root:
            return position
        return self._add((Ops.RESHARD, packed, packed_spec(packed, root.arg).sharding, (position,)))

    def _arg(self, node: UOp) -> Any:
        if node.op is Ops.CHECK:
            self.checks[len(self._entries)] = node.origin
        if node.op is Ops.CUSTOM_KERNEL:
            return dataclasses.replace(node.arg, gradient=None, remake=None)
        if node.op is Ops.COUNTER:
            number = self._loops.setdefault(node.arg.identity, len(self._loops))
            return map_symbols(node.arg._replace(identity=number), self._unbound)
        return map_symbols(node.arg, self._unbound)

    def _unbound(self, size: UOp) -> Dim:
        return as_dim(self._renumbered(size))

    def _renumbered(self, symbol: UOp) -> UOp:
        for node in toposort([symbol], lambda node: node.op is Ops.BIND):
            if node.op is Ops.VAR:
                raise ShapeError(f"the Variable {node!r} has no value; give it one with bind()")
            if node.op is Ops.BIND and node not in self.variables:
                variable = node.src[0]
                numbered = variable.arg._replace(name=len(self.variables))
                self.variables[node] = variable.rebuilt((), numbered)
        return substitute([symbol], self.variables)[0]


def nodes_of(
    structure: Structure,
    origins: Mapping[int, Origin] = {},
    adjust: Callable[[int, UOp], UOp] | None = None,
) -> list[UOp]:
    """A node for each entry. `adjust` gets each with its position, and gives what its users get."""
    nodes: list[UOp] = []
    for position, (op, dtype, arg, sources) in enumerate(structure[0]):
        node = UOp(op, dtype, tuple([nodes[x] if type(x) is int else x for x in sources]), arg)
        node.origin = origins.get(position)
        nodes.append(node if adjust is None else adjust(position, node))
    return nodes


def build(
    structure: Structure,
    origins: Mapping[int, Origin],
    adjust: Callable[[int, UOp], UOp] | None = None,
) -> UOp:
    """The SINK of the graph that has this structure, with numbered inputs and variables."""
    nodes = nodes_of(structure, origins, adjust)
    return UOp.sink(*(nodes[position] for position in structure[1]))


def input_specs(structure: Structure) -> list[TensorSpec]:
    entries = (entry for entry in structure[0] if entry[0] is Ops.BUFFER)
    return [TensorSpec(stored.shape, dtype, stored.sharding) for _, dtype, stored, _ in entries]
