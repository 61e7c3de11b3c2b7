"""A composite, which an eager graph holds as one node, behaves as its primitives would."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitensor import Context, GlobalCounters, Tensor, TinyJit, autocast, nn, parallel, scan
from minitensor.engine import compile as compiling
from minitensor.engine import realize
from minitensor.errors import IndexingError, LinAlgError, NanError
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import toposort
from test.common import close, devices, float64_inside, long_except, normal, run_python


def linear(x, weight, bias):
    layer = nn.Linear(1, 1)
    layer.weight, layer.bias = weight, bias
    return layer(x)


def attend(q, k, v, mask=None, causal=False):
    """PyTorch's own has no second derivative."""
    scores = q @ k.mT * 0.4 + (0 if mask is None else mask)
    hidden = torch.ones(scores.shape).triu(1).bool() & causal
    return scores.masked_fill(hidden, -np.inf).softmax(-1) @ v


def diagonally_heavy(a, eye):
    return a + 6 * eye(a.shape[-1])


# Ours and PyTorch's, of one square matrix that serves as every operand.
CASES = {
    "softmax": (lambda x: x.softmax(0), lambda x: x.softmax(0)),
    "log_softmax": (Tensor.log_softmax, lambda x: x.log_softmax(-1)),
    "layernorm": (lambda x: x.layernorm(eps=0.1), lambda x: F.layer_norm(x, x.shape[1:], eps=0.1)),
    "relu": (lambda x: x.relu() * x, lambda x: x.relu() * x),
    "sigmoid": (Tensor.sigmoid, torch.sigmoid),
    "silu": (Tensor.silu, F.silu),
    "gelu": (Tensor.gelu, lambda x: F.gelu(x, approximate="tanh")),
    "exact_gelu": (lambda x: x.gelu("none"), F.gelu),
    "softplus": (Tensor.softplus, F.softplus),
    "log1p": (lambda x: (x * x).log1p(), lambda x: (x * x).log1p()),
    "expm1": (Tensor.expm1, torch.expm1),
    "quotient": (lambda x: x / x.exp(), lambda x: x / x.exp()),
    "linear": (lambda x: linear(x, x, x[0]), lambda x: F.linear(x, x, x[0])),
    "attention": (
        lambda x: x.scaled_dot_product_attention(x, x, scale=0.4),
        lambda x: attend(x, x, x),
    ),
    "masked_attention": (
        lambda x: x.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.4),
        lambda x: attend(x, x, x, x, causal=True),
    ),
    "solve": (
        lambda x: diagonally_heavy(x, Tensor.eye).solve(x),
        lambda x: torch.linalg.solve(diagonally_heavy(x, torch.eye), x),
    ),
}


def leaves(size=4):
    values = normal(size, size)
    return Tensor(values, requires_grad=True), torch.tensor(values, requires_grad=True)


def expected(name, size=4):
    """PyTorch's value, and the gradient of the sum of its sines."""
    x = leaves(size)[1]
    y = CASES[name][1](x)
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


@pytest.fixture
def plans(monkeypatch):
    """Has an entry for each graph that is scheduled. Kernels may be cached, so they tell less."""
    made, schedule = [], compiling.schedule_graph
    monkeypatch.setattr(compiling, "schedule_graph", lambda x: made.append(None) or schedule(x))
    return made


@pytest.mark.parametrize("name", CASES)
def test_the_cases_are_composites_unless_optimizations_are_off(name):
    def has_composites():
        x = leaves()[0]
        (gradient,) = CASES[name][0](x).sum().gradient(x)
        return any(node.op is Ops.COMPOSITE for node in toposort([gradient.uop]))

    assert has_composites()
    with Context(NOOPT=1):
        assert not has_composites()


@pytest.mark.parametrize("name", long_except(CASES, *list(CASES)[:-1]))
def test_first_and_second_derivatives_follow_pytorch(name):
    (x, their_x), (ours, theirs) = leaves(), CASES[name]
    y, their_y = ours(x), theirs(their_x)
    (first,) = y.sin().sum().gradient(x)
    (second,) = first.square().sum().gradient(x)
    (their_first,) = torch.autograd.grad(their_y.sin().sum(), their_x, create_graph=True)
    (their_second,) = torch.autograd.grad(their_first.square().sum(), their_x)
    Tensor.realize(y, first, second)
    for pair in ((y, their_y), (first, their_first), (second, their_second)):
        close(*pair, 1e-4)


def read_first(function, x):
    y = function(x)
    y.numpy()
    return y


def recomputed(function, x):
    return parallel.recompute(function)(x)


def sharded_afterwards(function, x):
    return function(x).shard(devices(2), 0)


def captured_by_a_loop(function, x):
    y = function(x)
    return scan(lambda total, share: (total + y * share, None), y * 0, Tensor([0.25, 0.75]))[0]


def made_in_another_thread(function, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, x).result()


USES = [read_first, recomputed, sharded_afterwards, captured_by_a_loop, made_in_another_thread]
KINDS = ["layernorm", "attention", "linear", "gelu", "solve"]


@pytest.mark.parametrize(
    ("use", "name"),
    long_except([(x, y) for x in USES for y in KINDS], *((x, y) for x in USES for y in KINDS[:2])),
)
def test_gradients_come_through_whatever_is_done_with_the_value(use, name):
    x = leaves()[0]
    y = use(CASES[name][0], x)
    y.sin().sum().backward()
    for pair in zip((y, x.grad), expected(name), strict=True):
        close(*pair, 1e-4)


@pytest.mark.parametrize("setting", [{"DEBUG": 2}, {"CHECK_NAN": 1}, {"NOOPT": 1}], ids=str)
def test_a_setting_may_come_on_between_the_forward_and_the_backward_pass(setting):
    x = leaves()[0]
    loss = CASES["attention"][0](x).sin().sum()
    with Context(**setting):
        loss.backward()
        close(x.grad, expected("attention")[1], 1e-4)


def test_autocast_around_the_read_changes_nothing():
    y = CASES["linear"][0](Tensor(normal(4, 4)))
    with autocast("bfloat16"):
        close(y.numpy(), expected("linear")[0])


def test_a_target_that_was_never_marked_has_a_gradient():
    x = Tensor(normal(4, 4))
    (gradient,) = CASES["attention"][0](x).sin().sum().gradient(x)
    assert not gradient.requires_grad
    close(gradient, expected("attention")[1], 1e-4)


def test_a_jitted_function_takes_and_captures_unread_composites():
    x, value = Tensor(normal(4, 4)), expected("softmax")[0].detach().numpy()
    captured = x.softmax(0)
    function = TinyJit(lambda y: y + captured)
    for step in range(3):
        close(function((x + step).relu()), np.maximum(normal(4, 4) + step, 0) + value)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_unread_composite_and_gradient_can_be_copied(twin_of):
    x = leaves()[0]
    y = CASES["layernorm"][0](x)
    y.sin().sum().backward()
    for pair in zip((twin_of(y), twin_of(x).grad), expected("layernorm"), strict=True):
        close(*pair, 1e-4)


def test_gradients_that_turn_out_to_be_one_input_are_written_apart():
    layers, given = [nn.Linear(3, 2), nn.Linear(3, 2)], Tensor([1.0, 2.0])
    first, second = (layer.bias.requires_grad_() for layer in layers)
    sum(layer(Tensor(normal(3))) for layer in layers).backward(given)
    first.grad.realize(second.grad)
    first.grad += 1
    assert [x.tolist() for x in (first.grad, second.grad, given)] == [[2, 3], [1, 2], [1, 2]]


def test_a_linear_layer_takes_a_number_as_its_bias():
    x = normal(4, 4)
    close(linear(Tensor(x), Tensor(x), 0.5), x @ x.T + 0.5)


def test_a_nan_in_a_linear_layer_is_reported_under_that_name():
    x, weight = Tensor([[0.0, 1.0]]), Tensor([[np.inf, 1.0]])
    with Context(CHECK_NAN=1), pytest.raises(NanError, match=r"composites.py:\d+: linear made"):
        linear(x, weight, Tensor([1.0])).numpy()


def test_errors_keep_the_users_line():
    with float64_inside(), pytest.raises(IndexingError, match=r"composites.py:\d+: multinomial"):
        Tensor([1.0, -1.0]).multinomial().tolist()
    with pytest.raises(LinAlgError, match=r"composites.py:\d+: cholesky"):
        Tensor([[1.0, 2.0], [2.0, 1.0]]).cholesky().tolist()


@pytest.mark.parametrize("name", long_except([*KINDS, "softmax", "masked_attention"], *KINDS[:2]))
def test_changing_sizes_stop_compiling(name, plans):
    for step, size in enumerate([5, 6, 7, 9, 8, 11, 10]):
        if step == 4:
            plans.clear()
            compiled = GlobalCounters.compile_count
        x = leaves(size)[0]
        y = CASES[name][0](x)
        y.sin().sum().backward()
        for pair in zip((y.realize(), x.grad), expected(name, size), strict=True):
            close(*pair, 1e-4)
    assert not plans and GlobalCounters.compile_count == compiled


@pytest.mark.long
@pytest.mark.parametrize("mode", ["complete", "reduced"])
def test_qr_of_changing_sizes_stops_compiling(mode, plans):
    for step, size in enumerate([5, 6, 7, 9, 8, 10]):
        if step == 4:
            plans.clear()
        q, r = Tensor(a := normal(size + 3, size)).qr(mode)
        Tensor.realize(q, r)
        for pair in zip((q, r), np.linalg.qr(a, mode), strict=True):
            close(*pair, 1e-4)
    assert not plans


def test_factorizations_of_changing_sizes_can_be_read_under_debug():
    for size in (4, 5, 6):
        solution = CASES["solve"][0](Tensor(normal(size, size)))
        with Context(DEBUG=2):
            close(solution.numpy(), expected("solve", size)[0])


def test_changing_counts_of_choices_and_of_samples_stop_compiling(plans):
    sizes = [(5, 20), (6, 23), (7, 21), (9, 30), (8, 25), (10, 27)]
    for step, (choices, samples) in enumerate(sizes):
        if step == 4:
            plans.clear()
        weights = np.zeros((2, choices), np.float32)
        weights[0, -1] = weights[1, 1] = weights[1, 3] = 1
        with float64_inside():
            drawn = Tensor(weights).multinomial(samples, replacement=True).numpy()
        assert drawn.shape == (2, samples)
        assert [set(row) for row in drawn] == [{choices - 1}, {1, 3}]
    assert not plans


def test_a_changing_eps_stops_compiling(plans):
    for step, eps in enumerate([0.1, 0.2, 0.0, 1, 0.4]):
        if step == 2:
            plans.clear()
        theirs = F.layer_norm(torch.tensor(normal(3, 13)), (13,), eps=eps)
        close(Tensor(normal(3, 13)).layernorm(eps=eps).numpy(), theirs)
    assert not plans


def test_adam_stops_compiling_when_each_step_reaches_another_parameter(plans):
    pairs = [leaves() for _ in range(6)]
    ours, theirs = zip(*pairs, strict=True)
    optimizers = nn.optim.Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1)
    for step, at in enumerate([0, 1, 2, 3, 4, 5, 2]):
        if step == 4:
            plans.clear()
        for optimizer, x in zip(optimizers, pairs[at], strict=True):
            optimizer.zero_grad()
            x.square().sum().backward()
            with Tensor.train():
                optimizer.step()
    assert not plans
    for pair in pairs:
        close(*pair)


@pytest.mark.long
def test_a_changing_loop_of_composites_follows_pytorch_when_it_is_cut(monkeypatch):
    cut, compute = [], realize._compute_segments
    monkeypatch.setattr(realize, "_compute_segments", lambda x: cut.append(None) or compute(x))
    for length in (14, 17, 15, 19, 16):
        pair, results = leaves(), []
        for side, weight in enumerate(pair):
            state = weight
            for _ in range(length):
                for name in ("layernorm", "attention", "solve", "gelu"):
                    state = CASES[name][side](state) * 0.1 + weight
            state.sum().backward()
            results.append((state, weight.grad))
        for ours, theirs in zip(*results, strict=True):
            close(ours.numpy(), theirs, 1e-4)
    assert cut


def test_a_long_graph_with_nothing_to_cut_is_computed_whole():
    constant, view = Tensor.ones(3), Tensor(normal(2, 3))
    for _ in range(152):
        constant, view = constant * 0.5 + 1, view.flip(0).T
    assert constant.tolist() == [2, 2, 2]
    close(view.numpy(), normal(2, 3))


@pytest.mark.long
def test_a_loop_of_composites_is_cut_at_the_same_places_in_every_process():
    script = (
        "from minitensor import Tensor; from minitensor.engine import segments\n"
        "x, order = Tensor([1.0]), []\n"
        "for op in [Tensor.relu, Tensor.softmax, Tensor.gelu, Tensor.silu, Tensor.expm1] * 20:\n"
        "    order.append((x := op(x)).uop)\n"
        "print([(kind, len(nodes)) for kind, nodes in segments._units(order)])"
    )
    first, second = (run_python("-c", script).stdout for _ in range(2))
    assert first and first == second
