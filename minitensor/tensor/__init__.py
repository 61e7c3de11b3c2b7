"""The `Tensor` class, which users compute with. Its methods build a graph, and run nothing.

It is the base class `Core` (`core.py`), which holds the value, plus one mixin for each family of
ops (`ops/`). The other modules here are what those are made with.
"""

from minitensor.tensor.hints import TENSOR, hint_class
from minitensor.tensor.ops.activations import Activations
from minitensor.tensor.ops.attention import FusedAttention
from minitensor.tensor.ops.autograd import Autograd
from minitensor.tensor.ops.conv import Convolution
from minitensor.tensor.ops.creation import Creation
from minitensor.tensor.ops.ctc import CTC
from minitensor.tensor.ops.custom_kernel import CustomKernels
from minitensor.tensor.ops.devices import Devices
from minitensor.tensor.ops.einsum import Einsum
from minitensor.tensor.ops.elementwise import Elementwise
from minitensor.tensor.ops.indexing import Indexing
from minitensor.tensor.ops.interop import Interop
from minitensor.tensor.ops.linalg import Linalg
from minitensor.tensor.ops.losses import Losses
from minitensor.tensor.ops.matmul import Matmul
from minitensor.tensor.ops.movement import Movement
from minitensor.tensor.ops.normalization import Normalization
from minitensor.tensor.ops.pooling import Pooling
from minitensor.tensor.ops.random import Random
from minitensor.tensor.ops.reduce import Reductions
from minitensor.tensor.ops.resampling import Resampling
from minitensor.tensor.ops.scans import Scans
from minitensor.tensor.ops.scatter import Scatter
from minitensor.tensor.ops.solvers import Solvers
from minitensor.tensor.ops.sorting import Sorting
from minitensor.tensor.ops.special import Special

__all__ = ["Tensor"]


# The API reference has its sections in this order.
class Tensor(
    Autograd,
    Devices,
    Movement,
    Elementwise,
    Special,
    Activations,
    Creation,
    Random,
    Reductions,
    Scans,
    Sorting,
    Indexing,
    Scatter,
    Matmul,
    Convolution,
    Einsum,
    Linalg,
    Solvers,
    Pooling,
    Resampling,
    Normalization,
    FusedAttention,
    Losses,
    CTC,
    Interop,
    CustomKernels,
):
    """An array that is computed when it is read, on one device or on several.

    `data` is a number, nested lists, a NumPy array (which is copied), bytes or a UOp.

    >>> x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> (x @ x.T).relu().sum().item()
    52.0
    """


hint_class(Tensor, TENSOR)
