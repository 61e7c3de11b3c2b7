"""Source locations: which op, on which line of the user's code and under which calls, made a node.

Errors, `DEBUG`, `PROFILE` and `VIZ` report them. Finding one walks the Python stack, so nodes note
theirs only while such a setting is on. A pass gives what it makes the origin of what it replaces.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import site
import sys
import warnings
from types import FrameType
from typing import NamedTuple

from minitensor.base.settings import this_thread

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OPS = _PACKAGE + "tensor" + os.sep
_DISPATCH, _LOOPS = _OPS + "dispatch.py", f"{_PACKAGE}trace{os.sep}loops.py"
_NORMS, *_OPTIMIZERS = (f"{_PACKAGE}nn{os.sep}{x}.py" for x in ("norms", "optim", "optimizer"))
_CAPTURE, _REPLAY = (f"{_PACKAGE}jit{os.sep}{x}.py" for x in ("capture", "recording"))
_DECORATORS = (contextlib.__file__, functools.__file__)
_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, *site.getsitepackages(), "<frozen ")
# Functions of the tensor package that stand between the user's line and the op.
_NO_OPS = {"call_casting", "sequential", "uop", "of"}
_OPERATORS = {  # reflected and in place
    f"__{form}{name}__": name
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
    for form in "ri"
}


class Origin(NamedTuple):
    op: str  # as the user called it
    place: str  # file and line
    is_backward: bool = False
    callers: tuple[str, ...] = ()  # the user's lines that led there, from the outside in
    labels: tuple[str, ...] = ()  # likewise, see `labelled`
    # While a graph is compiled: which graph, and which of its nodes as written this one is from.
    graph: int = -1
    number: int = -1

    @property
    def stack(self) -> tuple[str, ...]:
        """The callers, the line and the labels, from the outside in."""
        return tuple(filter(None, (*self.callers, self.place, *self.labels)))

    @property
    def where(self) -> str:
        """The line, and the label if there is one."""
        return f"{self.place} [{self.labels[-1]}]" if self.labels else self.place


NOWHERE = Origin("", "")
BUCKET = "bucket"  # the op of the nodes that join several values for one collective


class _Owner(enum.Enum):
    PACKAGE = enum.auto()
    LIBRARY = enum.auto()  # Python's own, or installed
    USER = enum.auto()


@functools.lru_cache(maxsize=1024)
def _owner(file: str) -> _Owner:
    if file.startswith(_PACKAGE) or file in _DECORATORS:
        return _Owner.PACKAGE
    return _Owner.LIBRARY if file.startswith(_LIBRARIES) else _Owner.USER


def _frames() -> list[FrameType]:
    """From the inside out, up to the first that is outside this package."""
    frames = [sys._getframe(2)]
    while _owner(frames[-1].f_code.co_filename) is _Owner.PACKAGE and frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return frames


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _callers(inner: FrameType) -> tuple[str, ...]:
    """A library's lines count where it builds the graph, and not where it only runs the user's.

    They end at a jitted function, since its replays may be called from anywhere.
    """
    places, frame = [_place(inner)], inner.f_back
    in_library = _owner(inner.f_code.co_filename) is _Owner.LIBRARY
    while frame is not None and (file := frame.f_code.co_filename) != _CAPTURE:
        owner = _owner(file)
        in_library &= owner is not _Owner.USER
        is_shown = owner is _Owner.USER or (in_library and owner is _Owner.LIBRARY)
        if is_shown and (place := _place(frame)) != places[-1]:  # a comprehension has a frame too
            places.append(place)
        frame = frame.f_back
    return tuple(reversed(places[1:]))


def _op(frames: list[FrameType]) -> str:
    """What the user called: the outermost op, norm layer or optimizer among the frames."""
    found = ""
    for frame in reversed(frames):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if file == _DISPATCH and name in ("named", "operator"):  # they wrap the public methods
            name = frame.f_locals["name"] if name == "named" else frame.f_locals["op"].__name__
        elif "<" in frame.f_code.co_qualname:  # another wrapper, or a helper
            continue
        if file.startswith(_OPS) and name not in _NO_OPS and (name[0].isalpha() or name[1] == "_"):
            return _OPERATORS.get(name, name.strip("_"))
        if (file == _LOOPS or file in _OPTIMIZERS) and name in ("scan", "while_loop", "_writes"):
            found = "step" if name == "_writes" else name  # unless they call an op
        if file in _OPTIMIZERS and name == "clip_grad_norm_":
            return "clip"
        if (file in _OPTIMIZERS and name == "_updates") or (file == _NORMS and name == "__call__"):
            return type(frame.f_locals["self"]).__name__.lower()
    return found


def user_line() -> str:
    """The file and line of the innermost caller outside this package."""
    return _place(_frames()[-1])


def warn_user(message: str) -> None:
    """A warning that points at that line."""
    warnings.warn(message, stacklevel=1 + len(_frames()))


def current_origin(earlier: Origin | None = None) -> Origin:
    """For a node that is being made. One that a pass or a gradient rule makes again keeps its
    `earlier` origin, unless that is left over from compiling another graph."""
    if (given := this_thread.origin) is not None:
        is_rule = given.is_backward or given.graph >= 0
        is_own = earlier is not None and earlier.place and earlier.graph == given.graph
        return earlier if earlier and (given is NOWHERE or (is_rule and is_own)) else given
    frames, (op, labels) = _frames(), this_thread.labelled
    return Origin(op or _op(frames), _place(frames[-1]), False, _callers(frames[-1]), labels)


class Request(NamedTuple):
    """The user's call that has graphs computed."""

    name: str  # of the method, such as `item`, or of the jitted function
    place: str
    is_replay: bool


def current_request() -> Request:
    *inside, user = _frames()
    methods = (x for x in reversed(inside) if "<" not in x.f_code.co_qualname)
    called = next((x for x in methods if x.f_code.co_name not in _NO_OPS), user)
    name, receiver = called.f_code.co_name, called.f_locals.get("self")
    if name == "__call__":
        name = getattr(receiver, "__name__", type(receiver).__name__)
    elif called.f_code.co_filename in _OPTIMIZERS and receiver is not None:
        name = f"{type(receiver).__name__}.{name}"
    is_replay = (_REPLAY, "replay") in ((x.f_code.co_filename, x.f_code.co_name) for x in inside)
    return Request(name.strip("_"), _place(user), is_replay)


class labelled:
    """Makes a block one op with a label, for what has no line of its own: a model file's node."""

    __slots__ = ("_inner", "_outer")

    def __init__(self, op: str, label: str) -> None:
        self._inner = op, (*this_thread.labelled[1], label)

    def __enter__(self) -> None:
        self._outer, this_thread.labelled = this_thread.labelled, self._inner

    def __exit__(self, *error: object) -> None:
        this_thread.labelled = self._outer


class origin_scope:
    """New nodes get this origin. The block may set `this_thread.origin` again."""

    __slots__ = ("_origin",)

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._origin, this_thread.origin = this_thread.origin, self._origin

    def __exit__(self, *error: object) -> None:
        this_thread.origin = self._origin
