"""Buffer assignment: which values take over another's memory, and where temporaries lie.

Temporaries share one arena per device, by lifetime:

    before:  a = x @ w;  b = a @ w;  c = b @ w;  y = c @ w
    after:   a at offset 0, b after it, and c at 0 again, since a is dead by then

Where a kernel takes only whole buffers, as in OpenCL, they take turns in several arenas. The
sources and targets of an exchange stay alive, and are not overwritten, until it has been awaited.
"""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from minitensor.base.mesh import Mesh
from minitensor.base.target import TargetOf
from minitensor.helpers import partition, round_up
from minitensor.schedule.steps import (
    BOUNDS,
    Place,
    Region,
    Schedule,
    Sizes,
    Step,
    devices_of,
    nbytes,
)
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_ALIGNMENT = 64


@dataclass(eq=False)
class _Chain:
    """Values that follow each other in the same memory, from step `first` to step `last`."""

    values: list[UOp]
    first: int
    last: int
    donor: int | None = None  # the input that the first value could overwrite
    size: int = 0  # in bytes

    @property
    def devices(self) -> tuple[str, ...]:
        return devices_of(self.values[0])

    def extend_to(self, step: int) -> None:
        self.last = max(self.last, step)


class MemoryPlanner:
    """Who follows whom in memory is worked out once. Only offsets depend on the dense sizes."""

    def __init__(
        self, steps: Sequence[Step], roots: Sequence[Sequence[UOp]], target_of: TargetOf
    ) -> None:
        self._steps, self._roots = tuple(steps), roots
        output_of = {part: position for position, root in enumerate(roots) for part in root}
        last_check = max((at for at, step in enumerate(steps) if step.checks), default=-1)
        chains = _chains(steps, output_of, last_check)

        self._places, temporaries = dict[UOp, Place](), []
        for chain in dict.fromkeys(chains.values()):
            first, last = chain.values[0], chain.values[-1]
            if first.op is Ops.PARAM:
                self._places[first] = Place(Region.INPUT, first.arg.slot)
            elif last in output_of:
                self._places |= dict.fromkeys(chain.values, Place(Region.OUTPUT, output_of[last]))
            else:
                temporaries.append(chain)
        self._groups = [
            (related, _pack if target_of(related[0].devices[0]).has_addresses else _take_turns)
            for related in _by_devices(temporaries)
        ]

        self._donors: dict[int, int] = {}
        for position, root in enumerate(roots):
            offered = {chains[x].donor if x in chains else None for x in root if nbytes(x)}
            donor = offered.pop() if len(offered) == 1 else None
            if donor is not None and donor not in self._donors.values():
                self._donors[position] = donor
        written = ((at, chains[part].first) for part, at in output_of.items() if part in chains)
        self._early = frozenset(at for at, step in written if step <= last_check)

    def plan(self, sizes: Sizes = BOUNDS) -> Schedule:
        places = dict(self._places)
        ends: dict[tuple[Mesh | None, int], int] = defaultdict(int)  # by group of devices and arena
        for related, arrange in self._groups:
            for chain in related:
                chain.size = sizes.nbytes(chain.values[0])
            for chain, place in arrange(related):
                places.update(dict.fromkeys(chain.values, place))
                key = chain.values[0].device, place.number
                ends[key] = max(ends[key], place.offset + chain.size)
        arenas: dict[tuple[str, int], int] = {}
        for (mesh, number), end in ends.items():
            for device in mesh.devices if mesh else ():
                arenas[device, number] = max(arenas.get((device, number), 0), end)
        return Schedule(self._steps, places, arenas, self._donors, self._early, self._roots, sizes)


def _chains(steps: Sequence[Step], output_of: dict[UOp, int], last_check: int) -> dict[UOp, _Chain]:
    reads = [step.reads for step in steps]
    last_read = {value: at for at, values in enumerate(reads) for value in values}
    chains: dict[UOp, _Chain] = {}
    sent: dict[UOp, int] = {}  # the last step during which an exchange may be reading each
    for at, step in enumerate(steps):
        for value in reads[at]:
            if value in chains:
                chains[value].extend_to(at)
            else:
                chains[value] = _Chain([value], at, at)
        ending = (value for value in reads[at] if last_read[value] == at > sent.get(value, -1))
        free = {value for value in ending if value not in output_of}
        # Outputs choose first, because only they can use an input's memory.
        # Then those with the least choice do.
        choices = {x: (x not in output_of, len(step.may_overwrite.get(x, ()))) for x in step.writes}
        for value in sorted(choices, key=choices.__getitem__):
            victims = [victim for victim in step.may_overwrite.get(value, ()) if victim in free]
            inputs = [victim for victim in victims if victim.op is Ops.PARAM and at > last_check]
            temporaries = [victim for victim in victims if victim.op is not Ops.PARAM]
            if value in step.takes:
                chains[value] = chains[step.takes[value]]
                chains[value].values.append(value)
                chains[value].extend_to(at)
            elif inputs and (value in output_of or not temporaries):
                free.remove(inputs[0])
                chains[value] = _Chain([value], at, at, donor=inputs[0].arg.slot)
            elif temporaries:
                free.remove(temporaries[0])
                chains[value] = chains[temporaries[0]]
                chains[value].values.append(value)
            else:
                chains[value] = _Chain([value], at, at)
        for value, until in step.until.items():
            chains[value].extend_to(until)
            if value not in step.writes:
                sent[value] = max(until, sent.get(value, -1))
    return chains


def _by_devices(chains: Sequence[_Chain]) -> Iterable[list[_Chain]]:
    """Lists that have no device in common, such as those of a pipeline's stages."""
    examples = {chain.values[0].device: chain for chain in chains}
    sets: list[set[str]] = []
    for chain in examples.values():
        apart, joined = partition(sets, set(chain.devices).isdisjoint)
        sets = [*apart, set(chain.devices).union(*joined)]
    number = {device: at for at, devices in enumerate(sets) for device in devices}
    lists = defaultdict(list)
    for chain in chains:
        lists[number[chain.devices[0]]].append(chain)
    return lists.values()


def _pack(chains: Sequence[_Chain]) -> Iterator[tuple[_Chain, Place]]:
    """Gives each chain, in order of birth, the lowest gap that is large enough."""
    alive: list[tuple[int, int, int, frozenset[str]]] = []  # start, end, last step and devices
    as_set = functools.cache(frozenset[str])
    for chain in sorted(chains, key=lambda chain: chain.first):
        first, devices = chain.first, as_set(chain.devices)
        start, size = 0, round_up(chain.size, _ALIGNMENT)
        dead = []
        for span in alive:
            if span[2] < first:
                dead.append(span)
            elif span[1] > start and (devices is span[3] or not devices.isdisjoint(span[3])):
                if start + size <= span[0]:
                    break
                start = span[1]
        for span in dead:
            alive.remove(span)
        bisect.insort(alive, (start, start + size, chain.last, devices), key=itemgetter(0))
        yield chain, Place(Region.ARENA, 0, start)


def _take_turns(chains: Sequence[_Chain]) -> Iterator[tuple[_Chain, Place]]:
    """Gives each chain, the largest first, the smallest buffer that is free for all its life."""
    busy: list[dict[str, int]] = []  # for each buffer and device, a bit set of steps
    for chain in sorted(chains, key=lambda chain: -chain.size):
        life = (2 << chain.last) - (1 << chain.first)
        numbers = reversed(range(len(busy)))
        free = (n for n in numbers if not any(busy[n][name] & life for name in chain.devices))
        if (number := next(free, len(busy))) == len(busy):
            busy.append(defaultdict(int))
        for name in chain.devices:
            busy[number][name] |= life
        yield chain, Place(Region.ARENA, number)
