"""Runs ONNX models. It needs the `onnx` extra, whose package parses the files.

    file -> `reader` (checks, sorts, inlines functions) -> `interpreter` -> Tensor calls

Each operator is a function of tensors in `ops/`, so a call only builds an ordinary lazy graph.
Gradients, sharding, fusion and `TinyJit` know nothing of ONNX.
"""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("ONNX models need the `onnx` extra: pip install onnx", name="onnx")

from minitensor.nn.onnx.runner import OnnxRunner

__all__ = ["OnnxRunner"]
