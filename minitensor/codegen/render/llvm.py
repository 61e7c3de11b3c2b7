"""Prints a line of loop UOps as one LLVM IR function."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitensor.base.target import Target
from minitensor.codegen.loops.linearize import is_on_stack, scratch_bytes_of
from minitensor.dtype import AddrSpace, DType, dtypes, to_numpy
from minitensor.uop.kernel import Source
from minitensor.uop.node import Shape, UOp, capacity
from minitensor.uop.opcodes import Ops

# The instruction for floats, signed and unsigned integers. A name with @ is an intrinsic.
_BINARY = {
    Ops.ADD: ("fadd", "add", "add"),
    Ops.SUB: ("fsub", "sub", "sub"),
    Ops.MUL: ("fmul", "mul", "mul"),
    Ops.DIV: ("fdiv", "", ""),
    Ops.TRUNCDIV: ("", "sdiv", "udiv"),
    Ops.REM: ("frem", "srem", "urem"),
    Ops.AND: ("", "and", "and"),
    Ops.OR: ("", "or", "or"),
    Ops.XOR: ("", "xor", "xor"),
    Ops.SHL: ("", "shl", "shl"),
    Ops.SHR: ("", "ashr", "lshr"),
    Ops.MAX: ("@maximum", "@smax", "@umax"),
    Ops.MIN: ("@minimum", "@smin", "@umin"),
    Ops.CMPLT: ("fcmp olt", "icmp slt", "icmp ult"),
    Ops.CMPLE: ("fcmp ole", "icmp sle", "icmp ule"),
    Ops.CMPEQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Ops.CMPNE: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    Ops.SQRT: "sqrt",
    Ops.ABS: "fabs",
    Ops.FLOOR: "floor",
    Ops.ROUND: "rint",
    Ops.FMA: "fmuladd",
}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}
# A load whose gate is false reads from here.
_ZEROS = "@zeros = private constant [256 x i64] zeroinitializer, align 64"


def render(symbol: str, nodes: Sequence[UOp], target: Target) -> Source:
    printer = Printer()
    for node in nodes:
        printer.names[node] = PRINTERS[node.op](printer, node)
    parameters = "ptr %arguments, i64 %part, i64 %parts, ptr %scratch, ptr %status"
    head = f"define void @{symbol}({parameters}) nounwind {{"
    text = "\n".join([head, *printer.entry, *printer.body, "  ret void", "}\n"])
    return Source(symbol, text, tuple(sorted(printer.declarations)), printer.scratch_bytes)


def type_of(dtype: DType, shape: Shape = (), in_memory: bool = False) -> str:
    if dtype is dtypes.bool and not in_memory:
        name = "i1"
    elif dtype.kind == "float" and dtype.itemsize >= 4:
        name = "float" if dtype.itemsize == 4 else "double"
    else:
        name = f"i{8 * dtype.itemsize}"
    return f"<{shape[0]} x {name}>" if shape else name


def _suffix(kind: str) -> str:
    """A type as it stands in the name of an intrinsic."""
    lanes, _, scalar = kind.strip("<>").rpartition(" x ")
    return (f"v{lanes}" if lanes else "") + _SUFFIXES.get(scalar, scalar)


def _masked(access: str, kind: str, pointer: str) -> str:
    return f"masked.{access}.{_suffix(kind)}.{_suffix(pointer)}"


def _literal(value: Any, dtype: DType) -> str:
    if dtype.kind != "float":
        return str(value).lower()
    if dtype.itemsize < 4:
        return str(np.array(value, to_numpy(dtype)).view(f"u{dtype.itemsize}"))
    return f"0x{struct.unpack('<Q', struct.pack('<d', value))[0]:016X}"


def instruction_for(node: UOp) -> str:
    """For an op with two operands."""
    dtype = node.src[0].dtype
    # Only indices that are known not to be negative are divided as indices.
    is_unsigned = dtype is dtypes.index and node.op in (Ops.TRUNCDIV, Ops.REM)
    return _BINARY[node.op][2 if is_unsigned else {"float": 0, "int": 1}.get(dtype.kind, 2)]


class Printer:
    """Prints a function's body. `ptx.py` overrides what a GPU does differently."""

    scratch, status = "ptr %scratch", "ptr %status"

    def __init__(self) -> None:
        self._loops: dict[UOp, str] = {}  # their labels
        self.names: dict[UOp, str] = {}
        self.entry: list[str] = []
        self.body: list[str] = []
        self.declarations: set[str] = set()
        self.scratch_bytes = 0
        self._count = 0

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str, lines: list[str] | None = None) -> str:
        name = self._name("%v")
        (self.body if lines is None else lines).append(f"  {name} = {instruction}")
        return name

    def value(self, node: UOp, shape: Shape) -> str:
        """The node's name, with a scalar repeated if `shape` is a vector's."""
        name, scalar = self.names[node], type_of(node.dtype)
        if node.shape or not shape:
            return name
        if node.op is Ops.CONST:
            return f"splat ({scalar} {name})"
        kind = type_of(node.dtype, shape)
        first = self.emit(f"insertelement {kind} poison, {scalar} {name}, i64 0")
        lanes = f"<{shape[0]} x i32> zeroinitializer"
        return self.emit(f"shufflevector {kind} {first}, {kind} poison, {lanes}")

    def typed(self, node: UOp, shape: Shape | None = None) -> str:
        shape = node.shape if shape is None else shape
        return f"{type_of(node.dtype, shape)} {self.value(node, shape)}"

    def call(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Calls an intrinsic with (type, value) pairs."""
        kinds = ", ".join(kind for kind, _ in arguments)
        self.declarations.add(f"declare {result} @llvm.{name}({kinds})")
        text = f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.emit(text)
        self.body.append(f"  {text}")
        return ""

    def _intrinsic(self, name: str, node: UOp) -> str:
        kind = type_of(node.dtype, node.shape)
        operands = ((kind, self.value(source, node.shape)) for source in node.src)
        return self.call(f"{name}.{_suffix(kind)}", kind, *operands)

    def argument(self, slot: int, kind: str) -> str:
        address = self.emit(f"getelementptr i64, ptr %arguments, i64 {slot}", self.entry)
        return self.emit(f"load {kind}, ptr {address}", self.entry)

    def variable(self, node: UOp) -> str:
        name = node.arg.name
        return self.argument(name, "i64") if isinstance(name, int) else f"%{name}"

    def pointer(self, node: UOp) -> str:
        slot, shape, space = node.arg
        if space is AddrSpace.GLOBAL:
            return self.argument(slot, "ptr")
        if is_on_stack(node):
            element = type_of(node.dtype, in_memory=True)
            return self.emit(f"alloca [{capacity(shape)} x {element}], align 64", self.entry)
        offset = self.scratch_bytes
        self.scratch_bytes += scratch_bytes_of(node)
        return self.emit(f"getelementptr i8, {self.scratch}, i64 {offset}", self.entry)

    def binary(self, node: UOp) -> str:
        a, b = node.src
        name = instruction_for(node)
        if name.startswith("@"):
            return self._intrinsic(name[1:], node)
        return self.emit(f"{name} {self.typed(a, node.shape)}, {self.value(b, node.shape)}")

    def function(self, node: UOp) -> str:
        return self._intrinsic(_INTRINSICS[node.op], node)

    def dot2(self, node: UOp) -> str:
        lanes = capacity(node.shape)
        name = "aarch64.neon.bfdot.v4f32.v8bf16" if lanes == 4 else "x86.avx512bf16.dpbf16ps.512"
        halves = f"<{2 * lanes} x bfloat>"
        a, b = ((halves, self.emit(f"bitcast {self.typed(x)} to {halves}")) for x in node.src[:2])
        kind = type_of(node.dtype, node.shape)
        return self.call(name, kind, (kind, self.names[node.src[2]]), a, b)

    def dot4(self, node: UOp) -> str:
        lanes, kind = capacity(node.shape), type_of(node.dtype, node.shape)
        total, *words = (self.value(source, node.shape) for source in node.src)
        octets, halves = type_of(dtypes.int8, (4 * lanes,)), type_of(dtypes.int16, (2 * lanes,))
        views = [(octets, self.emit(f"bitcast {kind} {word} to {octets}")) for word in words]
        if node.arg.accumulator is dtypes.int32:
            name, operands = f"x86.avx512.vpdpbusd.{32 * lanes}", [(kind, x) for x in words]
            if node.arg.is_signed:
                name, operands = "aarch64.neon.sdot.v4i32.v16i8", views
            for a, b in zip(operands[::2], operands[1::2], strict=True):
                total = self.call(name, kind, (kind, total), a, b)
            return total
        name = "x86.avx512.{}.512" if lanes == 16 else "x86.avx2.{}"
        pairs, quads = ("pmaddubs.w", "pmaddw.d") if lanes == 16 else ("pmadd.ub.sw", "pmadd.wd")
        sums = ""
        for a_bytes, b_bytes in zip(views[::2], views[1::2], strict=True):
            products = self.call(name.format(pairs), halves, a_bytes, b_bytes)
            sums = self.emit(f"add {halves} {sums}, {products}") if sums else products
        wide = self.call(name.format(quads), kind, (halves, sums), (halves, "splat (i16 1)"))
        return self.emit(f"add {kind} {total}, {wide}")

    def negate(self, node: UOp) -> str:
        if node.dtype.kind == "float":
            return self.emit(f"fneg {self.typed(node.src[0])}")
        kind = type_of(node.dtype, node.shape)
        return self.emit(f"sub {kind} zeroinitializer, {self.names[node.src[0]]}")

    def select(self, node: UOp) -> str:
        condition, yes, no = node.src
        choices = f"{self.typed(yes, node.shape)}, {self.typed(no, node.shape)}"
        return self.emit(f"select {self.typed(condition)}, {choices}")

    def cast(self, node: UOp) -> str:
        source = node.src[0]
        old, new, kind = source.dtype, node.dtype, type_of(node.dtype, node.shape)
        if type_of(old) == type_of(new):
            return self.names[source]
        if node.op is Ops.BITCAST:
            return self.emit(f"bitcast {self.typed(source)} to {kind}")
        if old is dtypes.float16:  # only where the target widens it
            halves = type_of(old, node.shape).replace("i16", "half")
            bits = self.emit(f"bitcast {self.typed(source)} to {halves}")
            return self.emit(f"fpext {halves} {bits} to {kind}")
        if new is dtypes.bool:
            test = "fcmp une" if old.kind == "float" else "icmp ne"
            return self.emit(f"{test} {self.typed(source)}, zeroinitializer")
        if old.kind == "float" and new.kind != "float":
            name = "fptoui" if new is dtypes.uint64 else "fptosi"
            whole = self.emit(f"{name} {self.typed(source)} to {kind}")
            return self.emit(f"freeze {kind} {whole}")
        if old.kind == "float":
            name = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif new.kind == "float":
            name = "sitofp" if old.kind == "int" else "uitofp"
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "int" else "zext"
        return self.emit(f"{name} {self.typed(source)} to {kind}")

    def only_if(self, condition: str, instruction: str) -> None:
        label = self._name("if")
        self.body += [
            f"  br i1 {condition}, label %{label}.then, label %{label}.done",
            f"{label}.then:",
            f"  {instruction}",
            f"  br label %{label}.done",
            f"{label}.done:",
        ]

    def check(self, node: UOp) -> str:
        index, size = node.src
        mask = type_of(dtypes.bool, node.shape)
        bad = self.emit(f"icmp uge {self.typed(index, node.shape)}, {self.value(size, node.shape)}")
        anywhere = bad
        if node.shape:
            anywhere = self.call(f"vector.reduce.or.{_suffix(mask)}", "i1", (mask, bad))
        self.only_if(anywhere, f"store {self.typed(size)}, {self.status}")
        zero = f"{type_of(node.dtype, node.shape)} zeroinitializer"
        return self.emit(f"select {mask} {bad}, {zero}, {self.typed(index, node.shape)}")

    def _address(self, node: UOp) -> tuple[str, str]:
        """The type and name of the address, or of a vector of them, that a node accesses."""
        memory, index = node.src[:2]
        element = type_of(memory.dtype, in_memory=True)
        name = self.names[memory]
        for term in self.terms_of(index):
            name = self.emit(f"getelementptr {element}, ptr {name}, {self.typed(term)}")
        return f"<{index.shape[0]} x ptr>" if index.shape else "ptr", name

    def terms_of(self, index: UOp) -> list[UOp]:
        """An index as what the outer loops add, what the innermost adds, and a constant.

        The first then goes into a pointer before the loop, and the others into an addressing mode.
        """
        terms: list[UOp] = []
        while index.op is Ops.ADD and index.dtype is dtypes.index and not index.shape:
            if any(term.op is not Ops.CONST for term in terms):
                break
            index, last = index.src
            terms.insert(0, last)
        return [index, *terms]

    def load(self, node: UOp) -> str:
        kind, size = type_of(node.dtype, node.shape, in_memory=True), node.dtype.itemsize
        pointer, address = self._address(node)
        gate = node.src[2] if len(node.src) > 2 else None
        if pointer != "ptr" or (gate is not None and gate.shape):
            mask = type_of(dtypes.bool, node.shape)
            name = _masked("load" if pointer == "ptr" else "gather", kind, pointer)
            lanes = "splat (i1 true)" if gate is None else self.value(gate, node.shape)
            place = (pointer, address), ("i32", str(size)), (mask, lanes)
            value = self.call(name, kind, *place, (kind, "zeroinitializer"))
        else:
            if gate is not None:
                self.declarations.add(_ZEROS)
                address = self.emit(f"select {self.typed(gate)}, ptr {address}, ptr @zeros")
            value = self.emit(f"load {kind}, ptr {address}, align {size}")
        return self.from_memory(node, value)

    def from_memory(self, node: UOp, value: str) -> str:
        """A bool is a byte there."""
        if node.dtype is not dtypes.bool:
            return value
        return self.emit(
            f"icmp ne {type_of(node.dtype, node.shape, True)} {value}, zeroinitializer"
        )

    def for_memory(self, node: UOp) -> str:
        if node.dtype is not dtypes.bool:
            return self.names[node]
        return self.emit(f"zext {self.typed(node)} to {type_of(node.dtype, node.shape, True)}")

    def store(self, node: UOp) -> str:
        data = node.src[2]
        kind, size = type_of(data.dtype, data.shape, in_memory=True), data.dtype.itemsize
        pointer, address = self._address(node)
        value = self.for_memory(data)
        if pointer == "ptr" and len(node.src) == 3:
            self.body.append(f"  store {kind} {value}, ptr {address}, align {size}")
            return ""
        name = _masked("store" if pointer == "ptr" else "scatter", kind, pointer)
        lanes = self.value(node.src[3], data.shape) if len(node.src) > 3 else "splat (i1 true)"
        place = (pointer, address), ("i32", str(size)), (type_of(dtypes.bool, data.shape), lanes)
        return self.call(name, "void", (kind, value), *place)

    def prefetch(self, node: UOp) -> str:
        hints = (("i32", str(n)) for n in (int(node.arg), 3, 1))  # writes, stays near, is data
        return self.call("prefetch.p0", "void", self._address(node), *hints)

    def bound_of(self, counter: UOp) -> tuple[str, str]:
        """The type that a loop counts in, and its end."""
        return "i64", self.names[counter.src[0]]

    def open_loop(self, node: UOp) -> str:
        label = self._loops[node] = self._name("loop")
        kind, end = self.bound_of(node)
        runs = self.emit(f"icmp sgt {kind} {end}, 0")
        self.body += [
            f"  br label %{label}.entry",
            f"{label}.entry:",
            f"  br i1 {runs}, label %{label}.body, label %{label}.exit",
            f"{label}.body:",
            f"  %{label} = phi {kind} [0, %{label}.entry], [%{label}.next, %{label}.latch]",
        ]
        return f"%{label}"

    def close_loop(self, node: UOp) -> str:
        counter = node.src[1]
        label, (kind, end) = self._loops[counter], self.bound_of(counter)
        self.body += [f"  br label %{label}.latch", f"{label}.latch:"]
        self.body.append(f"  %{label}.next = add nuw nsw {kind} %{label}, 1")
        again = "false"
        if counter.src[0].vmax > 1:
            again = self.emit(f"icmp slt {kind} %{label}.next, {end}")
        self.body += [
            f"  br i1 {again}, label %{label}.body, label %{label}.exit",
            f"{label}.exit:",
        ]
        return ""

    def shuffle(self, node: UOp) -> str:
        lanes = f"<{len(node.arg)} x i32> <{', '.join(f'i32 {n}' for n in node.arg)}>"
        a, b = map(self.typed, node.src)
        return self.emit(f"shufflevector {a}, {b}, {lanes}")

    def stack(self, node: UOp) -> str:
        vector, kind = "poison", type_of(node.dtype, node.shape)
        for position, scalar in enumerate(node.src):
            element = self.typed(scalar)
            vector = self.emit(f"insertelement {kind} {vector}, {element}, i64 {position}")
        return vector


def _iota(printer: Printer, node: UOp) -> str:
    return f"<{', '.join(f'{type_of(node.dtype)} {n}' for n in range(node.arg))}>"


PRINTERS: dict[Ops, Callable[[Printer, UOp], str]] = {
    **dict.fromkeys(_BINARY, Printer.binary),
    **dict.fromkeys(_INTRINSICS, Printer.function),
    **dict.fromkeys((Ops.CAST, Ops.BITCAST), Printer.cast),
    **dict.fromkeys((Ops.AFTER, Ops.VIEW), lambda printer, node: printer.names[node.src[0]]),
    **dict.fromkeys((Ops.GROUP, Ops.SINK), lambda printer, node: ""),
    Ops.CONST: lambda printer, node: _literal(node.arg, node.dtype),
    Ops.EXPAND: lambda printer, node: printer.value(node.src[0], node.shape),
    Ops.LANE: lambda p, node: p.emit(f"extractelement {p.typed(node.src[0])}, i64 {node.arg}"),
    Ops.IOTA: _iota,
    Ops.VAR: Printer.variable,
    Ops.POINTER: Printer.pointer,
    Ops.DOT2: Printer.dot2,
    Ops.DOT4: Printer.dot4,
    Ops.NEG: Printer.negate,
    Ops.WHERE: Printer.select,
    Ops.CHECK: Printer.check,
    Ops.LOAD: Printer.load,
    Ops.STORE: Printer.store,
    Ops.PREFETCH: Printer.prefetch,
    Ops.RANGE: Printer.open_loop,
    Ops.END: Printer.close_loop,
    Ops.SHUFFLE: Printer.shuffle,
    Ops.STACK: Printer.stack,
}
