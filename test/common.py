"""What the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from minitensor import GlobalCounters, Tensor

ROOT = Path(__file__).parent.parent


def devices(count, kind="LLVM"):
    return tuple(f"{kind}:{n}" for n in range(count))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def close(actual, expected, tolerance=1e-5):
    """The same shape, and values within `tolerance` of the largest expected one."""
    actual, expected = (
        x.detach().numpy() if hasattr(x, "detach") else np.asarray(x) for x in (actual, expected)
    )
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=1e-3)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def counted(name, *tensors):
    """By how much computing the tensors raises one of the counters."""
    before = getattr(GlobalCounters, name)
    Tensor.realize(*tensors)
    return getattr(GlobalCounters, name) - before


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
        cwd=ROOT,
    )
