"""Computed values: a node that has been computed holds its `Storage` as `node.memory`.

These functions make such a node for some memory, and find the memory behind a node.
"""

from __future__ import annotations

from minitensor.base.mesh import Sharding, device_ordinal
from minitensor.runtime.backend import remote_of
from minitensor.runtime.storage import LazyStorage, Storage, TensorSpec
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import Packing
from minitensor.uop.tensors import is_annotation


def node_for(storage: Storage, shape: Shape | None = None, anywhere: bool = False) -> UOp:
    """A new node for a value in memory. A symbolic `shape` takes the part of it that is in use."""
    spec = storage.spec
    node = tensors.buffer(*(unpacked_spec(spec) if type(spec.dtype) is Packing else spec))
    node.memory = storage
    node = tensors.anywhere(node) if anywhere else node
    if shape is None or shape == node.shape:
        return node
    return tensors.shrink(node, (0,) * len(shape), shape)


def packed_spec(packed: Packing, sharding: Sharding) -> TensorSpec:
    """The memory of a packed tensor that has about this sharding."""
    of_bytes = packed.tiles.sharding_of_bytes(sharding, packed.shape)
    return TensorSpec(packed.tiles.grid(packed.shape), packed, of_bytes)


def unpacked_spec(spec: TensorSpec) -> TensorSpec:
    """The tensor that memory stands for, which differs if it is packed."""
    if not isinstance(packed := spec.dtype, Packing):
        return spec
    sharding = packed.tiles.sharding_of_values(spec.sharding, len(packed.shape))
    return TensorSpec(packed.shape, packed.dtype, sharding)


def packing_of(node: UOp) -> Packing | None:
    """How a value is packed, if it is a quantized weight or one that is only being moved."""
    while node.memory is None and (node.op is Ops.RESHARD or is_annotation(node)):
        node = node.src[0]
    dtype = node.memory and node.memory.spec.dtype
    return dtype if isinstance(dtype, Packing) else None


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
    if packed := packing_of(value):
        sharding = packed.aligned(sharding)
    if isinstance(storage, LazyStorage) and storage.read and (storage.is_portable or not remote):
        spec = packed_spec(packed, sharding) if packed else storage.spec._replace(sharding=sharding)
        node = node_for(LazyStorage(spec, storage.read, storage.is_portable))
        return value.with_src(node) if value.op is Ops.UNMARKED else node
    return tensors.reshard(value, sharding)


def _is_in_use_part(shrink: UOp) -> bool:
    sizes = zip(*shrink.arg, shrink.src[0].shape, strict=True)
    return all(at == 0 and upper(size) == room for at, size, room in sizes)
