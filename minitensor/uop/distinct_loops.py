"""Makes each loop of a graph one LOOP node, with a counter of its own and no unread results.

Nodes never change, so a backward pass gets its residuals from a second LOOP with more outputs:

    before:  RESULT(LOOP(i, c, next, y, unread), 1), RESULT(LOOP(i, c, next, y, unread, c), 3)
    after:   RESULT(loop, 1), RESULT(loop, 2), where loop = LOOP(i, c, next, y, c)

Loops that share a counter and differ in more, as after rematerialization, are told apart instead.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.errors import JitError
from minitensor.uop import loops
from minitensor.uop.loops import Loop, Output
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.pattern import PatternMatcher
from minitensor.uop.records import Collect
from minitensor.uop.rewrite import after_pass, graph_rewrite, map_graph, toposort


def distinct_loops(sink: UOp) -> UOp:
    order = toposort([sink])
    if not (open_counters := loops.open_counters(order)):
        return sink
    if sink in open_counters:
        raise JitError(
            "a tensor that was computed inside the function of a scan, a while_loop or a pipeline "
            "is used outside it, where it has no value. Return it, as part of the carry or of y."
        )
    # What an outer loop drops may be all that read a result of an inner one.
    while replacements := _merged_results(order):
        sink = graph_rewrite(sink, PatternMatcher([]), None, replacements)
        order = toposort([sink])
    return after_pass("merge loops", _with_own_counters(sink))


def _merged_results(order: list[UOp]) -> dict[UOp, UOp]:
    """For each RESULT that is read, the same of a loop that gives just what is read."""
    read: dict[Loop, dict[UOp, int | Output]] = defaultdict(dict)
    known: dict[UOp, tuple[Loop, dict[UOp, int | Output]]] = {}
    for node in order:
        if node.op is Ops.LOOP:
            loop = Loop.of(node)
            declared = tuple(x for x in loop.outputs if x[0] is not Collect.RESIDUAL)
            known[node] = loop, read[loop._replace(outputs=declared)]
        elif node.op is Ops.RESULT and node.src[0].op is Ops.LOOP:
            (loop, results), at = known[node.src[0]], node.arg.position
            which = at if at < len(loop.carries) else loop.outputs[at - len(loop.carries)]
            if not isinstance(which, int) and which[0] is Collect.RESIDUAL:
                which = (Collect.STACK, which[1])
            results[node] = which

    replacements: dict[UOp, UOp] = {}
    for loop, results in read.items():
        wanted = dict.fromkeys(results.values())
        outputs = [x for x in loop.outputs if x in wanted]  # in an order that stays as it is
        outputs = list(dict.fromkeys(outputs + [x for x in wanted if not isinstance(x, int)]))
        kept = _live_carries(loop, {x for x in wanted if isinstance(x, int)}, outputs)
        carries, nexts = (tuple(side[at] for at in kept) for side in (loop.carries, loop.nexts))
        with origin_scope(next(iter(results)).src[0].origin or NOWHERE):
            merged = Loop(loop.counter, carries, nexts, tuple(outputs)).results()
        new = dict(zip([*kept, *outputs], merged, strict=True))
        replacements |= {old: new[x] for old, x in results.items() if new[x] is not old}
    return replacements


def _live_carries(loop: Loop, read: set[int], outputs: list[Output]) -> list[int]:
    numbers = {x.arg.position: at for at, x in enumerate(loop.carries)}
    live = read | ({0} if loop.length is None else set())
    pending = [*(value for _, value in outputs), *(loop.nexts[at] for at in live)]
    while pending:
        body = loops.inside(loop.counter, pending)
        found = {numbers[x.arg.position] for x in body if loops.is_own(x, Ops.CARRY, loop.counter)}
        pending, live = [loop.nexts[at] for at in found - live], live | found
    return sorted(live)


def _with_own_counters(sink: UOp) -> UOp:
    taken: set[UOp] = set()
    identities = itertools.count(-1, -1)  # a graph's own are numbered from zero

    def rebuild(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        node = node.with_src(*sources)
        if node.op is not Ops.LOOP:
            return node
        counter, carries = node.src[0], {x.arg.position: x for x in Loop.of(node).carries}
        body = loops.inside(counter, node.src)
        # A rewrite that skipped a part of the body has left an earlier form of a carry there.
        current = {x: carries[x.arg.position] for x in body if loops.is_own(x, Ops.CARRY, counter)}
        node = node.with_src(*loops.substitute_inside(node.src, current, body))
        if counter not in taken:
            taken.add(counter)
            return node
        body = loops.inside(counter, node.src)
        nodes = {*body, *loops.in_inner_loops(body)}
        counters = [counter, *(x.src[0] for x in body if x.op is Ops.LOOP)]
        new = {x: x.rebuilt((), x.arg._replace(identity=next(identities))) for x in counters}
        return node.with_src(*loops.substitute_inside(node.src, new, nodes))

    return map_graph([sink], rebuild, lambda node: not node.src)[sink]
