"""What some tests need beyond Python packages. Where a thing is missing, they are skipped by name.

A test says so with `@pytest.mark.needs("clang")`. One that only runs kernels on a back end need
not: the back end's own words for what it lacks are enough. `install_tools.sh` installs them all.
"""

import doctest
import functools
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest


class Tool(NamedTuple):
    title: str
    is_here: Callable[[], bool]
    complaint: str | None = None  # part of the error's message when it is missing


def _programs(*names):
    return lambda: all(map(shutil.which, names))


def browser():
    return shutil.which("google-chrome") or shutil.which("chromium")


def _has_opencl():
    from minitensor.backends.opencl.driver import real_devices

    return bool(real_devices())


def _reaches_the_hub():
    import huggingface_hub

    try:
        return bool(huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json"))
    except OSError:
        return False


_NO_COMPILER = "there is no C compiler"
TOOLS = {
    "cc": Tool(
        "a C compiler", lambda: any(map(shutil.which, ("clang", "gcc", "cc"))), _NO_COMPILER
    ),
    "gcc": Tool("gcc", _programs("gcc"), f"{_NO_COMPILER} (gcc"),
    "clang": Tool("clang", _programs("clang"), f"{_NO_COMPILER} (clang"),
    "opencl": Tool("an OpenCL driver (pocl-opencl-icd)", _has_opencl, "there is no OpenCL driver"),
    "oclgrind": Tool("oclgrind", _programs("oclgrind")),
    "chromium": Tool("chromium", lambda: bool(browser())),
    "qemu": Tool(
        "qemu-user and gcc-aarch64-linux-gnu", _programs("qemu-aarch64", "aarch64-linux-gnu-gcc")
    ),
    "hub": Tool("models from huggingface.co", _reaches_the_hub),
    "numpy 2.1": Tool(
        "NumPy 2.1, for the options of from_dlpack",
        lambda: np.lib.NumpyVersion(np.__version__) >= "2.1.0",
        "from_dlpack() takes no keyword arguments",
    ),
    "linux": Tool("Linux", lambda: sys.platform == "linux"),
}


@functools.cache
def is_here(name):
    return TOOLS[name].is_here()


def require(*names):
    for name in names:
        if not is_here(name):
            pytest.skip(f"needs {TOOLS[name].title}")


def skip_if_a_tool_explains(error):
    """Only if the error says that the tool is missing, and the machine indeed lacks it."""
    if isinstance(error, doctest.UnexpectedException):
        error = error.exc_info[1]
    for name, tool in TOOLS.items():
        is_its_program = isinstance(error, FileNotFoundError) and error.filename == name
        if is_its_program or (tool.complaint and tool.complaint in str(error)):
            require(name)
