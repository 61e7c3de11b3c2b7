"""Kernel families for GPUs, whose work-groups run many scalar work-items."""
