"""Reverse-mode differentiation: carries a gradient from a root to the leaves."""

from __future__ import annotations

from collections.abc import Container

from minitensor.autodiff.rules import RULES, custom_kernel_gradients, sum_to
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort


def leaf_gradients(
    root: UOp, seed: UOp, tokens: Container[object] | None = None
) -> dict[object, UOp]:
    """The gradient for each LEAF's token under `root`, or for those in `tokens` only.

    A tensor that was written between two uses has two LEAF nodes and one token; it gets the sum.
    """
    order = [node for node in toposort([root], lambda n: not n.needs_grad) if node.needs_grad]
    wanted: set[UOp] = set()
    for node in order:
        is_target = node.op is Ops.LEAF and (tokens is None or node.arg in tokens)
        if is_target or not wanted.isdisjoint(node.src):
            wanted.add(node)

    gradients = {root: seed}
    by_kernel: dict[UOp, dict[int, UOp]] = {}
    by_token: dict[object, UOp] = {}
    for node in reversed(order):
        if node in by_kernel:
            flows = custom_kernel_gradients(node, by_kernel[node])
        elif node not in gradients:
            continue
        elif node.op is Ops.RESULT:
            by_kernel.setdefault(node.src[0], {})[node.arg[0]] = gradients[node]
            continue
        else:
            gradient = gradients[node]
            if node.op is Ops.LEAF:
                if node.arg not in by_token:
                    by_token[node.arg] = gradient
                elif not node.src[0].needs_grad:  # else an intermediate, under its later self
                    by_token[node.arg] += gradient
            flows = RULES[node.op](gradient, node)
        for source, flow in zip(node.src, flows, strict=True):
            if flow is not None and source in wanted:
                # Undoing broadcasts and casts here keeps that out of every rule.
                flow = sum_to(flow, source.shape).cast(source.dtype)
                gradients[source] = gradients[source] + flow if source in gradients else flow
    return by_token
