"""`fetch`: a file from a URL, downloaded once into the cache."""

from __future__ import annotations

import gzip
import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from minitensor.base.folders import atomic_write, cache_folder
from minitensor.errors import MinitensorError

_TIMEOUT_SECONDS = 30  # of silence from the server
_CHUNK_BYTES = 1 << 16


def cached_path(url: str, name: str | Path | None = None, subdir: str | None = None) -> Path:
    """Where `fetch` keeps a URL's contents."""
    return (
        cache_folder("downloads")
        / (subdir or "")
        / (name or hashlib.sha256(url.encode()).hexdigest())
    )


def fetch(
    url: str,
    name: str | Path | None = None,
    subdir: str | None = None,
    gunzip: bool = False,
    allow_caching: bool = True,
    headers: Mapping[str, str] | None = None,
    sha256: str | None = None,
) -> Path:
    """The path of the file at an http or https URL. A failed download leaves nothing behind.

    A local path is returned as it is. `sha256` is that of the file as it is stored, so after
    `gunzip`. The download fails after 30 seconds in which the server sends nothing.
    """
    if "://" not in str(url) and Path(url).is_file():
        return Path(url)
    if not str(url).startswith(("http://", "https://")):
        raise MinitensorError(f"fetch: {url!r} is neither a file nor an http or https URL")
    path = cached_path(url, name, subdir)
    path = path.with_name(f"{path.name}.gunzip") if gunzip else path
    if allow_caching and path.is_file() and _matches(path, sha256):
        return path
    import http.client

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            with open(temporary, "wb") as file:
                _download(url, dict(headers or {}), file, gunzip)
            if not _matches(temporary, sha256):
                raise OSError(f"its SHA-256 is not {sha256}")
    except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException) as error:
        raise MinitensorError(f"fetch: cannot download {url}: {error}") from error
    return path


def _matches(path: Path, sha256: str | None) -> bool:
    with open(path, "rb") as file:
        return sha256 is None or hashlib.file_digest(file, "sha256").hexdigest() == sha256.lower()


def _download(url: str, headers: dict[str, str], file: BinaryIO, gunzip: bool) -> None:
    import urllib.request

    from tqdm import tqdm

    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
        expected, source = reply.length, gzip.GzipFile(fileobj=reply) if gunzip else reply
        total = None if gunzip else expected
        with tqdm(desc=url.rpartition("/")[2], total=total, unit="B", unit_scale=True) as bar:
            while chunk := source.read(_CHUNK_BYTES):
                bar.update(file.write(chunk))
        if reply.length:
            raise OSError(
                f"the connection closed after {expected - reply.length} of {expected} bytes"
            )
