"""`DEBUG=2`: prints a line for each kernel and collective that runs, with its time and speed."""

from __future__ import annotations

import sys

from minitensor.base.counters import log
from minitensor.base.observers import Observer, Run, brief_names
from minitensor.helpers import colored
from minitensor.viz.output import short_location

_SLOW, _VERY_SLOW = 1e-3, 1e-2  # seconds


def _colored_on_terminal(text: str, color: str | None) -> str:
    return colored(text, color) if sys.stderr.isatty() else text


class DebugLog(Observer):
    def on_run(self, run: Run) -> None:
        launch, seconds = run.launch, max(run.seconds.values())
        urgency = "red" if seconds > _VERY_SLOW else "yellow" if seconds > _SLOW else None
        fields = [
            f"{brief_names(launch.devices):<12}",
            _colored_on_terminal(f"{launch.name:<52}", "cyan" if launch.kernels else "magenta"),
            _colored_on_terminal(f"{seconds * 1e6:9.1f} us", urgency),
            f"{launch.operations / seconds / 1e9:7.1f} GFLOP/s",
            f"{run.bytes / seconds / 1e9:7.1f} GB/s",
            *["(emulated)"] * run.is_emulated,
            *[f"{launch.sent} bytes sent"] * bool(launch.sent),
            _colored_on_terminal(short_location(launch.origin.where), "BLACK"),
        ]
        log(" ".join(fields))
