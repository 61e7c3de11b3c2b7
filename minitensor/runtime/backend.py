"""`Backend`: all that the engine asks of a kind of device. `backends/` has one for each kind."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from minitensor import registry
from minitensor.mesh import device_kind
from minitensor.runtime.allocator import Allocator
from minitensor.runtime.commands import Batch, Command, Library, Parts
from minitensor.target import Target
from minitensor.uop.node import UOp
from minitensor.uop.records import Source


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
    is_remote = False  # whether its devices belong to other processes, which compile for themselves
    in_host_memory = False  # whether its addresses are this process's pointers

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

    @property
    def runs_here(self) -> bool:
        """Whether this process compiles and runs its kernels."""
        return self.holds_values and not self.is_remote


@functools.cache
def backend_of(device: str) -> Backend:
    backend: Backend = registry.find(device_kind(device))
    return backend


def toolchain_of(device: str) -> Toolchain:
    return backend_of(device).toolchain(device)


def target_of(device: str) -> Target:
    return backend_of(device).target(device)
