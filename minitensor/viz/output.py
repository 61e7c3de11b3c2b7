"""What the observers share for their output: short source locations, and writing a report file."""

from __future__ import annotations

import os
from pathlib import Path

from minitensor.base.counters import log
from minitensor.base.folders import atomic_write


def short_location(place: str) -> str:
    """A file and line, from the working folder if it lies there."""
    return place.removeprefix(os.getcwd() + os.sep)


def path_for(setting: object, default: str) -> Path:
    name = default if str(setting).lower() in ("1", "true", "yes", "on") else str(setting)
    return Path(name).expanduser().absolute()


def save(path: Path, text: str, what: str) -> None:
    """This may run at exit, where an exception would only hide the program's own result."""
    try:
        with atomic_write(path, durable=False) as temporary:
            temporary.write_text(text, encoding="utf-8")
    except OSError as error:
        log(f"cannot write {what} to {path}: {error.strerror}")
    else:
        log(f"{what} is in {short_location(str(path))}")
