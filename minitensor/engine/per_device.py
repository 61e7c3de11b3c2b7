"""Gives a partitioned graph a structure, so that sharded programs can have templates of sizes too.

How a tensor is split depends on its sizes, so such a graph is partitioned for each new set of them.
But the devices' programs then differ only in sizes, and in two things that no kernel depends on.
Those get stand-ins, and are put back when the schedule is linked:

    the boxes of an exchange;    where in a whole tensor each device's slice starts
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minitensor.base.mesh import Sharding
from minitensor.dtype import dtypes
from minitensor.engine.graph import structure_of
from minitensor.runtime.storage import TensorSpec
from minitensor.schedule.steps import Step
from minitensor.uop.node import UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Coordinate, Exchange, MultiArg, Part, Symbol
from minitensor.uop.rewrite import substitute, toposort

_FARTHEST = (1 << 31) - 1


class PerDevice:
    """`structure` is that of the devices' programs. `inputs` and `outputs` are whole tensors."""

    def __init__(
        self, local: UOp, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._actual: dict[Any, Any] = {}  # by stand-in
        self._starts: dict[UOp, UOp] = {}
        self._without_boxes = functools.cache(_without_boxes)  # a model's layers repeat them
        self.structure = structure_of(local.src, self._arg)

    def _arg(self, node: UOp) -> Any:
        if node.op is Ops.MULTI:
            return MultiArg((), Sharding.replicated(node.arg.sharding.mesh))
        if node.op is Ops.SHRINK:
            return node.arg._replace(starts=tuple(map(self._start, node.arg.starts)))
        if node.op is not Ops.EXCHANGE:
            return node.arg
        sources, targets = self._without_boxes(node.arg)
        stand_in = Exchange(
            f"{node.arg.name} {len(self._actual)}", sources, targets, node.arg.is_reduction
        )
        self._actual[stand_in] = node.arg
        return stand_in

    def _start(self, start: Any) -> Any:
        variables = [] if isinstance(start, int) else [x for x in toposort([start]) if not x.src]
        if not variables or not all(_is_coordinate(x) for x in variables):
            return start
        if start not in self._starts:
            places = {x: dict(x.arg.name.by_device) for x in variables}
            by_device = tuple(
                (
                    name,
                    substitute([start], {x: as_index(at[name]) for x, at in places.items()})[0].arg,
                )
                for name in places[variables[0]]
            )
            names = f"start {len(self._starts)}", Coordinate(by_device)
            high = max(_FARTHEST, start.vmax)
            stand_in, actual = (UOp(Ops.VAR, dtypes.index, (), Symbol(x, 0, high)) for x in names)
            self._starts[start], self._actual[stand_in] = stand_in, actual
        return self._starts[start]

    def restored(self, step: Step) -> Step:
        """A template's step, with what its stand-ins are in this graph."""
        if isinstance(step.call, Exchange):
            return replace(step, call=self._actual[step.call])
        if self._actual.keys().isdisjoint(step.variables):
            return step
        return replace(step, variables=tuple(self._actual.get(x, x) for x in step.variables))


def _without_boxes(exchange: Exchange) -> list[tuple[tuple[Part, ...], ...]]:
    """With no box, a target that nothing reads gets no memory and no copy."""
    return [
        tuple(tuple(part._replace(box=((0, 0),)) for part in parts) for parts in side)
        for side in (exchange.sources, exchange.targets)
    ]


def _is_coordinate(node: UOp) -> bool:
    return node.op is Ops.VAR and isinstance(node.arg.name, Coordinate)
