"""`python -m minitensor.nn.onnx FILE`: shows a model's inputs and outputs, and times it."""

from __future__ import annotations

import argparse
import sys
import time
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitensor.errors import JitError, MinitensorError
from minitensor.jit import TinyJit
from minitensor.nn.onnx.nodes import Declared
from minitensor.nn.onnx.reader import declared, printable
from minitensor.nn.onnx.runner import OnnxRunner, opened
from minitensor.nn.onnx.stored import check_size
from minitensor.nn.readers import checking_file
from minitensor.tensor import Tensor
from minitensor.trace.tree import tensors_in

_OPEN_SIZE = 32


def _say(line: str, **options: Any) -> None:
    print(printable(line), flush=True, **options)


def _sizes(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is neither AXIS=SIZE nor INPUT=SIZE,SIZE,...")
    return name, tuple(map(int, sizes.split(",")))


def _describe(path: str) -> None:
    """This much is shown also of a model that we cannot run."""
    with opened(path) as proto:
        graph = proto.graph
        stored = {tensor.name for tensor in graph.initializer}
        for title, infos in (("input", graph.input), ("output", graph.output)):
            for info in (x for x in infos if title == "output" or x.name not in stored):
                try:
                    _say(f"{title:7}{declared(info)}")
                except ValueError as error:
                    _say(f"{title:7}{info.name}: {error}")
        opsets = ", ".join(f"{x.domain or 'ai.onnx'} {x.version}" for x in proto.opset_import)
        _say(f"{len(graph.node)} nodes; opsets: {opsets}")


def _example(given: Declared, sizes: dict[str, tuple[int, ...]]) -> Any:
    """Random floats, or ones, which are valid as tokens and as masks."""
    shape = sizes.get(given.name) or tuple(
        size if isinstance(size, int) else sizes.get(size, [_OPEN_SIZE if axis else 1])[0]
        for axis, size in enumerate(given.shape or ())
    )
    check_size(f"the input {given.name!r}", shape)
    is_float = given.dtype is None or given.dtype.kind == "float"
    values = Tensor.rand(shape) + 0.5 if is_float else Tensor.ones(shape)
    values = values.cast(given.dtype or values.dtype).realize()
    return [values] if given.kind == "sequence" else values


def _inputs(model: OnnxRunner, options: argparse.Namespace) -> dict[str, Any]:
    sizes, inputs = dict(options.size), {}
    known = {name for x in model.inputs for name in (x.name, *(x.shape or ()))}
    if unknown := sizes.keys() - known:
        raise ValueError(f"no input and no open axis is called {min(unknown)!r}")
    if options.inputs:
        with (
            checking_file(options.inputs, zipfile.BadZipFile, TypeError),
            np.load(options.inputs) as file,
        ):
            inputs = {name: Tensor(array) for name, array in file.items()}
    needed = (x for x in model.inputs if x.name not in inputs and not x.is_optional)
    return inputs | {x.name: _example(x, sizes) for x in needed}


def _seconds(call: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> float:
    start = time.perf_counter()
    if outputs := tensors_in(call(inputs)):
        Tensor.realize(*outputs)
        outputs[0].numpy()  # which waits for the device
    return time.perf_counter() - start


def _time(model: OnnxRunner, inputs: dict[str, Any], runs: int) -> None:
    shapes = (f"{name} {x.shape}" for name, x in inputs.items() if isinstance(x, Tensor))
    _say(f"timing with {', '.join(shapes) or 'no inputs'}")
    _say(f"first call, with compiling: {_seconds(model, inputs) * 1e3:.1f} ms")
    call, how = TinyJit(model.__call__), "under TinyJit"
    try:
        for _ in range(2):
            _seconds(call, inputs)
    except JitError:
        call, how = model, "without TinyJit, as a shape or a branch depends on a value"  # type: ignore[assignment]
    _say(f"best of {runs}, {how}: {min(_seconds(call, inputs) for _ in range(runs)) * 1e3:.2f} ms")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m minitensor.nn.onnx",
        description="Shows an ONNX model's inputs, its outputs and any operators that are not "
        "supported, and times it.",
    )
    parser.add_argument("file")
    parser.add_argument(
        "--size",
        type=_sizes,
        action="append",
        default=[],
        metavar="NAME=N[,N...]",
        help="the size of the open axes of this name, or the whole shape of this input "
        f"(default: 1 for a first axis, and {_OPEN_SIZE} for others)",
    )
    parser.add_argument("--inputs", metavar="FILE.npz", help="values in place of made-up ones")
    parser.add_argument("--runs", type=int, default=5, help="calls to time; with 0 it is not run")
    options, hint = parser.parse_args(arguments), ""
    try:
        _describe(options.file)
        model = OnnxRunner(options.file)
        count = sum(x.numel() for x in model.weights.values() if x.requires_grad)
        _say(f"{count:,} parameters; every operator is supported")
        if options.runs > 0:
            hint = " Set the inputs with --size or --inputs."
            with Tensor.no_grad():
                _time(model, _inputs(model, options), options.runs)
    except (MinitensorError, ValueError, MemoryError) as error:
        _say(f"error: {error.args[0]}.{hint}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
