"""Writes each fused group as a step: a kernel over flat buffers, or an exchange between devices.

Tensors become numbered pointers, and indices become offsets by the chosen layouts:

    before:  y[i, j] = x[j, i] + 1, with x of shape (4, 8)
    after:   STORE(p0, 4 * i + j, LOAD(p1, i + 8 * j) + 1)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from minitensor.base.mesh import to_mesh
from minitensor.base.settings import Switch
from minitensor.dtype import dtypes
from minitensor.schedule.canonicalize import is_unset
from minitensor.schedule.copies import MANY
from minitensor.schedule.elements import Elements, Index
from minitensor.schedule.fuse import Fusion, Group
from minitensor.schedule.layout import Layouts
from minitensor.schedule.loop_steps import whole_loop_step
from minitensor.schedule.loops import is_stack_write
from minitensor.schedule.materialize import SEEDED, seed_of
from minitensor.schedule.names import kernel_name
from minitensor.schedule.stages import Stage, attention_index
from minitensor.schedule.steps import Step
from minitensor.uop import tensors
from minitensor.uop.index import TRUE, footprint, is_dense, offset_of
from minitensor.uop.kernel import Kernel, KernelKind
from minitensor.uop.node import UOp, capacity
from minitensor.uop.opcodes import Ops
from minitensor.uop.records import Fixed, ResultArg, Symbol
from minitensor.uop.rewrite import substitute, toposort


def steps_of(fusion: Fusion, layouts: Layouts, outputs: Collection[UOp]) -> list[Step]:
    needed = set(outputs)  # values that must reach memory
    for group in fusion.groups:
        inside = {stage.node for stage in group.members}
        for source in group.call.src if group.call is not None else ():
            needed.update((source, source.src[0]) if source.op is Ops.CARRY else (source,))
        for stage in group.members:
            needed.update(read.source for read in stage.reads if read.source not in inside)
            needed.update([seed_of(stage.node)] if stage.node.op in SEEDED else ())

    results = {
        (value.src[0], value.arg.position): value
        for value in fusion.stored
        if value.op is Ops.RESULT
    }
    steps: dict[Group, Step] = {}
    for group in fusion.groups:
        if group.call is None:
            # A stage is not needed if all that it was stored for turned out to be padding.
            made = [stage.node for stage in group.members]
            if group.kind is KernelKind.ATTENTION:
                made = [results.get((made[0], at), made[0]) for at in range(3)]
            if writes := [value for value in made if value in needed]:
                steps[group] = _KernelWriter(group, fusion.stored, layouts).step(writes)
        elif group.call.op is Ops.LOOP:
            steps[group] = whole_loop_step(group.call, results)
        elif group.call.op is Ops.EXCHANGE:
            steps[group] = _exchange_step(group.call, results)
        elif group.call.op is Ops.COPY:
            steps[group] = _copy_step(group.call)
        else:
            steps[group] = _custom_step(group.call)
    for group, step in steps.items():
        if group.call is not None and group.call.origin is not None:
            step.origin, step.nodes = group.call.origin, (group.call,)
        step.recomputes = any(x.node.op is Ops.DELAY and not x.node.arg for x in group.members)
        step.follows = {steps[source] for source in group.sources if source in steps}
    return list(steps.values())


def _exchange_step(call: UOp, results: dict[tuple[UOp, int], UOp]) -> Step:
    targets = []
    for position, parts in enumerate(call.arg.targets):
        shape = tuple(size for _, size in parts[0].box)
        devices = to_mesh([part.device for part in parts])
        unread = UOp(Ops.RESULT, call.dtype, (call,), ResultArg(position, shape, devices))
        targets.append(results.get((call, position), unread))
    return Step(call.arg, (*call.src, *targets), tuple(targets))


def _copy_step(call: UOp) -> Step:
    places = (ResultArg(*numbered, call.device) for numbered in enumerate(call.arg.shapes))
    targets = tuple(UOp(Ops.RESULT, call.dtype, (call,), place) for place in places)
    return Step(call.arg, (*call.src, *targets), targets)


def _custom_step(call: UOp) -> Step:
    kernel = call.arg.variants[0][1]
    arguments, seeds = list(call.src), {}
    for slot in call.arg.written:
        arguments[slot] = tensors.result(call, slot, call.src[slot], call.device)
        seeds[arguments[slot]] = call.src[slot]
    return _kernel_step(kernel, arguments, list(seeds), seeds, {})


def _kernel_step(
    kernel: Kernel,
    arguments: Sequence[UOp],
    writes: Sequence[UOp],
    seeds: dict[UOp, UOp],
    may_overwrite: dict[UOp, tuple[UOp, ...]],
) -> Step:
    """Numbers the kernel's variables, so that kernels that differ only in those are equal."""
    roots = (*kernel.rows, *kernel.columns, *kernel.stores)
    nodes = toposort(roots, _is_long_sum)
    variables = tuple(node for node in nodes if node.op is Ops.VAR or _is_long_sum(node))
    if variables:
        numbered = {x: _named(x, name) for name, x in enumerate(variables, len(arguments))}
        roots = substitute(roots, numbered)
        rows, loops = len(kernel.rows), len(kernel.rows) + len(kernel.columns)
        kernel = replace(kernel, rows=roots[:rows], columns=roots[rows:loops], stores=roots[loops:])

    seeds = {output: seed for output, seed in seeds.items() if not is_unset(seed)}
    for output, seed in seeds.items():
        if seed not in arguments and list(seeds.values()).count(seed) == 1:
            may_overwrite[output] = (seed,)
    checks = any(node.op is Ops.CHECK for node in nodes)
    return Step(
        kernel, tuple(arguments), tuple(writes), variables, seeds, may_overwrite, checks=checks
    )


def _is_long_sum(node: UOp) -> bool:
    """Whether it is a size like that of a join of many parts, which is better given whole."""
    return node.op is Ops.AFFINE and len(node.src) > MANY and is_dense(node)


def _named(variable: UOp, name: int) -> UOp:
    if variable.op is Ops.VAR:
        return variable.rebuilt((), variable.arg._replace(name=name))
    return UOp(Ops.VAR, dtypes.index, (), Symbol(name, variable.vmin, variable.vmax, is_dense=True))


class _KernelWriter:
    def __init__(self, group: Group, stored: set[UOp], layouts: Layouts) -> None:
        self._group, self._layouts = group, layouts
        self._defined: dict[UOp, tuple[Index, UOp]] = {}
        self._elements = Elements(stored, self._read)
        self._pointers: dict[UOp, UOp] = {}
        self._offsets_read: dict[UOp, set[UOp]] = defaultdict(set)

    def _pointer(self, value: UOp) -> UOp:
        if value not in self._pointers:
            slot = len(self._pointers)
            self._pointers[value] = UOp.placeholder((capacity(value.shape),), value.dtype, slot)
        return self._pointers[value]

    def _define(self, stage: Stage) -> tuple[Index, UOp]:
        index, value = stage.define(self._elements, self._group.members[stage])
        if self._group.kind is KernelKind.ROW and value.op is not Ops.ACCUMULATE:
            # It was worth storing, so a row with several passes should keep it between them.
            value = value.contiguous()
        return index, value

    def _read(self, source: UOp, index: Index, gate: UOp) -> UOp:
        if source in self._defined:
            return self._defined[source][1]
        offset = offset_of(index, self._layouts.strides(source))
        self._offsets_read[source].add(offset)
        if offset.op is Ops.CONST and gate is TRUE and (room := capacity(source.shape)) > 1:
            offset = UOp(Ops.VAR, dtypes.index, (), Symbol(Fixed(offset.arg), 0, room - 1))
        gates = () if gate is TRUE else (gate,)
        return UOp(Ops.LOAD, source.dtype, (self._pointer(source), offset, *gates), ())

    def _result(self, result: UOp) -> tuple[Index, UOp]:
        (counters, call), position = self._defined[result.src[0]], result.arg.position
        index = attention_index(call.arg.results[position], counters)
        return index, UOp(Ops.RESULT, result.dtype, (call,), ResultArg(position, (), None))

    def step(self, writes: Sequence[UOp]) -> Step:
        group = self._group
        pointers = [self._pointer(node) for node in writes]
        for stage in sorted(group.members, key=lambda stage: stage.position):
            self._defined[stage.node] = self._define(stage)
        stores = []
        for node, pointer in zip(writes, pointers, strict=True):
            index, value = self._result(node) if node.op is Ops.RESULT else self._defined[node]
            offset = offset_of(index, self._layouts.strides(node))
            if node.op is Ops.SCATTER and node.arg.op is not None:
                value = UOp(Ops.LOAD, value.dtype, (pointer, offset), ()).alu(node.arg.op, value)
            gates = (index[node.arg.axis] >= 0,) if tensors.is_distinct(node) else ()
            stores.append(UOp(Ops.STORE, dtypes.void, (pointer, offset, value, *gates)))

        seeds = {node: seed_of(node) for node in writes if node.op in SEEDED}
        may_overwrite = {}
        if all(map(is_stack_write, seeds)) and _stores_last(group):
            for node, store in zip(writes, stores, strict=True):
                may_overwrite[node] = self._read_only_at(store, node)
        nodes = (list(self._defined), self._elements.inlined()) if Switch.on else ([], [])
        name, origin = kernel_name(group.kind, (*group.rows, *group.columns), *nodes)
        kernel = Kernel(name, group.kind, group.rows, group.columns, tuple(stores))
        step = _kernel_step(kernel, list(self._pointers), writes, seeds, may_overwrite)
        step.origin, step.nodes = origin, (*nodes[0], *nodes[1])
        return step

    def _read_only_at(self, store: UOp, output: UOp) -> tuple[UOp, ...]:
        """The values of which each element is read just before the same one is written.

        One of the plan's inputs is left to the outputs that are computed from it.
        """
        used = set(toposort(store.src[2:]))
        return tuple(
            source
            for source, offsets in self._offsets_read.items()
            if offsets == {store.src[1]}
            and (source.op is not Ops.PARAM or self._pointers[source] in used)
            and source is not output
            and source.dtype.itemsize == output.dtype.itemsize
            and footprint(source.shape) == footprint(output.shape)
        )


def _stores_last(group: Group) -> bool:
    """Whether a row is stored only once all of it has been read."""
    if group.kind is KernelKind.SORT:  # a merge of runs writes while others still search them
        return all(len(stage.node.src) == 1 for stage in group.members)
    if group.kind is not KernelKind.ROW:
        return group.kind is not KernelKind.ATTENTION
    rows = capacity([row.src[0] for row in group.rows])
    return all(capacity(stage.node.shape) == rows for stage in group.members)
