"""Translates loads, stores, atomics, asynchronous copies and fences."""

from __future__ import annotations

from minitensor.backends.cuda.emulator.assembler import (
    Assembler,
    Kind,
    Opcode,
    Rules,
    Space,
    window,
)
from minitensor.backends.cuda.emulator.parser import BITS, elements

SPACES = {
    "global": Space.GLOBAL,
    "const": Space.GLOBAL,
    "shared": Space.SHARED,
    "shared::cta": Space.SHARED,
    "param": Space.PARAM,
    "param::entry": Space.PARAM,
    "local": Space.LOCAL,
}
# These mirror Atomic and AtomicKind in c/memory.h.
ATOMIC_OPERATIONS = ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
ATOMIC_KINDS = {"s32": 1, "s64": 1, "f32": 2, "f64": 2, "f16": 3, "bf16": 4}

_SPACES = " ".join(SPACES)
# One thread runs at a time and there is no cache, so these change nothing.
_ORDERS = "weak volatile relaxed acquire release acq_rel sc cta cluster gpu gl sys"
_CACHES = (
    "nc ca cg cs lu cv wb wt L2::64B L2::128B L2::256B L1::no_allocate L1::evict_normal "
    "L1::evict_unchanged L1::evict_first L1::evict_last"
)


def space_of(op: Opcode) -> Space:
    return SPACES.get(op.choice(tuple(SPACES), ""), Space.GENERIC)


def _vector(op: Opcode, operand: str) -> list[str]:
    parts = elements(operand)
    if f"v{len(parts)}" != op.choice(("v2", "v4", "v8"), "v1"):
        raise ValueError("the number of registers is not that of the vector")
    return parts


def _load(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    targets, place = operands
    names, size = _vector(op, targets), BITS[op.type] // 8
    address = asm.address(place, space_of(op), size * len(names))
    # The interpreter fills a lane with zeros, so only a sign or a wider register needs more work.
    direct = (op.type[0] != "s" or size >= 4) and all(
        name != "_" and asm.register(name).wide == (size == 8) for name in names
    )
    values = [asm.register(name) if direct else asm.temporary(size == 8) for name in names]
    asm.emit(Kind.EFFECT, "load", [*address, size, len(values), *values], values)
    if not direct:
        for name, value in zip(names, values, strict=True):
            asm.write_extended(name, value, op.type)


def _store(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    place, sources = operands
    if space_of(op) is Space.PARAM:
        raise ValueError("the emulator calls no function")
    values, size = [asm.read(x, op.type) for x in _vector(op, sources)], BITS[op.type] // 8
    address = asm.address(place, space_of(op), size * len(values))
    asm.emit(Kind.EFFECT, "store", [*address, size, len(values), *values])


def _atomic(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, place, *sources = operands if op.name == "atom" else ["_", *operands]
    size, values = BITS[op.type] // 8, [asm.read(source, op.type) for source in sources]
    operation = ATOMIC_OPERATIONS.index(op.choice(ATOMIC_OPERATIONS))
    how = size, operation, ATOMIC_KINDS.get(op.type.removesuffix("x2"), 0)
    address, old = asm.address(place, space_of(op), size), asm.temporary(size == 8)
    asm.emit(Kind.EFFECT, "atomic", [*address, *how, old, values[0], values[-1]])
    asm.write(target, old)


def _convert_address(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, source = operands
    space, value = space_of(op), asm.read(source, "u64")
    if space is not Space.GLOBAL:
        start = asm.constant(window(space), wide=True)
        value = asm.wide("sub64" if "to" in op.modifiers else "add64", value, start)
    asm.write(target, value)


def _copy_async(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    if "commit_group" in op.modifiers:
        asm.emit(Kind.EFFECT, "copy_commit")
    elif "wait_group" in op.modifiers:
        asm.emit(Kind.EFFECT, "copy_wait", [int(operands[0], 0)])
    elif "wait_all" in op.modifiers:
        asm.emit(Kind.EFFECT, "copy_commit")
        asm.emit(Kind.EFFECT, "copy_wait", [0])
    else:
        size = int(operands[2], 0)
        if size not in ((4, 8, 16) if op.choice(("ca", "cg")) == "ca" else (16,)):
            raise ValueError(f"it cannot copy {size} bytes")
        read = asm.read(operands[3], "u32") if len(operands) > 3 else asm.constant(size)
        if read.bits == 1:  # a predicate in this place says that the source is to be ignored
            read = asm.narrow("select32", asm.constant(0), asm.constant(size), read)
        target = asm.address(operands[0], Space.SHARED, size)
        source = asm.address(operands[1], Space.GLOBAL, size)
        asm.emit(Kind.EFFECT, "copy_async", [*target, *source, size, read])


def _fence(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    if op.modifiers >= {"proxy", "async"} and "global" not in op.modifiers:
        asm.emit(Kind.EFFECT, "proxy_fence")


def _prefetch(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    """A prefetch has no effect, and no address makes it fail."""


RULES: Rules = {
    **dict.fromkeys(("ld", "ldu"), (_load, f"v2 v4 v8 {_SPACES} {_ORDERS} {_CACHES}")),
    "st": (_store, f"v2 v4 v8 {_SPACES} {_ORDERS} {_CACHES}"),
    **dict.fromkeys(
        ("atom", "red"),
        (_atomic, f"noftz global shared shared::cta {_ORDERS} {' '.join(ATOMIC_OPERATIONS)}"),
    ),
    "cvta": (_convert_address, "to global const shared shared::cta local"),
    "cp": (
        _copy_async,
        "async ca cg shared shared::cta global commit_group wait_group wait_all "
        "L2::64B L2::128B L2::256B",
    ),
    **dict.fromkeys(("fence", "membar"), (_fence, f"proxy async global shared::cta {_ORDERS}")),
    "prefetch": (_prefetch, "global local L1 L2 L2::evict_last L2::evict_normal"),
}
