"""Tools for working with sharded programs."""

from minitensor.base.selection import Selection
from minitensor.parallel.memory import fully_shard, recompute
from minitensor.parallel.picture import picture
from minitensor.parallel.planner import ShardingPlan, auto_shard
from minitensor.parallel.rules import ShardingRule, sharding_rules
from minitensor.parallel.workers import cast
from minitensor.planner.machine import Machine
from minitensor.planner.prediction import Prediction, predict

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
