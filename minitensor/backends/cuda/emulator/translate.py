"""Translates a kernel's statements to bytecode, each by the rule for its instruction."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from minitensor.backends.cuda.emulator import collectives, floats, integers, memory
from minitensor.backends.cuda.emulator.assembler import (
    Assembler,
    Bytecode,
    Kind,
    Opcode,
    Rule,
    Rules,
    Space,
)
from minitensor.backends.cuda.emulator.parser import BITS, Entry
from minitensor.errors import CompileError


def _branch(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    asm.branch(operands[0])


def _branch_by_index(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    index, table = operands
    # The branches below bring their own guards, so a guarded brx cannot be expressed.
    if asm.is_guarded:
        raise ValueError("the emulator has no guarded brx")
    for position, label in enumerate(asm.scope.branch_targets[table]):
        asm.branch(label, asm.narrow("eq32", asm.read(index, "u32"), asm.constant(position)))
    asm.emit(Kind.EFFECT, "trap")


def _exit(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    asm.emit(Kind.EXIT, "")


def _trap(asm: Assembler, op: Opcode, operands: list[str]) -> None:
    asm.emit(Kind.EFFECT, "trap")


_RULES: Rules = {
    **integers.RULES,
    **floats.RULES,
    **memory.RULES,
    **collectives.RULES,
    **dict.fromkeys(("ret", "exit"), (_exit, "uni")),
    "bra": (_branch, "uni"),
    "brx": (_branch_by_index, "idx uni"),
    "trap": (_trap, ""),
}


@functools.cache
def _decode(text: str) -> tuple[Rule, Opcode]:
    name, *words = text.split(".")
    types = tuple(word for word in words if word in BITS)
    op = Opcode(name, types, frozenset(words) - set(types))
    found = floats.ARITHMETIC.get(name) if types and floats.is_float(op.type) else None
    found = found or _RULES.get(name)
    if found is None or not op.modifiers <= set(found[1].split()):
        raise ValueError(f"the emulator does not know the instruction {text}")
    return found[0], op


def describe(entry: Entry, index: int) -> str:
    """Says where a statement is, for an error."""
    statement = entry.statements[index]
    return f"kernel {entry.name}, PTX line {statement.line}, `{' '.join(statement.text.split())}`"


def translate(entry: Entry, symbols: Mapping[str, tuple[Space, int]]) -> Bytecode:
    """`symbols` has the space and the address of each variable and parameter."""
    asm = Assembler(symbols)
    for index, statement in enumerate(entry.statements):
        try:
            rule, op = _decode(statement.opcode)
            asm.begin(statement, index in entry.labelled)
            rule(asm, op, statement.operands)
        except ValueError as error:
            raise CompileError(f"{describe(entry, index)}: {error}") from None
        except LookupError as error:
            problem = "the emulator does not know these types or operands"
            raise CompileError(f"{describe(entry, index)}: {problem}") from error
    asm.begin(None, labelled=True)
    asm.emit(Kind.EXIT, "")
    return asm.finish()
