"""Numbers, offsets and sizes that keep changing compile nothing more, and change no result."""

import gc
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import GPT, MLP

from minitensor import Context, GlobalCounters, Tensor, TinyJit, dtypes, nn, scan
from minitensor.engine import templates
from minitensor.errors import IndexingError, ShapeError
from test import programs
from test.common import close, devices, normal

pytestmark = pytest.mark.filterwarnings("ignore:TinyJit records")


@pytest.fixture(params=[lambda f: f, TinyJit], ids=["eager", "jitted"])
def wrap(request):
    return request.param


def compiles(step, arguments):
    before = GlobalCounters.compile_count
    for argument in arguments:
        step(argument)
    return GlobalCounters.compile_count - before


def test_a_diffusion_sampler_compiles_nothing_after_three_steps(wrap, make):
    weight, start = normal(8, 8), normal(6, 8)
    w, state = make(weight), [make(start), start.astype(np.float64)]

    def denoised(x, t, w, tanh):
        alpha = 1 - t / 50
        return (x - (1 - alpha) * tanh(x @ w + t * 0.1)) / math.sqrt(alpha) + 1

    ours = wrap(lambda x, t: denoised(x, t, w, Tensor.tanh).realize())

    def step(t):
        state[:] = ours(state[0], t), denoised(state[1], t, weight, np.tanh)

    compiles(step, [12, 11, 10])
    assert compiles(step, range(9, -1, -1)) == 0
    close(state[0], state[1], 1e-4)


def test_a_sliding_window_and_a_loop_over_columns_compile_nothing_more(wrap):
    values = normal(40, 12)
    x, out = Tensor(values), Tensor.zeros(40, 12).contiguous().realize()
    window = wrap(lambda i: x[i : i + 5].mean(0))

    @wrap
    def column(j):
        out[:, j] = x[:, j] * j

    def step(i):
        close(window(3 * i), values[3 * i : 3 * i + 5].mean(0))
        column(i)
        out.realize()

    compiles(step, range(3))
    assert compiles(step, range(3, 12)) == 0
    close(out, values * np.arange(12, dtype=np.float32))
    with pytest.raises(IndexingError, match="12 is out of range for an axis of size 12"):
        column(12)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_number_keeps_every_digit_and_its_sign(dtype):
    one = Tensor([1.0], dtype=dtype)
    numbers = [2.5, 3.5, 4.5, 0.1, 1 + 2**-52, -0.0, 0.0, math.inf, -math.inf, math.nan, 6e-8]

    def step(number):
        found = one.full_like(number).maximum(-math.inf * one).double().numpy()
        expected = torch.tensor([number], dtype=getattr(torch, dtype)).double().numpy()
        np.testing.assert_array_equal(found, expected)
        assert math.isnan(number) or np.signbit(found) == np.signbit(expected)

    compiles(step, numbers[:3])
    assert compiles(step, numbers[3:]) == 0


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint32, dtypes.int64, dtypes.uint64])
def test_an_integer_keeps_its_value(dtype):
    zero = Tensor([0], dtype=dtype)
    numbers = [3, 4, 5, dtype.min, dtype.max, dtype.max - 1]
    assert [(zero | n).item() for n in numbers] == numbers


class CNN:
    def __init__(self):
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm(8)
        self.second, self.head = nn.Conv2d(8, 8, 3, stride=2, padding=1), nn.Linear(8, 5)

    def __call__(self, x):
        x = self.norm(self.first(x)).relu().max_pool2d()
        return self.head(self.second(x).relu().mean((2, 3)))


def _rows(n):
    return normal(n, 12), np.arange(n) % 5


def _images(n):
    return normal(3, 3, n, n), np.arange(3)


def _tokens(n):
    tokens = np.random.default_rng(n).integers(20, size=(2, n + 1))
    return tokens[:, :-1], tokens[:, 1:]


TRAININGS = {
    "mlp": (lambda: MLP(12, 32, 5), _rows, [40, 8, 64, 21, 13, 55, 30, 9], [12, 32, 33, 63]),
    "cnn": (CNN, _images, [16, 24, 8, 32, 40, 48, 56, 64], [9, 12, 23, 50]),
    "gpt": (lambda: GPT(20, 64, 16, 2, 1), _tokens, [40, 8, 64, 21, 13, 55, 30, 9], [16, 20, 63]),
}


@pytest.mark.parametrize("name", TRAININGS)
def test_training_compiles_nothing_between_eight_sizes(name, wrap):
    build, batch, seen, between = TRAININGS[name]
    model = build()
    optimizer = nn.optim.SGD(nn.state.get_parameters(model), 0.01)

    @Tensor.train()
    def gradients(x, labels):
        optimizer.zero_grad()
        loss = model(x).sparse_categorical_crossentropy(labels).backward()
        return loss.realize(*(p.grad for p in optimizer.params))

    ours = wrap(gradients)

    def step(n, function=ours):
        loss = function(*map(Tensor, batch(n)))
        return [loss.numpy(), *(p.grad.numpy() for p in optimizer.params)]

    def train(n):
        step(n)
        optimizer.step()

    compiles(train, seen)
    assert compiles(train, between) == 0
    data = batch(between[-1])
    batch = lambda n: data  # noqa: E731
    found = step(0)
    with Context(NOOPT=1):
        programs.assert_same(found, step(0, gradients))


@pytest.mark.parametrize(
    "name, axis, seen, between",
    [
        ("mlp", 0, [40, 8, 64, 21, 13, 55], [12, 33]),
        ("gpt", 0, [40, 8, 64, 21, 55, 50], [20, 60]),
        ("gpt", 1, [40, 8, 64], [20, 34]),
    ],
    ids=["batch", "length", "split_length"],
)
def test_sharded_training_compiles_nothing_between_its_sizes(name, axis, seen, between):
    build, batch = TRAININGS[name][:2]
    parameters = nn.state.get_parameters(model := build())
    Tensor.realize(*(p.requires_grad_().to_(devices(2)) for p in parameters))

    @Tensor.train()
    def step(n):
        Tensor.manual_seed(n)
        x, labels = (Tensor(array).shard(devices(2), axis) for array in batch(n))
        loss = model(x).dropout(0.1).sparse_categorical_crossentropy(labels)
        results = loss, *loss.gradient(*parameters)
        Tensor.realize(*results)
        return [result.numpy() for result in results]

    compiles(step, seen)
    assert compiles(step, between) == 0
    found = step(between[-1])
    with Context(NOOPT=1):
        programs.assert_same(found, step(between[-1]))


def test_a_loop_compiles_nothing_for_a_new_length_or_number():
    weight = normal(4, 4) / 2

    def step(n):
        xs, rate = normal(n, n + 1, 4), 1 / n
        ours, theirs = Tensor(weight, requires_grad=True), torch.tensor(weight, requires_grad=True)
        _, ys = scan(
            lambda h, x: ((h @ ours + x * rate).tanh(), h), Tensor.zeros(n + 1, 4), Tensor(xs)
        )
        states = [torch.zeros(n + 1, 4)]
        for x in torch.tensor(xs[:-1]):
            states.append((states[-1] @ theirs + x * rate).tanh())
        ys.square().sum().backward()
        torch.stack(states).square().sum().backward()
        close(ours.grad, theirs.grad, 1e-4)

    compiles(step, [5, 20, 9])
    assert compiles(step, [6, 13, 19]) == 0


# Each takes a tensor, and what has the functions for it.
FOLLOW_THE_SIZE = {
    "global_mean": lambda x, f: f.adaptive_avg_pool2d(x, 1),
    "global_maximum": lambda x, f: f.adaptive_max_pool2d(x, 1),
    "even_maxima": lambda x, f: f.adaptive_max_pool2d(x, 2),
    "uneven_means": lambda x, f: f.adaptive_avg_pool2d(x, 7),
    "whole_mean": lambda x, f: f.avg_pool2d(x, tuple(x.shape[2:])),
    "whole_maximum": lambda x, f: f.max_pool2d(x, tuple(x.shape[2:])),
    "diagonal": lambda x, f: x.diagonal(1, 2, 3),
    "median": lambda x, f: x.median(),
}


@pytest.mark.parametrize("name", FOLLOW_THE_SIZE)
def test_an_op_that_computes_with_a_size_compiles_nothing_for_a_new_one(name):
    def step(n):
        # Some have the same graph, and would find each other's plans for single sizes.
        op, x = FOLLOW_THE_SIZE[name], normal(2, 3 + list(FOLLOW_THE_SIZE).index(name), n, n)
        ours, theirs = Tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
        found, expected = op(ours, Tensor), op(theirs, F)
        found.square().sum().backward()
        expected.square().sum().backward()
        close(found.realize(ours.grad), expected)
        close(ours.grad, theirs.grad)

    compiles(step, [16, 60, 30])
    assert compiles(step, [18, 34, 46]) == 0


def test_sizes_that_were_equal_are_not_one_size():
    def product(a, b):
        return Tensor(normal(a)).reshape(-1, 4) * Tensor(normal(b)).reshape(-1, 4)

    for n in range(8, 80, 4):
        assert product(n, n).numpy().shape == (n // 4, 4)
    assert product(4, 8).numpy().shape == (2, 4)
    with pytest.raises(ShapeError):
        product(8, 12)
    for shape in [(n, n) for n in range(5, 10)] + [(6, 9), (9, 1), (1, 7)]:
        x = normal(*shape)
        close(Tensor(x).T.cumsum(0).flatten(), x.T.cumsum(0).flatten())


def test_a_guess_at_how_sizes_are_related_is_tested_for_each_graph():
    def both(x, pool, conv):
        return pool(x, 2).sum() + conv(x, x[:1, :, :3, :3], stride=2, padding=1).sum()

    for n in [8, 12, 16, 10, 9, 13]:  # n // 2 and (n + 1) // 2 are equal at first
        x = normal(1, 2, n, n)
        close(
            both(Tensor(x), Tensor.max_pool2d, Tensor.conv2d),
            both(torch.tensor(x), F.max_pool2d, F.conv2d),
            1e-4,
        )


def _cost_of(step):
    gc.collect()
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    step()
    peak = sum(GlobalCounters.mem_peak_per_device.values()) - before
    return GlobalCounters.kernel_count, GlobalCounters.global_ops, GlobalCounters.global_mem, peak


def test_memory_and_counters_follow_the_real_sizes():
    def step(n):
        x = Tensor(normal(4, n, 16))
        ((x @ x.transpose(1, 2)).softmax(-1) @ x).realize()

    fixed = _cost_of(lambda: step(33))
    compiles(step, [250, 40, 100])
    templates._executables.clear()
    assert compiles(step, [34]) == 0
    assert _cost_of(lambda: step(33)) == fixed


def test_an_index_is_checked_against_the_real_size():
    def pick(n, at):
        return Tensor(np.arange(n))[Tensor([at])].item()

    assert [pick(n, n - 1) for n in (20, 30, 40, 25)] == [19, 29, 39, 24]
    with pytest.raises(
        IndexingError, match=r"test_templates.py:\d+.*26 is out of range for size 26"
    ):
        pick(26, 26)


def test_a_few_sizes_that_stay_get_kernels_of_their_own():
    def step(n):
        close(Tensor.ones(n, 37).contiguous().sum(0), np.full(37, n, np.float32))

    compiles(step, [101, 102, 103])
    assert compiles(step, [104] * 10) == 0
    assert compiles(step, [104] * 30) > 0
    assert compiles(step, [104] * 40 + [105]) == 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 16))))
def test_random_programs_with_other_sizes_and_numbers_agree_with_noopt(seed):
    def run(more):
        def place(x):
            split = x.shard(devices(2), x.ndim - 1 if x.ndim else None) if seed % 3 == 2 else x
            return split * (1 + more / 32)

        return programs.run(seed, place, length=3, rng=programs.Resized(seed, more))

    found = {more: run(more) for more in (6, 12, 18, 9, 24)}
    with Context(NOOPT=1):
        for more in (9, 24):
            programs.assert_same(found[more], run(more))
