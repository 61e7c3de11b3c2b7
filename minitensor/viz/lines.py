"""`DEBUG=2`: a line for each kernel and collective. Also what the other observers share with it."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from minitensor.base.counters import log
from minitensor.base.folders import replacing
from minitensor.base.observers import Observer, Run, brief_names
from minitensor.helpers import colored

_SLOW, _VERY_SLOW = 1e-3, 1e-2  # seconds


def short(place: str) -> str:
    """A file and line, from the working folder if it lies there."""
    return place.removeprefix(os.getcwd() + os.sep)


def path_for(setting: object, default: str) -> Path:
    name = default if str(setting).lower() in ("1", "true", "yes", "on") else str(setting)
    return Path(name).expanduser().absolute()


def save(path: Path, text: str, what: str) -> None:
    """This may run at exit, where an exception would only hide the program's own result."""
    try:
        with replacing(path, durable=False) as temporary:
            temporary.write_text(text, encoding="utf-8")
    except OSError as error:
        log(f"cannot write {what} to {path}: {error.strerror}")
    else:
        log(f"{what} is in {short(str(path))}")


def _tinted(text: str, color: str | None) -> str:
    return colored(text, color) if sys.stderr.isatty() else text


class Lines(Observer):
    def ran(self, run: Run) -> None:
        launch, seconds = run.launch, max(run.seconds.values())
        urgency = "red" if seconds > _VERY_SLOW else "yellow" if seconds > _SLOW else None
        fields = [
            f"{brief_names(launch.devices):<12}",
            _tinted(f"{launch.name:<52}", "cyan" if launch.kernels else "magenta"),
            _tinted(f"{seconds * 1e6:9.1f} us", urgency),
            f"{launch.operations / seconds / 1e9:7.1f} GFLOP/s",
            f"{(launch.sent or launch.memory) / seconds / 1e9:7.1f} GB/s",
            *["(emulated)"] * run.is_emulated,
            *[f"{launch.sent} bytes sent"] * (not launch.kernels),
            _tinted(short(launch.place), "BLACK"),
        ]
        log(" ".join(fields))
