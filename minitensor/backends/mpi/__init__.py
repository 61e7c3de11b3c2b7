"""Workers: the processes of an MPI job, each of which computes on a back end of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec

from minitensor.backends.mpi.executor import WorkerBatch
from minitensor.errors import DeviceError
from minitensor.runtime.backend import Backend, Toolchain, backend_of, toolchain_of
from minitensor.runtime.commands import Batch, Command, Library, Parts
from minitensor.runtime.world import world
from minitensor.target import Target


class WorkerBackend(Backend):
    is_remote = True

    def target(self, device: str) -> Target:
        return world().target

    def toolchain(self, device: str) -> Toolchain:
        return toolchain_of(world().device)

    def allocator(self, device: str) -> None:
        world().check(device)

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
