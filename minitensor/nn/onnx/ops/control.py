"""Branches, loops, sequences and optional values.

A loop whose shapes stay the same and which reads nothing becomes a `scan` or a `while_loop`, so it
compiles once and runs in native code. Only trying shows that. After an error it runs in Python, a
round at a time, where its state may grow and an error that is the model's own is raised again.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TypeProto

from minitensor.base.settings import NO_GRAD
from minitensor.dtype import DType
from minitensor.errors import CheckpointError, DTypeError, JitError, MinitensorError
from minitensor.nn.onnx.ops.conv import Ints
from minitensor.nn.onnx.ops.movement import concat
from minitensor.nn.onnx.registry import Body, Read, operator
from minitensor.nn.onnx.values import (
    Host,
    Value,
    as_tensor,
    axis_of,
    number,
    sizes_of,
)
from minitensor.tensor import Tensor
from minitensor.trace.loops import scan, while_loop

_TRUE = Host(np.array(True))
_UNROLLED = 2  # so few rounds gain nothing from a native loop
_MOST_ROUNDS, _MOST_PIECES = 1 << 24, 1 << 16


def _check_repeats(count: float, what: str = "rounds", limit: int = _MOST_ROUNDS) -> None:
    if count > limit:
        raise CheckpointError(f"{count} {what} are past the limit of {limit}")


@operator("If")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if condition else else_branch)())


def _only_tensors(values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(x, Tensor | Host) for x in values):
        raise DTypeError("a native loop has only tensors")
    return [as_tensor(x) for x in values]


def _native(
    step: Callable[[Sequence[Value], list[Tensor]], list[Value]],
    state: Sequence[Value],
    xs: list[Tensor],
) -> list[Value] | None:
    """The last state and the stacked outputs of a `scan`, or None if it cannot be one."""

    def fn(carry: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _only_tensors(step(carry, items))
        return results[: len(state)], results[len(state) :]

    if len(xs[0]) > _UNROLLED:
        with contextlib.suppress(MinitensorError):
            carry, stacks = scan(fn, _only_tensors(state), xs)
            return [*carry, *stacks]
    return None


def _stacked(rows: list[list[Value]], empty: list[Value]) -> list[Value]:
    columns = zip(*rows, strict=True)
    return [Tensor.stack(*map(as_tensor, column)) for column in columns] if rows else empty


def _round_of(body: Body) -> Callable[..., list[Value]]:
    """As in ONNX Runtime, a body may declare the round's number and the condition as vectors."""

    def shaped(x: Value, position: int) -> Value:
        shape = (1,) if body.takes_vector(position) else ()
        if isinstance(x, Host):
            return Host(
                x.array.reshape(shape), None if x.tensor is None else x.tensor.reshape(shape)
            )
        return as_tensor(x).reshape(shape)

    return lambda count, goes, *state: body(shaped(count, 0), shaped(goes, 1), *state)


def _while(
    body: Callable[..., list[Value]], trips: int | None, goes: Value, state: Sequence[Value]
) -> list[Tensor] | None:
    """The last state of a `while_loop`, or None if it cannot be one."""

    def step(now: list[Tensor]) -> list[Tensor]:
        goes, *results = body(*now)
        return [now[0] + 1, as_tensor(goes).reshape(()), *_only_tensors(results)]

    def goes_on(now: list[Tensor]) -> Tensor:
        return now[1] if trips is None else now[1] & (now[0] < trips)

    with contextlib.suppress(MinitensorError):
        start = [Tensor.full((), 0, "int64"), as_tensor(goes).reshape(()), *_only_tensors(state)]
        return while_loop(goes_on, step, start)[2:]
    return None


@operator("Loop")
def loop(
    trips: int | None = None, goes: Value = None, *state: Value, body: Body, read: Read
) -> tuple[Value, ...]:
    """Without `goes`, the standard ignores the body's condition, and ONNX Runtime heeds it."""
    size, goes, empty = len(state), _TRUE if goes is None else goes, body.empty_outputs()
    one_round = _round_of(body)

    def counted(now: Sequence[Value], at: list[Tensor]) -> list[Value]:
        goes, *results = one_round(*at, _TRUE, *now)
        if not number(goes):
            raise JitError("the loop may end early")
        return results

    done: Sequence[Value] | None = None
    if body.keeps_going() and read(goes).item():
        _check_repeats(math.inf if trips is None else trips)
        goes = _TRUE
    if isinstance(goes, Host) and goes.array.item() and 0 < (trips or 0) <= _MOST_ROUNDS:
        done = _native(counted, state, [Tensor.arange(trips, dtype="int64")])
    is_data = any(isinstance(x, Tensor) for x in state)
    if done is None and NO_GRAD and is_data and len(empty) == 1 + size:
        done = _while(one_round, trips, goes, state)  # which has no gradient, and stacks nothing
    if done is not None:
        return tuple(done)
    rows: list[list[Value]] = []
    for count in itertools.count() if trips is None else range(trips):
        if not read(goes).item():
            break
        _check_repeats(count + 1)
        goes, *results = one_round(Host(np.array(count, np.int64)), goes, *state)
        state = tuple(results[:size])
        rows.append(results[size:])
    return *state, *_stacked(rows, empty[1 + size :])


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [n for n in range(x.ndim) if n != axis_of(source, x.ndim)]
    order.insert(axis_of(target, x.ndim), axis_of(source, x.ndim))
    return x.permute(order)


@operator("Scan", since=9)
def scan_along_axes(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> tuple[Value, ...]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"it has no {num_scan_inputs} inputs to scan")
    size, zeros = len(inputs) - num_scan_inputs, itertools.repeat(0)
    given = zip(
        inputs[size:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False
    )
    xs = [_moved(x.flip(axis) if back else x, axis, 0) for x, axis, back in given]
    (length,) = {len(x) for x in xs}
    _check_repeats(length)
    results = _native(lambda now, items: body(*now, *items), inputs[:size], xs)
    if results is None:
        results, rows = list(inputs), []
        for count in range(length):
            results = body(*results[:size], *(x[count] for x in xs))
            rows.append(results[size:])
        results[size:] = _stacked(rows, body.empty_outputs()[size:])
    stacks = map(as_tensor, results[size:])
    made = zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros, strict=False)
    return *results[:size], *(_moved(y.flip(0) if back else y, 0, axis) for y, axis, back in made)


# Sequences, which exporters write for Python's lists. They are lists here too.


def _items(sequence: Value) -> list[Value]:
    if not isinstance(sequence, list):
        raise ValueError("a sequence is needed")
    return list(sequence)


def _sequence(items: Sequence[Value]) -> list[Value]:
    if not all(isinstance(x, Tensor | Host) for x in items):
        raise ValueError("a sequence holds only tensors")
    return list(items)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: DType | None = None) -> list[Value]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*items: Value) -> list[Value]:
    return _sequence(items)


@operator("SequenceLength")
def sequence_length(sequence: Value) -> Host:
    return Host(np.array(len(_items(sequence)), np.int64))


@operator("SequenceAt")
def sequence_at(sequence: Value, position: int) -> Value:
    return _items(sequence)[position]


@operator("SequenceInsert")
def sequence_insert(sequence: Value, item: Value, position: int | None = None) -> list[Value]:
    items = _items(sequence)
    if abs(position or 0) > len(items):
        raise ValueError(f"position {position} is outside the sequence")
    items.insert(len(items) if position is None else position, *_sequence([item]))
    return items


@operator("SequenceErase")
def sequence_erase(sequence: Value, position: int = -1) -> list[Value]:
    del (items := _items(sequence))[position]
    return items


@operator("SequenceMap")
def sequence_map(first: Value, *others: Value, body: Body, outputs: list[bool]) -> tuple[Any, ...]:
    count = len(_items(first))
    columns = [x if isinstance(x, list) else [x] * count for x in (first, *others)]
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return tuple(_sequence([row[n] for row in rows]) for n in range(len(outputs)))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: bool = False) -> Tensor:
    parts = [as_tensor(item) for item in _items(sequence)]
    return Tensor.stack(*parts, dim=axis) if new_axis else concat(*parts, axis=axis)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Value = None, *, axis: int = 0, keepdims: bool = True, read: Read
) -> list[Tensor]:
    sizes = 1 if split is None else read(split).tolist()
    if isinstance(sizes, int):
        _check_repeats(sizes_of(x)[axis] // sizes, "pieces", _MOST_PIECES)
    return list(x.unbind(axis) if split is None and not keepdims else x.split(sizes, axis))


@operator("Optional")
def optional(value: Value = None, *, type: TypeProto | None = None) -> Value:
    return value


@operator("OptionalHasElement")
def optional_has_element(value: Value = None) -> Host:
    return Host(np.array(value is not None))


@operator("OptionalGetElement")
def optional_get_element(value: Value) -> Value:
    if value is None:
        raise ValueError("the value is absent")
    return value
