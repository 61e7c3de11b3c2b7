"""For tools that look for this file. The facts are all in pyproject.toml."""

from setuptools import setup

setup()
