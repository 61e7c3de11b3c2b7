"""Loops of each kind, for every back end and for workers."""

from minitensor import Tensor, TinyJit, Variable
from minitensor.errors import IndexingError
from test.common import normal
from test.programs import LOOPS, python_while, unrolled

PYTHONS = {"scan": unrolled, "while": python_while}


def looping(where):
    """A recurrent step whose weight is split, its gradients, and loops that the data ends."""
    scan, while_loop = LOOPS["scan"], LOOPS["while"]
    w = Tensor(normal(5, 5) / 2).shard(where, 0).detach().requires_grad_()
    xs = Tensor(normal(4, 3, 5)).shard(where, 1).detach().requires_grad_()

    def step(carry, x):
        h, older = carry
        return ((x + older @ w).tanh(), h), h.sum(1)

    (last, _), sums = scan(step, (xs[0], Tensor.zeros(3, 5)), xs, reverse=True)
    found = [last, sums, *(last.sum() + sums.square().sum()).gradient(w, xs)]

    def grow(x):
        return scan(lambda c, _: (c * 1.5, None), x, length=2)[0]

    found.append(while_loop(lambda x: x.sum() < 500, grow, xs[1].detach().abs()))
    Tensor.realize(*found)
    total = TinyJit(lambda xs, n: scan(lambda c, x: (c * 0.5 + x, None), xs[0], xs[:n])[0])
    for length in (3, 1):
        n = length if scan is unrolled else Variable("n", 0, 4).bind(length)
        found.append(total(xs, n))
    return [x.numpy() for x in found]


def bad_index_in_a_loop(where):
    """The message. Only the last device meets the index, in the second iteration."""
    table, picks = Tensor([1.0, 2.0]).to(where), Tensor([[0, 1, 0, 1], [0, 1, 0, 7], [1] * 4])
    total, _ = LOOPS["scan"](lambda c, x: (c + table[x].sum(), None), 0.0, picks.shard(where, 1))
    try:
        return str(total.item())
    except IndexingError as error:
        return str(error)
