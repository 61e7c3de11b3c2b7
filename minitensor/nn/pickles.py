"""Reads a pickle without running anything that it names, and rebuilds the plain data in it.

A pickle is a program that imports classes and functions, and calls them. Here each import gives a
stand-in that only records how it is called, so reading yields a tree of inert `Call` objects.
`PLAIN_DATA` then has a function of ours for each call that may be rebuilt:

    the pickle of Counter({30: 1})   is read as   Call("collections.Counter", args=({30: 1},))
"""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import io
import mmap
import pathlib
import pickle
import pickletools
import re
import types
from collections.abc import Callable
from typing import IO, Any, ClassVar, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

# What other versions of Python, NumPy and Lightning call the same thing.
_RENAMED = {
    r"^__builtin__\.": "builtins.",
    r"^builtins\.xrange$": "builtins.range",
    r"^builtins\.long$": "builtins.int",
    r"^builtins\.unicode$": "builtins.str",
    r"^pathlib\._local\.": "pathlib.",
    r"^numpy\.core\.": "numpy._core.",
    r"^(lightning\.fabric|lightning_fabric)\.utilities\.data\.": "lightning.",
    r"^(lightning\.pytorch|pytorch_lightning)\.utilities\.parsing\.": "lightning.",
}


class Call:
    """A call that a pickle asked for, and what it then did to the result.

    Each imported name stands for a subclass. See `stand_in`.
    """

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None
    pairs: list[tuple[Any, Any]]  # set as in a dict
    items: list[Any]  # appended as to a list

    def __new__(cls, *args: Any) -> Call:
        call = super().__new__(cls)
        call.args, call.pairs, call.items = args, [], []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: list[Any]) -> None:
        self.items += items


def stand_in(name: str) -> type[Call]:
    """What a pickle gets in place of the class or function of this name."""
    return type("Call", (Call,), {"name": name})


class Recorder(pickle.Unpickler):
    """Reads the pickle at the position of `source`. `lookup` gives what a name stands for."""

    def __init__(self, source: io.BytesIO | mmap.mmap, lookup: Callable[[str], Any]) -> None:
        # Python 2's strings hold text or bytes. These errors keep both.
        pickled = io.BytesIO(_next_pickle(source))
        super().__init__(pickled, encoding="utf-8", errors="surrogateescape")
        self._lookup = lookup

    def find_class(self, module: str, name: str) -> Any:
        name = f"{module}.{name}"
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        return self._lookup(name)


def _next_pickle(source: io.BytesIO | mmap.mmap) -> bytes:
    """The pickle at this position, with its memo numbered and its frames measured afresh.

    Python's unpickler allocates whatever a damaged length or index asks for. In `source`, which
    is in memory or mapped, a read past the end costs nothing.
    """
    start = source.tell()
    try:
        for _ in pickletools.genops(cast(IO[bytes], source)):
            pass
    except ValueError as error:
        raise pickle.UnpicklingError(f"{error!s:.100}") from error
    size = source.tell() - start
    source.seek(start)
    return pickletools.optimize(source.read(size))


def listed(items: Any) -> list[Any]:
    """Refuses other iterables, since a range of a few bytes could fill the memory."""
    if type(items) not in (list, tuple):
        raise TypeError(f"a {type(items).__name__} in place of a list")
    return list(items)


def _bytes(data: Any = b"", encoding: str = "utf-8") -> bytes:
    if isinstance(data, str) and encoding in ("latin1", "latin-1", "utf-8"):
        return data.encode(encoding, "surrogateescape")
    return bytes(memoryview(data))  # and not so many zeros, if it is a number


def _attributes(call: Call, kind: Callable[[], Any]) -> Any:
    made = kind()
    vars(made).update({} if call.state is None else call.state.items())
    return made


def _deque(call: Call) -> collections.deque[Any]:
    first, *limit = call.args or [()]
    return collections.deque(listed(first) + call.items, *limit)


def _numpy_dtype(call: Call) -> np.dtype[Any]:
    """From its code and byte order alone. NumPy would believe the state's sizes and flags."""
    code, order = call.args[0], call.state[1]
    if not re.fullmatch(r"[biufcSUO]\d+", code):
        raise ValueError(f"it holds a NumPy value of the unsupported dtype {code!r:.20}")
    dtype: np.dtype[Any] = np.dtype("O" if code[0] == "O" else code)
    return dtype.newbyteorder(order)


def _numpy_array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> NDArray[Any]:
    if dtype.hasobject:  # a list, in row-major order
        return np.fromiter(listed(data), object).reshape(listed(shape))
    flat = np.frombuffer(_bytes(data), dtype) if dtype.itemsize else np.zeros(1, dtype)
    return flat.reshape(listed(shape), order=order).copy()


def _numpy_reconstruct(call: Call) -> NDArray[Any]:
    shape, dtype, is_fortran, data = call.state[-4:]
    return _numpy_array(data, dtype, shape, "F" if is_fortran else "C")


# Gives the value of a call whose arguments, state, pairs and items have been rebuilt.
Builder: TypeAlias = Callable[[Call], Any]


def from_args(function: Callable[..., Any]) -> Builder:
    """The builder for a call that has nothing but arguments."""
    return lambda call: function(*call.args)


PLAIN_DATA: dict[str, Builder] = {
    "_codecs.encode": from_args(_bytes),
    "argparse.Namespace": lambda call: _attributes(call, argparse.Namespace),
    "builtins.bytearray": from_args(lambda *args: bytearray(_bytes(*args))),
    "builtins.bytes": from_args(_bytes),
    "builtins.complex": from_args(complex),
    "builtins.frozenset": from_args(lambda items=(): frozenset(listed(items))),
    "builtins.range": from_args(range),
    "builtins.set": from_args(lambda items=(): set(listed(items))),
    "builtins.slice": from_args(slice),
    "collections.Counter": from_args(lambda counts: collections.Counter(dict(counts.items()))),
    "collections.OrderedDict": lambda call: dict(listed(*call.args or [()]) + call.pairs),
    "collections.defaultdict": lambda call: dict(call.pairs),
    "collections.deque": _deque,
    "datetime.date": from_args(datetime.date),
    "datetime.datetime": from_args(datetime.datetime),
    "datetime.time": from_args(datetime.time),
    "datetime.timedelta": from_args(datetime.timedelta),
    "datetime.timezone": from_args(datetime.timezone),
    "decimal.Decimal": from_args(decimal.Decimal),
    "lightning.AttributeDict": lambda call: dict(call.pairs),
    "numpy._core.multiarray._reconstruct": _numpy_reconstruct,
    "numpy._core.multiarray.scalar": from_args(lambda kind, data: _numpy_array(data, kind, ())[()]),
    "numpy._core.numeric._frombuffer": from_args(_numpy_array),
    "numpy.dtype": _numpy_dtype,
    "pathlib.PosixPath": from_args(pathlib.Path),
    "pathlib.PurePosixPath": from_args(pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": from_args(pathlib.PureWindowsPath),
    "pathlib.WindowsPath": from_args(pathlib.PureWindowsPath),
    "types.SimpleNamespace": lambda call: _attributes(call, types.SimpleNamespace),
}
# Classes that those calls take as arguments, as in `defaultdict(list)`. None of them is called.
PLAIN_CLASSES = {
    "numpy.ndarray",
    *(f"builtins.{name}" for name in ("bool", "dict", "float", "int", "list", "str", "tuple")),
}
