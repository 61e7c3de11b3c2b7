"""Kernel fusion: groups stages, so that what passes between them stays out of memory.

Two groups fuse if the loops of one, the guest, can be written in terms of the other's, the host,
so that each element that passes between them is used in the iteration that computes it:

    before:  for i, j: c[i, j] = sum_k a[i, k] * b[k, j];  for n: d[n] = relu(c.flat[n])
    after:   for i, j: d[i * width + j] = relu(sum_k a[i, k] * b[k, j])

That one test gives epilogues, prologues, kernels with several outputs and rows with several
passes. `_Fuser.add` proposes the pairs, and `_solve` says which kinds of kernel can join.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from minitensor.base.settings import NOOPT
from minitensor.base.target import TargetOf
from minitensor.schedule.elements import Index
from minitensor.schedule.layout import Layouts
from minitensor.schedule.loops import Scopes, is_stack_write
from minitensor.schedule.materialize import IN_ORDER, SEEDED, seed_of
from minitensor.schedule.stages import Read, Stage, Stages
from minitensor.schedule.steps import devices_of
from minitensor.uop.index import (
    ZERO,
    flatten,
    footprint,
    is_dense,
    position_of,
    strides_in,
    terms_of,
    unflatten,
)
from minitensor.uop.kernel import KernelKind
from minitensor.uop.node import Dim, Shape, UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute, toposort

# Per kernel. More would compile slowly, and run out of registers.
_MOST_NODES = 256
_MOST_READS = 48


_remembered = functools.lru_cache(maxsize=4096)  # a model's layers ask the same questions


class _Loops(NamedTuple):
    kind: KernelKind
    rows: Index
    columns: Index


@dataclass(eq=False)
class Group:
    """The stages of one kernel, each with its counters in the group's; or one opaque node."""

    kind: KernelKind
    rows: Index = ()
    columns: Index = ()
    members: dict[Stage, Index] = field(default_factory=dict)
    call: UOp | None = None
    position: int = 0  # in the order of the graph
    sources: set[Group] = field(default_factory=set)
    users: set[Group] = field(default_factory=set)
    # Bit sets of positions: the group's own, and those of everything that must run before it.
    bits: int = 0
    ancestors: int = 0

    @property
    def loops(self) -> _Loops:
        return _Loops(self.kind, self.rows, self.columns)

    def translate(self, stage: Stage, position: UOp) -> UOp:
        """An expression in a member's counters, in the group's."""
        if self.members[stage] == stage.counters:
            return position
        return _substituted((position,), stage.counters, self.members[stage])[0]

    def position_defined(self, stage: Stage) -> UOp:
        return position_of(stage.own_index(self.members[stage]), stage.node.shape)


@dataclass(frozen=True)
class Fusion:
    groups: list[Group]
    stored: set[UOp]


def fuse(stages: Stages, layouts: Layouts, target_of: TargetOf) -> Fusion:
    fuser = _Fuser(layouts, target_of, stages.scopes)
    for position, work in enumerate(stages.work):
        fuser.add(work, position)
    groups = sorted(set(fuser.group_of.values()), key=lambda group: group.position)
    return Fusion(groups, stages.stored)


class _Fuser:
    def __init__(self, layouts: Layouts, target_of: TargetOf, scopes: Scopes) -> None:
        self._layouts, self._target_of, self._scopes = layouts, target_of, scopes
        self.group_of: dict[UOp, Group] = {}
        self._stage_of: dict[UOp, Stage] = {}
        self._reducers: dict[UOp, list[tuple[Stage, Read]]] = defaultdict(list)

    def add(self, work: Stage | UOp, position: int) -> None:
        if isinstance(work, UOp):
            initials = (x.src[0] for x in work.src if x.op is Ops.CARRY)
            self._insert(
                work, Group(KernelKind.CUSTOM, call=work), (*work.src, *initials), position
            )
            return
        group = Group(work.kind, work.rows, work.columns, {work: work.counters})
        seed = [seed_of(work.node)] if work.node.op in SEEDED else ()
        triggers = work.node.src[1:] if work.node.op is Ops.DELAY else ()
        sources = (*(read.source for read in work.reads), *seed, *triggers)
        self._insert(work.node, group, sources, position)
        is_alone = work.node.op in (*IN_ORDER, Ops.CHECK, Ops.ATTENTION)
        if (is_alone and not is_stack_write(work.node)) or NOOPT:
            return
        self._stage_of[work.node] = work
        if work.node.op is Ops.DELAY:  # its source is to be made early, and it late
            return
        for read in sorted(work.reads, key=lambda read: -capacity(read.source.shape)):
            if _is_one_to_one(read.position, read.source.shape) and not read.gated:
                for other, other_position in self._partners(work, read):
                    self._link(work, read.position, other, other_position, read.source)

    def _insert(self, node: UOp, group: Group, sources: Iterable[UOp], position: int) -> None:
        group.position, group.bits = position, 1 << position
        for source in sources:
            made_by = self.group_of.get(source.src[0] if source.op is Ops.RESULT else source)
            if made_by is not None:
                group.sources.add(made_by)
                made_by.users.add(group)
                group.ancestors |= made_by.bits | made_by.ancestors
        self.group_of[node] = group

    def _partners(self, stage: Stage, read: Read) -> Iterator[tuple[Stage, UOp]]:
        """The stage that makes what is read, then other reductions that read all of it too."""
        if (producer := self._stage_of.get(read.source)) is not None:
            yield producer, position_of(producer.own_index(producer.counters), read.source.shape)
        if stage.kind is KernelKind.ROW and capacity(read.source.shape) > upper(_count(stage.rows)):
            for sibling, its_read in self._reducers[read.source][-2:]:
                yield sibling, its_read.position
            self._reducers[read.source].append((stage, read))

    def _link(self, stage: Stage, here: UOp, other: Stage, there: UOp, shared: UOp) -> None:
        """Fuses two stages' groups, if it can. `here` and `there` are one element of `shared`."""
        ours, theirs = self.group_of[stage.node], self.group_of[other.node]
        if self._scopes[stage.node] != self._scopes[other.node]:
            return
        room = self._target_of(devices_of(stage.node)[0]).most_arguments
        if ours is theirs or _is_too_large(ours, theirs, room) or _would_form_cycle(ours, theirs):
            return
        if theirs.kind is KernelKind.CONTRACTION and stage in self._layouts.transposing:
            return  # an epilogue would store lane by lane, where a map of its own has squares
        sides = [(theirs, theirs.translate(other, there)), (ours, ours.translate(stage, here))]
        for (host, host_at), (guest, guest_at) in (sides, sides[::-1]):
            solved = _solve(host.loops, host_at, guest.loops, guest_at, shared.shape)
            if solved is not None:
                joined = dict(host.members)
                for member, counters in guest.members.items():
                    joined[member] = _substituted(counters, tuple(solved), tuple(solved.values()))
                if _reads_agree(Group(host.kind, members=joined)):
                    host.members = joined
                    self._absorb(host, guest)
                    return

    def _absorb(self, host: Group, guest: Group) -> None:
        for member in guest.members:
            self.group_of[member.node] = host
        for source in guest.sources:
            source.users = (source.users - {guest}) | {host}
        for user in guest.users:
            user.sources = (user.sources - {guest}) | {host}
        host.sources = (host.sources | guest.sources) - {host, guest}
        host.users = (host.users | guest.users) - {host, guest}
        host.position = min(host.position, guest.position)
        host.bits |= guest.bits
        host.ancestors |= guest.ancestors
        before, pending = host.bits | host.ancestors, list(host.users)
        while pending:
            user = pending.pop()
            if before & ~user.ancestors:
                user.ancestors |= before
                pending.extend(user.users)


@_remembered
def _substituted(indices: Index, counters: Index, values: Index) -> Index:
    pairs = zip(counters, values, strict=True)
    return substitute(indices, {old: new for old, new in pairs if old is not ZERO})


def _count(counters: Iterable[UOp]) -> Dim:
    return footprint(counter.src[0] for counter in counters)


def _is_padded(size: Dim) -> bool:
    """Whether memory has room for the size's bound, which then says nothing of the size."""
    return isinstance(size, UOp) and size.op is not Ops.CONST and not is_dense(size)


def _is_too_large(a: Group, b: Group, most_arguments: int) -> bool:
    stages = [*a.members, *b.members]
    nodes, reads = sum(stage.size for stage in stages), sum(len(stage.reads) for stage in stages)
    # A read may bring a variable.
    arguments = 2 * reads + len(stages) + sum(stage.numbers for stage in stages)
    return nodes > _MOST_NODES or reads > _MOST_READS or arguments > most_arguments


def _would_form_cycle(a: Group, b: Group) -> bool:
    """Whether a third group must run between the two, which could then not be one kernel."""
    return any(
        between is not first and between.ancestors & first.bits
        for first, second in ((a, b), (b, a))
        for between in second.sources
    )


@_remembered
def _is_one_to_one(position: UOp, shape: Shape) -> bool:
    """Whether the counters in `position` visit each element of a tensor exactly once."""
    strides = strides_in(position)
    covered: Dim = 1
    for counter, stride in sorted(strides.items(), key=lambda term: upper(term[1])):
        if counter.op is not Ops.RANGE or stride != covered:
            return False
        covered = footprint((covered, counter.src[0]))
    counted = filter(_is_padded, (counter.src[0] for counter in strides))
    are_alike = set(counted) == set(filter(_is_padded, shape))
    return terms_of(position)[1] == 0 and covered == footprint(shape) and are_alike


def _counters_in(expressions: Iterable[UOp]) -> set[UOp]:
    return {node for node in toposort(expressions) if node.op is Ops.RANGE}


@_remembered
def _solve(
    host: _Loops, host_at: UOp, guest: _Loops, guest_at: UOp, shared: Shape
) -> dict[UOp, UOp] | None:
    """The guest's counters in terms of the host's, so that each of its iterations runs once."""
    fits = guest.kind is KernelKind.MAP or guest.kind is host.kind is KernelKind.ROW
    if not fits or not _is_one_to_one(guest_at, shared):
        return None
    strides = strides_in(guest_at)
    solved = {c: host_at // stride % _count([c]) for c, stride in strides.items()}
    # Counters that the shared value does not depend on can only be the host's columns.
    rest = [counter for counter in (*guest.rows, *guest.columns) if counter not in strides]
    if rest:
        if _count(rest) != _count(host.columns) or _counters_in([host_at]) & set(host.columns):
            return None
        flat = flatten(host.columns, [column.src[0] for column in host.columns])
        solved.update(zip(rest, unflatten(flat, [c.src[0] for c in rest]), strict=True))

    def covers(counters: Index, hosts: Index) -> bool:
        images = [solved[counter] for counter in counters]
        # A symbolic extent must meet its like: equal bounds do not make equal sizes.
        symbolic = [{c for c in side if _is_padded(c.src[0])} for side in (counters, hosts)]
        alike = all(solved[c] in symbolic[1] and solved[c].src[0] is c.src[0] for c in symbolic[0])
        return (
            _count(counters) == _count(hosts)
            and _counters_in(images) <= set(hosts)
            and alike
            and len(symbolic[0]) == len(symbolic[1])
        )

    if guest.kind is KernelKind.ROW:
        same_loops = covers(guest.rows, host.rows) and covers(guest.columns, host.columns)
        return solved if same_loops else None
    whole_rows = host.kind is KernelKind.ROW and covers(guest.rows, host.rows + host.columns)
    return solved if whole_rows or covers(guest.rows, host.rows) else None


def _reads_agree(group: Group) -> bool:
    """Whether each member reads of another just the element that the same iteration defines."""
    defined = {stage.node: stage for stage in group.members}
    return all(
        stage.kind is not KernelKind.CONTRACTION
        and not read.gated
        and group.translate(stage, read.position) is group.position_defined(defined[read.source])
        for stage in group.members
        for read in stage.reads
        if read.source in defined
    )
