"""Tells a file's format from its first bytes, so that an error can say what the file really is."""

from __future__ import annotations

import codecs
import contextlib
import enum
import os
import re
import zipfile


class Format(enum.Enum):
    """Each value completes the sentence "it is ..."."""

    SAFETENSORS = "a safetensors file; open it with safe_load"
    PYTORCH = "a PyTorch file; open it with torch_load"
    TORCHSCRIPT = "a TorchScript program; open it with torch.jit.load, and save its state_dict()"
    EXPORTED = "a torch.export program; open it with torch.export.load, and save its state_dict"
    PICKLE = "a plain pickle, which torch.save did not write"
    NPY = "a NumPy array (.npy); open it with numpy.load"
    NPZ = "a NumPy archive (.npz); open it with numpy.load"
    GGUF = "a GGUF file; open it with gguf_load"
    GGML = "a GGML file"
    ONNX = "an ONNX model; open it with minitensor.nn.onnx.OnnxRunner"
    HDF5 = "an HDF5 file, such as Keras writes"
    KERAS = "a Keras model"
    TFLITE = "a TensorFlow Lite model"
    MSGPACK = "a MessagePack file, such as Flax writes"
    ZIP = "a zip archive of other files; unpack it first"
    TAR = "a tar archive; unpack it first"
    GZIP = "compressed with gzip; unpack it first"
    BZIP2 = "compressed with bzip2; unpack it first"
    XZ = "compressed with xz; unpack it first"
    ZSTD = "compressed with zstd; unpack it first"
    LFS_POINTER = "a Git LFS pointer; fetch the real file with `git lfs pull`"
    HTML = "an HTML page, which a server may have sent in place of the file"
    XML = "an XML document, which a server may have sent in place of the file"
    INDEX = "the JSON index of a checkpoint in several files; open it with safe_load"
    JSON = "a JSON document"
    TEXT = "plain text, which a server may have sent in place of the file"
    FOLDER = "a folder; give a file in it"


_HEAD_BYTES = 1024
# The first match counts. A safetensors file starts with a length, which may look like any magic.
_BY_MAGIC = {
    Format.SAFETENSORS: rb'.{4}\0{4}\{\s*["}]',
    Format.PYTORCH: rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
    Format.PICKLE: rb"\x80[\x02-\x05]",
    Format.ZIP: rb"PK(\x03\x04|\x05\x06)",
    Format.NPY: rb"\x93NUMPY",
    Format.GGUF: rb"GGUF",
    Format.GGML: rb"lmgg|fmgg|tjgg",
    Format.HDF5: rb"\x89HDF\r\n",
    Format.TFLITE: rb".{4}TFL3",
    Format.TAR: rb".{257}ustar",
    Format.GZIP: rb"\x1f\x8b\x08",
    Format.BZIP2: rb"BZh\d1AY",
    Format.XZ: rb"\xfd7zXZ",
    Format.ZSTD: rb"\x28\xb5\x2f\xfd",
    # These have no magic: a version and then the producer or the graph; a map with a named key.
    Format.ONNX: rb"\x08[\x01-\x1f](\x12(\0|[\x01-\x40][ -~])|\x3a.{1,5}\x0a)",
    Format.MSGPACK: rb"([\x81-\x8f]|\xde..)[\xa2-\xbf]\w\w",
}
_BY_TEXT = {
    Format.LFS_POINTER: r"version https://git-lfs",
    Format.HTML: r"(<[?!].*)?<(!doctype\s+html|html|head|body)\b",
    Format.XML: r"<[?!a-z]",
    Format.INDEX: r'\{.*"weight_map"',
    Format.JSON: r'\{\s*["}]|\[\s*["{\[]',
    Format.TEXT: r"\S",
}
_BY_MEMBER = {
    Format.TORCHSCRIPT: r"[^/]*/constants\.pkl",
    Format.EXPORTED: r"([^/]*/)?(archive_format|serialized_exported_program\.json)",
    Format.PYTORCH: r"[^/]*/data\.pkl",
    Format.KERAS: r"model\.weights\.h5",
    Format.NPZ: r"[^/]*\.npy",
}


def identify(path: str | os.PathLike[str]) -> Format | None:
    """None for a file that is empty, cannot be read, or has no format that is listed here."""
    if not os.path.isfile(path):
        return Format.FOLDER if os.path.isdir(path) else None
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        found = next((x for x, magic in _BY_MAGIC.items() if re.match(magic, head, re.S)), None)
        return _archive_format(path) if found is Format.ZIP else found or _text_format(head)
    return None


def _archive_format(path: str | os.PathLike[str]) -> Format | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError):
        return None
    found = (x for x, member in _BY_MEMBER.items() for name in names if re.fullmatch(member, name))
    return next(found, Format.ZIP)


def _text_format(head: bytes) -> Format | None:
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if is_wide else "utf-8-sig", "replace").lstrip()
    if re.search(r"[\0-\x08\x0e-\x1f]", text) or "\ufffd" in text[:4]:
        return None
    return next((x for x, start in _BY_TEXT.items() if re.match(start, text, re.S | re.I)), None)
