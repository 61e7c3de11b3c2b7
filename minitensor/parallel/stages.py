"""The slices of a mesh that a pipeline's stages run on, and how tensors get from one to another."""

from __future__ import annotations

from minitensor.base.mesh import Mesh, Replicate, Shard, Sharding, describe
from minitensor.errors import ShardingError
from minitensor.sharding.placement import sharding_of
from minitensor.tensor import Tensor
from minitensor.tensor.cell import with_sharding
from minitensor.tensor.gathered_param import moved_both_ways
from minitensor.uop.node import Shape, UOp


def beside(value: UOp, other: UOp) -> UOp:
    """A value, placed like another of its shape."""
    if other.device is None:
        return value
    return with_sharding(value, sharding_of(other).without_partial())


class Slices:
    """A mesh, cut along one axis. Each slice has the other axes, with their names."""

    def __init__(self, mesh: Mesh, axis: int) -> None:
        self.whole, self._axis = mesh, axis
        others = {name: mesh.shape[at] for at, name in enumerate(mesh.names) if at != axis}
        members: list[list[str]] = [[] for _ in range(mesh.shape[axis])]
        for rank, device in enumerate(mesh.devices):
            members[mesh.coordinates(rank)[axis]].append(device)
        self.meshes = tuple(Mesh(devices, **others) for devices in members)

    def sharding(self, held: Sharding, shape: Shape, stage: int) -> Sharding:
        """On a stage's slice, with the placements that `held` has along the slice's axes."""
        mesh, placements = self.meshes[stage], held.without_partial().placements
        if held.mesh.shape == mesh.shape and len(mesh) > 1:
            return Sharding(mesh, placements, held.chunks)
        if len(mesh) == 1 or not any(isinstance(p, Shard) for p in placements):
            return Sharding.replicated(mesh)
        names = self.whole.names if held.mesh == self.whole else held.mesh.names
        along = dict(zip(names, placements, strict=False))
        if held.mesh != self.whole and along.keys().isdisjoint(self.whole.names):
            raise ShardingError(
                f"pipeline: a tensor of shape {shape} is split over {describe(held.mesh)}, whose "
                f"axes are not those of the pipeline. Shard it on {self.whole}."
            )
        return Sharding.even(mesh, [along.get(name, Replicate()) for name in mesh.names], shape)

    def move(self, tensor: Tensor, stage: int) -> None:
        """In place. A fully sharded tensor stays so."""
        mesh, cell = self.meshes[stage], tensor._cell
        if cell.uop.device != mesh:
            gathered, held = cell.gathered, tensor._sharding()
            tensor._move(self.sharding(held, tensor.shape, stage))
            if gathered is not None:
                used = self.sharding(gathered.sharding.named_as(held.mesh), tensor.shape, stage)
                cell.gathered = gathered._replace(sharding=used)
        tensor._keeping(mesh)

    def sent(self, value: UOp, stage: int, wanted: Sharding | None = None) -> UOp:
        """A value on a stage's slice. Its gradient comes back with the value's placement."""
        if wanted is None:
            if value.device in (None, self.meshes[stage]):
                return value
            wanted = self.sharding(sharding_of(value), value.shape, stage)
        return (moved_both_ways if value.needs_grad else with_sharding)(value, wanted)
