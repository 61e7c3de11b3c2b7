"""What the back end asks of a CUDA driver. `nvidia.py` and `emulated.py` each give one.

The calls are the driver API's own, with errors raised: MemoryError when memory runs out, and
DeviceError otherwise. Work given to a stream runs later, in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from minitensor.base.target import Target

Stream = Any  # these four are handles, which only their driver looks inside
Event = Any
Module = Any
Function = Any


class Properties(NamedTuple):
    name: str
    capability: int  # 8.6 is 86
    units: int  # multiprocessors
    shared_bytes: int  # the most that one block can ask for
    memory_bytes: int


class Extent(NamedTuple):
    """The shape of a copy: rows of `length` bytes, which start a step apart at each end."""

    length: int
    rows: int = 1
    to_step: int = 0
    from_step: int = 0


class KernelNode(NamedTuple):
    """A launch. The driver reads the arguments when it is given the node, and not later."""

    arguments: NDArray[np.int64]
    pointers: int  # the address of an array with each argument's address
    function: Function
    blocks: int
    threads: int
    shared_bytes: int


class CopyNode(NamedTuple):
    """A copy within one GPU."""

    arguments: NDArray[np.int64]  # where to, and where from
    length: int


Node = KernelNode | CopyNode


class Graph(Protocol):
    """Nodes that run one after the other, for the price of one launch."""

    def update(self, position: int) -> None:
        """Reads a node's arguments again, for the launches to come."""

    def launch(self, stream: Stream) -> None: ...

    def destroy(self) -> None: ...


class Context(Protocol):
    """One GPU. Its methods, and its graphs', are for use inside `with context`, in any thread."""

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None: ...

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def allocate_pinned(self, size: int) -> int:
        """Host memory that copies and kernels can reach. It is never freed."""

    def stream(self) -> Stream: ...

    def foreign_stream(self, handle: int) -> Stream:
        """Another library's, by the number that DLPack gives it."""

    def synchronize(self, stream: Stream) -> None: ...

    def synchronize_all(self) -> None:
        """Waits for every stream on the GPU, other libraries' too."""

    def event(self, timed: bool = False) -> Event: ...

    def record(self, event: Event, stream: Stream) -> None: ...

    def stream_wait(self, stream: Stream, event: Event) -> None:
        """Holds the stream's later work back until the event, which can be any GPU's."""

    def host_wait(self, event: Event) -> None: ...

    def seconds_between(self, start: Event, end: Event) -> float: ...

    def compile(self, ptx: str, target: Target) -> bytes: ...

    def load(self, binary: bytes) -> Module: ...

    def unload(self, module: Module) -> None: ...

    def function(self, module: Module, symbol: str, shared_bytes: int) -> Function: ...

    def launch(self, kernel: KernelNode, stream: Stream) -> None: ...

    def copy(self, to: int, start: int, extent: Extent, stream: Stream) -> None:
        """Each end is this GPU's memory, or pinned."""

    def enable_peer(self, peer: Any) -> None:
        """Lets copies from another context go directly, if the hardware can."""

    def copy_from(self, peer: Any, to: int, start: int, extent: Extent, stream: Stream) -> None:
        """A copy of another context's memory into this one's."""

    def graph(self, nodes: Sequence[Node], between: tuple[Event, Event] | None = None) -> Graph:
        """The events, if any, are recorded just before the first node and after the last."""


class Driver(Protocol):
    name: str  # with its version
    is_emulated: bool

    def count(self) -> int: ...

    def properties(self, ordinal: int) -> Properties: ...

    def open(self, ordinal: int, name: str) -> Context:
        """`name` is what errors call the GPU."""
