"""The verifier: checks that a pass's output is well formed. `VERIFY=1` turns it on."""

from __future__ import annotations

from collections.abc import Iterable

from minitensor.base.settings import VERIFY
from minitensor.dtype import dtypes
from minitensor.errors import CompileError
from minitensor.uop.node import UOp, as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS, COSTLY, ELEMENTWISE, INFO, IR, PRIMITIVES
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.rewrite import toposort


def _elementwise(node: UOp) -> str | None:
    if any(source.shape not in ((), node.shape) for source in node.src):
        return "its sources differ in shape"
    if node.op in (Ops.CAST, Ops.THREEFRY, Ops.DOT2):
        return None
    if node.op is Ops.BITCAST:
        return None if node.dtype.itemsize == node.src[0].dtype.itemsize else "the sizes differ"
    operands = node.src[1:] if node.op is Ops.WHERE else node.src
    if node.op is Ops.WHERE and node.src[0].dtype is not dtypes.bool:
        return "its condition is not a bool"
    expected = operands[0].dtype if node.op in COMPARISONS else node.dtype
    if any(operand.dtype is not expected for operand in operands):
        return "its sources differ in dtype"
    if (node.op in COSTLY or node.op is Ops.DIV) and node.dtype.kind != "float":
        return "it needs floats"
    return None


def _same_devices(node: UOp) -> str | None:
    meshes = {source.device.devices for source in node.src if source.device is not None}
    return "its sources are on different devices" if len(meshes) > 1 else None


def _expand(node: UOp) -> str | None:
    old = node.src[0].shape or node.shape
    fits = len(old) == len(node.shape) and all(
        before in (1, after) for before, after in zip(old, node.shape, strict=True)
    )
    return None if fits else "only axes of size 1 can grow"


def _box(node: UOp) -> str | None:
    inner, outer = (node, node.src[0]) if node.op is Ops.SHRINK else (node.src[0], node)
    for start, size, room in zip(node.arg.starts, inner.shape, outer.shape, strict=True):
        if as_index(start).vmax < 0 or as_index(start + size - room).vmin > 0:
            return "the box does not fit"
    return None


def _dot(node: UOp) -> str | None:
    (a, b), labels = node.src, node.arg
    sizes = dict(zip(labels.a, a.shape, strict=True))
    if any(sizes.get(label, n) != n for label, n in zip(labels.b, b.shape, strict=True)):
        return "a label has two sizes"
    if any(sum(label in side for side in labels) < 2 for side in labels for label in side):
        return "a label stands only once"
    return None if a.dtype is b.dtype else "its sources differ in dtype"


def _indexed(node: UOp) -> str | None:
    data, index = node.src[:2]
    axis = node.arg if node.op is Ops.GATHER else node.arg.axis
    pairs = zip(data.shape, index.shape, strict=True)
    if any(a != b for other, (a, b) in enumerate(pairs) if other != axis):
        return "the index differs in shape on another axis"
    return None if dtypes.is_int(index.dtype) else "the index is not an integer"


def _access(node: UOp) -> str | None:
    if node.src[0].pointer.op is not Ops.POINTER or not dtypes.is_int(node.src[1].dtype):
        return "it needs a placeholder and an integer index"
    value = node.src[2] if node.op is Ops.STORE else node
    return None if value.dtype is node.src[0].dtype else "the value and the memory differ in dtype"


def _record(node: UOp) -> str | None:
    wanted = INFO[node.op].arg or type(None)
    return None if isinstance(node.arg, wanted) else f"its arg is no {wanted.__name__}"


_ON_ONE_MESH = PRIMITIVES | {Ops.CUSTOM_KERNEL, Ops.CALL, Ops.DELAY}
_problems = PatternMatcher(
    [
        (UPat(name="node"), _record),
        (UPat(ELEMENTWISE, name="node"), _elementwise),
        (UPat(_ON_ONE_MESH, name="node"), _same_devices),
        (UPat(Ops.EXPAND, name="node"), _expand),
        (UPat((Ops.PAD, Ops.SHRINK), name="node"), _box),
        (UPat(Ops.DOT, name="node"), _dot),
        (UPat((Ops.GATHER, Ops.SCATTER), name="node"), _indexed),
        (UPat((Ops.LOAD, Ops.STORE), name="node"), _access),
    ]
)


def check(roots: Iterable[UOp], stage: str) -> None:
    """Raises CompileError at the first node that is malformed, or has no place in that `IR`."""
    for node in toposort(roots):
        belongs = IR[stage.upper()] in INFO[node.op].ir
        problem = _problems.rewrite(node) if belongs else "it does not belong here"
        if problem is not None:
            raise CompileError(f"{stage} graph: {node!r} is malformed: {problem}")


def verify(roots: Iterable[UOp], stage: str) -> None:
    """`check`, if the user asked for it."""
    if VERIFY:
        check(roots, stage)
