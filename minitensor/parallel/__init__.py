"""Tools for working with sharded programs."""

from minitensor.parallel.rules import ShardingRule, sharding_rules

__all__ = ["ShardingRule", "sharding_rules"]
