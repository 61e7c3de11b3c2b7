"""Translates float arithmetic, and the conversions and comparisons of all types.

The CPU does float32 and float64 that round to nearest. Other arithmetic is done in float64 and
rounded to odd there, so that the second rounding, to the real format, gives the exact result.
The .approx instructions are as exact as the C library, which is more than the hardware is.
"""

from __future__ import annotations

from minitensor.backends.cuda.emulator.assembler import Assembler, Opcode, Register, Rules, literal
from minitensor.backends.cuda.emulator.integers import clamp, halves, lane_bits, lane_type
from minitensor.backends.cuda.emulator.parser import BITS

ROUNDINGS = ("rn", "rz", "rm", "rp")  # it mirrors Rounding in c/formats.h
_TO_INTEGRAL = ("rni", "rzi", "rmi", "rpi")
_INFINITY = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0xFF << 23, "f64": 0x7FF << 52}
_APPROXIMATE = ("ex2", "lg2", "sin", "cos", "tanh", "rsqrt")
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_SWAPPED = {"gt": "lt", "ge": "le"}
# Each is true exactly where the comparison beside it is false.
_OPPOSITE = dict(equ="ne", neu="eq", ltu="ge", leu="gt", gtu="le", geu="lt", num="nan")  # noqa: C408
_COMPARISONS = ("eq", "ne", "lt", "le", "nan", *_SWAPPED, *_UNSIGNED, *_OPPOSITE)
_CLASSES = ("finite", "infinite", "number", "notanumber", "normal", "subnormal")


def is_float(kind: str) -> bool:
    return kind.removesuffix("x2") in _INFINITY


def _sign(kind: str) -> int:
    return 1 << BITS[kind] - 1


def _flush(asm: Assembler, op: Opcode, value: Register, kind: str) -> Register:
    """Under .ftz, makes a subnormal zero. In a conversion, that applies to float32 alone."""
    if "ftz" not in op.modifiers or kind == "f64" or (op.name == "cvt" and kind != "f32"):
        return value
    return asm.narrow("flush", value, asm.constant(_INFINITY[kind]), asm.constant(_sign(kind)))


def _native(asm: Assembler, value: Register, kind: str) -> tuple[Register, str]:
    """The same number in a format that the CPU computes in, and that format."""
    return (asm.narrow(f"{kind}_to_f32", value), "f32") if BITS[kind] == 16 else (value, kind)


def _double(asm: Assembler, value: Register, kind: str) -> Register:
    return value if kind == "f64" else asm.wide("f32_to_f64", _native(asm, value, kind)[0])


def _round(asm: Assembler, op: Opcode, value: Register, held: str, kind: str) -> Register:
    """Makes the result of `op`, of the type `kind`, from a number in the format `held`."""
    for modifier, name in (("sat", "saturate"), ("relu", "relu")):
        if modifier in op.modifiers:
            value = asm.compute(f"{name}_{held}", value.wide, value)
    rounding = ROUNDINGS.index(op.choice(ROUNDINGS, "rn"))
    if (held, kind, rounding) == ("f32", "bf16", 0):
        value = asm.narrow("f32_to_bf16", value)
    elif held != kind:
        value = _double(asm, value, held)
        if kind != "f64":
            value = asm.narrow(f"f64_to_{kind}", value, asm.constant(rounding))
    return _flush(asm, op, value, kind)


def _to_odd(asm: Assembler, name: str, values: list[Register], rounding: str) -> Register:
    """Arithmetic on doubles that hold narrower floats, whose products are therefore exact."""
    if name in ("div", "sqrt"):
        return asm.wide(f"odd_{name}", *values)
    if name == "mul":
        return asm.wide("mul_f64", *values)
    if name == "fma":
        values = [asm.wide("mul_f64", *values[:2]), values[2]]
    elif name == "sub":
        values = [values[0], asm.wide("xor64", values[1], asm.constant(_sign("f64"), wide=True))]
    return asm.wide("odd_add", *values, asm.constant(ROUNDINGS.index(rounding)))


def _scalar(asm: Assembler, op: Opcode, kind: str, values: list[Register]) -> Register:
    name, wide, bits = "fma" if op.name == "mad" else op.name, kind == "f64", lane_bits(kind)
    values = [_flush(asm, op, value, kind) for value in values]
    if name == "neg":
        return asm.compute(f"xor{bits}", wide, *values, asm.constant(_sign(kind), wide))
    if name == "abs":
        return asm.compute(f"and{bits}", wide, *values, asm.constant(_sign(kind) - 1, wide))
    if name == "copysign":
        return asm.compute(f"blend{bits}", wide, *values, asm.constant(_sign(kind), wide))
    if name == "rcp":
        name, values = "div", [asm.constant(literal("1.0", kind), wide), *values]
    rounding = op.choice(ROUNDINGS, "rn")
    if wide and rounding != "rn":
        raise ValueError("the emulator rounds float64 only to nearest")
    if name not in ("min", "max", *_APPROXIMATE) and (BITS[kind] == 16 or rounding != "rn"):
        doubles = [_double(asm, value, kind) for value in values]
        return _round(asm, op, _to_odd(asm, name, doubles, rounding), "f64", kind)
    values, held = [_native(asm, value, kind)[0] for value in values], f"f{bits}"
    result = asm.compute(f"{name}_{held}", wide, *values)
    if "NaN" in op.modifiers:
        unordered = asm.narrow(f"nan_{held}", *values)
        result = asm.compute(
            f"select{bits}", wide, asm.constant(_sign(held) - 1, wide), result, unordered
        )
    return _round(asm, op, result, held, kind)


def _arithmetic(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    values = [asm.read(operand, op.type) for operand in operands[1:]]
    if op.name in ("min", "max") and len(values) != 2:
        raise ValueError("it needs two sources")
    if op.type.endswith("x2"):
        sides = zip(*(halves(asm, value) for value in values), strict=True)
        result = asm.narrow("pack16", *(_scalar(asm, op, op.type[:-2], list(x)) for x in sides))
    else:
        result = _scalar(asm, op, op.type, values)
    asm.write(operands[0], result)


def _from_integer(asm: Assembler, op: Opcode, value: Register, old: str, new: str) -> Register:
    if not is_float(new):
        if "sat" in op.modifiers:
            return clamp(asm, asm.widen(value, old), old[0] == "s", new)
        if BITS[new] == 64:
            return asm.widen(value, old)
        if value.wide:
            return asm.narrow("low_half", value)
        return asm.extend(value, old) if BITS[new] > BITS[old] else value
    nearest = op.choice(ROUNDINGS, "rn") == "rn"
    if new == "f64" and value.wide and not nearest:
        raise ValueError("the emulator rounds float64 only to nearest")
    if new == "f64" or (new == "f32" and nearest):
        value = asm.compute(f"{lane_type(old)}_to_{new}", new == "f64", asm.extend(value, old))
        return _round(asm, op, value, new, new)
    return _round(asm, op, asm.wide(f"odd_{old[0]}64", asm.widen(value, old)), "f64", new)


def _from_float(asm: Assembler, op: Opcode, value: Register, old: str, new: str) -> Register:
    value, held = _native(asm, _flush(asm, op, value, old), old)
    if integral := op.choice(_TO_INTEGRAL, ""):
        value = asm.compute(f"{integral}_{held}", value.wide, value)
    if is_float(new):
        return _round(asm, op, value, held, new)
    if not integral:
        raise ValueError("it needs a rounding to an integer")
    # The hardware makes a NaN 0, unless either type has 64 bits: then it sets the top bit alone.
    for_nan = _sign(new) if 64 in (BITS[old], BITS[new]) else 0
    signed = new[0] == "s"
    fallback = asm.constant(-for_nan if signed else for_nan, wide=True)
    whole = asm.wide(f"f64_to_{new[0]}64", _double(asm, value, held), fallback)
    return clamp(asm, whole, signed, new)


def _convert(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    new, old = op.types
    convert = _from_float if is_float(old) else _from_integer
    values = [convert(asm, op, asm.read(x, old), old, new.removesuffix("x2")) for x in operands[1:]]
    if new.endswith("x2"):
        high, low = values
        values = [asm.narrow("pack16", low, high)]
    asm.write_extended(operands[0], values[0], new)


def _compare(asm: Assembler, op: Opcode, kind: str, values: tuple[Register, ...]) -> Register:
    test = op.choice(_COMPARISONS)
    name = _OPPOSITE.get(test) or _UNSIGNED.get(test, test)
    if name in _SWAPPED:
        name, values = _SWAPPED[name], values[::-1]
    if is_float(kind):
        sources = [_native(asm, _flush(asm, op, value, kind), kind)[0] for value in values]
        name = f"{name}_f{lane_bits(kind)}"
    else:
        sources = [asm.extend(value, kind) for value in values]
        name += str(lane_bits(kind)) if name in ("eq", "ne") else f"_{lane_type(kind)}"
    result = asm.narrow(name, *sources)
    return asm.invert(result) if test in _OPPOSITE else result


def _set_predicate(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    targets, values = operands[0].split("|"), tuple(asm.read(x, op.type) for x in operands[1:3])
    if op.type.endswith("x2"):
        sides = zip(*(halves(asm, value) for value in values), strict=True)
        results = [_compare(asm, op, op.type[:-2], side) for side in sides]
    else:
        results = [_compare(asm, op, op.type, values)]
        if len(targets) == 2:
            results.append(asm.invert(results[0]))
    if logic := op.choice(("and", "or", "xor"), ""):
        other = asm.read(operands[3], "pred")
        results = [asm.narrow(f"{logic}32", result, other) for result in results]
    for target, result in zip(targets, results, strict=True):
        asm.write(target, result)


def _test_class(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, source = operands
    bits, wide, infinity = lane_bits(op.type), op.type == "f64", _INFINITY[op.type]
    smallest_normal, largest = infinity & -infinity, _sign(op.type) - 1
    low, high = {
        "finite": (0, infinity - 1),
        "infinite": (infinity, infinity),
        "number": (0, infinity),
        "notanumber": (infinity + 1, largest),
        "normal": (smallest_normal, infinity - 1),
        "subnormal": (1, smallest_normal - 1),
    }[op.choice(_CLASSES)]
    size = asm.compute(f"and{bits}", wide, asm.read(source, op.type), asm.constant(largest, wide))
    above = asm.compute(f"sub{bits}", wide, size, asm.constant(low, wide))
    result = asm.narrow(f"le_u{bits}", above, asm.constant(high - low, wide))
    if "normal" in op.modifiers:  # PTX counts zero as normal
        result = asm.narrow("or32", result, asm.narrow(f"eq{bits}", size, asm.constant(0, wide)))
    asm.write(target, result)


# For float types, these take the place of the integers' rules of the same name.
ARITHMETIC: Rules = {
    **dict.fromkeys(("add", "sub", "mul", "fma", "mad"), (_arithmetic, "rn rz rm rp ftz sat relu")),
    **dict.fromkeys(("div", "sqrt", "rcp"), (_arithmetic, "rn rz rm rp ftz approx full")),
    **dict.fromkeys(_APPROXIMATE, (_arithmetic, "approx ftz")),
    **dict.fromkeys(("neg", "abs", "copysign"), (_arithmetic, "ftz")),
    **dict.fromkeys(("min", "max"), (_arithmetic, "ftz NaN")),
    "testp": (_test_class, " ".join(_CLASSES)),
}
RULES: Rules = {
    "cvt": (_convert, " ".join((*ROUNDINGS, *_TO_INTEGRAL, "ftz sat relu"))),
    "setp": (_set_predicate, " ".join((*_COMPARISONS, "ftz and or xor"))),
}
