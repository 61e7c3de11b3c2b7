"""Files as users have them, and damaged or hostile ones, which are refused quickly."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from minitensor.errors import CheckpointError
from minitensor.nn.onnx import OnnxRunner
from test.common import close, devices, normal, run_python
from test.nn.test_fuzz_readers import cheaply
from test.onnx.graphs import agrees, parsed, single

W = normal(40, 30)


def product(location=None, **fields):
    model = parsed("(float[N, 40] x) => (float[N, 30] y) { y = MatMul(x, w) }", w=W)
    if location is not None:
        (weight,) = model.graph.initializer
        weight.ClearField("raw_data")
        weight.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, **fields}.items():
            weight.external_data.add(key=key, value=str(value))
    return model


def saved(model, path):
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return path


def refused(model, folder, words, inputs=None):
    path = saved(model, folder / "model.onnx")
    with pytest.raises(CheckpointError, match=f"model.onnx.*{words}"), cheaply():
        runner = OnnxRunner(path)
        if inputs is not None:
            runner(inputs)


def test_a_model_in_the_hugging_face_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    saved(product("model.onnx_data", offset=3), blobs / "0a")
    saved(b"abc" + W.tobytes(), blobs / "1b")
    (snapshot / "model.onnx").symlink_to("../../blobs/0a")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/1b")
    model = OnnxRunner(snapshot / "model.onnx")
    model.weights["w"].shard_(devices(2), 1)
    close(model({"x": normal(2, 40)})["y"], normal(2, 40) @ W)


@pytest.mark.parametrize("location", ["../data", "sub/../../data", "..\\data", "C:data", "", None])
def test_external_data_lies_under_the_models_folder(tmp_path, location):
    (folder := tmp_path / "model" / "sub").mkdir(parents=True)
    data = saved(W.tobytes(), tmp_path / "data")
    refused(product(str(data) if location is None else location), folder.parent, "outside")


def test_external_data_that_is_not_there(tmp_path):
    saved(W.tobytes(), tmp_path / "data")
    os.mkfifo(tmp_path / "pipe")
    refused(product("lost"), tmp_path, "No such file.*lost")
    refused(product("pipe"), tmp_path, "not a regular file")
    refused(product("data", offset=4), tmp_path, "cut off")
    refused(product("data", offset=-4), tmp_path, "past the end")
    refused(product("data", length=1 << 50), tmp_path, "needs 4800 bytes")
    with pytest.raises(CheckpointError, match="give the model's path"):
        OnnxRunner(product("data"))


def test_external_data_that_changes_before_it_is_read(tmp_path):
    data = saved(W.tobytes(), tmp_path / "data")
    model = OnnxRunner(saved(product("data"), tmp_path / "model.onnx"))
    data.write_bytes(b"")
    with pytest.raises(CheckpointError, match="overwritten"):
        model({"x": normal(2, 40)})["y"].numpy()


def test_every_cut_of_a_file_is_refused(tmp_path):
    whole = parsed("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2))
    del whole.opset_import[1:]
    for size in range(len(data := whole.SerializeToString())):
        refused(data[:size], tmp_path, "(cut off|empty|is plain text)")


def test_other_things_in_the_place_of_a_model(tmp_path):
    refused(b"version https://git-lfs.github.com/spec/v1\n", tmp_path, "Git LFS")
    refused(b"<!doctype html><html>", tmp_path, "HTML")
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 31)
    names = {"pipe": "regular", "huge": "2 GiB", "lost": "No such file", ".": "folder"}
    for name, words in names.items():
        with pytest.raises(CheckpointError, match=words), cheaply():
            OnnxRunner(tmp_path / name)
    with pytest.raises(CheckpointError, match="needs the path"):
        OnnxRunner(product().SerializeToString())


def graph(body, functions="", opset=21, **initializers):
    return parsed(f"(float[2] x) => (float[2] y) {{ {body} }} {functions}", opset, **initializers)


def function(name, body):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (x) => (y) {{ {body} }}'


BRANCH = "b () => (float[2] r) { r = Neg(y) }"
DOUBLING = [function(f"F{n}", f"a = local.F{n + 1}(x) y = local.F{n + 1}(a)") for n in range(40)]
CHAIN = [function(f"F{n}", f"y = local.F{n + 1}(x)") for n in range(2000)]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (graph("a = Add(x, y) y = Neg(a)"), "cycle"),
        (graph("y = Neg(y)"), "cycle"),
        (graph(f"y = If(x) <then_branch = {BRANCH}, else_branch = {BRANCH}>"), "cycle"),
        (graph("y = Add(x, lost)"), "'lost', which is missing"),
        (graph("y = Add(x)"), "'b' is missing"),
        (graph('y = Sum(x, "", x)'), "missing"),
        (graph("z = Neg(x)"), "'y', which is missing"),
        (graph("y = Neg(x) y = Abs(x)"), "'y' twice"),
        (graph("y = Neg(x, x)"), "inputs after the first 1"),
        (graph("y = Concat(x, x)"), "'axis' is missing"),
        (graph("y = Concat <axis = 1.5> (x, x)"), "wrong type"),
        (graph("y = Neg <speed = 1> (x)"), "'speed' is not supported"),
        (graph('y = Gelu <approximate = "quick"> (x)'), "'quick' is not supported"),
        (graph("y = Cast <to = 8> (x)"), "STRING is not supported"),
        (graph("y = Shrink <speed = 1> (x)"), "speed"),
        (graph("y = local.Odd(x)"), r"local.Odd \(opset 1\)"),
        (graph("y = Gelu(x)", opset=19), r"Gelu \(opset 19\)"),
        (graph("y = Add(x, x)", opset=6), r"Add \(opset 6\)"),
        (graph("y = Neg(x)", opset=900), r"Neg \(opset 900\)"),
        (graph("y = local.F(x)", function("F", "y = local.F(x)")), "calls itself"),
        (graph("y = local.F0(x)", " ".join([*DOUBLING, function("F40", "y = Neg(x)")])), "limit"),
        (graph("y = local.F0(x)", " ".join([*CHAIN, function("F2000", "y = Neg(x)")])), "limit"),
        (parsed("(float[1099511627776] x) => (float[N] y) { y = Neg(x) }"), "limit"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_graph_that_cannot_run_is_refused_when_it_is_opened(tmp_path, model, words):
    refused(model, tmp_path, words)


@pytest.mark.parametrize("dims", [[1 << 30], [1 << 40, 1 << 40], [-1, -2], [0, 1 << 62], [1] * 70])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.INT4])
def test_an_initializer_must_have_the_bytes_that_it_claims(tmp_path, dims, raw, dtype):
    model = graph("y = DequantizeLinear(w, s)", s=np.float32(1))
    model.graph.initializer.append(helper.make_tensor("w", dtype, [2], [1, 2]))
    weight = model.graph.initializer[-1]
    weight.dims[:] = dims
    if raw:
        weight.raw_data = bytes(8)
    refused(model, tmp_path, "(bytes|limit|negative|cannot reshape)")


def test_a_small_file_cannot_repeat_large_data_without_end(tmp_path):
    model = graph("y = local.F24(x)", " ".join([*DOUBLING[24:39], function("F39", "y = Neg(x)")]))
    model.functions[-1].doc_string = "." * (1 << 20)  # it stands for a constant
    refused(model, tmp_path, "functions are past the limit")
    saved(W.tobytes(), tmp_path / "data")
    model = product("data")
    for n in range(20):
        model.graph.initializer.add().CopyFrom(model.graph.initializer[0])
        model.graph.initializer[-1].name = f"w{n}"
    refused(model, tmp_path, "times their file")


ENDLESS = "<body = b (int64 i, bool go, float[2] s) => (bool go, float[2] t) { t = Neg(s) }>"


@pytest.mark.parametrize(
    "body",
    [
        "y = ConstantOfShape(huge)",
        "n = Squeeze(huge) y = Range(one, n, one)",
        "y = Tile(x, huge)",
        "n = Div(huge, many) t = Tile(x, n) s = SplitToSequence(t) y = SequenceAt(s, one)",
        "pads = Concat <axis = 0> (huge, huge) y = Pad(x, pads)",
        'y = Resize(x, "", "", huge)',
        f'n = Squeeze(huge) y = Loop(n, "", x) {ENDLESS}',
        f'y = Loop("", "", x) {ENDLESS}',
    ],
)
def test_sizes_past_the_limit_are_refused_before_any_work(tmp_path, body):
    refused(graph(body, huge=[1 << 40], one=1, many=1 << 20), tmp_path, "limit", {"x": normal(2)})


def test_nodes_need_not_be_in_order_and_a_chain_may_be_long():
    model = graph("y = Neg(x3000)")
    model.graph.input[0].name = "x0"
    model.graph.node.extend(
        helper.make_node("Identity", [f"x{n}"], [f"x{n + 1}"]) for n in reversed(range(3000))
    )
    close(OnnxRunner(model)({"x0": normal(2)})["y"], -normal(2))


def test_functions_take_attributes_and_keep_their_names_apart():
    functions = """<domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (x) => (y) {
            a = Neg(x)
            y = LeakyRelu <alpha: float = @slope> (a)
        }"""
    model = graph("a = local.Leak <slope = 0.25> (x) y = local.Leak(a)", functions)
    agrees(model, {"x": np.float32([8, -8])})


def test_branches_may_have_weights_of_one_name():
    branch = "b () => (float[2] r) <float[2] w = {{{}, 3}}> {{ r = Mul(x, w) }}"
    text = f"y = If(c) <then_branch = {branch.format(1)}, else_branch = {branch.format(2)}>"
    proto = parsed(f"(float[2] x, bool c) => (float[2] y) {{ {text} }}")
    assert [key[-1] for key in OnnxRunner(proto).weights] == ["w", "w"]
    for c in (True, False):
        agrees(proto, {"x": normal(2), "c": np.array(c)})


def test_opening_a_model_leaves_its_proto_as_it_was():
    model, _ = single("Shrink", [normal(2)])
    before = onnx.ModelProto.FromString(model.SerializeToString())
    OnnxRunner(model)({"x0": normal(2)})
    assert model == before


def test_without_the_extra_the_error_says_what_to_install():
    script = "import sys; sys.modules['onnx'] = None; import minitensor.nn.onnx"
    assert "the `onnx` extra" in run_python("-c", script).stderr
