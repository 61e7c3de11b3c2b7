"""Debugging and profiling output: the observers behind `DEBUG=2`, `PROFILE` and `VIZ`."""

from pkgutil import resolve_name

from minitensor.base.observers import register_observer
from minitensor.base.settings import DEBUG, PROFILE, VIZ
from minitensor.viz.debug import DebugLog

__all__: list[str] = []

register_observer(DEBUG, lambda level: DebugLog())
register_observer(PROFILE, lambda path: resolve_name("minitensor.viz.profile:Profiler")(path))
register_observer(VIZ, lambda path: resolve_name("minitensor.viz.page:VizPage")(path))
