"""Bad arguments give an error that names the op and the values."""

import inspect
import random

import pytest

from minitensor import Tensor
from minitensor.engine.graph import Graph, build
from minitensor.errors import MinitensorError
from minitensor.tensor.core import Core
from minitensor.uop.verify import check
from test.common import normal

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
