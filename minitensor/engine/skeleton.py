"""Takes a graph's structure apart into a skeleton, and the sizes and numbers that fill it.

Graphs with one skeleton are the same program on other sizes, offsets or Python numbers:

    before:  MUL(SHRINK(input 0: (100,), starts=(7,), shape=(4,)), 0.5)
    after:   MUL(SHRINK(input 0: (_,), starts=(_,), shape=(_,)), _)
             with the sizes 100, 4 and the numbers 7, 0.5

A number is an offset or a CONST node. Each use of a constant is a number of its own, since two
that are equal now need not stay so.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minitensor.dtype import DType, dtypes
from minitensor.engine.graph import Entry, Structure, nodes_of
from minitensor.uop.node import Dim, UOp
from minitensor.uop.opcodes import Ops
from minitensor.uop.opinfo import INFO

_NUMERIC = frozenset(dtypes.all) - {dtypes.bool, dtypes.index}
_SHAPE_IS_ARG = frozenset({Ops.RESHAPE, Ops.EXPAND, Ops.EMPTY})
_MAY_DO_NOTHING = frozenset({Ops.RESHAPE, Ops.EXPAND, Ops.PAD, Ops.SHRINK})
_NO: Any = (), (), ()  # bones, sizes or numbers
_flattened = itertools.chain.from_iterable


def _blank_fields(record: Any) -> tuple[int | None, ...]:
    names = record._fields if record and tuple in record.__bases__ else ()
    return tuple(names.index(name) if name in names else None for name in ("shape", "starts"))


# For each op whose record holds a shape or offsets, the positions of those two fields.
_FIELDS = {op: at for op, info in INFO.items() if (at := _blank_fields(info.arg)) != (None, None)}

Skeleton = Structure  # with a count in place of each shape or offsets, and a dtype for a constant


class Filling(NamedTuple):
    """What stands in a skeleton's blanks, in their order."""

    sizes: tuple[Dim, ...]
    numbers: tuple[Dim, ...]


def split(structure: Structure) -> tuple[Skeleton, Filling]:
    bones, sizes, numbers = zip(*map(_blanked, structure[0]), strict=True) if structure[0] else _NO
    return (bones, structure[1]), Filling((*_flattened(sizes),), (*_flattened(numbers),))


@functools.lru_cache(maxsize=1 << 13)  # most entries stay as they are from step to step
def _blanked(entry: Entry) -> tuple[Entry, Sequence[Dim], Sequence[Dim]]:
    """Its bone, its sizes and its numbers."""
    sizes: list[Dim] = []
    numbers: list[Dim] = []
    op, dtype, arg, sources = entry
    if op in _SHAPE_IS_ARG:
        sizes += arg
        arg = len(arg)
    elif op in _FIELDS:
        arg = list(arg)
        for at, values in zip(_FIELDS[op], (sizes, numbers), strict=True):
            if at is not None:
                values += arg[at]
                arg[at] = len(arg[at])
        arg = tuple(arg)
    elif op is Ops.IOTA:
        sizes.append(arg)
        arg = None
    elif op is Ops.COUNTER and arg.length is not None and not arg.stages:
        sizes.append(arg.length)
        arg = arg._replace(length=0)
    if UOp in map(type, sources):
        numbers += filter(_is_number, sources)
        sources = tuple([x.dtype if _is_number(x) else x for x in sources])
    return (op, dtype, arg, sources), tuple(sizes), tuple(numbers)


def _is_number(source: object) -> bool:
    return type(source) is UOp and source.op is Ops.CONST and source.dtype in _NUMERIC


def kinds_of_offsets(structure: Structure) -> dict[int, object]:
    """By position among the numbers. Offsets are of one kind in equal slices of equal shapes."""
    kinds: dict[int, object] = {}
    first = 0
    for entry, node in zip(structure[0], nodes_of(structure), strict=True):
        for axis in range(len(getattr(node.arg, "starts", ()))):
            kinds[first + axis] = node.op, node.src[-1].shape, node.shape, axis
        first += len(_blanked(entry)[2])
    return kinds


def join(skeleton: Skeleton, filling: Filling) -> Structure:
    """The inverse of `split`."""
    sizes, numbers = map(iter, filling)
    return tuple(_filled(bone, sizes, numbers) for bone in skeleton[0]), skeleton[1]


def _filled(bone: Entry, sizes: Iterator[Dim], numbers: Iterator[Dim]) -> Entry:
    op, dtype, arg, sources = bone
    if op in _SHAPE_IS_ARG:
        arg = tuple(itertools.islice(sizes, arg))
    elif op in _FIELDS:
        fields = list(arg)
        for at, values in zip(_FIELDS[op], (sizes, numbers), strict=True):
            if at is not None:
                fields[at] = tuple(itertools.islice(values, fields[at]))
        arg = INFO[op].arg(*fields)  # type: ignore[misc]
    elif op is Ops.IOTA:
        arg = next(sizes)
    elif op is Ops.COUNTER and arg.length is not None and not arg.stages:
        arg = arg._replace(length=next(sizes))
    return op, dtype, arg, tuple(next(numbers) if type(x) is DType else x for x in sources)


def filling_for(skeleton: Skeleton, structure: Structure) -> Filling | None:
    """What makes another skeleton compute the same as this structure, if anything does.

    By coincidence, a graph may lack nodes that its like have: two values are equal and so are one
    node, or a slice takes everything. So several of the skeleton's nodes may stand for one of ours.
    """
    (bones, wanted), (entries, outputs) = skeleton, structure
    if len(wanted) != len(outputs):
        return None
    ours: dict[int, Entry] = {}
    images: dict[int, int] = {}
    shapes: list[UOp] = []
    pending = list(zip(wanted, outputs, strict=True))
    while pending:
        theirs, own = pending.pop()
        if theirs in images:
            if images[theirs] != own:
                return None
            continue
        images[theirs], bone, entry = own, bones[theirs], entries[own]
        if not _is_alike(bone, entry):
            if bone[0] not in _MAY_DO_NOTHING:
                return None
            shapes = shapes or nodes_of(structure)
            if not _is_alike(bone, entry := _doing_nothing(bone[0], shapes[own], own)):
                return None
        ours[theirs] = entry
        pending += (pair for pair in zip(bone[3], entry[3], strict=True) if type(pair[0]) is int)
    if len(ours) < len(bones):
        return None
    return split((tuple(ours[at] for at in range(len(bones))), outputs))[1]


def _is_alike(bone: Entry, entry: Entry) -> bool:
    """Whether an entry has this bone, whichever entries its sources are."""

    def outline(bone: Entry) -> Any:
        return *bone[:3], [None if type(source) is int else source for source in bone[3]]

    return bone[0] is entry[0] and outline(bone) == outline(_blanked(entry)[0])


def _doing_nothing(op: Ops, value: UOp, position: int) -> Entry:
    shape = value.shape
    arg = shape if op in _SHAPE_IS_ARG else INFO[op].arg((0,) * len(shape), shape)  # type: ignore[misc]
    return op, value.dtype, arg, (position,)
