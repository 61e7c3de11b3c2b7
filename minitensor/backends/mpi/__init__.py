"""The `WORKER` back end, in which each device is a process of an MPI job.

Rank 0 runs the script and sends commands. Each rank computes on a local back end of its own, and
`minitensor.launch` starts them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from minitensor.backends.mpi import remote
from minitensor.backends.mpi.executor import WorkerBatch
from minitensor.backends.mpi.world import world
from minitensor.base.mesh import Mesh, device_ordinal
from minitensor.base.selection import Selection
from minitensor.base.target import Target
from minitensor.errors import DeviceError
from minitensor.runtime.backend import RemoteBackend, backend_of
from minitensor.runtime.commands import Batch, Command, Library, Parts


@functools.lru_cache(maxsize=4096)
def _ranks_among(parts: Parts) -> Selection:
    return Selection(device_ordinal(name) for name, _ in parts if remote.is_worker(name))


def _at_position(rank: int, mesh: Mesh, function: Callable[..., Any], *arguments: Any) -> Any:
    position = next(at for at, name in enumerate(mesh.devices) if device_ordinal(name) == rank)
    return position, function(position, *arguments)


class WorkerBackend(RemoteBackend):
    overlaps = True

    def target(self, device: str) -> Target:
        return world().target

    def devices(self) -> tuple[str, ...]:
        return tuple(f"WORKER:{rank}" for rank in range(world().size))

    def check(self, device: str) -> None:
        world().check(device)

    def local_device(self) -> str:
        return world().device

    def lease(self, parts: Parts) -> remote.Lease:
        return remote.Lease(_ranks_among(parts), max(size for _, size in parts))

    def held(self, lease: int) -> dict[int, Any]:
        blocks: dict[int, Any] = remote.held.setdefault(lease, {})
        return blocks

    def cast(
        self, chosen: Selection, function: Callable[..., Any], *arguments: Any
    ) -> dict[int, Any]:
        return remote.command(chosen, function, *arguments)

    def on_each(
        self, mesh: Mesh, index: tuple[Any, ...], function: Callable[..., Any], *arguments: Any
    ) -> dict[int, Any]:
        answers = self.cast(mesh._selection(index), _at_position, mesh, function, *arguments)
        return dict(answers.values())

    def executor(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> Batch:
        return WorkerBatch(commands, libraries, layout)

    @property
    def is_emulated(self) -> bool:
        return backend_of(world().device).is_emulated

    def describe(self) -> Iterator[str]:
        if missing := [name for name in ("mpi4py", "cloudpickle") if find_spec(name) is None]:
            raise DeviceError(
                f"pip install {' '.join(missing)}, and mpich unless the system has an MPI"
            )
        yield "one for each process of `python -m minitensor.launch -n COUNT script.py`"
