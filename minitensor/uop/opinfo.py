"""One row of facts for each op: its kind, the record in its `arg`, its shape and its devices.

What a pass does with an op is in that pass's own table. `test/uop/test_primitives.py` fails, and
names the pass, when one of those lacks a row.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from minitensor.base.mesh import Mesh, Sharding
from minitensor.base.target import DotInstruction
from minitensor.dtype import DType
from minitensor.uop import records
from minitensor.uop.opcodes import Ops


class Node(Protocol):
    """What these rules read of a `UOp`, which is built on them."""

    op: Ops
    arg: Any
    shape: tuple[Any, ...]
    device: Mesh | None
    needs_grad: bool


Shape = tuple[Any, ...]
ShapeRule = Callable[[Sequence[Node], Any], Shape]  # from the sources and the arg


class Kind(enum.Enum):
    """Ops that most passes treat alike."""

    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()  # each element of the result is one element of the source, or zero
    COMPUTE = enum.auto()  # any other primitive that makes one tensor from others on its devices
    ANNOTATION = enum.auto()  # its first source's value, with something that autodiff should know
    EFFECT = enum.auto()  # inside a kernel, with no value
    OTHER = enum.auto()


class IR(enum.Flag):
    """The forms that a graph takes on its way down. Each may hold only some of the ops."""

    GLOBAL = enum.auto()  # whole tensors, after autodiff
    LOCAL = enum.auto()  # each device's tensors
    KERNEL = enum.auto()  # the expressions of one kernel
    CUSTOM = enum.auto()  # loops that a user wrote
    LOOPS = enum.auto()  # legalized loops, which a renderer prints

    NONE = 0
    TENSORS = GLOBAL | LOCAL
    KERNELS = KERNEL | CUSTOM | LOOPS
    UNLEGALIZED = TENSORS | KERNEL | CUSTOM
    ALL = TENSORS | KERNELS


class OpInfo(NamedTuple):
    kind: Kind
    ir: IR
    shape: ShapeRule | None  # an elementwise op needs none: it has the shape of its tensors
    arg: type | None = None  # None where it has none
    mesh: Callable[[Any], Mesh | None] | None = None  # from the arg; by default, its sources'
    differentiable: Callable[[Any], slice] | None = None  # which sources are, if not all
    is_costly: bool = False  # whether it takes tens of instructions per element
    is_stored: bool = False  # whether its value is never inlined into its users


def _dim(size: Any) -> Any:
    return size if isinstance(size, int) or size.op is not Ops.CONST else int(size.arg)


def _scalar(src: Sequence[Node], arg: Any) -> Shape:
    return ()


def _like_first(src: Sequence[Node], arg: Any) -> Shape:
    return src[0].shape


def _is_arg(src: Sequence[Node], shape: Shape) -> Shape:
    return shape


def _in_arg(src: Sequence[Node], arg: Any) -> Shape:
    shape: Shape = arg.shape
    return shape


def _permuted(src: Sequence[Node], order: tuple[int, ...]) -> Shape:
    return tuple(src[0].shape[axis] for axis in order)


def _windowed(src: Sequence[Node], windows: Sequence[records.Window]) -> Shape:
    shape = list(src[0].shape)
    for window in windows:
        padded = window.before + shape[window.axis] + window.after
        shape[window.axis] = _dim((padded - window.span) // window.stride + 1)
    return (*shape, *(window.size for window in windows))


def _concatenated(src: Sequence[Node], axis: int) -> Shape:
    total = _dim(sum(part.shape[axis] for part in src))
    return (*src[0].shape[:axis], total, *src[0].shape[axis + 1 :])


def _reduced(src: Sequence[Node], arg: records.ReduceArg) -> Shape:
    return tuple(1 if axis in arg.axes else size for axis, size in enumerate(src[0].shape))


def _contracted(src: Sequence[Node], labels: records.Labels) -> Shape:
    sizes = dict(zip(labels.a + labels.b, src[0].shape + src[1].shape, strict=True))
    return tuple(sizes[label] for label in labels.out)


def _of_box(src: Sequence[Node], arg: records.PartArg) -> Shape:
    return tuple(size for _, size in arg.box)


def _named_mesh(arg: Any) -> Mesh | None:
    mesh: Mesh | None = arg.mesh
    return mesh


def _sharded_mesh(arg: Any) -> Mesh | None:
    return _named_mesh(arg.sharding)


def _no_mesh(arg: Any) -> None:
    return None


def _no_source(arg: Any) -> slice:
    return slice(0)


def _body_or_operands(callee: records.Callee) -> slice:
    return slice(1) if callee.gradient is None else slice(1, None)


def _view(shape: ShapeRule, arg: type, ir: IR = IR.TENSORS) -> OpInfo:
    return OpInfo(Kind.VIEW, ir, shape, arg)


def _compute(shape: ShapeRule, arg: type | None, is_stored: bool = False) -> OpInfo:
    return OpInfo(Kind.COMPUTE, IR.TENSORS, shape, arg, is_stored=is_stored)


def _effect(ir: IR, arg: type | None = None) -> OpInfo:
    return OpInfo(Kind.EFFECT, ir, _scalar, arg)


def _other(ir: IR, shape: ShapeRule, arg: type | None = None, **facts: Any) -> OpInfo:
    return OpInfo(Kind.OTHER, ir, shape, arg, **facts)


_INSTRUCTION = OpInfo(Kind.ELEMENTWISE, IR.ALL, None)
_EXPANDED = OpInfo(Kind.ELEMENTWISE, IR.UNLEGALIZED, None, is_costly=True)  # by `legalize`
_LOOPS = IR.CUSTOM | IR.LOOPS

INFO: dict[Ops, OpInfo] = {
    Ops.CONST: _other(IR.ALL, _scalar, object),
    Ops.VAR: _other(IR.ALL, _scalar, records.Symbol),
    Ops.BIND: _other(IR.NONE, _scalar, int),
    Ops.AFFINE: _other(IR.UNLEGALIZED, _scalar, records.AffineArg),
    Ops.FACTOR: _other(IR.UNLEGALIZED, _scalar),
    # Elementwise.
    **dict.fromkeys((Ops.NEG, Ops.ABS, Ops.FLOOR, Ops.ROUND), _INSTRUCTION),
    **dict.fromkeys((Ops.ADD, Ops.SUB, Ops.MUL, Ops.DIV, Ops.REM, Ops.FMA), _INSTRUCTION),
    **dict.fromkeys((Ops.MAX, Ops.MIN, Ops.WHERE, Ops.CAST), _INSTRUCTION),
    **dict.fromkeys((Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR), _INSTRUCTION),
    **dict.fromkeys((Ops.CMPLT, Ops.CMPLE, Ops.CMPEQ, Ops.CMPNE), _INSTRUCTION),
    Ops.SQRT: _INSTRUCTION._replace(is_costly=True),
    **dict.fromkeys((Ops.EXP, Ops.EXP2, Ops.LOG, Ops.LOG2, Ops.POW), _EXPANDED),
    **dict.fromkeys((Ops.SIN, Ops.COS, Ops.TANH, Ops.ATAN, Ops.ERF, Ops.THREEFRY), _EXPANDED),
    **dict.fromkeys((Ops.FLOORDIV, Ops.MOD), _INSTRUCTION._replace(ir=IR.UNLEGALIZED)),
    **dict.fromkeys((Ops.TRUNCDIV, Ops.DOT2), _INSTRUCTION._replace(ir=IR.KERNELS)),
    Ops.BITCAST: _INSTRUCTION._replace(differentiable=_no_source),
    Ops.CHECK: _INSTRUCTION._replace(is_stored=True, arg=object),
    # Tensors that come from nothing.
    Ops.BUFFER: _other(IR.GLOBAL, _in_arg, records.Stored, mesh=_sharded_mesh),
    Ops.EMPTY: _other(IR.TENSORS, _is_arg, tuple),
    Ops.IOTA: _other(IR.TENSORS | _LOOPS, lambda src, length: (length,), object),
    # Movement.
    Ops.RESHAPE: _view(_is_arg, tuple),
    Ops.EXPAND: _view(_is_arg, tuple, IR.TENSORS | _LOOPS),
    Ops.PERMUTE: _view(_permuted, tuple),
    Ops.FLIP: _view(_like_first, tuple),
    Ops.PAD: _view(_in_arg, records.SliceArg),
    Ops.SHRINK: _view(_in_arg, records.SliceArg),
    Ops.WINDOW: _view(_windowed, tuple),
    Ops.FOLD: _compute(_in_arg, records.FoldArg),
    Ops.CAT: _compute(_concatenated, int),
    Ops.UPDATE: _compute(_like_first, records.UpdateArg, is_stored=True),
    # Work that is not elementwise.
    Ops.REDUCE: _compute(_reduced, records.ReduceArg, is_stored=True),
    Ops.DOT: _compute(_contracted, records.Labels, is_stored=True),
    Ops.GATHER: _compute(lambda src, axis: src[1].shape, int),
    Ops.SCAN: _compute(_like_first, records.ScanArg, is_stored=True),
    Ops.SORT: _compute(_like_first, int, is_stored=True),
    Ops.SCATTER: _compute(_like_first, records.ScatterArg, is_stored=True),
    Ops.UNPACK: _other(IR.TENSORS | IR.KERNEL, _in_arg, records.UnpackArg),
    Ops.COMPOSITE: _other(IR.NONE, _in_arg, records.CompositeArg),
    Ops.CUSTOM_KERNEL: _other(IR.TENSORS, _scalar, object),
    Ops.EXCHANGE: _other(IR.LOCAL, _scalar, records.Exchange, mesh=_no_mesh),
    Ops.COPY: _other(IR.LOCAL, _scalar, records.Copies),
    Ops.ATTENTION: _other(IR.KERNEL, _scalar, records.Attention, is_stored=True),
    Ops.LOOP: _other(IR.TENSORS, _scalar, records.LoopArg),
    Ops.RESULT: _other(
        IR.TENSORS | IR.KERNEL, _in_arg, records.ResultArg, mesh=_named_mesh, is_stored=True
    ),
    # Inside a loop.
    Ops.COUNTER: _other(IR.TENSORS, _scalar, records.CounterArg),
    Ops.CARRY: _other(
        IR.TENSORS, _like_first, records.CarryArg, mesh=_sharded_mesh, is_stored=True
    ),
    Ops.SLICE: _compute(lambda src, arg: src[0].shape[1:], None),
    # The value of the first source.
    Ops.LEAF: OpInfo(Kind.ANNOTATION, IR.NONE, _like_first, object),
    Ops.UNMARKED: OpInfo(Kind.ANNOTATION, IR.NONE, _like_first, object),
    Ops.DETACH: OpInfo(Kind.ANNOTATION, IR.NONE, _like_first, differentiable=_no_source),
    Ops.CALL: _other(IR.TENSORS, _like_first, records.Callee, differentiable=_body_or_operands),
    Ops.DELAY: _other(
        IR.TENSORS, _like_first, bool, differentiable=lambda arg: slice(1), is_stored=True
    ),
    Ops.CONTIGUOUS: _compute(_like_first, None, is_stored=True)._replace(ir=IR.TENSORS | IR.KERNEL),
    Ops.ANYWHERE: _other(IR.GLOBAL, _like_first, mesh=_no_mesh),
    Ops.RESHARD: _other(IR.GLOBAL, _like_first, Sharding, mesh=_named_mesh),
    Ops.PART: _other(IR.GLOBAL, _of_box, records.PartArg, mesh=_named_mesh),
    # Per-device programs.
    Ops.MULTI: _other(IR.LOCAL, _in_arg, records.MultiArg, mesh=_sharded_mesh),
    Ops.PARAM: _other(IR.LOCAL, _in_arg, records.ParamArg, mesh=_named_mesh, is_stored=True),
    Ops.ON: _other(IR.LOCAL, _like_first, Mesh, mesh=lambda mesh: mesh),
    # Inside kernels.
    Ops.POINTER: _other(IR.KERNELS, _in_arg, records.PointerArg),
    Ops.VIEW: _other(_LOOPS, _in_arg, records.ViewArg),
    Ops.RANGE: _other(IR.KERNELS, _scalar, records.RangeArg),
    Ops.LOAD: _other(IR.KERNELS, _is_arg, tuple),
    Ops.STORE: _effect(IR.KERNELS),
    Ops.PREFETCH: _effect(IR.LOOPS, bool),
    Ops.BARRIER: _effect(IR.LOOPS, bool),
    Ops.ACCUMULATE: _other(IR.KERNEL, _scalar, Ops),
    Ops.SHUFFLE: _other(_LOOPS, lambda src, lanes: (len(lanes),), tuple),
    Ops.STACK: _other(_LOOPS, lambda src, arg: (len(src),)),
    Ops.LANE: _other(_LOOPS, _scalar, int),
    Ops.DOT4: _other(IR.LOOPS, _like_first, DotInstruction),
    Ops.AFTER: _other(_LOOPS, _like_first),
    Ops.END: _effect(_LOOPS),
    Ops.GROUP: _effect(_LOOPS),
    Ops.SINK: _effect(IR.ALL, object)._replace(mesh=_no_mesh),
    # Inside kernels for GPUs.
    Ops.EXP2_FAST: _other(IR.LOOPS, _like_first),
    Ops.BUTTERFLY: _other(IR.LOOPS, _like_first, int),
    Ops.ASYNC_COPY: _effect(IR.LOOPS, int),
    Ops.LOAD_MATRICES: _other(IR.LOOPS, lambda src, arg: (8,), bool),
    Ops.MATRIX: _other(IR.LOOPS, _scalar, records.SharedLayout),
    Ops.MMA: _other(IR.LOOPS, lambda src, arg: src[2].shape, DotInstruction),
    Ops.PINNED: _other(IR.LOOPS, _like_first),
    Ops.FENCE: _effect(IR.LOOPS, records.FenceArg),
}


def ops_that(holds: Callable[[OpInfo], object]) -> frozenset[Ops]:
    return frozenset(op for op, info in INFO.items() if holds(info))


ELEMENTWISE = ops_that(lambda info: info.kind is Kind.ELEMENTWISE)
VIEWS = ops_that(lambda info: info.kind is Kind.VIEW)
EFFECTS = ops_that(lambda info: info.kind is Kind.EFFECT)
ANNOTATIONS = ops_that(lambda info: info.kind is Kind.ANNOTATION)
COSTLY = ops_that(lambda info: info.is_costly)
# Each needs a gradient rule, a sharding rule and a lowering.
PRIMITIVES = ops_that(
    lambda info: info.kind in (Kind.ELEMENTWISE, Kind.VIEW, Kind.COMPUTE) and IR.GLOBAL in info.ir
)
COMPARISONS = frozenset({Ops.CMPLT, Ops.CMPLE, Ops.CMPEQ, Ops.CMPNE})

# Every op of an eager step comes here, and a plain tuple unpacks fastest.
_RULES = {op: (info.shape, info.mesh, info.differentiable) for op, info in INFO.items()}
_LEAF, _WITH_RESULTS = Ops.LEAF, (Ops.CUSTOM_KERNEL, Ops.LOOP)


def infer(op: Ops, dtype: DType, src: Sequence[Node], arg: Any) -> tuple[Shape, Mesh | None, bool]:
    """A node's shape and mesh, and whether a gradient could flow from it to a LEAF.

    Where sources arrange the same devices differently, the mesh with the most axes wins.
    """
    shape_rule, mesh_rule, differentiable = _RULES[op]
    shape: Shape = ()
    mesh, needs_grad = None, op is _LEAF
    for node in src:
        shape, needs_grad, other = shape or node.shape, needs_grad or node.needs_grad, node.device
        if other is None or other is mesh:
            continue
        if mesh is None or len(other.shape) > len(mesh.shape):
            mesh = other
    if shape_rule is not None:
        shape = shape_rule(src, arg)
        mesh = mesh if mesh_rule is None else mesh_rule(arg)
    if differentiable is not None:
        mesh = src[0].device or mesh  # its other sources only tell a pass something
        needs_grad = needs_grad and any(node.needs_grad for node in src[differentiable(arg)])
    return shape, mesh, needs_grad and (dtype.kind == "float" or op in _WITH_RESULTS)
