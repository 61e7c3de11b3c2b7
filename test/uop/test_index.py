"""The index algebra against Python's own integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from minitensor import Tensor, TinyJit, UOp, Variable, dtypes
from minitensor.errors import IndexingError, ShapeError
from minitensor.uop.index import flatten, unflatten
from minitensor.uop.node import as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import substitute
from test.common import close, normal


def expression(rng, depth):
    """A function of three integers or three nodes."""
    if depth == 0:
        return operator.itemgetter(rng.randrange(3))
    a, b, n = (
        expression(rng, depth - 1),
        expression(rng, rng.randrange(depth)),
        rng.choice([2, 3, 4, 6, 8, 12]),
    )
    return rng.choice(
        [
            lambda v: a(v) * n + b(v),
            lambda v: a(v) - b(v) + n,
            lambda v: a(v) * b(v),
            lambda v: a(v) // n,
            lambda v: a(v) % n,
            lambda v: a(v) // n * n + a(v) % n,
            lambda v: a(v) // n % 3 * n + a(v) % n,
            lambda v: (a(v) * (v[2] + 1) + b(v)) // (v[2] + 1),
            lambda v: a(v) % (v[2] + 1),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_simplification_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(100):
        bounds = [
            (low, low + rng.choice([1, 2, 3, 5, 23]))
            for low in (rng.randint(-6, 2), 0, rng.randrange(3))
        ]
        variables = [Variable(name, *bound) for name, bound in zip("abc", bounds, strict=True)]
        function = expression(rng, 4)
        node = function(variables)
        for _ in range(8):
            values = [rng.randint(*bound) for bound in bounds]
            (result,) = substitute([node], dict(zip(variables, map(as_index, values), strict=True)))
            assert node.vmin <= result.val == function(values) <= node.vmax


def test_equal_sums_are_one_node():
    i, j, n = UOp.range(6, 0), UOp.range(4, 1), Variable("n", 1, 9)
    assert (i * 4 + j) - j + 1 is 1 + 2 * (i + i)
    assert unflatten(i * 4 + j, (6, 4)) == (i, j)
    assert flatten(unflatten(i * 4 + j, (2, 2, 3, 2)), (2, 2, 3, 2)) is i * 4 + j
    assert (n + 1) * (i + 2) is i * n + 2 * n + i + 2


def test_bounds_decide_comparisons():
    position = Variable("position", 0, 1023).bind(5)
    assert (position + 1).val == 6
    assert position < 1024 and not position < 0
    assert position < 7 and not position < 5
    with pytest.raises(ShapeError, match="is not known here"):
        bool(Variable("position", 0, 1023) < 7)
    with pytest.raises(IndexingError, match="does not stay within"):
        Tensor.ones(100)[position]


@pytest.mark.parametrize("value", [1, 7, 16, 40])
def test_symbolic_sizes_in_each_family(make, value):
    array, n = normal(3, 40, 20), Variable("n", 1, 40).bind(value)
    x, part = make(array, requires_grad=True), array[:, :value]
    close(x[:, :n].exp().mean(1), np.exp(part).mean(1))
    close(x[:, :n] @ x[:, :n].transpose(1, 2), part @ part.transpose(0, 2, 1))
    close(x[:, :n].transpose(1, 2) @ x[:, :n], part.transpose(0, 2, 1) @ part)
    close(x[:, :n].sum(0).flatten(), part.sum(0).flatten())
    close(
        x[:, :n].reshape(3, n, 4, 5).permute(0, 2, 1, 3).reshape(3, -1),
        part.reshape(3, value, 4, 5).transpose(0, 2, 1, 3).reshape(3, -1),
    )
    close(x[0].triu(n - 20), np.triu(array[0], value - 20))
    close(x[:, :n].square().sum().gradient(x)[0], 2 * array * (np.arange(40) < value)[:, None])


def test_an_index_must_fit_a_symbolic_size_not_just_its_bound():
    x, n = Tensor.arange(8).realize(), Variable("n", 1, 7).bind(6)
    assert (x[n:][1].item(), x[:n][7:].tolist()) == (7, [])
    for mistake in (lambda: x[n:][2], lambda: x[:n][6], lambda: x[:n].shrink([(0, 7)])):
        with pytest.raises(IndexingError):
            mistake()
    second = TinyJit(lambda n: x[n:][1])
    assert [second(Variable("n", 1, 7).bind(n)).item() for n in (1, 2, 6)] == [2, 3, 7]
    with pytest.raises(IndexingError):
        second(Variable("n", 1, 7).bind(7))


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        (Ops.XOR, lambda a, b: a ^ b),
        (Ops.MUL, lambda a, b: a * b),
        (Ops.MOD, lambda a, b: a % b),
        (Ops.REM, lambda a, b: int(np.fmod(a, b))),
        (Ops.FLOORDIV, lambda a, b: a // b),
        (Ops.TRUNCDIV, lambda a, b: int(a / b)),
    ],
)
def test_bounds_hold_every_value(op, exact):
    for first, second in itertools.product([(0, 5), (-7, 4), (2, 9)], [(1, 2), (3, 6), (-4, -1)]):
        node = UOp(op, dtypes.index, (Variable("a", *first), Variable("b", *second)))
        values = itertools.product(*(range(low, high + 1) for low, high in (first, second)))
        assert all(node.vmin <= exact(a, b) <= node.vmax for a, b in values)
