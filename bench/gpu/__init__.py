"""Checks and times minitensor beside PyTorch on a GPU. Run `python -m bench.gpu --help`."""
