"""The parameters of `fully_shard` (FSDP), which are stored in shards and gathered for each use.

Where an op reads such a parameter, it gets an all-gather of the stored node. The backward pass
gathers it again, and its gradient is reduce-scattered.
"""

from __future__ import annotations

from typing import NamedTuple

from minitensor.autodiff.rematerialize import remat_of
from minitensor.base.mesh import Sharding
from minitensor.dtype import DType
from minitensor.engine.values import unannotated
from minitensor.sharding.placement import sharding_of
from minitensor.uop import tensors
from minitensor.uop.node import UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import ELEMENTWISE, VIEWS
from minitensor.uop.records import Callee, Remat
from minitensor.uop.rewrite import map_graph

_ONE_TO_ONE = ELEMENTWISE | VIEWS | {Ops.DETACH, Ops.CONTIGUOUS, Ops.CAT, Ops.UPDATE, Ops.SCATTER}


def _gradient_to_source(gradient: UOp, node: UOp) -> tuple[UOp]:
    """Straight to the source's placement. From a partial sum, that is one reduce-scatter."""
    if node.src[1].device is None:
        return (gradient,)
    return (tensors.reshard(gradient, sharding_of(node.src[1]).without_partial()),)


def moved_both_ways(value: UOp, sharding: Sharding) -> UOp:
    """The value with another sharding. Its gradient comes back with the first."""
    if value.device is not None and sharding_of(value) == sharding:
        return value
    return tensors.with_gradient(tensors.reshard(value, sharding), [value], _gradient_to_source)


class GatheredParam(NamedTuple):
    sharding: Sharding
    dtype: DType | None = None  # in which it travels
    triggers: tuple[UOp, ...] = ()  # it is gathered after these, and so anew for each microbatch

    def of(self, stored: UOp) -> UOp:
        sent = stored.cast(self.dtype or stored.dtype)
        if self.triggers:
            sent = UOp(Ops.DELAY, sent.dtype, (sent, *self.triggers), True)
        gathered = tensors.reshard(sent, self.sharding)
        value = tensors.with_gradient(gathered.cast(stored.dtype), [stored], _gradient_to_source)
        return tensors.call(value, [stored], Callee(remat=Remat.RESULT))


def from_stored(value: UOp, stored: UOp) -> UOp:
    """For an update such as `w - lr * grad`, which must not start from a rounded copy of `w`."""

    def rebuild(node: UOp, sources: tuple[UOp, ...]) -> UOp:
        if remat_of(node) is Remat.RESULT and node.src[1] is stored:
            return unannotated(stored).detach()
        return node.with_src(*sources)

    return map_graph([value], rebuild, lambda node: node.op not in _ONE_TO_ONE)[value]
