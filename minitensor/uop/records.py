"""The named records that nodes carry as `arg`, such as the axes of a REDUCE.

`opinfo.py` says which op has which, and the verifier checks that.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from minitensor.base.mesh import Box, Mesh, Sharding
from minitensor.dtype import AddrSpace, DType
from minitensor.uop.opcodes import AxisType, Fence, Ops

Shape = tuple[Any, ...]  # each is an int or an index node


class Symbol(NamedTuple):
    """A run-time integer and its inclusive bounds."""

    name: Any
    low: int
    high: int
    # Memory has room for the bound of a user's Variable, but only for the value of a dense one.
    is_dense: bool = False


@dataclass(frozen=True)
class Coordinate:
    """Names the variable that holds a device's position along one axis of a mesh."""

    by_device: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Fixed:
    """Names a variable that has one value, so that kernels that differ only in it are equal."""

    value: int


class AffineArg(NamedTuple):
    """The sum of each source times its coefficient, and the constant."""

    coefficients: tuple[int, ...]
    constant: int


class Stored(NamedTuple):
    """A tensor in memory. In a graph that is being compiled, `identity` is the input's slot."""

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
    def overlaps(self) -> int:
        """The most windows that may hold one element."""
        return -(-self.size // self.stride) if self.dilation == 1 else self.size

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


class SliceArg(NamedTuple):
    """For PAD, where the source starts in the result. For SHRINK, the result in the source."""

    starts: Shape
    shape: Shape


class FoldArg(NamedTuple):
    windows: tuple[Window, ...]
    shape: Shape


class UpdateArg(NamedTuple):
    """Which slice of the base is replaced."""

    starts: Shape
    steps: tuple[int, ...]


class ReduceArg(NamedTuple):
    op: Ops
    axes: tuple[int, ...]


class ScanArg(NamedTuple):
    op: Ops
    axis: int


class ScatterArg(NamedTuple):
    axis: int
    op: Ops | None  # what combines a value with the one that is there; None overwrites it
    distinct: bool = False  # negative indices are skipped, and no other repeats. No gradient


class UnpackArg(NamedTuple):
    tiles: Any  # the `Tiles` of packing.py
    shape: Shape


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
    bottom_right: bool = False  # the causal mask lines up the last query with the last key
    has_lead: bool = False  # a last operand gives the `lead`, for a device's part of the queries

    def lead(self, queries: Any, keys: Any) -> Any:
        """Under the causal mask, query `i` sees the keys up to `i + lead`."""
        return keys - queries if self.bottom_right else 0

    @property
    def operands(self) -> tuple[str, ...]:
        optional = ("mask",) * self.masked + ("kept",) * self.drops
        saved = ("gradient", "top", "inverse", "mean") * self.backward
        return "query", "key", "value", *optional, *saved, *("lead",) * self.has_lead

    @property
    def results(self) -> tuple[str, ...]:
        return ("query", "key", "value") if self.backward else ("out", "top", "inverse")


class Remat(enum.Enum):
    """What the backward pass computes again of a CALL, where it could have kept the first copy."""

    NOTHING = enum.auto()
    INSIDE = enum.auto()  # what lies between the operands and the result
    RESULT = enum.auto()  # the result too, for each rule that reads it


class Callee(NamedTuple):
    """What is known of a CALL's function, besides what its body computes."""

    # Maps the CALL's gradient and the CALL to a gradient or None for each operand. Without it,
    # the body is differentiated.
    gradient: Callable[..., Any] | None = None
    remat: Remat = Remat.NOTHING
    fused: Attention | None = None  # one kernel that can stand in for the body
    result: int = 0  # which of that kernel's results the body gives
    # So many of the last operands are read as they are by the body's second copy. If there are
    # any, that copy has all nodes down to the operands, also those that were made before them.
    kept: int = 0


class CompositeArg(NamedTuple):
    """See `composites.py`."""

    function: Callable[..., Any]
    keywords: tuple[tuple[str, Any], ...]
    any_sizes: bool  # whether the function can be given symbolic ones
    result: int | None  # which of them this is, if it gives a tuple
    shape: Shape
    is_gradient: bool = False


class CounterArg(NamedTuple):
    identity: int  # tells loops apart, since equal nodes are one
    length: Any  # an int or an index node; None for a loop that runs while its first carry is true
    reverse: bool  # whether it counts down
    stages: tuple[Mesh, ...] = ()  # of a pipeline, whose iterations overlap. Its length is an int


class CarryArg(NamedTuple):
    position: int
    sharding: Sharding  # in every iteration
    is_stack: bool = False  # for the scheduler: the body writes one slice of it, and reads none


class Collect(enum.Enum):
    """How a loop makes one result of an output's values."""

    STACK = enum.auto()
    SUM = enum.auto()
    RESIDUAL = enum.auto()  # a stack that the backward pass has added to the loop


class LoopArg(NamedTuple):
    carries: int
    outputs: tuple[Collect, ...]
    recomputes: bool


class ResultArg(NamedTuple):
    position: int
    shape: Shape
    mesh: Mesh | None


class PartArg(NamedTuple):
    box: Box
    mesh: Mesh  # of one device


class MultiArg(NamedTuple):
    shape: Shape  # of the whole tensor
    sharding: Sharding


class ParamArg(NamedTuple):
    slot: int
    shape: Shape
    mesh: Mesh


class PointerArg(NamedTuple):
    slot: int
    shape: Shape
    space: AddrSpace


class ViewArg(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]


class RangeArg(NamedTuple):
    id: int  # loops that are open together have distinct ones
    kind: AxisType


class FenceArg(NamedTuple):
    kind: Fence
    unfinished: int  # how many of the latest groups may still be under way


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


class Move(NamedTuple):
    """A box of elements, and where they lie in one source and in one result of a COPY."""

    shape: Shape
    source: int
    start: Any
    from_strides: Shape
    target: int
    to: Any
    to_strides: Shape


class Copies(NamedTuple):
    name: str
    moves: tuple[Move, ...]
    shapes: tuple[Shape, ...]  # of the results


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
    is_reduction: bool = False  # whether it is a reduce-scatter, or a phase of an all-reduce

    def __hash__(self) -> int:
        # The first parts tell most exchanges apart, and there may be thousands of others.
        return hash((self.name, self.sources[0][0], self.targets[0][0], self.targets[-1][-1]))
