"""`sharding_rules`: derives a function's rules from those of the primitives that it is made of.

It traces the function, and propagates each placement of the inputs through the graph. Those that
reach the outputs with no resharding on the way are the rules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minitensor.base.mesh import Partial, Placement, Shard, Sharding, to_mesh
from minitensor.errors import ShardingError
from minitensor.sharding.rules import SUM, R, Row, rows_of
from minitensor.tensor import Tensor
from minitensor.trace.tracer import Tracer
from minitensor.trace.tree import tensors_in
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ANNOTATIONS
from minitensor.uop.rewrite import toposort
from minitensor.uop.tensors import is_zero


@dataclass(frozen=True)
class ShardingRule:
    """Placements along one mesh axis under which a function needs no communication."""

    inputs: tuple[Placement, ...]
    output: Placement | tuple[Placement, ...]  # a tuple if the function returns several tensors

    def __str__(self) -> str:
        outputs = self.output if isinstance(self.output, tuple) else (self.output,)
        return f"{', '.join(map(str, self.inputs))} -> {', '.join(map(str, outputs))}"

    __repr__ = __str__


def sharding_rules(fn: Callable[..., Any], *example_tensors: Tensor) -> list[ShardingRule]:
    """The placements under which `fn` needs no communication. Only the examples' shapes are used.

    Tensors that `fn` captures count as copied. A rule that copies an input is left out where the
    same rule with that input split holds too.

    >>> for rule in sharding_rules(lambda x: x.softmax(-1), Tensor.empty(4, 8)):
    ...     print(rule)
    R -> R
    S(0) -> S(0)
    """
    if not all(isinstance(example, Tensor) for example in example_tensors):
        raise ShardingError(
            "sharding_rules: the examples must be tensors; bind other arguments first"
        )
    meshes = [x.uop.device for x in example_tensors if x.uop.device is not None]
    home = Sharding.replicated(meshes[0] if meshes else to_mesh(None))
    inputs = [tensors.buffer(x.shape, x.dtype, home) for x in example_tensors]
    with Tracer():
        result = fn(*map(Tensor, inputs))
        if not (results := tensors_in(result)):
            raise ShardingError("sharding_rules: fn must return a tensor or a tuple of tensors")
        outputs = [x.uop for x in results]

    choices: list[list[Placement]] = [[R, *map(Shard, range(len(x.shape))), SUM] for x in inputs]
    found: dict[tuple[Placement, ...], tuple[Placement, ...]] = {}
    for given, placed in _search(toposort(outputs), inputs, choices, outputs):
        found.setdefault(given, placed)  # a loop may give several, of which the first splits least
    return [
        ShardingRule(given, placed[0] if isinstance(result, Tensor) else placed)
        for given, placed in found.items()
        if not _is_wasteful(given, found)
    ]


def _search(
    order: Sequence[UOp],
    inputs: Sequence[UOp],
    choices: Sequence[Sequence[Placement]],
    outputs: Sequence[UOp],
) -> Iterator[tuple[tuple[Placement, ...], tuple[Placement, ...]]]:
    """Tries placements one input at a time, and gives a branch up at the first misfit."""
    options = dict(zip(inputs, choices, strict=True))
    rows = {node: rows_of(node) for node in order if node.op not in _NO_ROWS and node.src}
    branches: list[tuple[int, dict[UOp, Placement]]] = [(0, {})]
    while branches:
        start, placed = branches.pop()
        for at in range(start, len(order)):
            node = order[at]
            if node in options:
                branches += [(at + 1, {**placed, node: p}) for p in reversed(options[node])]
                break
            if node.op is Ops.CARRY and placed[node.src[0]] == R:  # it may be split from the start
                splits: list[Placement] = [*map(Shard, range(len(node.shape))), R]
                branches += [(at + 1, {**placed, node: p}) for p in splits]
                break
            if (placement := _placement(node, placed, rows.get(node, ()))) is None:
                break
            placed[node] = placement
        else:
            yield tuple(placed.get(x, R) for x in inputs), tuple(placed[x] for x in outputs)


_SAME_VALUE = (*ANNOTATIONS, Ops.CALL, Ops.DELAY)
_NO_ROWS = (
    *_SAME_VALUE,
    Ops.ANYWHERE,
    Ops.RESHARD,
    Ops.PART,
    Ops.CUSTOM_KERNEL,
    Ops.RESULT,
    Ops.LOOP,
    Ops.CARRY,
    Ops.BIND,
    Ops.AFFINE,
)


def _placement(node: UOp, placed: dict[UOp, Placement], rows: Sequence[Row]) -> Placement | None:
    held = [placed[source] for source in node.src]
    if node.op is Ops.LOOP:  # each carry must come round as it was
        count = node.arg.carries
        rounds = zip(held[1 : 1 + count], held[1 + count :], strict=False)
        return (
            R if all(after in (before, R) and before != SUM for before, after in rounds) else None
        )
    if node.op is Ops.RESULT and (loop := node.src[0]).op is Ops.LOOP:
        at = 1 + node.arg.position + loop.arg.carries * (node.arg.position >= loop.arg.carries)
        each, added = placed[loop.src[at]], len(node.shape) - len(loop.src[at].shape)
        return Shard(each.dim + added) if isinstance(each, Shard) else each
    if node.op in (*_SAME_VALUE, Ops.CARRY):
        return held[0]
    if all(placement == R for placement in held):
        return R
    for row in rows:
        pairs = zip(node.src, held, row.inputs, strict=True)
        if all(have == want or (have == R and _is_free(x, want)) for x, have, want in pairs):
            return row.output
    return None


def _is_free(copied: UOp, wanted: Placement) -> bool:
    """A device can take its slice of a copy, and zero is its own partial sum."""
    return is_zero(copied) if isinstance(wanted, Partial) else True


def _is_wasteful(given: tuple[Placement, ...], found: dict[Any, Any]) -> bool:
    def refines(other: tuple[Placement, ...]) -> bool:
        pairs = zip(given, other, strict=True)
        return all(a == b or (a == R and isinstance(b, Shard)) for a, b in pairs)

    return any(
        other != given and found[other] == found[given] and refines(other) for other in found
    )
