"""List scheduling: orders steps so that few bytes are alive and inputs can be updated in place.

before:  w2 = w - dw;  dx = g @ w.T
after:   dx = g @ w.T;  w2 = w - dw, which can now overwrite w
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence

from minitensor.schedule.steps import Step, nbytes
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Copies, Exchange

_LATE_DEPTH = 4  # steps in a row, as in a cast, a gather and another cast


def order_steps(steps: Sequence[Step], outputs: Collection[UOp]) -> list[Step]:
    """Among the steps that are ready, prefers in turn:

    1. what a check of indices needs, so that bad input is found before anything is overwritten;
    2. steps that do not wait for another reader of an input that they could overwrite;
    3. steps that begin no recomputation, so that what was computed again before is freed first;
    4. steps that read more temporary memory than they write;
    5. the order of the graph.
    """
    writer = {value: step for step in steps for value in step.writes}
    readers: dict[UOp, list[Step]] = defaultdict(list)
    needs: dict[Step, set[Step]] = {}
    for step in steps:
        needs[step] = {writer[value] for value in step.reads if value in writer} | step.follows
        for value in step.reads:
            readers[value].append(step)
    urgent = _with_ancestors([step for step in steps if step.checks], needs)

    yields_to: dict[Step, set[Step]] = defaultdict(set)
    wakes: dict[Step, list[Step]] = defaultdict(list)
    for step in steps:
        for output, victims in step.may_overwrite.items():
            if output in outputs or output in step.seeds:
                inputs = (victim for victim in victims if victim.op in (Ops.PARAM, Ops.CARRY))
                yields_to[step].update(r for v in inputs for r in readers[v] if r is not step)
        for earlier in needs[step] | yields_to[step]:
            wakes[earlier].append(step)

    def grows(step: Step) -> bool:
        made = sum(nbytes(value) for value in step.writes if value not in outputs)
        return 2 * made > sum(nbytes(value) for value in step.reads if value in writer)

    position = {step: at for at, step in enumerate(steps)}
    ready: list[tuple[bool, bool, bool, bool, int]] = []

    def offer(step: Step) -> None:
        if not needs[step]:
            waits = step not in urgent, bool(yields_to[step]), step.recomputes
            heapq.heappush(ready, (*waits, grows(step), position[step]))

    for step in steps:
        offer(step)
    done: dict[Step, None] = {}
    while ready:
        step = steps[heapq.heappop(ready)[-1]]
        if step not in done:
            done[step] = None
            for later in wakes[step]:
                needs[later].discard(step)
                yields_to[later].discard(step)
                offer(later)
    return _prepared_late(list(done), outputs)


def _prepared_late(order: Sequence[Step], outputs: Collection[UOp]) -> list[Step]:
    """A step that only converts or gathers one input waits until its result is needed."""
    inputs: dict[UOp, set[int]] = {}  # for the results of such steps
    waiting: dict[Step, None] = {}
    writer = {value: step for step in order for value in step.writes}
    late: list[Step] = []

    def emit(step: Step) -> None:
        waiting.pop(step, None)
        for earlier in [writer.get(value) for value in step.reads]:
            if earlier in waiting:
                emit(earlier)
        late.append(step)

    depth: dict[Step | None, int] = defaultdict(int)
    for step in order:
        origins = [{x.arg.slot} if x.op is Ops.PARAM else inputs.get(x) for x in step.reads]
        slots = set().union(*(origin or () for origin in origins))
        depth[step] = 1 + max((depth[writer.get(value)] for value in step.reads), default=0)
        is_plain = isinstance(step.call, Exchange | Copies) or (
            isinstance(step.call, Kernel) and step.call.kind is KernelKind.MAP
        )
        is_inner = not step.checks and not any(value in outputs for value in step.writes)
        has_one_input = None not in origins and len(slots) <= 1
        if is_plain and is_inner and has_one_input and depth[step] <= _LATE_DEPTH:
            inputs.update(dict.fromkeys(step.writes, slots))
            waiting[step] = None
        else:
            emit(step)
    while waiting:
        emit(next(iter(waiting)))
    return late


def _with_ancestors(pending: list[Step], needs: dict[Step, set[Step]]) -> set[Step]:
    found = set(pending)
    while pending:
        new = needs[pending.pop()] - found
        found |= new
        pending.extend(new)
    return found
