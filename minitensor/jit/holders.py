"""Guards the tensors that a jitted function finds inside an object that it is given.

Such an object counts by identity, and the function captures its tensors. A recording is right only
while the same keys lead to the same tensors, however deep they lie:

    step(batch), which reads batch.views[0], is traced again after batch.views = [other]
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence
from typing import Any

from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell
from minitensor.trace.tree import Link, children, unwrapped, walk

Found = Sequence[tuple[tuple[Link, ...], Tensor, Sequence[int]]]


def tensors_in_objects(arguments: Any) -> Found:
    """Each with the links that lead to it, and the present length of each link's container."""
    return [
        (path, tensor, [_length(link.container) for link in path])
        for path, tensor in walk(arguments, aliases=True)
        if not all(isinstance(link.container, list | tuple | dict) for link in path)
    ]


def _length(container: Any) -> int:
    """An object may gain attributes unseen, but `items[-1]` depends on how many there are."""
    is_collection = isinstance(container, Sequence) or hasattr(container, "keys")
    return len(container) if is_collection and hasattr(container, "__len__") else -1


class Holder:
    """A tree of the keys that lead to captured tensors. It keeps nothing alive."""

    def __init__(self, found: Found = (), captured: Container[Cell] = ()) -> None:
        self._length = -1
        self.inside: dict[Any, Holder | weakref.ref[Cell]] = {}
        for path, tensor, lengths in found:
            if tensor._own in captured:
                holder: Any = self
                for link, length in zip(path, lengths, strict=True):
                    inner = weakref.ref(tensor._own) if link is path[-1] else Holder()
                    holder._length, holder = length, holder.inside.setdefault(link.key, inner)

    def is_unchanged(self, value: Any) -> bool:
        held = children(value := unwrapped(value))
        if self._length >= 0 and _length(value) != self._length:
            return False
        for key, inner in self.inside.items():
            child = held.get(key)
            if isinstance(inner, Holder):
                if not inner.is_unchanged(child):
                    return False
            elif not isinstance(child, Tensor) or child._own is not inner():
                return False
        return True
