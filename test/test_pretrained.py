"""The examples on real weights from huggingface.co, against `transformers` and PyTorch."""

import functools
import re

import numpy as np
import pytest
import torch
from gpt2 import GPT2
from PIL import Image
from resnet import ResNet18

from bench import with_torch
from bench.workloads import GPT2_NAME, PROMPT, RESNET_NAME
from minitensor import GlobalCounters, Tensor
from test.common import normal, run_python

pytestmark = pytest.mark.needs("hub")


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


def test_resnet_matches_pytorch():
    images = normal(2, 3, 224, 224)
    expected = with_torch.resnet(with_torch.resnet_weights(), torch.tensor(images)).numpy()
    assert np.abs(ResNet18(RESNET_NAME)(Tensor(images)).numpy() - expected).max() < 1e-3


def test_the_command_lines(tmp_path):
    run = run_python("examples/gpt2.py", "--prompt", "One, two, three,", "--count", 3)
    assert run.stdout == "One, two, three, four, five\n", run.stderr
    Image.linear_gradient("L").resize((300, 200)).save(tmp_path / "grey.png")
    run = run_python("examples/resnet.py", tmp_path / "grey.png")
    assert len(re.findall(r"^ *\d+\.\d%  class \d+$", run.stdout, re.MULTILINE)) == 5, run.stderr
    assert "cannot read the image" in run_python("examples/resnet.py", "README.md").stderr
