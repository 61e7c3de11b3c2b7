"""The C renderer: prints a kernel's loops as one C function, for the `CPU` back end.

`clike.py` prints the statements. This module adds the signature, and spells vectors with the
extensions that gcc and clang share:

    ADD(a, b), on 8 lanes of float32      becomes      floatx8 v0 = a + b;

The code includes no header, since `immintrin.h` alone takes longer to compile than most kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor.base.target import Target
from minitensor.codegen.render.c_syntax import FUNCTIONS, Kind, bare, call
from minitensor.codegen.render.clike import Printer
from minitensor.dtype import dtypes
from minitensor.uop.kernel import Source
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops

_PRELUDE = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")"""

# The builtins that compilers do not find in a loop over lanes, by instruction set and vector bytes.
_X86_FMA = {32: "__builtin_ia32_vfmadd{}256(a, b, c)", 16: "__builtin_ia32_vfmadd{}(a, b, c)"}
_FMA = {
    "avx512": {64: "__builtin_ia32_vfmadd{}512_mask(a, b, c, -1, 4)", **_X86_FMA},
    "avx2": _X86_FMA,
    "neon": {16: "__builtin_aarch64_fma{}(a, b, c)"},
}


def render(symbol: str, nodes: Sequence[UOp], target: Target) -> Source:
    printer = _C(nodes, target)
    parameters = "const long *arguments, long part, long parts, char *scratch, long *status"
    lines = [f"void {symbol}({parameters}) {{", *printer.body(), "}\n"]
    declarations = (_PRELUDE, *printer.declarations)
    return Source(symbol, "\n".join(lines), declarations, printer.scratch_bytes)


def _if_built_in(expression: str) -> list[str]:
    """Returns with this if the compiler knows it. What follows is the slower way."""
    return [f"#if __has_builtin({expression.partition('(')[0]})", f"return {expression};", "#endif"]


def _bytes(kind: Kind) -> int:
    return kind.lanes * kind.mask.dtype.itemsize


class _C(Printer):
    def __init__(self, nodes: Sequence[UOp], target: Target) -> None:
        super().__init__(nodes)
        self._target = target

    def type(self, kind: Kind) -> str:
        if not kind.lanes:
            return kind.element
        name, size = f"{kind.element}x{kind.lanes}", _bytes(kind)
        attributes = f"vector_size({size}), aligned({size // kind.lanes})"
        self.declarations[f"typedef {kind.element} {name} __attribute__(({attributes}));"] = None
        return name

    def vector(self, kind: Kind, items: Sequence[str]) -> str:
        name = self.type(kind)
        if len(items) > 1 or items[0] == "0":
            return f"(({name}){{{', '.join(map(bare, items))}}})"
        body = f"return {self.vector(kind, ['x'] * kind.lanes)};"
        return call(self.helper(f"to_{name}", name, [f"{kind.element} x"], body), items[0])

    def lane(self, vector: str, position: int) -> str:
        return f"{vector}[{position}]"

    def shuffled(self, kind: Kind, a: str, b: str, width: int, order: Sequence[int]) -> str:
        return call("__builtin_shufflevector", a, b, *map(str, order))

    def converted(self, vector: str, new: Kind) -> str:
        return call("__builtin_convertvector", vector, self.type(new))

    def reinterpreted(self, text: str, old: Kind, new: Kind) -> str:
        if new.lanes or "float" not in (old.dtype.kind, new.dtype.kind):
            return f"(({self.type(new)}){text})"
        body = f"return (union {{ {old.element} from; {new.element} to; }}){{x}}.to;"
        name = f"{old.element}_as_{new.element}"
        return call(self.helper(name, new.element, [f"{old.element} x"], body), text)

    def selected(self, kind: Kind, mask: str, yes: str, no: str) -> str:
        name, bits = self.type(kind), self.type(kind.mask)
        body = f"return ({name})((mask & ({bits})yes) | (~mask & ({bits})no));"
        parameters = (f"{bits} mask", f"{name} yes", f"{name} no")
        return call(self.helper(f"select_{name}", name, parameters, body), mask, yes, no)

    def function(self, op: Ops, kind: Kind, operands: Sequence[str]) -> str:
        name, parameters = self.type(kind), "abc"[: len(operands)]
        builtin = f"__builtin_{FUNCTIONS[op]}{'f' * (kind.dtype is dtypes.float32)}"
        if op is Ops.DOT2:  # its builtin has another name or type in each compiler's version
            operands = [self.reinterpreted(x, kind, kind) for x in operands[:2]] + [operands[2]]
            lines = ['__asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));', "return c;"]
        elif op in (Ops.MAX, Ops.MIN):
            test = "a > b" if op is Ops.MAX else "a < b"
            choice = self.selected(kind, test, "a", "b") if kind.lanes else f"{test} ? a : b"
            lines = [f"return {choice};"]
        elif op is Ops.FMA and self._target.name not in _FMA:
            lines = ["return a * b + c;"]
        elif not kind.lanes:
            return call(builtin, *operands)
        elif op is Ops.ABS:
            lines = [f"return ({name})(({self.type(kind.mask)})a & {kind.mask.dtype.max});"]
        else:
            lanes = (call(builtin, *(f"{x}[{n}]" for x in parameters)) for n in range(kind.lanes))
            lines = self._fused(kind) if op is Ops.FMA else []
            lines.append(f"return {self.vector(kind, list(lanes))};")
        declared = (f"{name} {parameter}" for parameter in parameters)
        return call(self.helper(f"{FUNCTIONS[op]}_{name}", name, declared, *lines), *operands)

    def _fused(self, kind: Kind) -> list[str]:
        lines = ["#ifdef __clang__", "#pragma STDC FP_CONTRACT ON", "return a * b + c;", "#endif"]
        if (form := _FMA[self._target.name].get(_bytes(kind))) is None:
            return lines
        suffixes = ("v2df", "v4sf") if self._target.name == "neon" else ("pd", "ps")
        return lines + _if_built_in(form.format(suffixes[kind.dtype is dtypes.float32]))

    def masked_access(self, kind: Kind, stores: bool) -> list[str]:
        size, bits, access = kind.dtype.itemsize, 8 * _bytes(kind), "store" if stores else "load"
        if self._target.name == "avx512" and size in (2, 4) and kind.lanes >= 16 // size:
            plain = self.type(Kind(dtypes.float32 if size == 4 else dtypes.int16, kind.lanes))
            name = f"__builtin_ia32_{access}{'ups' if size == 4 else 'dquhi'}{bits}_mask"
            mask = f"__builtin_ia32_cvtd2mask{32 * kind.lanes}(mask)"
            arguments = [f"({plain})value" if stores else f"({plain}){{0}}", mask]
        elif self._target.name == "avx2" and size == 4 and kind.lanes >= 4:
            plain = self.type(Kind(dtypes.float32, kind.lanes))
            name = f"__builtin_ia32_mask{access}ps{'256' * (bits == 256)}"
            arguments = ["mask", *[f"({plain})value"] * stores]
        else:
            return []
        test, _, end = _if_built_in(expression := call(name, "(void *)p", *arguments))
        use = f"{expression}; return;" if stores else f"return ({self.type(kind)}){expression};"
        return [test, use, end]

    def vector_load(self, access: UOp, kind: Kind, address: str) -> str:
        return f"(*({self.type(kind)} *)({address}))"

    def vector_store(self, access: UOp, kind: Kind, address: str, value: str) -> str:
        return f"{bare(self.vector_load(access, kind, address))} = {bare(value)}"

    def argument(self, node: UOp, slot: int, name: str) -> None:
        kind, word = self.pointer_type(node), f"arguments[{slot}]"
        self.entry.append(
            f"{Kind(node.dtype).element} {name} = {word};"
            if node.op is Ops.VAR
            else f"{kind}{name} = ({kind}){word};"
        )

    def report(self, size: str) -> str:
        return f"*status = {size}"

    def effect(self, node: UOp, address: str) -> str | None:
        return f"__builtin_prefetch({address}, {int(node.arg)});"
