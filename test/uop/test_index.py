"""The index algebra against Python's own integers."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from minitensor import Tensor, TinyJit, UOp, Variable, dtypes
from minitensor.errors import IndexingError, ShapeError
from minitensor.schedule.steps import Sizes
from minitensor.uop.index import exact_quotient, flatten, footprint, strides_in, terms_of, unflatten
from minitensor.uop.node import as_index
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Symbol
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


DENSE = [UOp(Ops.VAR, dtypes.index, (), Symbol(name, 2, 9, is_dense=True)) for name in "ST"]
SIZES = [
    lambda s, t: s,
    lambda s, t: t,
    lambda s, t: 2,
    lambda s, t: 6,
    lambda s, t: t - 1,
    lambda s, t: s + t,
    lambda s, t: 2 * s + 4,
    lambda s, t: (t + 1) // 2,
    lambda s, t: 4 * s * t,
]


def value_at(node, values):
    return substitute([as_index(node)], {x: as_index(n) for x, n in values.items()})[0].val


def moved(rng, sizes, index):
    """A position after random views. It does the same to integers as to nodes."""
    for _ in range(3):
        flat, order = 0, rng.sample(range(len(sizes)), len(sizes))
        for axis in order:
            at = sizes[axis] - 1 - index[axis] if rng.random() < 0.2 else index[axis]
            flat = flat * sizes[axis] + at
        flat, index = flat + rng.choice([0, 0, 0, 1, -3, sizes[0], -sizes[1]]), []
        for size in sizes[:0:-1]:
            flat, index = flat // size, [flat % size, *index]
        index = [flat, *index]
    return [*index, flat * sizes[0] // (sizes[1] * sizes[2]), flat % (2 * sizes[1])]


@pytest.mark.parametrize("seed", range(10))
def test_dense_sizes_keep_values_bounds_and_strides(seed):
    rng = random.Random(seed)
    for _ in range(12):
        forms, views = rng.choices(SIZES, k=3), rng.random()
        sizes = [form(*DENSE) for form in forms]
        counters = [UOp.range(size, axis) for axis, size in enumerate(sizes)]
        nodes = list(map(as_index, moved(random.Random(views), sizes, counters)))
        for _ in range(4):
            given = [rng.choice([2, 9, rng.randint(2, 9)]) for _ in DENSE]
            shape = [form(*given) for form in forms]
            index = [rng.choice([0, size - 1, rng.randrange(size)]) for size in shape]
            values = dict(zip(DENSE + counters, given + index, strict=True))
            for node, exact in zip(nodes, moved(random.Random(views), shape, index), strict=True):
                assert node.vmin <= value_at(node, values) == exact <= node.vmax
                steps = (value_at(x * k, values) for x, k in strides_in(node).items())
                assert sum(steps, terms_of(node)[1]) == exact


def test_dense_footprints_and_quotients_are_those_of_integers():
    for forms in itertools.combinations_with_replacement(SIZES, 3):
        *parts, other = (form(*DENSE) for form in forms)
        whole = footprint(parts)
        assert whole is footprint(parts[::-1]) or isinstance(whole, int)
        assert exact_quotient(whole, parts[0]) is not None
        for given in [(2, 2), (9, 4), (5, 7)]:
            value_of = Sizes(dict(zip(DENSE, given, strict=True)))
            assert value_of(whole) == math.prod(form(*given) for form in forms[:2])
            if (quotient := exact_quotient(whole, other)) is not None:
                assert value_of(quotient) * forms[2](*given) == value_of(whole)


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
