"""The scheduler: turns each device's tensor graph into an ordered list of kernels, with memory.

`passes.py` lists the passes. They decide which values are stored, which of those share a
kernel, in which order the kernels run and where each value lies. How a kernel's loops are tiled or
vectorized is left to `codegen/`.
"""
