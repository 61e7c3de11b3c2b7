"""A kernel in each of its forms: as the scheduler defines it, as source text, and compiled."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minitensor.base.mesh import Placement
from minitensor.uop.node import Shape, UOp


class KernelKind(enum.Enum):
    """The kind of loop nest that suits a kernel."""

    MAP = "map"
    ROW = "row"
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    SERIAL = "serial"
    SORT = "sort"
    CUSTOM = "custom"


@dataclass(frozen=True)
class Kernel:
    """What one kernel computes, with nothing about how.

    The stores happen for every value of the ranges that they depend on. Rows are independent
    of each other. Columns are the ranges that each ACCUMULATE runs over or, in a serial kernel,
    that must run in order. Attention's are the query, the key, their feature and the value's.
    A custom kernel has its finished loops as its one store.
    """

    name: str = field(compare=False)
    kind: KernelKind
    rows: tuple[UOp, ...]
    columns: tuple[UOp, ...]
    stores: tuple[UOp, ...]
    is_rare: bool = field(default=False, compare=False)  # it mostly ends at once, so counts no work

    def __reduce__(self) -> tuple[Any, ...]:
        """Flat, since pickle recurses, and so that sums get this process's normal form again."""
        numbers: dict[UOp, int] = {}
        pending = [*self.rows, *self.columns, *self.stores]
        while pending:
            if waiting := [source for source in pending[-1].src if source not in numbers]:
                pending += waiting
            else:
                numbers.setdefault(pending.pop(), len(numbers))
        table = [(x.op, x.dtype, [numbers[source] for source in x.src], x.arg) for x in numbers]
        roots = [[numbers[x] for x in nodes] for nodes in (self.rows, self.columns, self.stores)]
        return _kernel_from, (self.name, self.kind, table, roots)


def _kernel_from(name: str, kind: KernelKind, table: Any, roots: Any) -> Kernel:
    nodes: list[UOp] = []
    for op, dtype, positions, arg in table:
        sources = tuple(nodes[at] for at in positions)
        nodes.append(UOp(op, dtype, sources, arg).rebuilt(sources, arg))
    rows, columns, stores = (tuple(nodes[at] for at in positions) for positions in roots)
    return Kernel(name, kind, rows, columns, stores)


@dataclass(frozen=True)
class CustomKernel:
    """A user's kernel, built for each set of shapes that a device with work to do holds."""

    variants: tuple[tuple[tuple[Shape, ...], Kernel], ...]
    written: tuple[int, ...]  # the arguments that it stores into
    gradient: Callable[..., Any] | None = None
    # For the planner: the user's rules, and the same call on other arguments and placements.
    rules: tuple[tuple[Placement, ...], ...] = ()
    remake: Callable[..., UOp] | None = field(default=None, compare=False)


class Source(NamedTuple):
    """A rendered kernel, and the declarations that it may share with others in one module."""

    symbol: str
    text: str
    declarations: tuple[str, ...]
    scratch_bytes: int


class Interface(NamedTuple):
    """What a kernel's loops take from outside."""

    buffers: tuple[int, ...]  # the positions of the arguments that they use
    variables: tuple[int, ...]
    group_size: int  # the work-items in a part, or 0 if it is one thread's
    shared_bytes: int  # for each work-group


class Program(NamedTuple):
    """A compiled kernel: `symbol(arguments, part, parts, scratch, status)` in a module of code.

    The arguments are the buffers' addresses, then the variables, as 64-bit integers.
    """

    module: str  # the digest of the binary
    symbol: str
    max_parts: int  # the most pieces that the work is worth cutting into
    cheap_parts: int  # how many cost nothing extra. More than one a thread lets a fast one help
    scratch_bytes: int
    interface: Interface


def joined(sources: Sequence[Source]) -> str:
    """The text of one module."""
    declarations = dict.fromkeys(line for source in sources for line in source.declarations)
    return "\n".join([*declarations, "", *(source.text for source in sources)])
