"""Takes tensors and variables out of nested arguments and results, and puts others back."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minitensor.errors import JitError
from minitensor.tensor import Tensor
from minitensor.uop.node import UOp


class Nest(NamedTuple):
    """A list, tuple or dict without its tensors and variables. It can be compared and hashed."""

    kind: Any
    keys: tuple[Any, ...] | None
    items: tuple[Any, ...]


class Plain:
    """Any other value. It equals another only if a function could not tell the two apart."""

    def __init__(self, value: Any, hold: bool) -> None:
        self._key: object
        self._value, self._reference = value, None
        if isinstance(value, float | complex | slice | np.generic):
            self._key = (type(value), repr(value))  # tells 0.0 from -0.0, and NaN equals NaN
        elif isinstance(value, set):
            self._key = frozenset(value)
        elif _hashes_by_value(value):
            self._key = (type(value), value)
        else:
            self._key = (id(value), _settings_of(value))
            if not hold and type(value).__weakrefoffset__:
                # A recording must not keep a model alive.
                self._value, self._reference = None, weakref.ref(value)

    @property
    def value(self) -> Any:
        return self._value if self._reference is None else self._reference()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plain) or self._key != other._key:
            return False
        return self._reference is None or self.value is other.value


def _hashes_by_value(value: Any) -> bool:
    try:
        return hash(value) != object.__hash__(value)
    except TypeError:
        return False


def _settings_of(value: Any) -> tuple[Any, ...]:
    """The numbers and strings in a dataclass or namespace, which may change while it stays."""
    if not dataclasses.is_dataclass(value) and type(value).__name__ not in (
        "Namespace",
        "SimpleNamespace",
    ):
        return ()
    fields = getattr(value, "__dict__", {}).items()
    return tuple((name, repr(x)) for name, x in fields if isinstance(x, int | float | str | None))


def flatten(value: Any, leaves: list[Any], is_result: bool = False) -> Any:
    """The structure of `value`. Its tensors and variables are appended to `leaves`."""
    if isinstance(value, Tensor | UOp):
        leaves.append(value)
        return None
    if isinstance(value, list | tuple):
        return Nest(type(value), None, tuple([flatten(x, leaves, is_result) for x in value]))
    if isinstance(value, dict):
        kind = (
            (type(value), value.default_factory) if isinstance(value, defaultdict) else type(value)
        )
        items = tuple([flatten(x, leaves, is_result) for x in value.values()])
        return Nest(kind, tuple(value), items)
    if isinstance(value, np.ndarray | bytearray) and not is_result:
        raise JitError("a jitted function cannot see an array change; pass Tensor(array) instead")
    return Plain(value, hold=is_result)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Plain):
        return structure.value
    kind, keys, items = structure
    values = [unflatten(item, leaves) for item in items]
    if keys is None:
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    pairs = dict(zip(keys, values, strict=True))
    return kind[0](kind[1], pairs) if isinstance(kind, tuple) else kind(pairs)
