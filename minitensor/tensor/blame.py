"""Decides whether a Python error inside an op is due to the caller's arguments.

Ops do not check the type of each argument, so a string for a number ends in some `TypeError`. But
so may a bug of ours, or a closed `sys.stdout`. The caller is blamed only with evidence: a call that
does not fit the op's signature, or an argument that does not fit its annotation.
"""

from __future__ import annotations

import inspect
import numbers
import reprlib
import traceback
import typing
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, Self

import numpy as np

from minitensor.uop.node import UOp

_short = reprlib.Repr()
_short.maxother = 100
_NUMBERS = {int: numbers.Integral, float: numbers.Real, bool: numbers.Integral | np.bool_}
_UNCHECKED = (inspect.Parameter.empty, Any)
# What happens in these follows from a graph that was built, and so from arguments that were taken.
_RUNNING = ("minitensor.engine.", "minitensor.runtime.", "minitensor.backends.")


def _is_operand(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_operand, value))
    return hasattr(value, "_own") or isinstance(value, numbers.Real | np.ndarray | UOp | range)


def _fits(value: Any, hint: Any) -> bool:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if hint in _UNCHECKED:  # ops use it for operands and for shapes
        return _is_operand(value)
    if hint is Self:
        return hasattr(value, "_own")
    if origin in (typing.Union, UnionType):
        return any(_fits(value, choice) for choice in inner)
    if origin in (Sequence, list, tuple):
        items = [x for x in inner if x is not ...]
        return isinstance(value, list | tuple) and all(
            any(_fits(x, item) for item in items) for x in value
        )
    kind = _NUMBERS.get(hint, origin or hint)
    return isinstance(value, kind) if isinstance(kind, type | UnionType) else True


def mistake(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], error: Exception
) -> str | None:
    """What is wrong with the call that raised `error`, or None if the fault lies elsewhere."""
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_globals.get("__name__", "").startswith(_RUNNING) for frame, _ in frames):
        return None
    signature, hints = inspect.signature(op), typing.get_type_hints(op)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as unfit:
        return str(unfit)
    for name, value in given.items():
        parameter = signature.parameters[name]
        if name == "cls" or value is parameter.default:
            continue
        hint = Self if name == "self" else hints.get(name, Any)
        if parameter.kind is parameter.VAR_KEYWORD:
            if hint is Any:  # they are passed on, and Python names the one that is not taken
                unfit_keys = [key for key in value if f"argument {key!r}" in str(error)]
            else:
                unfit_keys = [key for key in value if not _fits(value[key], hint)]
            wrong = [(key, value[key]) for key in unfit_keys]
        else:
            values = value if parameter.kind is parameter.VAR_POSITIONAL else [value]
            wrong = [(name, x) for x in values if not _fits(x, hint)]
        if wrong:
            wanted = str(parameter.annotation).replace("Self", "Tensor")
            needs = "" if hint in _UNCHECKED or name == "self" else f", which needs {wanted}"
            return f"cannot take {_short.repr(wrong[0][1])} for {wrong[0][0]}{needs} ({error})"
    return None
