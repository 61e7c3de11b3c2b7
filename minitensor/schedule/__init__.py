"""From per-device work to kernels: what is stored, what is fused, in which order, and where."""

from minitensor.base.target import TargetOf
from minitensor.schedule.fuse import fuse
from minitensor.schedule.kernels import steps_of
from minitensor.schedule.layout import choose_layouts
from minitensor.schedule.memory import plan_memory
from minitensor.schedule.order import order_steps
from minitensor.schedule.precision import within_precision
from minitensor.schedule.prepare import prepare
from minitensor.schedule.stages import find_stages
from minitensor.schedule.steps import Schedule
from minitensor.uop.node import UOp


def create_schedule(sink: UOp, target_of: TargetOf) -> Schedule:
    """Schedules a partitioned graph, whose roots are each a MULTI."""
    roots = prepare(within_precision(sink, target_of), target_of)
    parts = [part for root in roots for part in root]
    stages, outputs = find_stages(parts), set(parts)
    layouts = choose_layouts(stages)
    steps = steps_of(fuse(stages, layouts, target_of), layouts, outputs)
    return plan_memory(order_steps(steps, outputs), roots, target_of)
