"""The import path by which pickles of the first release name meshes and placements."""

from minitensor.base.mesh import Mesh, Partial, Replicate, Shard, Sharding

__all__ = ["Mesh", "Partial", "Replicate", "Shard", "Sharding"]
