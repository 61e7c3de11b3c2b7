"""The short way to a small value that is read once, as in `(a + a).numpy()` or `a[i].item()`.

Nobody will ask for it again, so it gets no memory of its own and no node remembers it. A slice of
what is already in the host's memory needs no kernel either.
"""

from __future__ import annotations

from operator import add
from typing import Any

from numpy.typing import NDArray

from minitensor.engine.graph import Graph
from minitensor.engine.index_checks import run_checked
from minitensor.engine.last_carries import unread_last_carries
from minitensor.engine.templates import eager
from minitensor.runtime.storage import Storage, host_view
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ANNOTATIONS

_MOST_ELEMENTS = 512
_RESHAPE, _SHRINK = Ops.RESHAPE, Ops.SHRINK
_SAME_ELEMENTS = ANNOTATIONS | {_RESHAPE}


def slice_in_memory(root: UOp) -> NDArray[Any] | None:
    """A view, if the value is a slice of the host's memory. The caller holds `LOCK`."""
    node = root
    while node.op in _SAME_ELEMENTS and node.memory is None:
        node = node.src[0]
    if node.op is not _SHRINK:
        return None
    (starts, sizes), node = node.arg, node.src[0]
    while node.op in ANNOTATIONS and node.memory is None:
        node = node.src[0]
    if type(node.memory) is not Storage or UOp in map(type, starts + sizes + root.shape):
        return None
    if (values := host_view(node.memory)) is None:
        return None
    return values[tuple(map(slice, starts, map(add, starts, sizes)))].reshape(root.shape)  # type: ignore[arg-type]


def peek(root: UOp) -> NDArray[Any] | None:
    """The value, in memory that is good only while the caller holds `LOCK`.

    None if it is large, has a symbolic size, or is not on one of the host's devices; and if it
    runs a loop whose other results are wanted.
    """
    elements, node = 1, root
    for size in root.shape:
        if type(size) is not int:
            return None
        elements *= size
    while node.op in _SAME_ELEMENTS and node.memory is None:
        node = node.src[0]
    if elements > _MOST_ELEMENTS or node.memory is not None or root.device is None:
        return None

    if unread_last_carries((graph := Graph((root,))).positions):
        return None
    executable, numbers, _ = eager.executable_for(graph)
    if (scratch := executable.scratch_result) is None:
        return None
    memory = [x.memory.blocks for x in graph.inputs]
    memory += scratch[0], executable.arenas()
    variables = [x.arg for x in graph.variables] + list(numbers) if graph.variables else numbers
    run_checked(executable.whole, graph, memory, variables)
    return scratch[1]
