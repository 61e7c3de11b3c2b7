"""Names a kernel after what it does, as in `matmul_bias_gelu_1024x1024x256`."""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.origins import NOWHERE
from minitensor.uop.kernel import KernelKind
from minitensor.uop.node import UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import VIEWS

_MOST_WORDS = 4
_SILENT = VIEWS | {Ops.ON, Ops.CONTIGUOUS, Ops.DELAY}
_ANCHORS = (Ops.DOT, Ops.ATTENTION, Ops.REDUCE, Ops.SCATTER, Ops.SCAN, Ops.SORT)
_SHORT = {
    **dict.fromkeys(("linear", "dot"), "matmul"),
    "scaled_dot_product_attention": "attention",
    "sparse_categorical_crossentropy": "crossentropy",
    "cross_entropy": "crossentropy",
    "getitem": "index",
    "setitem": "write",
}
_REDUCTIONS = {Ops.ADD: "sum", Ops.MUL: "prod"}


def _is_broadcast(node: UOp) -> bool:
    while node.op in VIEWS and node.op is not Ops.EXPAND:
        node = node.src[0]
    return node.op is Ops.EXPAND


def _word(node: UOp, kind: KernelKind) -> str:
    op, _, is_backward = node.origin or NOWHERE
    has_bias = op in ("linear", "conv2d", "conv_transpose2d")
    if node.op is Ops.ADD and not is_backward and any(map(_is_broadcast, node.src)):
        op = "bias" if has_bias or (kind is KernelKind.CONTRACTION and op in ("add", "")) else op
    elif node.op is Ops.REDUCE and has_bias and is_backward:
        op = "bias"
    elif node.op is Ops.REDUCE:
        op = op or _REDUCTIONS.get(node.arg.op, node.arg.op.name)
    word = (op or node.op.name).lower()
    return _SHORT.get(word, word)


def kernel_name(
    kind: KernelKind, counters: Sequence[UOp], stages: Sequence[UOp], inlined: Sequence[UOp]
) -> tuple[str, str]:
    """The name, and the user's line. With no nodes to go by, it is the kind's name."""
    # Cheap values from other lines, and small ones, are computed along the way and say little.
    homes = {(x.origin or NOWHERE)[1:] for x in stages}
    since = min((x.serial for x in stages), default=0)
    near = [x for x in inlined if x.serial > since or (x.origin or NOWHERE)[1:] in homes]
    nodes = [x for x in sorted([*stages, *near], key=lambda x: x.serial) if x.op not in _SILENT]
    nodes = [x for x in nodes if x.op is not Ops.CAST] or nodes
    largest = max((capacity(x.shape) for x in nodes), default=0)
    nodes = [x for x in nodes if x.op in _ANCHORS or capacity(x.shape) == largest]
    anchors = [x for x in nodes if x.op in _ANCHORS]
    first = anchors[:1] if kind in (KernelKind.CONTRACTION, KernelKind.ATTENTION) else []
    words = list(dict.fromkeys(_word(x, kind) for x in (*first, *nodes)))
    if len(words) > _MOST_WORDS:
        words[_MOST_WORDS - 1 :] = words[-1:]
    words = words or ["copy" if stages else kind.value]
    words += ["grad"] * any(is_backward for _, is_backward in homes)
    sizes = "x".join(str(upper(counter.src[0])) for counter in counters) or "1"
    places = (x.origin.place for x in (*anchors, *reversed(nodes), *stages) if x.origin)
    return "_".join([*words, sizes]), next(filter(None, places), "")
