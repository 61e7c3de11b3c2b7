"""`llama.py` on SmolLM2-135M-Instruct from huggingface.co, against `transformers` and `gguf`."""

import itertools
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from llama import MODEL
from llama_files import locate, read_checkpoint
from llama_model import Llama
from llama_text import Text

from bench.llama import in_own_process
from minitensor import GlobalCounters, Tensor
from test.llamas import as_gguf

pytestmark = pytest.mark.long

QUESTION = [{"role": "user", "content": "Explain what a compiler does, in 3 steps 🐍"}]
WINDOWS, WINDOW = 6, 512


@pytest.fixture(scope="module")
def reference():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def q4_0(reference, tmp_path_factory):
    """As llama.cpp makes it, which keeps 8 bits for the matrix that gives the logits."""
    return as_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", *reference, "Q4_0", "Q8_0", "smollm")


@pytest.mark.parametrize("devices", [1, 2])
def test_fifty_greedy_tokens(reference, devices):
    (model, tokenizer), source = reference, read_checkpoint(locate(MODEL))
    given = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**given, max_new_tokens=50, do_sample=False)[0].tolist()
    prompt, ours = Text(source).chat_tokens(QUESTION), Llama(source, devices)
    assert prompt + list(itertools.islice(ours.generate(prompt), 50)) == expected
    compiled = GlobalCounters.compile_count
    assert len(list(itertools.islice(ours.generate(prompt[5:22]), 3))) == 3
    assert GlobalCounters.compile_count == compiled


def test_the_tokenizer_in_a_gguf_file(reference, q4_0):
    text, sample = Text(read_checkpoint(q4_0)), topics["strings"] + "12345 数据 <|im_end|>  \n\n x"
    assert text.plain_tokens(sample) == Text(read_checkpoint(locate(MODEL))).plain_tokens(sample)
    expected = reference[1].apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert text.chat_tokens(QUESTION) == expected


def test_perplexity_on_the_python_reference(q4_0):
    def source():
        return read_checkpoint(locate(MODEL))

    words = " ".join(topics[x] for x in ("execmodel", "objects", "types")).split()
    windows = np.reshape(
        Text(source()).plain_tokens(" ".join(words))[: WINDOWS * WINDOW], (-1, WINDOW)
    )

    def perplexity(model):
        losses = [model(x)[:-1].cross_entropy(x[1:]).item() for x in map(Tensor, np.int32(windows))]
        return np.exp(np.mean(losses))

    plain, eight, four = (perplexity(Llama(source(), bits=bits)) for bits in (None, 8, 4))
    theirs = perplexity(Llama(read_checkpoint(q4_0)))
    print(f"float32 {plain:.2f}, 8 bits {eight:.2f}, 4 bits {four:.2f}, Q4_0 {theirs:.2f}")
    assert eight < 1.01 * plain and plain < four <= theirs


def test_memory_for_a_quantized_file(q4_0):
    found = in_own_process(str(q4_0))
    assert 0.9 < found["held"] <= 1.1 and found["peak"] <= 1.25
