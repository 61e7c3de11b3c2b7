"""The observers behind `DEBUG=2`, `PROFILE` and `VIZ`."""

from minitensor.base.observers import watch
from minitensor.base.settings import DEBUG, PROFILE, VIZ
from minitensor.viz.lines import Lines
from minitensor.viz.page import Page
from minitensor.viz.profile import Profile

__all__: list[str] = []

watch(DEBUG, lambda level: Lines())
watch(PROFILE, Profile)
watch(VIZ, Page)
