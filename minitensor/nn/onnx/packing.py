"""Makes packed weights of quantized initializers, so that products and lookups unpack them.

    MatMulNBits(x, codes, scales)                 becomes   Gemm(x, weight)
    MatMul(x, DequantizeLinear(codes, scales))    becomes   MatMul(x, Transpose(weight))

`weight` is one float tensor to its user, under the name of `codes`, as one of `nn.quantize` is.
Only bytes move here. Any other use of quantized values is an expression in `ops/quantized.py`.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.dtype import dtypes
from minitensor.helpers import ceildiv
from minitensor.nn.onnx.nodes import Graph, Node, Slot, ordered
from minitensor.nn.onnx.registry import OPERATORS
from minitensor.nn.onnx.stored import Stored
from minitensor.nn.onnx.values import Array
from minitensor.nn.packed import from_codes
from minitensor.runtime.storage import Slices
from minitensor.tensor import Tensor

_LONGEST_GROUP = 128  # where the file has one scale for a whole row. Each group repeats it
_SHORTEST_GROUP = 16
_SCALES = (dtypes.float16, dtypes.bfloat16, dtypes.float32)


def _fields(packed: Array, bits: int) -> Array:
    """The fields of each byte along the last axis, the lowest first."""
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)


class Packer:
    """`weights` gets the packed tensors, each with the name of the initializer that it replaces."""

    def __init__(self, graph: Graph, initializers: Mapping[Slot, Stored]) -> None:
        self.weights: dict[Slot, tuple[str, Tensor]] = {}
        defaults = {slot for _, slot in graph.inputs}  # a call may replace these
        self._stored: dict[Slot | None, Stored] = {
            slot: x for slot, x in initializers.items() if slot not in defaults
        }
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
        """The initializer. That of 4-bit integers has their shape, and gives them a byte each."""
        if (node := self._unpacks.get(slot)) is None:
            return self._stored.get(slot)
        packed, shape = self._stored[node.inputs[0]], tuple(node.attributes["shape"])
        dtype = dtypes.int8 if node.attributes["signed"] else dtypes.uint8

        def read(index: Slices) -> Array:
            fields = _fields(packed.array().reshape(-1), 4)[: math.prod(shape)]
            return np.asarray((fields << 4).view(dtype.name) >> 4).reshape(shape)[index]

        return packed._replace(shape=shape, dtype=dtype, read=read)

    def _sources(self, slots: Sequence[Slot | None]) -> list[Stored] | None:
        """Codes, scales and perhaps zeros. Codes that several nodes use are left as they are."""
        found = [x for x in map(self._source, slots) if x is not None]
        if len(found) < len(slots) - slots.count(None) or len(self._users[slots[0]]) > 1:
            return None
        codes, scales, *_ = found
        fits = codes.dtype in (dtypes.int8, dtypes.uint8) and scales.dtype in _SCALES
        return found if fits and 0 not in codes.shape else None

    def _add(self, name: str, weight: Tensor) -> Slot:
        slot = next(self._slots)
        self.weights[slot] = name, weight
        return slot

    def _matmul_nbits(self, node: Node) -> None:
        rows, length, group = (node.attributes[name] for name in ("N", "K", "block_size"))
        if not (sources := self._sources(node.inputs[1:4])) or min(rows, length, group) <= 0:
            return
        bits, groups = node.attributes.get("bits", 4), ceildiv(length, group)
        packed, scales, *zeros = (source.array().reshape(rows, -1) for source in sources)
        codes = _fields(packed.reshape(rows, groups * group * bits // 8), bits)[:, :length]
        zeros = [_fields(x, bits)[:, :groups] if x.dtype == np.uint8 else x for x in zeros]
        weight = from_codes(codes, scales, next(iter(zeros), None), bits, group, sources[1].dtype)
        inputs = [node.inputs[0], self._add(sources[0].name, weight), *node.inputs[5:]]
        _replace(node, "Gemm", inputs, transB=True)

    def _dequantize(self, node: Node) -> None:
        """A matrix that is multiplied or looked up. It is packed along the axis that is summed."""
        along = {_summed_axis(user, node.outputs[0]) for user in self._users[node.outputs[0]]}
        if along not in ({0}, {1}) or not (sources := self._sources(node.inputs)):
            return
        summed, shape = int(along == {1}), sources[0].shape
        is_across = node.attributes.get("axis", 1) % 2 == summed  # the scale changes in a sum
        if len(shape) != 2 or any(x.dtype is not sources[0].dtype for x in sources[2:]):
            return
        if block := node.attributes.get("block_size", 0):
            group, fits = block, is_across and block <= shape[summed]
        else:
            group = math.gcd(shape[summed], _LONGEST_GROUP)
            fits = not is_across or math.prod(sources[1].shape) == 1
        if not fits or group <= 0 or group % _SHORTEST_GROUP:
            return
        bits = 4 if node.inputs[0] in self._unpacks else 8
        arrays = [*(source.array() for source in sources), np.zeros((), sources[0].dtype.name)]
        codes, scales, zeros = (x if summed else x.T for x in arrays[:3])
        if not block:
            scales, zeros = scales.reshape(-1, 1), zeros.reshape(-1, 1)
        middle = np.uint8(1 << bits - 1 if codes.dtype == np.int8 else 0)  # makes them unsigned
        is_symmetric = middle and not zeros.any()
        codes, zeros = (np.add(x.view(np.uint8), middle) for x in (codes, zeros))
        dtype = node.attributes.get("output_dtype") or sources[1].dtype
        weight = from_codes(codes, scales, None if is_symmetric else zeros, bits, group, dtype)
        _replace(node, "Identity" if summed else "Transpose", [self._add(sources[0].name, weight)])


def _summed_axis(user: Node, matrix: Slot | None) -> int | None:
    """The axis along which the node reads whole lines of the matrix, if it does."""
    if user.op_type == "Gather" and user.inputs[0] == matrix:
        return None if user.attributes.get("axis") else 1
    if user.op_type in ("MatMul", "Gemm") and user.inputs.index(matrix) == 1:
        return int(user.attributes.get("transB", 0))
    return None


def _replace(node: Node, op_type: str, inputs: list[Slot | None], **attributes: Any) -> None:
    (node.operator,), node.inputs, node.attributes = OPERATORS["", op_type], inputs, attributes
