"""The values that an option of an op, a layer or an optimizer may have, and the check for them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.errors import OptionError
from minitensor.uop.node import UOp


class Allowed(NamedTuple):
    words: str
    admits: Callable[[Any], bool]


def _number(words: str, admits: Callable[[Any], bool], kind: type = numbers.Real) -> Allowed:
    def check(value: Any) -> bool:
        if isinstance(value, UOp) or hasattr(value, "uop"):  # a check would have to compute it
            return True
        return isinstance(value, kind) and admits(value)

    return Allowed(words, check)


FROM_ZERO = _number("a finite number from 0 up", lambda x: 0 <= x < math.inf)
POSITIVE = _number("a finite positive number", lambda x: 0 < x < math.inf)
LIMIT = _number("a number from 0 up", lambda x: x >= 0)
FRACTION = _number("a probability, from 0 to 1", lambda x: 0 <= x <= 1)
BELOW_ONE = _number("a number in [0, 1)", lambda x: 0 <= x < 1)
COUNT = _number("an integer from 0 up", lambda x: x >= 0, numbers.Integral)
POSITIVE_COUNT = _number("an integer from 1 up", lambda x: x >= 1, numbers.Integral)
# PyTorch orders some arguments differently, so that a number can land on a flag.
FLAG = Allowed("True or False", lambda x: x is None or (isinstance(x, int) and x in (0, 1)))


def require_choice(name: str, choices: Sequence[str | None], /, **options: Any) -> None:
    for option, value in options.items():
        if value not in choices:
            listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
            raise OptionError(f"{name}: {option} is {listed}, not {value!r:.60}")


def require(owner: object, allowed: Allowed, /, **options: Any) -> None:
    """Refuses an option that is not allowed. `owner` is an op's name, or the object being made."""
    for option, value in options.items():
        is_numpy_scalar = isinstance(value, np.generic | np.ndarray) and not value.ndim
        if not allowed.admits(value.item() if is_numpy_scalar else value):
            name = owner if isinstance(owner, str) else type(owner).__name__
            raise OptionError(f"{name}: {option}={value!r:.60} must be {allowed.words}")
