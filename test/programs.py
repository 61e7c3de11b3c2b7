"""Random programs over every op, for the property tests."""

import itertools
import random

import numpy as np

import minitensor
from minitensor import Tensor
from minitensor.trace.tree import map_tensors, tensors_in

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 17)
STEPS = []
TOLERANCES = {"float32": 1e-4, "float64": 1e-11}


def step(function):
    """Registers `function(rng, x, new)`, where `new(*shape)` makes another input."""
    STEPS.append(function)
    return function


def _axis(rng, x):
    return rng.randrange(x.ndim)


@step
def unary(rng, x, new):
    name = rng.choice(["tanh", "sin", "cos", "erf", "sigmoid", "gelu", "softplus", "neg", "silu"])
    return getattr(x, name)()


@step
def positive_only(rng, x, new):
    return getattr(x.square() + 1, rng.choice(["sqrt", "log", "log2", "reciprocal"]))()


@step
def binary(rng, x, new):
    y = new(*(rng.choice([1, n, n]) for n in x.shape[rng.randrange(x.ndim + 1) :]))
    results = [x + y, y - x, x * y, x / (y.abs() + 1), x.maximum(y), (y > 0).where(x, y.exp())]
    return rng.choice([*results, (y.abs() + 1) ** x.tanh()])


@step
def with_itself(rng, x, new):
    return x * x.flip(_axis(rng, x)).tanh() + x


@step
def casts(rng, x, new):
    total = x.double().sum(_axis(rng, x), keepdim=True).cast(x.dtype)
    return total + (new(*x.shape) * 3).int().sum()


@step
def reduce(rng, x, new):
    axes = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    name = rng.choice(["sum", "sum", "mean", "max", "min", "logsumexp", "prod"])
    x = x.tanh() / 4 + 1 if name == "prod" else x
    return getattr(x, name)(axes, keepdim=rng.random() < 0.5)


@step
def normalise(rng, x, new):
    axis = _axis(rng, x)
    return rng.choice([x.softmax(axis), x.log_softmax(axis), x.layernorm(axis, eps=0.5)])


@step
def reshape(rng, x, new):
    sizes, left = [], x.numel()
    for _ in range(rng.randrange(4)):
        sizes.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= sizes[-1]
    return x.reshape(*sizes, left)


@step
def permute(rng, x, new):
    return x.permute(rng.sample(range(x.ndim), x.ndim))


@step
def expand(rng, x, new):
    grown = x.unsqueeze(axis := rng.randrange(x.ndim + 1))
    return grown.expand([3 if at == axis else -1 for at in range(grown.ndim)])


def _slices(rng, x):
    starts = [rng.randrange(n) for n in x.shape]
    return tuple(rng.choice([slice(None), slice(s, None, rng.choice([1, 2, -1]))]) for s in starts)


@step
def slicing(rng, x, new):
    return x[_slices(rng, x)]


@step
def slice_write(rng, x, new):
    key, written = _slices(rng, x), x * 1
    written[key] = new(*x[key].shape) + (x[key] if rng.random() < 0.5 else 0)
    return written


@step
def pad(rng, x, new):
    amounts = [rng.choice([None, (rng.randrange(3), rng.randrange(3))]) for _ in x.shape]
    return x.pad(amounts, value=rng.choice([0, 1.5]))


@step
def cat(rng, x, new):
    axis = _axis(rng, x)
    other = new(*(rng.choice(SIZES) if at == axis else n for at, n in enumerate(x.shape)))
    return x.cat(other, dim=axis).roll(1, axis)


@step
def unfold(rng, x, new):
    axis = _axis(rng, x)
    return x.unfold(axis, rng.randint(1, min(3, x.shape[axis])), rng.randint(1, 3))


@step
def matmul(rng, x, new):
    weight = new(*x.shape[:-2][: rng.choice([0, 9])], x.shape[-1], rng.choice(SIZES))
    return x @ weight / 2


@step
def convolve(rng, x, new):
    image = x.reshape(x.shape[0], 1, -1, x.shape[-1] if x.ndim > 1 else 1)
    image = image.conv2d(new(3, 1, 2, 3), new(3), stride=rng.randint(1, 2), padding=2) / 2
    return rng.choice([image, image.avg_pool2d(), (image + new(*image.shape)).max_pool2d()])


@step
def attend(rng, x, new):
    x = x if x.ndim > 1 else x.unsqueeze(0)
    return x.scaled_dot_product_attention(new(*x.shape), x, is_causal=rng.random() < 0.5)


def _positions(rng, new, size, *shape):
    return (new(*shape).detach().abs() * 1000).int() % size


@step
def gather(rng, x, new):
    axis = _axis(rng, x)
    shape = [rng.choice(SIZES) if at == axis else n for at, n in enumerate(x.shape)]
    return x.gather(axis, _positions(rng, new, x.shape[axis], *shape))


@step
def pick_and_put(rng, x, new):
    rows, written = _positions(rng, new, x.shape[0], rng.choice(SIZES)), x * 1
    written[rows] = 2.0
    return x[rows].sum(0) + written


@step
def loss(rng, x, new):
    labels = _positions(rng, new, x.shape[-1], *x.shape[:-1])
    return x.sparse_categorical_crossentropy(labels, reduction=rng.choice(["none", "mean"]))


@step
def without_data(rng, x, new):
    x = x + Tensor.arange(x.shape[-1], dtype=x.dtype) / 9 + Tensor.rand(x.shape)
    return x.tril(rng.randint(-1, 1)) if x.ndim > 1 else x.contiguous()


@step
def more_functions(rng, x, new):
    bounded = getattr(x.tanh() / 2, rng.choice(["asin", "acos", "atanh", "tan", "sinh"]))()
    return getattr(x, rng.choice(["atan", "asinh", "elu", "mish", "softsign"]))().logaddexp(bounded)


@step
def scan(rng, x, new):
    axis, distinct = _axis(rng, x), x + new(*x.shape)
    return rng.choice(
        [x.cumsum(axis), x.tanh().cumprod(axis), x.logcumsumexp(axis), distinct.cummax(axis)[0]]
    )


@step
def sort(rng, x, new):
    axis, distinct = _axis(rng, x), x + new(*x.shape)
    return rng.choice(
        [distinct.sort(axis)[0], distinct.topk(rng.randint(1, x.shape[axis]), axis)[0]]
    )


@step
def scatter(rng, x, new):
    axis, how = _axis(rng, x), rng.choice(["sum", "prod", "mean", "amax", "amin"])
    return x.scatter_reduce(axis, _positions(rng, new, x.shape[axis], *x.shape), new(*x.shape), how)


@step
def select(rng, x, new):
    mask = new(*x.shape) > 0
    return x.masked_select(mask, size=7).sum() + x[mask].sum() / 9 + x


@step
def resample(rng, x, new):
    image = x.reshape(x.shape[0], 1, -1)
    return rng.choice(
        [image.interpolate([rng.choice(SIZES)]), image.conv_transpose2d(new(1, 2, 3), stride=2)]
    )


@step
def formulas(rng, x, new):
    return Tensor.einsum("...i,iji->j...", x, new(x.shape[-1], 3, x.shape[-1])) / 2


def unrolled(fn, init, xs=None, length=None, reverse=False):
    """`scan`, as a Python loop."""
    length = tensors_in(xs)[0].shape[0] if length is None else length
    carry, ys = init, [None] * length
    for at in reversed(range(length)) if reverse else range(length):
        carry, ys[at] = fn(carry, map_tensors(lambda x, at=at: x[at], xs))
    stacks = (Tensor.stack(*parts) for parts in zip(*map(tensors_in, ys), strict=True))
    return carry, map_tensors(lambda _: next(stacks), ys[0])


def python_while(cond, body, state):
    while cond(state):
        state = body(state)
    return state


LOOPS = {"scan": minitensor.scan, "while": minitensor.while_loop}  # a test may put in Python's


def _body(rng, new):
    """A random function of a tensor. Each call makes the same choices, and has the same inputs."""
    state, made = rng.getstate(), []

    def function(x):
        rng.setstate(state)
        positions = itertools.count()

        def same(*shape):
            if (at := next(positions)) == len(made):
                made.append(new(*shape))
            return made[at]

        # One reads a value, and the other draws numbers that depend on the kind of loop.
        steps = [x for x in (*STEPS, loop) if x not in (select, without_data)]
        for _ in range(rng.randint(1, 2)):
            x = _bounded(rng, rng.choice(steps)(rng, x if x.shape else x.reshape(1), same), 400)
        return x

    return function


def _shaped_like(x, like):
    return x.flatten().repeat(-(-like.numel() // x.numel()))[: like.numel()].reshape(like.shape)


def loop(rng, x, new):
    x, length = _bounded(rng, x, 400), rng.choice(SIZES) % 4 + 1
    xs, other = new(length, *x.shape), rng.choice([x, new(*x.shape), Tensor.zeros_like(x)])
    wiring, reverse, recomputes = rng.randrange(4), rng.random() < 0.5, rng.random() < 0.2
    function = _body(rng, new)

    def body(carry, given):
        a, b = carry
        y = function([a + given, given, a * b + given, b.sin() + x][wiring])
        mixed = (_shaped_like(y, a).cast(a.dtype) + b).tanh()
        return [(mixed, a), (a * mixed, b), (b, mixed), (mixed + given, mixed)][wiring], y

    body = minitensor.parallel.recompute(body) if recomputes else body
    (a, b), ys = LOOPS["scan"](body, (x, other), xs, reverse=reverse)
    return rng.choice([a, ys, ys + _shaped_like(a - b, ys)])


def loop_while(rng, x, new):
    x = _bounded(rng, x, 400)
    rounds, function = _positions(rng, new, 3, 1) + 1, _body(rng, new)

    def body(state):
        return state[0] - 1, _shaped_like(function(state[1]), x).cast(x.dtype).tanh() + state[1]

    return x + LOOPS["while"](lambda state: state[0] > 0, body, (rounds, x))[1].detach()


def _bounded(rng, x, most):
    while x.ndim > 4 or x.numel() > most:
        x = x.mean(rng.randrange(x.ndim))
    return x


class Resized(random.Random):
    """Makes the same choices whatever `more` is, but adds a multiple of that to most sizes."""

    def __init__(self, seed, more):
        super().__init__(seed)
        self.more = more

    def _randbelow(self, n):
        return int(self.random() * n)

    def choice(self, options):
        picked = super().choice(options)
        return picked + self.more * (picked % 3) if options is SIZES and picked > 1 else picked


def run(seed, place=lambda tensor: tensor, length=6, rng=None, steps=None):
    """A program's result, then each input's gradient. `place` moves inputs and intermediates."""
    rng, data, inputs = rng or random.Random(seed), np.random.default_rng(seed), []
    dtype = np.float64 if seed % 4 == 3 else np.float32
    steps = steps or STEPS + [loop, loop, loop_while] * 4 * (seed % 11 == 5)  # they take longest
    Tensor.manual_seed(seed)

    def new(*shape):
        inputs.append(place(Tensor(data.standard_normal(shape).astype(dtype))).detach())
        return inputs[-1].requires_grad_()

    x = new(*(rng.choice(SIZES) for _ in range(rng.randint(1, 3))))
    for _ in range(length):
        x = _bounded(rng, rng.choice(steps)(rng, x if x.shape else x.reshape(1), new), 3000)
        if rng.random() < 0.15:
            x = place(x)
    (x * new(*x.shape).detach()).sum().backward()
    for tensor in inputs:
        assert tensor.grad is None or tensor.grad.placement == tensor.placement
    # A short loop may give zeros to an input that no gradient reaches when it is unrolled.
    results = [x, *(each.zeros_like() if each.grad is None else each.grad for each in inputs)]
    Tensor.realize(*results)
    return [tensor.numpy() for tensor in results]


def assert_same(actual, expected):
    """Each array by its own scale. The least is for a gradient whose terms cancel."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        tolerance, scale = TOLERANCES[theirs.dtype.name], np.abs(theirs).max(initial=0.1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
