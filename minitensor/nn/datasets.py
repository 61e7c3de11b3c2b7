"""MNIST, Fashion-MNIST and CIFAR-10, and batches from any arrays.

MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges. Fashion-MNIST is by Han Xiao,
Kashif Rasul and Roland Vollgraf, of Zalando Research. CIFAR-10 is by Alex Krizhevsky, Vinod Nair
and Geoffrey Hinton.
"""

from __future__ import annotations

import functools
import gzip
import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from minitensor.base.download import cached_path, fetch
from minitensor.base.formats import Format
from minitensor.errors import CheckpointError, MinitensorError, ShapeError
from minitensor.nn.readers import File, checking_file
from minitensor.tensor import Tensor

__all__ = ["batches", "cifar", "mnist"]

T = TypeVar("T")
Splits = tuple[Tensor, Tensor, Tensor, Tensor]

_URLS = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "fashion-mnist": "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "cifar-10": "https://www.cs.toronto.edu/~kriz/",
}
_SYSTEM = Path("/usr/share/datasets")  # where Debian's packages put them
_CHUNK_BYTES = 1 << 20
_CIFAR_PARTS = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
_CIFAR_RECORD = 1 + 3 * 32 * 32  # a label, then the image


def mnist(fashion: bool = False, root: File | None = None) -> Splits:
    """Training images and labels, then test images and labels, as uint8.

    Images have the shape (n, 1, 28, 28). The files, gzipped or not, are looked for in `root`, the
    cache and the system's copy before they are downloaded.
    """
    name = "fashion-mnist" if fashion else "mnist"

    def split(prefix: str) -> tuple[Tensor, Tensor]:
        images, labels = (
            _load(
                name,
                f"{prefix}-{kind}-idx{axes}-ubyte",
                root,
                functools.partial(_read_idx, axes=axes),
            )
            for kind, axes in (("images", 3), ("labels", 1))
        )
        if len(images) != len(labels):
            raise CheckpointError(f"{name}: {len(images)} images but {len(labels)} labels")
        return Tensor(images[:, None]), Tensor(labels)

    return (*split("train"), *split("t10k"))


def cifar(root: File | None = None) -> Splits:
    """CIFAR-10 in the order of `mnist`, with images of the shape (n, 3, 32, 32).

    `root` may hold the binary version's archive, gzipped or not, or the files from it.
    """
    folders = (
        [] if root is None else [Path(root).expanduser() / x for x in ("", "cifar-10-batches-bin")]
    )
    if (folder := next((x for x in folders if _existing([x], _CIFAR_PARTS[0])), None)) is not None:
        parts = [
            _read_cifar_part(_existing([folder], part) or folder / part) for part in _CIFAR_PARTS
        ]
    else:
        parts = _load("cifar-10", "cifar-10-binary.tar", root, _read_cifar_archive)

    def split(records: NDArray[Any]) -> tuple[Tensor, Tensor]:
        return Tensor(records[:, 1:].reshape(-1, 3, 32, 32)), Tensor(records[:, 0])

    return (*split(np.concatenate(parts[:-1])), *split(parts[-1]))


def batches(
    *arrays: Any, batch_size: int, shuffle: bool = False, seed: int = 0, start: int = 0
) -> Iterator[tuple[Tensor, ...]]:
    """One epoch: a tuple with the same rows of each array, memory map or tensor, batch by batch.

    The last batch may be smaller. The order depends on `seed` alone, so `start` resumes an epoch at
    that batch. Of a memory map, only a batch's rows are read.

    >>> [x.tolist() for (x,) in batches(np.arange(5), batch_size=2, start=1)]
    [[2, 3], [4]]
    """
    sources = [x._array() if isinstance(x, Tensor) else np.asanyarray(x) for x in arrays]
    lengths = [array.shape[:1] for array in sources]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ShapeError(f"batches: needs arrays of one length, got {[x.shape for x in sources]}")
    if batch_size < 1 or start < 0:
        raise ShapeError(f"batches: cannot start at batch {start} with batch_size={batch_size}")
    count = len(sources[0])
    order = np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)
    firsts = range(start * batch_size, count, batch_size)
    return (tuple(Tensor(x[order[at : at + batch_size]]) for x in sources) for at in firsts)


def _existing(folders: list[Path], file: str) -> Path | None:
    paths = (folder / (file + ending) for folder in folders for ending in (".gz", ""))
    return next((path for path in paths if path.is_file()), None)


def _load(name: str, file: str, root: File | None, read: Callable[[Path], T]) -> T:
    url = f"{_URLS[name]}{file}.gz"
    cached = cached_path(url, f"{file}.gz", name)
    folders = [*([] if root is None else [Path(root).expanduser()]), cached.parent, _SYSTEM / name]
    if (path := _existing(folders, file)) is not None:
        return read(path)
    try:
        return read(fetch(url, cached.name, name, allow_caching=False))
    except MinitensorError as error:
        cached.unlink(missing_ok=True)  # a proxy's error page must not stay in the cache
        package = ", or install Debian's dataset-fashion-mnist" if name == "fashion-mnist" else ""
        raise type(error)(f"{error}. Give the folder with {file}.gz as root{package}.") from error


def _opened(path: Path) -> Any:
    """By its contents, because browsers unpack files and keep their names."""
    with open(path, "rb") as file:
        return gzip.open(path) if file.read(2) == b"\x1f\x8b" else open(path, "rb")


def _read_idx(path: Path, axes: int) -> NDArray[Any]:
    """An IDX file: the bytes 0, 0, 8 and `axes`, each size in 32 big-endian bits, the data."""
    with checking_file(path, expected=[Format.GZIP]), _opened(path) as file:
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


def _cifar_records(file: Any) -> NDArray[Any]:
    data = file.read()
    if not data or len(data) % _CIFAR_RECORD:
        raise ValueError(f"it is cut off: {len(data)} bytes are no whole number of images")
    return np.frombuffer(data, np.uint8).reshape(-1, _CIFAR_RECORD)


def _read_cifar_part(path: Path) -> NDArray[Any]:
    with checking_file(path, expected=[Format.GZIP]), _opened(path) as file:
        return _cifar_records(file)


def _read_cifar_archive(path: Path) -> list[NDArray[Any]]:
    import tarfile  # slow to import

    expected = Format.GZIP, Format.TAR
    with (
        checking_file(path, tarfile.TarError, OverflowError, expected=expected),
        _opened(path) as file,
    ):
        # All of it, since gzip's checksum comes last. Nor can a header then ask for more memory.
        contents, parts = file.read(), {}
        with tarfile.open(fileobj=io.BytesIO(contents), mode="r:") as archive:
            for member in archive:
                if not 0 <= member.size <= len(contents):
                    raise ValueError(f"it is cut off or damaged: a file claims {member.size} bytes")
                name = member.name.rpartition("/")[2]
                if name in _CIFAR_PARTS and member.isfile() and not member.issparse():
                    parts[name] = _cifar_records(archive.extractfile(member))
        if missing := [name for name in _CIFAR_PARTS if name not in parts]:
            raise ValueError(f"it has no {missing[0]}")
        return [parts[name] for name in _CIFAR_PARTS]
