"""What the tests share."""

import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from minitensor import Context, Device, GlobalCounters, Tensor
from minitensor.engine import programs, templates
from minitensor.helpers import LruCache
from minitensor.runtime.backend import target_of

ROOT = Path(__file__).parent.parent
BACKENDS = {
    "LLVM": {"DEV": "LLVM"},
    "gcc": {"DEV": "CPU", "CC": "gcc"},
    "clang": {"DEV": "CPU", "CC": "clang"},
    "CL": {"DEV": "CL", "CL_SCHEDULES": "cpu"},
    "CL-gpu": {"DEV": "CL", "CL_SCHEDULES": "gpu"},
    # Emulated, unless the tests were started on CUDA: with a GPU, or the stand-in driver.
    "CUDA": {"DEV": "CUDA", **({} if os.environ.get("DEV") == "CUDA" else {"CUDA_EMULATE": 8})},
}


def long_except(cases, *chosen):
    """The cases, for `parametrize`, with all but the chosen ones marked as long."""
    cases = list(cases)
    assert all(case in cases for case in chosen), chosen
    return [
        pytest.param(
            *(x if type(x) is tuple else [x]), marks=[pytest.mark.long] * (x not in chosen)
        )
        for x in cases
    ]


def devices(count, kind=None):
    return tuple(f"{kind or Device.DEFAULT}:{n}" for n in range(count))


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


def has_float64():
    return target_of(Device.DEFAULT).float64


@contextlib.contextmanager
def float64_inside():
    """Allows the warning that a device without float64 gives for ops that use it."""
    with warnings.catch_warnings():
        if not has_float64():
            warnings.filterwarnings("ignore", "this device has no float64")
        yield


def counted(name, *tensors):
    """By how much computing the tensors raises one of the counters."""
    before = getattr(GlobalCounters, name)
    Tensor.realize(*tensors)
    return getattr(GlobalCounters, name) - before


@contextlib.contextmanager
def forgetting_everything(folder=None):
    """No plan or kernel is known but those in `folder`, and none that is made is kept in memory."""
    with (
        tempfile.TemporaryDirectory() as empty,
        Context(MINITENSOR_CACHE=str(folder or empty)),
        mock.patch.object(templates, "_executables", LruCache(64)),
        mock.patch.object(templates.eager, "_families", LruCache(64)),
        mock.patch.object(programs, "_loaded", LruCache(1024)),
    ):
        yield


def kernels_of(compute):
    with forgetting_everything(), mock.patch.object(programs, "load", wraps=programs.load) as load:
        compute()
    return [kernel for call in load.call_args_list for kernel in call.args[0]]


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
        cwd=ROOT,
    )
