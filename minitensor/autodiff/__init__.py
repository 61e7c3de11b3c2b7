"""Gradients, built on the global graph before anything is simplified or partitioned."""
