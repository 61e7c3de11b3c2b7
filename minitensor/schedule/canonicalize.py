"""Canonicalization: rewrites each device's tensor graph into forms that the kernel families handle.

Algebraic rewrites of tensors belong in the two tables at the end. For example:

    CAT(a, b)                      becomes   UPDATE(UPDATE(empty, a), b)
    DOT(matrix, vector)            becomes   REDUCE(matrix * vector)
    CALL(attention's definition)   becomes   ATTENTION(query, key, value)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from minitensor.base.settings import NOOPT
from minitensor.base.target import Target, TargetOf
from minitensor.dtype import DType, dtypes
from minitensor.helpers import ceildiv
from minitensor.schedule import split
from minitensor.schedule.grouped_channels import expand_channels_first, reduce_pixels_first
from minitensor.schedule.instances import share_kernels
from minitensor.schedule.joins import cat_as_copies, slices_as_copies
from minitensor.schedule.loops import copy_other_carries
from minitensor.schedule.operands import align_operands
from minitensor.schedule.parallel_scan import split_scan
from minitensor.schedule.parallel_scatter import sort_scatter
from minitensor.schedule.parallel_sort import split_sort
from minitensor.schedule.prepacking import (
    for_winograd,
    is_convolution,
    with_depthwise_weight_turned,
)
from minitensor.schedule.steps import devices_of
from minitensor.uop import tensors
from minitensor.uop.node import Dim, UOp, capacity, upper
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import PRIMITIVES, VIEWS
from minitensor.uop.packing import is_unpacked
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.records import Window
from minitensor.uop.rewrite import after_pass, graph_rewrite, toposort

_MOST_PHASES = 16  # each is a kernel to compile
_FEWEST_QUERIES = 6
_FEWEST_DROPPED = 4  # times as many keys as are wanted
_WIDEST_HEAD = 256  # whose sums fit the registers of a GPU


def is_unset(node: UOp) -> bool:
    """Whether a value is memory that holds nothing yet."""
    return node.op is Ops.ON and node.src[0].op is Ops.EMPTY


def _unset_like(node: UOp) -> UOp:
    return UOp(Ops.ON, node.dtype, (tensors.empty(node.shape, node.dtype),), node.device)


def _filled_like(node: UOp, value: UOp) -> UOp:
    return UOp(Ops.ON, node.dtype, (value,), node.device).expand(node.shape)


def _zeros_like(node: UOp) -> UOp:
    return _filled_like(node, UOp.const(0, node.dtype))


def without_elements(node: UOp) -> UOp | None:
    """Removes tensors with no elements, so that no later pass meets one."""
    if 0 in node.shape:
        return _unset_like(node)
    if not any(0 in source.shape for source in node.src):
        return None
    if node.op is Ops.CAT:
        return tensors.cat([part for part in node.src if 0 not in part.shape], node.arg)
    if node.op in (Ops.UPDATE, Ops.SCATTER):
        return node.src[0]
    op = node.arg.op if node.op is Ops.REDUCE else Ops.ADD
    return _filled_like(node, tensors.identity_of(op, node.dtype))


def view_of_nothing(node: UOp, source: UOp) -> UOp | None:
    return _unset_like(node) if is_unset(source) else None


def cat_as_writes(cat: UOp) -> UOp:
    """Each part is written straight into its slice, by the kernel that computes it."""
    joined, rank = _unset_like(cat), len(cat.shape)
    start: Dim = 0
    for part in cat.src:
        starts = tensors.replaced((0,) * rank, cat.arg, start)
        joined = tensors.update(joined, part, starts, (1,) * rank)
        start = start + part.shape[cat.arg]
    return joined


def pad_before_window(node: UOp, source: UOp) -> UOp | None:
    if not any(window.before or window.after for window in node.arg):
        return None
    starts, shape = [0] * len(source.shape), list(source.shape)
    for window in node.arg:
        starts[window.axis] = -window.before
        shape[window.axis] += window.before + window.after
    bare = (window._replace(before=0, after=0) for window in node.arg)
    return tensors.window(tensors.reframe(source, starts, shape), bare)


def _unrounded(weight: UOp) -> UOp:
    if weight.op is Ops.UNPACK:
        return weight
    source = _unrounded(weight.src[0])
    return source if weight.op is Ops.CAST else UOp(weight.op, source.dtype, (source,), weight.arg)


def packed_in_float32(dot: UOp) -> UOp:
    """A product takes a quantized weight as it is unpacked, and not rounded to 16 bits first."""
    return dot.with_src(*(_unrounded(x).cast(x.dtype) if is_unpacked(x) else x for x in dot.src))


def dot_without_reuse(ctx: split.Splits, dot: UOp) -> UOp | None:
    """If no element of one operand is used twice, tiles gain nothing: multiply, then sum."""
    if ctx.reads_blocks(dot):
        return None
    labels = dot.arg
    sizes = dict(zip(labels.a + labels.b, dot.src[0].shape + dot.src[1].shape, strict=True))
    summed = [label for label in labels.a if label not in labels.out]
    free = ([label for label in labels.out if label not in side] for side in (labels.a, labels.b))
    if all(capacity([sizes[label] for label in group]) > 1 for group in (summed, *free)):
        return None
    # The axes keep the order that they have in the large operand's memory, as far as it is known.
    large, own = max(zip(dot.src, labels, strict=False), key=lambda side: capacity(side[0].shape))
    while large.op is Ops.CAST:
        large = large.src[0]
    axes = tensors.inverse(large.arg) if large.op is Ops.PERMUTE else range(len(own))
    order = [*(k for k in sizes if k not in own), *(own[axis] for axis in axes)]

    def spread(operand: UOp, own: tuple[int, ...]) -> UOp:
        sorted_axes = tensors.permute(operand, (own.index(k) for k in order if k in own))
        aligned = sorted_axes.reshape(tuple(sizes[k] if k in own else 1 for k in order))
        return aligned.expand(tuple(sizes[k] for k in order))

    a, b = dot.src if NOOPT or ctx.group_size(dot) else with_depthwise_weight_turned(dot)
    product = spread(a, labels.a) * spread(b, labels.b)
    total = tensors.reduce(product, Ops.ADD, map(order.index, summed))
    kept = [label for label in order if label in labels.out]
    return tensors.permute(total.reshape([sizes[k] for k in kept]), map(kept.index, labels.out))


def operands_for_winograd(ctx: split.Splits, dot: UOp) -> UOp | None:
    return for_winograd(dot, ctx.target(dot))


def fold_of_sum(fold: UOp, a: UOp, b: UOp) -> UOp | None:
    """Brings each DOT of a sum next to the FOLD, as when two convolutions share an input."""
    if Ops.DOT not in (a.op, b.op) or a.shape != b.shape:  # a scalar has no windows
        return None
    folds = fold.with_src(a), fold.with_src(b)
    folds[0].origin, folds[1].origin = a.origin, b.origin  # each is one convolution's gradient
    return folds[0] + folds[1]


def fold_of_dot(fold: UOp, dot: UOp) -> UOp | None:
    """A convolution's input gradient, as one convolution per stride phase.

    This needs no buffer of windows and multiplies no inserted zeros.
    """
    (windows, shape), labels = fold.arg, dot.arg
    positions = [labels.out[window.axis] for window in windows]
    taps = labels.out[len(shape) :]
    if any(k in labels.b for k in positions) or any(k in labels.a for k in taps):
        return None

    counts = [min(window.stride, upper(shape[window.axis])) for window in windows]
    count = math.prod(counts)
    if count > _MOST_PHASES or all(window.span <= window.stride for window in windows):
        return None  # windows that overlap little or not at all make a small buffer

    phases = {}
    for phase in itertools.product(*map(range, counts)):
        signal, weight = dot.src
        slid, starts, padded = [], [0] * len(signal.shape), list(signal.shape)
        for window, offset, position, tap in zip(windows, phase, positions, taps, strict=True):
            signal_axis, weight_axis = labels.a.index(position), labels.b.index(tap)
            reach = offset + window.before
            used = [
                k for k in range(window.size) if (reach - k * window.dilation) % window.stride == 0
            ]
            if not used:
                break
            common = math.gcd(window.stride, window.dilation)
            zeros, ones = (0,) * len(weight.shape), (1,) * len(weight.shape)
            weight = tensors.strided(
                weight,
                tensors.replaced(zeros, weight_axis, used[0]),
                tensors.replaced(ones, weight_axis, window.stride // common),
                tensors.replaced(weight.shape, weight_axis, len(used)),
            )
            weight = tensors.flip(weight, [weight_axis])
            slid.append(turned := Window(signal_axis, len(used), 1, window.dilation // common))
            outputs = ceildiv(shape[window.axis] - offset, window.stride)
            starts[signal_axis] = -((used[-1] * window.dilation - reach) // window.stride)
            padded[signal_axis] = outputs + turned.span - 1
        else:
            windowed = tensors.window(tensors.reframe(signal, starts, padded), slid)
            phases[phase] = tensors.dot(
                windowed, weight, labels.a + taps, labels.b, labels.out[: len(shape)]
            )

    if count == len(phases) == 1:
        return next(iter(phases.values()))
    whole = _unset_like(fold) if count == len(phases) else _zeros_like(fold)
    for phase, part in phases.items():
        starts, steps = [0] * len(shape), [1] * len(shape)
        for window, offset in zip(windows, phase, strict=True):
            starts[window.axis], steps[window.axis] = offset, window.stride
        whole = tensors.update(whole, part, starts, steps)
    return whole


def _fits_a_group(target: Target, dtype: DType, widths: Sequence[int]) -> bool:
    """Whether a GPU has room for the smallest blocks of attention: 32 lines of each width."""
    needed = 32 * (sum(widths) + 24) * dtype.itemsize + 4096
    has_room = needed <= target.shared_bytes and target.group_size >= 32
    return has_room and dtype is dtypes.float32 and max(widths) <= _WIDEST_HEAD


def lower_call(ctx: TargetOf, node: UOp) -> UOp:
    """The fused kernel, or else the body: the kernels are for blocks of queries, not for a few."""
    (body, *operands), form, position = node.src, node.arg.fused, node.arg.result
    (query, _, value), target = operands[:3], ctx(devices_of(node)[0])
    sizes = [upper(size) for size in (*query.shape[-2:], *value.shape[-2:])]
    is_plain = NOOPT or (target.group_size and not _fits_a_group(target, node.dtype, sizes[1::2]))
    is_plain = is_plain or not target.fuses_attention
    if is_plain or 0 in query.shape or min(sizes) < 2 or sizes[0] < _FEWEST_QUERIES:
        return body
    call = UOp(Ops.ATTENTION, node.dtype, tuple(operands), form)
    # Tensor cores round the weights, so a result is no better than its 16 bits anyway.
    is_narrow = any(dot.operand is form.narrow and dot.m > 1 for dot in target.dots)
    like = node.cast(form.narrow) if is_narrow and (form.backward or position == 0) else node
    return tensors.result(call, position, like, node.device).cast(node.dtype)


def rounded_already(cast: UOp) -> UOp | None:
    narrow = tensors.before_cast(cast.src[0])
    is_exact = narrow is not None and narrow.dtype is cast.dtype and cast.src[0].dtype.itemsize > 2
    return narrow if is_exact else None


def widen_last(node: UOp) -> UOp:
    """A product reads 16-bit operands as they are stored, whatever views lie between."""

    def widened(operand: UOp) -> UOp:
        narrow = tensors.before_cast(operand)
        if narrow is None or narrow.dtype.itemsize > 2:
            return operand
        return narrow.cast(operand.dtype)

    return node.with_src(*map(widened, node.src))


def wait_for_anchors(node: UOp) -> UOp:
    """The triggers become what they are computed from that is stored in any case."""
    value, *triggers = node.src
    if 0 in value.shape or is_unset(value):
        return value
    anchors = (Ops.REDUCE, Ops.DOT, Ops.RESULT, Ops.CONTIGUOUS)
    under = toposort(triggers, lambda x: x.op in anchors or x.op in (Ops.ON, Ops.DELAY))
    return node.with_src(value, *(x for x in under if x.op in anchors))


def select_first(ctx: split.Splits, node: UOp, sort: UOp) -> UOp | None:
    """For `topk`: a processor finds the first few of a long order without sorting the rest."""
    end = upper(node.arg.starts[sort.arg] + node.shape[sort.arg])
    is_few = _FEWEST_DROPPED * max(end, 8) <= upper(sort.shape[sort.arg])
    if NOOPT or ctx.group_size(node) or len(sort.src) > 1 or not is_few:
        return None
    return node.with_src(UOp(Ops.SORT, sort.dtype, (*sort.src, UOp.const(end)), sort.arg))


def stored_already(stored: UOp) -> UOp:
    return stored


def reduce_nothing(node: UOp, source: UOp) -> UOp | None:
    return source if source.shape == node.shape else None


def along_one_element(node: UOp) -> UOp | None:
    if node.op is Ops.SCAN:
        return node.src[0] if node.shape[node.arg.axis] == 1 else None
    return _zeros_like(node) if upper(node.shape[node.arg]) == 1 else None


_source = (UPat(name="source"),)
_sum = UPat(Ops.ADD, src=(UPat(name="a"), UPat(name="b")))

_forms = PatternMatcher(
    [
        (UPat(PRIMITIVES, name="node"), without_elements),
        (UPat(VIEWS - {Ops.PAD, Ops.WINDOW}, src=_source, name="node"), view_of_nothing),
        (UPat(Ops.CALL, name="node"), lower_call),
        (UPat(Ops.CAST, (dtypes.float16, dtypes.bfloat16), name="cast"), rounded_already),
        (UPat(Ops.DOT, name="dot"), packed_in_float32),
        (UPat(Ops.CAT, name="cat"), cat_as_copies),
        (UPat(Ops.CAT, name="cat"), cat_as_writes),
        (UPat(Ops.FOLD, src=(_sum,), name="fold"), fold_of_sum),
        (UPat(Ops.FOLD, src=(UPat(Ops.DOT, name="dot"),), name="fold"), fold_of_dot),
        (UPat(Ops.WINDOW, src=_source, name="node"), pad_before_window),
        (UPat(Ops.REDUCE, src=_source, name="node"), reduce_nothing),
        (UPat((Ops.SCAN, Ops.SORT), name="node"), along_one_element),
        (UPat(Ops.CONTIGUOUS, src=(UPat(Ops.PARAM, name="stored"),)), stored_already),
    ]
)

# These come second, because they would hide a DOT from its FOLD.
_reductions = PatternMatcher(
    [
        (UPat(Ops.DOT, name="dot"), dot_without_reuse),
        (UPat(Ops.DOT, name="dot"), align_operands),
        (UPat(Ops.DOT, name="dot"), operands_for_winograd),
        (UPat(Ops.DOT, name="dot"), split.split_dot),
        (UPat(Ops.REDUCE, name="node"), reduce_pixels_first),
        (UPat(Ops.EXPAND, name="node"), expand_channels_first),
        (UPat(Ops.REDUCE, name="node"), split.split_reduce),
        (UPat(Ops.SHRINK, src=(UPat(Ops.SORT, name="sort"),), name="node"), select_first),
        (UPat(Ops.SCAN, name="node"), split_scan),
        (UPat(Ops.SORT, name="node"), split_sort),
        (UPat(Ops.SCATTER, name="node"), sort_scatter),
        (UPat((Ops.DOT, Ops.ATTENTION), name="node"), widen_last),
        (UPat(Ops.DELAY, name="node"), wait_for_anchors),
        (UPat(Ops.LOOP, name="node"), copy_other_carries),
    ]
)


def canonicalize(sink: UOp, target_of: TargetOf) -> list[list[UOp]]:
    """The parts of each root, rewritten. No two are the same node, and none is an input."""
    sink = graph_rewrite(sink, _forms, target_of, name="canonicalize forms")
    copies = slices_as_copies([part for root in sink.src for part in root.src])
    sink = sink.with_src(*(x.with_src(*map(copies.get, x.src, x.src)) for x in sink.src))
    sink = after_pass("share kernels", share_kernels(after_pass("slices as copies", sink)))
    splits = split.Splits(target_of, not NOOPT and any(map(is_convolution, toposort([sink]))))
    sink = graph_rewrite(sink, _reductions, splits, name="canonicalize reductions")
    claimed: set[UOp] = set()

    def own(part: UOp) -> UOp:
        origin = part.origin
        part = tensors.behind_reshapes(part)  # a last reshape needs no kernel
        while part in claimed or part.op is Ops.PARAM:
            part = UOp(Ops.CONTIGUOUS, part.dtype, (part,))
            part.origin = origin
        claimed.add(part)
        return part

    return [[own(part) for part in root.src] for root in sink.src]
