"""Analyses a kernel's loops (extents, strides, cost), and splits and merges them.

`normalise` splits a counter that is divided, so that accesses have plain strides:

    before:  for i < 24: y[i] = x[i % 6]
    after:   for h < 4, l < 6: y[6 * h + l] = x[l]

It then merges counters that always step together, so that loops are few and long.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from minitensor.uop.index import ZERO, exact_quotient, footprint, is_dense, strides_in
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import Dim, UOp, as_dim, as_index, capacity, upper, volume
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COSTLY, ELEMENTWISE
from minitensor.uop.rewrite import substitute, toposort


def extent(counter: UOp) -> Dim:
    return as_dim(counter.src[0])


def count(counters: Iterable[UOp]) -> int:
    """The most iterations that these loops make together."""
    return capacity([counter.src[0] for counter in counters])


def iterations(counters: Iterable[UOp]) -> Dim:
    """The iterations that they really make."""
    return volume(map(extent, counters))


def counters_in(*expressions: UOp) -> set[UOp]:
    return {node for node in toposort(expressions) if node.op is Ops.RANGE}


def accesses(*expressions: UOp) -> list[UOp]:
    return [node for node in toposort(expressions) if node.op in (Ops.LOAD, Ops.STORE)]


def exact_stride(access: UOp, counter: UOp) -> Dim | None:
    """How far a load or store moves when the counter steps; None if that varies."""
    strides = strides_in(access.src[1])
    others = [term for term in strides if term.op is not Ops.RANGE]
    return None if others and counter in counters_in(*others) else strides.get(counter, 0)


def stride(access: UOp, counter: UOp) -> int | None:
    """The same, with a dense stride at its bound: enough to choose a config by."""
    step = exact_stride(access, counter)
    return max(step.vmin, step.vmax, key=abs) if isinstance(step, UOp) else step


def by_stride(counters: Iterable[UOp], among: Sequence[UOp]) -> list[UOp]:
    """The counters from outermost to innermost in memory. Earlier accesses decide first."""

    def strides(counter: UOp) -> list[int]:
        return [abs(stride(access, counter) or 0) for access in among]

    return sorted(counters, key=strides, reverse=True)


def instructions(nodes: Iterable[UOp]) -> int:
    """Roughly what the arithmetic among these nodes costs."""
    return sum(16 if node.op in COSTLY else 1 for node in nodes if node.op in ELEMENTWISE)


def operations(kernel: Kernel) -> Dim:
    """The arithmetic that a kernel does, for `GlobalCounters`. A multiply-add counts two."""

    def count(counters: Iterable[UOp]) -> Dim:
        return footprint(map(extent, counters))

    loops: dict[UOp, frozenset[UOp]] = {}
    total: Dim = 0
    for node in () if kernel.is_rare else toposort(kernel.stores):
        inside = frozenset().union(*(loops[source] for source in node.src))
        if node.op is Ops.ACCUMULATE:
            total += len(node.src) * count(kernel.rows + kernel.columns)
            inside -= set(kernel.columns)
        elif node.op is Ops.ATTENTION:  # two products forward, and five backward
            pairs = count(kernel.rows + kernel.columns[:2]) // (2 if node.arg.causal else 1)
            widths = sum(count([column]) for column in kernel.columns[2:])
            total += (5 if node.arg.backward else 2) * pairs * widths
        elif node.op is Ops.END:
            inside -= {node.src[1]}
        elif node.op in ELEMENTWISE and node.dtype.name != "index":
            total += count(inside)
        loops[node] = inside | {node} if node.op is Ops.RANGE else inside
    return total


def normalise(kernel: Kernel) -> Kernel:
    """Splits counters that are divided, then merges those that always step together."""
    while (changed := _split_one(kernel)) is not None:
        kernel = changed
    return merged(kernel)


def merged(kernel: Kernel) -> Kernel:
    while (changed := _merge_two(kernel)) is not None:
        kernel = changed
    return kernel


def _fresh(kernel: Kernel, size: Dim, nth: int = 0) -> UOp:
    return UOp.range(size, max(c.arg.id for c in kernel.rows + kernel.columns) + 1 + nth)


def _replaced(kernel: Kernel, changes: dict[UOp, tuple[UOp, list[UOp]]]) -> Kernel:
    """`changes` gives, for a counter, its new value and the counters that take its place."""
    rows, columns = (
        tuple(new for old in loops for new in (changes[old][1] if old in changes else [old]))
        for loops in (kernel.rows, kernel.columns)
    )
    stores = substitute(kernel.stores, {old: value for old, (value, _) in changes.items()})
    return dataclasses.replace(kernel, rows=rows, columns=columns, stores=stores)


def _is_exact(size: Dim) -> bool:
    """Whether memory has room for just this size, and not for a Variable's bound."""
    return isinstance(size, int) or is_dense(size)


def _split_one(kernel: Kernel) -> Kernel | None:
    for node in toposort(kernel.stores):
        divides = node.op in (Ops.FLOORDIV, Ops.MOD) and node.dtype.name == "index"
        if not divides or not _is_exact(divisor := as_dim(node.src[1])):
            continue
        strides = strides_in(node.src[0])
        for counter in kernel.rows + kernel.columns:
            if counter not in strides or not _is_exact(size := extent(counter)):
                continue
            step = strides[counter]
            inner = exact_quotient(divisor, -step if as_index(step).vmin < 0 else step)
            outer = None if inner is None else exact_quotient(size, inner)
            if inner is not None and outer is not None and min(upper(inner), upper(outer)) > 1:
                high, low = _fresh(kernel, outer), _fresh(kernel, inner, 1)
                return _replaced(kernel, {counter: (high * inner + low, [high, low])})
    return None


def _merge_two(kernel: Kernel) -> Kernel | None:
    uses: dict[UOp, dict[UOp, Dim]] = defaultdict(dict)  # each counter's stride in every index
    for node in toposort(kernel.stores):
        if node.op is not Ops.AFFINE and not (node.op is Ops.MUL and is_dense(node.src[0])):
            for index in (source for source in node.src if source.dtype.name == "index"):
                for term, step in strides_in(index).items():
                    uses[term][index] = step
    ordered = kernel.kind is KernelKind.SERIAL
    for loops in (kernel.rows, () if ordered else kernel.columns):
        known = [counter for counter in loops if _is_exact(extent(counter))]
        for outer, inner in itertools.permutations(known, 2):
            size = footprint([extent(inner)])
            if uses[outer] == {use: step * size for use, step in uses[inner].items()}:
                both = _fresh(kernel, iterations([outer, inner]))
                return _replaced(kernel, {outer: (ZERO, []), inner: (both, [both])})
    return None
