"""`OnnxRunner`: opens a file, holds its weights, and checks the inputs of each call."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from minitensor.base.formats import Format
from minitensor.base.mesh import Mesh
from minitensor.dtype import to_numpy
from minitensor.errors import CheckpointError, DTypeError, OptionError, ShapeError
from minitensor.nn.onnx.interpreter import Frame
from minitensor.nn.onnx.nodes import Declared, Graph, Slot
from minitensor.nn.onnx.packing import Packer
from minitensor.nn.onnx.reader import GraphReader
from minitensor.nn.onnx.values import Host, Value, as_tensor, fits_host
from minitensor.nn.onnx.weights import sort_initializers
from minitensor.nn.readers import File, checking_file
from minitensor.tensor import Tensor
from minitensor.tensor.arguments import static_size
from minitensor.tensor.scalars import RANK

MOST_BYTES = 1 << 31  # protobuf's own limit. Larger models keep their weights in external files


@contextlib.contextmanager
def opened(model: File | onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """The parsed model. What the block finds wrong with it becomes a CheckpointError."""
    if isinstance(model, onnx.ModelProto):
        try:
            yield model
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"cannot read the ONNX model: {error}") from error
        return
    # Text that is not UTF-8 is parsed as bytes, which fail as a TypeError where they are used.
    with checking_file(model, DecodeError, TypeError, expected=[Format.ONNX]):
        status = os.stat(model)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise ValueError("it is empty, or not a regular file")
        if status.st_size >= MOST_BYTES:
            raise ValueError("it is past the format's limit of 2 GiB")
        yield onnx.ModelProto.FromString(Path(model).read_bytes())


class OnnxRunner:
    """An ONNX model, from a path or an `onnx.ModelProto`.

    It is an ordinary model: `weights` has its tensors by the names of their initializers, and they
    can be trained, sharded and planned. `inputs` and `outputs` have what the file declares.

    >>> import onnx.parser
    >>> from minitensor.nn.onnx import OnnxRunner
    >>> text = "<opset_import: [\\"\\" : 21]> g (float[N] x) => (float[N] y) { y = Relu(x) }"
    >>> OnnxRunner(onnx.parser.parse_model(text))({"x": Tensor([-1.0, 2.0])})["y"].tolist()
    [0.0, 2.0]
    """

    def __init__(self, model: File | onnx.ModelProto) -> None:
        with opened(model) as proto:
            path = None if isinstance(model, onnx.ModelProto) else Path(model).absolute()
            reader = GraphReader(path and path.parent, proto.functions)
            graph = reader.model(proto)
            packer = Packer(graph, reader.initializers)
            graph = packer.rewritten(graph)
            weights, constants = sort_initializers(graph, reader.initializers, reader.constants)
        self.weights: dict[str, Tensor] = {}
        keys: dict[Slot, str] = {}
        for slot, (name, tensor) in (weights | packer.weights).items():
            keys[slot] = (
                f"{slot}.{name}" if name in self.weights else str(name)
            )  # as in two branches
            self.weights[keys[slot]] = tensor
        self.inputs = tuple(given for given, _ in graph.inputs)
        self.outputs = tuple(given for given, _ in graph.outputs)
        program = _Program(
            path.name if path else "model", graph, keys, reader.constants | constants
        )
        self._run = program.run  # as a method, in which no search for tensors finds the constants

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, for tensors or arrays by name. A sequence is a list of them.

        Arrays go to the devices of the weights. An input is cast to the dtype that the file
        declares, unless that would drop fractions. An axis that it leaves open can have any size.
        """
        return self._run(self.weights, inputs)

    def __repr__(self) -> str:
        inputs, outputs = ("; ".join(map(str, given)) for given in (self.inputs, self.outputs))
        return f"OnnxRunner({inputs} -> {outputs})"


class _Program:
    """All of a model but its weights. It never changes, so copies of the model share it."""

    def __init__(
        self, name: str, graph: Graph, keys: dict[Slot, str], constants: dict[Slot, Value]
    ) -> None:
        self._name, self._graph, self._keys, self._constants = name, graph, keys, constants

    def __deepcopy__(self, memo: object) -> _Program:
        return self

    def run(self, weights: Mapping[str, Tensor], inputs: Mapping[str, Any]) -> dict[str, Any]:
        names = [given.name for given, _ in self._graph.inputs]
        if not isinstance(inputs, Mapping):
            raise DTypeError(f"{self._name}: takes a dict with the inputs {names!s:.400}")
        if unknown := [name for name in inputs if name not in names]:
            raise OptionError(f"{self._name}: has no input {unknown[0]!r}, only {names!s:.400}")
        values = self._constants | {slot: weights[key] for slot, key in self._keys.items()}
        placed = (
            x.uop.device for x in (*weights.values(), *inputs.values()) if isinstance(x, Tensor)
        )
        mesh = next((x for x in placed if x is not None), None)
        given = []
        for declared, slot in self._graph.inputs:
            if (value := inputs.get(declared.name)) is not None:
                given.append(self._input(declared, value, mesh))
            elif declared.is_optional:
                given.append(values.get(slot))
            else:
                raise OptionError(f"{self._name}: the input {declared} is missing")
        results = Frame(self._name, values).run(self._graph, given)
        outputs = zip(self._graph.outputs, results, strict=True)
        return {declared.name: _output(value) for (declared, _), value in outputs}

    def _input(self, declared: Declared, value: Any, mesh: Mesh | None) -> Value:
        if declared.kind == "sequence":
            if not isinstance(value, list | tuple):
                raise DTypeError(f"{self._name}: the input {declared} must be a list")
            item = declared._replace(kind="tensor", shape=None)
            return [self._input(item, x, mesh) for x in value]
        is_data = isinstance(value, np.ndarray | np.generic | list | tuple | int | float)
        array = np.asarray(value) if is_data else None
        tensor = (
            value if isinstance(value, Tensor) else Tensor(value if array is None else array, mesh)
        )
        dtype, wanted = declared.dtype or tensor.dtype, declared.shape
        shape = tuple(static_size(self._name, size) for size in tensor.shape)
        if RANK[tensor.dtype.kind] > RANK[dtype.kind] and 0 not in shape:
            raise DTypeError(f"{self._name}: the input {declared} was given {tensor.dtype.name}")
        if wanted is not None and (
            len(wanted) != len(shape)
            or any(isinstance(n, int) and n != size for n, size in zip(wanted, shape, strict=True))
        ):
            raise ShapeError(f"{self._name}: the input {declared} was given the shape {shape}")
        if tensor.dtype is not dtype:
            is_narrowed = array is not None and array.size and dtype.kind in ("int", "uint")
            if (
                is_narrowed
                and not dtype.min <= int(np.min(value)) <= int(np.max(value)) <= dtype.max
            ):
                raise DTypeError(f"{self._name}: the values for the input {declared} do not fit it")
            tensor = tensor.cast(dtype)
        if (
            array is not None
            and fits_host(array)
            and fits_host(array := array.astype(to_numpy(dtype)))
        ):
            return Host(array, tensor)
        return tensor


def _output(value: Value) -> Any:
    """A tensor of its own, so that a write to it reaches no input and no weight."""
    if isinstance(value, list):
        return [_output(item) for item in value]
    return None if value is None else as_tensor(value).clone()
