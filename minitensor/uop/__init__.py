"""The one graph that every stage reads and writes, and the tools that rewrite it."""

# Importing the index algebra installs it: arithmetic on index nodes simplifies as it is built.
from minitensor.uop import index as index
