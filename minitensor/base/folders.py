"""The cache folder, where files stay between runs, and atomic writes of files."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from minitensor.base.settings import MINITENSOR_CACHE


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
    """
    path = path.resolve()  # a link keeps pointing at the file
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    temporary = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.partial")
    temporary.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        if durable:
            with open(temporary, "rb") as file:
                os.fsync(file.fileno())
        temporary.chmod(mode)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
