"""Native loops for ops that do the same for each entry of a batch, such as `solve` and `ctc_loss`.

`scan` traces a user's function on tensors. These ops build their few loops from nodes, where the
batch is axis 0 of every carry. It may be split across devices; all other axes are whole on each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from minitensor.base.mesh import Replicate, Shard, Sharding, to_mesh
from minitensor.dtype import dtypes
from minitensor.sharding.placement import sharding_of
from minitensor.tensor.cell import with_sharding
from minitensor.uop import loops, tensors
from minitensor.uop.node import Dim, UOp
from minitensor.uop.records import Collect

Step = Callable[..., Sequence[UOp]]


class Batch:
    """Where the entries of a batch lie: as they do in `like`."""

    def __init__(self, like: UOp) -> None:
        self._has_devices, self._sharding = (
            like.device is not None,
            Sharding.replicated(to_mesh(None)),
        )
        if like.device is not None:
            kept = [x if x == Shard(0) else Replicate() for x in sharding_of(like).placements]
            self._sharding = Sharding.even(like.device, kept, like.shape)

    def placed(self, x: UOp) -> UOp:
        return with_sharding(x, self._sharding)

    def released(self, x: UOp) -> UOp:
        """A result, which has no devices of its own if the operand had none."""
        return x if self._has_devices else tensors.anywhere(x)

    def repeat(self, count: Dim, step: Step, *carries: UOp, reverse: bool = False) -> list[UOp]:
        """Runs `step(n, *carries)` for each `n` below `count`, and gives the last carries.

        `step` returns the next carries. Any further values are stacked, and given after them.
        """
        counter = loops.new_counter(count, reverse)
        held = self._carried(counter, carries)
        values = step(counter.cast(dtypes.int32), *held)
        outputs = tuple((Collect.STACK, y) for y in values[len(held) :])
        return loops.Loop(counter, held, tuple(values[: len(held)]), outputs).results()

    def until_done(self, most: int, step: Step, *carries: UOp) -> list[UOp]:
        """Runs `goes_on, *carries = step(*carries)` until that is false, or at most so often."""
        counter, copied = loops.new_counter(None), Sharding.replicated(self._sharding.mesh)
        condition = loops.carry(with_sharding(UOp.const(True), copied), counter, 0, copied)
        held = self._carried(counter, carries, first=1)
        goes_on, *values = step(*held)
        goes_on &= counter.cast(dtypes.int32) < most - 1
        return loops.Loop(counter, (condition, *held), (goes_on, *values)).results()[1:]

    def _carried(self, counter: UOp, values: Sequence[UOp], first: int = 0) -> tuple[UOp, ...]:
        numbered = enumerate(values, first)
        return tuple(loops.carry(self.placed(x), counter, at, self._sharding) for at, x in numbered)


def take(x: UOp, axis: int, at: UOp) -> UOp:
    """The slice at a position that is known when it runs. The axis stays, with size 1."""
    return tensors.gather(x, at.expand(tensors.replaced(x.shape, axis, 1)), axis)


def put(x: UOp, axis: int, at: UOp, value: UOp) -> UOp:
    """`x` with that slice replaced. The value is finished first, so that the write is in place."""
    return tensors.scatter(x, at.expand(value.shape), value.contiguous(), axis, None)
