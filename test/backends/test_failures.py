"""A device may refuse a launch. No tensor may then show what happened to be in its memory."""

import contextlib
from unittest import mock

import pytest

from minitensor import Context, Tensor, TinyJit
from minitensor.errors import DeviceError
from test.backends import outside

MANY = 2048  # times two values, which is too large for a result to be computed aside


@pytest.fixture(autouse=True)
def outside_the_package():
    with Context(DEV="OUTSIDE"):
        yield


@contextlib.contextmanager
def refused():
    error = DeviceError("too many resources")
    with mock.patch.object(outside.Executor, "run", side_effect=error), pytest.raises(DeviceError):
        yield


def test_a_result_that_was_refused_raises_again_and_its_inputs_stay(make):
    x = make([1.0, 2.0] * MANY).realize()
    y = x + 1
    with refused():
        y.realize()
    jitted = TinyJit(lambda x: x * 2)
    assert [jitted(x).tolist() for _ in range(3)] == [[2, 4] * MANY] * 3
    for use in (y.tolist, (y * 2).tolist, y.to("LLVM").tolist, lambda: jitted(y)):
        with pytest.raises(DeviceError, match=r"no value.*too many resources"):
            use()
    assert (x + 1).tolist() == [2, 3] * MANY


def test_a_result_that_still_has_its_graph_is_computed_again():
    x = Tensor([1.0, 2.0], requires_grad=True).realize()
    y = x.square()
    with refused():
        y.realize()
    assert y.tolist() == [1, 4]


def test_a_tensor_that_was_being_overwritten_can_be_given_a_value_again():
    x = Tensor([1.0, 2.0] * MANY).realize()
    x += 1
    with refused():
        x.realize()
    with pytest.raises(DeviceError, match="no value"):
        x.tolist()
    assert x.assign(Tensor([5.0, 6.0] * MANY)).tolist() == [5, 6] * MANY


def test_a_small_write_that_was_refused_loses_nothing():
    x = Tensor([1.0, 2.0]).realize()
    x += 1
    with refused():
        x.realize()
    assert x.tolist() == [2, 3]
