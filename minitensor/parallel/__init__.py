"""The public tools for sharded programs: FSDP, recomputation, the planner and inspection."""

from minitensor.base.selection import Selection
from minitensor.parallel.memory import fully_shard, recompute
from minitensor.parallel.picture import picture
from minitensor.parallel.planner import auto_shard
from minitensor.parallel.rules import ShardingRule, sharding_rules
from minitensor.parallel.workers import cast
from minitensor.planner.machine import Machine
from minitensor.planner.prediction import Prediction, predict
from minitensor.planner.search import ShardingPlan

__all__ = [
    "Machine",
    "Prediction",
    "Selection",
    "ShardingPlan",
    "ShardingRule",
    "auto_shard",
    "cast",
    "fully_shard",
    "picture",
    "predict",
    "recompute",
    "sharding_rules",
]
