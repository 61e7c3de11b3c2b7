"""Eager execution: computes the graph under some nodes now, and gives them their memory.

After `w.assign(w - g)` nothing may need the old `w`, and the new one then takes its memory. That
shows only once the graph is dropped, so `compute` drops it before the kernels run.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import itemgetter
from types import SimpleNamespace

from minitensor.engine.donation import donatable
from minitensor.engine.executable import Executable
from minitensor.engine.graph import Graph
from minitensor.engine.index_checks import run_checked
from minitensor.engine.last_carries import unread_last_carries
from minitensor.engine.segments import Segment, segmenter
from minitensor.engine.templates import eager
from minitensor.engine.values import unannotated
from minitensor.helpers import without_collections
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.storage import Storage, allocate, parts_of
from minitensor.uop.node import UOp

# Those by which a user, a timer or a job's scheduler ends a script.
_HELD_SIGNALS = (
    *(_signal.SIGTERM, _signal.SIGHUP, _signal.SIGUSR1, _signal.SIGUSR2),
    *(_signal.SIGALRM, _signal.SIGINT),
)

_Holder = weakref.ref[UOp] | None


class uninterrupted:
    """Holds back Ctrl-C and its like, so that a handler finds the state before a step or after it.

    It uses the C module behind `signal`, whose wrappers alone take longer than a small replay.
    """

    __slots__ = ("_handlers", "_received")

    def __enter__(self) -> None:
        self._received: list[int] = []
        self._handlers: list[tuple[int, object]] = []
        for number in compress(_HELD_SIGNALS, map(callable, map(_signal.getsignal, _HELD_SIGNALS))):
            try:
                self._handlers.append((number, _signal.signal(number, self._receive)))
            except ValueError:  # not the main thread, which alone runs handlers
                return

    def _receive(self, number: int, frame: object) -> None:
        self._received.append(number)

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers:
            _signal.signal(number, handler)
        for number in self._received:
            _signal.raise_signal(number)


def compute(
    roots: list[UOp],
    commit: Callable[[list[Storage]], None],
    releases: Iterable[Callable[[], None]] = (),
) -> None:
    """Computes the roots, and empties that list.

    `commit` gets each root's memory once only a device can fail, but before it is filled. It
    should drop the caller's references to the graph: an input that dies with the graph can be
    read by nobody, so it is overwritten in place. If a device does fail, a root that is still
    alive is computed again when it is next read, and a read of the memory raises.
    `releases` are called once the graph is dropped, and may free more inputs.
    """
    with LOCK, without_collections():
        graph, asked = Graph(roots), len(roots)
        roots += unread_last_carries(graph.positions)
        if len(roots) > asked:
            graph = Graph(roots)
        if segments := segmenter.segments(graph, roots):
            del graph
            _compute_segments(segments)
            graph = Graph(roots)
        executable, numbers, _ = eager.executable_for(graph)
        variables = [bound.arg for bound in graph.variables] + list(numbers)
        if executable.is_small and len(roots) == 1:
            values = _run_aside(graph, executable, variables)
            if roots[0].device is not None:
                unannotated(roots[0]).memory = values[0]
            return commit(values)

        inputs, results = [node.memory for node in graph.inputs], graph.results
        # An output that may get an input's memory has some in reserve, in case that input lives.
        outputs = [
            Storage(spec, allocate(parts_of(spec), counted=position not in executable.donors))
            for position, spec in enumerate(executable.outputs)
        ]
        arenas, given = executable.arenas(), [storage.blocks for storage in inputs]
        checks, rest = executable.checks_and_rest
        memory = [*given, *(storage.blocks for storage in outputs), arenas]
        if checks is not None:
            run_checked(checks, graph, memory, variables)
        rest.reserve(memory)

        with uninterrupted():
            # An owner for each input, so that memory which is read as two inputs has two.
            owners = [SimpleNamespace(storage=x) for x in inputs] if executable.donors else []
            values = [(inputs if is_input else outputs)[at] for is_input, at in results]
            # A root without devices may be a constant that every graph shares.
            holders = [None if x.device is None else weakref.ref(unannotated(x)) for x in roots]
            try:
                _remember(holders, values)
                commit(values[:asked])
                del graph, inputs, memory, roots[:]
                for release in releases:
                    release()
                for position, donor in executable.donors.items():
                    output = outputs[position]
                    if donatable(owners[donor], ("storage",)) is not None:
                        output.blocks = given[donor]
                    else:
                        devices = output.spec.sharding.mesh.devices
                        for block, device in zip(output.blocks, devices, strict=True):
                            block.count_on(device)
                rest.run([*given, *(storage.blocks for storage in outputs), arenas], variables)
            except BaseException as error:
                _forget(holders, outputs, str(error) or type(error).__name__)
                raise


def _run_aside(graph: Graph, executable: Executable, variables: Sequence[int]) -> list[Storage]:
    """Gives the outputs in new memory. Nothing is overwritten, so it can be cut off anywhere."""
    outputs = [Storage(spec, allocate(parts_of(spec))) for spec in executable.outputs]
    memory = [x.memory.blocks for x in graph.inputs] + [x.blocks for x in outputs]
    run_checked(executable.whole, graph, [*memory, executable.arenas()], variables)
    return outputs


def _compute_segments(segments: list[Segment]) -> None:
    """Leaves in memory what the rest of the graph reads of them, and empties the list."""
    for results, last_read in filter(itemgetter(0), segments):
        executable, numbers, _ = eager.executable_for(graph := Graph(results))
        variables = [bound.arg for bound in graph.variables] + list(numbers)
        for node, storage in zip(results, _run_aside(graph, executable, variables), strict=True):
            node.memory = storage
        for node in last_read:
            node.memory = None
    segments.clear()


def _remember(holders: list[_Holder], values: list[Storage]) -> None:
    """Lets other graphs that contain a root use its value."""
    for reference, storage in zip(holders, values, strict=True):
        if reference is not None and (node := reference()) is not None:
            node.memory = storage


def _forget(holders: list[_Holder], outputs: list[Storage], reason: str) -> None:
    for storage in outputs:
        storage.invalidate(reason)
    for reference in filter(None, holders):
        if (node := reference()) is not None and node.memory in outputs:
            node.memory = None
