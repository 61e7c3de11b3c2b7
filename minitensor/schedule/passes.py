"""The scheduler's passes, in their order."""

from minitensor.base.target import TargetOf
from minitensor.schedule.canonicalize import canonicalize
from minitensor.schedule.fuse import fuse
from minitensor.schedule.instances import merge_instances
from minitensor.schedule.kernels import steps_of
from minitensor.schedule.layout import choose_layouts
from minitensor.schedule.loop_steps import order_with_loops
from minitensor.schedule.loops import lower_loops
from minitensor.schedule.memory import MemoryPlanner
from minitensor.schedule.overlap import Overlaps, overlap_exchanges
from minitensor.schedule.precision import within_precision
from minitensor.schedule.prepacking import prepack_weights
from minitensor.schedule.stages import find_stages
from minitensor.schedule.steps import Schedule
from minitensor.uop.node import UOp
from minitensor.uop.rewrite import after_pass


def create_schedule(sink: UOp, target_of: TargetOf, overlaps: Overlaps) -> Schedule:
    """Schedules a partitioned graph, whose roots are each a MULTI."""
    sink = lower_loops(after_pass("prepack weights", prepack_weights(sink, target_of)))
    sink = after_pass("fit precision", within_precision(sink, target_of))
    roots = canonicalize(sink, target_of)
    parts = [part for root in roots for part in root]
    stages, outputs = find_stages(parts), set(parts)
    layouts = choose_layouts(stages)
    steps = steps_of(fuse(stages, layouts, target_of), layouts, outputs)
    steps = merge_instances(steps, outputs, stages.scopes)
    steps = overlap_exchanges(order_with_loops(steps, outputs, stages.scopes), outputs, overlaps)
    return MemoryPlanner(steps, roots, target_of).plan()
