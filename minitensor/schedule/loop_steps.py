"""Orders the steps of a graph with loops, so that each body lies between a start and an end.

A whole loop is ordered among its neighbours as one step, and its body by itself. Then:

    start    each carry takes over the memory of its initial value, or gets a copy of it
    body     a carry's next value is written into that memory, if all its readers are done
    end      any other next value is copied there. This step also reads all that the body read
             from outside, which keeps those values alive through every iteration

The loop of a pipeline is unrolled instead, by `pipelining.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from minitensor.schedule.canonicalize import is_unset
from minitensor.schedule.loops import Scopes
from minitensor.schedule.order import order_steps
from minitensor.schedule.pipelining import Body, pipelined
from minitensor.schedule.steps import LoopEdge, Step
from minitensor.uop import tensors
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops


def whole_loop_step(node: UOp, results: Mapping[tuple[UOp, int], UOp]) -> Step:
    """A step that stands for a LOOP. What its body reads is added later."""
    loop = Loop.of(node)
    finals = tuple(
        results.get((node, at), tensors.result(node, at, carry, carry.device))
        for at, carry in enumerate(loop.carries)
    )
    initials = (carry.src[0] for carry in loop.carries)
    seeds = {
        x: initial for x, initial in zip(finals, initials, strict=True) if not is_unset(initial)
    }
    offers: dict[UOp, tuple[UOp, ...]] = {final: (initial,) for final, initial in seeds.items()}
    return Step(LoopEdge(loop), finals, finals, seeds=seeds, may_overwrite=offers)


def order_with_loops(steps: Sequence[Step], outputs: Collection[UOp], scopes: Scopes) -> list[Step]:
    if not scopes:
        return order_steps(steps, outputs)
    bodies: dict[UOp | None, list[Step]] = defaultdict(list)
    for step in steps:
        value = step.writes[0]
        bodies[scopes[value.src[0] if value.op is Ops.RESULT else value].counter].append(step)

    def ordered(counter: UOp | None, kept: Collection[UOp]) -> Body:
        """The steps of one scope in order. Each of its loops stands for many."""
        own, inner = bodies[counter], {}
        for step in own:
            if isinstance(step.call, LoopEdge):
                loop = step.call.loop
                inner[step] = ordered(loop.counter, loop.nexts)
                _add_body(step, loop, list(inner[step]))
        waits = {step: step.follows.difference(own) for step in own}
        for step in own:
            step.follows = step.follows - waits[step]
        order = order_steps(own, kept)
        for step in own:  # for the loop around them
            step.follows |= waits[step]
        if counter is not None and not counter.arg.name.stages:
            _update_in_place(loops[counter], order)
        return {step: _expanded(step, inner.get(step)) for step in order}

    loops = {x.call.loop.counter: x.call.loop for x in steps if isinstance(x.call, LoopEdge)}
    return [*chain(*ordered(None, outputs).values())]


def _add_body(whole: Step, loop: Loop, body: Sequence[Step]) -> None:
    own = {*loop.carries, *(value for step in body for value in step.writes)}
    read = dict.fromkeys((*(value for step in body for value in step.reads), *loop.nexts))
    whole.arguments += tuple(value for value in read if value not in own)
    whole.follows = whole.follows.union(*(step.follows for step in body)).difference(body)
    # A loop that may never end is treated like a check, so that it can be given up with no loss.
    whole.checks = loop.counter.arg.name.length is None or any(step.checks for step in body)


def _update_in_place(loop: Loop, body: Sequence[Step]) -> None:
    """Leaves a carry's memory to the values on the way to its next one, and to no others.

    So the copies at the end never read what another of them writes.
    """
    heirs = {carry: carry for carry in loop.carries}  # the carry whose memory a value may be in
    for carry, value in zip(loop.carries, loop.nexts, strict=True):
        heirs.setdefault(value, carry)
    for step in reversed(body):
        for value in (x for x in step.may_overwrite if x in heirs):
            for victim in step.may_overwrite[value]:
                heirs.setdefault(victim, heirs[value])
    for step in body:
        for value, victims in step.may_overwrite.items():
            allowed = (x for x in victims if x not in heirs or heirs[x] is heirs.get(value))
            step.may_overwrite[value] = tuple(sorted(allowed, key=lambda x: x not in loop.carries))

    offered = {x for step in body for victims in step.may_overwrite.values() for x in victims}
    last_read = {value: at for at, step in enumerate(body) for value in step.reads}
    for at, step in enumerate(body):
        for value in step.writes if not isinstance(step.call, LoopEdge) else ():
            carry = heirs.get(value, value)
            if value in loop.nexts and carry not in offered and last_read.get(carry, -1) < at:
                step.takes[value] = carry


def _expanded(step: Step, body: Body | None) -> list[Step]:
    if body is None or not isinstance(step.call, LoopEdge):
        return [step]
    loop, finals = step.call.loop, step.writes
    if loop.counter.arg.name.stages:
        return pipelined(step, loop, body)
    carry_of = dict(zip(finals, loop.carries, strict=True))
    start = Step(step.call, loop.carries, loop.carries, origin=step.origin, nodes=step.nodes)
    start.seeds = {carry_of[final]: initial for final, initial in step.seeds.items()}
    start.may_overwrite = {carry_of[final]: x for final, x in step.may_overwrite.items()}
    end = Step(LoopEdge(loop, is_end=True), step.arguments, finals)
    end.seeds, end.takes = dict(zip(finals, loop.nexts, strict=True)), carry_of
    end.checks, end.origin, end.nodes = step.checks, step.origin, step.nodes
    return [start, *chain(*body.values()), end]
