"""The emulator's arithmetic, on the PTX that LLVM prints, against NumPy and exact fractions."""

import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from test.backends.cuda.emulated import aligned, by_hand, from_llvm, run

FLOATS = {
    "half": np.float16,
    "bfloat": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
}
INTEGERS = {"i8": np.uint8, "i16": np.uint16, "i32": np.uint32, "i64": np.uint64}
TYPES = FLOATS | INTEGERS
COUNT = 1024

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(kind, seed):
    """Random bits and ordinary numbers, after edge cases that meet each other across seeds."""
    random, dtype = np.random.default_rng(seed), np.dtype(TYPES[kind])
    values = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype).copy()
    values[512:] = (random.normal(size=512) * 20).astype(dtype if kind in FLOATS else np.int64)
    if kind in FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = [0, -0.0, 1, -2.5, 0.5, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal]
    else:
        top = int(np.iinfo(dtype).max)
        edges = [0, 1, 2, 3, 7, top, top - 1, top // 2, top // 2 + 1, top // 2 + 2]
    values[:100] = (np.repeat if seed % 2 else np.tile)(np.array(edges, dtype), 10)
    return aligned(values)


def compute(body, kind, result, inputs, lanes=1, gpu="sm_90"):
    """Runs IR that makes %r from %x, %y and %z. T and R stand for the types, B for booleans."""
    vector = "{}" if lanes == 1 else f"<{lanes} x {{}}>"
    loads = "".join(
        f"%{x}p = getelementptr T, ptr %in{x}, i32 %i\n%{x} = load T, ptr %{x}p\n"
        for x in "xyz"[: len(inputs)]
    )
    ir = f"""define ptx_kernel void @k(ptr %out, ptr %inx, ptr %iny, ptr %inz) {{
        %i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        {loads}{body}
        %p = getelementptr R, ptr %out, i32 %i
        store R %r, ptr %p
        ret void
    }}"""
    for letter, name in {"T": kind, "R": result, "B": "i1"}.items():
        ir = ir.replace(letter, vector.format(name))
    if lanes == 1:
        ir = re.sub(r"splat \(\w+ (.*?)\)", r"\1", ir)
    out = aligned(np.zeros(COUNT, TYPES[result]))
    run(from_llvm(ir, gpu), out, *map(aligned, inputs), threads=COUNT // lanes)
    return out


def assert_same(got, expected, what):
    """Bit for bit, except that one NaN is as good as another."""
    expected, bits = np.asarray(expected).astype(got.dtype), f"u{got.itemsize}"
    wrong = (got.view(bits) != expected.view(bits)) & ~((got != got) & (expected != expected))
    assert not wrong.any(), (what, np.flatnonzero(wrong)[:4], got[wrong][:4], expected[wrong][:4])


def signed(x):
    return x.view(f"i{x.itemsize}")


def rounded(exact, kind, mode="rn"):
    """A fraction in a float format, by the definition of the rounding mode."""
    info, exact = ml_dtypes.finfo(FLOATS[kind]), Fraction(exact)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    size = abs(whole(exact / unit) * unit)
    if size > Fraction(float(info.max)):
        size = math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else info.max
    return -float(size) if exact < 0 else float(size)


def ordinary(x):
    return np.where(np.isfinite(x) & (x != 0), x, np.ones_like(x))


@pytest.mark.parametrize("lanes", [1, 2, 4])
@pytest.mark.parametrize("kind", INTEGERS)
def test_integer_arithmetic(kind, lanes):
    x, y = samples(kind, 0), samples(kind, 1)
    bits, sx, sy = 8 * x.itemsize, signed(x), signed(y)
    divisor, amount = np.where((y == 0) | (sy == -1), 5, y), y % bits
    remainder = np.fmod(sx, signed(divisor))
    cases = {
        "add T %x, %y": (y, x + y),
        "sub T %x, %y": (y, x - y),
        "mul T %x, %y": (y, x * y),
        "and T %x, %y": (y, x & y),
        "xor T %x, splat (K -1)": (y, ~x),
        "udiv T %x, %y": (divisor, x // divisor),
        "urem T %x, %y": (divisor, x % divisor),
        "sdiv T %x, %y": (divisor, (sx - remainder) // signed(divisor)),
        "srem T %x, %y": (divisor, remainder),
        "udiv T %x, splat (K 7)": (y, x // 7),
        "srem T %x, splat (K 7)": (y, np.fmod(sx, 7)),
        "shl T %x, %y": (amount, x << amount),
        "lshr T %x, %y": (amount, x >> amount),
        "ashr T %x, %y": (amount, sx >> signed(amount)),
        "call T @llvm.smin(T %x, T %y)": (y, np.minimum(sx, sy)),
        "call T @llvm.smax(T %x, T zeroinitializer)": (y, np.maximum(sx, 0)),
        "call T @llvm.umax(T %x, T %y)": (y, np.maximum(x, y)),
        "call T @llvm.abs(T %x, i1 0)": (y, np.abs(sx)),
        "call T @llvm.ctpop(T %x)": (y, [int(n).bit_count() for n in x]),
        "call T @llvm.ctlz(T %x, i1 0)": (y, [bits - int(n).bit_length() for n in x]),
        "call T @llvm.bswap(T %x)" if bits > 8 else "or T %x, %x": (y, x.byteswap()),
        "call T @llvm.bitreverse(T %x)": (
            y,
            np.array([int(f"{n:0{bits}b}"[::-1], 2) for n in x], x.dtype),
        ),
        "call T @llvm.fshl(T %x, T %x, T %y)": (y, x << amount | x >> (bits - amount) % bits),
        "call T @llvm.fshr(T %x, T %x, T %y)": (y, x >> amount | x << (bits - amount) % bits),
        "call T @llvm.uadd.sat(T %x, T %y)": (y, x + np.minimum(y, ~x)),
    }
    for text, (second, expected) in cases.items():
        got = compute(f"%r = {text.replace('K', kind)}", kind, kind, [x, second], lanes)
        assert_same(got, expected, text)


@pytest.mark.parametrize(("lanes", "gpu"), [(1, "sm_80"), (1, "sm_90"), (2, "sm_80"), (2, "sm_90")])
@pytest.mark.parametrize("kind", FLOATS)
def test_float_arithmetic(kind, lanes, gpu):
    x, y = samples(kind, 0), samples(kind, 1)
    a, b = x.astype(np.float64), y.astype(np.float64)
    zeros, either, both = (a == 0) & (b == 0), -(-a - b), a + b
    lower, higher = np.where(a < b, a, b), np.where(a > b, a, b)
    lower, higher = np.where(zeros, either, lower), np.where(zeros, both, higher)
    cases = {
        "fadd T %x, %y": x + y,
        "fsub T %x, %y": x - y,
        "fmul T %x, %y": x * y,
        "fdiv T %x, %y": x / y,
        "fdiv T splat (K 1.0), %x": np.ones_like(x) / x,
        "fneg T %x": -x,
        "call T @llvm.fabs(T %x)": np.abs(x),
        "call T @llvm.sqrt(T %x)": np.sqrt(x),
        "call T @llvm.floor(T %x)": np.floor(x),
        "call T @llvm.ceil(T %x)": np.ceil(x),
        "call T @llvm.trunc(T %x)": np.trunc(x),
        "call T @llvm.rint(T %x)": np.rint(x),
        "call T @llvm.copysign(T %x, T %y)": np.copysign(x, y),
        "call T @llvm.minnum(T %x, T %y)": np.where(b != b, a, lower),
        "call T @llvm.maxnum(T %x, T %y)": np.where(b != b, a, higher),
        "call T @llvm.minimum(T %x, T %y)": np.where(a != a, a, lower),
        "call T @llvm.maximum(T %x, T %y)": np.where(a != a, a, higher),
    }
    for text, expected in cases.items():
        got = compute(f"%r = {text.replace('K', kind)}", kind, kind, [x, y], lanes, gpu)
        assert_same(got, expected, text)


@pytest.mark.parametrize("kind", FLOATS)
def test_fma_rounds_once(kind):
    inputs = [ordinary(samples(kind, seed)) for seed in range(3)]
    inputs[2][600:] = ml_dtypes.finfo(FLOATS[kind]).smallest_subnormal  # it breaks ties
    got = compute("%r = call T @llvm.fma(T %x, T %y, T %z)", kind, kind, inputs)
    exact = [[Fraction(float(n)) for n in values] for values in inputs]
    assert_same(got, [rounded(x * y + z, kind) for x, y, z in zip(*exact, strict=True)], kind)


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("kind", TYPES)
def test_comparisons(kind, lanes):
    x, y = samples(kind, 0), samples(kind, 1)
    tests = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
    tests |= {"ge": np.greater_equal, "ne": lambda x, y: (x < y) | (x > y)}
    cases = {}
    for name, test in tests.items():
        if kind in FLOATS:
            cases[f"fcmp o{name}"] = test(x, y)
            cases[f"fcmp u{name}"] = test(x, y) | np.isnan(x) | np.isnan(y)
        elif name in ("eq", "ne"):
            cases[f"icmp {name}"] = test(x, y)
        else:
            cases |= {f"icmp u{name}": test(x, y), f"icmp s{name}": test(signed(x), signed(y))}
    for text, expected in cases.items():
        got = compute(f"%c = {text} T %x, %y\n%r = zext B %c to R", kind, "i8", [x, y], lanes)
        assert_same(got, expected, text)


@pytest.mark.parametrize(("lanes", "gpu"), [(1, "sm_80"), (2, "sm_90")])
@pytest.mark.parametrize("old", TYPES)
def test_conversions(old, lanes, gpu):
    for new, dtype in TYPES.items():
        x, size, cases = samples(old, 0), np.dtype(dtype).itemsize, {}
        if old in INTEGERS and new in INTEGERS and size != x.itemsize:
            cases = {"zext": x, "sext": signed(x)} if size > x.itemsize else {"trunc": x}
        elif old in INTEGERS and new in FLOATS:
            if new == "bfloat" and gpu == "sm_80":  # there, LLVM itself rounds twice
                x = x & 0x7F7F % (1 << 8 * x.itemsize)
            cases = {"uitofp": x, "sitofp": signed(x)}
            cases = {op: [rounded(int(n), new) for n in values] for op, values in cases.items()}
        elif old in FLOATS and new in INTEGERS:
            x = np.where(np.abs(x.astype(np.float64)) < 2.0 ** (8 * size - 1), x, np.zeros_like(x))
            whole = x.astype(np.float64).astype(np.int64)
            got = compute("%r = fptoui T %x to R", old, new, [np.abs(x)], lanes, gpu)
            assert_same(got, np.abs(whole), ("fptoui", new))
            cases = {"fptosi": whole}
        elif old in FLOATS and size > x.itemsize:
            cases = {"fpext": x.astype(np.float64)}
        elif old in FLOATS and size < x.itemsize:
            values = [rounded(n, new) if n and math.isfinite(n) else n for n in x.tolist()]
            cases = {"fptrunc": values}
        for op, expected in cases.items():
            got = compute(f"%r = {op} T %x to R", old, new, [x], lanes, gpu)
            assert_same(got, expected, (op, new))


def one_instruction(text, x, y, result):
    """Runs PTX that makes %r0 from %r1 and %r2."""
    loads = "ld.global.b32 %r1, [%at]; ld.global.b32 %r2, [%bt];"
    out = x.copy()
    run(by_hand(f"{loads} {text} st.global.b32 [%at], %r0;"), out, y, threads=COUNT)
    return out.view(result)


@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
def test_directed_rounding(mode):
    x, y = (ordinary(samples("float", seed)) for seed in range(2))
    pairs = [(Fraction(a), Fraction(b)) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    cases = {
        f"add.{mode}.f32 %r0, %r1, %r2;": [rounded(a + b, "float", mode) for a, b in pairs],
        f"div.{mode}.f32 %r0, %r1, %r2;": [rounded(a / b, "float", mode) for a, b in pairs],
        f"cvt.{mode}.f32.s32 %r0, %r1;": [rounded(int(n), "float", mode) for n in signed(x)],
        f"cvt.{mode}.f16.f32 %h0, %r1; cvt.f32.f16 %r0, %h0;": [
            rounded(a, "half", mode) for a, _ in pairs
        ],
    }
    for text, expected in cases.items():
        assert_same(one_instruction(text, x, y, np.float32), expected, text)


def test_instructions_on_bits():
    x, y = samples("i32", 0), samples("i32", 1)
    dots = (x.view(np.int8).astype(np.int32) * y.view(np.uint8)).reshape(-1, 4).sum(axis=1)
    cases = {
        "lop3.b32 %r0, %r1, %r2, 0xff00, 0xe4;": x & 0xFF00 | y & 0xFFFF00FF,
        "bfi.b32 %r0, %r1, %r2, 4, 8;": (x & 255) << 4 | y & 0xFFFFF00F,
        "bfe.s32 %r0, %r1, 5, 9;": signed(x << 18) >> 23,
        "bfe.u32 %r0, %r1, 28, 9;": x >> 28,
        "prmt.b32 %r0, %r1, %r2, 0x7b04;": y & 0xFF0000FF | (x & 255) << 8 | (x >> 31) * 0xFF0000,
        "szext.wrap.s32 %r0, %r1, 5;": signed(x << 27) >> 27,
        "dp4a.s32.u32 %r0, %r1, %r2, 3;": dots + 3,
        "add.cc.u32 %r3, %r1, %r2; addc.u32 %r0, 0, 0;": x + y < x,
        "cvt.sat.s8.s32 %r0, %r1;": np.clip(signed(x), -128, 127),
        "{ .reg .b16 %r1, high; mov.b32 {%r1, high}, %r2; mov.b32 %r0, {high, %r1}; }": y << 16
        | y >> 16,
        "div.s32 %r3, %r1, %r2; rem.s32 %r3, %r1, %r2; mov.b32 %r0, %r1;": x,  # by 0 and by -1
    }
    for text, expected in cases.items():
        assert_same(one_instruction(text, x, y, np.uint32), expected, text)


def test_instructions_on_floats():
    x, y = samples("float", 0), samples("float", 1)
    exact = x.astype(np.float64)
    pairs = np.stack([y, x], axis=1).ravel()
    for name, kind in (("bf16", "bfloat"), ("f16", "half")):
        got = one_instruction(f"cvt.rn.{name}x2.f32 %r0, %r1, %r2;", x, y, FLOATS[kind])
        assert_same(got, pairs, name)
    got = one_instruction("cvt.rzi.s32.f32 %r0, %r1;", x, y, np.int32)
    assert_same(got, np.clip(np.nan_to_num(exact), -(2**31), 2**31 - 1), "saturation")
    got = one_instruction("testp.finite.f32 %p0, %r1; selp.b32 %r0, 1, 0, %p0;", x, y, np.int32)
    assert_same(got, np.isfinite(x), "testp")
    got = one_instruction("ex2.approx.ftz.f32 %r0, %r1;", x, y, np.float32)
    np.testing.assert_allclose(got, np.where(x < -126, 0, np.exp2(exact)).astype("f4"), rtol=3e-7)
    got = one_instruction("lg2.approx.f32 %r0, %r1;", x, y, np.float32)
    np.testing.assert_allclose(got, np.log2(exact), rtol=3e-7)
