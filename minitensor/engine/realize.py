"""Computes graphs eagerly, reusing the memory of inputs that the results replace."""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator

from minitensor.engine.graph import Graph
from minitensor.engine.plan import plan_for
from minitensor.engine.values import bare, computed
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.storage import Storage, allocate
from minitensor.uop.node import UOp


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, so that it finds the state from before a step or from after it."""
    main = threading.current_thread() is threading.main_thread()
    if not main or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def compute(roots: list[UOp], commit: Callable[[list[Storage]], None]) -> None:
    """Computes the roots, and empties that list.

    `commit` gets each root's memory once nothing can fail any more, but before it is filled. It
    should drop the caller's references to the graph: an input that dies with the graph can be
    read by nobody, so it is overwritten in place.
    """
    with LOCK:
        graph = Graph(roots)
        plan, results = plan_for(graph), graph.results
        variables = [bound.arg for bound in graph.variables]
        inputs = [computed[node] for node in graph.inputs]
        # An output that may get an input's memory has some in reserve, in case that input lives.
        outputs = [
            Storage(spec, allocate(spec, counted=position not in plan.donors))
            for position, spec in enumerate(plan.outputs)
        ]
        arenas, given = plan.arenas(), [storage.blocks for storage in inputs]
        plan.run(plan.checks, [*given, *(storage.blocks for storage in outputs), arenas], variables)

        with uninterrupted():
            uses = Counter(map(id, inputs))
            alive = [weakref.ref(storage) if uses[id(storage)] == 1 else None for storage in inputs]
            values = [(inputs if is_input else outputs)[at] for is_input, at in results]
            _remember(roots, values)
            commit(values)
            del graph, inputs, roots[:]
            for position, donor in plan.donors.items():
                output, reference = outputs[position], alive[donor]
                if reference is not None and reference() is None:
                    output.blocks = given[donor]
                else:
                    for block, device in zip(
                        output.blocks, output.spec.sharding.mesh.devices, strict=True
                    ):
                        block.count_on(device)
            plan.run(
                plan.rest, [*given, *(storage.blocks for storage in outputs), arenas], variables
            )


def _remember(roots: list[UOp], values: list[Storage]) -> None:
    """Lets other graphs that contain a root use its value."""
    for root, storage in zip(roots, values, strict=True):
        # A node without devices may be a constant that every graph shares.
        if root.device is not None:
            computed[bare(root)] = storage
