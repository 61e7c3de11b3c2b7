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
from collections.abc import Iterator
from typing import NamedTuple

from minitensor.base.mesh import Box
from minitensor.uop.node import row_major
from minitensor.uop.records import Exchange, Part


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
    offsets, strides = [], []
    for end in (transfer.target, transfer.source):
        steps = [step * itemsize for step in row_major([size for _, size in end.part.box])]
        corners = zip(transfer.box, end.part.box, steps, strict=True)
        offsets.append(sum((at - origin) * step for (at, _), (origin, _), step in corners))
        strides.append(steps)

    # From the inside out, as (count, target step, source step). Axes merge where both sides allow.
    axes = [(itemsize, 1, 1)]
    for (_, size), to_step, from_step in reversed(list(zip(transfer.box, *strides, strict=True))):
        count, inner_to, inner_from = axes[-1]
        if (to_step, from_step) == (count * inner_to, count * inner_from):
            axes[-1] = (count * size, inner_to, inner_from)
        elif size > 1:
            axes.append((size, to_step, from_step))
    rows, outer = axes[1] if len(axes) > 1 else (1, 0, 0), axes[2:]
    for index in itertools.product(*(range(count) for count, _, _ in outer)):
        to, start = (
            offsets[side] + sum(at * axis[side + 1] for at, axis in zip(index, outer, strict=True))
            for side in (0, 1)
        )
        yield Copy(to, start, axes[0][0], *rows)
