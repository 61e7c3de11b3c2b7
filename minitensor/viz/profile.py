"""`PROFILE`: writes a Chrome trace, which Perfetto opens, and a table of the costliest work."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from typing import Any

from minitensor.base.counters import GlobalCounters, log
from minitensor.base.observers import Observer, Run
from minitensor.viz.output import path_for, save, short_location

_MOST_EVENTS = 300_000  # about 70 MB. The table goes on counting
_TABLE_ROWS = 15
_HOST = "compiler"


class Profiler(Observer):
    def __init__(self, setting: object) -> None:
        self._path, self._start = path_for(setting, "minitensor_profile.json"), time.perf_counter()
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[str, int] = {}
        self._memory: dict[str, int] = {}
        self._totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0, 0, 0])
        self._host_seconds = 0.0

    def _add(self, name: str, phase: str, start: float, **fields: Any) -> None:
        if len(self._events) < _MOST_EVENTS:
            at = round((start - self._start) * 1e6, 3)
            self._events.append({"name": name, "ph": phase, "ts": at, "pid": 1, **fields})

    def _slice(self, track: str, name: str, start: float, seconds: float, **details: Any) -> None:
        number = self._tracks.setdefault(track, len(self._tracks) + 1)
        self._add(name, "X", start, tid=number, dur=round(seconds * 1e6, 3), args=details)

    def on_host_work(self, name: str, start: float, seconds: float) -> None:
        self._slice(_HOST, name, start, seconds)
        self._host_seconds += seconds

    def on_run(self, run: Run) -> None:
        launch, place = run.launch, short_location(run.launch.place)
        size, name = launch.sent or launch.memory, launch.name + " (emulated)" * run.is_emulated
        for device, seconds in run.seconds.items():
            self._slice(
                device,
                name,
                run.start,
                seconds,
                line=place,
                operations=launch.operations,
                bytes=size,
            )
        for device, used in GlobalCounters.mem_used_per_device.copy().items():
            if used != self._memory.get(device, 0):
                self._memory[device] = used
                self._add(f"memory of {device}", "C", run.start, args={"bytes": used})
        totals = self._totals[name, place]
        for at, more in enumerate((max(run.seconds.values()), 1, launch.operations, size)):
            totals[at] += more

    def close(self) -> None:
        whole = sum(totals[0] for totals in self._totals.values())
        log(f"{'ms':>10} {'share':>6} {'runs':>7} {'GFLOP/s':>8} {'GB/s':>7}  kernel or collective")
        costliest = sorted(self._totals.items(), key=lambda item: -item[1][0])[:_TABLE_ROWS]
        for (name, place), (seconds, runs, operations, size) in costliest:
            log(
                f"{seconds * 1e3:10.2f} {seconds / whole:6.1%} {runs:7} "
                f"{operations / seconds / 1e9:8.1f} {size / seconds / 1e9:7.1f}  {name}  {place}"
            )
        log(f"{whole * 1e3:10.2f} in all, and {self._host_seconds * 1e3:.0f} ms of compiling")

        names = [
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": number, "args": {"name": track}}
            for track, number in self._tracks.items()
        ]
        names.append({"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "minitensor"}})
        is_cut = len(self._events) >= _MOST_EVENTS
        what = f"the trace of the first {_MOST_EVENTS:,} events" if is_cut else "the trace"
        save(self._path, json.dumps({"traceEvents": names + self._events}), what)
