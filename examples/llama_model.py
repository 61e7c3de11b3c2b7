"""A Llama with a cache of keys and values, split over devices, with LoRA adapters."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llama_files import Checkpoint, read_json, require

from minitensor import Device, Tensor, TinyJit, UOp, Variable, nn
from minitensor.errors import CheckpointError

CHUNK = 256  # tokens of a prompt that are read together
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
PEFT_PREFIX = "base_model.model."


@dataclass
class Adapter:
    """Adds `scale * x @ a.T @ b.T` to a linear layer."""

    a: Tensor
    b: Tensor
    scale: float


def expected_shapes(source: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Of the weights that the model needs, and of the optional ones that the checkpoint has."""

    def shape_of(name: str) -> tuple[int, ...]:
        if (weight := source.weights.get(f"{name}.weight")) is None or weight.ndim != 2:
            raise CheckpointError(f"{source.path} lacks the matrix {name}.weight")
        return weight.shape

    (words, width), head = shape_of(EMBEDDING), source.head_width
    queries, keys = source.heads * head, source.key_heads * head
    needed, optional = {EMBEDDING: (words, width), "model.norm": (width,)}, {HEAD: (words, width)}
    for layer in (f"model.layers.{n}" for n in range(source.layers)):
        hidden = shape_of(f"{layer}.mlp.up_proj")[0]
        needed |= {
            f"{layer}.input_layernorm": (width,),
            f"{layer}.self_attn.q_proj": (queries, width),
            f"{layer}.self_attn.k_proj": (keys, width),
            f"{layer}.self_attn.v_proj": (keys, width),
            f"{layer}.self_attn.o_proj": (width, queries),
            f"{layer}.post_attention_layernorm": (width,),
            f"{layer}.mlp.gate_proj": (hidden, width),
            f"{layer}.mlp.up_proj": (hidden, width),
            f"{layer}.mlp.down_proj": (width, hidden),
        }
        optional |= {f"{layer}.self_attn.{x}_norm": (head,) for x in "qk"}
    allowed = {f"{name}.weight": shape for name, shape in optional.items()}
    allowed |= {f"{name}.bias": shape[:1] for name, shape in needed.items() if "_proj" in name}
    present = {key: shape for key, shape in allowed.items() if key in source.weights}
    return {f"{name}.weight": shape for name, shape in needed.items()} | present


class Llama:
    """The weights keep the file's dtype or packing, and everything else is float32."""

    def __init__(
        self, source: Checkpoint, devices: int = 1, bits: int | None = None, context: int = 4096
    ) -> None:
        self.source, self.weights = source, source.weights
        source.metadata = {}  # its vocabulary is large, so `Text` must have read it by now
        shapes = expected_shapes(source)
        for key in (*shapes, *self.weights):
            if key not in self.weights or key not in shapes:
                fault = "lacks" if key in shapes else "has the unknown weight"
                raise CheckpointError(f"{source.path} {fault} {key}")
            if (shape := self.weights[key].shape) != shapes[key]:
                raise CheckpointError(f"{source.path}: {key} has shape {shape}, not {shapes[key]}")

        kind = Device.DEFAULT.partition(":")[0]
        self.devices = [f"{kind}:{n}" for n in range(devices)] if devices > 1 else Device.DEFAULT
        for key, weight in self.weights.items():
            # Tensor parallelism: each device has some of the heads and some of the hidden units.
            axis = 1 if key.endswith(("o_proj.weight", "down_proj.weight")) else 0
            weight.requires_grad_(False).shard_(self.devices, axis if weight.ndim == 2 else None)
        if bits:
            # As in llama.cpp, the matrix that gives the logits keeps 8 bits.
            nn.quantize(self.weights.get(f"{HEAD}.weight", self.weights[f"{EMBEDDING}.weight"]), 8)
            nn.quantize(self.weights, bits)
        Tensor.realize(*self.weights.values())
        self.adapters: dict[str, Adapter] = {}
        self.frequencies = Tensor(source.frequencies, self.devices)
        self.words = shapes[f"{EMBEDDING}.weight"][0]
        self.context = min(context, source.context)
        self.caches: list[Tensor] = []
        self.cached: list[int] = []  # the tokens whose keys and values the caches hold
        self.step = TinyJit(self.next_logits)

    def linear(self, name: str, x: Tensor) -> Tensor:
        own = EMBEDDING if f"{name}.weight" not in self.weights else name
        y = x.linear(self.weights[f"{own}.weight"].T, self.weights.get(f"{name}.bias"))
        if self.source.is_interleaved and name.endswith(("q_proj", "k_proj")):
            pairs = y.unflatten(1, (-1, self.source.head_width // 2, 2))
            y = pairs.transpose(2, 3).flatten(1)
        if adapter := self.adapters.get(name):
            y = y + (x @ adapter.a.T * adapter.scale) @ adapter.b.T
        return y

    def norm(self, name: str, x: Tensor) -> Tensor:
        if (weight := self.weights.get(f"{name}.weight")) is None:
            return x
        return x * (x.square().mean(-1, keepdim=True) + self.source.eps).rsqrt() * weight

    def heads(self, name: str, x: Tensor) -> Tensor:
        """As (key heads, heads that share one, length, width). Devices get whole key heads."""
        shape = self.source.key_heads, -1, self.source.head_width
        y = self.linear(f"{name}_proj", x).unflatten(1, shape).shard(self.devices, 1)
        return self.norm(f"{name}_norm", y).permute(1, 2, 0, 3)

    def attend(self, name: str, x: Tensor, start: int | UOp, cache: Tensor | None) -> Tensor:
        query, key, value = (self.heads(f"{name}.{part}", x) for part in "qkv")
        query, key = (y.rotary(start, frequencies=self.frequencies) for y in (query, key))
        if cache is not None:
            end = start + x.shape[0]
            cache[:, :1, start:end], cache[:, 1:, start:end] = key, value
            key, value = cache[:, :1, :end], cache[:, 1:, :end]
        attended = query.scaled_dot_product_attention(key, value, is_causal="bottom_right")
        return self.linear(f"{name}.o_proj", attended.permute(2, 0, 1, 3).flatten(1))

    def hidden(self, tokens: Tensor, start: int | UOp | None = None) -> Tensor:
        """The last layer's output. With `start`, the tokens continue the caches from there."""
        x = self.weights[f"{EMBEDDING}.weight"][tokens].float().to(self.devices)
        for n in range(self.source.layers):
            name, place = (
                f"model.layers.{n}",
                (0, None) if start is None else (start, self.caches[n]),
            )
            normed = self.norm(f"{name}.input_layernorm", x)
            x = x + self.attend(f"{name}.self_attn", normed, *place).to(self.devices)
            normed = self.norm(f"{name}.post_attention_layernorm", x)
            gate, up = (self.linear(f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            x = x + self.linear(f"{name}.mlp.down_proj", gate.silu() * up).to(self.devices)
        return x

    def head(self, x: Tensor) -> Tensor:
        return self.linear(HEAD, self.norm("model.norm", x))

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits after each token of a sequence."""
        return self.head(self.hidden(tokens))

    @Tensor.no_grad()
    def next_logits(self, tokens: Tensor, start: UOp, count: int | UOp) -> Tensor:
        return self.head(self.hidden(tokens[:count], start)[count - 1 : count])[0].to(self.devices)

    def feed(self, tokens: list[int], is_prompt: bool) -> Tensor:
        """Adds tokens to the caches, and gives the next one's logits.

        Positions and lengths are variables, so one program serves prompts and one single tokens.
        """
        if not self.caches:
            shape = (self.source.key_heads, 2, self.context + CHUNK, self.source.head_width)
            for _ in range(self.source.layers):
                self.caches.append(Tensor.empty(shape).shard(self.devices, 0).realize())
        size = CHUNK if is_prompt else 1
        for chunk in (tokens[at : at + size] for at in range(0, len(tokens), size)):
            start = Variable("start", 0, self.context - 1).bind(len(self.cached))
            count = Variable("count", 1, CHUNK).bind(len(chunk)) if is_prompt else 1
            logits = self.step(
                Tensor(chunk + [0] * (size - len(chunk)), self.devices), start, count
            )
            self.cached += chunk
        return logits

    def generate(
        self, prompt: list[int], temperature: float = 0.0, top_k: int = 0, top_p: float = 1.0
    ) -> Iterator[int]:
        """Tokens until the context is full. A start that the caches hold is not read again."""
        pairs = zip(self.cached, prompt[:-1], strict=False)
        shared = next((n for n, (a, b) in enumerate(pairs) if a != b), len(prompt) - 1)
        del self.cached[shared:]
        logits = self.feed(prompt[len(self.cached) :], is_prompt=True)
        while True:
            yield (token := sample(logits, temperature, top_k, top_p).item())
            if len(self.cached) == self.context:
                return
            logits = self.feed([token], is_prompt=False)

    def add_adapters(self, targets: list[str], rank: int, scale: float) -> None:
        """New ones, which change nothing until they are trained."""
        for key, weight in self.weights.items():
            if (name := key.removesuffix(".weight")).rpartition(".")[2] in targets:
                (outputs, inputs), bound = weight.shape, weight.shape[1] ** -0.5
                a, b = (
                    Tensor.uniform(rank, inputs, low=-bound, high=bound),
                    Tensor.zeros(outputs, rank),
                )
                self.adapters[name] = Adapter(
                    *(x.to_(self.devices).requires_grad_() for x in (a, b)), scale
                )
        self.cached.clear()
        self.step.reset()

    def save_adapters(self, folder: Path, base: str, alpha: float) -> None:
        """In the files of the `peft` package."""
        tensors = {}
        for name, adapter in self.adapters.items():
            tensors[f"{PEFT_PREFIX}{name}.lora_A.weight"] = adapter.a
            tensors[f"{PEFT_PREFIX}{name}.lora_B.weight"] = adapter.b
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": adapter.a.shape[0],
            "lora_alpha": alpha,
            "target_modules": sorted({name.rpartition(".")[2] for name in self.adapters}),
        }
        nn.state.safe_save(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")

    def load_adapters(self, folder: Path) -> None:
        config = read_json(folder / "adapter_config.json")
        require(folder, "peft_type", config.get("peft_type", "LORA"), "LORA")
        for option in ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens"):
            require(folder, option, config.get(option) or False, False)
        # Other ways to start change the base model too.
        start = config.get("init_lora_weights", True)
        require(folder, "init_lora_weights", start, True, False, "gaussian", "eva", "orthogonal")
        tensors, adapters = nn.state.safe_load(folder / "adapter_model.safetensors"), {}
        for key in tensors:
            name = re.sub(r"\.lora_[AB]\.weight$", "", key).removeprefix(PEFT_PREFIX)
            own = EMBEDDING if name == HEAD else name
            weight = self.weights.get(f"{own}.weight") if name.endswith(("_proj", HEAD)) else None
            a, b = (tensors.get(f"{PEFT_PREFIX}{name}.lora_{x}.weight") for x in "AB")
            if weight is None or a is None or b is None or a.ndim != 2 or not len(a):
                raise CheckpointError(f"{folder}: {key} fits no layer, or lacks its other half")
            if (b.shape, a.shape[1]) != ((weight.shape[0], len(a)), weight.shape[1]):
                raise CheckpointError(f"{folder}: {key} does not fit a layer of {weight.shape}")
            patterns = (config.get("alpha_pattern") or {}).items()
            alphas = (
                alpha for ending, alpha in patterns if re.fullmatch(rf"(.*\.)?({ending})", name)
            )
            alpha = next(alphas, config.get("lora_alpha", 8))
            scale = alpha / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
            adapters[name] = Adapter(a.to(self.devices), b.to(self.devices), scale)
        if not adapters:
            raise CheckpointError(f"{folder}: the adapter has no weights")
        self.adapters = adapters
        self.cached.clear()
        self.step.reset()


@TinyJit
def sample(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Among the `top_k` likeliest tokens, one of the fewest whose chances add up to `top_p`."""
    if not temperature or top_k == 1:
        return logits.argmax()
    logits = (logits - logits.max()) / temperature
    if not top_k and top_p == 1:
        return logits.softmax().multinomial()
    best, tokens = logits.topk(min(top_k or len(logits), len(logits)))
    chances = best.softmax()
    return tokens[(chances.cumsum() - chances < top_p).where(chances, 0).multinomial()]
