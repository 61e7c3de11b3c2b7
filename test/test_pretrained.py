"""The examples on real weights from huggingface.co, against `transformers` and PyTorch."""

import functools
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from arguments import download
from gpt2 import GPT2
from PIL import Image
from resnet import ResNet18

from minitensor import GlobalCounters, Tensor
from test.common import normal, run_python

GPT2_NAME, RESNET_NAME = "openai-community/gpt2", "timm/resnet18.a1_in1k"
PROMPT = [464, 17050, 3114, 379, 262, 1430, 290, 531]


@functools.cache
def gpt2_reference():
    import transformers

    model, prompt = (
        transformers.GPT2LMHeadModel.from_pretrained(GPT2_NAME).eval(),
        torch.tensor([PROMPT]),
    )
    with torch.no_grad():
        tokens = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=50, do_sample=False
        )
        return model(prompt).logits[0].numpy(), tokens[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("devices", [1, 2])
def test_gpt2_matches_transformers_and_decoding_compiles_once(devices):
    logits, tokens = gpt2_reference()
    model = GPT2(GPT2_NAME, devices)
    assert np.abs(model.logits(Tensor(PROMPT, model.devices)).numpy() - logits).max() < 1e-3
    generated, compiled = zip(
        *((x, GlobalCounters.compile_count) for x in model.generate(PROMPT, 50)), strict=True
    )
    assert list(generated) == tokens
    assert compiled[1] == compiled[-1]


def resnet_reference(x):
    w = safetensors.torch.load_file(download(RESNET_NAME, "model.safetensors"))

    def layer(x, conv, norm, stride=1):
        x = F.conv2d(x, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[-1] // 2)
        return F.batch_norm(
            x, *(w[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        )

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        halves = f"{at}.downsample.0.weight" in w
        y = layer(
            layer(x, f"{at}.conv1", f"{at}.bn1", 1 + halves).relu(), f"{at}.conv2", f"{at}.bn2"
        )
        x = (y + (layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if halves else x)).relu()
    return F.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def test_resnet_matches_pytorch():
    images = normal(2, 3, 224, 224)
    expected = resnet_reference(torch.tensor(images)).numpy()
    assert np.abs(ResNet18(RESNET_NAME)(Tensor(images)).numpy() - expected).max() < 1e-3


def test_the_command_lines(tmp_path):
    run = run_python("examples/gpt2.py", "--prompt", "One, two, three,", "--count", 3)
    assert run.stdout == "One, two, three, four, five\n", run.stderr
    Image.linear_gradient("L").resize((300, 200)).save(tmp_path / "grey.png")
    run = run_python("examples/resnet.py", tmp_path / "grey.png")
    assert len(re.findall(r"^ *\d+\.\d%  class \d+$", run.stdout, re.MULTILINE)) == 5, run.stderr
    assert "cannot read the image" in run_python("examples/resnet.py", "README.md").stderr
