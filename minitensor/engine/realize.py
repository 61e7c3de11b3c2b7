"""Computes graphs eagerly, reusing the memory of inputs that the results replace."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import weakref
from collections.abc import Callable
from types import SimpleNamespace

from minitensor.engine.compile import executable_for
from minitensor.engine.donation import donatable
from minitensor.engine.graph import Graph
from minitensor.engine.values import bare
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.storage import Storage, allocate, parts_of
from minitensor.uop.node import UOp


class uninterrupted:
    """Holds Ctrl-C back, so that it finds the state from before a step or from after it.

    It uses the C module behind `signal`, whose wrappers alone take longer than a small replay.
    """

    __slots__ = ("_handler", "_received")

    def __enter__(self) -> None:
        self._received, self._handler = False, _signal.getsignal(_signal.SIGINT)
        if callable(self._handler):
            try:
                _signal.signal(_signal.SIGINT, self._receive)
            except ValueError:  # not the main thread, which alone gets signals
                self._handler = None

    def _receive(self, *details: object) -> None:
        self._received = True

    def __exit__(self, *error: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._received:
                _signal.raise_signal(_signal.SIGINT)


def compute(roots: list[UOp], commit: Callable[[list[Storage]], None]) -> None:
    """Computes the roots, and empties that list.

    `commit` gets each root's memory once only a device can fail, but before it is filled. It
    should drop the caller's references to the graph: an input that dies with the graph can be
    read by nobody, so it is overwritten in place. If a device does fail, a root that is still
    alive is computed again when it is next read, and a read of the memory raises.
    """
    with LOCK:
        graph = Graph(roots)
        plan, results = executable_for(graph), graph.results
        variables = [bound.arg for bound in graph.variables]
        inputs = [node.memory for node in graph.inputs]
        # An output that may get an input's memory has some in reserve, in case that input lives.
        outputs = [
            Storage(spec, allocate(parts_of(spec), counted=position not in plan.donors))
            for position, spec in enumerate(plan.outputs)
        ]
        arenas, given = plan.arenas(), [storage.blocks for storage in inputs]
        checks, rest = plan.halves
        memory = [*given, *(storage.blocks for storage in outputs), arenas]
        checks.run(memory, variables)
        rest.reserve(memory)

        with uninterrupted():
            owners = [SimpleNamespace(storage=storage) for storage in inputs]
            values = [(inputs if is_input else outputs)[at] for is_input, at in results]
            remembered = _remember(roots, values)
            commit(values)
            del graph, inputs, memory, roots[:]
            for position, donor in plan.donors.items():
                output = outputs[position]
                if donatable(owners[donor], ("storage",)) is not None:
                    output.blocks = given[donor]
                else:
                    devices = output.spec.sharding.mesh.devices
                    for block, device in zip(output.blocks, devices, strict=True):
                        block.count_on(device)
            try:
                rest.run([*given, *(storage.blocks for storage in outputs), arenas], variables)
            except Exception as error:
                _forget(remembered, outputs, str(error))
                raise


def _remember(roots: list[UOp], values: list[Storage]) -> list[weakref.ref[UOp]]:
    """Lets other graphs that contain a root use its value. Gives the nodes that now hold one."""
    holders = []
    for root, storage in zip(roots, values, strict=True):
        # A node without devices may be a constant that every graph shares.
        if root.device is not None:
            (node := bare(root)).memory = storage
            holders.append(weakref.ref(node))
    return holders


def _forget(holders: list[weakref.ref[UOp]], outputs: list[Storage], reason: str) -> None:
    for storage in outputs:
        storage.invalidate(reason)
    for reference in holders:
        if (node := reference()) is not None and node.memory in outputs:
            node.memory = None
