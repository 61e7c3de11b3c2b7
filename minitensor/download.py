"""`fetch`: a file from a URL, downloaded once into the cache."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path

from minitensor.errors import MinitensorError
from minitensor.folders import cache_folder

_TIMEOUT_SECONDS = 30  # of silence from the server
_CHUNK_BYTES = 1 << 16


def cached_path(url: str, name: str | Path | None = None, subdir: str | None = None) -> Path:
    """Where `fetch` keeps a URL's contents."""
    return (
        cache_folder("downloads")
        / (subdir or "")
        / (name or hashlib.sha256(url.encode()).hexdigest())
    )


def fetch(url: str, name: str | Path | None = None, subdir: str | None = None) -> Path:
    """The path of the file at an http or https URL. A failed download leaves nothing behind."""
    path = cached_path(url, name, subdir)
    if path.is_file():
        return path
    if not url.startswith(("http://", "https://")):
        raise MinitensorError(f"fetch: {url!r} is not an http or https URL")
    import http.client
    import urllib.request

    from tqdm import tqdm

    temporary = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=path.parent)
        with (
            open(handle, "wb") as file,
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply,
        ):
            expected = getattr(reply, "length", None)
            with tqdm(
                desc=path.name, total=expected, unit="B", unit_scale=True, disable=None
            ) as bar:
                while chunk := reply.read(_CHUNK_BYTES):
                    bar.update(file.write(chunk))
            if expected is not None and file.tell() != expected:
                raise OSError(f"the connection closed after {file.tell()} of {expected} bytes")
        os.replace(temporary, path)
    except (OSError, http.client.HTTPException) as error:
        raise MinitensorError(f"fetch: cannot download {url}: {error}") from error
    finally:
        if temporary is not None:
            Path(temporary).unlink(missing_ok=True)
    return path
