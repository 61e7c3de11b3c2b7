"""Decompositions and solvers: thin forms, large sizes, and matrices that are special."""

import numpy as np
import pytest
import torch

from minitensor import Context, GlobalCounters, Tensor, TinyJit, Variable, autocast
from minitensor.engine.compile import schedule_graph
from minitensor.engine.graph import Graph, build
from minitensor.errors import LinAlgError
from test.common import close, devices, normal

ROTATION = np.array([[0.28, -0.96], [0.96, 0.28]], np.float32)


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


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


@pytest.mark.parametrize(
    "shape", [(70, 70), (0, 3), (3, 0), (0, 2, 2), *long((2, 75, 33), (33, 75))]
)
def test_qr_and_svd_of_several_panels(shape):
    array = normal(*shape)
    for ours, theirs in zip(Tensor(array).qr(), np.linalg.qr(array, "complete"), strict=True):
        close(ours, theirs, 1e-4)
    u, values, v = (x.numpy() for x in Tensor(array).svd(False))
    close(values, np.linalg.svd(array)[1])
    close(u * values[..., None, :] @ v, array, 3e-5)


@pytest.mark.parametrize("shape", [(3, 6), *long((41, 35), (35, 35))])
def test_qr_gradient_matches_pytorch(shape):
    ours = gradient(lambda x: sum(map(weighed, x.qr("reduced"))), normal(*shape))
    close(ours, reference(lambda x: sum(map(weighed, torch.linalg.qr(x))), normal(*shape)), 1e-4)


def test_qr_gradient_through_the_columns_that_complete_q():
    def loss(x):
        return sum(map(weighed, x.qr()))

    array, direction = normal(6, 3).astype(np.float64), normal(6, 3, seed=2) * 1e-3
    array[1:, 0] = 0.0  # its sign is kept, which is the one case where that of Q may jump
    direction[1:, 0] = 0.0
    ends = [
        sum(weighed(torch.tensor(x)) for x in np.linalg.qr(array + n * direction, "complete"))
        for n in (1, -1)
    ]
    slope = (gradient(loss, array.astype(np.float32)) * direction).sum()
    assert slope == pytest.approx((ends[0] - ends[1]).item() / 2, rel=1e-3)


def test_svd_of_a_graded_matrix_has_orthogonal_factors_that_rebuild_it():
    array = positive(40, 1e9) @ np.linalg.qr(normal(40, 40, seed=3))[0]
    u, values, v = (x.numpy() for x in Tensor(array).svd())
    close(u * values @ v, array), close(u.T @ u, np.eye(40)), close(v @ v.T, np.eye(40))


def positive(size, condition=10.0):
    turn = np.linalg.qr(normal(size, size).astype(np.float64))[0]
    return (turn * np.geomspace(1, 1 / condition, size) @ turn.T).astype(np.float32)


def test_an_ill_conditioned_system_is_solved_with_a_small_residual():
    a = positive(100, 1e6)
    b = a @ normal(100, 3)
    close(a.astype(np.float64) @ Tensor(a).solve(Tensor(b)).numpy(), b, 2e-6)
    lower = Tensor(a).cholesky().numpy().astype(np.float64)
    close(lower @ lower.T, a, 1e-6)
    scaled = np.diag(np.array([1e20, 1, 1e-20], np.float32))
    np.testing.assert_allclose(Tensor(scaled).inverse(), np.linalg.inv(scaled), rtol=1e-6)


def test_cholesky_reads_one_triangle():
    a = positive(40)
    lower = np.where(np.tri(40, dtype=bool), a, np.nan).astype(np.float32)
    close(Tensor(lower).cholesky(), np.linalg.cholesky(a))
    close(Tensor(lower.T).cholesky(upper=True), np.linalg.cholesky(a).T)


TWIN_ROWS = normal(70, 70)[[*range(69), 3]]


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("inverse", [[1.0, 2.0], [2.0, 4.0]], "singular"),
        ("inverse", [np.eye(3), np.arange(1.0, 10.0).reshape(3, 3)], "singular"),
        ("inverse", TWIN_ROWS, "singular"),
        ("solve", np.zeros((2, 2)), "singular"),
        ("cholesky", [[1.0, 2.0], [2.0, 1.0]], "not positive definite"),
        ("cholesky", [[1.0, 1.0], [1.0, 1.0]], "not positive definite"),
        ("cholesky", [[np.nan, 0.0], [0.0, 1.0]], "not positive definite"),
    ],
)
def test_a_bad_matrix_is_an_error_that_says_so(make, name, array, words):
    def op(x):
        return x.solve(x) if name == "solve" else getattr(x, name)()

    bad = make(np.array(array, np.float32))
    good, jitted = (bad.zeros_like() + Tensor.eye(bad.shape[-1])).realize(), TinyJit(op)
    for run in (op, jitted, jitted, jitted):
        close(run(good), good)
        with pytest.raises(LinAlgError, match=f"test_linalg.py:.*{name}: the matrix is {words}"):
            run(bad).numpy()


def test_nan_goes_through_a_solve():
    assert np.isnan(Tensor([[1.0, np.nan], [2.0, 3.0]]).solve(Tensor([1.0, 1.0])).numpy()).all()


OPS = {
    "cholesky": (lambda x: (x @ x.T).cholesky(), lambda x: torch.linalg.cholesky(x @ x.T)),
    "inverse": (Tensor.inverse, torch.inverse),
    "solve": (lambda x: x.solve(x.exp()), lambda x: torch.linalg.solve(x, x.exp())),
}


@pytest.mark.parametrize("name", OPS)
def test_second_derivatives_of_the_solvers(name):
    array, (our_op, their_op) = positive(4), OPS[name]

    def theirs(x):
        return weighed(torch.autograd.grad(weighed(their_op(x)), x, create_graph=True)[0])

    ours = gradient(lambda x: weighed(weighed(our_op(x)).gradient(x)[0]), array)
    close(ours, reference(theirs, array), 1e-4)


@pytest.mark.parametrize("name", ["solve", *long("cholesky", "inverse")])
def test_solvers_take_a_symbolic_size_and_a_tensor_without_devices(name):
    array, (ours, theirs) = positive(9), OPS[name]
    step = TinyJit(lambda x, n: ours(x[:n, :n]))
    for n in (9, 4, 1):
        result = step(Tensor(array), Variable("n", 1, 9).bind(n))
        close(result, theirs(torch.tensor(array[:n, :n])), 3e-5)
    spread = ours(Tensor.eye(3) * 2) + Tensor(array[:3, :3]).shard(devices(2), 0)
    close(spread, theirs(torch.eye(3) * 2) + torch.tensor(array[:3, :3]))


@pytest.mark.parametrize("name", ["cholesky", "inverse", "qr", "svd"])
def test_the_kernels_to_compile_do_not_grow_with_the_matrix(name):
    def count(size):
        results = getattr(Tensor.empty(size, size, device="NULL").realize(), name)()
        roots = [x.uop for x in (results if isinstance(results, tuple) else [results])]
        return len(schedule_graph(build(Graph(roots).structure, {}))[0].steps)

    assert count(1024) <= 1.1 * count(64)  # a long sum takes two steps


def test_equal_shapes_in_one_graph_keep_their_own_operands():
    """Their graphs are copies of one, which is built on the first."""
    arrays = normal(3, 5, 5) + 4 * np.eye(5, dtype=np.float32)
    a, b, c = map(Tensor, arrays)
    wanted = np.linalg.solve(np.linalg.solve(arrays[0], arrays[1]), np.linalg.inv(arrays[2].T))
    close(a.solve(b).solve(c.T.inverse()), wanted, 1e-4)
    close(a.solve(a), np.eye(5), 1e-4)
