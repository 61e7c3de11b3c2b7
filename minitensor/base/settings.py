"""The settings, such as `DEBUG` and `BEAM`, and the state that each thread has of its own.

A setting starts from the environment variable of its name, and `Context` overrides it for a block.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar, cast

from minitensor.errors import MinitensorError

T = TypeVar("T")

_WORDS = {"": 0, "false": 0, "no": 0, "off": 0, "true": 1, "yes": 1, "on": 1}


def getenv(key: str, default: Any = 0) -> Any:
    """The environment variable `key`, converted to the type of `default`.

    Other tools set names such as DEBUG too, so a value that does not convert gives a warning and
    the default.

    >>> getenv("NOT_SET_ANYWHERE", 2.5)
    2.5
    """
    text = os.environ.get(key)
    if text is None:
        return default
    if default is None or isinstance(default, str):
        return text
    word = text.strip().lower()
    if not word:
        return default
    try:
        value = _WORDS.get(word, word)
        return bool(int(value)) if isinstance(default, bool) else type(default)(value)
    except ValueError:
        warnings.warn(f"{key}={text!r} is not a number; using {default!r}", stacklevel=2)
        return default


class ContextVar(Generic[T]):
    """A named setting with a writable `value`. It compares and tests like that value."""

    _by_name: ClassVar[dict[str, ContextVar[Any]]] = {}

    def __init__(self, key: str, default_value: T) -> None:
        self.key = key
        self.value: T = getenv(key, default_value)
        ContextVar._by_name[key] = self

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return self.value == other

    def __hash__(self) -> int:
        return id(self)

    def __ge__(self, level: int) -> bool:
        return cast(int, self.value) >= level

    def __gt__(self, level: int) -> bool:
        return cast(int, self.value) > level

    def __le__(self, level: int) -> bool:
        return not self > level

    def __lt__(self, level: int) -> bool:
        return not self >= level

    def __repr__(self) -> str:
        return f"{self.key}={self.value!r}"


class Switch(ContextVar[T]):
    """A setting that has the work inspected, from the value `least` on or with a file's name."""

    on: ClassVar[set[Switch[Any]]] = set()
    on_change: Callable[[], None] | None = None
    on_enter: Callable[[], object] | None = None  # a `Context` has given it its value

    def __init__(self, key: str, default_value: T, least: int = 1) -> None:
        self._least = least
        super().__init__(key, default_value)

    @property
    def is_on(self) -> bool:
        level: Any = self.value
        if isinstance(level, str):
            level = _WORDS.get(level.strip().lower(), level != "0")
        return isinstance(level, os.PathLike) or (level or 0) >= self._least

    def __setattr__(self, name: str, value: Any) -> None:
        before = vars(self).get(name)
        super().__setattr__(name, value)
        if name == "value" and value != before:
            (Switch.on.add if self.is_on else Switch.on.discard)(self)
            if self.on_change is not None:
                self.on_change()


class CodeSetting(ContextVar[T]):
    """A setting that changes the generated code, so that a plan is good for one value only."""

    _by_key: ClassVar[dict[str, object]] = {}
    values: ClassVar[tuple[object, ...]] = ()  # of all of them, since every run asks

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "value":
            CodeSetting._by_key[self.key] = value
            CodeSetting.values = tuple(CodeSetting._by_key.values())


class _ThreadVar(threading.local, ContextVar[int]):
    """A setting of which each thread has its own value."""

    # A thread-local runs this again in each thread.
    __init__ = ContextVar.__init__


@contextlib.contextmanager
def Context(**settings: Any) -> Iterator[None]:
    """Overrides settings, as a `with` block or a decorator.

    >>> with Context(NOOPT=1):
    ...     NOOPT.value
    1
    """
    known = ContextVar._by_name
    if unknown := sorted(settings.keys() - known.keys()):
        raise MinitensorError(f"Context: no setting {unknown[0]}; there are {', '.join(known)}")
    before = {key: known[key].value for key in settings}
    try:
        for key, value in settings.items():
            known[key].value = value
            if isinstance(setting := known[key], Switch) and setting.on_enter is not None:
                setting.on_enter()
        yield
    finally:
        for key, value in before.items():
            known[key].value = value


class _ThreadState(threading.local):
    # While a function is traced, nothing is computed and tensors report to this object: see
    # `created`, `touched`, `grad_touched` and `drew` in trace/tracer.py.
    tracer: Any = None
    decomposes: bool = False  # whether composites give their primitives: see uop/composites.py
    origin: Any = None  # of new nodes, where they do not come straight from the user's line
    labelled: tuple[str, tuple[str, ...]] = ("", ())  # an op and labels: see base/origins.py
    autocast: Any = None  # the 16-bit dtype, inside an `autocast` block
    int8_products: bool = False  # inside `autocast(dtypes.int8)`


this_thread = _ThreadState()

DEBUG = Switch("DEBUG", 0, least=2)
CHECK_NAN = Switch("CHECK_NAN", 0)
PROFILE = Switch("PROFILE", "")
VIZ = Switch("VIZ", "")
DEV = ContextVar("DEV", "")
NOOPT = CodeSetting("NOOPT", 0)
OVERLAP = CodeSetting("OVERLAP", 1)
JIT = ContextVar("JIT", 1)
PREPACK = CodeSetting("PREPACK", 1)
THREADS = ContextVar("THREADS", 0)
CPU_TARGET = CodeSetting("CPU_TARGET", "")
CC = CodeSetting("CC", "")
CL_DEVICE = ContextVar("CL_DEVICE", "")
CL_SCHEDULES = CodeSetting("CL_SCHEDULES", "")
CUDA_EMULATE = CodeSetting("CUDA_EMULATE", 0)
CUDA_EMULATE_ARCH = CodeSetting("CUDA_EMULATE_ARCH", "sm_80")
NULL_TARGET: CodeSetting[Any] = CodeSetting("NULL_TARGET", "")  # a name, or a Target
VERIFY = ContextVar("VERIFY", 0)
DEFAULT_FLOAT = ContextVar("DEFAULT_FLOAT", "float32")
MINITENSOR_CACHE = ContextVar("MINITENSOR_CACHE", "")
MINITENSOR_CACHE_MB = ContextVar("MINITENSOR_CACHE_MB", 1024)
CAST_FANOUT = ContextVar("CAST_FANOUT", 16)
WORKER_TIMEOUT = ContextVar("WORKER_TIMEOUT", 300.0)
TRAINING = _ThreadVar("TRAINING", 0)
NO_GRAD = _ThreadVar("NO_GRAD", 0)
BEAM = CodeSetting("BEAM", 0)
# tinygrad scripts set these. They change nothing here.
WINO = ContextVar("WINO", 0)
FUSE_OPTIM = ContextVar("FUSE_OPTIM", 0)
