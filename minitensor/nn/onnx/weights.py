"""Sorts a model's initializers into parameters, frozen weights and constants.

A file does not say which is which, so their uses decide:

| Initializer | Is |
|---|---|
| One that decides a shape, as the scales of `Resize` do; a scalar; a few sizes | A constant |
| Integers, one float, running statistics and the scales of a quantization | A frozen weight |
| Any other | A parameter |

Weights are in the state dict. Constants are not, and the host knows them without a read.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from minitensor.dtype import dtypes
from minitensor.nn.onnx.nodes import Graph, Node, Slot
from minitensor.nn.onnx.registry import READ_INPUTS, Operator
from minitensor.nn.onnx.stored import Stored
from minitensor.nn.onnx.values import MOST_ON_HOST, Host, Value, constant, fits_host
from minitensor.tensor import Tensor

_SAME_VALUES = ("Identity", "Cast", "CastLike", "Concat", "Reshape", "Squeeze", "Unsqueeze")
_MOST_SIZES = 1 << 16  # in one list, such as that of a `Split`


def _has_host_form(node: Node) -> bool:
    return node.op_type == "Identity" or getattr(node.operator, "host", None) is not None


def _sources(node: Node) -> list[Slot | None]:
    """The inputs whose values matter. Of the second of a `CastLike`, only the dtype does."""
    return node.inputs[:1] if node.op_type == "CastLike" else node.inputs


def _shape_deciding(nodes: Sequence[Node], known: Iterable[Slot]) -> set[Slot | None]:
    """What an operator reads, and the `known` values from which the host can work that out."""
    on_host: set[Slot | None] = {None, *known}
    makers = []
    for node in nodes:
        if node.op_type in ("Shape", "Size"):
            on_host.update(node.outputs)
        elif _has_host_form(node) and on_host.issuperset(_sources(node)):
            on_host.update(node.outputs)
            makers.append(node)
    deciding = {
        slot
        for node in nodes
        if isinstance(node.operator, Operator)
        for slot, kind in zip(
            node.inputs, node.operator.signature.input_kinds(len(node.inputs)), strict=True
        )
        if kind in READ_INPUTS and slot is not None
    }
    return _with_sources(deciding, makers)


def _with_sources(slots: Iterable[Slot | None], nodes: Sequence[Node]) -> set[Slot | None]:
    """The values, and those from which these nodes make them."""
    found = set(slots)
    for node in reversed(nodes):
        if found.intersection(slot for slot in node.outputs if slot is not None):
            found.update(_sources(node))
    return found


def _statistics_and_scales(nodes: Sequence[Node]) -> Iterator[Slot | None]:
    scales = {x for node in nodes if node.op_type == "DynamicQuantizeLinear" for x in node.outputs}
    for node in nodes:
        frozen = node.operator.frozen if isinstance(node.operator, Operator) else ()
        yield from (slot for position, slot in enumerate(node.inputs) if position in frozen)
        if node.op_type == "Mul" and scales.intersection(node.inputs):
            yield from node.inputs  # a weight's scale meets that of the activations


def sort_initializers(
    graph: Graph, initializers: Mapping[Slot, Stored], constants: Iterable[Slot]
) -> tuple[dict[Slot, tuple[str, Tensor]], dict[Slot, Value]]:
    """The weights with their names, and the constants. Those that nothing uses are left out."""
    nodes, used = list(graph.walk()), {*graph.captures, *(slot for _, slot in graph.inputs)}
    initializers = {slot: x for slot, x in initializers.items() if slot in used}
    sizes = {slot: math.prod(x.shape) for slot, x in initializers.items()}
    small = (slot for slot, size in sizes.items() if size <= _MOST_SIZES)
    deciding = _shape_deciding(nodes, [*constants, *small])
    copies = [node for node in nodes if node.op_type in _SAME_VALUES]
    frozen = _with_sources(_statistics_and_scales(nodes), copies)
    weights: dict[Slot, tuple[str, Tensor]] = {}
    known: dict[Slot, Value] = {}
    for slot, stored in initializers.items():
        size = sizes[slot]
        are_sizes = (
            stored.dtype in (dtypes.int32, dtypes.int64, dtypes.bool) and size <= MOST_ON_HOST
        )
        if (slot in deciding and size <= _MOST_SIZES) or are_sizes or not size or not stored.shape:
            array = stored.array()
            known[slot] = Host(array, None if fits_host(array) else constant(array))
        else:
            is_float = stored.dtype.kind == "float" and stored.dtype.itemsize > 1
            is_trained = is_float and size > 1 and slot not in frozen
            weights[slot] = stored.name, stored.tensor().requires_grad_(is_trained)
    return weights, known
