"""Automatic differentiation: `requires_grad`, `backward` and `gradient`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any, Self

from minitensor.autodiff.backward import leaf_gradients
from minitensor.base.mesh import Sharding, to_mesh
from minitensor.base.origins import user_line
from minitensor.base.settings import this_thread
from minitensor.dtype import DType
from minitensor.engine.values import node_for, packing_of, storage_of
from minitensor.errors import DTypeError, JitError, MinitensorError, ShapeError
from minitensor.runtime.storage import Storage
from minitensor.tensor.cell import Cell
from minitensor.tensor.core import Core
from minitensor.tensor.history import History, may_be_dropped
from minitensor.tensor.ops.mixin import OpsMixin
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import map_graph


def history_outside_jit() -> None:
    """The token of a LEAF that stands for a history which a recording cannot see."""


def _needs_marking(reason: str) -> MinitensorError:
    return MinitensorError(f"gradient: {reason}. Mark it with requires_grad_() before using it.")


def _marked(result: Cell, root: UOp, leaves: Sequence[Cell]) -> UOp:
    """The graph under `root` as it would be if these leaves had asked for a gradient."""
    for leaf in leaves:
        if leaf.serial is None:
            raise _needs_marking("a target is no leaf, since it was computed from other floats")
        if may_be_dropped(leaf.serial, result.unmarked):
            raise _needs_marking(
                "a value between a target and this tensor has been read and dropped"
            )
    tokens = {weakref.ref(leaf) for leaf in leaves}
    # A leaf that is in memory has no UNMARKED node, and is known by its buffer.
    held = {node: weakref.ref(x) for x in leaves for node in (x.uop, *(old() for old in x.former))}

    def mark(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if node.op in (Ops.UNMARKED, Ops.LEAF) and node.arg in tokens:
            is_marked = sources[0].op is Ops.LEAF and sources[0].arg == node.arg
            return sources[0] if is_marked else UOp(Ops.LEAF, node.dtype, sources, node.arg)
        copy = node.with_src(*sources)
        return UOp(Ops.LEAF, node.dtype, (copy,), held[node]) if node in held else copy

    return map_graph([root], mark, lambda node: False)[root]


def _unmarked_again(flows: dict[Any, UOp], leaves: Sequence[Cell]) -> dict[Any, UOp]:
    """So that the results do not require a gradient, and can still be differentiated again."""
    tokens = {weakref.ref(leaf) for leaf in leaves}

    def unmark(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if node.op is not Ops.LEAF or node.arg not in tokens:
            return node.with_src(*sources)
        is_held = sources[0] is node.arg().uop
        return sources[0] if is_held else UOp(Ops.UNMARKED, node.dtype, sources, node.arg)

    new = map_graph(flows.values(), unmark, lambda node: not node.needs_grad)
    return {token: new[flow] for token, flow in flows.items()}


class Autograd(OpsMixin):
    @property
    def requires_grad(self) -> bool | None:
        """True, False for frozen, or None for undecided, which an optimizer turns into True."""
        cell = self._cell
        return True if cell.uop.needs_grad else cell.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        self._cell.set_requires_grad(None if wanted is None else bool(wanted))
        self._write_back = None

    def requires_grad_(self, requires_grad: bool | None = True) -> Self:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_param(self) -> bool:
        """Whether an optimizer would train this tensor."""
        return self.requires_grad is not False

    @is_param.setter
    def is_param(self, is_param: bool) -> None:
        self.is_param_(is_param)

    def is_param_(self, is_param: bool = True) -> Self:
        """Sets `is_param`, and returns this tensor."""
        if bool(is_param) != self.is_param:
            self.requires_grad = None if is_param else False
        return self

    @property
    def grad(self) -> Self | None:
        """What `backward()` has added up so far. It can be assigned."""
        cell = self._cell
        if this_thread.tracer is not None:
            this_thread.tracer.grad_touched(cell, writing=False)
        grad: Self | None = cell.grad
        return grad

    @grad.setter
    def grad(self, value: Self | None) -> None:
        if value is not None and not isinstance(value, Core):
            raise DTypeError(f"grad: needs a tensor or None, got {value!r:.60}")
        if value is not None and value.shape != self.shape:
            raise ShapeError(f"grad: shape {value.shape} for a tensor of shape {self.shape}")
        cell = self._cell
        if this_thread.tracer is not None:
            this_thread.tracer.grad_touched(cell, writing=True)
        cell.grad = value

    def _gradients(self, name: str, root: UOp, gradient: Any, tokens: Any = None) -> dict[Any, UOp]:
        """`root` is this tensor's node, or the same with more leaves marked."""
        if self._cell.history >= History.RELEASED:
            raise MinitensorError(
                f"{name}: this tensor is, or depends on, a loss whose backward() has run and whose "
                "history is gone, because its weights have changed or many other losses have "
                "followed. Compute it again, or detach() that loss."
            )
        if not root.needs_grad and tokens is not None:
            return {}
        if not root.needs_grad:
            raise MinitensorError(
                f"{name}: nothing that this tensor was computed from requires a gradient. Make the "
                "inputs with requires_grad=True or give them to an optimizer first. History is "
                "also absent under no_grad and from TinyJit's outputs."
            )
        if gradient is None and self.numel() != 1:
            raise ShapeError(f"{name}: the shape is {self.shape}; reduce it or pass gradient=")
        seed = tensors.full(self.shape, 1, self.dtype)
        seed = seed if gradient is None else self._conformed(name, gradient, self.shape)
        found = leaf_gradients(root, seed, tokens)
        if history_outside_jit in found:
            raise JitError(
                f"{user_line()}: {name} reaches a tensor whose history lies outside the jitted "
                "function. Compute it inside, or detach() it."
            )
        return found

    def backward(self, gradient: Self | None = None) -> Self:
        """Adds this tensor's gradient to `.grad` of each leaf that requires one.

        >>> x = Tensor([1.0, 2.0], requires_grad=True)
        >>> (x * x).sum().backward().item(), x.grad.tolist()
        (5.0, [2.0, 4.0])
        """
        flows = self._gradients("backward", self.uop, gradient)
        for token, flow in flows.items():
            cell = token()
            if cell is not None and cell.requires_grad and cell.uop.shape == flow.shape:
                leaf = self._from_cell(cell)
                total = leaf._placed_like_self(tensors.stop_gradient(flow).cast(leaf.dtype))
                if leaf.grad is not None:
                    earlier = leaf._conformed("backward", leaf.grad, leaf.shape)
                    total = leaf._placed_like_self(tensors.stop_gradient(earlier)) + total
                leaf.grad = self._from_cell(Cell(total, False))
                cell.grad._own.as_leaf()
                cell.grad._own.realize_soon()
                if self._eval_op:
                    cell.grad._eval_op = self._eval_op
        self._own.differentiated(flows)
        return self

    def gradient(self, *targets: Self, gradient: Self | None = None) -> list[Self]:
        """The gradient for each target, with a history, so that it can be differentiated again.

        A target is a tensor that requires a gradient, or any leaf of floats. An unmarked leaf keeps
        no history alive, so ask before anything between it and this tensor is read.

        >>> x = Tensor(3.0, requires_grad=True)
        >>> (x * x * x).gradient(x)[0].gradient(x)[0].item()
        18.0
        """
        if not all(isinstance(target, Core) and target.is_floating_point() for target in targets):
            raise DTypeError(
                f"gradient: each target must be a tensor of floats, got {targets!r:.80}"
            )
        tokens = [weakref.ref(target._own) for target in targets]
        unmarked = [target._cell for target in targets if not target._own.requires_grad]
        root = _marked(self._cell, self.uop, unmarked) if unmarked else self.uop
        found = self._gradients("gradient", root, gradient, {*tokens, history_outside_jit})
        if any(weakref.ref(cell) not in found for cell in unmarked):
            raise _needs_marking("no way from a target to this tensor is known")
        found = _unmarked_again(found, unmarked) if unmarked else found
        return [
            self._result(
                target._placed_like_self(found.get(token, tensors.zeros_like(target.uop))), target
            )
            for target, token in zip(targets, tokens, strict=True)
        ]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = self.detach().requires_grad_(self.requires_grad)
        twin._own.gathered = self._own.gathered
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __copy__(self) -> Self:
        return self.__deepcopy__({})

    def __reduce__(self) -> tuple[Any, ...]:
        if packing_of(self._stored) and (packed := storage_of(self.realize()._stored)):
            _, dtype, placed = packed.spec
            return self._restored, (packed.numpy(), dtype, placed, self.requires_grad, self.grad)
        sharding = None if self.uop.device is None else self._sharding()
        return self._restored, (self.numpy(), self.dtype, sharding, self.requires_grad, self.grad)

    @classmethod
    def _restored(
        cls, values: Any, dtype: DType, sharding: Sharding | None, requires_grad: Any, grad: Any
    ) -> Self:
        storage = Storage.from_array(values, dtype, sharding or Sharding.replicated(to_mesh(None)))
        tensor = cls(node_for(storage, anywhere=sharding is None), requires_grad=requires_grad)
        tensor.grad, tensor._mesh = grad, None if sharding is None else sharding.mesh
        return tensor
