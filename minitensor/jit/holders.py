"""Guards the tensors that a jitted function finds inside an object that it is given.

Such an object counts by identity, and the function captures its tensors. A recording is right only
while the same keys lead to the same tensors, however deep they lie:

    step(batch), which reads batch.views[0], is traced again after batch.views = [other]
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell
from minitensor.trace.tree import children, is_searched, unwrapped


class _Node(NamedTuple):
    """A container, as it was. Containers are numbered breadth first."""

    kind: Any
    length: int
    is_plain: bool  # an object whose `__dict__` has all of its children
    containers: list[tuple[Any, int]]  # by key
    cells: list[tuple[Any, weakref.ref[Cell]]]
    blanks: list[Any]  # the keys at which a tensor may yet appear


def _length(container: Any) -> int:
    """An object may gain attributes unseen, but `items[-1]` depends on how many there are."""
    is_collection = isinstance(container, Sequence) or hasattr(container, "keys")
    return len(container) if is_collection and hasattr(container, "__len__") else -1


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) in (list, tuple, dict) and not value)


def snapshot(arguments: Any) -> list[_Node]:
    """Each container once, however many ways lead to it. Links back to an owner are left out."""
    nodes, queue, numbers, owners = [], [arguments], {id(arguments): 0}, [-1]
    for number, container in enumerate(queue):
        held = children(container)
        is_plain = held is getattr(container, "__dict__", None)
        nodes.append(node := _Node(type(container), _length(container), is_plain, [], [], []))
        for key, child in held.items():
            if isinstance(child := unwrapped(child), Tensor):
                node.cells.append((key, weakref.ref(child._own)))
            elif _is_blank(child):
                node.blanks.append(key)
            elif id(child) in numbers:
                owner = number
                while owner > numbers[id(child)]:
                    owner = owners[owner]
                if owner != numbers[id(child)]:
                    node.containers.append((key, numbers[id(child)]))
            elif is_searched(child):
                node.containers.append((key, numbers.setdefault(id(child), len(queue))))
                queue.append(child)
                owners.append(number)
    return nodes


class Holder:
    """The part of a snapshot that leads to captured tensors. It keeps none of them alive.

    The snapshot is of `(args, kwargs)`. The objects among those count too, for their blanks.
    """

    def __init__(self, nodes: list[_Node], captured: Container[Cell | None]) -> None:
        holders = defaultdict(list)
        for number, node in enumerate(nodes):
            node.cells[:] = [(key, cell) for key, cell in node.cells if cell() in captured]
            for _, inner in node.containers:
                holders[inner].append(number)
        pending = [number for number, node in enumerate(nodes) if node.cells]
        given = (inner for _, group in nodes[0].containers for _, inner in nodes[group].containers)
        pending += [number for number in given if nodes[number].is_plain and nodes[number].blanks]
        needed = set(pending)
        while pending:
            new = set(holders[pending.pop()]) - needed
            needed |= new
            pending += new
        self.nodes = {number: nodes[number] for number in sorted(needed)}
        for node in self.nodes.values():
            node.containers[:] = [link for link in node.containers if link[1] in needed]

    def is_unchanged(self, arguments: Any) -> bool:
        found: dict[int, Any] = {0: arguments}
        for number, (kind, length, is_plain, containers, cells, blanks) in self.nodes.items():
            value = found[number]
            if type(value) is not kind and type(value := unwrapped(value)) is not kind:
                return False
            if length >= 0 and len(value) != length:
                return False
            get = (value.__dict__ if is_plain else children(value)).get
            for key, inner in containers:
                child = get(key)
                first = found.setdefault(inner, child)
                if first is not child and unwrapped(first) is not unwrapped(child):
                    return False
            for key, cell in cells:
                if not isinstance(child := get(key), Tensor) or child._own is not cell():
                    return False
            if blanks and not all(_is_blank(get(key)) for key in blanks):
                return False
        return True
