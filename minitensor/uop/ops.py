"""tinygrad's import path for the graph."""

from minitensor.uop.node import UOp
from minitensor.uop.opcodes import AxisType, Ops
from minitensor.uop.pattern import PatternMatcher, UPat
from minitensor.uop.records import KernelInfo
from minitensor.uop.rewrite import graph_rewrite

__all__ = ["AxisType", "KernelInfo", "Ops", "PatternMatcher", "UOp", "UPat", "graph_rewrite"]
