"""NVIDIA's driver, through cuda-bindings 12 or 13.

Each GPU is used through its primary context, which PyTorch and other libraries share. That context
is current only inside our own calls, so their choice of a device is left alone.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

from minitensor.backends.cuda.driver import (
    CopyNode,
    Event,
    Extent,
    Function,
    KernelNode,
    Module,
    Node,
    Properties,
    Stream,
)
from minitensor.base.target import Target
from minitensor.errors import CompileError, DeviceError

_OLDEST_DRIVER = 12000  # CUDA 12.0, the first to read the PTX that we write
_LOG_BYTES = 1 << 16
_OR_EMULATE = "CUDA_EMULATE=1 emulates a GPU instead."
_USE_SPAWN = "Start processes with multiprocessing's 'spawn' method."
_INIT_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": f"It sees no GPU: check CUDA_VISIBLE_DEVICES. {_OR_EMULATE}",
    "CUDA_ERROR_NOT_INITIALIZED": f"It may have been opened before a fork. {_USE_SPAWN}",
}


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            f"CUDA needs the `cuda` extra: pip install cuda-bindings ({error}). {_OR_EMULATE}"
        ) from error
    return driver


def _checked(result: tuple[Any, ...], device: str, doing: str) -> Any:
    """The last value that a call gave. Each gives a status first."""
    if not (status := result[0]):
        return result[-1]
    if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{device} ran out of memory while {doing}")
    _, words = api().cuGetErrorString(status)
    raise DeviceError(f"{device}: {status.name} while {doing}: {(words or b'').decode()}")


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class NvidiaDriver:
    is_emulated = False

    def __init__(self) -> None:
        cu, self._process = api(), os.getpid()
        try:
            status, version = cu.cuDriverGetVersion()
        except (RuntimeError, OSError) as error:
            raise DeviceError(
                "CUDA: NVIDIA's driver (libcuda.so.1) did not load. Install version 525 or later; "
                f"no toolkit is needed. {_OR_EMULATE} The loader said: {error}"
            ) from error
        if not status and version < _OLDEST_DRIVER:
            raise DeviceError(
                f"CUDA: the driver is for CUDA {_version_text(version)}, and "
                f"{_version_text(_OLDEST_DRIVER)} is needed. Install version 525 or later."
            )
        if status := status or cu.cuInit(0)[0]:
            advice = _INIT_ADVICE.get(status.name, "Check that `nvidia-smi` works.")
            raise DeviceError(f"CUDA: the driver did not start ({status.name}). {advice}")
        self.name = f"NVIDIA's driver for CUDA {_version_text(version)}"
        self._count: int = _checked(cu.cuDeviceGetCount(), "CUDA", "counting GPUs")
        self._properties: dict[int, Properties] = {}

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "CUDA: the driver was opened before this process was forked, and cannot be used "
                f"in the copy. {_USE_SPAWN}"
            )

    def count(self) -> int:
        return self._count

    def properties(self, ordinal: int) -> Properties:
        if ordinal not in self._properties:
            self.check_process()
            self._properties[ordinal] = self._query(ordinal)
        return self._properties[ordinal]

    def _query(self, ordinal: int) -> Properties:
        cu = api()
        ask = functools.partial(_checked, device=f"CUDA:{ordinal}", doing="reading its properties")
        device = ask(cu.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(ask(cu.cuDeviceGetAttribute(code, device)))

        return Properties(
            ask(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(),
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            int(ask(cu.cuDeviceTotalMem(device))),
        )

    def open(self, ordinal: int, name: str) -> NvidiaContext:
        self.check_process()
        return NvidiaContext(self, ordinal, name)


class NvidiaContext:
    def __init__(self, driver: NvidiaDriver, ordinal: int, name: str) -> None:
        self._driver, self._name, self._cu = driver, name, api()
        cu = self._cu
        self.device = self.checked(cu.cuDeviceGet(ordinal), "opening")
        self.handle = self.checked(cu.cuDevicePrimaryCtxRetain(self.device), "opening")
        pitch = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_PITCH
        self._longest_step = self.checked(cu.cuDeviceGetAttribute(pitch, self.device), "opening")

    def checked(self, result: tuple[Any, ...], doing: str) -> Any:
        return _checked(result, self._name, doing) if result[0] else result[-1]

    def __enter__(self) -> None:
        self._driver.check_process()
        self.checked(self._cu.cuCtxPushCurrent(self.handle), "entering its context")

    def __exit__(self, *error: object) -> None:
        result = self._cu.cuCtxPopCurrent()
        if error[0] is None:  # after a fault every call fails, and the first says most
            self.checked(result, "leaving its context")

    def allocate(self, size: int) -> int:
        return int(self.checked(self._cu.cuMemAlloc(size), "allocating"))

    def free(self, address: int) -> None:
        self.checked(self._cu.cuMemFree(address), "freeing memory")

    def allocate_pinned(self, size: int) -> int:
        # Addresses are unified on every GPU that we accept, so kernels use the host's own.
        flags = self._cu.CU_MEMHOSTALLOC_PORTABLE | self._cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(self.checked(self._cu.cuMemHostAlloc(size, flags), "pinning host memory"))

    def stream(self) -> Stream:
        flags = int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return self.checked(self._cu.cuStreamCreate(flags), "making a stream")

    def foreign_stream(self, handle: int) -> Stream:
        return self._cu.CUstream(handle)

    def synchronize(self, stream: Stream) -> None:
        self.checked(self._cu.cuStreamSynchronize(stream), "running its work")

    def synchronize_all(self) -> None:
        self.checked(self._cu.cuCtxSynchronize(), "running its work")

    def event(self, timed: bool = False) -> Event:
        flags = self._cu.CUevent_flags
        chosen = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        return self.checked(self._cu.cuEventCreate(int(chosen)), "making an event")

    def record(self, event: Event, stream: Stream) -> None:
        self.checked(self._cu.cuEventRecord(event, stream), "recording an event")

    def stream_wait(self, stream: Stream, event: Event) -> None:
        self.checked(self._cu.cuStreamWaitEvent(stream, event, 0), "ordering streams")

    def host_wait(self, event: Event) -> None:
        self.checked(self._cu.cuEventSynchronize(event), "running its work")

    def seconds_between(self, start: Event, end: Event) -> float:
        try:
            result = self._cu.cuEventElapsedTime(start, end)
        except RuntimeError as error:  # cuda-bindings 13 wants a version that CUDA 12.8 added
            raise DeviceError(
                f"{self._name}: timing on {self._driver.name} needs "
                f"pip install 'cuda-bindings<13' ({error})"
            ) from error
        return float(self.checked(result, "timing")) / 1e3

    def compile(self, ptx: str, target: Target) -> bytes:
        cu, log, text = self._cu, bytearray(_LOG_BYTES), ptx.encode() + b"\0"
        options = {
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER: log,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: len(log),
        }
        if target.name == "sm_90a":  # the default is the GPU's plain architecture, without wgmma
            options[cu.CUjit_option.CU_JIT_TARGET] = cu.CUjit_target.CU_TARGET_COMPUTE_90A
        created = cu.cuLinkCreate(len(options), list(options), list(options.values()))
        state = self.checked(created, "starting its compiler")
        try:
            kind = cu.CUjitInputType.CU_JIT_INPUT_PTX
            result = cu.cuLinkAddData(state, kind, text, len(text), b"kernels.ptx", 0, [], [])
            result = result if result[0] else cu.cuLinkComplete(state)
            if result[0] and (said := log.partition(b"\0")[0].decode(errors="replace")):
                raise CompileError(f"{self._driver.name} rejects a kernel:\n{said}")
            size = self.checked(result, "compiling")
            return ctypes.string_at(int(result[1]), size)  # the state owns the cubin
        finally:
            self.checked(cu.cuLinkDestroy(state), "ending its compiler")

    def load(self, binary: bytes) -> Module:
        return self.checked(self._cu.cuModuleLoadData(binary), "loading kernels")

    def unload(self, module: Module) -> None:
        self.checked(self._cu.cuModuleUnload(module), "unloading kernels")

    def function(self, module: Module, symbol: str, shared_bytes: int) -> Function:
        cu = self._cu
        found = self.checked(cu.cuModuleGetFunction(module, symbol.encode()), f"loading {symbol}")
        if shared_bytes:  # a kernel gets 48 kB unless it asks
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            doing = f"giving {symbol} {shared_bytes:,} bytes of shared memory"
            self.checked(cu.cuFuncSetAttribute(found, limit, shared_bytes), doing)
        return found, symbol

    def launch(self, kernel: KernelNode, stream: Stream) -> None:
        _, pointers, (function, symbol), blocks, threads, shared_bytes = kernel
        result = self._cu.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, pointers, 0
        )
        if result[0]:
            self.checked(result, f"launching {symbol} as {blocks} blocks of {threads}")

    def _rows_apart(self, to: int, start: int, extent: Extent) -> list[tuple[int, int]] | None:
        """Where each row goes and comes from, unless the copy is one for the 2-D calls."""
        length, rows, *steps = extent
        if rows > 1 and all(length <= step <= self._longest_step for step in steps):
            return None
        return [(to + row * steps[0], start + row * steps[1]) for row in range(rows)]

    def copy(self, to: int, start: int, extent: Extent, stream: Stream) -> None:
        cu = self._cu
        if (rows := self._rows_apart(to, start, extent)) is not None:
            for ends in rows:
                self.checked(cu.cuMemcpyAsync(*ends, extent.length, stream), "copying")
            return
        box = _box(cu.CUDA_MEMCPY3D(), cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED, to, start, extent)
        self.checked(cu.cuMemcpy3DAsync(box, stream), "copying rows")

    def enable_peer(self, peer: NvidiaContext) -> None:
        cu, doing = self._cu, "reaching another GPU"
        if self.checked(cu.cuDeviceCanAccessPeer(self.device, peer.device), doing):
            result = cu.cuCtxEnablePeerAccess(peer.handle, 0)
            # Another library may have been first. Without access, the driver copies by the host.
            if result[0] not in (
                cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
                cu.CUresult.CUDA_ERROR_TOO_MANY_PEERS,
            ):
                self.checked(result, doing)

    def copy_from(
        self, peer: NvidiaContext, to: int, start: int, extent: Extent, stream: Stream
    ) -> None:
        cu, doing = self._cu, "copying from another GPU"
        if (rows := self._rows_apart(to, start, extent)) is not None:
            for into, out_of in rows:
                ends = into, self.handle, out_of, peer.handle
                self.checked(cu.cuMemcpyPeerAsync(*ends, extent.length, stream), doing)
            return
        box = _box(cu.CUDA_MEMCPY3D_PEER(), cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, to, start, extent)
        box.dstContext, box.srcContext = self.handle, peer.handle
        self.checked(cu.cuMemcpy3DPeerAsync(box, stream), doing)

    def graph(self, nodes: Sequence[Node], between: tuple[Event, Event] | None = None) -> _Graph:
        return _Graph(self, nodes, between)


def _box(box: Any, memory_type: Any, to: int, start: int, extent: Extent) -> Any:
    """Fills in a 3-D copy of depth one. The 2-D call may refuse steps that are not aligned."""
    box.dstMemoryType = box.srcMemoryType = memory_type
    box.dstDevice, box.srcDevice = to, start
    box.dstPitch, box.srcPitch = extent.to_step, extent.from_step
    box.WidthInBytes, box.Depth = extent.length, 1
    box.Height = box.dstHeight = box.srcHeight = extent.rows
    return box


def _copy_parameters(node: CopyNode) -> Any:
    cu, extent = api(), Extent(node.length, 1, node.length, node.length)
    to, start = node.arguments.tolist()
    return _box(cu.CUDA_MEMCPY3D(), cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, to, start, extent)


def _kernel_parameters(node: KernelNode) -> Any:
    parameters = api().CUDA_KERNEL_NODE_PARAMS()
    parameters.func, parameters.kernelParams = node.function[0], node.pointers
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = node.blocks, 1, 1
    parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = node.threads, 1, 1
    parameters.sharedMemBytes = node.shared_bytes
    return parameters


class _Graph:
    def __init__(
        self, context: NvidiaContext, nodes: Sequence[Node], between: tuple[Event, Event] | None
    ) -> None:
        cu, self._context, self._nodes = api(), context, nodes
        self._cu = cu
        # Updates name the nodes of the graph that was instantiated, so that one stays too.
        self._template = context.checked(cu.cuGraphCreate(0), "making a graph")
        self._last: list[Any] = []
        self._handles: list[Any] = []
        self._kernels = {
            at: _kernel_parameters(x) for at, x in enumerate(nodes) if isinstance(x, KernelNode)
        }
        try:
            if between:
                self._append(cu.cuGraphAddEventRecordNode, between[0])
            for at, node in enumerate(nodes):
                if isinstance(node, KernelNode):
                    self._append(cu.cuGraphAddKernelNode, self._kernels[at])
                else:
                    self._append(cu.cuGraphAddMemcpyNode, _copy_parameters(node), context.handle)
                self._handles += self._last
            if between:
                self._append(cu.cuGraphAddEventRecordNode, between[1])
            instantiated = cu.cuGraphInstantiate(self._template, 0)
            self._executable = context.checked(instantiated, "instantiating a graph")
        except BaseException:
            cu.cuGraphDestroy(self._template)  # the first error is the one to report
            raise

    def _append(self, add: Any, *details: Any) -> None:
        added = add(self._template, self._last, len(self._last), *details)
        self._last = [self._context.checked(added, "adding to a graph")]

    def update(self, position: int) -> None:
        cu, node, which = self._cu, self._nodes[position], self._handles[position]
        if isinstance(node, KernelNode):
            parameters = self._kernels[position]
            result = cu.cuGraphExecKernelNodeSetParams(self._executable, which, parameters)
        else:
            details = _copy_parameters(node), self._context.handle
            result = cu.cuGraphExecMemcpyNodeSetParams(self._executable, which, *details)
        self._context.checked(result, "updating a graph")

    def launch(self, stream: Stream) -> None:
        self._context.checked(self._cu.cuGraphLaunch(self._executable, stream), "launching a graph")

    def destroy(self) -> None:
        self._context.checked(self._cu.cuGraphExecDestroy(self._executable), "destroying a graph")
        self._context.checked(self._cu.cuGraphDestroy(self._template), "destroying a graph")
