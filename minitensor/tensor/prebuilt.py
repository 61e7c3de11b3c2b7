"""Builds a large composite's graph once for each shape, and copies it onto later operands.

Without `TinyJit`, a factorization's hundreds of nodes are made anew in each call, which takes
longer than its kernels. A copy skips the Python that chose them, and the nodes that read no data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from minitensor.base.mesh import Mesh, Sharding
from minitensor.base.settings import Switch
from minitensor.dtype import DType
from minitensor.uop import loops, tensors
from minitensor.uop.node import Shape, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_Builder = TypeVar("_Builder", bound=Callable[..., Any])


class _Operand(NamedTuple):
    shape: Shape
    dtype: DType
    mesh: Mesh


class _Recipe:
    """A graph as a list of nodes: the constants, the operands, the counters and the rest."""

    def __init__(self, build: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        given = [
            tensors.buffer(x.shape, x.dtype, Sharding.replicated(x.mesh))
            if type(x) is _Operand
            else x
            for x in arguments
        ]
        made = build(*given)
        self._gives_one = type(made) is UOp
        order = toposort(roots := [made] if self._gives_one else made)
        operands = [x for x in given if type(x) is UOp]
        counters = [x for x in order if x.op is Ops.COUNTER]
        changing = dict.fromkeys(operands + counters)
        for node in order:  # one that has devices may be given memory, and must not be held
            if node.device is not None or not changing.keys().isdisjoint(node.src):
                changing[node] = None
        self._constants = [x for x in order if x not in changing]
        self._counters = [(x.arg.length, x.arg.reverse) for x in counters]
        place = {node: at for at, node in enumerate([*self._constants, *changing])}
        rest = list(changing)[len(operands) + len(counters) :]
        self._steps = [(x.op, x.dtype, [place[source] for source in x.src], x.arg) for x in rest]
        self._roots = [place[root] for root in roots]

    def on(self, operands: list[UOp]) -> Any:
        nodes = [*self._constants, *operands, *(loops.new_counter(*x) for x in self._counters)]
        node_at = nodes.__getitem__
        for op, dtype, sources, arg in self._steps:
            nodes.append(UOp(op, dtype, tuple(map(node_at, sources)), arg))
        return nodes[self._roots[0]] if self._gives_one else tuple(map(node_at, self._roots))


_recipe = functools.lru_cache(maxsize=64)(_Recipe)


def _is_plain(x: UOp) -> bool:
    return x.device is not None and x.device.shape == (1,) and UOp not in map(type, x.shape)


def prebuilt(build: _Builder) -> _Builder:
    """For a function that gives a node or a tuple of them, from nodes and hashable values.

    It must go by no more than its operands' shapes, dtypes and devices, and make no CHECK, which
    has to know the user's line. For the same reason it runs as it is while something inspects.
    """

    @functools.wraps(build)
    def copied(*arguments: Any) -> Any:
        operands = [x for x in arguments if type(x) is UOp]
        if Switch.on or not all(map(_is_plain, operands)):
            return build(*arguments)
        key = (
            _Operand(x.shape, x.dtype, cast(Mesh, x.device)) if type(x) is UOp else x
            for x in arguments
        )
        return _recipe(build, tuple(key)).on(operands)

    return cast(_Builder, copied)
