"""What the observers share for their output: the user's lines, and writing a report file."""

from __future__ import annotations

import linecache
import os
from pathlib import Path

from minitensor.base.counters import log
from minitensor.base.folders import atomic_write


def short_location(place: str) -> str:
    """A file and line, from the working folder if it lies there."""
    try:
        return place.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:  # as at the exit of a script that has worked in a temporary folder
        return place


def source_text(place: str) -> str:
    """What stands on a line. Empty for a label, or if there is no such file."""
    file, _, line = place.rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdecimal() else ""


class Report:
    """The file that a setting such as `VIZ=1` or `VIZ=step.html` asks for."""

    def __init__(self, setting: object, default: str) -> None:
        name = default if str(setting).lower() in ("1", "true", "yes", "on") else str(setting)
        self._path = Path(name).expanduser().absolute()
        self._found = self._version()

    def _version(self) -> int | None:
        return self._path.stat().st_mtime_ns if os.path.exists(self._path) else None

    def save(self, text: str, what: str, is_empty: bool = False) -> None:
        """This may run at exit, where an exception would only hide the program's own result.

        An empty report replaces an old one, but not one that a child process has just written.
        """
        if is_empty and self._version() != self._found:
            return
        try:
            with atomic_write(self._path, durable=False) as temporary:
                temporary.write_text(text, encoding="utf-8")
        except OSError as error:
            log(f"cannot write {what} to {self._path}: {error.strerror}")
        else:
            remark = "nothing was computed; " * is_empty
            log(f"{remark}{what} is in {short_location(str(self._path))}")
