"""What flows along the edges of an ONNX graph: tensors, sequences, and arrays known on the host.

Exporters compute shapes in the graph, as in `Reshape(x, Concat(Gather(Shape(x), 0), -1))`. Such
values stay on the host, so they cost no kernel and no read.
"""

from __future__ import annotations

import typing
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from minitensor.tensor import Tensor
from minitensor.tensor.ops.reduce import wide_float
from minitensor.uop.tensors import anywhere

Array: TypeAlias = NDArray[Any]

MOST_ON_HOST = 64  # elements. Arithmetic on more than these is no shape arithmetic
MOST_ELEMENTS = 1 << 36
MOST_AXES = 32
_NUMPYS_OWN = "?bhilqBHILQefd"  # its codes for bools, integers and floats


class Host(NamedTuple):
    """A value that is known without a read.

    If it has a `tensor`, kernels use that, and the array only decides shapes and branches. So a
    `Range` of positions is an `arange` whatever its length, and a small input is still data.
    """

    array: Array
    tensor: Tensor | None = None


# A list is a sequence, and None an optional value that is absent.
Value: TypeAlias = Tensor | Host | list[Any] | None


def fits_host(array: Array) -> bool:
    """Whether it is small, and of a dtype that is NumPy's own."""
    return array.size <= MOST_ON_HOST and array.dtype.char in _NUMPYS_OWN


def constant(array: Array) -> Tensor:
    """A tensor that takes the devices of whatever it meets, and has no gradient."""
    if array.size == 1 and fits_host(array):
        return Tensor.full(array.shape, array.item(), array.dtype.name, requires_grad=False)
    return Tensor(anywhere(Tensor(array).uop), requires_grad=False)


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Host):
        return constant(value.array) if value.tensor is None else value.tensor
    if not isinstance(value, Tensor):
        raise ValueError(f"a tensor is needed, not {'nothing' if value is None else 'a sequence'}")
    return value


def number(value: Value) -> Any:
    """The Python number, if the value is one that is fixed by the file or by shapes; else None."""
    if isinstance(value, Host) and value.tensor is None and value.array.size == 1:
        return value.array.item()
    return None


def shape_of(value: Value) -> tuple[int, ...]:
    return value.array.shape if isinstance(value, Host) else sizes_of(as_tensor(value))


def tensors_of(value: Value) -> list[Tensor]:
    """The tensors that a value already has."""
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_of(item)]
    tensor = value.tensor if isinstance(value, Host) else value
    return [] if tensor is None else [tensor]


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, or a single value, shaped to broadcast along one of `rank` axes."""
    return x.reshape(() if x.numel() == 1 else (x.numel(), *[1] * (rank - 1 - axis_of(axis, rank))))


def widened(x: Tensor) -> Tensor:
    """In floats of at least 32 bits."""
    return x.cast(wide_float(x.dtype))


def sizes_of(x: Tensor) -> tuple[int, ...]:
    """The shape. The runner lets no symbolic size in, so all are plain."""
    return typing.cast(tuple[int, ...], x.shape)
