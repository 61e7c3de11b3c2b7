"""The public tools for sharded programs: FSDP, recomputation, pipelines, the planner and more."""

import importlib
from typing import TYPE_CHECKING, Any

from minitensor.base.selection import Selection
from minitensor.parallel.memory import fully_shard, recompute
from minitensor.parallel.picture import picture
from minitensor.parallel.pipeline import Pipeline, pipeline
from minitensor.parallel.rules import ShardingRule, sharding_rules
from minitensor.parallel.workers import cast

if TYPE_CHECKING:
    from minitensor.parallel.planner import auto_shard
    from minitensor.planner.machine import Machine
    from minitensor.planner.prediction import Prediction, predict
    from minitensor.planner.search import ShardingPlan

# Most programs never plan, so the planner's modules are imported when they are first used.
_LAZY = {
    "auto_shard": "minitensor.parallel.planner",
    "Machine": "minitensor.planner.machine",
    "Prediction": "minitensor.planner.prediction",
    "predict": "minitensor.planner.prediction",
    "ShardingPlan": "minitensor.planner.search",
}

__all__ = [
    "Machine",
    "Pipeline",
    "Prediction",
    "Selection",
    "ShardingPlan",
    "ShardingRule",
    "auto_shard",
    "cast",
    "fully_shard",
    "picture",
    "pipeline",
    "predict",
    "recompute",
    "sharding_rules",
]

if not TYPE_CHECKING:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]
