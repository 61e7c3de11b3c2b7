"""Sharding propagation: picks a row of the rule table for each node, and so its sharding.

Of a node's rows it takes the one that its sources reach with the fewest bytes sent:

    DOT(x: S(0), w: R)      takes the row  S(0), R -> S(0)
    DOT(x: S(1), w: R)      takes the row  S(1), S(0) -> P, since slicing w sends nothing

The graph is not changed. A choice depends only on the node, and is kept while the node lives.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.base.mesh import Mesh, Partial, Shard, Sharding
from minitensor.helpers import LruCache
from minitensor.sharding.costs import bytes_sent
from minitensor.sharding.rules import PARTIALS, SUM, R, Row, is_lookup, rows_of
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ANNOTATIONS
from minitensor.uop.records import Collect
from minitensor.uop.rewrite import toposort
from minitensor.uop.tensors import is_zero


class Choice(NamedTuple):
    inputs: tuple[Sharding, ...]  # what the sources must be resharded to
    computed: Sharding  # what the op then gives
    restored: Sharding | None = None  # what that is resharded to, if it is

    @property
    def output(self) -> Sharding:
        return self.restored or self.computed


_TRANSPARENT = (*ANNOTATIONS, Ops.CALL, Ops.DELAY)
_SOURCES = (Ops.BUFFER, Ops.RESHARD, Ops.MULTI, Ops.CARRY)
_LOCAL = 1e-6  # what a conversion costs that sends nothing: only enough to break ties

_choices: weakref.WeakKeyDictionary[UOp, Choice] = weakref.WeakKeyDictionary()
_by_signature: LruCache[object, Choice] = LruCache(4096)  # layers and steps repeat


def sharding_of(node: UOp) -> Sharding:
    """How a node that has devices is laid out on them."""
    if node.op in _SOURCES:
        return node.arg if node.op is Ops.RESHARD else node.arg.sharding  # type: ignore[no-any-return]
    if node.device is not None and _is_one_device(node.device):
        return Sharding.replicated(node.device)
    return choice_of(node).output


def is_partial(node: UOp) -> bool:
    """Whether the devices' parts of a node have yet to be reduced."""
    if node.device is None or len(node.device) == 1 or node.op is Ops.CUSTOM_KERNEL:
        return False
    return (sharding := sharding_of(node)) != sharding.without_partial()


def choice_of(node: UOp) -> Choice:
    if (choice := _choices.get(node)) is not None:
        return choice
    if node.device is not None and all(x.device is None or x in _choices for x in node.src):
        return _choices.setdefault(node, _choose(node, node.device))
    for pending in toposort([node], lambda n: n in _choices or _is_given(n)):
        if pending.device is not None and pending not in _choices:
            _choices[pending] = _choose(pending, pending.device)
    return _choices[node]


def _is_given(node: UOp) -> bool:
    """Whether the node's sharding is known without looking at its sources."""
    return node.op in _SOURCES or node.device is None or _is_one_device(node.device)


def _is_one_device(mesh: Mesh) -> bool:
    return mesh.shape == (1,)


def _choose(node: UOp, mesh: Mesh) -> Choice:
    copied = Sharding.replicated(mesh)
    if node.op is Ops.CARRY:
        return Choice((node.arg.sharding, copied), node.arg.sharding)
    if node.op is Ops.LOOP:
        return Choice((copied, *_loop_sources(Loop.of(node))), copied)
    if node.op in _SOURCES:
        return Choice((), sharding_of(node))
    if _is_given(node):
        return Choice((copied,) * len(node.src), copied)
    if node.op is Ops.RESULT and node.src[0].op is Ops.LOOP:
        return Choice((), _loop_result(node))
    if node.op is Ops.RESULT:
        return Choice((), _choices[node.src[0]].inputs[node.arg.position])
    held = tuple(_choices[x].output if x.device == mesh else copied for x in node.src)
    if node.op in (*_TRANSPARENT, Ops.CUSTOM_KERNEL):
        return Choice(held, held[0])
    if node.op is Ops.UNPACK:
        return Choice(held, node.arg.tiles.sharding_of_values(held[0], len(node.shape)))
    if all(sharding == copied for sharding in held):
        return Choice(held, copied)

    def choose() -> Choice:
        choice = cheapest(node.src, held, [Row((R,) * len(held), R), *rows_of(node)], node)
        return choice._replace(restored=_restored(node, held, choice))

    return _by_signature.get((signature(node), held, _is_lowered(node)), choose)


def signature(node: UOp) -> object:
    """All that a primitive's rows depend on."""
    sources = [(x.shape, x.dtype, x if x.op is Ops.CONST else is_zero(x)) for x in node.src]
    return node.op, node.dtype, node.arg, is_lookup(node), *sources


def _loop_sources(loop: Loop) -> list[Sharding]:
    """A carry lies alike in all iterations. A partial sum is finished once, after the last."""
    carried = [carry.arg.sharding for carry in loop.carries]
    outputs = [sharding_of(value) for _, value in loop.outputs]
    is_summed = [collect is Collect.SUM for collect, _ in loop.outputs]
    return [*carried, *carried] + [
        x if summed and set(x.placements) & set(PARTIALS.values()) <= {SUM} else x.without_partial()
        for x, summed in zip(outputs, is_summed, strict=True)
    ]


def _loop_result(result: UOp) -> Sharding:
    loop = result.src[0]
    at = 1 + loop.arg.carries + result.arg.position
    each: Sharding = _choices[loop].inputs[at]
    if len(result.shape) == len(loop.src[at].shape):
        return each
    stacked = (Shard(p.dim + 1) if isinstance(p, Shard) else p for p in each.placements)
    return Sharding(each.mesh, tuple(stacked), each.chunks)


def _restored(node: UOp, held: Sequence[Sharding], choice: Choice) -> Sharding | None:
    """An op that works across a split, such as a flip, hands its result on with that split.

    So a batch stays split by examples, which is what the next op and a custom kernel expect.
    """
    placements = list(choice.computed.placements)
    for axis, computed in enumerate(placements):
        moves = [
            (have.placements[axis], want.placements[axis], len(x.shape))
            for x, have, want in zip(node.src, held, choice.inputs, strict=True)
        ]
        splits = [(have, want, rank) for have, want, rank in moves if isinstance(have, Shard)]
        if splits and not isinstance(computed, Partial) and all(a != b for a, b, _ in splits):
            before, _, rank = splits[0]
            size = node.shape[before.dim] if rank == len(node.shape) else 0
            placements[axis] = before if isinstance(size, int) and size > 0 else computed
    if tuple(placements) == choice.computed.placements:
        return None
    return Sharding.even(choice.computed.mesh, placements, node.shape)


def cheapest(
    sources: Sequence[UOp], held: Sequence[Sharding], rows: Sequence[Row], node: UOp | None = None
) -> Choice:
    """For each mesh axis in turn, the row that the sources reach with the fewest bytes sent.

    Without a `node`, the rows are a custom kernel's: each argument gets its shortest chunks.
    """
    mesh = held[0].mesh
    choice = Choice((Sharding.replicated(mesh),) * len(sources), Sharding.replicated(mesh))
    for axis in range(len(mesh.shape)):
        # Parts that add up along one axis cannot also be compared along another.
        pending = {p for p in choice.computed.placements if isinstance(p, Partial)}
        usable = [r for r in rows if not isinstance(r.output, Partial) or pending <= {r.output}]
        if node is not None and not any(isinstance(h.placements[axis], Shard) for h in held):
            # A split that no operand has would save half an all-reduce now, and clash later.
            usable = [r for r in usable if not any(isinstance(p, Shard) for p in r.inputs)]
        options = [(_extended(choice, row, axis, sources, held, node), row) for row in usable]
        choice = min(options, key=lambda o: _cost(o[0], o[1], axis, sources, held, node))[0]
    return choice


def _extended(
    choice: Choice,
    row: Row,
    axis: int,
    sources: Sequence[UOp],
    held: Sequence[Sharding],
    node: UOp | None,
) -> Choice:
    """`choice` with `row` on one more mesh axis."""
    wanted = list(zip(choice.inputs, row.inputs, sources, strict=True))
    if node is None:
        return Choice(tuple(s.placed(axis, p, x.shape) for s, p, x in wanted), choice.computed)
    # All split operands share one chunk length: that of the largest which is split so already.
    by_size = sorted(
        zip(sources, held, row.inputs, strict=True), key=lambda x: -capacity(x[0].shape)
    )
    kept = (h.chunks[axis] for _, h, p in by_size if h.placements[axis] == p)
    chunk = next((length for length in kept if length), 0)
    chunk = max(s.placed(axis, p, x.shape, chunk).chunks[axis] for s, p, x in wanted)
    chunk = math.ceil(chunk / row.scale.denominator) * row.scale.denominator
    inputs = tuple(s.placed(axis, p, x.shape, chunk) for s, p, x in wanted)
    computed = choice.computed.placed(axis, row.output, node.shape, int(chunk * row.scale))
    return Choice(inputs, computed)


def _cost(
    choice: Choice,
    row: Row,
    axis: int,
    sources: Sequence[UOp],
    held: Sequence[Sharding],
    node: UOp | None,
) -> float:
    devices = choice.computed.mesh.shape[axis]
    cost = 0.0
    partial_size = 0
    for x, have, want in zip(sources, held, choice.inputs, strict=True):
        before, after = have.placements[axis], want.placements[axis]
        partial_size += capacity(x.shape) if isinstance(before, Partial) else 0
        if (before, have.chunks[axis]) != (after, want.chunks[axis]):
            if isinstance(after, Partial) and after != SUM:
                return math.inf  # only a sum can be begun from copies
            sent = bytes_sent(before, R if after == SUM else after, devices)
            if after == SUM:  # that sends nothing itself, but costs a whole all-reduce later
                sent = 0 if is_zero(x) else sent + 2 * devices
            cost += _LOCAL + sent * capacity(x.shape) * x.dtype.itemsize
    if node is not None and isinstance(row.output, Partial):
        # Putting off a reduction must not make it larger, nor change what it gives.
        grows = partial_size and capacity(node.shape) > partial_size
        is_refused = (grows or not row.exact) and not _is_lowered(node)
        cost += math.inf if is_refused else _LOCAL / 2
    return cost


def _is_lowered(node: UOp) -> bool:
    """Whether its sources are parts already. They then fit the row that was chosen for the whole.

    That row must win again, though a reason for it, such as an operand of zeros, no longer shows.
    """
    return any(source.op is Ops.MULTI for source in node.src)
