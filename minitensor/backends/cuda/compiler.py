"""From rendered kernels to loaded code: LLVM prints PTX, and the driver makes cubins of that."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from minitensor.backends.cuda import nvptx
from minitensor.backends.cuda.driver import Driver, Function, Module
from minitensor.backends.cuda.gpu import Gpu, driver, gpu_for, properties_of
from minitensor.base import system
from minitensor.base.target import Target, nvidia_target
from minitensor.uop.kernel import Program, Source

_KERNELS_PER_THREAD = 3  # with fewer, a module's fixed cost outweighs the gain


class Library:
    """A cubin, which is loaded on each GPU that asks for one of its kernels."""

    def __init__(self, binary: bytes) -> None:
        self._binary = binary
        self._modules: dict[Gpu, Module] = {}
        self._functions: dict[tuple[Gpu, str], Function] = {}

    def function(self, gpu: Gpu, program: Program) -> Function:
        if (key := (gpu, program.symbol)) not in self._functions:
            with gpu.context:
                details = self._module(gpu), program.symbol, program.interface.shared_bytes
                self._functions[key] = gpu.making_room(gpu.context.function, *details)
        return self._functions[key]

    def _module(self, gpu: Gpu) -> Module:
        if gpu not in self._modules:
            gpu.destroy_unused()
            self._modules[gpu] = module = gpu.making_room(gpu.context.load, self._binary)
            weakref.finalize(self, gpu.unused.append, functools.partial(gpu.context.unload, module))
        return self._modules[gpu]


class Compiler:
    """For all GPUs of one model. `device` is the one of them that lends its context."""

    def __init__(self, device: str, target: Target) -> None:
        self._device, self.target = device, target
        capability = properties_of(device).capability  # a cubin is for that, whatever the target
        self.identity: object = (driver().name, capability, nvptx.version(), target)

    def compile(self, sources: Sequence[Source]) -> list[bytes]:
        context = gpu_for(self._device).context

        def cubin(ptx: str) -> bytes:
            with context:
                return context.compile(ptx, self.target)

        count = min(system.available_cores(), math.ceil(len(sources) / _KERNELS_PER_THREAD))
        if count == 1:
            return [cubin(nvptx.to_ptx(sources, self.target))] * len(sources)
        # LLVM prints one module at a time, here, while the driver compiles the earlier ones.
        with ThreadPoolExecutor(count) as threads:
            texts = (nvptx.to_ptx(sources[first::count], self.target) for first in range(count))
            cubins = list(threads.map(cubin, texts))
        return [cubins[at % count] for at in range(len(sources))]

    def load(self, binary: bytes) -> Library:
        return Library(binary)

    def assembly(self, source: Source) -> str:
        return nvptx.to_ptx([source], self.target)


_compilers: dict[tuple[Driver, object], Compiler] = {}


def compiler_for(device: str) -> Compiler:
    model = properties_of(device)
    if (key := (driver(), model)) not in _compilers:
        target = nvidia_target(model.capability, model.units, model.shared_bytes)
        _compilers[key] = Compiler(device, target)
    return _compilers[key]
