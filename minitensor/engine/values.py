"""Computed values: a node that has been computed holds its `Storage` as `node.memory`.

These functions make such a node for some memory, and find the memory behind a node.
"""

from __future__ import annotations

from minitensor.base.mesh import Sharding, device_ordinal
from minitensor.runtime.backend import remote_of
from minitensor.runtime.storage import LazyStorage, Storage
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.tensors import is_annotation


def node_for(storage: Storage, shape: Shape | None = None, anywhere: bool = False) -> UOp:
    """A new node for a value in memory. A symbolic `shape` takes the part of it that is in use."""
    node = tensors.buffer(*storage.spec)
    node.memory = storage
    node = tensors.anywhere(node) if anywhere else node
    if shape is None or shape == node.shape:
        return node
    return tensors.shrink(node, (0,) * len(shape), shape)


def is_computed(node: UOp) -> bool:
    return node.memory is not None


def unannotated(node: UOp) -> UOp:
    """The node under those that only tell autodiff something, such as LEAF and DETACH."""
    while is_annotation(node):
        node = node.src[0]
    return node


def storage_of(node: UOp) -> Storage | None:
    """The memory that holds a node's value, if it has been computed."""
    while node.memory is None and is_annotation(node):
        node = node.src[0]
    if node.memory is None:
        node = node.src[0] if node.op is Ops.SHRINK and _is_in_use_part(node) else node
        node = unannotated(node.src[0]) if node.op is Ops.ANYWHERE else node
    return node.memory  # type: ignore[no-any-return]


def moved(value: UOp, sharding: Sharding) -> UOp:
    """A value with another sharding. If it is still in a file, each device will read its part."""
    storage = None if value.needs_grad else unannotated(value).memory
    if remote := remote_of(sharding.mesh.devices[0]):
        remote.check(max(sharding.mesh.devices, key=device_ordinal))
    if isinstance(storage, LazyStorage) and storage.read and (storage.is_portable or not remote):
        spec = storage.spec._replace(sharding=sharding)
        node = node_for(LazyStorage(spec, storage.read, storage.is_portable))
        return value.with_src(node) if value.op is Ops.UNMARKED else node
    return tensors.reshard(value, sharding)


def _is_in_use_part(shrink: UOp) -> bool:
    sizes = zip(*shrink.arg, shrink.src[0].shape, strict=True)
    return all(at == 0 and upper(size) == room for at, size, room in sizes)
