"""Weights that a jitted function only reads are packed once, and not by every product that runs.

    before:  inputs x, w:  x @ w.T
    after:   inputs x, p:  the same product of x and p, where a recipe computes p from w

The copy belongs to the weight's `Storage`, so it cannot outlive those values or differ from them:
new values have another `Storage`, or clear the copies when they take over this one. A weight's
copies hold each of its elements about once, and go when nothing has their recipes any more.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minitensor.base.mesh import Sharding
from minitensor.base.settings import NOOPT, PREPACK
from minitensor.dtype import DType
from minitensor.engine.realize import compute
from minitensor.engine.values import is_computed, node_for
from minitensor.runtime.allocator import HOST
from minitensor.runtime.backend import target_of
from minitensor.runtime.storage import Storage, TensorSpec
from minitensor.schedule.prepacking import with_packed
from minitensor.uop import tensors
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.rewrite import map_graph, substitute, toposort

_FEWEST_ELEMENTS = 1024
_SHARE_OF_MEMORY = 8  # one function's copies take at most this fraction of the machine's memory
_STEPS = (Ops.RESHAPE, Ops.PERMUTE, Ops.FLIP, Ops.SHRINK, Ops.CAST)

_any_weights: weakref.WeakValueDictionary[TensorSpec, UOp] = weakref.WeakValueDictionary()


class Recipe(NamedTuple):
    """How a weight is packed. Nodes are interned, so equal recipes have the same `copy`."""

    weight: UOp  # it stands for any weight with its spec, and never has memory
    copy: UOp
    elements: int  # how many of the weight's the copy holds

    def is_held_by(self, storage: Storage) -> bool:
        return storage.packed is not None and self.copy in storage.packed

    def of(self, storage: Storage) -> Storage | None:
        """The copy, which is computed if it is not there. None if other copies leave no room."""
        if storage.packed is None:
            storage.packed = weakref.WeakKeyDictionary()
        elif (found := storage.packed.get(self.copy)) is not None:
            return found[0]
        taken = sum(elements for _, elements in storage.packed.values())
        if taken + self.elements > capacity(self.weight.shape):
            return None
        made: list[Storage] = []
        compute([*substitute([self.copy], {self.weight: node_for(storage)})], made.extend)
        storage.packed[self.copy] = made[0], self.elements
        return made[0]


def _is_fixed(step: UOp) -> bool:
    sizes = (*step.shape, *(step.arg.starts if step.op is Ops.SHRINK else ()))
    return step.op in _STEPS and UOp not in map(type, sizes)


def _in_fused_calls(nodes: Sequence[UOp]) -> set[UOp]:
    """The bodies of calls that a kernel of their own may replace."""
    calls = (x for x in nodes if x.op is Ops.CALL and not tensors.is_annotation(x))
    bodies = ((x, toposort(x.src[:1], x.src[1:].__contains__)) for x in calls)
    return {node for call, body in bodies for node in body if node not in call.src[1:]}


class PackedWeights:
    """`roots` has the same values as the given ones, and reads packed copies where it can."""

    def __init__(self, roots: Sequence[UOp], stays: Callable[[UOp], bool], is_first: bool) -> None:
        """`stays` says which inputs are weights that the graph leaves as they are.

        Unless this `is_first`, a weight without a copy has changed since, and is likely to again.
        """
        self.roots, self._stays, self._is_first = roots, stays, is_first
        self.copies: dict[tuple[UOp, Recipe], UOp] = {}  # by their weights and recipes
        self._room = HOST.largest // _SHARE_OF_MEMORY
        nodes = toposort(roots, is_computed) if PREPACK and not NOOPT else []
        self._products = {
            x for x in nodes if x.op is Ops.DOT and any(self._weight_under(x, n) for n in (0, 1))
        }
        if self._products:
            self._products -= _in_fused_calls(nodes)
            new = map_graph(roots, self._rebuilt, is_computed)
            self.roots = [new[root] for root in roots]

    def _weight_under(self, dot: UOp, side: int) -> tuple[UOp, list[UOp]] | None:
        """The weight that each device holds whole, and the views and casts on the way from it."""
        steps, node = [], dot.src[side]
        while not is_computed(node):
            if _is_fixed(node):
                steps.append(node)
            elif not tensors.is_annotation(node) and node.op is not Ops.ANYWHERE:
                return None
            node = node.src[0]
        if is_computed(dot) or dot.device is None or not self._stays(node):
            return None
        spec = node.memory.spec
        is_plain = type(spec.dtype) is DType and spec.sharding == Sharding.replicated(dot.device)
        is_worth = capacity(dot.src[side].shape) >= _FEWEST_ELEMENTS
        return (node, steps) if is_plain and is_worth else None

    def _rebuilt(self, node: UOp, sources: tuple[UOp, ...]) -> UOp:
        new = node.with_src(*sources)
        new.origin = new.origin or node.origin
        for side in (1, 0) if node in self._products else ():
            found = self._weight_under(new, side)
            if found is not None and (packed := self._packed(new, side, *found)) is not None:
                return packed
        return new

    def _packed(self, dot: UOp, side: int, weight: UOp, steps: list[UOp]) -> UOp | None:
        spec = weight.memory.spec
        operand = any_weight = _any_weights.setdefault(spec, tensors.buffer(*spec))
        for step in reversed(steps):
            operand = step.with_src(operand)

        def copy_of(packed: UOp) -> UOp | None:
            recipe, storage = Recipe(any_weight, packed, capacity(operand.shape)), weight.memory
            is_wanted = self._is_first or recipe.is_held_by(storage)
            if not is_wanted or packed.dtype.itemsize > weight.dtype.itemsize:
                return None
            if (weight, recipe) not in self.copies:
                size = capacity(packed.shape) * packed.dtype.itemsize
                if size > self._room or (copy := recipe.of(storage)) is None:
                    return None
                self.copies[weight, recipe] = node_for(copy)
                self._room -= size
            return self.copies[weight, recipe]

        assert dot.device is not None
        like = dot.with_src(*tensors.replaced(dot.src, side, operand))
        return with_packed(like, side, target_of(dot.device.devices[0]), copy_of)
