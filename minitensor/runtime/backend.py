"""`Backend`: the interface between the engine and a kind of device.

A back end supplies a renderer and compiler, an allocator and an executor. `backends/` has the
built-in ones, and docs/extending.md says how to write another.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from minitensor import registry
from minitensor.base.mesh import Mesh, device_kind
from minitensor.base.selection import Selection
from minitensor.base.target import Target
from minitensor.runtime.allocator import Allocator
from minitensor.runtime.commands import Batch, Command, Library, Parts
from minitensor.uop.kernel import Source
from minitensor.uop.node import UOp


class Compiler(Protocol):
    target: Target
    identity: object  # all that its output depends on, besides the source

    def compile(self, sources: Sequence[Source]) -> list[bytes]:
        """For each source, the binary that has its kernel. Many may share one."""

    def load(self, binary: bytes) -> Library: ...

    def assembly(self, source: Source) -> str: ...


class Toolchain(NamedTuple):
    """The way from a kernel's loops to loaded code."""

    render: Callable[[str, Sequence[UOp], Target], Source]
    compiler: Compiler
    narrows: bool = True  # whether a vector has to fit one register
    # For a loaded kernel, by its symbol, if the driver may allow fewer work-items than it asks for.
    largest_group: Callable[[Library, str], int] | None = None


class DLPackMemory(Protocol):
    """How other libraries reach a back end's memory by DLPack, where it is not the host's."""

    device_type: int  # DLPack's number for the kind of device

    def lend(self, device: str, address: int, size: int, stream: int | None) -> tuple[int, object]:
        """The address of a copy that is ready for `stream`, and what keeps that copy alive."""

    def stream(self, device: str) -> int:
        """The stream that another library's values must be ready for."""

    def fetch(self, device: str, to: int, address: int, size: int) -> None:
        """Copies another library's bytes. It may change them as soon as this returns."""


class Backend(abc.ABC):
    """One object serves all devices of its kind."""

    holds_values = True  # False for a device that only counts
    in_host_memory = False  # whether its addresses are this process's pointers
    runs_loops = False  # whether its executor takes a `Repeat`. If not, the host drives the body
    overlaps = False  # whether its executor takes a `Start` and a `Wait`, and computes between them

    @abc.abstractmethod
    def toolchain(self, device: str) -> Toolchain:
        """For the present settings. If the device compiles nothing here, one to show code with."""

    @abc.abstractmethod
    def allocator(self, device: str) -> Allocator | None:
        """None if the device's memory is not in this process. It is asked for each block."""

    @abc.abstractmethod
    def executor(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> Batch:
        """Prepares to run calls on its devices, and copies between them or to and from the host.

        `layout` has the devices and sizes of the memory in a run's table.
        """

    @abc.abstractmethod
    def describe(self) -> Iterator[str]:
        """Lines on what was detected. A DeviceError says what is missing and how to get it."""

    def target(self, device: str) -> Target:
        """What kernels are scheduled for."""
        return self.toolchain(device).compiler.target

    def synchronize(self, device: str) -> None:  # noqa: B027  # most have nothing in flight
        """Waits for the device's work."""

    def hardware_count(self) -> int:
        """How many ordinals are separate hardware. The ranks on a machine take turns on them."""
        return 1

    def dlpack(self) -> DLPackMemory | None:
        """None if values go to and from other libraries through the host."""
        return None

    @property
    def is_emulated(self) -> bool:
        """Whether its times are an emulator's, which say nothing of the device."""
        return False

    def on_each(
        self, mesh: Mesh, index: tuple[Any, ...], function: Callable[..., Any], *arguments: Any
    ) -> dict[int, Any]:
        """Calls `function(position, *arguments)` in the process of each device in a slice."""
        return {at: function(at, *arguments) for at in mesh._positions(index)}

    @property
    def runs_here(self) -> bool:
        """Whether this process compiles and runs its kernels."""
        return self.holds_values


class Lease(Protocol):
    """Keeps memory alive in other processes, where it goes by this number."""

    number: int


class RemoteBackend(Backend):
    """Its devices are processes. Each compiles for itself, and computes on a device of its own."""

    @abc.abstractmethod
    def devices(self) -> tuple[str, ...]: ...

    @abc.abstractmethod
    def check(self, device: str) -> None:
        """Raises a DeviceError if there is no such process."""

    @abc.abstractmethod
    def local_device(self) -> str:
        """The device that this process computes on."""

    @abc.abstractmethod
    def lease(self, parts: Parts) -> Lease:
        """For those of the parts that are on its devices."""

    @abc.abstractmethod
    def held(self, lease: int) -> dict[int, Any]:
        """This process's blocks under a lease, by position. They are dropped when it ends."""

    @abc.abstractmethod
    def cast(
        self, chosen: Selection, function: Callable[..., Any], *arguments: Any
    ) -> dict[int, Any]:
        """Has each chosen process call `function(rank, *arguments)`, and gives the results."""

    @property
    def runs_here(self) -> bool:
        return False

    def allocator(self, device: str) -> None:
        self.check(device)

    def toolchain(self, device: str) -> Toolchain:
        return toolchain_of(self.local_device())


@functools.cache
def backend_of(device: str) -> Backend:
    backend: Backend = registry.find(device_kind(device))
    return backend


@functools.cache  # a test against an abstract class is slow
def remote_of(device: str) -> RemoteBackend | None:
    """The device's back end, if the device is another process."""
    return backend if isinstance(backend := backend_of(device), RemoteBackend) else None


def workers() -> RemoteBackend:
    backend: RemoteBackend = registry.find(registry.WORKERS)
    return backend


def on_each(
    mesh: Mesh, index: tuple[Any, ...], function: Callable[..., Any], *arguments: Any
) -> dict[int, Any]:
    return backend_of(mesh.devices[0]).on_each(mesh, index, function, *arguments)


def toolchain_of(device: str) -> Toolchain:
    return backend_of(device).toolchain(device)


def overlaps(device: str) -> bool:
    return backend_of(device).overlaps


def target_of(device: str) -> Target:
    return backend_of(device).target(device)
