"""`Tensor`. Each file of this package adds one family of ops to the class before it."""

from minitensor.tensor.ops.custom import Custom

__all__ = ["Tensor"]


class Tensor(Custom):
    """An array that is computed when it is read, on one device or on several.

    `data` is a number, nested lists, a NumPy array (which is copied), bytes or a UOp.

    >>> x = Tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> (x @ x.T).relu().sum().item()
    52.0
    """
