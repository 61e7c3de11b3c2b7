"""Composites: functions of nodes that an eager graph holds as one node, until it is compiled.

Without `TinyJit` a step's graph is built, differentiated and looked up anew each time, at a cost
for every node. So a function that is marked `@composite` gives a single COMPOSITE, and `decompose`
calls it only when the cache has no executable:

    before:  COMPOSITE(x, softmax)
    after:   e = exp(x - max(x));  e * (1 / sum(e))

Its gradients are composites too (`autodiff/backward.py`). A graph that is traced, inspected or
sharded has the primitives from the start, so none of those passes needs a rule for this node.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

from minitensor.base.settings import NOOPT, Switch, this_thread
from minitensor.dtype import DType
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import CompositeArg
from minitensor.uop.rewrite import map_graph

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Results = Sequence[tuple[DType, CompositeArg]]

_MOST_SIGNATURES = 256  # for one function
_COMPOSITE, _inspecting = Ops.COMPOSITE, Switch.on
signature = attrgetter("shape", "dtype", "device")


@contextlib.contextmanager
def in_primitives() -> Iterator[None]:
    """Within this block, each composite gives its primitives at once."""
    before, this_thread.decomposes = this_thread.decomposes, True
    try:
        yield
    finally:
        this_thread.decomposes = before


def are_wanted() -> bool:
    """Whether the graph that is being built may have COMPOSITE nodes."""
    state = this_thread
    return state.tracer is None and not (state.decomposes or _inspecting or NOOPT.value)


def are_plain(operands: Sequence[UOp]) -> bool:
    """Whether they have fixed sizes, and lie on one device."""
    meshes = [x.device for x in operands if x.device is not None]
    is_symbolic = any(UOp in map(type, x.shape) for x in operands)
    return len(set(meshes)) == 1 and meshes[0].shape == (1,) and not is_symbolic


def composite(define: _Function, any_sizes: bool = True) -> _Function:
    """Marks a module's function from nodes and hashable keywords to a node or a tuple of them.

    It must go by no more than its keywords and its operands' shapes and dtypes, and make no CHECK,
    which has to know the user's line. A number, a size or an offset that may change comes in an
    operand, since each new keyword is compiled anew. It is also called with symbolic sizes, once
    the engine has seen them change.
    """
    known: dict[object, _Results | None] = {}  # None where it gives its primitives

    def infer(key: object, operands: Sequence[UOp], options: dict[str, Any]) -> _Results | None:
        if not are_plain(operands):
            return None
        made = define(*operands, **options)
        numbered = [(None, made)] if type(made) is UOp else enumerate(made)
        keywords = tuple(options.items())
        if len(known) >= _MOST_SIGNATURES:
            known.clear()
        known[key] = results = [
            (x.dtype, CompositeArg(deferred, keywords, any_sizes, at, x.shape))
            for at, x in numbered
        ]
        return results

    @functools.wraps(define)
    def deferred(*operands: UOp, **options: Any) -> Any:
        if are_wanted():
            key = (*map(signature, operands), *options.items())
            if results := known.get(key) or infer(key, operands, options):
                dtype, arg = results[0]
                if arg.result is None:
                    return UOp(_COMPOSITE, dtype, operands, arg)
                return tuple([UOp(_COMPOSITE, dtype, operands, arg) for dtype, arg in results])
        return define(*operands, **options)

    return cast(_Function, deferred)


def composite_of_fixed_sizes(define: _Function) -> _Function:
    """The same for a function that is written for plain sizes, and is only ever given those."""
    return composite(define, any_sizes=False)


def marked(operands: Sequence[UOp]) -> list[UOp]:
    """A LEAF for each float. No builder looks through one, so its gradient can be collected."""
    return [
        UOp(Ops.LEAF, x.dtype, (x,), at) if x.dtype.kind == "float" else x
        for at, x in enumerate(operands)
    ]


def decompose(
    roots: Sequence[UOp], chosen: Callable[[CompositeArg], bool] = lambda arg: True
) -> list[UOp]:
    """A graph without annotations, with the primitives of these composites in their place."""

    @functools.cache  # the results of one call share its loops
    def call(function: Any, keywords: Any, operands: tuple[UOp, ...]) -> Any:
        return function(*operands, **dict(keywords))

    def replace(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if node.op is not _COMPOSITE or not chosen(node.arg):
            return node.with_src(*sources)
        # A gradient builds the same nodes again, on marked operands, and they must be these.
        operands = sources if node.arg.is_gradient else tuple(marked(sources))
        made = call(node.arg.function, node.arg.keywords, operands)
        value = made if node.arg.result is None else made[node.arg.result]
        value = tensors.shrink(value, (0,) * len(node.shape), node.shape)
        return value if value.device is not None else tensors.copied_to(value, node.device)

    def strip(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        return sources[0] if tensors.is_annotation(node) else node.with_src(*sources)

    with in_primitives():
        for rebuild in (replace, strip):
            new = map_graph(roots, rebuild, lambda node: not node.src)
            roots = [new[root] for root in roots]
    return list(roots)
