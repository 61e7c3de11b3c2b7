"""`while_loop`, against Python's own."""

import os
import signal
import threading

import numpy as np
import pytest

from minitensor import Tensor, TinyJit, Variable, scan, while_loop
from minitensor.errors import DTypeError, IndexingError, JitError, MinitensorError, ShapeError
from test.common import close, counted, devices, normal


def collatz_steps(n):
    def step(state):
        n = state["n"]
        return {"n": (n % 2 == 0).where(n // 2, 3 * n + 1), "steps": state["steps"] + 1}

    return while_loop(lambda state: state["n"] != 1, step, {"n": n, "steps": 0})["steps"]


@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit])
def test_the_data_decides_how_long_it_runs(wrap):
    steps = wrap(collatz_steps)
    assert [steps(Tensor(n)).item() for n in (6, 1, 27)] == [8, 0, 111]


def test_counters_count_the_iterations_that_ran():
    none, eight, sixteen = (counted("kernel_count", collatz_steps(Tensor(n))) for n in (1, 6, 7))
    assert sixteen - eight == eight - none >= 8


def test_loops_of_both_kinds_nest():
    _, steps = scan(lambda c, n: (c, collatz_steps(n)), None, Tensor([6, 1, 7]))
    assert steps.tolist() == [8, 0, 16]
    cubed = while_loop(
        lambda x: x < 100, lambda x: scan(lambda c, _: (c * x, None), x, length=2)[0], 2
    )
    assert cubed.item() == 512


@pytest.mark.parametrize("count", [1, 3])
def test_newtons_method_on_shards(count):
    values = np.abs(normal(5)) + 0.5
    a = Tensor(values).shard(devices(count), 0)
    root = while_loop(
        lambda x: (x * x - a).abs().max() > 1e-5, lambda x: (x + a / x) / 2, Tensor.ones(5)
    )
    close(root, np.sqrt(values))


def test_random_numbers_are_new_in_each_iteration():
    draws, last = while_loop(lambda s: s[1] > 0.02, lambda s: (s[0] + 1, Tensor.rand(())), (0, 1.0))
    assert 1 < draws.item() < 1000 and last.item() <= 0.02


def test_its_results_are_computed_together():
    a, b = while_loop(
        lambda s: s[0] < 9, lambda s: (s[0] + 1, s[1] * 2), (Tensor([0]), Tensor([1]))
    )
    assert (a.item(), counted("kernel_count", b), b.item()) == (9, 0, 512)


def test_a_read_that_is_not_kept_computes_the_other_results_too():
    a, b = while_loop(
        lambda s: s[0] < 9, lambda s: (s[0] + 1, s[1] * 2), (Tensor([0]), Tensor([1]))
    )
    read = (a + 1).item()
    assert (read, counted("kernel_count", b), b.item()) == (10, 0, 512)


def test_it_has_no_gradient():
    x = Tensor([1.5], requires_grad=True)
    result = while_loop(lambda x: x < 9, lambda x: x * x, x)
    with pytest.raises(MinitensorError, match="while_loop on the way has no gradient"):
        result.sum().backward()
    assert (result.detach() * x).sum().gradient(x)[0].item() == pytest.approx(1.5**8)


@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit])
def test_ctrl_c_ends_an_endless_loop_and_loses_nothing(wrap):
    weight = Tensor([1.0]).realize()

    @wrap
    def step(limit):
        last = while_loop(lambda x: x < limit, lambda x: (x + 1) % 5, weight * 0)
        Tensor.realize(last)
        return weight.assign(weight + last).realize()

    step(Tensor([3.0]))
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        step(Tensor([9.0]))
    timer.join()
    assert step(Tensor([2.0])).item() == 6


@pytest.mark.parametrize(
    ("cond", "body", "error", "message"),
    [
        (lambda x: x.sum(), lambda x: x, DTypeError, "must return a bool tensor"),
        (lambda x: True, lambda x: x, DTypeError, "must return a bool tensor"),
        (lambda x: x < 1, lambda x: x, ShapeError, "must return one element"),
        (lambda x: x[0] < 1, lambda x: x[:1], ShapeError, r"state has shape \(2,\)"),
        (lambda x: x[0] < 1 and x[1] < 1, lambda x: x, JitError, "value is read"),
    ],
)
def test_misuse(cond, body, error, message):
    with pytest.raises(error, match=message):
        while_loop(cond, body, Tensor([0.0, 1.0]))


@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit])
@pytest.mark.parametrize("count", [1, 2])
def test_an_index_is_checked_only_if_an_iteration_runs(wrap, count):
    table, order = Tensor([1.0, 2.0]).shard(devices(count), 0), Tensor([1, 0]).to(devices(count))

    @wrap
    def guarded(at):
        return while_loop(lambda x: (at < 2) & (x < 4), lambda x: x + table[order[at]], 0.0)

    @wrap
    def counted_out(at, length):
        return scan(lambda x, _: (x + table[at], None), 0.0, length=length)[0]

    length = Variable("length", 0, 9)
    assert [guarded(Tensor(at)).item() for at in (0, 7)] == [4, 0]
    assert [counted_out(Tensor(at), length.bind(n)).item() for at, n in ((1, 3), (7, 0))] == [6, 0]
    with pytest.raises(IndexingError, match=r"test_while_loop.py.*index -7 is out of range"):
        guarded(Tensor(-7)).item()
    with pytest.raises(IndexingError, match=r"test_while_loop.py.*index 7 is out of range"):
        counted_out(Tensor(7), length.bind(1)).item()
