"""`llama.py` and `lora.py` on small random models, against `transformers` and `peft`."""

import itertools
import json
import shutil

import gguf
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from llama_files import locate, read_checkpoint
from llama_model import Llama, sample
from llama_text import Text
from lora import IGNORED, Trainer, example_of, read_conversations

from minitensor import GlobalCounters, Tensor
from minitensor.errors import CheckpointError
from test.common import close, run_python
from test.llamas import as_gguf, byte_tokenizer, logits_of, tiny_llama
from test.nn.quantized import is_packed

TOKENS = np.random.default_rng(0).integers(3, 260, 2000).tolist()
CHAT = [{"role": "user", "content": "hi 🐍"}, {"role": "assistant", "content": "é!"}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_llama(folder)


def load(path, **options):
    return Llama(read_checkpoint(locate(str(path))), **options)


def our_logits(model, tokens=TOKENS[:9]):
    return model(Tensor(tokens, model.devices))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_safetensors_and_gguf_give_the_same_logits(tiny, tmp_path):
    folder, reference = tiny
    as_gguf(tmp_path / "m.gguf", reference, byte_tokenizer())
    ours, theirs = (read_checkpoint(x).weights for x in (folder, tmp_path / "m.gguf"))
    key = "model.layers.0.self_attn.k_proj.weight"
    close(theirs[key].numpy()[[0, 2, 1, 3, 4, 6, 5, 7]], ours[key], 0)
    for path in (folder, tmp_path):
        close(our_logits(load(path)), logits_of(reference, TOKENS[:9]))


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral"])
def test_relatives(tmp_path, family):
    reference = tiny_llama(tmp_path, family, num_hidden_layers=1, tie_word_embeddings=True)
    close(our_logits(load(tmp_path)), logits_of(reference, TOKENS[:9]))


def test_a_quantized_gguf_file_on_two_devices(tmp_path):
    reference = tiny_llama(tmp_path / "plain", head_dim=16, num_hidden_layers=1)
    model = load(as_gguf(tmp_path / "m.gguf", reference, byte_tokenizer(), "Q4_0"), devices=2)
    for weight in (x.detach().numpy() for x in reference.parameters() if x.ndim == 2):
        kind = gguf.GGMLQuantizationType.Q4_0
        weight[...] = gguf.dequantize(gguf.quantize(weight, kind), kind)
    assert all(is_packed(x) for x in model.weights.values() if x.ndim == 2)
    close(model.feed(TOKENS[:9], is_prompt=True), logits_of(reference, TOKENS[:9])[-1])


@pytest.mark.parametrize("devices", [1, 3])
def test_greedy_tokens_and_no_compiling_for_a_new_length(tiny, devices):
    (folder, reference), compiled = tiny, []
    model = load(folder, devices=devices)
    for prompt in (TOKENS[:9], TOKENS[:1], TOKENS[:300], TOKENS[:20] + TOKENS[50:57]):
        tokens = list(itertools.islice(model.generate(prompt), 6))
        assert tokens == logits_of(reference, prompt + tokens)[-7:-1].argmax(-1).tolist()
        compiled.append(GlobalCounters.compile_count)
    assert len(set(compiled)) == 1


def test_the_context_ends_an_answer(tiny):
    assert len(list(load(tiny[0], context=12).generate(TOKENS[:9]))) == 4


def test_llama_3_rope_scaling_on_a_long_prompt(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5000.0, "factor": 32.0}
    rope |= {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 512,
    }
    reference = tiny_llama(tmp_path, rope_parameters=rope, head_dim=16, num_hidden_layers=1)
    slowed = 5000.0 ** -(np.arange(8) / 8) / reference.model.rotary_emb.inv_freq.numpy()
    assert slowed[-1] == pytest.approx(32) and ((slowed > 1.1) & (slowed < 31)).any()
    as_gguf(
        tmp_path / "m.gguf",
        reference,
        byte_tokenizer(),
        extra={"rope_freqs.weight": np.float32(slowed)},
    )
    expected, theta = logits_of(reference, TOKENS)[-1], rope.pop("rope_theta")
    close(load(tmp_path).feed(TOKENS, True), expected, 1e-3)
    edit(tmp_path / "config.json", rope_parameters=None, rope_scaling=rope, rope_theta=theta)
    for path in (tmp_path, tmp_path / "m.gguf"):
        close(load(path).feed(TOKENS, True), expected, 1e-3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"model_type": "gemma"}, "gemma"),
        ({"num_hidden_layers": 1}, r"unknown weight model\.layers\.1"),
        ({"num_hidden_layers": 10**12}, r"lacks the matrix model\.layers\.2"),
        ({"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ({"num_attention_heads": "4"}, "make no sense"),
    ],
)
def test_what_does_not_fit_is_named(tiny, tmp_path, changes, named):
    edit(shutil.copytree(tiny[0], tmp_path / "m") / "config.json", **changes)
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path / "m")


@pytest.mark.parametrize("is_gguf", [False, True])
def test_the_first_token_the_last_and_whole_characters(tiny, tmp_path, is_gguf):
    tokenizer = byte_tokenizer()
    text = Text(
        read_checkpoint(as_gguf(tmp_path / "m.gguf", tiny[1], tokenizer) if is_gguf else tiny[0])
    )
    expected = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    assert text.chat_tokens(CHAT[:1]) == expected and expected.count(0) == 1

    tokens, labels = example_of(CHAT * 2, text, 99)
    assert tokens == tokenizer.apply_chat_template(CHAT * 2)["input_ids"][:-1]
    assert tokenizer.decode([x for x in labels if x != IGNORED]) == " é!<|end|>\n" * 2

    snake = tokenizer.encode("a🐍", add_special_tokens=False)
    for end in (1,) if is_gguf else (1, 2):
        assert list(filter(None, text.stream([*snake, end, *snake]))) == ["a", "🐍"]


def test_a_sentencepiece_vocabulary(tiny):
    source, words = read_checkpoint(tiny[0]), ["▁", "a", "b", "c", "▁a", "bc", "ab", "▁abc"]
    tokens = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    source.metadata = {
        f"tokenizer.ggml.{key}": value
        for key, value in {
            "model": "llama",
            "tokens": tokens,
            "scores": [0.0] * 257 + [-9, -9, -9, -9, -2, -3, -1, -4],
            "token_type": [3] + [6] * 256 + [1] * 8,
            "bos_token_id": 0,
        }.items()
    }
    text = Text(source)
    found = text.plain_tokens("abc acé")
    assert [tokens[n] for n in found] == ["<s>", "▁", "ab", "c", "▁a", "c", "<0xC3>", "<0xA9>"]
    assert "".join(text.stream(found)) == "abc acé"


@pytest.mark.parametrize(
    ("options", "weights"),
    [((1.0, 0, 1.0), [1, 4, 2, 3]), ((0.5, 3, 1.0), [0, 16, 4, 9]), ((1.0, 0, 0.65), [0, 4, 0, 3])],
)
def test_sampling(options, weights):
    logits = Tensor(np.log(np.float32([1, 4, 2, 3])))
    counts = np.bincount([sample(logits, *options).item() for _ in range(1500)], minlength=4)
    np.testing.assert_allclose(counts / 1500, np.divide(weights, sum(weights)), atol=0.04)
    assert ((counts == 0) == np.equal(weights, 0)).all()


def with_peft(folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, init_lora_weights=False, **options)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)


@pytest.mark.parametrize(("use_rslora", "scale"), [(False, 2), (True, 8)])
def test_an_adapter_from_peft(tiny, tmp_path, use_rslora, scale):
    reference = with_peft(tiny[0], use_rslora=use_rslora, alpha_pattern={"1.self_attn.v_proj": 3})
    reference.save_pretrained(tmp_path / "adapter")
    model = load(as_gguf(tmp_path / "m.gguf", tiny[1], byte_tokenizer()) if use_rslora else tiny[0])
    model.load_adapters(tmp_path / "adapter")
    assert model.adapters["model.layers.0.self_attn.q_proj"].scale == scale
    close(our_logits(model), logits_of(reference, TOKENS[:9]), 1e-4)

    tensors = safetensors.torch.load_file(
        path := tmp_path / "adapter" / "adapter_model.safetensors"
    )
    safetensors.torch.save_file({k.replace(".1.", ".7."): x for k, x in tensors.items()}, path)
    with pytest.raises(CheckpointError, match=r"layers\.7\.self_attn.* fits no layer"):
        model.load_adapters(tmp_path / "adapter")


def test_training_on_two_devices_follows_peft(tmp_path):
    reference = tiny_llama(tmp_path, head_dim=16, num_hidden_layers=1)
    model, text = load(tmp_path, devices=2, bits=4), Text(read_checkpoint(tmp_path))
    reference.load_state_dict({key: torch.tensor(x.numpy()) for key, x in model.weights.items()})
    model.add_adapters(["q_proj", "k_proj", "down_proj"], rank=4, scale=2.0)
    model.save_adapters(tmp_path, "base", alpha=8)
    reference = peft.PeftModel.from_pretrained(reference, tmp_path, is_trainable=True)
    optimizer = torch.optim.Adam(
        weights := [x for x in reference.parameters() if x.requires_grad], 0.01
    )
    batch = [example_of(CHAT * n, text, 99) for n in (1, 2)]
    trainer, labels = Trainer(model, 99, 0.01), torch.tensor(batch[0][1] + batch[1][1])
    for _ in range(4):
        logits = torch.cat([reference(torch.tensor([tokens])).logits[0] for tokens, _ in batch])
        (loss := torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-3)
    assert all(is_packed(x) for x in model.weights.values() if x.ndim == 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("{", "no JSON"), ('{"text": "a"}', "messages"), (json.dumps(CHAT[:1]), "answers nothing")],
)
def test_a_bad_line_of_conversations_is_named(tmp_path, line, cause):
    (tmp_path / "data").write_text(f"{json.dumps({'messages': CHAT})}\r\n\r\n{line}", "utf-8-sig")
    with pytest.raises(SystemExit, match=f"data:3: .*{cause}"):
        read_conversations(tmp_path / "data")


def test_the_command_lines(tmp_path):
    base = tiny_llama(tmp_path / "m", head_dim=8, num_hidden_layers=1)
    (tmp_path / "data").write_text(json.dumps({"messages": CHAT}))
    model, adapter = ("--model", tmp_path / "m"), tmp_path / "adapter"
    options = "--output", adapter, "--steps", 60, "--batch", 1, "--lr", 0.01
    run = run_python("examples/lora.py", tmp_path / "data", *model, *options)
    assert "saved" in run.stdout, run.stderr
    run = run_python(
        "examples/llama.py", *model, "--quantize", 4, "--adapter", adapter, "--prompt", "hi 🐍"
    )
    assert run.stdout == " é!\n", run.stderr
    (ours := load(tmp_path / "m")).load_adapters(adapter)
    close(
        our_logits(ours), logits_of(peft.PeftModel.from_pretrained(base, adapter), TOKENS[:9]), 1e-4
    )
