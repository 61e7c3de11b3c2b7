"""Expands an exchange, which says who holds and who wants which boxes of a tensor, into copies.

    before:  A holds [0:2], B holds [2:4]; both want [0:4]
    after:   A -> A [0:2], B -> A [2:4], A -> B [0:2], B -> B [2:4]

`copies` then cuts each of those boxes into strided rows of bytes.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitensor.base.mesh import Box
from minitensor.schedule.copies import axes_of
from minitensor.uop.node import Dim, row_major, upper
from minitensor.uop.records import Exchange, Move, Part


class End(NamedTuple):
    argument: int  # the exchange's sources are numbered first, then its targets
    part: Part


class Transfer(NamedTuple):
    source: End
    target: End
    box: Box


class Copy(NamedTuple):
    """Rows of bytes. The offsets are from the start of each part."""

    to: int
    start: int
    length: int
    rows: int
    to_step: int
    from_step: int


class Routes(NamedTuple):
    """An exchange's transfers as arrays with a row for each, since a large mesh has millions."""

    ends: list[End]
    sources: NDArray[np.int64]  # positions in `ends`
    targets: NDArray[np.int64]
    starts: NDArray[np.int64]  # of the box, along each axis
    sizes: NDArray[np.int64]
    is_remote: NDArray[np.bool_]  # whether the two ends are on different devices


def routes(exchange: Exchange) -> Routes:
    """Each value is fetched once: from the device itself if it can, else from holders in turn."""
    sides = exchange.sources + exchange.targets
    ends = [End(argument, part) for argument, parts in enumerate(sides) for part in parts]
    count, parts = sum(map(len, exchange.sources)), [end.part for end in ends]
    lines = np.array([part.line for part in parts])
    boxes = np.array([part.box for part in parts], np.int64).reshape(len(parts), -1, 2)
    devices = np.unique([part.device for part in parts], return_inverse=True)[1]

    holders: dict[tuple[int, Box], list[int]] = defaultdict(list)
    for at, part in enumerate(parts[:count]):
        holders[part.line, part.box].append(at)
    numbers = np.array(list(map(len, holders.values())))
    listed, firsts = np.concatenate(list(holders.values())), np.cumsum(numbers) - numbers
    own = np.full((len(holders), devices.max() + 1), -1)  # by box and device
    own[np.repeat(np.arange(len(holders)), numbers), devices[listed]] = listed

    turns, held = np.nonzero(lines[count:, None] == lines[listed[firsts]])
    mine = own[held, devices[count + turns]]
    sources = np.where(mine < 0, listed[firsts[held] + turns % numbers[held]], mine)
    first, last = boxes[..., 0], boxes[..., 0] + boxes[..., 1]
    starts = np.maximum(first[sources], first[count + turns])
    sizes = np.minimum(last[sources], last[count + turns]) - starts
    overlap = (sizes > 0).all(1)
    return Routes(ends, *(x[overlap] for x in (sources, count + turns, starts, sizes, mine < 0)))


@functools.lru_cache(maxsize=256)
def transfers(exchange: Exchange) -> list[Transfer]:
    ends, *columns, _ = routes(exchange)
    return [
        Transfer(ends[source], ends[target], tuple(zip(starts, sizes, strict=True)))
        for source, target, starts, sizes in zip(*(x.tolist() for x in columns), strict=True)
    ]


@functools.lru_cache(maxsize=256)
def elements_sent(exchange: Exchange) -> int:
    found = routes(exchange)
    return int(found.sizes[found.is_remote].prod(1).sum())


def describe_transfers(exchange: Exchange, most: int = 64) -> str:
    lines = []
    for source, target, box in transfers(exchange)[:most]:
        spans = ", ".join(f"{start}:{start + size}" for start, size in box)
        lines.append(f"{source.part.device} -> {target.part.device}  [{spans}]")
    return "\n".join(lines + ["and more"] * (len(transfers(exchange)) > most))


def copies(transfer: Transfer, itemsize: int) -> Iterator[Copy]:
    ends: list[Any] = []
    for end in (transfer.source, transfer.target):
        steps = row_major([size for _, size in end.part.box])
        corners = zip(transfer.box, end.part.box, steps, strict=True)
        offset = sum((at - origin) * step for (at, _), (origin, _), step in corners)
        ends += [end.argument, offset, steps]
    return rows_of(Move(tuple(size for _, size in transfer.box), *ends), itemsize, upper)


def rows_of(move: Move, itemsize: int, value_of: Callable[[Dim], int]) -> Iterator[Copy]:
    """A strided box as copies. The longest axis that is left gives their rows."""
    sizes = (tuple(map(value_of, x)) for x in (move.shape, move.to_strides, move.from_strides))
    (length, _, _), *outer = (tuple(map(upper, axis)) for axis in axes_of(*sizes))
    *outer, (rows, to_step, from_step) = sorted(outer) or [(1, 0, 0)]
    for index in (
        itertools.product(*(range(count) for count, _, _ in outer)) if length * rows else ()
    ):
        to, start = (
            value_of(first) + sum(at * axis[side] for at, axis in zip(index, outer, strict=True))
            for side, first in ((1, move.to), (2, move.start))
        )
        yield Copy(
            to * itemsize,
            start * itemsize,
            length * itemsize,
            rows,
            to_step * itemsize,
            from_step * itemsize,
        )
