"""Cuts a plan's commands into batches, by the runtime that carries them out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from minitensor.engine.backends import Library
from minitensor.engine.commands import Batch, Call, Command
from minitensor.engine.host_batch import HostBatch
from minitensor.engine.opencl_batch import OpenCLBatch
from minitensor.mesh import device_kind


def _runtime(command: Command) -> Callable[[Sequence[Command], Mapping[str, Library]], Batch]:
    devices = command.devices[:1] if isinstance(command, Call) else command[0][:2]
    return OpenCLBatch if "CL" in map(device_kind, devices) else HostBatch


def batches(commands: Sequence[Command], libraries: Mapping[str, Library]) -> list[Batch]:
    return [make(list(run), libraries) for make, run in itertools.groupby(commands, _runtime)]
