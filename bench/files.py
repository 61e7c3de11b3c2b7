"""The model files that several contenders open. Each is written once, into the user's cache."""

import multiprocessing
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from bench import workloads


def path_of(name: str) -> Path:
    folder = platformdirs.user_cache_path("minitensor-bench", ensure_exists=True)
    if name in workloads.LLAMAS:
        return folder / f"llama-{workloads.LLAMAS[name].size}-{workloads.LLAMAS[name].kind}.gguf"
    return folder / f"{workloads.NETWORKS[name].network}-{workloads.NETWORKS[name].batch}.onnx"


def write(name: str) -> None:
    """In a process of its own, which takes PyTorch's threads and memory away with it."""
    if (name in workloads.LLAMAS or name in workloads.NETWORKS) and not path_of(name).exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_write, (name,))


def _write(name: str) -> None:
    writer: Callable[[str, Path], None] = _write_llama
    if name in workloads.NETWORKS:
        from bench.networks import export as writer
    writer(name, partial := path_of(name).with_suffix(".partial"))
    partial.rename(path_of(name))


def _random_blocks(rng: np.random.Generator, kind: str, rows: int, columns: int) -> np.ndarray:
    """The bytes of a matrix whose values have a mean of 0 and a deviation of `columns ** -0.5`."""
    import gguf

    code, deviation = gguf.GGMLQuantizationType[kind], columns**-0.5
    if kind in ("F32", "BF16"):
        values = (rng.random((rows, columns), np.float32) - 0.5) * (12**0.5 * deviation)
        return gguf.quantize(values, code)
    size, nbytes = gguf.GGML_QUANT_SIZES[code]
    blocks = rng.integers(0, 256, (rows, columns // size, nbytes), np.uint8)
    if kind == "Q4_0":  # its codes go from -8 to 7, so their mean is 0 only if scales have signs
        scales = rng.choice([-1, 1], (*blocks.shape[:2], 1)) * deviation / 4.6
    elif kind == "Q4_K":
        blocks[..., 4:16] = [8] * 8 + [0x88] * 4  # each group's scale and minimum are 8
        scales = np.array([1, 7.5]) * deviation / (8 * 4.6)
    else:
        scales = np.array([deviation / 74])
    halves = scales.astype(np.float16).view(np.uint8)
    blocks[..., : halves.shape[-1]] = halves
    return blocks.reshape(rows, -1)


def _write_llama(name: str, path: Path) -> None:
    """As in llama.cpp's own files, the matrix that gives the logits has 8 bits or more."""
    import gguf

    kind, rng = workloads.LLAMAS[name].kind, np.random.default_rng(0)
    layers, width, hidden, heads, key_heads, words = workloads.LLAMA_SIZES[
        workloads.LLAMAS[name].size
    ]
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(layers)
    file.add_context_length(8192)
    file.add_embedding_length(width)
    file.add_feed_forward_length(hidden)
    file.add_head_count(heads)
    file.add_head_count_kv(key_heads)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_vocab_size(words)
    file.add_tokenizer_model("none")

    def matrix(key: str, rows: int, columns: int, kind: str = kind) -> None:
        blocks = _random_blocks(rng, kind, rows, columns)
        file.add_tensor(f"{key}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])

    matrix("token_embd", words, width, "Q8_0" if kind.startswith("Q") else kind)
    file.add_tensor("output_norm.weight", np.ones(width, np.float32))
    keys = width // heads * key_heads
    for layer in (f"blk.{n}" for n in range(layers)):
        for part in ("attn", "ffn"):
            file.add_tensor(f"{layer}.{part}_norm.weight", np.ones(width, np.float32))
        for part, rows in {"q": width, "k": keys, "v": keys, "output": width}.items():
            matrix(f"{layer}.attn_{part}", rows, width)
        for part in ("gate", "up"):
            matrix(f"{layer}.ffn_{part}", hidden, width)
        matrix(f"{layer}.ffn_down", width, hidden)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
