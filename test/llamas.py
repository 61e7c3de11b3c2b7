"""Small random Llamas from `transformers`, and any of its Llamas as a GGUF file."""

import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from llama_files import GGUF_NAMES

from test.nn.quantized import write_gguf

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SPECIAL = ["<|first|>", "<|end|>", "<|stop|>"]


def byte_tokenizer():
    """It has the special tokens, the bytes and one pair, and adds a first token as Llama 3's."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *alphabet, "hi"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("h", "i")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|first|> $A", special_tokens=[("<|first|>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=SPECIAL[0],
        eos_token=SPECIAL[1],
        chat_template=TEMPLATE,
    )


def tiny_llama(folder, family="llama", **options):
    """Saves it in the folder, in several files, and returns it."""
    torch.manual_seed(0)
    settings = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 64, "head_dim": 4}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= {"max_position_embeddings": 4096, "bos_token_id": 0, "eos_token_id": [1, 2]}
    config = transformers.AutoConfig.for_model(family, **settings | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, weight in model.named_parameters():
        torch.nn.init.normal_(weight, float("norm" in key), 0.25)
    model.save_pretrained(folder, max_shard_size="60KB")
    byte_tokenizer().save_pretrained(folder)
    return model


def as_gguf(path, model, tokenizer, kind=None, head_kind=None, pre="gpt-2", extra=()):
    """As llama.cpp converts it. Matrices get the type `kind`, or for the logits `head_kind`."""
    config, names, tensors = (
        model.config,
        {ours: its for its, ours in GGUF_NAMES.items()},
        dict(extra),
    )
    head = "model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
    for key, weight in model.named_parameters():
        values, name = weight.detach().float().numpy(), key.replace("model.layers.", "blk.")
        for ours, its in names.items():
            name = name.replace(f"{ours}.", f"{its}.")
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if (own := head_kind or kind if key == head else kind) and values.ndim == 2:
            values = own, gguf.quantize(values, gguf.GGMLQuantizationType[own])[:, None]
        tensors[name] = values
    pairs = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens, special = sorted(pairs["vocab"], key=pairs["vocab"].get), tokenizer.added_tokens_decoder
    metadata = {
        "llama.block_count": config.num_hidden_layers,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.key_length": config.head_dim,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if n in special else 1 for n in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in pairs["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    return write_gguf(path, tensors, metadata)


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([np.asarray(tokens).tolist()])).logits[0].numpy()
