"""Keeps the last carries of a loop that runs anyway, if something may still ask for them.

    output, state = lstm(x, state);  loss(output).backward();  optimizer.step()

The step does not read `state`, and the next one would have to run the whole loop again for it.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence

from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_by_loop: weakref.WeakKeyDictionary[UOp, list[weakref.ref[UOp]]] = weakref.WeakKeyDictionary()


def note_last_carries(results: Sequence[UOp]) -> None:
    """These are RESULTs of one loop, which lies in no other. They are not kept alive."""
    if results:
        _by_loop[results[0].src[0]] = [weakref.ref(x) for x in results]


def unread_last_carries(graph: Collection[UOp]) -> list[UOp]:
    """Those of the loops among these nodes that something outside them still holds."""
    if not _by_loop:
        return []
    noted = (x() for node in graph if node.op is Ops.LOOP for x in _by_loop.get(node, ()))
    return [x for x in noted if x is not None and x.memory is None and x not in graph]
