"""Brings a value out of the loops that it is computed in, for a probe that looks for a fault.

A finding is a flag, then some details. Each loop gets carries that keep its findings as they were
in the first iteration in which any flag was set. A loop with a condition also ends there.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from minitensor.base.mesh import Sharding
from minitensor.uop import loops, tensors
from minitensor.uop.loops import Loop
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

Finding = tuple[UOp, ...]  # each has one element


def after_loops(roots: Sequence[UOp], findings: Sequence[Finding]) -> list[Finding]:
    """The findings, with none inside a loop of the graph under `roots`."""
    found = list(findings)
    for node in (x for x in toposort(roots) if x.op is Ops.LOOP):  # inner loops come first
        body = loops.inside(node.src[0], [finding[0] for finding in found])
        if own := [at for at, finding in enumerate(found) if finding[0] in body]:
            for at, kept in zip(own, _first(Loop.of(node), [found[at] for at in own]), strict=True):
                found[at] = kept
    return found


def _first(loop: Loop, findings: Sequence[Finding]) -> list[Finding]:
    home = Sharding.replicated(loop.mesh)
    values = [tensors.reshard(x.reshape(()), home) for finding in findings for x in finding]
    kept = [
        loops.carry(tensors.zeros_like(x), loop.counter, at, home)
        for at, x in enumerate(values, len(loop.carries))
    ]
    width, nexts = len(findings[0]), list(loop.nexts)
    is_over = functools.reduce(operator.or_, kept[::width])
    nexts += [is_over.where(old, new) for old, new in zip(kept, values, strict=True)]
    if loop.length is None:
        nexts[0] &= ~tensors.reshard(is_over, loop.carries[0].arg.sharding)
    last = Loop(loop.counter, (*loop.carries, *kept), tuple(nexts)).results()[len(loop.carries) :]
    return [tuple(last[at : at + width]) for at in range(0, len(last), width)]
