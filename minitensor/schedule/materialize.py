"""Materialization: decides which values are stored. The rest are inlined where they are used.

Reductions, writes and the graph's results always are. So is a value that would otherwise be
computed more than once, unless that is about as cheap as loading it:

    before:  e = exp(x - m);  s = e.sum(1);  y = e / s
    stored:  e, which two stages read; s, a reduction; and y. Inlined: x - m

A quantized weight is never stored unpacked, however often it is read.

A stored value that only its own kernel reads, after `fuse.py`, never reaches memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.dtype import dtypes
from minitensor.schedule.loops import Scopes
from minitensor.uop import tensors
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COSTLY, ELEMENTWISE, INFO, VIEWS
from minitensor.uop.packing import is_unpacked
from minitensor.uop.rewrite import toposort

OPAQUE = (Ops.EXCHANGE, Ops.COPY, Ops.CUSTOM_KERNEL, Ops.LOOP)  # steps that nothing fuses with
SEEDED = (Ops.UPDATE, Ops.SCATTER)  # the result starts as a copy of the first source
IN_ORDER = (*SEEDED, Ops.SCAN, Ops.SORT)

_MOST_NODES = 64  # per definition; this also bounds a kernel's arguments and our recursion
_MOST_TAPS = 32
_CHEAP_OPS = 8
_CHEAP_NODES = 32

# How often the elements of a value would be computed, if not once for one definition.
_SHARED = "once by each of a few users"
_REUSED = "many times"


class _Cone(NamedTuple):
    """What inlining a value costs."""

    nodes: frozenset[UOp]
    loads: frozenset[UOp]


def choose_stored(order: Sequence[UOp], roots: Sequence[UOp], scopes: Scopes) -> set[UOp]:
    stored = set(roots)
    for node in order:
        if INFO[node.op].is_stored:
            stored.add(node)
        if node.op in OPAQUE or node.op is Ops.UNPACK:
            stored.update(node.src)
        elif node.op is Ops.CARRY:
            stored.add(node.src[0])
        elif node.op in SEEDED:
            stored.add(seed_of(node))
        elif is_long_fold(node):
            stored.add(node)
        elif is_unpacked(node):
            continue
        elif unwidened(node) is not node and node.shape:  # rather than what it was rounded from
            if (narrow := _behind_strides(node)).op in ELEMENTWISE:
                stored.add(narrow)
        elif node.op is Ops.DOT:
            stored.update(_behind_strides(x) for x in node.src if not _is_quantized(x, node))
        elif node.op is Ops.ATTENTION:
            stored.update(map(_behind_strides, node.src[1:3]))  # the keys and the values

    repeated = _find_repeated(order, stored, scopes)
    cones: dict[UOp, _Cone | None] = {}
    for node in order:
        if node not in stored and node.op not in OPAQUE:
            cones[node] = _cone(node, cones)
            is_repeated = node in repeated and not is_unpacked(node)
            if is_repeated and not _is_cheap(node, cones[node], repeated[node]):
                stored.add(node)
        if node in stored:
            cones[node] = _Cone(frozenset(), frozenset([node]))

    # A slice that is computed from the tensor that it goes into is finished first. The write can
    # then happen in place, at a cost in proportion to the slice.
    for node in order:
        if node.op is Ops.UPDATE and node.src[0] in toposort(node.src[1:], stored.__contains__):
            stored.add(node.src[1])
    return stored


def seed_of(write: UOp) -> UOp:
    """What an UPDATE or a SCATTER starts from."""
    return tensors.behind_reshapes(write.src[0])


def is_long_fold(node: UOp) -> bool:
    """Whether so many windows overlap that their sum is a loop, and is not written out."""
    return node.op is Ops.FOLD and math.prod(x.overlaps for x in node.arg.windows) > _MOST_TAPS


def unwidened(node: UOp) -> UOp:
    """The 16-bit floats that a product's operand is made of, or else that operand."""
    is_narrow = node.op is Ops.CAST and node.src[0].dtype in (dtypes.float16, dtypes.bfloat16)
    return node.src[0] if is_narrow else node


def _is_quantized(operand: UOp, dot: UOp) -> bool:
    """Whether it is a quantized weight, or the integers and scales that one is multiplied by."""
    if is_unpacked(operand) or (value := tensors.behind_strides(operand)).op is not Ops.MUL:
        return is_unpacked(operand)
    integers = value.src[0].src[0] if value.src[0].op is Ops.CAST else value
    is_rounded = integers.op is Ops.CONTIGUOUS and integers.dtype is dtypes.int8
    return is_rounded and any(map(is_unpacked, dot.src))


def _behind_strides(node: UOp) -> UOp:
    """A contraction reads each element many times, so it should meet no test of bounds."""
    return tensors.behind_strides(unwidened(node))


def _find_repeated(order: Sequence[UOp], stored: set[UOp], scopes: Scopes) -> dict[UOp, str]:
    """Values that more than one use would compute. Also stores some, to keep definitions small."""
    # A use is the definition that needs the value, then the views on the way there.
    uses: dict[UOp, tuple[UOp, ...] | str] = {}
    repeated: dict[UOp, str] = {}
    sizes: Counter[UOp] = Counter()
    for node in reversed(order):
        use = uses.get(node, (node,))
        if isinstance(use, str):
            # A view passes the question on to its source. A slice does not: that may be smaller.
            sizes[node] += 1
            if node.op not in VIEWS or node.op is Ops.SHRINK or sizes[node] > _MOST_NODES:
                repeated[node], use = use, (node,)
        else:
            sizes[use[0]] += 1
            if sizes[use[0]] > _MOST_NODES and not is_unpacked(node):
                stored.add(node)
        if node in stored:
            use = (node,)
        for position, source in enumerate(node.src):
            if _reuses(node, position):
                passed: tuple[UOp, ...] | str = _REUSED
            elif scopes and use != _REUSED and scopes.repeats(node, source):
                passed = _SHARED
            elif isinstance(use, str):
                passed = use
                sizes[source] = max(sizes[source], sizes[node])
            else:
                passed = use if node.op in ELEMENTWISE else (*use, node)
            if (earlier := uses.setdefault(source, passed)) != passed:
                uses[source] = _REUSED if _REUSED in (earlier, passed) else _SHARED
    return repeated


def _reuses(node: UOp, position: int) -> bool:
    if node.op is Ops.WINDOW:
        return any(window.span > window.stride for window in node.arg)
    if node.op in ELEMENTWISE:
        return node.src[position].shape != node.shape
    return node.op is Ops.EXPAND or (node.op is Ops.GATHER and position == 0)


def _cone(node: UOp, cones: dict[UOp, _Cone | None]) -> _Cone | None:
    """None once the cone is too large to be cheap."""
    nodes, loads = frozenset([node]), frozenset[UOp]()
    for source in node.src:
        if source.device is not None:
            if (cone := cones[source]) is None:
                return None
            nodes, loads = nodes | cone.nodes, loads | cone.loads
    return _Cone(nodes, loads) if len(nodes) <= _CHEAP_NODES else None


def _is_cheap(node: UOp, cone: _Cone | None, how: str) -> bool:
    if cone is None or any(inner.op in COSTLY for inner in cone.nodes):
        return False
    ops = sum(inner.op not in VIEWS and inner.op is not Ops.ON for inner in cone.nodes)
    if how == _REUSED and cone.loads:
        return ops == 0
    size = capacity(node.shape)
    loaded = sum(min(size, capacity(load.shape)) for load in cone.loads)
    return ops <= _CHEAP_OPS and loaded < 2 * size
