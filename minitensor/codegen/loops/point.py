"""Vectorization: evaluates a kernel's expressions at one point of its loops.

A family writes the loops, and a `Point` gives the body for the counters' values there. If one
counter takes several values at once, the body is vectors, with masks for the lanes past its end:

    before:  y[j] = x[j] + s[i], at i = 3 and 8 lanes from j = 16 on
    after:   y[16:24] = x[16:24] + s[3]
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from minitensor.codegen.loops.axes import exact_stride
from minitensor.codegen.loops.builder import Builder, lane, shuffle, stack
from minitensor.dtype import AddrSpace, DType, dtypes
from minitensor.uop import tensors
from minitensor.uop.index import TRUE, ZERO, both, weighted_sum
from minitensor.uop.node import Shape, UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

LINE_BYTES = 64
_SHUFFLED_STRIDE = 4  # up to here, loading everything in between is cheaper than lane by lane


class _Ramp(NamedTuple):
    """An index that grows by `step` from lane to lane."""

    first: UOp
    step: int


def lane_cost(step: int | None, lanes: int) -> int:
    """Roughly the instructions that one vector load takes, for a stride between its lanes."""
    return abs(step) if step is not None and abs(step) <= _SHUFFLED_STRIDE else lanes


def lanes_below(count: UOp, lanes: int) -> UOp:
    """A mask of the first `count` lanes."""
    if count.vmin >= lanes:
        return TRUE
    return tensors.iota(lanes, dtypes.int32) < count.minimum(lanes).cast(dtypes.int32)


@dataclass(frozen=True)
class Point:
    """Values for the counters and for anything else that is known, such as finished sums.

    If `axis` is set, that counter takes `lanes` consecutive values at once, from its value on.
    Only the lanes in `mask` exist. The first always does, unless `gate` is false: then none does,
    and no memory is touched.
    """

    builder: Builder
    known: Mapping[UOp, UOp] = field(default_factory=dict)
    axis: UOp | None = None
    lanes: int = 1
    mask: UOp = TRUE
    gate: UOp = TRUE

    @property
    def shape(self) -> Shape:
        return () if self.axis is None else (self.lanes,)

    def knowing(self, values: Mapping[UOp, UOp]) -> Point:
        known = {**self.known, **values}
        return Point(self.builder, known, self.axis, self.lanes, self.mask, self.gate)

    def across(self, axis: UOp, lanes: int, mask: UOp = TRUE) -> Point:
        return Point(self.builder, self.known, axis, lanes, mask, self.gate)

    def gated(self, condition: UOp) -> Point:
        return replace(self, gate=both(self.gate, condition))

    def values(self, nodes: Sequence[UOp]) -> list[UOp]:
        """The value of each node. One that is the same in all lanes stays a scalar."""
        found = self._evaluate(nodes)
        return [self._whole(found[node]) for node in nodes]

    def store(self, stores: Sequence[UOp]) -> None:
        store_all([self], stores)

    def _operands(self, stores: Sequence[UOp]) -> list[tuple[UOp | _Ramp, UOp, UOp]]:
        """The index, the value and the gate of each store, computed before the next effect."""
        found = self._evaluate([source for store in stores for source in store.src[1:]])
        values = [self._whole(found[store.src[2]]) for store in stores]
        gates = [self._whole(found[x.src[3]]) if len(x.src) > 3 else TRUE for x in stores]
        self.builder.finish(*values)
        return list(zip((found[store.src[1]] for store in stores), values, gates, strict=True))

    def prefetch(self, memory: Iterable[UOp], counter: UOp, ahead: int) -> None:
        """Asks the cache for what these accesses will touch when `counter` is further on."""
        for access in memory:
            pointer, step = access.src[0], exact_stride(access, counter)
            if step is not None and step != 0 and pointer.arg.space is AddrSpace.GLOBAL:
                index = self._evaluate([access.src[1]])[access.src[1]]
                if isinstance(index, _Ramp) and index.step == 1:
                    for lane_number in range(0, self.lanes, LINE_BYTES // pointer.dtype.itemsize):
                        at = index.first + step * ahead + lane_number
                        self.builder.prefetch(pointer, at, access.op is Ops.STORE)

    def _evaluate(self, roots: Sequence[UOp]) -> dict[UOp, UOp | _Ramp]:
        found: dict[UOp, UOp | _Ramp] = {}
        for node in toposort(roots, self.known.__contains__):
            if node in self.known:
                found[node] = _Ramp(self.known[node], 1) if node is self.axis else self.known[node]
            else:
                found[node] = self._apply(node, [found[source] for source in node.src])
        return found

    def _apply(self, node: UOp, operands: list[UOp | _Ramp]) -> UOp | _Ramp:
        if node.op is Ops.CONTIGUOUS:
            return operands[0]
        if node.op is Ops.LOAD:
            gate = self._whole(operands[2]) if len(operands) > 2 else TRUE
            return self._load(node.src[0], operands[1], both(gate, self.gate))
        if node.op is Ops.AFFINE:
            return self._sum(operands, *node.arg)
        if node.op in (Ops.FLOORDIV, Ops.MOD) and self._is_in_one_period(*operands):
            first = node.with_src(operands[0][0], node.src[1])
            return first if node.op is Ops.FLOORDIV else _Ramp(first, 1)
        values = [self._whole(operand) for operand in operands]
        if node.op is Ops.WHERE and _is_gated_load(*node.src):
            return values[1]
        if node.op is Ops.CHECK and (gate := both(self.gate, self.builder.is_reached)) is not TRUE:
            values[0] = gate.where(values[0], 0)  # a point that does not exist reports nothing
        if not any(value.shape for value in values if value.op is not Ops.POINTER):
            return node.with_src(*values)
        # The index algebra is for scalars. Vectors of indices are ordinary integers.
        wide = _vector_dtype([node, *node.src])
        values = [
            value.cast(wide) if source.dtype is dtypes.index else value
            for source, value in zip(node.src, values, strict=True)
        ]
        dtype = wide if node.dtype is dtypes.index else node.dtype
        if node.op is Ops.CHECK and self.mask is not TRUE:
            values[0] = self.mask.where(values[0], 0)
        return values[0].cast(dtype) if node.op is Ops.CAST else UOp(node.op, dtype, tuple(values))

    def _is_in_one_period(self, index: UOp | _Ramp, divisor: UOp | _Ramp) -> bool:
        """Whether all lanes have the same quotient, as those under one scale have."""
        if not isinstance(index, _Ramp) or index.step != 1 or not isinstance(divisor, UOp):
            return False
        is_whole = divisor.op is Ops.CONST and divisor.arg > 0 and divisor.arg % self.lanes == 0
        return is_whole and index.first % self.lanes is ZERO

    def _sum(self, terms: list[UOp | _Ramp], factors: Sequence[int], constant: int) -> UOp | _Ramp:
        scalars, vectors, step = [], [], 0
        for term, factor in zip(terms, factors, strict=True):
            if isinstance(term, _Ramp):
                scalars.append((term.first, factor))
                step += term.step * factor
            elif term.shape:
                vectors.append(term.cast(dtypes.int64) * factor)
            else:
                scalars.append((term, factor))
        total = weighted_sum(scalars, constant)
        rest = _Ramp(total, step) if step else total
        return sum(vectors, self._whole(rest).cast(dtypes.int64)) if vectors else rest

    def _whole(self, value: UOp | _Ramp) -> UOp:
        if isinstance(value, UOp):
            return value
        dtype = _vector_dtype([value.first, value.first + value.step * self.lanes])
        return tensors.iota(self.lanes, dtype) * value.step + value.first.cast(dtype)

    def _load(self, pointer: UOp, index: UOp | _Ramp, gate: UOp) -> UOp:
        load, lanes = self.builder.load, self.lanes
        if isinstance(index, UOp) and not index.shape and not gate.shape:
            return load(pointer, index, (), gate)
        gate = both(gate, self.mask)
        if isinstance(index, _Ramp) and index.step == 1:
            return load(pointer, index.first, self.shape, gate)
        if isinstance(index, UOp) or gate.shape:
            indices = self._whole(index)
            spread = indices if indices.shape else indices.cast(dtypes.int64).expand(self.shape)
            return load(pointer, spread, self.shape, gate)
        first, step = index
        if abs(step) > _SHUFFLED_STRIDE:
            return stack([load(pointer, first + step * n, (), gate) for n in range(lanes)])
        span, lowest = abs(step) * (lanes - 1) + 1, min(0, step * (lanes - 1))
        width = 1 << (span - 1).bit_length()
        within = both(gate, lanes_below(as_index(span), width))
        block = load(pointer, first + lowest, (width,), within)
        return shuffle(block, block, (step * n - lowest for n in range(lanes)))

    def _store(self, pointer: UOp, index: UOp | _Ramp, value: UOp) -> None:
        store = self.builder.store
        if isinstance(index, UOp) and not index.shape:
            store(pointer, index, lane(value, 0) if value.shape else value)
        elif isinstance(index, _Ramp) and index.step == 1:
            store(pointer, index.first, value.expand(self.shape), self.mask)
        elif isinstance(index, _Ramp) and self.mask is TRUE:
            for n in range(self.lanes):
                element = lane(value, n) if value.shape else value
                store(pointer, index.first + index.step * n, element)
        else:
            store(pointer, self._whole(index), value.expand(self.shape), self.mask)


def _is_gated_load(condition: UOp, yes: UOp, no: UOp) -> bool:
    """Whether a choice is needless, as in padding: a load gives zero where its gate is false."""
    is_zero = no.op is Ops.CONST and no.arg == 0 and math.copysign(1, no.arg) > 0
    return is_zero and yes.op is Ops.LOAD and yes.src[2:] == (condition,)


def store_all(points: Sequence[Point], stores: Sequence[UOp]) -> None:
    """Performs the stores at each point. All loads come first, since an output may be an input."""
    pending = [point._operands(stores) for point in points]
    for point, operands in zip(points, pending, strict=True):
        for _ in point.builder.when(point.gate if stores else TRUE):
            for store, (index, value, gate) in zip(stores, operands, strict=True):
                masked = replace(point, mask=both(point.mask, gate)) if gate.shape else point
                for _ in point.builder.when(TRUE if gate.shape else gate):
                    masked._store(store.src[0], index, value)


def _vector_dtype(nodes: Sequence[UOp]) -> DType:
    """32 bits if every index among the nodes fits, because that takes half the registers."""
    indices = (node for node in nodes if node.dtype is dtypes.index)
    narrow = all(node.vmin > -(1 << 31) and node.vmax < 1 << 31 for node in indices)
    return dtypes.int32 if narrow else dtypes.int64
