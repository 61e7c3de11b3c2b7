"""The table from each node that has been computed to its memory. An entry dies with its node."""

from __future__ import annotations

import sys
import weakref

from minitensor.dtype import dtypes
from minitensor.mesh import Sharding, to_mesh
from minitensor.runtime.storage import Deferred, Spec, Storage
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, upper
from minitensor.uop.opcodes import Ops

computed: weakref.WeakKeyDictionary[UOp, Storage] = weakref.WeakKeyDictionary()

# These have the value of their first source.
NOTES = (Ops.LEAF, Ops.DETACH, Ops.CUSTOM_GRADIENT)


def node_for(storage: Storage, shape: Shape | None = None, anywhere: bool = False) -> UOp:
    """A new node for a value in memory. A symbolic `shape` takes the part of it that is in use."""
    node = tensors.buffer(*storage.spec)
    computed[node] = storage
    node = tensors.anywhere(node) if anywhere else node
    return node if shape is None else tensors.shrink(node, (0,) * len(shape), shape)


def bare(node: UOp) -> UOp:
    while node.op in NOTES:
        node = node.src[0]
    return node


def storage_of(node: UOp) -> Storage | None:
    """The memory that holds a node's value, if it has been computed."""
    node = bare(node)
    if node.op is Ops.SHRINK and node not in computed and _is_in_use_part(node):
        node = node.src[0]
    return computed.get(bare(node.src[0]) if node.op is Ops.ANYWHERE else node)


def moved(value: UOp, sharding: Sharding) -> UOp:
    """A value with another sharding. If it is still in a file, each device will read its part."""
    storage = None if value.needs_grad else computed.get(bare(value))
    if isinstance(storage, Deferred) and storage.read is not None:
        return node_for(Deferred(storage.spec._replace(sharding=sharding), storage.read))
    return tensors.reshard(value, sharding)


def _is_in_use_part(shrink: UOp) -> bool:
    sizes = zip(*shrink.arg, shrink.src[0].shape, strict=True)
    return all(at == 0 and upper(size) == room for at, size, room in sizes)


def _references(node: UOp) -> list[int]:
    """The reference counts of a node's sources, one below the other, and last of its memory."""
    counts = []
    while node.src:
        node = node.src[0]
        counts.append(sys.getrefcount(node))
    return [*counts, sys.getrefcount(computed[node])]


class Holder:
    """Something that has a node as its value."""

    __slots__ = ("uop",)
    uop: UOp

    def _counts(self) -> list[int]:
        return [sys.getrefcount(self.uop), *_references(self.uop)]

    def is_sole_owner(self) -> bool:
        """Whether nothing else can read the value, so that its memory may be overwritten."""
        node = self.uop.src[0] if self.uop.op is Ops.LEAF else self.uop
        plain = node.op is Ops.BUFFER or (node.op is Ops.ANYWHERE and node.src[0].op is Ops.BUFFER)
        del node
        if not plain:
            return False
        first, *between, memory = self._counts()
        return (first, memory) == (_ALONE[0], _ALONE[2]) and all(n == _ALONE[1] for n in between)


def _counts_when_alone() -> list[int]:
    """Measured, because interpreters differ in the references that a call itself holds."""
    holder, spec = Holder(), Spec((), dtypes.bool, Sharding.replicated(to_mesh("NULL")))
    holder.uop = node_for(Storage(spec, ()), anywhere=True)
    return holder._counts()


_ALONE = _counts_when_alone()
