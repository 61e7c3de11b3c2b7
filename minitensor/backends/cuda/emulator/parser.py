"""Splits PTX text into kernels, variables and statements, without giving them a meaning."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from minitensor.errors import CompileError

BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"pred": 1, "f16": 16, "bf16": 16, "f32": 32, "f64": 64},
    **dict.fromkeys(("f16x2", "bf16x2", "s16x2", "u16x2"), 32),
}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ITEM = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | (?P<label>[\w$]+)\s*:(?!:)
      | (?P<line>\.(?:version|target|address_size|file|loc)\b[^\n]*)
      | (?P<entry>(?:\.\w+\s+)?\.entry\s[^{]*)
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,{]+")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\((.*?)\))?(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"((?:\.\w+\s*(?:\d+\s+)?)+)([%\w$]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?", re.DOTALL
)


@dataclass(frozen=True)
class Variable:
    """A parameter, or memory that the text declares. Dynamic shared memory has no size."""

    name: str
    space: str
    type: str
    size: int | None
    alignment: int
    values: tuple[str, ...]


@dataclass(eq=False)
class Scope:
    """The names declared between a pair of braces. `%r<9>` is in `registers` as `%r<`."""

    parent: Scope | None
    registers: dict[str, str] = field(default_factory=dict)  # the type of each
    labels: dict[str, int] = field(default_factory=dict)  # the statement that each precedes
    branch_targets: dict[str, list[str]] = field(default_factory=dict)


@dataclass(slots=True)
class Statement:
    line: int
    text: str
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope


@dataclass
class Entry:
    name: str
    parameters: list[Variable]
    directives: dict[str, list[int]]  # such as maxntid
    variables: list[Variable] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    labelled: set[int] = field(default_factory=set)


def elements(operand: str) -> list[str]:
    """The parts of a vector operand such as `{%r1,%r2}`. A scalar is its own one part."""
    return operand.strip("{}").split(",")


def parse(text: str) -> tuple[list[Variable], list[Entry]]:
    """The variables at the top level of a module, and its kernels."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text).rstrip("\0 \t\r\n")
    variables: list[Variable] = []
    entries: list[Entry] = []
    scope: Scope | None = None
    position, counted, line, label = 0, 0, 1, ""
    while position < len(text):
        item = _ITEM.match(text, position)
        if item is None or item.lastgroup is None:
            raise CompileError(f"cannot parse the PTX after line {line}: {text[position:][:80]!r}")
        kind, position = item.lastgroup, item.end()
        line += text.count("\n", counted, item.start(kind))
        counted, body = item.start(kind), item[kind]
        try:
            if kind == "statement" and scope is not None:
                if body.startswith("."):
                    _declare(body, entries[-1], scope, label)
                elif body:
                    entries[-1].statements.append(_statement(line, body, scope))
            elif kind == "statement" and not body.startswith(".pragma"):
                variables.append(_variable(body))
            elif kind == "entry":
                entries.append(_entry(body))
            elif body == "{" and entries:
                scope = Scope(scope)
            elif body == "}" and scope is not None:
                scope = scope.parent
            elif kind == "label" and scope is not None:
                label = body
                scope.labels[label] = len(entries[-1].statements)
                entries[-1].labelled.add(scope.labels[label])
            elif kind in ("brace", "label"):
                raise ValueError("it is outside any kernel")
        except ValueError as error:
            raise CompileError(f"PTX line {line}, `{' '.join(body.split())}`: {error}") from None
    if scope is not None:
        raise CompileError(f"the PTX ends inside kernel {entries[-1].name}")
    return variables, entries


def _statement(line: int, text: str, scope: Scope) -> Statement:
    if (parts := _INSTRUCTION.fullmatch(text)) is None:
        raise ValueError("it is not an instruction")
    guard, opcode, rest = parts.groups()
    rest = "".join(rest.split())
    operands = _OPERAND.findall(rest) if "{" in rest or not rest else rest.split(",")
    return Statement(line, text, guard, opcode, operands, scope)


def _declare(text: str, entry: Entry, scope: Scope, label: str) -> None:
    if registers := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL):
        if registers[1] not in BITS:
            raise ValueError("the emulator has no registers of this type")
        for name in registers[2].split(","):
            scope.registers[re.sub(r"<\d+>", "<", name.strip())] = registers[1]
    elif text.startswith(".branchtargets"):
        scope.branch_targets[label] = text.replace(",", " ").split()[1:]
    elif not text.startswith(".pragma"):
        entry.variables.append(_variable(text))


def _entry(text: str) -> Entry:
    if (parts := _ENTRY.search(text)) is None:
        raise ValueError("the kernel has no name")
    name, listed, rest = parts.groups("")
    parameters = [_variable(each.strip()) for each in listed.split(",") if each.strip()]
    directives = {
        directive: [int(number) for number in re.findall(r"\d+", numbers)]
        for directive, numbers in re.findall(r"\.(\w+)([\d,\s]*)", rest)
    }
    return Entry(name, parameters, directives)


def _variable(text: str) -> Variable:
    parts = _VARIABLE.fullmatch(text)
    words = re.findall(r"\w+", parts[1]) if parts else []
    spaces = [word for word in words if word in ("param", "global", "const", "shared", "local")]
    types = [word for word in words if word in BITS]
    if parts is None or not spaces or not types or "func" in words:
        raise ValueError("the emulator knows only kernels and variables, and calls no function")
    size = alignment = BITS[types[0]] // 8
    if "align" in words and "ptr" not in words:  # after .ptr, it is of the memory pointed to
        alignment = int(words[words.index("align") + 1])
    values = tuple(re.findall(r"[^\s{},]+", parts[4] or ""))
    for length in re.findall(r"\[(\d*)\]", parts[3]):
        size *= int(length) if length else len(values)
    dynamic = spaces[0] == "shared" and "extern" in words
    return Variable(parts[2], spaces[0], types[0], None if dynamic else size, alignment, values)
