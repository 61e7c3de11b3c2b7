"""The disk cache of compiled code. Whatever is wrong with it, the worst result is a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from minitensor.config import MINITENSOR_CACHE_MB
from minitensor.folders import cache_folder, replacing

_WRITES_PER_TRIM = 256
_writes = itertools.count()


@functools.cache
def _version() -> bytes:
    """A hash of the code that makes kernels, so that no other version's are used."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for pattern in ("dtype.py", "uop/*.py", "codegen/*.py", "runtime/*.py", "engine/programs.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.digest()


def _private_folder() -> Path | None:
    """The cache holds code that we run, so nobody else may be able to write there."""
    folder = cache_folder("kernels")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def remember(key: object, make: Callable[[], bytes]) -> bytes:
    """The bytes stored under `repr(key)`, which `make` supplies on a miss."""
    folder = _private_folder()
    if folder is None:
        return make()
    name = hashlib.sha256(_version() + repr(key).encode()).hexdigest()

    def checksum(data: bytes) -> bytes:
        return hashlib.sha256(name.encode() + data).digest()

    with contextlib.suppress(OSError):
        entry = (folder / name).read_bytes()
        if entry[:32] == checksum(entry[32:]):  # loading a damaged object would crash
            with contextlib.suppress(OSError):
                os.utime(folder / name)
            return entry[32:]
    data = make()
    with contextlib.suppress(OSError):
        with replacing(folder / name, durable=False) as temporary:
            temporary.write_bytes(checksum(data) + data)
        if next(_writes) % _WRITES_PER_TRIM == 0:
            trim(folder)
    return data


def trim(folder: Path) -> None:
    """Removes the entries that were used longest ago until the rest fit the limit."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process was faster
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - (MINITENSOR_CACHE_MB.value << 20)
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        excess -= size
        Path(path).unlink(missing_ok=True)
