"""Small utilities that every layer uses, such as `prod`, `ceildiv` and `LruCache`.

It is also the public import path of `Timing`, `Context`, `fetch` and the settings, as in tinygrad.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from minitensor.base.counters import GlobalCounters
from minitensor.base.download import fetch
from minitensor.base.settings import (
    BEAM,
    DEBUG,
    JIT,
    NOOPT,
    TRAINING,
    WINO,
    Context,
    ContextVar,
    getenv,
)

__all__ = [
    "BEAM",
    "CI",
    "DEBUG",
    "JIT",
    "NOOPT",
    "TRAINING",
    "WINO",
    "Context",
    "ContextVar",
    "GlobalCounters",
    "Profiling",
    "Timing",
    "colored",
    "dedup",
    "fetch",
    "get_child",
    "getenv",
    "partition",
    "prod",
    "tqdm",
    "trange",
]

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

CI = os.environ.get("CI", "") != ""


def prod(values: Iterable[T]) -> T | int:
    """The product, which is 1 for no values.

    >>> prod((2, 3, 4))
    24
    """
    return functools.reduce(operator.mul, values, 1)


def ceildiv(a: Any, b: int) -> Any:
    """`a / b` rounded up, for an int or a symbolic integer."""
    return (a + (b - 1)) // b


def round_up(a: T, multiple: int) -> T:
    rounded: T = ceildiv(a, multiple) * multiple
    return rounded


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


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


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses Python's search for cycles. Work on a graph makes many objects, and few cycles."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


class LruCache(Generic[K, T]):
    """A table that forgets its least recently used entries."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, T] = OrderedDict()

    def find(self, key: K) -> T | None:
        if (entry := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
        return entry

    def put(self, key: K, entry: T) -> T:
        self._entries[key] = entry
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return entry

    def get(self, key: K, make: Callable[[], T]) -> T:
        """The entry for `key`, which `make` supplies if there is none."""
        entry = self._entries.pop(key, None)  # one comparison of keys, which may be large
        return self.put(key, make() if entry is None else entry)

    def values(self) -> list[T]:
        """The latest first."""
        return list(reversed(self._entries.values()))

    def clear(self) -> None:
        self._entries.clear()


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


@contextlib.contextmanager
def Profiling(
    enabled: bool = True, sort: str = "cumtime", frac: float = 0.2, fn: str | None = None
) -> Iterator[None]:
    """Profiles a block's Python code, and prints the costliest `frac` of it. `fn` gets it all."""
    import cProfile
    import pstats

    with cProfile.Profile() if enabled else contextlib.nullcontext() as profile:
        yield
    if profile is not None:
        if fn is not None:
            profile.dump_stats(fn)
        pstats.Stats(profile).sort_stats(sort).print_stats(frac)


def colored(st: object, color: str | None, background: bool = False) -> str:
    """The text in one of the terminal's eight colours, bright if the name is in capitals."""
    if color is None or os.environ.get("NO_COLOR"):
        return str(st)
    names = ["black", "red", "green", "yellow", "blue", "magenta", "cyan", "white"]
    code = 30 + 10 * background + 60 * color.isupper() + names.index(color.lower())
    return f"\x1b[{code}m{st}\x1b[0m"


def get_child(obj: Any, key: str) -> Any:
    """What a dotted path of a state dict leads to.

    >>> get_child({"layers": [1j, 2j]}, "layers.1.imag")
    2.0
    """
    for name in key.split("."):
        if isinstance(obj, dict):
            obj = obj[name if name in obj or not name.isdecimal() else int(name)]
        else:
            obj = obj[int(name)] if name.isdecimal() else getattr(obj, name)
    return obj


def tqdm(*args: Any, **kwargs: Any) -> Any:
    """A progress bar from the `tqdm` package."""
    from tqdm import tqdm as bar

    return bar(*args, **kwargs)


def trange(*args: int, **kwargs: Any) -> Any:
    """A progress bar over `range(*args)`."""
    return tqdm(range(*args), **kwargs)
