"""Writes reference.md from the docstrings. `make docs` runs this, and a test checks it is fresh."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import minitensor
from minitensor import Tensor, UOp, amp, device, helpers, nn, parallel
from minitensor.nn import onnx
from minitensor.tensor.core import Core

PAGE = Path(__file__).with_name("reference.md")
PROTOCOLS = ("__array_function__", "__index__", "__str__")
INTRODUCTION = """Generated from the docstrings by `make docs`. [Settings](settings.md) has the
environment's variables, such as `DEV=CUDA` and `CUDA_EMULATE`, with the counters and the errors."""
SINGLETONS = ("Device", "dtypes")


def call(name: str, function: Any) -> str:
    """The signature, without annotations."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return name + str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def entry(name: str, member: Any, level: int = 3) -> Iterator[str]:
    member = getattr(member, "__func__", member)
    text, _, example = (inspect.getdoc(member) or "").partition("\n\n>>> ")
    if not text:
        sys.exit(f"{name} has no docstring")
    yield f"{'#' * level} `{name if isinstance(member, property) else call(name, member)}`"
    yield text
    if example:
        yield f"```python\n>>> {example}\n```"


def members(owner: type, prefix: str, level: int = 3) -> Iterator[str]:
    for name, member in vars(owner).items():
        is_member = isinstance(member, property | classmethod | staticmethod) or callable(member)
        is_public = not name.startswith("_") or (name in PROTOCOLS and owner in Tensor.__mro__)
        if is_public and is_member and (owner in Tensor.__mro__ or member.__doc__):
            yield from entry(f"{prefix}.{name}", member, level)


def module(title: str, names: list[str], source: Any) -> Iterator[str]:
    yield f"## {title}"
    for name in names:
        member = getattr(source, name)
        if inspect.isclass(member) or inspect.isfunction(member):
            yield from entry(name, member)
            yield from members(member, name, 4) if inspect.isclass(member) else ()
        elif name in SINGLETONS:
            yield from (f"### `{name}`", inspect.getdoc(member), *members(type(member), name, 4))


def page() -> str:
    blocks = ["# API reference", INTRODUCTION, "## Tensor"]
    blocks += entry("Tensor", Tensor)
    for family in (Core, *Tensor.__bases__):
        source = sys.modules[family.__module__]
        blocks += [f"## Tensor: {source.__name__.rpartition('.')[2]}", inspect.getdoc(source)]
        blocks += members(family, "Tensor")
    top = [name for name in minitensor.__all__ if name not in ("Tensor", "UOp", "GlobalCounters")]
    blocks += module("minitensor", top, minitensor)
    blocks += entry("UOp.range", UOp.range)
    blocks += module("device", ["is_dtype_supported"], device)
    for source in (nn, nn.optim, nn.state, nn.datasets, onnx, parallel):
        blocks += module(source.__name__.removeprefix("minitensor."), source.__all__, source)
    for source in (amp, helpers):
        only_here = [name for name in source.__all__ if name not in minitensor.__all__]
        blocks += module(source.__name__.removeprefix("minitensor."), only_here, source)
    values = (f"`{name}`" for name in helpers.__all__ if name.isupper())
    blocks += [f"`helpers` also has {', '.join(values)}: see [settings](settings.md)."]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
