"""Cache keys: what must be equal in the arguments of two calls for one recording to serve both.

Tensors are left out of a key, and become the inputs of a replay. Numbers and strings count by
value. An object such as a model counts by identity, and a function captures the tensors in it.
"""

from __future__ import annotations

import io
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from minitensor.errors import JitError
from minitensor.tensor import Tensor
from minitensor.trace.tree import TreeDef, children
from minitensor.uop.node import UOp

_SCALARS = (int, float, str, type(None))


class StaticArgument:
    """An argument that is no tensor. It equals another if a function could not tell them apart."""

    def __init__(self, value: Any) -> None:
        self.key: object
        self._state: tuple[Any, ...] = ()
        self._value, self._reference = value, None
        if isinstance(value, (float, complex, slice, np.generic)):
            self.key = (type(value), repr(value))  # tells 0.0 from -0.0, and NaN equals NaN
        elif isinstance(value, set):
            self.key = frozenset(value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise JitError("a replay would not advance an iterator; pass next(iterator) instead")
        elif _hashes_by_value(value):
            self.key = (type(value), value)
        elif isinstance(value, (np.ndarray, bytearray)):
            raise JitError(
                "a jitted function cannot see an array change; pass Tensor(array) instead"
            )
        else:
            self.key, self._state = id(value), _state_of(value)
            if type(value).__weakrefoffset__:  # a recording must not keep a model alive
                self._value, self._reference = None, weakref.ref(value)

    @property
    def value(self) -> Any:
        return self._value if self._reference is None else self._reference()

    def __hash__(self) -> int:
        return hash((self.key, self._state))

    def __eq__(self, other: Any) -> bool:
        if type(other) is not StaticArgument or self.key != other.key:
            return False
        return self._state == other._state and (not self._reference or self.value is other.value)


def _hashes_by_value(value: Any) -> bool:
    try:
        return hash(value) != object.__hash__(value)
    except TypeError:
        return False


def _state_of(value: Any) -> tuple[Any, ...]:
    """What may change in an object: its tensors and variables, and a record's plain fields.

    The tensors that lie deeper are left to `holders.py`, which looks only at those that were used.
    """
    kind = type(value)
    is_record = hasattr(kind, "__dataclass_fields__") or kind.__name__.endswith("Namespace")
    return tuple(
        [
            (name, id(x) if isinstance(x, Tensor) else _described(x))
            for name, x in children(value).items()
            if isinstance(x, Tensor | UOp) or (is_record and isinstance(x, _SCALARS))
        ]
    )


def _described(value: Any) -> object:
    return value if isinstance(value, UOp) else repr(value)


def static_unless_batch(value: Any) -> StaticArgument | None:
    """A dataclass of just tensors and scalars is taken apart like a dict, so it may be new."""
    kind: Any = type(value)
    if hasattr(kind, "__dataclass_fields__") and kind.__eq__ is not object.__eq__:
        held = [x for x in children(value).values() if not isinstance(x, _SCALARS)]
        if held and not callable(value) and all(isinstance(x, Tensor) for x in held):
            return None
    return StaticArgument(value)


def without_state(structure: Any) -> Any:
    """A key without what the objects in it hold."""
    if isinstance(structure, TreeDef):
        return structure.keys, [without_state(item) for item in structure.children]
    return structure and structure.key
