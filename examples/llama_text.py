"""A Llama's tokenizer and chat template, from Hugging Face's files or from GGUF's metadata."""

import datetime
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import jinja2.sandbox
from llama_files import Checkpoint, read_json, require
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre

from minitensor.errors import CheckpointError

Message = dict[str, str]  # its role and content

# How text is cut into words before their bytes are merged, by the name in a GGUF file.
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
WORDS = {
    **dict.fromkeys(("default", "gpt-2"), (GPT2_WORDS,)),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), (LLAMA3_WORDS,)),
    "smollm": (r"\p{N}", GPT2_WORDS),
    "qwen2": (LLAMA3_WORDS.replace("{1,3}", ""),),
}
CONTROL, USER_DEFINED = 3, 4  # among GGUF's types of tokens
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Text:
    def __init__(self, source: Checkpoint) -> None:
        self.path = source.path
        try:
            if "tokenizer.ggml.tokens" in source.metadata:
                self.read_metadata(source.metadata)
            else:
                self.read_folder(source.path if source.path.is_dir() else source.path.parent)
        except CheckpointError:
            raise
        except Exception as error:  # the tokenizers package raises nothing more exact
            raise CheckpointError(f"cannot read the tokenizer of {self.path}: {error}") from error

    def read_folder(self, folder: Path) -> None:
        if not (folder / "tokenizer.json").exists():
            raise CheckpointError(f"{folder} has no tokenizer.json")
        self.tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        config = read_json(folder / "special_tokens_map.json", required=False)
        config |= read_json(folder / "tokenizer_config.json", required=False)
        self.names = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        self.template = config.get("chat_template")
        if (folder / "chat_template.jinja").exists():
            self.template = (folder / "chat_template.jinja").read_text("utf-8-sig")
        elif isinstance(self.template, list):
            self.template = {x["name"]: x["template"] for x in self.template}["default"]
        self.ends = {self.tokenizer.token_to_id(self.names.get("eos_token", ""))}
        for name in ("config.json", "generation_config.json"):
            ends = read_json(folder / name, required=False).get("eos_token_id")
            self.ends.update(ends if isinstance(ends, list) else [ends])
        self.first: list[int] = []  # the tokenizer adds its own

    def read_metadata(self, metadata: dict) -> None:
        config = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        tokens = config["tokens"]
        require(self.path, "tokenizer", config["model"], "gpt2", "llama")
        self.tokenizer = self.byte_pairs(config) if config["model"] == "gpt2" else pieces(config)
        self.tokenizer.add_tokens(
            [
                AddedToken(token, special=kind == CONTROL, normalized=False)
                for token, kind in zip(tokens, config.get("token_type", ()), strict=False)
                if kind in (CONTROL, USER_DEFINED)
            ]
        )
        ids = {
            x: config[f"{x}_token_id"]
            for x in ("bos", "eos", "eot", "eom")
            if f"{x}_token_id" in config
        }
        self.names = {f"{name}_token": tokens[number] for name, number in ids.items()}
        self.template = config.get("tokenizer.chat_template")
        # A GGUF file has room for only a few of these, so llama.cpp also goes by their text.
        usual = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")
        self.ends = {*map(self.tokenizer.token_to_id, usual), *map(ids.get, ("eos", "eot", "eom"))}
        adds_first = config["model"] == "llama" or config.get("pre", "").startswith("llama")
        self.first = (
            [ids["bos"]] if config.get("add_bos_token", adds_first) and "bos" in ids else []
        )

    def byte_pairs(self, config: dict) -> Tokenizer:
        require(self.path, "pre-tokenizer", kind := config.get("pre", "default"), *WORDS)
        vocabulary = {token: number for number, token in enumerate(config["tokens"])}
        merges = [tuple(merge.split(" ")) for merge in config["merges"]]
        tokenizer = Tokenizer(
            models.BPE(vocabulary, merges, ignore_merges=kind.startswith("llama"))
        )
        cuts = [pre.Split(Regex(pattern), "isolated") for pattern in WORDS[kind]]
        tokenizer.pre_tokenizer = pre.Sequence([*cuts, pre.ByteLevel(False, use_regex=False)])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def render(self, messages: list[Message], opens_answer: bool) -> str:
        """The template comes with the model, so it runs in a sandbox."""
        if not self.template:
            sys.exit(f"{self.path} has no chat template")

        def refuse(message: str) -> None:
            raise jinja2.TemplateError(message)

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False} | options
        )
        environment.globals |= {
            "raise_exception": refuse,
            "strftime_now": datetime.datetime.now().strftime,
        }
        try:
            return environment.from_string(self.template).render(
                messages=messages, add_generation_prompt=opens_answer, tools=None, **self.names
            )
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            sys.exit(f"the chat template of {self.path} fails: {error}")

    def chat_tokens(self, messages: list[Message]) -> list[int]:
        """The template writes the first token itself, if the model has one."""
        return self.tokenizer.encode(self.render(messages, True), add_special_tokens=False).ids

    def plain_tokens(self, text: str) -> list[int]:
        return self.first + self.tokenizer.encode(text).ids

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as it grows, up to a token that ends it. A character is never cut in two."""
        seen, shown = [], ""
        for token in tokens:
            if token in self.ends:
                break
            seen.append(token)
            text = self.tokenizer.decode(seen).rstrip("\N{REPLACEMENT CHARACTER}")
            yield text[len(shown) :]
            shown = max(shown, text, key=len)
        yield self.tokenizer.decode(seen)[len(shown) :]


def pieces(config: dict) -> Tokenizer:
    """SentencePiece's byte pairs: any two halves of a token merge, in the order of its score."""
    vocabulary = {token: number for number, token in enumerate(config["tokens"])}
    ranked = sorted(vocabulary, key=lambda token: -config["scores"][vocabulary[token]])
    halves = ((token[:at], token[at:]) for token in ranked for at in range(1, len(token)))
    merges = [(a, b) for a, b in halves if a in vocabulary and b in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    spaced = [normalizers.Prepend(SPACE)] * config.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence([*spaced, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", len(spaced))])
    return tokenizer
