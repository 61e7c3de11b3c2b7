"""The error of each function, in units of the last place, against a wider reference."""

import functools
import math

import numpy as np
import pytest

from minitensor import Context, Tensor, UOp, dtypes
from minitensor.uop.opcodes import Ops

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]
REFERENCES = {"erf": np.vectorize(math.erf), "atan": np.arctan}


def samples(dtype, largest=None):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    exponents = rng.uniform(
        math.log2(info.smallest_subnormal), math.log2(largest or info.max), 20_000
    )
    spread = 2**exponents * rng.choice([-1, 1], len(exponents))
    dense = [rng.uniform(-limit, limit, 20_000) for limit in (2, 8, 110, 1100)]
    return np.concatenate([spread, *dense, SPECIAL]).astype(dtype)


def ulps(actual, exact):
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        return np.max(np.abs(actual - exact)[finite] / np.spacing(np.abs(rounded[finite])))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "bound"),
    [("exp", 1.5), ("exp2", 1.5), ("log", 1.5), ("log2", 2), ("tanh", 3), ("atan", 3), ("erf", 4)],
)
def test_error_in_ulps(name, bound, dtype):
    x = samples(dtype)
    with np.errstate(all="ignore"):
        exact = REFERENCES.get(name, getattr(np, name, None))(x.astype(np.longdouble))
    assert ulps(getattr(Tensor(x), name)().numpy(), exact) <= bound


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_of_large_angles(name):
    x, wide = samples(np.float32), samples(np.float64, largest=2.0**100)
    with np.errstate(all="ignore"):
        assert (
            ulps(getattr(Tensor(x), name)().numpy(), getattr(np, name)(x.astype(np.float64))) <= 1
        )
        expected = getattr(np, name)(wide)
    np.testing.assert_allclose(getattr(Tensor(wide), name)().numpy(), expected, rtol=0, atol=2e-15)
    assert Tensor([1e6]).sin().item() == pytest.approx(-0.3499935)


def test_power_at_its_special_cases():
    values = np.array([*SPECIAL, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 7.3, 100.0], np.float32)
    base, exponent = (grid.flatten() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        exact = base.astype(np.float64) ** exponent
    assert ulps((Tensor(base) ** Tensor(exponent)).numpy(), exact) <= 1


def test_threefry_gives_the_published_answers():
    # The first words of the known-answer vectors of Random123, for threefry2x32 with 20 rounds.
    counters = Tensor(np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], np.uint64))
    keys = Tensor(np.array([0, 2**64 - 1, 0x03707344_13198A2E], np.uint64))
    bits = Tensor(UOp(Ops.THREEFRY, dtypes.uint32, (counters.uop, keys.uop)))
    assert bits.tolist() == [0x6B200159, 0x1CB996FC, 0xC4923A9C]


@pytest.fixture
def on_a_gpu():
    """Makes tensors on an emulated GPU, whose kernels have their own `exp` and remainder."""
    with Context(CUDA_EMULATE=1):
        yield functools.partial(Tensor, device="CUDA")


@pytest.mark.parametrize("name", ["exp", "exp2"])
def test_powers_on_a_gpu(on_a_gpu, name):
    x = samples(np.float32)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.float64))
    assert ulps(getattr(on_a_gpu(x), name)().numpy(), exact) <= 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_on_a_gpu_are_exact(on_a_gpu, dtype):
    a = samples(dtype)[::8]
    a, b = (np.concatenate([x, SPECIAL]).astype(dtype) for x in (a, np.roll(a, 1000)))
    a, b = np.append(a, np.repeat(a[-7:], 7)), np.append(b, np.tile(b[-7:], 7))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal((on_a_gpu(a) % on_a_gpu(b)).numpy(), a % b)
