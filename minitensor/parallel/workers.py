"""`cast`: runs a Python function in the processes of some of a job's workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from minitensor.base.mesh import Mesh
from minitensor.base.selection import Selection
from minitensor.base.settings import this_thread
from minitensor.errors import DTypeError, JitError
from minitensor.runtime.backend import workers

T = TypeVar("T")


def cast(chosen: Selection | Mesh, fn: Callable[..., T], *args: Any) -> dict[int, T]:
    """Calls `fn(rank, *args)` once on each chosen worker, and returns the results by rank.

    `chosen` is a mesh, a `Selection` or a list of those. The function and its arguments are
    pickled once. An exception on a worker is raised here, with its rank and traceback.
    """
    parts = list(chosen) if isinstance(chosen, list | tuple) else [chosen]
    if not callable(fn) or not all(isinstance(part, Selection | Mesh) for part in parts):
        raise DTypeError("cast: needs a mesh or its slices, as in mesh.slice(dp=0), and a function")
    if this_thread.tracer is not None:
        raise JitError("cast: a replay could not repeat this; call it outside the jitted function")
    boxes = (box for x in parts for box in (x.slice() if isinstance(x, Mesh) else x)._boxes)
    return workers().cast(Selection._of(*boxes), fn, *args)
