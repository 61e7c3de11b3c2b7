"""Moving tensors between devices, and splitting them across several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, Self, TypeGuard, cast

from minitensor.base.mesh import DeviceLike, Mesh, Placement, Replicate, Shard, Sharding, to_mesh
from minitensor.base.settings import this_thread
from minitensor.dtype import DTypeLike, dtypes, to_dtype
from minitensor.engine.values import node_for
from minitensor.errors import (
    AxisError,
    DTypeError,
    JitError,
    ShapeError,
    ShardAxisError,
    ShardingError,
)
from minitensor.sharding.placement import sharding_of
from minitensor.tensor.arguments import as_axis, as_shape, static_size
from minitensor.tensor.cell import with_sharding
from minitensor.tensor.core import Core
from minitensor.tensor.dispatch import user_callback
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.tensor.sharded_load import load_shards
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import PartArg


def _names_dtype(value: object) -> TypeGuard[DTypeLike]:
    """Also one of another library's, so that the error for it lists our dtypes, not the devices."""
    if isinstance(value, str):
        return value.lower() in dtypes.fields()
    return isinstance(value, type) or "dtype" in type(value).__name__.lower()


class Devices(OpsMixin):
    _placed_by_user = False  # an optimizer leaves such state where it is

    def _split(
        self, devices: DeviceLike, axis: int | None, named: dict[str, int | None]
    ) -> Sharding:
        mesh = to_mesh(devices)
        if unknown := [name for name in named if name not in mesh.names]:
            raise ShardingError(f"shard: {mesh} has no axis named {unknown[0]!r}")
        if named and axis is not None:
            raise ShardingError("shard: give axis= or the names of mesh axes, not both")
        placements: list[Placement] = []
        for dim in [named.get(name) for name in mesh.names] if named else [axis] * len(mesh.shape):
            if dim is None:
                placements.append(Replicate())
                continue
            try:
                dim = as_axis("shard", dim, self.shape)
            except ShapeError as error:
                kind = ShardAxisError if isinstance(error, AxisError) else ShardingError
                raise kind(*error.args) from None
            if not self.shape or not isinstance(self.shape[dim], int):
                raise ShardingError(f"shard: axis {dim} of shape {self.shape} has no known size")
            placements.append(Shard(dim) if mesh.shape != (1,) else Replicate())
        return Sharding.even(mesh, placements, self.shape)

    def _moved(self, sharding: Sharding) -> Self:
        return self._result(with_sharding(self._stored, sharding))._keeping(sharding.mesh)

    def _keeping(self, mesh: Mesh) -> Self:
        """Notes the names of the mesh's axes. The same devices as a plain list change nothing."""
        if mesh.names:
            self._mesh = mesh
        return self

    def _move(self, sharding: Sharding) -> Self:
        if self._cell.gathered is not None and self._sharding() != sharding:
            self._own.gathered = None
        if self._stored.device is None or sharding_of(self._stored) != sharding:
            self.replace(self.detach()._moved(sharding))
            if self.grad is not None:
                self.grad = self.grad._moved(sharding)
        self._write_back = None
        return self._keeping(sharding.mesh)

    def shard(self, devices: DeviceLike, axis: int | None = None, **axes: int | None) -> Self:
        """The tensor split along `axis` over the devices, or copied to each if that is None.

        On a `Mesh`, name the tensor axis that each mesh axis splits: `x.shard(mesh, dp=0)`.
        Sizes need not divide evenly. Gradients flow back to this tensor; if it is a leaf, the
        result gets a `.grad` too.

        >>> x = Tensor([1.0, 2.0, 9.0]).shard(("LLVM:0", "LLVM:1"), axis=0)
        >>> [part.tolist() for part in x.shards], x.mean().item()
        ([[1.0, 2.0], [9.0]], 4.0)
        """
        result = self._moved(self._split(devices, axis, axes))
        result._placed_by_user = True
        if self._own.serial is not None and not result.uop.needs_grad:
            result._own.as_leaf()
        return result.requires_grad_() if self._own.is_leaf and result.uop.needs_grad else result

    @classmethod
    def from_shards(
        cls,
        load: Callable[[tuple[slice, ...]], Any],
        shape: Sequence[int],
        devices: DeviceLike,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        **axes: int | None,
    ) -> Self:
        """A tensor that is placed as by `shard`, and whose parts are what `load(slices)` gives.

        Each worker calls `load` for its own part, so the data never passes through the script.

        >>> data, devices = [10, 20, 30], ("LLVM:0", "LLVM:1")
        >>> Tensor.from_shards(lambda index: data[index[0]], (3,), devices, axis=0).tolist()
        [10, 20, 30]
        """
        if this_thread.tracer is not None:
            raise JitError("from_shards: a replay would not load again; pass the tensor in instead")
        sizes = tuple(static_size("from_shards", size) for size in as_shape("from_shards", [shape]))
        sharding = cls(tensors.empty(sizes, dtypes.bool))._split(devices, axis, axes)
        wanted = None if dtype is None else to_dtype(dtype)
        if not callable(load):
            raise DTypeError(f"from_shards: load must be a function, got {load!r:.60}")
        with user_callback():
            return cls(node_for(load_shards(load, sizes, sharding, wanted)))._keeping(sharding.mesh)

    def shard_(self, devices: DeviceLike, axis: int | None = None, **axes: int | None) -> Self:
        """`shard`, in place. This is the one for parameters."""
        self._move(self._split(devices, axis, axes))._placed_by_user = True
        return self

    def to(
        self,
        device: DeviceLike | DTypeLike | Self | EllipsisType = ...,
        dtype: DTypeLike | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """The whole tensor on a device, or a copy on each of several; or the tensor in a dtype.

        `x.to(other)` takes both from another tensor. `non_blocking` changes nothing.

        >>> Tensor([1.5]).to(dtypes.int8).tolist()
        [1]
        """
        if isinstance(device, Core) or _names_dtype(device):
            if dtype is not None:
                raise DTypeError(f"to: {device!r} and dtype={dtype!r} both give a dtype")
            if not isinstance(device, Core):
                return self.cast(device)
            mesh, x = device.uop.device, self.cast(device.dtype)
            return x if mesh is None or mesh == self.uop.device else x.shard(mesh)
        x = self if dtype is None or to_dtype(dtype) is self.dtype else self.cast(dtype)
        return x.clone() if isinstance(device, EllipsisType) else x.shard(cast(DeviceLike, device))

    def to_(self, device: DeviceLike) -> Self:
        """`to`, in place."""
        return self.shard_(device)

    def shard_like(self, y: Self) -> Self:
        """The tensor on the devices of `y`, split along the same axes."""
        y = self._as_tensor("shard_like", y)
        sharding = y._sharding()
        if y.shape != self.shape:
            dims = [p.dim for p in sharding.placements if isinstance(p, Shard)]
            if any(dim >= self.ndim or not isinstance(self.shape[dim], int) for dim in dims):
                raise ShardingError(
                    f"shard_like: shape {self.shape} cannot be placed as {sharding}"
                )
            sharding = Sharding.even(sharding.mesh, sharding.placements, self.shape)
        return self._moved(sharding)

    @property
    def placement(self) -> tuple[Placement, ...]:
        """`Shard(axis)` or `Replicate()` for each axis of the mesh."""
        return self._sharding().placements

    @property
    def shards(self) -> tuple[Self, ...]:
        """The part that each device holds, as a tensor on that device."""
        sharding = self._sharding()
        whole = self._moved(sharding).uop
        return tuple(
            self._result(
                UOp(
                    Ops.PART,
                    self.dtype,
                    (whole,),
                    PartArg(sharding.box(self.shape, rank), to_mesh(name)),
                )
            )
            for rank, name in enumerate(sharding.mesh.devices)
        )
