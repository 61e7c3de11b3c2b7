"""Overlap: starts each exchange early and waits for it late, so that kernels run in between.

    before:  dx2  dx1  dw1  dw2  [dw1]  w1 -= dw1  [dw2]  w2 -= dw2
    after:   dw2  [dw2  dx2  dw1  [dw1  dx1  dw2]  w2 -= dw2  dw1]  w1 -= dw1

The brackets are an exchange's start and its wait. Three passes do that, and none changes what a
step computes, so results keep their bits:

    _EarlyStarts    computes and sends each gradient as soon as the backward pass allows
    _prefetched     starts a gather one layer ahead
    _place_waits    notes in `Step.until` where each device waits

What is in flight holds memory, so each pass allows twice a device's largest exchange, and half as
many reductions where weights are gathered too. Devices that copy with the cores that they compute
with hide nothing. They finish a reduction at once, while its values are in cache. No step or
exchange crosses the edge of a loop, or the last check of indices.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from minitensor.base.mesh import Mesh
from minitensor.base.settings import OVERLAP
from minitensor.schedule.steps import LoopEdge, Step, devices_of, nbytes
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Exchange

Overlaps = Callable[[str], bool]  # whether a device can copy while it computes

_MOST_IN_FLIGHT = 2  # times the largest exchange
_FEEDING_DEPTH = 3  # steps in a row, as in a weight's gradient, a cast and a bucket


class _Facts(NamedTuple):
    """What the passes know of the steps between two edges."""

    hidden: set[Step]  # the exchanges that can run beside kernels
    limits: dict[Mesh | None, int]  # the bytes that each group of devices may have in flight
    overwritten: dict[Step, set[UOp]]  # which it must be the last to read, to work in place


def overlap_exchanges(
    steps: Sequence[Step], outputs: Collection[UOp], overlaps: Overlaps
) -> list[Step]:
    if not OVERLAP or not any(map(_is_exchange, steps)):
        return list(steps)
    last_reader = {value: step for step in steps for value in step.reads}
    order: list[Step] = []
    for run in _straight_runs(steps):
        facts = _Facts(set(), defaultdict(int), {x: _overwritten(x, last_reader) for x in run})
        for step in filter(_is_exchange, run):
            if all(overlaps(devices_of(value)[0]) for value in step.arguments):
                facts.hidden.add(step)
                for mesh in (value.device for value in step.arguments):
                    facts.limits[mesh] = max(facts.limits[mesh], _MOST_IN_FLIGHT * _size(step))
        moved = _prefetched(_EarlyStarts(run, facts).order(), outputs, facts)
        _place_waits(moved, len(order), facts)
        order += moved
    return order


def _straight_runs(steps: Sequence[Step]) -> Iterator[list[Step]]:
    last_check = next((step for step in reversed(steps) if step.checks), None)
    run: list[Step] = []
    for step in steps:
        if isinstance(step.call, LoopEdge) or step is last_check:
            yield from (run, [step])
            run = []
        else:
            run.append(step)
    yield run


def _is_exchange(step: Step) -> bool:
    return isinstance(step.call, Exchange)


def _reduces(step: Step) -> bool:
    return isinstance(step.call, Exchange) and step.call.is_reduction


def _is_map(step: Step) -> bool:
    return isinstance(step.call, Kernel) and step.call.kind is KernelKind.MAP


def _size(exchange: Step) -> int:
    return max(map(nbytes, exchange.arguments))


def _gathers(exchange: Step) -> bool:
    return max(map(nbytes, exchange.reads)) < _size(exchange)


def _overwritten(step: Step, last_reader: dict[UOp, Step]) -> set[UOp]:
    """Those where a copy would cost more than a temporary: inputs, carries and seeds."""
    offered = (x for victims in step.may_overwrite.values() for x in victims)
    kept = (x for x in offered if x.op in (Ops.PARAM, Ops.CARRY) or x in step.seeds.values())
    return {*(x for x in kept if last_reader.get(x) is step), *step.takes.values()}


class _EarlyStarts:
    """Keeps the given order, but for the early steps, which run as soon as their inputs are there.

    Those are the exchanges that take no more memory than they free, the last few steps before a
    reduction, and a reduction's first reader once it is awaited. An exchange is awaited when the
    given order needs it, and a reduction also when too much is in flight.
    """

    def __init__(self, steps: Sequence[Step], facts: _Facts) -> None:
        # Devices that gather their weights are short of memory, and their link is busy anyway.
        gathering = {x.writes[0].device for x in facts.hidden if _gathers(x) and not _reduces(x)}
        self._steps, self._limits = steps, facts.limits.copy()
        self._limits.update({mesh: facts.limits[mesh] // _MOST_IN_FLIGHT for mesh in gathering})
        self._position = {step: at for at, step in enumerate(steps)}
        self._needs: dict[Step, set[Step]] = {}
        self._users: dict[Step, list[Step]] = defaultdict(list)
        self._readers: dict[UOp, list[Step]] = defaultdict(list)
        # Maps of the inputs alone, such as a table of zeros. They run when a step asks for them.
        self._on_demand: set[Step] = set()
        writer: dict[UOp, Step] = {}
        for step in steps:
            needs = {writer[value] for value in step.reads if value in writer}
            needs.update(x for x in step.follows if x in self._position)
            needs.update(x for value in facts.overwritten[step] for x in self._readers[value])
            self._needs[step] = needs
            for earlier in needs:
                self._users[earlier].append(step)
            for value in step.reads:
                self._readers[value].append(step)
            writer.update(dict.fromkeys(step.writes, step))
            if _is_map(step) and needs <= self._on_demand:
                self._on_demand.add(step)
        self._missing = {step: len(x - self._on_demand) for step, x in self._needs.items()}
        self._ranks = self._early_steps(writer, facts.hidden)
        self._ready: list[tuple[int, int]] = []
        self._done: dict[Step, None] = {}
        self._in_flight: dict[Mesh | None, dict[Step, None]] = defaultdict(dict)  # oldest first
        # The reductions among those. Each phase of the all-reduces has a limit of its own.
        self._phases: dict[tuple[Mesh | None, bool], dict[Step, int]] = defaultdict(dict)

    def _early_steps(self, writer: dict[UOp, Step], hidden: Collection[Step]) -> dict[Step, int]:
        """Each with its rank: 0 for an exchange, and else how many steps it is away from one."""
        ranks = {x: 0 for x in hidden if not _gathers(x)}
        feeding: dict[Step, int] = {}
        for step in reversed(self._steps):
            users = self._users[step]
            if _reduces(step):
                ranks[step] = 0
                sources = (writer[value] for value in step.reads if value in writer)
                feeding.update((x, 1) for x in sources if not _is_exchange(x))
            elif users and not _is_exchange(step) and step not in feeding:
                # The writes that fill one buffer count as one step.
                depth = max(
                    feeding.get(x, _FEEDING_DEPTH + 1)
                    + set(x.seeds.values()).isdisjoint(step.writes)
                    for x in users
                )
                if depth <= _FEEDING_DEPTH:
                    feeding[step] = depth
        return ranks | feeding

    def order(self) -> list[Step]:
        for step in self._steps:
            for earlier in sorted(self._needs[step], key=self._position.__getitem__):
                in_flight = self._in_flight[earlier.writes[0].device]
                while earlier in in_flight:  # what was sent before it arrives before it
                    self._await(next(filter(_reduces, in_flight)) if _reduces(earlier) else earlier)
                    self._run_ready()
            self._run(step)
            self._run_ready()
        return list(self._done)

    def _run_ready(self) -> None:
        while self._ready:
            step = self._steps[heapq.heappop(self._ready)[1]]
            asked, pending = {step}, [step]
            while pending:
                new = [x for x in self._needs[pending.pop()] - asked if x not in self._done]
                asked.update(new)
                pending += new
            for each in sorted(asked, key=self._position.__getitem__):
                self._run(each)

    def _run(self, step: Step) -> None:
        if step in self._done:
            return
        self._done[step] = None
        if _is_exchange(step):
            mesh = step.writes[0].device
            self._in_flight[mesh][step] = None
            if _reduces(step):
                (sizes := self._phases[mesh, _gathers(step)])[step] = _size(step)
                while sum(sizes.values()) > self._limits[mesh]:
                    self._await(next(iter(sizes)))
        elif step not in self._on_demand:
            self._release_users(step)

    def _await(self, exchange: Step) -> None:
        del self._in_flight[mesh := exchange.writes[0].device][exchange]
        if _reduces(exchange):
            del self._phases[mesh, _gathers(exchange)][exchange]
            for reader in (x for value in exchange.writes for x in self._readers[value][:1]):
                self._ranks[reader] = 0
        self._release_users(exchange)

    def _release_users(self, step: Step) -> None:
        for user in self._users[step]:
            self._missing[user] -= 1
            if not self._missing[user] and user in self._ranks:
                heapq.heappush(self._ready, (self._ranks[user], self._position[user]))


def _prefetched(steps: Sequence[Step], outputs: Collection[UOp], facts: _Facts) -> list[Step]:
    """Moves each gather to just before the product that follows the gathers before it.

    The casts and copies that prepare an input for it move along, whatever DELAY holds them back.
    """
    # The position that each step goes to, whether it was there already, and where it comes from.
    places = {step: (at, True, at) for at, step in enumerate(steps)}
    writer = {value: step for step in steps for value in step.writes}
    preparing: dict[Step, list[Step]] = {}  # each with those that it needs
    anchors: dict[Mesh | None, int] = {}
    moved = Counter[Mesh | None]()  # bytes, to the anchor
    has_gathered: dict[Mesh | None, bool] = {}  # since the last product; absent before the first
    for at, step in enumerate(steps):
        sources, mesh = [writer[x] for x in step.reads if x in writer], step.writes[0].device
        chain = [x for source in sources for x in preparing.get(source, ())]
        others = [source for source in sources if source not in preparing]
        if step in facts.hidden and not _reduces(step) and not any(map(_is_exchange, others)):
            has_gathered[mesh] = True
            moved[mesh] += _size(step)
            if mesh in anchors and moved[mesh] <= facts.limits[mesh] and not step.takes:
                goal = max([anchors[mesh], *(places[source][0] + 1 for source in others)])
                for each in (*chain, step):
                    places[each] = min(places[each], (goal, False, places[each][2]))
        elif _is_map(step):
            is_inner = not step.takes and not any(value in outputs for value in step.writes)
            if is_inner and not others and len(chain) < _FEEDING_DEPTH:
                preparing[step] = [*chain, step]
        elif _is_product(step) and has_gathered.get(mesh, True):
            anchors[mesh], moved[mesh] = at, 0
            if mesh in has_gathered:
                has_gathered[mesh] = False
    return sorted(steps, key=places.__getitem__)


def _is_product(step: Step) -> bool:
    """Whether it is likely to take long enough to hide an exchange."""
    return isinstance(step.call, Kernel) and step.call.kind not in (KernelKind.MAP, KernelKind.ROW)


def _place_waits(steps: Sequence[Step], first: int, facts: _Facts) -> None:
    """A group of devices waits before it first reads what it is sent, or overwrites what it sent.

    One that has no such step, as a pipeline's sender, waits only when it has sent too much more.
    `first` is the position of these steps in the schedule.
    """
    hidden, limits, overwritten = facts
    starts = {step: at for at, step in enumerate(steps)}
    read = {value for step in steps for value in step.reads}
    arriving: dict[UOp, Step] = {}
    leaving: dict[UOp, list[Step]] = defaultdict(list)
    unread: dict[Mesh | None, list[Step]] = defaultdict(list)

    def wait(exchange: Step, mesh: Mesh | None, at: int) -> None:
        for value in exchange.arguments:
            if value.device == mesh or exchange not in hidden:
                exchange.until.setdefault(value, first + max(at, starts[exchange]))

    latest: Step | None = None
    for at, step in enumerate(steps):
        for value in overwritten[step]:
            for exchange in leaving.pop(value, ()):
                wait(exchange, value.device, at - 1)
        for value in filter(arriving.__contains__, step.reads):
            wait(arriving.pop(value), value.device, at)
        if not _is_exchange(step):
            continue
        if latest is not None:  # its bytes are copied by now, so nothing is gained by holding them
            wait(latest, None, starts[latest])
        latest = None if step in hidden else step
        arriving.update(dict.fromkeys(step.writes, step))
        for value in step.reads:
            leaving[value].append(step)
        for mesh in dict.fromkeys(x.device for x in step.reads if step in hidden):
            if not any(x in read and x.device == mesh for x in step.writes):
                unread[mesh].append(step)
            while sum(map(_size, unread[mesh])) > limits[mesh]:
                wait(unread[mesh].pop(0), mesh, at)
    for step in filter(_is_exchange, steps):
        for value in step.arguments:
            wait(step, value.device, len(steps) if step in hidden else starts[step])
