"""The GPU kernel family for scatters that write no position twice, so that all writes run at once.

`schedule/parallel_scatter.py` brings a scatter into that form, and gives the writes that it has
merged away an index of -1. Each work-item makes a few of the writes:

    for i in range(n):                                  i = this work-item's number
        if index[i] >= 0:                  becomes      if i < n and index[i] >= 0:
            out[index[i]] += value[i]                       out[index[i]] += value[i]
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from minitensor.base.target import Target
from minitensor.codegen.gpu.items import enough_items, locate
from minitensor.codegen.loops.axes import accesses, by_stride, count
from minitensor.codegen.loops.builder import Builder, Loops, work_item
from minitensor.codegen.loops.point import Point
from minitensor.helpers import ceildiv, power_of_two
from minitensor.uop.kernel import Kernel
from minitensor.uop.node import capacity

_PER_ITEM = 4  # elements, whose loads overlap


@dataclass(frozen=True)
class GroupScatter:
    items: int  # in a work-group
    each: int  # the elements of one item

    def lower(self, kernel: Kernel) -> Loops:
        builder, (store,) = Builder(kernel.stores), kernel.stores
        pointer, offset, value, wanted = store.src
        inputs = [access for access in accesses(store) if access.src[0] is not pointer]
        counters = by_stride(kernel.rows, sorted(inputs, key=lambda x: -capacity(x.src[0].shape)))
        groups = ceildiv(count(counters), self.items * self.each)
        group, item = work_item(groups, self.items)
        writes = []
        for n in range(self.each):
            known, exists = locate(counters, (group * self.each + n) * self.items + item)
            point = Point(builder, known).gated(exists)
            at, is_wanted = point.values([offset, wanted])
            point = point.knowing({offset: at}).gated(is_wanted)
            (new,) = point.values([value])
            builder.finish(new)
            writes.append((at, new, point.gate))
        for write in writes:
            builder.store(pointer, *write)
        return Loops(builder.sink(), groups)

    def neighbours(self, kernel: Kernel, target: Target) -> Iterable[GroupScatter]:
        return ()


def choose_group_scatter(kernel: Kernel, target: Target) -> GroupScatter | None:
    if len(kernel.stores[0].src) < 4:  # only such a scatter has a gate on its store
        return None
    items = min(target.group_size, power_of_two(count(kernel.rows)))
    plenty = count(kernel.rows) // (2 * enough_items(target))
    return GroupScatter(items, max(1, min(_PER_ITEM, plenty)))
