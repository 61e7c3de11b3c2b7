"""The types of quantized weights. Each is its fields and one expression for the value at `i`.

`GGUF` has those of llama.cpp, with the field names of its structs. `Linear` makes the plain ones
of `nn.quantize` and of ONNX. In a field of codes, the low bits of a run of bytes come first, and
then the next higher bits of the same bytes.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from minitensor.dtype import DType, dtypes, to_dtype
from minitensor.uop.node import UOp
from minitensor.uop.packing import Affine, Bits, Block, BlockFormat, as_float


def _code(block: Block, name: str, i: UOp, width: int, run: int) -> Bits:
    """Code `i` of a field in which each `run` bytes hold codes of `width` bits."""
    per_byte = 8 // width
    byte = i // (run * per_byte) * run + i % run
    return block.bits(name, byte, i // run % per_byte * width, width)


def _q8_0(b: Block, i: UOp) -> Affine:
    return Affine((b.bits("qs", i, flipped=0x80),), b.number("d"), zero=128)  # they are signed


def _q4_0(b: Block, i: UOp) -> Affine:
    return Affine((_code(b, "qs", i, 4, 16),), b.number("d"), zero=8)


def _q4_1(b: Block, i: UOp) -> Affine:
    return Affine((_code(b, "qs", i, 4, 16),), b.number("d"), offset=b.number("m"))


def _q5_0(b: Block, i: UOp) -> Affine:
    code = _code(b, "qs", i, 4, 16), _code(b, "qh", i, 1, 1)
    return Affine(code, b.number("d"), zero=16)


def _q5_1(b: Block, i: UOp) -> Affine:
    code = _code(b, "qs", i, 4, 16), _code(b, "qh", i, 1, 1)
    return Affine(code, b.number("d"), offset=b.number("m"))


def _with_minimum(b: Block, code: tuple[Bits, ...], scale: UOp, minimum: UOp) -> Affine:
    """The K types quantize the scales and minimums of a block's groups in their turn."""
    offset = -(b.number("dmin") * as_float(minimum))
    return Affine(code, b.number("d") * as_float(scale), offset=offset)


def _q2_k(b: Block, i: UOp) -> Affine:
    scale, minimum = (b.bits("scales", i // 16, shift, 4).value for shift in (0, 4))
    return _with_minimum(b, (_code(b, "qs", i, 2, 32),), scale, minimum)


def _q3_k(b: Block, i: UOp) -> Affine:
    n, code = i // 16, (_code(b, "qs", i, 2, 32), _code(b, "hmask", i, 1, 32))
    low, high = b.bits("scales", n % 8, n // 8 * 4, 4), b.bits("scales", 8 + n % 4, n // 4 * 2, 2)
    return Affine(code, b.number("d") * as_float((low.value | high.value << 4) - 32), zero=4)


def _six_bits(b: Block, n: UOp, which: int) -> UOp:
    """The scale (0) or minimum (1) of group `n`. The last four borrow two bits from the first."""
    byte = b.bits("scales", 4 * which + n % 4).value
    late = b.bits("scales", 8 + n % 4, 4 * which, 4).value | byte >> 6 << 4
    return (n < 4).where(byte & 63, late)


def _q4_k(b: Block, i: UOp) -> Affine:
    code = (_code(b, "qs", i, 4, 32),)
    return _with_minimum(b, code, _six_bits(b, i // 32, 0), _six_bits(b, i // 32, 1))


def _q5_k(b: Block, i: UOp) -> Affine:
    code = _code(b, "qs", i, 4, 32), _code(b, "qh", i, 1, 32)
    return _with_minimum(b, code, _six_bits(b, i // 32, 0), _six_bits(b, i // 32, 1))


def _q6_k(b: Block, i: UOp) -> Affine:
    code = _code(b, "ql", i, 4, 64), _code(b, "qh", i, 2, 32)
    scale = b.bits("scales", i // 16, flipped=0x80).value - 128  # it is signed
    return Affine(code, b.number("d") * as_float(scale), zero=32)


_D, _M, _DMIN = ("d", 2), ("m", 2), ("dmin", 2)
GGUF = {
    format.name: format
    for format in (
        BlockFormat("Q8_0", 32, 32, (_D, ("qs", 32)), _q8_0),
        BlockFormat("Q4_0", 32, 32, (_D, ("qs", 16)), _q4_0),
        BlockFormat("Q4_1", 32, 32, (_D, _M, ("qs", 16)), _q4_1),
        BlockFormat("Q5_0", 32, 32, (_D, ("qh", 4), ("qs", 16)), _q5_0),
        BlockFormat("Q5_1", 32, 32, (_D, _M, ("qh", 4), ("qs", 16)), _q5_1),
        BlockFormat("Q2_K", 256, 16, (("scales", 16), ("qs", 64), _D, _DMIN), _q2_k),
        BlockFormat("Q3_K", 256, 16, (("hmask", 32), ("qs", 64), ("scales", 12), _D), _q3_k),
        BlockFormat("Q4_K", 256, 32, (_D, _DMIN, ("scales", 12), ("qs", 128)), _q4_k),
        BlockFormat("Q5_K", 256, 32, (_D, _DMIN, ("scales", 12), ("qh", 32), ("qs", 128)), _q5_k),
        BlockFormat("Q6_K", 256, 16, (("ql", 128), ("qh", 64), ("scales", 16), _D), _q6_k),
    )
}


class Linear(NamedTuple):
    """`(code - zero) * scale` for unsigned codes. Without a stored zero, it is their middle."""

    bits: int
    group: int
    scale: DType
    zero: DType | None = None
    zero_steps: int = 1  # what the stored zero is divided by

    @property
    def run(self) -> int:
        """The bytes of codes that are filled together: a word, if they fit."""
        return math.gcd(4, self.group * self.bits // 8)

    @property
    def format(self) -> BlockFormat:
        name = f"uint{self.bits}x{self.group}*{self.scale.name}"
        fields = [("codes", self.group * self.bits // 8), ("scale", self.scale.itemsize)]
        if self.zero is not None:
            name += f"-{self.zero.name}/{self.zero_steps}"
            fields.append(("zero", self.zero.itemsize))
        return BlockFormat(name, self.group, self.group, tuple(fields), self.decode)

    def decode(self, b: Block, i: UOp) -> Affine:
        code, scale = (_code(b, "codes", i, self.bits, self.run),), b.number("scale", self.scale)
        if self.zero is None:
            return Affine(code, scale, 1 << self.bits - 1)
        is_byte = self.zero is dtypes.uint8
        zero = as_float(b.bits("zero", 0).value) if is_byte else b.number("zero", self.zero)
        return Affine(code, scale, zero if self.zero_steps == 1 else zero * (1 / self.zero_steps))


def named(name: str) -> BlockFormat | None:
    """The format with this name, as a checkpoint gives it."""
    real, count = "b?float16|float32", r"([1-9]\d{0,8})"
    found = re.fullmatch(rf"uint([248])x{count}\*({real})(?:-(uint8|{real})/{count})?", name)
    if found is None or int(found[1]) * int(found[2]) % 8:
        return GGUF.get(name)
    zero = (to_dtype(found[4]), int(found[5])) if found[4] else ()
    return Linear(int(found[1]), int(found[2]), to_dtype(found[3]), *zero).format
