"""What a user gets wrong in training is refused or warned of. Any other warning fails a test."""

import copy
import math
import pickle
import re

import pytest
import torch

from minitensor import Mesh, Tensor, TinyJit, amp, nn, parallel
from minitensor.errors import MinitensorError, OptionError, ShapeError
from minitensor.nn import optim
from test.common import close, devices, normal


def weights():
    return [Tensor([[1.0, 2.0]])]


def sgd():
    return optim.SGD(weights())


SENSELESS = [
    (optim.SGD, [weights], {"lr": math.inf, "momentum": math.nan, "weight_decay": -1}),
    (optim.SGD, [weights], {"nesterov": True, "classic": 0.1, "lr": "1e-3"}),
    (optim.LARS, [weights], {"tcoef": -1, "ns_steps": 2}),
    (optim.Muon, [weights], {"ns_steps": -1, "weight_decay": -0.5}),
    (optim.AdamW, [weights], {"eps": -1e-8, "weight_decay": -0.1, "b1": (0.9, 0.99), "b2": 1}),
    (optim.clip_grad_norm_, [weights], {"max_norm": -1}),
    (optim.WarmupLR, [sgd], {"warmup_steps": 0}),
    (optim.CosineAnnealingLR, [sgd, 10], {"eta_min": -1, "warmup_steps": -2}),
    (optim.StepLR, [sgd, 10], {"gamma": -0.5}),
    (optim.OneCycleLR, [sgd, 1, 10], {"pct_start": -0.1, "div_factor": 0, "final_div_factor": -1}),
    (amp.GradScaler, [], {"init_scale": math.inf, "growth_factor": 1, "backoff_factor": 2}),
    (nn.Linear, [2], {"out_features": 2.5}),
    (nn.Linear, [2, 3], {"bias": 4}),
    (nn.Conv2d, [2, 2, 3], {"groups": 0, "padding": "wide"}),
    (nn.Embedding, [2], {"embed_size": -1}),
    (nn.LSTMCell, [2], {"hidden_size": -1}),
    (nn.BatchNorm, [2], {"eps": -1, "momentum": 1.5, "affine": 0.1}),
    (nn.LayerNorm, [2], {"eps": math.nan}),
    (nn.GroupNorm, [1, 2], {"eps": -1}),
    (nn.RMSNorm, [2], {"eps": -1}),
    (Tensor.normal, [2], {"std": -1}),
    (Tensor.ones(2, 2).layernorm, [], {"eps": -1}),
    (Tensor.ones(2, 2).cross_entropy, [[[0.5, 0.5]] * 2], {"label_smoothing": 2}),
]


@pytest.mark.parametrize(
    ("make", "args", "option", "value"),
    [(make, args, *item) for make, args, options in SENSELESS for item in options.items()],
)
def test_a_senseless_option_is_refused_by_name_and_value(make, args, option, value):
    with pytest.raises(OptionError, match=re.escape(f"{option}={value!r}")):
        make(*(x() if callable(x) else x for x in args), **{option: value})


def test_options_at_their_limits_are_taken():
    optimizer = optim.AdamW(weights(), lr=0, b1=0, b2=0, eps=0, weight_decay=0)
    optim.CosineAnnealingLR(optimizer, 10.0, warmup_steps=0.1 * 10)
    optimizer.params[0].grad = Tensor([[3.0, 4.0]])
    assert optim.clip_grad_norm_(optimizer.params, math.inf).item() == 5
    assert optimizer.params[0].grad.tolist() == [[3, 4]]


def test_a_layer_refuses_what_would_only_fail_later_or_broadcast():
    with pytest.raises(ShapeError, match="stride"):
        nn.Conv2d(1, 1, 3, stride=0)
    with pytest.raises(ShapeError, match=r"\(3, 1\) does not end in \(4,\)"):
        nn.RMSNorm(4)(Tensor.ones(3, 1))


def test_momentum_cannot_be_turned_on_later():
    optimizer = sgd()
    optimizer.momentum = 0.9
    optimizer.params[0].sum().backward()
    with pytest.raises(OptionError, match=r"momentum=0\.9"):
        optimizer.step()


def test_batchnorm_without_momentum_averages_all_batches():
    ours, theirs = nn.BatchNorm(2, momentum=None), torch.nn.BatchNorm1d(2, momentum=None)
    for seed in range(3):
        with Tensor.train():
            ours(Tensor(normal(4, 2, seed=seed)))
        theirs(torch.tensor(normal(4, 2, seed=seed)))
    close(ours.running_mean, theirs.running_mean)
    close(ours.running_var, theirs.running_var)


def test_muon_does_not_scale_by_shape():
    ours, theirs = Tensor.zeros(8, 2), torch.zeros(8, 2, requires_grad=True)
    optimizers = optim.Muon([ours], lr=1), torch.optim.Muon([theirs], lr=1)
    ours.grad, theirs.grad = Tensor(normal(8, 2)), torch.tensor(normal(8, 2))
    for optimizer in optimizers:
        optimizer.step()
    close(ours * math.sqrt(8 / 2), theirs, 0.05)  # PyTorch orthogonalises in bfloat16


def test_assigning_to_data_replaces_a_weight_that_goes_on_training():
    layer = nn.Linear(2, 1, bias=False)
    optimizer = optim.SGD([layer.weight], lr=1)
    layer.weight.data = Tensor([[3.0, 4.0]], requires_grad=True) * 2
    layer(Tensor([1.0, 2.0])).sum().backward()
    optimizer.step()
    assert layer.weight.data().tolist() == [[5, 6]]
    with pytest.raises(ShapeError):
        layer.weight.data = Tensor.ones(3)


@pytest.mark.parametrize("name", ["grad_fn", "grad_dtype", "real", "requires_grad_", "training"])
def test_an_assignment_that_would_do_nothing_raises(name):
    x = Tensor([1.0])
    x.no_decay = True  # the user's own attributes are welcome
    with pytest.raises(AttributeError, match=name):
        setattr(x, name, True)


def test_the_mode_is_the_threads():
    x, norm = Tensor.ones(2, 2), nn.BatchNorm(2)
    with Tensor.train():
        assert x.training is True
        norm.training = False
        with pytest.warns(UserWarning, match="Tensor.train"):
            norm(x)
    assert x.training is False
    with pytest.raises(AttributeError, match=r"with Tensor\.no_grad"):
        Tensor.no_grad = True


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_an_integer_mask_is_added_with_a_warning(dtype):
    q, v = Tensor.zeros(1, 1), Tensor([[0.0], [1.0]])
    with pytest.warns(UserWarning, match=r"mask\.bool\(\)") as caught:
        y = q.scaled_dot_product_attention(v, v, Tensor([[1, 0]], dtype=dtype))
    assert caught[0].filename == __file__
    close(y, [[1 / (1 + math.e)]])


def summed_in_place(x, w):
    total = x * w
    total += total.dropout()
    return total


@pytest.mark.parametrize("jit", [lambda f: f, TinyJit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("op", "model"),
    [
        ("dropout", lambda x, w: w * x.dropout()),
        ("dropout", summed_in_place),
        ("dropout", lambda x, w: x.scaled_dot_product_attention(w, x, dropout_p=0.5)),
        ("BatchNorm", lambda x, w: x.cat(nn.BatchNorm(2)(x @ w))[1:]),
    ],
)
def test_training_outside_training_mode_warns_once(op, model, jit):
    x, w = Tensor(normal(2, 2)), Tensor(normal(2, 2))
    optimizer = optim.SGD([w])

    @jit
    def step():
        optimizer.zero_grad()
        model(x, w).sum().backward()
        optimizer.step()

    with pytest.warns(UserWarning, match=f"{op} ran outside training mode") as caught:
        step()
    assert [warning.filename for warning in caught] == [__file__]
    step()


def test_evaluation_that_is_not_trained_on_gives_no_warning():
    x, w = Tensor(normal(2, 2)), Tensor(normal(2, 2))
    optimizer = optim.SGD([w])
    with Tensor.train():
        prediction = (x @ w).dropout()
    with Tensor.no_grad():
        target = (x @ w).dropout()
    other_target = nn.BatchNorm(2)(x @ w).detach()
    (prediction - target - other_target).dropout(0).sum().backward()
    optimizer.step()
    parallel.predict([w], lambda x: (x @ w).dropout().sum(), x, optimizer=optimizer)


@pytest.mark.parametrize(
    "place",
    [
        lambda w, mesh: w.to_(mesh),
        lambda w, mesh: w.shard(mesh, **{mesh.names[1]: 0}).contiguous().realize(),
        lambda w, mesh: Tensor.ones(w.shape, device=mesh).realize(),
        lambda w, mesh: pickle.loads(pickle.dumps(copy.deepcopy(w.to(mesh).realize()))),
        lambda w, mesh: parallel.fully_shard([w], mesh)[0].realize(),
    ],
)
def test_a_tensor_keeps_the_axis_names_of_its_mesh(place):
    def predicted(names, links):
        mesh = Mesh(devices(4, "LLVM"), **dict.fromkeys(names, 2))
        w = place(Tensor(normal(4, 4)), mesh).requires_grad_()
        x = Tensor.ones(4, 4).shard(mesh, **{names[0]: 0})
        machine = parallel.Machine(link_bandwidth=dict(zip(links, (1e3, 1e9), strict=True)))
        return parallel.predict([w], lambda x: (x @ w).sum(), x, machine=machine).step_seconds

    assert predicted("ab", "ab") == predicted("ba", "ba") == predicted("cd", "cd")
    with pytest.raises(MinitensorError, match=r"the mesh \['e', 'f'\]"):
        predicted("ef", "ab")


@pytest.mark.parametrize("jit", [lambda f: f, TinyJit], ids=["eager", "jit"])
def test_optimizer_state_stays_where_the_user_put_it(jit):
    first, second, third = devices(3, "LLVM")
    ours, theirs = Tensor([1.0, -2.0], first), torch.tensor([1.0, -2.0], requires_grad=True)
    optimizer, reference = optim.Adam([ours], lr=0.1), torch.optim.Adam([theirs], lr=0.1)
    ours.to_(second), optimizer.m[0].to_(third)

    def step(w, optimizer):
        optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()

    our_step = jit(lambda: step(ours, optimizer))
    for _ in range(3):
        our_step(), step(theirs, reference)
    assert (optimizer.m[0].device, optimizer.v[0].device) == (third, second)
    close(ours, theirs)


def test_state_that_moved_with_its_parameter_goes_on_following_it():
    optimizer = optim.SGD(weights(), momentum=0.5)
    (w,), pair = optimizer.params, devices(2)
    w.to_(pair), optimizer.b[0].to_(pair)
    for _ in range(2):
        w.sum().backward(), optimizer.step()
        w.shard_(pair, 1)
    assert optimizer.b[0].placement == w.placement
