"""The solver's problem: a step as clusters of nodes, each with a few priced ways to shard it.

A cluster is one node with the views and elementwise ops that only feed it. A strategy takes one
rule of that node for each mesh axis, and the placements of the other nodes follow from it:

    DOT(relu(x), PERMUTE(w))      is one cluster with the ports x and w, and strategies such as
                                  S(0), R -> S(0)  and  R, S(0) -> S(1)

Narrowing casts and sums are clusters of their own, because a collective may go on either side.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minitensor.base.mesh import Partial, Placement, Shard
from minitensor.codegen.loops.axes import operations
from minitensor.planner.apply import Decisions
from minitensor.planner.step_graph import (
    StepGraph,
    is_loop_output,
    operand_placements,
    operands,
    rows,
)
from minitensor.sharding.costs import CostModel, Placements, Sizes
from minitensor.sharding.placement import sharding_of
from minitensor.sharding.rules import SUM, R
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE, VIEWS
from minitensor.uop.sparse import sparse_form

_DEEPEST = 24  # nodes in a row in one cluster
_WORTH_GATHERING = 0.01  # of the step's time, for all weights together
_STORED = (Ops.DOT, Ops.REDUCE, Ops.CALL, Ops.GATHER, Ops.SCATTER, Ops.CUSTOM_KERNEL)


class Strategy(NamedTuple):
    """One way to shard a cluster, with its cost on the busiest device."""

    wanted: tuple[Placements, ...]  # for the operands of the cluster's node
    needs: tuple[Placements, ...]  # for the cluster's ports
    gives: tuple[Placements, ...]  # for its results
    seconds: float
    held: float  # bytes that last until the backward pass, or for ever
    largest: float  # bytes of its result, if that passes through memory


class Port(NamedTuple):
    """Where a cluster reads another's result."""

    cluster: Cluster
    result: int
    value: UOp  # ports with the same value share its reshardings
    is_kept: bool  # whether the backward pass would have what a forward port is sent


@dataclass(eq=False)
class Cluster:
    node: UOp
    is_source: bool
    ports: list[Port] = field(default_factory=list)
    kind: int = 0  # equal for clusters with the same strategies
    strategies: Sequence[Strategy] = ()
    runs: int = 1  # in one step; more inside a loop
    penalty: float = 0  # seconds that are added to each resharding of its result
    cover: float = 0  # seconds of kernels that can run beside each exchange of its result
    density: float = 1  # of its result, if that is a lookup's gradient


class Sources(NamedTuple):
    """What is known of the step's sources. The rest stay where they are."""

    copies: Mapping[UOp, float]  # for the model's: its bytes with gradient and state, over its own
    inputs: Sequence[UOp]
    results: Sequence[tuple[UOp, UOp]]  # gradients and new values, after the source they go to


def sizes_of(node: UOp) -> Sizes:
    return tuple(map(upper, node.shape))


def _is_free(node: UOp) -> bool:
    """Whether each user may as well compute it."""
    widens = node.op is Ops.CAST and node.dtype.itemsize >= node.src[0].dtype.itemsize
    return widens or node.op in VIEWS


def _is_choice(node: UOp) -> bool:
    """Whether its placement is worth a decision of its own."""
    if node.op in (Ops.ADD, Ops.SUB):
        return all(x.shape == node.shape and x.op is not Ops.EXPAND for x in node.src)
    return node.op not in ELEMENTWISE or node.op in (Ops.CAST, Ops.CHECK)


class Clusters:
    """`all` has the clusters in order, and `of` the cluster and result that a node is."""

    def __init__(self, step: StepGraph, forward: int, sources: Sources, costs: CostModel) -> None:
        """The first `forward` nodes of the step's order give the loss."""
        self._step, self._sources, self._costs = step, sources, costs
        self._forward, self._rows = set(step.order[:forward]), functools.cache(rows)
        inner = [node for node in step.order if not step.is_source(node)]
        uses = Counter([*(x for node in inner for x in set(operands(node))), *step.roots * 2])
        self.of: dict[UOp, tuple[Cluster, int]] = {}
        calls: dict[object, Cluster] = {}
        depths: Counter[UOp] = Counter()
        self.all: list[Cluster] = []
        for node in (x for x in step.order if x.op is not Ops.LOOP):
            is_source = step.is_source(node)
            depth = 0 if is_source else 1 + max(depths[x] for x in operands(node))
            is_result = node.op is Ops.RESULT and not is_source and not is_loop_output(node)
            if is_result and node.src[0].op is Ops.LOOP:
                self.of[node] = self.of[node.src[0].src[1 + node.arg.position]]
            elif is_result:
                self.of[node] = self.of[node.src[0]][0], node.arg.position
            elif node.op is Ops.DELAY and node.arg and node.src[0] in self.of:
                self.of[node] = self.of[node.src[0]]
            elif (
                is_source
                or depth > _DEEPEST
                or not (_is_free(node) or (uses[node] == 1 and not _is_choice(node)))
            ):
                key = (node.arg.fused, operands(node)) if node.op is Ops.CALL else node
                if key not in calls:
                    calls[key] = Cluster(node, is_source, runs=step.runs(node))
                    self.all.append(calls[key])
                self.of[node] = calls[key], 0
            else:
                depths[node] = depth

        later = (x for node in inner if node not in self._forward for x in self._under(node))
        self._saved = {self.of[x][0] for x in later if x in self._forward}
        stacks = {x for x in inner if is_loop_output(x) and x.shape != step.reads(x)[0].shape}
        self._saved |= {self.of[x][0] for x in stacks}
        # These are no passing values: a stack counts as held, and what is folded is never stored.
        self._not_passing = stacks | {x.src[0] for x in inner if x.op is Ops.FOLD}
        kinds: dict[object, tuple[int, list[Strategy]]] = {}
        for cluster in self.all:
            description = self._connect(cluster)
            if description not in kinds:
                kinds[description] = len(kinds), list(self._strategies(cluster))
            cluster.kind, cluster.strategies = kinds[description]

        # Where it makes next to no difference, a weight is not split only to be gathered again.
        least = sum(min((x.seconds for x in cluster.strategies), default=0) for cluster in self.all)
        penalty = _WORTH_GATHERING * least / max(len(sources.copies), 1)
        for cluster in self.all:
            cluster.penalty = penalty * self._is_weight(cluster)
            for port in cluster.ports if cluster.is_source else ():
                if sparse := sparse_form(port.value):
                    port.cluster.density = sparse.density
        self._find_covers()

    def _find_covers(self) -> None:
        """A weight is gathered during the product before its own, and a gradient is reduced during
        the one after. Those are taken to be as long as its own. Activations are waited for."""
        products: dict[Cluster, float] = {}  # the seconds of each, also for its casts and sums
        for cluster in self.all:
            sources = [port.cluster for port in cluster.ports]
            if cluster.node.op is Ops.DOT and not cluster.is_source:
                least = min((x.seconds for x in cluster.strategies), default=0)
                products[cluster] = least / max(cluster.runs, 1)
                for weight in filter(self._is_weight, sources):
                    weight.cover = max(weight.cover, products[cluster])
            elif cluster.node.op in (Ops.CAST, Ops.ADD):
                products[cluster] = max((products.get(x, 0) for x in sources), default=0)
        for port in (port for cluster in self.all if cluster.is_source for port in cluster.ports):
            port.cluster.cover = max(port.cluster.cover, products.get(port.cluster, 0))

    def _is_weight(self, cluster: Cluster) -> bool:
        sources = (
            [port.cluster for port in cluster.ports] if cluster.node.op is Ops.CAST else [cluster]
        )
        return all(source.node in self._sources.copies for source in sources)

    def _under(self, node: UOp) -> Iterator[UOp]:
        """The results of clusters that a node reads, once for each way."""
        for source in self._step.reads(node):
            yield from self._leaves(source)

    def _leaves(self, node: UOp) -> Iterator[UOp]:
        if node in self.of:
            yield node
        elif node.device == self._step.mesh:
            yield from self._under(node)

    def _reads(self, cluster: Cluster) -> list[UOp]:
        """A tensor of the model takes in its gradient or its new value."""
        if not cluster.is_source:
            return list(self._step.reads(cluster.node))
        return self._incoming.get(cluster.node, [])

    @functools.cached_property
    def _incoming(self) -> dict[UOp, list[UOp]]:
        found: dict[UOp, list[UOp]] = {}
        for source, value in self._sources.results:
            found.setdefault(source, []).append(value)
        return found

    def _connect(self, cluster: Cluster) -> object:
        """Fills in the ports. Gives all that the cluster's strategies depend on."""

        def described(node: UOp, is_inner: bool) -> object:
            own = (node.shape, node.dtype, node.device is None)
            if not is_inner:
                return own
            inside = (
                described(x, x not in self.of and x.device == self._step.mesh)
                for x in self._step.reads(node)
            )
            return node.op, node.arg, own, *inside

        node, is_source = cluster.node, cluster.is_source
        for value in (leaf for read in self._reads(cluster) for leaf in self._leaves(read)):
            source, result = self.of[value]
            is_kept = node in self._forward and self._is_saved(source) and not is_source
            cluster.ports.append(Port(source, result, value, is_kept))
        if not is_source:
            is_passing = node not in self._not_passing
            return described(node, True), self._is_saved(cluster), is_passing, cluster.runs
        reads = (
            described(x, x not in self.of and x.device is not None) for x in self._reads(cluster)
        )
        role = self._sources.copies.get(node), node in self._sources.inputs, sharding_of(node)
        return described(node, False), role, *reads

    def _is_saved(self, cluster: Cluster) -> bool:
        return cluster in self._saved and not self._is_weight(cluster)

    def _needs(self, node: UOp, wanted: Placements) -> list[Placements] | None:
        """What the ports under a node must get for it to have these placements."""
        if math.isinf(self._costs.local(sizes_of(node), wanted)):
            return None
        if node in self.of:
            return [wanted]
        if node.device != self._step.mesh:
            return None if any(isinstance(p, Partial) and p != SUM for p in wanted) else []
        inputs = operand_placements(self._rows(node), wanted)
        return None if inputs is None else self._all_needs(operands(node), inputs)

    def _all_needs(
        self, nodes: Sequence[UOp], wanted: Sequence[Placements]
    ) -> list[Placements] | None:
        found = [self._needs(*pair) for pair in zip(nodes, wanted, strict=True)]
        return None if None in found else [need for needs in found for need in needs or ()]

    def _strategies(self, cluster: Cluster) -> Iterator[Strategy]:
        if cluster.is_source:
            yield from self._source_strategies(cluster)
            return
        node, table, local = cluster.node, self._rows(cluster.node), self._costs.local
        is_kernel, is_saved = node.op is Ops.CUSTOM_KERNEL, self._is_saved(cluster)
        by_axis = (table if n > 1 else table[:1] for n in self._step.mesh.shape)
        for chosen in itertools.product(*by_axis):
            wanted = tuple(zip(*(row.inputs for row in chosen), strict=True))
            output = tuple(row.output for row in chosen)
            if len({p for p in output if isinstance(p, Partial)}) > 1:
                continue
            results = (
                [(node.src[n], wanted[n]) for n in node.arg.written]
                if is_kernel
                else [(node, output)]
            )
            size = sum(local(sizes_of(x), placed) * x.dtype.itemsize for x, placed in results)
            if math.isinf(size) or (needs := self._all_needs(self._reads(cluster), wanted)) is None:
                continue
            read = {(port.value, need) for port, need in zip(cluster.ports, needs, strict=True)}
            most = size if node.op in (Ops.GATHER, Ops.SLICE) else math.inf
            traffic = size + sum(
                min(local(sizes_of(x), at) * x.dtype.itemsize, most) for x, at in read
            )
            # Elementwise work mostly fuses into a neighbour, and then reads or writes nothing.
            traffic *= 1 if node.op in _STORED else 0.5
            seconds = self._costs.kernel(self._operations(node, wanted, output), traffic)
            seconds *= cluster.runs
            gives = wanted if is_kernel else (output,)
            largest = size * (node not in self._not_passing)
            yield Strategy(wanted, tuple(needs), gives, seconds, size * is_saved, largest)

    def _operations(self, node: UOp, wanted: Sequence[Placements], output: Placements) -> float:
        local = [
            self._costs.local(sizes_of(x), p)
            for x, p in zip(self._step.reads(node), wanted, strict=True)
        ]
        if node.op is Ops.CALL:
            form, keys = node.arg.fused, upper(node.src[2].shape[-2])
            return (10 if form.backward else 4) * local[0] * keys / (2 if form.causal else 1)
        if node.op is Ops.DOT:
            sizes = dict(
                zip(node.arg.a + node.arg.b, sum(map(sizes_of, node.src), ()), strict=True)
            )
            whole = 2 * math.prod(sizes.values())
            return whole / math.prod(
                n for n, p in zip(self._step.mesh.shape, output, strict=True) if p != R
            )
        if node.op is Ops.CUSTOM_KERNEL:
            whole = upper(operations(node.arg.variants[0][1])) if node.arg.variants else 0
            splits = zip(self._step.mesh.shape, zip(*wanted, strict=True), strict=True)
            return whole / math.prod(
                n for n, rule in splits if any(isinstance(p, Shard) for p in rule)
            )
        return max(local)

    def _source_strategies(self, cluster: Cluster) -> Iterator[Strategy]:
        node, mesh, costs = cluster.node, self._step.mesh, self._costs
        copies, reads = self._sources.copies.get(node), self._reads(cluster)
        options: list[Placement] = [
            R,
            *(Shard(dim) for dim, size in enumerate(node.shape) if isinstance(size, int)),
        ]
        choices = itertools.product(*(options if n > 1 else [R] for n in mesh.shape))
        is_fixed = copies is None and node not in self._sources.inputs
        for placed in [sharding_of(node).placements] if is_fixed else choices:
            size = self._costs.local(sizes_of(node), placed) * node.dtype.itemsize
            if is_fixed and math.isinf(size):
                size = capacity(node.shape) * node.dtype.itemsize
            if math.isinf(size) or (needs := self._all_needs(reads, [placed] * len(reads))) is None:
                continue
            # An optimizer reads and writes the weight and its state; an input has to be sent.
            seconds = costs.kernel(0, 2 * size * max((copies or 1) - 2, 0))
            seconds += size / min(costs.links).bandwidth if node in self._sources.inputs else 0
            yield Strategy((), tuple(needs), (placed,), seconds, size * (copies or 1), 0)

    def decisions(self, chosen: Mapping[Cluster, Strategy]) -> Decisions:
        order = self._step.order
        is_own = [
            x in self.of and (x.op is not Ops.DELAY or self.of[x][0].node is x) for x in order
        ]
        wanted = [
            chosen[self.of[x][0]].wanted if own else None
            for x, own in zip(order, is_own, strict=True)
        ]
        return Decisions(self._step.fingerprint(), wanted)
