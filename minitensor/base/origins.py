"""Source locations: which op, on which line of the user's code, made a node.

Errors, `DEBUG`, `PROFILE` and `VIZ` report them. Finding one walks the Python stack, so nodes note
theirs only while such a setting is on.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from minitensor.base.settings import this_thread

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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


def warn_user(message: str) -> None:
    """A warning that points at that line."""
    warnings.warn(message, stacklevel=1 + len(list(_callers())))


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


class origin_scope:
    """New nodes get this origin. The block may set `this_thread.origin` again."""

    __slots__ = ("_origin",)

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._origin, this_thread.origin = this_thread.origin, self._origin

    def __exit__(self, *error: object) -> None:
        this_thread.origin = self._origin
