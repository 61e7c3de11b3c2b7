"""Each kernel and collective names a line whose op it computes, in random one-op-a-line programs.

What a kernel computes is read from its scalar expression, which knows nothing of origins. No op
stands twice in a program, so a kernel that has a line's arithmetic got it from that line.
"""

import contextlib
import random
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from minitensor import Context, Tensor, TinyJit, parallel, scan
from minitensor.schedule.steps import LoopEdge, nbytes
from minitensor.uop.kernel import KernelKind
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE
from minitensor.uop.records import Exchange
from minitensor.uop.rewrite import toposort
from minitensor.viz.debug import DebugLog
from test.common import devices

FILE = "program.py"


def features(step):
    """The float ops in a kernel, and the kinds of loop that it has."""
    found = {step.call.kind}
    for node in toposort(step.call.stores):
        if node.op is Ops.ACCUMULATE:
            found.add("product" if len(node.src) == 2 and node.arg is Ops.ADD else (node.arg,))
        elif node.op in ELEMENTWISE and any(x.dtype.kind == "float" for x in node.src):
            found.add(node.op)
    return found | {value.op for value in step.writes if value.op is Ops.UPDATE}


def has(*wanted):
    return lambda found: not found.isdisjoint(wanted)


def only_moves(found):
    return found <= {KernelKind.MAP, Ops.WHERE, Ops.UPDATE, Ops.CAST}


class Op(NamedTuple):
    word: str  # in the kernel's name
    source: str  # on the latest value `a`, and an earlier one `b`
    forward: Callable  # whether a kernel with these features computes some of it
    backward: Callable
    sums: bool = False  # whether it, or its gradient, can leave a value partial
    after: str = ""  # the group that the next op must be from, to get the shape back


SUM, PRODUCT = (Ops.ADD,), "product"
SPREAD = lambda found: only_moves(found) or SUM in found  # noqa: E731
RUNNING = lambda found: only_moves(found) or has(Ops.ADD, SUM)(found)  # noqa: E731  # with casts, flips
GUARDS = has(Ops.CMPNE, Ops.WHERE)  # gradient rules keep a zero from meeting an infinity
GUARDED = ("exp", "log", "sqrt", "div", "max")
PLAIN = [
    Op("sin", "{a}.sin()", has(Ops.SIN), has(Ops.COS, Ops.MUL)),
    Op("exp", "{a}.exp()", has(Ops.EXP), has(Ops.MUL)),
    Op("log", "{a}.log()", has(Ops.LOG), has(Ops.DIV, Ops.MUL)),
    Op("sqrt", "{a}.sqrt()", has(Ops.SQRT), has(Ops.DIV, Ops.MUL)),
    Op("tanh", "{a}.tanh()", has(Ops.TANH), has(Ops.MUL)),
    Op("erf", "{a}.erf()", has(Ops.ERF), has(Ops.EXP, Ops.MUL)),
    Op("neg", "-{a}", has(Ops.NEG), has(Ops.NEG)),
    Op("matmul", "{a} @ {b}", has(PRODUCT, SUM), has(PRODUCT, SUM), sums=True),
    Op("matmul", "{b} @ {a}", has(PRODUCT, SUM), has(PRODUCT, SUM), sums=True),
    Op(
        "softmax",
        "{a}.softmax({axis})",
        has(Ops.EXP, Ops.SUB, (Ops.MAX,), SUM, Ops.DIV, Ops.MUL),
        has(SUM, Ops.MUL),
        sums=True,
    ),
    Op("cumsum", "{a}.cumsum({axis})", RUNNING, RUNNING),
    Op("flip", "{a}.flip({axis})", only_moves, only_moves),
    Op("transpose", "{a}.transpose(0, 1)", only_moves, only_moves),
    Op("sum", "{a}.sum({axis}, keepdim=True)", has(SUM), SPREAD, sums=True, after="binary"),
    Op(
        "max",
        "{a}.max({axis}, keepdim=True)",
        has((Ops.MAX,)),
        has(Ops.CMPEQ, Ops.DIV, Ops.MUL, SUM),
        sums=True,
        after="binary",
    ),
    Op("cat", "{a}.cat({b}, dim=0)", has(Ops.UPDATE), only_moves, after="slice"),
]
GROUPS = {
    "binary": [
        Op("add", "{b} + {a}", has(Ops.ADD), SPREAD, sums=True),
        Op("sub", "{b} - {a}", has(Ops.SUB), has(Ops.NEG, SUM), sums=True),
        Op("mul", "{a} * {b}", has(Ops.MUL), has(Ops.MUL, SUM), sums=True),
        Op("div", "{b} / {a}", has(Ops.DIV), has(Ops.DIV, Ops.MUL, Ops.NEG, SUM), sums=True),
    ],
    "slice": [Op("index", "{a}[1 : 1 + x.shape[0]]", only_moves, only_moves)],
}


def program(rng):
    """The source of `f(x, y)`, and each line's op."""
    lines, ops, names, group = ["def f(x, y):"], {}, ["y", "x"], ""
    while group or len(ops) < 7:
        used = {op.word for op in ops.values()}
        choices = [
            op for op in GROUPS.get(group, PLAIN + GROUPS["binary"][:2]) if op.word not in used
        ]
        op, name = rng.choice(choices), f"v{len(lines) + 1}"
        earlier = rng.choice(names[:-1])
        lines.append(
            f"    {name} = " + op.source.format(a=names[-1], b=earlier, axis=rng.randrange(2))
        )
        names[len(names) - bool(group) :] = [name]  # a value of another shape is read only once
        ops[len(lines)], group = op, op.after
    return "\n".join([*lines, f"    return {names[-1]}"]), ops


@contextlib.contextmanager
def watching():
    """Gives a list that gets each step that runs, with the line that DEBUG prints for it."""
    steps, seen = {}, []

    def on_schedule(self, schedule, linked):
        steps.update(zip(linked.launches, schedule.steps, strict=True))

    def on_run(self, run):
        with mock.patch("minitensor.viz.debug.log") as log:
            printing(self, run)
        if run.launch in steps:
            seen.append((steps[run.launch], log.call_args.args[0]))

    printing = DebugLog.on_run
    with mock.patch.multiple(DebugLog, on_schedule=on_schedule, on_run=on_run), Context(DEBUG=2):
        yield seen


def plain(f, x, y):
    f(x(), y()).realize()


def lazy_inputs(f, x, y):
    """With no data, the graph is placed on its devices only by the last line."""
    f(*(Tensor.rand(*make().shape) for make in (x, y))).shard(devices(2), 0).realize()


def jitted(f, x, y):
    step = TinyJit(f)
    for _ in range(3):
        step(x(), y())


def gradients(f, x, y):
    a, b = x().requires_grad_(), y().requires_grad_()
    Tensor.realize(*f(a, b).gradient(a, b, gradient=y()))


def recomputed(f, x, y):
    gradients(parallel.recompute(f), x, y)


def looped(f, x, y):
    b = y()
    scan(lambda c, _: (f(c, b), None), x(), length=2)[0].realize()


def looped_gradients(f, x, y):
    gradients(lambda a, b: scan(lambda c, s: (f(c, s), None), a, b.stack(b))[0], x, y)


def resized(f, x, y):
    for size in (20, 24, 28, 36, 40):  # the last ones only link a template again
        f(x(size), y(size)).realize()


def faults(step, text, ops, has_gradients):
    name, (file, line) = text.split()[1], text.split()[-1].rsplit(":", 1)
    if isinstance(step.call, LoopEdge):
        return
    if file != FILE:  # the harness only draws, stacks, loops and places
        arithmetic = not isinstance(step.call, Exchange) and not only_moves(features(step))
        if arithmetic and not re.match("rand|scan|stack", name):
            yield "its arithmetic is not the program's"
        return
    op, is_gradient = ops.get(int(line)), "grad" in name.split("_")
    if op is None:
        yield "that line has no op"
    elif isinstance(step.call, Exchange):
        if name == "reduce_scatter" and not op.sums:
            yield "that op sums nothing"
        elif op.source.endswith("()") and not has_gradients:
            yield "an op on single elements needs no collective"
    elif name.startswith("pack_"):
        yield from [] if op.word == "matmul" else ["that op has no weight to pack"]
    elif not (op.sums and ("_parts_" in name or name.startswith("bucket"))):
        found = features(step)
        adds_up = is_gradient and Ops.ADD in found  # the gradients of a value that is read twice
        is_rule = is_gradient and (op.backward(found) or (op.word in GUARDED and GUARDS(found)))
        grows = max(map(nbytes, step.reads), default=0) < nbytes(step.writes[0])
        broadcasts = op in GROUPS["binary"] and only_moves(found) and grows
        if not (op.forward(found) or is_rule or adds_up or broadcasts):
            yield f"it has only {found}"
        if not re.search(rf"(^|_)({op.word}|bucket{'|bias' * (op.word == 'add')})_", name):
            yield f"its name lacks {op.word}"


MODES = [plain, lazy_inputs, jitted, gradients, recomputed, looped, looped_gradients, resized]


def check(seed):
    rng, mode = random.Random(seed), MODES[seed % len(MODES)]
    source, ops = program(rng)
    exec(compile(source, FILE, "exec"), scope := {})
    count, size = rng.choice([1, 2, 3]) if mode is not resized else 1, rng.choice([12, 256])

    def maker(axis):
        return lambda n=size: (
            Tensor(np.ones((n, n), np.float32)).shard(devices(count), axis).realize()
        )

    inputs = [maker(rng.choice([None, 0, 1])) for _ in range(2)]
    with Context(DEV="NULL", NULL_TARGET=rng.choice(["avx2", "sm_80"])), watching() as seen:
        mode(scope["f"], *inputs)
    has_gradients = mode in (gradients, recomputed, looped_gradients)
    found = [
        f"{' '.join(text.split())}: {x}"
        for step, text in seen
        for x in faults(step, text, ops, has_gradients)
    ]
    assert not found, "\n".join([f"seed {seed}, {mode.__name__}", source, *found])
    named = {text.split()[-1] for _, text in seen}
    products = {f"{FILE}:{line}" for line, op in ops.items() if op.word == "matmul"}
    assert products <= named, "\n".join([source, *(text for _, text in seen)])
    assert any(FILE in place for place in named), "\n".join([source, *(text for _, text in seen)])


@pytest.mark.parametrize("seed", [*range(160), 280, 448])
def test_each_kernel_and_collective_names_a_line_whose_op_it_computes(seed):
    check(seed)


@pytest.mark.long
@pytest.mark.parametrize("first", range(160, 4160, 200))
def test_many_more_programs(first):
    for seed in range(first, first + 200):
        check(seed)
