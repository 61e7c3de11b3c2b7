"""Separates a graph's structure from its data, so that one executable serves every step of a run.

Computed nodes become numbered inputs, bound variables become numbered variables, and annotations
for autodiff are dropped. What is left is a hashable list, from which `build` makes a graph again:

    before:  ADD(LEAF(w), SHRINK(x, n bound to 3)), where w and x hold memory
    after:   ADD(input 0, SHRINK(input 1, variable 0)), with inputs [w, x] and variables [n = 3]
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.base.origins import Origin, current_origin
from minitensor.base.settings import Switch
from minitensor.dtype import dtypes
from minitensor.engine.values import packed_spec, packing_of, unannotated
from minitensor.errors import ShapeError
from minitensor.runtime.storage import TensorSpec
from minitensor.uop.composites import decompose
from minitensor.uop.node import Dim, UOp, as_dim
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ANNOTATIONS
from minitensor.uop.packing import Packing
from minitensor.uop.records import SliceArg, Stored, UnpackArg
from minitensor.uop.rewrite import map_symbols, substitute, toposort
from minitensor.uop.tensors import is_annotation

_SCALARS = frozenset({Ops.CONST, Ops.BIND, Ops.VAR})
_MAY_HAVE_NO_ENTRY = _SCALARS | ANNOTATIONS | {Ops.CALL}
_CONST, _BUFFER, _ANYWHERE = Ops.CONST, Ops.BUFFER, Ops.ANYWHERE  # an enum is slow to look into
_BIND, _CHECK, _COMPOSITE = Ops.BIND, Ops.CHECK, Ops.COMPOSITE
_record = tuple.__new__  # a third of the time of a named tuple's own constructor
_SPECIAL = {Ops.CHECK, Ops.CUSTOM_KERNEL, Ops.COUNTER}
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
        self.positions = positions = self._walk(roots)  # each node's entry, sources first

        outputs: dict[int, int] = {}
        self.results = []
        for root in roots:
            value = unannotated(root)
            position = positions[value.src[0] if value.op is _ANYWHERE else root]
            if root.device is None and value.op is not _ANYWHERE:
                home = Sharding.replicated(to_mesh(None))
                position = self._add((Ops.RESHARD, root.dtype, home, (position,)))
            if self._bytes and (packed := packing_of(value)):
                position = self._still_packed(value, packed, positions)
            if position in self._slots:
                self.results.append(Result(True, self._slots[position]))
            else:
                self.results.append(
                    _record(Result, (False, outputs.setdefault(position, len(outputs))))
                )
        self.structure = (tuple(self._entries), tuple(outputs))
        self.origins = self._origins(positions) if Switch.on else {}

    def _origins(self, positions: Mapping[UOp, Any]) -> dict[int, Origin]:
        """By entry. What was made before a setting was on gets the line that reads it."""
        made = {
            position: node.origin
            for node, position in positions.items()
            if node.op not in _SCALARS and not is_annotation(node) and node.memory is None
        }
        reader = current_origin()._replace(op="")
        added = {at: reader for at in self.structure[1] if not made}  # as for a bare constant
        return added | {at: origin or reader for at, origin in made.items()}

    def _walk(self, roots: Sequence[UOp]) -> dict[UOp, Any]:
        """Adds the entries, sources first. Every read comes here, so this is its own toposort."""
        positions: dict[UOp, Any] = {}
        entries, position_of = self._entries, positions.__getitem__
        pending: list[Any] = [*reversed(roots)]
        while pending:
            node = pending.pop()
            if type(node) is tuple:  # its sources are done
                node, is_entry = node
                if is_entry:
                    arg = self._arg(node) if node.op in _WITH_IDENTITY else node.arg
                    positions[node] = len(entries)
                    entries.append((node.op, node.dtype, arg, tuple(map(position_of, node.src))))
                else:
                    positions[node] = positions[node.src[0]]
            elif node in positions:
                continue
            elif node.memory is not None:
                positions[node] = self._input(node)
            elif (op := node.op) not in _MAY_HAVE_NO_ENTRY:
                pending.append((node, True))
                pending += node.src[::-1]
            elif op in _SCALARS:
                positions[node] = node if op is _CONST else self._renumbered(node)
            elif is_annotation(node):
                pending += (node, False), node.src[0]
            else:
                pending += (node, True), *node.src[::-1]
        return positions

    def _add(self, entry: Entry) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def _input(self, node: UOp) -> int:
        shape, dtype, sharding = node.memory.spec
        position, slot = len(self._entries), len(self.inputs)
        self._entries.append((_BUFFER, dtype, _record(Stored, (slot, shape, sharding)), ()))
        self._slots[position] = slot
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
        if node.op not in _SPECIAL:
            return map_symbols(node.arg, self._unbound) if _has_symbols(node.arg) else node.arg
        if node.op is _CHECK:
            self.checks[len(self._entries)] = node.origin
            return node.arg
        if node.op is Ops.CUSTOM_KERNEL:
            return dataclasses.replace(node.arg, gradient=None, remake=None)
        number = self._loops.setdefault(node.arg.identity, len(self._loops))
        return map_symbols(node.arg._replace(identity=number), self._unbound)

    def _unbound(self, size: UOp) -> Dim:
        return as_dim(self._renumbered(size))

    def _renumbered(self, symbol: UOp) -> UOp:
        if symbol.op is _BIND:
            return self.variables.setdefault(symbol, _numbered(symbol.src[0], len(self.variables)))
        for node in toposort([symbol], lambda x: x.op is _BIND):
            if node.op is Ops.VAR:
                raise ShapeError(f"the Variable {node!r} has no value; give it one with bind()")
            if node.op is _BIND:
                self._renumbered(node)
        return substitute([symbol], self.variables)[0]


@functools.lru_cache(maxsize=1024)
def _has_symbols(arg: object) -> bool:
    return type(arg) is UOp or (isinstance(arg, tuple) and any(map(_has_symbols, arg)))


@functools.lru_cache(maxsize=1024)
def _numbered(variable: UOp, number: int) -> UOp:
    return variable.rebuilt((), variable.arg._replace(name=number))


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
    """The SINK of the graph that has this structure, in primitives, with numbered inputs."""
    nodes = nodes_of(structure, origins, adjust)
    roots = [nodes[position] for position in structure[1]]
    return UOp.sink(*(decompose(roots) if any(x.op is _COMPOSITE for x in nodes) else roots))


def structure_of(roots: Sequence[UOp], arg_of: Callable[[UOp], Any]) -> Structure:
    """Of a graph whose inputs and variables are numbered already."""
    entries: list[Entry] = []
    positions: dict[UOp, Any] = {}
    for node in toposort(roots):
        if node.op in _SCALARS:
            positions[node] = node
        else:
            positions[node], sources = len(entries), map(positions.__getitem__, node.src)
            entries.append((node.op, node.dtype, arg_of(node), tuple(sources)))
    return tuple(entries), tuple(positions[x] for x in roots)


def takes_any_sizes(structure: Structure) -> bool:
    """Whether none of its composites is written for fixed sizes."""
    return all(op is not _COMPOSITE or arg.any_sizes for op, _, arg, _ in structure[0])


def for_any_sizes(structure: Structure) -> Structure:
    """With the primitives of each composite that is written for fixed sizes."""
    nodes, loops = nodes_of(structure), dict[int, int]()
    inputs = [node for node in nodes if node.op is _BUFFER]  # they all stay, and in this order
    roots = decompose([nodes[at] for at in structure[1]], lambda arg: not arg.any_sizes)

    def arg_of(node: UOp) -> Any:
        if node.op is not Ops.COUNTER:
            return node.arg
        return node.arg._replace(identity=loops.setdefault(node.arg.identity, len(loops)))

    entries, outputs = structure_of([*inputs, *roots], arg_of)
    return entries, outputs[len(inputs) :]


def input_specs(structure: Structure) -> list[TensorSpec]:
    entries = (entry for entry in structure[0] if entry[0] is Ops.BUFFER)
    return [TensorSpec(stored.shape, dtype, stored.sharding) for _, dtype, stored, _ in entries]
