"""Builds each collective from EXCHANGE nodes, which only move bytes, and ordinary reductions.

    all-gather, all-to-all, copy:  EXCHANGE(parts)
    reduce-scatter:                REDUCE(EXCHANGE(parts)), over everyone's values for one's own box
    all-reduce:                    EXCHANGE(REDUCE(EXCHANGE(parts)))
    a large sum over two devices:  ADD(part, EXCHANGE(parts))

So a back end needs no arithmetic in its transport, and every replica gets the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from minitensor.base.mesh import Box, Mesh, Shard, Sharding
from minitensor.helpers import ceildiv
from minitensor.sharding.costs import is_swapped
from minitensor.sharding.groups import Group, Groups
from minitensor.sharding.rules import PARTIALS
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Exchange, Part, ResultArg

_REDUCTIONS = {partial: op for op, partial in PARTIALS.items()}


def _parts(
    mesh: Mesh, groups: Sequence[Group], lines: Sequence[int], box: Callable[[int], Box]
) -> tuple[tuple[Part, ...], ...]:
    """Who holds which box. Devices that differ along the mesh axes `lines` do not talk."""

    def part(rank: int) -> Part:
        position = mesh.coordinates(rank)
        line = sum(position[axis] * len(mesh) ** order for order, axis in enumerate(lines))
        return Part(mesh.devices[rank], tuple((at, upper(n)) for at, n in box(rank)), line)

    return tuple(tuple(map(part, group.ranks)) for group in groups)


def _received(exchange: UOp, position: int, group: Group, shape: Shape) -> UOp:
    return UOp(Ops.RESULT, exchange.dtype, (exchange,), ResultArg(position, shape, group.devices))


def redistribute(groups: Groups, multi: UOp, wanted: Sharding) -> UOp:
    """All-gather, all-to-all or a copy to other devices: each device fetches what it lacks."""
    shape, held = multi.arg
    # Along an axis that is not split, a device's own line has all that it can need.
    unsplit = (axis for axis, p in enumerate(held.placements) if not isinstance(p, Shard))
    lines = list(unsplit) if held.mesh == wanted.mesh else []
    changes = zip(held.placements, wanted.placements, strict=False)
    splits_anew = any(isinstance(after, Shard) and after != before for before, after in changes)
    name = "copy" if held.mesh != wanted.mesh else "all_to_all" if splits_anew else "all_gather"

    def parts(side: Sharding) -> tuple[tuple[Part, ...], ...]:
        return _parts(side.mesh, groups[side.mesh], lines, lambda rank: side.box(shape, rank))

    call = groups.once((shape, held, wanted), lambda: Exchange(name, parts(held), parts(wanted)))
    exchange = UOp(Ops.EXCHANGE, multi.dtype, multi.src, call)
    return groups.multi(multi, wanted, lambda *where: _received(exchange, *where))


def fetch(groups: Groups, multi: UOp, part: UOp) -> UOp:
    """One box of a tensor, on one device."""
    (shape, held), (box, mesh) = multi.arg, part.arg
    sources = _parts(held.mesh, groups[held.mesh], (), lambda rank: held.box(shape, rank))
    targets = _parts(mesh, groups[mesh], (), lambda rank: box)
    exchange = UOp(Ops.EXCHANGE, multi.dtype, multi.src, Exchange("copy", sources, targets))
    return groups.multi(part, Sharding.replicated(mesh), lambda *where: _received(exchange, *where))


def reduce_parts(groups: Groups, multi: UOp, wanted: Sharding, axis: int) -> UOp:
    """Finishes the reduction along one mesh axis: a reduce-scatter or an all-reduce."""
    shape, held = multi.arg
    mesh, count = held.mesh, held.mesh.shape[axis]
    members = groups[mesh]
    lines = [other for other in range(len(mesh.shape)) if other != axis]

    def exchange(name: str, parts: Sequence[UOp], *boxes: Callable[[int], Box]) -> UOp:
        def listed() -> Exchange:
            sources, targets = (_parts(mesh, members, lines, box) for box in boxes)
            return Exchange(name, sources, targets, is_reduction=True)

        call = groups.once((name, shape, held, wanted, axis), listed)
        return UOp(Ops.EXCHANGE, multi.dtype, tuple(parts), call)

    def reduce_scatter(have: Callable[[int], Box], own: Callable[[int], Box]) -> list[UOp]:
        """Each device stacks everyone's values for the box that it owns, and reduces them."""
        stacks = exchange(
            "reduce_scatter",
            multi.src,
            lambda rank: ((mesh.coordinates(rank)[axis], 1), *have(rank)),
            lambda rank: ((0, count), *own(rank)),
        )
        totals = []
        for position, group in enumerate(members):
            local = tuple(size for _, size in own(group.ranks[0]))
            stack = _received(stacks, position, group, (count, *local))
            total = tensors.reduce(stack, _REDUCTIONS[held.placements[axis]], [0])
            totals.append(total.reshape(local))
        return totals

    # A symbolic shape cannot be cut into flat pieces, so there each device owns the whole.
    if isinstance(wanted.placements[axis], Shard) or not isinstance(multi.size, int):
        totals = reduce_scatter(lambda r: held.box(shape, r), lambda r: wanted.box(shape, r))
        return groups.multi(multi, wanted, lambda position, *_: totals[position])

    def layer(rank: int, shift: int) -> Box:
        return (((mesh.coordinates(rank)[axis] + shift) % count, 1), *held.box(shape, rank))

    # A pair sends no more bytes by swapping whole parts, and saves several passes over memory,
    # since the sum fuses into its reader. Both get the same bits, as a + b is b + a.
    if is_swapped(held.placements[axis], count, multi.size * multi.dtype.itemsize):
        theirs = exchange("all_reduce", multi.src, lambda r: layer(r, 0), lambda r: layer(r, 1))
        return groups.multi(
            multi, wanted, lambda at, *where: multi.src[at] + _received(theirs, at, *where)
        )

    def whole(rank: int) -> Box:
        return ((0, capacity(held.local_shape(shape, rank))),)

    def piece(rank: int) -> Box:
        # The last pieces may reach past the end. Nothing is sent for that part.
        length = ceildiv(whole(rank)[0][1], count)
        return ((mesh.coordinates(rank)[axis] * length, length),)

    gathered = exchange("all_gather", reduce_scatter(whole, piece), piece, whole)
    return groups.multi(multi, wanted, lambda *where: _received(gathered, *where))
