"""Bad arguments give an error that names the op and the values."""

import contextlib
import inspect
import io
import pickle
import random

import numpy as np
import pytest

from minitensor import Context, Tensor, amp, nn
from minitensor.engine.graph import Graph, build
from minitensor.errors import DTypeError, MinitensorError, ShapeError, ShardingError
from minitensor.tensor.core import Core
from minitensor.uop import tensors
from minitensor.uop.verify import check
from test.common import devices, normal

OPS = [
    name
    for name in dir(Tensor)
    if name[0] != "_" and name not in vars(Core) and callable(getattr(Tensor, name))
]
OPS = sorted(set(OPS) - {"backward", "gradient", "custom_kernel", "from_url"})


@pytest.mark.parametrize("name", OPS)
def test_any_arguments_give_a_result_or_an_error_with_the_ops_name(name):
    rng = random.Random(name)
    shapes = [(), (0,), (3,), (2, 3), (2, 2, 3, 3)]

    def tensor():
        return Tensor(abs(normal(*rng.choice(shapes)))).cast(
            rng.choice(["float32", "int32", "bool"])
        )

    for _ in range(40):
        method = getattr(tensor(), name)
        junk = [None, "x", -1, 0, 1, 2, 7, 1.5, (), (1, 2), [-9, 0], {}, tensor(), tensor()]
        count = rng.randint(0, min(4, len(inspect.signature(method).parameters)))
        try:
            result = method(*rng.choices(junk, k=count))
        except MinitensorError as error:
            assert str(error).startswith(f"{name}: ")
            continue
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor):
                assert all(isinstance(size, int) and size >= 0 for size in x.shape)
                check([build(Graph([x.uop]).structure, {})], "global")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x.reshape(4, -1), r"reshape: cannot make \(2, 3\) into"),
        (lambda x: x.sum(2), r"sum: .*\(2, 3\) has no axis 2"),
        (lambda x: x.lerp(Tensor.ones(4), 0.5), r"lerp: .*\(2, 3\) and \(4,\)"),
        (lambda x: x.dropout("half"), "dropout: .*'half'"),
        (lambda x: x.conv2d(x), r"conv2d: input \(2, 3\), weight \(2, 3\)"),
        (lambda x: x.cast("float12"), "cast: 'float12' is not a dtype"),
        (lambda x: x[2], "index: 2 is out of range for an axis of size 2"),
        (lambda x: x.repeat_interleave(-1, 0), "repeat_interleave: .*negative"),
        (
            lambda x: x[None].scaled_dot_product_attention(*[x.stack(x)] * 2, enable_gqa=True),
            "scaled_dot_product_attention: .*equal groups",
        ),
        (lambda x: Tensor.einsum("ij,ij", x, x.T), "einsum: .*i has the sizes 2 and 3"),
    ],
)
def test_messages(mistake, words):
    with pytest.raises(MinitensorError, match=words):
        mistake(Tensor.ones(2, 3))


def test_an_error_in_the_users_loader_arrives_as_it_is():
    with pytest.raises(KeyError, match=r"^'missing'$"):
        Tensor.from_shards(lambda index: {}["missing"], (2,), "LLVM")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Tensor.ones(2) + Tensor.ones(3),
        lambda: Tensor.ones(2).softmax(dtype=[]),
        lambda: Tensor([[1], [2, 3]]),
        lambda: nn.Linear(2, 3)(Tensor.ones(5)),
        lambda: nn.optim.Adam([Tensor([1.0])], eps=-1),
        lambda: np.from_dlpack(Tensor([1.0]), copy=False),
    ],
)
def test_an_error_names_the_users_line_once(mistake):
    with pytest.raises(MinitensorError) as caught:
        mistake()
    assert str(caught.value).endswith(f"(at {__file__}:{mistake.__code__.co_firstlineno})")
    assert str(caught.value).count(__file__) == 1
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x.sum(out=None), "sum: .*'out'"),
        (lambda x: x.rand(2, colour="red"), "rand: .*'red' for colour"),
        (lambda x: x.chunk("two"), "chunk: .*'two' for chunks, which needs int"),
        (lambda x: x.batchnorm(None, None, 0.0, x), "0.0 for mean, which needs Tensor"),
        (lambda x: x.arange([1, 2]), r"arange: .*\[1, 2\]"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(mistake, words):
    with pytest.raises(DTypeError, match=words):
        mistake(Tensor.ones(2, 3))


@pytest.mark.parametrize("kind", [TypeError, ValueError, AttributeError, KeyError, OverflowError])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum(np.int64(1), keepdim=True),
        lambda x: x.layernorm([0, 1], eps=1),
        lambda x: x.cross_entropy(Tensor([0, 1]), "sum"),
        lambda x: x.reshape(1, 1, 2, 3).max_pool2d((2, 2), stride=None),
    ],
)
def test_a_bug_of_ours_is_not_blamed_on_good_arguments(call, kind, monkeypatch):
    def broken(*args):
        raise bug

    bug, x = kind("ours"), Tensor.ones(2, 3)
    monkeypatch.setattr(tensors, "reduce", broken)
    with pytest.raises(kind) as caught:
        call(x)
    assert caught.value is bug and bug.args == ("ours",)


def test_a_failure_of_the_environment_is_not_blamed_on_a_list_for_a_tensor():
    log = io.StringIO()
    log.close()
    with (
        pytest.raises(ValueError, match="closed file") as caught,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        Context(DEBUG=2),
    ):
        Tensor([1.0, 2.0]).masked_select([True, False])
    assert type(caught.value) is ValueError


@pytest.mark.parametrize(
    ("mistake", "released"),
    [
        (lambda x: x.mean(-3), ShapeError),
        (lambda x: x.size(2), ShapeError),
        (lambda x: x.permute(0, 2), ShapeError),
        (lambda x: x.unsqueeze(3), ShapeError),
        (lambda x: x.cat(x, dim=2), ShapeError),
        (lambda x: x.sort(2), ShapeError),
        (lambda x: x.shard(devices(2), 2), ShardingError),
    ],
)
def test_an_axis_out_of_range_is_an_index_error(mistake, released):
    with pytest.raises(IndexError, match=r"no axis -?\d; the axes go from -\d to \d") as caught:
        mistake(Tensor.ones(2, 3))
    assert isinstance(caught.value, released)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.cross_entropy(x, reduction="typo"),
        lambda x: x.binary_crossentropy(x, reduction="typo"),
        lambda x: x.gelu("typo"),
        lambda x: x.div(2, rounding_mode="typo"),
        lambda x: x.interpolate((2,), "typo"),
        lambda x: x.scatter(0, x.int(), x, reduce="typo"),
        lambda x: x.scatter_reduce(0, x.int(), x, "typo"),
        lambda x: amp.override("LLVM", matmul="typo"),
    ],
)
def test_a_bad_option_is_a_value_error(mistake):
    with pytest.raises(ValueError, match="'typo'") as caught:
        mistake(Tensor.ones(2, 3))
    assert isinstance(caught.value, DTypeError)
