"""Devices that schedule and count work for any target, hold no memory and run nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from minitensor.base.settings import NULL_TARGET
from minitensor.base.target import GPU_TARGETS, TARGETS, Target
from minitensor.errors import DeviceError
from minitensor.runtime.backend import Backend, Toolchain
from minitensor.runtime.commands import Batch, Command, Library, Parts

_NAMED = TARGETS | GPU_TARGETS


class _NoCompiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.identity: object = target

    def _refuse(self, *arguments: object, **named: object) -> NoReturn:
        raise DeviceError("a NULL device compiles nothing")

    compile = load = assembly = _refuse


class NullBackend(Backend):
    holds_values = False
    overlaps = True  # as the GPUs or workers that it stands for

    def target(self, device: str) -> Target:
        wanted = NULL_TARGET.value or "generic"
        target = _NAMED.get(wanted.lower()) if isinstance(wanted, str) else wanted
        if not isinstance(target, Target):
            raise DeviceError(
                f"NULL_TARGET={wanted!r} is no target; give a Target or one of {', '.join(_NAMED)}"
            )
        return target

    def toolchain(self, device: str) -> Toolchain:
        from minitensor.codegen.render import llvm, opencl, ptx  # only to show code

        target = self.target(device)
        if target.group_size and not target.warp_size:
            return Toolchain(opencl.render, _NoCompiler(target))
        render = ptx.render if target.group_size else llvm.render
        return Toolchain(render, _NoCompiler(target), narrows=False)

    def allocator(self, device: str) -> None:
        self.target(device)  # a wrong NULL_TARGET is refused by the first tensor

    def executor(
        self, commands: Sequence[Command], libraries: Mapping[str, Library], layout: Sequence[Parts]
    ) -> Batch:
        raise DeviceError("a NULL device runs nothing")

    def describe(self) -> Iterator[str]:
        yield f"counts work for {self.target('NULL').name} and runs none"
        yield f"NULL_TARGET can be {', '.join(_NAMED)}"
