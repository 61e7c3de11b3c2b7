"""Software pipelining: unrolls a loop over microbatches so that its stages work side by side.

The body is scheduled once. Each of its steps gets a phase, which is the stage of the pipeline on
the way there, or that on the way back. Iteration `m` then runs phase `p` at tick `2 * m + p`. That
is the one-forward-one-backward order, in which stage `s` of `n` holds `n - s` microbatches:

    tick       0   1   2   3   4   5   6   7   8   9
    stage 0    F0      F1  B0  F2  B1  F3  B2      B3
    stage 1        FB0     FB1     FB2     FB3

What a stage receives opens a tick. So two neighbours meet once, to send both ways.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from minitensor.base.mesh import Mesh
from minitensor.schedule.canonicalize import is_unset
from minitensor.schedule.steps import LoopEdge, Step, devices_of, nbytes
from minitensor.uop.index import footprint
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Copies, Exchange, Fixed, Move

Body = Mapping[Step, Sequence[Step]]  # in order, each step with those that it stands for


def pipelined(whole: Step, loop: Loop, body: Body) -> list[Step]:
    """The steps of all iterations, in place of the step that stands for the `whole` loop."""
    writer = {value: step for step in body for value in step.writes}
    needs = {
        step: {*(writer[x] for x in step.reads if x in writer), *(step.follows & body.keys())}
        for step in body
    }
    phases = _phases(needs, stages := loop.counter.arg.name.stages, set(loop.nexts))
    # An iteration has to wait for the carries that it reads.
    made = (phases[writer[x]] if x in writer else 0 for x in loop.nexts)
    ready = dict(zip(loop.carries, made, strict=True))
    interval = max([2, *(ready.get(x, 0) - phases[step] + 1 for step in body for x in step.reads)])

    slots: dict[tuple[int, bool], list[Step]] = {}  # by phase: what arrives, and the work
    checks: list[Step] = []
    for step, steps in body.items():
        if step.checks and not needs[step] and ready.keys().isdisjoint(step.reads):
            checks += steps  # all devices wait for each other after a check, so these come first
        else:
            opens = isinstance(step.call, Exchange)
            opens = opens and all(phases[x] < phases[step] for x in needs[step])
            slots.setdefault((phases[step], not opens), []).extend(steps)

    iterations = list(_iterations(whole, loop, body))
    ticks = sorted(
        (interval * number + phase, is_work, phase, number)
        for number in range(len(iterations))
        for phase, is_work in slots
    )
    order = [copies[step] for copies, _ in iterations for step in checks]
    latest: dict[int, Step] = {}  # by stage
    for _, is_work, phase, number in ticks:
        work = [iterations[number][0][step] for step in slots[phase, is_work]]
        order += work
        if is_work:  # a later pass may start some steps early, but not before their tick
            stage, own = min(phase, 2 * len(stages) - 1 - phase), set(work)
            for step in work:
                if stage in latest and step.follows.isdisjoint(own):
                    step.follows.add(latest[stage])
            latest[stage] = work[-1]
    return order + iterations[-1][1]


def _phases(
    needs: dict[Step, set[Step]], stages: Sequence[Mesh], nexts: set[UOp]
) -> dict[Step, int]:
    """A step belongs to the first visit to its devices that can have all that it needs.

    One that takes memory for the way back alone, such as a second copy of a mask, waits for that.
    """
    stage_of = {device: at for at, mesh in enumerate(stages) for device in mesh.devices}
    phases: dict[Step, int] = {}
    backs = {}
    for step, earlier in needs.items():
        stage = min(stage_of.get(devices_of(value)[0], 0) for value in step.writes)
        soonest = max(map(phases.__getitem__, earlier), default=0)
        backs[step] = 2 * len(stages) - 1 - stage
        phases[step] = stage if soonest <= stage else max(soonest, backs[step])
    first_use: dict[Step, int] = {}
    for step, earlier in reversed(needs.items()):
        read = {value for source in earlier for value in source.writes}.intersection(step.reads)
        grows = sum(map(nbytes, step.writes)) > sum(map(nbytes, read))
        can_wait = not isinstance(step.call, Exchange) and nexts.isdisjoint(step.writes)
        if grows and can_wait and first_use.get(step) == backs[step]:
            phases[step] = backs[step]
        for source in earlier:
            first_use[source] = min(first_use.get(source, phases[step]), phases[step])
    return phases


def _iterations(
    whole: Step, loop: Loop, body: Body
) -> Iterator[tuple[dict[Step, Step], list[Step]]]:
    """Each one's copy of every step; and after the last, the steps that finish the results."""
    steps = [step for expanded in body.values() for step in expanded]
    written = dict.fromkeys(value for step in steps for value in step.writes)
    inner = [x.call.loop.counter for x in steps if isinstance(x.call, LoopEdge)]
    carried, symbol = [carry.src[0] for carry in loop.carries], loop.counter.arg
    length: int = symbol.name.length
    for number in range(length):
        tag = as_index(number)
        names = {x: _counter_in(x, (symbol.name.identity, number)) for x in inner}
        for value in written:  # an inner loop's carry is known by its arg
            if value.op is Ops.CARRY:
                names[value] = value.with_src(value.src[0], names[value.src[1]])
            else:
                names[value] = UOp(Ops.DELAY, value.dtype, (value, tag, loop.counter), False)
        names[loop.counter] = loop.counter.rebuilt((), symbol._replace(name=Fixed(number)))
        names.update(zip(loop.carries, carried, strict=True))
        ends = dict(zip(whole.writes, loop.nexts, strict=True)) if number == length - 1 else {}
        names.update({value: final for final, value in ends.items() if value in written})
        copies: dict[Step, Step] = {}
        for step in steps:
            copies[step] = _renamed(step, names, copies)
        carried = [names.get(value, value) for value in loop.nexts]
        yield copies, [_copy(a, b) for a, b in zip(carried, ends, strict=False) if a is not b]


def _counter_in(counter: UOp, iteration: object) -> UOp:
    name = counter.arg.name
    name = name._replace(identity=(name.identity, iteration))
    return counter.rebuilt((), counter.arg._replace(name=name))


def _renamed(step: Step, names: Mapping[UOp, UOp], copies: Mapping[Step, Step]) -> Step:
    def new(values: Sequence[UOp]) -> tuple[UOp, ...]:
        return tuple(map(names.get, values, values))

    call = step.call
    if isinstance(call, LoopEdge):
        loop = call.loop
        call = call._replace(loop=Loop(names[loop.counter], new(loop.carries), new(loop.nexts)))
    seeds = {names[x]: names.get(seed, seed) for x, seed in step.seeds.items()}
    return Step(
        call,
        new(step.arguments),
        new(step.writes),
        new(step.variables),
        seeds={x: seed for x, seed in seeds.items() if not is_unset(seed)},
        may_overwrite={names[x]: new(victims) for x, victims in step.may_overwrite.items()},
        takes={names[x]: names[taken] for x, taken in step.takes.items()},
        follows={copies[x] for x in step.follows if x in copies},
        origin=step.origin,
        checks=step.checks,
        nodes=step.nodes,
        instances=step.instances,
    )


def _copy(value: UOp, result: UOp) -> Step:
    """For a last value that the body does not write, or that another carry has too."""
    move = Move((footprint(value.shape),), 0, 0, (1,), 0, 0, (1,))
    return Step(Copies("copy", (move,), (result.shape,)), (value, result), (result,))
