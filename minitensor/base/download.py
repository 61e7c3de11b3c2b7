"""`fetch`: a file from a URL, downloaded once into the cache.

A file is stored under the hash of its URL, or under the name that the caller gives. In that case
a hidden file beside it records which URL it came from, so that no other URL gets its contents.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import hashlib
import re
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING

from minitensor.base.folders import atomic_write, cache_folder
from minitensor.base.formats import Format, identify
from minitensor.errors import CheckpointError, MinitensorError

if TYPE_CHECKING:
    import httpx2

_TIMEOUT_SECONDS = 30  # of silence from the server
# The caller's headers that follow a redirect to another origin. Any other may be a credential.
_PUBLIC_HEADERS = {"accept", "accept-encoding", "accept-language", "range", "user-agent"}
# Values of Content-Encoding that servers send with contents that are not encoded.
_NOT_ENCODINGS = {"", "identity", "none", "binary", "utf-8", "aws-chunked"}
# Under these endings, a web page or a Git LFS pointer has been sent in place of the file.
_DATA_ENDING = re.compile(
    r"\.(safetensors|pth?|bin|ckpt|gguf|onnx|h5|pkl|model|np[yz]|t?gz|bz2|xz|zst|tar|zip|parquet"
    r"|jsonl?|[ct]sv|txt|png|jpe?g|wav)$",
    re.IGNORECASE,
)


def cached_path(url: str, name: str | Path | None = None, subdir: str | None = None) -> Path:
    """Slices `fetch` keeps a URL's contents, unless another URL has that name already."""
    return cache_folder("downloads") / (subdir or "") / (name or _hash(url))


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
    `gunzip`. The download fails after 30 seconds in which the server sends nothing. `headers` that
    may be credentials go only to the URL's own origin. If another URL has `name` already, the file
    goes into a subfolder; with an absolute `name` or no `allow_caching` it replaces the other.
    """
    if "://" not in str(url) and Path(url).is_file():
        return Path(url)
    shown = re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", str(url))  # without passwords and signatures
    if not str(url).startswith(("http://", "https://")):
        raise MinitensorError(f"fetch: {shown!r} is neither a file nor an http or https URL")
    headers = {key.lower(): value for key, value in (headers or {}).items()}
    source = f"{url} {headers['range']}" if "range" in headers else url
    is_data = any(_DATA_ENDING.search(str(x)) for x in (shown, name))
    path = cached_path(source, name, subdir)
    path = path.with_name(f"{path.name}.gunzip") if gunzip else path
    may_replace = not allow_caching or Path(name or "").is_absolute()
    try:
        places = [path, path.parent / _hash(source)[:16] / path.name] if name else [path]
        for place in places if allow_caching else ():
            is_whole = place.is_file() and not _fault(place, sha256, is_data)
            if is_whole and (not name or _claim(place, source) or sha256):
                return place
        for place in places:
            if name and not may_replace and _is_taken(place, source):
                continue
            place.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(_NameTaken), atomic_write(place) as temporary:
                _download(url, headers, temporary, gunzip, shown.rpartition("/")[2])
                if fault := _fault(temporary, sha256, is_data):
                    raise CheckpointError(f"fetch: cannot download {shown}: {fault}")
                if may_replace and _is_taken(place, source):
                    place.resolve().unlink(missing_ok=True)  # first, in case this process is killed
                    _record_of(place).unlink(missing_ok=True)
                if name and not _claim(place, source):
                    raise _NameTaken
                return place
        raise OSError(f"another download has taken {path}")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise MinitensorError(f"fetch: cannot download {shown}: {error}") from error


class _NameTaken(Exception):
    """Another URL was stored under the name while this one was being downloaded."""


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _record_of(path: Path) -> Path:
    return path.with_name(f".{_hash(path.name)[:16]}.source")


def _is_taken(path: Path, source: str) -> bool:
    """Whether `path` is recorded as another URL's."""
    try:
        return _record_of(path).read_bytes() != _hash(source).encode()
    except (FileNotFoundError, NotADirectoryError):
        return False


def _claim(path: Path, source: str) -> bool:
    """Whether `path` is this URL's. A file with no record belongs to the first URL that asks."""
    # The record may exist, or the cache may be read-only.
    with contextlib.suppress(OSError), open(_record_of(path), "x") as record:
        record.write(_hash(source))
    return not _is_taken(path, source)


def _fault(path: Path, sha256: str | None, is_data: bool) -> str | None:
    """Why these contents are not the file that was asked for. A given hash alone decides that."""
    if sha256 is not None:
        with open(path, "rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        return None if found == sha256.lower() else f"its SHA-256 is {found}, not {sha256}"
    if not path.stat().st_size:
        return "the answer is empty. If the file is meant to be, give its sha256"
    if is_data and (kind := identify(path)) in (Format.HTML, Format.LFS_POINTER):
        return f"the answer is {kind.value}. If that is the file, give its sha256"
    return None


def _download(url: str, headers: dict[str, str], path: Path, gunzip: bool, label: str) -> None:
    with open(path, "wb") as file:
        if not gunzip:
            _get(url, headers, file, label)
            return
        with tempfile.TemporaryFile(dir=path.parent) as packed:
            encodings = _get(url, headers, packed, label)
            packed.seek(0)
            # Some servers declare a .gz file as an encoding, which has then been undone.
            is_unpacked = "gzip" in encodings and packed.read(2) != b"\x1f\x8b"
            packed.seek(0)
            with packed if is_unpacked else gzip.open(packed) as contents:
                shutil.copyfileobj(contents, file)


def _get(url: str, headers: dict[str, str], file: IO[bytes], label: str) -> list[str]:
    """Writes the answer's contents, and returns the encodings that it undid. It raises OSError."""
    import httpx2

    try:
        confine = functools.partial(_confine, headers, httpx2.URL(url))
        with httpx2.Client(timeout=_TIMEOUT_SECONDS, event_hooks={"request": [confine]}) as client:
            # Unencoded, a file has a known length, and a .gz file is not packed twice.
            asked = {"accept-encoding": "identity", **headers}
            with client.stream("GET", url, headers=asked, follow_redirects=True) as answer:
                if answer.status_code not in ((200, 206) if "range" in headers else (200,)):
                    status = f"{answer.status_code} {answer.reason_phrase}"
                    raise OSError(f"the server answered {status}")
                encodings = _encodings(answer, client.headers["accept-encoding"].split(", "))
                _copy(answer, file, label)
                return encodings
    except httpx2.LocalProtocolError:  # its message would show the header's value
        raise OSError("a header has a character that HTTP forbids, such as a line break") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ImportError) as error:  # the last: a SOCKS proxy
        raise OSError(str(error)) from error


def _confine(headers: dict[str, str], home: httpx2.URL, request: httpx2.Request) -> None:
    """Gives a request the caller's headers only at their origin, or at its upgrade to https."""
    url = request.url
    if (url.host, url.port) == (home.host, home.port) and url.scheme in (home.scheme, "https"):
        request.headers.update(headers)
    else:
        for key in headers.keys() - _PUBLIC_HEADERS - {"host"}:  # the library sets the new host
            request.headers.pop(key, None)


def _encodings(answer: httpx2.Response, supported: list[str]) -> list[str]:
    """The library would pass an encoding that it does not know as if there were none."""
    declared = answer.headers.get_list("content-encoding", split_commas=True)
    encodings = [x.lower().removeprefix("x-") for x in declared if x.lower() not in _NOT_ENCODINGS]
    if unknown := [x for x in encodings if x not in supported]:
        raise OSError(f"the answer has the content encoding {unknown[0]!r}, which cannot be undone")
    answer.headers["content-encoding"] = ", ".join(encodings)
    return encodings


def _copy(answer: httpx2.Response, file: IO[bytes], label: str) -> None:
    import httpx2
    from tqdm import tqdm

    length = int(answer.headers.get("content-length", 0)) or None
    with tqdm(desc=label, total=length, unit="B", unit_scale=True) as bar:
        try:
            for chunk in answer.iter_bytes():
                file.write(chunk)
                bar.update(answer.num_bytes_downloaded - bar.n)
        except httpx2.RemoteProtocolError as error:
            count = f"{answer.num_bytes_downloaded}" + (f" of {length}" if length else "")
            raise OSError(f"the answer broke off after {count} bytes") from error
