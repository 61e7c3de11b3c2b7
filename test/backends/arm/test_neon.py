"""NEON kernels and the thread pool, run under `qemu-user`.

The emulator keeps its host's order of memory accesses, which on x86 is stricter than Arm's. So the
pool's barriers are also looked for in its instructions, in `test/codegen/test_targets.py`.
"""

import time
from unittest import mock

import numpy as np
import pytest
import torch

from minitensor import Context, Tensor, TinyJit, autocast, dtypes, registry, scan
from minitensor.backends.cpu.llvm import Processor
from minitensor.nn.packed import from_codes
from test.backends import arm
from test.backends.cases import CASES
from test.backends.looping import PYTHONS, bad_index_in_a_loop, looping
from test.backends.test_conformance import check, losses
from test.backends.test_packed_dot import PRODUCTS
from test.common import close, devices, forgetting_everything, long_except, normal
from test.nn.quantized import TYPES, packed, rounded_to_int8
from test.programs import LOOPS

pytestmark = pytest.mark.needs("qemu")

THREADS = 4
PROCESSORS = {  # the first Armv8, whose atomics are loops, and Graviton 3's
    "OLDARM": Processor(arm.TRIPLE, "generic"),
    "ARM": Processor(arm.TRIPLE, "neoverse-v1", "+dotprod,+bf16"),
}
# The bits that an instruction has whatever its registers are, and their values. Each has a form for
# two vectors, and one for a vector and an element.
SDOT = (0xFFE0FC00, 0x4E809400), (0xFFC0F400, 0x4F80E000)
BFDOT = (0xFFE0FC00, 0x6E40FC00), (0xFFC0F400, 0x4F40F000)


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    guest = arm.Guest(tmp_path_factory.mktemp("arm"))
    found = {kind: arm.ArmBackend(guest, x, THREADS) for kind, x in PROCESSORS.items()}
    with guest.process, mock.patch.dict(registry._backends, found):
        yield found
        for backend in found.values():
            backend.pool.stop()
    assert guest.process.returncode == 0


@pytest.fixture
def backend(backends, request):
    with Context(DEV=(kind := getattr(request, "param", "ARM"))):
        backends[kind].compiler.objects.clear()
        yield backends[kind]


on_both = pytest.mark.parametrize("backend", PROCESSORS, indirect=True)


def has_compiled(backend, instruction):
    words = [np.frombuffer(x, np.uint32, len(x) // 4) for x in backend.compiler.objects]
    return any((x & mask == bits).any() for x in words for mask, bits in instruction)


@pytest.mark.parametrize("name", long_except(CASES, "float16", "contractions", "attention"))
def test_a_case_gives_the_reference(backend, name):
    check(name)


@pytest.mark.parametrize("name", long_except(PRODUCTS, "plain", "convolution"))
def test_bfloat16_products_are_exact_on_small_integers(backend, name):
    ours, theirs, *shapes, in_pairs = PRODUCTS[name]
    values = [np.round(normal(*shape, seed=n) * 3) for n, shape in enumerate(shapes)]
    with forgetting_everything():
        actual = ours(*(Tensor(x).bfloat16().realize().float() for x in values)).numpy()
    np.testing.assert_array_equal(actual, (theirs or ours)(*map(torch.tensor, values)).numpy())
    assert has_compiled(backend, BFDOT) == in_pairs


@on_both
@pytest.mark.parametrize("name", long_except(TYPES, "Q8_0", "Q4_K"))
def test_int8_products(backend, name):
    (weight, values), x = packed(name, 32, 256), normal(7, 256)
    x[0], x[1] = np.sign(x[0]), 0
    with forgetting_everything(), autocast(dtypes.int8):
        for rows in (x[:1], x):
            close(Tensor(rows) @ weight.T, rounded_to_int8(rows) @ values.T)
    assert has_compiled(backend, SDOT) == bool(backend.compiler.target.dots)


def test_int8_products_with_every_code_of_8_bits(backend):
    codes, x = np.arange(1024).astype(np.uint8).reshape(16, 64), np.sign(normal(3, 64)) * 127
    weight = from_codes(codes, np.ones(1, np.float32), np.zeros(1, np.uint8), 8, 32)
    with autocast(dtypes.int8):
        np.testing.assert_array_equal((Tensor(x) @ weight.T).numpy(), x @ codes.T)


@pytest.mark.long
def test_a_jitted_step_trains_on_two_devices_and_loops_run(backend):
    with Context(DEV="LLVM", NOOPT=1, JIT=0), mock.patch.dict(LOOPS, PYTHONS):
        expected = [losses(devices(1)), *looping(devices(1))]
    for actual, wanted in zip([losses(devices(2)), *looping(devices(2))], expected, strict=True):
        close(actual, wanted)
    assert "index 7 is out of range" in bad_index_in_a_loop(devices(2))


@on_both
def test_the_pool_loses_no_part_and_wakes_from_sleep(backend):
    """Each stage reads what other threads wrote in the last, so a part that is late shows."""

    def step(carry, _):
        return carry.flip(1).contiguous() * 3 + 1, None

    many_stages = TinyJit(lambda x: scan(step, x, length=101)[0])
    expected = np.arange(7 * 33, dtype=np.uint32).reshape(7, 33)
    x = Tensor(expected).shard(devices(7), axis=0)
    for _ in range(3):
        deadline = time.monotonic() + 60
        while backend.pool.sleepers < THREADS - 1:
            assert time.monotonic() < deadline, "idle threads never sleep"
            time.sleep(0.01)
        x = many_stages(x)
        for _ in range(101):
            expected = expected[:, ::-1] * 3 + 1
        np.testing.assert_array_equal(x.numpy(), expected)
