"""Reverse-mode differentiation: carries a gradient from a root back to the leaves.

It visits the nodes in reverse topological order, applies each one's rule from `rules.py`, and adds
up what reaches a node by several paths. The result is more graph, and nothing is computed:

    before:  y = sin(x) * x, with the gradient g
    after:   dx = g * sin(x) + (g * x) * cos(x)

A COMPOSITE needs no rule. Its gradient is another, whose function differentiates the first one's.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Sequence, Set

from minitensor.autodiff.accumulate import accumulate
from minitensor.autodiff.loops import Arrived, loop_gradients
from minitensor.autodiff.rematerialize import Rematerializer
from minitensor.autodiff.rules import RULES, custom_kernel_gradients, sum_to
from minitensor.base.origins import NOWHERE, Origin, origin_scope
from minitensor.base.settings import Switch, this_thread
from minitensor.helpers import without_collections
from minitensor.uop import composites, tensors
from minitensor.uop.node import Shape, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import CompositeArg
from minitensor.uop.rewrite import substitute, toposort

_COMPOSITE, _LEAF, _RESULT = Ops.COMPOSITE, Ops.LEAF, Ops.RESULT  # an enum is slow to look into


def leaf_gradients(
    root: UOp, seed: UOp, tokens: Container[object] | None = None
) -> dict[object, UOp]:
    """The gradient for each LEAF's token under `root`, or for those in `tokens` only.

    A tensor that was written between two uses has two LEAF nodes and one token; it gets the sum.
    """
    by_token: dict[object, UOp] = {}
    with origin_scope(NOWHERE), without_collections():
        by_leaf = _flow_back(root, seed, tokens, outermost=False)
    for leaf, gradient in by_leaf.items():
        if leaf.arg not in by_token:
            by_token[leaf.arg] = gradient
        elif not leaf.src[0].needs_grad:  # else an intermediate, under its later self
            by_token[leaf.arg] += gradient
    return by_token


def gradients_at_leaves(
    root: UOp, seed: UOp, tokens: Container[object] | None = None, outermost: bool = False
) -> dict[UOp, UOp]:
    """In primitives, by LEAF node, the latest first. With `outermost`, nothing flows below one."""
    with origin_scope(NOWHERE), composites.in_primitives():
        return _flow_back(root, seed, tokens, outermost)


def _flow_back(
    root: UOp, seed: UOp, tokens: Container[object] | None, outermost: bool
) -> dict[UOp, UOp]:
    under = toposort([root], lambda n: not n.needs_grad or (outermost and n.op is _LEAF))
    order = [node for node in under if node.needs_grad]
    wanted: set[UOp] = set()
    for node in order:
        is_target = node.op is _LEAF and (tokens is None or node.arg in tokens)
        if is_target or not wanted.isdisjoint(node.src):
            wanted.add(node)

    return _propagate(order, {root: [seed]}, wanted, Rematerializer(), outermost)


def _propagate(
    order: Sequence[UOp],
    arrived: Arrived,
    wanted: Set[UOp],
    remat: Rematerializer,
    outermost: bool = False,
) -> dict[UOp, UOp]:
    """Applies the nodes' rules, last to first, and gives the gradient of each LEAF among them."""
    by_kernel: dict[UOp, dict[int, UOp]] = {}
    by_leaf: dict[UOp, UOp] = {}
    senders: dict[UOp, Origin] = {}
    for node in reversed(order):
        if Switch.on:  # what arrives is added up by the line whose gradient came last
            if node in arrived:
                this_thread.origin = senders.get(node, NOWHERE)
                arrived[node] = [accumulate(arrived[node])]
            this_thread.origin = (node.origin or NOWHERE)._replace(is_backward=True)
            senders.update(dict.fromkeys(node.src, this_thread.origin))
        flows: Iterable[tuple[UOp, UOp | None]]
        if node in by_kernel and node.op is Ops.LOOP:
            if node not in wanted:
                continue
            with composites.in_primitives():
                flows = list(loop_gradients(node, by_kernel[node], wanted, remat, _propagate))
        elif node in by_kernel:
            seen = remat.seen_by_rule(node, next(iter(by_kernel[node].values())))
            flows = zip(node.src, custom_kernel_gradients(seen, by_kernel[node]), strict=True)
        elif node not in arrived:
            continue
        elif node.op is _RESULT:
            by_kernel.setdefault(node.src[0], {})[node.arg.position] = accumulate(arrived[node])
            continue
        else:
            gradient = accumulate(arrived[node])
            if node.op is _LEAF:
                by_leaf[node] = gradient
                if outermost:
                    continue
            seen = remat.seen_by_rule(node, gradient)
            if node.op is _COMPOSITE:
                flows = _composite_flows(gradient, node, seen, wanted)
            else:
                flows = zip(node.src, RULES[node.op](gradient, seen), strict=True)
        for source, flow in flows:
            if flow is not None and source in wanted:
                # Undoing broadcasts and casts here keeps that out of every rule.
                if flow.shape != source.shape or flow.dtype is not source.dtype:
                    flow = sum_to(flow, source.shape).cast(source.dtype)
                arrived.setdefault(source, []).append(flow)
    return by_leaf


def _composite_flows(g: UOp, node: UOp, seen: UOp, wanted: Set[UOp]) -> list[tuple[UOp, UOp]]:
    sources, asked = (g, seen, *seen.src), [x for x in enumerate(node.src) if x[1] in wanted]
    if composites.are_wanted() and g.device in (node.device, None):
        return [
            (x, UOp(_COMPOSITE, x.dtype, sources, _gradient_arg(node.arg, at, x.shape)))
            for at, x in asked
        ]
    gradients = _composite_gradients(*sources, of=node.arg)
    return [(x, gradients[at]) for at, x in asked]


@functools.lru_cache(maxsize=1024)
def _gradient_arg(arg: CompositeArg, position: int, shape: Shape) -> CompositeArg:
    keywords = (("of", arg._replace(shape=())),)  # or each new size would be compiled
    return CompositeArg(_composite_gradients, keywords, arg.any_sizes, position, shape, True)


def _composite_gradients(g: UOp, y: UOp, *operands: UOp, of: CompositeArg) -> tuple[UOp, ...]:
    """For each operand of a composite whose value is `y`. That may be in memory, so it is read."""
    leaves = composites.marked(operands)
    with composites.in_primitives():
        made = of.function(*leaves, **dict(of.keywords))
        root = made if of.result is None else made[of.result]
        found = _flow_back(root, g, None, outermost=True)
    given = {x: x for x in (g, *g.src)} | {root: y} | dict(zip(leaves, operands, strict=True))
    return substitute((found[x] if x in found else tensors.zeros_like(x) for x in leaves), given)
