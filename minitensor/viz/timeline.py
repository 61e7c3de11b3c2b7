"""Puts steps that were timed one at a time where a real run has them, for the page's timeline.

It follows the commands that the executors get. Each device runs its kernels in order. An exchange
begins once all of its ends have reached it, and holds them up unless it has a `Start`:

    timed:   compute   a       b     c         scheduled:   compute   a  b     c
             copy         [ a ]                             copy         [ a ]

So it shows the overlap that the plan has, and no more, and a pipeline's bubbles.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from minitensor.engine.link import Launch
from minitensor.runtime.commands import Start, Wait

Lane = tuple[str, str]  # a device and a stream


class Event(NamedTuple):
    """One run of a step."""

    step: int
    start: float
    lanes: Mapping[Lane, float]  # the seconds that it took on each


def scheduled_starts(
    events: Iterable[Event], launches: Sequence[Launch], ends: Mapping[int, Sequence[str]]
) -> Iterator[dict[Lane, float]]:
    """For each event, its start on each lane. `ends` has the devices of each exchange, by step."""
    reached: dict[str, float] = defaultdict(float)  # when each device can go on with its kernels
    receiving: dict[str, float] = defaultdict(float)  # until when, since one copy follows another
    arrivals: dict[int, float] = {}  # of the exchanges, by step, which is also a `Wait`'s number

    def hold(devices: Iterable[str], until: float) -> None:
        reached.update({device: max(reached[device], until) for device in devices})

    for step, _, lanes in events:
        commands = launches[step].commands
        waits = [x for x in commands if isinstance(x, Wait)]
        for wait in (x for x in waits if x.number != step):
            hold(wait.devices, arrivals.get(wait.number, 0))
        if step not in ends:
            yield (starts := {lane: reached[lane[0]] for lane in lanes})
            for lane, seconds in lanes.items():
                hold(lane[:1], starts[lane] + seconds)
            continue
        start = max(*(reached[x] for x in ends[step]), *(receiving[x] for x, _ in lanes))
        yield dict.fromkeys(lanes, start)
        receiving.update({device: start + seconds for (device, _), seconds in lanes.items()})
        arrivals[step] = end = start + max(lanes.values())
        if any(isinstance(x, Start) for x in commands):
            hold((device for x in waits if x.number == step for device in x.devices), end)
        else:
            hold(ends[step], end)
