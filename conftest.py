"""Settings for the tests and the doctests."""

import gc
import os
import signal
import tempfile
from collections import Counter

import pytest

# Before NumPy and PyTorch load. They are only references, whose idle threads would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Or each process that a test starts would compile the package's sources anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import minitensor
from minitensor.base import settings
from minitensor.engine import segments, templates
from minitensor.tensor import cell
from test import quick, tools

settings.VERIFY.value = 1
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="sample costly tests; see test/quick.py")


def pytest_configure(config):
    """A run's processes share a cache that starts empty, and leave the user's alone."""
    if "MINITENSOR_TEST_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["MINITENSOR_TEST_CACHE"] = folder.name
    folder = os.environ["MINITENSOR_TEST_CACHE"]
    settings.MINITENSOR_CACHE.value = os.environ["MINITENSOR_CACHE"] = folder


@pytest.hookimpl(trylast=True)  # after `-m` has dropped the long ones
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        dropped = quick.left_out(items)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    """The garbage collector need not walk through PyTorch and all the tests again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded(doctest_namespace):
    minitensor.Tensor.manual_seed(0)
    # What one test has changed must not count as changing in the next.
    templates.eager.clear()
    segments.segmenter.clear()
    cell._pending.cells.clear()  # nor what it has left unread be computed with the next one's read
    doctest_namespace.update({name: getattr(minitensor, name) for name in minitensor.__all__})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        tools.skip_if_a_tool_explains(error)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    tools.require(*(name for mark in item.iter_markers("needs") for name in mark.args))
    return (yield from pytest_runtest_call())


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:5} skipped: {reason.removeprefix('Skipped: ')}")
