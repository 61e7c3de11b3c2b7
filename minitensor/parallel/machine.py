"""The import path by which a pickled `Machine` may name its class."""

from minitensor.planner.machine import Machine as Machine
