"""QR and SVD: thin forms, and gradients where a matrix is special."""

import numpy as np
import pytest
import torch

from minitensor import Context, GlobalCounters, Tensor, autocast
from test.common import close, normal

ROTATION = np.array([[0.28, -0.96], [0.96, 0.28]], np.float32)


def gradient(loss, array):
    x = Tensor(array, requires_grad=True)
    return loss(x).gradient(x)[0].numpy()


def reference(loss, array):
    x = torch.tensor(array, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(loss(x), x)[0]


def svd(x, full=False):
    return x.svd(full) if isinstance(x, Tensor) else torch.linalg.svd(x, full_matrices=full)


def weighed(x):
    weights = normal(*x.shape, seed=1)
    return (x * (Tensor(weights) if isinstance(x, Tensor) else torch.tensor(weights))).sum()


@pytest.mark.parametrize("array", [normal(5, 2), normal(2, 5), np.triu(normal(5, 2))])
def test_reduced_qr_matches_numpy(array):
    for ours, theirs in zip(Tensor(array).qr("reduced"), np.linalg.qr(array), strict=True):
        close(ours, theirs)


def test_qr_of_a_column_whose_squares_vanish():
    array = normal(5, 2) * np.array([1, 1e-22], np.float32)
    close(Tensor(array).qr("reduced")[0], np.linalg.qr(array.astype(np.float64))[0])


def test_qr_gradient_at_a_matrix_that_is_triangular_already():
    def rebuilt(x):
        return weighed(Tensor.matmul(*x.qr("reduced")))

    close(gradient(rebuilt, np.triu(normal(5, 2))), normal(5, 2, seed=1))
    assert np.isnan(gradient(rebuilt, np.zeros((5, 2), np.float32))).any()


@pytest.mark.parametrize("shape", [(2, 2), (2, 5, 2), (2, 5)])
def test_svd_gradient_matches_pytorch(shape):
    def loss(x):  # the signs of the vectors are free, so they cancel here
        u, s, v = svd(x)
        return weighed(u * u) + weighed(s) + weighed(v * v) + weighed(u @ v)

    close(gradient(loss, normal(*shape)), reference(loss, normal(*shape)), 1e-4)


def test_svd_gradient_through_the_columns_that_complete_u():
    array = normal(5, 2)
    ours = gradient(lambda x: weighed((rest := x.svd()[0][:, 2:]) @ rest.T), array)
    close(ours, reference(lambda x: -weighed(x @ torch.linalg.pinv(x)), array), 1e-4)


def test_second_derivative_of_the_singular_values():
    x = Tensor(normal(2, 2), requires_grad=True)
    first = weighed(x.svd()[1]).gradient(x)[0]

    def theirs(x):
        return weighed(torch.autograd.grad(weighed(svd(x)[1]), x, create_graph=True)[0])

    close(weighed(first).gradient(x)[0], reference(theirs, normal(2, 2)), 1e-4)


def test_svd_gradient_is_not_rounded_by_autocast():
    with autocast():
        ours = gradient(lambda x: x.svd()[1].sum(), normal(2, 2))
    close(ours, reference(lambda x: svd(x)[1].sum(), normal(2, 2)))


@pytest.mark.parametrize("array", [ROTATION, np.eye(2, dtype=np.float32), ROTATION * 0])
def test_vectors_of_a_repeated_singular_value_have_no_gradient(array):
    def rebuilt(x):
        u, s, v = x.svd()
        return weighed((u * s) @ v)

    assert np.isnan(gradient(rebuilt, array)).all()


def test_repeated_singular_values_themselves_have_a_gradient():
    close(gradient(lambda x: x.svd()[1].square().sum(), ROTATION), 2 * ROTATION)


def test_a_repeated_singular_value_leaves_the_other_vectors_their_gradient():
    turn = np.linalg.qr(normal(3, 3))[0]
    array = turn * np.array([3, 1, 1], np.float32) @ turn.T

    def theirs(x):  # by power iteration, which never sees the other vectors
        u = torch.linalg.matrix_power(x @ x.T, 32).sum(1)
        return weighed(u * u / (u @ u))

    ours = gradient(lambda x: weighed(x.svd()[0][:, 0].square()), array)
    close(ours, reference(theirs, array), 1e-4)


@pytest.mark.parametrize("shape", [(50_000, 3), (3, 50_000)])
@pytest.mark.parametrize("factors", [lambda x: x.qr("reduced"), svd], ids=["qr", "svd"])
def test_thin_factors_and_their_gradient_take_memory_like_the_matrix(factors, shape):
    with Context(DEV="NULL"):
        x = Tensor.empty(shape).realize().requires_grad_()
        GlobalCounters.reset()
        before, results = GlobalCounters.mem_used_per_device[x.device], factors(x)
        sum(result.square().sum() for result in results).gradient(x)[0].realize(*results)
    assert GlobalCounters.mem_peak_per_device[x.device] - before < 16 * x.nbytes()
