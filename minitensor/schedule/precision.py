"""Lets a device that has no float64 run the ops that use it inside, such as sums in a scan."""

from __future__ import annotations

import warnings

from minitensor.base.target import TargetOf
from minitensor.dtype import dtypes
from minitensor.errors import DeviceError
from minitensor.schedule.steps import devices_of
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort

_NEED_THE_BITS = (Ops.PARAM, Ops.MULTI, Ops.BITCAST, Ops.RESULT, Ops.EXCHANGE, Ops.CUSTOM_KERNEL)


def _in_float32(node: UOp, sources: tuple[UOp, ...]) -> UOp:
    if node.dtype is not dtypes.float64:
        return node.with_src(*sources)
    if node.op is Ops.CONST:
        return UOp.const(node.arg, dtypes.float32)
    if node.op is Ops.CAST:
        return sources[0].cast(dtypes.float32)
    return UOp(node.op, dtypes.float32, sources, node.arg)


def within_precision(sink: UOp, target_of: TargetOf) -> UOp:
    order = toposort([sink])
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
        narrowed[node] = _in_float32(node, tuple(narrowed[source] for source in node.src))
        if node.device in lacking and node.op not in _NEED_THE_BITS:
            kept[node] = narrowed[node]
        else:
            kept[node] = node.with_src(*(kept[source] for source in node.src))
            if node.device is not None or node.op in _NEED_THE_BITS:
                narrowed[node] = kept[node]
    warnings.warn("this device has no float64, so values in between have float32", stacklevel=1)
    return kept[sink]
