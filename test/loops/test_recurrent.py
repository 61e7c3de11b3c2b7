"""`nn.LSTM`, `nn.GRU` and `nn.GRUCell`, against PyTorch's with the same weights."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from minitensor import GlobalCounters, Tensor, TinyJit, Variable, autocast, dtypes, nn, parallel
from minitensor.errors import DTypeError, IndexingError, OptionError, ShapeError
from minitensor.trace.tree import tensors_in
from test.common import close, devices, normal


def pair(kind, *arguments, **options):
    torch.manual_seed(0)
    ours, theirs = (getattr(x, kind)(*arguments, **options) for x in (nn, torch.nn))
    assert list(nn.state.get_state_dict(ours)) == list(theirs.state_dict())
    nn.state.load_state_dict(ours, {k: Tensor(x.numpy()) for k, x in theirs.state_dict().items()})
    return ours, theirs


def loss_of(results):
    return sum((x * (n + 1)).sin().sum() for n, x in enumerate(results))


def by_torch(layer, x, state=(), lengths=None):
    """The output and the final state, then the gradients of the inputs and the weights."""
    x, *state = inputs = [torch.tensor(array, requires_grad=True) for array in (x, *state)]
    first, state = layer.batch_first, (state[0] if len(state) == 1 else tuple(state) or None)
    given = x if lengths is None else pack_padded_sequence(x, lengths, first, enforce_sorted=False)
    output, final = layer(given, state)
    if lengths is not None:
        output = pad_packed_sequence(output, first, total_length=x.shape[first])[0]
    results = [output, *(final if isinstance(final, tuple) else [final])]
    return [*results, *torch.autograd.grad(loss_of(results), [*inputs, *layer.parameters()])]


def by_us(layer, x, state=(), lengths=None):
    results = tensors_in(layer(x, state[0] if len(state) == 1 else state or None, lengths))
    found = [*results, *loss_of(results).gradient(x, *state, *nn.state.get_parameters(layer))]
    Tensor.realize(*found)
    return found


def all_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        close(ours, theirs, tolerance)


def leaf(array):
    return Tensor(array, requires_grad=True)


@pytest.mark.parametrize(
    ("kind", "options", "shape", "has_state", "lengths"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}, (5, 3, 4), True, [2, 5, 1]),
        ("LSTM", {"bias": False, "batch_first": True}, (3, 5, 4), False, None),
        ("LSTM", {"batch_first": True}, (5, 4), True, None),
        ("GRU", {"bidirectional": True, "batch_first": True}, (3, 5, 4), True, [4, 4, 3]),
        ("GRU", {"num_layers": 2, "dropout": 0.5}, (5, 1, 4), False, None),
    ],
)
def test_values_and_gradients(kind, options, shape, has_state, lengths):
    ours, theirs = pair(kind, 4, 6, **options)
    x, count = normal(*shape), theirs.num_layers * (1 + theirs.bidirectional)
    batch = [shape[not theirs.batch_first]] * (len(shape) - 2)
    state = [normal(count, *batch, 6, seed=n) for n in range(has_state * (1 + (kind == "LSTM")))]
    expected = by_torch(theirs.eval(), x, state, lengths)
    for at, length in enumerate(lengths or ()):
        (x[at] if theirs.batch_first else x[:, at])[length:] = np.nan
    all_close(by_us(ours, leaf(x), list(map(leaf, state)), lengths and Tensor(lengths)), expected)


@pytest.mark.parametrize(("kind", "batch", "width"), [("LSTM", 7, 48), ("GRU", 13, 40)])
def test_widths_whose_weights_are_packed(kind, batch, width):
    (ours, theirs), x = pair(kind, 5, width), normal(3, batch, 5)
    all_close(by_us(ours, leaf(x)), by_torch(theirs, x))


def test_gru_cell():
    ours, theirs = pair("GRUCell", 4, 6)
    x, h = normal(3, 4), normal(3, 6)
    close(ours(Tensor(x), Tensor(h)), theirs(torch.tensor(x), torch.tensor(h)))
    close(ours(Tensor(x[0])), theirs(torch.tensor(x[0])))


def test_dropout_acts_between_layers_only():
    x = normal(3, 2, 4)
    for layers in (1, 2):
        ours, theirs = pair("GRU", 4, 6, layers, dropout=float(layers > 1))
        ours.dropout = 1.0
        with Tensor.train():
            close(ours(Tensor(x))[0], theirs(torch.tensor(x))[0])


def test_a_split_batch():
    (ours, theirs), x, lengths = pair("LSTM", 4, 6), normal(4, 5, 4), [4, 1, 2, 3, 4]
    parallel.fully_shard(ours, devices(2))
    found = by_us(ours, leaf(x).shard(devices(2), 1), (), Tensor(lengths))
    all_close(found, by_torch(theirs, x, (), lengths))


def test_a_symbolic_length_under_the_jit():
    (ours, theirs), x = pair("GRU", 4, 6, bidirectional=True), normal(8, 2, 4)
    run = TinyJit(lambda x, length: ours(x[:length], lengths=Tensor([2, 1]))[0])
    for length in (3, 8, 2):
        found = run(Tensor(x), Variable("length", 1, 8).bind(length))
        close(found, by_torch(theirs, x[:length], (), [2, 1])[0])


def test_lengths_and_batches_that_change_compile_nothing_more():
    (ours, theirs), compiled = pair("LSTM", 4, 16), []
    for length, batch in zip((9, 14, 20, 11, 17, 12), (4, 7, 5, 3, 6, 4), strict=True):
        x, lengths = normal(length, batch, 4), list(range(length, length - batch, -1))
        before, found = GlobalCounters.compile_count, by_us(ours, leaf(x), (), Tensor(lengths))
        compiled.append(GlobalCounters.compile_count - before)
        all_close(found, by_torch(theirs, x, (), lengths))
    assert compiled[3:] == [0, 0, 0]


def test_under_autocast():
    (ours, theirs), x = pair("LSTM", 4, 6), normal(5, 3, 4)
    with autocast():
        found = by_us(ours, leaf(x))
    assert found[-1].dtype is dtypes.float32
    all_close(found, by_torch(theirs, x), 0.03)


def test_a_sequence_of_no_steps_keeps_its_state():
    h = Tensor(normal(1, 2, 6))
    output, last = nn.GRU(4, 6)(Tensor.ones(3, 2, 4), h, Tensor([0, 3]))
    assert last[0, 0].tolist() == h[0, 0].tolist() and not output[:, 0].numpy().any()


def test_the_planner_splits_the_batch_and_prices_every_step():
    (ours, theirs), x = pair("LSTM", 4, 6), normal(3, 4096, 4)

    def loss(x):
        return ours(x)[0].square().mean()

    short, long = (parallel.predict(ours, loss, Tensor.empty(n, 64, 4)) for n in (100, 200))
    assert long.step_seconds == pytest.approx(2 * short.step_seconds, rel=0.1)
    plan = parallel.auto_shard(ours, loss, Tensor(x), mesh=devices(2))
    assert (plan.method, plan.input_placements[0][0].dim) == ("solver", 1)
    assert plan.bytes_moved < x.nbytes  # half of the input, and the gradients once
    plan.apply()(Tensor(x)).backward()
    theirs(torch.tensor(x))[0].square().mean().backward()
    close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad, 1e-4)


def test_a_plan_that_must_split_the_weights_of_a_loop():
    (ours, theirs), x = pair("GRU", 4, 64, bidirectional=True), normal(3, 2, 4)

    def loss(x, lengths):
        return loss_of(ours(x, lengths=lengths))

    given, limit = (Tensor(x), Tensor([3, 2])), 0.7
    limit *= parallel.predict(ours, loss, *given).peak_bytes
    plan = parallel.auto_shard(ours, loss, *given, mesh=devices(2), memory_limit=limit)
    assert plan.method == "solver"
    plan.apply()(*given).backward()
    expected = by_torch(theirs, x, (), [3, 2])[3:]
    all_close([weight.grad for weight in nn.state.get_parameters(ours)], expected)


def test_sharding_rules_see_through_a_loop():
    layer = nn.GRU(4, 6)
    rules = parallel.sharding_rules(lambda x: layer(x)[0], Tensor.empty(5, 2, 4))
    assert list(map(str, rules)) == ["R -> R", "S(1) -> S(1)"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.LSTM(4, 0), OptionError, "hidden_size"),
        (lambda x: nn.GRU(4, 6, dropout=2), OptionError, "dropout"),
        (lambda x: nn.LSTM(3, 6)(x), ShapeError, "3 features"),
        (lambda x: nn.LSTM(4, 6)(x.int()), DTypeError, "floats"),
        (lambda x: nn.LSTM(4, 6)(x, Tensor.ones(1, 2, 6)), DTypeError, "a pair"),
        (lambda x: nn.GRU(4, 6)(x, Tensor.ones(2, 6)), ShapeError, r"\(1, 2, 6\)"),
        (lambda x: nn.GRU(4, 6)(x, lengths=Tensor([1.0, 2.0])), DTypeError, "integers"),
        (lambda x: nn.GRU(4, 6)(x, lengths=Tensor([1])), ShapeError, r"\(2,\)"),
        (lambda x: nn.GRU(4, 6)(x, lengths=[1, 6])[0].numpy(), IndexingError, "lengths: index 6"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(5, 2, 4))


def test_a_state_that_goes_from_batch_to_batch_costs_no_second_run():
    layers, batches = pair("LSTM", 3, 4), normal(7, 30, 2, 3)
    optimizers = (
        nn.optim.SGD(nn.state.get_parameters(layers[0]), 0.1),
        torch.optim.SGD(layers[1].parameters(), 0.1),
    )
    states, kernels = [None, None], []
    for batch in batches:
        before = GlobalCounters.kernel_count
        for side, make in enumerate((Tensor, torch.tensor)):
            output, state = layers[side](make(batch), states[side])
            optimizers[side].zero_grad()
            output.square().mean().backward()
            optimizers[side].step()
            states[side] = tuple(x.detach() for x in state)
        kernels.append(GlobalCounters.kernel_count - before)
    assert max(kernels[1:]) < kernels[0] + batches.shape[1]  # not even one more for each step
    for ours, theirs in zip(*states, strict=True):
        close(ours, theirs.numpy())


def test_lengths_follow_the_weights_if_the_input_has_no_device():
    layer = nn.GRU(2, 2, device=(home := devices(2)[1]))
    output, _ = layer(Tensor.ones(3, 1, 2), lengths=Tensor([2]))
    assert output.device == home and output.ne(0).any(-1).tolist() == [[True], [True], [False]]
