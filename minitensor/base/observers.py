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


class Observer:
    """Is told what happens, from when its setting is switched on until it is off again."""

    def on_pass(self, name: str, root: Any, fired: Mapping[str, int]) -> None:
        """A pass is over. `fired` counts its rules."""

    def on_schedule(self, launches: Sequence[Any], sources: Callable[[int], str]) -> None:
        """The passes since the last plan have made these. `sources` gives each one's code."""

    def on_host_work(self, name: str, start: float, seconds: float) -> None:
        """The host has scheduled or compiled."""

    def on_run(self, run: Run) -> None: ...

    def close(self) -> None: ...


_makers: dict[Switch[Any], Callable[[Any], Observer]] = {}
_open: dict[Switch[Any], Observer] = {}


def register_observer(setting: Switch[Any], make: Callable[[Any], Observer]) -> None:
    """`make` gets the setting's value, when there is first something to tell."""
    _makers[setting] = make
    setting.on_change = functools.partial(_close, setting)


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


# The files are the parent's to write.
os.register_at_fork(after_in_child=_open.clear)
os.register_at_fork(after_in_child=_makers.clear)
