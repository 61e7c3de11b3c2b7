"""Fits the precision of intermediate values to each device.

A scan that runs in order has one accumulator, so it gets float64:

    before:  SCAN(x), in float32
    after:   SCAN(x.cast(float64)).cast(float32)

A GPU scans in a tree, which is accurate as it is. On a device that has no float64, intermediates
that would have it get float32, with a warning.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

from minitensor.base.origins import NOWHERE, origin_scope
from minitensor.base.settings import NOOPT
from minitensor.base.target import Target, TargetOf
from minitensor.dtype import dtypes
from minitensor.errors import DeviceError
from minitensor.schedule.steps import devices_of
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import map_graph, toposort

_NEED_THE_BITS = (Ops.PARAM, Ops.MULTI, Ops.BITCAST, Ops.RESULT, Ops.EXCHANGE, Ops.CUSTOM_KERNEL)


def _in_float32(node: UOp, sources: tuple[UOp, ...]) -> UOp:
    if node.dtype is not dtypes.float64:
        return node.with_src(*sources)
    if node.op is Ops.CONST:
        return UOp.const(node.arg, dtypes.float32)
    if node.op is Ops.CAST:
        return sources[0].cast(dtypes.float32)
    return UOp(node.op, dtypes.float32, sources, node.arg)


def _accurate_scan(scan: UOp, target: Target) -> UOp:
    op, axis = scan.arg
    if target.group_size and not NOOPT:
        if op is not Ops.MUL:
            return scan
        # After a zero, the product of some later factors may overflow where the whole does not.
        all_finite = tensors.scan(scan.src[0].abs() < math.inf, Ops.MUL, axis)
        return (all_finite & scan.ne(scan)).where(0.0, scan)
    if op in (Ops.MAX, Ops.MIN) or not target.float64:
        return scan
    sources = tuple(source.cast(dtypes.float64) for source in scan.src)
    return UOp(Ops.SCAN, dtypes.float64, sources, scan.arg).cast(scan.dtype)


def within_precision(sink: UOp, target_of: TargetOf) -> UOp:
    def accurate(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if node.op is not Ops.SCAN or node.dtype.kind != "float":
            return node.with_src(*sources)
        return _accurate_scan(node.with_src(*sources), target_of(devices_of(node)[0]))

    order = toposort([sink])
    if any(node.op is Ops.SCAN for node in order):
        order = toposort([map_graph([sink], accurate, lambda node: False)[sink]])
    return _without_float64(order, target_of)


def _without_float64(order: Sequence[UOp], target_of: TargetOf) -> UOp:
    sink = order[-1]
    meshes = {node.device for node in order if node.dtype is dtypes.float64 and node.device}
    lacking = {mesh for mesh in meshes if not target_of(mesh.devices[0]).float64}
    if not lacking:
        return sink
    # A value without a device may be used both on such a device and on another.
    kept: dict[UOp, UOp] = {}
    narrowed: dict[UOp, UOp] = {}
    for node in order:
        wide = [x for x in (node, *node.src) if x.dtype is dtypes.float64 and x.device in lacking]
        if wide and node.op in _NEED_THE_BITS:
            raise DeviceError(
                f"{devices_of(wide[0])[0]} has no float64. Make the tensor with "
                "dtype=dtypes.float32, or compute it on another device."
            )
        with origin_scope(node.origin or NOWHERE):
            narrowed[node] = _in_float32(node, tuple(narrowed[source] for source in node.src))
            if node.device in lacking and node.op not in _NEED_THE_BITS:
                kept[node] = narrowed[node]
            else:
                kept[node] = node.with_src(*(kept[source] for source in node.src))
                if node.device is not None or node.op in _NEED_THE_BITS:
                    narrowed[node] = kept[node]
    warnings.warn("this device has no float64, so values in between have float32", stacklevel=1)
    return kept[sink]
