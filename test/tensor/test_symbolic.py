"""A symbolic size or value acts as the number that it stands for, or is refused."""

import operator

import numpy as np
import pytest

from minitensor import Tensor, TinyJit, UOp, Variable, nn
from minitensor.errors import MinitensorError
from test.common import close, normal

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def size(value):
    return Variable("n", 0, 6).bind(value)


@pytest.mark.parametrize("compare", COMPARISONS)
def test_a_branch_on_a_variable_follows_its_value(compare):
    x, traces = Tensor([1.0]), []

    @TinyJit
    def branch(n):
        traces.append(n)
        return x * n if compare(n, 2) else -x

    for value in [0, 2, 5, 2, 1, 3, 2, 6] * 2:
        assert bool(compare(size(value), 2)) == compare(value, 2)
        assert bool(compare(3, size(value) + 1)) == compare(3, value + 1)
        assert branch(size(value)).item() == (value if compare(value, 2) else -1)
    assert len(traces) <= 3


def test_shapes_compare_by_value():
    x = Tensor.ones(6, 2)
    assert x[: size(3)].shape == (3, 2) != x[: size(4)].shape
    assert x[: size(3)].shape == x[size(3) :].shape


def test_a_kernel_compares_values_and_cannot_branch_on_them():
    def run(body):
        def kernel(out, x):
            i, j = UOp.range(2, 0), UOp.range(2, 1)
            return out[i, j].store(body(i, j, x[j])).end(i, j).sink()

        return Tensor.empty(2, 2).custom_kernel(Tensor([0.0, np.nan]), fxn=kernel)[0].tolist()

    assert run(lambda i, j, x: i == j) == [[1, 0], [0, 1]]
    assert run(lambda i, j, x: x == 0) == run(lambda i, j, x: x == x) == [[1, 0], [1, 0]]
    for condition in (lambda i, j, x: i == j, lambda i, j, x: i != 0, lambda i, j, x: x == 0):
        with pytest.raises(MinitensorError, match="where"):
            run(lambda *values, condition=condition: 1.0 if condition(*values) else 0.0)


def batch_norm(x, n):
    with Tensor.train():
        return (norm := nn.BatchNorm(4))(x).sum() + norm.running_var


OPS = {
    "max": lambda x, n: x.max(0),
    "argmin": lambda x, n: x.argmin(0),
    "mean": lambda x, n: x.mean(0),
    "var": lambda x, n: x.var(0),
    "logsumexp": lambda x, n: x.logsumexp(0),
    "cummax": lambda x, n: x.cummax(0)[0],
    "sort": lambda x, n: x.sort(0)[0],
    "topk": lambda x, n: x.topk(2, 0)[0],
    "second": lambda x, n: x[1],
    "last": lambda x, n: x[-1],
    "tail": lambda x, n: x[-2:],
    "inner": lambda x, n: x[1:-1],
    "pick": lambda x, n: x[Tensor([0, -2])],
    "gather": lambda x, n: x.gather(0, Tensor([[0, 1]])),
    "scatter": lambda x, n: x.scatter(0, Tensor([[1]]), Tensor([[9.0]])),
    "item": lambda x, n: Tensor(x[:, 0].item()),
    "pool": lambda x, n: x.reshape(1, 1, n, 4).max_pool2d(2),
    "convolve": lambda x, n: x.reshape(1, 1, n, 4).conv2d(Tensor.ones(1, 1, 3, 3)),
    "pad": lambda x, n: x.pad(((-1, 0), None)),
    "labels": lambda x, n: x.T.sparse_categorical_crossentropy(Tensor([0, 1, 0, 1])),
    "attend": lambda x, n: Tensor.ones(8, 4).scaled_dot_product_attention(x, x),
    "batch norm": batch_norm,
    "ones": lambda x, n: Tensor.ones(n - 2),
    "random": lambda x, n: Tensor.rand(n - 2) < 2,
    "expand": lambda x, n: Tensor.ones(1).expand(n - 3),
    "repeat": lambda x, n: Tensor.ones(2).repeat(n - 2),
    "reshape": lambda x, n: x.reshape(-n, -4),
    "eye": lambda x, n: Tensor.eye(n - 1),
    "countdown": lambda x, n: Tensor.arange(n, 0, -2),
    "one hot": lambda x, n: Tensor([1]).one_hot(n),
    "divided": lambda x, n: Tensor.ones(6 // n),
}


def outcome(op, n):
    try:
        return op(Tensor(normal(6, 4))[:n], n).numpy()
    except (MinitensorError, ZeroDivisionError):
        return None


@pytest.mark.parametrize("name", OPS)
def test_a_symbolic_size_gets_the_checks_and_results_of_a_static_one(name):
    for value in (0, 1, 2, 5):
        if (symbolic := outcome(OPS[name], size(value))) is not None:
            static = outcome(OPS[name], value)
            assert static is not None, value
            close(symbolic, static)


def test_a_replay_makes_the_checks_too():
    best = TinyJit(lambda x, n: x[:n].argmax())
    x = Tensor([1.0, 5.0, 2.0, 7.0, 0.0, 0.0])
    assert [best(x, size(n)).item() for n in (1, 3, 4)] == [0, 1, 3]
    with pytest.raises(MinitensorError, match="no elements"):
        best(x, size(0))


def test_ordinary_uses_are_not_refused():
    x = Tensor.arange(8)[: Variable("n", 4, 8).bind(6)]
    assert x[0:4:2].shape == (2,) and x[3::-1].tolist() == [3, 2, 1, 0]
    assert Tensor.arange(size(5), 0, -2).tolist() == [5, 3, 1]
    assert Tensor.ones(size(5) - 2).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "close_loops", [lambda x, i, j: x.end(i, j), lambda x, i, j: x.end(j).end(i)]
)
def test_two_open_loops_cannot_share_an_id(close_loops):
    def fill(out):
        i, j = UOp.range(3, 0), UOp.range(3, 0)
        return close_loops(out[i, j].store(1.0), i, j).sink()

    with pytest.raises(MinitensorError, match="have the id 0"):
        Tensor.empty(3, 3).custom_kernel(fxn=fill)


@pytest.mark.parametrize("rows", [0, 2])
def test_other_axes_are_split_and_reflected_beside_one_that_may_be_empty(rows):
    array = np.arange(18).reshape(3, 6)
    x = Tensor(array)[: Variable("rows", 0, 3).bind(rows)]
    assert np.array_equal(x.unflatten(1, (2, -1)).numpy(), array[:rows].reshape(rows, 2, 3))
    expected = np.pad(array, ((0, 0), (1, 2)), "reflect")[:rows]
    assert np.array_equal(x.pad((1, 2), mode="reflect").numpy(), expected)
