"""A model's graph as the interpreter runs it. Values are numbered, and no protobuf is left."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from minitensor.dtype import DType
from minitensor.nn.onnx.registry import Operator

Slot: TypeAlias = int  # the number of a value, which no other has in any graph of the model


class Declared(NamedTuple):
    """An input or output of a graph, and what the file says of it."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str, ...] | None = None  # an open axis is its name, or "?"
    kind: Literal["tensor", "sequence"] = "tensor"
    is_optional: bool = False

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        text = f"{self.dtype.name if self.dtype else '?'}[{sizes}]"
        text = f"sequence of {text}" if self.kind == "sequence" else text
        return f"{self.name}: {text}{', optional' * self.is_optional}"


class Defined(NamedTuple):
    """A node whose operator the standard defines by other ones, given the types of its inputs."""

    node: bytes  # the NodeProto
    opset: int
    opsets: dict[str, int]  # of each domain
    expansions: Any  # an LruCache, by those types


@dataclass(eq=False, slots=True)
class Node:
    op_type: str
    name: str
    operator: Operator | Defined
    inputs: list[Slot | None]  # None for one that is left out
    outputs: list[Slot | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    last_uses: list[Slot] = field(default_factory=list)  # values that no later node needs

    def __str__(self) -> str:
        return f"the {self.op_type} node {self.name!r:.200}"

    @property
    def bodies(self) -> list[Graph]:
        return [x for x in self.attributes.values() if isinstance(x, Graph)]

    def needs(self) -> list[Slot]:
        """Its inputs, and what its bodies take from outside."""
        captured = (slot for body in self.bodies for slot in body.captures)
        return [*(slot for slot in self.inputs if slot is not None), *captured]


@dataclass(eq=False)
class Graph:
    inputs: list[tuple[Declared, Slot]]
    outputs: list[tuple[Declared, Slot]]
    nodes: list[Node]  # in an order in which they can run
    captures: list[Slot]  # values from outside: those of an outer graph, constants and weights

    def walk(self) -> Iterator[Node]:
        """Its nodes and those of their bodies, each after all that it needs."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node


def ordered(
    inputs: list[tuple[Declared, Slot]], outputs: list[tuple[Declared, Slot]], nodes: list[Node]
) -> Graph:
    """The graph of these nodes, sorted, and without those that no output depends on."""
    results = {slot for _, slot in outputs}
    needed, kept = set(results), []
    for node in reversed(_sorted(nodes)):
        if needed.intersection(node.outputs):
            node.outputs = [slot if slot in needed else None for slot in node.outputs]
            node.last_uses = list(set(node.needs()) - needed)
            needed.update(node.last_uses)
            kept.append(node)
    own = {slot for _, slot in inputs}.union(*(node.outputs for node in kept))
    return Graph(inputs, outputs, kept[::-1], sorted(needed - own))


def _sorted(nodes: list[Node]) -> list[Node]:
    """In the file's order, as far as that is one in which they can run."""
    makers = {slot: node for node in nodes for slot in node.outputs}
    done: dict[Node, None] = {}
    path: dict[Node, Iterator[Slot]] = {}  # each needs the next
    for root in nodes:
        if root not in done:
            path[root] = iter(root.needs())
        while path:
            node, rest = next(reversed(path.items()))
            sources = (makers[slot] for slot in rest if slot in makers)
            source = next((x for x in sources if x not in done), None)
            if source is None:
                done[path.popitem()[0]] = None
            elif source in path:
                raise ValueError(f"its graph has a cycle through {node}")
            else:
                path[source] = iter(source.needs())
    return list(done)
