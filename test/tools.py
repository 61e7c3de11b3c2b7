"""What some tests need beyond Python packages. Where a thing is missing, they are skipped by name.

A test says so with `@pytest.mark.needs("clang")`. One that only runs kernels on a back end need
not: the back end's own words for what it lacks are enough. `install_tools.sh` installs them all.
"""

import functools
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest


class Tool(NamedTuple):
    title: str
    is_here: Callable[[], bool]
    complaint: str | None = None  # part of minitensor's message when it is missing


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
    """Only if minitensor says that it lacks the tool, and the machine indeed does."""
    for name, tool in TOOLS.items():
        if tool.complaint and tool.complaint in str(error):
            require(name)
