"""The table of operators. An operator is a function, and its signature says all that we check.

    @operator("Squeeze", host=True)
    def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor: ...

Positional parameters are the node's inputs, and keyword-only ones its attributes. An attribute
that a later opset made an input, such as `axes`, is passed as that input.

| Annotation | As an input | As an attribute |
|---|---|---|
| `Tensor` | A tensor | |
| `int`, `float`, `bool`, `list[int]`, `list[float]` | Known on the host, or else read | The same |
| `Value` | As it is: a sequence, or perhaps known on the host | |
| `None` | Refused | |
| `str`, `Literal[...]` | | A string; one of these values |
| `DType`, `Array`, `Body` | | A dtype's code; a tensor; a graph |

Three keywords are no attributes. `outputs` gets a bool for each of the node's outputs, which is
false if that is left out. `opset` gets the version, and `read` a function that reads a tensor.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Protocol, TypeAlias, TypeVar

from minitensor.nn.onnx.values import Array, Value

F = TypeVar("F", bound=Callable[..., Any])
Read: TypeAlias = Callable[[Value], Array]

MICROSOFT = "com.microsoft"
OURS = "minitensor"  # nodes that reading a file adds
FIRST_OPSET, LAST_OPSET = 7, 29
READ_INPUTS = (int, float, bool, list[int], list[float])
SUPPLIED = ("outputs", "opset", "read")


class Body(Protocol):
    """A graph that is an attribute. It sees the values of the graphs around it."""

    def __call__(self, *inputs: Value) -> list[Value]: ...

    def takes_vector(self, position: int) -> bool:
        """Whether the file declares that input with one axis."""

    def keeps_going(self) -> bool:
        """Of a `Loop`: whether the condition that it returns is true, or the one that it got."""

    def empty_outputs(self) -> list[Value]:
        """For each output, a stack of none of them, as far as the file declares their type."""


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Any]  # their annotations, without `| None`
    required: frozenset[str]  # the inputs and attributes that a node must have
    least: int  # the inputs with no default, of which some may be None
    variadic: Any  # the annotation of any further inputs, or None
    attributes: dict[str, Any]

    def input_kinds(self, count: int) -> Sequence[Any]:
        return [*self.inputs.values(), *[self.variadic] * (count - len(self.inputs))][:count]


def _without_none(hint: Any) -> Any:
    if hint == Value or typing.get_origin(hint) not in (UnionType, typing.Union):
        return hint
    return next(choice for choice in typing.get_args(hint) if choice is not NoneType)


@dataclass(frozen=True)
class Operator:
    domain: str
    name: str
    function: Callable[..., Any]
    since: int  # the first opset that it stands for
    # The same for arrays on the host, in shape arithmetic. It may give None to decline.
    host: Callable[..., Any] | None
    # Its result may be larger than its inputs, so kernels get a tensor even if the host has it.
    grows: bool
    frozen: tuple[int, ...]  # inputs that are statistics or scales, and so not to be trained
    check: Callable[..., None] | None  # gets the attributes when the file is opened, and may refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.domain, self.name, self.since)

    @functools.cached_property
    def signature(self) -> Signature:
        written = typing.get_type_hints(self.function)
        hints = {name: _without_none(hint) for name, hint in written.items()}
        given = inspect.signature(self.function).parameters.values()
        plain = [x for x in given if x.default is x.empty and x.kind is not x.VAR_POSITIONAL]
        return Signature(
            {x.name: hints[x.name] for x in given if x.kind is x.POSITIONAL_OR_KEYWORD},
            frozenset(x.name for x in plain if written[x.name] == hints[x.name]),
            sum(x.kind is x.POSITIONAL_OR_KEYWORD for x in plain),
            next((hints[x.name] for x in given if x.kind is x.VAR_POSITIONAL), None),
            {x.name: hints[x.name] for x in given if x.kind is x.KEYWORD_ONLY},
        )


OPERATORS: dict[tuple[str, str], list[Operator]] = {}  # by domain and name


def operator(
    name: str,
    since: int = 1,
    domain: str = "",
    host: Callable[..., Any] | bool = False,
    grows: bool = False,
    frozen: tuple[int, ...] = (),
    check: Callable[..., None] | None = None,
) -> Callable[[F], F]:
    """Registers a function. With `host=True`, that same function works on NumPy arrays too."""

    def register(function: F) -> F:
        on_host = (function if host else None) if isinstance(host, bool) else host
        versions = OPERATORS.setdefault((domain, name), [])
        versions.append(Operator(domain, name, function, since, on_host, grows, frozen, check))
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    versions = [x for x in OPERATORS.get((domain, name), []) if x.since <= opset]
    return max(versions, key=lambda x: x.since, default=None)
