"""Turns a model's protobuf into a `Graph`, and refuses what we could not run.

Names become numbers, the model's own functions are inlined, and each node is checked against the
signature of its operator. A fault is a ValueError, which the runner reports with the file's name.
"""

from __future__ import annotations

import functools
import graphlib
import itertools
import typing
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from minitensor.dtype import DType
from minitensor.nn.onnx import ops, registry
from minitensor.nn.onnx.definitions import standalone
from minitensor.nn.onnx.nodes import Declared, Graph, Node, Slot, ordered
from minitensor.nn.onnx.registry import Body, Operator
from minitensor.nn.onnx.stored import NIBBLES, Stored, TensorReader, check_size, dtype_of
from minitensor.nn.onnx.values import Array, Host, Value, constant, fits_host

__all__ = ["ops"]  # importing it fills the registry

MOST_NODES = 1 << 18  # with functions inlined
MOST_INLINED = 1 << 27  # bytes, since each call of a function repeats its constants
MOST_DEPTH = 64  # of functions and graphs inside each other

# By an attribute's annotation: its type in the file, and the Python value for it.
_ATTRIBUTES: dict[Any, tuple[int, Any]] = {
    int: (AttributeProto.INT, lambda x: x.i),
    bool: (AttributeProto.INT, lambda x: bool(x.i)),
    DType: (AttributeProto.INT, lambda x: dtype_of(x.i) if x.i else None),
    float: (AttributeProto.FLOAT, lambda x: x.f),
    str: (AttributeProto.STRING, lambda x: x.s.decode()),
    list[int]: (AttributeProto.INTS, lambda x: list(x.ints)),
    list[float]: (AttributeProto.FLOATS, lambda x: list(x.floats)),
    list[str]: (AttributeProto.STRINGS, lambda x: [text.decode() for text in x.strings]),
    onnx.TypeProto: (AttributeProto.TYPE_PROTO, lambda x: None),
}
# Attributes that stand for an input: of a `Constant`, or of an operator in an older opset.
_LITERALS: dict[int, Any] = {
    AttributeProto.INT: lambda x: np.array(x.i, np.int64),
    AttributeProto.INTS: lambda x: np.array(x.ints, np.int64),
    AttributeProto.FLOAT: lambda x: np.array(x.f, np.float32),
    AttributeProto.FLOATS: lambda x: np.array(x.floats, np.float32),
}
_TAKE_NIBBLES = ("DequantizeLinear", "GatherBlockQuantized")
# ONNX Runtime has these in every opset, and its optimizer writes them into files of older ones.
_AHEAD_OF_THE_STANDARD = ("LayerNormalization", "ThresholdedRelu")


class _Scope(NamedTuple):
    slots: ChainMap[str, Slot | None]
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto]  # of the function that is being inlined
    prefix: str = ""  # for the names of its nodes
    depth: int = 0

    def deeper(self) -> int:
        if self.depth >= MOST_DEPTH:
            raise ValueError(f"its functions and graphs nest past the limit of {MOST_DEPTH}")
        return self.depth + 1


def printable(text: str) -> str:
    """A name from a file must not reach a terminal as control codes."""
    return text if text.isprintable() else "".join(repr(letter)[1:-1] for letter in text)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def declared(info: onnx.ValueInfoProto) -> Declared:
    """A size that is not positive is open, as one that has a name is."""
    given, kind = info.type, "tensor"
    if is_optional := given.HasField("optional_type"):
        given = given.optional_type.elem_type
    if given.HasField("sequence_type"):
        given, kind = given.sequence_type.elem_type, "sequence"
    if (other := given.WhichOneof("value")) not in (None, "tensor_type"):
        raise ValueError(f"{info.name!r} has a {other}, which is not supported")
    tensor, shape = given.tensor_type, None
    if tensor.HasField("shape"):
        shape = tuple(max(x.dim_value, 0) or str(x.dim_param or "?") for x in tensor.shape.dim)
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return Declared(str(info.name), dtype, shape, typing.cast(Any, kind), is_optional)


def _nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nested(attribute.g.node)


def _key(node: NodeProto) -> tuple[str, str, str]:
    return _domain(node.domain), node.op_type, node.overload


@functools.lru_cache(maxsize=1024)
def _operator(domain: str, name: str, opset: int) -> Operator | onnx.defs.OpSchema | None:
    """Ours, or else the standard's, if that is defined by other operators."""
    ours = registry.find(domain, name, opset)
    if not (name.isascii() and domain.isascii() and onnx.defs.has(name, domain)):
        return ours
    if not 0 < opset <= onnx.defs.onnx_opset_version():
        return None
    if not onnx.defs.has(name, opset, domain):
        return ours if name in _AHEAD_OF_THE_STANDARD else None
    schema = onnx.defs.get_schema(name, opset, domain)
    first = onnx.defs.get_schema(name, max(opset, registry.FIRST_OPSET), domain)
    is_known = domain or first.since_version == schema.since_version <= registry.LAST_OPSET
    if ours is not None and is_known:
        return ours
    is_defined = schema.function_opset_versions or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    return schema if is_defined else None


class GraphReader:
    """Reads one model. `initializers` and `constants` then have the values that it stores."""

    def __init__(self, folder: Path | None = None, functions: Iterable[FunctionProto] = ()) -> None:
        self.initializers: dict[Slot, Stored] = {}
        self.constants: dict[Slot, Value] = {}
        self._tensors, self._slots = TensorReader(folder), itertools.count()
        self._functions = {(_domain(x.domain), x.name, x.overload): x for x in functions}
        self._nibbles: set[Slot] = set()
        self._inlined = 0

    def model(self, proto: onnx.ModelProto) -> Graph:
        if not proto.HasField("graph") or not proto.opset_import or not proto.graph.output:
            raise ValueError("it lacks a graph, outputs or opsets, so it is cut off or no model")
        opsets = opsets_of(proto.opset_import)
        self._check_operators(proto.graph.node, opsets)
        graph = self._graph(proto.graph, _Scope(ChainMap(), opsets, {}))
        for given, _ in graph.inputs:
            sizes = tuple(n if isinstance(n, int) else 1 for n in given.shape or ())
            check_size(f"the input {given.name!r}", sizes)
        return graph

    def definition(self, function: FunctionProto, call: NodeProto, opsets: dict[str, int]) -> Graph:
        """The graph for one use of a standard operator's definition. It has only constants."""
        inputs = [(Declared(name), next(self._slots)) for name in call.input]
        outputs = [(Declared(name), next(self._slots)) for name in call.output]
        given, wanted = ([slot if x.name else None for x, slot in xs] for xs in (inputs, outputs))
        nodes = self._inline(function, call, given, wanted, _Scope(ChainMap(), opsets, {}))
        graph = ordered(inputs, [(x, slot) for x, slot in outputs if x.name], list(nodes))
        self.constants |= {slot: constant(x.array()) for slot, x in self.initializers.items()}
        return graph

    def _check_operators(self, main: Sequence[NodeProto], opsets: dict[str, int]) -> None:
        """Names all operators that we lack, and counts the nodes before any is made."""
        bodies: dict[Any, list[NodeProto]] = {None: list(_nested(main))}
        bodies |= {key: list(_nested(x.node)) for key, x in self._functions.items()}
        calls = {key: bodies.keys() & map(_key, nodes) for key, nodes in bodies.items()}
        counts: dict[Any, int] = {}
        lacked: dict[Any, dict[str, None]] = {}
        try:
            order = list(graphlib.TopologicalSorter(calls).static_order())
        except graphlib.CycleError as error:
            raise ValueError(f"its function {error.args[1][0][1]!r} calls itself") from None
        for key in order:
            own = opsets | opsets_of(self._functions[key].opset_import) if key else opsets
            counts[key] = min(sum(1 + counts.get(_key(x), 0) for x in bodies[key]), MOST_NODES + 1)
            lacked[key] = {}
            for used in dict.fromkeys(map(_key, bodies[key])):
                domain, name = map(str, used[:2])
                if used in lacked:
                    lacked[key] |= dict.fromkeys(itertools.islice(lacked[used], 50))
                elif _operator(domain, name, opset := own.get(domain, 0)) is None:
                    lacked[key][f"{domain}.{name} (opset {opset})".lstrip(".")] = None
        if lacked[None]:
            names = printable(", ".join(lacked[None]))
            raise ValueError(f"it has operators that are not supported: {names:.2000}")
        if counts[None] > MOST_NODES:
            raise ValueError(
                f"with its functions inlined, it is past the limit of {MOST_NODES} nodes"
            )

    def _define(self, name: str, scope: _Scope) -> Slot:
        if name in scope.slots.maps[0]:
            raise ValueError(f"its graph defines {name!r} twice")
        slot = scope.slots[name] = next(self._slots)
        return slot

    def _find(self, name: str, scope: _Scope, user: str) -> Slot | None:
        if name and name not in scope.slots:
            raise ValueError(f"{user} needs {name!r}, which is missing from its graph")
        return scope.slots[name] if name else None

    def _graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        scope = outer._replace(slots=outer.slots.new_child(), depth=outer.deeper())
        if proto.sparse_initializer:
            raise ValueError("sparse initializers are not supported")
        nodes = [node for tensor in proto.initializer for node in self._initializer(tensor, scope)]
        defaults = dict(scope.slots.maps[0])
        inputs = []
        for info in proto.input:
            if (slot := defaults.pop(info.name, None)) is None:
                inputs.append((declared(info), self._define(info.name, scope)))
            elif slot in self.initializers and not outer.depth:
                inputs.append((declared(info)._replace(is_optional=True), slot))
        nodes += self._nodes(proto.node, scope)
        outputs = []
        for info in proto.output:
            if (slot := self._find(info.name, scope, "an output")) is None or slot in self._nibbles:
                raise ValueError(f"the output {info.name!r} has no value of a dtype that we have")
            outputs.append((declared(info), slot))
        return ordered(inputs, outputs, nodes)

    def _initializer(self, proto: TensorProto, scope: _Scope) -> Iterator[Node]:
        """4-bit integers stay packed, and a node widens them inside the kernel that reads them."""
        slot = self._define(proto.name, scope)
        if proto.data_type not in NIBBLES:
            self.initializers[slot] = self._tensors.open(proto)
            return
        self.initializers[packed := next(self._slots)] = self._tensors.open(proto)
        self._nibbles.add(slot)
        attributes = {"shape": list(proto.dims), "signed": proto.data_type == TensorProto.INT4}
        (unpack,) = registry.OPERATORS[registry.OURS, "Unpack"]
        yield Node("Unpack", proto.name, unpack, [packed], [slot], attributes)

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope) -> Iterator[Node]:
        # All outputs come first, since a file need not have its nodes in order.
        made = [[self._define(x, scope) if x else None for x in node.output] for node in protos]
        for proto, outputs in zip(protos, made, strict=True):
            name = printable(f"{scope.prefix}{proto.name or next(filter(None, proto.output), '')}")
            user = f"the {proto.op_type} node {name!r:.200}"
            inputs = [self._find(x, scope, user) for x in proto.input]
            if function := self._functions.get(_key(proto)):
                yield from self._inline(function, proto, inputs, outputs, scope)
                continue
            try:
                if self._nibbles.intersection(inputs) and proto.op_type not in _TAKE_NIBBLES:
                    raise ValueError("the dtypes INT4 and UINT4 can only be dequantized")
                yield from self._node(proto, name, inputs, outputs, scope)
            except ValueError as error:
                raise ValueError(f"{user}: {error}") from error

    def _inline(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: list[Slot | None],
        outputs: list[Slot | None],
        outer: _Scope,
    ) -> Iterator[Node]:
        arguments = {x.name: x for x in function.attribute_proto} | _attributes(call, outer)
        if _key(call) in self._functions and any(x.HasField("g") for x in arguments.values()):
            raise ValueError(f"passing a graph to the function {function.name!r} is not supported")
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ValueError(f"a call of {function.name!r} has too many inputs or outputs")
        referred = (x for node in _nested(function.node) for x in node.attribute if x.ref_attr_name)
        repeated = (arguments[x.ref_attr_name] for x in referred if x.ref_attr_name in arguments)
        self._inlined += function.ByteSize() + sum(x.ByteSize() for x in repeated)
        if self._inlined > MOST_INLINED:
            raise ValueError(f"inlined, its functions are past the limit of {MOST_INLINED} bytes")
        slots = ChainMap(dict(itertools.zip_longest(function.input, inputs)))
        opsets = {**outer.opsets, **opsets_of(function.opset_import)}
        prefix = f"{outer.prefix}{call.name or function.name}/"[-200:]
        scope = _Scope(slots, opsets, arguments, prefix, outer.deeper())
        yield from self._nodes(function.node, scope)
        (identity,) = registry.OPERATORS["", "Identity"]
        for name, slot in zip(function.output, outputs, strict=False):
            if slot is not None:
                result = self._find(name, scope, f"the function {function.name!r}")
                yield Node("Identity", f"{prefix}{name}", identity, [result], [slot])

    def _node(
        self,
        proto: NodeProto,
        name: str,
        inputs: list[Slot | None],
        outputs: list[Slot | None],
        scope: _Scope,
    ) -> Iterator[Node]:
        domain, attributes = _domain(proto.domain), _attributes(proto, scope)
        found = _operator(domain, proto.op_type, opset := scope.opsets.get(domain, 0))
        if found is None:
            raise ValueError(f"it is not supported in opset {opset}")
        if (domain, proto.op_type) == ("", "Constant"):
            if len(attributes) != 1 or len(outputs) != 1:
                raise ValueError("it needs one value and one output")
            if outputs[0] is not None:
                self.constants[outputs[0]] = self._literal(*attributes.values())
        elif isinstance(found, Operator):
            node = Node(proto.op_type, name, found, inputs, outputs)
            self._bind(node, found.signature, attributes, scope)
            supplied = {"outputs": [x is not None for x in outputs], "opset": opset}
            node.attributes |= {
                k: x for k, x in supplied.items() if k in found.signature.attributes
            }
            if found.check is not None:
                found.check(**node.attributes)
            yield node
        else:
            defined = standalone(proto, inputs, attributes, scope.opsets)
            yield Node(proto.op_type, name, defined, inputs, outputs)

    def _literal(self, proto: AttributeProto) -> Value:
        if proto.type == AttributeProto.TENSOR:
            array = self._array(proto.t)
        elif proto.type in _LITERALS:
            array = _LITERALS[proto.type](proto)
        else:
            raise ValueError(f"the attribute {proto.name!r} has a type that is not supported")
        if fits_host(array):
            return Host(array)
        return Host(array, constant(array)) if array.dtype.kind == "i" else constant(array)

    def _array(self, proto: TensorProto) -> Array:
        dtype_of(proto.data_type)  # which refuses 4-bit integers
        return self._tensors.open(proto).array()

    def _bind(
        self,
        node: Node,
        signature: registry.Signature,
        attributes: dict[str, AttributeProto],
        scope: _Scope,
    ) -> None:
        """Fills in the node's attributes, and checks that its operator takes what it is given."""
        names = list(signature.inputs)
        while node.inputs and node.inputs[-1] is None:
            node.inputs.pop()
        for name, proto in attributes.items():
            if name in signature.attributes and name not in registry.SUPPLIED:
                node.attributes[name] = self._attribute(proto, signature.attributes[name], scope)
            elif name in names and (position := names.index(name)) > 0:
                node.inputs += [None] * (position + 1 - len(node.inputs))
                node.inputs[position] = slot = next(self._slots)
                self.constants[slot] = self._literal(proto)
            elif not name.startswith("_"):  # which marks a tool's own note
                raise ValueError(f"the attribute {name!r} is not supported")
        if signature.variadic is None and len(node.inputs) > len(names):
            raise ValueError(f"its inputs after the first {len(names)} are not supported")
        if None in node.inputs[len(names) :]:
            raise ValueError("one of its inputs is missing")
        node.inputs += [None] * (signature.least - len(node.inputs))
        given = {name for name, slot in zip(names, node.inputs, strict=False) if slot is not None}
        if refused := [name for name in given if signature.inputs[name] is NoneType]:
            raise ValueError(f"its input {min(refused)!r} is not supported")
        given.update(name for name, value in node.attributes.items() if value is not None)
        if missing := signature.required.difference(given, registry.SUPPLIED):
            raise ValueError(f"its {min(missing)!r} is missing")

    def _attribute(self, proto: AttributeProto, kind: Any, scope: _Scope) -> Any:
        if kind is Body and proto.type == AttributeProto.GRAPH:
            return self._graph(proto.g, scope)
        if kind == Array and proto.type == AttributeProto.TENSOR:
            return self._array(proto.t)
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        code, convert = _ATTRIBUTES.get(type(choices[0]) if choices else kind, (None, str))
        if proto.type != code:
            raise ValueError(f"the attribute {proto.name!r} has the wrong type")
        value = convert(proto)
        if choices and value not in choices:
            raise ValueError(f"{proto.name}={value!r:.80} is not supported")
        return value


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    """In a function, an attribute may refer to one of the call's."""
    found = {
        str(x.name): scope.arguments.get(x.ref_attr_name) if x.ref_attr_name else x
        for x in node.attribute
    }
    return {name: x for name, x in found.items() if x is not None}
