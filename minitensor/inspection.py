"""What the stages tell whoever is watching, and where in the user's code each node comes from.

While no setting asks for it, none of this runs.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from minitensor.config import Switch, this_thread

_PACKAGE = os.path.dirname(__file__) + os.sep
_OPS, _OPTIMIZERS = _PACKAGE + "tensor" + os.sep, _PACKAGE + os.path.join("nn", "optim.py")
_DECORATORS = (contextlib.__file__, functools.__file__)
# Functions of the tensor package that stand between the user's line and the op.
_NO_OPS = {"named", "operator", "call_casting", "sequential", "wrapped", "apply", "uop", "of"}


class Origin(NamedTuple):
    op: str  # as the user called it
    place: str  # file and line
    is_backward: bool = False


NOWHERE = Origin("", "")


def _callers() -> Iterator[FrameType]:
    """From the inside out, up to the first that is the user's."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        name = frame.f_code.co_filename
        frame = frame.f_back if name.startswith(_PACKAGE) or name in _DECORATORS else None


def user_line() -> str:
    """The file and line of the innermost caller outside this package."""
    *_, frame = _callers()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def current_origin(earlier: Origin | None = None) -> Origin:
    """For a node that is being made. One that a gradient rule makes again keeps its `earlier`."""
    if (given := this_thread.origin) is not None:
        return earlier if earlier and (given.is_backward or given is NOWHERE) else given
    op = ""
    for frame in _callers():
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if file.startswith(_OPS) and name not in _NO_OPS and (name[0].isalpha() or name[1] == "_"):
            op = name.strip("_")
        elif file == _OPTIMIZERS and name in ("_updates", "clip_grad_norm_"):
            op = type(frame.f_locals["self"]).__name__.lower() if name == "_updates" else "clip"
    return Origin(op, f"{frame.f_code.co_filename}:{frame.f_lineno}")


class coming_from:
    """New nodes get this origin. The block may set `this_thread.origin` again."""

    __slots__ = ("_origin",)

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._origin, this_thread.origin = this_thread.origin, self._origin

    def __exit__(self, *error: object) -> None:
        this_thread.origin = self._origin


def brief_names(devices: Sequence[str]) -> str:
    return ",".join(devices) if len(devices) <= 2 else f"{devices[0]}+{len(devices) - 1}"


class Run(NamedTuple):
    """One kernel or collective, run once."""

    launch: Any
    start: float  # by perf_counter
    seconds: Mapping[str, float]  # by device
    is_emulated: bool = False  # if so, the times say nothing of the device


class Observer:
    """Is told what happens, from when its setting is switched on until it is off again."""

    def rewritten(self, name: str, root: Any, fired: Mapping[str, int]) -> None:
        """A pass is over. `fired` counts its rules."""

    def planned(self, launches: Sequence[Any], sources: Callable[[int], str]) -> None:
        """The passes since the last plan have made these. `sources` gives each one's code."""

    def worked(self, name: str, start: float, seconds: float) -> None:
        """The host has scheduled or compiled."""

    def ran(self, run: Run) -> None: ...

    def close(self) -> None: ...


_makers: dict[Switch[Any], Callable[[Any], Observer]] = {}
_open: dict[Switch[Any], Observer] = {}


def watch(setting: Switch[Any], make: Callable[[Any], Observer]) -> None:
    """`make` gets the setting's value, when there is first something to tell."""
    _makers[setting] = make
    setting.on_change = functools.partial(_close, setting)


def observers() -> list[Observer]:
    for setting, make in _makers.items():
        if setting in Switch.on and setting not in _open:
            _open[setting] = make(setting.value)
    return list(_open.values())


def watching(setting: Switch[Any]) -> Observer | None:
    observers()
    return _open.get(setting)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For work that is not the user's program. Hold the runtime's lock: all threads see this."""
    before = set(Switch.on)
    Switch.on.clear()
    try:
        yield
    finally:
        Switch.on.update([setting for setting in before if setting.is_on])


def _close(setting: Switch[Any]) -> None:
    if (observer := _open.pop(setting, None)) is not None:
        observer.close()


@atexit.register
def _close_all() -> None:
    for setting in list(_open):
        _close(setting)


# The files are the parent's to write.
os.register_at_fork(after_in_child=_open.clear)
os.register_at_fork(after_in_child=_makers.clear)
