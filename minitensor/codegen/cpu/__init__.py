"""Kernel families for processors, whose threads run vector code."""
