"""Takes tensors and variables out of nested arguments and results, and puts others back."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict, deque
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
        self.key: object
        self._state: tuple[Any, ...] = ()
        self._value, self._reference = value, None
        if isinstance(value, float | complex | slice | np.generic):
            self.key = (type(value), repr(value))  # tells 0.0 from -0.0, and NaN equals NaN
        elif isinstance(value, set):
            self.key = frozenset(value)
        elif _hashes_by_value(value):
            self.key = (type(value), value)
        else:
            self.key, self._state = id(value), _state_of(value)
            if not hold and type(value).__weakrefoffset__:
                # A recording must not keep a model alive.
                self._value, self._reference = None, weakref.ref(value)

    @property
    def value(self) -> Any:
        return self._value if self._reference is None else self._reference()

    def __hash__(self) -> int:
        return hash((self.key, self._state))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plain) or (self.key, self._state) != (other.key, other._state):
            return False
        return self._reference is None or self.value is other.value


def _hashes_by_value(value: Any) -> bool:
    try:
        return hash(value) != object.__hash__(value)
    except TypeError:
        return False


def _state_of(value: Any) -> tuple[Any, ...]:
    """What may change in an object: which tensors it holds, and a record's plain fields."""
    fields = (
        enumerate(value) if isinstance(value, deque) else getattr(value, "__dict__", {}).items()
    )
    is_record = dataclasses.is_dataclass(value) or type(value).__name__.endswith("Namespace")
    return tuple(
        (name, id(x) if isinstance(x, Tensor) else repr(x))
        for name, x in fields
        if isinstance(x, Tensor) or (is_record and isinstance(x, int | float | str | None))
    )


def outline(structure: Any) -> Any:
    """A structure without the state of the objects in it."""
    if isinstance(structure, Nest):
        return structure.keys, [outline(item) for item in structure.items]
    return structure and structure.key


def flatten(value: Any, leaves: list[Any], is_result: bool = False) -> Any:
    """The structure of `value`. Its tensors and variables are appended to `leaves`."""
    if isinstance(value, (Tensor, UOp)):
        leaves.append(value)
        return None
    if isinstance(value, (list, tuple)):
        return Nest(type(value), None, tuple([flatten(x, leaves, is_result) for x in value]))
    if isinstance(value, dict):
        kind = (
            (type(value), value.default_factory) if isinstance(value, defaultdict) else type(value)
        )
        items = tuple([flatten(x, leaves, is_result) for x in value.values()])
        return Nest(kind, tuple(value), items)
    if is_result and dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = tuple(field.name for field in dataclasses.fields(value))
        return Nest(
            type(value), names, tuple([flatten(getattr(value, n), leaves, True) for n in names])
        )
    if isinstance(value, np.ndarray | bytearray) and not is_result:
        raise JitError("a jitted function cannot see an array change; pass Tensor(array) instead")
    return Plain(value, hold=is_result)


_NO_KEYWORDS = Nest(dict, (), ())


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> Any:
    """The structures of a call's positional and keyword arguments."""
    positional = tuple([flatten(x, leaves) for x in args])
    return positional, flatten(kwargs, leaves) if kwargs else _NO_KEYWORDS


def as_nest(call: Any) -> Nest:
    """What `flatten_call` gave, as `flatten((args, kwargs))` would have."""
    return Nest(tuple, None, (Nest(tuple, None, call[0]), call[1]))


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
    if dataclasses.is_dataclass(kind):
        record = object.__new__(kind)  # type: ignore[arg-type]
        for name, value in pairs.items():
            object.__setattr__(record, name, value)
        return record
    return kind[0](kind[1], pairs) if isinstance(kind, tuple) else kind(pairs)
