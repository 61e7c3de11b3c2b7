"""`Tensor`: the base class `Core`, which holds the value, and a mixin per family in `ops/`."""

from minitensor.tensor.ops.activations import Activations
from minitensor.tensor.ops.attention import FusedAttention
from minitensor.tensor.ops.creation import Creation
from minitensor.tensor.ops.custom import Custom
from minitensor.tensor.ops.decompositions import Decompositions
from minitensor.tensor.ops.devices import Devices
from minitensor.tensor.ops.elementwise import Elementwise
from minitensor.tensor.ops.formulas import Formulas
from minitensor.tensor.ops.functions import Functions
from minitensor.tensor.ops.gradients import Gradients
from minitensor.tensor.ops.indexing import Indexing
from minitensor.tensor.ops.interop import Interop
from minitensor.tensor.ops.layers import Layers
from minitensor.tensor.ops.linear import Linear
from minitensor.tensor.ops.losses import Losses
from minitensor.tensor.ops.movement import Movement
from minitensor.tensor.ops.random import Random
from minitensor.tensor.ops.reduce import Reductions
from minitensor.tensor.ops.scans import Scans
from minitensor.tensor.ops.scatter import Scatter
from minitensor.tensor.ops.selection import Selection

__all__ = ["Tensor"]


# The API reference has its sections in this order.
class Tensor(
    Gradients,
    Devices,
    Movement,
    Elementwise,
    Functions,
    Activations,
    Creation,
    Random,
    Reductions,
    Scans,
    Selection,
    Indexing,
    Scatter,
    Linear,
    Formulas,
    Decompositions,
    Layers,
    FusedAttention,
    Losses,
    Interop,
    Custom,
):
    """An array that is computed when it is read, on one device or on several.

    `data` is a number, nested lists, a NumPy array (which is copied), bytes or a UOp.

    >>> x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> (x @ x.T).relu().sum().item()
    52.0
    """
