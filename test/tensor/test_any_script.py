"""Random scripts, beside NumPy: writes, symbolic sizes, narrow dtypes, the JIT, and failures.

Statements have a few forms each, so most kernels are compiled once for all seeds.
"""

import collections
import contextlib
import dataclasses
import os
import random
import types
import warnings

import numpy as np
import pytest

from minitensor import Tensor, TinyJit, Variable
from minitensor.engine.executable import LaunchSequence
from minitensor.errors import DeviceError, MinitensorError
from minitensor.runtime.allocator import Allocator
from test.common import devices

ROWS, COLUMNS = 5, 4
STATEMENTS = []
Batch = dataclasses.make_dataclass("Batch", ["x"], slots=True)


def statement(function):
    """`function(rng, x, array)` changes the array, then does the same to the tensor."""
    STATEMENTS.append(function)
    return function


def numbers(rng, *shape):
    return np.array([rng.randint(-9, 9) for _ in range(int(np.prod(shape)))], "f").reshape(shape)


@statement
def indexed_write(rng, x, array):
    rows, columns = rng.sample(range(-ROWS, 0), 2), rng.sample(range(COLUMNS), 2)
    key = rng.choice(
        [np.s_[rows], np.s_[rows, columns], np.s_[::2, columns], np.s_[rows, ::-3], np.s_[1, None]]
    )
    array[key] = value = numbers(rng, *array[key].shape)
    x[key] = value


@statement
def chained_write(rng, x, array):
    outer = rng.choice([2, np.s_[1:], np.s_[::2], np.s_[::-1], np.s_[:, 1:]])
    inner = rng.choice([-1, np.s_[:2], np.s_[::-2], rng.sample(range(3), 2)])
    value = numbers(rng, *array[outer][inner].shape)
    if rng.random() < 0.5:
        array[outer][inner] = value
        x[outer][inner] = value
    else:
        array[outer][inner] += value
        x[outer][inner] += Tensor(value).to(x.device)


@statement
def symbolic_size(rng, x, array):
    count, name = rng.randint(0, ROWS), rng.choice(["sum", "max", "argmin", "cumsum"])
    part = x[: Variable("n", 0, ROWS).bind(count)]
    if count == 0 and name in ("max", "argmin"):
        with pytest.raises(MinitensorError, match="no elements"):
            getattr(part, name)(0)
    else:
        assert getattr(part, name)(0).tolist() == getattr(array[:count], name)(0).tolist()


@statement
def symbolic_write(rng, x, array):
    count, value = rng.randint(0, ROWS), numbers(rng, COLUMNS)
    array[:count] = value
    x[: Variable("n", 0, ROWS).bind(count)] = value


@statement
def large_scalar(rng, x, array):
    dtype, scalar = rng.choice(["uint8", "int8", "int16"]), rng.choice([256, -129, 70_000])
    name = rng.choice(["__floordiv__", "__mod__", "__lt__", "__eq__", "__truediv__"])
    narrow = np.abs(array).clip(0, 100).astype(dtype)
    exact = getattr(narrow.astype(np.int64), name)(scalar)
    try:
        found = getattr(x.abs().clamp(0, 100).cast(dtype), name)(scalar)
    except MinitensorError:
        assert name in ("__floordiv__", "__mod__")
    else:
        np.testing.assert_allclose(found.numpy(), exact, rtol=1e-6)


def _replaced(holder, value):
    holder.x = value
    return holder


HOLDERS = [
    (lambda x: {"x": [x]}, lambda held: held["x"][0]),
    (Batch, lambda held: held.x),
    (lambda x, o=types.SimpleNamespace(): _replaced(o, [x]), lambda held: held.x[0]),  # noqa: B008
    (lambda x, o=collections.deque(maxlen=1): o.append((x,)) or o, lambda held: held[0][0]),
]
STEPS = [
    TinyJit(lambda x, held, get=get: x.assign(x.flip(0) + get(held)).sum()) for _, get in HOLDERS
]


@statement
def jitted_step(rng, x, array):
    which, value = rng.randrange(len(HOLDERS)), numbers(rng, COLUMNS)
    array[:] = array[::-1] + value
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TinyJit records")
        total = STEPS[which](x, HOLDERS[which][0](Tensor(value).to(x.device)))
    assert total.item() == array.sum()


class Injected(Exception):
    pass


@contextlib.contextmanager
def failing(monkeypatch, rng):
    """One of the next allocations or runs raises, before or after it has done its work."""
    owner, name = rng.choice([(Allocator, "alloc"), (LaunchSequence, "run")])
    real, calls, is_late = (
        getattr(owner, name),
        iter(range(rng.randint(0, 3), -99, -1)),
        rng.random(),
    )

    def faulty(*arguments):
        if next(calls) != 0:
            return real(*arguments)
        if owner is LaunchSequence and is_late < 0.5:
            real(*arguments)
        raise Injected

    with monkeypatch.context() as patch, contextlib.suppress(Injected):
        patch.setattr(owner, name, faulty)
        yield


def is_lost(x, *candidates):
    """Whether a read raises. If it does not, it must give one of the candidates."""
    try:
        assert x.tolist() in [array.tolist() for array in candidates]
    except DeviceError as error:
        assert "Injected" in str(error)
        return True
    return False


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 40))))
def test_a_random_script_agrees_with_numpy_or_raises(seed, monkeypatch):
    rng = random.Random(seed)

    def stored(array):
        return Tensor(array).shard_(devices(1 + (seed % 5 == 0)), axis=1).realize()

    x = stored(array := numbers(rng, ROWS, COLUMNS))
    for _ in range(8):
        before, earlier, work = (
            array.copy(),
            x * 2 if rng.random() < 0.3 else None,
            rng.choice(STATEMENTS),
        )
        if rng.random() < 0.25:
            with failing(monkeypatch, rng):
                work(rng, x, array)
                x.realize()
            if is_lost(x, before, array):
                x = stored(array)
            array = x.numpy()
        else:
            work(rng, x, array)
            assert x.tolist() == array.tolist()
        assert earlier is None or earlier.tolist() == (before * 2).tolist()
