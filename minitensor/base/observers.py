"""Hooks through which `DEBUG`, `PROFILE` and `VIZ` follow each pass, compilation and kernel run.

The compiler calls every `Observer` whose setting is on; `viz/` defines them. While no such setting
is on, none of this runs.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minitensor.base.settings import Switch


def brief_names(devices: Sequence[str]) -> str:
    return ",".join(devices) if len(devices) <= 2 else f"{devices[0]}+{len(devices) - 1}"


class Run(NamedTuple):
    """One kernel or collective, run once."""

    launch: Any
    start: float  # by perf_counter
    seconds: Mapping[str, float]  # by device
    is_emulated: bool = False  # if so, the times say nothing of the device
    stream: str = ""  # work on two streams of a device may overlap

    @property
    def bytes(self) -> int:
        """Those that it has touched or copied. An exchange that is read in place copies none."""
        return int(self.launch.memory or self.launch.sent * bool(self.launch.commands))

    @property
    def lanes(self) -> dict[tuple[str, str], float]:
        """The seconds by device and stream. Without a stream, collectives get one of their own."""
        stream = self.stream or ("copy" if self.launch.sent else "compute")
        return {(device, stream): seconds for device, seconds in self.seconds.items()}


class Observer:
    """Is told what happens, from when its setting is switched on until it is off again."""

    def on_pass(self, name: str, root: Any, fired: Mapping[str, int]) -> None:
        """A pass is over. `fired` counts its rules."""

    def on_schedule(self, schedule: Any, linked: Any) -> None:
        """A plan is made, with a launch for each step. Those for other sizes share its steps."""

    def on_host_work(self, name: str, start: float, seconds: float) -> None:
        """The host has scheduled or compiled."""

    def on_start(self, launches: Sequence[Any], memory: Sequence[Any]) -> None:
        """Launches of one plan are about to run, on its inputs, outputs and arenas."""

    def on_run(self, run: Run) -> None: ...

    def close(self) -> None: ...


_makers: dict[Switch[Any], Callable[[Any], Observer]] = {}
_open: dict[Switch[Any], Observer] = {}


def register_observer(setting: Switch[Any], make: Callable[[Any], Observer]) -> None:
    """`make` gets the setting's value, when that is given or there is first something to tell."""
    _makers[setting] = make
    setting.on_change, setting.on_enter = functools.partial(_close, setting), observers
    observers()


def observers() -> list[Observer]:
    for setting, make in _makers.items():
        if setting in Switch.on and setting not in _open:
            _open[setting] = make(setting.value)
    return list(_open.values())


def observer_for(setting: Switch[Any]) -> Observer | None:
    observers()
    return _open.get(setting)


@contextlib.contextmanager
def without_observers() -> Iterator[None]:
    """For work that is not the user's program. Hold the runtime's lock: all threads see this."""
    before = set(Switch.on)
    Switch.on.clear()
    try:
        yield
    finally:
        Switch.on.update([setting for setting in before if setting.is_on])


def _close(setting: Switch[Any]) -> None:
    if (observer := _open.pop(setting, None)) is not None:
        observer.close()


@atexit.register
def _close_all() -> None:
    for setting in list(_open):
        _close(setting)


def drop_observers() -> None:
    """For a process whose parent, or whose rank 0, writes the files."""
    _open.clear()
    _makers.clear()


os.register_at_fork(after_in_child=drop_observers)
