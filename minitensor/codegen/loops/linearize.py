"""Linearization: puts a kernel's nodes in order, and says what memory and arguments they need.

Each node goes into the outermost loop that it can be in, which hoists what is invariant:

    before:  END(STORE(y, i, x[i] * sqrt(s[0])), i)
    after:   t = sqrt(s[0]);  for i: y[i] = x[i] * t
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

from minitensor.codegen.loops.builder import MOST_STACK_BYTES
from minitensor.dtype import AddrSpace
from minitensor.errors import CompileError
from minitensor.helpers import round_up
from minitensor.uop.kernel import Interface
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

# What divides all operands of these divides the result.
_KEEP_FACTORS = {
    Ops.AFFINE,
    Ops.ADD,
    Ops.MUL,
    Ops.WHERE,
    Ops.MAX,
    Ops.MIN,
    Ops.MOD,
    Ops.REM,
    Ops.XOR,
}


def linearize(sink: UOp) -> list[UOp]:
    """The nodes in order of execution. A RANGE opens its loop and the END closes it."""
    order = toposort([sink])
    inside: dict[UOp, frozenset[UOp]] = {}  # the loops that must be open around a node
    around: dict[UOp, frozenset[UOp]] = {}  # the same for each loop
    for node in order:
        loops: frozenset[UOp] = frozenset()
        for source in node.src:
            if not inside[source] <= loops:
                loops = loops | inside[source] if loops else inside[source]
        if node.op is Ops.RANGE:
            loops |= {node}
        elif node.op is Ops.END:
            loops = around[node.src[1]] = loops - {node.src[1]}
        inside[node] = loops
    if inside[sink]:
        ids = sorted(counter.arg.id for counter in inside[sink])
        raise CompileError(f"the loops with the ids {ids} are used outside their end()")

    depths: dict[UOp, int] = {}
    for counter in reversed(around):  # an outer loop ends after its inner ones
        if not around[counter] <= depths.keys():
            raise CompileError(f"the loop with the id {counter.arg.id} overlaps another")
        depths[counter] = 1 + max((depths[outer] for outer in around[counter]), default=0)

    bodies: dict[UOp | None, list[UOp]] = defaultdict(list)
    for node in order:
        if node.op is not Ops.RANGE:
            bodies[max(inside[node], key=depths.__getitem__, default=None)].append(node)

    def emit(loop: UOp | None) -> Iterator[UOp]:
        for node in bodies[loop]:
            if node.op is Ops.END:
                yield node.src[1]
                yield from emit(node.src[1])
            yield node

    return list(emit(None))


def fits_int(index: UOp) -> bool:
    return index.vmin > -(1 << 31) and index.vmax < 1 << 31


def alignment(index: UOp) -> int:
    """A power of two that is known to divide an index."""
    known: dict[UOp, int] = {}
    for node in toposort([index], lambda node: node.op not in _KEEP_FACTORS):
        factors = [known.get(source, 1) for source in node.src]
        if node.op is Ops.CONST:
            factors = [int(node.arg)]
        elif node.op is Ops.AFFINE:
            factors = [*map(operator.mul, factors, node.arg.coefficients), node.arg.constant]
        elif node.op is Ops.MUL:
            factors = [math.prod(factors)]
        elif node.op is Ops.WHERE:
            factors = factors[1:]
        is_known = node.op is Ops.CONST or node.op in _KEEP_FACTORS
        known[node] = math.gcd(1 << 32, *factors) if is_known and node.dtype is index.dtype else 1
    return known[index]


def is_on_stack(pointer: UOp) -> bool:
    size = capacity(pointer.shape) * pointer.dtype.itemsize
    return pointer.arg.space is AddrSpace.REG and size <= MOST_STACK_BYTES


def scratch_bytes_of(pointer: UOp) -> int:
    """The room that it takes in scratch memory, in whole cache lines."""
    return round_up(capacity(pointer.shape) * pointer.dtype.itemsize, 64)


def shared_memory(nodes: Sequence[UOp]) -> tuple[dict[int, int], int]:
    """Where each slot of shared memory starts, and the bytes of all. Pointers may share a slot."""
    sizes: dict[int, int] = defaultdict(int)
    for node in nodes:
        if node.op is Ops.POINTER and node.arg.space is AddrSpace.SHARED:
            sizes[node.arg.slot] = max(sizes[node.arg.slot], scratch_bytes_of(node))
    # The most aligned come first, so each is as aligned as its size is.
    slots = sorted(sizes, key=lambda slot: -(sizes[slot] & -sizes[slot]))
    *starts, total = itertools.accumulate((sizes[slot] for slot in slots), initial=0)
    return dict(zip(slots, starts, strict=True)), total


def interface_of(nodes: Sequence[UOp]) -> Interface:
    pointers = (node.arg for node in nodes if node.op is Ops.POINTER)
    variables = {node.arg.name: node.arg.high for node in nodes if node.op is Ops.VAR}
    return Interface(
        tuple(sorted({slot for slot, _, space in pointers if space is AddrSpace.GLOBAL})),
        tuple(sorted(name for name in variables if isinstance(name, int))),
        variables.get("item", -1) + 1,
        shared_memory(nodes)[1],
    )
