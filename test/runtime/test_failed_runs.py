"""After a failure at any point, a tensor has its right value or raises. It never has another."""

import re
import signal
import sys

import pytest

from minitensor import Context, Tensor, TinyJit, Variable
from minitensor.backends.cpu.executor import HostBatch
from minitensor.errors import DeviceError, IndexingError


def counting():
    count = Tensor([0.0], device="LLVM").realize()
    step = TinyJit(lambda: count.assign(count + 1).sum())
    assert [step().item() for _ in range(3)] == [1, 2, 3]
    return count, step


def test_threads_that_are_refused_lose_nothing():
    (count, step), doubled = counting(), Tensor([1.0, 2.0], device="LLVM") * 2
    for work in (doubled.realize, step):
        with Context(THREADS=5000), pytest.raises(DeviceError, match="THREADS"):
            work()
    assert (doubled.tolist(), count.item(), step().item()) == ([2, 4], 3, 4)


@pytest.mark.parametrize("error", [DeviceError, SystemExit])
def test_what_a_failed_replay_may_have_half_written_is_never_read(monkeypatch, error):
    def fail(batch, table):
        raise error("unplugged")

    count, step = counting()
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(HostBatch, "run", fail)
        step()
    with pytest.raises(DeviceError, match="unplugged"):
        count.item()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1])
@pytest.mark.parametrize("jitted", [False, True])
def test_a_handler_that_ends_the_script_finds_a_whole_step(monkeypatch, number, jitted):
    (count, step), run = counting(), HostBatch.run
    before = signal.signal(number, lambda *_: sys.exit(1))
    try:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(HostBatch, "run", lambda *x: signal.raise_signal(number) or run(*x))
            step() if jitted else count.assign(count + 1).realize()
    finally:
        signal.signal(number, before)
    assert count.item() == 4


BAD_INDICES = {
    "index 77 is out of range for size 13": lambda x, at: x[at * 11],
    "index -14 is out of range for size 13": lambda x, at: x[at * -2],
    "gather: index -7 is out of range for size 13": lambda x, at: x.gather(0, -at),
    "index 7 is out of range for size 5": lambda x, at: x[: Variable("n", 1, 13).bind(5)][at],
    "index 21 is out of range for size 13": lambda x, at: x[x.int()[at * 3] + 99],
}


@pytest.mark.parametrize("message", BAD_INDICES)
@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit], ids=["eager", "jitted"])
def test_a_bad_index_is_named_with_its_limit_and_line(message, wrap):
    mistake = BAD_INDICES[message]
    line = f"{re.escape(__file__)}:{mistake.__code__.co_firstlineno}: .*{message}"
    with pytest.raises(IndexingError, match=line):
        wrap(mistake)(Tensor.arange(13.0).realize(), Tensor([0, 7])).tolist()


def test_a_write_that_a_bad_index_comes_from_is_not_made():
    position, table = Tensor([0]).realize(), Tensor.arange(4).realize()
    advance = TinyJit(lambda: table[position.assign(position + 1)])
    assert [advance().item() for _ in range(3)] == [1, 2, 3]
    with pytest.raises(IndexingError):
        advance()
    assert position.item() == 3
