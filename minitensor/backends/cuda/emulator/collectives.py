"""Translates what threads do together: barriers, shuffles, votes and tensor core instructions."""

from __future__ import annotations

from minitensor.backends.cuda.emulator.assembler import Assembler, Kind, Opcode, Register, Rules
from minitensor.backends.cuda.emulator.memory import space_of
from minitensor.backends.cuda.emulator.parser import elements

# These mirror Shuffle and Vote in c/collectives.h.
SHUFFLES = ("up", "down", "bfly", "idx")
VOTES = ("all", "any", "uni", "ballot")

_WHOLE_WARP = 0xFFFFFFFF
_WGMMA_SHAPES = {f"m64n{n}k16": n for n in range(8, 257, 8)}


def _barrier(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    values = [asm.read(operand, "b32") for operand in operands]
    if "warp" in op.modifiers:
        asm.emit(Kind.COLLECTIVE, "warp_barrier", [values[0]])
        return
    threads = values[1] if len(values) > 1 else asm.constant(0)
    aligned = op.name == "bar" or "aligned" in op.modifiers
    asm.emit(Kind.BARRIER, "", [asm.constant(_WHOLE_WARP), values[0], threads, int(aligned)])


def _shuffle(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    *sources, members = (asm.read(operand, "b32") for operand in operands[1:])
    a, b, c = sources
    results, mode = [asm.temporary(), asm.temporary()], SHUFFLES.index(op.choice(SHUFFLES))
    asm.emit(Kind.COLLECTIVE, "shuffle", [members, mode, *results, a, b, c])
    for target, result in zip(operands[0].split("|"), results, strict=False):
        asm.write(target, result)


def _vote(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    target, predicate, members = operands
    result, mode = asm.temporary(), VOTES.index(op.choice(VOTES))
    asm.emit(
        Kind.COLLECTIVE,
        "vote",
        [asm.read(members, "b32"), mode, result, asm.read(predicate, "pred")],
    )
    asm.write(target, result)


def _active_mask(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    asm.emit(Kind.EFFECT, "active_mask", [asm.register(operands[0])])


def _fragment(asm: Assembler, operand: str, count: int, kind: str | None = None) -> list[Register]:
    """The registers of a matrix. Those that are only read have a `kind`, and may be numbers."""
    registers = [asm.read(x, kind) if kind else asm.register(x) for x in elements(operand)]
    if len(registers) != count or any(register.wide for register in registers):
        raise ValueError(f"{operand} is not {count} registers of 32 bits")
    return registers


def _load_matrix(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    targets, place = operands
    tiles = _fragment(asm, targets, int(op.choice(("x1", "x2", "x4"))[1]))
    how = *asm.address(place, space_of(op), 16), int("trans" in op.modifiers), len(tiles)
    asm.emit(Kind.COLLECTIVE, "load_matrix", [asm.constant(_WHOLE_WARP), *how, *tiles], tiles)


def _is_bfloat(types: tuple[str, ...]) -> int:
    if types not in (("f32", "f16", "f16"), ("f32", "bf16", "bf16")):
        raise ValueError("the emulator multiplies only f16 or bf16 matrices, into f32")
    return int("bf16" in types)


def _mma(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    d, a, b, c = operands
    bfloat, results = _is_bfloat(op.types[:3]), _fragment(asm, d, 4)
    sources = *_fragment(asm, a, 4, "b32"), *_fragment(asm, b, 2, "b32")
    registers = *results, *sources, *_fragment(asm, c, 4, "f32")
    asm.emit(Kind.COLLECTIVE, "mma", [asm.constant(_WHOLE_WARP), bfloat, *registers], results)


def _wgmma(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    members = asm.constant(_WHOLE_WARP)
    step = op.choice(("fence", "commit_group", "wait_group", "mma_async")).removesuffix("_group")
    if step != "mma_async":
        asm.emit(Kind.COLLECTIVE, f"wgmma_{step}", [members, *(int(x, 0) for x in operands)])
        return
    d, a, b, accumulates, *numbers = operands
    in_registers, n = a[0] == "{", _WGMMA_SHAPES[op.choice(tuple(_WGMMA_SHAPES))]
    if in_registers:
        numbers.insert(2, "0")  # registers cannot be transposed, and the operand is left out
    scale_a, scale_b, transposes_a, transposes_b = (int(number, 0) for number in numbers)
    how = _is_bfloat(op.types), n, scale_a * scale_b, transposes_a, transposes_b, int(in_registers)
    left = _fragment(asm, a, 4, "b32") if in_registers else [asm.read(a, "b64")] * 4
    sources = *left, asm.read(b, "b64"), asm.read(accumulates, "pred"), asm.constant(0)
    asm.emit(Kind.COLLECTIVE, "wgmma", [members, *how, *sources, *_fragment(asm, d, n // 2)])


RULES: Rules = {
    **dict.fromkeys(("bar", "barrier"), (_barrier, "sync aligned cta warp")),
    "shfl": (_shuffle, f"sync {' '.join(SHUFFLES)}"),
    "vote": (_vote, f"sync {' '.join(VOTES)}"),
    "activemask": (_active_mask, ""),
    "ldmatrix": (_load_matrix, "sync aligned m8n8 x1 x2 x4 trans shared shared::cta"),
    "mma": (_mma, "sync aligned m16n8k16 row col"),
    "wgmma": (
        _wgmma,
        f"sync aligned fence commit_group wait_group mma_async {' '.join(_WGMMA_SHAPES)}",
    ),
}
