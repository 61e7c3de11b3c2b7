"""Debugging and profiling output: the observers behind `DEBUG=2`, `PROFILE` and `VIZ`."""

from minitensor.base.observers import register_observer
from minitensor.base.settings import DEBUG, PROFILE, VIZ
from minitensor.viz.debug import DebugLog
from minitensor.viz.page import VizPage
from minitensor.viz.profile import Profiler

__all__: list[str] = []

register_observer(DEBUG, lambda level: DebugLog())
register_observer(PROFILE, Profiler)
register_observer(VIZ, VizPage)
