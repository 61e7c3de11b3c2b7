"""Makes every op's errors name that op, whichever of the ops inside it found the fault."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

from minitensor.errors import DeviceError, DTypeError, IndexingError, ShapeError, ShardingError

_OURS = (DeviceError, DTypeError, IndexingError, ShapeError, ShardingError)
# What Python raises for an argument that no check foresaw, such as a string for a number.
_PYTHONS = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)
# These run the user's own functions, whose errors must arrive as they are.
_CALL_BACK = ("backward", "gradient", "custom_kernel")

_short = reprlib.Repr()
_short.maxother = 100


def _naming(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(op)
    def named(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except _OURS as error:
            if not str(error).startswith(f"{name}:"):
                error.args = (f"{name}: {error}",)
            raise
        except _PYTHONS as error:
            given = [_short.repr(x) for x in args if not isinstance(x, type)]
            given += [f"{key}={_short.repr(x)}" for key, x in kwargs.items()]
            kind = DTypeError if isinstance(error, TypeError | AttributeError) else ShapeError
            raise kind(f"{name}: cannot take the arguments {', '.join(given)} ({error})") from error

    return named


def name_errors(family: type) -> None:
    """Wraps the public methods that a class defines."""
    for name, member in list(vars(family).items()):
        if name.startswith("_") or name in _CALL_BACK:
            continue
        if isinstance(member, FunctionType):
            setattr(family, name, _naming(name, member))
        elif isinstance(member, classmethod | staticmethod):
            setattr(family, name, type(member)(_naming(name, member.__func__)))
