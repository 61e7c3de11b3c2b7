"""Makes the kernels for many like pieces of work one kernel, and their launches one launch.

Kernels are equal only if their constants are. So where many nodes differ in just a number or the
start of a slice, that becomes a variable with a fixed value:

    before:  x[0] * 0.5,  x[1] * 0.25, ...        a kernel to compile for each
    after:   x[i] * c for (i, c) in (0, 0.5), (1, 0.25), ...

Steps of one kernel that do not depend on each other then become the instances of one step.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter

from minitensor.base.settings import NOOPT
from minitensor.dtype import dtypes
from minitensor.schedule.copies import MANY
from minitensor.schedule.loops import Scopes
from minitensor.schedule.steps import Step, devices_of, nbytes
from minitensor.uop.index import terms_of
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import Dim, UOp, as_index
from minitensor.uop.numbers import bits_of, number_variable
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS
from minitensor.uop.records import Copies, Fixed, Symbol
from minitensor.uop.rewrite import map_graph, toposort

# These are as fast with any operand, unlike a power or a division of integers.
_TAKE_ANY_NUMBER = COMPARISONS | {Ops.ADD, Ops.SUB, Ops.MUL, Ops.DIV, Ops.MAX, Ops.MIN}
_TAKE_ANY_NUMBER |= {Ops.WHERE, Ops.ON}
_MANY_NUMBERS = 48  # more than the coefficients of a special function
_MOST_HELD_BYTES = 4 << 20  # of the temporaries that a merged step needs at once


def _fixed(value: int, low: int, high: int) -> UOp:
    return UOp(Ops.VAR, dtypes.index, (), Symbol(Fixed(value), low, high))


def _constants(node: UOp) -> Iterator[tuple[Hashable, int, Hashable]]:
    """For each of the node's numbers or starts: its role, its position in the node, and itself."""
    if node.op in (Ops.SHRINK, Ops.UPDATE):
        for axis, start in enumerate(node.arg.starts):
            constant = start if isinstance(start, int) else terms_of(start)[1]
            yield (node.op, node.shape, node.src[-1].shape, axis), axis, constant
    elif node.op in _TAKE_ANY_NUMBER and node.device is not None:
        for at, x in enumerate(node.src):
            if x.op is Ops.CONST and x.dtype not in (dtypes.bool, dtypes.index):
                yield (node.op, x.dtype, at), at, x


def share_kernels(sink: UOp) -> UOp:
    values: dict[Hashable, set[Hashable]] = defaultdict(set)
    for node in () if NOOPT else toposort([sink]):
        for role, _, constant in _constants(node):
            values[role].add(constant)
    numbers: set[Hashable] = set()
    starts: dict[Hashable, tuple[int, int, int]] = {}  # a common factor, and the bounds
    for role, found in values.items():
        offsets = [x for x in found if isinstance(x, int)]
        if len(offsets) > MANY:
            unit = math.gcd(*offsets)  # which keeps what is known of their alignment
            starts[role] = unit, min(offsets) // unit, max(offsets) // unit
        elif len(found) > _MANY_NUMBERS:
            numbers.add(role)

    def rebuild(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        operands, arg = list(sources), node.arg
        for role, at, constant in _constants(node):
            if role in numbers:
                operands[at] = number_variable(Fixed(bits_of(sources[at])), sources[at].dtype)
            elif role in starts and isinstance(constant, int):
                unit, low, high = starts[role]
                moved: list[Dim] = list(arg.starts)
                moved[at] = (
                    as_index(moved[at]) - constant + _fixed(constant // unit, low, high) * unit
                )
                arg = arg._replace(starts=tuple(moved))
        return node.with_src(*operands) if arg is node.arg else node.rebuilt(tuple(operands), arg)

    return map_graph([sink], rebuild, lambda node: False)[sink] if numbers or starts else sink


def merge_instances(steps: list[Step], outputs: Collection[UOp], scopes: Scopes) -> list[Step]:
    """Steps at one depth of the graph are independent, and merging them can close no cycle."""
    counts = Counter(step.call for step in steps if isinstance(step.call, Kernel))
    if NOOPT or max(counts.values(), default=0) <= MANY:
        return steps
    writer = {value: step for step in steps for value in step.writes}
    needs = {x: {writer[value] for value in x.reads if value in writer} | x.follows for x in steps}
    depth: dict[Step, int] = {}
    for step in TopologicalSorter(needs).static_order():
        depth[step] = 1 + max((depth[earlier] for earlier in needs.get(step, ())), default=0)

    groups: dict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        if isinstance(step.call, Kernel) and step.call.kind is not KernelKind.CUSTOM:
            value = step.writes[0]
            groups[step.call, devices_of(value), scopes[value], depth[step]].append(step)
    # The sources and the results of a COPY are all alive at once in any case.
    free = {
        *outputs,
        *(x for step in steps if isinstance(step.call, Copies) for x in step.arguments),
    }
    merged: dict[Step, Step] = {}
    for group in groups.values():
        used = {value for step in group for value in (*step.reads, *step.writes)}
        held = sum(nbytes(value) for value in used if value in writer and value not in free)
        if len(group) > MANY and held <= _MOST_HELD_BYTES:
            merged.update(dict.fromkeys(group, _as_one(group)))
    steps = list(dict.fromkeys(merged.get(step, step) for step in steps))
    for step in steps:
        step.follows = {merged.get(earlier, earlier) for earlier in step.follows}
    return steps


def _as_one(group: Sequence[Step]) -> Step:
    readers = Counter(value for step in group for value in step.reads)
    return replace(
        group[0],
        arguments=tuple(value for step in group for value in step.arguments),
        writes=tuple(value for step in group for value in step.writes),
        variables=tuple(variable for step in group for variable in step.variables),
        seeds={output: seed for step in group for output, seed in step.seeds.items()},
        may_overwrite={
            output: tuple(victim for victim in victims if readers[victim] == 1)
            for step in group
            for output, victims in step.may_overwrite.items()
        },
        follows={earlier for step in group for earlier in step.follows},
        nodes=tuple(node for step in group for node in step.nodes),
        instances=len(group),
    )
