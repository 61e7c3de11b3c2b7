"""Packs a weight in a step of its own, for a product that then reads it in place.

A processor's contraction reads one operand as vectors, one after the other along the summed axes,
and otherwise copies it into that order on every run. For vectors of 8:

    before:  h @ w.T, with w: (1024, 256)
    after:   (h @ p).reshape(-1, 1024), with p: (128, 256, 8) stored

That pays before a loop, for Winograd's convolution, and for a weight that outlives the calls of a
jitted function (`engine/packed_weights.py`).
"""

from __future__ import annotations

from collections.abc import Callable

from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.base.settings import NOOPT
from minitensor.base.target import Target, TargetOf
from minitensor.helpers import round_up
from minitensor.schedule.steps import devices_of
from minitensor.uop import tensors
from minitensor.uop.loops import open_counters
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.packing import is_unpacked
from minitensor.uop.rewrite import map_graph, toposort

_MOST_ROWS = 256  # with more, packing is a few percent of the work
_MOST_BYTES = 16 << 20  # a second copy of a larger weight would cost more than it saves
_FEWEST_PIXELS = 16  # that read a depthwise weight, and pay for turning it
_FEWEST_CHANNELS = 16  # with fewer, Winograd's transforms cost what its products save


def prepack_weights(sink: UOp, target_of: TargetOf) -> UOp:
    """Those that a loop's body reads from outside."""
    if NOOPT or not (counters := open_counters(toposort([sink]))):
        return sink

    def rebuild(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        new = node.with_src(*sources)
        if node.op is not Ops.DOT:
            return new
        for side, source in enumerate(node.src if node in counters else ()):
            if counters.get(source, frozenset()) < counters[node]:
                is_small = capacity(source.shape) * node.dtype.itemsize <= _MOST_BYTES
                if is_small and _rows(node, side) <= _MOST_ROWS:
                    packed = with_packed(new, side, target_of(devices_of(node)[0]))
                    return new if packed is None else packed
        return new

    return map_graph([sink], rebuild, lambda node: not node.src)[sink]


def _rows(dot: UOp, side: int) -> int:
    """How often each element of an operand is used."""
    sizes = zip(dot.shape, dot.arg.out, strict=True)
    return capacity([size for size, label in sizes if label not in dot.arg[side]])


def _free_axes(dot: UOp, side: int) -> list[int]:
    """An operand's axes that the other operand lacks, but for those of size 1."""
    pairs = enumerate(zip(dot.arg[side], dot.src[side].shape, strict=True))
    return [axis for axis, (label, size) in pairs if label not in dot.arg[1 - side] and size != 1]


def _as_stored(operand: UOp) -> UOp:
    narrow = tensors.before_cast(operand)
    return narrow if narrow is not None and narrow.dtype.itemsize == 2 else operand


def _window_of(operand: UOp) -> UOp | None:
    return stored if (stored := _as_stored(operand)).op is Ops.WINDOW else None


def is_convolution(node: UOp) -> bool:
    return node.op is Ops.DOT and any(_window_of(operand) is not None for operand in node.src)


def _has_own_way(dot: UOp, target: Target) -> bool:
    """Whether a family other than the plain contraction's would take the product."""
    stored = {_as_stored(operand).dtype for operand in dot.src}
    has_instruction = any(stored == {x.operand} for x in target.dots)
    is_plain = dot.dtype.kind == "float" and not any(map(is_unpacked, dot.src))
    return bool(target.group_size) or has_instruction or not is_plain


def reads_packed(dot: UOp, target: Target) -> bool:
    """Whether an operand has the form that `with_packed` gives it."""
    return any(
        len(free := _free_axes(dot, side)) == 2
        and free[1] == len(operand.shape) - 1
        and operand.shape[-1] == target.lanes(dot.dtype)
        and _as_stored(operand).op in (Ops.PARAM, Ops.CONTIGUOUS)
        for side, operand in enumerate(dot.src)
    )


def with_packed(
    dot: UOp, side: int, target: Target, stored: Callable[[UOp], UOp | None] = UOp.contiguous
) -> UOp | None:
    """The same product, if the weight gives the result one axis, which has a few vectors.

    `stored` gets the packed weight as a view, and gives it in memory, or None to decline.
    """
    weight, own, others, out = (
        _as_stored(dot.src[side]),
        dot.arg[side],
        dot.arg[1 - side],
        dot.arg.out,
    )
    free, summed = _free_axes(dot, side), [label for label in own if label not in out]
    if len(free) != 1 or _has_own_way(dot, target) or 0 in weight.shape:
        return None
    label, width, lanes = own[free[0]], weight.shape[free[0]], target.lanes(dot.dtype)
    if not isinstance(width, int) or width < 2 * lanes or _rows(dot, side) < 2 or not summed:
        return None
    is_winograd = _winograd_side(dot) == 1 - side
    if width % lanes and _rows(dot, side) > _MOST_ROWS and not is_winograd:
        return None  # the product would be too wide for an epilogue
    if _window_of(dot.src[1 - side]) is not None and not is_winograd:
        summed = [*summed[1:], summed[0]]  # an image's channels come last

    outer = [x for x in own if x != label and x not in summed]
    at, padded, lane = len(outer), round_up(width, lanes), max(own + others) + 1
    with origin_scope((dot.origin or NOWHERE)._replace(op="pack")):
        weight = tensors.permute(weight, map(own.index, [*outer, label, *summed]))
        weight = tensors.pad(weight, [0] * len(own), tensors.replaced(weight.shape, at, padded))
        strips = weight.reshape(
            (*weight.shape[:at], padded // lanes, lanes, *weight.shape[at + 1 :])
        )
        if (packed := stored(tensors.moved_last(strips, at + 1))) is None:
            return None
    axis, labels = out.index(label), (*outer, label, *summed, lane)
    wider = (*out[: axis + 1], lane, *out[axis + 1 :])
    product = tensors.dot(dot.src[1 - side], packed.cast(dot.dtype), others, labels, wider)
    product = product.reshape(tensors.replaced(dot.shape, axis, padded))
    return tensors.narrow(product, axis, 0, width)


def with_depthwise_weight_turned(dot: UOp) -> tuple[UOp, ...]:
    """A product's operands. A depthwise convolution's weight is stored with its channels last."""
    for side, weight in enumerate(dot.src):
        shared = [x for x in dot.arg[side] if x in dot.arg[1 - side] and x in dot.arg.out]
        axes = [axis for axis in map(dot.arg[side].index, shared) if weight.shape[axis] != 1]
        slides = _window_of(dot.src[1 - side]) is not None and _rows(dot, side) >= _FEWEST_PIXELS
        if slides and len(axes) == 1 and weight.size != weight.shape[axes[0]]:
            turned = _stored_with_last(weight, axes[0])
            return tensors.replaced(dot.src, side, turned)
    return dot.src


def _stored_with_last(x: UOp, axis: int) -> UOp:
    """The same tensor, as a view of memory in which this axis is the last."""
    last = len(x.shape) - 1
    stored = tensors.moved_last(x, axis).contiguous()
    return tensors.permute(stored, (*range(axis), last, *range(axis, last)))


def _channel_axis(dot: UOp, side: int) -> int | None:
    """Of the image under an operand's windows: its last axis before those that they slide along."""
    window = _window_of(dot.src[side])
    axis = -1 if window is None else min(x.axis for x in window.arg) - 1
    return axis if axis >= 0 else None


def _winograd_side(dot: UOp) -> int | None:
    """The operand that is an image, in a convolution or a weight's gradient that suits Winograd."""
    for side, operand in enumerate(dot.src):
        window, axis = _window_of(operand), _channel_axis(dot, side)
        if window is None or axis is None or all(x[1:4] != (3, 1, 1) for x in window.arg):
            continue
        outputs = capacity([dot.src[1 - side].shape[at] for at in _free_axes(dot, 1 - side)])
        if min(capacity([operand.shape[axis]]), outputs) >= _FEWEST_CHANNELS:
            return side
    return None


def for_winograd(dot: UOp, target: Target) -> UOp | None:
    """Stores the image with its channels last, and packs the weight."""
    if NOOPT or (side := _winograd_side(dot)) is None or _has_own_way(dot, target):
        return None
    window, axis = _window_of(dot.src[side]), _channel_axis(dot, side)
    assert window is not None and axis is not None
    if (image := _stored_with_last(window.src[0], axis)) is not window.src[0]:
        windows = window.with_src(image).cast(dot.dtype)
        return dot.with_src(*tensors.replaced(dot.src, side, windows))
    is_weight = dot.arg[side][axis] not in dot.arg.out
    return with_packed(dot, 1 - side, target) if is_weight else None
