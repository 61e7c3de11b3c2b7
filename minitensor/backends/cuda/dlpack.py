"""Copies between our memory and another library's on the same GPU, for DLPack."""

from __future__ import annotations

import weakref

from minitensor.backends.cuda.driver import Extent
from minitensor.backends.cuda.gpu import gpu_for
from minitensor.runtime.block import Block

_DEFAULT_STREAM = 1  # DLPack's number for it, and the driver's
_NO_STREAM = -1  # the consumer would order its own work, but it cannot know of our stream


class _Loan:
    """It lives for as long as the other library keeps the memory."""


class GpuMemory:
    device_type = 2

    def lend(self, device: str, address: int, size: int, stream: int | None) -> tuple[int, object]:
        gpu, copy, loan = gpu_for(device), Block(device, size, counted=False), _Loan()
        weakref.finalize(loan, gpu.given_back.append, copy)
        with (context := gpu.context):
            if size:
                context.copy(copy.address, address, Extent(size), gpu.stream)
            if stream == _NO_STREAM:
                context.synchronize(gpu.stream)
            else:
                context.record(gpu.ready, gpu.stream)
                context.stream_wait(context.foreign_stream(stream or _DEFAULT_STREAM), gpu.ready)
        return copy.address, loan

    def stream(self, device: str) -> int:
        return int(gpu_for(device).stream)

    def fetch(self, device: str, to: int, address: int, size: int) -> None:
        gpu = gpu_for(device)
        with gpu.context:
            gpu.context.copy(to, address, Extent(size), gpu.stream)
            gpu.context.synchronize(gpu.stream)
