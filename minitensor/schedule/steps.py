"""What the scheduler hands on: steps in order, and the place of every value in memory."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minitensor.base.origins import NOWHERE, Origin
from minitensor.uop.index import is_dense
from minitensor.uop.kernel import Kernel
from minitensor.uop.loops import Loop
from minitensor.uop.node import Dim, Shape, UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Copies, Exchange

_ARITHMETIC: dict[Ops, Callable[..., int]] = {
    Ops.FACTOR: int,
    Ops.MUL: operator.mul,
    Ops.FLOORDIV: operator.floordiv,
    Ops.MOD: operator.mod,
    Ops.MAX: max,
    Ops.MIN: min,
}


class Sizes:
    """Gives the room that a size takes: a dense one its value, and any other its bound."""

    def __init__(self, values: Mapping[UOp, int]) -> None:
        self._known = dict(values)  # at first, those of the dense variables
        self._counts: dict[Shape, int] = {}  # of elements

    def __call__(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        if (value := self._known.get(size)) is None:
            if not self._known or not is_dense(size):
                return size.vmax
            terms = map(self, size.src)
            if size.op is Ops.AFFINE:
                value = sum(map(operator.mul, terms, size.arg.coefficients), size.arg.constant)
            else:
                value = _ARITHMETIC[size.op](*terms)
            self._known[size] = value
        return value

    def nbytes(self, value: UOp) -> int:
        if not self._known:
            return nbytes(value)
        if (count := self._counts.get(value.shape)) is None:
            count = self._counts[value.shape] = math.prod(map(self, value.shape))
        return count * value.dtype.itemsize


BOUNDS = Sizes({})


class LoopEdge(NamedTuple):
    """The start or the end of a loop. The steps between the two are its body."""

    loop: Loop
    is_end: bool = False


@dataclass(eq=False)
class Step:
    """A kernel that runs on each device of a group, copies, an exchange, or an edge of a loop.

    A value is named by the node that computes it.
    """

    call: Kernel | Exchange | Copies | LoopEdge
    arguments: tuple[UOp, ...]  # a kernel's buffers; an exchange's sources, then its targets
    writes: tuple[UOp, ...]
    variables: tuple[UOp, ...] = ()
    # Outputs that must hold a copy of another value when the step begins.
    seeds: dict[UOp, UOp] = field(default_factory=dict)
    # For an output, the values whose memory it may have if nothing later needs them.
    may_overwrite: dict[UOp, tuple[UOp, ...]] = field(default_factory=dict)
    takes: dict[UOp, UOp] = field(default_factory=dict)  # outputs that do get another's memory
    follows: set[Step] = field(default_factory=set)  # these may include some that it does not read
    origin: Origin = NOWHERE  # that of its main op, while something inspects
    checks: bool = False  # whether it can report an index that is out of range
    recomputes: bool = False  # whether the second copy of some activations begins here
    nodes: tuple[UOp, ...] = ()  # all that it computes, while something inspects
    instances: int = 1  # how often the kernel is called, each with its share of the arguments
    # For each argument of an exchange, the position of the step before which its devices wait for
    # the exchange. A source keeps its memory through that step. Without one, they wait at once.
    until: dict[UOp, int] = field(default_factory=dict)

    @property
    def reads(self) -> tuple[UOp, ...]:
        written = set(self.writes)
        inputs = (value for value in self.arguments if value not in written)
        return tuple(dict.fromkeys((*inputs, *self.seeds.values())))

    def by_instance(self) -> Iterator[tuple[tuple[UOp, ...], tuple[UOp, ...]]]:
        """The arguments and the variables of each call."""
        n, m = len(self.arguments) // self.instances, len(self.variables) // self.instances
        for at in range(self.instances):
            yield self.arguments[at * n : at * n + n], self.variables[at * m : at * m + m]


class Region(enum.IntEnum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    ARENA = enum.auto()


class Place(NamedTuple):
    region: Region
    number: int  # which input or output, or which of the device's arenas
    offset: int = 0


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]
    places: dict[UOp, Place]
    arena_bytes: dict[tuple[str, int], int]  # by device and number
    # For an output, the input whose memory it can have if nothing else will read that again.
    # The steps are right either way, and none up to the last that checks writes to such memory.
    donors: dict[int, int]
    early: frozenset[int]  # the outputs whose memory is written before the last check is over
    roots: Sequence[Sequence[UOp]]  # the parts of each output
    sizes: Sizes  # those that the memory is planned for


def nbytes(value: UOp) -> int:
    """At most."""
    return capacity(value.shape) * value.dtype.itemsize


def devices_of(value: UOp) -> tuple[str, ...]:
    return () if value.device is None else value.device.devices
