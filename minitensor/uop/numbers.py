"""Numbers that reach a kernel in a variable. Those are integers, so a float travels as its bits."""

from __future__ import annotations

import struct

from minitensor.dtype import DType, dtypes
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Symbol

_LOW, _HIGH = -(1 << 63), (1 << 63) - 1


def number_variable(name: object, dtype: DType) -> UOp:
    """The number of this dtype whose `bits_of` the variable of this name holds."""
    bits = UOp(Ops.VAR, dtypes.int64, (), Symbol(name, _LOW, _HIGH))
    if dtype.kind != "float":
        return bits.cast(dtype)
    if dtype is dtypes.float64:
        return bits.bitcast(dtype)
    return bits.cast(dtypes.int32).bitcast(dtypes.float32).cast(dtype)


def bits_of(constant: UOp) -> int:
    if constant.dtype.kind != "float":
        return int(constant.arg - (constant.arg > _HIGH) * (1 << 64))
    real, whole = ("d", "q") if constant.dtype is dtypes.float64 else ("f", "i")
    return int(struct.unpack(whole, struct.pack(real, constant.arg))[0])


def is_number_variable(node: UOp) -> bool:
    while node.op in (Ops.CAST, Ops.BITCAST):
        node = node.src[0]
    return node.op is Ops.VAR and node.dtype is dtypes.int64
