"""Prepares loops for scheduling, and says which loop each value is computed in.

A counter becomes a variable of the body's kernels, and every output becomes a carry:

    before:  LOOP(i, c, c + SLICE(xs, i), y), with y stacked
    after:   LOOP(i, s, c, UPDATE(s, y, at i), c + SHRINK(xs, at i)), where s starts out empty

Since the write is in place, `y` goes straight into its stack. `loop_steps.py` orders the bodies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.uop import tensors
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.records import CarryArg, Collect, CounterArg, SliceArg, Symbol
from minitensor.uop.rewrite import graph_rewrite, map_symbols, toposort


def is_counter(node: UOp) -> bool:
    return node.op is Ops.VAR and isinstance(node.arg.name, CounterArg)


def is_stack_write(node: UOp) -> bool:
    """Whether it puts a value into a stack, which nothing reads until the loop is over."""
    return node.op is Ops.UPDATE and node.src[0].op is Ops.CARRY and node.src[0].arg.is_stack


def counter_as_variable(node: UOp) -> UOp:
    # With only one value it would fold to a constant, and what uses it would leave the loop.
    return UOp(Ops.VAR, node.dtype, (), Symbol(node.arg, 0, max(node.vmax, 1)))


def slice_as_view(node: UOp) -> UOp:
    stack, counter = node.src
    box = SliceArg((counter, *[0] * len(node.shape)), (1, *node.shape))
    return UOp(Ops.SHRINK, node.dtype, (stack,), box).reshape(node.shape)


def _on_devices_of(like: UOp, value: UOp) -> UOp:
    return UOp(Ops.ON, value.dtype, (value,), like.device)


def _as_carry(loop: Loop, position: int) -> tuple[UOp, UOp]:
    """The carry that one of a loop's results is the last value of, and its next value."""
    if position < len(loop.carries):
        return loop.carries[position], loop.nexts[position]
    collect, y = loop.outputs[position - len(loop.carries)]
    if collect is Collect.SUM:
        initial = _on_devices_of(y, UOp.const(0, y.dtype)).expand(y.shape)
    else:
        shape = (loop.counter.arg.name.length, *y.shape)
        initial = _on_devices_of(y, tensors.empty(shape, y.dtype))
    arg = CarryArg(
        -position - 1, Sharding.replicated(to_mesh(y.device)), collect is not Collect.SUM
    )
    carry = UOp(Ops.CARRY, y.dtype, (initial, loop.counter), arg)
    if collect is Collect.SUM:
        return carry, carry + y
    starts = tensors.replaced((0,) * len(carry.shape), 0, loop.counter)
    return carry, tensors.update(carry, y.reshape((1, *y.shape)), starts, [1] * len(starts))


def _results_as_carries(node: UOp) -> list[UOp | None]:
    """What replaces each of a loop's results, if anything does."""
    loop = Loop.of(node)
    pairs = [_as_carry(loop, position) for position in range(len(loop.roots))]
    runs = [x for x in pairs if 0 not in x[0].shape and loop.counter.arg.name.length != 0]
    if not loop.outputs and len(runs) == len(pairs):
        return [None] * len(pairs)
    # Stacks come first, so that a carry is saved before the step that could overwrite it.
    nexts = dict(sorted(runs, key=lambda x: not x[0].arg.is_stack))
    plain = Loop(loop.counter, tuple(nexts), tuple(nexts.values())).node()
    last = {x: tensors.result(plain, at, x, x.device) for at, x in enumerate(nexts)}
    return [last.get(carry, carry.src[0]) for carry, _ in pairs]


def outputs_as_carries(ctx: dict[UOp, list[UOp | None]], result: UOp, node: UOp) -> UOp | None:
    if node not in ctx:
        ctx[node] = _results_as_carries(node)
    replacement: UOp | None = ctx[node][result.arg.position]
    return replacement


def copy_other_carries(node: UOp) -> UOp:
    """In `a, b = b, a`, neither may be read once the other has been replaced."""
    loop = Loop.of(node)
    carries = set(loop.carries)
    nexts = [
        x.contiguous() if x in carries and x is not own else x
        for own, x in zip(loop.carries, loop.nexts, strict=True)
    ]
    return node.with_src(loop.counter, *loop.carries, *nexts)


_lower = PatternMatcher(
    [
        (UPat(Ops.COUNTER, name="node"), counter_as_variable),
        (UPat(Ops.SLICE, name="node"), slice_as_view),
        (UPat(Ops.RESULT, src=(UPat(Ops.LOOP, name="node"),), name="result"), outputs_as_carries),
    ]
)


def lower_loops(sink: UOp) -> UOp:
    if not any(node.op is Ops.LOOP for node in toposort([sink])):
        return sink
    return graph_rewrite(sink, _lower, {}, name="lower loops")


class Scope(NamedTuple):
    """The body of a loop, or with no counter all that is outside every loop."""

    counter: UOp | None
    depth: int


OUTSIDE = Scope(None, 0)


class Scopes(dict[UOp, Scope]):
    """The innermost loop that each node changes with."""

    def __init__(self, roots: Sequence[UOp]) -> None:
        order = toposort(roots)
        loops = [node for node in order if node.op is Ops.LOOP]
        counters: dict[UOp, set[UOp]] = {}
        for node in order if loops else ():
            symbols = [node] if node.op is Ops.VAR else []
            map_symbols(None if symbols else node.arg, symbols.append)
            found = set(filter(is_counter, toposort(symbols)))
            found.update(*(counters[source] for source in node.src))
            counters[node] = found - {node.src[0]} if node.op is Ops.LOOP else found
        depths: dict[UOp, int] = {}
        for loop in reversed(loops):
            depths[loop.src[0]] = 1 + max((depths[x] for x in counters[loop]), default=0)
        for node, found in counters.items():
            if found:
                self[node] = Scope(
                    innermost := max(found, key=depths.__getitem__), depths[innermost]
                )

    def __missing__(self, node: UOp) -> Scope:
        return OUTSIDE

    def repeats(self, node: UOp, source: UOp) -> bool:
        """Whether a node reads the same elements of a source in many iterations."""
        deeper = self[node].depth - self[source].depth
        if deeper <= 0 or node.op in (Ops.DOT, Ops.ATTENTION):  # they say what is stored for them
            return False
        return deeper > 1 or node.op is not Ops.SHRINK
