"""The base of `Tensor`: construction from data, shape and dtype, reading and assignment."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from sys import getrefcount
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from minitensor.base.mesh import DeviceLike, Mesh, Sharding, describe, to_mesh
from minitensor.base.origins import user_line
from minitensor.base.settings import NO_GRAD, TRAINING, Context, this_thread
from minitensor.dtype import DType, DTypeLike, dtypes, to_dtype
from minitensor.engine.values import moved, node_for, packing_of, storage_of
from minitensor.errors import CopyError, DeviceError, DTypeError, JitError, ShapeError
from minitensor.runtime.allocator import LOCK
from minitensor.runtime.storage import Storage
from minitensor.sharding.placement import sharding_of
from minitensor.tensor.arguments import (
    as_array,
    as_axis,
    broadcast_shape,
    from_numpy_scalar,
    has_value,
)
from minitensor.tensor.cell import (
    Cell,
    all_realized,
    on_default_device,
    read_once,
    realize,
    with_sharding,
)
from minitensor.tensor.dispatch import wrap_ops
from minitensor.tensor.gathered_param import from_stored
from minitensor.tensor.hints import HintedType
from minitensor.tensor.history import NO_LEAVES, History
from minitensor.tensor.scalars import converted, is_number
from minitensor.uop import tensors
from minitensor.uop.node import Dim, Shape, UOp
from minitensor.uop.opcodes import Ops

_KEPT = History.KEPT  # every op needs it, and looking up an enum's member is slow
_set = object.__setattr__  # for every op too: it skips the checks of `Core.__setattr__`
_NOT_IN_NUMPY = (dtypes.bfloat16, *dtypes.fp8s)
# Assigning to these does something in PyTorch, or looks as if it did. Here it would do nothing.
_INSTEAD = {
    **dict.fromkeys(("grad_fn", "is_leaf", "volatile"), "use detach() to drop a history"),
    **dict.fromkeys(("require_grad", "requires_grad_", "retains_grad"), "set requires_grad"),
    **dict.fromkeys(("real", "imag"), "there are no complex tensors"),
    "grad_dtype": "a gradient has the dtype of its tensor",
    "training": "the mode belongs to the thread, so set Tensor.training",
}


def _count_when_temporary() -> tuple[int, bool]:
    """That of `self` in `(a + b).item()`, and whether `c.item()` counts otherwise."""

    class Probe:
        def count(self) -> int:
            return getrefcount(self)

    named = Probe()
    with_name = named.count()  # on a line of its own, where Python 3.14 only borrows `named`
    return (temporary := Probe().count()), temporary != with_name


# Like donation, this decides only whether a value is kept in memory, and never what it is.
_TEMPORARY, _SEES_NAMES = _count_when_temporary()


class _TensorType(HintedType):
    @property
    def training(cls) -> bool:
        """Whether this thread is in training mode. It can be assigned."""
        return bool(TRAINING)

    @training.setter
    def training(cls, mode: bool) -> None:
        TRAINING.value = int(bool(mode))

    def __setattr__(cls, name: str, value: Any) -> None:
        if name in ("no_grad", "train") and isinstance(value, int):
            raise AttributeError(f"Tensor.{name} is no flag; write `with Tensor.{name}():`")
        super().__setattr__(name, value)


class Core(metaclass=_TensorType):
    _own: Cell
    # For `x[i]`: writes a value to that place in `x`.
    _write_back: Callable[..., None] | None = None
    # The mesh that was given to this tensor or to an operand. Meshes that differ only in their
    # axes' names are equal, so a node or a cached plan may hold another.
    _mesh: Mesh | None = None
    # An op that was meant for training, and that this value came through outside training mode.
    _eval_op: str | None = None

    def __init__(
        self,
        data: Any,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        wanted = None if dtype is None else to_dtype(dtype)
        if isinstance(data, Core | UOp):
            uop = tensors.stop_gradient(data._stored) if isinstance(data, Core) else data
            own = dtypes.default_int if uop.dtype is dtypes.index else uop.dtype
            uop = converted("Tensor", uop, wanted or own)
            if device is not None and (
                uop.device is None or uop.device.devices != to_mesh(device).devices
            ):
                uop = tensors.reshard(uop, Sharding.replicated(to_mesh(device)))
        else:
            storage = Storage.from_array(
                *as_array(data, wanted), Sharding.replicated(to_mesh(device))
            )
            # A lone number is data, so that changing it compiles nothing, but it has no device.
            uop = node_for(storage, anywhere=device is None and isinstance(data, int | float))
        _set(self, "_own", Cell(uop))
        if isinstance(device, Mesh):
            self._mesh = device
        if (uop.src or isinstance(data, UOp)) and not (requires_grad or uop.needs_grad):
            self._own.as_leaf()
        if requires_grad is not None:
            self._own.set_requires_grad(bool(requires_grad))

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(__package__):
            wrap_ops(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _INSTEAD:
            raise AttributeError(f"assigning to a tensor's {name} has no effect; {_INSTEAD[name]}")
        if name == "data":  # PyTorch's way to replace a weight
            self.replace(value)
        else:
            _set(self, name, value)

    @property
    def training(self) -> bool:
        """Whether this thread is in training mode. `Tensor.training` can be assigned."""
        return bool(TRAINING)

    @property
    def _cell(self) -> Cell:
        if this_thread.tracer is not None:
            this_thread.tracer.touched(self, self._own)
        return self._own

    @classmethod
    def _from_cell(cls, cell: Cell) -> Self:
        tensor = object.__new__(cls)
        _set(tensor, "_own", cell)
        return tensor

    def _result(self, uop: UOp, *others: Any) -> Self:
        """The tensor for a node that was computed from this one and the tensors among `others`."""
        parents, frozen = [self._own], self._own.requires_grad is False
        mesh, eval_op = self._mesh, self._eval_op
        for other in others:
            if isinstance(other, Core):
                parents.append(other._own)
                frozen = frozen and other._own.requires_grad is False
                mesh, eval_op = other._mesh if mesh is None else mesh, eval_op or other._eval_op
        no_grad = NO_GRAD.value
        cell = Cell(uop.detach() if no_grad else uop, False if frozen else None)
        cell.inherit_from(parents)
        if uop.dtype.kind != "float":
            cell.history, cell.unmarked = _KEPT, NO_LEAVES
        elif no_grad:
            if cell.unmarked is not NO_LEAVES:
                cell.uop = tensors.stop_gradient(cell.uop)
            cell.history, cell.unmarked = _KEPT, NO_LEAVES
        elif cell.unmarked is NO_LEAVES and not uop.needs_grad:
            cell.as_leaf()
        tensor = object.__new__(type(self))
        _set(tensor, "_own", cell)
        if mesh is not None:
            _set(tensor, "_mesh", mesh)
        if eval_op and not no_grad:
            _set(tensor, "_eval_op", eval_op)
        return tensor

    def _in_eval_mode(self, op: str) -> Self:
        """Marks a new tensor, so that an optimizer can warn of a gradient that came through it."""
        if not NO_GRAD:
            self._eval_op = op
        return self

    def _as_tensor(self, name: str, value: Any) -> Self:
        """An operand that is a tensor, a list or an array. Data goes to this tensor's devices."""
        if isinstance(value, Core):
            return cast(Self, value)
        if not isinstance(
            value, list | tuple | range | np.ndarray | np.generic | int | float | UOp
        ):
            raise DTypeError(f"{name}: cannot use {value!r:.60} as a tensor")
        return type(self)(value, self.uop.device)

    # Inspection. None of this computes anything.

    @property
    def uop(self) -> UOp:
        """The node that stands for this tensor's present value."""
        cell = self._own if this_thread.tracer is None else self._cell
        return cell.uop if cell.gathered is None else cell.gathered.of(cell.uop)

    @property
    def _stored(self) -> UOp:
        """The same, except that a fully sharded parameter is not gathered."""
        return (self._own if this_thread.tracer is None else self._cell).uop

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._stored.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._stored.dtype

    @property
    def device(self) -> str | tuple[str, ...]:
        """The device's name, or a tuple of names."""
        return describe(self.uop.device or to_mesh(None))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def size(self, dim: int | None = None) -> Dim | Shape:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else (*self.shape, 1)[as_axis("size", dim, self.shape)]

    def numel(self) -> Dim:
        """The number of elements."""
        return self.uop.numel()

    def element_size(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    def nbytes(self) -> Dim:
        """The bytes in the whole tensor."""
        return self.numel() * self.element_size()

    def is_floating_point(self) -> bool:
        """Whether the dtype is a float."""
        return dtypes.is_float(self.dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("len: a scalar tensor has no length")
        size = self.shape[0]
        return size if isinstance(size, int) else size.val

    def __hash__(self) -> int:
        return id(self)

    def _sharding(self) -> Sharding:
        sharding = sharding_of(on_default_device(self._stored)).without_partial()
        return sharding if self._mesh is None else sharding.named_as(self._mesh)

    def __repr__(self) -> str:
        where = f"device={self.device!r}, placement=({self._sharding()})"
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, {where})"

    # Reading.

    def realize(self, *others: Core, do_update_stats: bool = True) -> Self:
        """Computes these tensors now, together. One that had no device gets the default."""
        if not all(isinstance(tensor, Core) for tensor in others):
            raise DTypeError(f"realize: takes tensors, as in a.realize(b, c), got {others!r:.80}")
        cells = [self._cell, *(tensor._cell for tensor in others)]
        for cell in cells:
            cell.uop = on_default_device(cell.uop)
        if not all_realized(cells):
            realize(cells)
        return self

    def numpy(self) -> NDArray[Any]:
        """A copy of the values. bfloat16 and the 8-bit floats come out as float32.

        >>> (Tensor([1, 2]) * 2).numpy()
        array([2, 4], dtype=int32)
        """
        with LOCK:
            view = read_once(self._own, _SEES_NAMES) if getrefcount(self) == _TEMPORARY else None
            array = self._array() if view is None else view.copy()
        return array.astype(np.float32) if self._own.uop.dtype in _NOT_IN_NUMPY else array

    def _realize_for_read(self, *others: Core) -> None:
        if this_thread.tracer is not None:
            raise JitError(
                f"{user_line()}: a tensor's value is read inside a function that is jitted, "
                "planned or a loop's body, which has no values yet. Return the tensor and read it "
                "outside."
            )
        realize([tensor._own for tensor in (self, *others)])

    def _storage(self) -> Storage:
        """Computes this tensor, and gives the memory that holds it. The caller holds `LOCK`."""
        self._realize_for_read()
        if packing_of(value := self._own.uop):
            unpacked = UOp(Ops.CONTIGUOUS, value.dtype, (value.detach(),))
            return self._from_cell(Cell(unpacked))._storage()
        return cast(Storage, storage_of(value))

    def _array(self) -> NDArray[Any]:
        with LOCK:
            array = self._storage().numpy()
        if array.shape != self.shape:
            array = array[
                tuple(slice(n if isinstance(n, int) else n.val) for n in self.shape)
            ].copy()
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise CopyError("a tensor cannot be viewed as an array without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The value of a tensor with one element, as a Python scalar."""
        if getrefcount(self) == _TEMPORARY and self._own.uop.shape in ((), (1,)):
            with LOCK:
                if (view := read_once(self._own, _SEES_NAMES)) is not None:
                    return view.item()
        if this_thread.tracer is None and not has_value(self.numel(), 1):
            raise ShapeError(f"item: needs one element, but the shape is {self.shape}")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        """An integer tensor with no axes serves as an int, as in `range(x)`. That reads it."""
        # With one element but some axes, NumPy would take it for an integer in `array[x]`.
        if self.shape or not dtypes.is_int(self.dtype):
            raise DTypeError(
                f"an index must be an integer with no axes, not {self.dtype} of shape {self.shape}"
            )
        if this_thread.tracer is not None:
            raise JitError(
                f"{user_line()}: a tensor is used as a Python integer inside a function that is "
                "jitted, planned or a loop's body, which has no values yet. Index a tensor with "
                "it, as in x[i], or take a slice with x.narrow(dim, start, length)."
            )
        return int(self.item())

    # Writing.

    def _conformed(self, name: str, value: Any, shape: Shape) -> UOp:
        """`value` with this tensor's dtype and devices, broadcast to `shape`."""
        if isinstance(value, int | float | np.generic) and shape not in ((), (1,)):
            return converted(name, from_numpy_scalar(value), self.dtype).expand(shape)
        if isinstance(value, UOp) and is_number(value):
            return converted(name, value, self.dtype).expand(shape)
        if isinstance(value, Core | UOp):
            tensor = self._as_tensor(name, value)
        else:
            tensor = type(self)(value, self.uop.device, self.dtype)
        uop = tensor.uop.cast(self.dtype)
        while len(uop.shape) > len(shape) and uop.shape[0] == 1:
            uop = uop.reshape(uop.shape[1:])
        if broadcast_shape(name, shape, uop.shape) != shape:
            raise ShapeError(f"{name}: cannot write shape {tensor.shape} into shape {shape}")
        mesh = self.uop.device
        if mesh is not None and uop.device is not None and uop.device.devices != mesh.devices:
            uop = tensors.reshard(uop, Sharding.replicated(mesh))
        return tensors.broadcast(uop, shape)

    def _placed_like_self(self, value: UOp) -> UOp:
        if self._stored.device is None:
            return value
        value = value if self._own.gathered is None else from_stored(value, self._stored)
        return with_sharding(value, sharding_of(self._stored).without_partial())

    def _keep_requires_grad(self) -> None:
        """A tensor that has a gradient through its history keeps one when the history goes."""
        cell = self._cell
        if cell.keeps_history and cell.history is _KEPT and cell.requires_grad is None:
            self._own.set_requires_grad(True)

    def assign(self, x: Any) -> Self:
        """Stores a value, without its history. The shape, dtype and placement stay.

        >>> x = Tensor([1, 2, 3])
        >>> x.assign(x.flip(0)).tolist()
        [3, 2, 1]
        """
        value = self._placed_like_self(self._conformed("assign", x, self.shape).detach())
        if self._write_back is not None:
            self._write_back(self._result(value).detach())
        self._keep_requires_grad()
        self._cell.write(value)
        _set(self, "_eval_op", None)
        return self

    def replace(self, x: Core) -> Self:
        """Takes the value, dtype and placement of a tensor of this shape, without history."""
        value = self._as_tensor("replace", x).uop
        if value.shape != self.shape:
            raise ShapeError(f"replace: cannot replace shape {self.shape} with {value.shape}")
        if self.uop.needs_grad and not dtypes.is_float(value.dtype):
            raise DTypeError(f"replace: a tensor that requires a gradient cannot be {value.dtype}")
        if self._cell.gathered is not None:
            value = self._placed_like_self(value)
        self._keep_requires_grad()
        self._cell.write(value)
        self._write_back = self._eval_op = None
        if (mesh := getattr(x, "_mesh", None)) is not None:
            self._mesh = mesh
        return self

    def _write_in_place(self, value: UOp, operand: Any) -> None:
        """`+=` and slice writes, which are differentiable unless this is a leaf."""
        value, parents = self._placed_like_self(value), [self._own]
        if NO_GRAD and not self._stored.needs_grad and self._own.serial is not None:
            self._write_back = None
            return self._own.write(value)  # an unmarked leaf stays one
        if NO_GRAD:  # the history stays as it was
            value = tensors.with_gradient(value, [self._stored], _same_gradient)
        elif isinstance(operand, Core):
            parents.append(operand._own)
            if operand._eval_op and not self._own.is_leaf:
                self._eval_op = operand._eval_op
        self._own.write(value, parents)
        self._write_back = None

    # Control.

    def contiguous(self) -> Self:
        """The same value. It is stored, instead of being fused into what uses it."""
        return self._result(self.uop.contiguous())

    def contiguous_backward(self) -> Self:
        """The same value. Its gradient is stored, instead of being fused into what uses it."""
        return self._result(tensors.with_gradient(self.uop, [self.uop], _stored_gradient))

    def detach(self) -> Self:
        """The present value without its history. Later writes to this tensor do not reach it."""
        snapshot = Cell(self._stored, False)
        snapshot.inherit_from([self._own])
        snapshot.cut(self._stored)
        if self.uop.needs_grad and not self._own.is_leaf and storage_of(self._stored) is None:
            snapshot.realize_soon()  # so that it does not keep the history alive
        tensor = self._from_cell(snapshot)
        _set(tensor, "_mesh", self._mesh)
        return tensor

    def clone(self, device: DeviceLike = None) -> Self:
        """The same value in a tensor that can be written on its own. Gradients flow back."""
        value = self._stored
        return self._result(
            value if device is None else moved(value, Sharding.replicated(to_mesh(device)))
        )

    def sequential(self, ll: Iterable[Callable[[Any], Any]]) -> Any:
        """Passes this tensor through each function in turn."""
        return functools.reduce(lambda x, function: function(x), ll, self)

    @staticmethod
    def train(mode: bool = True) -> AbstractContextManager[None]:
        """Training mode for this thread, as a `with` block or a decorator."""
        return Context(TRAINING=int(bool(mode)))

    @staticmethod
    def no_grad() -> AbstractContextManager[None]:
        """Results have no history, as a `with` block or a decorator."""
        return Context(NO_GRAD=1)


def _same_gradient(gradient: UOp, node: UOp) -> tuple[UOp]:
    return (gradient,)


def _stored_gradient(gradient: UOp, node: UOp) -> tuple[UOp]:
    return (gradient.contiguous(),)


def check_devices(name: str, *nodes: UOp) -> None:
    mesh = None
    for node in nodes:
        if mesh is None:
            mesh = node.device
        elif (
            node.device is not None
            and node.device is not mesh
            and node.device.devices != mesh.devices
        ):
            most, other = sorted((mesh, node.device), key=len, reverse=True)
            raise DeviceError(
                f"{name}: one operand is on {describe(most)!r} and the other on "
                f"{describe(other)!r}. Copy it with .to({describe(most)!r})."
            )
