"""Tracing: running a Python function to get its graph, without computing or changing anything.

`tracer` logs what the function does to tensors, and `tree` finds the tensors in its arguments and
results. The JIT and the planner are built on both.
"""
