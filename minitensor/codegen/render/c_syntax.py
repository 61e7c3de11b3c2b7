"""The spelling of types, literals, operators and calls, which C and OpenCL C share.

These functions only make strings: `literal(-1, dtypes.int64)` is `(-1l)`. A 16-bit float is spelled
as the `ushort` that holds its bits, and a bool as an `int`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minitensor.codegen.loops.narrow import lanes_of
from minitensor.dtype import DType, dtypes, integer_of, to_numpy
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

OPERATORS = {
    Ops.ADD: "+",
    Ops.SUB: "-",
    Ops.MUL: "*",
    Ops.DIV: "/",
    Ops.TRUNCDIV: "/",
    Ops.REM: "%",
    Ops.AND: "&",
    Ops.OR: "|",
    Ops.XOR: "^",
    Ops.SHL: "<<",
    Ops.SHR: ">>",
    Ops.CMPLT: "<",
    Ops.CMPLE: "<=",
    Ops.CMPEQ: "==",
    Ops.CMPNE: "!=",
}
FUNCTIONS = {
    Ops.SQRT: "sqrt",
    Ops.ABS: "fabs",
    Ops.FLOOR: "floor",
    Ops.ROUND: "rint",
    Ops.FMA: "fma",
    Ops.DOT2: "dot2",
    Ops.REM: "fmod",
    Ops.MAX: "max",
    Ops.MIN: "min",
}
_SUFFIXES = {dtypes.uint32: "u", dtypes.int64: "l", dtypes.uint64: "ul"}


class Kind(NamedTuple):
    """The type of a value."""

    dtype: DType
    lanes: int = 0  # none for a scalar

    @staticmethod
    def of(node: UOp) -> Kind:
        return Kind(node.dtype, lanes_of(node))

    @property
    def element(self) -> str:
        size = self.dtype.itemsize
        if self.dtype is dtypes.bool:
            return "int"
        if self.dtype.kind == "float" and size >= 4:
            return "float" if size == 4 else "double"
        return "u" * (self.dtype.kind != "int") + {1: "char", 2: "short", 4: "int", 8: "long"}[size]

    @property
    def mask(self) -> Kind:
        """What comparing two such vectors gives."""
        size = 4 if self.dtype is dtypes.bool else self.dtype.itemsize
        return Kind(integer_of(size), self.lanes)

    @property
    def stored(self) -> Kind:
        return Kind(dtypes.uint8, self.lanes) if self.dtype is dtypes.bool else self


def bare(text: str) -> str:
    """Without the brackets around all of it."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if at == len(text) - 1 > 0 else text
    return text


def call(name: str, *arguments: str) -> str:
    return f"{name}({', '.join(map(bare, arguments))})"


def literal(value: Any, dtype: DType) -> str:
    if dtype.kind != "float":
        suffix = _SUFFIXES.get(dtype, "")
        if value == dtype.min < -(1 << 15):  # its digits alone would not fit
            return f"({value + 1}{suffix} - 1)"
        text = f"{int(value)}{suffix}"
    elif dtype.itemsize < 4:
        text = str(np.array(value, to_numpy(dtype)).view(f"u{dtype.itemsize}"))
    elif math.isfinite(value):
        text = f"{np.float32(value)!s}f" if dtype is dtypes.float32 else repr(float(value))
    else:
        text = "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"
        text = text if dtype is dtypes.float32 else f"((double){text})"
    return f"({text})" if text.startswith("-") else text
