"""The wrapper around every public `Tensor` method: it applies `autocast`, and improves errors.

It also takes the second names of arguments (`spellings.py`). An error from deep inside `x.mean(5)`
gets the prefix "mean:", and Python's own, such as a TypeError, becomes one of ours that shows the
arguments.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from minitensor.base.settings import this_thread
from minitensor.errors import DeviceError, DTypeError, IndexingError, ShapeError, ShardingError
from minitensor.tensor.autocast import call_casting
from minitensor.tensor.blame import mistake
from minitensor.tensor.spellings import Spellings

_OURS = (DeviceError, DTypeError, IndexingError, ShapeError, ShardingError)
# What Python raises for an argument that no check foresaw, such as a string for a number.
_PYTHONS = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)
# These run the user's own functions, whose errors must arrive as they are.
_CALL_BACK = ("backward", "gradient", "custom_kernel", "sequential")
_READS = ("numpy", "item")  # they take no arguments, and count the references to their tensor
_UNCHANGED = "_arrives_unchanged"  # marks such an error in any other op
_OPERATORS = {f"__{name}__" for name in ("add", "sub", "mul", "truediv", "mod", "pow", "matmul")}


@contextlib.contextmanager
def user_callback() -> Iterator[None]:
    """For the part of an op that runs the user's own function, whose errors arrive as they are."""
    try:
        yield
    except Exception as error:
        vars(error)[_UNCHANGED] = True
        raise


def _dispatching(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    spellings = Spellings(op)

    @functools.wraps(op)
    def named(*args: Any, **kwargs: Any) -> Any:
        if kwargs and spellings.meanings:
            spellings.resolve(name, args, kwargs)
        try:
            if this_thread.autocast is None:
                return op(*args, **kwargs)
            return call_casting(name, op, *args, **kwargs)
        except _OURS as error:
            message = str(error.args[0]) if error.args else ""
            if _UNCHANGED not in vars(error) and not message.startswith(f"{name}:"):
                error.args = (f"{name}: {message}",)
            raise
        except _PYTHONS as error:
            if _UNCHANGED in vars(error) or (wrong := mistake(op, args, kwargs, error)) is None:
                raise
            kind = DTypeError if isinstance(error, TypeError | AttributeError) else ShapeError
            raise kind(f"{name}: {wrong}") from error

    return named


def _casting(op: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(op)
    def operator(a: Any, b: Any) -> Any:
        return op(a, b) if this_thread.autocast is None else call_casting(op.__name__, op, a, b)

    return operator


def wrap_ops(family: type) -> None:
    """Wraps the public methods that a class defines, and the operators that stand for them."""
    for name, member in list(vars(family).items()):
        if name in _OPERATORS and not member.__name__.startswith("_"):
            setattr(family, name, _casting(member))
        elif name.startswith("_") or name in (*_CALL_BACK, *_READS):
            continue
        elif isinstance(member, FunctionType):
            setattr(family, name, _dispatching(name, member))
        elif isinstance(member, classmethod | staticmethod):
            setattr(family, name, type(member)(_dispatching(name, member.__func__)))
