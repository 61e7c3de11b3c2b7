"""The automatic sharding planner, behind `parallel.auto_shard` and `parallel.predict`.

`dry_run` traces a training step, and `step_graph` numbers its nodes. `strategies` lists and prices
the ways to shard each group of nodes, and `solver` picks one for each with an integer linear
program (`ilp`). `apply` writes those choices into the graph, `planned_loss` does that on every
call, and `prediction` prices the schedule that results. `search` repeats all that until a plan fits
the memory, for which `checkpoints` may pick `segments` of the forward pass to compute again. All
costs come from `sharding/costs.py`, for a `machine`.
"""
