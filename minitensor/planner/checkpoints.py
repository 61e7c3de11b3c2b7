"""Chooses which segments to compute again: the least time for each amount of memory that is saved.

The cuts of the forward pass make a chain of stages, which a solution of the solver prices. The
backward pass takes the segments from last to first. While it is in one, memory holds all of that
segment, and what the earlier ones have kept:

    peak(i) = max(all of i..j,  kept by i..j + peak(j))

Dynamic programming over the cuts gives every choice that no other beats in both time and memory.
"""

from __future__ import annotations

import bisect
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitensor.planner.segments import ForwardPass, Segment
from minitensor.planner.solver import Recomputable
from minitensor.planner.step_graph import StepGraph, is_loop_output, operands
from minitensor.planner.strategies import Cluster, Clusters, Strategy, sizes_of
from minitensor.sharding.costs import CostModel
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops

_MOST_CUTS = 128
_DISTINCT = 1.005  # of two peaks that are closer than this, only the faster choice is followed
_IN_FLIGHT = 2  # gradients in a stage's backward pass, each as large as its largest value


class _Way(enum.IntEnum):
    """What the backward pass does with the stages between two cuts."""

    KEEP = 0
    AGAIN = 1
    LOOPS_AGAIN = 2


class Choice(NamedTuple):
    segments: tuple[Segment, ...]
    share: float  # of the forward pass's time, that is spent again
    dropped: float  # bytes that no longer last from the forward pass to the backward pass


class _Front(NamedTuple):
    """The choices for the stages from one cut on, by rising peak and so by falling time."""

    peaks: NDArray[Any]
    seconds: NDArray[Any]
    ways: NDArray[Any]  # for the first segment
    ends: NDArray[Any]  # the cut at which that ends
    rests: NDArray[Any]  # the choice in that cut's front


class _Figures:
    """For each node of the forward pass, by its position, on the busiest device."""

    def __init__(
        self,
        forward: ForwardPass,
        step: StepGraph,
        clusters: Clusters,
        chosen: Mapping[Cluster, Strategy],
        costs: CostModel,
    ) -> None:
        count, position = len(forward.order), forward.position
        self.seconds, self.held, self.size, self.largest = np.zeros((4, count))
        self.loop_seconds, self.residuals = np.zeros((2, count))  # of those, in loops' bodies
        sent = set()
        for cluster in clusters.all:
            node, strategy = cluster.node, chosen[cluster]
            if node not in position and is_loop_output(node):  # a stack for the backward loop
                if (value := step.reads(node)[0]) in position:
                    self.held[position[value]] += strategy.held
                    self.residuals[position[value]] += strategy.held * (value.op is not Ops.CARRY)
            elif node in position and forward.is_droppable(node):
                seconds, held = strategy.seconds, strategy.held
                for port, need in zip(cluster.ports, strategy.needs, strict=True):
                    if (port.value, need) not in sent:
                        sent.add((port.value, need))
                        sizes, itemsize = sizes_of(port.value), port.value.dtype.itemsize
                        given = chosen[port.cluster].gives[port.result]
                        moving = costs.reshard(sizes, itemsize, given, need, port.cluster.cover)
                        seconds += moving * port.cluster.runs
                        held += costs.local(sizes, need) * itemsize * (port.is_kept and moving > 0)
                self.seconds[position[node]] += seconds
                self.loop_seconds[position[node]] += seconds * step.is_in_loop(node)
                self.held[position[node]] += held
                self.largest[position[node]] = strategy.largest

        shares: dict[UOp, float] = {}  # of its elements that a device has
        for at, node in enumerate(forward.order):
            elements = max(capacity(node.shape), 1)
            if node in clusters.of and node.op is not Ops.CUSTOM_KERNEL:
                cluster, result = clusters.of[node]
                local = costs.local(sizes_of(node), chosen[cluster].gives[result])
                shares[node] = min(local / elements, 1)
            else:
                shares[node] = min(shares.get(x, 1) for x in operands(node))
            self.size[at] = shares[node] * elements * node.dtype.itemsize
        for at in map(position.__getitem__, forward.inputs_of_loops()):
            self.residuals[at] -= self.size[at] * (not self.held[at])  # kept in their place


class Checkpoints:
    """The ways to save memory in a step that is sharded as `chosen` says."""

    def __init__(
        self,
        forward: ForwardPass,
        step: StepGraph,
        clusters: Clusters,
        chosen: Mapping[Cluster, Strategy],
        costs: CostModel,
    ) -> None:
        figures = _Figures(forward, step, clusters, chosen, costs)
        crossing = {
            at: [forward.position[x] for x in alive]
            for at, alive in forward.cuts().items()
            if 0 < at < len(forward.order) and forward.order[at - 1] in clusters.of
        }
        self._cuts = cuts = [0, *_narrowest(crossing, figures.size), len(forward.order)]

        def between(values: NDArray[Any]) -> NDArray[Any]:
            """The sums from each cut to each other."""
            before = np.concatenate([[0], np.cumsum(values)])[cuts]
            return np.asarray(before - before[:, None])

        held, none = between(figures.held), np.zeros((len(cuts), len(cuts)))
        handed_on, not_held = none.copy(), none.copy()
        for end, cut in enumerate(cuts):
            for at in crossing.get(cut, ()):
                starts = slice(bisect.bisect_right(cuts, at))
                handed_on[starts, end] += figures.size[at]
                not_held[starts, end] += figures.size[at] * (not figures.held[at])
        # By way, first cut and last cut.
        self._kept = np.stack(
            [held + not_held, handed_on, held + not_held - between(figures.residuals)]
        )
        self._seconds = np.stack([none, between(figures.seconds), between(figures.loop_seconds)])
        in_flight = _IN_FLIGHT * np.maximum.reduceat(np.append(figures.largest, 0), [0, *cuts[:-1]])
        whole = np.maximum.accumulate(np.triu(held + in_flight, 1), 1)
        lean = np.maximum.accumulate(np.triu(self._kept[_Way.LOOPS_AGAIN] + in_flight, 1), 1)
        self._inside = np.stack([whole, whole, lean])
        self._held, self._forward_seconds = held[0, -1], figures.seconds.sum()

        self._fronts = {len(cuts) - 1: _Front(*np.zeros((5, 1)))}
        for start in reversed(range(len(cuts) - 1)):
            self._fronts[start] = self._front(start)

    def _front(self, start: int) -> _Front:
        later = range(start + 1, len(self._cuts))
        fronts = [self._fronts[end] for end in later]
        ends = np.repeat(later, [len(front.peaks) for front in fronts])
        rests = np.concatenate([np.arange(len(front.peaks)) for front in fronts])
        peaks = self._kept[:, start, ends] + np.concatenate([front.peaks for front in fronts])
        peaks = np.maximum(peaks, self._inside[:, start, ends]).ravel()
        seconds = self._seconds[:, start, ends] + np.concatenate([x.seconds for x in fronts])
        seconds = seconds.ravel()
        # Among equals the first wins, which keeps rather than computes again.
        order = np.lexsort((seconds, np.floor(np.log(peaks + 1) / np.log(_DISTINCT))))
        fastest = np.minimum.accumulate(seconds[order])
        best = order[np.diff(fastest, prepend=np.inf) < 0]
        ways, at = np.divmod(best, len(ends))
        return _Front(peaks[best], seconds[best], ways, ends[at], rests[at])

    def offer(self) -> Recomputable | None:
        """What the most recomputation saves and costs, if it saves anything."""
        peaks, seconds = self._fronts[0][:2]
        if len(peaks) == 1:
            return None
        saved = peaks[-1] - peaks[0]
        return Recomputable(min(saved / self._held, 1), seconds[0] / saved)

    def saving(self, size: float) -> Choice:
        """The fastest choice that lowers the peak by so many bytes, or else by the most."""
        peaks, seconds = self._fronts[0][:2]
        at = max(int(np.searchsorted(peaks, peaks[-1] - size, "right")) - 1, 0)
        share = float(seconds[at] and seconds[at] / self._forward_seconds)
        segments, start, kept = [], 0, 0.0
        while start < len(self._cuts) - 1:
            way, end, at = (int(column[at]) for column in self._fronts[start][2:])
            if way != _Way.KEEP:
                in_loops = way == _Way.LOOPS_AGAIN
                segments.append(Segment(self._cuts[start], self._cuts[end], in_loops))
            start, kept = end, kept + self._kept[way, start, end]
        return Choice(tuple(segments), share, float(self._held - kept))


def _narrowest(crossing: Mapping[int, Sequence[int]], sizes: NDArray[Any]) -> list[int]:
    """Of each few neighbouring cuts, the one that the fewest bytes cross."""
    neighbours = np.array_split(np.array(list(crossing), int), _MOST_CUTS)
    return [
        min(few.tolist(), key=lambda cut: sizes[list(crossing[cut])].sum())
        for few in neighbours
        if len(few)
    ]
