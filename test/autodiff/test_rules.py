"""Gradient rules at the points where the plain formula fails."""

import numpy as np
import pytest
import torch

from minitensor import Tensor
from test.common import close, normal

FACTORS = np.array([[2, 5, 3], [2, 0, 3], [0, 4, 0], [0, 0, 0]], np.float32)


def scattered_product(x):
    index = Tensor.zeros(4, 2, dtype="int32")
    return x[:, :1].scatter_reduce(1, index, x[:, 1:], "prod")


@pytest.mark.parametrize("product", [lambda x: x.prod(1), scattered_product])
def test_second_derivatives_of_a_product_with_zeros(make, product):
    x, twin = make(FACTORS, requires_grad=True), torch.tensor(FACTORS, requires_grad=True)
    (first,) = product(x).sum().gradient(x)
    (expected,) = torch.autograd.grad(twin.prod(1).sum(), twin, create_graph=True)
    close(first, expected)
    (expected * torch.tensor(normal(4, 3))).sum().backward()
    close((first * make(normal(4, 3))).sum().gradient(x)[0], twin.grad)


def test_more_equal_maxima_than_a_float16_can_count():
    ones = np.ones(70_000, np.float16)
    x, twin = Tensor(ones, requires_grad=True), torch.tensor(ones, requires_grad=True)
    x.max().backward()
    twin.amax().backward()
    np.testing.assert_array_equal(x.grad.numpy(), twin.grad.numpy())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_many_scattered_ties_share_the_gradient_in_16_bits(reduce, dtype):
    x = Tensor.ones(4095, dtype=dtype, requires_grad=True)
    places = Tensor.zeros(4095, dtype="int32")
    best = Tensor.ones(1, dtype=dtype).scatter_reduce(0, places, x, reduce)
    assert best.sum().gradient(x)[0].tolist() == [1 / 4096] * 4095  # the old value ties too
