"""The line, the calls and the label that `DEBUG`, `PROFILE` and `CHECK_NAN` give for an op."""

import json
import re
import sys
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from minitensor import Context, Mesh, Tensor, TinyJit, nn, parallel, scan, while_loop
from minitensor.base import origins
from minitensor.errors import IndexingError, NanError
from minitensor.nn.onnx import OnnxRunner
from minitensor.viz.output import source_text
from test.common import devices, normal, run_python


@pytest.fixture
def printed(capsys):
    """Gives what `DEBUG=2` has printed since the last call: each name, and its line's source."""

    def read():
        found = re.findall(
            r"^\S+ +(\S+) .* GB/s.*? (\S+:\d+)( \[.*\])?$", capsys.readouterr().err, re.M
        )
        return [
            (re.sub(r"_[\dx]+$", "", name), source_text(at) + label) for name, at, label in found
        ]

    with Context(DEBUG=2):
        yield read


@pytest.mark.parametrize(
    "read", [Tensor.realize, Tensor.numpy, lambda x: x.shard(devices(2), 0).realize()]
)
def test_a_graph_with_no_data_keeps_its_lines_however_it_is_read(printed, read):
    a, b = Tensor.randn(64, 128), Tensor.randn(128, 32)
    c = a @ b
    d = c.softmax(1)
    read(d)
    assert printed()[2:4] == [("matmul", "c = a @ b"), ("softmax", "d = c.softmax(1)")]


def test_a_split_inner_axis_names_the_product_on_each_collective(printed):
    a, b = (Tensor(normal(64, 64)).shard(devices(2), axis).realize() for axis in (1, 0))
    printed()
    c = a @ b
    d = c.T
    e = d.exp()
    e.numpy()
    names = ["matmul", "reduce_scatter", "sum_parts", "all_gather"]
    assert [x for x in printed() if x[0] in names] == [(name, "c = a @ b") for name in names]


def test_a_shared_constant_brings_no_line_of_its_own(printed):
    (Tensor([2.0]) * 1.0).realize()
    printed()
    Tensor.ones(()).numpy()
    Tensor.arange(5).numpy()
    assert printed() == [
        ("copy", "Tensor.ones(()).numpy()"),
        ("arange", "Tensor.arange(5).numpy()"),
    ]


def test_a_cached_plan_of_tensors_from_before_names_each_line_that_reads_them(capsys):
    first, second = (Tensor([value, 2.0]).exp() for value in (0.0, 1.0))
    with Context(DEBUG=2):
        first.realize()
        second.realize()
        Tensor.ones(()).item()
        Tensor.ones(()).tolist()
    lines = map(source_text, re.findall(r"\S+test_origins.py:\d+", capsys.readouterr().err))
    assert list(lines) == [
        "first.realize()",
        "second.realize()",
        "Tensor.ones(()).item()",
        "Tensor.ones(()).tolist()",
    ]


def test_two_convolutions_of_one_input_each_have_their_gradient(printed):
    x, v, w = (Tensor(normal(4, 4, n, n, seed=n + s)) for n, s in ((9, 0), (3, 0), (3, 1)))
    x.requires_grad_()
    a = x.conv2d(v)
    b = x.conv2d(w)
    (a + b).gradient(x, gradient=Tensor(normal(4, 4, 7, 7)))[0].realize()
    lines = {line for name, line in printed() if name.startswith("conv2d")}
    assert lines == {"a = x.conv2d(v)", "b = x.conv2d(w)"}


def test_sparse_updates_and_large_joins_keep_their_lines(printed):
    table, parts = nn.Embedding(1000, 8), [Tensor(normal(3, seed=n)) for n in range(80)]
    optimizer = nn.optim.SGD([table.weight.realize()])
    rows = table(Tensor([1, 5, 5]))
    loss = rows.square().sum()
    loss.backward()
    printed()
    optimizer.step()
    lines = {line for _, line in printed()}
    assert "optimizer.step()" in lines and "loss.backward()" not in lines
    parts = [part.exp() for part in parts]
    whole = Tensor.cat(*parts)
    whole.realize()
    found = dict(printed())
    assert found.pop("exp") == "parts = [part.exp() for part in parts]"
    assert set(found.values()) == {"whole = Tensor.cat(*parts)"}


def test_a_planned_and_a_fully_sharded_step_keep_their_lines(printed):
    mesh = Mesh(devices(2), dp=2)

    def loss_of(x):
        y = layer(x)
        return y.square().mean()

    for is_planned in (False, True):
        layer, x = nn.Linear(64, 64, bias=False), Tensor(normal(4096, 64))
        if is_planned:
            step = parallel.auto_shard(layer, loss_of, x, mesh=mesh).apply()
        else:
            parallel.fully_shard(layer, mesh, "dp")
            step, x = loss_of, x.shard(mesh, dp=0)
        step(x).backward().realize()
        found = printed()
        assert {line for name, line in found if "matmul" in name} == {"y = layer(x)"}
        assert ("reduce_scatter", "y = layer(x)") in found


def test_loops_name_the_lines_of_their_bodies_also_for_what_is_hoisted(printed):
    u, w = (Tensor(normal(8, 8, seed=n), requires_grad=True) for n in range(2))

    def cell(h, x):
        p = x @ u
        q = h @ w
        return (p + q).tanh(), None

    def triple(x):
        return x * 3

    scan(cell, Tensor.zeros(4, 8), Tensor(normal(3, 4, 8)))[0].sum().backward().item()
    products = [(name.endswith("grad"), line) for name, line in printed() if "matmul" in name]
    forward, backward = ([line for g, line in products if g == side] for side in (False, True))
    assert forward == ["p = x @ u", *["q = h @ w"] * 3]
    assert sorted(backward) == ["p = x @ u", *["q = h @ w"] * 4]
    while_loop(lambda x: x.sum() < 50, triple, Tensor([1.0, 2.0])).realize()
    assert any(name.startswith("mul") for name, _ in printed())


def test_a_layers_own_loop_is_named_by_its_ops(printed):
    nn.GRU(4, 8)(Tensor(normal(3, 2, 4)))[0].realize()
    assert any("tanh" in name or "sigmoid" in name for name, _ in printed())


@pytest.fixture
def model_file(tmp_path):
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"], "/embed/Gather"),
        helper.make_node("MatMul", ["rows", "w"], ["h"], "/dense/MatMul"),
        helper.make_node("Softmax", ["h"], ["p"], "/head/Softmax"),
        helper.make_node("Log", ["x"], ["y"], "/aside/Log"),
    ]
    declare = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "model",
        [declare("ids", TensorProto.INT64, [6]), declare("x", TensorProto.FLOAT, [2])],
        [declare(name, TensorProto.FLOAT, None) for name in "py"],
        [numpy_helper.from_array(normal(9, 9, seed=n), x) for n, x in enumerate(("table", "w"))],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_an_imported_models_kernels_name_their_node_and_the_users_line(printed, model_file):
    model, given = OnnxRunner(model_file), {"ids": np.arange(6), "x": np.ones(2, np.float32)}
    weights = [x.requires_grad_() for x in nn.state.get_parameters(model)]
    out = model(given)
    Tensor.realize(*out.values(), *out["p"].square().sum().gradient(*weights))
    found = [(name, re.sub(r"\[.*m.onnx:", "[", line)) for name, line in printed()]
    for name, node in [
        ("matmul", "dense/MatMul"),
        ("matmul_grad", "dense/MatMul"),
        ("log", "aside/Log"),
    ]:
        assert (name, f"out = model(given) [/{node}]") in found
    assert any(x.startswith("softmax") and line.endswith("[/head/Softmax]") for x, line in found)


def test_an_imported_models_errors_name_their_node(model_file):
    model, place = OnnxRunner(model_file), r"test_origins.py:\d+ \[.*m.onnx:"
    with Context(CHECK_NAN=1), pytest.raises(NanError, match=place + r"/aside/Log\]: Log made"):
        model({"ids": np.arange(6), "x": -np.ones(2, np.float32)})["y"].realize()
    with pytest.raises(IndexingError, match=place + r"/embed/Gather\]: .*index 30 "):
        model({"ids": np.arange(6) * 6, "x": np.ones(2, np.float32)})["p"].realize()


LAYERS = """
from minitensor import Tensor, TinyJit
class Dense:
    def __init__(self, inputs, outputs):
        self.weight = Tensor.ones(inputs, outputs).realize()
    def __call__(self, x):
        return x @ self.weight
small, large = Dense(8, 16), Dense(16, 32)
@TinyJit
def model(x):
    x = small(x)
    return large(x)
def train():
    model(Tensor.ones(4, 8).realize())
for _ in range(3):
    train()
model(Tensor.ones(4, 8).realize())
"""


def test_the_profile_has_the_users_call_stack(tmp_path):
    (script := tmp_path / "layers.py").write_text(LAYERS)
    done = run_python(script, PROFILE=str(trace := tmp_path / "trace.json"))
    tree = done.stderr.partition("call stack\n")[2]
    for caller in ("x = small(x)", "return large(x)"):
        rows = rf"([\d.]+) +\S+%  \S+  {re.escape(caller)}\n +\1 +\S+%    \S+  return x @ self"
        assert re.search(rows, tree), done.stderr

    events, calls, seen = json.loads(trace.read_text())["traceEvents"], [], set()
    stacks = {e["name"]: e["args"]["stack"] for e in events if e["name"].startswith("matmul")}
    # A replay may be called from anywhere, so its stack starts at the jitted function.
    assert stacks == {
        "matmul_4x16x8": [f"{script}:11", f"{script}:7"],
        "matmul_4x32x16": [f"{script}:12", f"{script}:7"],
    }
    for event in (e for e in events if e["ph"] in "BE"):
        calls.append(event["name"].partition("  ")[2]) if event["ph"] == "B" else calls.pop()
        seen.add(tuple(calls))
    assert ("train()", "model(Tensor.ones(4, 8).realize())") in seen and not calls
    times = [e["ts"] for e in events if e["ph"] in "BE"]
    assert times == sorted(times)


def test_check_nan_gives_the_calls_that_led_to_the_op():
    def layer(x):
        return x.sqrt()

    with Context(CHECK_NAN=1), pytest.raises(NanError) as raised:
        first = layer(Tensor([1.0]))
        second = layer(first - 2)
        second.item()
    places = re.findall(r"\S+test_origins.py:\d+", str(raised.value))
    assert [*map(source_text, places)] == ["return x.sqrt()", "second = layer(first - 2)"]


def test_with_inspection_off_no_stack_is_walked():
    layer = nn.Linear(4, 4)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layer))

    def step(x):
        optimizer.zero_grad()
        layer(x).tanh().sum().backward()
        optimizer.step()

    with mock.patch.object(origins, "sys", wraps=sys) as watched:
        for function in (step, *[TinyJit(step)] * 3):
            function(Tensor(normal(2, 4)))
        assert not watched._getframe.called
        with Context(CHECK_NAN=1):
            Tensor([1.0]).exp()
        assert watched._getframe.called
