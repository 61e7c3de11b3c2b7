"""Second names for arguments, such as PyTorch's `dim=` for `axis=`.

A function declares one as a keyword-only parameter, so that type checkers, editors and the
reference all see it:

    def sum(self, axis: Axes = None, *, dim: Axes = same_as("axis")): ...

The function's wrapper moves a value from the second name to the first, and the body reads only the
first. A call without keywords never gets here.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from minitensor.errors import DTypeError, OptionError

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _SameAs(tuple[str, ...]):
    def __repr__(self) -> str:
        return self[0] if len(self) == 1 else f"({', '.join(self)})"


def same_as(*names: str) -> Any:
    """The default of a parameter that is another name for one, or for a tuple of several."""
    return _SameAs(names)


class Spellings:
    """The second names that one function declares."""

    def __init__(self, function: Callable[..., Any]) -> None:
        function = inspect.unwrap(function)
        defaults, code = function.__kwdefaults__ or {}, function.__code__
        self.meanings = {name: x for name, x in defaults.items() if isinstance(x, _SameAs)}
        self._positional = code.co_varnames[: code.co_argcount]

    def resolve(self, owner: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Gives the keywords of a call their first names, in place."""
        for second, firsts in self.meanings.items():
            if second not in kwargs:
                continue
            given = kwargs.pop(second)
            values = [given] if len(firsts) == 1 else given
            if not isinstance(values, Sequence) or len(values) != len(firsts):
                raise OptionError(f"{owner}: {second}={given!r:.60} must be {firsts}")
            for first, value in zip(firsts, values, strict=True):
                if first in kwargs or first in self._positional[: len(args)]:
                    raise DTypeError(f"{owner}: {second} and {first} mean the same; give only one")
                kwargs[first] = value


def with_spellings(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a method that declares second names. Those of `Tensor` and of layers have it already."""
    spellings = Spellings(method)

    @functools.wraps(method)
    def resolved(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        spellings.resolve(type(args[0]).__name__, args, kwargs)
        return method(*args, **kwargs)

    return resolved
