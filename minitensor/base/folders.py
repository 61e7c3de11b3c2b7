"""The cache folder, where files stay between runs, and atomic writes of files."""

import contextlib
import errno
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from minitensor.base import system
from minitensor.base.settings import MINITENSOR_CACHE

# A file that is being written: the start of its name, who writes it, and a random number.
_PARTIAL = re.compile(r"\..*?(\.(?P<machine>\w{8})-(?P<pid>\d{1,9}))?\.[0-9a-f]{12}\.partial", re.S)
_IDLE_SECONDS = 3600  # without a write, after which such a file counts as abandoned


def cache_folder(name: str) -> Path:
    """The folder `name` in the user's cache. It may not exist yet."""
    if MINITENSOR_CACHE.value:
        return Path(MINITENSOR_CACHE.value).expanduser() / name
    import platformdirs

    return platformdirs.user_cache_path("minitensor") / name


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds.

    With `durable`, the data is on the disk before it does, so that a power cut leaves a whole file.
    What killed writers have left in the folder is then removed first, which also makes room.
    """
    path = path.resolve()  # a link keeps pointing at the file
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    if durable:
        _remove_abandoned(path.parent)
    start = os.fsencode(path.name)[:64].decode(errors="ignore")  # a name's limit is in bytes
    temporary = path.with_name(f".{start}.{_machine()}-{os.getpid()}.{os.urandom(6).hex()}.partial")
    temporary.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        if durable:
            with open(temporary, "rb") as file:
                system.flush_to_disk(file.fileno())
        temporary.chmod(mode)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _machine() -> str:
    """The same for processes that see each other's ids: those of one host and one container."""
    name = os.uname().nodename + system.process_namespace()
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # sends nothing
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def _remove_abandoned(folder: Path) -> None:
    """A writer on another machine cannot be asked whether it lives, so there the age decides."""
    with contextlib.suppress(OSError):
        for found in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):  # it is someone else's, or has just gone
                path = folder / found.string
                is_idle = time.time() - path.lstat().st_mtime > _IDLE_SECONDS
                if is_idle or (found["machine"] == _machine() and _has_ended(int(found["pid"]))):
                    path.unlink()
