"""Fusion changes no value, and gives the kernels that one would write by hand."""

import os

import pytest
import torch

from minitensor import Context, Device, GlobalCounters, Tensor, function, nn
from test import programs
from test.common import close, counted, normal


@pytest.mark.parametrize("seed", range(1000, 1000 + int(os.environ.get("PROGRAMS", 80))))
def test_random_programs_match_plain_loops(seed):
    with Context(NOOPT=1):
        expected = programs.run(seed, length=8)
    programs.assert_same(programs.run(seed, length=8), expected)


def convolved(x):
    return x.reshape(1, 4, 32, 32).conv2d(x[:8, :36].reshape(8, 4, 3, 3))


@pytest.mark.parametrize(
    ("compute", "kernels"),
    [
        (lambda x: [(x * x + 1).gelu() * x.sigmoid()], 1),
        (lambda x: [x.softmax()], 1),
        (lambda x: [(x + x.T).layernorm() * 2], 1),
        (lambda x: [(x @ x + x[0]).relu().T], 1),
        (lambda x: [x.sum(1), x.square().sum(1)], 1),
        (lambda x: [(y := x.exp()), y * 2], 1),
        (lambda x: [convolved(x).relu().permute(0, 2, 3, 1)], 1),
        (lambda x: [convolved(x).relu()], 2),  # the second transposes to channels first
        (lambda x: [x.scaled_dot_product_attention(x, x, is_causal=True)], 1),
    ],
)
def test_kernel_counts(compute, kernels):
    x = Tensor(normal(64, 64), device="LLVM")  # a GPU computes attention by its definition
    assert counted("kernel_count", *compute(x)) == kernels


def test_a_convolution_and_its_gradients_are_three_contractions(capsys):
    x, w = (Tensor(normal(*shape), requires_grad=True) for shape in [(2, 8, 9, 9), (16, 8, 3, 3)])
    with Context(DEBUG=3):
        x.conv2d(w, padding=1).tanh().sum().backward().realize()
    assert capsys.readouterr().err.count("Tiling(") == 3


def test_the_gradient_of_windows_may_be_a_product_plus_a_scalar():
    nudged = function(lambda x: x * 1, grad_fxn=lambda gradient, call: (gradient + 1.0,))
    x, twin = Tensor(normal(9), requires_grad=True), torch.tensor(normal(9), requires_grad=True)
    (nudged(x.unfold(0, 3, 1)) @ Tensor(normal(3, 2))).sum().backward()
    windows = twin.unfold(0, 3, 1)
    ((windows @ torch.tensor(normal(3, 2))).sum() + windows.sum()).backward()
    close(x.grad, twin.grad)


def test_an_embedding_costs_the_rows_that_it_reads():
    table = nn.Embedding(10_000, 32)
    table.weight.realize()
    assert counted("global_mem", table(Tensor([1, 2, 3]))) < 2000


def test_temporaries_share_memory_by_lifetime():
    x = w = Tensor(normal(128, 128))
    for _ in range(20):
        x = (x @ w).tanh()
    GlobalCounters.reset()
    before = GlobalCounters.mem_used_per_device[Device.DEFAULT]
    x.realize()
    assert GlobalCounters.mem_peak_per_device[Device.DEFAULT] - before <= 3 * w.nbytes()


def test_scans_gathers_and_their_gradients_do_work_in_proportion():
    def work(size):
        x = Tensor(normal(size), requires_grad=True)
        total = x.cumsum().sum() + x.logcumsumexp().sum() + x[Tensor.arange(size) // 2].sum()
        return counted("global_ops", total.gradient(x)[0])

    assert work(10_000) <= 10.1 * work(1000)


@pytest.mark.parametrize(("name", "sign"), [("max", -1), ("min", 1)])
def test_a_long_reduction_of_prime_length_ignores_its_padding(name, sign):
    values = sign * (1 + abs(normal(65_537)))
    assert getattr(Tensor(values), name)().item() == getattr(values, name)()


def test_lanes_past_the_end_of_a_vector_check_no_index():
    picks = Tensor([5 + n % 3 for n in range(37)]).realize() - 5
    assert Tensor([7, 8, 9]).gather(0, picks).tolist() == [7 + n % 3 for n in range(37)]


def test_an_update_waits_for_the_other_readers_and_is_made_in_place():
    w = Tensor.empty(512, 512, device="NULL").realize()
    product = w[:8] @ w
    before = GlobalCounters.mem_used_per_device["NULL"]
    GlobalCounters.reset()
    w.assign(w + 1).realize(product)
    assert GlobalCounters.mem_peak_per_device["NULL"] - before < w.nbytes() / 2
