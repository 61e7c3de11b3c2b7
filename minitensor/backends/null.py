"""Devices that schedule and count work, hold no memory and run nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from minitensor import registry
from minitensor.errors import DeviceError
from minitensor.runtime.backend import Backend, Toolchain, toolchain_of
from minitensor.runtime.commands import Batch, Command, Library, Parts
from minitensor.target import TARGETS, Target


class NullBackend(Backend):
    holds_values = False

    def target(self, device: str) -> Target:
        return TARGETS["generic"]

    def toolchain(self, device: str) -> Toolchain:
        return toolchain_of(registry.HOST)

    def allocator(self, device: str) -> None:
        return None

    def executor(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> Batch:
        raise DeviceError("a NULL device runs nothing")

    def describe(self) -> Iterator[str]:
        yield "counts work and runs none"
