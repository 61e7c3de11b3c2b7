"""Vector splitting: cuts a vector that fills several registers into one vector per register.

    before:  y[0:16] = x[0:16] + 1, with registers of 8 lanes
    after:   y[0:8] = x[0:8] + 1;  y[8:16] = x[8:16] + 1

LLVM does this itself. C compilers send such vectors through memory, and OpenCL has none.
"""

from __future__ import annotations

from minitensor.base.target import Target
from minitensor.codegen.loops.builder import lane, shuffle
from minitensor.dtype import dtypes
from minitensor.uop import tensors
from minitensor.uop.node import UOp, as_index, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_MEMORY = (Ops.POINTER, Ops.VIEW, Ops.AFTER)


def lanes_of(node: UOp) -> int:
    """0 for anything but a vector or the store of one."""
    shape = node.src[2].shape if node.op is Ops.STORE else node.shape
    return capacity(shape) if shape and node.op not in _MEMORY else 0


def narrow_vectors(sink: UOp, target: Target) -> UOp:
    order = toposort([sink])
    accesses = (node for node in order if node.op in (Ops.LOAD, Ops.STORE) and lanes_of(node))
    width = min(map(target.lanes, {dtypes.float32, *(node.src[0].dtype for node in accesses)}))
    if all(lanes_of(node) <= width for node in order):
        return sink
    pieces: dict[UOp, list[UOp]] = {}
    for node in order:
        pieces[node] = _cut(node, [pieces[source] for source in node.src], width)
    return pieces[sink][0]


def _cut(node: UOp, sources: list[list[UOp]], width: int) -> list[UOp]:
    if node.op is Ops.SHUFFLE:
        operands = [piece for source in sources for piece in source]
        starts = range(0, len(node.arg), width)
        return [_picked(operands, node.arg[start : start + width]) for start in starts]
    if node.op is Ops.LANE:
        return [lane(sources[0][node.arg // width], node.arg % width)]
    if lanes_of(node) <= width:  # an ordering follows all pieces of what it followed
        flat = tuple(piece for source in sources for piece in source)
        return [node if flat == node.src else UOp(node.op, node.dtype, flat, node.arg)]
    made = [_piece(node, sources, number, width) for number in range(lanes_of(node) // width)]
    return [UOp.group(*made)] if node.op is Ops.STORE else made


def _piece(node: UOp, sources: list[list[UOp]], number: int, width: int) -> UOp:
    start = number * width
    operands = [source[number if len(source) > 1 else 0] for source in sources]
    if node.op is Ops.IOTA:
        return tensors.iota(width, node.dtype) + start if start else tensors.iota(width, node.dtype)
    if node.op is Ops.STACK:
        operands = operands[start : start + width]
    elif node.op in (Ops.LOAD, Ops.STORE) and start and not (index := operands[1]).shape:
        if index.op is Ops.CONST:
            operands[1] = as_index(index.arg + start)
        else:  # `+` would make an AFFINE, which no renderer prints
            operands[1] = UOp(Ops.ADD, index.dtype, (index, UOp.const(start, index.dtype)))
    arg = (width,) if node.op in (Ops.LOAD, Ops.EXPAND) else node.arg
    return UOp(node.op, node.dtype, tuple(operands), arg)


def _picked(operands: list[UOp], positions: tuple[int, ...]) -> UOp:
    """A vector of these lanes of the operands. Each shuffle brings in one more operand."""
    width = lanes_of(operands[0])
    wanted = [(operands[at // width], at % width) for at in positions]
    result, *others = dict.fromkeys(operand for operand, _ in wanted)
    held = [at for _, at in wanted]  # where in `result` each lane is, once it has been brought in
    if not others and held == list(range(width)):
        return result
    for other in others or [result]:
        order = [
            width + at if others and operand is other else now
            for (operand, at), now in zip(wanted, held, strict=True)
        ]
        is_last = not others or other is others[-1]
        result = shuffle(result, other, order if is_last else order + [0] * (width - len(order)))
        held = list(range(len(order)))
    return result
