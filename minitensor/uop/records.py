"""The plain records that nodes carry as `arg`, and those that the stages hand to each other."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from minitensor.base.mesh import Box, Placement, Sharding
from minitensor.dtype import DType

if TYPE_CHECKING:
    from minitensor.uop.node import Shape, UOp


class Symbol(NamedTuple):
    """A run-time integer and its inclusive bounds."""

    name: Any
    low: int
    high: int


@dataclass(frozen=True)
class Coordinate:
    """Names the variable that holds a device's position along one axis of a mesh."""

    by_device: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Fixed:
    """Names a variable that has one value, so that kernels that differ only in it are equal."""

    value: int


class Stored(NamedTuple):
    """A tensor in memory. In a plan, `identity` is the input's slot."""

    identity: int
    shape: Shape
    sharding: Sharding


class Window(NamedTuple):
    """Windows of `size` elements, `dilation` apart, that start every `stride` along `axis`.

    The axis first gets zeros `before` and `after` it; a negative count cuts elements off.
    """

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


class Labels(NamedTuple):
    """A label per axis of a DOT, as in einsum. Each stands in at least two of the three."""

    a: tuple[int, ...]
    b: tuple[int, ...]
    out: tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    """Attention, or with `backward` its gradients. All operands and results share leading axes.

    The weights are `exp(scores - top) * inverse`, and `mean` is that of their gradient under them.
    """

    scale: float
    causal: bool
    masked: bool
    drops: bool
    dropout_scale: float  # for the weights that are kept
    narrow: DType | None  # the 16-bit float that query, key and value all have, if they do
    backward: bool = False

    @property
    def operands(self) -> tuple[str, ...]:
        optional = ("mask",) * self.masked + ("kept",) * self.drops
        saved = ("gradient", "top", "inverse", "mean") * self.backward
        return "query", "key", "value", *optional, *saved

    @property
    def results(self) -> tuple[str, ...]:
        return ("query", "key", "value") if self.backward else ("out", "top", "inverse")


class SharedLayout(NamedTuple):
    """How a matrix lies in shared memory: in panels side by side, each of short swizzled rows."""

    row_bytes: int
    panel_bytes: int
    transposed: bool  # whether the summed axis runs down the rows, not along them


@dataclass(frozen=True)
class KernelInfo:
    """What the SINK of a custom kernel says about it. Its loops always run as written."""

    name: str = "custom"
    opts_to_apply: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class CustomKernel:
    """A user's kernel, built for each set of shapes that a device with work to do holds."""

    variants: tuple[tuple[tuple[Shape, ...], Kernel], ...]
    written: tuple[int, ...]  # the arguments that it stores into
    gradient: Callable[..., Any] | None = None
    # For the planner: the user's rules, and the same call on other arguments and placements.
    rules: tuple[tuple[Placement, ...], ...] = ()
    remake: Callable[..., UOp] | None = field(default=None, compare=False)


class Part(NamedTuple):
    """A box of values, stored row-major on one device."""

    device: str
    box: Box
    line: int = 0  # only parts of the same line hold values of the same tensor


@dataclass(frozen=True)
class Exchange:
    """Fills each target with the values that it has in common with the sources.

    The nth source of the node, and its nth result, are the parts of one group of devices.
    """

    name: str
    sources: tuple[tuple[Part, ...], ...]
    targets: tuple[tuple[Part, ...], ...]

    def __hash__(self) -> int:
        # The first parts tell most exchanges apart, and there may be thousands of others.
        return hash((self.name, self.sources[0][0], self.targets[0][0], self.targets[-1][-1]))


class Family(enum.Enum):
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
    family: Family
    rows: tuple[UOp, ...]
    columns: tuple[UOp, ...]
    stores: tuple[UOp, ...]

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
        return _kernel_from, (type(self.stores[0]), self.name, self.family, table, roots)


def _kernel_from(kind: type[UOp], name: str, family: Family, table: Any, roots: Any) -> Kernel:
    nodes: list[UOp] = []
    for op, dtype, positions, arg in table:
        sources = tuple(nodes[at] for at in positions)
        nodes.append(kind(op, dtype, sources, arg).rebuilt(sources, arg))
    return Kernel(name, family, *(tuple(nodes[at] for at in positions) for positions in roots))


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
