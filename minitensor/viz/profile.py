"""`PROFILE`: writes a Chrome trace, which Perfetto opens, and prints where the time went.

It prints the costliest kernels, and then the tree of the user's calls that asked for the work.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from minitensor.base.counters import GlobalCounters, log
from minitensor.base.observers import Observer, Run
from minitensor.viz.output import Report, short_location, source_text

_MOST_EVENTS = 300_000  # about 100 MB. The tables go on counting
_TABLE_ROWS = 15
_TREE_ROWS = 30
_LONGEST_SOURCE = 70
_HOST = "compiler"
_DEVICES, _CALLS = 1, 2  # the trace's "processes"


@dataclass
class _Call:
    """A line of the user's, with the time of all that it and the lines it called asked for."""

    seconds: float = 0.0
    inner: dict[str, _Call] = field(default_factory=lambda: defaultdict(_Call))

    def add(self, stack: Sequence[str], seconds: float) -> None:
        call = self
        for place in stack:
            call = call.inner[place]
            call.seconds += seconds

    def rows(self) -> Iterator[tuple[int, str, float]]:
        """Each line's depth, place and seconds, after its caller and the costliest first."""
        pending = [(-1, "", self)]
        while pending:
            depth, place, call = pending.pop()
            if place:
                yield depth, place, call.seconds
            inner = sorted(call.inner.items(), key=lambda item: item[1].seconds)
            pending += ((depth + 1, *item) for item in inner)


class Profiler(Observer):
    def __init__(self, setting: object) -> None:
        self._report = Report(setting, "minitensor_profile.json")
        self._start = time.perf_counter()
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[str, int] = {}
        self._memory: dict[str, int] = {}
        self._totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0, 0, 0])
        self._calls = _Call()
        self._open: list[str] = []  # the calls whose slices have not ended
        self._end = self._start  # of the latest run
        self._host_seconds = 0.0

    def _add(self, name: str, phase: str, start: float, pid: int = _DEVICES, **fields: Any) -> None:
        if len(self._events) < _MOST_EVENTS:
            at = round((start - self._start) * 1e6, 3)
            self._events.append({"name": name, "ph": phase, "ts": at, "pid": pid, **fields})

    def _slice(self, track: str, name: str, start: float, seconds: float, **details: Any) -> None:
        number = self._tracks.setdefault(track, len(self._tracks) + 1)
        self._add(name, "X", start, tid=number, dur=round(seconds * 1e6, 3), args=details)

    def _enter(self, stack: Sequence[str], start: float) -> None:
        """Ends and begins slices so that those of `stack` are open, which draws a flame chart."""
        while self._open != list(stack[: len(self._open)]):
            self._add(short_location(self._open.pop()), "E", self._end, _CALLS, tid=0, args={})
        for place in stack[len(self._open) :]:
            self._open.append(place)
            name = f"{short_location(place)}  {source_text(place)}".strip()
            self._add(name, "B", max(start, self._end), _CALLS, tid=0, args={})

    def on_host_work(self, name: str, start: float, seconds: float) -> None:
        self._slice(_HOST, name, start, seconds)
        self._host_seconds += seconds

    def on_start(self, launches: Sequence[Any], memory: Sequence[Any]) -> None:
        self._enter((), self._end)

    def on_run(self, run: Run) -> None:
        launch, origin, longest = run.launch, run.launch.origin, max(run.seconds.values())
        size, name = run.bytes, launch.name + " (emulated)" * run.is_emulated
        place, stack = short_location(origin.where), [*map(short_location, origin.stack)]
        details = {"line": place, "stack": stack, "operations": launch.operations, "bytes": size}
        for device, seconds in run.seconds.items():
            self._slice(f"{device} {run.stream}".strip(), name, run.start, seconds, **details)
        self._enter(origin.stack, run.start)
        self._end = max(self._end, run.start + longest)
        for device, used in GlobalCounters.mem_used_per_device.copy().items():
            if used != self._memory.get(device, 0):
                self._memory[device] = used
                self._add(f"memory of {device}", "C", run.start, args={"bytes": used})
        called_from = [f"from {short_location(caller)}" for caller in origin.callers[-1:]]
        totals = self._totals[name, " ".join([place, *called_from])]
        for at, more in enumerate((longest, 1, launch.operations, size)):
            totals[at] += more
        self._calls.add(origin.stack, longest)

    def _print_tables(self) -> None:
        whole = sum(totals[0] for totals in self._totals.values())
        log(f"{'ms':>10} {'share':>6} {'runs':>7} {'GFLOP/s':>8} {'GB/s':>7}  kernel or collective")
        costliest = sorted(self._totals.items(), key=lambda item: -item[1][0])[:_TABLE_ROWS]
        for (name, place), (seconds, runs, operations, size) in costliest:
            log(
                f"{seconds * 1e3:10.2f} {seconds / whole:6.1%} {runs:7} "
                f"{operations / seconds / 1e9:8.1f} {size / seconds / 1e9:7.1f}  {name}  {place}"
            )
        log(f"{whole * 1e3:10.2f} in all, and {self._host_seconds * 1e3:.0f} ms of compiling")

        log(f"\n{'ms':>10} {'share':>6}  call stack")
        rows = list(self._calls.rows())
        least = min(sorted((row[2] for row in rows), reverse=True)[:_TREE_ROWS], default=0)
        for depth, place, seconds in (row for row in rows if row[2] >= least):
            line = f"{'  ' * depth}{short_location(place)}  {source_text(place)[:_LONGEST_SOURCE]}"
            log(f"{seconds * 1e3:10.2f} {seconds / whole:6.1%}  {line.rstrip()}")

    def close(self) -> None:
        self._enter((), self._end)
        if self._totals:
            self._print_tables()
        names = [
            {"name": "thread_name", "pid": _DEVICES, "tid": number, "args": {"name": track}}
            for track, number in self._tracks.items()
        ]
        for pid, name in ((_DEVICES, "minitensor"), (_CALLS, "call stack")):
            names.append({"name": "process_name", "pid": pid, "args": {"name": name}})
        events = [*({**event, "ph": "M"} for event in names), *self._events]
        is_cut = len(self._events) >= _MOST_EVENTS
        what = f"the trace of the first {_MOST_EVENTS:,} events" if is_cut else "the trace"
        self._report.save(json.dumps({"traceEvents": events}), what, is_empty=not self._events)
