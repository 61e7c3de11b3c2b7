"""Names a kernel after what it does, as in `matmul_bias_gelu_1024x1024x256`, and finds its line."""

from __future__ import annotations

import math
from collections.abc import Sequence

from minitensor.base.origins import BUCKET, NOWHERE, Origin
from minitensor.schedule.loops import is_stack_write
from minitensor.uop import tensors
from minitensor.uop.kernel import KernelKind
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS

_MOST_WORDS = 4
_COPIES = {Ops.CONTIGUOUS, Ops.DELAY, Ops.ON}
_SILENT = VIEWS | _COPIES
_ANCHORS = (Ops.DOT, Ops.ATTENTION, Ops.REDUCE, Ops.SCATTER, Ops.SCAN, Ops.SORT)
_SHORT = {
    **dict.fromkeys(("linear", "dot"), "matmul"),
    "scaled_dot_product_attention": "attention",
    "sparse_categorical_crossentropy": "crossentropy",
    "cross_entropy": "crossentropy",
    "getitem": "index",
    "setitem": "write",
    "truediv": "div",
    "backward": "add",  # to the gradient that was there
}
_REDUCTIONS = {Ops.ADD: "sum", Ops.MUL: "prod"}
# They only ask for a value, or say where it is to be.
_NO_WORK = {"realize", "numpy", "item", "tolist", "shard", "to", "contiguous", "assign", ""}


def _origin(node: UOp) -> Origin:
    """A copy into a bucket is from the line whose value it copies."""
    origin = node.origin or NOWHERE
    if origin.op == BUCKET and node.op is Ops.UPDATE:
        while (node := node.src[-1]).op is Ops.RESHAPE:
            pass
        return (node.origin or origin)._replace(op=BUCKET)
    return origin


def _line(node: UOp) -> tuple[tuple[str, ...], bool]:
    origin = _origin(node)
    return origin.stack, origin.is_backward


def _as_written(node: UOp) -> tuple[int, int]:
    return _origin(node).number, node.serial


def _is_broadcast(node: UOp) -> bool:
    while node.op in VIEWS and node.op is not Ops.EXPAND:
        node = node.src[0]
    return node.op is Ops.EXPAND


def _finishes_collective(node: UOp) -> bool:
    """Whether it reduces the parts that the devices have sent, or adds the one of a pair's swap."""
    source = tensors.behind_reshapes(node.src[-1])
    is_received = source.op is Ops.RESULT and source.src[0].op is Ops.EXCHANGE
    name = "reduce_scatter" if node.op is Ops.REDUCE else "all_reduce"
    return is_received and source.src[0].arg.name == name


def _word(node: UOp, kind: KernelKind) -> str:
    op, is_backward = _origin(node).op, _origin(node).is_backward
    has_bias = op in ("linear", "conv2d", "conv_transpose2d")
    if node.op is Ops.ADD and _finishes_collective(node):
        op = "sum_parts"
    elif node.op is Ops.ADD and not is_backward and any(map(_is_broadcast, node.src)):
        op = "bias" if has_bias or (kind is KernelKind.CONTRACTION and op in ("add", "")) else op
    elif node.op is Ops.REDUCE:
        reduction = _REDUCTIONS.get(node.arg.op, node.arg.op.name)
        if _finishes_collective(node):
            op = f"{reduction}_parts"
        else:
            op = "bias" if has_bias and is_backward else op or reduction
    word = (op or node.op.name).lower()
    return _SHORT.get(word, word)


def _telling(
    kind: KernelKind, rounds: int, stages: Sequence[UOp], inlined: Sequence[UOp]
) -> list[UOp]:
    """The nodes to name a kernel after, in the order in which they were written."""
    # Cheap values from earlier lines, and small ones, are computed along the way and say little.
    # But a plain map is nothing else, so there only the other direction's are left out.
    homes, since = set(map(_line, stages)), min(map(_as_written, stages))
    directions = {is_backward for _, is_backward in homes if kind is KernelKind.MAP}
    near = [
        x
        for x in inlined
        if _as_written(x) > since or _line(x) in homes or _origin(x).is_backward in directions
    ]
    for candidates in ((*stages, *near), inlined):
        nodes = [x for x in candidates if x.op not in _SILENT and not is_stack_write(x)]
        if nodes := [x for x in nodes if x.op is not Ops.CAST] or nodes:
            large = min(rounds, max(capacity(x.shape) for x in nodes))
            nodes = [x for x in nodes if x.op in _ANCHORS or capacity(x.shape) >= large]
            return sorted(nodes, key=_as_written)
    # It only moves or fills, so the last op that asked for that names it.
    moves = [x for x in (*stages, *inlined) if _origin(x).op not in _NO_WORK]
    return [max(moves, key=lambda x: (x.op not in _COPIES, _as_written(x)))] if moves else []


def kernel_name(
    kind: KernelKind, counters: Sequence[UOp], stages: Sequence[UOp], inlined: Sequence[UOp]
) -> tuple[str, Origin]:
    """The name, and the origin of the main op. With no nodes to go by, it is the kind's name."""
    extents = [upper(counter.src[0]) for counter in counters]
    sizes = "x".join(map(str, extents)) or "1"
    if not stages:
        return f"{kind.value}_{sizes}", NOWHERE
    nodes = _telling(kind, math.prod(extents), stages, inlined)
    anchors = [x for x in nodes if x.op in _ANCHORS]
    first = anchors[:1] if kind in (KernelKind.CONTRACTION, KernelKind.ATTENTION) else []
    words = list(dict.fromkeys(_word(x, kind) for x in (*first, *nodes))) or ["copy"]
    known = (x for x in (*anchors, *reversed(nodes), *stages) if _origin(x).place)
    main = next(known, stages[0])
    if len(words) > _MOST_WORDS:  # the first ones and the last, and always that of the line
        spare = [word for word in words[:-1] if word != _word(main, kind)]
        dropped = spare[_MOST_WORDS - len(words) :]
        words = [word for word in words if word not in dropped]
    words += ["grad"] * any(_origin(x).is_backward for x in (main, *nodes))
    return "_".join([*words, sizes]), _origin(main)
