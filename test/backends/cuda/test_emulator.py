"""The emulator's control flow, memory and collectives, and each fault that it must find."""

import numpy as np
import pytest

from minitensor.backends.cuda.emulator import Fault, Module
from minitensor.errors import CompileError, DeviceError
from test.backends.cuda.emulated import aligned, by_hand, from_llvm, run

STORE = "st.global.b32 [%at], %r0;"
WRITE = "st.shared.b32 [%st], %t;"
READ_NEIGHBOUR = "xor.b32 %r1, %st, 4; ld.shared.b32 %r0, [%r1];"
READ_OTHER_WARP = "xor.b32 %r1, %st, 128; ld.shared.b32 %r0, [%r1];"
COPY = "cp.async.ca.shared.global [%st], [%bt], 4; cp.async.commit_group;"
LOW_LANES = "setp.lt.u32 %p0, %t, 16;"
FIRST_WARP = "setp.lt.u32 %p0, %t, 32;"
T = np.arange(64)


def results(body, blocks=1):
    """What 64 threads leave in %r0. The array at %b holds 100, 101 and so on."""
    out, source = aligned(np.zeros(64, np.int32)), aligned(np.arange(100, 164, dtype=np.int32))
    run(by_hand(f"{body}\n{STORE}"), out, source, threads=64, blocks=blocks, shared=512)
    return out


def test_lanes_take_their_own_paths_through_loops_tables_and_local_memory():
    ptx = from_llvm("""
    @table = private addrspace(4) constant [4 x i32] [i32 5, i32 -6, i32 7, i32 0]
    define ptx_kernel void @k(ptr %out) {
    start:
      %array = alloca [128 x i32]
      %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
      br label %loop
    loop:
      %i = phi i32 [0, %start], [%next, %latch]
      %sum = phi i32 [0, %start], [%new, %latch]
      %which = urem i32 %sum, 5
      switch i32 %which, label %latch [
        i32 0, label %a  i32 1, label %b  i32 2, label %c  i32 3, label %d]
    a:
      %entry = and i32 %i, 3
      %p = getelementptr i32, ptr addrspace(4) @table, i32 %entry
      %found = load i32, ptr addrspace(4) %p
      br label %latch
    b:
      %square = mul i32 %t, %t
      br label %latch
    c:
      %third = udiv i32 %t, 3
      br label %latch
    d:
      %mixed = xor i32 %t, %i
      br label %latch
    latch:
      %term = phi i32 [2, %loop], [%found, %a], [%square, %b], [%third, %c], [%mixed, %d]
      %new = add i32 %sum, %term
      %slot = getelementptr i32, ptr %array, i32 %i
      store i32 %new, ptr %slot
      %next = add i32 %i, 1
      %again = icmp ule i32 %next, %t
      br i1 %again, label %loop, label %end
    end:
      %middle = lshr i32 %t, 1
      %from = getelementptr i32, ptr %array, i32 %middle
      %value = load i32, ptr %from
      %to = getelementptr i32, ptr %out, i32 %t
      store i32 %value, ptr %to
      ret void
    }""")
    out, expected = np.zeros(100, np.uint32), [0] * 100
    run(ptx, out, threads=100)
    for t in range(100):
        for i in range(t // 2 + 1):
            term = [[5, -6, 7, 0][i % 4], t * t, t // 3, t ^ i, 2][expected[t] % 5]
            expected[t] = (expected[t] + term) % 2**32
    assert out.tolist() == expected


def test_a_module_has_several_kernels_with_parameters_of_any_size():
    module = Module(
        from_llvm("""
        define ptx_kernel void @idle() { ret void }
        define ptx_kernel void @add(i8 %x, ptr %out, i32 %y) {
          %wide = sext i8 %x to i32
          %sum = add i32 %wide, %y
          store i32 %sum, ptr %out
          ret void
        }""")
    )
    assert (module.parameters("idle"), module.parameters("add")) == ([], [1, 8, 4])
    out = np.zeros(1, np.int32)
    module.launch("add", (1, 1, 1), (1, 1, 1), 0, [-3, out.ctypes.data, 10], [(out.ctypes.data, 4)])
    assert out[0] == 7
    with pytest.raises(KeyError):
        module.parameters("missing")


def test_every_thread_of_a_grid_of_three_axes_runs_once():
    names = [("ctaid", "nctaid"), ("tid", "ntid")]
    steps = "".join(
        f"mov.u32 %r1, %{size}.{axis}; mov.u32 %r2, %{index}.{axis}; mad.lo.u32 %r0, %r0, %r1, %r2;"
        for index, size in names
        for axis in "zyx"
    )
    add = "mad.wide.u32 %rd0, %r0, 4, %a; red.global.add.u32 [%rd0], %r0;"
    out = np.zeros(24 * 105, np.int32)
    arguments, memory = [out.ctypes.data, 0, 0], [(out.ctypes.data, out.nbytes)]
    module = Module(by_hand(f"mov.u32 %r0, 0; {steps} {add}"))
    module.launch("k", (2, 3, 4), (5, 7, 3), 0, arguments, memory)
    np.testing.assert_array_equal(out, np.arange(out.size))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", T ^ 5),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1;", np.where(T % 32 < 3, T, T - 3)),
        ("shfl.sync.down.b32 %r0, %t, 3, 0x181f, -1;", np.where(T % 8 > 4, T, T + 3)),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x101f, -1;", T // 16 * 16 + 2),
        ("shfl.sync.down.b32 %r1|%p0, %t, 9, 31, -1; selp.b32 %r0, 1, 0, %p0;", T % 32 < 23),
        (f"{LOW_LANES} vote.sync.ballot.b32 %r0, %p0, -1;", (T < 32) * 0xFFFF),
        (f"{LOW_LANES} vote.sync.all.pred %p1, !%p0, -1; selp.b32 %r0, 1, 0, %p1;", T >= 32),
        (  # The low lanes come late, from code that lies after the shuffle.
            f"{LOW_LANES} mov.b32 %r1, %t; @%p0 bra far; back: shfl.sync.bfly.b32 %r0, %r1, 16, 31,"
            "-1; bra end; far: neg.s32 %r1, %t; bra back; end:",
            np.where(T ^ 16 < 16, -(T ^ 16), T ^ 16),
        ),
        (f"{WRITE} bar.sync 0; {READ_OTHER_WARP} bar.sync 0; {WRITE}", T ^ 32),
        (f"{WRITE} bar.warp.sync -1; {READ_NEIGHBOUR} bar.warp.sync -1; {WRITE}", T ^ 1),
        (f"{WRITE} shr.u32 %r2, %t, 5; bar.sync %r2, 32; {READ_NEIGHBOUR}", T ^ 1),
        (
            f"{WRITE} and.b32 %r2, %t, 30; shl.b32 %r2, 3, %r2;bar.warp.sync %r2; {READ_NEIGHBOUR}",
            T ^ 1,
        ),
        (f"{WRITE} ld.shared.b32 %r0, [%st]; {WRITE}", T),
        (f"cvt.u64.u32 %rd0, %st; cvta.shared.u64 %rd0, %rd0; {WRITE} ld.b32 %r0, [%rd0];", T),
        (
            f"{WRITE} bar.sync 0; red.shared.add.u32 [%s], %t; bar.sync 0;ld.shared.b32 %r0, [%s];",
            T.sum(),
        ),
        (
            "atom.global.max.s32 %r1, [%bt], 130; atom.global.cas.b32 %r1, [%bt], 130, 7;"
            "ld.b32 %r0, [%bt];",
            np.where(T <= 30, 7, T + 100),
        ),
        (f"{COPY} cp.async.wait_group 0; ld.shared.b32 %r0, [%st];", T + 100),
        (
            f"{COPY} cp.async.commit_group; cp.async.wait_group 1; bar.sync 0; {READ_OTHER_WARP}",
            (T ^ 32) + 100,
        ),
        (
            "cp.async.ca.shared.global [%st], [%c], 4, 0; cp.async.wait_all;"
            "ld.shared.b32 %r0, [%st];",
            0,
        ),
    ],
)
def test_threads_work_together(body, expected):
    np.testing.assert_array_equal(results(body), expected)


@pytest.mark.parametrize(
    ("load", "size"),
    [("b32 %r0", 4), ("v2.b32 {%r0, %r1}", 8), ("v4.b32 {%r0, %r1, %r2, %r3}", 16)],
)
def test_a_widened_load_needs_more_than_half_of_its_bytes_and_a_store_all(load, size):
    memory, kind, registers = aligned(np.zeros(size, np.uint8)), *load.split(" ", 1)
    loading = by_hand(f"ld.global.{kind} {registers}, [%a];")
    run(loading, memory[: size // 2 + 1], threads=1)
    with pytest.raises(Fault, match="out-of-range global"):
        run(loading, memory[: size // 2], threads=1)
    with pytest.raises(Fault, match="out-of-range global"):
        run(by_hand(f"st.global.{kind} [%a], {registers};"), memory[:-1], threads=1)


def test_each_block_starts_with_nan_in_shared_memory():
    assert np.isnan(results(f"ld.shared.b32 %r0, [%st]; {WRITE}", blocks=2).view(np.float32)).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r0, [%bt+4];", r"thread \(63, 0, 0\): out-of-range global"),
        ("st.global.b32 [%bt+-4], %t;", r"thread \(0, 0, 0\): out-of-range global"),
        ("ld.b32 %r0, [%c];", "out-of-range global"),
        ("red.global.add.u32 [%c], 1;", "out-of-range global"),
        ("ld.global.v2.b32 {%r0, %r1}, [%bt];", r"thread \(1, 0, 0\): misaligned global"),
        ("ld.shared.b32 %r0, [%st+260];", "out-of-range shared"),
        (".shared .b32 x[4]; .shared .b32 y[4]; ld.shared.b32 %r0, [x+16];", "out-of-range shared"),
        ("ld.shared.b32 %r0, [%st+2];", "misaligned shared"),
        (".local .b32 x[4]; st.local.b32 [x+16], %t;", "out-of-range local"),
        (".local .b32 x[4]; ld.local.b32 %r0, [x+2];", "misaligned local"),
        ("cp.async.ca.shared.global [%st], [%c], 4;", "out-of-range global"),
        (f"{WRITE} {READ_NEIGHBOUR}", "race.*thread 1 wrote it"),
        (f"{READ_NEIGHBOUR} {WRITE}", "race.*read it"),
        (f"ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%s]; {WRITE}", "race.*read it"),
        (f"{WRITE} ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%s];", "race.*wrote it"),
        ("st.shared.b32 [%s], %t;", "race.*thread 0 wrote it"),
        (f"{WRITE} ld.shared.u8 %r0, [%st+7];", "race"),
        (f"{WRITE} bar.warp.sync -1; {READ_OTHER_WARP}", "race"),
        (f"{WRITE} shr.u32 %r2, %t, 5; bar.sync %r2, 32; {READ_OTHER_WARP}", "race"),
        (f"{WRITE} bar.sync 0; {READ_OTHER_WARP} {WRITE}", "race"),
        ("red.shared.add.u32 [%s], %t; ld.shared.b32 %r0, [%s];", "race.*atomics"),
        (f"{COPY} bar.sync 0; ld.shared.b32 %r0, [%st];", "race.*cp.async"),
        (f"{COPY} cp.async.wait_group 1; ld.shared.b32 %r0, [%st];", "race.*cp.async"),
        (f"{COPY} cp.async.wait_group 0; {READ_NEIGHBOUR}", "race.*thread 1 wrote it"),
        (f"{READ_NEIGHBOUR} {COPY}", "race.*read it"),
        (f"{LOW_LANES} @%p0 bar.sync 0;", r"thread \(16, 0, 0\): divergent barrier"),
        (f"{FIRST_WARP} @!%p0 ret; bar.sync 0;", r"thread \(32, 0, 0\): divergent barrier"),
        (f"{FIRST_WARP} @%p0 bar.sync 0; @!%p0 bar.sync 0;", "divergent barrier"),
        (f"{LOW_LANES} @%p0 bra on; shfl.sync.idx.b32 %r0, %t, 0, 31, -1; on:", "divergent warp"),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, 15;", "not in its member mask"),
        ("trap;", "trapped"),
    ],
)
def test_a_planted_fault_is_found(body, message):
    with pytest.raises(Fault, match=message):
        results(body)


def test_a_fault_says_where_it_was_and_leaves_the_module_usable():
    ptx = by_hand("mov.u32 %r0, %ctaid.y; mad.wide.u32 %rd0, %r0, 4, %at;\nst.u32 [%rd0], %t;")
    line = ptx.splitlines().index("st.u32 [%rd0], %t;") + 1
    module, out = Module(ptx), np.zeros(9, np.int32)
    rest = (8, 1, 1), 0, [out.ctypes.data, 0, 0], [(out.ctypes.data, out.nbytes)]
    with pytest.raises(DeviceError) as caught:
        module.launch("k", (1, 3, 1), *rest)
    where = f"kernel k, PTX line {line}, `st.u32 [%rd0], %t`, block (0, 2, 0), thread (7, 0, 0)"
    assert str(caught.value).startswith(where)
    module.launch("k", (1, 1, 1), *rest)
    assert out[:8].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("directives", "grid", "block", "shared"),
    [
        ("", (1, 65_536, 1), (1, 1, 1), 0),
        ("", (1, 1, 65_536), (1, 1, 1), 0),
        ("", (2**31, 1, 1), (1, 1, 1), 0),
        ("", (0, 1, 1), (1, 1, 1), 0),
        ("", (1, 1, 1), (32, 33, 1), 0),
        ("", (1, 1, 1), (1, 1, 1), 228 * 1024),
        (".maxntid 128", (1, 1, 1), (129, 1, 1), 0),
        (".reqntid 32, 2", (1, 1, 1), (64, 1, 1), 0),
    ],
)
def test_a_launch_past_the_limits_is_refused(directives, grid, block, shared):
    module = Module(by_hand("", directives))
    module.launch("k", (1, 100, 1), (32, 2, 1), 0, [0, 0, 0], [])
    with pytest.raises(Fault, match="cannot be launched"):
        module.launch("k", grid, block, shared, [0, 0, 0], [])


@pytest.mark.parametrize(
    "text", ["frobnicate.u32 %r0, %t", "add.odd.u32 %r0, %t, 1", "mov.u32 %r0"]
)
def test_an_unknown_instruction_is_named(text):
    with pytest.raises(CompileError, match=text):
        Module(by_hand("").replace("ret;", f"{text};"))
