"""The solver: picks a strategy for each cluster, for the fastest step within a memory budget.

It is an integer linear program. A variable says whether a cluster has a strategy. For each port,
further variables pair the placement that is given with the one that is needed, and carry the cost
of resharding. As in a transport problem, that keeps the relaxation close to whole numbers.

A small step is solved in one piece. In a large one repeated layers are tied into classes, and the
mesh axes are solved in turn, each exactly while the others stay as they are.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minitensor.planner.ilp import IntegerProgram
from minitensor.planner.strategies import Cluster, Port, Strategy, sizes_of
from minitensor.sharding.costs import CostModel, Placements

_MOST_PAIRS = 8000  # variables in one program
_EXACT, _CLOSE = 1e-4, 5e-3  # gaps to the optimum, for a small step and a large one
_MOST_SWEEPS = 3
_EXCESS_COST = 1000  # of memory above the budget, against time, each over the least there could be

Options = Mapping[int, Sequence[int]]  # for each class of clusters, some of its strategies


class Recomputable(NamedTuple):
    """Recomputation as the solver sees it: another way to save memory, at a price."""

    share: float  # of the activations' bytes, that it can save
    price: float  # seconds for each byte


class Budget(NamedTuple):
    size: float  # bytes
    recomputable: Recomputable | None = None


class Solution(NamedTuple):
    chosen: dict[Cluster, Strategy]
    seconds: float
    memory: float  # bytes: an estimate, which ranks plans
    recomputed: float  # bytes of those, that are left to recomputation to save


class _Outcome(NamedTuple):
    cost: float
    picks: dict[int, int]
    seconds: float
    memory: float
    recomputed: float


# Placements are numbered in these, since a program looks up each many times.
class _Edge(NamedTuple):
    source: int  # a class of clusters
    gives: tuple[int, ...]  # by the source's strategy
    user: int
    needs: tuple[int, ...]  # by the user's strategy


@dataclass
class _Value:
    """Results that are alike and read alike. One resharding serves all the edges that need it."""

    port: Port
    edges: list[_Edge]
    is_kept: bool
    count: int = 0


def _pair_count(
    clusters: Sequence[Cluster], colours: Mapping[Cluster, int], axes: int = 1
) -> float:
    """The variables for all ports: along all mesh axes, or along one of so many."""
    edges = {
        (colours[cluster], at, colours[port.cluster]): len(cluster.strategies)
        * len(port.cluster.strategies)
        for cluster in clusters
        for at, port in enumerate(cluster.ports)
    }
    return sum(math.pow(pairs, 1 / axes) for pairs in edges.values())


def _classes(clusters: Sequence[Cluster], axes: int) -> dict[Cluster, int]:
    """Colour refinement: tells clusters apart by wider surroundings while the program has room."""
    apart = {cluster: at for at, cluster in enumerate(clusters)}
    if _pair_count(clusters, apart, axes) <= _MOST_PAIRS:
        return apart
    colours = {cluster: cluster.kind for cluster in clusters}
    for turn in itertools.count():
        users = defaultdict(list)
        for cluster in clusters:
            for at, port in enumerate(cluster.ports):
                users[port.cluster].append((colours[cluster], at))
        numbers: dict[object, int] = {}
        views = (
            (colours[u], *(colours[p.cluster] for p in u.ports), *sorted(users[u]))
            for u in clusters
        )
        finer = dict(
            zip(clusters, (numbers.setdefault(x, len(numbers)) for x in views), strict=True)
        )
        # Without a first turn, a weight could not be told from another of its shape.
        is_too_fine = turn and _pair_count(clusters, finer, axes) > _MOST_PAIRS
        if is_too_fine or len(numbers) == len(set(colours.values())):
            break
        colours = finer
    return colours


class Solver:
    def __init__(self, clusters: Sequence[Cluster], costs: CostModel) -> None:
        self._costs = costs
        self._axes = [axis for axis, size in enumerate(costs.mesh.shape) if size > 1]
        self._class_of = class_of = _classes(clusters, max(len(self._axes), 1))
        self._counts = Counter(class_of.values())
        self._strategies = {number: cluster.strategies for cluster, number in class_of.items()}
        self._is_small = _pair_count(clusters, class_of) <= _MOST_PAIRS

        self._is_source = {number: cluster.is_source for cluster, number in class_of.items()}
        numbers: dict[Placements, int] = defaultdict(lambda: len(numbers))

        @functools.cache
        def edge(source: int, result: int, user: int, at: int) -> _Edge:
            gives = tuple(numbers[x.gives[result]] for x in self._strategies[source])
            needs = tuple(numbers[x.needs[at]] for x in self._strategies[user])
            return _Edge(source, gives, user, needs)

        readers: dict[object, list[tuple[Port, _Edge]]] = defaultdict(list)
        for cluster in clusters:
            for at, port in enumerate(cluster.ports):
                ends = class_of[port.cluster], port.result, class_of[cluster], at
                readers[port.value].append((port, edge(*ends)))
        listed = list(numbers)
        self._local = functools.cache(lambda sizes, at: costs.local(sizes, listed[at]))
        self._reshard = functools.cache(
            lambda sizes, itemsize, cover, density, p, q: costs.reshard(
                sizes, itemsize, listed[p], listed[q], cover, density
            )
        )
        values: dict[object, _Value] = {}
        for reads in readers.values():
            edges, is_kept = dict.fromkeys(e for _, e in reads), any(p.is_kept for p, _ in reads)
            value = _Value(reads[0][0], list(edges), is_kept)
            values.setdefault((frozenset(edges), is_kept), value).count += value.port.cluster.runs
        self._values = list(values.values())

        def least(figure: Callable[[Strategy], float]) -> float:
            total = sum(min(map(figure, self._strategies[n])) * k for n, k in self._counts.items())
            return max(total, 1e-12)

        # Figures are scaled by these, to be near 1.
        self._least_time, self._least_size = least(lambda x: x.seconds), least(lambda x: x.held)

    def solve(self, budget: Budget | None, seconds: float) -> Solution | None:
        """The fastest plan within the budget, or else the smallest. None if time runs out."""
        if self._is_small or len(self._axes) == 1:
            everything = {n: range(len(x)) for n, x in self._strategies.items()}
            outcomes = [self._best_among(everything, budget, seconds)]
        else:
            turns = (self._axes[at:] + self._axes[:at] for at in range(len(self._axes)))
            outcomes = [self._axis_by_axis(order, budget, seconds) for order in turns]
        if (best := min(filter(None, outcomes), key=lambda x: x.cost, default=None)) is None:
            return None
        chosen = {
            cluster: cluster.strategies[best.picks[n]] for cluster, n in self._class_of.items()
        }
        return Solution(chosen, best.seconds, best.memory, best.recomputed)

    def _axis_by_axis(
        self, order: list[int], budget: Budget | None, seconds: float
    ) -> _Outcome | None:
        best, picks = None, dict.fromkeys(self._strategies, 0)  # the first strategy has no split
        for turn, axis in enumerate(order * _MOST_SWEEPS):
            options = {number: self._varied(number, axis, at) for number, at in picks.items()}
            # The axes that have not had a turn yet will divide the memory further.
            later = math.prod(self._costs.mesh.shape[a] for a in order[turn + 1 :])
            room = budget and budget._replace(size=budget.size * later)
            outcome = self._best_among(options, room, seconds)
            if outcome is None:
                break
            if best and outcome.cost > best.cost * (1 - _CLOSE):
                return min(best, outcome, key=lambda x: x.cost)
            picks, best = outcome.picks, outcome if turn >= len(order) - 1 else None
        return best

    def _varied(self, number: int, axis: int, at: int) -> list[int]:
        """A class's strategies that differ from one of them along no other mesh axis."""

        def elsewhere(strategy: Strategy) -> list[Placements]:
            return [x[:axis] + x[axis + 1 :] for x in (*strategy.wanted, *strategy.gives)]

        fixed = elsewhere(self._strategies[number][at])
        return [n for n, x in enumerate(self._strategies[number]) if elsewhere(x) == fixed]

    def _best_among(
        self, options: Options, budget: Budget | None, seconds: float
    ) -> _Outcome | None:
        program, sizes = IntegerProgram(), defaultdict[int, float](float)
        largest = program.variable(upper=math.inf)
        sizes[largest] = 3  # a result in the making, and operands of its size
        chooses: dict[int, dict[int, Strategy]] = {}  # by class and variable
        transient: list[dict[int, float]] = []  # values that are held for a moment
        for number, positions in options.items():
            own = chooses[number] = {}
            for strategy in (self._strategies[number][at] for at in positions):
                count = self._counts[number]
                column = program.variable(strategy.seconds * count / self._least_time, integer=True)
                own[column] = strategy
                sizes[column] = strategy.held * count / self._least_size
            program.equal(dict.fromkeys(own, 1), 1)
            transient.append(
                {x: strategy.largest / self._least_size for x, strategy in own.items()}
            )
        transient += self._add_reshardings(program, chooses, options, sizes)
        for results in transient if budget is not None else ():
            program.at_most(results | {largest: -1}, 0)

        recomputed = program.variable(upper=0 if budget is None else math.inf)
        if budget is not None:
            share, price = budget.recomputable or (0, 0)
            program.costs[recomputed] = price * self._least_size / self._least_time
            lasting = {largest, *(x for n in chooses if self._is_source[n] for x in chooses[n])}
            most = {x: -share * size for x, size in sizes.items() if share and x not in lasting}
            program.at_most(most | {recomputed: 1}, 0)
        times = list(program.costs)
        if budget is not None:
            excess = program.variable(_EXCESS_COST, upper=math.inf)
            program.at_most({**sizes, recomputed: -1, excess: -1}, budget.size / self._least_size)
        program.costs = [1000 * cost for cost in program.costs]  # well above the tolerances
        if (values := program.solve(_EXACT if self._is_small else _CLOSE, seconds)) is None:
            return None
        picks = {n: options[n][int(values[list(own)].argmax())] for n, own in chooses.items()}
        values[largest] = max(sum(values[x] * size for x, size in row.items()) for row in transient)
        return _Outcome(
            float(values @ program.costs),
            picks,
            float(values[: len(times)] @ times) * self._least_time,
            float(sum(values[x] * size for x, size in sizes.items())) * self._least_size,
            float(values[recomputed]) * self._least_size,
        )

    def _add_reshardings(
        self,
        program: IntegerProgram,
        chooses: Mapping[int, Mapping[int, Strategy]],
        options: Options,
        sizes: dict[int, float],
    ) -> list[dict[int, float]]:
        """Gives, for each edge, the size of what it receives."""
        transient = []
        pairs_of: dict[_Edge, dict[tuple[int, int], int]] = {}
        for value in self._values:
            shape, itemsize = sizes_of(value.port.value), value.port.value.dtype.itemsize
            cover, density = value.port.cluster.cover, value.port.cluster.density
            resharding = functools.partial(self._reshard, shape, itemsize, cover, density)
            for edge in (edge for edge in value.edges if edge not in pairs_of):
                given: dict[int, dict[int, float]] = defaultdict(dict)
                needed: dict[int, dict[int, float]] = defaultdict(dict)
                for column, at in zip(chooses[edge.source], options[edge.source], strict=True):
                    given[edge.gives[at]][column] = -1
                for column, at in zip(chooses[edge.user], options[edge.user], strict=True):
                    needed[edge.needs[at]][column] = -1
                pairs_of[edge] = pairs = {}
                for held, wanted in itertools.product(given, needed):
                    if math.isfinite(resharding(held, wanted)):
                        pairs[held, wanted] = column = program.variable()
                        given[held][column] = needed[wanted][column] = 1
                for row in (*given.values(), *needed.values()):
                    program.equal(row, 0)
                scale = itemsize / self._least_size
                transient.append(
                    {x: self._local(shape, q) * scale for (p, q), x in pairs.items() if p != q}
                )

            for pair in dict.fromkeys(pair for edge in value.edges for pair in pairs_of[edge]):
                if seconds := resharding(*pair):
                    columns = [
                        pairs_of[edge][pair] for edge in value.edges if pair in pairs_of[edge]
                    ]
                    paid = columns[0] if len(columns) == 1 else program.variable()
                    for column in columns if len(columns) > 1 else ():
                        program.at_most({column: 1, paid: -1}, 0)
                    seconds += value.port.cluster.penalty
                    program.costs[paid] += seconds * value.count / self._least_time
                    copy = self._local(shape, pair[1]) * itemsize * value.is_kept
                    sizes[paid] += copy * value.count / self._least_size
        return transient
