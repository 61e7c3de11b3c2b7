"""MNIST and Fashion-MNIST.

MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges. Fashion-MNIST is by Han Xiao,
Kashif Rasul and Roland Vollgraf, of Zalando Research.
"""

from __future__ import annotations

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitensor.download import cached_path, fetch
from minitensor.errors import CheckpointError, MinitensorError
from minitensor.tensor import Tensor

_URLS = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "fashion-mnist": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
}
_SYSTEM = Path("/usr/share/datasets")  # where Debian's packages put them
_CHUNK_BYTES = 1 << 20


def mnist(
    fashion: bool = False, root: str | Path | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then test images and labels, as uint8.

    Images have the shape (n, 1, 28, 28). The files, gzipped or not, are looked for in `root`, the
    cache and the system's copy before they are downloaded.
    """
    name = "fashion-mnist" if fashion else "mnist"
    tensors = []
    for split in ("train", "t10k"):
        images = _load(name, f"{split}-images-idx3-ubyte", 3, root)
        labels = _load(name, f"{split}-labels-idx1-ubyte", 1, root)
        if len(images) != len(labels):
            raise CheckpointError(f"{name}: {len(images)} images but {len(labels)} labels")
        tensors += [Tensor(images[:, None]), Tensor(labels)]
    return tensors[0], tensors[1], tensors[2], tensors[3]


def _load(name: str, file: str, axes: int, root: str | Path | None) -> NDArray[Any]:
    url = f"{_URLS[name]}{file}.gz"
    cached = cached_path(url, f"{file}.gz", name)
    folders = [*([] if root is None else [Path(root).expanduser()]), cached.parent, _SYSTEM / name]
    paths = (folder / (file + ending) for folder in folders for ending in (".gz", ""))
    if (path := next((path for path in paths if path.is_file()), None)) is not None:
        return _read_idx(path, axes)
    try:
        return _read_idx(fetch(url, cached.name, name), axes)
    except MinitensorError as error:
        cached.unlink(missing_ok=True)  # a proxy's error page must not stay in the cache
        package = ", or install Debian's dataset-fashion-mnist" if name == "fashion-mnist" else ""
        raise type(error)(f"{error}. Give the folder with {file}.gz as root{package}.") from error


def _read_idx(path: Path, axes: int) -> NDArray[Any]:
    """An IDX file: the bytes 0, 0, 8 and `axes`, each size in 32 big-endian bits, the data."""
    try:
        with open(path, "rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * axes)
            if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
                raise ValueError(f"it is not an IDX file of bytes with {axes} axes")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            # In chunks, so that a header that lies costs no more memory than the file has data.
            data, size = bytearray(), math.prod(shape)
            while len(data) <= size and (chunk := file.read(_CHUNK_BYTES)):
                data += chunk
            if len(data) != size:
                raise ValueError(f"its header promises {size} bytes, which is not what follows")
            return np.frombuffer(data, np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
