"""Prints a line of loop UOps as a kernel in LLVM IR for NVIDIA GPUs, which LLVM turns into PTX.

Every parameter has 8 bytes: the buffers and the variables that the kernel uses, then scratch
memory, the status and the number of parts. The grid has one axis. A part is a block if the kernel
has work-items, and otherwise a thread.

Instructions that only GPUs have are printed as inline assembly. Their intrinsics change from one
LLVM to the next, and one that LLVM does not know ends the process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from minitensor.base.target import Target
from minitensor.codegen.loops.linearize import (
    alignment,
    fits_int,
    interface_of,
    is_on_stack,
    shared_memory,
)
from minitensor.codegen.render import llvm
from minitensor.codegen.render.llvm import type_of
from minitensor.dtype import AddrSpace, dtypes
from minitensor.uop.kernel import Source
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Fence, Ops
from minitensor.uop.opinfo import COMPARISONS

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_WIDEST_ACCESS = 16  # bytes. Every buffer is aligned to this
_ZEROS = "@zeros = internal addrspace(1) global [32 x i64] zeroinitializer, align 16"
# The swizzle of a matrix in shared memory repeats every 1,024 bytes, counted from address zero.
_SHARED_MEMORY = "@shared = external addrspace(3) global [0 x i8], align 1024"
_HALVES = {dtypes.bfloat16: ("bfloat", "bf16"), dtypes.float16: ("half", "f16")}
_CONSTRAINTS = {"i32": "r", "float": "f", "i64": "l", _GLOBAL: "l"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # by the bytes in a row
_INDEX_ARITHMETIC = COMPARISONS | {
    *(Ops.ADD, Ops.MUL, Ops.TRUNCDIV, Ops.REM, Ops.MAX, Ops.MIN, Ops.XOR, Ops.WHERE)
}
_FENCES = {
    Fence.COMMIT_COPIES: "cp.async.commit_group;",
    Fence.AWAIT_COPIES: "cp.async.wait_group {};",
    Fence.PUBLISH: "fence.proxy.async.shared::cta;",
    Fence.BEGIN_PRODUCTS: "wgmma.fence.sync.aligned;",
    Fence.COMMIT_PRODUCTS: "wgmma.commit_group.sync.aligned;",
    Fence.AWAIT_PRODUCTS: "wgmma.wait_group.sync.aligned {};",
}

Typed = tuple[str, str]  # a type and a value


def render(symbol: str, nodes: Sequence[UOp], target: Target) -> Source:
    printer, interface = _Printer(nodes), interface_of(nodes)
    for node in nodes:
        printer.print(node)
    parameters = [f"{_GLOBAL} %argument{slot}" for slot in interface.buffers]
    parameters += [f"i64 %argument{slot}" for slot in interface.variables]
    parameters += [f"{_GLOBAL} %all_scratch", f"{_GLOBAL} %status", "i64 %parts"]
    bound = f' "nvvm.maxntid"="{interface.group_size}"' if interface.group_size else ""
    if any(node.op is Ops.ASYNC_COPY for node in nodes):
        # Its pipeline hides latency, so ptxas must not spill for the sake of one more block.
        bound += ' "nvvm.minctasm"="1"'
    head = f"define ptx_kernel void @{symbol}({', '.join(parameters)}) nounwind{bound} {{"
    start = printer.start(is_group=bool(interface.group_size))
    text = "\n".join([head, *start, *printer.body, "  ret void", "}\n"])
    return Source(symbol, text, tuple(sorted(printer.declarations)), printer.scratch_bytes)


def _is_short(node: UOp) -> bool:
    return node.dtype is dtypes.index and fits_int(node)


def _space(pointer: UOp) -> str:
    if pointer.arg.space is AddrSpace.SHARED:
        return _SHARED
    return "ptr" if is_on_stack(pointer) else _GLOBAL


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"


class _Printer(llvm.Printer):
    scratch, status = f"{_GLOBAL} %scratch", f"{_GLOBAL} %status"

    def __init__(self, nodes: Sequence[UOp]) -> None:
        super().__init__()
        self._offsets = shared_memory(nodes)[0]
        # A GPU takes several steps for 64-bit arithmetic, so an index that fits has 32 bits too.
        self._short: dict[UOp, str] = {}

    def start(self, is_group: bool) -> list[str]:
        """The lines before the body, which is printed first because it decides the scratch."""
        lines = []
        for name, register in (("block", "ctaid"), ("item", "tid"), ("size", "ntid")):
            function = f"i32 @llvm.nvvm.read.ptx.sreg.{register}.x()"
            self.declarations.add(f"declare {function}")
            lines += [f"%{name}32 = call {function}", f"%{name} = zext i32 %{name}32 to i64"]
        if is_group:
            lines += ["%part = add i64 %block, 0"]
        else:
            lines += ["%first = mul i64 %block, %size", "%part = add i64 %first, %item"]
        lines += [
            f"%own = mul i64 %part, {self.scratch_bytes}",
            f"%scratch = getelementptr i8, {_GLOBAL} %all_scratch, i64 %own",
        ]
        lines = [f"  {line}" for line in lines] + self.entry
        if not is_group:
            lines += ["  %works = icmp slt i64 %part, %parts"]
            lines += ["  br i1 %works, label %work, label %idle", "idle:", "  ret void", "work:"]
        return lines

    def print(self, node: UOp) -> None:
        indices = [x for x in (node, *node.src) if x.dtype is dtypes.index]
        if node.op in _INDEX_ARITHMETIC and indices and all(map(fits_int, indices)):
            self.names[node] = self._in_32_bits(node)
            return
        self.names[node] = name = _PRINTERS[node.op](self, node)
        if _is_short(node) and node not in self._short:
            is_constant = node.op is Ops.CONST
            self._short[node] = name if is_constant else self.emit(f"trunc i64 {name} to i32")

    def _in_32_bits(self, node: UOp) -> str:
        a, b = (self._short[source] for source in node.src[-2:])
        if node.op is Ops.WHERE:
            result = self.emit(f"select {self.typed(node.src[0])}, i32 {a}, i32 {b}")
        elif (name := llvm.instruction_for(node)).startswith("@"):
            result = self.call(f"{name[1:]}.i32", "i32", ("i32", a), ("i32", b))
        else:
            result = self.emit(f"{name}{' nsw' * (node.op in (Ops.ADD, Ops.MUL))} i32 {a}, {b}")
        return result if node.op in COMPARISONS else self._lengthened(node, result)

    def _lengthened(self, index: UOp, short: str) -> str:
        self._short[index] = short
        return self.emit(f"sext i32 {short} to i64")

    def _index(self, index: UOp) -> Typed:
        return ("i32", self._short[index]) if index in self._short else ("i64", self.names[index])

    def bound_of(self, counter: UOp) -> Typed:
        return self._index(counter.src[0])

    def open_loop(self, node: UOp) -> str:
        name = super().open_loop(node)
        return self._lengthened(node, name) if node.src[0] in self._short else name

    def assembly(
        self, text: str, results: Sequence[str], *operands: Typed, ties: int = 0, pure: bool = False
    ) -> list[str]:
        """Results are numbered before operands. The last `ties` operands are updated in place."""
        given = [_CONSTRAINTS[kind] for kind, _ in operands[: len(operands) - ties]]
        constraints = [*(f"={_CONSTRAINTS[x]}" for x in results), *given, *map(str, range(ties))]
        kind = f"{{{', '.join(results)}}}" if len(results) > 1 else (*results, "void")[0]
        constraints += ["~{memory}"] * (not pure)
        head = f'call {kind} asm {"sideeffect " * (not pure)}"{text}", "{",".join(constraints)}"'
        call = f"{head}({', '.join(map(' '.join, operands))}) convergent nounwind"
        call += " memory(none)" * pure
        if not results:
            self.body.append(f"  {call}")
            return []
        whole = self.emit(call)
        if len(results) == 1:
            return [whole]
        return [self.emit(f"extractvalue {kind} {whole}, {n}") for n in range(len(results))]

    def _lanes(self, kind: str, name: str) -> list[Typed]:
        count, _, scalar = kind.strip("<>").partition(" x ")
        if not scalar:
            return [(kind, name)]
        lanes = range(int(count))
        return [(scalar, self.emit(f"extractelement {kind} {name}, i64 {n}")) for n in lanes]

    def _joined(self, scalar: str, lanes: Sequence[str]) -> str:
        vector, kind = "poison", f"<{len(lanes)} x {scalar}>"
        for position, lane in enumerate(lanes):
            vector = self.emit(f"insertelement {kind} {vector}, {scalar} {lane}, i64 {position}")
        return vector

    def _words(self, node: UOp) -> list[Typed]:
        """A value as the registers that an instruction takes."""
        if node.dtype not in _HALVES:
            return self._lanes(type_of(node.dtype, node.shape), self.names[node])
        kind = f"<{capacity(node.shape) // 2} x i32>"
        return self._lanes(kind, self.emit(f"bitcast {self.typed(node)} to {kind}"))

    def _from_words(self, node: UOp, words: Sequence[str]) -> str:
        if node.dtype not in _HALVES:
            return self._joined(type_of(node.dtype), words)
        whole = f"<{len(words)} x i32> {self._joined('i32', words)}"
        return self.emit(f"bitcast {whole} to {type_of(node.dtype, node.shape)}")

    # Arguments and memory.

    def argument(self, slot: int, kind: str) -> str:
        return f"%argument{slot}"

    def pointer(self, node: UOp) -> str:
        if node.arg.space is not AddrSpace.SHARED:
            return super().pointer(node)
        self.declarations.add(_SHARED_MEMORY)
        offset = self._offsets[node.arg.slot]
        return self.emit(f"getelementptr i8, {_SHARED} @shared, i64 {offset}", self.entry)

    def _place(self, memory: UOp, index: UOp) -> Typed:
        """The address of an element. A constant is added last, where the instruction has room."""
        splits = index.op is Ops.ADD and index.src[1].op is Ops.CONST
        place = _space(memory.pointer), self.names[memory]
        for term in index.src if splits else (index,):
            place = self._moved(place, memory, self._index(term))
        return place

    def _moved(self, place: Typed, memory: UOp, by: Typed) -> Typed:
        element = type_of(memory.dtype, in_memory=True)
        return place[0], self.emit(f"getelementptr {element}, {' '.join(place)}, {' '.join(by)}")

    def terms_of(self, index: UOp) -> list[UOp]:
        """A pointer for each access would take two registers."""
        return [index]

    def _shared_address(self, memory: UOp, index: UOp) -> Typed:
        return "i32", self.emit(f"ptrtoint {' '.join(self._place(memory, index))} to i32")

    def _pieces(self, access: UOp, data: UOp, gate: UOp | None) -> Iterator[tuple[Typed, str, int]]:
        """The address, gate and alignment of a whole access, or of each lane if they differ."""
        memory, index, size = *access.src[:2], data.dtype.itemsize
        if not index.shape and (gate is None or not gate.shape):
            aligned = min(_WIDEST_ACCESS, size * alignment(index))
            yield self._place(memory, index), "" if gate is None else self.names[gate], aligned
            return
        if index.shape:
            first = _space(memory.pointer), self.names[memory]
            steps = self._lanes(type_of(index.dtype, index.shape), self.names[index])
        else:
            first = self._place(memory, index)
            steps = [("i32", str(n)) for n in range(capacity(data.shape))]
        gates = [("", "")] * len(steps)
        if gate is not None:
            gates = self._lanes(type_of(gate.dtype, data.shape), self.value(gate, data.shape))
        for step, (_, is_open) in zip(steps, gates, strict=True):
            yield self._moved(first, memory, step), is_open, size

    def load(self, node: UOp) -> str:
        pieces = list(self._pieces(node, node, node.src[2] if len(node.src) > 2 else None))
        whole, values = type_of(node.dtype, node.shape, in_memory=True), []
        kind = whole if len(pieces) == 1 else type_of(node.dtype, in_memory=True)
        for (space, address), gate, aligned in pieces:
            # Without a branch, so that many loads can be under way at once.
            if gate:
                self.declarations.add(_ZEROS)
                safe = "@zeros" if space == _GLOBAL else self.names[node.src[0]]
                address = self.emit(f"select i1 {gate}, {space} {address}, {space} {safe}")
            value = self.emit(f"load {kind}, {space} {address}, align {aligned}")
            if gate and space != _GLOBAL:
                value = self.emit(f"select i1 {gate}, {kind} {value}, {kind} zeroinitializer")
            values.append(value)
        return self.from_memory(node, values[0] if kind == whole else self._joined(kind, values))

    def store(self, node: UOp) -> str:
        data = node.src[2]
        pieces = list(self._pieces(node, data, node.src[3] if len(node.src) > 3 else None))
        whole = type_of(data.dtype, data.shape, in_memory=True), self.for_memory(data)
        values = [whole] if len(pieces) == 1 else self._lanes(*whole)
        for (place, gate, aligned), value in zip(pieces, values, strict=True):
            line = f"store {' '.join(value)}, {' '.join(place)}, align {aligned}"
            if gate:
                self.only_if(gate, line)
            else:
                self.body.append(f"  {line}")
        return ""

    # Arithmetic.

    def cast(self, node: UOp) -> str:
        source = node.src[0]
        half = node.dtype if node.dtype in _HALVES else source.dtype
        if node.op is Ops.BITCAST or half not in _HALVES:
            return super().cast(node)
        bits = type_of(half, node.shape)
        real, wide = bits.replace("i16", _HALVES[half][0]), type_of(dtypes.float32, node.shape)
        if half is node.dtype:
            rounded = self.emit(f"fptrunc {self.typed(source)} to {real}")
            return self.emit(f"bitcast {real} {rounded} to {bits}")
        narrow = self.emit(f"bitcast {self.typed(source)} to {real}")
        return self.emit(f"fpext {real} {narrow} to {wide}")

    def exp2(self, node: UOp) -> str:
        lanes = [
            self.assembly("ex2.approx.ftz.f32 $0, $1;", ["float"], lane, pure=True)[0]
            for lane in self._words(node.src[0])
        ]
        return self._from_words(node, lanes) if node.shape else lanes[0]

    # Work-items together.

    def barrier(self, node: UOp) -> str:
        self.assembly("bar.sync 0;", [])
        return ""

    def fence(self, node: UOp) -> str:
        self.assembly(_FENCES[node.arg.kind].format(node.arg.unfinished), [])
        return ""

    def butterfly(self, node: UOp) -> str:
        text = f"shfl.sync.bfly.b32 $0, $1, {node.arg}, 31, 0xffffffff;"
        return self.assembly(text, ["i32"], ("i32", self.names[node.src[0]]))[0]

    def async_copy(self, node: UOp) -> str:
        itemsize, count = node.src[0].dtype.itemsize, node.src[4]
        size = node.arg * itemsize
        operands = [self._shared_address(*node.src[:2]), self._place(*node.src[2:4])]
        if count.vmin < node.arg:
            operands.append(("i32", self.emit(f"mul i32 {self._short[count]}, {itemsize}")))
        cache = "cg" if size == _WIDEST_ACCESS else "ca"
        text = f"cp.async.{cache}.shared.global [$0], [$1], {size}{', $2' * (len(operands) > 2)};"
        self.assembly(text, [], *operands)
        return ""

    def load_matrices(self, node: UOp) -> str:
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * node.arg}.shared.b16"
        address = self._shared_address(*node.src[:2])
        words = self.assembly(f"{name} {_registers(0, 4)}, [$4];", ["i32"] * 4, address)
        return self._from_words(node, words)

    def matrix(self, node: UOp) -> str:
        """The 64-bit descriptor. Its addresses and strides count 16 bytes."""
        layout = node.arg
        start = self.emit(f"lshr {' '.join(self._shared_address(*node.src[:2]))}, 4")
        # The address has 14 bits, which is enough for all shared memory.
        low = self.emit(f"or i32 {start}, {layout.panel_bytes >> 4 << 16}")
        high = (8 * layout.row_bytes >> 4) | _SWIZZLE_MODES[layout.row_bytes] << 30
        return self.emit(f"bitcast <2 x i32> {self._joined('i32', [low, str(high)])} to i64")

    def mma(self, node: UOp) -> str:
        (a, b), dot = node.src[:2], node.arg
        left, right, sums = map(self._words, node.src[:3])
        name, count = _HALVES[dot.operand][1], len(sums)
        first, second = (
            f"${at}" if x.op is Ops.MATRIX else _registers(at, len(words))
            for x, words, at in ((a, left, count), (b, right, count + len(left)))
        )
        operands = f"{_registers(0, count)}, {first}, {second}"
        if dot.reads_shared:
            turns = "".join(f", {int(x.arg.transposed)}" for x in (a, b) if x.op is Ops.MATRIX)
            shape = f"m{dot.m}n{count * dot.items // dot.m}k{dot.k}"
            text = f"wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{name} {operands}, 1, 1, 1"
            text += turns
        else:
            text = f"mma.sync.aligned.m{dot.m}n{dot.n}k{dot.k}.row.col.f32.{name}.{name}.f32 "
            text += f"{operands}, {_registers(0, count)}"
        given = *left, *right, *sums
        results = self.assembly(f"{text};", ["float"] * count, *given, ties=count)
        return self._from_words(node, results)

    def pinned(self, node: UOp) -> str:
        words = self._words(node.src[0])
        kinds = [kind for kind, _ in words]
        return self._from_words(node, self.assembly("", kinds, *words, ties=len(words)))


_PRINTERS: dict[Ops, Callable[[_Printer, UOp], str]] = {
    **llvm.PRINTERS,
    **dict.fromkeys((Ops.CAST, Ops.BITCAST), _Printer.cast),
    Ops.POINTER: _Printer.pointer,
    Ops.LOAD: _Printer.load,
    Ops.STORE: _Printer.store,
    Ops.RANGE: _Printer.open_loop,
    Ops.EXP2_FAST: _Printer.exp2,
    Ops.BARRIER: _Printer.barrier,
    Ops.FENCE: _Printer.fence,
    Ops.BUTTERFLY: _Printer.butterfly,
    Ops.ASYNC_COPY: _Printer.async_copy,
    Ops.LOAD_MATRICES: _Printer.load_matrices,
    Ops.MATRIX: _Printer.matrix,
    Ops.MMA: _Printer.mma,
    Ops.PINNED: _Printer.pinned,
}
