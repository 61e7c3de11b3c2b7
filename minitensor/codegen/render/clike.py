"""Prints a kernel's linearized UOps as the statements that C and OpenCL C have in common.

`Printer` goes through the nodes in order, and `c.py` and `opencl.py` subclass it with what their
languages spell differently.

    i = RANGE(n)                                     for (long i0 = 0; i0 < n; i0++) {
    x = LOAD(data1, i)                   becomes       float v0 = data1[i0];
    STORE(data0, i, ADD(MUL(x, x), 1))                 data0[i0] = (v0 * v0) + 1.0f;
    END(i)                                           }

A value that is used once, with no effect in between, is printed where it is used, and any other
gets a variable. A vector of bools is a vector of ints that are 0 or -1.
"""

from __future__ import annotations

import abc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from minitensor.codegen.loops.linearize import fits_int, is_on_stack, scratch_bytes_of
from minitensor.codegen.loops.narrow import lanes_of
from minitensor.codegen.render.c_syntax import FUNCTIONS, OPERATORS, Kind, bare, call, literal
from minitensor.dtype import AddrSpace, dtypes
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import COMPARISONS, EFFECTS

_LONGEST_INLINED = 60  # characters


def _operands(node: UOp) -> Sequence[UOp]:
    """The sources whose values it takes. It only has to follow the others."""
    orders = node.op in (Ops.AFTER, Ops.VIEW, Ops.GROUP, Ops.END, Ops.SINK, Ops.BARRIER)
    return () if orders else node.src


def _only_once(counter: UOp) -> bool:
    return counter.src[0].vmax <= 1


class Printer(abc.ABC):
    """Prints a function's body. A dialect supplies what the two languages spell differently."""

    def __init__(self, nodes: Sequence[UOp]) -> None:
        self.declarations: dict[str, None] = {}  # each after those that it needs
        self.entry: list[str] = []
        self.scratch_bytes = 0
        self._nodes = nodes
        self._texts: dict[UOp, str] = {}
        self._body: list[str] = []
        self._counts: Counter[str] = Counter()
        self._depth = 0
        self._variables: dict[tuple[UOp, int], str] = {}

        self._users: dict[UOp, list[UOp]] = defaultdict(list)
        self._stretch: dict[UOp, int] = {}  # of code with no effect and no loop's edge in it
        accesses: dict[UOp, set[tuple[bool, int]]] = defaultdict(set)
        stretch = 0
        for node in nodes:
            self._stretch[node] = stretch
            stretch += node.op is Ops.RANGE or (node.op in EFFECTS and node.op is not Ops.GROUP)
            for operand in _operands(node):
                self._users[operand].append(node)
            if node.op in (Ops.LOAD, Ops.STORE):
                is_plain = node.src[1].op is Ops.CONST and self._gate(node) is None
                accesses[node.src[0].pointer].add((is_plain, lanes_of(node)))
        # Registers that are always named by a constant, and in one width, are plain variables.
        self._in_variables = {
            pointer
            for pointer, ways in accesses.items()
            if pointer.arg.space is AddrSpace.REG and len(ways) == 1 and all(way[0] for way in ways)
        }

    def body(self) -> list[str]:
        for node in self._nodes:
            if (text := _PRINTERS[node.op](self, node)) is not None:
                in_place = self._stands_in_place(node, text)
                self._texts[node] = text if in_place else self._named(node, text)
        return [f"  {line}" for line in (*self.entry, *self._body)]

    # What a dialect supplies.

    @abc.abstractmethod
    def type(self, kind: Kind) -> str: ...

    @abc.abstractmethod
    def vector(self, kind: Kind, items: Sequence[str]) -> str:
        """A vector of these scalars, or of one scalar in every lane."""

    @abc.abstractmethod
    def lane(self, vector: str, position: int) -> str: ...

    @abc.abstractmethod
    def shuffled(self, kind: Kind, a: str, b: str, width: int, order: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def converted(self, vector: str, new: Kind) -> str: ...

    @abc.abstractmethod
    def reinterpreted(self, text: str, old: Kind, new: Kind) -> str: ...

    @abc.abstractmethod
    def selected(self, kind: Kind, mask: str, yes: str, no: str) -> str:
        """The mask's lanes are as wide as the values'."""

    @abc.abstractmethod
    def function(self, op: Ops, kind: Kind, operands: Sequence[str]) -> str: ...

    @abc.abstractmethod
    def vector_load(self, access: UOp, kind: Kind, address: str) -> str: ...

    @abc.abstractmethod
    def vector_store(self, access: UOp, kind: Kind, address: str, value: str) -> str: ...

    @abc.abstractmethod
    def argument(self, node: UOp, slot: int, name: str) -> None:
        """Gives a buffer or a variable this name."""

    @abc.abstractmethod
    def report(self, size: str) -> str:
        """The statement that sets the status."""

    def pointer_type(self, pointer: UOp) -> str:
        return f"{Kind(pointer.dtype).stored.element} *"

    def index_type(self, index: UOp) -> str:
        return "long"

    def operation(self, op: Ops, kind: Kind, a: str, b: str) -> str:
        text = f"({a} {OPERATORS[op]} {b})"
        is_promoted = not kind.lanes and kind.dtype.itemsize < 4 and kind.dtype is not dtypes.bool
        return f"(({kind.element}){text})" if is_promoted and op not in COMPARISONS else text

    def cast(self, scalar: str, new: Kind) -> str:
        return f"(({new.element}){scalar})"

    def chosen(self, kind: Kind, condition: str, yes: str, no: str) -> str:
        """One of two values, by a scalar condition."""
        return f"({condition} ? {yes} : {no})"

    def masked_access(self, kind: Kind, stores: bool) -> list[str]:
        """Lines that may do better than a branch for each lane of `p`, `mask` and `value`."""
        return []

    def effect(self, node: UOp, address: str) -> str | None:
        """The statement for a PREFETCH or a BARRIER, if the language has one."""
        return None

    def last_statement(self, end: UOp) -> str | None:
        """What a loop or a branch needs before its closing brace."""
        return None

    def helper(self, name: str, result: str, parameters: Iterable[str], *lines: str) -> str:
        body = "".join(f"{'' if line[0] == '#' else '  '}{line}\n" for line in lines)
        head = f"static inline {result} {name}({', '.join(parameters)})"
        self.declarations[f"{head} {{\n{body}}}"] = None
        return name

    # Statements and names.

    def _line(self, text: str) -> None:
        self._body.append("  " * self._depth + text)

    def _name(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def _stands_in_place(self, node: UOp, text: str) -> bool:
        users = self._users[node]
        if node.op is Ops.CHECK:
            return False
        is_name = text.isalnum() and node.op is not Ops.LOAD  # a loaded variable may change
        if not users or is_name or node.op in (Ops.CONST, Ops.VAR):
            return True
        user, *others = users
        is_loop = user.op is Ops.RANGE and not _only_once(user)
        repeats = is_loop or user.op in (Ops.SHUFFLE, Ops.CHECK)
        is_near = not others and self._stretch[user] == self._stretch[node]
        return is_near and not repeats and len(text) <= _LONGEST_INLINED

    def _named(self, node: UOp, text: str) -> str:
        name = self._name("v")
        kind = self.index_type(node) if node.dtype is dtypes.index else self.type(Kind.of(node))
        self._line(f"{kind} {name} = {bare(text)};")
        return name

    def _value(self, node: UOp, lanes: int) -> str:
        """The node's text, with a scalar repeated if `lanes` are wanted."""
        text = self._texts[node]
        if node.shape or not lanes:
            return text
        sign = "-" * (node.dtype is dtypes.bool)
        return self.vector(Kind(node.dtype, lanes), [sign + text])

    def _resized(self, vector: str, old: Kind, new: Kind) -> str:
        return vector if old.element == new.element else self.converted(vector, new)

    # Values.

    def _argument(self, node: UOp) -> str:
        slot = node.arg.name if node.op is Ops.VAR else node.arg.slot
        if not isinstance(slot, int):
            return str(slot)
        prefix = "n" if node.op is Ops.VAR else "data"
        name = self._name(f"{prefix}{slot}_").removesuffix("_0")
        self.argument(node, slot, name)
        return name

    def _binary(self, node: UOp) -> str:
        kind = Kind(node.src[0].dtype, lanes_of(node))
        if node.op is Ops.REM and kind.dtype.kind == "float":
            return self._function(node)
        # Both languages repeat a float by themselves.
        spreads = kind.dtype.kind == "float"
        a, b = (self._value(source, 0 if spreads else kind.lanes) for source in node.src)
        # An index may be spelled as an int, and a shift has the type of its left operand alone.
        deciding = node.src[:1] if node.op in (Ops.SHL, Ops.SHR) else node.src
        if node.dtype is dtypes.index and not fits_int(node) and all(map(fits_int, deciding)):
            a = f"(long){a}"
        if node.op in COMPARISONS:
            return self._compared(node.op, kind, a, b)
        return self.operation(node.op, kind, a, b)

    def _compared(self, op: Ops, kind: Kind, a: str, b: str) -> str:
        text = self.operation(op, kind, a, b)
        return self._resized(text, kind.mask, Kind(dtypes.bool, kind.lanes)) if kind.lanes else text

    def _filled(self, kind: Kind, scalar: str) -> str:
        return self.vector(kind, [scalar]) if kind.lanes else scalar

    def _is_nonzero(self, text: str, kind: Kind) -> str:
        return self._compared(Ops.CMPNE, kind, text, self._filled(kind, literal(0, kind.dtype)))

    def _negate(self, node: UOp) -> str:
        kind, text = Kind.of(node), self._texts[node.src[0]]
        if node.dtype.kind == "float":
            return f"(-{text})"
        if node.dtype is dtypes.bool:
            return text
        return self.operation(Ops.SUB, kind, self._filled(kind, "0"), text)

    def _function(self, node: UOp) -> str:
        kind = Kind.of(node)
        if node.dtype is dtypes.index and all(self.index_type(x) == "int" for x in node.src):
            kind = Kind(dtypes.int32)
        return self.function(node.op, kind, [self._value(x, kind.lanes) for x in node.src])

    def _where(self, node: UOp) -> str:
        kind, condition = Kind.of(node), self._texts[node.src[0]]
        yes, no = (self._value(source, kind.lanes) for source in node.src[1:])
        if node.src[0].shape:
            mask = self._resized(condition, Kind.of(node.src[0]), kind.mask)
            return self.selected(kind, mask, yes, no)
        if node.dtype is dtypes.index and (yes, no) == ("1", "0"):
            return condition
        return self.chosen(kind, condition, yes, no)

    def _convert(self, text: str, old: Kind, new: Kind) -> str:
        if new.dtype is dtypes.bool:
            return self._is_nonzero(text, old)
        if not new.lanes:
            return self.cast(text, new)
        return self._resized(f"(-{text})" if old.dtype is dtypes.bool else text, old, new)

    def _cast(self, node: UOp) -> str:
        old, new, text = Kind.of(node.src[0]), Kind.of(node), self._texts[node.src[0]]
        if node.op is Ops.CAST or dtypes.bool in (old.dtype, new.dtype):
            return self._convert(text, old, new)
        return text if old.element == new.element else self.reinterpreted(text, old, new)

    def _stack(self, node: UOp) -> str:
        sign = "-" * (node.dtype is dtypes.bool)
        return self.vector(Kind.of(node), [sign + self._texts[scalar] for scalar in node.src])

    def _lane(self, node: UOp) -> str:
        text = self.lane(self._texts[node.src[0]], node.arg)
        return f"(-{text})" if node.dtype is dtypes.bool else text

    def _shuffle(self, node: UOp) -> str:
        a, b = (self._texts[source] for source in node.src)
        return self.shuffled(Kind.of(node), a, b, lanes_of(node.src[0]), node.arg)

    def _check(self, node: UOp) -> str:
        kind, (index, size) = Kind.of(node), (self._texts[source] for source in node.src)
        parts = [self.lane(index, n) for n in range(kind.lanes)] or [index]
        inside = [f"(ulong){part} < (ulong){size}" for part in parts]
        self._line(f"if (!({' && '.join(inside)})) {self.report(size)};")
        safe = [f"{test} ? {part} : 0" for test, part in zip(inside, parts, strict=True)]
        return self.vector(kind, safe) if kind.lanes else safe[0]

    # Memory.

    def array(self, pointer: UOp, name: str) -> str:
        """The declaration of memory that is no argument."""
        if is_on_stack(pointer):
            return f"{Kind(pointer.dtype).stored.element} {name}[{capacity(pointer.shape) or 1}];"
        kind, offset = self.pointer_type(pointer), self.scratch_bytes
        self.scratch_bytes += scratch_bytes_of(pointer)
        return f"{kind}{name} = ({kind})(scratch + {offset});"

    def _pointer(self, node: UOp) -> None:
        if node.arg.space is AddrSpace.GLOBAL:
            self._texts[node] = self._argument(node)
        elif node not in self._in_variables:
            self._texts[node] = self._name("tile")
            self.entry.append(self.array(node, self._texts[node]))

    def _variable(self, access: UOp) -> str | None:
        pointer = access.src[0].pointer
        if pointer not in self._in_variables:
            return None
        if (key := (pointer, access.src[1].arg)) not in self._variables:
            name = self._variables[key] = self._name("acc")
            self.entry.append(f"{self.type(Kind(pointer.dtype, lanes_of(access)))} {name};")
        return self._variables[key]

    @staticmethod
    def _gate(access: UOp) -> UOp | None:
        position = 2 if access.op is Ops.LOAD else 3
        return access.src[position] if len(access.src) > position else None

    def _place(self, access: UOp) -> tuple[str, str]:
        return self._texts[access.src[0].pointer], self._texts[access.src[1]]

    def _lane_by_lane(self, access: UOp, kind: Kind, *value: str) -> str:
        """A gather, a scatter, or an access under a mask."""
        pointer, index, gate = access.src[0].pointer, access.src[1], self._gate(access)
        (memory, at), lanes = self._place(access), range(kind.lanes)
        space = self.pointer_type(pointer)
        parameters = {f"{space}p": memory if index.shape else f"{memory} + {at}"}
        name = f"{'store' if value else 'load'}_{self.type(kind)}_{space.split()[0].strip('_')}"
        if index.shape:
            parameters[f"{self.type(Kind.of(index))} at"] = at
            name += f"_at_{Kind.of(index).element}"
        if gate is not None:
            mask = self.type(Kind(dtypes.bool, kind.lanes))
            parameters[f"{mask} mask"] = self._value(gate, kind.lanes)
            name += "_masked"
        places = [f"p[{self.lane('at', n) if index.shape else n}]" for n in lanes]
        tests = ["" if gate is None else f"if ({self.lane('mask', n)}) " for n in lanes]
        lines = [] if index.shape else self.masked_access(kind, bool(value))
        if value:
            parameters[f"{self.type(kind)} value"] = value[0]
            lines += (f"{tests[n]}{places[n]} = {self.lane('value', n)};" for n in lanes)
        else:
            lines += [f"{self.type(kind)} value = {self.vector(kind, ['0'])};"]
            lines += (f"{tests[n]}{self.lane('value', n)} = {places[n]};" for n in lanes)
            lines += ["return value;"]
        result = "void" if value else self.type(kind)
        return call(self.helper(name, result, parameters, *lines), *parameters.values())

    def _load(self, node: UOp) -> str:
        if (variable := self._variable(node)) is not None:
            return variable
        kind, gate, (memory, at) = Kind.of(node).stored, self._gate(node), self._place(node)
        if node.src[1].shape or (gate is not None and gate.shape):
            text = self._lane_by_lane(node, kind)
        else:
            if kind.lanes:
                text = self.vector_load(node, kind, f"{memory} + {at}")
            else:
                text = f"{memory}[{bare(at)}]"
            if gate is not None:
                text = f"({self._texts[gate]} ? {text} : {self._filled(kind, '0')})"
        return self._is_nonzero(text, kind) if node.dtype is dtypes.bool else text

    def _store(self, node: UOp) -> None:
        kind, value, gate = Kind.of(node.src[2]), self._texts[node.src[2]], self._gate(node)
        if (variable := self._variable(node)) is not None:
            self._line(f"{variable} = {bare(value)};")
            return
        memory, at = self._place(node)
        if kind.dtype is dtypes.bool:
            kind, value = kind.stored, self._convert(value, kind, kind.stored)
        if node.src[1].shape or (gate is not None and gate.shape):
            self._line(f"{self._lane_by_lane(node, kind, value)};")
            return
        test = "" if gate is None else f"if ({bare(self._texts[gate])}) "
        if kind.lanes:
            self._line(f"{test}{self.vector_store(node, kind, f'{memory} + {at}', value)};")
        else:
            self._line(f"{test}{memory}[{bare(at)}] = {bare(value)};")

    def _effect(self, node: UOp) -> None:
        address = " + ".join(self._place(node)) if node.op is Ops.PREFETCH else ""
        if (statement := self.effect(node, address)) is not None:
            self._line(statement)

    # Loops.

    def _open_loop(self, node: UOp) -> None:
        end = self._texts[node.src[0]]
        if _only_once(node):
            self._line(f"if ({bare(end) if node.src[0].vmin >= 0 else f'{end} > 0'}) {{")
            self._texts[node] = "0"
        else:
            name = self._texts[node] = self._name("i")
            kind = self.index_type(node.src[0])
            self._line(f"for ({kind} {name} = 0; {name} < {end}; {name}++) {{")
        self._depth += 1

    def _close_loop(self, node: UOp) -> None:
        if (statement := self.last_statement(node)) is not None:
            self._line(statement)
        self._depth -= 1
        self._line("}")


_PRINTERS: dict[Ops, Callable[[Printer, UOp], str | None]] = {
    **dict.fromkeys(FUNCTIONS, Printer._function),
    **dict.fromkeys(OPERATORS, Printer._binary),
    **dict.fromkeys((Ops.CAST, Ops.BITCAST), Printer._cast),
    **dict.fromkeys((Ops.PREFETCH, Ops.BARRIER), Printer._effect),
    **dict.fromkeys((Ops.AFTER, Ops.VIEW, Ops.GROUP, Ops.SINK), lambda printer, node: None),
    Ops.CONST: lambda printer, node: literal(node.arg, node.dtype),
    Ops.EXPAND: lambda printer, node: printer._value(node.src[0], lanes_of(node)),
    Ops.IOTA: lambda printer, node: printer.vector(Kind.of(node), list(map(str, range(node.arg)))),
    Ops.VAR: Printer._argument,
    Ops.POINTER: Printer._pointer,
    Ops.NEG: Printer._negate,
    Ops.WHERE: Printer._where,
    Ops.CHECK: Printer._check,
    Ops.LOAD: Printer._load,
    Ops.STORE: Printer._store,
    Ops.RANGE: Printer._open_loop,
    Ops.END: Printer._close_loop,
    Ops.SHUFFLE: Printer._shuffle,
    Ops.STACK: Printer._stack,
    Ops.LANE: Printer._lane,
}
