"""Renderers: each prints a line of loop UOps in one language, and decides nothing."""
