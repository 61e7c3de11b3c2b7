"""The disk cache of executables and compiled kernels.

An entry that is damaged, or from another version of minitensor, is only ever a miss.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import itertools
import os
from pathlib import Path

from minitensor.base.folders import atomic_write, cache_folder
from minitensor.base.settings import MINITENSOR_CACHE_MB

_WRITES_PER_TRIM = 256
_writes = itertools.count()


@functools.cache
def _version() -> bytes:
    """A hash of the code that makes plans and kernels, so that no other version's are used."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(package.glob("**/*.py")):  # a composite may be defined in any of them
        digest.update(path.read_bytes())
    return digest.digest()


def _private_folder(name: str) -> Path | None:
    """The cache holds code that we run, so nobody else may be able to write there."""
    folder = cache_folder(name)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def claim_folder(name: str) -> Path | None:
    """A folder in the cache that no other process gets while this one lives.

    It is the first that is not locked, so a later process finds what this one has left there.
    """
    if (parent := _private_folder(name)) is None:
        return None
    for number in itertools.count():
        try:
            with open(parent / f"{number}.lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder := parent / str(number)).mkdir(exist_ok=True)
                os.dup(lock.fileno())  # never closed: it holds the lock
            return folder
        except BlockingIOError:
            continue
        except OSError:
            break
    return None


def _path(key: str) -> Path | None:
    folder = _private_folder("kernels")
    return folder and folder / hashlib.sha256(_version() + key.encode()).hexdigest()


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def get(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if (path := _path(key)) is not None:
            entry = path.read_bytes()
            if entry[:32] == _checksum(path, entry[32:]):  # loading a damaged object would crash
                with contextlib.suppress(OSError):
                    os.utime(path)
                return entry[32:]
    return None


def put(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        if (path := _path(key)) is not None:
            with atomic_write(path, durable=False) as temporary:
                temporary.write_bytes(_checksum(path, data) + data)
            if next(_writes) % _WRITES_PER_TRIM == 0:
                trim(path.parent)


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
