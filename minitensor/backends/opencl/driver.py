"""Opens the OpenCL driver through pyopencl, chooses the hardware, and manages its memory.

Each of our devices (`CL`, `CL:1`, ...) is a `Queue`: a command queue, an allocator, and a status
buffer in which kernels report a bad index. OpenCL buffers have no addresses, so the allocator gives
out numbers, and `buffers` has the buffer for each.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from minitensor.base.mesh import device_ordinal
from minitensor.base.settings import CL_DEVICE
from minitensor.errors import DeviceError
from minitensor.runtime import cache
from minitensor.runtime.allocator import Allocator, size_class

HOW_TO_INSTALL = (
    "Install your GPU's OpenCL driver, or one for the processor: `apt install pocl-opencl-icd`, "
    "or on x86 `pip install 'pyopencl[pocl]'`."
)
_EXACT_BYTES = 1 << 16  # smaller buffers have no slack, so a checking driver sees any overrun

T = TypeVar("T")

_addresses = itertools.count(1)
buffers: dict[int, Any] = {}  # by the number that stands for an address
_queues: list[Queue] = []


@functools.cache
def api() -> Any:
    # PoCL would compile each kernel once more at its first launch, for sizes that it knows already.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # Processes that build one program in a shared folder crash PoCL, and a job's ranks all do.
    if folder := cache.claim_folder("pocl"):
        os.environ["POCL_CACHE_DIR"] = str(folder)
    try:
        import pyopencl
    except ImportError as error:
        raise DeviceError(f"CL needs pyopencl, which did not load: {error}") from error
    return pyopencl


@contextlib.contextmanager
def reporting(device: str) -> Iterator[None]:
    """Turns the driver's errors into ours."""
    driver().check_process()
    try:
        yield
    except api().Error as error:
        if _is_out_of_memory(error):
            raise MemoryError(f"{device} is out of memory: {error}") from error
        raise DeviceError(f"{device}: {error}") from error


def _is_out_of_memory(error: Any) -> bool:
    codes = api().status_code
    return error.code in (codes.MEM_OBJECT_ALLOCATION_FAILURE, codes.OUT_OF_HOST_MEMORY)


def making_room(enqueue: Callable[..., T], *arguments: Any) -> T:
    """Calls once more, after freeing all cached memory, if the driver has run out.

    Most drivers allocate a buffer only when a command uses it. NVIDIA's may then say only that it
    is out of resources.
    """
    try:
        return enqueue(*arguments)
    except api().Error as error:
        if not _is_out_of_memory(error) and error.code != api().status_code.OUT_OF_RESOURCES:
            raise
    for queue in _queues:  # several may be on one device
        queue.empty_cache()
        queue.commands.finish()  # until then, the driver keeps what has been freed
    return enqueue(*arguments)


def label(device: Any) -> str:
    return f"{device.platform.name}: {device.name}".strip()


def is_gpu(device: Any) -> bool:
    return bool(device.type & api().device_type.GPU)


def is_llvmpipe(device: Any) -> bool:
    """Whether it is Mesa's GPU in software, which rusticl offers for the processor."""
    return "llvmpipe" in device.name


def cuts_loops(device: Any) -> bool:
    """llvmpipe gives a work-item 65,535 rounds for all its loops, and reports nothing."""
    return is_llvmpipe(device)


def real_devices() -> list[Any]:
    """Those of all platforms that can compile, GPUs first."""
    cl, found = api(), []
    with contextlib.suppress(cl.Error):  # the loader has no driver
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):  # the driver has no device
                found += [x for x in platform.get_devices() if x.available and x.compiler_available]
    return sorted(found, key=lambda device: not is_gpu(device))


def chosen_devices() -> list[Any]:
    """The first that `CL_DEVICE` names, then its like on the same platform."""
    if not (devices := real_devices()):
        raise DeviceError(f"CL: there is no OpenCL driver with a device. {HOW_TO_INSTALL}")
    wanted = str(CL_DEVICE.value).lower()
    for number, first in enumerate(devices):
        if number == int(wanted) if wanted.isdecimal() else wanted in label(first).lower():
            like = [x for x in devices if (x.platform, x.name) == (first.platform, first.name)]
            return like[like.index(first) :] + like[: like.index(first)]
    listed = "; ".join(f"{number} is {label(device)}" for number, device in enumerate(devices))
    raise DeviceError(f"CL_DEVICE={CL_DEVICE.value} names no OpenCL device: {listed}")


@dataclass(frozen=True)
class Driver:
    devices: list[Any]
    context: Any
    process: int

    def check_process(self) -> None:
        if os.getpid() != self.process:
            raise DeviceError(
                "CL: the driver was opened before this process was forked, and its threads did not "
                "come along. Start processes with multiprocessing's 'spawn' method."
            )


@functools.cache
def driver() -> Driver:
    devices = chosen_devices()
    try:
        return Driver(devices, api().Context(devices), os.getpid())
    except api().Error as error:
        raise DeviceError(f"CL: cannot open {label(devices[0])}: {error}") from error


class Queue(Allocator):
    """One of our devices. Its memory can be reused without waiting, since its commands run in
    order, and each batch has them wait for the transfers that it started.
    """

    def __init__(self, name: str) -> None:
        devices, self.name, cl = driver().devices, name, api()
        device = devices[device_ordinal(name) % len(devices)]
        super().__init__(device.max_mem_alloc_size)
        self._capacity = device.global_mem_size
        with reporting(name):
            timed = cl.command_queue_properties.PROFILING_ENABLE
            self.commands = cl.CommandQueue(driver().context, device, timed)
            self.transfers = cl.CommandQueue(driver().context, device, timed)  # of exchanges
            # The size of an axis that an index was outside of, and whether a loop was cut short.
            self.status, self._scratch = self._buffer(8), self._buffer(4)
            self.clear_status()
        self.cuts_loops = cuts_loops(device)
        _queues.append(self)

    def _buffer(self, size: int) -> Any:
        return api().Buffer(driver().context, api().mem_flags.READ_WRITE, size)

    def rounded_size(self, size: int) -> int:
        if size < _EXACT_BYTES:
            return max(size, 1)  # a buffer of no bytes is an error
        return max(size, min(size_class(size), self.largest))

    def raw_alloc(self, size: int) -> int | None:
        if self.held + size > self._capacity:
            return None
        with contextlib.suppress(MemoryError), reporting(self.name):
            buffer = making_room(self._allocated, size)
            buffers[address := next(_addresses)] = buffer
            return address
        return None

    def _allocated(self, size: int) -> Any:
        """A large buffer is used at once, so that it fails before a step has changed anything."""
        buffer = self._buffer(size)
        if size >= _EXACT_BYTES:
            api().enqueue_copy(self.commands, buffer, self.status, byte_count=4)
        return buffer

    def raw_free(self, address: int) -> None:
        buffer = buffers.pop(address)
        with reporting(self.name):
            buffer.release()  # the driver keeps it until the commands that use it are done

    def write(self, address: int, values: NDArray[Any], dtype: np.dtype[Any]) -> None:
        plain = np.ascontiguousarray(values.astype(dtype, copy=False)).reshape(-1).view(np.uint8)
        with reporting(self.name):
            making_room(api().enqueue_copy, self.commands, buffers[address], plain)

    def read(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        values = np.empty(shape, dtype)
        with reporting(self.name):
            api().enqueue_copy(self.commands, values.reshape(-1).view(np.uint8), buffers[address])
        return values

    def scratch(self, size: int) -> Any:
        if size > self._scratch.size:
            self._scratch = self._buffer(size)
        return self._scratch

    def clear_status(self) -> None:
        api().enqueue_copy(self.commands, self.status, np.zeros(2, np.int32))

    def finish(self) -> None:
        with reporting(self.name):
            self.commands.finish()


def take_status(queues: Iterable[Queue]) -> int:
    """Waits for the queues, and clears what their kernels reported: 0, or the size of an axis."""
    size, cut = 0, ""
    for queue in queues:
        status = np.zeros(2, np.int32)
        api().enqueue_copy(queue.commands, status, queue.status)
        if status.any():
            queue.clear_status()
        size, cut = max(size, int(status[0])), queue.name if status[1] else cut
    if cut:
        raise DeviceError(
            f"{cut}: Mesa's llvmpipe ends a work-item's loops after 65,535 rounds, and a kernel "
            "needed more. Use smaller tensors, or choose another driver with CL_DEVICE. NOOPT=1 "
            "and CL_SCHEDULES=cpu make loops longer."
        )
    return size


queue_for = functools.cache(Queue)
