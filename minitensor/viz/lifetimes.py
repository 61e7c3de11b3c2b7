"""Which tensors of a schedule take up memory during which steps, for the page's memory chart."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.schedule.steps import Place, Region, Schedule, nbytes
from minitensor.uop.node import UOp


@dataclass
class Lifetime:
    place: Place
    first: int  # the step that writes it, or 0 for an input
    last: int  # the last step during which the memory is its own


def lifetimes(schedule: Schedule) -> dict[UOp, Lifetime]:
    """Inputs and outputs last to the end. A value that is overwritten in place ends before that."""
    end, found = len(schedule.steps) - 1, dict[UOp, Lifetime]()
    for at, step in enumerate(schedule.steps):
        for value in filter(nbytes, (*step.reads, *step.writes)):
            place = schedule.places[value]
            life = found.setdefault(value, Lifetime(place, at if value in step.writes else 0, at))
            held = min(end, max(life.last, step.until.get(value, at)))
            life.last = held if place.region is Region.ARENA else end
        written = {(schedule.places[value], value.device) for value in filter(nbytes, step.writes)}
        for value in filter(nbytes, step.reads):
            if (found[value].place, value.device) in written:
                found[value].last = at - 1
    return found
