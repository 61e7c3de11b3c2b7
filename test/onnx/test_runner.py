"""An `OnnxRunner` as a model: inputs, weights, control flow, and what costs a kernel or a read."""

import copy
import pickle
import re

import numpy as np
import onnx
import pytest

from minitensor import (
    Context,
    GlobalCounters,
    Mesh,
    Tensor,
    TinyJit,
    autocast,
    dtypes,
    nn,
    parallel,
)
from minitensor.backends.cpu.llvm import runnable_targets
from minitensor.errors import DTypeError, IndexingError, JitError, ShapeError
from minitensor.nn.onnx import OnnxRunner
from minitensor.nn.onnx.__main__ import main
from minitensor.uop.kernel import KernelKind
from test.common import close, counted, devices, kernels_of, normal, run_python
from test.onnx.graphs import agrees, parsed, run, runtime, single

LEAST = -(2**63)


def test_names_of_axes_and_declared_outputs_prove_nothing_about_sizes():
    model = parsed(
        "(float[None, 2] a, float[None, -1] b) => (float[1, 9] y) { y = Concat <axis = 0> (a, b) }"
    )
    agrees(model, {"a": normal(2, 2), "b": normal(3, 2)})


def test_an_initializer_that_is_also_an_input_is_a_default():
    text = "(float x, float k) => (float y) { s = Mul(k, k) y = Add(x, s) }"
    model = OnnxRunner(parsed(text, k=np.float32(2)))
    for call in (model, TinyJit(model.__call__)):
        given = [{"x": Tensor(1.0)}, {"x": Tensor(1.0), "k": Tensor(3.0)}] * 3
        assert [call(inputs)["y"].item() for inputs in given] == [5, 10] * 3


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (12, 1 / 12), (13, 1 / 4)])
def test_the_default_axis_of_softmax(opset, share):
    model, inputs = single("Softmax", [np.zeros((2, 3, 4), "f")], opset)
    close(run(model, **inputs), np.full((2, 3, 4), share))


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("start", "end", "kept"),
    [(-1, LEAST, [4, 3, 2, 1, 0]), (3, 0, [3, 2, 1]), (0, 5, []), (-9, LEAST, [0])],
)
def test_a_slice_that_goes_backwards(start, end, kept, on_host):
    given = [np.arange(5), [start], [end], [0], [-1]]
    model, inputs = single("Slice", given, stored=range(not on_host, 5))
    assert run(model, **inputs) == kept


BRANCHES = """(bool c, float[N] x) => (float[M] y) {
    y = If(c) <
        then_branch = a () => (float[M] twice) { twice = Concat <axis = 0> (x, x) },
        else_branch = b () => (float[M] past) { past = Gather(x, far) }
    >
}"""


def test_only_the_branch_that_is_taken_runs():
    model = parsed(BRANCHES, far=[1, 7])
    assert run(model, c=Tensor(True), x=[1.0, 2.0]) == [1, 2, 1, 2]
    assert run(model, c=False, x=np.arange(8.0)) == [1, 7]
    with pytest.raises(IndexingError, match=r"model:past.* 7 is out of range"):
        run(model, c=False, x=[1.0, 2.0])


@pytest.mark.parametrize("trips", [3, 0])
def test_the_state_of_a_loop_may_grow(trips):
    text = """(int64 n, int64[1] x) => (int64[N] y, int64[N, 1] sevens) {
        y, sevens = Loop(n, "", x) <body = b (int64 i, bool go, int64[K] s)
            => (bool go, int64[K] longer, int64[1] seven) { longer = Concat <axis = 0> (s, seven) }>
    }"""
    y, sevens = OnnxRunner(parsed(text, seven=[7]))({"n": trips, "x": Tensor([1])}).values()
    assert y.tolist() == [1, *[7] * trips] and sevens.tolist() == [[7]] * trips
    assert (sevens.shape, sevens.dtype) == ((trips, 1), dtypes.int64)


LOOP = """(float[N, 4] x) => (float[4] h, float[N, 4] all) {
    sizes = Shape(x)
    n = Gather(sizes, zero)
    h, all = Loop(n, "", start) <body = b (int64 i, bool go, float[4] s)
        => (bool again, float[4] new, float[4] copy) {
        again = Cast <to = 9> (one)
        row = Gather(x, i)
        p = MatMul(s, w)
        t = Add(p, row)
        new = Tanh(t)
        copy = Identity(new)
    }>
}"""


def test_a_loop_with_fixed_shapes_is_native_and_has_gradients():
    proto = parsed(LOOP, zero=0, one=1, start=normal(4), w=normal(4, 4) / 2)
    model = OnnxRunner(proto)
    agrees(proto, {"x": normal(50, 4)}, runner=model)
    assert len(kernels_of(lambda: model({"x": normal(50, 4)})["all"].realize())) < 12
    x, w, h = Tensor(normal(6, 4)), model.weights["w"], model.weights["start"]
    for row in x:
        h = (h @ w + row).tanh()
    close(model({"x": x})["h"].sum().gradient(w)[0], h.sum().gradient(w)[0])


@pytest.mark.parametrize("trips", [2, 5], ids=["in Python", "native"])
def test_a_body_may_take_its_count_and_its_condition_as_vectors(trips):
    text = """(int64 n) => (int64[N, 1] counts, bool[N, 1] flags) {
        counts, flags = Loop(n, "") <body = b (int64[1] i, bool[1] go)
            => (bool[1] again, int64[1] count, bool[1] flag) {
            again = Identity(go)
            count = Neg(i)
            flag = Not(go)
        }>
    }"""
    agrees(parsed(text), {"n": np.array(trips)})


def test_a_loop_that_ends_on_a_value():
    text = """(float x) => (float y) {
        go = Less(x, limit)
        y = Loop("", go, x) <body = b (int64 i, bool c, float s) => (bool more, float twice) {
            twice = Add(s, s)
            more = Less(twice, limit)
        }>
    }"""
    model, x = OnnxRunner(parsed(text, limit=np.float32(100))), Tensor(3.0, requires_grad=True)
    y = model({"x": x})["y"]
    assert (y.item(), y.gradient(x)[0].item()) == (192, 64)
    with Tensor.no_grad():
        call = TinyJit(model.__call__)
        assert [call({"x": Tensor(x)})["y"].item() for x in (3.0, 500.0, 1.0)] == [192, 500, 128]


@pytest.mark.parametrize("target", [{}, {"CPU_TARGET": "avx2"}])
def test_integer_products_do_not_saturate(target):
    if target and "avx2" not in runnable_targets():
        pytest.skip("needs AVX2")
    for rows in (1, 40):
        a, b = np.full((rows, 64), 255, np.uint8), np.full((64, rows), 127, np.int8)
        model, inputs = single("MatMulInteger", [a, b], stored=[1])
        with Context(**target):
            assert run(model, **inputs) == [[2_072_640] * rows] * rows


def test_a_cast_to_fp8_saturates_unless_told_not_to():
    def cast(to, saturate):
        model, inputs = single("Cast", [np.float32([1000, -1e5, 460])], to=to, saturate=saturate)
        return run(model, **inputs)

    np.testing.assert_equal(cast(onnx.TensorProto.FLOAT8E4M3FN, 0), [np.nan, np.nan, 448])
    assert cast(onnx.TensorProto.FLOAT8E4M3FN, 1) == [448, -448, 448]
    assert cast(onnx.TensorProto.FLOAT8E5M2, 0) == [1024, -np.inf, 448]


SHAPES = """(float[N, M] x) => (float[K, 2] y) {
    sizes = Shape(x)
    total = ReduceProd(sizes)
    half = Div(total, two)
    ones = ConstantOfShape <value = int64[1] {1}> (one)
    rows = Mul(half, ones)
    shape = Concat <axis = 0> (rows, two)
    pairs = Reshape(x, shape)
    count = Squeeze(rows)
    steps = Range(zero, count, step)
    floats = Cast <to = 1> (steps)
    column = Unsqueeze(floats, one)
    y = Add(pairs, column)
}"""


def test_shape_arithmetic_costs_no_kernel_and_no_read():
    proto = parsed(SHAPES, zero=0, step=1, one=[1], two=[2])
    model = OnnxRunner(proto)
    call = TinyJit(model.__call__)  # in which a read would raise
    for shape in [(3, 4), (3, 4), (3, 4), (50, 7 * 2)]:
        x = Tensor(normal(*shape))
        close(call({"x": x})["y"], runtime(proto, {"x": normal(*shape)})["y"])
        before = GlobalCounters.kernel_count
        model({"x": x})["y"].realize()
        assert GlobalCounters.kernel_count == before + 1


def test_a_shape_or_a_branch_that_depends_on_a_value_cannot_be_jitted():
    nonzero, _ = single("NonZero", [normal(3)])
    x = Tensor([1.0, 0.0, 2.0])
    for proto, inputs in [
        (nonzero, {"x0": x}),
        (parsed(BRANCHES, far=[0]), {"c": Tensor(True), "x": x}),
    ]:
        call = TinyJit(OnnxRunner(proto).__call__)
        with pytest.raises(JitError, match=r"the (NonZero|If) node 'y"):
            for _ in range(3):
                call(inputs)


def test_a_flag_that_is_a_python_value_is_not_read():
    call, x = TinyJit(OnnxRunner(parsed(BRANCHES, far=[0])).__call__), Tensor([1.0, 2.0])
    found = [call({"c": flag, "x": x})["y"].tolist() for flag in (True, False) * 3]
    assert found == [[1, 2, 1, 2], [1]] * 3


def test_a_read_does_not_make_work_run_twice():
    text = """(float[64, 64] x) => (float[64, 64] y, int64[2, N] places) {
        h = MatMul(x, w)
        t = Transpose(h)
        big = Greater(h, two)
        places = NonZero(big)
        y = Neg(t)
    }"""
    model = OnnxRunner(parsed(text, w=normal(64, 64), two=np.float32(2)))
    assert counted("global_ops", model({"x": normal(64, 64)})["y"]) <= 64 * 64


ATTENTIONS = {
    "added mask": "a = Div(s, two) b = Add(mask, a) p = Softmax <axis = 3> (b)",
    "where": "c = Less(mask, two) a = Mul(two, s) b = Where(c, a, least) p = Softmax(b)",
    "guarded": "b = Add(s, mask) w = Softmax(b) n = IsNaN(w) p = Where(n, zero, w)",
    "regrouped": "a = Reshape(s, heads) b = Add(a, mask) c = Reshape(b, shape) p = Softmax(c)",
    "scaled late": "a = Add(s, mask) b = Mul(a, two) w = Softmax(b) p = Dropout(w)",
    "not: another axis": "p = Softmax <axis = 2> (s)",
    "not: a negative scale": "n = Neg(two) a = Mul(s, n) p = Softmax(a)",
    "not: a mild fill": "c = Less(mask, two) b = Where(c, s, two) p = Softmax(b)",
    "not: scaled weights": "w = Softmax(s) p = Mul(w, two)",
}


@pytest.mark.parametrize("form", ATTENTIONS)
def test_attention_that_is_spelled_out_gets_the_fused_kernel(form):
    steps = f"s = MatMul(q, k) {ATTENTIONS[form]} y = MatMul(p, v)"
    given = "float[2, 3, 20, 8] q, float[2, 3, 8, 20] k, float[2, 3, 20, 8] v, float[1, 20] mask"
    numbers = {"two": np.float32(2), "zero": np.float32(0), "least": np.finfo("f").min}
    shapes = {"heads": [6, 20, 20], "shape": [2, 3, 20, 20]}
    model = parsed(f"({given}) => (float[2, 3, 20, 8] y) {{ {steps} }}", **numbers, **shapes)
    q, k, v = normal(3, 2, 3, 20, 8)
    inputs = {"q": q, "k": k.swapaxes(2, 3).copy(), "v": v, "mask": normal(1, 20) * 3}
    kinds = [kernel.kind for kernel in kernels_of(lambda: agrees(model, inputs))]
    assert (KernelKind.ATTENTION in kinds) != form.startswith("not")


@pytest.mark.parametrize("first", ["Add(s, padding)", "Where(real, s, least)"])
@pytest.mark.parametrize("second", ["Where(causal, a, least)", "Where(ahead, least, a)"])
def test_two_masks_on_a_prompt_that_is_padded_on_the_left(first, second):
    """The first queries see no key. All their scores are equal, so they give the values' mean."""
    least, real, causal = np.finfo("f").min, np.arange(20) > 2, np.tri(20, dtype=bool)
    model = parsed(
        f"""(float[6, 20, 8] q, float[6, 8, 20] k, float[6, 20, 8] v) => (float[6, 20, 8] y) {{
            s = MatMul(q, k) a = {first} b = {second} p = Softmax(b) y = MatMul(p, v)
        }}""",
        **{"least": least, "padding": least * ~real, "real": real},
        **{"causal": causal, "ahead": ~causal},
    )
    inputs = {"q": normal(6, 20, 8), "k": normal(6, 8, 20), "v": normal(6, 20, 8, seed=1)}
    assert KernelKind.ATTENTION in [x.kind for x in kernels_of(lambda: agrees(model, inputs))]


@pytest.mark.parametrize("square", ["Pow(c, two)", "Mul(c, c)"])
def test_a_layer_norm_that_is_spelled_out_is_ours(square):
    text = f"""(float16[5, 64] x) => (float16[5, 64] y) {{
        m = ReduceMean <axes = [-1]> (x)
        c = Sub(x, m)
        s = {square}
        v = ReduceMean <axes = [1]> (s)
        e = Add(v, eps)
        d = Sqrt(e)
        y = Div(c, d)
    }}"""
    model = OnnxRunner(parsed(text, 17, two=np.float16(2), eps=np.float16(0.25)))
    x = Tensor(normal(5, 64) * 1000).half().realize()  # whose squares float16 does not hold
    y = model({"x": x})["y"]
    assert counted("kernel_count", y) == 1
    close(y.numpy(), x.float().layernorm(eps=0.25).numpy(), 1e-3)


NETWORK = """(float[N, 2, 4, 4] x) => (float[N, 3] y) {
    c = Conv(x, kernel)
    b = BatchNormalization(c, gain, shift, mean, variance)
    factors = Concat <axis = 0> (same, doubled)
    r = Resize(b, "", factors)
    f = Reshape(r, flat)
    h = Mul(f, half)
    [head] y = Gemm <transB = 1> (h, table, bias)
}"""


def network():
    shapes = {"kernel": (4, 2, 3, 3), "table": (3, 64), "bias": (3,)}
    shapes |= dict.fromkeys(("gain", "shift", "mean"), (4,))
    weights = {name: normal(*shape, seed=len(name)) / 3 for name, shape in shapes.items()}
    numbers = {"variance": [1, 2, 3, 4], "same": [1, 1], "doubled": [2, 2], "half": 0.5}
    return parsed(
        NETWORK, **weights, **{k: np.float32(x) for k, x in numbers.items()}, flat=[0, -1]
    )


def test_which_initializers_are_parameters():
    state = nn.state.get_state_dict({"model": OnnxRunner(network())})
    trained = {key.rpartition(".")[2]: x.is_param for key, x in state.items()}
    parameters = dict.fromkeys(("kernel", "gain", "shift", "table", "bias"), True)
    assert trained == {**parameters, "mean": False, "variance": False}


def test_a_weight_that_lends_its_dtype_is_still_a_parameter():
    text = """(float[N, 2] x) => (float[N, 2] y) {
        m = CastLike(mean, gain)
        b = BatchNormalization(x, gain, shift, m, variance)
        ratio = CastLike(half, shift)
        y = Dropout(b, ratio)
    }"""
    vectors = dict.fromkeys(("gain", "shift", "mean", "variance"), np.float32([1, 2]))
    weights = OnnxRunner(parsed(text, half=np.float32(0.5), **vectors)).weights
    assert [name for name, x in weights.items() if x.requires_grad] == ["gain", "shift"]


def test_weights_are_saved_loaded_and_copied(tmp_path):
    model, inputs = OnnxRunner(network()), {"x": normal(3, 2, 4, 4)}
    twin, before = copy.deepcopy(model), model(inputs)["y"].numpy()
    model.weights["bias"].assign(model.weights["bias"] + 1)
    close(twin(inputs)["y"], before)
    close(pickle.loads(pickle.dumps(model))(inputs)["y"], before + 1)
    nn.state.safe_save(nn.state.get_state_dict(model), tmp_path / "weights")
    nn.state.load_state_dict(twin, nn.state.safe_load(tmp_path / "weights"))
    close(twin(inputs)["y"], before + 1)


@pytest.mark.parametrize("how", ["split", "fully_shard", "planned", "autocast", "quantized"])
def test_it_is_an_ordinary_model(how):
    model, x = OnnxRunner(network()), Tensor(normal(6, 2, 4, 4))

    def loss(x):
        return model({"x": x})["y"].square().mean()

    expected, tolerance = loss(x).gradient(model.weights["kernel"])[0].numpy(), 1e-5
    if how == "split":
        for weight in nn.state.get_parameters(model):
            weight.shard_(devices(2), 0)
        x = x.numpy()
    elif how == "fully_shard":
        model, x = parallel.fully_shard(model, devices(2)), x.shard(devices(2), 0)
    elif how == "planned":
        loss = parallel.auto_shard(model, loss, x, mesh=Mesh(devices(2), dp=2)).apply()
    elif how == "autocast":
        loss, tolerance = autocast(dtypes.bfloat16)(loss), 0.02
    else:
        model, tolerance = nn.quantize(model, group=4), 0.02
    loss(x).backward()
    close(model.weights["kernel"].grad, expected, tolerance)


def test_inputs_are_checked_and_cast():
    model = OnnxRunner(parsed("(int8[N, 2] x) => (int8[N, 2] y) { y = Neg(x) }"))
    for x in ([[1, 2]], np.array([[1, 2]]), Tensor([[1, 2]])):
        assert (y := model({"x": x})["y"]).tolist() == [[-1, -2]] and y.dtype is dtypes.int8
    for inputs, error, words in [
        ({}, ValueError, r"x: int8\[N, 2\] is missing"),
        ({"x": [[1, 2]], "z": 1}, ValueError, "no input 'z'"),
        ([[1, 2]], DTypeError, "takes a dict"),
        ({"x": [[1, 2, 3]]}, ShapeError, r"shape \(1, 3\)"),
        ({"x": [1, 2]}, ShapeError, r"shape \(2,\)"),
        ({"x": [[1.5, 2]]}, DTypeError, "was given float"),
        ({"x": [[1, 300]]}, DTypeError, "do not fit"),
        ({"x": [["a", "b"]]}, DTypeError, "numbers"),
    ]:
        with pytest.raises(error, match=words):
            model(inputs)


def test_a_write_to_an_output_reaches_no_weight():
    model = OnnxRunner(parsed("() => (float[2] y) { y = Identity(w) }", w=np.float32([1, 2])))
    model({})["y"].assign([0.0, 0.0])
    assert model({})["y"].tolist() == [1, 2]


def test_an_error_names_the_node_and_the_users_line():
    text = "(float[N] a, float[M] b) => (float[N] y) { [joint] y = Add(a, b) }"
    with pytest.raises(ShapeError, match=r"Add node 'joint'.*\(2,\).*\(3,\).*graphs.py:\d+"):
        run(parsed(text), a=normal(2), b=normal(3))


def test_debug_and_the_viewer_name_the_node(tmp_path):
    onnx.save(network(), path := tmp_path / "model.onnx")
    page = tmp_path / "page.html"
    result = run_python("-m", "minitensor.nn.onnx", path, "--runs=1", DEBUG="2", VIZ=str(page))
    assert re.search(r"(matmul|gemm)\w* .*model.onnx:head", result.stdout + result.stderr)
    assert result.returncode == 0 and "model.onnx:head" in page.read_text()


def test_the_command_describes_and_times_a_model(tmp_path, capsys):
    onnx.save(network(), path := str(tmp_path / "model.onnx"))
    assert main([path, "--size", "N=5"]) == 0
    lines = capsys.readouterr().out
    assert "input  x: float32[N, 2, 4, 4]\noutput y: float32[N, 3]\n" in lines
    assert "275 parameters" in lines and "x (5, 2, 4, 4)" in lines
    assert re.search(r"under TinyJit: \d+\.\d\d ms", lines)
    assert main([path, "--size", "M=5"]) == 1 and "'M'" in capsys.readouterr().err
    onnx.save(parsed(BRANCHES, far=[0]), path)
    np.savez(tmp_path / "inputs.npz", x=normal(7))
    assert main([path, "--inputs", str(tmp_path / "inputs.npz")]) == 0
    assert re.search(r"x \(7,\).*without TinyJit", capsys.readouterr().out, re.DOTALL)


def test_the_command_lists_the_operators_that_we_lack(tmp_path, capsys):
    model = parsed("(string[N] x) => (float[N] y) { a = StringSplit(x) y = local.Odd(a) }")
    model.graph.output[0].name = model.graph.node[1].output[0] = "y\x1b[2J"
    onnx.save(model, path := str(tmp_path / "model.onnx"))
    assert main([path]) == 1
    out, errors = capsys.readouterr()
    assert r"output y\x1b[2J: float32[N]" in out and "STRING" in out
    assert "StringSplit (opset 21), local.Odd (opset 1)" in errors
