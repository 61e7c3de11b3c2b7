"""Builds the interpreter's bytecode: resolves operands, allocates registers and lays out the code.

One PTX statement becomes a few operations, each named after a function `op_NAME` in `c/`:

    shr.s16 %rs2, %rs1, 3     becomes     t = extend_s16(%rs1);  %rs2 = shr_s32(t, 3)

A value of 8 or 16 bits sits in a 32-bit lane whose upper bits may hold anything.
"""

from __future__ import annotations

import re
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from minitensor.backends.cuda.emulator.parser import BITS, Scope, Statement

# These four mirror the definitions in c/machine.h.
Kind = IntEnum("Kind", "TO_NARROW TO_WIDE EFFECT COLLECTIVE BARRIER BRANCH EXIT", start=0)
Space = IntEnum("Space", "GLOBAL SHARED PARAM LOCAL GENERIC", start=0)
SPECIALS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%dynamic_smem_size"),
)


def window(space: Space) -> int:
    """The generic address at which shared or local memory starts."""
    return (0xFFFF << 48) + (space << 32)


_NARROW_BYTES = 32 * 4
_HEADER_WORDS = 5
_ADDRESS = re.compile(r"\[([^+\-\]]+)(?:\+?(-?\w+))?\]")


class Register:
    """A value for each lane. Those that live within one basic block take turns at few places."""

    __slots__ = ("bits", "block", "last_use", "offset", "wide")

    def __init__(self, bits: int, block: int | None = None, offset: int = 0) -> None:
        self.bits, self.wide, self.offset = bits, bits == 64, offset
        self.block = block  # None before its first use, and -1 if it needs a place of its own
        self.last_use = -1


Operand = Register | int


@dataclass(slots=True)
class _Operation:
    kind: Kind
    name: str
    guard: Register | None
    negated: bool
    statement: int
    operands: list[Operand]


@dataclass(frozen=True)
class Bytecode:
    code: array[int]
    operations: list[str]  # the names that the code refers to by position
    constants: array[int]  # offset, whether wide, and value of each
    register_bytes: int
    smallest_shared_access: int


@dataclass(frozen=True)
class Opcode:
    """`cvt.rn.f16.f32` has the name cvt, the types f16 and f32, and the modifier rn."""

    name: str
    types: tuple[str, ...]
    modifiers: frozenset[str]

    @property
    def type(self) -> str:
        return self.types[0]

    def choice(self, options: Sequence[str], default: str | None = None) -> str:
        """The one of `options` that is among the modifiers."""
        for option in options:
            if option in self.modifiers:
                return option
        if default is None:
            raise ValueError(f"it needs one of .{', .'.join(options)}")
        return default


Rule = Callable[["Assembler", Opcode, list[str]], None]
# For each instruction's name: its rule, and the modifiers that the rule understands.
Rules = dict[str, tuple[Rule, str]]


def literal(text: str, kind: str) -> int:
    """The bits of a number in PTX text, as a value of the type `kind`."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        single = text[1] in "fF"
        if kind != ("f64" if single else "f32"):
            return int(text[2:], 16)
        value = struct.unpack(">f" if single else ">d", bytes.fromhex(text[2:]))[0]
    elif kind in ("f32", "f64"):
        value = float(text)
    else:
        digits = text.rstrip("U")
        number = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
        return int(number != 0) if kind == "pred" else number
    return int.from_bytes(struct.pack(">f" if kind == "f32" else ">d", value))


class Assembler:
    """Collects the operations of one kernel. A ValueError says what is wrong with a statement."""

    def __init__(self, symbols: Mapping[str, tuple[Space, int]]) -> None:
        self.symbols = symbols
        self.smallest_shared_access = 16
        self.carry = Register(32, block=-1)
        self.scope = Scope(None)
        self._operations: list[_Operation] = []
        self._starts: list[int] = []  # the first operation of each statement
        self._named: dict[tuple[Scope, str], Register] = {}
        self._constants: dict[tuple[int, bool], Register] = {}
        self._specials = {
            name: Register(32, -1, _NARROW_BYTES * place) for place, name in enumerate(SPECIALS, 1)
        }
        self._block = 0
        self._guard: Register | None = None
        self._negated = False
        self._fresh: Register | None = None  # the temporary that the last operation made

    def begin(self, statement: Statement | None, labelled: bool) -> None:
        """Starts a statement, or the exit that follows the last one."""
        self._starts.append(len(self._operations))
        self._block += labelled
        self._guard, self._negated = None, False
        if statement is None:
            return
        self.scope = statement.scope
        if statement.guard:
            name = statement.guard.lstrip("!")
            guard = self.register(name)
            if statement.operands and name in statement.operands[0].split("|"):
                guard = self.narrow("mov32", guard)
            self._guard, self._negated = guard, statement.guard[0] == "!"

    @property
    def is_guarded(self) -> bool:
        return self._guard is not None

    def _find(self, name: str) -> Register | None:
        if (found := self._named.get((self.scope, name))) is not None:
            return found
        family = name.rstrip("0123456789") + "<"
        scope: Scope | None = self.scope
        while scope is not None:
            if kind := scope.registers.get(name) or scope.registers.get(family):
                found = self._named.setdefault((scope, name), Register(BITS[kind]))
                self._named[self.scope, name] = found
                return found
            scope = scope.parent
        return self._specials.get(name)

    def register(self, name: str) -> Register:
        if (found := self._find(name)) is None:
            raise ValueError(f"the emulator knows no register {name}")
        return found

    def label(self, name: str) -> int:
        scope: Scope | None = self.scope
        while scope is not None:
            if name in scope.labels:
                return scope.labels[name]
            scope = scope.parent
        raise ValueError(f"there is no label {name}")

    def constant(self, value: int, wide: bool = False) -> Register:
        key = (value & ((1 << (64 if wide else 32)) - 1), wide)
        if key not in self._constants:
            self._constants[key] = Register(64 if wide else 32, block=-1)
        return self._constants[key]

    def temporary(self, wide: bool = False) -> Register:
        return Register(64 if wide else 32, self._block)

    def read(self, text: str, kind: str) -> Register:
        """An operand as a value of the type `kind`: wide if that has 64 bits, or else narrow."""
        wide = BITS[kind] == 64
        if text[0] in "-0123456789":
            return self.constant(literal(text, kind), wide)
        if (found := self._find(text)) is not None:
            if wide and not found.wide:
                raise ValueError(f"{text} does not have 64 bits")
            return found if found.wide == wide else self.narrow("low_half", found)
        if text[0] == "!":
            return self.invert(self.read(text[1:], kind))
        name, _, offset = text.partition("+")
        if name not in self.symbols:
            raise ValueError(f"the emulator knows no register or variable {text}")
        return self.constant(self.symbols[name][1] + int(offset or "0", 0), wide)

    def extend(self, value: Register, kind: str) -> Register:
        """Gives the upper bits of an 8- or 16-bit integer their meaning."""
        if BITS[kind] not in (8, 16):
            return value
        if kind[0] == "s":
            return self.narrow(f"extend_{kind}", value)
        return self.narrow("and32", value, self.constant((1 << BITS[kind]) - 1))

    def widen(self, value: Register, kind: str) -> Register:
        """An integer of the type `kind` in 64 bits."""
        if value.wide:
            return value
        return self.wide("widen_s32" if kind[0] == "s" else "widen_u32", self.extend(value, kind))

    def invert(self, predicate: Register) -> Register:
        return self.narrow("xor32", predicate, self.constant(1))

    def address(self, text: str, space: Space, size: int) -> list[Operand]:
        """The four operands for an access of `size` bytes at `[base+offset]`."""
        if (parts := _ADDRESS.fullmatch(text)) is None:
            raise ValueError(f"{text} is not an address")
        if space is Space.GENERIC and parts[1] in self.symbols:
            space = self.symbols[parts[1]][0]
        if space in (Space.SHARED, Space.GENERIC):
            self.smallest_shared_access = min(self.smallest_shared_access, size)
        base, offset = self._find(parts[1]) or self.read(parts[1], "b64"), int(parts[2] or "0", 0)
        if not -(2**31) <= offset < 2**31:
            base, offset = self.wide("add64", base, self.constant(offset, wide=True)), 0
        return [space, base, int(base.wide), offset]

    def emit(
        self,
        kind: Kind,
        name: str,
        operands: Sequence[Operand] = (),
        results: Sequence[Register] = (),
    ) -> None:
        """Adds an operation. `results` are the registers among its operands that it only sets."""
        operation = _Operation(
            kind, name, self._guard, self._negated, len(self._starts) - 1, list(operands)
        )
        self._operations.append(operation)
        self._fresh = None
        if self._guard is not None:
            self._use(self._guard, False)
        for operand in operands:
            if isinstance(operand, Register):
                self._use(operand, operand in results and operands.count(operand) == 1)
        self._block += kind is Kind.BRANCH

    def _use(self, register: Register, sets: bool) -> None:
        if register.block != self._block:
            starts = register.block is None and sets and self._guard is None
            register.block = self._block if starts else -1
        register.last_use = len(self._operations) - 1

    def compute(self, name: str, wide: bool, *sources: Register) -> Register:
        """The result of an elementwise operation."""
        result = self.temporary(wide)
        self.emit(Kind.TO_WIDE if wide else Kind.TO_NARROW, name, (result, *sources))
        self._fresh = result
        return result

    def narrow(self, name: str, *sources: Register) -> Register:
        return self.compute(name, False, *sources)

    def wide(self, name: str, *sources: Register) -> Register:
        return self.compute(name, True, *sources)

    def write(self, target: str | Register, value: Register) -> None:
        """Sets a register. If `value` was computed last, it is computed there, and is used up."""
        if target == "_":
            return
        register = self.register(target) if isinstance(target, str) else target
        if register.wide != value.wide:
            raise ValueError(f"{target} does not have the width of the result")
        if value is not self._fresh:
            self.compute("mov64" if value.wide else "mov32", value.wide, value)
        self._operations[-1].operands[0] = register
        self._use(register, True)
        self._fresh = None

    def write_extended(self, target: str, value: Register, kind: str) -> None:
        """Sets a register that may have more bits than the type `kind`, as ld and cvt do."""
        bits = 0 if target == "_" else self.register(target).bits
        if bits > BITS[kind]:
            value = self.widen(value, kind) if bits == 64 else self.extend(value, kind)
        self.write(target, value)

    def branch(self, label: str, condition: Register | None = None) -> None:
        """Jumps if the statement's guard holds, or else where `condition` does."""
        if condition is not None:
            self._guard, self._negated = condition, False
        self.emit(Kind.BRANCH, "", [self.label(label)])
        self._guard = None

    def finish(self) -> Bytecode:
        register_bytes = self._allocate()
        names = {"trap": 0}  # what operations with no function of their own point to
        code: list[int] = []
        positions, branches = [], []
        for operation in self._operations:
            positions.append(len(code))
            words = [x.offset if isinstance(x, Register) else x for x in operation.operands]
            if operation.kind <= Kind.TO_WIDE:
                words += [0] * (4 - len(words))
            elif operation.kind is Kind.BRANCH:
                branches.append(len(code) + _HEADER_WORDS)
            number = names.setdefault(operation.name or "trap", len(names))
            guard = operation.guard.offset + operation.negated if operation.guard else 0
            code += (operation.kind, number, _HEADER_WORDS + len(words), guard, operation.statement)
            code += words
        for word in branches:
            code[word] = positions[self._starts[code[word]]]
        constants = array("Q")
        for (value, wide), register in self._constants.items():
            if register.offset:
                constants.extend((register.offset, wide, value))
        return Bytecode(
            array("i", code), list(names), constants, register_bytes, self.smallest_shared_access
        )

    def _allocate(self) -> int:
        """Gives each register its offset. Reuse keeps a warp's registers in the CPU's cache."""
        end = _NARROW_BYTES * (1 + len(SPECIALS))
        free: tuple[list[int], list[int]] = ([], [])
        for index, operation in enumerate(self._operations):
            used = [x for x in (*operation.operands, operation.guard) if isinstance(x, Register)]
            for register in used:
                if register.offset:
                    continue
                if register.block != -1 and free[register.wide]:
                    register.offset = free[register.wide].pop()
                else:
                    register.offset = end
                    end += _NARROW_BYTES << register.wide
            for register in used:
                if register.last_use == index and register.block != -1:
                    register.last_use = -1
                    free[register.wide].append(register.offset)
        return end
