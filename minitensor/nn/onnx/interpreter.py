"""Runs a graph's nodes in order. Each makes a few Tensor calls, or does shape arithmetic.

Nothing is computed, unless a shape or a branch depends on a value. That value is then read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitensor.base.origins import labelled
from minitensor.base.settings import this_thread
from minitensor.dtype import dtypes
from minitensor.engine.values import is_computed, storage_of
from minitensor.errors import CheckpointError, MinitensorError, ShapeError
from minitensor.nn.onnx.definitions import definition
from minitensor.nn.onnx.nodes import Defined, Graph, Node, Slot
from minitensor.nn.onnx.patterns import Patterns
from minitensor.nn.onnx.reader import GraphReader
from minitensor.nn.onnx.registry import READ_INPUTS, Operator
from minitensor.nn.onnx.stored import check_size
from minitensor.nn.onnx.values import (
    MOST_ON_HOST,
    Array,
    Host,
    Value,
    as_tensor,
    fits_host,
    number,
    shape_of,
    tensors_of,
)
from minitensor.tensor import Tensor
from minitensor.uop.rewrite import toposort

# What Python and NumPy raise for inputs that an operator's definition does not allow.
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError)
_NAMED = "_names_its_node"  # marks an error, so that the nodes around a body leave it alone


class Frame:
    """One run of one graph. `values` has those that it captures, and then those still needed."""

    def __init__(self, model: str, values: dict[Slot, Value], outer: Frame | None = None) -> None:
        self.model, self.values, self._outer = model, values, outer

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"its body takes {len(graph.inputs)} inputs, not {len(inputs)}")
        values, patterns = self.values, Patterns()
        values.update((slot, x) for (_, slot), x in zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            given = [None if slot is None else values[slot] for slot in node.inputs]
            label = f"{self.model}:{node.name}"
            with self._naming(node, given):
                with labelled(node.op_type, label):
                    results = self._evaluate(node, given)
                with labelled("", label):  # a fused op has a name of its own
                    self._keep(node, patterns.follow(node, given, results))
            for slot in node.last_uses:
                del values[slot]
                patterns.forget(slot)
        return [values[slot] for _, slot in graph.outputs]

    def _keep(self, node: Node, results: Sequence[Value]) -> None:
        for position, slot in enumerate(node.outputs):
            if slot is None:
                continue
            if position >= len(results):
                raise CheckpointError(f"its output number {position + 1} is not supported")
            value = self.values[slot] = results[position]
            if isinstance(value, Tensor):
                try:
                    check_size("its result", shape_of(value))
                except ValueError as error:
                    raise CheckpointError(str(error)) from None

    @contextlib.contextmanager
    def _naming(self, node: Node, given: Sequence[Value]) -> Iterator[None]:
        try:
            yield
        except (MinitensorError, *_MISFITS) as error:
            if _NAMED in vars(error):
                raise
            named = error
            if isinstance(error, MinitensorError):
                error.args = (f"{self.model}: {node}: {error.args[0]}",)
            else:
                shapes = ", ".join(_described(x) for x in given[:8])
                named = ShapeError(f"{self.model}: {node} cannot take {shapes}: {error}")
                named.__cause__ = error
            vars(named)[_NAMED] = True
            raise named  # noqa: B904

    def _evaluate(self, node: Node, given: list[Value]) -> list[Value]:
        operator = node.operator
        if isinstance(operator, Defined):
            return self._run_definition(node, operator, given)
        kinds = operator.signature.input_kinds(len(given))
        inputs = [
            self._numbers(x, kind) if x is not None and kind in READ_INPUTS else x
            for x, kind in zip(given, kinds, strict=True)
        ]
        attributes = {
            name: _Body(x, self) if isinstance(x, Graph) else x
            for name, x in node.attributes.items()
        }
        if "read" in operator.signature.attributes:
            attributes["read"] = self.read
        data = {n for n, kind in enumerate(kinds) if kind is Tensor and node.inputs[n] is not None}
        return _Call(operator, inputs, data, attributes).results()

    def _run_definition(self, node: Node, defined: Defined, given: list[Value]) -> list[Value]:
        types = tuple(None if x is None else (as_tensor(x).dtype, shape_of(x)) for x in given)

        def expand() -> tuple[Graph, dict[Slot, Value]]:
            function, call = definition(defined, types)
            call.name, reader = node.name, GraphReader()
            with _untraced():  # the constants outlive this call
                return reader.definition(function, call, defined.opsets), reader.constants

        graph, constants = defined.expansions.get(types, expand)
        results = Frame(self.model, dict(constants), self).run(graph, given)
        by_name = {x.name: value for (x, _), value in zip(graph.outputs, results, strict=True)}
        return [by_name.get(f"output{n}") for n in range(len(node.outputs))]

    def _numbers(self, value: Value, kind: Any) -> Any:
        array = self.read(value)
        if kind in (list[int], list[float]):
            return array.reshape(-1).astype(int if kind == list[int] else float).tolist()
        if array.size != 1:
            raise ValueError(f"one number is needed, not {array.size}")
        return kind(array.item())

    def read(self, value: Value) -> Array:
        """The values. Those that later nodes need and that share work with them are kept too."""
        if isinstance(value, Host):
            return value.array
        tensor = as_tensor(value)
        if this_thread.tracer is None and storage_of(tensor.uop) is None:
            tensor._realize_for_read(*_sharing_work(tensor, list(self._alive())))
        return tensor.numpy()

    def _alive(self) -> Iterator[Tensor]:
        frame: Frame | None = self
        while frame is not None:
            yield from (x for value in frame.values.values() for x in tensors_of(value))
            frame = frame._outer


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    tracer, this_thread.tracer = this_thread.tracer, None
    try:
        yield
    finally:
        this_thread.tracer = tracer


def _described(value: Value) -> str:
    if value is None or isinstance(value, list):
        return "nothing" if value is None else f"a sequence of {len(value)}"
    if isinstance(value, Host) and value.array.size <= 8:
        return str(value.array.tolist())
    return f"shape {shape_of(value)}"


class _Call(NamedTuple):
    """An operator with its arguments. `data` has the positions of those that are tensors."""

    operator: Operator
    inputs: list[Any]
    data: set[int]
    attributes: Mapping[str, Any]

    def results(self) -> list[Value]:
        """As arrays, as tensors, or as both: see `Host`."""
        data = [self.inputs[n] for n in self.data]
        is_known = self.operator.host is not None and all(
            isinstance(x, Host) and fits_host(x.array) for x in data
        )
        is_fixed = is_known and not self.operator.grows and all(x.tensor is None for x in data)
        if is_fixed and (arrays := self._on_host()):
            return [Host(x) for x in arrays]
        tensors = self._apply(self.operator.function, as_tensor)
        is_small = is_known and all(x.numel() <= MOST_ON_HOST for x in tensors)
        if is_small and (arrays := self._on_host()):
            return [Host(*pair) for pair in zip(arrays, tensors, strict=True)]
        return tensors

    def _apply(self, function: Any, convert: Callable[[Any], Any]) -> list[Any]:
        inputs = (convert(x) if n in self.data else x for n, x in enumerate(self.inputs))
        result = function(*inputs, **self.attributes)
        return list(result) if type(result) is tuple else [result]

    def _on_host(self) -> list[Array]:
        """The results as small arrays, or none if the host does not work them out."""
        try:
            with np.errstate(all="ignore"):
                results = self._apply(self.operator.host, lambda x: x.array)
        except _MISFITS:
            return []  # the same op on tensors has the better message
        arrays = [np.asarray(x) for x in results if x is not None]
        return arrays if all(map(fits_host, arrays)) else []


def _sharing_work(tensor: Tensor, others: list[Tensor]) -> list[Tensor]:
    """Those whose graph has a part in common with the tensor's, and would compute it again."""
    others = [x for x in others if storage_of(x.uop) is None]
    work = toposort([tensor.uop], is_computed)
    shared = {node for node in work if node.device is not None and storage_of(node) is None}
    for node in toposort([x.uop for x in others], is_computed):
        if not is_computed(node) and not shared.isdisjoint(node.src):
            shared.add(node)
    return [x for x in others if x.uop in shared]


class _Body(NamedTuple):
    """The `Body` that an operator gets for a graph among its attributes."""

    graph: Graph
    outer: Frame

    def __call__(self, *inputs: Value) -> list[Value]:
        captured = {slot: self.outer.values[slot] for slot in self.graph.captures}
        return Frame(self.outer.model, captured, self.outer).run(self.graph, inputs)

    def takes_vector(self, position: int) -> bool:
        return len(self.graph.inputs[position][0].shape or ()) == 1

    def keeps_going(self) -> bool:
        slot: Slot | None = self.graph.outputs[0][1]
        for node in reversed(self.graph.nodes):
            if node.op_type == "Identity" and slot in node.outputs:
                slot = node.inputs[0]
        is_true = slot in self.graph.captures and number(self.outer.values[slot])
        return bool(is_true) or slot == self.graph.inputs[1][1]

    def empty_outputs(self) -> list[Value]:
        return [
            Tensor.zeros(
                (0, *(n if isinstance(n, int) else 0 for n in given.shape or ())),
                dtype=given.dtype or dtypes.float32,
            )
            for given, _ in self.graph.outputs
        ]
