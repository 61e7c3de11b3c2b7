"""Operators against ONNX Runtime, in forms that the standard's own tests lack.

`PROGRAMS` is the number of cases that each seeded test draws.
"""

import os
import random

import ml_dtypes
import numpy as np
import pytest

from minitensor import Device, GlobalCounters, Tensor
from minitensor.nn.onnx import OnnxRunner
from test.common import close, normal
from test.onnx.graphs import agrees, parsed, runtime, single

seeded = pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 6))))


def integers(low, high, *shape, dtype=np.uint8):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.abs(normal(*shape, seed=3)) / np.float32(50) + np.float32(0.01)


@seeded
def test_resize(seed):
    rng = random.Random(seed)
    x, mode = (
        normal(2, 2, rng.randint(2, 9), rng.randint(2, 9)),
        ["nearest", "linear", "cubic"][seed % 3],
    )
    corners = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    options = {
        "coordinate_transformation_mode": rng.choice([*corners, "half_pixel_symmetric"]),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "exclude_outside": mode == "cubic" and rng.random() < 0.5,
    }
    factors = np.float32([1, 1, *rng.choices([0.5, 0.7, 1.5, 2, 3], k=2)])
    target = (
        [factors] if rng.random() < 0.5 else [None, [2, 2, rng.randint(1, 12), rng.randint(1, 12)]]
    )
    agrees(*single("Resize", [x, None, *target], stored=[1 + len(target)], mode=mode, **options))


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("corners", ["half_pixel", "asymmetric"])
def test_a_nearest_pixel_that_is_halfway_but_for_rounding(corners, rounding):
    options = {"coordinate_transformation_mode": corners, "nearest_mode": rounding}
    for old, new in [(14, 19), (20, 6), (7, 38), (7, 2)]:
        agrees(*single("Resize", [np.arange(old, dtype="f"), None, None, [new]], **options))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_older_resizes(op_type, opset, mode):
    agrees(*single(op_type, [normal(1, 2, 3, 4), np.float32([1, 1, 2, 1.5])], opset, mode=mode))


def window(rng, rank, dilates=True):
    kernel = [rng.randint(2, 3) for _ in range(rank)]
    options = {"kernel_shape": kernel, "strides": [rng.randint(1, 2) for _ in kernel]}
    if rng.random() < 0.4:
        return options | {"auto_pad": rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}
    dilations = [rng.randint(1, 1 + dilates) for _ in kernel]
    return options | {"pads": [rng.randrange(n) for n in kernel * 2], "dilations": dilations}


@seeded
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_convolutions(op_type, seed):
    rng, rank = random.Random(seed), 1 + seed % 3
    options, groups = window(rng, rank), rng.choice([1, 2])
    x, w = (
        normal(2, 4, *rng.choices(range(5, 8), k=rank)),
        normal(4, 4 // groups, *options["kernel_shape"]),
    )
    agrees(*single(op_type, [x, w, normal(4)], group=groups, **options))


@seeded
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pools(op_type, seed):
    rng, rank, is_max = random.Random(seed), 1 + seed % 3, op_type == "MaxPool"
    options = window(rng, rank, dilates=is_max)
    options["storage_order" if is_max else "count_include_pad"] = rng.randint(0, 1)
    options["ceil_mode"] = "pads" in options and rng.random() < 0.5
    x = normal(2, 3, *rng.choices(range(5, 9), k=rank))
    agrees(*single(op_type, [x], outputs=1 + is_max, **options))


@seeded
def test_slices(seed):
    rng, edges = random.Random(seed), [-(2**63), -9, -5, -4, -1, 0, 1, 3, 5, 9, 2**63 - 1]
    for _ in range(4):
        bounds = [rng.choices(edges, k=2) for _ in range(2)]
        steps = rng.choices([1, 2, -1, -3, 2**31], k=2)
        agrees(*single("Slice", [normal(5, 4), *bounds, [-1, 0], steps], stored=[1, 2, 3, 4]))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads(mode):
    agrees(*single("Pad", [normal(4, 5), [2, 0, 1, 3], np.float32(7)], mode=mode))
    agrees(*single("Pad", [normal(4, 5), [-1, 0, 0, 2]], mode=mode))
    if mode != "constant":  # ONNX Runtime refuses to go round more than once
        model, inputs = single("Pad", [normal(3), [7, 5]], mode=mode)
        close(OnnxRunner(model)(inputs)["y0"], np.pad(inputs["x0"], (7, 5), mode))


@pytest.mark.parametrize(
    ("op_type", "inputs", "opset", "attributes"),
    [
        ("Clip", [normal(9)], 10, {"min": -0.5}),
        ("Pad", [normal(3)], 10, {"pads": [1, 2], "value": 4.0}),
        ("Slice", [normal(4, 5)], 9, {"starts": [1], "ends": [-1], "axes": [1]}),
        ("Squeeze", [normal(1, 3, 1)], 11, {"axes": [-1]}),
        ("Unsqueeze", [normal(3)], 12, {"axes": [2, 0]}),
        ("ReduceSum", [normal(2, 3)], 12, {"axes": [1], "keepdims": 0}),
        ("ReduceMean", [integers(-9, 9, 4, 3, dtype="i")], 17, {"axes": [1]}),
        ("LogSoftmax", [normal(2, 3, 4)], 12, {}),
        ("Hardmax", [normal(2, 3, 4)], 11, {}),
        ("Gather", [normal(4, 3, 2), [[-1]]], 11, {"axis": 1}),
        ("Div", [np.int64([-7, 7, 6]), np.int64([2, -2, 3])], 14, {}),
        ("Pow", [np.int64([2, 3]), np.float32([3, 2])], 15, {}),
        ("Concat", [normal(2, 3), normal(2, 0), normal(2, 1)], 13, {"axis": -1}),
        ("Det", [normal(2, 5, 5)], 11, {}),
        ("NonZero", [np.zeros((2, 3), "f")], 13, {}),
        ("LayerNormalization", [normal(2, 4), *normal(2, 4, seed=1)], 14, {"epsilon": 0.1}),
        ("ThresholdedRelu", [normal(9)], 9, {"alpha": 0.2}),
        ("Clip", [np.float32(3), np.float32([1]), np.float32([2])], 13, {}),
        ("Hardmax", [normal(2, 0)], 13, {}),
    ],
)
@pytest.mark.parametrize("on_host", [False, True])
def test_older_opsets_and_corners(op_type, inputs, opset, attributes, on_host):
    agrees(*single(op_type, inputs, opset, stored=range(len(inputs) * on_host), **attributes))


@pytest.mark.parametrize("shape", [(3, 1, 2), (6,)])
def test_outputs_that_are_left_out_do_not_make_batch_norm_train(shape):
    x, (scale, bias, mean, variance) = normal(*shape), np.float32([[2], [3], [4], [5]])
    model, inputs = single("BatchNormalization", [x, scale, bias, mean, variance], 9, epsilon=4.0)
    model.graph.node[0].output.extend([""] * 4)
    close(OnnxRunner(model)(inputs)["y0"], (x - 4) / 3 * 2 + 3)
    model, inputs = single("BatchNormalization", list(inputs.values()), 15, 3, training_mode=1)
    y, mean, _ = OnnxRunner(model)(inputs).values()
    close(y, (x - x.mean()) / np.sqrt(x.var() + 1e-5) * 2 + 3)
    close(mean, [4 * 0.9 + x.mean() * 0.1])


@pytest.mark.parametrize(("opset", "seen"), [(23, 5), (24, 1)])
def test_an_attention_mask_of_one_column_is_broadcast_and_later_padded(opset, seen):
    q, (k, v) = normal(1, 2, 3, 4), normal(2, 1, 2, 5, 4)
    model, inputs = single("Attention", [q, k, v, np.ones((3, 1), bool)], opset)
    expected = runtime(*single("Attention", [q, k[:, :, :seen], v[:, :, :seen]], opset))
    close(OnnxRunner(model)(inputs)["y0"], expected["y0"])


def test_an_index_of_no_positions_scatters_to_the_whole_tensor():
    x, updates = normal(2, 3), normal(4, 2, 3)
    model, inputs = single("ScatterND", [x, np.zeros((4, 0), int), updates], 29, reduction="add")
    close(OnnxRunner(model)(inputs)["y0"], x + updates.sum(0))


@pytest.mark.parametrize("length", [67, 400])
@pytest.mark.parametrize("inverse", [0, 1])
def test_long_fourier_transforms(length, inverse):
    model, inputs = single("DFT", [normal(2, length, 2)], inverse=inverse)
    exact = (np.fft.ifft if inverse else np.fft.fft)(
        inputs["x0"].astype(float).view(complex), axis=1
    )
    close(OnnxRunner(model)(inputs)["y0"], exact.view(float), 1e-6)


def test_the_exported_phase_of_a_real_bin_is_pytorchs():
    signal = np.float32([[-1] * 4 + [0] * 4])[..., None]
    model, inputs = single("STFT", [signal, 4, None, 4])
    real, imaginary = OnnxRunner(model)(inputs)["y0"].numpy()[0, :, 0].T
    assert real.tolist() == [-4, 0] and all(0 < x < 1e-30 for x in imaginary)


@seeded
def test_recurrent_layers(seed):
    rng, (op_type, gates) = random.Random(seed), [("RNN", 1), ("GRU", 3), ("LSTM", 4)][seed % 3]
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    ways, options = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 4}
    weights = [normal(ways, 4 * gates, 5), normal(ways, 4 * gates, 4) / 2, normal(ways, 8 * gates)]
    inputs = [
        normal(6, 3, 5),
        *weights,
        rng.choice([None, np.int32([6, 0, 3])]),
        normal(ways, 3, 4),
    ]
    if op_type == "LSTM":
        inputs += [normal(ways, 3, 4, seed=1), rng.choice([None, normal(ways, 12)])]
        options["input_forget"] = rng.randint(0, 1)
    elif op_type == "GRU":
        options["linear_before_reset"] = seed // 3 % 2
    if rng.random() < 0.5:
        names = ["HardSigmoid", "Softsign", "Tanh"][: min(gates, seed % 3 + 1)] * ways
        numbers = {"activation_alpha": [0.3] * ways, "activation_beta": [0.4] * ways}
        options |= {"activations": names, "clip": 1.5, **numbers}
    agrees(*single(op_type, inputs, outputs=2 + (op_type == "LSTM"), **options))


def test_non_max_suppression():
    corners = np.abs(normal(2, 40, 2))
    boxes = np.concatenate([corners, corners + np.abs(normal(2, 40, 2, seed=1))], -1)
    limits = [[2**63 - 1], np.float32([0.2]), np.float32([-0.5])]
    agrees(*single("NonMaxSuppression", [boxes, normal(2, 3, 40), *limits]))


# ONNX Runtime's own operators.

ANGLES = [function(normal(16, 8) * 3) for function in (np.cos, np.sin)]


@pytest.mark.parametrize(
    ("length", "past", "ends", "total"),
    [(5, 0, [5, 5], 5), (1, 6, [7, 7], 7), (1, 12, [7, 4], 7), (3, 4, [7], 7), (4, 12, [4, 4], 4)],
    ids=["prompt", "token", "token in a buffer", "more prompt", "prompt in a buffer"],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1, "local_window_size": 3},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0, "scale": 0.4},
        {"smooth_softmax": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_group_query_attention(length, past, ends, total, options):
    batch = len(ends)
    parts = [normal(batch, length, 16 * heads, seed=n) for n, heads in enumerate((4, 2, 2))]
    parts = [np.concatenate(parts, -1), None, None] if "scale" in options else parts
    filled = (np.arange(past) < np.array(ends)[:, None] - length)[:, None, :, None]
    cache = [normal(batch, 2, past, 16, seed=n) * filled for n in range(2)]
    inputs = [
        *parts,
        *cache,
        np.int32(ends) - 1,
        np.int32(total),
        *ANGLES * ("do_rotary" in options),
    ]
    heads = {"num_heads": 4, "kv_num_heads": 2}
    agrees(*single("com.microsoft.GroupQueryAttention", inputs, outputs=3, **heads, **options))


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes"),
    [
        ("RotaryEmbedding", [normal(2, 3, 32), [[1, 5, 2], [0, 9, 15]], *ANGLES], 1, {}),
        ("RotaryEmbedding", [normal(2, 2, 3, 16), [4], *ANGLES], 1, {"interleaved": 1}),
        (
            "RotaryEmbedding",
            [normal(1, 3, 48), [[3, 4, 5]], *ANGLES],
            1,
            {"num_heads": 2, "rotary_embedding_dim": 16},
        ),
        ("SkipLayerNormalization", [normal(2, 3, 8), normal(3, 8), *normal(3, 8, seed=1)], 1, {}),
        (
            "MultiHeadAttention",
            [*normal(3, 2, 5, 8), normal(24), np.int32([5, 3]), normal(1, 2, 5, 5)],
            1,
            {"num_heads": 2},
        ),
        (
            "MultiHeadAttention",
            [*normal(3, 2, 2, 8), None, None, None, *normal(2, 2, 2, 3, 4)],
            3,
            {"num_heads": 2, "unidirectional": 1},
        ),
        ("FusedMatMul", [normal(2, 4, 3), normal(2, 4, 5)], 1, {"transA": 1, "alpha": 0.5}),
        ("BiasGelu", [normal(3, 4), normal(4)], 1, {}),
        ("FastGelu", [normal(3, 4), normal(4)], 1, {}),
        ("QuickGelu", [normal(3, 4)], 1, {}),
        ("DynamicQuantizeMatMul", [normal(3, 8), integers(0, 128, 8, 5), scales(5)], 1, {}),
        (
            "DynamicQuantizeLSTM",
            [
                normal(4, 2, 5),
                *(integers(0, 128, 1, n, 12) for n in (5, 3)),
                *(normal(1, 24), None, None, None, None),
                *(scales(1), np.uint8([60])) * 2,
            ],
            3,
            {"hidden_size": 3},
        ),
        ("DynamicQuantizeMatMul", [normal(0, 8), integers(0, 128, 8, 5), scales(5)], 1, {}),
    ],
)
def test_onnx_runtimes_operators(op_type, inputs, outputs, attributes):
    agrees(*single(f"com.microsoft.{op_type}", inputs, outputs=outputs, **attributes))


@pytest.mark.parametrize("block", [16, 32], ids=["two blocks", "one block"])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.uint4, ml_dtypes.int4])
def test_a_lookup_in_a_table_of_blocks(dtype, block):
    table = integers(0, 256, 6, 16 if dtype is np.uint8 else 32).astype(dtype)
    inputs = [table, [[5, 0]], scales(6, 32 // block)]
    agrees(*single("com.microsoft.GatherBlockQuantized", inputs, stored=[0], block_size=block))


def test_simplified_layer_norms():
    model = parsed(
        """(float[2, 3, 8] x, float[2, 3, 8] skip) => (float[2, 3, 8] y, float[2, 3, 8] total) {
            a = SimplifiedLayerNormalization <epsilon = 0.1> (x, w)
            y, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization (a, skip, w)
        }""",
        w=normal(8),
    )
    agrees(model, {"x": normal(2, 3, 8), "skip": normal(2, 3, 8, seed=1)})


@pytest.mark.parametrize("stored", [[], [1, 2, 3]], ids=["inputs", "initializers"])
@pytest.mark.parametrize(
    ("bits", "length", "zeros"),
    [(4, 64, None), (4, 80, "packed"), (4, 64, "float"), (8, 96, "packed")],
)
def test_matmul_nbits(bits, length, zeros, stored):
    blocks = -(-length // 32)
    points = {
        "packed": integers(0, 256, 20, -(-blocks * bits // 8)),
        "float": normal(20, blocks) + 8,
    }
    inputs = [normal(2, 3, length), integers(0, 256, 20, blocks, 4 * bits), scales(20, blocks)]
    inputs += [points.get(zeros), None, normal(20)]
    sizes = {"K": length, "N": 20, "bits": bits, "block_size": 32}
    model, given = single("com.microsoft.MatMulNBits", inputs, stored=stored, **sizes)
    agrees(model, given)
    weights = {name: x.shape for name, x in OnnxRunner(model).weights.items()}
    assert weights == ({"x1": (20, length)} if stored else {})


PRODUCTS = {"MatMul": "MatMul(x, w)", "Gemm": "Gemm <transB = 1> (x, w)", "Gather": "Gather(w, at)"}


@pytest.mark.parametrize(
    ("use", "dtype", "shape", "options", "has_zeros"),
    [
        ("MatMul", np.int8, (256,), "<axis = 1>", False),
        ("MatMul", np.uint8, (), "", True),
        ("MatMul", np.int8, (256,), "<axis = 0>", True),
        ("MatMul", ml_dtypes.int4, (8, 256), "<axis = 0, block_size = 32>", True),
        ("Gemm", ml_dtypes.uint4, (256, 4), "<axis = 1, block_size = 64>", False),
        ("Gemm", np.int8, (256,), "<axis = 0>", True),
        ("Gather", np.uint8, (), "", False),
    ],
)
def test_dequantized_weights_stay_packed(use, dtype, shape, options, has_zeros):
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1
    stored = {"codes": integers(low, high, 256, 256, dtype=dtype), "scales": scales(*shape)}
    stored |= {"zeros": integers(low, high, *shape, dtype=dtype)} if has_zeros else {}
    text = f"w = DequantizeLinear {options} ({', '.join(stored)}) y = {PRODUCTS[use]}"
    model = parsed(f"(float[1, 256] x) => (float[N, 256] y) {{ {text} }}", at=[3, 255], **stored)
    GlobalCounters.reset()
    before = GlobalCounters.mem_used_per_device.get(Device.DEFAULT, 0)
    runner = OnnxRunner(model)
    agrees(model, {"x": normal(1, 256)}, runner=runner)
    assert GlobalCounters.mem_peak_per_device[Device.DEFAULT] - before < 256 * 256 * 2
    assert "codes" in runner.weights and not any(x.requires_grad for x in runner.weights.values())


def test_a_model_that_onnx_runtime_quantized(tmp_path):
    from onnxruntime import quantization

    model = parsed(
        """(float[N, 3, 8, 8] x) => (float[N, 5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w, b)
            s = Sigmoid(a)
            m = Mul(a, s)
            r = Add(m, a)
            c = Concat <axis = 1> (r, s)
            p = GlobalAveragePool(c)
            f = Flatten(p)
            y = Gemm <transB = 1> (f, v, d)
        }""",
        **{"w": normal(4, 3, 3, 3), "b": normal(4), "v": normal(5, 8), "d": normal(5)},
    )
    inputs = {"x": normal(4, 3, 8, 8)}
    for form in quantization.QuantFormat:

        class Calibration(quantization.CalibrationDataReader):
            left = iter([inputs])

            def get_next(self):
                return next(self.left, None)

        options = {"quant_format": form, "per_channel": True, "reduce_range": True}
        path, kind = tmp_path / f"{form}.onnx", quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, Calibration(), activation_type=kind, **options)
        agrees(path, inputs, tolerance=1 / 100)  # a tie may round to the next of 256 steps


def test_random_operators_follow_the_seed_and_their_distribution():
    model = OnnxRunner(
        parsed("""(float[N] p) => (float[N] a, float[N] b, float[N] c, float[N] d) {
            a = RandomNormalLike <mean = 3.0, scale = 2.0> (p)
            b = RandomUniformLike <low = 4.0, high = 6.0> (p)
            c = Bernoulli(p)
            ratio = Constant <value = float {0.75}> ()
            trains = Constant <value = bool {1}> ()
            d = Dropout(p, ratio, trains)
        }""")
    )

    def drawn(seed):
        Tensor.manual_seed(seed)
        return np.stack([x.numpy() for x in model({"p": np.full(20000, 0.25)}).values()])

    close(drawn(0).mean(1), [3, 5, 0.25, 0.25], 0.01)
    close(drawn(0).std(1), [2, 3**-0.5, 0.1875**0.5, 0.1875**0.5], 0.02)
    assert (drawn(0) == drawn(0)).all() and (drawn(0) != drawn(1)).any(1).all()
