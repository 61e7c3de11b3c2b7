"""The intermediate representation: one graph of `UOp` nodes, and the tools that rewrite it.

Every pass, from whole tensors down to loops, reads and writes this graph. They differ only in the
ops that may appear, which `opinfo.IR` lists.
"""

# Importing the index algebra installs it: arithmetic on index nodes simplifies as it is built.
from minitensor.uop import index as index
