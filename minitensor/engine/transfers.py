"""Expands an exchange, which says who holds and who wants which boxes of a tensor, into copies.

    before:  A holds [0:2], B holds [2:4]; both want [0:4]
    after:   A -> A [0:2], B -> A [2:4], A -> B [0:2], B -> B [2:4]

`copies` then cuts each of those boxes into strided rows of bytes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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


@functools.lru_cache(maxsize=256)
def transfers(exchange: Exchange) -> list[Transfer]:
    """Each value is fetched once: from the device itself if it can, else from holders in turn."""
    holders: dict[int, dict[Box, dict[str, End]]] = defaultdict(lambda: defaultdict(dict))
    for argument, parts in enumerate(exchange.sources):
        for part in parts:
            holders[part.line][part.box][part.device] = End(argument, part)
    found = []
    targets = (
        End(argument, part)
        for argument, parts in enumerate(exchange.targets, len(exchange.sources))
        for part in parts
    )
    for turn, target in enumerate(targets):
        for box, ends in holders[target.part.line].items():
            if (common := _overlap(box, target.part.box)) is not None:
                source = ends.get(target.part.device) or list(ends.values())[turn % len(ends)]
                found.append(Transfer(source, target, common))
    return found


def _overlap(a: Box, b: Box) -> Box | None:
    common = []
    for (a_start, a_size), (b_start, b_size) in zip(a, b, strict=True):
        start = max(a_start, b_start)
        size = min(a_start + a_size, b_start + b_size) - start
        if size <= 0:
            return None
        common.append((start, size))
    return tuple(common)


@functools.lru_cache(maxsize=256)
def elements_sent(exchange: Exchange) -> int:
    remote = (t for t in transfers(exchange) if t.source.part.device != t.target.part.device)
    return sum(math.prod(size for _, size in transfer.box) for transfer in remote)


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
