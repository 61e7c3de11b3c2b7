"""NVIDIA's assembler, from its wheel in the `test` extra. It needs no GPU."""

import functools
import importlib.metadata
import subprocess
import tempfile
from pathlib import Path

from test import tools


@functools.cache
def _program():
    tools.require("linux")
    (file,) = (x for x in importlib.metadata.files("nvidia-cuda-nvcc-cu12") if x.name == "ptxas")
    return file.locate()


def report(ptx, *options):
    """What ptxas says of a module, which it must accept."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        command = [_program(), *options, "k.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stderr
