"""Runs the user's code for its graph alone."""

from __future__ import annotations

from typing import Any, Self

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.base.settings import this_thread
from minitensor.engine.values import node_for
from minitensor.errors import ShardingError
from minitensor.helpers import get_child
from minitensor.nn.state import get_state_dict
from minitensor.runtime.storage import Spec, Storage
from minitensor.sharding.placement import sharding_of
from minitensor.tensor import Tensor
from minitensor.tensor.cell import Cell
from minitensor.tensor.ops.random import generator
from minitensor.uop.node import upper


class Undone:
    """Computes nothing inside its block, then undoes the block's writes and random draws."""

    def __enter__(self) -> Self:
        self._before: dict[Cell, tuple[Any, ...]] = {}
        self._outer, self._random_state = this_thread.recorder, generator.state
        this_thread.recorder = self
        return self

    def __exit__(self, *error: object) -> None:
        this_thread.recorder, generator.state = self._outer, self._random_state
        for cell, state in self._before.items():
            cell.state = state

    def touched(self, tensor: Any, cell: Cell) -> None:
        self._before.setdefault(cell, cell.state)

    def _ignore(self, *event: Any, **details: Any) -> None:
        pass

    grad_touched = drew = _ignore

    def created(self, cell: Cell) -> None:
        pass


class _Absent(Storage):
    """Memory that was only imagined. A tensor that the user's code kept may still refer to it."""

    __slots__ = ()

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def __getattr__(self, name: str) -> Any:
        if name != "blocks":
            raise AttributeError(name)
        raise ShardingError(
            "this tensor was made while a step was only being planned, so it has no value. Keep "
            "state in the model's tensors, and drop what loss_fn stored elsewhere during planning."
        )


def _put(model: Any, key: str, tensor: Tensor) -> None:
    path, _, name = key.rpartition(".")
    owner = get_child(model, path) if path else model
    if isinstance(owner, dict | list):
        owner[name if isinstance(owner, dict) and name in owner else int(name)] = tensor  # type: ignore[index]
    elif not isinstance(owner, tuple):
        setattr(owner, name, tensor)


class Rehearsal(Undone):
    """Also has each tensor from outside stand as if it were in memory, as in a running loop."""

    def __init__(self, model: Any) -> None:
        self._model, self._tensors = model, get_state_dict(model)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for key, tensor in get_state_dict(self._model).items():
            if self._tensors.get(key, tensor) is not tensor:  # as after `self.state = ...`
                _put(self._model, key, self._tensors[key])

    def __enter__(self) -> Self:
        self._made: set[Cell] = set()
        self.values: dict[Cell, Any] = {}  # what each from outside stands as
        return super().__enter__()

    def created(self, cell: Cell) -> None:
        self._made.add(cell)

    def touched(self, tensor: Any, cell: Cell) -> None:
        if cell not in self._made and cell not in self._before:
            super().touched(tensor, cell)
            self._settle(cell)

    def settle(self) -> None:
        """Takes all writes so far as done."""
        for cell in self._before:
            self._settle(cell)

    def _settle(self, cell: Cell) -> None:
        node = cell.uop
        placed = Sharding.replicated(to_mesh(None)) if node.device is None else sharding_of(node)
        spec = Spec(tuple(map(upper, node.shape)), node.dtype, placed.settled())
        cell.hold(node_for(_Absent(spec), node.shape, anywhere=node.device is None))
        self.values[cell], cell.grad = cell.uop, None
