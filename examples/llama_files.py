"""Reads a Llama's settings and weights, from Hugging Face's files or from a GGUF file."""

import contextlib
import json
import math
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from minitensor import Tensor, nn
from minitensor.errors import CheckpointError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

# Hugging Face's name for each of GGUF's.
GGUF_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


@dataclass
class Checkpoint:
    path: Path
    weights: dict[str, Tensor]  # by Hugging Face's names
    layers: int
    heads: int
    key_heads: int
    head_width: int
    eps: float
    context: int
    frequencies: list[float]  # of the rotary pairs
    is_interleaved: bool = False  # whether the rows of a query or key head alternate its halves
    metadata: dict = field(default_factory=dict)  # of a GGUF file

    def __post_init__(self) -> None:
        sizes = self.layers, self.heads, self.key_heads, self.head_width, self.context
        if not all(type(n) is int and n > 0 for n in sizes) or self.heads % self.key_heads:
            raise CheckpointError(f"{self.path}: its numbers of layers and heads make no sense")


def locate(model: str) -> Path:
    """A folder or a GGUF file: here, or on huggingface.co as OWNER/NAME or OWNER/NAME/FILE.gguf."""
    if not (path := Path(model).expanduser()).exists():
        path = download(model)
    if path.is_dir() and not any(path.glob("*.safetensors")):
        files = sorted(x for x in path.glob("*.gguf") if not re.search(r"(?<!00001)-of-", x.name))
        if len(files) > 1:
            sys.exit(f"{path} has several models; give one of {', '.join(x.name for x in files)}")
        return files[0] if files else path
    return path.parent if path.suffix in (".safetensors", ".json") else path


def download(model: str) -> Path:
    """A whole model in the hub's cache is used as it is: even importing the client takes long."""
    from huggingface_hub.constants import HF_HUB_CACHE

    owner, name, file = (*model.split("/", 2), "", "")[:3]
    cached = Path(HF_HUB_CACHE, f"models--{owner}--{name}")
    needed = (
        [file]
        if file
        else ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    )
    with contextlib.suppress(OSError):
        folder = cached / "snapshots" / (cached / "refs" / "main").read_text()
        if "-of-" not in file and all((folder / x).is_file() for x in needed):
            return folder / file

    from huggingface_hub import snapshot_download

    wanted = (
        [re.sub(r"-\d{5}-of-", "-*-of-", file)]
        if file
        else ["*.json", "*.jinja", "model*.safetensors"]
    )
    try:
        return Path(
            snapshot_download(f"{owner}/{name}" if name else owner, allow_patterns=wanted), file
        )
    except Exception as error:  # the hub's client raises those of several libraries
        sys.exit(f"{model} is no file or folder, and cannot be downloaded: {error}")


def read_json(path: Path, required: bool = True) -> dict:
    if not required and not path.exists():
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"cannot read {path}: it holds no JSON object")
    return contents


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        return from_folder(path) if path.is_dir() else from_gguf(path)
    except CheckpointError:
        raise
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the setting {error}") from error
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise CheckpointError(f"{path} has a setting of the wrong kind: {error}") from error


def require(path: Path, what: str, value: object, *known: object) -> None:
    if value not in known:
        choices = ", ".join(map(repr, known))
        raise CheckpointError(f"{path}: its {what} is {value!r}, and this script has {choices}")


def plain_frequencies(base: float, width: int) -> list[float]:
    return [base ** (-n / width) for n in range(0, min(width, 1 << 16), 2)]


def llama3_frequency(frequency: float, rope: dict) -> float:
    """Pairs that turn slowly within the original context are slowed, and fast ones are not."""
    turns = rope["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / rope["factor"])


def from_folder(path: Path) -> Checkpoint:
    config = read_json(path / "config.json")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    require(path, "model_type", config.get("model_type", "llama"), *FAMILIES)
    require(path, "hidden_act", config.get("hidden_act", "silu"), "silu", "swish")
    require(path, "quantization_config", config.get("quantization_config"), None)
    require(path, "partial_rotary_factor", (config | rope).get("partial_rotary_factor") or 1, 1)
    require(path, "rope scaling", scaling, "default", "linear", "llama3")

    heads = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    frequencies = plain_frequencies((config | rope).get("rope_theta", 10000.0), width)
    if scaling == "linear":
        frequencies = [x / rope["factor"] for x in frequencies]
    elif scaling == "llama3":
        frequencies = [llama3_frequency(x, rope) for x in frequencies]
    # Within its window, sliding attention is the usual one.
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    weights = {k: x for k, x in nn.state.safe_load(path).items() if not k.endswith(".inv_freq")}
    if config.get("tie_word_embeddings") and "lm_head.weight" in weights:
        weights.setdefault("model.embed_tokens.weight", weights.pop("lm_head.weight"))
    if not config.get("tie_word_embeddings") and "lm_head.weight" not in weights:
        raise CheckpointError(f"{path} lacks lm_head.weight, and does not tie its embeddings")
    return Checkpoint(
        path,
        weights,
        config["num_hidden_layers"],
        heads,
        config.get("num_key_value_heads") or heads,
        width,
        float(config.get("rms_norm_eps", 1e-6)),
        min(config.get("max_position_embeddings", 2048), window or math.inf),
        frequencies,
    )


def from_gguf(path: Path) -> Checkpoint:
    metadata, tensors = nn.state.gguf_load(path)
    require(path, "architecture", family := metadata["general.architecture"], *FAMILIES)
    config = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    heads = config["attention.head_count"]
    width = config.get("attention.key_length") or config["embedding_length"] // heads
    require(path, "rope.dimension_count", config.get("rope.dimension_count", width), width)
    require(
        path, "rope scaling", scaling := config.get("rope.scaling.type", "linear"), "none", "linear"
    )

    factor = config.get("rope.scaling.factor") or config.get("rope.scale_linear") or 1.0
    frequencies = plain_frequencies(config.get("rope.freq_base", 10000.0), width)
    frequencies = [x / factor for x in frequencies] if scaling == "linear" else frequencies
    if (slowed := tensors.pop("rope_freqs.weight", None)) is not None:
        frequencies = [x / by for x, by in zip(frequencies, slowed.tolist(), strict=True)]

    def renamed(key: str) -> str:
        parts = re.sub(r"^blk\.", "model.layers.", key).split(".")
        return ".".join(GGUF_NAMES.get(part, part) for part in parts)

    return Checkpoint(
        path,
        {renamed(key): tensor for key, tensor in tensors.items()},
        config["block_count"],
        heads,
        config.get("attention.head_count_kv", heads),
        width,
        float(config["attention.layer_norm_rms_epsilon"]),
        min(config.get("context_length", 2048), config.get("attention.sliding_window") or math.inf),
        frequencies,
        is_interleaved=family == "llama",
        metadata=metadata,
    )
