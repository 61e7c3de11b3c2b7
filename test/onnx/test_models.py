"""Whole models against ONNX Runtime and PyTorch. The `long` tests download the real ones."""

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download

from minitensor import GlobalCounters, Tensor, TinyJit, nn, parallel
from minitensor.nn.onnx import OnnxRunner
from minitensor.uop.kernel import KernelKind
from test.common import close, devices, forgetting_everything, kernels_of, normal
from test.onnx.exported import RECIPES, Exportable, padding, tokens
from test.onnx.graphs import agrees, runtime

long = pytest.mark.long
QUICK = {("resnet", False), ("vit", True), ("whisper", False), ("t5", False)}


@pytest.mark.parametrize(
    ("name", "dynamo", "real"),
    [
        pytest.param(name, dynamo, real, marks=[long] * (real or (name, dynamo) not in QUICK))
        for name in RECIPES
        for dynamo in (False, True)
        for real in (False, True)
    ],
)
def test_an_exported_model_at_two_sizes(tmp_path, name, dynamo, real):
    source = Exportable(name, real)
    path, (first, second) = source.export(tmp_path / "model.onnx", dynamo), source.examples
    model, tolerance = OnnxRunner(path), 1e-4 if real else 1e-5
    kinds = {x.kind for x in kernels_of(lambda: agrees(path, first, tolerance, model))}
    assert (KernelKind.ATTENTION in kinds) == (name != "resnet")
    jitted = TinyJit(model.__call__)  # in which a read would raise
    agrees(path, second, tolerance, lambda given: jitted({k: Tensor(x) for k, x in given.items()}))
    for file in tmp_path.iterdir():
        file.unlink()


def test_open_axes_stop_compiling(tmp_path):
    path = Exportable("bert").export(tmp_path / "model.onnx", dynamo=False)
    model, compiled = OnnxRunner(path), []
    with forgetting_everything():
        for length in range(70, 82):
            before = GlobalCounters.compile_count
            inputs = {"input_ids": tokens(2, length), "attention_mask": padding(2, length)}
            agrees(path, inputs, runner=model)
            compiled.append(GlobalCounters.compile_count - before)
    assert compiled[0] and not any(compiled[4:])


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=long)])
def test_fine_tuning_on_two_devices_follows_pytorch(tmp_path, real):
    source, rate = Exportable("bert", real), 5e-5 if real else 1e-3
    model = OnnxRunner(source.export(tmp_path / "model.onnx", dynamo=False))
    parallel.fully_shard(model, devices(2))
    ours = nn.optim.Adam(nn.state.get_parameters(model), lr=rate)
    theirs = torch.optim.Adam(source.parameters(), lr=rate)
    batch = tokens(5, 12), padding(5, 12), np.array([0, 1, 1, 0, 1])

    @TinyJit
    def step(ids, mask, labels):
        ours.zero_grad()
        logits = model({"input_ids": ids, "attention_mask": mask})["logits"]
        loss = logits.cross_entropy(labels).backward()
        ours.step()
        return loss

    def their_step(ids, mask, labels):
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(source(ids, mask)[0], labels)
        loss.backward()
        theirs.step()
        return loss

    found = [step(*(Tensor(x).shard(devices(2), 0) for x in batch)).item() for _ in range(8)]
    expected = [their_step(*map(torch.from_numpy, batch)).item() for _ in range(8)]
    assert expected[-1] < 0.9 * expected[0]
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@long
@pytest.mark.parametrize(("file", "tolerance"), [("model", 1e-5), ("model_quantized", 0.05)])
def test_published_minilm(file, tolerance):
    """Once one activation rounds to another of its 256 steps, those of later layers do too."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    for shape in [(2, 9), (1, 128)]:
        ids = tokens(*shape) + 2000
        inputs = {"input_ids": ids, "attention_mask": padding(*shape), "token_type_ids": ids * 0}
        agrees(path, inputs, tolerance)


@long
def test_published_piper():
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, no_noise = hf_hub_download("rhasspy/piper-voices", file), np.float32([0, 1, 0])
    for length in (15, 31):
        inputs = {"input": tokens(1, length), "input_lengths": np.array([length])}
        agrees(path, inputs | {"scales": no_noise}, 1e-3)


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@long
@pytest.mark.parametrize("length", [4, 13])
def test_published_kokoro(length):
    """Its vocoder takes the phase of bins that hold only rounding noise. So ONNX Runtime differs
    from itself by a quarter, with and without its optimizations, until that spectrum is fixed."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    model = onnx.load(path)
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    (spectrum,), ids = stft.output, np.pad(tokens(1, length) + 40, ((0, 0), (1, 1)))
    inputs = {"input_ids": ids, "style": normal(1, 256) / 10, "speed": np.float32([1])}
    model.graph.output.add(name=spectrum)
    found = {name: x.numpy() for name, x in OnnxRunner(model)(inputs).items()}
    plain, optimized = (runtime(model, inputs, optimized) for optimized in (False, True))
    for name in found:
        assert distance(found[name], plain[name]) < 2 * distance(optimized[name], plain[name])
    model.graph.node.remove(stft)
    del model.graph.output[1:]
    model.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, 1, None))
    fixed = OnnxRunner(model)(inputs | {spectrum: plain[spectrum]})
    close(fixed["waveform"], plain["waveform"], 1e-3)


@long
def test_published_kokoro_in_8_bits():
    """One activation that rounds to another of its 256 values changes all samples, in ONNX Runtime
    too. Given its result at each step that rounds, all that lies between those must agree."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx")
    model, ids = onnx.load(path), np.pad(tokens(1, 4) + 40, ((0, 0), (1, 1)))
    inputs = {"input_ids": ids, "style": normal(1, 256) / 10, "speed": np.float32([1])}
    steps = [x for x in model.graph.node if x.op_type.startswith(("DynamicQuantize", "STFT"))]
    given = [name for node in steps for name in node.output]
    reached = {node.input[0] for node in steps} - {*inputs, *given}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*reached, *given))
    expected = runtime(model, inputs)

    nudged = onnx.load(path)
    for weight in nudged.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and np.prod(weight.dims) > 16:
            values = np.nextafter(onnx.numpy_helper.to_array(weight), np.float32(np.inf))
            weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    own, other = expected["waveform"], runtime(nudged, inputs)["waveform"]
    assert other.shape != own.shape or distance(other, own) > 0.25

    for node in steps:
        model.graph.node.remove(node)
    del model.graph.output[-len(given) :]
    model.graph.input.extend(onnx.ValueInfoProto(name=name) for name in given)
    found = OnnxRunner(model)(inputs | {name: expected[name] for name in given})
    Tensor.realize(*found.values())
    for name, x in found.items():
        close(x, expected[name], 1e-5 if name == "waveform" else 1e-3)
