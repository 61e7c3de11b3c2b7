"""Makes packed weights of quantized initializers, so that products and lookups unpack them.

    MatMulNBits(x, codes, scales)                 becomes   Gemm(x, weight)
    MatMul(x, DequantizeLinear(codes, scales))    becomes   MatMul(x, Transpose(weight))

`weight` is one float tensor to its user, under the name of `codes`, as one of `nn.quantize` is.
Only bytes move here. Any other use of quantized values is an expression in `ops/quantized.py`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from minitensor.dtype import from_numpy
from minitensor.helpers import ceildiv
from minitensor.nn.onnx.nodes import Graph, Node, Slot, ordered
from minitensor.nn.onnx.registry import OPERATORS
from minitensor.nn.onnx.stored import Stored
from minitensor.nn.onnx.values import Array
from minitensor.nn.packed import from_codes
from minitensor.tensor import Tensor

_LONGEST_GROUP = 128  # where the file has one scale for a whole row. Each group repeats it
_SHORTEST_GROUP = 16


def _fields(packed: Array, bits: int) -> Array:
    """The fields of each byte along the last axis, the lowest first."""
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)


class Packer:
    """`weights` gets the packed tensors, each with the name of the initializer that it replaces."""

    def __init__(self, graph: Graph, initializers: Mapping[Slot, Stored]) -> None:
        self.weights: dict[Slot, tuple[str, Tensor]] = {}
        defaults = {slot for _, slot in graph.inputs}  # a call may replace these
        self._stored = {slot: x for slot, x in initializers.items() if slot not in defaults}
        self._slots = itertools.count(-1, -1)
        self._users: dict[Slot | None, list[Node]] = defaultdict(list)
        self._unpacks: dict[Slot | None, Node] = {}  # by the 4-bit integers that they give
        for node in graph.walk():
            for slot in node.inputs:
                self._users[slot].append(node)
            if node.op_type == "Unpack" and "signed" in node.attributes:
                self._unpacks[node.outputs[0]] = node

    def rewritten(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            bodies = {name: x for name, x in node.attributes.items() if isinstance(x, Graph)}
            node.attributes |= {name: self.rewritten(body) for name, body in bodies.items()}
            if node.op_type == "MatMulNBits":
                self._matmul_nbits(node)
            elif node.op_type == "DequantizeLinear":
                self._dequantize(node)
        return ordered(graph.inputs, graph.outputs, graph.nodes)

    def _source(self, slot: Slot | None) -> Stored | None:
        slot = self._unpacks[slot].inputs[0] if slot in self._unpacks else slot
        return None if slot is None else self._stored.get(slot)

    def _values(self, slot: Slot | None) -> Any:
        """An initializer's array, or None. Signed integers are shifted to start at zero."""
        if (source := self._source(slot)) is None:
            return None
        array = source.array()
        if slot in self._unpacks:
            shape, signed = map(self._unpacks[slot].attributes.get, ("shape", "signed"))
            return (
                _fields(array.reshape(-1), 4)[: np.prod(shape, dtype=int)].reshape(shape)
                ^ 8 * signed
            )
        return array.view(np.uint8) ^ 128 if array.dtype == np.int8 else array

    def _can_pack(self, codes: Slot | None, scales: Slot | None, zeros: Slot | None) -> bool:
        """Codes that several nodes use stay as they are, so that none is in memory twice."""
        found = [self._source(slot) for slot in (codes, scales, codes if zeros is None else zeros)]
        if found[0] is None or found[1] is None or found[2] is None or 0 in found[0].shape:
            return False
        kinds = found[0].dtype.name in ("int8", "uint8") and found[1].dtype.itemsize in (2, 4)
        return kinds and found[1].dtype.kind == "float" and len(self._users[codes]) == 1

    def _add(self, codes: Slot | None, weight: Tensor) -> Slot:
        slot = next(self._slots)
        self.weights[slot] = getattr(self._source(codes), "name", ""), weight
        return slot

    def _matmul_nbits(self, node: Node) -> None:
        x, packed, scale, zero, _, bias = [*node.inputs, None, None, None][:6]
        rows, length, group = (node.attributes[name] for name in ("N", "K", "block_size"))
        if not self._can_pack(packed, scale, zero) or min(rows, length, group) <= 0:
            return
        bits, groups = node.attributes.get("bits", 4), ceildiv(length, group)
        codes, scales, zeros = map(self._values, (packed, scale, zero))
        codes = _fields(codes.reshape(rows, groups * group * bits // 8), bits)[:, :length]
        if zeros is not None:
            zeros = zeros.reshape(rows, -1)
            zeros = _fields(zeros, bits)[:, :groups] if zeros.dtype == np.uint8 else zeros
        scales, dtype = scales.reshape(rows, groups), from_numpy(scales.dtype)
        weight = self._add(packed, from_codes(codes, scales, zeros, bits, group, dtype))
        _replace(node, "Gemm", [x, weight, bias], transB=True)

    def _dequantize(self, node: Node) -> None:
        """A matrix that is multiplied or looked up. It is packed along the axis that is summed."""
        packed, scale, zero = [*node.inputs, None][:3]
        along = {_summed_axis(user, node.outputs[0]) for user in self._users[node.outputs[0]]}
        if not self._can_pack(packed, scale, zero) or along not in ({0}, {1}):
            return
        (summed,), source, stored = along, self._unpacks.get(packed), self._source(packed)
        shape = source.attributes["shape"] if source else getattr(stored, "shape", ())
        axis, group = node.attributes.get("axis", 1) % 2, node.attributes.get("block_size", 0)
        if len(shape) != 2 or (group and (axis != summed or group % _SHORTEST_GROUP)):
            return
        codes, scales, zeros = map(self._values, (packed, scale, zero))
        is_signed = source.attributes["signed"] if source else "u" not in stored.dtype.name  # type: ignore[union-attr]
        zeros = np.zeros((), np.uint8) if zeros is None and not is_signed else zeros
        if not group:
            group = np.gcd(shape[summed], _LONGEST_GROUP).item()
            if group < _SHORTEST_GROUP or (scales.size > 1 and axis == summed):
                return
            scales, zeros = (x if x is None else x.reshape(-1, 1) for x in (scales, zeros))
        elif summed == 0:
            scales, zeros = (x if x is None else x.T for x in (scales, zeros))
        dtype = node.attributes.get("output_dtype") or from_numpy(scales.dtype)
        bits, codes = 4 if source else 8, codes if summed else codes.T
        weight = self._add(packed, from_codes(codes, scales, zeros, bits, group, dtype))
        _replace(node, "Identity" if summed else "Transpose", [weight])


def _summed_axis(user: Node, matrix: Slot | None) -> int | None:
    """The axis along which the node reads whole lines of the matrix, if it does."""
    if user.op_type == "Gather" and user.inputs[0] == matrix:
        return None if user.attributes.get("axis") else 1
    if user.op_type in ("MatMul", "Gemm") and user.inputs.index(matrix) == 1:
        return int(user.attributes.get("transB", 0))
    return None


def _replace(node: Node, op_type: str, inputs: list[Slot | None], **attributes: Any) -> None:
    (node.operator,), node.inputs, node.attributes = OPERATORS["", op_type], inputs, attributes
