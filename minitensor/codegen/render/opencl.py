"""The OpenCL renderer: prints a kernel's loops as OpenCL C 1.2, for the `CL` back end.

`clike.py` prints the statements. This module adds address spaces, barriers, OpenCL's vector types
and the ways round some drivers' faults:

    LOAD(data1, i), on 4 lanes of float32      becomes      float4 v0 = vload4(0, data1 + i0);

A kernel's arguments are its buffers, its variables, scratch memory, and the status buffer in which
it reports a bad index or a loop that the driver cut short.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minitensor.base.target import Target
from minitensor.codegen.loops.linearize import alignment, fits_int, interface_of, is_on_stack
from minitensor.codegen.render.c_syntax import FUNCTIONS, Kind, bare, call
from minitensor.codegen.render.clike import Printer
from minitensor.dtype import AddrSpace, dtypes, integer_of
from minitensor.helpers import ceildiv
from minitensor.uop.kernel import Source
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops

_WRAPPING = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.SHL)
# A compiler cannot know this value, so it cannot rewrite an expression that has it into a form
# which it gets wrong.
_HIDDEN_ZERO = "get_global_id(1)"
# A work-item of llvmpipe has one budget for all its loops. Once that is spent, each loop ends
# after its first round. This one takes two, which the compiler cannot know.
_REPORT_CUT_LOOPS = (
    "int rounds = 0;",
    "for (size_t i = 0; i <= get_global_size(1); i++) rounds = rounds * 3 + 1;",
    "if (rounds != 4) status[1] = 1;",
)


class Dialect(NamedTuple):
    """What kernels are printed differently for, on some devices."""

    has_fma: bool = False  # whether fma() is one instruction
    cuts_loops: bool = False  # whether the driver silently ends long loops
    selects_bytes: bool = True  # whether its compiler survives ?: on 8-bit integers
    keeps_signs: bool = True  # Mesa 22 compares `(long)an_int` with a constant as if unsigned


_PLAIN = Dialect()


def render(symbol: str, nodes: Sequence[UOp], target: Target, dialect: Dialect = _PLAIN) -> Source:
    printer, interface = _OpenCL(nodes, target, dialect), interface_of(nodes)
    body = printer.body()
    if dialect.cuts_loops and any(x.op is Ops.RANGE and x.vmax > 0 for x in nodes):
        body += (f"  {line}" for line in _REPORT_CUT_LOOPS)
    parameters = [printer.parameters[slot] for slot in (*interface.buffers, *interface.variables)]
    parameters += ["__global char *scratch", "__global int *status"]
    if interface.group_size:
        first = ["int part = get_group_id(0), item = get_local_id(0);"]
    else:
        first = ["int part = get_global_id(0), parts = get_global_size(0);"]
        first += [f"scratch += part * {printer.scratch_bytes}l;"] * bool(printer.scratch_bytes)
    size = interface.group_size or int(not target.group_size)
    attribute = f"__attribute__((reqd_work_group_size({size}, 1, 1)))\n" if size else ""
    head = f"{attribute}__kernel void {symbol}({', '.join(parameters)}) {{"
    declarations = ("#pragma OPENCL FP_CONTRACT OFF", *printer.declarations)
    lines = [head, *(f"  {line}" for line in first), *body, "}\n"]
    return Source(symbol, "\n".join(lines), declarations, printer.scratch_bytes)


class _OpenCL(Printer):
    def __init__(self, nodes: Sequence[UOp], target: Target, dialect: Dialect) -> None:
        super().__init__(nodes)
        self._target, self._dialect = target, dialect
        self._slots: dict[int, str] = {}  # of local memory: pointers of several dtypes share one
        self.parameters: dict[int, str] = {}

    def type(self, kind: Kind) -> str:
        return f"{kind.element}{kind.lanes or ''}"

    def index_type(self, index: UOp) -> str:
        # A GPU does 64-bit arithmetic in several steps.
        return "int" if self._target.group_size and fits_int(index) else "long"

    def pointer_type(self, pointer: UOp) -> str:
        space = "__private" if is_on_stack(pointer) else "__global"
        space = "__local" if pointer.arg.space is AddrSpace.SHARED else space
        return f"{space} {super().pointer_type(pointer)}"

    def array(self, pointer: UOp, name: str) -> str:
        if pointer.arg.space is not AddrSpace.SHARED:
            return super().array(pointer, name)
        slot, kind = pointer.arg.slot, self.pointer_type(pointer)
        if (first := self._slots.setdefault(slot, name)) != name:
            return f"{kind}{name} = ({kind}){first};"
        alike = (x for x in self._nodes if x.op is Ops.POINTER and x.arg[::2] == pointer.arg[::2])
        size = max(capacity(x.shape) * x.dtype.itemsize for x in alike)
        element, length = Kind(pointer.dtype).stored.element, ceildiv(size, pointer.dtype.itemsize)
        aligned = f"__attribute__((aligned({self._target.vector_bytes})))"
        return f"__local {element} {name}[{length}] {aligned};"

    def vector(self, kind: Kind, items: Sequence[str]) -> str:
        return f"(({self.type(kind)})({', '.join(map(bare, items))}))"

    def lane(self, vector: str, position: int) -> str:
        return f"{vector}.s{position:x}"

    def shuffled(self, kind: Kind, a: str, b: str, width: int, order: Sequence[int]) -> str:
        return self.vector(kind, [self.lane(b if at >= width else a, at % width) for at in order])

    def converted(self, vector: str, new: Kind) -> str:
        return self._widened(call(f"convert_{self.type(new)}", vector), new)

    def cast(self, scalar: str, new: Kind) -> str:
        return self._widened(super().cast(scalar, new), new)

    def _widened(self, text: str, new: Kind) -> str:
        is_at_risk = new.element == "long" and not self._dialect.keeps_signs
        return f"({text} ^ (long){_HIDDEN_ZERO})" if is_at_risk else text

    def reinterpreted(self, text: str, old: Kind, new: Kind) -> str:
        # A scalar's text may have been promoted to int.
        return call(f"as_{self.type(new)}", text if old.lanes else f"({old.element}){text}")

    def operation(self, op: Ops, kind: Kind, a: str, b: str) -> str:
        """Integers wrap round, which OpenCL promises only of unsigned ones."""
        size = kind.dtype.itemsize if kind.lanes else max(kind.dtype.itemsize, 4)
        unsigned = Kind(integer_of(size, signed=False), kind.lanes)
        if op not in _WRAPPING or kind.dtype not in dtypes.ints or kind == unsigned:
            return super().operation(op, kind, a, b)
        if not kind.lanes:
            a, b = (f"({unsigned.element}){x}" for x in (a, b))
            return f"(({kind.element}){super().operation(op, unsigned, a, b)})"
        a, b = (self.reinterpreted(x, kind, unsigned) for x in (a, b))
        return self.reinterpreted(super().operation(op, unsigned, a, b), unsigned, kind)

    def selected(self, kind: Kind, mask: str, yes: str, no: str) -> str:
        return f"({mask} ? {yes} : {no})"

    def chosen(self, kind: Kind, condition: str, yes: str, no: str) -> str:
        if self._dialect.selects_bytes or kind.lanes or kind.element not in ("char", "uchar"):
            return super().chosen(kind, condition, yes, no)
        mask = f"(int){_HIDDEN_ZERO} - {condition}"
        return f"(({kind.element}){call('bitselect', f'(int){no}', f'(int){yes}', mask)})"

    def function(self, op: Ops, kind: Kind, operands: Sequence[str]) -> str:
        name = self.type(kind)
        if op is Ops.FMA and not self._dialect.has_fma:
            # fma() would be emulated, and mad() promises no accuracy.
            lines = ("#pragma OPENCL FP_CONTRACT ON", "return a * b + c;")
            helper = self.helper(f"fma_{name}", name, [f"{name} {x}" for x in "abc"], *lines)
            return call(helper, *operands)
        if op is Ops.REM and kind.lanes:  # PoCL takes minutes to compile its vector form
            lanes = [f"fmod({self.lane('a', n)}, {self.lane('b', n)})" for n in range(kind.lanes)]
            body = f"return {self.vector(kind, lanes)};"
            helper = self.helper(f"fmod_{name}", name, (f"{name} a", f"{name} b"), body)
            return call(helper, *operands)
        if kind.dtype.kind != "float" and not kind.lanes:  # the overloads need equal types
            operands = [f"({name}){operand}" for operand in operands]
        return call(FUNCTIONS[op], *operands)

    def _as_one(self, access: UOp, kind: Kind, address: str) -> str | None:
        """The vector at an aligned address. NVIDIA's driver splits vloadn and vstoren."""
        pointer, size = access.src[0].pointer, kind.lanes * kind.dtype.itemsize
        is_plain = pointer.arg.space in (AddrSpace.GLOBAL, AddrSpace.SHARED)
        fits = self._target.group_size and is_plain and size <= self._target.vector_bytes
        if not fits or alignment(access.src[1]) % kind.lanes:
            return None
        return f"(*({self.pointer_type(pointer).split()[0]} {self.type(kind)} *)({address}))"

    def vector_load(self, access: UOp, kind: Kind, address: str) -> str:
        return self._as_one(access, kind, address) or call(f"vload{kind.lanes}", "0", address)

    def vector_store(self, access: UOp, kind: Kind, address: str, value: str) -> str:
        if (whole := self._as_one(access, kind, address)) is not None:
            return f"{bare(whole)} = {bare(value)}"
        return call(f"vstore{kind.lanes}", value, "0", address)

    def argument(self, node: UOp, slot: int, name: str) -> None:
        kind = f"{Kind(node.dtype).element} " if node.op is Ops.VAR else self.pointer_type(node)
        if slot in self.parameters:  # the same buffer, read as another type
            self.entry.append(f"{kind}{name} = ({kind}){self.parameters[slot].split('*')[-1]};")
        else:
            self.parameters[slot] = kind + name

    def report(self, size: str) -> str:
        return f"atomic_xchg(status, (int)min((long){size}, (long)INT_MAX))"

    def last_statement(self, end: UOp) -> str | None:
        """From a barrier in an `if` to the next one, PoCL has all items branch as the first."""
        counter = end.src[1]
        if counter.src[0].vmin > 0 or counter.src[0].vmax > 1:
            return None
        body = self._nodes[self._nodes.index(counter) : self._nodes.index(end)]
        return "barrier(CLK_LOCAL_MEM_FENCE);" if any(x.op is Ops.BARRIER for x in body) else None

    def effect(self, node: UOp, address: str) -> str | None:
        if node.op is Ops.PREFETCH:
            return None
        return f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' if node.arg else ''});"
