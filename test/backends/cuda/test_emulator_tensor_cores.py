"""The emulator's ldmatrix, mma and wgmma against NumPy.

The layouts are written in CuTe's notation, with the shapes and strides that NVIDIA's CUTLASS gives
for these instructions, and so do not depend on how the emulator or our generator index them.
"""

import ml_dtypes
import numpy as np
import pytest

from minitensor.backends.cuda.emulator import Fault
from test.backends.cuda.emulated import aligned, by_hand, run

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
SWIZZLE_CODES = {16: 0, 32: 3, 64: 2, 128: 1}  # by the bytes in a row; 16 is no swizzle


def layout(*modes):
    """The offsets of a layout of two modes, each a shape and its strides, fastest first."""
    offsets = [
        np.array(strides) @ np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
        for shape, strides in modes
    ]
    return offsets[0][:, None] + offsets[1]


def fragments(matrix, places):
    """Each thread's values. CuTe numbers a matrix's elements down its columns."""
    return aligned(matrix.ravel(order="F")[places])


def registers(first, count):
    return f"{{{', '.join(f'%r{first + n}' for n in range(count))}}}"


def move(direction, pointer, first, count):
    """Loads or stores a thread's `count` registers, which lie together."""
    text = f"mad.wide.u32 %rd0, %t, {4 * count}, {pointer};"
    for n in range(count):
        operands = [f"%r{first + n}", f"[%rd0+{4 * n}]"][:: 1 if direction == "ld" else -1]
        text += f"{direction}.global.b32 {', '.join(operands)};"
    return text


def small_integers(seed, *shape):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def mma(a, b, c, kind):
    """c + a @ b.T."""
    places = layout(((4, 8), (32, 1)), ((2, 2), (16, 8)))
    held = fragments(c, places)
    left = fragments(a.astype(DTYPES[kind]), layout(((4, 8), (32, 1)), ((2, 2, 2), (16, 8, 128))))
    right = fragments(b.astype(DTYPES[kind]), layout(((4, 8), (16, 1)), ((2, 2), (8, 64))))
    body = f"""{move("ld", "%a", 0, 4)} {move("ld", "%b", 4, 2)} {move("ld", "%c", 6, 4)}
        mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
            {registers(6, 4)}, {registers(0, 4)}, {registers(4, 2)}, {registers(6, 4)};
        {move("st", "%c", 6, 4)}"""
    run(by_hand(body), left, right, held)
    result = np.empty(128, np.float32)
    result[places] = held
    return result.reshape(16, 8, order="F")


@pytest.mark.parametrize("kind", DTYPES)
def test_mma_multiplies_and_adds(kind):
    a, b, c = small_integers(0, 16, 16), small_integers(1, 8, 16), small_integers(2, 16, 8)
    np.testing.assert_array_equal(mma(a, b, c, kind), c + a @ b.T)


def test_mma_rounds_toward_zero():
    a, b = np.full((16, 16), 1 / 16), np.full((8, 16), -1.75)
    assert (mma(a, b, np.full((16, 8), -(2.0**24), np.float32), "f16") == -(2.0**24)).all()


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_deals_out_the_rows_that_the_lanes_point_to(count, transposes):
    rows = aligned(np.arange(256, dtype=np.uint16).reshape(32, 8))
    out = np.zeros((32, 2 * count), np.uint16)
    body = f"""mad.wide.u32 %rd1, %t, 16, %a; mad.lo.u32 %r8, %t, 16, %s;
        cp.async.cg.shared.global [%r8], [%rd1], 16; cp.async.wait_all; bar.warp.sync -1;
        xor.b32 %r8, %r8, 0x1f0;
        ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposes}.shared.b16
            {registers(0, count)}, [%r8];
        {move("st", "%b", 0, count)}"""
    run(by_hand(body), rows, out, shared=512)
    plain, transposed = (
        [((32,), (2,)), ((2, count), (1, 64))],
        [((4, 8), (16, 1)), ((2, count), (8, 64))],
    )
    np.testing.assert_array_equal(
        out, rows[::-1].ravel()[layout(*(transposed if transposes else plain))]
    )
    with pytest.raises(Fault, match="race"):
        run(by_hand(body.replace("bar.warp.sync -1;", "")), rows, out, shared=512)
    with pytest.raises(Fault, match="misaligned shared"):
        run(by_hand(body.replace("0x1f0", "8")), rows, out, shared=1024)


def place(shared, start, matrix, row_bytes, mn_major):
    """Puts an MN x 16 matrix in its canonical layout, and returns its descriptor."""
    length, row = len(matrix), row_bytes // 2
    if not mn_major:
        leading, stride = (128 if row == 8 else 8), 1024
        places = layout(((8, length // 8), (row, stride)), ((8, 2), (1, leading)))
    elif row == 8:
        leading, stride = 128, 1024
        places = layout(((8, length // 8), (1, stride)), ((8, 2), (8, leading)))
    else:
        leading, stride = 2048, 512
        places = layout(((row, length // row), (1, leading)), ((8, 2), (row, stride)))
    address = start + 2 * places
    address ^= (address & (row_bytes // 16 - 1) << 7) >> 3
    shared[address // 2] = matrix
    return start >> 4 | leading // 8 << 16 | stride // 8 << 32 | SWIZZLE_CODES[row_bytes] << 62


def wgmma(
    kind="bf16", row_bytes=128, majors=(0, 0), in_registers=False, adds=1, start=0, edit=("", "")
):
    """Runs a 64 x 64 x 16 product, with one replacement in its text, and checks it."""
    a, b, c = small_integers(0, 64, 16), small_integers(1, 64, 16), small_integers(2, 64, 64)
    shared = aligned(np.full(16_384, np.nan, DTYPES[kind]))
    first = place(shared, start, a, row_bytes, majors[0])
    second = place(shared, 16_384 + start, b, row_bytes, majors[1])
    threads = (4, 8, 4), (128, 1, 16)
    places = layout(threads, ((2, 2, 8), (64, 8, 512)))
    left = fragments(a.astype(DTYPES[kind]), layout(threads, ((2, 2, 2), (64, 8, 512))))
    held = fragments(c, places)
    operand, transposes = (registers(32, 4), majors[1:]) if in_registers else ("%rd3", majors)
    copy = "cp.async.cg.shared.global [%r36+{0}], [%rd1+{0}], 16;"
    body = f"""{move("ld", "%c", 0, 32)} {move("ld", "%b", 32, 4)}
        mad.wide.u32 %rd1, %t, 16, %a; mad.lo.u32 %r36, %t, 16, %s;
        {"".join(copy.format(n) for n in range(0, 32_768, 2048))}
        cp.async.wait_all; fence.proxy.async.shared::cta; bar.sync 0;
        cvt.u64.u32 %rd2, %s; shr.u64 %rd2, %rd2, 4;
        add.u64 %rd3, %rd2, {first:#x}; add.u64 %rd4, %rd2, {second:#x};
        setp.ne.u32 %p0, {adds}, 0; setp.lt.u32 %p1, %t, 96;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n64k16.f32.{kind}.{kind}
            {registers(0, 32)}, {operand}, %rd4, %p0, 1, -1, {", ".join(map(str, transposes))};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bar.sync 1;
        st.shared.b32 [%st+16384], %t;
        {move("st", "%c", 0, 32)}"""
    run(by_hand(body.replace(*edit)), shared, left, held, threads=128, shared=32_768)
    np.testing.assert_array_equal(held, fragments(adds * c - a @ b.T, places))


@pytest.mark.parametrize("majors", [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize("row_bytes", SWIZZLE_CODES)
def test_wgmma_reads_every_canonical_layout(row_bytes, majors):
    wgmma(row_bytes=row_bytes, majors=majors)


@pytest.mark.parametrize(
    "options",
    [{"kind": "f16"}, {"in_registers": True, "majors": (0, 1)}, {"adds": 0}, {"start": 96}],
    ids=["half", "a_in_registers", "without_accumulator", "later_k_of_a_swizzled_row"],
)
def test_wgmma_in_its_other_forms(options):
    wgmma(**options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("fence.proxy.async.shared::cta;", ""), "no fence.proxy.async"),
        (
            (
                "cp.async.wait_all; fence.proxy.async.shared::cta;",
                "fence.proxy.async; cp.async.wait_all;",
            ),
            "no fence.proxy.async",
        ),
        (("cp.async.wait_all;", ""), "cp.async of thread"),
        (("bar.sync 0;", ""), "race|no fence"),
        (("wait_group.sync.aligned 0", "wait_group.sync.aligned 1"), "a wgmma reads it"),
        (("wgmma.commit_group.sync.aligned;", ""), "a wgmma reads it"),
        (("bar.sync 1;", ""), "race"),
        (("wgmma.fence", "@%p1 wgmma.fence"), "divergent warpgroup"),
        (("%rd2, %rd2, 4;", "%rd2, %rd2, 4; add.u64 %rd2, %rd2, 1024;"), "out-of-range shared"),
    ],
)
def test_a_planted_fault_around_wgmma_is_found(edit, message):
    with pytest.raises(Fault, match=message):
        wgmma(edit=edit)
