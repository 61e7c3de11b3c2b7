"""Computes an unrolled Python loop in segments, once its length has been seen to keep changing.

A loop that runs another number of times each step makes a new graph each step, and no template
covers that. But the graph repeats itself. So it is cut into units, at places that depend only on
the ops nearby, and equal units go together in a few fixed numbers. Any length then has the same few
segments, and those are in the cache:

    a b c a b c a b c a b c d      becomes      a b | c a b c a b | c a b | c d

Nothing fuses across a cut, and each segment is a run of its own. So this is only for graphs that do
not come again: one that does is compiled whole.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minitensor.engine.graph import Graph
from minitensor.helpers import LruCache
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ANNOTATIONS, VIEWS

_FEWEST_ENTRIES = 256
_REACH = 32  # a cut depends on so many nodes before and after it. These counts leave out views
_LONGEST = 128  # for a segment of several units
_UNITS_IN_SEGMENT = (36, 6, 1)
_FEWEST_REPEATS = 3
_LENGTHS_SEEN_ONCE, _MANY_LENGTHS = 2, 8
_RUNS_BEFORE_WHOLE = 48  # by then, cutting has cost about what compiling would
# These are never stored for another segment. Each that needs one has its own copy.
_FLOATING = VIEWS | ANNOTATIONS | {Ops.CUSTOM_KERNEL, Ops.DELAY}
_ADD, _BUFFER, _CALL, _COMPOSITE = Ops.ADD, Ops.BUFFER, Ops.CALL, Ops.COMPOSITE


class Segment(NamedTuple):
    results: list[UOp]  # what later segments read of it
    last_read: list[UOp]  # the earlier results that no later segment reads


@dataclass
class _Outline:
    """Graphs that have the same ops in the same order, whatever their sizes and numbers."""

    runs: int = 0
    # It and the other outlines that repeat the same segment most. Empty if it repeats none.
    kin: list[_Outline] = field(default_factory=list)

    @property
    def keeps_changing(self) -> bool:
        """Whether the loop has had other lengths that did not come again, or many lengths."""
        once = sum(other.runs == 1 for other in self.kin if other is not self)
        return once >= _LENGTHS_SEEN_ONCE or len(self.kin) >= _MANY_LENGTHS


class Segmenter:
    """Remembers large graphs, by hashes, to tell a loop that changes from a model that is deep."""

    def __init__(self) -> None:
        self._outlines: LruCache[int, _Outline] = LruCache(1024)
        self._kin: LruCache[int, list[_Outline]] = LruCache(64)  # by their commonest segment

    def clear(self) -> None:
        self._outlines.clear()
        self._kin.clear()

    def segments(self, graph: Graph, roots: Sequence[UOp]) -> list[Segment]:
        """What to compute, in order, before the rest of the graph. Mostly that is nothing."""
        if len(entries := graph.structure[0]) < _FEWEST_ENTRIES:
            return []
        outline = self._outlines.get(hash(ops := tuple(map(itemgetter(0), entries))), _Outline)
        outline.runs += 1
        is_cut = outline.runs <= _RUNS_BEFORE_WHOLE and outline.keeps_changing
        if not (is_cut or outline.runs == 1) or Ops.LOOP in ops:
            return []
        needs = _needs(graph, roots)
        if not (order := _in_order_of_making(needs)):  # it is all views, or has no devices
            return []
        units = _units(order)
        if outline.runs == 1:
            self._find_kin(outline, Counter(map(itemgetter(0), units)), graph)
        return _with_results(_joined(units), needs) if outline.keeps_changing else []

    def _find_kin(self, outline: _Outline, kinds: Counter[int], graph: Graph) -> None:
        """A loop's iterations read the same weights, where a model's layers each have their own."""
        commonest, repeats = kinds.most_common(1)[0]
        if repeats >= _FEWEST_REPEATS and _shares_weights(graph, repeats):
            outline.kin = self._kin.get(commonest, list)
            outline.kin += [outline] * (len(outline.kin) < _MANY_LENGTHS)


def _shares_weights(graph: Graph, times: int) -> bool:
    """Whether some input that is no scalar is read so often, directly or through views."""
    inputs: dict[int, int] = {}
    reads = Counter[int]()
    for position, (op, _, arg, sources) in enumerate(graph.structure[0]):
        if op is _BUFFER and math.prod(arg.shape) > 1:
            inputs[position] = position
        elif op in VIEWS and sources[0] in inputs:
            inputs[position] = inputs[sources[0]]
        else:
            for source in filter(inputs.__contains__, sources):
                reads[inputs[source]] += 1
    return max(reads.values(), default=0) >= times


def _needs(graph: Graph, roots: Sequence[UOp]) -> dict[UOp | None, list[UOp]]:
    """For each node that may be stored, the nearest such nodes below it. The roots' are at None."""
    below: dict[UOp, list[UOp]] = {}
    needs: dict[UOp | None, list[UOp]] = {}
    for node, position in graph.positions.items():
        if node.memory is not None or type(position) is not int:
            below[node] = []
            continue
        op, sources = node.op, node.src
        is_floating = op in _FLOATING or node.device is None
        if op is _CALL:  # a fused kernel stands in for its body
            is_floating = node.arg.fused is None
            sources = sources[:1] if is_floating else sources[1:]
        found = below[sources[0]] if len(sources) == 1 else [x for s in sources for x in below[s]]
        if is_floating:
            below[node] = found
        else:
            below[node], needs[node] = [node], found
    needs[None] = [x for root in roots for x in below[root]]
    return needs


def _in_order_of_making(needs: dict[UOp | None, list[UOp]]) -> list[UOp]:
    """A sum of many gradients is made at the end, but each addition goes right after its term."""
    places: dict[UOp, int] = {}
    for node, sources in needs.items():
        if node is not None:
            is_moved = node.op is _ADD and sources
            places[node] = max(map(places.__getitem__, sources)) if is_moved else node.serial
    return sorted(sorted(places, key=attrgetter("serial")), key=places.__getitem__)


def _kind(node: UOp) -> object:
    return _named(node.arg.function, node.arg.result) if node.op is _COMPOSITE else node.op


@functools.cache
def _named(function: Callable[..., object], result: int | None) -> int:
    """The same in every process, so that the cuts are too, and the disk has their kernels."""
    return zlib.crc32(f"{function.__name__} {result}".encode())


def _units(order: list[UOp]) -> list[tuple[int, list[UOp]]]:
    """Each has a hash of its ops. They end where a hash of the last few is the least in reach."""
    kinds = list(map(_kind, order))
    hashes = np.array([*map(hash, zip(*(([0] * n + kinds) for n in range(4)), strict=False))])
    around = sliding_window_view(np.pad(hashes, _REACH, "edge"), 2 * _REACH + 1)
    ends = sorted({0, *np.flatnonzero(hashes == around.min(1)).tolist(), len(order)})
    return [(hash(tuple(kinds[a:b])), order[a:b]) for a, b in itertools.pairwise(ends)]


def _joined(units: list[tuple[int, list[UOp]]]) -> list[list[UOp]]:
    pieces: list[list[UOp]] = []
    for _, equal in itertools.groupby(units, itemgetter(0)):
        left = [nodes for _, nodes in equal]
        for count in _UNITS_IN_SEGMENT:
            while len(left) >= count and (count == 1 or count * len(left[0]) <= _LONGEST):
                pieces.append([*itertools.chain(*left[:count])])
                del left[:count]
    return pieces


def _with_results(pieces: list[list[UOp]], needs: dict[UOp | None, list[UOp]]) -> list[Segment]:
    """All but the last piece. That, and whatever a root is, stays for the rest of the graph."""
    last_reader = dict.fromkeys(needs[None], len(pieces))
    segments = [Segment([], []) for _ in range(len(pieces) + 1)]
    for number in reversed(range(len(pieces))):
        for node in reversed(pieces[number]):
            if (reader := last_reader.get(node)) is None:  # it is only in a fused kernel's body
                continue
            if reader > number:
                segments[number].results.append(node)
                segments[reader].last_read.append(node)
            for source in needs[node]:
                last_reader.setdefault(source, number)
    return segments[: len(pieces) - 1]


segmenter = Segmenter()
