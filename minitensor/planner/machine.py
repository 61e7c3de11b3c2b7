"""`Machine`: the speeds of a mesh's devices and links, which are the cost model's figures."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from minitensor.base.mesh import DeviceLike, Mesh, Replicate, Shard, Sharding, device_kind, to_mesh
from minitensor.base.settings import OVERLAP
from minitensor.errors import ShardingError
from minitensor.jit import TinyJit
from minitensor.runtime.backend import backend_of, overlaps
from minitensor.runtime.device import Device
from minitensor.sharding.costs import CostModel, Link
from minitensor.tensor import Tensor

_TIMED_RUNS = 5


@dataclass(frozen=True)
class Machine:
    """What one device of a mesh can do in a second. The defaults are those of a processor's core.

    `link_bandwidth` and `latency` are one number, or one for the name of each mesh axis.

    >>> Machine(flops=4e14, memory_bandwidth=2e12, link_bandwidth={"dp": 5e10, "tp": 3e11}).flops
    400000000000000.0
    """

    flops: float = 1e11
    memory_bandwidth: float = 2e10  # bytes read and written
    link_bandwidth: float | Mapping[str, float] = 5e9  # bytes received
    latency: float | Mapping[str, float] = 1e-5  # seconds for each exchange

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            for value in given.values() if isinstance(given, Mapping) else [given]:
                if not isinstance(value, int | float) or not value > 0:
                    raise ShardingError(f"Machine: {name} must be a positive number, not {value!r}")

    def _along(self, name: str, mesh: Mesh) -> tuple[float, ...]:
        given = getattr(self, name)
        if not isinstance(given, Mapping):
            return (given,) * len(mesh.shape)
        if not mesh.names or not given.keys() >= set(mesh.names):
            raise ShardingError(
                f"Machine: {name} has {list(given)}, and the mesh {list(mesh.names)}"
            )
        return tuple(given[axis] for axis in mesh.names)

    def _cost_model(self, mesh: Mesh) -> CostModel:
        links = map(Link, self._along("link_bandwidth", mesh), self._along("latency", mesh))
        hides = bool(OVERLAP) and overlaps(mesh.devices[0])
        return CostModel(mesh, self.flops, self.memory_bandwidth, list(links), hides)

    @staticmethod
    def measure(devices: DeviceLike) -> Machine:
        """Times a product, a copy and a few gathers on all the devices at once."""
        mesh = to_mesh(devices)
        if not backend_of(mesh.devices[0]).holds_values:
            raise ShardingError(
                f"Machine.measure: {device_kind(mesh.devices[0])} devices run nothing; give the "
                "figures instead"
            )

        def seconds(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
            jitted, times = TinyJit(function), []
            for _ in range(2 + _TIMED_RUNS):
                start = time.perf_counter()
                jitted(x)
                for name in mesh.devices:
                    Device[name].synchronize()
                times.append(time.perf_counter() - start)
            return min(times)

        def gathering(axis: int, each: int) -> float:
            shape = (each * mesh.shape[axis],)
            split = [Shard(0) if other == axis else Replicate() for other in range(len(mesh.shape))]
            x = Tensor.ones(shape)._moved(Sharding.even(mesh, split, shape))
            return seconds(lambda x: x.to(mesh), x)

        side, long = 768, 1 << 22
        idle = seconds(lambda x: x + 1, Tensor.ones(1).to(mesh))
        flops = 2 * side**3 / seconds(lambda x: x @ x, Tensor.ones(side, side).to(mesh))
        memory = 8 * long / seconds(lambda x: x + 1, Tensor.ones(long).to(mesh))
        speeds, delays = [], []
        for axis, count in enumerate(mesh.shape):
            delays.append(max(gathering(axis, 1) - idle, 1e-6))
            speeds.append(4 * (long // count) * max(count - 1, 1) / gathering(axis, long // count))
        if not mesh.names:
            return Machine(flops, memory, speeds[0], delays[0])
        return Machine(
            flops, memory, *(dict(zip(mesh.names, x, strict=True)) for x in (speeds, delays))
        )
