"""Which gradients can be asked for. That never depends on what has been read."""

import numpy as np
import pytest
import torch

from minitensor import Tensor, TinyJit, function, nn
from minitensor.errors import MinitensorError
from test.common import close, normal

READS = pytest.mark.parametrize("read", [Tensor.item, id], ids=["read", "unread"])


@READS
def test_a_loss_and_its_terms_can_be_differentiated_again(make, read):
    w = make([1.0, 2.0], requires_grad=True)
    trunk = (w * w).sum()
    for factor in range(1, 41):
        read(loss := (trunk * factor).backward())
        read(trunk)
    loss.backward()
    assert w.grad.tolist() == [2 * (820 + 40), 4 * (820 + 40)]


@READS
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_history_ends_when_one_of_its_leaves_changes(read, by_hand):
    w, other = (Tensor([2.0], requires_grad=True) for _ in range(2))
    loss, unrelated = (w * w).sum().backward(), (other * 3).sum().backward()
    total = loss + 1
    read(loss), read(total)
    w.assign(w - 1) if by_hand else nn.optim.SGD([w], lr=0.25).step()
    for stale in (loss, total, loss * 2):
        with pytest.raises(MinitensorError, match="history is gone"):
            stale.backward()
    unrelated.backward()
    assert (loss.item(), total.item(), w.item(), other.grad.item()) == (4, 5, 1, 6)


@READS
def test_a_history_ends_after_many_other_losses(read):
    w = Tensor([2.0], requires_grad=True)
    losses = [(w * n).sum().backward() for n in range(20)]
    read(losses[0]), read(losses[-1])
    losses[-1].backward()
    with pytest.raises(MinitensorError, match="history is gone"):
        losses[0].backward()


LEAVES = {
    "data": lambda: Tensor(normal(2, 3)),
    "random": lambda: Tensor.randn(2, 3),
    "realized": lambda: Tensor.randn(2, 3).realize(),
    "constant": lambda: Tensor.ones(2, 3),
    "from integers": lambda: Tensor.arange(6).reshape(2, 3).float(),
    "detached": lambda: (Tensor(normal(2, 3)) * 2).detach(),
    "sharded": lambda: Tensor(normal(2, 3)).shard(("LLVM:0", "LLVM:1"), axis=1),
    "assigned": lambda: Tensor.zeros(2, 3).assign(Tensor.ones(2, 3)),
}


@pytest.mark.parametrize("leaf", LEAVES)
def test_an_unmarked_leaf_has_a_gradient_of_its_own(leaf):
    def loss(x, twin):
        return (x.reshape(6).softmax(0) * (x * x.detach() * twin).reshape(6)).sum()

    x, twin = LEAVES[leaf](), LEAVES[leaf]()
    (first,) = loss(x, twin).gradient(x)
    (second,) = first.square().sum().gradient(x)
    assert not first.requires_grad and not x.requires_grad
    theirs = torch.tensor(x.numpy(), requires_grad=True)
    (expected,) = torch.autograd.grad(
        loss(theirs, torch.tensor(twin.numpy())), theirs, create_graph=True
    )
    close(first, expected.detach().numpy())
    close(second, torch.autograd.grad(expected.square().sum(), theirs)[0].numpy())


def test_what_stops_or_replaces_a_gradient_does_so_for_an_unmarked_leaf():
    x, stored = Tensor([0.3, 1.6]), Tensor.zeros(2)
    through = function(grad_fxn=lambda gradient, call: (gradient * 10,))(Tensor.round)
    with Tensor.no_grad():
        frozen = x * 100
    stored.assign(x * 1000)
    assert (x + through(x) + frozen + stored + Tensor(x)).sum().gradient(x)[0].tolist() == [11, 11]


def test_an_unmarked_leaf_never_gets_part_of_its_gradient():
    x = Tensor([1.0, 2.0])
    hidden, weight = x * x, (Tensor([3.0, 4.0]) * 1).realize()
    before = (hidden * weight + x).sum()
    hidden.realize()
    assert before.gradient(x)[0].tolist() == [7, 17]
    for y, target in ((hidden + x, x), (weight * 2, x), ((doubled := x * 2) * x, doubled)):
        with pytest.raises(MinitensorError, match="requires_grad_"):
            y.sum().gradient(target)


def test_an_unmarked_argument_of_a_jitted_function(make):
    slope = TinyJit(lambda x: (x * x.detach()).sum().gradient(x)[0])
    assert [slope(make([n, 1.0])).tolist() for n in range(4)] == [[n, 1] for n in range(4)]


@pytest.mark.parametrize("marked", [True, None])
def test_a_leaf_that_is_written_between_two_uses_gets_the_sum(marked):
    w = Tensor([2.0], requires_grad=marked)
    early = w * w
    w.assign(Tensor([5.0]))
    assert (early + w * w).sum().gradient(w)[0].tolist() == [14]


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_equal_operands_share_a_gradient(name):
    a, b = (Tensor([1.0, 2.0], requires_grad=True) for _ in range(2))
    assert [x.tolist() for x in getattr(a, name)(b).sum().gradient(a, b)] == [[0.5, 0.5]] * 2


def test_zero_to_the_power_zero_has_no_slope():
    base = Tensor([0.0, 0.0, 3.0], requires_grad=True)
    assert (base ** Tensor([0.0, 2.0, 0.0])).sum().gradient(base)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_gradient_of_a_broadcast_is_summed_in_float32(dtype):
    bias = Tensor.zeros(1, dtype=dtype, requires_grad=True)
    weights = Tensor(np.array([1024] + [0.25] * 4096, np.float32)).cast(dtype).realize()
    assert ((bias + weights) * weights).sum().gradient(bias)[0].tolist() == [2048]


def test_a_term_that_is_still_in_use_keeps_its_history():
    t, w = Tensor(2.0, requires_grad=True), Tensor([3.0], requires_grad=True)
    scale = t * t
    (w.sum() * scale).backward()
    for _ in range(40):
        (w * scale).sum().backward()
    assert t.grad.item() == 41 * 12


@pytest.mark.parametrize(
    "leaf",
    [
        lambda: Tensor(2.0),
        lambda: Tensor(5.0).assign(2.0),
        lambda: TinyJit(lambda x: x)(Tensor(2.0)),
        lambda: (Tensor.ones(1) * 2).contiguous().realize(),
    ],
)
def test_an_unmarked_leaf_is_the_same_before_and_after_it_is_realized(leaf):
    x = leaf()
    square = x * x
    assert (square + x.realize()).sum().gradient(x)[0].item() == 5


def test_a_leaf_that_was_marked_counts_once():
    x = Tensor([2.0], requires_grad=True)
    assert (x * x + x.requires_grad_(False)).sum().gradient(x)[0].item() == 5


def test_a_copy_or_a_result_that_is_read_hides_no_part_of_a_gradient():
    x = Tensor([1.0, 2.0])
    copy = x.to("LLVM:1").realize().to(x.device)
    with Tensor.no_grad():
        frozen = x * 2
    square = frozen * frozen
    for y, target in ((copy * copy + x, x), (square + frozen.realize(), frozen)):
        with pytest.raises(MinitensorError, match="requires_grad_"):
            y.sum().gradient(target)


def test_reading_what_comes_from_other_leaves_does_not_matter():
    earlier, x, later = (Tensor([float(n)]) for n in (1, 2, 3))
    assert ((earlier + later).realize() * x).sum().gradient(x)[0].item() == 4


def test_an_unmarked_leaf_can_be_trained_by_hand():
    w = Tensor([8.0])
    for _ in range(3):
        (slope,) = (w * w).sum().gradient(w)
        with Tensor.no_grad():
            w -= 0.25 * slope
    assert w.item() == 1


def test_a_grad_has_no_history_for_an_unmarked_leaf_either():
    w, x = Tensor([1.0], requires_grad=True), Tensor([3.0])
    (w * x).sum().backward()
    assert (w.grad * x).sum().gradient(x)[0].item() == 3


def test_an_op_that_detaches_inside_works_for_an_unmarked_leaf():
    values = normal(5)
    x, theirs = Tensor(values), torch.tensor(values, requires_grad=True)
    theirs.logcumsumexp(0).sum().backward()
    close(x.logcumsumexp(0).sum().gradient(x)[0], theirs.grad.numpy())
