"""Small tools that every layer uses, and the names that tinygrad scripts import from here."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from minitensor.config import (
    DEBUG,
    JIT,
    NOOPT,
    TRAINING,
    Context,
    ContextVar,
    getenv,
)
from minitensor.counters import GlobalCounters
from minitensor.download import fetch

__all__ = [
    "CI",
    "DEBUG",
    "JIT",
    "NOOPT",
    "TRAINING",
    "Context",
    "ContextVar",
    "GlobalCounters",
    "Timing",
    "dedup",
    "fetch",
    "getenv",
    "partition",
    "prod",
    "tqdm",
    "trange",
]

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

CI = os.environ.get("CI", "") != ""
_PACKAGE = str(Path(__file__).parent) + os.sep


def prod(values: Iterable[T]) -> T | int:
    """The product, which is 1 for no values.

    >>> prod((2, 3, 4))
    24
    """
    return functools.reduce(operator.mul, values, 1)


def ceildiv(a: Any, b: int) -> Any:
    """`a / b` rounded up, for an int or a symbolic integer."""
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return -(-a // multiple) * multiple


def dedup(values: Iterable[K]) -> list[K]:
    """The distinct values, in order of first appearance.

    >>> dedup("abba")
    ['a', 'b']
    """
    return list(dict.fromkeys(values))


def partition(values: Iterable[T], test: Callable[[T], object]) -> tuple[list[T], list[T]]:
    """The values that pass `test`, and those that do not.

    >>> partition(range(4), lambda n: n % 2)
    ([1, 3], [0, 2])
    """
    passed: list[T] = []
    failed: list[T] = []
    for value in values:
        (passed if test(value) else failed).append(value)
    return passed, failed


class LruCache(Generic[K, T]):
    """A table that forgets its least recently used entries."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, T] = OrderedDict()

    def get(self, key: K, make: Callable[[], T]) -> T:
        """The entry for `key`, which `make` supplies if there is none."""
        entry = self._entries.pop(key, None)
        self._entries[key] = entry = make() if entry is None else entry
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return entry

    def clear(self) -> None:
        self._entries.clear()


def user_line() -> str:
    """The file and line of the innermost caller outside this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextlib.contextmanager
def Timing(
    prefix: str = "", on_exit: Callable[[int], str] | None = None, enabled: bool = True
) -> Iterator[None]:
    """Prints how long a block took. `on_exit` gets the nanoseconds and returns more text."""
    start = time.perf_counter_ns()
    yield
    elapsed = time.perf_counter_ns() - start
    if enabled:
        print(f"{prefix}{elapsed * 1e-6:6.2f} ms{on_exit(elapsed) if on_exit else ''}")


def tqdm(*args: Any, **kwargs: Any) -> Any:
    """A progress bar from the `tqdm` package."""
    from tqdm import tqdm as bar

    return bar(*args, **kwargs)


def trange(*args: int, **kwargs: Any) -> Any:
    """A progress bar over `range(*args)`."""
    return tqdm(range(*args), **kwargs)
