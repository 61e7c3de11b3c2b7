"""Continues a prompt with OpenAI's GPT-2, from its weights on huggingface.co.

Needs `pip install '.[examples]'`.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from arguments import download, positive, run
from tokenizers import Tokenizer

from minitensor import Device, Tensor, TinyJit, UOp, Variable, nn


class Block:
    """One layer, with the checkpoint's names and a cache of keys and values."""

    def __init__(self, weights: dict[str, Tensor], config: dict, devices: list[str]) -> None:
        self.weights, self.eps = weights, config["layer_norm_epsilon"]
        heads, width = config["n_head"], config["n_embd"]
        # Tensor parallelism: each device has some of the heads and some of the hidden units.
        shapes = {"attn.c_attn.weight": (width, 3, heads, -1), "attn.c_attn.bias": (3, heads, -1)}
        splits = {"attn.c_attn.weight": 2, "attn.c_attn.bias": 1, "attn.c_proj.weight": 0}
        splits |= {"mlp.c_fc.weight": 1, "mlp.c_fc.bias": 0, "mlp.c_proj.weight": 0}
        for key, weight in weights.items():
            weights[key] = weight.reshape(shapes.get(key, weight.shape)).shard(
                devices, splits.get(key)
            )
        self.cache = Tensor.zeros(2, heads, config["n_positions"], width // heads).shard(devices, 1)
        self.cache.realize(*weights.values())

    def layer(self, name: str, x: Tensor) -> Tensor:
        return x.linear(self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def __call__(self, x: Tensor, start: int | UOp) -> Tensor:
        end = start + len(x)
        normed = self.layer("ln_1", x.layernorm(eps=self.eps))
        qkv = Tensor.einsum("tc,cphd->phtd", normed, self.weights["attn.c_attn.weight"])
        qkv = qkv + self.weights["attn.c_attn.bias"].unsqueeze(2)
        self.cache[:, :, start:end] = qkv[1:]
        keys, values = self.cache[:, :, :end]
        # One new token sees everything; a prompt starts at 0, so the causal mask fits it.
        attended = qkv[0].scaled_dot_product_attention(keys, values, is_causal=len(x) > 1)
        x = x + self.layer("attn.c_proj", attended.transpose(0, 1).flatten(1))
        hidden = self.layer("mlp.c_fc", self.layer("ln_2", x.layernorm(eps=self.eps))).gelu()
        return x + self.layer("mlp.c_proj", hidden)


class GPT2:
    def __init__(self, name: str, device_count: int = 1) -> None:
        self.config = json.loads(Path(download(name, "config.json")).read_text())
        self.devices = [f"{Device.DEFAULT.partition(':')[0]}:{n}" for n in range(device_count)]
        stored = nn.state.safe_load(download(name, "model.safetensors"))
        # Old checkpoints also hold each layer's causal mask, as attn.bias.
        weights = {
            key.removeprefix("transformer."): weight.float()
            for key, weight in stored.items()
            if not key.endswith((".attn.bias", ".masked_bias"))
        }

        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}

        self.blocks = [
            Block(under(f"h.{n}."), self.config, self.devices)
            for n in range(self.config["n_layer"])
        ]
        self.tokens = weights["wte.weight"].shard(self.devices, 1)
        self.positions, *self.norm = (
            weights[key].to(self.devices) for key in ("wpe.weight", "ln_f.weight", "ln_f.bias")
        )
        self.tokens.realize(self.positions, *self.norm)
        self.step = TinyJit(self.next_token)

    def logits(self, tokens: Tensor, start: int | UOp = 0) -> Tensor:
        """For a whole prompt, or for one token at the position `start`."""
        x = self.tokens[tokens].to(self.devices) + self.positions[start : start + len(tokens)]
        for block in self.blocks:
            x = block(x, start)
        return x.layernorm(eps=self.config["layer_norm_epsilon"]).linear(*self.norm) @ self.tokens.T

    def next_token(self, tokens: Tensor, start: int | UOp, temperature: float) -> Tensor:
        logits = self.logits(tokens, start)[-1:]
        return (
            (logits / temperature).softmax().multinomial()[0] if temperature else logits.argmax(-1)
        )

    def generate(self, prompt: list[int], count: int, temperature: float = 0.0) -> Iterator[int]:
        position = Variable("position", 1, self.config["n_positions"] - 1)
        token = self.next_token(Tensor(prompt, self.devices), 0, temperature)
        yield token.item()
        for at in range(len(prompt), len(prompt) + count - 1):
            token = self.step(token, position.bind(at), temperature)
            yield token.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The compiler looked at the program and said")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--count", type=positive, default=50, help="tokens to generate")
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="0 takes the likeliest token"
    )
    parser.add_argument(
        "--devices", type=positive, default=1, help="split the weights so many ways"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    Tensor.manual_seed(args.seed)
    tokenizer, model = (
        Tokenizer.from_file(download(args.model, "tokenizer.json")),
        GPT2(args.model, args.devices),
    )
    tokens = tokenizer.encode(args.prompt).ids or [model.config["bos_token_id"]]
    if len(tokens) + args.count > model.config["n_positions"]:
        parser.error(
            f"{len(tokens)} + {args.count} tokens exceed the model's {model.config['n_positions']}"
        )
    shown, times = "", []
    for token in model.generate(list(tokens), args.count, args.temperature):
        times.append(time.perf_counter())
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # half a character
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()
    if len(times) > 3:  # the first tokens include compiling
        print(f"{(len(times) - 3) / (times[-1] - times[2]):.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    run(main)
