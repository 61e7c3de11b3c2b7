"""Runs PTX on the CPU, and reports what a GPU would get wrong in silence.

    PTX text --parser--> statements --translate--> bytecode --c/scheduler.c--> results, or a Fault

The interpreter is written in C and compiled once. It runs each instruction for a whole warp, so
a new kernel costs only its translation. It checks every address, and finds races on shared memory
and divergent barriers. It says nothing about a GPU's speed.
"""

from minitensor.backends.cuda.emulator.module import Fault, Module

__all__ = ["Fault", "Module"]
