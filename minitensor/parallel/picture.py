"""Draws which device holds which part of a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from minitensor.base.mesh import Shard
from minitensor.errors import DTypeError
from minitensor.tensor import Tensor

_MOST_CELLS = 8  # along one side
_MOST_NAMES = 4


def _ends(items: Sequence[Any]) -> list[Any]:
    """With None for what is left out in the middle."""
    return list(items) if len(items) <= _MOST_CELLS else [*items[:3], None, *items[-2:]]


def picture(tensor: Tensor) -> str:
    """A table of the tensor's parts, with the devices that hold each. It computes nothing.

    >>> mesh = Mesh([f"LLVM:{n}" for n in range(4)], dp=2, tp=2)
    >>> print(picture(Tensor.empty(5, 8).shard(mesh, dp=0, tp=1)))
    (5, 8) | 0:4    | 4:8
    -------+--------+-------
    0:3    | LLVM   | LLVM:1
    3:5    | LLVM:2 | LLVM:3
    """
    if not isinstance(tensor, Tensor):
        raise DTypeError(f"picture: needs a tensor, got {tensor!r:.60}")
    sharding, shape = tensor._sharding(), tensor.shape
    # The last axis that is split runs across, unless it is the first axis. The others run down.
    across = max([p.dim for p in sharding.placements if isinstance(p, Shard)] + [1])
    holders: dict[Any, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for rank, name in enumerate(sharding.mesh.devices):
        spans = [(at, at + size) for at, size in sharding.box(shape, rank)]
        holders[tuple(spans[:across])][tuple(spans[across : across + 1])].append(name)

    def label(spans: Any) -> str:
        return "..." if spans is None else ", ".join(f"{start}:{end}" for start, end in spans)

    def cell(row: Any, column: Any) -> str:
        names = ["..."] if row is None or column is None else holders[row][column]
        if len(names) > _MOST_NAMES:
            return f"{names[0]} and {len(names) - 1} more"
        return " ".join(names)

    columns = _ends(sorted({column for row in holders.values() for column in row}))
    table = [[str(shape), *map(label, columns)]]
    table += [
        [label(row), *(cell(row, column) for column in columns)] for row in _ends(sorted(holders))
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [" | ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([lines[0], "-+-".join("-" * width for width in widths), *lines[1:]])
