"""Inserts a RESHARD wherever a source does not lie as the row chosen for its consumer needs.

    before:  EXP(DOT(x: S(1), w: R))
    after:   EXP(RESHARD(DOT(x, RESHARD(w, S(0))): P, R))

Afterwards every tensor has devices, no result is partial, and every RESHARD is one elementary
step: it finishes a reduction, moves data, or begins a sum.
"""

from __future__ import annotations

from minitensor.base.counters import log
from minitensor.base.mesh import Mesh, Partial, Shard, Sharding
from minitensor.base.settings import DEBUG, Switch
from minitensor.dtype import dtypes
from minitensor.sharding.costs import next_reduction
from minitensor.sharding.placement import choice_of, is_partial, sharding_of
from minitensor.sharding.rules import SUM, R
from minitensor.uop import tensors
from minitensor.uop.node import Shape, UOp
from minitensor.uop.numbers import is_number_variable
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS, ELEMENTWISE, PRIMITIVES
from minitensor.uop.packing import is_unpacked
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.rewrite import graph_rewrite, map_graph

# For each mesh, what the nodes that had no device became there.
Pinned = dict[Mesh, dict[UOp, UOp]]
_BY_KEY = ("key", "value")  # those of attention's operands and results that have a row for each key


def is_immediate(node: UOp) -> bool:
    """Whether a node is a scalar that every kernel has without any memory."""
    operand = node.src[0] if node.op in COMPARISONS else node
    symbolic = operand.dtype is dtypes.index and node.device is None
    return symbolic or node.op in (Ops.CONST, Ops.VAR) or is_number_variable(node)


def _pin(ctx: Pinned, root: UOp, mesh: Mesh) -> UOp:
    """A value that has no device, computed by each device of `mesh` for itself."""
    done, copied = ctx.setdefault(mesh, {}), Sharding.replicated(mesh)

    def is_leaf(node: UOp) -> bool:
        return node in done or is_immediate(node) or node.op is Ops.ANYWHERE or not node.src

    def pinned(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if is_leaf(node):
            return done[node] if node in done else tensors.reshard(node, copied)
        if (node.op in ELEMENTWISE or node.op is Ops.SLICE) and not all(
            map(is_immediate, node.src)
        ):
            pairs = zip(node.src, sources, strict=True)
            sources = tuple(old if is_immediate(old) else new for old, new in pairs)
        return UOp(node.op, node.dtype, sources, node.arg)

    return map_graph([root], pinned, is_leaf, done)[root]


def _resharded(node: UOp, sharding: Sharding) -> UOp:
    """Unlike `tensors.reshard`, this never looks through `node`."""
    return UOp(Ops.RESHARD, node.dtype, (node,), sharding)


def fit_sources(node: UOp) -> UOp | None:
    """Puts a RESHARD before each source that is not where the node's row needs it."""
    if node.device is None:
        return None
    if node.device.shape == (1,) and all(
        x.device is node.device or (x.op is Ops.CONST and node.op in ELEMENTWISE) for x in node.src
    ):
        return None
    choice = choice_of(node)
    sources = []
    for source, wanted in zip(node.src, choice.inputs, strict=True):
        inline = source.op is Ops.COUNTER or (
            node.op in ELEMENTWISE and is_immediate(source) and wanted == wanted.without_partial()
        )
        if not inline and (source.device is None or sharding_of(source) != wanted):
            if DEBUG >= 1 and source.device is not None:
                _explain(node, sharding_of(source), wanted, choice.computed)
            source = _resharded(source, wanted)
        sources.append(source)
    fitted = node.with_src(*sources)
    return fitted if choice.restored is None else _resharded(fitted, choice.restored)


def follow_body(node: UOp) -> UOp | None:
    """A CALL has no rows. If its body splits only the batch and the queries, so do its operands."""
    if node.device is None:
        return None
    body, *operands = node.src
    if body.device is None:
        return body
    form, rows = node.arg.fused, Shard(len(node.shape) - 2)
    given = sharding_of(body)
    queries, keys = (
        sharding_of(x) if x.device == given.mesh else Sharding.replicated(given.mesh)
        for x in operands[:2]
    )
    # The gradient of a key is a sum over all queries.
    where_split = SUM if form.results[node.arg.result] in _BY_KEY else rows
    by_query = by_key = given
    for axis, placement in enumerate(given.placements):
        if (placement, queries.placements[axis], keys.placements[axis]) == (where_split, rows, R):
            chunk = given.chunks[axis] or queries.chunks[axis]
            by_query = by_query.placed(axis, rows, operands[0].shape, chunk)
            by_key = by_key.placed(axis, R, operands[1].shape)
        elif placement != R and not (isinstance(placement, Shard) and placement.dim < rows.dim):
            return body
    wanted = (by_key if name in _BY_KEY else by_query for name in form.operands)
    placed = (
        x if x.device is not None and sharding_of(x) == sharding else _resharded(x, sharding)
        for x, sharding in zip(operands, wanted, strict=True)
    )
    return node.with_src(body, *placed)


def _explain(node: UOp, held: Sharding, wanted: Sharding, output: Sharding) -> None:
    axes = zip(held.placements, wanted.placements, output.placements, strict=False)
    if any(isinstance(before, Shard) and after == out == R for before, after, out in axes):
        shapes = ", ".join(str(source.shape) for source in node.src)
        log(f"sharding: {node.op.name} of {shapes} has no rule for {held}, so it is replicated")


def _next_step(held: Sharding, wanted: Sharding, shape: Shape) -> Sharding:
    """The first elementary step of a resharding: finish a reduction, move, or begin a sum."""
    same_mesh = held.mesh == wanted.mesh
    goal = wanted.placements if same_mesh else (R,) * len(held.placements)
    if (reduction := next_reduction(held.placements, goal)) is not None:
        axis, after = reduction
        return held.placed(axis, after, shape, 0 if after == R else wanted.chunks[axis])
    moved = wanted
    for axis, after in enumerate(wanted.placements):
        if isinstance(after, Partial) and not (same_mesh and held.placements[axis] == after):
            moved = moved.placed(axis, R, shape)
    return wanted if moved == held else moved


def _moved_packed(value: UOp, wanted: Sharding) -> UOp | None:
    """If a value is a quantized weight, the same with its bytes sent where `wanted` needs them."""
    if value.op is Ops.UNPACK:
        tiles, shape = value.arg
        of_bytes = tiles.sharding_of_bytes(wanted, shape)
        if tiles.sharding_of_values(of_bytes, len(shape)) != wanted:  # it would cut tiles
            of_bytes = Sharding.replicated(wanted.mesh)
        return value.with_src(_resharded(value.src[0], of_bytes))
    if value.op is Ops.PERMUTE:
        placements = (
            Shard(value.arg[p.dim]) if isinstance(p, Shard) else p for p in wanted.placements
        )
        wanted = Sharding(wanted.mesh, tuple(placements), wanted.chunks)
    elif value.op is not Ops.CAST:
        return None
    moved = _moved_packed(value.src[0], wanted)
    return None if moved is None else value.with_src(moved)


def send_packed(node: UOp, source: UOp) -> UOp | None:
    """A quantized weight travels as its bytes. A device that has a copy reads its part in place."""
    if not is_unpacked(source) or sharding_of(source) in (
        node.arg,
        Sharding.replicated(node.arg.mesh),
    ):
        return None
    moved = _moved_packed(source, node.arg) if node.arg == node.arg.without_partial() else None
    return None if moved is None else node.with_src(moved)


def delay_packed(node: UOp) -> UOp | None:
    """The second copy of a quantized weight is one of its bytes."""
    value, *triggers = node.src
    if value.op not in (Ops.UNPACK, Ops.CAST) or not is_unpacked(value):
        return None
    return value.with_src(UOp(Ops.DELAY, value.src[0].dtype, (value.src[0], *triggers), node.arg))


def split_reshard(ctx: Pinned, node: UOp, source: UOp) -> UOp | None:
    if source.op is Ops.ANYWHERE:  # each device is sent its part, and not the whole to slice
        return node.with_src(source.src[0])
    if source.device is None:
        pinned = _pin(ctx, source, node.arg.mesh)
        return None if pinned is node else node.with_src(pinned)
    held = sharding_of(source)
    if held == node.arg:
        return source
    if source.op is Ops.RESHARD and source.src[0].device and sharding_of(source.src[0]) == node.arg:
        return source.src[0]  # there and back again
    step = _next_step(held, node.arg, node.shape)
    if step != node.arg:
        return node.with_src(node.rebuilt(node.src, step))
    if Switch.on and is_partial(source):
        node.origin = _start_of_sum(source).origin
    return None


def _start_of_sum(node: UOp) -> UOp:
    """The product or reduction that left a value partial. Its line is that of the collectives."""

    def carries_sum(x: UOp) -> bool:
        return is_partial(x) and (x.op is not Ops.RESHARD or is_partial(x.src[0]))

    while (source := next(filter(carries_sum, node.src), None)) is not None:
        node = source
    return node


def reduce_partial_results(node: UOp) -> UOp:
    """What the user gets is never partial."""
    return node.with_src(*map(_settled, node.src))


def _settled(root: UOp) -> UOp:
    sharding = sharding_of(root)
    without_partial = sharding.without_partial()
    return root if sharding == without_partial else _resharded(root, without_partial)


_insert = PatternMatcher(
    [
        (UPat((*PRIMITIVES, Ops.CUSTOM_KERNEL, Ops.CARRY, Ops.LOOP), name="node"), fit_sources),
        (UPat(Ops.CALL, name="node"), follow_body),
        (UPat(Ops.DELAY, name="node"), delay_packed),
        (UPat(Ops.RESHARD, src=(UPat(name="source"),), name="node"), send_packed),
        (UPat(Ops.RESHARD, src=(UPat(name="source"),), name="node"), split_reshard),
        (UPat((Ops.SINK, Ops.PART), name="node"), reduce_partial_results),
    ]
)


def insert_reshards(sink: UOp) -> UOp:
    return graph_rewrite(sink, _insert, {}, name="insert reshards")
