"""GGUF files and packed tensors for tests, with the values that the `gguf` package gives them."""

import gguf
import numpy as np

from minitensor.engine.values import packing_of
from minitensor.nn import block_formats
from minitensor.nn.packed import from_blocks

TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]


def random_blocks(name, shape, seed=0):
    """Random bytes for a tensor of this type, with float fields of an ordinary size."""
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    rng, at = np.random.default_rng([seed, *shape]), 0
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // size, nbytes), np.uint8)
    for field, length in block_formats.GGUF[name].fields if name in TYPES else ():
        if field in ("d", "m", "dmin"):
            numbers = rng.standard_normal((*blocks.shape[:-1], 1)) / 64
            blocks[..., at : at + 2] = numbers.astype(np.float16).view(np.uint8)
        at += length
    return blocks


def values_of(name, blocks):
    rows = blocks.reshape(*blocks.shape[:-2], -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def packed(name, *shape, seed=0):
    """A random packed tensor, and its values."""
    blocks = random_blocks(name, shape, seed)
    return from_blocks(blocks.__getitem__, shape, block_formats.GGUF[name]), values_of(name, blocks)


def is_packed(tensor):
    return packing_of(tensor._stored) is not None


def write_gguf(path, tensors, metadata=(), architecture="llama", alignment=None, **options):
    """A tensor is an array, or the name of a type and its blocks."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in tensors.items():
        if isinstance(tensor, tuple):
            name, blocks = tensor
            rows = blocks.reshape(*blocks.shape[:-2], -1)
            writer.add_tensor(key, rows, raw_dtype=gguf.GGMLQuantizationType[name])
        else:
            writer.add_tensor(key, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rounded_to_int8(x):
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(127)
    levels = np.round(groups / np.where(scales, scales, 1))
    return (levels * scales).reshape(len(x), -1)[:, : x.shape[1]].astype(np.float64)
