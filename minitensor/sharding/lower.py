"""Lowers a graph of whole tensors to each device's work, by moving MULTI from inputs to outputs.

A MULTI is a whole tensor given by its parts, one for each group of devices. An op on it becomes
that op on the parts, and a RESHARD becomes a collective or a local slice. Over two devices:

    before:  RESHARD(NEG(x: (8,) S(0)), R)
    after:   MULTI(RESULT(EXCHANGE(NEG(PARAM: (4,)))))
"""

from __future__ import annotations

import dataclasses
from operator import attrgetter

from minitensor.base.mesh import Partial, Shard, Sharding
from minitensor.sharding.collectives import fetch, redistribute, reduce_parts
from minitensor.sharding.groups import Group, Groups, coordinate
from minitensor.sharding.placement import sharding_of
from minitensor.sharding.rules import SUM, R
from minitensor.uop import loops, tensors
from minitensor.uop.loops import Loop
from minitensor.uop.node import Dim, Shape, UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import PRIMITIVES
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.records import ParamArg
from minitensor.uop.rewrite import graph_rewrite

_MULTI, _op_of = Ops.MULTI, attrgetter("op")
_SHAPE_IS_ARG = {Ops.RESHAPE, Ops.EXPAND}
_SHAPE_IN_ARG = {Ops.PAD, Ops.SHRINK, Ops.FOLD, Ops.UNPACK}


def buffer_per_device(ctx: Groups, stored: UOp) -> UOp:
    def part(position: int, group: Group, shape: Shape) -> UOp:
        return UOp(Ops.PARAM, stored.dtype, (), ParamArg(stored.arg.identity, shape, group.devices))

    return ctx.multi(stored, stored.arg.sharding, part)


def source_per_device(ctx: Groups, node: UOp) -> UOp | None:
    """Every device makes a value that needs no data for itself."""
    if node.src[0].device is not None:
        return None
    return ctx.multi(
        node, node.arg, lambda _, group, shape: UOp(Ops.ON, node.dtype, node.src, group.devices)
    )


def compute_per_device(ctx: Groups, node: UOp) -> UOp | None:
    """The sources fit a row of the rule table, so each device applies the op to its own parts."""
    if _MULTI not in map(_op_of, node.src):
        return None

    def part(position: int, group: Group, shape: Shape) -> UOp:
        sources = tuple([x.src[position] if x.op is _MULTI else x for x in node.src])
        if node.op in _SHAPE_IS_ARG:
            return UOp(node.op, node.dtype, sources, shape)
        if node.op in _SHAPE_IN_ARG:
            return UOp(node.op, node.dtype, sources, node.arg._replace(shape=shape))
        return UOp(node.op, node.dtype, sources, node.arg)

    return ctx.multi(node, sharding_of(node), part)


def _first_held(held: Sharding, axis: int) -> UOp | None:
    """Where a device's part starts along an axis, if that is split."""
    axes = [at for at, p in enumerate(held.placements) if p == Shard(axis)]
    starts = (coordinate(held.mesh, at) * held.chunks[at] for at in axes)
    return sum(starts, start=as_index(0)) if axes else None


def _in_own_part(index: UOp, first: UOp, size: Dim, otherwise: int) -> tuple[UOp, UOp]:
    """Whether a device's part holds each position, and where. An index of rows stays one."""
    at = (index.src[0] if index.op is Ops.EXPAND else index) - first.cast(index.dtype)
    is_held = (at >= 0) & (at < size)
    return is_held.expand(index.shape), is_held.where(at, otherwise).expand(index.shape)


def lookup_in_own_part(ctx: Groups, node: UOp, table: UOp, index: UOp) -> UOp | None:
    """A GATHER along a split axis. A device takes what it holds, and gives zeros for the rest."""
    if (first := _first_held(table.arg.sharding, node.arg)) is None:
        return None

    def part(position: int, group: Group, shape: Shape) -> UOp:
        own = table.src[position]
        is_held, at = _in_own_part(index.src[position], first, own.shape[node.arg], 0)
        return is_held.where(tensors.gather(own, at, node.arg), UOp.const(0, node.dtype))

    given: Sharding = index.arg.sharding
    for axis, placement in enumerate(table.arg.sharding.placements):
        if placement in (Shard(node.arg), SUM):
            given = given.placed(axis, SUM, node.shape)
    return ctx.multi(node, given, part)


def write_in_own_part(ctx: Groups, node: UOp, table: UOp, index: UOp, rows: UOp) -> UOp | None:
    """A SCATTER along a split axis. A device skips what it does not hold, or adds zeros."""
    if (first := _first_held(table.arg.sharding, node.arg.axis)) is None:
        return None

    def part(position: int, group: Group, shape: Shape) -> UOp:
        skips, values = node.arg.distinct, rows.src[position]
        is_held, at = _in_own_part(index.src[position], first, shape[node.arg.axis], -skips)
        return node.with_src(table.src[position], at, values if skips else is_held.where(values, 0))

    return ctx.multi(node, sharding_of(node), part)


def attend_own_queries(ctx: Groups, node: UOp) -> UOp | None:
    """Under a causal mask, a device's first query sees as many more keys as it comes later."""
    form, (query, key) = node.arg.fused, node.src[1:3]
    if not form.causal or query.op is not Ops.MULTI:
        return None
    if (first := _first_held(query.arg.sharding, len(query.shape) - 2)) is None:
        return None
    lead = first + form.lead(query.shape[-2], key.shape[-2])
    callee = node.arg._replace(fused=dataclasses.replace(form, has_lead=True))

    def part(position: int, group: Group, shape: Shape) -> UOp:
        return node.rebuilt((*(x.src[position] for x in node.src), lead), callee)

    return ctx.multi(node, sharding_of(node), part)


def kernel_per_device(ctx: Groups, result: UOp, kernel: UOp) -> UOp | None:
    """Each device runs the variant for its shapes. One without a variant has nothing to write."""
    if kernel.src[0].op is not Ops.MULTI:
        return None
    slot: int = result.arg.position

    def part(position: int, group: Group, shape: Shape) -> UOp:
        arguments = tuple(argument.src[position] for argument in kernel.src)
        shapes = tuple(argument.shape for argument in arguments)
        variants = tuple(variant for variant in kernel.arg.variants if variant[0] == shapes)
        if not variants:
            return arguments[slot]
        local = dataclasses.replace(kernel.arg, variants=variants)
        call = UOp(Ops.CUSTOM_KERNEL, kernel.dtype, arguments, local)
        return tensors.result(call, slot, arguments[slot], group.devices)

    return ctx.multi(result, kernel.src[slot].arg.sharding, part)


def carry_per_device(ctx: Groups, node: UOp, initial: UOp) -> UOp:
    def part(position: int, group: Group, shape: Shape) -> UOp:
        own = Sharding.replicated(group.devices)
        return loops.carry(initial.src[position], node.src[1], node.arg.position, own)

    return ctx.multi(node, node.arg.sharding, part)


def loop_over_parts(ctx: Groups, result: UOp, node: UOp) -> UOp | None:
    """All groups stay in one loop, since collectives in its body may join them."""
    if node.src[1].op is not Ops.MULTI:
        return None
    parts = ctx.once(node, lambda: _local_results(Loop.of(node)))[result.arg.position]
    return ctx.multi(result, sharding_of(result), lambda position, *_: parts[position])


def _local_results(loop: Loop) -> list[list[UOp]]:
    carries, nexts = (tuple(p for x in side for p in x.src) for side in (loop.carries, loop.nexts))
    outputs = tuple((collect, part) for collect, value in loop.outputs for part in value.src)
    results = iter(Loop(loop.counter, carries, nexts, outputs).results())
    return [[next(results) for _ in value.src] for value in loop.roots]


def finish_reduction(ctx: Groups, node: UOp, multi: UOp) -> UOp | None:
    held, wanted = multi.arg.sharding, node.arg
    for axis, placement in enumerate(held.placements):
        if isinstance(placement, Partial) and wanted.placements[axis] != placement:
            return reduce_parts(ctx, multi, wanted, axis)
    return None


def _changed_axes(held: Sharding, wanted: Sharding) -> list[int]:
    before, after = (zip(s.placements, s.chunks, strict=True) for s in (held, wanted))
    return [axis for axis, (a, b) in enumerate(zip(before, after, strict=True)) if a != b]


def begin_sum(ctx: Groups, node: UOp, multi: UOp) -> UOp | None:
    """A copied value is a sum to which the first device brings everything."""
    held, wanted = multi.arg.sharding, node.arg
    if held.mesh != wanted.mesh:
        return None
    axes = [a for a in _changed_axes(held, wanted) if isinstance(wanted.placements[a], Partial)]
    if not axes:
        return None
    first = sum((coordinate(held.mesh, axis) for axis in axes), start=as_index(0)).eq(0)
    return ctx.multi(node, wanted, lambda position, *_: first.where(multi.src[position], 0))


def slice_locally(ctx: Groups, node: UOp, multi: UOp) -> UOp | None:
    """A device that holds a copy takes its shard from that, at an offset of its own."""
    held, wanted = multi.arg.sharding, node.arg
    if held.mesh != wanted.mesh:
        return None
    starts: list[Dim] = [0] * len(node.shape)
    for axis in _changed_axes(held, wanted):
        placement = wanted.placements[axis]
        nests = isinstance(placement, Shard) and placement not in held.placements[axis:]
        if held.placements[axis] != R or not nests:
            return None
        starts[placement.dim] += coordinate(held.mesh, axis) * wanted.chunks[axis]
    return ctx.multi(
        node, wanted, lambda position, _, shape: tensors.shrink(multi.src[position], starts, shape)
    )


def move_between_devices(ctx: Groups, node: UOp, multi: UOp) -> UOp:
    return redistribute(ctx, multi, node.arg)


def take_part(ctx: Groups, node: UOp, multi: UOp) -> UOp:
    return fetch(ctx, multi, node)


_reshard = UPat(Ops.RESHARD, src=(UPat(Ops.MULTI, name="multi"),), name="node")
_lookup = UPat(Ops.MULTI, name="table"), UPat(Ops.MULTI, name="index")
_write = *_lookup, UPat(Ops.MULTI, name="rows")
_carry = UPat(Ops.CARRY, src=(UPat(Ops.MULTI, name="initial"), UPat()), name="node")
_result = UPat(Ops.RESULT, src=(UPat(Ops.CUSTOM_KERNEL, name="kernel"),), name="result")

lower_multi = PatternMatcher(
    [
        (UPat(Ops.BUFFER, name="stored"), buffer_per_device),
        (UPat(Ops.RESHARD, name="node"), source_per_device),
        (UPat(Ops.GATHER, src=_lookup, name="node"), lookup_in_own_part),
        (UPat(Ops.SCATTER, src=_write, name="node"), write_in_own_part),
        (UPat(Ops.CALL, name="node"), attend_own_queries),
        (UPat((*PRIMITIVES, Ops.CALL, Ops.DELAY, Ops.UNPACK), name="node"), compute_per_device),
        (_result, kernel_per_device),
        (_carry, carry_per_device),
        (UPat(Ops.RESULT, src=(UPat(Ops.LOOP, name="node"),), name="result"), loop_over_parts),
        (_reshard, finish_reduction),
        (_reshard, begin_sum),
        (_reshard, slice_locally),
        (_reshard, move_between_devices),
        (UPat(Ops.PART, src=(UPat(Ops.MULTI, name="multi"),), name="node"), take_part),
    ]
)


def lower_to_devices(sink: UOp) -> UOp:
    return graph_rewrite(sink, lower_multi, Groups(sink), name="lower to devices")
