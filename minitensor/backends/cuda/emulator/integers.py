"""Translates moves, integer arithmetic and the instructions that work on bits."""

from __future__ import annotations

from minitensor.backends.cuda.emulator.assembler import Assembler, Opcode, Register, Rules
from minitensor.backends.cuda.emulator.parser import BITS, elements


def lane_bits(kind: str) -> int:
    return 64 if BITS[kind] == 64 else 32


def lane_type(kind: str) -> str:
    """The type in which the interpreter computes integers of the type `kind`."""
    return f"{'s' if kind[0] == 's' else 'u'}{lane_bits(kind)}"


def halves(asm: Assembler, pair: Register) -> tuple[Register, Register]:
    """The low and the high 16 bits."""
    return pair, asm.narrow("shr_u32", pair, asm.constant(16))


def limits(kind: str) -> tuple[int, int]:
    bits = BITS[kind]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if kind[0] == "s" else (0, (1 << bits) - 1)


def clamp(asm: Assembler, value: Register, signed: bool, kind: str) -> Register:
    """Brings a 64-bit integer into the range of the type `kind`, and into its width."""
    low, high = limits(kind)
    if signed:
        value = asm.wide("max_s64", value, asm.constant(low, wide=True))
    value = asm.wide(
        "min_u64" if low == 0 or not signed else "min_s64", value, asm.constant(high, True)
    )
    return value if BITS[kind] == 64 else asm.narrow("low_half", value)


def _move(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, source = operands
    if source[0] == "{":
        parts = elements(source)
        bits = BITS[op.type] // len(parts)
        values = [asm.read(part, f"b{bits}") for part in parts]
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            if bits == 8:
                values = [asm.narrow("prmt", *pair, asm.constant(0x40)) for pair in pairs]
            else:
                values = [asm.compute(f"pack{bits}", bits == 32, *pair) for pair in pairs]
            bits *= 2
        asm.write(target, values[0])
        return
    parts, whole = elements(target), asm.read(source, op.type)
    for index, part in enumerate(parts):
        value, shift = whole, index * BITS[op.type] // len(parts)
        if whole.wide and len(parts) > 1:
            value = asm.narrow("high_half" if shift >= 32 else "low_half", whole)
        asm.write(
            part, asm.narrow("shr_u32", value, asm.constant(shift % 32)) if shift % 32 else value
        )


def _scalar(asm: Assembler, op: Opcode, kind: str, values: list[Register]) -> Register:
    bits, wide = lane_bits(kind), BITS[kind] == 64
    if op.name in ("add", "sub", "and", "or", "xor"):
        if "sat" in op.modifiers:
            exact = asm.wide(f"{op.name}64", *(asm.widen(value, kind) for value in values))
            return clamp(asm, exact, True, kind)
        return asm.compute(f"{op.name}{bits}", wide, *values)
    if op.name == "neg":
        return asm.compute(f"sub{bits}", wide, asm.constant(0, wide), *values)
    if op.name == "not":
        return asm.compute(
            f"xor{bits}", wide, *values, asm.constant(1 if kind == "pred" else -1, wide)
        )
    values = [asm.extend(value, kind) for value in values]
    if op.name == "cnot":
        zero = asm.narrow(f"eq{bits}", *values, asm.constant(0, wide))
        return asm.widen(zero, "u32") if wide else zero
    if op.name in ("abs", "brev"):
        return asm.compute(f"{op.name}{bits}", wide, *values)
    if op.name in ("popc", "clz"):
        return asm.narrow(f"{op.name}{bits}", *values)
    result = asm.compute(f"{op.name}_{lane_type(kind)}", wide, *values)
    return asm.narrow("max_s32", result, asm.constant(0)) if "relu" in op.modifiers else result


def _arithmetic(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    values = [asm.read(operand, op.type) for operand in operands[1:]]
    if op.modifiers & {"cc"} or op.name in ("addc", "subc"):
        result = _with_carry(asm, op, *values)
    elif op.type.endswith("x2"):
        sides = zip(*(halves(asm, value) for value in values), strict=True)
        result = asm.narrow("pack16", *(_scalar(asm, op, op.type[:-2], list(x)) for x in sides))
    else:
        result = _scalar(asm, op, op.type, values)
    asm.write(operands[0], result)


def _with_carry(asm: Assembler, op: Opcode, *values: Register) -> Register:
    result, *terms = values
    bits, adds = lane_bits(op.type), op.name.startswith("add")
    if op.name.endswith("c"):
        terms.append(asm.widen(asm.carry, "u32") if result.wide else asm.carry)
    carry = asm.constant(0)
    for term in terms:
        before, result = result, asm.compute(f"{op.name[:3]}{bits}", result.wide, result, term)
        wrapped = asm.narrow(f"lt_u{bits}", result if adds else before, term)
        carry = asm.narrow("or32", carry, wrapped)
    if "cc" in op.modifiers:
        asm.write(asm.carry, carry)
    return result


def _multiply(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    kind, part = op.type, op.choice(("lo", "hi", "wide"))
    a, b = (asm.read(operand, kind) for operand in operands[1:3])
    if part == "lo":
        addend = [asm.read(operand, kind) for operand in operands[3:]]
        asm.write(operands[0], asm.compute(f"{op.name}{lane_bits(kind)}", a.wide, a, b, *addend))
        return
    if BITS[kind] == 16:
        result = asm.narrow("mul32", asm.extend(a, kind), asm.extend(b, kind))
        result = halves(asm, result)[1] if part == "hi" else result
    else:
        result = asm.compute(f"mul{part}_{kind}", a.wide or part == "wide", a, b)
    if op.name == "mad":
        bits = 64 if result.wide else 32
        result = asm.compute(f"add{bits}", result.wide, result, asm.read(operands[3], f"b{bits}"))
    asm.write(operands[0], result)


def _shift(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, source, amount = operands
    value, name = asm.read(source, op.type), f"shl{lane_bits(op.type)}"
    if op.name == "shr":
        value, name = asm.extend(value, op.type), f"shr_{lane_type(op.type)}"
    asm.write(target, asm.compute(name, value.wide, value, asm.read(amount, "u32")))


def _bit_count(asm: Assembler, op: Opcode, text: str) -> Register:
    if op.choice(("wrap", "clamp")) == "wrap":
        return asm.narrow("and32", asm.read(text, "u32"), asm.constant(31))
    return asm.narrow("min_u32", asm.read(text, "u32"), asm.constant(32))


def _funnel_shift(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, low, high, amount = operands
    both = asm.wide("pack32", asm.read(low, "b32"), asm.read(high, "b32"))
    left = op.choice(("l", "r")) == "l"
    shifted = asm.wide("shl64" if left else "shr_u64", both, _bit_count(asm, op, amount))
    asm.write(target, asm.narrow("high_half" if left else "low_half", shifted))


def _extend_bits(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, source, count = operands
    field = asm.constant(0), _bit_count(asm, op, count)
    asm.write(target, asm.narrow(f"bfe_{op.type}", asm.read(source, op.type), *field))


def _bit_mask(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, start, length = operands
    field = _bit_count(asm, op, start), _bit_count(asm, op, length)
    asm.write(target, asm.narrow("field_mask32", *field))


def _extract(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, source, start, length = operands
    value, field = asm.read(source, op.type), (asm.read(start, "u32"), asm.read(length, "u32"))
    asm.write(target, asm.compute(f"bfe_{lane_type(op.type)}", value.wide, value, *field))


def _insert(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, source, into, start, length = operands
    bits, wide, position = lane_bits(op.type), BITS[op.type] == 64, asm.read(start, "u32")
    mask = asm.compute(f"field_mask{bits}", wide, position, asm.read(length, "u32"))
    position = asm.narrow("and32", position, asm.constant(255))
    moved = asm.compute(f"shl{bits}", wide, asm.read(source, op.type), position)
    asm.write(target, asm.compute(f"blend{bits}", wide, moved, asm.read(into, op.type), mask))


def _permute(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    asm.write(operands[0], asm.narrow("prmt", *(asm.read(x, "b32") for x in operands[1:])))


def _lookup_logic(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    """Each operand in turn, from the last, chooses between neighbouring rows of the table."""
    target, a, b, c, table = operands
    rows = [asm.constant(-(int(table, 0) >> row & 1)) for row in range(8)]
    for operand in (c, b, a):
        chooser, pairs = asm.read(operand, "b32"), zip(rows[::2], rows[1::2], strict=True)
        rows = [asm.narrow("blend32", one, zero, chooser) for zero, one in pairs]
    asm.write(target, rows[0])


def _dot_product(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, a, b, c = operands
    count, total = int(op.name[2]), asm.read(c, "b32")

    def field(text: str, kind: str, bits: int, index: int) -> Register:
        place = asm.constant(bits * index), asm.constant(bits)
        return asm.narrow(f"bfe_{kind}", asm.read(text, kind), *place)

    for index in range(count):
        right = field(b, op.types[1], 8, index + 2 * ("hi" in op.modifiers))
        total = asm.narrow("mad32", field(a, op.type, 32 // count, index), right, total)
    asm.write(target, total)


def _select(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, yes, no, condition = operands
    values = asm.read(yes, op.type), asm.read(no, op.type), asm.read(condition, "pred")
    asm.write(target, asm.compute(f"select{lane_bits(op.type)}", values[0].wide, *values))


RULES: Rules = {
    **dict.fromkeys(("and", "or", "xor", "not", "cnot", "neg", "abs"), (_arithmetic, "")),
    **dict.fromkeys(("div", "rem", "popc", "clz", "brev"), (_arithmetic, "")),
    **dict.fromkeys(("add", "sub"), (_arithmetic, "sat cc")),
    **dict.fromkeys(("addc", "subc"), (_arithmetic, "cc")),
    **dict.fromkeys(("min", "max"), (_arithmetic, "relu")),
    **dict.fromkeys(("mul", "mad"), (_multiply, "lo hi wide")),
    **dict.fromkeys(("shl", "shr"), (_shift, "")),
    **dict.fromkeys(("dp4a", "dp2a"), (_dot_product, "lo hi")),
    "mov": (_move, ""),
    "selp": (_select, ""),
    "shf": (_funnel_shift, "l r wrap clamp"),
    "szext": (_extend_bits, "wrap clamp"),
    "bmsk": (_bit_mask, "wrap clamp"),
    "bfe": (_extract, ""),
    "bfi": (_insert, ""),
    "prmt": (_permute, ""),
    "lop3": (_lookup_logic, ""),
}
