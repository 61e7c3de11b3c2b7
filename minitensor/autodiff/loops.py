"""The gradient of a loop: another loop, which runs the other way and carries the gradients.

    for t in 0 .. n:  hs[t] = h;  ps[t] = h @ w;  h = tanh(ps[t])
    for t in n .. 0:  dp = dh * (1 - tanh(ps[t]) ** 2);  dw += hs[t].T @ dp;  dh = dp @ w.T

The usual rules differentiate the body. Where they read a forward value, the backward loop takes it
from a stack of residuals, `hs` and `ps`, or computes it again from those. The result is made of the
same nodes as any loop, so it can be differentiated again.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set

from minitensor.autodiff.accumulate import accumulate
from minitensor.autodiff.rematerialize import Rematerializer, remat_of
from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.errors import MinitensorError
from minitensor.uop import loops, tensors
from minitensor.uop.hoisting import results_with_products_after
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import INFO
from minitensor.uop.records import Collect, Remat

Arrived = dict[UOp, list[UOp]]  # the gradients that have reached each node so far
# Applies the rules of some nodes, last to first, and adds to what has arrived at wanted sources.
Propagate = Callable[[Sequence[UOp], Arrived, Set[UOp], Rematerializer], object]

_WORTH_KEEPING = (Ops.DOT, Ops.REDUCE, Ops.SCAN, Ops.SORT, Ops.RESULT, Ops.CONTIGUOUS)


def loop_gradients(
    node: UOp,
    by_result: Mapping[int, UOp],
    wanted: Set[UOp],
    remat: Rematerializer,
    propagate: Propagate,
) -> Iterator[tuple[UOp, UOp]]:
    """Each node outside a LOOP that a gradient flows on to, with that gradient."""
    loop = Loop.of(node)
    if loop.length is None:
        raise MinitensorError(
            "backward: a while_loop on the way has no gradient. Use scan with a bound on the "
            "length, or detach() the loop's result."
        )
    body, count = loops.inside(loop.counter, node.src), len(loop.carries)
    varying = _varying(loop, body, wanted)
    counter = loops.new_counter(loop.length, not loop.counter.arg.reverse)
    carries = {
        at: loops.carry(by_result.get(at, tensors.zeros_like(x)), counter, at, x.arg.sharding)
        for at in _reached_carries(loop, body, varying, by_result)
        for x in [loop.carries[at]]
    }

    arrived: Arrived = defaultdict(list)
    for at, root in enumerate(loop.roots):
        if root in varying and at in carries:
            arrived[root].append(carries[at])
        elif root in varying and at >= count and at in by_result:
            gradient, is_sum = by_result[at], loop.outputs[at - count][0] is Collect.SUM
            arrived[root].append(gradient if is_sum else loops.slice_at(gradient, counter))
    captured = (source for x in body for source in x.src if source not in body)
    inner_remat = remat.for_loop(captured, next(iter(by_result.values())))
    with origin_scope(NOWHERE):  # it sets each node's, and what follows is the loop's own again
        propagate([x for x in body if x in varying], arrived, varying, inner_remat)

    to_carries: dict[int, list[UOp]] = defaultdict(list)
    targets, outputs = [loop.carries[at].src[0] for at in carries], []
    for source, flows in arrived.items():
        if loops.is_own(source, Ops.CARRY, loop.counter):
            to_carries[source.arg.position] += flows
        elif source not in body or loops.is_own(source, Ops.SLICE, loop.counter):
            targets.append(source.src[0] if source in body else source)
            outputs.append((Collect.STACK if source in body else Collect.SUM, accumulate(flows)))
    nexts = tuple(
        accumulate(to_carries[at] or [tensors.zeros_like(x)]) for at, x in carries.items()
    )
    if targets:
        backward = Loop(counter, tuple(carries.values()), nexts, tuple(outputs), loop.recomputes)
        backward = _reading_residuals(backward, Loop.of(remat.copy_of(node)))
        yield from zip(targets, results_with_products_after(backward), strict=True)


def _differentiable(node: UOp) -> Sequence[UOp]:
    which = INFO[node.op].differentiable
    return node.src if which is None else node.src[which(node.arg)]


def _varying(loop: Loop, body: Collection[UOp], wanted: Set[UOp]) -> set[UOp]:
    """The nodes that depend on a wanted one. A carry may do so from the second iteration on."""
    found = {node for node in wanted if node not in body}
    while True:
        before = len(found)
        for node in body:
            sources = _differentiable(node)
            if loops.is_own(node, Ops.CARRY, loop.counter):
                sources = (node.src[0], loop.nexts[node.arg.position])
            has_gradient = node.dtype.kind == "float" or node.op in (Ops.LOOP, Ops.CUSTOM_KERNEL)
            if has_gradient and not found.isdisjoint(sources):
                found.add(node)
        if len(found) == before:
            return found


def _reached_carries(
    loop: Loop, body: Collection[UOp], varying: Set[UOp], by_result: Mapping[int, UOp]
) -> list[int]:
    """Those that a gradient arrives at. Zeros for the others could meet an infinite derivative."""
    ends = (*loop.carries, *loop.roots[len(loop.carries) :])
    pending, seen, reached = [ends[at] for at in by_result], set(), set()
    while pending:
        if (node := pending.pop()) in body and node in varying and node not in seen:
            seen.add(node)
            if loops.is_own(node, Ops.CARRY, loop.counter):
                reached.add(node.arg.position)
                pending.append(loop.nexts[node.arg.position])
            else:
                pending += _differentiable(node)
    return sorted(reached)


def _kept(loop: Loop) -> set[UOp]:
    """The values of a body, besides its carries, that cost more to compute again than to store."""
    body = loops.inside(loop.counter, loop.roots)
    inner, kept, seen = loops.in_inner_loops(body), set(), set()
    pending = [] if loop.recomputes else list(loop.roots)
    while pending:
        if (node := pending.pop()) in body and node not in seen:
            seen.add(node)
            is_fused = node.op is Ops.CALL and node.arg.fused is not None
            if (is_fused or node.op in _WORTH_KEEPING) and node.device and node not in inner:
                kept.add(node)
            pending += node.src[1:] if is_fused or remat_of(node) is Remat.INSIDE else node.src

    # A sum is as large as the product that only it reads, and spares reading its other operand.
    readers = Counter(source for node in body for source in node.src)
    for node in (x for x in body if x in seen and x.op in (Ops.ADD, Ops.SUB) and x not in inner):
        if any(x in kept and readers[x] == 1 and x.shape == node.shape for x in node.src):
            kept.add(node)
    return kept


def _reading_residuals(backward: Loop, forward: Loop) -> Loop:
    """The backward loop, in which nothing depends on the forward loop's counter any more."""
    body, kept = loops.inside(forward.counter, backward.roots), _kept(forward)
    read: dict[UOp, UOp] = {}  # for a value, its form in the forward loop
    pending, seen = list(backward.roots), set()
    while pending:
        if (node := pending.pop()) in body and node not in seen:
            seen.add(node)
            if loops.is_own(node, Ops.CARRY, forward.counter):
                read[node] = forward.carries[node.arg.position]
            elif node in kept:
                read[node] = node
            else:
                pending += node.src

    residuals = tuple((Collect.RESIDUAL, x) for x in dict.fromkeys(read.values()))
    results = forward._replace(outputs=forward.outputs + residuals).results()
    stacks = dict(zip((x for _, x in residuals), results[len(forward.roots) :], strict=True))
    new = {node: loops.slice_at(stacks[value], backward.counter) for node, value in read.items()}
    new[forward.counter] = backward.counter
    return backward.with_roots(loops.substitute_inside(backward.roots, new, body))
