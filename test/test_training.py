"""Whole models follow PyTorch from the same weights and batches, and the examples run."""

import functools
import re

import numpy as np
import pytest
import torch

from bench import with_minitensor, with_torch, workloads
from minitensor import Tensor, TinyJit, nn
from test.common import devices, run_python

STEPS = 20


def batches(name):
    x, y = workloads.inputs(name)
    rng = np.random.default_rng(2)
    if name == "gpt":
        return [(rng.permuted(x, axis=1), rng.permuted(y, axis=1)) for _ in range(STEPS)]
    return [(x + rng.standard_normal(x.shape, np.float32), y) for _ in range(STEPS)]


@functools.cache
def reference(name):
    weights = with_torch.weights(name)
    step, losses = with_torch.training_step(getattr(with_torch, name), weights), []
    for x, y in batches(name):
        losses.append(step(torch.tensor(x), torch.tensor(y)).item())
        if len(losses) == 1:
            gradients = {
                key: w.grad.numpy().copy() for key, w in weights.items() if w.requires_grad
            }
    return losses, gradients


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", workloads.STEPS)
def test_losses_and_gradients_follow_pytorch(name, count):
    expected_losses, expected_gradients = reference(name)
    model = with_minitensor.model(name)
    state = nn.state.get_state_dict(model)
    weights = {key.removeprefix("weights."): w.to_(devices(count)) for key, w in state.items()}
    step, losses = TinyJit(with_minitensor.training_step(model)), []
    for batch in batches(name):
        losses.append(step(*(Tensor(array).shard(devices(count), 0) for array in batch)).item())
        if len(losses) == 1:
            gradients = {key: weights[key].grad.numpy() for key in expected_gradients}

    whole = np.sqrt(sum(np.sum(expected**2) for expected in expected_gradients.values()))
    for key, expected in expected_gradients.items():
        # A bias just before BatchNorm has no gradient but rounding noise, so no norm of its own.
        norm = whole if re.fullmatch(r"conv\d.bias", key) else np.linalg.norm(expected)
        assert np.linalg.norm(gradients[key] - expected) <= 1e-3 * norm, key
    assert losses[0] == pytest.approx(expected_losses[0], abs=1e-4)
    assert losses == pytest.approx(expected_losses, abs=1e-2)


SMALL = "--steps 40 --batch 6 --context 8 --width 16 --layers 1 --sample 5 --lr 0.02".split()  # noqa: SIM905


def validation_loss(*arguments):
    run = run_python("examples/train_gpt.py", *SMALL, *arguments)
    assert run.returncode == 0, run.stderr
    return float(re.search(r"validation loss: (\S+)\nsample:\n", run.stdout)[1])


def test_the_gpt_example_learns_the_same_on_any_mesh_and_from_any_encoding(tmp_path):
    text = "Größe: the quick brown fox\njumps over the lazy dog.\n" * 40
    files = []
    for encoding, newline in [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r"),
        ("latin-1", "\n"),
    ]:
        files.append(tmp_path / encoding)
        files[-1].write_text(text, encoding, newline=newline)
    loss = validation_loss("--text", files[0])
    assert loss < 2.5  # guessing gives 3.5
    assert validation_loss("--text", files[1], "--devices", 4) == pytest.approx(loss, abs=2e-3)
    assert validation_loss("--text", files[2], "--mesh", "dp=2,tp=2") == pytest.approx(
        loss, abs=2e-3
    )
    refused = run_python("examples/train_gpt.py", "--text", files[3])
    assert refused.returncode == 1 and "encoding" in refused.stderr


def test_the_mnist_example_learns_from_a_folder(digits):
    arguments = "--root", digits, "--devices", 2, "--batch", 16, "--epochs", 4
    run = run_python("examples/train_mnist.py", *arguments)
    assert run.stdout.splitlines()[-1] == "test accuracy: 100.0%", run.stderr


def test_the_custom_kernel_example():
    errors = re.findall(r"error of the \w+: (\S+)", run_python("examples/custom_kernel.py").stdout)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-4


def test_the_benchmark_prints_a_table():
    run = run_python(
        "-m", "bench", "layernorm", "--peers", "PyTorch", "--rounds", 1, "--seconds", 0.01
    )
    row = r"\| layernorm \| [\d.]+ \| [\d.]+ \| \d+% \w+ \| PyTorch [\d.]+ \|"
    assert re.search(row, run.stdout), run.stderr
