"""Traces a training step on tensors that have a shape and a sharding, but no memory.

So a model that is too large for this machine can be sharded, run and put back as it was.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from minitensor.base.mesh import Sharding, to_mesh
from minitensor.engine.values import node_for, packed_spec, packing_of
from minitensor.errors import ShardingError
from minitensor.runtime.storage import Storage, TensorSpec
from minitensor.sharding.placement import sharding_of
from minitensor.tensor import Tensor
from minitensor.trace.tracer import External, Tracer
from minitensor.trace.tree import restoring
from minitensor.uop.node import upper


class _AbstractStorage(Storage):
    """Memory that was only imagined. A tensor that the user's code kept may still refer to it."""

    __slots__ = ()

    def __init__(self, spec: TensorSpec) -> None:
        self.spec, self.packed = spec, None

    def __getattr__(self, name: str) -> Any:
        if name != "blocks":
            raise AttributeError(name)
        raise ShardingError(
            "this tensor was made while a step was only being planned, so it has no value. Keep "
            "state in the model's tensors, and drop what loss_fn stored elsewhere during planning."
        )


class AbstractTracer(Tracer):
    """Each tensor from outside looks computed and has no `.grad`, as at the start of a step."""

    def stand_in(self, external: External) -> None:
        node = external.cell.uop
        placed = Sharding.replicated(to_mesh(None)) if node.device is None else sharding_of(node)
        spec = TensorSpec(tuple(map(upper, node.shape)), node.dtype, placed.without_partial())
        if packed := packing_of(node):
            spec = packed_spec(packed, spec.sharding)
        external.set_detached(
            node_for(_AbstractStorage(spec), node.shape, anywhere=node.device is None)
        )
        external.cell.grad, external.sets_grad = None, False

    def start_step(self) -> None:
        """Takes the writes so far, such as sharding the model, as done before the step."""
        for external in self.externals.values():
            self.stand_in(external)


@contextlib.contextmanager
def dry_run(*trees: Any) -> Iterator[AbstractTracer]:
    """A trace after which the model and the inputs also hold the tensor objects that they held."""
    with restoring(*trees), AbstractTracer() as tracer:
        yield tracer


def checked_loss(name: str, loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ShardingError(
            f"{name}: loss_fn must return a tensor of one element, not {loss!r:.80}"
        )
    return loss
