"""Settings for the tests and the doctests."""

import os
import tempfile

import pytest

import minitensor
from minitensor.base import settings
from minitensor.engine import segments, templates

settings.VERIFY.value = 1


@pytest.fixture(scope="session", autouse=True)
def empty_cache():
    """The tests compile everything themselves, and leave the user's cache alone."""
    with tempfile.TemporaryDirectory() as folder:
        settings.MINITENSOR_CACHE.value = os.environ["MINITENSOR_CACHE"] = folder
        yield


@pytest.fixture(autouse=True)
def seeded(doctest_namespace):
    minitensor.Tensor.manual_seed(0)
    # What one test has changed must not count as changing in the next.
    templates.eager.clear()
    segments.segmenter.clear()
    doctest_namespace.update({name: getattr(minitensor, name) for name in minitensor.__all__})
